"""Custom gradients for collectives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from ..compat.tensorflow import skip_autograph
from ..compat.types import Gradient

Tensors = list[tf.Tensor]
#: Any value that `tf.convert_to_tensor` accepts.
TensorLike: TypeAlias = "tf.types.experimental.TensorLike"


@skip_autograph
def call_with_gradient(
    tensors: Sequence[TensorLike],
    forward: Callable[[Tensors], Tensors],
    backward: Callable[[Tensors, Tensors], Tensors],
) -> Tensors:
    """Return `forward(inputs)`, with `backward(inputs, upstream)` as its gradient function.

    `forward` returns one output per input. `backward` receives only the floating-point tensors.
    """
    inputs = [tf.convert_to_tensor(tensor) for tensor in tensors]
    float_indices = [index for index, tensor in enumerate(inputs) if tensor.dtype.is_floating]
    if not float_indices:
        return forward(inputs)

    def run_forward(*_: tf.Tensor) -> tuple[Tensors, Callable[..., list[tf.Tensor | None]]]:
        outputs = forward(inputs)

        def run_backward(*upstream: Gradient | None) -> list[tf.Tensor | None]:
            dense_upstream = [
                tf.zeros_like(outputs[index])
                if upstream[index] is None
                else tf.convert_to_tensor(upstream[index])
                for index in float_indices
            ]
            gradients = backward([inputs[index] for index in float_indices], dense_upstream)
            gradients_by_index = dict(zip(float_indices, gradients))
            return [gradients_by_index.get(index) for index in range(len(inputs))]

        return outputs, run_backward

    return tf.custom_gradient(run_forward)(*inputs)
