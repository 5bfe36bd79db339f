"""The algorithm: accumulate the gradients of K micro-steps, reduce them, and update the weights.

One call of `apply_gradients` runs these methods of `StepController`, which are defined in this
order:

    step = controller.prepare_step(towers, weight)          # 1. validate the arguments
    controller.accumulate_gradients(step)                   # 2. add, on the device
    if controller.should_synchronize(arguments):            # 3. count, on the host
        config = controller.make_config(UPDATE, step.gradients)
        reduced = controller.synchronize_gradients(config)  # 4. sum over the ranks
        controller.apply_update(reduced.decision, ...)      # 5. call the wrapped optimizer

The K micro-steps of one update are a *window*. A flush runs steps 4 and 5 on a shorter window.

`execution/host.py` runs this sequence in Python. `execution/graph.py` traces it into a user's
graph, with its own versions of steps 2 to 4 on the same components.
"""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ..compat.tensorflow import is_session_program, is_under_xla, to_array
from ..compat.types import Gradient, Scalar, Variable
from ..diagnostics.log import logger
from ..diagnostics.stats import StatsCollector
from ..ops.control_flow import cond, control_dependencies
from ..ops.mutex import Mutex
from ..ops.python_op import translate_errors
from ..runtime import preemption
from .accumulator import GradientAccumulator
from .buffer_registry import Towers
from .counter import Frequency, StepCounter, StepCounts
from .inputs import (
    DIFFERENT_DIVISORS_ERROR,
    GradsAndVars,
    LossWeight,
    get_step_context,
    validate_gradients,
    validate_weight,
)
from .layout import Layout
from .metadata import FLUSH, GatheredMetadata, sharded_controllers
from .options import FrequencySetting, Options
from .packing import GradientPacking
from .parameter import STRATEGY_ERROR, Parameter, ParameterRegistry
from .synchronizer import (
    GradientSynchronizer,
    LocalGradients,
    ReducedGradients,
    ReductionConfig,
    UpdateDecision,
)
from .types import OpNest
from .updater import Arguments, ParameterUpdater

#: The attributes of `StatsCollector` that a checkpoint stores, in this order.
_STORED_STATISTICS = ("reduced_micro_step_count", "updates", "skipped", "bytes_sent")

_serial_numbers = itertools.count()


class MicroStep(NamedTuple):
    """The validated arguments of one call of `apply_gradients` or `accumulate`."""

    towers: Towers
    #: A float, or in a graph a float64 tensor.
    weight: Scalar
    #: Whether a `DistributedGradientTape` has already reduced the gradients.
    is_reduced: bool

    @property
    def gradients(self) -> dict[Parameter, Gradient]:
        return {p: gradient for tower in self.towers for p, gradient in tower.items()}


class StepController:
    """The accumulation state of one distributed optimizer, and the algorithm that runs on it."""

    def __init__(
        self, options: Options, parameters: ParameterRegistry, updater: ParameterUpdater
    ) -> None:
        self.options, self.parameters, self.updater = options, parameters, updater
        self.serial_number = next(_serial_numbers)
        self.frequency, outer_controller = Frequency(options.frequency), updater.outer_controller
        self.stats_collector: StatsCollector = StatsCollector(
            outer_controller.stats_collector if outer_controller else None
        )
        self.counter = StepCounter(parameters)
        self.accumulator = GradientAccumulator(parameters, options.allows_large_buckets)
        self.synchronizer = GradientSynchronizer(
            options,
            self.frequency,
            self.stats_collector,
            updater.create_engine,
            lambda: updater.adapter.get_gradient_scale(),
            functools.partial(_count_examples, weakref.ref(self)),
        )
        #: The update count when K was last looked up.
        self.last_update_count = 0
        #: `trace_lock` serializes the tracing of steps between threads, and `mutex` their
        #: execution.
        self.trace_lock, self.mutex = threading.RLock(), Mutex()
        #: The loss weight of the last micro-step, with `value` set to None.
        self.loss_weight = LossWeight()
        #: The cached layout, and the `parameters.version` that it was built for.
        self._layout: tuple[int, Layout] | None = None
        weakref.finalize(self, _report_unapplied_steps, self.counter, self.stats_collector)
        if cursor := self.frequency.cursor:
            cursor.attach_optimizer(self)

    # The algorithm, in execution order.

    def prepare_step(self, towers: Sequence[GradsAndVars], weight: Scalar | None) -> MicroStep:
        """Validate the gradients and the `weight` of one micro-step, before the window changes.

        `towers` has one list of (gradient, variable) pairs per device that computed gradients.
        """
        if tf.distribute.has_strategy():
            raise ValueError(STRATEGY_ERROR)
        pair_lists = [list(pairs) for pairs in towers]
        if not pair_lists or not all(pair_lists):
            raise ValueError(
                "grads_and_vars is empty. Pass at least one (gradient, variable) pair; note that "
                "a zip or a generator can be iterated only once."
            )
        variables = {id(v): v for pairs in pair_lists for _, v in pairs}.values()
        loss_weight = validate_weight(weight, self.options, variables, self.frequency.constant)
        context = get_step_context()
        if len({loss_weight.proportions, self.loss_weight.proportions} - {()}) > 1:
            raise ValueError(DIFFERENT_DIVISORS_ERROR)
        self.build(variables)
        gradients, are_reduced = zip(
            *(validate_gradients(pairs, self.parameters, self.options) for pairs in pair_lists)
        )
        self.loss_weight = loss_weight._replace(value=None)
        self.synchronizer.status.first_batch = context.first_batch
        context.controllers[self] = {
            p: isinstance(g, tf.IndexedSlices) for tower in gradients for p, g in tower.items()
        }
        value = loss_weight.value
        is_unweighted = weight is None and isinstance(value, float) and value == 1
        return MicroStep(gradients, value, all(are_reduced) and is_unweighted)

    def accumulate_gradients(self, step: MicroStep) -> OpNest:
        """Add the weighted gradients of `step` to the shadow variables, and return the ops."""
        if is_under_xla():
            return self.accumulator.add_gradients_fused(*step)[0]
        return self.accumulator.add_gradients(*step)

    def should_synchronize(self, arguments: Arguments) -> bool:
        """Count one micro-step in Python, and return whether it is the K-th of the window."""
        pending_count, k, _ = self.counter.read_counts()
        k = k or self.look_up_frequency(self.updater.get_update_count(arguments))
        self.counter.write_counts(StepCounts(pending_count + 1, k))
        return pending_count + 1 >= k

    def synchronize_gradients(self, config: ReductionConfig) -> ReducedGradients:
        """Sum the window over the ranks, and start the next window. Collective, and eager only.

        The synchronizer exchanges the ranks' metadata in a handshake, computes this rank's scale
        factor from the weights, lets the reducer sum the scaled gradients, and checks them for
        overflow. The result holds the sums and the `UpdateDecision`.
        """
        accumulator, reduced = self.accumulator, None
        rate_variable = self.updater.adapter.get_learning_rate_variable()
        # These reads are queued on the device. The host waits for it once, for the state.
        tensors, state = accumulator.read_buffers(), accumulator.read_state()
        rate = 0.0 if rate_variable is None else rate_variable.read_value()
        try:
            with translate_errors(), tf.device(self.get_transfer_device()):
                state = to_array(state)
                sums = accumulator.collect_sums(state, accumulator.buffers, tensors)
                local = LocalGradients(self.counter.read_counts(), state, sums, float(rate))
                reduced = self.synchronizer.synchronize_window(config, local, self.apply_as_joined)
        finally:
            if reduced is None or reduced.is_window_consumed:  # a failed window is not retried
                self.discard_window()
        return reduced

    def apply_update(
        self,
        decision: UpdateDecision,
        arguments: Arguments,
        call_optimizer: Callable[[Arguments], OpNest],
        is_flush: bool = False,
    ) -> OpNest:
        """Run `call_optimizer` if `decision.calls_optimizer` is set, eagerly or in a graph.

        `call_optimizer` applies the reduced gradients: through `apply_eagerly`, or through a traced
        function. Afterwards, the counter is set for the next window.
        """
        updater = self.updater
        if is_flush and self.options.counts_micro_steps and "global_step" in arguments:
            arguments = {**arguments, "global_step": None}  # a flush is not a micro-step

        def run_update() -> OpNest:
            with control_dependencies(
                updater.run_update(decision, arguments, lambda: call_optimizer(arguments))
            ):
                # In a session, `set_frequency` cannot write the counter, so K is looked up again.
                k = 0 if is_session_program() else decision.next_steps_per_update
                return self.counter.write_counts(StepCounts(0, k, decision.is_updated))

        with tf.device(self.accumulator.host_device):
            calls_optimizer = decision.calls_optimizer > 0
        with control_dependencies(updater.begin_update()):
            ops = cond(calls_optimizer, run_update, lambda: updater.skip_update(arguments))
        with control_dependencies(ops):
            # A conditional's output can be ready before its writes have run. A read of the written
            # variable is ordered after them.
            ops = self.counter.read_counts()
        with control_dependencies(ops):
            return ops, updater.end_update(decision, is_flush)

    def apply_eagerly(self, reduced: ReducedGradients, arguments: Arguments) -> None:
        """Call the wrapped optimizer on `reduced`, op by op.

        Unlike a traced update, this accepts gradients for any subset of the variables.
        """
        gradients = self.unpack_gradients(reduced)
        self.updater.apply_gradients([gradients], reduced.decision.remote_norm, arguments, False)
        self.updater.broadcast_weights()

    # The helpers of those steps, in the same order.

    def build(self, variables: Iterable[Variable] = ()) -> None:
        """Create the optimizer's slots outside any conditional, and register `variables`."""
        synchronizer = self.synchronizer
        self.updater.build(list(variables), lambda: synchronizer.engine)
        if self.updater.is_sharded:
            sharded_controllers[synchronizer.engine, synchronizer.optimizer_id] = self

    def look_up_frequency(self, update_count: Scalar) -> int:
        """Return K for the current window, given the optimizer's `update_count`."""
        self.stats_collector.end_span("compute")
        self.last_update_count = int(update_count)
        if cursor := self.frequency.cursor:
            return cursor.get_window_length(self)
        return self.frequency.get_value(self.last_update_count)

    def make_config(self, kind: str, gradients: Mapping[Parameter, Gradient]) -> ReductionConfig:
        """Return the static settings of a synchronization.

        `kind` is a collective kind from `metadata.py`, and `gradients` are those of the last
        micro-step.
        """
        layout = self.get_layout()
        is_sparse = {p: isinstance(g, tf.IndexedSlices) for p, g in gradients.items()}
        return ReductionConfig(
            kind,
            layout,
            layout.make_presence_mask(is_sparse),
            self.loss_weight,
            self.updater.adapter.scales_loss,
            self.parameters.device,
            self.accumulator.buffers.has_large_buckets,
        )

    def get_layout(self) -> Layout:
        if self._layout is None or self._layout[0] != self.parameters.version:
            optimizer_id, rank = self.synchronizer.optimizer_id, self.synchronizer.engine.rank
            layout = Layout(self.parameters.assign_keys(), self.options, optimizer_id, rank)
            self._layout = self.parameters.version, layout
        return self._layout[1]

    def get_transfer_device(self) -> str:
        return self.accumulator.host_device if self.options.through_host else self.parameters.device

    def can_stage_update(self) -> bool:
        """Return whether the update can start on the first buckets while others are in transit."""
        is_allreduce = not (self.updater.is_sharded or self.options.codec.rank)
        return is_allreduce and self.synchronizer.can_overlap_transfers

    def extend_window(self, step_count: int) -> None:
        """Add `step_count` uncounted micro-steps to the window, by starting the count below 0."""
        if step_count:
            counts = self.counter.read_counts()
            self.counter.write_counts(
                counts._replace(pending_count=counts.pending_count - step_count)
            )

    def discard_window(self) -> None:
        self.accumulator.reset_state()
        self.accumulator.clear_unbuffered_terms()
        self.counter.write_counts(StepCounts())

    def unpack_gradients(self, reduced: ReducedGradients) -> dict[Parameter, Gradient]:
        """Return the scaled gradient of each parameter in `reduced`, in the parameter's dtype."""
        by_key = {parameter.spec.key: parameter for parameter in self.parameters}
        dense, sparse = ([by_key[spec.key] for spec in specs] for specs in reduced.specs)
        packing = GradientPacking.from_parameters(
            [*dense, *sparse], self.accumulator.buffers.has_large_buckets, sparse
        )
        scale = None if reduced.scale == 1 else tf.constant(reduced.scale, tf.float64)
        return packing.unpack(packing.pack(reduced.sums), scale)

    # Joined ranks, which wait in `flush` or `join` while other ranks still update.

    def participate_as_joined(self, metadata: GatheredMetadata) -> None:
        """Participate in the other ranks' update with weight 0, without changing the window."""
        rate = self.updater.adapter.get_learning_rate_variable()
        local = LocalGradients.create_empty(0.0 if rate is None else float(rate.numpy()))
        config = self.make_config(FLUSH, {})
        self.apply_as_joined(self.synchronizer.reduce_gradients(config, local, metadata))

    def apply_as_joined(self, reduced: ReducedGradients) -> None:
        """Apply this rank's shard of an update in which it participated as a joined rank."""
        if self.updater.is_sharded and reduced.decision.calls_optimizer:
            with tf.device(None):
                self.updater.run_update(
                    reduced.decision, {}, lambda: self.apply_eagerly(reduced, {})
                )

    # K, progress and checkpoints.

    def set_frequency(self, setting: FrequencySetting) -> None:
        """Set K. A window that already has micro-steps keeps its K."""
        self.frequency.set_value(setting)
        if cursor := self.frequency.cursor:
            cursor.attach_optimizer(self)
        if not is_session_program():
            with tf.init_scope():
                if not (counts := self.counter.read_counts()).pending_count:
                    self.counter.write_counts(counts._replace(steps_per_update=0))

    def has_single_step_windows(self) -> bool:
        """Return whether each call of the running or traced step is followed by an update."""
        return self.frequency.constant == 1 and not get_step_context().is_split

    def get_pending_count(self) -> int:
        """Return the number of micro-steps in the current window."""
        return _get_pending_count(self.counter, self.stats_collector)

    def get_micro_step_count(self) -> int:
        return self.stats_collector.reduced_micro_step_count + self.get_pending_count()

    def get_state_dict(self, get_name: Callable[[Parameter], str]) -> dict[str, np.ndarray]:
        """Return the current window and the counters, keyed by their names in a checkpoint."""
        frequency, cursor = self.frequency, self.frequency.cursor
        names = {parameter.spec: get_name(parameter) for parameter in self.parameters.assign_keys()}
        values = self.accumulator.get_state_dict(get_name) | self.updater.get_state_dict()
        values |= self.synchronizer.get_reducer(self.get_layout()).get_state_dict(names)
        pending_count, k, just_updated = self.counter.read_counts()
        summary = WindowSummary._make([pending_count, *values.pop("weights"), just_updated, k])
        values |= {
            "counts": np.array(summary, np.float64),
            "chosen_k": np.int64(frequency.constant if frequency.was_set and not cursor else 0),
            "is_summed": np.bool_(self.loss_weight.is_summed),
            "batch": np.array(self.synchronizer.status.get_global_batch(), np.int64),
            "tallies": np.array(
                [getattr(self.stats_collector, n) for n in _STORED_STATISTICS], np.int64
            ),
        }
        if cursor:
            values["data"] = cursor.export_state()
        elif self.get_micro_step_count() in frequency.restored_position:
            values["data"] = frequency.restored_position[self.get_micro_step_count()]
        return {name: to_array(value) for name, value in values.items()}

    def load_state_dict(
        self, values: Mapping[str, np.ndarray], get_name: Callable[[Parameter], str]
    ) -> None:
        frequency, summary = self.frequency, WindowSummary(*values["counts"].tolist())
        names = {parameter.spec: get_name(parameter) for parameter in self.parameters.assign_keys()}
        self.accumulator.load_state_dict({**values, "weights": np.array(summary[1:4])}, get_name)
        self.synchronizer.get_reducer(self.get_layout()).load_state_dict(values, names)
        self.updater.load_state_dict(values)
        k = summary.steps_per_update if summary.pending_count else 0
        self.counter.write_counts(StepCounts(summary.pending_count, k, summary.just_updated))
        if (chosen_k := int(values["chosen_k"])) and not frequency.cursor:
            frequency.setting, frequency.was_set = chosen_k, True
        for name, value in zip(_STORED_STATISTICS, values["tallies"].tolist()):
            setattr(self.stats_collector, name, value)
        frequency.restored_position = {}
        if "data" in values:
            frequency.restored_position[self.get_micro_step_count()] = values["data"]
        if summary.pending_count and values.get("is_summed"):  # a flush may be the next call
            self.loss_weight = self.loss_weight._replace(is_summed=True)
        if frequency.cursor:
            frequency.cursor.reset_position()
            frequency.cursor.attach_optimizer(self)


class WindowSummary(NamedTuple):
    """The fields of a checkpoint's `counts` array, in their stored order."""

    pending_count: float
    weight_sum: float
    reference_weight: float
    invalid_weight_count: float
    just_updated: float
    steps_per_update: float


def _count_examples(reference: weakref.ref[StepController]) -> int:
    """Return the number of this rank's examples in the window that is ending, or 0 if unknown."""
    if (controller := reference()) is None:  # only a traced step still refers to its synchronizer
        return 0
    if (cursor := controller.frequency.cursor) and not cursor.is_managed_by_fit:
        return cursor.count_window_examples(controller)
    return controller.stats_collector.pending_example_count


def _get_pending_count(counter: StepCounter, stats_collector: StatsCollector) -> int:
    pending_count = counter.get_pending_count()
    return stats_collector.pending if pending_count is None else pending_count


def _report_unapplied_steps(counter: StepCounter, stats_collector: StatsCollector) -> None:
    if not preemption.is_confirmed and (
        pending_count := _get_pending_count(counter, stats_collector)
    ):
        logger.warning(
            "%d %s accumulated but never applied. Call flush() on every rank when "
            "training ends, or use AccumulationCallback.",
            pending_count,
            "micro-step was" if pending_count == 1 else "micro-steps were",
        )
