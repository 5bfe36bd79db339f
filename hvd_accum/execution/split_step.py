"""A micro-step split as in Horovod: `compute_gradients` reduces, and `apply_gradients` updates."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from ..compat.types import Gradient, Scalar, Variable
from ..core.controller import MicroStep, StepController
from ..core.inputs import GradsAndVars
from ..core.metadata import UPDATE
from ..core.parameter import Parameter
from ..core.synchronizer import UpdateDecision
from ..core.updater import Arguments
from ..ops.control_flow import OpNest, control_dependencies, trace_cond
from ..ops.ordering import run_ordered_in_session
from . import graph
from .graph import GraphGradients


class SplitStep:
    """The state that one optimizer keeps between `compute_gradients` and `apply_gradients`."""

    def __init__(self, controller: StepController) -> None:
        self._controller = controller
        self._reduced: GraphGradients | None = None
        self._returned_parameters: set[Parameter] = set()
        self._graph: tf.Graph | None = None
        self.is_disabled = False

    @contextlib.contextmanager
    def disable_splitting(self) -> Iterator[None]:
        """Drop the stored reduction, and keep `compute_gradients` local inside the context."""
        self.is_disabled, self._reduced = True, None
        try:
            yield
        finally:
            self.is_disabled = False

    @property
    def is_open(self) -> bool:
        """Whether the next `apply_gradients` receives gradients that are already accumulated."""
        return self._reduced is not None and self._graph is _get_function_graph()

    def reduce_gradients(self, pairs: GradsAndVars) -> list[tuple[Gradient | None, Variable]]:
        """Accumulate `pairs`. Return reduced gradients if the window is full, else local ones."""
        controller, pairs = self._controller, list(pairs)
        if self.is_open and controller.frequency.setting != 1:
            raise ValueError(
                "compute_gradients was called twice without apply_gradients. With "
                f"backward_passes_per_step={controller.frequency.setting}, each call is one "
                "micro-step and needs its own apply_gradients. For towers or several losses, use "
                "aggregation_frequency, with which compute_gradients returns local gradients."
            )
        step = controller.prepare_step([pairs], None)
        reduce_step = _reduce_eagerly if tf.executing_eagerly() else _reduce_in_graph
        self._reduced = run_ordered_in_session(lambda: reduce_step(controller, step))
        self._graph, self._returned_parameters = _get_function_graph(), set(step.gradients)
        gradients, get_parameter = self._reduced.gradients, controller.parameters.get_parameter
        return [(None if g is None else gradients.get(get_parameter(v), g), v) for g, v in pairs]

    def apply_gradients(
        self, pairs: GradsAndVars, weight: Scalar | None, arguments: Arguments
    ) -> OpNest:
        """Apply `pairs`, which the user may have edited, if the window was full."""
        if weight is not None:
            raise ValueError(
                f"weight={weight!r} cannot be applied, because compute_gradients has already "
                "accumulated this micro-step. Use aggregation_frequency, with which "
                "compute_gradients returns local gradients."
            )
        assert self._reduced is not None
        controller, reduced, self._reduced = self._controller, self._reduced, None
        edited = {controller.parameters.get_parameter(v): g for g, v in pairs if g is not None}
        # Gradients that were returned to the user and omitted from `pairs` are dropped. Gradients
        # that only the window's other calls had were never returned, and are applied.
        unreturned = {
            p: g for p, g in reduced.gradients.items() if p not in self._returned_parameters
        }
        reduced = reduced._replace(gradients=unreturned | edited)
        jit_compile = controller.options.jit_compile
        with controller.accumulator.get_conditional_scope():
            return run_ordered_in_session(
                lambda: graph.apply_update(controller, reduced, arguments, jit_compile)
            )


def _reduce_eagerly(controller: StepController, step: MicroStep) -> GraphGradients:
    controller.accumulate_gradients(step)
    if not controller.should_synchronize({}):
        return GraphGradients(UpdateDecision(), {})
    reduced = controller.synchronize_gradients(controller.make_config(UPDATE, step.gradients))
    return GraphGradients(reduced.decision, controller.unpack_gradients(reduced))


def _reduce_in_graph(controller: StepController, step: MicroStep) -> GraphGradients:
    gradients = step.gradients
    traced_results: list[GraphGradients] = []

    def synchronize_gradients() -> tuple[Any, ...]:
        reduced = graph.synchronize_gradients(controller, UPDATE, gradients)
        traced_results.append(reduced)
        flags = reduced.is_present, reduced.is_irregular
        return (
            reduced.decision,
            [reduced.gradients[p] for p in gradients],
            flags,
            reduced.extra_tensors,
        )

    def keep_local_gradients() -> tuple[Any, ...]:
        decision = UpdateDecision(*(tf.constant(value, tf.float64) for value in UpdateDecision()))
        local_gradients = [
            p.cast_gradient(g if p.is_sparse else p.densify_gradient(g))
            for p, g in gradients.items()
        ]
        flags = tf.zeros(len(traced_results[0].optional_parameters), tf.bool), tf.constant(False)
        return decision, local_gradients, flags, traced_results[0].extra_packing.make_placeholders()

    accumulate_ops = controller.accumulate_gradients(step)
    with controller.accumulator.get_conditional_scope():
        with control_dependencies(accumulate_ops):
            is_full = graph.should_synchronize(controller, {})
        decision, values, flags, extra_tensors = trace_cond(
            is_full, synchronize_gradients, keep_local_gradients
        )
    return traced_results[0]._replace(
        decision=decision,
        gradients=dict(zip(gradients, values)),
        is_present=flags[0],
        is_irregular=flags[1],
        extra_tensors=extra_tensors,
    )


def _get_function_graph() -> tf.Graph | None:
    """Return the graph being traced, skipping control-flow subgraphs, or None in eager code."""
    if tf.executing_eagerly():
        return None
    current_graph = tf.compat.v1.get_default_graph()
    while getattr(current_graph, "is_control_flow_graph", False):
        current_graph = current_graph.outer_graph
    return current_graph
