"""Wrappers of the private TensorFlow APIs that this package uses."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.framework import op_callbacks
from tensorflow.python.ops import control_flow_util_v2

from .patches import override_attributes
from .types import Variable

if TYPE_CHECKING:
    from tensorflow.python.ops.control_flow_ops import ControlFlowContext

#: A structure that `tf.nest` accepts: a leaf, or nested lists, tuples and dicts of leaves.
Nest: TypeAlias = Any

F = TypeVar("F", bound=Callable[..., Any])

eager_mode = tf.__internal__.eager_context.eager_mode


def skip_autograph(function: F) -> F:
    """Exempt `function` from AutoGraph's slow conversion, and leave it enabled for callees."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def apply_autograph(function: F) -> F:
    """Convert a user's `function` if AutoGraph was enabled where this package was called."""
    autograph = tf.__internal__.autograph
    if tf.executing_eagerly():
        return function
    return autograph.tf_convert(function, autograph.control_status_ctx(), convert_by_default=False)


def force_autograph(function: F) -> F:
    """Convert `function` with AutoGraph, even if the caller has disabled it."""
    return tf.__internal__.autograph.tf_convert(
        function, ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    )


def offset_graph_seed(offset: int) -> None:
    """Add `offset` to the graph-level seed of the function being traced, if it has one."""
    if (graph := tf.compat.v1.get_default_graph()).seed is not None and graph.building_function:
        graph.seed += offset


def is_session_program() -> bool:
    """Return whether eager execution is disabled, so variables are readable only in a session."""
    return not tf.compat.v1.executing_eagerly_outside_functions()


def is_under_xla() -> bool:
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


@contextlib.contextmanager
def untracked_init_scope() -> Iterator[None]:
    """Enter `tf.init_scope`, and hide the variables created in it from `tf.function`.

    Otherwise `tf.function` would trace a second time, and reject new variables in later traces.
    """
    graph = tf.compat.v1.get_default_graph()
    creators = graph._variable_creator_stack
    if not is_session_program():
        graph._variable_creator_stack = []
    try:
        with tf.init_scope():
            yield
    finally:
        graph._variable_creator_stack = creators


def get_tf_variable(variable: Variable) -> tf.Variable:
    """Return the `tf.Variable` inside a Keras 3 variable or a Keras 2 autocast variable."""
    if not isinstance(variable, tf.Variable):
        if not hasattr(variable, "_value"):
            raise TypeError(
                f"Expected a tf.Variable or a Keras variable; got {type(variable).__name__}."
            )
        variable = variable._value
    wrapped = vars(variable).get("_variable")
    return wrapped if isinstance(wrapped, tf.Variable) else variable


def get_creation_index(variable: tf.Variable) -> int:
    """Return an index that increases with the creation time of `variable`.

    Return 0 in a session's graph, where variable names are unique.
    """
    handle: tf.Tensor = getattr(variable, "handle", None)
    return handle._id if hasattr(handle, "numpy") else 0


def to_array(value: object) -> np.ndarray:
    """Return `value` as an array, which is a view if `value` is a tensor in host memory.

    Never write to the result, since variables share buffers with tensors.
    """
    return value._numpy() if isinstance(value, tf.Tensor) else np.asarray(value)


def get_static_shape(tensor: tf.Tensor) -> Any:
    """Return the shape of `tensor` as a tuple of ints and Nones, or None for an unknown rank.

    This is ten times as fast as `tensor.shape`, whose elements are unhashable `Dimension` objects
    after `tf.compat.v1.disable_v2_behavior()`.
    """
    return tensor._shape_tuple()


def get_assign_op(variable: tf.Variable) -> tf.Operation | None:
    """Return the op that wrote `variable`, if it is the result of an `assign*` or `scatter*`."""
    return getattr(variable, "_parent_op", None)


def disable_cond_lowering() -> contextlib.AbstractContextManager[None]:
    """Keep conditionals as single ops, which must then run on a single device.

    TensorFlow otherwise inlines them, and visits every op of the branch that is not taken.
    """
    return override_attributes(control_flow_util_v2, _DISABLE_LOWER_USING_SWITCH_MERGE=True)


def get_v1_control_flow_context() -> ControlFlowContext | None:
    return tf.compat.v1.get_default_graph()._control_flow_context


def list_control_flow_kinds() -> list[str]:
    """Return "loop" or "conditional" for each enclosing control flow op, innermost first."""
    graph, kinds = tf.compat.v1.get_default_graph(), []
    while getattr(graph, "is_control_flow_graph", False):
        kinds.append("loop" if "WhileBody" in type(graph).__name__ else "conditional")
        graph = graph.outer_graph
    return kinds


def delay_next_iteration(
    graph: tf.Graph, get_dependencies: Callable[[], list[tf.Operation]]
) -> None:
    """If `graph` is a loop body, make its outputs depend on `get_dependencies()` after tracing."""

    def add_control_inputs() -> None:
        for output in graph.outputs:
            output.op._add_control_inputs(get_dependencies())

    if "WhileBody" in type(graph).__name__:
        graph._add_scope_exit_callback(add_control_inputs)


class OpRecord(NamedTuple):
    """An op of a graph, or one that ran eagerly."""

    type: str
    inputs: Sequence[tf.Tensor]
    outputs: Sequence[tf.Tensor]
    transposes_left: bool = False
    #: `tf.shape` and `tf.size` return a constant for a tensor whose shape is static.
    is_folded_shape: bool = False


def list_graph_ops() -> list[OpRecord]:
    """Return the ops that have been traced so far, in order."""
    return [
        OpRecord(
            op.type,
            op.inputs,
            op.outputs,
            op.type == "MatMul" and op.get_attr("transpose_a"),
            op.type == "Const" and bool(re.search(r"\b(Shape|Size)(_\d+)?$", op.name)),
        )
        for op in tf.compat.v1.get_default_graph().get_operations()
    ]


@contextlib.contextmanager
def record_eager_ops(records: list[OpRecord]) -> Iterator[None]:
    """Append each op that runs eagerly to `records`, until the context exits."""

    def record_op(
        op_type: str,
        inputs: Sequence[tf.Tensor],
        attributes: Sequence[object],
        outputs: Sequence[tf.Tensor],
        op_name: str | None = None,
        graph: tf.Graph | None = None,
    ) -> None:
        if graph is None:
            values = dict(zip(attributes[::2], attributes[1::2])) if attributes else {}
            records.append(OpRecord(op_type, inputs, outputs, bool(values.get("transpose_a"))))

    op_callbacks.add_op_callback(record_op)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(record_op)


def make_flat_caller(
    function: tf.types.experimental.ConcreteFunction,
) -> Callable[[list[tf.Tensor]], Nest]:
    """Return a callable that runs `function` on a list of tensors, without argument validation.

    Validation takes a few hundred microseconds, during which a GPU would be idle.
    """
    captured_inputs = function.captured_inputs
    return lambda tensors: function._call_flat(tensors, captured_inputs)


def is_in_scope(tensor: tf.Tensor) -> bool:
    """Return whether `tensor` was computed by the code that is now running or being traced."""
    if hasattr(tensor, "numpy") or tf.executing_eagerly():
        return hasattr(tensor, "numpy") and tf.executing_eagerly()
    graph = tf.compat.v1.get_default_graph()
    while graph is not tensor.graph and graph.building_function:
        graph = graph.outer_graph
    return graph is tensor.graph
