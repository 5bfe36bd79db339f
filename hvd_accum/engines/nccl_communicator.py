"""One NCCL communicator, and the only module that calls nccl4py and CUDA.

It passes addresses to nccl4py's low-level bindings. The high-level methods import PyTorch and CuPy
where those are installed, and try both on every buffer of every call.
"""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import nccl.core
import numpy as np
from cuda.bindings import driver
from cuda.core import Device, Event, Stream
from cuda.core.utils import StridedMemoryView
from nccl.bindings import nccl as bindings

from ..distributed.buffers import Buffer, make_consecutive_slices

#: TensorFlow leaves under 2 GiB of a GPU free, which cuBLAS and cuDNN need too.
LOW_MEMORY_BYTES = 4 << 30
#: A channel takes about 12 MiB per connection, and NVLink gets up to 32 channels by default.
_LIMITED_CHANNEL_COUNT = 4

_BYTE = int(nccl.core.NcclDataType.UINT8)
_SUM = int(bindings.RedOp.Sum)
_HOST_SCALAR = int(bindings.ScalarResidence.HostImmediate)
_DEVICE_ORDINAL = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL

#: NCCL allows one thread at a time per GPU, over all communicators.
_lock = threading.RLock()


class DeviceArray:
    """One DLPack export of a contiguous buffer. It keeps the memory alive."""

    def __init__(self, buffer: Buffer) -> None:
        self._view = StridedMemoryView.from_dlpack(buffer, stream_ptr=-1)
        self.address: int = self._view.ptr
        self.dtype: np.dtype = self._view.dtype
        self.size: int = math.prod(self._view.shape)

    def find_gpu(self) -> int:
        """Return the CUDA device ordinal. DLPack has TensorFlow's, which is 0 on a pinned rank."""
        return int(_call_driver(driver.cuPointerGetAttribute, _DEVICE_ORDINAL, self.address)[0])

    def get_byte_range(self, part: slice = slice(None)) -> tuple[int, int]:
        """Return the address of the elements in `part`, and their size in bytes."""
        start, stop, _ = part.indices(self.size)
        return self.address + start * self.dtype.itemsize, (stop - start) * self.dtype.itemsize


def prepare_gpu(gpu: int) -> bool:
    """Make `gpu` current and configure NCCL. Return whether the GPU is low on free memory."""
    # Collectives then allocate their buffers when a communicator is created, not at first use.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    # Send and receive always allocate at first use, for each peer, when TensorFlow has the memory.
    os.environ.setdefault("NCCL_MAX_P2P_NCHANNELS", str(_LIMITED_CHANNEL_COUNT))
    Device(gpu).set_current()
    _get_stream(gpu)
    free_bytes, _ = _call_driver(driver.cuMemGetInfo)
    return free_bytes < LOW_MEMORY_BYTES


def create_unique_id() -> bytes:
    return nccl.core.get_unique_id().as_bytes


class Communicator:
    """An NCCL communicator. Each `enqueue_` method is collective, and returns a CUDA event."""

    def __init__(
        self, gpu: int, rank: int, size: int, unique_id: bytes, limits_channels: bool
    ) -> None:
        """Block until all ranks have connected. `limits_channels` must be equal on all."""
        self.gpu = gpu
        self._rank = rank
        self._handle = bindings.Comm()
        self._stream = _get_stream(gpu)
        self._stream_address = int(self._stream.handle)
        config = nccl.core.NCCLConfig(max_ctas=_LIMITED_CHANNEL_COUNT) if limits_channels else None
        with self._use_gpu():
            identifier = nccl.core.UniqueId.from_bytes(unique_id)
            self._owner = nccl.core.Communicator.init(size, rank, identifier, config)
            self._handle = bindings.Comm(self._owner.ptr)

    def enqueue_sum(
        self, source: DeviceArray, target: DeviceArray, factor: float | None, root: int | None
    ) -> Event:
        """Enqueue the sum of `factor * source` to `root`, or with `root=None` to all ranks."""
        _validate_target(source, target, source.size)
        datatype = _get_datatype(source.dtype)
        with self._use_gpu(source, target):
            op = _SUM
            if factor is not None:
                scalar = np.array([factor], source.dtype)
                op = bindings.red_op_create_pre_mul_sum(
                    scalar.ctypes.data, datatype, _HOST_SCALAR, self._handle
                )
            arguments = source.address, target.address, source.size, datatype, op
            if root is None:
                bindings.all_reduce(*arguments, self._handle, self._stream_address)
            else:
                bindings.reduce(*arguments, root, self._handle, self._stream_address)
            if factor is not None:  # the enqueued sum has its own copy of the factor
                bindings.red_op_destroy(op, self._handle)
            return self._stream.record()

    def enqueue_broadcast(self, array: DeviceArray, root: int) -> Event:
        with self._use_gpu(array):
            self._enqueue_byte_broadcast(array.address, *array.get_byte_range(), root)
            return self._stream.record()

    def enqueue_allgather(
        self, source: DeviceArray, target: DeviceArray, counts: Sequence[int]
    ) -> Event:
        """Enqueue an allgather on the connected rings, so that NCCL allocates no memory."""
        _validate_target(source, target, sum(counts))
        if source.size != counts[self._rank]:
            raise ValueError(f"source has {source.size} elements; expected {counts[self._rank]}.")
        with self._use_gpu(source, target):
            address, byte_count = source.get_byte_range()
            if len(set(counts)) > 1:
                with nccl.core.group():
                    for root, part in enumerate(make_consecutive_slices(counts)):
                        destination, part_bytes = target.get_byte_range(part)
                        origin = address if root == self._rank else destination
                        self._enqueue_byte_broadcast(origin, destination, part_bytes, root)
            elif byte_count:
                bindings.all_gather(
                    address, target.address, byte_count, _BYTE, self._handle, self._stream_address
                )
            return self._stream.record()

    def enqueue_alltoall(
        self,
        source: DeviceArray,
        sends: Sequence[slice],
        target: DeviceArray,
        counts: Sequence[int],
    ) -> Event:
        _validate_target(source, target, sum(counts))
        directions = (
            (bindings.send, source, sends),
            (bindings.recv, target, make_consecutive_slices(counts)),
        )
        with self._use_gpu(source, target):
            with nccl.core.group():
                for enqueue, array, parts in directions:
                    for peer, part in enumerate(parts):
                        address, size = array.get_byte_range(part)
                        if size > 0:
                            enqueue(address, size, _BYTE, peer, self._handle, self._stream_address)
            return self._stream.record()

    def get_async_error(self) -> str | None:
        """Return NCCL's message for a network error. The transfer then usually never completes."""
        with _lock:
            if not self._handle:
                return "the communicator was closed"
            result = self._owner.get_async_error()
            if result in (bindings.Result.Success, bindings.Result.InProgress):
                return None
            return self._append_last_error(nccl.core.get_error_string(result))

    def close(self) -> None:
        """Free the communicator's memory, and cancel its transfers.

        It aborts, since `ncclCommDestroy` waits for the other ranks of the host and for transfers.
        """
        with self._use_gpu():
            self._handle = bindings.Comm()
            self._owner.abort()

    def _enqueue_byte_broadcast(
        self, origin: int, destination: int, byte_count: int, root: int
    ) -> None:
        if byte_count:
            bindings.broadcast(
                origin, destination, byte_count, _BYTE, root, self._handle, self._stream_address
            )

    @contextlib.contextmanager
    def _use_gpu(self, *arrays: DeviceArray) -> Iterator[None]:
        """Hold the lock with this GPU current, and raise NCCL's errors as `RuntimeError`."""
        with _lock:
            Device(self.gpu).set_current()
            for array in set(arrays):
                if array.size and (gpu := array.find_gpu()) != self.gpu:
                    raise ValueError(f"A tensor is on GPU {gpu}, but NCCL uses GPU {self.gpu}.")
            try:
                yield
            except bindings.NCCLError as error:
                raise RuntimeError(self._append_last_error(str(error))) from error

    def _append_last_error(self, summary: str) -> str:
        return ": ".join(filter(None, [summary, bindings.get_last_error(self._handle).strip()]))


def _validate_target(source: DeviceArray, target: DeviceArray, expected_size: int) -> None:
    if (target.dtype, target.size) != (source.dtype, expected_size):
        raise ValueError(
            f"target has {target.size} elements of {target.dtype}; "
            f"expected {expected_size} of {source.dtype}."
        )


@functools.cache
def _get_stream(gpu: int) -> Stream:
    """Return the stream that all communicators share, so that transfers run in call order."""
    return Device(gpu).create_stream()


@functools.cache
def _get_datatype(dtype: np.dtype) -> int:
    return int(nccl.core.NcclDataType(dtype))


def _call_driver(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed with {status!r}")
    return results
