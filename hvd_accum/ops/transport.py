"""Transfers of eager tensors, passed to an engine through DLPack on the device that it requires."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..compat.tensorflow import get_static_shape
from ..distributed.engine import Engine, WaitFunction
from ..distributed.self_check import run_self_check

#: A function that waits for a transfer, and returns its result.
TensorFuture = Callable[[], tf.Tensor]

#: The dtypes that have GPU kernels and are stored in GPU memory.
DEVICE_DTYPES = (tf.float32, tf.float64, tf.float16, tf.bfloat16, tf.int64, tf.int8)
_DLPACK_DEVICES = {"CPU": 1, "GPU": 2}


class DLPackBuffer:
    """A tensor exposed as a buffer. An engine that allocates its results may replace `tensor`."""

    def __init__(self, tensor: tf.Tensor, device_type: str) -> None:
        if f":{device_type}:" not in tensor.backing_device:
            with tf.device(f"/{device_type}:0"):
                tensor = tf.identity(tensor)
        self._dtype, self._device_type = tensor.dtype, device_type
        # NumPy cannot import bfloat16. It is only copied, so any dtype of the same size works.
        self.tensor = tf.bitcast(tensor, tf.float16) if self._dtype == tf.bfloat16 else tensor

    def __dlpack__(self, **_: Any) -> object:
        return tf.experimental.dlpack.to_dlpack(self.tensor)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_DEVICES[self._device_type], 0

    def make_future(self, wait: WaitFunction) -> TensorFuture:
        """Return a future that calls `wait`, and then returns the tensor in its original dtype."""

        def wait_for_tensor() -> tf.Tensor:
            wait()
            if self.tensor.dtype == self._dtype:
                return self.tensor
            with tf.device(self.tensor.backing_device):
                return tf.bitcast(self.tensor, self._dtype)

        return wait_for_tensor


class TensorTransport:
    """Asynchronous tensor transfers. The constructor is collective, and must follow a handshake."""

    def __init__(self, engine: Engine, through_host: bool = False) -> None:
        self.engine = engine
        self.through_host = through_host
        if engine.size > 1 and not engine.is_checked:
            run_self_check(engine, self.to_buffer, lambda buffer: buffer.tensor.numpy())

    def to_buffer(self, values: np.ndarray) -> DLPackBuffer:
        """Copy `values` to a new buffer on the engine's device."""
        with tf.device(f"/{self.engine.device_type}:0"):  # the product forces a new allocation
            return DLPackBuffer(tf.constant(values) * 1, self.engine.device_type)

    def _get_device_type(self, dtype: tf.DType) -> str:
        is_on_device = dtype in DEVICE_DTYPES and not self.through_host
        return self.engine.device_type if is_on_device else "CPU"

    def _export_tensor(self, tensor: tf.Tensor) -> DLPackBuffer:
        return DLPackBuffer(tensor, self._get_device_type(tensor.dtype))

    def _allocate_buffer(self, shape: Sequence[int], dtype: tf.DType) -> DLPackBuffer:
        with tf.device(f"/{self._get_device_type(dtype)}:0"):
            return self._export_tensor(
                tf.raw_ops.Empty(shape=np.array(shape, np.int32), dtype=dtype)
            )

    def start_sum(
        self,
        tensor: tf.Tensor,
        factor: float | None,
        in_place: bool = False,
        root: int | None = None,
    ) -> TensorFuture:
        """Start the sum of `factor * tensor` over the ranks, for a float32 or float64 `tensor`.

        `factor=None` requests an unscaled sum, and must then be None on all ranks. With `in_place`,
        the result overwrites `tensor`. With `root`, the result is defined only on that rank.
        """
        if self.engine.size == 1 or 0 in (get_static_shape(tensor) or ()):
            return lambda: tensor if factor is None or factor == 1 else tensor * factor
        source = self._export_tensor(tensor)
        target = source if in_place else self._allocate_buffer(tuple(tensor.shape), tensor.dtype)
        factor = None if factor is None else float(factor)
        if root is None:
            return target.make_future(self.engine.start_sum(source, target, factor))
        return target.make_future(self.engine.start_reduce(source, target, factor, root))

    def start_broadcast(self, tensor: tf.Tensor | tf.TensorSpec, root: int) -> TensorFuture:
        """Start a broadcast from `root`. On other ranks, `tensor` gives only shape and dtype."""
        is_root = self.engine.rank == root
        if self.engine.size == 1 or 0 in tensor.shape:
            return lambda: tensor if is_root else tf.zeros(tensor.shape, tensor.dtype)
        buffer = (
            self._export_tensor(tensor)
            if is_root
            else self._allocate_buffer(tuple(tensor.shape), tensor.dtype)
        )
        return buffer.make_future(self.engine.start_broadcast(buffer, root))

    def start_alltoall(
        self, tensor: tf.Tensor, send_slices: Sequence[slice], lengths: Sequence[int]
    ) -> TensorFuture:
        """Start sending `tensor[send_slices[r]]` to rank r, and receiving its `lengths[r]` rows."""
        if self.engine.size == 1:
            return lambda: tensor
        target, row_size, counts = self._allocate_rows(tensor, lengths)
        parts = [slice(rows.start * row_size, rows.stop * row_size) for rows in send_slices]
        return target.make_future(
            self.engine.start_alltoall(self._export_tensor(tensor), parts, target, counts)
        )

    def start_allgather(self, tensor: tf.Tensor, lengths: Sequence[int]) -> TensorFuture:
        """Start concatenating `tensor` over the ranks. Rank r has `lengths[r]` rows."""
        if self.engine.size == 1:
            return lambda: tensor
        target, _, counts = self._allocate_rows(tensor, lengths)
        return target.make_future(
            self.engine.start_allgather(self._export_tensor(tensor), target, counts)
        )

    def _allocate_rows(
        self, tensor: tf.Tensor, lengths: Sequence[int]
    ) -> tuple[DLPackBuffer, int, list[int]]:
        """Return a buffer for rows like `tensor`'s, and the element counts per row and per rank."""
        row_size = tensor.shape[1:].num_elements()
        target = self._allocate_buffer((sum(lengths), *tensor.shape[1:]), tensor.dtype)
        return target, row_size, [length * row_size for length in lengths]
