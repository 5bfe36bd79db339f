"""The call of the wrapped optimizer on reduced gradients, with the same result on every rank."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from .. import runtime
from ..compat.optimizers import GradientPairs, OptimizerAdapter
from ..compat.tensorflow import apply_autograph, eager_mode, is_session_program
from ..compat.types import Gradient, Scalar, Variable
from ..distributed.engine import Engine
from ..ops.consistency import resynchronize_variables
from ..ops.control_flow import (
    assign_variable,
    control_dependencies,
    create_local_variable,
    get_host_device,
    where,
)
from .compiled_update import apply_compiled
from .options import Options
from .parameter import Parameter, ParameterRegistry
from .synchronizer import UpdateDecision
from .types import ArrayValue, OpNest

if TYPE_CHECKING:
    from .controller import StepController

#: The keyword arguments of the wrapped optimizer's `apply_gradients`, such as `global_step`.
Arguments = Mapping[str, Any]


class ParameterUpdater:
    """The replicated update, where every rank stores all slots. Subclasses are in `updaters/`."""

    #: Whether this rank must apply its shard of every update, even while it has no data.
    is_sharded = False
    #: Under local SGD, the controller that synchronizes the ranks.
    outer_controller: StepController | None = None
    #: Whether a step may also modify the weights, as weight noise does, so that the ranks diverge.
    expects_divergence = False

    def __init__(
        self, adapter: OptimizerAdapter, options: Options, parameters: ParameterRegistry
    ) -> None:
        #: The adapter of the optimizer that was called last. It changes if a loss scaler later
        #: wraps the optimizer.
        self.adapter = adapter
        self._options, self._parameters = options, parameters
        self._nominal_k = options.frequency if isinstance(options.frequency, int) else 1
        #: Whether the schedule counts micro-steps, while the optimizer counts updates.
        self.shifts_schedule = options.counts_micro_steps and adapter.get_iterations() is not None
        if self.shifts_schedule:
            adapter.remap_schedule_step(self._convert_to_micro_steps)

    def create_engine(self) -> Engine:
        """Return the engine over whose ranks each window is reduced."""
        return runtime.get_engine(self._options.process_set)

    def build(self, variables: Sequence[Variable], get_engine: Callable[[], Engine]) -> None:
        """Create the slots, and register the variables that the optimizer trains."""
        for variable in (*self.adapter.build(variables), *variables):
            self._parameters.get_parameter(variable)

    def get_built_variables(self) -> Sequence[Variable]:
        """Return the variables that the optimizer was built for."""
        return self.adapter.build(())

    def select_owned_variables(self, variables: Sequence[Variable]) -> list[Variable]:
        """Return those of `variables` whose slots this rank stores."""
        return list(variables)

    def run_update(
        self, decision: UpdateDecision, arguments: Arguments, call_optimizer: Callable[[], OpNest]
    ) -> OpNest:
        """Run `call_optimizer` with the learning rate from `decision` and the schedule's step."""
        setup_ops = [self._prepare_slots(arguments)]
        rate = self.adapter.get_learning_rate_variable()
        if rate is not None and not tf.executing_eagerly():
            keeps_rate = decision.learning_rate < 0
            new_rate = where(keeps_rate, rate.read_value(), decision.learning_rate, rate.dtype)
            setup_ops.append(assign_variable(rate, new_rate))
        elif rate is not None and decision.learning_rate >= 0:
            assign_variable(rate, decision.learning_rate)
        if self.shifts_schedule:  # a schedule of micro-steps is read at the window's last one
            setup_ops.append(
                self.schedule_offset.assign_add(tf.cast(decision.step_count - 1, "int64"))
            )
        with control_dependencies(setup_ops):
            update_ops = call_optimizer()
        with control_dependencies(update_ops):
            if self.shifts_schedule:
                return update_ops, self.schedule_offset.assign_add(1 - self._nominal_k)
            if self.adapter.get_iterations() is not None:
                return update_ops
            # The optimizer itself increments `global_step`.
            increment = 1 if self._get_counter(arguments) is self._fallback_counter else 0
            return assign_variable(
                self._fallback_counter, self.get_update_count(arguments) + increment
            )

    def apply_gradients(
        self,
        stages: Sequence[Mapping[Parameter, Gradient]],
        remote_norm: Scalar,
        arguments: Arguments,
        jit_compile: bool | None,
        undo: Callable[[], OpNest] | None = None,
    ) -> OpNest:
        """Call the wrapped optimizer once, on the gradients of all `stages`.

        `stages` is in transfer order. `remote_norm` is the norm of the gradients that only
        other ranks receive. `undo` runs after the optimizer has modified the variables.
        """
        gradients = {p: gradient for stage in stages for p, gradient in stage.items()}
        stage_indices = {id(p.storage): index for index, stage in enumerate(stages) for p in stage}
        pairs = [(gradients[p], p.variable) for p in self._parameters if p in gradients]
        if pairs and self._options.transform:
            pairs = self.adapter.transform_gradients(
                apply_autograph(self._options.transform), pairs
            )
        pairs = self._select_pairs([pair for pair in pairs if pair[0] is not None], remote_norm)
        if not pairs:
            return None
        if self.adapter.is_dense_update_faster():
            pairs = [(tf.convert_to_tensor(gradient), variable) for gradient, variable in pairs]
        if not tf.executing_eagerly():
            # Keras rejects a mix of tensors from inside and outside a conditional's branch.
            pairs = [(tf.identity(gradient), variable) for gradient, variable in pairs]
        apply = functools.partial(self.adapter.apply_gradients, arguments=arguments, undo=undo)
        return apply_compiled(
            self.adapter, pairs, apply, False if undo else jit_compile, stage_indices
        )

    def skip_update(self, arguments: Arguments) -> OpNest:
        """Finish a micro-step without an update, incrementing a `global_step` of micro-steps."""
        step = arguments.get("global_step")
        return step.assign_add(1) if step is not None and self._options.counts_micro_steps else None

    # Hooks for subclasses.

    def begin_update(self) -> OpNest:
        """Prepare the update. Called at the end of each window, even if the update is skipped."""

    def end_update(self, decision: UpdateDecision, is_flush: bool) -> OpNest:
        """Finish the update. Called after `begin_update` and the optimizer's step, if any."""

    def broadcast_weights(self) -> OpNest:
        """Send the new weights to the ranks that lack them. Called after `apply_gradients`."""

    def reset_moving_averages(self) -> None:
        """Reset the moving averages after the weights were replaced without the slots."""

    def finalize_variables(self, adapter: OptimizerAdapter, variables: Sequence[Variable]) -> None:
        adapter.optimizer.finalize_variable_values(variables)

    def get_global_parameters(self) -> dict[Parameter, tf.Variable]:
        """Return the variables of `outer_controller`."""
        return {}

    def _prepare_slots(self, arguments: Arguments) -> OpNest:
        return None

    def _select_pairs(self, pairs: GradientPairs, remote_norm: Scalar) -> GradientPairs:
        return pairs

    def _has_local_slots(self, parameter: Parameter) -> bool:
        return parameter.is_local

    def _has_local_state(self) -> bool:
        return any(parameter.is_local for parameter in self._parameters)

    def _get_internal_slots(self) -> list[tf.Variable]:
        return []

    def get_state_dict(self) -> dict[str, ArrayValue]:
        """Return the values that a checkpoint stores in addition to `get_variables`."""
        return {}

    def load_state_dict(self, values: Mapping[str, np.ndarray]) -> None:
        pass

    # The optimizer's variables.

    @functools.cached_property
    def schedule_offset(self) -> tf.Variable:
        """The number of micro-steps so far, minus K times the number of updates.

        Only this offset is stored here, and the rest comes from the optimizer's counter. A schedule
        therefore keeps its step when that counter is restored from an ordinary checkpoint.
        """
        return create_local_variable(
            lambda: tf.zeros((), tf.int64), "offset", self._parameters.device
        )

    def _convert_to_micro_steps(self, update_count: tf.Tensor) -> tf.Tensor:
        return tf.cast(update_count, tf.int64) * self._nominal_k + self.schedule_offset.read_value()

    @functools.cached_property
    def _fallback_counter(self) -> tf.Variable:
        """The update counter for an optimizer that has none."""
        host = get_host_device(self._parameters.device)
        return create_local_variable(lambda: tf.zeros((), tf.int64), "updates", host)

    def _get_counter(self, arguments: Arguments) -> tf.Variable:
        """Return the variable that counts updates.

        For an optimizer without a counter, prefer `global_step` if it counts updates, because a
        `Saver` stores it.
        """
        counter = self.adapter.get_iterations()
        if counter is None and not self._options.counts_micro_steps:
            counter = arguments.get("global_step")
        return self._fallback_counter if counter is None else counter

    def get_update_count(self, arguments: Arguments | None = None) -> tf.Tensor:
        return tf.cast(self._get_counter(arguments or {}).read_value(), tf.int64)

    def compute_learning_rate(
        self, update_count: Scalar = 0, step_count: Scalar | None = None
    ) -> tf.Tensor | None:
        """Return the learning rate, or None if the optimizer has no single one.

        A schedule is evaluated `update_count` updates ahead, the last of which has `step_count`
        micro-steps.
        """

        def get_schedule_step() -> tf.Tensor:
            step = self.get_update_count() + update_count
            if not self.shifts_schedule:
                return step
            extra_count = 0 if step_count is None else step_count - self._nominal_k
            return self._convert_to_micro_steps(step) + extra_count

        with tf.device("/CPU:0"):  # on a GPU, each op of a schedule would be a kernel launch
            return self.adapter.compute_learning_rate(get_schedule_step)

    def read_learning_rate(self) -> float | None:
        """Return the rate of the next update, even in a trace. It is None in a session."""
        if is_session_program():
            return None
        with tf.init_scope(), eager_mode():
            rate = self.compute_learning_rate()
            return None if rate is None else float(rate)

    def get_variables(self) -> list[tf.Variable]:
        """Return the optimizer's variables. Checkpoints store them in this order."""
        internal_variables = [self.schedule_offset] if self.shifts_schedule else []
        if self.adapter.get_iterations() is None:
            internal_variables.append(self._fallback_counter)
        return [*self.adapter.get_state_variables(), *internal_variables]

    def get_keyed_variables(self, is_local: bool = False) -> dict[str, tf.Variable]:
        """Return the optimizer's replicated variables by key, or with `is_local` the others."""
        parameters = self._parameters.assign_keys()
        remaining = {id(variable): variable for variable in self.get_variables()}
        keyed: dict[str, tf.Variable] = {}
        for p, slots in zip(parameters, self.adapter.get_slots([p.variable for p in parameters])):
            unseen_slots = [slot for slot in slots if remaining.pop(id(slot), None) is not None]
            if self._has_local_slots(p) == is_local:
                keyed |= {
                    f"{p.spec.key}/slot{index}": slot for index, slot in enumerate(unseen_slots)
                }
        for slot in self._get_internal_slots():
            remaining.pop(id(slot), None)
        has_local_state = self._has_local_state()
        for index, variable in enumerate(remaining.values()):  # may be slots of a custom kind
            if (has_local_state and variable.shape.rank > 0) == is_local:
                keyed[f"state{index}"] = variable
        return keyed

    def get_written_variables(self, arguments: Arguments) -> list[tf.Variable]:
        """Return the variables that an update changes."""
        variables = [*(p.storage for p in self._parameters), *self.get_variables()]
        variables += [value for value in arguments.values() if isinstance(value, tf.Variable)]
        rate = self.adapter.get_learning_rate_variable()
        return [variable for variable in variables if variable is not rate]

    def resynchronize_variables(
        self, source_rank: int | tf.Tensor, global_step: tf.Variable | None
    ) -> OpNest:
        """Broadcast the weights and slots of `source_rank` if the ranks differ. Collective."""
        weights = {p.spec.key: p.storage for p in self._parameters if not p.is_local}
        state = self.get_keyed_variables()
        if global_step is not None:
            state["global_step"] = global_step
        process_set, should_warn = self._options.process_set, not self.expects_divergence
        return resynchronize_variables(source_rank, weights, state, process_set, should_warn)
