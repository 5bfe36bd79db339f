"""Process sets, and the `init` that registers them."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

import tensorflow as tf

from .. import runtime
from ..compat.patches import ensure_keras_patched
from ..compat.types import ProcessSetLike
from ..distributed.engine import Engine
from ..distributed.handshake import CollectiveSignature, perform_handshake
from ..ops.collectives import get_ranks
from ..ops.objects import allgather_object, run_python_collective

if TYPE_CHECKING:
    from mpi4py import MPI

_Registry = dict[tuple[int, ...], int]
_registries: weakref.WeakKeyDictionary[Engine, _Registry] = weakref.WeakKeyDictionary()


def get_registry() -> _Registry:
    """Return the id of each registered group of ranks. The registry lasts until `shutdown`."""
    engine = runtime.get_engine()
    return _registries.setdefault(engine, {tuple(range(engine.size)): 0})


class ProcessSet:
    """A subset of the job's ranks, for the `process_set` argument of collectives and optimizers.

    Every rank, member or not, must register it with `init(process_sets=)` or `add_process_set`.

    Args:
        ranks_or_comm: A list of distinct ranks, or an mpi4py communicator.

    Example:
        ```python
        process_set = hvd.add_process_set(hvd.ProcessSet([0]))
        if process_set.included():
            total = hvd.allreduce(tf.ones(3), op=hvd.Sum, process_set=process_set)
        hvd.remove_process_set(process_set)
        ```
    """

    def __init__(self, ranks_or_comm: Iterable[int] | MPI.Comm) -> None:
        self.mpi_comm: MPI.Comm | None = None
        self._ranks: list[int] | None = None
        if hasattr(ranks_or_comm, "Get_group"):
            self.mpi_comm = cast("MPI.Comm", ranks_or_comm)
        else:
            self._ranks = _validate_ranks(ranks_or_comm)

    @property
    def ranks(self) -> list[int] | None:
        """The members in ascending order. For a communicator, None until it is registered."""
        return self._ranks

    @property
    def process_set_id(self) -> int | None:
        """The id that registration assigned, or None if the set is not registered."""
        return get_registry().get(tuple(self.ranks or ())) if runtime.is_initialized() else None

    def size(self) -> int | None:
        """Return the number of members, or None if the set is not registered."""
        return None if self.process_set_id is None else get_group_size(self)

    def rank(self) -> int | None:
        """Return this process's index among the members, or None if the set is not registered."""
        return None if self.process_set_id is None else runtime.get_engine(self).rank

    def included(self) -> bool | None:
        """Return whether this process is a member, or None if `ranks` is None."""
        return None if self.ranks is None else runtime.rank() in self.ranks

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"


class _Everyone(ProcessSet):
    """The class of `global_process_set`. Pickled models refer to it by name and module."""

    process_set_id = 0

    def __init__(self) -> None:
        self.mpi_comm = None

    @property
    def ranks(self) -> list[int] | None:
        return list(range(runtime.size())) if runtime.is_initialized() else None


global_process_set: ProcessSet = _Everyone()


def _validate_ranks(ranks: Iterable[int]) -> list[int]:
    message = (
        f"ranks_or_comm must be a list of distinct ranks or an mpi4py communicator; got {ranks!r}."
    )
    try:
        members = sorted(map(operator.index, ranks))
    except TypeError:
        raise ValueError(message) from None
    if not members or members[0] < 0 or len(set(members)) < len(members):
        raise ValueError(message)
    return members


def get_group_size(process_set: ProcessSetLike | None) -> int:
    return len(get_ranks(process_set))


def init(
    comm: MPI.Intracomm | list[int] | None = None,
    process_sets: Iterable[ProcessSet] | str | None = None,
    *,
    server: tf.distribute.Server | None = None,
) -> None:
    """Connect this process to the job, and register `process_sets`.

    Call it before TensorFlow runs any op: by default it assigns each rank one GPU and an equal
    share of the host's CPU threads. Without a launcher, the job has one rank.

    Args:
        comm: An mpi4py communicator, or a list of ranks, to use instead of all ranks.
        process_sets: The process sets to register. Horovod's `"dynamic"` is accepted, but
            `add_process_set` works without it.
        server: This worker's `tf.distribute.Server`, to communicate through the `ps` tasks of its
            cluster instead of MPI.

    Example:
        ```python
        hvd.init()
        print(f"rank {hvd.rank()} of {hvd.size()}")
        ```
    """
    is_dynamic = isinstance(process_sets, str) and process_sets.lower() == "dynamic"
    initial_sets: list[Any] = [] if is_dynamic else list(process_sets or ())
    if not all(isinstance(item, ProcessSet) for item in initial_sets):
        raise ValueError(
            f'process_sets must be a list of ProcessSet or "dynamic"; got {process_sets!r}.'
        )
    runtime.init(None if comm == [] else comm, server=server)
    ensure_keras_patched()
    for process_set in initial_sets:
        _register_process_set(process_set)


def add_process_set(process_set: ProcessSet | Iterable[int] | MPI.Comm) -> ProcessSet:
    """Register a process set. Collective over all ranks of the job, members or not.

    Args:
        process_set: A `ProcessSet`, a list of ranks, or an mpi4py communicator.

    Returns:
        The registered `ProcessSet`.

    Example:
        ```python
        even_ranks = hvd.add_process_set(range(0, hvd.size(), 2))
        hvd.remove_process_set(even_ranks)
        ```
    """
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if not _register_process_set(process_set):
        raise ValueError(
            f"{process_set} is already registered. Reuse it, or call remove_process_set first."
        )
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregister a process set. Collective over all ranks of the job, members or not.

    Args:
        process_set: The set to unregister.

    Returns:
        Whether it was removed: False for the global set and for an unregistered one.

    Example:
        ```python
        process_set = hvd.add_process_set([0])
        assert hvd.remove_process_set(process_set)
        ```
    """
    if not process_set.process_set_id:
        return False
    _require_equal_members("remove_process_set", process_set)
    del get_registry()[tuple(get_ranks(process_set))]
    return True


def _register_process_set(process_set: ProcessSet) -> bool:
    """Register `process_set`, and return whether that added a group of ranks. Collective."""
    if process_set.mpi_comm is None:
        _require_equal_members("add_process_set", process_set)
        groups = [get_ranks(process_set)]
    else:  # a split communicator defines one group per color
        groups_by_rank = _gather_communicator_ranks(process_set.mpi_comm)
        process_set._ranks = groups_by_rank[runtime.rank()] or None
        groups = [group for group in groups_by_rank if group]
    if invalid_ranks := [rank for group in groups for rank in group if rank >= runtime.size()]:
        raise ValueError(
            f"process_set contains rank {invalid_ranks[0]}, but the job has {runtime.size()} "
            f"ranks. Use ranks from 0 to {runtime.size() - 1}."
        )
    registry = get_registry()
    previous_count = len(registry)
    for group in groups:
        free_id = next(i for i in itertools.count() if i not in registry.values())
        registry.setdefault(tuple(group), free_id)
    return len(registry) > previous_count


def _require_equal_members(kind: str, process_set: ProcessSet) -> None:
    signature = CollectiveSignature({"the members": tuple(get_ranks(process_set))})
    run_python_collective(lambda engine: perform_handshake(engine, kind, signature))


def _gather_communicator_ranks(comm: MPI.Comm) -> list[list[int]]:
    """Return, for each rank of the job, the ranks that share its `comm`. Collective."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    peers = [] if comm == MPI.COMM_NULL else comm.group.Translate_ranks(None, world.group)
    world_ranks, all_peers = zip(*allgather_object((world.rank, peers), name="a process set"))
    return [
        [rank for rank, world_rank in enumerate(world_ranks) if world_rank in group]
        for group in all_peers
    ]
