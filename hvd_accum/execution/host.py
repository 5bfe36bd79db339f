"""The algorithm with a micro-step counter in Python: for eager code, `fit` and `compiled_step`.

Under `fit` and `compiled_step`, the traced step only adds to the gradient buffers. Python counts it
afterwards, and the update is a separate traced function.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ..compat.tensorflow import is_session_program, make_flat_caller, untracked_init_scope
from ..core.compiled_update import is_mostly_sparse, preserve_variables, should_compile
from ..core.controller import MicroStep, StepController
from ..core.inputs import get_step_context
from ..core.metadata import UPDATE
from ..core.packing import GradientPacking
from ..core.parameter import Parameter
from ..core.synchronizer import ReducedGradients, ReductionConfig
from ..core.updater import Arguments
from ..ops.buckets import Bucket
from ..ops.consistency import IN_SYNC
from ..ops.control_flow import get_constant
from ..ops.step_trace import StepTrace, find_written_variables, use_trace
from ..reducers.base import GradientSpecs


def run_step(
    controller: StepController,
    step: MicroStep,
    arguments: Arguments,
    traced_update: TracedUpdate | None = None,
    term_keys: Sequence[Bucket | Parameter] = (),
    *terms: Any,
) -> None:
    """Accumulate a micro-step, count it, and reduce and update if it fills the window.

    With `traced_update`, a traced step has just run and added its gradients, except for the `terms`
    that it returned, one for each of `term_keys`.
    """
    if traced_update is None:
        controller.accumulate_gradients(step)
    else:
        controller.accumulator.add_returned_terms(zip(term_keys, terms))

    if not controller.should_synchronize(arguments):
        controller.updater.skip_update(arguments)
        return

    if traced_update is None:
        config = controller.make_config(UPDATE, step.gradients)
        call_optimizer = controller.apply_eagerly
    else:
        config = traced_update.get_config()
        call_optimizer = traced_update.call_optimizer
    _apply_update(controller, controller.synchronize_gradients(config), arguments, call_optimizer)


def run_flush(controller: StepController, kind: str, arguments: Arguments) -> None:
    """Reduce and apply a window that may be incomplete."""
    reduced = controller.synchronize_gradients(controller.make_config(kind, {}))
    _apply_update(controller, reduced, arguments, controller.apply_eagerly, is_flush=True)


def _apply_update(
    controller: StepController,
    reduced: ReducedGradients,
    arguments: Arguments,
    call_optimizer: Callable[[ReducedGradients, Arguments], None],
    is_flush: bool = False,
) -> None:
    """Run the update, then the resynchronization and timing that `reduced.decision` requests."""
    decision = reduced.decision
    controller.apply_update(
        decision, arguments, functools.partial(call_optimizer, reduced), is_flush
    )
    if decision.source_rank != IN_SYNC:
        controller.updater.resynchronize_variables(
            decision.source_rank, arguments.get("global_step")
        )
    if decision.is_timed:
        controller.stats_collector.end_span("update")


def can_defer_step(controller: StepController, step: MicroStep, trace: StepTrace) -> bool:
    """Return whether to count `step` in Python, as opposed to tracing the update into the graph."""
    if controller.options.use_locking or trace.needs_outer_graph:
        return False
    if trace.is_compiled:
        return len(step.towers) == 1 and controller.accumulator.can_add_fused()
    if get_step_context().is_split:  # a failed backward pass must not have sent anything
        return True
    # Prefer the graph where it is faster: it can send buckets during the backward pass, and at K=1
    # it reduces in the gradients' own memory.
    return not (controller.synchronizer.can_overlap_transfers or controller.frequency.constant == 1)


def defer_step(
    controller: StepController,
    step: MicroStep,
    arguments: Arguments,
    jit_compile: bool | None,
    trace: StepTrace,
) -> None:
    """Trace only the accumulation, and defer `run_step` until the traced step has run."""
    accumulator = controller.accumulator
    terms: dict[Bucket | Parameter, Any] = {}
    if trace.is_compiled:
        skips_buffers = controller.has_single_step_windows()
        _, terms = accumulator.add_gradients_fused(*step, True, skips_buffers)
    else:
        accumulator.add_gradients(*step)
    update = TracedUpdate(controller, step, arguments, jit_compile)
    trace.controllers.add(controller)
    trace.defer_call(
        functools.partial(run_step, controller, step, arguments, update, list(terms)),
        list(terms.values()),
        update.written_variables,
        update.read_variables,
    )


def get_update_variables(
    controller: StepController, step: MicroStep, arguments: Arguments, trace: StepTrace
) -> tuple[Sequence[tf.Variable], Sequence[tf.Variable]]:
    """Return the variables that an update writes, and those that it reads."""
    if trace.is_host_driven:  # the step is about to be traced again
        return (), ()
    if is_session_program():
        updater = controller.updater
        return updater.get_written_variables(arguments), updater.get_variables()
    update = TracedUpdate(controller, step, arguments, jit_compile=False)
    return update.written_variables, update.read_variables


class TracedUpdate:
    """The update, traced for the set of gradients of one traced step.

    A window with a different set of gradients is applied eagerly.
    """

    def __init__(
        self,
        controller: StepController,
        step: MicroStep,
        arguments: Arguments,
        jit_compile: bool | None,
    ) -> None:
        self._controller, self._arguments, self._gradients = controller, arguments, step.gradients
        options, adapter = controller.options, controller.updater.adapter
        layout = controller.get_layout()
        parameters = [
            parameter for parameter in layout.received_parameters if parameter in self._gradients
        ]
        packing = GradientPacking.from_parameters(
            parameters, controller.accumulator.buffers.has_large_buckets
        )
        variables, tables = [p.variable for p in parameters], [p.variable for p in packing.sparse]
        # If false, the function is an ordinary graph, which may still compile the optimizer step.
        self._is_compiled = (
            not options.transform
            and not is_mostly_sparse(variables, tables)
            and should_compile(adapter, variables, tables, jit_compile)
        )
        is_staged = self._is_compiled and adapter.is_separable() and controller.can_stage_update()
        stages = packing.split_stages() if is_staged else [packing]
        self._stages = [s.densify_tables() if self._is_compiled else s for s in stages]
        self._keys = {parameter.spec.key for parameter in parameters}
        self._last_specs: GradientSpecs | None = None
        self._config = self._make_config()

        with untracked_init_scope(), use_trace(None):
            counters = adapter.get_non_slot_state(variables) if len(stages) > 1 else []
            functions = [
                self._trace_stage(stage, () if stage is self._stages[-1] else counters, jit_compile)
                for stage in self._stages
            ]
            if controller.updater.is_sharded:
                self._broadcast_function = tf.function(self._broadcast_weights, autograph=False)
        # A schedule, a constraint or a transform may use any of the user's variables.
        self.read_variables = [variable for f in functions for variable in f.variables]
        self.written_variables = controller.updater.get_written_variables(arguments)
        learning_rate = adapter.get_learning_rate_variable()
        for function in functions:
            candidates = (v for v in function.variables if v is not learning_rate)
            ops = function.graph.get_operations()
            self.written_variables += find_written_variables(function.graph, ops, candidates)
        self._functions = list(map(make_flat_caller, functions))

    def _make_config(self) -> ReductionConfig:
        controller, options = self._controller, self._controller.options
        config = controller.make_config(UPDATE, self._gradients)
        is_exact_allreduce = options.allows_large_buckets and not options.shard_update
        has_local_variables = any(parameter.is_local for parameter in controller.parameters)
        return config._replace(
            program_hash=hash((self._is_compiled, *config.presence_mask.ravel().tolist())),
            can_postscale=self._is_compiled and is_exact_allreduce and not has_local_variables,
            is_staged=len(self._stages) > 1,
        )

    def _trace_stage(
        self,
        stage: GradientPacking,
        preserved_variables: Sequence[tf.Variable],
        jit_compile: bool | None,
    ) -> tf.types.experimental.ConcreteFunction:
        """Trace the update of the parameters in `stage`. It restores `preserved_variables`."""
        updater = self._controller.updater

        def apply_stage(scalars: tf.Tensor, *tensors: tf.Tensor) -> None:
            scale, remote_norm = tf.unstack(scalars)
            gradients = stage.unpack(tensors, scale if self._is_compiled else None)
            with preserve_variables(preserved_variables):
                updater.apply_gradients([gradients], remote_norm, self._arguments, jit_compile)

        function = tf.function(apply_stage, jit_compile=self._is_compiled, autograph=False)
        return function.get_concrete_function(tf.TensorSpec([2], tf.float64), *stage.signature)

    def _broadcast_weights(self) -> None:
        self._controller.updater.broadcast_weights()

    def get_config(self) -> ReductionConfig:
        """Return the cached reduction config, rebuilding it if the layout has changed."""
        if self._config.layout is not self._controller.get_layout():
            self._config = self._make_config()
        return self._config

    def call_optimizer(self, reduced: ReducedGradients, arguments: Arguments) -> None:
        """Run the traced stages, or apply `reduced` eagerly if its keys are not the traced ones."""
        controller = self._controller
        if reduced.specs != self._last_specs:
            if {spec.key for specs in reduced.specs for spec in specs} != self._keys:
                controller.apply_eagerly(reduced, arguments)
                return
            self._last_specs = reduced.specs
        scalars = get_constant((reduced.scale, reduced.decision.remote_norm), tf.float64)
        for stage, function in zip(self._stages, self._functions):
            with tf.device(controller.parameters.device):
                if self._config.is_staged:
                    is_last = stage is self._stages[-1]
                    tensors = controller.synchronizer.receive_stage(stage.pack, is_last)
                else:
                    tensors = stage.pack(reduced.sums)
            function([scalars, *tensors])
        if controller.updater.is_sharded:
            self._broadcast_function()
