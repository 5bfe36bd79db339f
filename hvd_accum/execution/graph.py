"""The algorithm as graph ops, for a user's `tf.function` or a session.

A variable counts the micro-steps. One conditional tests whether the window is full, and one Python
op inside it synchronizes the gradients. The control dependencies are explicit because sessions add
no automatic ones.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ..compat.tensorflow import is_session_program, to_array
from ..core.accumulator import PARTIAL_STEPS, UNREDUCED_STEPS, StepWeight
from ..core.buffers import DenseGradientBuffer, GradientBuffer
from ..core.controller import MicroStep, StepController
from ..core.counter import StepCounts
from ..core.metadata import UPDATE
from ..core.packing import GradientPacking
from ..core.parameter import Gradient, Parameter
from ..core.synchronizer import LocalGradients, ReductionConfig, UpdateDecision
from ..core.updater import Arguments
from ..distributed.errors import RankMismatchError
from ..ops.consistency import IN_SYNC
from ..ops.control_flow import (
    OpNest,
    assign_variable,
    cond,
    control_dependencies,
    get_constant,
    trace_cond,
)
from ..ops.ordering import run_ordered
from ..ops.python_op import call_numpy_function, call_py_function
from ..ops.store import GradientStore


class GraphGradients(NamedTuple):
    """The result of a synchronization, as tensors."""

    decision: UpdateDecision
    gradients: dict[Parameter, Gradient]
    #: The parameters that may have no gradient. A graph is traced for the gradients of one call,
    #: but a window may contain more or fewer.
    optional_parameters: Sequence[Parameter] = ()
    #: Whether each of `optional_parameters` has a gradient.
    is_present: tf.Tensor | None = None
    #: Whether `is_present` differs from what the graph was traced for.
    is_irregular: tf.Tensor | bool = False
    #: The packed gradients of the parameters that had no gradient in the traced call.
    extra_packing: GradientPacking = GradientPacking.from_parameters()
    extra_tensors: Sequence[tf.Tensor] = ()
    #: If not empty, replaces `gradients`: each function traces the wait for one stage's gradients.
    stages: Sequence[Callable[[], dict[Parameter, Gradient]]] = ()

    def receive_stages(self) -> list[dict[Parameter, Gradient]]:
        """Return the gradients of each stage.

        Call this inside the branch that uses them, because a conditional waits for all its inputs.
        """
        return [receive() for receive in self.stages] or [self.gradients]


def run_step(
    controller: StepController, step: MicroStep, arguments: Arguments, jit_compile: bool | None
) -> OpNest:
    """Trace a micro-step, and a conditional that updates if the window is full."""
    parameters = controller.parameters
    can_overlap = not is_session_program() and controller.synchronizer.can_overlap_transfers
    starts_early = False

    def start_early_transfers(
        step_weight: StepWeight, add_ops: Mapping[GradientBuffer, OpNest]
    ) -> OpNest:
        nonlocal starts_early
        # A bucket must be complete once it has this micro-step's gradients.
        starts_early = controller.accumulator.buffers.has_one_buffer_per_parameter() and not (
            step.is_reduced or any(parameter.is_local for parameter in parameters)
        )
        return _start_buckets(controller, step, step_weight, add_ops) if starts_early else None

    def run_update() -> OpNest:
        is_staged = can_overlap and controller.can_stage_update()
        reduced = synchronize_gradients(controller, UPDATE, step.gradients, is_staged, starts_early)
        return apply_update(controller, reduced, arguments, jit_compile)

    accumulate_ops = controller.accumulator.add_gradients(
        *step, start_early_transfers if can_overlap else None
    )
    with control_dependencies(accumulate_ops), controller.accumulator.get_conditional_scope():
        is_full = should_synchronize(controller, arguments)
        return cond(is_full, run_update, lambda: controller.updater.skip_update(arguments))


def run_flush(controller: StepController, kind: str, arguments: Arguments) -> OpNest:
    """Trace the reduction and the update of a window that may be incomplete."""
    reduced = synchronize_gradients(controller, kind, {})
    return apply_update(
        controller, reduced, arguments, controller.options.jit_compile, is_flush=True
    )


def should_synchronize(controller: StepController, arguments: Arguments) -> tf.Tensor:
    """Count one micro-step, and return whether it fills the window.

    K is stored in the counter's variable, so changing it needs no retrace.
    """
    counter, counts = controller.counter, controller.counter.read_counts()

    def get_frequency(pending_count: np.ndarray, k: np.ndarray, update_count: np.ndarray) -> int:
        controller.stats_collector.pending = int(pending_count)
        return int(k) or controller.look_up_frequency(update_count)

    def trace_frequency_lookup() -> tf.Tensor:
        inputs = [pending_count, k, controller.updater.get_update_count(arguments)]
        return call_numpy_function(
            get_frequency, inputs, tf.float64, controller.accumulator.host_device
        )

    with counter.get_device_scope():
        pending_count, k = counts.pending_count + 1, counts.steps_per_update
        if is_session_program():  # the lookup runs on every step, to pass the count to `stats`
            k = trace_frequency_lookup()
        else:
            k = trace_cond(k > 0, lambda: k, trace_frequency_lookup)
        with control_dependencies(counter.write_counts(StepCounts(pending_count, k))):
            return pending_count >= k


def _make_config(
    controller: StepController, kind: str, gradients: Mapping[Parameter, Gradient]
) -> ReductionConfig:
    config = controller.make_config(kind, gradients)
    gradient_kinds = tuple((p in gradients, bool(p.is_sparse)) for p in config.layout.shared)
    return config._replace(program_hash=hash(gradient_kinds))


def _should_release_buffers(controller: StepController, kind: str) -> bool:
    """Return whether the update frees the gradient buffers.

    With K=1 no later micro-step adds to them, so they need no memory during the next forward pass.
    """
    return kind == UPDATE and controller.frequency.constant == 1 and not is_session_program()


def _read_scalars(controller: StepController) -> list[tf.Tensor]:
    """Return the step counts, the accumulator state and the learning rate (0 for a schedule)."""
    variable = controller.updater.adapter.get_learning_rate_variable()
    learning_rate = get_constant(0, tf.float32) if variable is None else variable.read_value()
    return [controller.counter.read_tensor(), controller.accumulator.read_state(), learning_rate]


def synchronize_gradients(
    controller: StepController,
    kind: str,
    gradients: Mapping[Parameter, Gradient],
    is_staged: bool = False,
    has_started: bool = False,
) -> GraphGradients:
    """Trace the Python op that reduces the window over the ranks.

    `gradients` are those of the last micro-step. With `is_staged`, the results may be received in
    several stages. `has_started` is true if `_start_buckets` may have sent some buckets already.
    """
    accumulator = controller.accumulator
    config = _make_config(controller, kind, gradients)
    buffers = accumulator.buffers.create_all_buffers()
    state_length = controller.parameters.state_length
    releases_buffers = _should_release_buffers(controller, kind)
    # Exclusive access would copy the buckets that are already in flight.
    is_exclusive = releases_buffers and not has_started
    received = config.layout.received_parameters
    expected: Collection[Parameter] = gradients
    if kind != UPDATE:
        expected = {parameter for parameter in received if parameter.is_sparse is not None}
    packing = GradientPacking.from_parameters(
        [p for p in received if p in expected], config.has_large_buckets
    )
    extra_packing = GradientPacking.from_parameters([p for p in received if p not in expected])
    optional_parameters = extra_packing.parameters if kind == UPDATE else received
    stages = packing.split_stages() if is_staged else []
    if len(stages) > 1:
        packing, config = GradientPacking.from_parameters(), config._replace(is_staged=True)
    expected_presence = [parameter in expected for parameter in optional_parameters]

    def reduce_window(
        counts: tf.Tensor, state: tf.Tensor, learning_rate: tf.Tensor, *tensors: tf.Tensor
    ) -> list[tf.Tensor]:
        if releases_buffers:
            for buffer in buffers:
                buffer.allocate_memory()
        state = to_array(state)
        try:
            if state[state_length : controller.parameters.state_length].any():
                raise RankMismatchError(
                    "The window has gradients for variables that were unknown when the graph "
                    "that updates it was traced. Pass every variable in grads_and_vars on every "
                    "call, with None where it has no gradient."
                )
            sums = accumulator.collect_sums(state, buffers, tensors, is_exclusive)
        finally:
            accumulator.clear_unbuffered_terms()
        counts = StepCounts(*to_array(counts).tolist())
        local = LocalGradients(counts, state, sums, float(to_array(learning_rate)))
        reduced = controller.synchronizer.synchronize_window(
            config, local, controller.apply_as_joined
        )
        calls_optimizer = reduced.decision.calls_optimizer
        presence = [parameter.spec.key in reduced.sums for parameter in optional_parameters]
        is_irregular = calls_optimizer and presence != expected_presence
        return [
            get_constant((*reduced.decision, is_irregular, *presence), tf.float64),
            *packing.pack(reduced.sums if calls_optimizer else GradientStore()),
            *(
                extra_packing.pack(reduced.sums)
                if is_irregular
                else extra_packing.make_placeholders()
            ),
        ]

    def trace_python_op() -> list[tf.Tensor]:
        inputs = _read_scalars(controller)
        # Reset before reducing, so that a window whose reduction fails is not retried.
        with control_dependencies(inputs):
            reset_ops = accumulator.reset_state(), controller.counter.write_counts(StepCounts())
        with control_dependencies(reset_ops):
            for buffer in buffers:
                inputs += (
                    buffer.release_tensors(is_exclusive)
                    if releases_buffers
                    else buffer.read_tensors()
                )
            dtypes = [tf.float64, *packing.dtypes, *extra_packing.dtypes]
            return call_py_function(reduce_window, inputs, dtypes, controller.get_transfer_device())

    def receive_stage(stage: GradientPacking) -> dict[Parameter, Gradient]:
        """Trace the wait for `stage` only, so that its update overlaps the next transfer."""
        wait = functools.partial(
            controller.synchronizer.receive_stage, stage.pack, stage is stages[-1]
        )
        device = controller.get_transfer_device()
        return stage.unpack(
            run_ordered(
                lambda: call_py_function(wait, [], stage.dtypes, device, catches_mismatch=False)
            )
        )

    scalars, *tensors = trace_python_op() if is_session_program() else run_ordered(trace_python_op)
    field_count, tensor_count = len(UpdateDecision._fields), len(packing.dtypes)
    with tf.device(accumulator.host_device):
        *decision, is_irregular = tf.unstack(scalars[: field_count + 1], field_count + 1)
        is_present, is_irregular = scalars[field_count + 1 :] > 0, is_irregular > 0
    return GraphGradients(
        UpdateDecision(*decision),
        packing.unpack(tensors[:tensor_count]),
        optional_parameters,
        is_present,
        is_irregular,
        extra_packing,
        tensors[tensor_count:],
        [functools.partial(receive_stage, stage) for stage in stages if config.is_staged],
    )


def _start_buckets(
    controller: StepController,
    step: MicroStep,
    step_weight: StepWeight,
    add_ops: Mapping[GradientBuffer, OpNest],
) -> OpNest:
    """Send each complete bucket during the window's last backward pass.

    Used on low-bandwidth networks. This is the start of the ordinary reduction: the same handshake,
    then the same buckets in the same order. It therefore matches ranks that do not start early,
    such as a rank in `flush`.
    """
    accumulator, config = controller.accumulator, _make_config(controller, UPDATE, step.gradients)
    buffers = [buffer for buffer in add_ops if isinstance(buffer, DenseGradientBuffer)]
    releases_buffers = _should_release_buffers(controller, UPDATE)
    with tf.device(accumulator.host_device):
        pending_count, k, _ = controller.counter.read_counts()
        is_last_step = (k > 0) & (pending_count + 1 >= k) & step_weight.is_positive
        increments = tf.stack(step_weight.increments)

    def send_bucket(buffer: DenseGradientBuffer) -> OpNest:
        def start_transfer(
            increments: tf.Tensor,
            counts: tf.Tensor,
            state: tf.Tensor,
            learning_rate: tf.Tensor,
            packed: tf.Tensor,
        ) -> list[bool]:
            # Compute the counts and the state that this micro-step will leave.
            state = np.array(state)
            pending_count, k, _ = to_array(counts).tolist()
            state[:PARTIAL_STEPS] += to_array(increments)
            state[[buffer.counter_index, UNREDUCED_STEPS, PARTIAL_STEPS]] += 1, 1, -1
            sums = accumulator.collect_sums(state, [buffer], [packed], releases_buffers)
            counts = StepCounts(pending_count + 1, k)
            local = LocalGradients(counts, state, sums, float(to_array(learning_rate)))
            controller.synchronizer.start_bucket(config, local, buffer.bucket, buffer is buffers[0])
            return [True]

        with control_dependencies(buffer.ensure_exclusive_memory() if releases_buffers else None):
            inputs = [increments, *_read_scalars(controller), *buffer.read_tensors()]
        device = controller.get_transfer_device()
        return call_py_function(start_transfer, inputs, [tf.bool], device, catches_mismatch=False)

    def send_buckets() -> OpNest:
        send_op = None
        for buffer in buffers[: len(add_ops) - 1]:  # no computation is left to overlap the last
            with control_dependencies(send_op, add_ops[buffer]):
                send_op = cond(is_last_step, functools.partial(send_bucket, buffer))
        return send_op

    with accumulator.get_conditional_scope():
        return run_ordered(send_buckets)


def apply_update(
    controller: StepController,
    reduced: GraphGradients,
    arguments: Arguments,
    jit_compile: bool | None,
    is_flush: bool = False,
) -> OpNest:
    """Trace the update, then the resynchronization and timing that `reduced.decision` requests.

    In eager code, run them instead.
    """
    updater, decision, host = (
        controller.updater,
        reduced.decision,
        controller.accumulator.host_device,
    )

    def call_optimizer(arguments: Arguments) -> OpNest:
        apply_stages = functools.partial(
            updater.apply_gradients,
            remote_norm=decision.remote_norm,
            arguments=arguments,
            jit_compile=jit_compile,
        )

        def apply_irregular_gradients() -> OpNest:
            stages = [
                *reduced.receive_stages(),
                reduced.extra_packing.unpack(reduced.extra_tensors),
            ]
            restore_variables, copies = _snapshot_optional_variables(controller, reduced)
            with control_dependencies(copies):
                return apply_stages(stages, undo=restore_variables)

        is_irregular = bool(reduced.optional_parameters) and reduced.is_irregular
        apply_op = cond(
            is_irregular, apply_irregular_gradients, lambda: apply_stages(reduced.receive_stages())
        )
        with control_dependencies(apply_op):
            return apply_op, updater.broadcast_weights()

    def resynchronize_variables(source_rank: tf.Tensor) -> OpNest:
        return updater.resynchronize_variables(source_rank, arguments.get("global_step"))

    def resynchronize_eagerly(source_rank: tf.Tensor) -> list[bool]:
        """Resynchronize inside a Python op, because it is too rare to be worth tracing."""
        with tf.device(None):
            resynchronize_variables(source_rank)
        return [True]

    def trace_resynchronization() -> OpNest:
        inputs = [decision.source_rank]
        if tf.executing_eagerly() or is_session_program():
            return resynchronize_variables(*inputs)
        return run_ordered(
            lambda: call_py_function(
                resynchronize_eagerly, inputs, [tf.bool], host, catches_mismatch=False
            )
        )

    def record_update_time() -> tf.Tensor:
        return call_numpy_function(
            lambda: controller.stats_collector.end_span("update"), [], tf.bool, host
        )

    def finalize_update() -> OpNest:
        with control_dependencies(cond(may_differ, trace_resynchronization)):
            return cond(is_timed, record_update_time)

    with tf.device(host):
        may_differ, is_timed = abs(decision.source_rank - IN_SYNC) > 0, decision.is_timed > 0
        needs_finalization = may_differ | is_timed
    update_ops = controller.apply_update(decision, arguments, call_optimizer, is_flush)
    with control_dependencies(update_ops):
        return update_ops, cond(needs_finalization, finalize_update)


def _snapshot_optional_variables(
    controller: StepController, reduced: GraphGradients
) -> tuple[Callable[[], OpNest], list[tf.Tensor]]:
    """Copy the optional parameters and their slots before the update.

    A graph passes zeros for a missing gradient, with which weight decay and momentum still change
    the variable. Returns a function that restores the variables without a gradient, and the copies.
    """
    slots = controller.updater.adapter.get_slots([p.variable for p in reduced.optional_parameters])
    presence = tf.unstack(reduced.is_present, len(slots))
    with control_dependencies(reduced.is_present):
        snapshots = [
            (variable, tf.raw_ops.DeepCopy(x=variable.read_value()), is_present)
            for parameter, parameter_slots, is_present in zip(
                reduced.optional_parameters, slots, presence
            )
            for variable in (parameter.storage, *parameter_slots)
        ]

    def restore_variables() -> OpNest:
        return [
            assign_variable(variable, tf.where(is_present, variable.read_value(), copy))
            for variable, copy, is_present in snapshots
        ]

    return restore_variables, [copy for _, copy, _ in snapshots]
