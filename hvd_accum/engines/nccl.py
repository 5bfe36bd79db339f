"""The NCCL engine: NCCL for buffers on a GPU, MPI for handshakes and host memory.

Transfers are queued on a dedicated CUDA stream, so TensorFlow computes concurrently. Each
DLPack export waits for TensorFlow's compute stream, so a buffer is complete when NCCL reads it, and
a transfer exports each buffer only once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from ..distributed.buffers import Buffer, export_buffer_views
from ..distributed.engine import WaitFunction
from ..distributed.handshake import allgather_objects, run_and_propagate_errors
from ..distributed.stall_monitor import GPU_BACKOFF, SHUTDOWN
from ..distributed.watchdog import read_start_timeout, watch_start
from .mpi import MpiEngine

if TYPE_CHECKING:
    from .nccl_communicator import Communicator

_DLPACK_CPU = 1
_START = "NCCL's start"
#: Enough for the peers to receive the transfers that have completed on this rank.
_DRAIN_TIMEOUT_SECONDS = 5


class NcclEngine(MpiEngine):
    device_type = "GPU"
    _communicator: Communicator | None = None
    _subgroups: tuple[NcclEngine, ...] = ()

    @property
    def name(self) -> str:  # type: ignore[override]
        return "nccl" if self.device_type == "GPU" else "mpi"

    def connect(self, gpu: int | None) -> None:
        """Create the communicator on the CUDA device `gpu`, or raise on all ranks. Collective."""
        timeout = read_start_timeout()

        def prepare_gpu() -> tuple[bool, bytes | None]:
            if gpu is None:
                raise RuntimeError("TensorFlow sees no GPU")
            self._close_communicator()
            is_memory_low = _import_backend().prepare_gpu(gpu)
            return is_memory_low, _import_backend().create_unique_id() if self.rank == 0 else None

        def create_communicator() -> None:
            with watch_start(self, _START, timeout):
                self._communicator = _import_backend().Communicator(
                    gpu, self.rank, self.size, unique_ids[0], any(low_memory_flags)
                )

        low_memory_flags, unique_ids = zip(*run_and_propagate_errors(self, prepare_gpu, _START))
        run_and_propagate_errors(self, create_communicator, _START)
        self.is_asynchronous = True

    def prepare_device(self, buffer: Buffer) -> None:
        """Connect on the GPU of `buffer`, for a process set or a GPU chosen after `init`."""
        if self.device_type == "GPU":
            gpus = run_and_propagate_errors(
                self, lambda: _import_backend().DeviceArray(buffer).find_gpu(), _START
            )
            gpu = gpus[self.rank]
            is_connected = self._communicator is not None and self._communicator.gpu == gpu
            if not all(allgather_objects(self, is_connected, _START)):
                self.connect(gpu)

    def use_host_memory(self) -> None:
        super().use_host_memory()
        self._close_communicator()
        self.is_asynchronous = self._is_asynchronous_on_host

    def start_sum(self, source: Buffer, target: Buffer, factor: float | None) -> WaitFunction:
        if _is_on_host(target):
            return super().start_sum(source, target, factor)
        return self._start_on_gpu(
            source, target, lambda nccl, *arrays: nccl.enqueue_sum(*arrays, factor, None)
        )

    def start_reduce(
        self, source: Buffer, target: Buffer, factor: float | None, root: int
    ) -> WaitFunction:
        if _is_on_host(target):
            return super().start_reduce(source, target, factor, root)
        return self._start_on_gpu(
            source, target, lambda nccl, *arrays: nccl.enqueue_sum(*arrays, factor, root)
        )

    def start_broadcast(self, buffer: Buffer, root: int) -> WaitFunction:
        if _is_on_host(buffer):
            return super().start_broadcast(buffer, root)
        return self._start_on_gpu(
            buffer, buffer, lambda nccl, array, _: nccl.enqueue_broadcast(array, root)
        )

    def start_allgather(
        self, source: Buffer, target: Buffer, counts: Sequence[int]
    ) -> WaitFunction:
        if _is_on_host(target):
            return super().start_allgather(source, target, counts)
        return self._start_on_gpu(
            source, target, lambda nccl, *arrays: nccl.enqueue_allgather(*arrays, counts)
        )

    def start_alltoall(
        self, source: Buffer, sends: Sequence[slice], target: Buffer, counts: Sequence[int]
    ) -> WaitFunction:
        if _is_on_host(target):
            return super().start_alltoall(source, sends, target, counts)
        return self._start_on_gpu(
            source,
            target,
            lambda nccl, sent, received: nccl.enqueue_alltoall(sent, sends, received, counts),
        )

    def _start_on_gpu(
        self, source: Buffer, target: Buffer, enqueue: Callable[..., Any]
    ) -> WaitFunction:
        """Export both buffers, and call `enqueue`, which returns the transfer's CUDA event."""
        communicator = self._communicator
        if communicator is None:
            raise RuntimeError("A buffer is on a GPU, but the engine has no NCCL communicator.")
        arrays = export_buffer_views(_import_backend().DeviceArray, source, target)
        try:
            event = enqueue(communicator, *arrays)
        except RuntimeError:
            self._abort_on_async_error(communicator)
            raise

        def wait_for_transfer(_kept_alive: object = arrays) -> None:
            monitor = self.create_stall_monitor("a transfer", GPU_BACKOFF)
            while not event.is_done:
                if monitor.back_off(self._peers):
                    self._abort_on_async_error(communicator)
                    self._control.receive_notices()  # a peer may be blocked on our MPI progress
            self._abort_on_async_error(communicator)  # after an error, the result is undefined

        return wait_for_transfer

    def _abort_on_async_error(self, communicator: Communicator) -> None:
        if message := communicator.get_async_error():
            self.abort(f"NCCL failed on rank {self.job_ranks[self.rank]}: {message}")

    def _create_group_engine(self, ranks: Sequence[int]) -> MpiEngine:
        group = super()._create_group_engine(ranks)
        assert isinstance(group, NcclEngine)
        group.device_type = self.device_type
        group.is_asynchronous |= self._communicator is not None
        self._subgroups += (group,)
        return group

    def shutdown(self, message: bytes) -> list[bytes]:
        messages = super().shutdown(message)
        connected_engines = self._list_connected_engines()
        if connected_engines and self._is_external and not self._is_finalized():
            self._control.wait_for_exits(
                self.create_stall_monitor(SHUTDOWN), _DRAIN_TIMEOUT_SECONDS
            )
        for engine in connected_engines:
            engine._close_communicator()
        return messages

    def _list_connected_engines(self) -> list[NcclEngine]:
        engines = [e for subgroup in self._subgroups for e in subgroup._list_connected_engines()]
        return [*engines, self] if self._communicator else engines

    def _close_communicator(self) -> None:
        communicator, self._communicator = self._communicator, None
        if communicator:
            communicator.close()


@functools.cache
def _import_backend() -> ModuleType:
    """Import nccl4py and CUDA on first use, as a job without GPUs has neither."""
    from . import nccl_communicator

    return nccl_communicator


def _is_on_host(buffer: Buffer) -> bool:
    return isinstance(buffer, np.ndarray) or buffer.__dlpack_device__()[0] == _DLPACK_CPU
