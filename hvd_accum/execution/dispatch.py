"""The optimizer's entry points, which dispatch each call to the current execution mode."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ..compat.tensorflow import is_session_program, is_under_xla, list_control_flow_kinds
from ..compat.types import Scalar
from ..core.controller import MicroStep, StepController
from ..core.counter import StepCounts
from ..core.inputs import WHOLE_BATCH_RECIPE, GradsAndVars, get_step_context
from ..core.losses import pop_loss
from ..core.metadata import FLUSH
from ..ops import step_trace
from ..ops.control_flow import OpNest, control_dependencies, where
from ..ops.ordering import run_ordered_in_session
from . import graph, host


def run_step(
    controller: StepController,
    towers: Sequence[GradsAndVars],
    weight: Scalar | None,
    **arguments: Any,
) -> OpNest:
    """Run a micro-step, and the update if the micro-step fills the window.

    `arguments` are passed to the wrapped optimizer's `apply_gradients`.
    """
    if is_under_xla() and not step_trace.get_active_trace():
        raise ValueError(
            "apply_gradients cannot run under jit_compile=True, because XLA cannot compile the "
            "reduction. Decorate the step with hvd.compiled_step instead, or pass "
            "jit_compile=False."
        )
    _reject_repeated_call(controller)
    step = controller.prepare_step(towers, weight)
    loss, options = pop_loss(step.gradients), controller.options
    jit_compile = options.jit_compile
    if jit_compile is None:
        jit_compile = is_under_xla() or get_step_context().jit_compile

    def execute_step(step: MicroStep, loss: tf.Tensor | None) -> OpNest:
        controller.accumulator.add_loss(loss, step.weight)
        if tf.executing_eagerly():
            action = functools.partial(host.run_step, controller, step, arguments)
        else:
            action = functools.partial(graph.run_step, controller, step, arguments, jit_compile)
        return run_ordered_in_session(lambda: _run_locked(controller, action, options.use_locking))

    trace = _get_deferring_trace(controller)
    if trace and trace.is_host_driven and host.can_defer_step(controller, step, trace):
        host.defer_step(controller, step, arguments, jit_compile, trace)
        controller.accumulator.add_loss(loss, step.weight)
        return None
    if trace and trace.is_compiled:
        written_variables, read_variables = host.get_update_variables(
            controller, step, arguments, trace
        )
        return _defer_to_outer_graph(
            trace, execute_step, step, [loss], written_variables, read_variables
        )
    ops = None if is_under_xla() else execute_step(step, loss)
    if trace:
        # Nothing is deferred, but an empty batch may skip the step only if that would be valid.
        trace.controllers.add(controller)
        trace.defer_call(tuple, [], controller.updater.get_written_variables(arguments))
    return ops


def accumulate_gradients(
    controller: StepController,
    towers: Sequence[GradsAndVars],
    weight: Scalar | None,
    local_step: int | tf.Tensor | None,
) -> OpNest:
    """Add a micro-step without updating. Drop it if `local_step` is below the update count."""

    def add_step(step: MicroStep, local_step: int | tf.Tensor | None) -> OpNest:
        counter, increment = controller.counter, 1
        if local_step is not None:
            is_fresh = tf.cast(local_step, tf.int64) >= controller.updater.get_update_count()
            step = step._replace(weight=where(is_fresh, step.weight, 0))
            increment = where(is_fresh, 1, 0)
        with control_dependencies(controller.accumulate_gradients(step)):
            pending_count, k, just_updated = counter.read_counts()
            counts = pending_count + increment, k, just_updated * (1 - increment)
            return counter.write_counts(StepCounts(*counts))

    def add_step_locked(step: MicroStep, local_step: int | tf.Tensor | None) -> OpNest:
        return _run_locked(controller, lambda: add_step(step, local_step))

    with controller.trace_lock:
        step = controller.prepare_step(towers, weight)._replace(is_reduced=False)
        if (trace := _get_deferring_trace(controller)) and trace.is_compiled:
            return _defer_to_outer_graph(trace, add_step_locked, step, [local_step])
        return add_step_locked(step, local_step)


def flush_window(controller: StepController, kind: str = FLUSH, **arguments: Any) -> OpNest:
    """Apply the micro-steps that are pending on any rank. Collective."""
    controller.build()
    if is_session_program() and not controller.parameters:
        raise ValueError(
            "flush() was called before the optimizer had any variables. In a session, create the "
            "accumulate or apply_gradients op before the flush op."
        )
    if not tf.executing_eagerly() and step_trace.request_fallback("it calls flush"):
        return None
    run_flush = host.run_flush if tf.executing_eagerly() else graph.run_flush
    return run_ordered_in_session(
        lambda: _run_locked(controller, lambda: run_flush(controller, kind, arguments))
    )


def read_counts(controller: StepController) -> StepCounts:
    """Return the step counts. A trace that reads them cannot defer its update."""
    if not tf.executing_eagerly():
        step_trace.request_fallback("it reads the optimizer's counters")
    return controller.counter.read_counts()


def _reject_repeated_call(controller: StepController) -> None:
    """Raise `ValueError` if one `train_step` calls this optimizer more than once.

    Each call counts as a micro-step, so several on one micro-batch would fill the window early.
    """
    applied_controllers = get_step_context().applied_controllers
    if (
        applied_controllers is None
        or controller.has_single_step_windows()
        or controller.options.counts_micro_steps
    ):
        return
    control_flow_kinds = list_control_flow_kinds()
    if controller in applied_controllers or "loop" in control_flow_kinds:
        raise ValueError(
            "This train_step calls apply_gradients on one optimizer several times, or in a loop. "
            "With aggregation_frequency above 1, an update would cover only part of the batch. "
            f"{WHOLE_BATCH_RECIPE}"
        )
    if not control_flow_kinds:  # only one branch of a conditional runs, so each may have a call
        applied_controllers.add(controller)


def _run_locked(
    controller: StepController, action: Callable[[], OpNest], use_locking: bool = True
) -> OpNest:
    if not use_locking:
        return action()
    return controller.mutex.run_locked(controller.accumulator.host_device, action)


def _get_deferring_trace(controller: StepController) -> step_trace.StepTrace | None:
    """Return the active trace, or None if there is none or the call is in a nested graph."""
    if tf.executing_eagerly() or (trace := step_trace.get_active_trace()) is None:
        return None
    if tf.compat.v1.get_default_graph() is not trace.graph:
        step_trace.request_fallback(
            "it calls the optimizer inside a loop, a conditional or another tf.function"
        )
        return None
    if trace.is_host_driven and controller in trace.controllers:
        trace.needs_outer_graph = True  # this call's gradients must wait for the earlier update
    return trace


def _defer_to_outer_graph(
    trace: step_trace.StepTrace,
    action: Callable[..., OpNest],
    step: MicroStep,
    extra_inputs: Sequence[object],
    written_variables: Sequence[tf.Variable] = (),
    read_variables: Sequence[tf.Variable] = (),
) -> None:
    """Make the compiled step output its gradients, and trace `action` in the outer graph.

    `action` is called with the rebuilt `step` and with `extra_inputs`.
    """

    def run_with_rebuilt_step(
        towers: list[list[tf.Tensor | tuple[tf.Tensor, tf.Tensor]]],
        weight: Scalar,
        *extra_inputs: object,
    ) -> OpNest:
        gradients = [
            {
                p: p.validate_gradient(tf.IndexedSlices(*g) if isinstance(g, tuple) else g)
                for p, g in zip(parameters, tower)
            }
            for parameters, tower in zip(step.towers, towers)
        ]
        return action(MicroStep(gradients, weight, step.is_reduced), *extra_inputs)

    towers = [
        [(g.values, g.indices) if isinstance(g, tf.IndexedSlices) else g for g in tower.values()]
        for tower in step.towers
    ]
    trace.needs_outer_graph = True
    inputs = [towers, step.weight, *extra_inputs]
    trace.defer_call(run_with_rebuilt_step, inputs, written_variables, read_variables)
