"""Local SGD and DiLoCo: each rank trains independently, and the weight changes are averaged.

That average is an ordinary update with K=1, of an outer optimizer. Its variables are the *global
parameters*, which hold the weights from the start of the round, and its gradient is their
difference from this rank's weights. A *round* is the `sync_every` windows between two averages.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from ..compat.optimizers import OptimizerAdapter, create_adapter
from ..compat.tensorflow import is_session_program, untracked_init_scope
from ..core.controller import StepController
from ..core.inputs import StepContext, use_step_context
from ..core.options import Options, parse_options
from ..core.parameter import Parameter, ParameterRegistry
from ..core.synchronizer import UpdateDecision
from ..core.types import ArrayValue, OpNest
from ..core.updater import ParameterUpdater
from ..diagnostics.log import logger
from ..distributed.engine import Engine, SingleRankEngine
from ..execution import dispatch
from ..ops.control_flow import (
    assign_variable,
    cond,
    control_dependencies,
    create_local_variable,
    get_host_device,
    read_variable,
    write_variable,
)
from ..ops.step_trace import use_trace
from ..runtime import preemption


class LocalSGDUpdater(ParameterUpdater):
    """An updater that applies each window locally, and synchronizes the weights once per round."""

    def __init__(
        self, adapter: OptimizerAdapter, options: Options, parameters: ParameterRegistry
    ) -> None:
        if is_session_program():
            raise ValueError(
                f"sync_every={options.sync_every} is not supported in a Session, because a Saver "
                "stores only one rank's weights. Omit sync_every, or use eager execution or "
                "tf.function."
            )
        super().__init__(adapter, options, parameters)
        optimizer = options.outer_optimizer or tf.compat.v1.train.GradientDescentOptimizer(1.0)
        outer_options = parse_options(
            1,
            compression=options.codec,
            process_set=options.process_set,
            jit_compile=options.jit_compile,
            device_dense="cpu" if options.through_host else "",
        )
        outer_parameters = ParameterRegistry()
        outer_updater = ParameterUpdater(create_adapter(optimizer), outer_options, outer_parameters)
        self.outer_controller: StepController = StepController(
            outer_options, outer_parameters, outer_updater
        )
        self.outer_controller.synchronizer.status.should_log_start = False
        self._global_parameters: dict[Parameter, tf.Variable] = {}

    def create_engine(self) -> Engine:
        return SingleRankEngine()

    @functools.cached_property
    def _round_state(self) -> tf.Variable:
        """The number of windows since the last synchronization, and the sum of their weights."""
        host = get_host_device(self._parameters.device)
        variable = create_local_variable(lambda: tf.zeros(2, tf.float64), "round", host)
        weakref.finalize(self, _report_unfinished_round, variable)
        return variable

    def get_global_parameters(self) -> dict[Parameter, tf.Variable]:
        shared = (p for p in self._parameters.assign_keys() if not p.is_local)
        variables = self._global_parameters
        if new_parameters := sorted(
            (p for p in shared if p not in variables), key=lambda p: p.spec
        ):
            for p in new_parameters:
                with (
                    untracked_init_scope(),
                    tf.device(p.storage.device),
                    tf.name_scope("hvd_accum/"),
                ):
                    name = f"anchor{len(variables)}"  # checkpoints store it
                    variables[p] = tf.Variable(tf.zeros(p.shape, p.dtype), name=name)
                    assign_variable(variables[p], p.storage.read_value())
            self.outer_controller.build(variables.values())
        return variables

    def begin_update(self) -> OpNest:
        """Copy the weights to the global parameters at the start of a round.

        A broadcast or a callback may have changed the weights since the last round.
        """
        pairs = self.get_global_parameters().items()
        with tf.device(self._round_state.device):
            starts_round = read_variable(self._round_state)[0] <= 0
        return cond(
            starts_round, lambda: [assign_variable(v, p.storage.read_value()) for p, v in pairs]
        )

    def end_update(self, decision: UpdateDecision, is_flush: bool) -> OpNest:
        """Count the window, and synchronize the weights if the round ends or `is_flush` is set."""
        with tf.device(self._round_state.device):
            window_count = tf.cast(decision.step_count > 0, tf.float64)
            increments = [window_count, decision.is_updated * decision.weight_sum]
            state = read_variable(self._round_state) + tf.convert_to_tensor(increments, tf.float64)
            count_op, weight = write_variable(self._round_state, state), state[1]
            ends_round = is_flush or state[0] >= self._options.sync_every
        with control_dependencies(count_op):
            return count_op, cond(ends_round, lambda: self._synchronize_weights(weight, is_flush))

    def _synchronize_weights(self, weight: tf.Tensor, is_flush: bool) -> OpNest:
        outer_controller, pairs = self.outer_controller, self.get_global_parameters().items()
        pseudo_gradients = [(v.read_value() - p.storage.read_value(), v) for p, v in pairs]
        # Hide the outer step from `fit`, which tracks the controllers of a `train_step`.
        with use_step_context(StepContext()), use_trace(None):
            if not is_flush:
                update_ops = dispatch.run_step(outer_controller, [pseudo_gradients], weight)
            else:
                with control_dependencies(
                    pairs
                    and dispatch.accumulate_gradients(
                        outer_controller, [pseudo_gradients], weight, None
                    )
                ):
                    update_ops = dispatch.flush_window(outer_controller)
        with control_dependencies(update_ops):
            with tf.device(self._round_state.device):
                reset_op = write_variable(self._round_state, tf.zeros(2, tf.float64))
            return reset_op, [
                assign_variable(p.storage, variable.read_value()) for p, variable in pairs
            ]

    def _has_local_slots(self, parameter: Parameter) -> bool:
        return True

    def _has_local_state(self) -> bool:
        return True

    def get_state_dict(self) -> dict[str, ArrayValue]:
        return {"round": self._round_state.read_value()}

    def load_state_dict(self, values: Mapping[str, np.ndarray]) -> None:
        self._round_state.assign(values["round"])


def _report_unfinished_round(round_state: tf.Variable) -> None:
    with tf.init_scope():
        if round_state.numpy()[0] and not preemption.is_confirmed:
            logger.warning(
                "Training ended between two synchronizations, so the ranks' weights differ. Call "
                "flush() on every rank when training ends, or use AccumulationCallback."
            )
