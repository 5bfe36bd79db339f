"""The loop over the micro-batches of a list of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import tensorflow as tf

from ..compat.tensorflow import get_static_shape
from .gradients import Tensors

#: A tensor with one row per example.
Rows: TypeAlias = "tf.Tensor | tf.RaggedTensor"


def count_rows(rows: Rows) -> tf.Tensor:
    """Return the number of rows as an int32, which TensorFlow keeps in host memory."""
    if isinstance(rows, tf.RaggedTensor):
        return tf.shape(rows.row_splits)[0] - 1
    return tf.shape(rows)[0]


def get_rows_spec(rows: Rows) -> tf.TypeSpec:
    """Return the spec of `rows`, with an unknown number of rows."""
    if isinstance(rows, tf.RaggedTensor):
        shape, splits_dtype = [None, *rows.shape[1:]], rows.row_splits.dtype
        return tf.RaggedTensorSpec(shape, rows.dtype, rows.ragged_rank, splits_dtype)
    shape = get_static_shape(rows)
    return tf.TensorSpec(shape and [None, *shape[1:]], rows.dtype)


def map_micro_batches(
    function: Callable[[list[Rows], Tensors], tuple[Tensors, Tensors]],
    inputs: Sequence[Rows],
    micro_batch_size: tf.Tensor,
    output_specs: Sequence[tf.TensorSpec],
    initial_state: Sequence[tf.Tensor] = (),
) -> tuple[Tensors, Tensors]:
    """Trace a loop of `outputs, state = function(rows, state)` over the rows of `inputs`.

    Each iteration takes `micro_batch_size` rows, and the last one the remainder. Without rows,
    `function` does not run. Returns the concatenated outputs and the final state.
    """
    iteration_count = (count_rows(inputs[0]) + micro_batch_size - 1) // micro_batch_size

    def create_array(spec: tf.TensorSpec) -> tf.TensorArray:
        """Return an array whose first element has no rows, until an iteration overwrites it."""
        size = tf.maximum(iteration_count, 1)
        array = tf.TensorArray(spec.dtype, size, infer_shape=False, element_shape=spec.shape)
        return array.write(0, tf.zeros([length or 0 for length in spec.shape], spec.dtype))

    def run_iteration(
        index: tf.Tensor, arrays: list[tf.TensorArray], state: Tensors
    ) -> tuple[tf.Tensor, list[tf.TensorArray], Tensors]:
        start = index * micro_batch_size
        outputs, state = function([x[start : start + micro_batch_size] for x in inputs], state)
        return index + 1, [a.write(index, output) for a, output in zip(arrays, outputs)], state

    _, arrays, final_state = tf.while_loop(
        lambda index, *_: index < iteration_count,
        run_iteration,
        (0, list(map(create_array, output_specs)), list(initial_state)),
        parallel_iterations=1,  # concurrent iterations would each hold their activations
    )
    outputs = [tf.ensure_shape(a.concat(), spec.shape) for a, spec in zip(arrays, output_specs)]
    return outputs, final_state
