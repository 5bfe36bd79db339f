"""Collectives on Python objects."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import tensorflow as tf

from .. import runtime
from ..compat.types import ProcessSetLike
from ..distributed.buffers import make_consecutive_slices
from ..distributed.engine import Engine
from ..distributed.handshake import CollectiveSignature, perform_handshake
from .collectives import get_root_index, require_registered
from .python_op import translate_errors

T = TypeVar("T")


def broadcast_object(
    obj: T,
    root_rank: int = 0,
    session: tf.compat.v1.Session | None = None,
    name: str | None = None,
    process_set: ProcessSetLike | None = None,
) -> T:
    """Send a Python object from `root_rank` to all ranks. Collective.

    Args:
        obj: The picklable object to send. It is ignored on the other ranks.
        root_rank: The global rank that sends.
        session: Ignored, because the call runs immediately. Accepted for Horovod compatibility.
        name: A label that must be equal on all ranks.
        process_set: The ranks that take part. Defaults to all ranks.

    Returns:
        `obj` on `root_rank`, and an unpickled copy of it on the other ranks.

    Example:
        ```python
        config = hvd.broadcast_object({"seed": 7} if hvd.rank() == 0 else None, root_rank=0)
        ```
    """

    def broadcast_pickle(engine: Engine) -> T:
        data = _serialize_object(obj if runtime.rank() == root_rank else None)
        signature = CollectiveSignature({"root_rank": root_rank, "name": name})
        handshake = perform_handshake(engine, "broadcast_object", signature, data.size)
        root = get_root_index(process_set, root_rank)
        if engine.rank != root:
            data = np.empty(handshake.data[root], np.uint8)
        engine.start_broadcast(data, root)()
        return obj if engine.rank == root else pickle.loads(data.data)

    return run_python_collective(broadcast_pickle, process_set)


def allgather_object(
    obj: T,
    session: tf.compat.v1.Session | None = None,
    name: str | None = None,
    process_set: ProcessSetLike | None = None,
) -> list[T]:
    """Gather one Python object from every rank, on all ranks. Collective.

    Args:
        obj: This rank's picklable object.
        session: Ignored, because the call runs immediately. Accepted for Horovod compatibility.
        name: A label that must be equal on all ranks.
        process_set: The ranks that take part. Defaults to all ranks.

    Returns:
        An unpickled copy of each rank's object, in rank order.

    Example:
        ```python
        example_counts = hvd.allgather_object(len(x))
        ```
    """

    def allgather_pickles(engine: Engine) -> list[T]:
        data = _serialize_object(obj)
        signature = CollectiveSignature({"name": name})
        sizes = perform_handshake(engine, "allgather_object", signature, data.size).data
        gathered = np.empty(sum(sizes), np.uint8)
        engine.start_alltoall(data, [slice(0, data.size)] * engine.size, gathered, sizes)()
        return [pickle.loads(gathered[part].data) for part in make_consecutive_slices(sizes)]

    return run_python_collective(allgather_pickles, process_set)


def _serialize_object(obj: object) -> np.ndarray:
    return np.frombuffer(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), np.uint8)


def run_python_collective(
    function: Callable[[Engine], T], process_set: ProcessSetLike | None = None
) -> T:
    """Call `function(engine)` immediately, raising the same error types as tensor collectives."""
    require_registered(process_set)
    with translate_errors():
        return function(runtime.get_engine(process_set))
