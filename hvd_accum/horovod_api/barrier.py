"""Synchronization points for a custom training loop: `barrier` and `preempted`."""

from __future__ import annotations

import contextlib
import functools

import tensorflow as tf

from ..callbacks.process_group import ProcessGroup
from ..compat.tensorflow import is_session_program, skip_autograph
from ..compat.types import ProcessSetLike
from ..distributed.engine import Engine
from ..distributed.handshake import perform_handshake
from ..ops.collectives import require_registered, run_collective
from ..runtime import preemption


@skip_autograph
def barrier(process_set: ProcessSetLike | None = None) -> tf.Operation | None:
    """Block until all ranks have called this function. Collective.

    Args:
        process_set: The ranks that take part. By default, all ranks.

    Returns:
        The barrier op in a `Session` program, otherwise None.

    Example:
        ```python
        if hvd.rank() == 0:
            np.save("inputs.npy", x)
        hvd.barrier()
        inputs = np.load("inputs.npy")
        ```
    """

    def wait_for_ranks(engine: Engine, token: tf.Tensor) -> list[tf.Tensor]:
        perform_handshake(engine, "barrier")
        return [token]

    (token,) = run_collective("barrier", wait_for_ranks, [tf.constant(0)], [tf.int32], process_set)
    return token.op if is_session_program() else None


@skip_autograph
def preempted(process_set: ProcessSetLike | None = None) -> bool:
    """Return whether any rank has received SIGTERM, so the job should save and exit. Collective.

    After the first call, SIGTERM no longer terminates this process. Call it between steps, outside
    any `tf.function`.

    Args:
        process_set: The ranks that take part. By default, all ranks.

    Returns:
        The same value on all ranks.

    Example:
        ```python
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), aggregation_frequency=4)
        if hvd.preempted():
            hvd.save_checkpoint("checkpoint", model, optimizer)
            raise SystemExit(143)
        ```
    """
    if tf.inside_function():
        raise ValueError("hvd.preempted() cannot run inside a tf.function. Call it between steps.")
    require_registered(process_set)
    _install_sigterm_handler()
    return preemption.is_confirmed or ProcessGroup.from_process_set(process_set).allreduce_any(
        "preempted"
    )


@functools.cache
def _install_sigterm_handler() -> contextlib.ExitStack:
    """Install the handler until the process exits. The cache keeps the returned stack alive."""
    stack = contextlib.ExitStack()
    stack.enter_context(preemption.handle_sigterm())
    return stack
