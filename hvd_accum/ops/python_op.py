"""Ops that call Python on tensors without copying, in eager code, `tf.function` and sessions."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from ..compat.tensorflow import is_under_xla, to_array
from ..distributed.errors import CollectiveArgumentError, RankMismatchError
from . import step_trace
from .control_flow import control_dependencies, get_constant, get_host_device

_collective_lock = threading.RLock()


@contextlib.contextmanager
def translate_errors() -> Iterator[None]:
    """Convert collective errors to the `tf.errors` types that the same call raises in a graph."""
    try:
        yield
    except RankMismatchError as error:
        raise tf.errors.FailedPreconditionError(None, None, str(error)) from None
    except CollectiveArgumentError as error:
        raise tf.errors.InvalidArgumentError(None, None, str(error)) from None


def call_numpy_function(
    function: Callable[..., object], inputs: Sequence[tf.Tensor], dtype: tf.DType, host: str, /
) -> tf.Tensor:
    """Run `function(*inputs)` on NumPy values, as an op on `host` that returns one scalar.

    The op has half the overhead of `call_py_function`.
    """

    def compute_scalar(*values: np.ndarray) -> np.ndarray:
        return np.array(function(*map(to_array, values)), dtype.as_numpy_dtype)

    with tf.device(host):
        return tf.reshape(tf.numpy_function(compute_scalar, inputs, dtype), ())


def call_py_function(
    function: Callable[..., Sequence[object]],
    inputs: Sequence[tf.Tensor],
    dtypes: Sequence[tf.DType],
    device: str,
    catches_mismatch: bool = True,
) -> list[tf.Tensor]:
    """Run `function(*inputs)` as an op on `device`, with results of `dtypes`.

    `function` runs eagerly, and must not modify its inputs. A `RankMismatchError` that it raises
    becomes a `FailedPreconditionError`. In a graph, `catches_mismatch=False` omits that conversion,
    and the lock that lets only one collective run at a time.
    """
    spec = tf.DeviceSpec.from_string(device)
    local_device = spec.replace(job=None, replica=None, task=None).to_string()

    def call_function(*tensors: tf.Tensor) -> list[tf.Tensor]:
        with tf.device(local_device):
            results = zip(function(*tensors), dtypes)
            return [r if isinstance(r, tf.Tensor) else tf.constant(r, d) for r, d in results]

    if tf.executing_eagerly():
        with translate_errors():
            return call_function(*inputs)
    if is_under_xla() and not step_trace.request_fallback("ranks communicate inside it"):
        raise ValueError(
            "Collectives cannot be compiled by XLA. Call this outside the function that has "
            "jit_compile=True, or decorate that function with hvd.compiled_step instead."
        )

    def call_and_catch_mismatch(*tensors: tf.Tensor) -> list[tf.Tensor]:
        """Return the results, followed by an error message that is empty on success."""
        try:
            with _collective_lock:
                return [*call_function(*tensors), get_constant((), tf.int64)]
        except RankMismatchError as error:
            # Return code points, because an op on a GPU cannot return a string.
            code_points = [ord(character) for character in f"/\n\n{error!s:.3000}\n\n"]
            return [*(tf.zeros(0, dtype) for dtype in dtypes), tf.constant(code_points, tf.int64)]

    with tf.device(device):
        if not catches_mismatch:
            return tf.py_function(call_function, inputs, list(dtypes))
        *results, error_message = tf.py_function(
            call_and_catch_mismatch, inputs, [*dtypes, tf.int64]
        )
        with tf.device(get_host_device(device)):
            check_op = _create_error_op(error_message)
        with control_dependencies(check_op):
            return tf.identity_n(results)


def _create_error_op(error_message: tf.Tensor) -> tf.Operation:
    """Return an op that raises `FailedPreconditionError` if `error_message` is not empty.

    User scripts catch that type, and Python ops cannot raise it. Reading a path below /dev/null
    raises it, with that path as the message. For an empty message, the path is /dev/null itself. A
    conditional would add functions to the graph, and each function slows every new `Session.run`
    signature.
    """
    suffix = tf.raw_ops.UnicodeEncode(
        input_values=tf.cast(error_message, tf.int32),
        input_splits=[0, tf.size(error_message)],
        output_encoding="UTF-8",
    )
    path = tf.strings.join([os.devnull, tf.reshape(suffix, ())])
    contents = tf.io.read_file(path, name="hvd_accum_check")
    # The stateful consumer prevents the read from being pruned.
    return tf.raw_ops.Assert(condition=tf.equal(contents, ""), data=[0])
