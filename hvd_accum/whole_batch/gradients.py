"""Custom gradients that cannot be differentiated again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NoReturn

import tensorflow as tf

from ..compat.tapes import is_tape_active, stop_recording
from ..compat.types import Gradient

Tensors = list[tf.Tensor]
#: A function from the gradients of the outputs to those of the sources.
Backward = Callable[[Tensors], Sequence["Gradient | None"]]


def attach_gradient(
    name: str, outputs: Tensors, sources: Tensors, compute_gradients: Backward
) -> Tensors:
    """Return `outputs`, which no tape has recorded, as a differentiable function of `sources`.

    `compute_gradients` receives one dense gradient per floating-point output. An attempt to
    differentiate its results raises an error that mentions `name`.
    """
    float_outputs = [output for output in outputs if output.dtype.is_floating]
    if not (float_outputs and sources):
        return outputs

    def reject_second_derivative(_: Sequence[Gradient | None]) -> NoReturn:
        raise ValueError(
            f"{name} cannot be differentiated twice, as a gradient penalty requires. Compute the "
            "penalty of each example inside a layer, and pass that layer to "
            "hvd.call_micro_batched."
        )

    def run_backward(upstream: Sequence[Gradient | None]) -> Sequence[Gradient | None]:
        dense_upstream = [
            tf.zeros_like(output) if gradient is None else tf.convert_to_tensor(gradient)
            for gradient, output in zip(upstream, float_outputs)
        ]
        with stop_recording():
            gradients = list(compute_gradients(dense_upstream))
        values = [getattr(g, "values", g) for g in gradients if g is not None]
        if not (values and is_tape_active()):
            return gradients
        guarded = iter(
            _override_gradient(values, [*sources, *dense_upstream], reject_second_derivative)
        )
        return [g if g is None else _replace_values(g, next(guarded)) for g in gradients]

    results = iter(_override_gradient(float_outputs, sources, run_backward))
    return [next(results) if output.dtype.is_floating else output for output in outputs]


def _override_gradient(outputs: Tensors, sources: Tensors, backward: Backward) -> Tensors:
    def return_outputs(*_: tf.Tensor) -> tuple[Tensors, Callable[..., object]]:
        return outputs, lambda *upstream: backward(list(upstream))

    return tf.custom_gradient(return_outputs)(*sources)


def _replace_values(gradient: Gradient, values: tf.Tensor) -> Gradient:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return values
