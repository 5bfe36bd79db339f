"""Control flow and variable access that work eagerly, in `tf.function`, under XLA and in sessions.

`control_dependencies`, `cond`, `switch_case` and `where` are named after the TensorFlow functions
that they wrap.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from ..compat.tensorflow import get_assign_op, to_array, untracked_init_scope

T = TypeVar("T")

#: Any nest of ops, tensors, variables and Nones, which later ops can take as control inputs.
OpNest: TypeAlias = Any
Action: TypeAlias = Callable[[], OpNest]
#: A NumPy value or a Python number in eager code, and a tensor in a graph.
HostValue: TypeAlias = Any


def control_dependencies(*dependencies: OpNest) -> contextlib.AbstractContextManager[object]:
    """Return a scope whose ops run after `dependencies`. In eager code it has no effect."""
    if tf.executing_eagerly():
        return contextlib.nullcontext()
    return tf.control_dependencies(list(flatten_ops(dependencies)))


def flatten_ops(nest: OpNest) -> Iterator[tf.Operation | tf.Tensor]:
    """Yield the ops and symbolic tensors in nested tuples, lists and dicts."""
    if isinstance(nest, tf.Operation | tf.Tensor):
        if not hasattr(nest, "numpy"):  # a captured eager tensor is already computed
            yield nest
    elif isinstance(nest, tf.Variable):  # the result of an assignment, or an ordinary variable
        yield from flatten_ops(get_assign_op(nest))
    elif isinstance(nest, tf.IndexedSlices):
        yield from flatten_ops(nest.values)
    elif isinstance(nest, tuple | list | dict):
        for part in nest.values() if isinstance(nest, dict) else nest:
            yield from flatten_ops(part)


def cond(condition: tf.Tensor | bool, true_action: Action, false_action: Action = tuple) -> OpNest:
    """Run one of two actions for its side effects. By default, `false_action` does nothing.

    Each action returns the ops that must run. In a graph, the result depends on those ops.
    """
    if tf.executing_eagerly() or isinstance(condition, bool):
        return true_action() if condition else false_action()
    return trace_cond(condition, _make_branch(true_action), _make_branch(false_action))


def switch_case(index: HostValue, actions: Sequence[Action]) -> OpNest:
    """Run `actions[index]` for its side effects, as `cond` does for two actions."""
    if tf.executing_eagerly():
        return actions[index]()
    with _use_session_graph():
        return tf.switch_case(index, list(map(_make_branch, actions)))


def trace_cond(
    condition: tf.Tensor, true_branch: Callable[[], T], false_branch: Callable[[], T]
) -> T:
    """Trace a `tf.cond`, and return the value of the branch that `condition` selects."""
    with _use_session_graph():
        return tf.cond(condition, true_branch, false_branch)


def _make_branch(action: Action) -> Callable[[], tf.Tensor]:
    """Wrap `action` to return a scalar that depends on its ops, so all branch outputs match."""

    def run_branch() -> tf.Tensor:
        with control_dependencies(action()):
            return tf.constant(0.0)

    return run_branch


def _use_session_graph() -> contextlib.AbstractContextManager[object]:
    """Return a scope that makes a session's graph the explicit default graph.

    Without it, a branch creates eager variables if eager execution was disabled after `init`.
    """
    graph = tf.compat.v1.get_default_graph()
    if graph.building_function or tf.executing_eagerly():
        return contextlib.nullcontext()
    return graph.as_default()


def get_constant(value: Hashable, dtype: tf.DType) -> tf.Tensor:
    """Return a constant tensor for a small `value` that is used repeatedly.

    Eager constants are cached, because creating one takes longer than most ops.
    """
    if tf.executing_eagerly():
        return _get_cached_constant(value, dtype)
    return _create_constant(value, dtype)


def _create_constant(value: Hashable, dtype: tf.DType) -> tf.Tensor:
    with tf.device("/CPU:0" if tf.executing_eagerly() else ""):
        return tf.constant(np.array(value, dtype.as_numpy_dtype))


_get_cached_constant = functools.lru_cache(maxsize=1024)(_create_constant)


def to_host_value(tensor: tf.Tensor) -> HostValue:
    """Convert `tensor` to NumPy in eager code, and return it unchanged in a graph.

    On a few values, such as counters, NumPy is much faster than eager ops.
    """
    return to_array(tensor) if tf.executing_eagerly() else tensor


def where(
    condition: HostValue, if_true: HostValue, if_false: HostValue, dtype: tf.DType = tf.float64
) -> HostValue:
    """Select elementwise between host values, and return the result as `dtype`."""
    if tf.executing_eagerly():
        return np.asarray(np.where(condition, if_true, if_false), dtype.as_numpy_dtype)
    dtype = dtype.base_dtype
    return tf.where(condition, _cast_to_tensor(if_true, dtype), _cast_to_tensor(if_false, dtype))


def _cast_to_tensor(value: HostValue, dtype: tf.DType) -> tf.Tensor:
    if tf.is_tensor(value):
        return tf.cast(value, dtype)
    return tf.constant(np.array(value, dtype.as_numpy_dtype))


def unstack_vector(vector: HostValue, count: int) -> list[HostValue]:
    """Split the host value `vector` into its `count` scalars."""
    return np.asarray(vector).tolist() if tf.executing_eagerly() else tf.unstack(vector, count)


def set_static_shape(tensor: tf.Tensor, shape: tf.TensorShape | Sequence[int | None]) -> tf.Tensor:
    """Set the static `shape` of `tensor`, which a Python op's outputs lack, and return `tensor`."""
    if not tf.executing_eagerly():
        tensor.set_shape(shape)
    return tensor


def get_host_device(device: str) -> str:
    """Return the name of the CPU of the process that owns `device`."""
    spec = tf.DeviceSpec.from_string(device)
    return spec.replace(device_type="CPU", device_index=0).to_string()


def create_local_variable(
    initializer: Callable[[], tf.Tensor], name: str, device: str, **kwargs: Any
) -> tf.Variable:
    """Create a variable that savers, checkpoints and the global broadcast exclude."""
    with untracked_init_scope(), tf.device(device or None), tf.name_scope("hvd_accum/"):
        return tf.compat.v1.Variable(
            initializer,
            name=name,
            trainable=False,
            collections=[tf.compat.v1.GraphKeys.LOCAL_VARIABLES],
            use_resource=True,
            **kwargs,
        )


def assign_variable(variable: tf.Variable, value: HostValue) -> tf.Operation | None:
    """Assign `value` without reading it back, which would copy a variable with sparse access."""
    return variable.assign(value, read_value=False)


def read_variable(variable: tf.Variable) -> tf.Tensor:
    """Read a variable from `create_local_variable` with a raw op.

    In eager code this is several times as fast as `read_value`.
    """
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def write_variable(variable: tf.Variable, value: tf.Tensor) -> tf.Operation | None:
    """Write a variable from `create_local_variable` with a raw op.

    In eager code this is several times as fast as `variable.assign(value)`.
    """
    return tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def make_empty_value(handle: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Return a tensor with the rank of the variable `handle`, and no elements unless it is 0-D.

    Assign this to free a variable of unknown shape in a graph. The graph optimizer assumes that all
    values of one variable have one shape, so a constant would corrupt the others' static shapes.
    """
    return tf.fill(tf.minimum(tf.raw_ops.VariableShape(input=handle), 0), tf.zeros((), dtype))
