"""The engine interface, with default transfers that are built on `allgather_bytes`."""

from __future__ import annotations

import os
import pickle
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import reduce

import numpy as np

from ..diagnostics.log import logger
from .buffers import (
    Buffer,
    export_buffer_views,
    get_host_view,
    make_consecutive_slices,
    view_as_bytes,
    write_scaled_array,
)
from .stall_monitor import CPU_BACKOFF, Backoff, StallMonitor

#: Blocks until a transfer is complete. Its buffers must not be accessed before that.
WaitFunction = Callable[[], object]

#: The longest message that `allgather_bytes` sends in one round: a handshake header and 256 bytes.
INLINE_MESSAGE_BYTES = 280

REDUCE_FUNCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "product": np.multiply,
}


def skip_wait() -> None:
    """Return at once. This is the `WaitFunction` of a transfer that is already complete."""


class Engine(ABC):
    """The transport of a process group. Only `allgather_bytes` may precede a handshake."""

    name: str
    #: The preferred device of a transfer's buffers. Host memory is always accepted.
    device_type = "CPU"
    #: Whether transfers run in the background, so that starting them early saves time.
    is_asynchronous = False
    #: Whether `self_check` has run.
    is_checked = False

    def __init__(self, rank: int, hosts: Sequence[Hashable]) -> None:
        """Derive the topology from `hosts`, which has each rank's host identifier."""
        self.rank = rank
        self.size = len(hosts)
        #: The job-wide rank of each member of this group, for messages.
        self.job_ranks = list(range(self.size))
        self.ranks_by_host: list[list[int]] = [
            [peer for peer, peer_host in enumerate(hosts) if peer_host == host]
            for host in dict.fromkeys(hosts)
        ]
        self.local_ranks = next(ranks for ranks in self.ranks_by_host if rank in ranks)
        self.local_rank = self.local_ranks.index(rank)
        self.cross_ranks = [
            ranks[self.local_rank] for ranks in self.ranks_by_host if len(ranks) > self.local_rank
        ]

    @abstractmethod
    def allgather_bytes(self, message: bytes, purpose: str) -> list[bytes]:
        """Return every rank's `message`. Report stalled and exited ranks, citing `purpose`."""

    def allreduce(self, flat: np.ndarray, op: str = "sum") -> None:
        """Reduce `flat` over the ranks in place, with a bitwise identical result on each."""
        parts = self.allgather_bytes(flat.tobytes(), "allreduce")
        flat[:] = reduce(REDUCE_FUNCTIONS[op], [np.frombuffer(part, flat.dtype) for part in parts])

    def start_sum(self, source: Buffer, target: Buffer, factor: float | None) -> WaitFunction:
        """Make `target` the sum over ranks of `factor * source`. They may be one buffer.

        `factor=None` is a plain sum, which NCCL can offload to an NVLink switch. Float factors may
        differ between ranks, but either all ranks pass None or none does.
        """
        terms, total = export_buffer_views(get_host_view, source, target)
        with np.errstate(all="ignore"):
            self.allreduce(write_scaled_array(terms, factor, total))
        return skip_wait

    def start_reduce(
        self, source: Buffer, target: Buffer, factor: float | None, root: int
    ) -> WaitFunction:
        """Start a sum like `start_sum`, whose result only rank `root` needs."""
        return self.start_sum(source, target, factor)

    def start_broadcast(self, buffer: Buffer, root: int) -> WaitFunction:
        """Overwrite `buffer` with that of rank `root`, where it is only read."""
        data = view_as_bytes(get_host_view(buffer))
        parts = self.allgather_bytes(data.tobytes() if self.rank == root else b"", "broadcast")
        if self.rank != root:
            data[:] = np.frombuffer(parts[root], np.uint8)
        return skip_wait

    def start_alltoall(
        self, source: Buffer, sends: Sequence[slice], target: Buffer, counts: Sequence[int]
    ) -> WaitFunction:
        """Send `source[sends[r]]` to rank r. Fill `target` with `counts[r]` values from each."""
        messages = self.allgather_bytes(
            pickle.dumps((get_host_view(source), list(sends))), "alltoall"
        )
        received = get_host_view(target)
        for part, (values, peer_sends) in zip(
            make_consecutive_slices(counts), map(pickle.loads, messages)
        ):
            received[part] = values[peer_sends[self.rank]]
        return skip_wait

    def start_allgather(
        self, source: Buffer, target: Buffer, counts: Sequence[int]
    ) -> WaitFunction:
        """Fill `target` with each rank's `source`, which has `counts[r]` values on rank r."""
        sends = [slice(0, counts[self.rank])] * self.size
        return self.start_alltoall(source, sends, target, counts)

    def get_hierarchy(self) -> tuple[Engine | None, Engine | None]:
        """Return the engine within this host and the engine across hosts, or None for either.

        The first rank of each host always has an engine across hosts.
        """
        return None, self

    def prepare_device(self, buffer: Buffer) -> None:
        """Prepare for transfers on the device of `buffer`. Collective."""
        return None

    def use_host_memory(self) -> None:
        """Send all further buffers through host memory, and release GPU resources. Collective."""
        self.device_type = "CPU"

    def create_subgroup(self, ranks: Sequence[int], process_set: object) -> Engine:
        """Return the engine of `ranks`. Only real Horovod needs their `process_set`."""
        raise NotImplementedError(
            f"The {self.name} engine has no process sets. Start the job with MPI to use them."
        )

    def shutdown(self, message: bytes) -> list[bytes]:
        """Send `message` as this rank's exit notice, and return the exit messages received."""
        return [message]

    def abort(self, reason: str) -> None:
        """Log `reason`, and terminate all ranks with a non-zero status."""
        logger.critical("%s. Ending the job.", reason)
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # launchers drop output that is still buffered
        self._terminate_job()

    def _terminate_job(self) -> None:
        os._exit(1)

    def create_stall_monitor(self, purpose: str, backoff: Backoff = CPU_BACKOFF) -> StallMonitor:
        return StallMonitor(self.job_ranks[self.rank], purpose, self.abort, backoff)


class SingleRankEngine(Engine):
    """The engine of a process group that has one rank."""

    name = "single"

    def __init__(self) -> None:
        super().__init__(0, [0])

    def allgather_bytes(self, message: bytes, purpose: str) -> list[bytes]:
        return [message]
