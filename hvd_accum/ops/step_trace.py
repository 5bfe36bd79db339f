"""The trace of a training step whose communication is deferred until the step has run.

XLA cannot compile communication, and Python can count only between steps. Deferring is correct
only if the rest of the step does not depend on the update. Otherwise the trace requests a fallback.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

_READ_OPS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}


class DeferredCall(NamedTuple):
    """A call that was made during the trace, and is run after the step."""

    #: Called after the step, with the values of `inputs`.
    action: Callable[..., object]
    inputs: Sequence[Any]
    #: The variables that `action` writes, and those that it reads.
    written_variables: Sequence[tf.Variable]
    read_variables: Sequence[tf.Variable]
    #: The number of the step's ops that were traced before the call.
    op_count: int


@dataclass
class StepTrace:
    """The deferred calls of one trace of a step, and whether deferring them is valid."""

    graph: tf.Graph
    is_compiled: bool
    #: Whether Python runs the deferred calls. Otherwise they are traced into the outer graph.
    is_host_driven: bool
    calls: list[DeferredCall] = field(default_factory=list)
    #: The controllers that have a deferred call.
    controllers: set[object] = field(default_factory=set)
    #: Whether the calls can be deferred only into an outer graph.
    needs_outer_graph: bool = False
    #: The reason why the calls cannot be deferred at all, or None.
    fallback_reason: str | None = None

    def defer_call(
        self,
        action: Callable[..., object],
        inputs: Sequence[Any],
        written_variables: Sequence[tf.Variable] = (),
        read_variables: Sequence[tf.Variable] = (),
    ) -> None:
        """Schedule `action(*inputs)` to run after the step. `inputs` may be nests of tensors."""
        op_count = len(self.graph.get_operations())
        self.calls.append(DeferredCall(action, inputs, written_variables, read_variables, op_count))

    def find_fallback_reason(self) -> str | None:
        """Return why deferring would change the results, or None. Call it after tracing."""
        if self.fallback_reason:
            return self.fallback_reason
        for call in self.calls:
            later_ops = self.graph.get_operations()[call.op_count :]
            if conflicts := find_used_variables(self.graph, later_ops, call.written_variables):
                return f"it uses {conflicts[0].name} after the optimizer has updated it"
            if conflicts := find_written_variables(self.graph, later_ops, call.read_variables):
                return f"it changes {conflicts[0].name} after the optimizer has used it"
        return None


def find_used_variables(
    graph: tf.Graph, ops: Iterable[tf.Operation], variables: Iterable[tf.Variable]
) -> list[tf.Variable]:
    """Return those of `variables` that are an input of one of `ops`, which belong to `graph`."""
    handles, op_set = {id(outer): inner for outer, inner in graph.captures}, set(ops)
    return [
        variable
        for variable in variables
        if id(variable.handle) in handles
        and not op_set.isdisjoint(handles[id(variable.handle)].consumers())
    ]


def find_written_variables(
    graph: tf.Graph, ops: Iterable[tf.Operation], variables: Iterable[tf.Variable]
) -> list[tf.Variable]:
    """Return those of `variables` that `ops` may write. Calls and conditionals count as writes."""
    return find_used_variables(graph, (op for op in ops if op.type not in _READ_OPS), variables)


class _ThreadState(threading.local):
    trace: StepTrace | None = None


_thread_state = _ThreadState()


def get_active_trace() -> StepTrace | None:
    return _thread_state.trace


@contextlib.contextmanager
def use_trace(trace: StepTrace | None) -> Iterator[None]:
    """Make `trace` this thread's active trace inside the context."""
    outer_trace, _thread_state.trace = _thread_state.trace, trace
    try:
        yield
    finally:
        _thread_state.trace = outer_trace


def request_fallback(reason: str) -> bool:
    """Request that the step being traced, if any, be retraced without deferred calls or XLA.

    Returns whether the caller may skip its ops. In an uncompiled trace it must not: a `tf.function`
    inside the step would reuse that incomplete graph.
    """
    if (trace := get_active_trace()) is None:
        return False
    trace.fallback_reason = trace.fallback_reason or reason
    return trace.is_compiled
