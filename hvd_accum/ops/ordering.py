"""Dependencies that make the collectives of a graph run in trace order on every rank."""

from __future__ import annotations

import abc
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import tensorflow as tf

from ..compat.sessions import patch_session_feeds
from ..compat.tensorflow import (
    delay_next_iteration,
    get_v1_control_flow_context,
    is_session_program,
)
from .control_flow import OpNest, assign_variable, control_dependencies, create_local_variable

T = TypeVar("T")


class _ThreadState(threading.local):
    #: Whether a session's `run_ordered` call is in progress. It orders nested calls as one unit.
    is_in_ordered_call = False


_thread_state = _ThreadState()


def run_ordered(collective: Callable[[], T]) -> T:
    """Trace `collective` so that it runs after the collectives that were traced before it."""
    if tf.executing_eagerly() or _thread_state.is_in_ordered_call or is_in_v1_control_flow():
        return collective()
    order = _get_order(tf.compat.v1.get_default_graph())
    if is_session_program():
        _thread_state.is_in_ordered_call = True
        try:
            return order.append_collective(collective)
        finally:
            _thread_state.is_in_ordered_call = False
    # tf.function orders the writes to a variable, through conditionals, loops and calls.
    with control_dependencies(assign_variable(_get_ordering_variable(), 0.0)):
        result = order.append_collective(collective)
    with control_dependencies(result):
        assign_variable(_get_ordering_variable(), 0.0)
    return result


def run_ordered_in_session(build_ops: Callable[[], T]) -> T:
    """Call `build_ops`, and in a session order all its ops as one collective.

    Use it around a conditional that contains collectives.
    """
    return run_ordered(build_ops) if is_session_program() else build_ops()


def is_in_v1_control_flow() -> bool:
    """Return whether a user's TensorFlow 1 `cond` or `while_loop` is being built.

    No edge from outside can order the ops in one. Raises `ValueError` in a loop whose iterations
    may run in parallel.
    """
    if tf.executing_eagerly() or _thread_state.is_in_ordered_call:
        return False
    context = get_v1_control_flow_context()
    loop = context and context.GetWhileContext()
    if loop and loop.parallel_iterations > 1:
        raise ValueError(
            "A TensorFlow 1 while_loop that contains a collective requires parallel_iterations=1; "
            f"got {loop.parallel_iterations}."
        )
    return context is not None and not tf.inside_function()


@functools.cache
def _get_ordering_variable() -> tf.Variable:
    return create_local_variable(lambda: tf.zeros(()), "ordering", "/CPU:0")


def _get_order(graph: tf.Graph) -> _CollectiveOrder:
    if not hasattr(graph, "_hvd_accum_order"):
        order_class = _FunctionOrder if graph.building_function else _SessionOrder
        graph._hvd_accum_order = order_class(graph)
    return graph._hvd_accum_order


class _CollectiveOrder(abc.ABC):
    """The order of one graph's collectives, and of the control-flow ops and calls that have any."""

    def __init__(self, graph: tf.Graph) -> None:
        self._graph = graph
        #: Pairs of start dependency and token. An inner graph is traced before the op that calls it
        #: exists, so it captures a token, and that op is found later as the token's consumer.
        self._pending_tokens: list[tuple[OpNest, tf.Tensor]] = []

    def append_collective(self, collective: Callable[[], T]) -> T:
        """Trace `collective` after all earlier entries of this order, and return its result."""
        self._resolve_tokens()
        start = self._create_start_dependency()
        with control_dependencies(start):
            result = collective()
        self._record_completion(start, result)
        return result

    def create_token(self) -> tf.Tensor:
        """Return a tensor whose consumer becomes the next entry of this order."""
        with self._graph.as_default(), tf.control_dependencies(None):
            self._resolve_tokens()
            start = self._create_start_dependency()
            with control_dependencies(start):
                token = tf.identity(0.0)
        self._pending_tokens.append((start, token))
        return token

    def _resolve_tokens(self) -> None:
        """Record the completion of each op that has consumed a pending token."""
        for entry in [entry for entry in self._pending_tokens if entry[1].consumers()]:
            self._pending_tokens = [other for other in self._pending_tokens if other is not entry]
            start, token = entry
            # Depend on the outputs: a control edge from the op itself would not cover its body.
            with tf.control_dependencies(None):
                outputs = [tf.identity(output) for op in token.consumers() for output in op.outputs]
            self._record_completion(start, outputs)

    @abc.abstractmethod
    def _create_start_dependency(self) -> OpNest:
        """Return ops that run after all earlier entries have completed."""

    @abc.abstractmethod
    def _record_completion(self, start: OpNest, result: OpNest) -> None:
        """Make later entries wait for `result`, the output of the entry that follows `start`."""


class _FunctionOrder(_CollectiveOrder):
    """The order within a function graph, as explicit control edges.

    A backward pass, or a branch in a session, gets no automatic control dependencies.
    """

    def __init__(self, graph: tf.Graph) -> None:
        super().__init__(graph)
        self._last_outputs: list[tf.Tensor] = []
        if is_session_program():
            delay_next_iteration(graph, self._create_completion_ops)
            self._last_outputs = [graph.capture(_get_order(graph.outer_graph).create_token())]

    def _create_start_dependency(self) -> list[tf.Tensor]:
        with tf.control_dependencies(None):
            return [tf.identity(output) for output in self._last_outputs]

    def _record_completion(self, start: OpNest, result: OpNest) -> None:
        previous_outputs = self._create_start_dependency()
        with tf.control_dependencies(None), control_dependencies(previous_outputs, result):
            self._last_outputs = [tf.constant(0.0)]

    def _create_completion_ops(self) -> list[tf.Operation]:
        """Return ops that run after all the collectives traced so far."""
        self._resolve_tokens()
        return [tensor.op for tensor in self._create_start_dependency()]


class _SessionOrder(_CollectiveOrder):
    """The order within a session's graph, in which fetching one collective runs no other.

    Each collective waits for a `done` tensor of every earlier one. A run feeds the `done` tensors
    of the collectives that it does not need, which prunes those and leaves the rest in order.
    """

    def __init__(self, graph: tf.Graph) -> None:
        super().__init__(graph)
        self._all_done: tf.Tensor | bool = True
        self._start_ops: set[tf.Operation] = set()
        self._done_by_start: dict[tf.Operation, tf.Tensor] = {}
        self._tokens: list[tf.Tensor] = []
        self._feed_cache: dict[Hashable, list[tf.Tensor]] = {}
        patch_session_feeds(_get_session_feeds)

    def create_token(self) -> tf.Tensor:
        self._tokens.append(super().create_token())
        return self._tokens[-1]

    def _create_start_dependency(self) -> tf.Operation:
        with tf.control_dependencies(None):
            # A feed removes only data edges. Graph optimization keeps a stateful op's data edge.
            start = tf.raw_ops.Assert(condition=self._all_done, data=[0], name="hvd_accum_order")
        self._start_ops.add(start)
        return start

    def _record_completion(self, start: tf.Operation, result: OpNest) -> None:
        with tf.control_dependencies(None):
            # A run that bypasses `patch_session_feeds` fails on this placeholder, so it cannot
            # run a collective that it did not fetch.
            guard = tf.compat.v1.placeholder(tf.bool, (), "use_session_run_with_hvd_accum")
            with control_dependencies(result):
                self._done_by_start[start] = tf.identity(guard)
            self._all_done = tf.logical_and(self._all_done, self._done_by_start[start])

    def get_feeds(
        self, fetches: Iterable[tf.Tensor | tf.Operation], fed_refs: Iterable[Hashable]
    ) -> list[tf.Tensor]:
        """Return the tensors that a run of `fetches` must feed, besides the user's `fed_refs`."""
        roots = frozenset(getattr(fetch, "op", fetch) for fetch in fetches)
        fed_set = frozenset(fed_refs)
        key = (roots, fed_set, len(self._done_by_start))
        if key not in self._feed_cache:
            required_ops = self._find_required_ops(roots, fed_set)
            for token in self._tokens:
                calls = [op for op in token.consumers() if op in required_ops]
                calls.sort(key=self._graph.get_operations().index)
                for earlier, later in itertools.pairwise(calls):
                    if earlier not in self._find_required_ops([later], fed_set):
                        raise ValueError(
                            "This run calls one tf.function that contains a collective twice "
                            f"({earlier.name} and {later.name}), in no fixed order. Order the "
                            "calls with tf.control_dependencies."
                        )
            self._feed_cache[key] = self._select_feeds(required_ops)
        return self._feed_cache[key]

    def _select_feeds(self, required_ops: set[tf.Operation]) -> list[tf.Tensor]:
        """Return the fewest feeds that prune the collectives outside `required_ops`.

        The graph optimizer visits every op that precedes a feed, so extra feeds cost time.
        """
        starts = list(self._done_by_start)
        indices = [index for index, start in enumerate(starts) if start in required_ops]
        if not indices:
            return []
        feeds = [starts[indices[0]].inputs[0]] if indices[0] else []  # prunes all earlier ones
        for start in starts[indices[0] : indices[-1] + 1]:
            done = self._done_by_start[start]
            feeds.append(done.op.inputs[0] if start in required_ops else done)
        return feeds

    def _find_required_ops(
        self, roots: Iterable[tf.Operation], fed_refs: frozenset[Hashable]
    ) -> set[tf.Operation]:
        """Return `roots` and their ancestors, stopping at fed tensors and at start ops."""
        visited, frontier = set(roots), list(roots)
        while frontier:
            op = frontier.pop()
            if op in self._start_ops:
                continue
            sources = {tensor.op for tensor in op.inputs if tensor.ref() not in fed_refs}
            unvisited = sources.union(op.control_inputs) - visited
            visited |= unvisited
            frontier += unvisited
        return visited


def _get_session_feeds(
    graph: tf.Graph, fetches: list[tf.Tensor | tf.Operation], fed_refs: Iterable[Hashable]
) -> list[tf.Tensor]:
    order = getattr(graph, "_hvd_accum_order", None)
    return order.get_feeds(fetches, fed_refs) if order else []
