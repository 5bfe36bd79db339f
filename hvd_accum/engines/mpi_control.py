"""The MPI engine's control plane: allgather of small messages, stall detection and shutdown.

An allgather is one non-blocking collective of fixed-size records. A collective does not report
which rank is missing, so ranks also send point-to-point notices, but only during a long wait and
at shutdown.
"""

from __future__ import annotations

import hashlib
import pickle
import struct
import threading
import time
from collections.abc import Callable, Sequence

from mpi4py import MPI

from ..distributed.engine import INLINE_MESSAGE_BYTES
from ..distributed.stall_monitor import StallMonitor

#: The length of a message, and its first `INLINE_MESSAGE_BYTES` bytes, padded with zeros.
_RECORD = struct.Struct(f"<Q{INLINE_MESSAGE_BYTES}s")

# Open MPI 4 sends ordinary messages with the tag of `Create_group`, so no tag is shared.
_NOTICE_TAG = 0
_GROUP_TAG_COUNT = 16383  # two tags per group; MPI guarantees tags up to 32767
_WAITING, _EXITED = range(2)
#: Longer messages are split, as the counts of MPI 3 are C ints.
MAX_MESSAGE_BYTES = 1 << 30


class ControlPlane:
    """The notices of one job. All ranks here are ranks of `comm`, which nothing else may use."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm
        self.rank = comm.rank
        #: By group ID and peer: the index of the last collective that the peer is known to be in.
        self.waiting_indices: dict[tuple[bytes, int], int] = {}
        #: By peer that has exited: the number of collectives that it completed, by group ID.
        self.final_counts: dict[int, dict[bytes, int]] = {}
        self._peers = [rank for rank in range(comm.size) if rank != self.rank]
        self._exit_messages: dict[int, bytes] = {}
        self._groups: dict[tuple[int, ...], ControlGroup] = {}
        self._send_requests: list[MPI.Request] = []
        self._lock = threading.Lock()

    def get_group(self, members: Sequence[int]) -> ControlGroup:
        """Return the group of `members`, which all their engines share. Not collective."""
        return self._groups.setdefault(tuple(members), ControlGroup(self, members))

    def send_notice(self, peers: Sequence[int], notice: tuple[object, ...]) -> None:
        data = pickle.dumps(notice)
        with self._lock:
            self._send_requests = [request for request in self._send_requests if not request.Test()]
            self._send_requests += [self.comm.Isend(data, peer, _NOTICE_TAG) for peer in peers]

    def receive_notices(self) -> None:
        """Process the notices that have arrived, and drive MPI's progress engine."""
        status = MPI.Status()
        with self._lock:
            while message := self.comm.Improbe(MPI.ANY_SOURCE, _NOTICE_TAG, status):
                peer, data = status.Get_source(), bytearray(status.Get_count())
                message.Recv(data)
                kind, first, second = pickle.loads(data)
                if kind == _WAITING:
                    self.waiting_indices[first, peer] = second
                else:
                    self.final_counts[peer], self._exit_messages[peer] = first, second

    def send_exit_notice(self, message: bytes, monitor: StallMonitor) -> None:
        counts = {group.id: group.completed_count for group in self._groups.values()}
        self._exit_messages[self.rank] = message
        self.send_notice(self._peers, (_EXITED, counts, message))
        while not MPI.Request.Testall(self._send_requests):
            self.receive_notices()  # a large send completes only once its peer receives
            monitor.back_off(self._peers)

    def wait_for_exits(self, monitor: StallMonitor, timeout: float) -> list[bytes]:
        """Return the messages of the ranks that exit within `timeout` seconds, in rank order."""
        deadline = time.monotonic() + timeout
        while len(self.final_counts) < len(self._peers) and time.monotonic() < deadline:
            monitor.back_off(self._peers)
            self.receive_notices()
        return [message for _, message in sorted(self._exit_messages.items())]


class ControlGroup:
    """The control collectives of `members`, which must all call them in the same order."""

    def __init__(self, plane: ControlPlane, members: Sequence[int]) -> None:
        self._plane = plane
        self._members = list(members)
        self._rank = self._members.index(plane.rank)
        self._peers = [member for member in members if member != plane.rank]
        self.id = hashlib.blake2b(repr(self._members).encode(), digest_size=8).digest()
        #: Also the index of the current collective. Index 0 is the creation of `_comm`.
        self.completed_count = 0
        self._announced_index = -1
        self._comm: MPI.Intracomm | None = None
        #: Keeps the buffers of a collective alive if an exception interrupts the wait for it.
        self._requests: list[MPI.Request] = []

    def create_communicator(self, is_for_control: bool = False) -> MPI.Intracomm:
        """Create a communicator of the members. It blocks until all of them call it."""
        tag = 1 + 2 * (int.from_bytes(self.id, "little") % _GROUP_TAG_COUNT) + is_for_control
        parent = self._plane.comm
        return parent.Create_group(parent.group.Incl(self._members), tag)

    def allgather(self, message: bytes, monitor: StallMonitor) -> list[bytes]:
        """Return each member's message. Only messages that exceed a record need a second round."""
        comm = self._comm or self._create_control_communicator(monitor)
        records = bytearray(_RECORD.size * len(self._members))
        self._requests = [comm.Iallgather(_RECORD.pack(len(message), message), records)]
        self._wait_until(self._requests[0].Test, monitor)
        lengths, messages = [], []
        for length, inline in _RECORD.iter_unpack(records):
            lengths.append(length)
            messages.append(inline[:length])
        if max(lengths) > INLINE_MESSAGE_BYTES:
            for rank, remainder in self._exchange_remainders(
                comm, message, lengths, monitor
            ).items():
                messages[rank] += remainder
        self.completed_count += 1
        return messages

    def _exchange_remainders(
        self, comm: MPI.Intracomm, message: bytes, lengths: Sequence[int], monitor: StallMonitor
    ) -> dict[int, bytes | bytearray]:
        """Return the part of each rank's message that exceeds a record.

        It uses point-to-point sends, as `Iallgatherv` would limit the total to 2 GiB.
        """
        own_remainder = message[INLINE_MESSAGE_BYTES:]
        remainders: dict[int, bytes | bytearray] = {self._rank: own_remainder}
        self._requests = requests = []
        for rank, length in enumerate(lengths):
            if rank == self._rank:
                continue
            if length > INLINE_MESSAGE_BYTES:
                remainders[rank] = bytearray(length - INLINE_MESSAGE_BYTES)
                requests += [comm.Irecv(part, rank) for part in _split_message(remainders[rank])]
            requests += [comm.Isend(part, rank) for part in _split_message(own_remainder)]
        self._wait_until(lambda: MPI.Request.Testall(requests), monitor)
        return remainders

    def _create_control_communicator(self, monitor: StallMonitor) -> MPI.Intracomm:
        """Create the control communicator once all members have sent a notice.

        `Create_group` alone would block without a stall warning.
        """

        def are_all_peers_waiting() -> bool:
            self._plane.receive_notices()
            return not self._find_missing_peers()

        self._send_wait_notice()
        self._wait_until(are_all_peers_waiting, monitor)
        self._comm = self.create_communicator(is_for_control=True)
        self.completed_count += 1
        return self._comm

    def _wait_until(self, is_complete: Callable[[], bool], monitor: StallMonitor) -> None:
        missing_peers = self._peers
        while not is_complete():
            if not monitor.back_off(missing_peers):
                continue
            self._plane.receive_notices()
            self._abort_if_peer_exited(monitor)
            missing_peers = self._find_missing_peers()
            # An immediate reply keeps this rank out of the peer's stall warning.
            if len(missing_peers) < len(self._peers) or monitor.is_near_stall():
                self._send_wait_notice()
            missing_peers = missing_peers or self._peers

    def _send_wait_notice(self) -> None:
        if self._announced_index < self.completed_count:
            self._announced_index = self.completed_count
            self._plane.send_notice(self._peers, (_WAITING, self.id, self.completed_count))

    def _find_missing_peers(self) -> list[int]:
        indices = self._plane.waiting_indices
        return [p for p in self._peers if indices.get((self.id, p), -1) < self.completed_count]

    def _abort_if_peer_exited(self, monitor: StallMonitor) -> None:
        """Abort the job if a peer has exited without completing the current collective."""
        for peer, counts in list(self._plane.final_counts.items()):
            if peer in self._peers and counts.get(self.id, 0) <= self.completed_count:
                monitor.abort(
                    f"rank {peer} exited while rank {monitor.rank} was in {monitor.purpose}"
                )


def _split_message(data: bytes | bytearray) -> list[memoryview]:
    view, size = memoryview(data), MAX_MESSAGE_BYTES
    return [view[start : start + size] for start in range(0, len(view), size)]
