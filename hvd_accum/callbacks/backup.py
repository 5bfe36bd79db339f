"""`BackupAndRestore`, which resumes an interrupted `fit`."""

from __future__ import annotations

import math
import os

import tensorflow as tf

from ..checkpoint import files
from ..checkpoint import saving as checkpoint
from ..checkpoint.saving import Progress, RestoreResult
from ..compat import keras_models as internals
from ..compat.keras_fit import delay_batch_saves, get_running_fit
from ..compat.types import Model
from ..core.options import validate_count
from ..distributed.handshake import allgather_objects
from ..runtime import preemption
from . import builtin_state
from .accumulation import AccumulationCallback
from .backup_series import compute_fingerprint, get_series
from .base import Callback
from .data_position import DataPosition, ShardedDataPosition
from .logs import Logs
from .polling import PollSchedule
from .process_group import ProcessGroup
from .progress import FitProgress


class BackupAndRestore(Callback):
    """Saves the training state during `fit`, and resumes from the last save after a restart.

    The position in the data, the epoch's metrics and the state of Keras's callbacks are restored
    too. On SIGTERM it saves within a few micro-steps, and exits with status 143. Pass it on every
    rank.

    Args:
        backup_dir: The directory for the backup: a file system path, or a URL such as
            `s3://bucket/run`.
        save_freq: `"epoch"` saves after each epoch. A number also saves every that many
            micro-steps within an epoch.
        delete_checkpoint: Whether to delete the backup when the script exits successfully.
        max_to_keep: The number of most recent saves that the backup keeps, or None for all. `fit`
            resumes from the latest, and `hvd.restore_checkpoint` opens the others.

    Example:
        ```python
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), aggregation_frequency=4)
        model.compile(optimizer, "mse")
        backup = hvd.callbacks.BackupAndRestore("backup", save_freq=100)
        model.fit(x, y, batch_size=8, callbacks=[hvd.callbacks.AccumulationCallback(), backup])
        ```
    """

    def __init__(
        self,
        backup_dir: str | os.PathLike[str],
        save_freq: str | int = "epoch",
        delete_checkpoint: bool = True,
        *,
        max_to_keep: int | None = 1,
    ) -> None:
        super().__init__()
        if isinstance(save_freq, str) and save_freq != "epoch":
            raise ValueError(
                f'save_freq must be "epoch" or a number of micro-steps; got {save_freq!r}.'
            )
        self._save_interval = (
            math.inf if save_freq == "epoch" else validate_count(save_freq, "save_freq")
        )
        self._backup_dir, self._series = backup_dir, get_series(files.resolve_directory(backup_dir))
        self._should_delete = delete_checkpoint
        self._max_to_keep = checkpoint.validate_max_to_keep(max_to_keep)

    def set_model(self, model: Model) -> None:
        super().set_model(model)
        self.move_to_end()

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin()
        model, optimizers = self.model, checkpoint.validate_optimizers(self.step.get_optimizers())
        self._fit = get_running_fit(model)
        if not model.built and internals.has_call_method(model):
            unpack_batch = internals.get_keras_module(model).utils.unpack_x_y_sample_weight
            self._fit.trace_step(
                lambda data: model(unpack_batch(data)[0], training=not model.run_eagerly)
            )
        self._group, cursor = (
            ProcessGroup.from_controllers(self.step.get_controllers()),
            self.step.cursor,
        )
        self._fingerprint = compute_fingerprint(model, optimizers, self._fit.arguments, cursor)
        self._subdirectory = checkpoint.run_on_first_rank(
            self._series.root,
            optimizers,
            lambda: self._series.start_call(self._fingerprint, len(self._group.ranks)),
        )
        self._directory = self._series.root / self._subdirectory
        checkpoint.lock_directory(self._directory, optimizers)
        position_class = ShardedDataPosition if cursor else DataPosition
        self._position = position_class(self._fit, self.params["steps"])
        coordinator = self.require_coordinator()
        self._progress = FitProgress(model, self.step, self._fit, coordinator)
        self._poll_schedule = PollSchedule(self.step, self._group)
        restored = checkpoint.restore_state(self._directory, model, optimizers, _merge_progress)
        if restored and restored.progress:  # a checkpoint from save_checkpoint has no progress
            self._resume_fit(restored)
        self.step.before_call, self.step.after_call = self._count_batches, self._poll_for_save
        coordinator.on_validation_preemption = self._save_backup
        self._fit.cleanup.enter_context(preemption.handle_sigterm())

    def _resume_fit(self, restored: RestoreResult) -> None:
        progress, callbacks = restored.progress, self._fit.callbacks
        epoch_count = self.params["epochs"]
        engine = checkpoint.get_checkpoint_engine(self.step.get_optimizers())
        # After a resize, the metrics are the sum over the saved ranks, so only rank 0 loads them.
        self._progress.load_state_dict(progress, restored.size == engine.size or engine.rank == 0)
        is_finished = progress.get("call", {}).get("finished_epochs", -1) >= epoch_count
        is_finished = is_finished or builtin_state.has_stopped_early(callbacks)
        if any(allgather_objects(engine, is_finished, "a backup")):
            progress |= {"epoch": max(epoch_count, progress["epoch"]), "batches": 0}
        allows_uneven = any(isinstance(callback, AccumulationCallback) for callback in callbacks)
        self._position.load_state_dict(progress, restored.size, engine, allows_uneven)
        skip_count = self._position.skip_count
        if cursor := self.step.cursor:
            remaining_count = cursor.partition.count_remaining_steps(cursor.get_position())
            skip_count = cursor.partition.steps_per_epoch - remaining_count
        if progress["epoch"] >= epoch_count:
            position = "the end of this fit"
        elif skip_count:
            position = f"epoch {progress['epoch'] + 1}, after batch {skip_count}"
        else:
            position = f"epoch {progress['epoch'] + 1}"
        directory = os.path.join(self._backup_dir, self._subdirectory).rstrip("/")
        checkpoint.log_restore(restored, directory, self.step.get_optimizers(), position)
        # Callbacks are called again for the skipped batches. Their restored state already counts
        # all of those except the last execution.
        counted_batches = max(skip_count - self._fit.get_steps_per_execution(), 0)
        for callback in callbacks:
            delay_batch_saves(callback, counted_batches)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._position.begin_epoch(epoch)
        self._progress.begin_epoch()
        self._steps_since_save = 0.0

    def _count_batches(self, iterator: tf.data.Iterator) -> None:
        if self._position.count_batches(iterator):
            self.step.skip_batches(
                self._fit.get_steps_per_execution(),
                reads_data=not self._position.is_iterator_restored,
            )

    def _poll_for_save(self) -> None:
        step_count = self._fit.get_steps_per_execution()
        self._steps_since_save += step_count
        # Sharded data is saved between windows, where any number of ranks can resume it without
        # repeating a step.
        can_save = not self.step.cursor or self.step.get_pending_count() < step_count
        is_due = can_save and self._steps_since_save >= self._save_interval
        if self._poll_schedule.should_poll(step_count) or is_due:
            should_save = self._group.allreduce_any("a backup", is_due)
            if is_due:
                self._steps_since_save %= self._save_interval
            elif should_save:
                self._steps_since_save = 0
            if should_save:
                self._save_backup()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        """Save regardless of `save_freq`.

        Every rank reaches this hook, and the other callbacks have already written their files.
        """
        self._position.end_epoch()
        self._progress.end_epoch()
        self._save_backup()

    def _save_backup(self) -> None:
        def get_progress() -> Progress:
            call = {"call": {"fingerprint": self._fingerprint}}
            return self._position.get_state_dict() | self._progress.get_state_dict() | call

        optimizers = self.step.get_optimizers()
        checkpoint.save_state(
            self._directory, self.model, optimizers, get_progress, self._max_to_keep
        )
        if self._group.allreduce_any("the end of a backup"):  # SIGTERM may arrive during the save
            raise SystemExit(preemption.EXIT_STATUS)

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._fit.clear_initial_epoch()
        self.step.before_call = self.step.after_call = None
        coordinator = self.require_coordinator()
        coordinator.on_validation_preemption, coordinator.on_last_batch_end = None, lambda: None
        del self._fit, self._position, self._progress  # they reference the training data
        optimizers = self.step.get_optimizers()
        checkpoint.run_on_first_rank(
            self._series.root,
            optimizers,
            lambda: self._series.finish_call(self.params["epochs"], self._should_delete),
        )
        checkpoint.unlock_directory(optimizers)


def _merge_progress(first: Progress, second: Progress) -> Progress:
    """Return the combined progress of two ranks. Metrics are summed, as by `merge_state`."""
    if not first:
        return first
    metrics = dict(first.get("metrics", {}))
    for key, state in second.get("metrics", {}).items():
        metrics[key] = metrics.get(key, 0) + state
    callbacks = second.get("callbacks", {}) | first.get("callbacks", {})
    position = DataPosition.merge_state_dicts(first, second)
    return first | position | {"metrics": metrics, "callbacks": callbacks}
