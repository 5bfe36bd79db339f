"""The callbacks that update and commit an elastic state during `fit`."""

from __future__ import annotations

import math
from typing import TypeAlias

from ...callbacks.base import Callback
from ...callbacks.polling import PollSchedule
from ...callbacks.process_group import ProcessGroup
from ...callbacks.progress import FitProgress
from ...compat.keras_call import get_call
from ...compat.keras_callbacks import PortableCallback
from ...compat.keras_fit import get_running_fit
from ...compat.patches import override_attributes
from ...compat.types import Model
from ...core.options import validate_count
from .state import ObjectState, State

_Logs: TypeAlias = "dict[str, object] | None"


class CommitStateCallback(Callback):
    """A callback that commits an elastic state periodically and after each epoch.

    Between commits it checks for a preemption signal. The saved state also holds the epoch's logs
    and metrics, and the state of builtin Keras callbacks.

    Args:
        state: The state to commit.
        batches_per_commit: The number of batches between commits.

    Example:
        ```python
        data = hvd.shard((x, y), global_batch_size=32, micro_batch_size=4)
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), data.aggregation_frequency)
        model.compile(optimizer, "mse")

        @hvd.elastic.run
        def train(state):
            callback = hvd.elastic.CommitStateCallback(state, batches_per_commit=10)
            model.fit(data, callbacks=[callback], verbose=0)

        train(hvd.elastic.KerasState(model))
        ```
    """

    accepts_unwrapped_optimizer = True

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__()
        self.state = state
        self.batches_per_commit = validate_count(batches_per_commit, "batches_per_commit")

    def set_model(self, model: Model) -> None:
        super().set_model(model)
        self.move_to_end()

    def on_train_begin(self, logs: _Logs = None) -> None:
        super().on_train_begin()
        coordinator, state = self.require_coordinator(), self.state
        coordinator.on_validation_preemption = state.check_host_updates
        group = ProcessGroup.from_controllers(self.step.get_controllers())
        self._poll_schedule, self._progress = PollSchedule(self.step, group), None
        if get_call(self.model) is None:  # called by a custom loop, not by `fit`
            return
        fit = get_running_fit(self.model)
        self._progress = progress = FitProgress(self.model, self.step, fit, coordinator)
        fit.cleanup.enter_context(
            override_attributes(state, _export_fit_progress=progress.get_state_dict)
        )
        if fit.epochs and (saved_progress := vars(state).pop("_fit_progress", None)):
            progress.load_state_dict(
                saved_progress, state._saved_rank_count == len(group.ranks) or not group.group_rank
            )

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        self._last_batch, self._call_count = -1, 0
        if self._progress:
            self._progress.begin_epoch()

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        step_count, self._last_batch, self._call_count = (
            batch - self._last_batch,
            batch,
            self._call_count + 1,
        )
        if self._call_count % self.batches_per_commit == 0:
            self.state.commit()
        elif self._poll_schedule.should_poll(step_count):
            self.state.check_host_updates()

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        if self._progress:
            self._progress.end_epoch()
        self.state.commit()


class UpdateBatchStateCallback(Callback):
    """A callback that stores the index of the last completed batch in `state.batch`.

    A resumed epoch continues after that batch.

    Args:
        state: An elastic state with the attribute `batch`.

    Example:
        ```python
        data = hvd.shard((x, y), global_batch_size=32, micro_batch_size=4)
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), data.aggregation_frequency)
        model.compile(optimizer, "mse")
        state = hvd.elastic.KerasState(model, batch=0)
        model.fit(data, callbacks=[hvd.elastic.UpdateBatchStateCallback(state)], verbose=0)
        ```
    """

    is_collective, accepts_unwrapped_optimizer = False, True

    def __init__(self, state: ObjectState) -> None:
        super().__init__()
        self.state = state
        # `batch` is 0 both before the first batch and after it, and its initial value is arbitrary.
        for name, value in ("_is_in_epoch", False), ("_epoch_layout", None):
            state._saved_state.setdefault(name, value)
            vars(state).setdefault(name, value)

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        state = self.state
        rank_count, step_count = len(state._group.ranks), self.params.get("steps")
        completed_count = state.batch + 1 if state._is_in_epoch else 0
        old_rank_count, old_step_count = state._epoch_layout or (
            state._saved_rank_count or rank_count,
            None,
        )
        if old_rank_count != rank_count:  # resume at the same fraction of the epoch
            scale = (
                step_count / old_step_count
                if step_count and old_step_count
                else old_rank_count / rank_count
            )
            completed_count = math.floor(completed_count * scale)
        state.batch, state._is_in_epoch = max(completed_count - 1, 0), completed_count > 0
        state._epoch_layout = rank_count, step_count
        if completed_count and not self.step.cursor:  # a cursor restores the position itself
            self.step.skip_batches(completed_count, reads_data=True)

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        self.state.batch, self.state._is_in_epoch = max(batch, self.state.batch), True

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self.state.batch, self.state._is_in_epoch = 0, False


class UpdateEpochStateCallback(PortableCallback):
    """A callback that counts the completed epochs in `state.epoch`, across restarts.

    Args:
        state: An elastic state with the attribute `epoch`.

    Example:
        ```python
        data = hvd.shard((x, y), global_batch_size=32, micro_batch_size=4)
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), data.aggregation_frequency)
        model.compile(optimizer, "mse")
        state = hvd.elastic.KerasState(model, epoch=0)
        callbacks = [hvd.elastic.UpdateEpochStateCallback(state)]
        model.fit(data, initial_epoch=state.epoch, epochs=2, callbacks=callbacks, verbose=0)
        ```
    """

    def __init__(self, state: ObjectState) -> None:
        super().__init__()
        self.state = state

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self.state.epoch += 1
