"""The process-wide state of the job: its engine, its start and shutdown, and this rank's index."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..compat import exits
from ..compat.patches import undo_patches
from ..diagnostics import log, timeline
from ..distributed.engine import Engine, SingleRankEngine
from ..distributed.handshake import allgather_objects, perform_handshake
from . import environment
from .engine_selection import get_initialized_horovod, start_engine

if TYPE_CHECKING:
    import tensorflow as tf
    from mpi4py import MPI

    from ..compat.types import ProcessSetLike

_engine: Engine | None = None
_subgroups: dict[tuple[int, ...], Engine] = {}
_init_lock = threading.Lock()
#: The remaining steps of this rank's shutdown.
_shutdown_stack = contextlib.ExitStack()
#: Called after all ranks have shut down, if none has failed.
_success_callbacks: list[Callable[[], None]] = []


def init(
    comm: MPI.Intracomm | Sequence[int] | None = None, *, server: tf.distribute.Server | None = None
) -> None:
    """Connect this process to the job, and select its GPU. A second call does nothing.

    Args:
        comm: An mpi4py communicator or a list of ranks, to use instead of all ranks.
        server: This worker's `tf.distribute.Server`. The workers then communicate through the
            cluster's ps tasks instead of MPI.
    """
    global _engine
    with _init_lock:
        if _engine is not None:
            return
        log.configure_logging()
        _shutdown_stack.close()
        if environment.has_peers():  # a failure during start-up must end the job too
            _abort_job_on_failure(SingleRankEngine(), "this rank")
        _engine = start_engine(comm, server)
        _register_shutdown_at_exit()
        if _engine.size > 1:
            _abort_job_on_failure(_engine, f"rank {_engine.rank}")
    log.logger.info("rank %d of %d uses the %s engine", _engine.rank, _engine.size, _engine.name)
    if get_initialized_horovod():
        return  # Horovod writes the timeline file
    if path := os.environ.get("HOROVOD_TIMELINE"):
        start_timeline(path)


def shutdown() -> None:
    """Disconnect this rank from the job. This also happens automatically at exit."""
    global _engine
    if _engine is None:
        return
    _shutdown_stack.callback(_shut_down_engine, _engine, timeline.active)
    _engine = timeline.active = None
    _subgroups.clear()
    undo_patches()
    # In the `finally` of a failing script, waiting for the others would hide the failure.
    if not exits.is_failure(sys.exc_info()[1]):
        _shutdown_stack.close()


def _shut_down_engine(engine: Engine, trace: timeline.Timeline | None) -> None:
    exit_messages = engine.shutdown(pickle.dumps(trace.events if trace else []))
    if trace and engine.rank == 0:
        trace.write_file([pickle.loads(message) for message in exit_messages])
    while _success_callbacks:
        _success_callbacks.pop()()


def register_success_callback(action: Callable[[], None]) -> None:
    """Call `action` at shutdown, unless the script fails on any rank."""
    if get_engine().size == 1 and not _success_callbacks:  # a larger job aborts on failure
        _shutdown_stack.enter_context(
            exits.watch_exit(lambda description: _success_callbacks.clear())
        )
    _success_callbacks.append(action)


def _abort_job_on_failure(engine: Engine, subject: str) -> None:
    _shutdown_stack.close()
    _shutdown_stack.enter_context(
        exits.watch_exit(lambda description: engine.abort(f"{subject} {description}"))
    )


@functools.cache
def _register_shutdown_at_exit() -> None:
    pid = os.getpid()  # forked children inherit the hook, but are not ranks

    @atexit.register
    def shut_down_at_exit() -> None:
        if os.getpid() == pid:
            shutdown()
            _shutdown_stack.close()


def is_initialized() -> bool:
    """Return whether `init` has run, and `shutdown` has not."""
    return _engine is not None


def get_engine(process_set: ProcessSetLike | None = None) -> Engine:
    """Return the engine of the job or of `process_set`, and call `init` if necessary."""
    if _engine is None:
        init()
    assert _engine is not None
    ranks: Sequence[int] | None = getattr(process_set, "ranks", None)
    if ranks is None or len(ranks) == _engine.size:
        return _engine
    members = tuple(sorted(ranks))
    if _engine.rank not in members:
        raise ValueError(
            f"Rank {_engine.rank} is not in the process set {list(members)}. Make this call only "
            "where process_set.included() is true."
        )
    if members not in _subgroups:
        is_single_rank = len(members) == 1
        _subgroups[members] = (
            SingleRankEngine() if is_single_rank else _engine.create_subgroup(members, process_set)
        )
    return _subgroups[members]


def _require_engine() -> Engine:
    if _engine is None and not get_initialized_horovod():
        raise ValueError("hvd_accum has not been initialized: call hvd.init() first.")
    return get_engine()


def rank() -> int:
    """Return the index of this process in the job, from 0 to `size() - 1`."""
    return _require_engine().rank


def size() -> int:
    """Return the number of ranks in the job."""
    return _require_engine().size


def local_rank() -> int:
    """Return the index of this rank among the ranks on its host."""
    return _require_engine().local_rank


def local_size() -> int:
    """Return the number of ranks on this host."""
    return len(_require_engine().local_ranks)


def cross_rank() -> int:
    """Return the index of this rank among the ranks that have its `local_rank()`."""
    return _require_engine().cross_ranks.index(rank())


def cross_size() -> int:
    """Return the number of ranks that have this rank's `local_rank()`."""
    return len(_require_engine().cross_ranks)


def is_homogeneous() -> bool:
    """Return whether all hosts run the same number of ranks."""
    return len(set(map(len, _require_engine().ranks_by_host))) == 1


def start_timeline(file_path: str, mark_cycles: bool = False) -> None:
    """Start recording a trace for Perfetto, which rank 0 writes at `stop_timeline` or at exit.

    Args:
        file_path: The path of the JSON file to write.
        mark_cycles: Accepted for compatibility with Horovod. It has no effect.

    Example:
        ```python
        hvd.start_timeline("trace.json")
        hvd.allreduce(tf.ones(3))
        hvd.stop_timeline()
        ```
    """
    if mark_cycles:
        log.logger.warning("mark_cycles has no effect: hvd_accum has no background cycle.")
    timeline.active = timeline.Timeline(file_path, rank())


def stop_timeline() -> None:
    """Gather the trace from all ranks, and write it on rank 0. Collective."""
    perform_handshake(_require_engine(), "stop_timeline")
    trace, timeline.active = timeline.active, None
    events = allgather_objects(get_engine(), trace.events if trace else [], "stop_timeline")
    if trace and rank() == 0:
        trace.write_file(events)
