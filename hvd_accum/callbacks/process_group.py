"""The group of ranks that train one model, and its collectives on Python objects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from .. import runtime
from ..compat.types import ProcessSetLike
from ..core.controller import StepController
from ..core.metadata import OPTIONAL_BARRIER
from ..distributed.handshake import CollectiveSignature, perform_handshake
from ..ops.collectives import get_group_rank, get_ranks
from ..ops.objects import allgather_object, run_python_collective
from ..runtime import preemption

T = TypeVar("T")

_BETWEEN_BATCHES_SIGNATURE = CollectiveSignature({"the call site": "a call between batches"})


class ProcessGroup(NamedTuple):
    """The members of a process set, or this rank only if it is not a member."""

    #: The members' ranks in the job, in ascending order.
    ranks: Sequence[int]
    process_set: ProcessSetLike | None = None

    @classmethod
    def from_controllers(cls, controllers: Sequence[StepController]) -> ProcessGroup:
        """Return the group of the first controller's process set. The default is all ranks."""
        return cls.from_process_set(controllers[0].options.process_set if controllers else None)

    @classmethod
    def from_process_set(cls, process_set: ProcessSetLike | None) -> ProcessGroup:
        ranks = get_ranks(process_set)
        return cls(ranks, process_set) if runtime.rank() in ranks else cls.create_single_rank()

    @classmethod
    def create_single_rank(cls) -> ProcessGroup:
        return cls([runtime.rank()])

    @property
    def is_single_rank(self) -> bool:
        return len(self.ranks) == 1

    @property
    def group_rank(self) -> int:
        """The index of this rank in `ranks`."""
        return 0 if self.is_single_rank else get_group_rank(self.process_set)

    def allgather(self, value: T, purpose: str) -> list[T]:
        """Return every member's `value`. All members must pass the same `purpose`. Collective."""
        if self.is_single_rank:
            return [value]
        return allgather_object(value, name=purpose, process_set=self.process_set)

    def require_equal(self, values: Mapping[str, object], purpose: str) -> None:
        """Raise on all members unless they pass the same `values`. Collective."""
        if not self.is_single_rank:
            signature = CollectiveSignature(values)
            run_python_collective(
                lambda engine: perform_handshake(engine, purpose, signature), self.process_set
            )

    def try_allgather(self, purpose: str, value: T) -> list[T] | None:
        """Return every member's small `value`, or None unless all call this with `purpose`.

        It is safe with uneven shards, because it returns None if another member is in an update or
        a flush.
        """
        if self.is_single_rank:
            return [value]
        handshake = run_python_collective(
            lambda engine: perform_handshake(
                engine, OPTIONAL_BARRIER, _BETWEEN_BATCHES_SIGNATURE, (purpose, value)
            ),
            self.process_set,
        )
        if len(handshake.callers) < len(self.ranks):
            return None
        purposes, values = zip(*handshake.data)
        return list(values) if set(purposes) == {purpose} else None

    def try_barrier(self, purpose: str) -> bool:
        """Return whether there are several members, and all of them call this with `purpose`."""
        return not self.is_single_rank and self.try_allgather(purpose, None) is not None

    def allreduce_any(self, purpose: str, flag: bool = False) -> bool:
        """Return whether any member passed a true `flag` or has received SIGTERM.

        The result is False unless all members call this with `purpose`.
        """
        reports = self.try_allgather(purpose, (flag, preemption.is_signal_received))
        if reports is None:
            return False
        flags, signal_flags = zip(*reports)
        if any(signal_flags):
            preemption.confirm_preemption()
        return any(flags) or any(signal_flags)
