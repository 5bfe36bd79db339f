"""The MPI engine. Importing this module starts MPI."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Self, TypeVar

import numpy as np
from mpi4py import MPI

from ..diagnostics.log import logger
from ..distributed.buffers import (
    Buffer,
    export_buffer_views,
    get_host_view,
    make_consecutive_slices,
    view_as_bytes,
    write_scaled_array,
)
from ..distributed.engine import Engine, WaitFunction, skip_wait
from ..distributed.stall_monitor import SHUTDOWN
from .mpi_control import MAX_MESSAGE_BYTES, ControlPlane
from .shared_memory import SharedMemoryAllreduce

_Result = TypeVar("_Result")

_OPS = {"sum": MPI.SUM, "min": MPI.MIN, "max": MPI.MAX, "product": MPI.PROD}
_CHUNK_BYTES = 1 << 20  # smaller ones cost more barriers, larger ones more shared memory
_SMALL_BYTES = 1 << 15  # below this, the barriers cost more than shared memory saves
_CHUNKS_IN_FLIGHT = 4
_SUM_TAG, _REDUCE_TAG, _ALLTOALL_TAG = range(3)

_background = ThreadPoolExecutor(1, "hvd_accum")


class MpiEngine(Engine):
    """An engine for host memory. `mpi_control` sends handshakes, on a separate communicator."""

    name = "mpi"

    def __init__(
        self,
        control: ControlPlane,
        job_hosts: Sequence[int],
        members: Sequence[int],
        is_external: bool,
        uses_background_thread: bool,
    ) -> None:
        super().__init__(members.index(control.rank), [job_hosts[member] for member in members])
        self.job_ranks = list(members)
        self._control = control
        self._control_group = control.get_group(members)
        self._job_hosts = job_hosts
        self._uses_background_thread = uses_background_thread
        self._is_external = is_external
        self._peers = [member for member in members if member != control.rank]
        self._pending_receives: deque[Callable[[], None]] = deque()
        self._is_asynchronous_on_host = uses_background_thread and len(self.ranks_by_host) > 1
        self.is_asynchronous = self._is_asynchronous_on_host

    @classmethod
    def start(cls, comm: MPI.Intracomm = MPI.COMM_WORLD, is_external: bool = False) -> Self:
        """Create the engine of `comm`. `is_external` means that Horovod initialized MPI."""
        duplicate, request = comm.Idup()
        ranks = range(comm.size)
        cls(ControlPlane(comm), ranks, ranks, is_external, False)._wait_for_requests(
            [request], "start-up"
        )
        local = duplicate.Split_type(MPI.COMM_TYPE_SHARED)
        host = local.bcast(duplicate.rank)
        hosts, thread_levels = zip(*duplicate.allgather((host, MPI.Query_thread())))
        local.Free()
        if min(thread_levels) < MPI.THREAD_SERIALIZED and duplicate.rank == 0:
            logger.warning(
                "MPI was initialized below MPI_THREAD_SERIALIZED, but collectives in a graph run "
                "on TensorFlow's threads. Set mpi4py.rc.thread_level to 'multiple' or 'serialized'."
            )
        uses_background_thread = len(set(hosts)) > 1 and min(thread_levels) == MPI.THREAD_MULTIPLE
        return cls(ControlPlane(duplicate), hosts, ranks, is_external, uses_background_thread)

    def allgather_bytes(self, message: bytes, purpose: str) -> list[bytes]:
        return self._control_group.allgather(message, self.create_stall_monitor(purpose))

    def _wait_for_requests(self, requests: list[MPI.Request], purpose: str = "a transfer") -> None:
        monitor = self.create_stall_monitor(purpose)
        while not MPI.Request.Testall(requests):
            monitor.back_off(self._peers)

    @cached_property
    def comm(self) -> MPI.Intracomm:
        """The communicator for transfers. It is created on first use, after a handshake."""
        return self._control_group.create_communicator()

    def allreduce(self, flat: np.ndarray, op: str = "sum") -> None:
        for chunk in _split_chunks(flat, _CHUNK_BYTES):
            self.comm.Allreduce(MPI.IN_PLACE, chunk, _OPS[op])

    def _submit_transfer(
        self, transfer: Callable[..., _Result], *arguments: object
    ) -> Callable[[], _Result]:
        """Run `transfer` in the background between hosts, and inline within one host.

        Within a host a transfer is CPU-bound, so a thread would hide nothing.
        """
        if self._uses_background_thread:
            return _background.submit(transfer, *arguments).result
        result = transfer(*arguments)
        return lambda: result

    def start_sum(self, source: Buffer, target: Buffer, factor: float | None) -> WaitFunction:
        return self._submit_transfer(
            self._sum_chunks, *export_buffer_views(get_host_view, source, target), factor
        )

    def _sum_chunks(self, source: np.ndarray, target: np.ndarray, factor: float | None) -> None:
        """Scale each chunk, sum it within the host and send it, while it is in the CPU cache."""
        host, link = self._shared_memory_hierarchy if source.nbytes > _SMALL_BYTES else (None, self)
        in_flight: deque[tuple[np.ndarray, slice, WaitFunction]] = deque()

        def limit_pending_transfers(count: int) -> None:
            while len(in_flight) > count:
                chunk, own, wait_for_transfer = in_flight.popleft()
                wait_for_transfer()
                if host:
                    host.allgather_slices(chunk, own)

        with np.errstate(all="ignore"):
            for term, chunk in zip(
                _split_chunks(source, _CHUNK_BYTES), _split_chunks(target, _CHUNK_BYTES)
            ):
                own = host.sum_slice(term, factor, chunk) if host else slice(None)
                if not host:
                    write_scaled_array(term, factor, chunk)
                in_flight.append((chunk, own, link._post_sum(chunk[own]) if link else skip_wait))
                limit_pending_transfers(_CHUNKS_IN_FLIGHT if len(self.ranks_by_host) > 1 else 0)
            limit_pending_transfers(0)

    def _post_sum(self, flat: np.ndarray) -> WaitFunction:
        if self.size != 2:  # MPI's blocking allreduce is much faster than its non-blocking one
            self.allreduce(flat)
            return skip_wait
        received, peer = np.empty_like(flat), 1 - self.rank
        requests = [
            self.comm.Irecv(received, peer, _SUM_TAG),
            self.comm.Isend(flat, peer, _SUM_TAG),
        ]
        MPI.Request.Testall(requests)  # starts the transfers

        def wait_for_transfer() -> None:
            self._wait_for_requests(requests)
            np.add(flat, received, out=flat)

        return wait_for_transfer

    def start_reduce(
        self, source: Buffer, target: Buffer, factor: float | None, root: int
    ) -> WaitFunction:
        """Post the sends, and defer the root's receives to the wait, so roots sum in parallel."""
        if 1 < len(self.ranks_by_host) < self.size:  # summing within each host sends less
            return self.start_sum(source, target, factor)
        requests = []
        if self.rank == root:
            views = export_buffer_views(get_host_view, source, target)
            self._pending_receives.append(partial(self._receive_and_sum, *views, factor))
        else:
            parts = _split_chunks(get_host_view(source), _CHUNK_BYTES)
            if factor is not None:
                parts.insert(0, np.array([factor], np.float64))
            requests = [self.comm.Isend(part, root, _REDUCE_TAG) for part in parts]

        def wait_for_transfer() -> None:
            while self._pending_receives:
                self._pending_receives.popleft()()
            self._wait_for_requests(requests)

        return wait_for_transfer

    def _receive_and_sum(
        self, source: np.ndarray, target: np.ndarray, factor: float | None
    ) -> None:
        peers = [rank for rank in range(self.size) if rank != self.rank]

        def receive_rows(rows: np.ndarray) -> np.ndarray:
            self._wait_for_requests(
                [self.comm.Irecv(row, p, _REDUCE_TAG) for row, p in zip(rows, peers)]
            )
            return rows

        factors = [None] * len(peers)
        if factor is not None:
            factors = receive_rows(np.empty((len(peers), 1)))[:, 0].tolist()
        scratch = np.empty(
            (len(peers), min(source.size, _CHUNK_BYTES // source.itemsize)), source.dtype
        )
        with np.errstate(all="ignore"):
            for term, chunk in zip(
                _split_chunks(source, _CHUNK_BYTES), _split_chunks(target, _CHUNK_BYTES)
            ):
                received = receive_rows(scratch[:, : chunk.size])
                write_scaled_array(term, factor, chunk)
                for row, peer_factor in zip(received, factors):
                    chunk += write_scaled_array(row, peer_factor, row)

    def start_broadcast(self, buffer: Buffer, root: int) -> WaitFunction:
        """Post a non-blocking broadcast, so that several roots use both directions of a link."""
        parts = _split_messages(get_host_view(buffer))
        get_requests = self._submit_transfer(
            lambda: [self.comm.Ibcast(part, root) for part in parts]
        )
        return lambda: self._wait_for_requests(get_requests())

    def start_alltoall(
        self, source: Buffer, sends: Sequence[slice], target: Buffer, counts: Sequence[int]
    ) -> WaitFunction:
        full_view, scratch = export_buffer_views(get_host_view, source, target)
        outgoing, incoming = (
            [full_view[s] for s in sends],
            [scratch[s] for s in make_consecutive_slices(counts)],
        )
        comm, requests = self.comm, []  # posted at once, so that the link is never idle
        for distance in range(1, self.size):
            left, right = (self.rank - distance) % self.size, (self.rank + distance) % self.size
            requests += [
                comm.Irecv(p, left, _ALLTOALL_TAG) for p in _split_messages(incoming[left])
            ]
            requests += [
                comm.Isend(p, right, _ALLTOALL_TAG) for p in _split_messages(outgoing[right])
            ]
        incoming[self.rank][:] = outgoing[self.rank]
        MPI.Request.Testall(requests)  # advances earlier transfers, at less cost than a thread
        return lambda: self._wait_for_requests(requests)

    def get_hierarchy(self) -> tuple[Engine | None, Engine | None]:
        return self._hierarchy if len(self.ranks_by_host) > 1 else super().get_hierarchy()

    @cached_property
    def _hierarchy(self) -> tuple[MpiEngine | None, MpiEngine | None]:
        host = self._create_group_engine(self.local_ranks) if len(self.local_ranks) > 1 else None
        owns_a_slice = self.local_rank < min(map(len, self.ranks_by_host))
        crosses = owns_a_slice and len(self.ranks_by_host) > 1
        return host, self._create_group_engine(self.cross_ranks) if crosses else None

    @cached_property
    def _shared_memory_hierarchy(self) -> tuple[SharedMemoryAllreduce | None, MpiEngine | None]:
        if not self.comm.allreduce(
            SharedMemoryAllreduce.has_capacity(len(self.local_ranks), _CHUNK_BYTES), MPI.LAND
        ):
            return None, self
        (host, link), owner_count = self._hierarchy, min(map(len, self.ranks_by_host))
        return SharedMemoryAllreduce(
            host.comm, owner_count, _CHUNK_BYTES, host._wait_for_requests
        ) if host else None, link

    def create_subgroup(self, ranks: Sequence[int], process_set: object) -> Engine:
        return self._create_group_engine(ranks)

    def _create_group_engine(self, ranks: Sequence[int]) -> MpiEngine:
        members = [self.job_ranks[rank] for rank in ranks]
        return type(self)(
            self._control, self._job_hosts, members, self._is_external, self._uses_background_thread
        )

    def shutdown(self, message: bytes) -> list[bytes]:
        if self._is_finalized():
            return [message]
        monitor = self.create_stall_monitor(SHUTDOWN)
        if self._is_external:
            # A peer may be inside the other library, which detects only its own shutdown.
            self._control.send_exit_notice(b"", monitor)
            return [message]
        self._control.send_exit_notice(message, monitor)
        return self._control.wait_for_exits(monitor, math.inf)

    @staticmethod
    def _is_finalized() -> bool:
        return MPI.Is_finalized()

    def _terminate_job(self) -> None:
        if not MPI.Is_finalized():
            MPI.COMM_WORLD.Abort(1)
        super()._terminate_job()


def _split_chunks(flat: np.ndarray, size_in_bytes: int) -> list[np.ndarray]:
    step = size_in_bytes // flat.itemsize
    return [flat[start : start + step] for start in range(0, flat.size, step)]


def _split_messages(flat: np.ndarray) -> list[np.ndarray]:
    return _split_chunks(view_as_bytes(flat), MAX_MESSAGE_BYTES)
