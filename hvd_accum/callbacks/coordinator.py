"""Synchronization of the ranks' models during `fit`, independently of the other callbacks.

`Coordinator` runs before all other callbacks, and synchronizes the state that they read.
`_PostHookCallback` runs after them, and broadcasts the changes that they made on the first rank.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..checkpoint.saving import pop_restored_flag
from ..compat import keras_callbacks as internals
from ..compat.keras_call import KerasCall, active_callback_list
from ..compat.keras_callbacks import PortableCallback
from ..compat.keras_models import has_builtin_train_step
from ..compat.optimizers import create_adapter
from ..compat.patches import override_attributes
from ..compat.types import Model, Variable
from ..core.metadata import EPOCH_END, FLUSH
from ..diagnostics.log import logger
from ..execution import dispatch
from ..optimizers.fit_step import FitStep
from ..optimizers.mixins import is_distributed
from ..runtime import preemption
from ..runtime.engine_selection import get_initialized_horovod
from .batch_logs import skip_unread_batch_logs
from .logs import LogMerger, Logs
from .process_group import ProcessGroup
from .replica import Replica
from .summary import BATCH_BEGIN, BATCH_END, CallbackSummary, validate_sharded_callbacks
from .writers import WriterDeduplicator

if TYPE_CHECKING:
    from keras.callbacks import CallbackList


class Coordinator(PortableCallback):
    """The first callback of one `fit` or `evaluate` call.

    This package's other callbacks configure it through its public attributes.
    """

    def __init__(self, callback_list: CallbackList) -> None:
        super().__init__()
        self._callback_list = callback_list
        #: The callbacks that run collectives themselves, and so are required on every rank.
        self.collective_callback_names: set[str] = set()
        #: The source of the initial broadcast. None means the group's first rank.
        self.root_rank: int | None = None
        self.local_variables: list[Variable] = []
        self.accepts_unwrapped_optimizer = False
        #: When a partially filled window is applied: "epoch", "train" or "never".
        self.flush_mode = "never"
        self.merges_logs = False
        self.on_last_batch_end: Callable[[], None] = lambda: None
        #: Saves and exits after SIGTERM during validation, which may outlast the grace period.
        self.on_validation_preemption: Callable[[], None] | None = None
        self._is_fitting = self.has_components = False
        #: The epoch whose training batches are running, or None outside them.
        self._epoch: int | None = None
        self._batch_count = 0
        self._has_validated = False
        #: For each callback that saves in mid-epoch: its interval, and the batch of its next save.
        self._save_schedules: list[tuple[int, int]] = []

    @classmethod
    def get_or_create(cls, model: Model) -> Coordinator | None:
        """Return the coordinator of the active `CallbackList`, or None if no list is active."""
        if (callback_list := active_callback_list.get()) is None:
            return None
        callbacks = callback_list.callbacks
        coordinator = next((callback for callback in callbacks if isinstance(callback, cls)), None)
        if coordinator is None:
            coordinator = cls(callback_list)
            coordinator.set_model(model)
            callback_list.callbacks = [coordinator, *callbacks, _PostHookCallback(coordinator)]
        return coordinator

    def _create_components(self, step: FitStep) -> None:
        self._step, self._group = step, ProcessGroup.from_controllers(step.get_controllers())
        self._replica = Replica(self.model, step, self._group, self.local_variables)
        self._writers = WriterDeduplicator(self._callback_list.callbacks, self._group)
        self._log_merger = LogMerger(self.model, self._group)
        self.has_components = True

    def on_train_begin(self, logs: Logs | None = None) -> None:
        model = self.model
        step = FitStep.get_or_create(model, self.params)
        controllers = step.get_controllers()
        if any(controller.options.shard_update for controller in controllers):
            validate_sharded_callbacks(self._callback_list.callbacks)
        self._create_components(step)
        self._is_fitting, self._epoch = True, None
        self._has_started = self._is_just_restored = False
        v1_optimizer = getattr(model.optimizer, "optimizer", None)  # inside Keras 2's adapter
        is_wrapped = bool(step.get_optimizers()) or is_distributed(v1_optimizer)
        # Whether any other train step reduces its gradients is known only after it has run.
        self._is_step_verified = has_builtin_train_step(model) and (
            is_wrapped or not get_initialized_horovod()
        )
        self._is_unsynchronized = (
            self._is_step_verified and not is_wrapped and not self._group.is_single_rank
        )
        if self._is_unsynchronized:
            self._report_divergence("This model's optimizer is not a DistributedOptimizer")
        other_callbacks = [
            callback
            for callback in self._callback_list.callbacks
            if not isinstance(callback, Coordinator | _PostHookCallback)
        ]
        self.callback_summary = CallbackSummary(
            self._group,
            other_callbacks,
            self.collective_callback_names,
            self.root_rank,
            self.params.get("steps") or 0,
        )
        if self.callback_summary.logs_loss:
            step.enable_loss_capture()
        step.before_training = self._synchronize_initial_state
        self._local_sgd_controllers = [
            controller for controller in controllers if controller.updater.outer_controller
        ]
        self._stats_collectors = [controller.stats_collector for controller in controllers]
        model_reference = weakref.ref(model)  # TensorFlow keeps a traced synchronizer alive
        for controller in controllers:
            synchronizer = (controller.updater.outer_controller or controller).synchronizer
            controller.updater.expects_divergence = not has_builtin_train_step(model)
            synchronizer.on_stop = lambda: setattr(model_reference(), "stop_training", True)

    def finish_train_begin_hooks(self) -> None:
        model, group = self.model, self._group
        skip_unread_batch_logs(self._callback_list)
        if self._writers.has_keras_backup:
            internals.broadcast_initial_epoch(
                model, lambda local_epoch: group.allgather(local_epoch, "the initial epoch")[0]
            )
        self._replica.synchronize_adapted_layers(self.callback_summary.root_rank)
        is_built = model.built and has_builtin_train_step(model)
        self._is_built = all(group.allgather(is_built, "whether the model is built"))

    def _synchronize_initial_state(self) -> None:
        """Broadcast the weights and optimizer state, once, as soon as the variables exist."""
        model, optimizer, replica = self.model, self.model.optimizer, self._replica
        self._has_started, self._is_just_restored = True, pop_restored_flag(model)
        if not (self._is_built or self._is_just_restored):
            replica.build_from_peer_config()
        # One rank may have loaded slots that the others have not created yet.
        parameters = [
            parameter
            for controller in self._step.get_controllers()
            for parameter in controller.parameters
        ]
        if is_distributed(optimizer) and all(parameter.is_local for parameter in parameters):
            optimizer.build(model.trainable_weights)
        elif self._is_unsynchronized:
            create_adapter(optimizer).build(model.trainable_weights)
        should_broadcast = self.root_rank is not None or not self._is_unsynchronized
        if should_broadcast and not self._is_just_restored:
            root_rank = self.callback_summary.root_rank
            if replica.broadcast_variables(root_rank, replica.get_shared_weights()):
                for controller in self._step.get_controllers():
                    controller.updater.reset_moving_averages()
            replica.broadcast_variables(root_rank, replica.get_optimizer_variables())
        if self._is_unsynchronized:
            self._disable_sync()

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch, self._batch_count, self._has_validated = epoch, 0, False
        if self._is_built:
            self._step.run_before_training()

    def finish_epoch_begin_hooks(self) -> None:
        # A broadcast after a restore would overwrite each rank's normalization statistics.
        if self._has_started and not self._is_just_restored:
            self._broadcast_state("on_epoch_begin")
        callbacks = self._callback_list.callbacks
        local_schedules = list(filter(None, map(internals.get_save_schedule, callbacks)))
        self._save_schedules = [
            (interval, interval - elapsed_count)
            for schedules in self._group.allgather(local_schedules, "the save schedules")
            for interval, elapsed_count in schedules
        ]

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._prepare_batch_hooks(BATCH_BEGIN)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._batch_count = batch_count = batch + 1
        needs_check = not (self._is_step_verified or self._local_sgd_controllers)
        if needs_check and self._group.try_barrier("the first batch"):
            self._check_divergence()
        self._is_step_verified = True
        is_save_due = any(next_batch <= batch_count for _, next_batch in self._save_schedules)
        self._save_schedules = [
            (interval, batch_count + interval if next_batch <= batch_count else next_batch)
            for interval, next_batch in self._save_schedules
        ]
        self._prepare_batch_hooks(
            BATCH_END,
            is_save_due and bool(self._local_sgd_controllers or self.model.non_trainable_weights),
        )

    def _prepare_batch_hooks(self, hook: str, is_save_due: bool = False) -> None:
        """Synchronize the model before a save, or before a `hook` that only some ranks have.

        The changes that such a hook makes are broadcast only between windows.
        """
        is_asymmetric = hook in self.callback_summary.asymmetric_hooks
        is_broadcast_due = is_asymmetric and (
            not self._batch_count
            or not any(each.get_pending_count() for each in self._step.get_controllers())
        )
        should_synchronize = (
            (is_broadcast_due or is_save_due)
            and self._has_started
            and self._group.try_barrier(hook)
        )
        if should_synchronize:
            for controller in self._local_sgd_controllers:
                dispatch.flush_window(controller, EPOCH_END)
            self._replica.average_statistics()
        self._should_broadcast_after_hooks = should_synchronize and is_asymmetric

    def finish_batch_hooks(self) -> None:
        if self._should_broadcast_after_hooks:
            self._broadcast_state()
        for stats_collector in self._stats_collectors:
            if not self._batch_count:  # exclude validation and saving from the micro-step's time
                stats_collector.restart_span()
            elif stats_collector.listener:  # a measurement also excludes what follows a last batch
                stats_collector.end_span("compute")

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._batch_count = batch + 1
        self._poll_in_validation(has_batches=True)

    def _poll_in_validation(self, has_batches: bool) -> bool:
        """Save if a rank has received SIGTERM. Return whether any rank is still validating."""
        if not self.on_validation_preemption:
            return False
        group = ProcessGroup.from_controllers(self._step.get_controllers())
        is_validating = group.allreduce_any("a save in validation", has_batches)
        if preemption.is_confirmed:
            self.on_validation_preemption()
        return is_validating

    def finalize_logs(self, logs: Logs, call: KerasCall | None = None) -> Logs:
        """Wait for all ranks' batches, and return `logs`, merged if `merges_logs`. Collective.

        Keras calls this after the last batch of an epoch or of an evaluation.
        """
        if self._epoch is not None:
            self._finish_batches()
            self.on_last_batch_end()
        else:
            while self._poll_in_validation(has_batches=False):
                pass
        if not self.merges_logs:
            return logs
        merger = self._log_merger
        merged = merger.merge_logs(logs, self._batch_count, call.arguments if call else {})
        return merged if self._is_fitting else merger.reorder_logs(merged, bool(logs))

    def _finish_batches(self) -> None:
        """Wait for the ranks that have more batches, and participate in their updates."""
        if self._epoch is None:
            return
        is_last_epoch, self._epoch = self._epoch + 1 == self.params.get("epochs"), None
        self._step.run_before_training()  # a rank with no batches has not started yet
        self._is_just_restored = False
        should_flush = self.flush_mode == "epoch" or (self.flush_mode == "train" and is_last_epoch)
        self._flush_controllers(FLUSH if should_flush else EPOCH_END)
        report = self._batch_count, bool(self._list_used_unwrapped_optimizers())
        batch_counts, unwrapped_flags = zip(*self._group.allgather(report, "the end of an epoch"))
        source_rank = self._group.ranks[batch_counts.index(max(batch_counts))]
        hooks_may_differ = self.callback_summary.has_batch_hooks and all(batch_counts)
        if any(unwrapped_flags) and not hooks_may_differ:
            self._check_divergence()
        self._replica.average_statistics(self._batch_count > 0 or not any(batch_counts))
        self._replica.broadcast_variables(source_rank, self._replica.get_shared_weights())

    def _flush_controllers(self, kind: str) -> None:
        for controller in self._step.get_controllers():
            if controller.stats_collector.listener:
                controller.stats_collector.restart_span()
            synchronizer = (controller.updater.outer_controller or controller).synchronizer
            with override_attributes(synchronizer, requests_stop=self.model.stop_training):
                dispatch.flush_window(controller, kind)

    def on_test_begin(self, logs: Logs | None = None) -> None:
        if self._is_fitting:
            self._finish_batches()
            self._has_validated = True
        elif self.merges_logs:
            self._create_components(FitStep(self.model))
            self._replica.broadcast_model()
        self._batch_count = 0

    def finish_test_begin_hooks(self) -> None:
        if self._is_fitting:
            self._group.allgather(True, "whether to validate")
            self._broadcast_state("on_test_begin")

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = {} if logs is None else logs
        if self._epoch is not None:  # the caller is a custom loop, not `fit`
            logs.update(self.finalize_logs(logs))
        if not self._has_validated:
            if not any(self._group.allgather(False, "whether to validate")):
                return
            # Run the same collectives as a rank with an empty validation shard.
            self._broadcast_state("on_test_begin")
            logs.update({f"val_{name}": value for name, value in self.finalize_logs({}).items()})
        self._broadcast_state("on_test_end")

    def finish_epoch_end_hooks(self) -> None:
        self._broadcast_state("on_epoch_end")
        if self.model.stop_training and self.flush_mode == "train":
            # on_train_end is too late: Keras has then overwritten the weights with their EMA.
            self._flush_controllers(FLUSH)

    def finish_train_end_hooks(self) -> None:
        self._is_fitting = False
        if self._has_started or self._is_built:
            self._step.run_before_training()  # there may have been no epoch left to run
            self._broadcast_state()
        self._writers.broadcast_best_values()

    def _broadcast_state(self, hook: str | None = None) -> None:
        """Broadcast the first rank's weights, slots and learning rate, unless `hook` is read-only.

        Also set `stop_training` on all ranks if any rank has set it.
        """
        if hook is None or hook in self.callback_summary.mutating_hooks:
            variables = self._replica.get_shared_variables()
            self._replica.broadcast_variables(self._group.ranks[0], variables)
        should_stop = bool(getattr(self.model, "stop_training", False))
        self.model.stop_training = any(self._group.allgather(should_stop, "whether to stop"))

    def _list_used_unwrapped_optimizers(self) -> list[str]:
        """Return the attribute names of the unwrapped optimizers that have applied an update."""
        optimizers = self._replica.find_unwrapped_optimizers()
        return [name for name, optimizer in optimizers.items() if optimizer.iterations.numpy()]

    def _check_divergence(self) -> None:
        """Report trainable weights that differ because their gradients are not reduced."""
        replica, group = self._replica, self._group
        weights = replica.get_shared_weights(self.model.trainable_weights)
        diverged = list(replica.find_mismatched_variables(weights).values())
        if not diverged:
            return
        names = max(group.allgather(self._list_used_unwrapped_optimizers(), "optimizers"), key=len)
        reduced_ids = {
            id(parameter.storage)
            for controller in self._step.get_controllers()
            for parameter in controller.parameters
        }
        is_reduced = not names and all(id(variable) in reduced_ids for variable in diverged)
        if all(group.allgather(is_reduced, "optimizers")):  # another cause, such as weight noise
            return
        optimizer_names = " or ".join(f"model.{name}" for name in names) or "its optimizer"
        self._report_divergence(
            f"{diverged[0].name} differs between ranks after training, because {optimizer_names} "
            "is not a DistributedOptimizer"
        )
        self._disable_sync()

    def _report_divergence(self, cause: str) -> None:
        """Raise `ValueError`, or only warn if Horovod's callbacks allow an unwrapped optimizer."""
        message = (
            f"{cause}, so the ranks' models diverge. Wrap the optimizer before compile, "
            "or load a saved model with hvd.load_model(path, aggregation_frequency=K)."
        )
        if self.merges_logs or self._step.get_controllers() or not self.accepts_unwrapped_optimizer:
            raise ValueError(message)
        if self._group.group_rank == 0:
            logger.warning(message)

    def _disable_sync(self) -> None:
        """Stop synchronizing the ranks' models, to match Horovod's behaviour."""
        self._group = self._replica.group = self._writers.group = ProcessGroup.create_single_rank()


class _PostHookCallback(PortableCallback):
    """Calls the coordinator's `finish_*` methods, after the other callbacks' hooks."""

    def __init__(self, coordinator: Coordinator) -> None:
        super().__init__()
        self._coordinator = coordinator

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._coordinator.finish_train_begin_hooks()

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._coordinator.finish_epoch_begin_hooks()

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._coordinator.finish_batch_hooks()

    on_train_batch_end = on_train_batch_begin

    def on_test_begin(self, logs: Logs | None = None) -> None:
        self._coordinator.finish_test_begin_hooks()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._coordinator.finish_epoch_end_hooks()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._coordinator.finish_train_end_hooks()
