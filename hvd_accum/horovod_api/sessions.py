"""Variable broadcast and op evaluation for `tf.compat.v1.Session` programs."""

import numpy as np
import tensorflow as tf

from ..compat.tensorflow import is_session_program
from ..ops.transfers import broadcast_variables
from .reductions import make_device_scope


def broadcast_global_variables(root_rank: int) -> tf.Operation:
    """Return an op that assigns the root rank's values to the default graph's global variables.

    Args:
        root_rank: The rank that sends.

    Returns:
        An op that every rank must run.

    Example:
        ```python
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            variable = tf.compat.v1.Variable(float(hvd.rank()))
            session.run(variable.initializer)
            session.run(hvd.broadcast_global_variables(0))
        ```
    """
    if not is_session_program():
        raise RuntimeError(
            "broadcast_global_variables requires a tf.compat.v1 graph. Use "
            "broadcast_variables(model.variables, root_rank) or BroadcastGlobalVariablesCallback."
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """A session hook that broadcasts the global variables after they are initialized or restored.

    Args:
        root_rank: The rank that sends.
        device: The device on which the broadcast op runs.

    Example:
        ```python
        with tf.Graph().as_default():
            variable = tf.compat.v1.Variable(float(hvd.rank()))
            hooks = [hvd.BroadcastGlobalVariablesHook(0)]
            with tf.compat.v1.train.MonitoredTrainingSession(hooks=hooks) as session:
                assert session.run(variable) == 0
        ```
    """

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank = root_rank
        self.device = device
        self.bcast_op: tf.Operation | None = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            with make_device_scope(self.device):
                self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(
        self, session: tf.compat.v1.Session, coord: tf.train.Coordinator
    ) -> None:
        session.run(self.bcast_op)


def evaluate_in_session(result: tf.Tensor | tf.Operation) -> tf.Tensor | np.ndarray:
    """Run `result` in a `Session` program and return its value. Otherwise return it unchanged.

    The collectives of Horovod's Keras modules return values, not ops.
    """
    if not is_session_program():
        return result
    session = tf.compat.v1.get_default_session()
    if session is None and hasattr(tf.keras, "ops"):
        raise ValueError(
            "There is no default session, and Keras 3 does not create one. Call this function "
            "inside `with Session():`."
        )
    return (session or tf.compat.v1.keras.backend.get_session()).run(result)
