"""`join`, with which a rank that has no more data takes part in the other ranks' reductions."""

import time

import numpy as np
import tensorflow as tf

from ..compat.tensorflow import skip_autograph
from ..core.metadata import OPTIONAL_BARRIER, UPDATE, GatheredMetadata
from ..distributed.engine import Engine
from ..distributed.handshake import perform_handshake
from ..ops.allreduce import BATCH_NORM, execute_allreduce
from ..ops.collectives import run_collective
from ..ops.control_flow import set_static_shape


@skip_autograph
def join() -> tf.Tensor:
    """Take part in the other ranks' allreduces and updates, with no data, until all have joined.

    Call it on each rank when its data is exhausted. Collective.

    Returns:
        The last rank to join, as a scalar tensor. It has the newest weights, so broadcast from it.

    Example:
        ```python
        for _ in range(1 + hvd.rank()):  # the ranks have different numbers of batches
            hvd.allreduce(tf.ones(3))
        hvd.broadcast_variables(model.variables, root_rank=hvd.join())
        ```
    """
    (last_rank,) = run_collective(
        "join", _participate_until_all_joined, [tf.constant(0)], [tf.int32], None
    )
    return set_static_shape(last_rank, tf.TensorShape([]))


def _participate_until_all_joined(engine: Engine, _: tf.Tensor) -> list[np.int32]:
    """Return the rank that waited for the fewest collectives, or else for the shortest time."""
    start_time, collective_count = time.monotonic(), 0
    joinable_kinds = "allreduce", BATCH_NORM, UPDATE, OPTIONAL_BARRIER
    while (
        handshake := perform_handshake(engine, "join", joinable_kinds=joinable_kinds)
    ).kind != "join":
        collective_count += 1
        if handshake.kind == UPDATE:
            GatheredMetadata(engine, handshake).participate_as_joined()
        elif handshake.kind != OPTIONAL_BARRIER:
            execute_allreduce(engine, handshake.terms, None)
    wait_lengths = perform_handshake(
        engine, "the end of join", data=(collective_count, time.monotonic() - start_time)
    ).data
    return [np.int32(wait_lengths.index(min(wait_lengths)))]
