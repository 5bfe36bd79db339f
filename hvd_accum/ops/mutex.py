"""A lock that graphs and eager code share."""

import uuid
import weakref

import tensorflow as tf

from ..compat.tensorflow import eager_mode, is_under_xla
from .control_flow import Action, OpNest, control_dependencies


class Mutex:
    """A TensorFlow mutex resource that is created on first use."""

    def __init__(self) -> None:
        self._name = f"hvd_accum_{uuid.uuid4().hex}"
        self._handle: tf.Tensor | None = None

    def run_locked(self, host: str, action: Action) -> OpNest:
        """Run `action` with the mutex locked, which excludes other threads and their graph runs.

        The mutex is created on the device `host`. Under XLA, which locks variables itself, the
        mutex is not used.
        """
        if is_under_xla():
            return action()
        if self._handle is None:
            with tf.init_scope(), tf.device(host):
                self._handle = tf.raw_ops.MutexV2(shared_name=self._name)
                if tf.executing_eagerly():  # a session destroys its resources when it closes
                    weakref.finalize(self, _destroy_mutex, self._handle).atexit = False
        with tf.device(host):
            lock = tf.raw_ops.MutexLock(mutex=self._handle)
        try:
            with control_dependencies(lock):
                result = action()
            if tf.executing_eagerly():
                return result
            with control_dependencies(result), tf.device(lock.device):
                return tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        finally:
            del lock  # in eager code, deleting the tensor unlocks the mutex


def _destroy_mutex(handle: tf.Tensor) -> None:
    """Destroy the resource and its thread, because TensorFlow never frees a named resource."""
    with eager_mode(), tf.device(handle.device):
        tf.raw_ops.DestroyResourceOp(resource=handle)
