"""The forward and the backward pass of a layer, each a traced loop over the micro-batches.

The backward pass assigns the values that the variables had before the forward pass, and runs the
same micro-batches in the same order. Random generators and moving statistics then go through the
same states again. Afterwards it restores the current values.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from ..compat.tapes import CapturedVariable, ConcreteFunction, list_captured_variables
from ..compat.types import Gradient
from ..ops.buckets import get_wide_dtype
from ..ops.control_flow import assign_variable, create_local_variable, make_empty_value
from .gradients import Tensors
from .layer_trace import LayerTrace
from .loop import Rows, count_rows, map_micro_batches

_SIZE_SPEC = tf.TensorSpec((), tf.int32)


class Selection(NamedTuple):
    """Which gradients a backward pass computes."""

    #: One flag for each of `flatten_components(inputs)`.
    inputs: tuple[bool, ...]
    #: One flag for each of `LayerTrace.variables`.
    variables: tuple[bool, ...]


def flatten_components(inputs: Sequence[Rows]) -> Tensors:
    """Return the dense tensors in `inputs`, where a ragged tensor has values and row splits."""
    return tf.nest.flatten(list(inputs), expand_composites=True)


def trace_forward(trace: LayerTrace, is_retried: bool) -> ConcreteFunction:
    """Return a function from `(micro_batch_size, inputs)` to the outputs for all rows.

    `is_retried` says whether the caller continues after the function has run out of memory.
    """
    guard = _DonationGuard(trace.function, is_retried and trace.jit_compile)

    def run_micro_batch(rows: list[Rows], state: Tensors) -> tuple[Tensors, Tensors]:
        guard.hold_buffers()
        return trace.function(rows), state

    def run_forward(micro_batch_size: tf.Tensor, inputs: list[Rows]) -> Tensors:
        _assert_equal_row_counts(inputs, "Every tensor that is passed to call_micro_batched")
        outputs, _ = map_micro_batches(
            run_micro_batch,
            inputs,
            micro_batch_size,
            trace.output_specs,
        )
        guard.release_buffers()
        _assert_equal_row_counts([inputs[0], *outputs], f"Every output of the layer {trace.name!r}")
        return outputs

    function = tf.function(run_forward, autograph=False).get_concrete_function(
        _SIZE_SPEC, trace.input_specs
    )
    function._hvd_state = guard  # a function refers to its variables only weakly
    return function


def _assert_equal_row_counts(tensors: Sequence[Rows], subject: str) -> None:
    counts = tf.stack(list(map(count_rows, tensors)))
    with tf.device("/CPU:0"):
        is_equal = tf.reduce_all(tf.equal(counts, counts[0]))
        message = f"{subject} must have one row per example; got the row counts"
        tf.raw_ops.Assert(condition=is_equal, data=[message, counts], summarize=100)


def trace_backward(trace: LayerTrace, is_retried: bool, selection: Selection) -> ConcreteFunction:
    """Return a function of `(micro_batch_size, inputs, upstream, forward_values)`.

    `upstream` has the gradients of the floating-point outputs, and `forward_values` the values of
    the variables before the forward pass. The function returns the gradients in `selection`, those
    of the inputs first. A gradient is None if no output depends on its source.
    """
    trace.require_replayable()
    variables = list(itertools.compress(trace.variables, selection.variables))
    upstream_specs = [spec for spec in trace.output_specs if spec.dtype.is_floating]
    input_count = len(trace.input_specs)
    sums: dict[int, _GradientSum] = {}

    def add_gradients(inputs: list[Rows], upstream: Tensors) -> list[tf.Tensor | None]:
        """Add one micro-batch's gradients of the variables, and return those of its inputs."""
        sources = list(itertools.compress(flatten_components(inputs), selection.inputs))
        outputs = [output for output in trace.function(inputs) if output.dtype.is_floating]
        gradients = tf.gradients(outputs, [*sources, *(v.handle for v in variables)], upstream)
        for index, (variable, gradient) in enumerate(zip(variables, gradients[len(sources) :])):
            if gradient is not None:
                sums[index] = _GradientSum(variable, isinstance(gradient, tf.IndexedSlices))
                sums[index].add_gradient(gradient)
        return [
            None if gradient is None else tf.ensure_shape(tf.convert_to_tensor(gradient), x.shape)
            for x, gradient in zip(sources, gradients)
        ]

    step = tf.function(
        add_gradients, autograph=False, jit_compile=trace.jit_compile or None
    ).get_concrete_function(trace.input_specs, upstream_specs)
    guard = _DonationGuard(step, is_retried and trace.jit_compile)

    def run_micro_batch(rows: list[Rows], state: Tensors) -> tuple[Tensors, Tensors]:
        guard.hold_buffers()
        return [g for g in step(rows[:input_count], rows[input_count:]) if g is not None], state

    def run_backward(
        micro_batch_size: tf.Tensor, inputs: list[Rows], upstream: Tensors, forward_values: Tensors
    ) -> list[Gradient | None]:
        current_values = [variable.read_value() for variable in trace.variables]
        for variable, value in zip(trace.variables, forward_values):
            variable.assign_value(value)
        for gradient_sum in sums.values():
            gradient_sum.allocate_buffers()
        specs = [tf.TensorSpec(g.shape, g.dtype) for g in step.structured_outputs if g is not None]
        results, _ = map_micro_batches(
            run_micro_batch, [*inputs, *upstream], micro_batch_size, specs
        )
        guard.release_buffers()
        for variable, value in zip(trace.variables, current_values):
            variable.assign_value(value)
        remaining = iter(results)
        return [
            *(None if g is None else next(remaining) for g in step.structured_outputs),
            *(sums[i].pop_sum() if i in sums else None for i in range(len(variables))),
        ]

    value_specs = [tf.TensorSpec(variable.shape, variable.dtype) for variable in trace.variables]
    function = tf.function(run_backward, autograph=False).get_concrete_function(
        _SIZE_SPEC, trace.input_specs, upstream_specs, value_specs
    )
    function._hvd_state = sums, guard  # a function refers to its variables only weakly
    return function


def _create_buffer(variable: CapturedVariable, dtype: tf.DType) -> tf.Variable:
    """Return an empty variable of any shape, on the device of `variable`."""
    device, shape = variable.handle.device, tf.TensorShape(None)
    return create_local_variable(lambda: tf.zeros(0, dtype), "micro_batch", device, shape=shape)


class _DonationGuard:
    """A second reference to the memory of each variable that a compiled function writes.

    XLA takes ownership of memory that has no other reference. If it then runs out of memory, it
    frees that memory, and the variable's next assignment aborts the process with a double free.
    """

    def __init__(self, function: ConcreteFunction, is_enabled: bool) -> None:
        variables = list_captured_variables(function) if is_enabled else []
        self._references = [(v, _create_buffer(v, v.dtype)) for v in variables if v.is_written]

    def hold_buffers(self) -> None:
        for variable, reference in self._references:
            assign_variable(reference, variable.read_value())

    def release_buffers(self) -> None:
        for variable, reference in self._references:
            assign_variable(reference, make_empty_value(variable.handle, variable.dtype))


class _GradientSum:
    """The sum of one variable's gradients over the micro-batches.

    It is a variable, because XLA updates only those in place. It is empty between backward passes.
    """

    def __init__(self, variable: CapturedVariable, is_sparse: bool) -> None:
        self._handle, self._shape, self._dtype = variable.handle, variable.shape, variable.dtype
        self._sum = _create_buffer(variable, get_wide_dtype(variable.dtype))
        #: How often each row has occurred in a sparse gradient. Concatenating the micro-batches'
        #: rows instead would take as much memory as the activations of the whole batch.
        self._row_counts = _create_buffer(variable, tf.float32) if is_sparse else None

    def allocate_buffers(self) -> None:
        # With a static shape the zeros would be constants, which stay in memory. The graph
        # optimizer of TensorFlow 2.22 has also replaced one of them by one of another shape.
        shape = tf.raw_ops.VariableShape(input=self._handle)
        assign_variable(self._sum, tf.fill(shape, tf.zeros((), self._sum.dtype)))
        if self._row_counts is not None:
            assign_variable(self._row_counts, tf.fill(shape[:1], 0.0))

    def add_gradient(self, gradient: Gradient) -> None:
        if self._row_counts is None:
            self._sum.assign_add(tf.cast(gradient, self._sum.dtype), read_value=False)
            return
        indices = gradient.indices
        for buffer, updates in [
            (self._sum, tf.cast(gradient.values, self._sum.dtype)),
            (self._row_counts, tf.ones_like(indices, tf.float32)),
        ]:
            tf.raw_ops.ResourceScatterAdd(resource=buffer.handle, indices=indices, updates=updates)

    def pop_sum(self) -> Gradient:
        """Return the sum, and free the buffers."""
        if self._row_counts is None:
            total = tf.cast(tf.ensure_shape(self._sum.read_value(), self._shape), self._dtype)
        else:
            indices = tf.where(tf.ensure_shape(self._row_counts.read_value(), [None]) > 0)[:, 0]
            # After `sparse_read`, each read would be a copy, which `_DonationGuard` cannot use.
            rows = tf.gather(tf.ensure_shape(self._sum.read_value(), self._shape), indices)
            dense_shape = tf.constant(self._shape.as_list(), tf.int64)
            total = tf.IndexedSlices(tf.cast(rows, self._dtype), indices, dense_shape)
            assign_variable(self._row_counts, make_empty_value(self._row_counts.handle, tf.float32))
        assign_variable(self._sum, make_empty_value(self._handle, self._sum.dtype))
        return total
