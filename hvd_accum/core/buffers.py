"""The shadow variables in which gradients are summed, on the gradients' own device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import tensorflow as tf

from ..compat.tensorflow import is_session_program, is_under_xla
from ..compat.types import Scalar
from ..ops.buckets import Bucket
from ..ops.control_flow import (
    assign_variable,
    cond,
    control_dependencies,
    create_local_variable,
    make_empty_value,
    read_variable,
    switch_case,
    write_variable,
)
from ..ops.store import GradientStore, merge_rows
from .parameter import Parameter
from .types import OpNest

#: The modes in which an uncompiled micro-step writes a buffer. The first gradient of a window
#: replaces the contents, so a buffer is never zeroed.
ADD, REPLACE, REPLACE_SCALED, SKIP = range(4)


class DenseGradientBuffer:
    """The shadow variable of one bucket. Outside XLA, it is empty until its first gradient."""

    def __init__(
        self, bucket: Bucket, parameters: Sequence[Parameter], device: str, counter_index: int
    ) -> None:
        self.bucket, self.parameters = bucket, parameters
        self.device, self.counter_index = device, counter_index
        self._is_used_by_xla = is_under_xla()
        shape = bucket.shape if self._is_used_by_xla else (0,)
        self._sum = create_local_variable(
            lambda: tf.zeros(shape, bucket.dtype), "shadow", device, shape=tf.TensorShape(None)
        )

    def add_gradient_fused(self, term: tf.Tensor, is_empty: tf.Tensor) -> tf.Operation:
        """Add `term` without a branch, so that XLA fuses it with the backward pass.

        With `is_empty`, the previous contents are stale and are ignored.
        """
        if not is_session_program():
            self._is_used_by_xla = True
            self.allocate_memory()
        previous = tf.reshape(read_variable(self._sum), self.bucket.shape)
        return write_variable(
            self._sum, tf.where(is_empty, tf.zeros((), term.dtype), previous) + term
        )

    def add_gradient(
        self, packed: tf.Tensor, mode: int | tf.Tensor, negative_ratio: Scalar
    ) -> OpNest:
        """Add `packed`, scaled by `-negative_ratio`, in the given `mode` and without XLA.

        Each uncompiled op is a pass over memory, so branching on `mode` saves passes.
        """

        def add_scaled_gradient() -> tf.Operation:
            return tf.raw_ops.ResourceApplyGradientDescent(
                var=self._sum.handle, alpha=negative_ratio, delta=packed
            )

        def replace_with_scaled_gradient() -> tf.Operation:
            return write_variable(self._sum, packed * -negative_ratio)

        # SKIP is a branch and not a multiplication, since 0 * NaN is NaN.
        return switch_case(
            mode,
            [
                add_scaled_gradient,
                lambda: write_variable(self._sum, packed),
                replace_with_scaled_gradient,
                tuple,
            ],
        )

    def load_sums(self, sums: Sequence[tf.Tensor | None]) -> None:
        """Replace the contents with `sums`, where None means zeros. Eager only."""
        write_variable(self._sum, self.bucket.pack(sums))

    def allocate_memory(self) -> None:
        """Resize the variable to the bucket's shape if XLA uses it, since XLA cannot resize it."""
        if self._is_used_by_xla:
            with tf.init_scope():
                if read_variable(self._sum).shape != self.bucket.shape:
                    assign_variable(self._sum, tf.zeros(self.bucket.shape, self.bucket.dtype))

    def list_variables(self) -> list[tf.Variable]:
        return [self._sum]

    def read_tensors(self) -> list[tf.Tensor]:
        return [read_variable(self._sum)]

    def release_tensors(self, is_exclusive: bool) -> list[tf.Tensor]:
        """Read the sum and empty the variable, in a graph.

        With `is_exclusive`, nothing else references the result's memory, so it may be overwritten.
        """
        with tf.device(self.device or None):
            packed, zero = read_variable(self._sum), tf.zeros((), self.bucket.dtype)
            empty = make_empty_value(self._sum.handle, self.bucket.dtype)
            with control_dependencies(packed):
                emptied = write_variable(self._sum, empty)
            with control_dependencies(emptied):
                if not (is_exclusive and self.bucket.shape):
                    return [tf.identity(packed)]
                # This changes no element, but copies if the memory has another reference.
                empty_slice = {"begin": [0], "end": [0], "strides": [1]}
                return [
                    tf.raw_ops.TensorStridedSliceUpdate(input=packed, value=zero, **empty_slice)
                ]

    def ensure_exclusive_memory(self) -> tf.Operation:
        """Ensure, in a graph, that nothing else references the variable's memory."""
        return write_variable(self._sum, *self.release_tensors(is_exclusive=True))

    def move_to_store(
        self,
        store: GradientStore,
        tensors: Iterator[tf.Tensor],
        gradient_count: float,
        is_exclusive: bool,
    ) -> None:
        """Consume this buffer's result of `read_tensors` from `tensors`, and add it to `store`."""
        packed = next(tensors)
        if gradient_count:
            # A single gradient is assigned without a copy, so the user may still reference its
            # memory.
            store.add(self.bucket, packed, is_writable=is_exclusive or gradient_count > 1)


class SparseGradientBuffer:
    """A list of one variable's gradient rows, with spare capacity so that appending is in place."""

    def __init__(self, parameter: Parameter, device: str, counter_index: int) -> None:
        self.parameters, self.device, self.counter_index = [parameter], device, counter_index
        self._indices = self._create_list_variable((), tf.int64)
        self._rows = self._create_list_variable(parameter.shape[1:], parameter.wide_dtype)

    def _create_list_variable(self, row_shape: tuple[int, ...], dtype: tf.DType) -> tf.Variable:
        return create_local_variable(
            lambda: tf.zeros((0, *row_shape), dtype),
            "shadow",
            self.device,
            shape=(None, *row_shape),
        )

    def add_gradient(
        self, gradient: tf.IndexedSlices, mode: int | tf.Tensor, negative_ratio: Scalar
    ) -> OpNest:
        table_length, *row_shape = self.parameters[0].shape

        def append_rows() -> OpNest:
            rows, stored_indices = gradient.values * -negative_ratio, self._indices.read_value()
            row_count = tf.size(stored_indices) * tf.cast(tf.equal(mode, ADD), tf.int32)
            indices = tf.concat([stored_indices[:row_count], gradient.indices], 0)

            def write_rows() -> OpNest:
                written = tf.raw_ops.ResourceScatterUpdate(
                    resource=self._rows.handle,
                    indices=tf.range(row_count, tf.size(indices)),
                    updates=rows,
                )
                return written, _assign_resized_value(self._indices, indices)

            def grow_list() -> OpNest:
                # Merging duplicate indices keeps the list near the table's size.
                all_rows = tf.concat([self._rows.read_value()[:row_count], rows], 0)
                unique_indices, merged = merge_rows(indices, all_rows)
                spare_row_count = tf.minimum(
                    2 * tf.size(indices), table_length + tf.size(gradient.indices)
                )
                padded = tf.concat(
                    [merged, tf.zeros([spare_row_count, *row_shape], merged.dtype)], 0
                )
                with control_dependencies(padded):
                    return (
                        _assign_resized_value(self._rows, padded),
                        _assign_resized_value(self._indices, unique_indices),
                    )

            capacity = tf.raw_ops.VariableShape(input=self._rows.handle)[0]
            return cond(tf.size(indices) <= capacity, write_rows, grow_list)

        return cond(mode < SKIP, append_rows)

    def load_sums(self, sums: Sequence[tf.IndexedSlices]) -> None:
        self.add_gradient(sums[0], REPLACE, -1.0)

    def allocate_memory(self) -> None:
        """Do nothing: XLA never uses a sparse buffer, because it would have to grow."""

    def list_variables(self) -> list[tf.Variable]:
        return [self._indices, self._rows]

    def read_tensors(self) -> list[tf.Tensor]:
        indices = self._indices.read_value()
        return list(merge_rows(indices, self._rows.sparse_read(tf.range(tf.size(indices)))))

    def release_tensors(self, is_exclusive: bool) -> list[tf.Tensor]:
        return self.read_tensors()

    def move_to_store(
        self,
        store: GradientStore,
        tensors: Iterator[tf.Tensor],
        gradient_count: float,
        is_exclusive: bool,
    ) -> None:
        indices, rows = next(tensors), next(tensors)
        if gradient_count:
            store.add_rows(self.parameters[0].spec.key, indices, rows)


def _assign_resized_value(variable: tf.Variable, value: tf.Tensor) -> OpNest:
    """Assign a `value` of any length to `variable`.

    The static length is hidden from the graph optimizer, which would otherwise infer it as the
    variable's length everywhere in the graph.
    """
    if not tf.executing_eagerly():
        value = value[tf.minimum(tf.raw_ops.VariableShape(input=variable.handle)[0], 0) :]
    return assign_variable(variable, value)


GradientBuffer = DenseGradientBuffer | SparseGradientBuffer
