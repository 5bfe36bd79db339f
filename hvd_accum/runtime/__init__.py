"""The life cycle of the job: initialization, engine and GPU selection, preemption and shutdown."""

from .context import (
    cross_rank,
    cross_size,
    get_engine,
    init,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
    start_timeline,
    stop_timeline,
)

__all__ = [
    "cross_rank",
    "cross_size",
    "get_engine",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_rank",
    "local_size",
    "rank",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]
