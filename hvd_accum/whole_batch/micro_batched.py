"""`hvd.call_micro_batched`, which is the gradient caching of Gao et al. (2021)."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Literal

import tensorflow as tf

from ..compat import keras_layers
from ..compat.keras_models import list_layers
from ..compat.tapes import is_tape_active, is_watched, stop_recording, watch_variables
from ..compat.tensorflow import Nest, is_session_program, skip_autograph
from ..compat.types import Gradient, Layer
from ..core.inputs import get_step_context
from ..core.options import validate_count
from ..ops.control_flow import set_static_shape
from ..ops.partial_xla import should_compile_part
from ..optimizers.loss_reduction import TensorKind, declare_kind
from .arguments import Template, split_nest
from .gradients import Tensors, attach_gradient
from .layer_trace import LayerTrace
from .loop import Rows, get_rows_spec
from .passes import Selection, flatten_components
from .runners import AutoSizeRunner, FixedSizeRunner

_NAME = "hvd.call_micro_batched"
#: The number of traces that one layer keeps.
_CACHE_SIZE = 16


@skip_autograph
def call_micro_batched(
    layer: Layer, inputs: Nest, micro_batch_size: int | Literal["auto"], **call_arguments: Nest
) -> Nest:
    """Return `layer(inputs)`, holding the activations of only one micro-batch at a time.

    The result is differentiable in the inputs and the weights. The backward pass runs each
    micro-batch again, with the same random numbers. Moving statistics change once per micro-batch,
    and `layer.losses` has the mean of each `add_loss` term. The layer is traced as by
    `tf.function`, and is compiled with XLA if the step is. Nothing is sent to other ranks.

    Args:
        layer: A Keras layer or model that returns tensors with one row per example.
        inputs: A tensor with one row per example, or a nest of such tensors.
        micro_batch_size: The largest number of examples in one call of `layer`. With `"auto"`,
            each rank finds a size that fits in its GPU's memory.
        **call_arguments: Further arguments of `layer`, such as `training`. Tensors other than
            scalars are split into micro-batches, like `inputs`.

    Returns:
        The outputs of `layer` for all rows of `inputs`.

    Example:
        ```python
        with tf.GradientTape() as tape:
            predictions = hvd.call_micro_batched(model, x, 16, training=True)
            loss = tf.math.reduce_variance(predictions - y)
        gradients = tape.gradient(loss, model.trainable_weights)
        ```
    """
    if not list_layers(layer):
        raise TypeError(
            f"layer must be a Keras layer or model; got {layer!r}. Put a function in the call "
            "method of a layer."
        )
    if not (is_auto := isinstance(micro_batch_size, str) and micro_batch_size == "auto"):
        validate_count(micro_batch_size, 'micro_batch_size, unless it is "auto",')
    if is_session_program():
        raise ValueError(f"{_NAME} requires eager execution or a tf.function; got a Session graph.")
    if keras_layers.is_inferring_shapes(layer):
        return layer(inputs, **call_arguments)
    arguments, tensors = split_nest((inputs, call_arguments))
    if not tensors:
        raise ValueError(f"inputs must have a tensor with one row per example; got {inputs!r}.")
    runner = _get_runner(layer, arguments, tensors, is_auto)
    if is_tape_active() or is_auto:
        outputs = _run_with_gradient(runner, tensors, micro_batch_size)
    else:  # only TensorFlow's own ops and gradients, which a SavedModel can store
        outputs, _ = runner.run_forward(micro_batch_size, tensors, None)
    for output in outputs:
        set_static_shape(output, tensors[0].shape[:1] + output.shape[1:])
        declare_kind(output, TensorKind.PER_EXAMPLE)
    return runner.trace.publish_results(layer, outputs)


def _run_with_gradient(runner: FixedSizeRunner, inputs: list[Rows], size: int | str) -> Tensors:
    """Run the forward pass, with the backward pass as its gradient."""
    variables, components = runner.trace.variables, flatten_components(inputs)
    watch_variables(runner.trace.function)
    forward_values = [variable.read_value() for variable in variables]
    watched = Selection(tuple(map(is_watched, components)), tuple(map(is_watched, forward_values)))
    differentiable = Selection(
        tuple(component.dtype.is_floating for component in components),
        tuple(v.is_trainable or flag for v, flag in zip(variables, watched.variables)),
    )
    is_recorded = any(itertools.chain(*watched))
    with stop_recording():
        outputs, size_tensor = runner.run_forward(size, inputs, watched if is_recorded else None)
    forward_graph = tf.compat.v1.get_default_graph()
    sources = [*components, *forward_values]

    def compute_gradients(upstream: Tensors) -> list[Gradient | None]:
        # The gradient of an enclosing tf.function, in another graph, may be used for any source.
        is_same_graph = tf.compat.v1.get_default_graph() is forward_graph
        selection = watched if is_recorded and is_same_graph else differentiable
        gradients = iter(
            runner.run_backward(size_tensor, inputs, selection, upstream, forward_values)
        )
        flags = zip(itertools.chain(*selection), itertools.chain(*differentiable))
        return [next(gradients) if flag else None for flag, is_source in flags if is_source]

    sources = list(itertools.compress(sources, itertools.chain(*differentiable)))
    return attach_gradient(_NAME, outputs, sources, compute_gradients)


class _RunnerCache:
    """The runners of one layer, which stores the cache so that they are freed together."""

    def __init__(self) -> None:
        self.runners: dict[object, FixedSizeRunner] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Make the cache of a copied or pickled layer an empty tuple."""
        return tuple, ()


def _get_runner(
    layer: Layer, arguments: Template, tensors: list[Rows], is_auto: bool
) -> FixedSizeRunner:
    """Return the cached runner for this call. Trace the layer if there is none for its shapes."""
    cache = vars(layer)["_hvd_runners"] = vars(layer).get("_hvd_runners") or _RunnerCache()
    jit_compile = should_compile_part(_NAME, is_layer=True)
    specs = list(map(get_rows_spec, tensors))
    types = tuple((type(x), x.dtype, x.shape.rank) for x in tensors)
    is_in_fit = get_step_context().get_weight is not None  # it changes Keras's global generator
    context = keras_layers.get_inherited_arguments(layer), is_in_fit
    call_key = arguments.key, types, context, jit_compile, is_auto
    runner = cache.runners.pop((call_key, _list_settings(layer)), None)
    if runner:
        common = [
            a.most_specific_common_supertype([b]) for a, b in zip(specs, runner.trace.input_specs)
        ]
        specs = [common_spec or spec for common_spec, spec in zip(common, specs)]
    if not runner or specs != runner.trace.input_specs:
        trace = LayerTrace(layer, arguments, specs, jit_compile)
        with stop_recording():
            runner = AutoSizeRunner(trace) if is_auto else FixedSizeRunner(trace)
    cache.runners[call_key, _list_settings(layer)] = runner  # the first trace builds the layer
    if len(cache.runners) > _CACHE_SIZE:
        del cache.runners[next(iter(cache.runners))]
    return runner


def _list_settings(layer: Layer) -> tuple[Hashable, ...]:
    """Return the attributes in `layer` that a trace may depend on, such as `trainable`."""
    return tuple(
        (id(sublayer), name, value.ref() if isinstance(value, tf.Tensor) else value)
        for sublayer in list_layers(layer)
        for name, value in vars(sublayer).items()
        if isinstance(value, int | float | str | tf.Tensor)
    )
