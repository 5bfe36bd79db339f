"""The sum of a chunk over the ranks of one host, through MPI shared memory."""

import shutil
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from ..distributed.buffers import write_scaled_array


class SharedMemoryAllreduce:
    """An allreduce in which each of the first `owner_count` ranks sums one slice of a chunk.

    All ranks then copy the other slices. It uses double buffering: a buffer is rewritten only after
    the next barrier, when every rank has read it, so each phase needs one barrier.
    """

    def __init__(
        self,
        comm: MPI.Intracomm,
        owner_count: int,
        chunk_bytes: int,
        wait_for_requests: Callable[[list[MPI.Request]], None],
    ) -> None:
        self._comm = comm
        self._rank = comm.rank
        self._owner_count = owner_count
        self._wait_for_requests = wait_for_requests
        self._window = MPI.Win.Allocate_shared(2 * chunk_bytes, comm=comm)
        self._window.Lock_all(MPI.MODE_NOCHECK)
        segments: list[Any] = [self._window.Shared_query(rank)[0] for rank in range(comm.size)]
        memories = [np.frombuffer(segment, np.uint8, 2 * chunk_bytes) for segment in segments]
        self._front_buffers = [memory[:chunk_bytes] for memory in memories]
        self._back_buffers = [memory[chunk_bytes:] for memory in memories]

    @staticmethod
    def has_capacity(ranks: int, chunk_bytes: int) -> bool:
        """Return whether /dev/shm is large enough. If not, MPI would fail on only one rank."""
        return shutil.disk_usage("/dev/shm").free > 4 * chunk_bytes * ranks

    def sum_slice(self, term: np.ndarray, factor: float | None, chunk: np.ndarray) -> slice:
        """Write the sum of `factor * term` to this rank's slice of `chunk`; return the slice."""
        share = -(-chunk.size // self._owner_count)
        own = slice(min(self._rank * share, chunk.size), min((self._rank + 1) * share, chunk.size))
        slot = self._view_like_chunk(self._front_buffers[self._rank], chunk)
        for part in slice(own.start), slice(own.stop, None):
            write_scaled_array(term[part], factor, slot[part])
        total = write_scaled_array(term[own], factor, chunk[own])
        for rank, memory in enumerate(self._finish_phase()):
            if rank != self._rank:
                total += self._view_like_chunk(memory, chunk)[own]
        return own

    def allgather_slices(self, chunk: np.ndarray, own: slice) -> None:
        """Complete `chunk` with the slices that the other ranks own."""
        self._view_like_chunk(self._front_buffers[0], chunk)[own] = chunk[own]
        full_view = self._view_like_chunk(self._finish_phase()[0], chunk)
        chunk[: own.start] = full_view[: own.start]
        chunk[own.stop :] = full_view[own.stop :]

    def _finish_phase(self) -> list[np.ndarray]:
        self._window.Sync()
        self._wait_for_requests([self._comm.Ibarrier()])
        self._window.Sync()
        self._front_buffers, self._back_buffers = self._back_buffers, self._front_buffers
        return self._back_buffers

    @staticmethod
    def _view_like_chunk(memory: np.ndarray, chunk: np.ndarray) -> np.ndarray:
        return memory[: chunk.nbytes].view(chunk.dtype)
