"""The callbacks that advance a dataset from `hvd.shard` through the epochs of `fit`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from ..callbacks.base import Callback
from ..callbacks.process_group import ProcessGroup
from ..compat.keras_fit import get_running_fit
from ..compat.patches import override_attributes
from ..execution import dispatch
from .dataset import ShardedData
from .partition import Position

_Logs: TypeAlias = "dict[str, object] | None"


class ShardedDataCallback(Callback):
    """A callback that advances the cursor after each epoch, and shortens a resumed epoch."""

    def __init__(self, data: ShardedData) -> None:
        super().__init__()
        self._cursor = data.cursor

    def on_train_begin(self, logs: _Logs = None) -> None:
        super().on_train_begin()
        self._fit, self._is_first_epoch = get_running_fit(self.model), True
        self.step.cursor = self._cursor
        controllers = self.step.get_controllers()
        self._group = ProcessGroup.from_controllers(controllers)
        if (flush := self.require_coordinator().flush_mode) != "epoch":
            raise ValueError(
                f'hvd.shard requires flush="epoch" in AccumulationCallback; got {flush!r}. '
                "Omit the argument."
            )
        if len(self._group.ranks) != self._cursor.partition.rank_count:
            raise ValueError(
                f"hvd.shard has a process_set of {self._cursor.partition.rank_count} ranks, but "
                f"the optimizer has one of {len(self._group.ranks)}. Pass the same process_set "
                "to both."
            )
        self._cursor.compare_arguments("the start of training")

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        cursor, controllers = self._cursor, self.step.get_controllers()
        position = cursor.get_position()
        if self._is_first_epoch:
            self._is_first_epoch = False
            # A trained model continues with the next epoch's order, even if `fit` counts from 0.
            has_trained = any(
                c.get_micro_step_count() or c.stats_collector.updates for c in controllers
            )
            if epoch > position.epoch or not has_trained:
                position = Position(epoch)
            has_other_steps = any(c.get_pending_count() > position.pending for c in controllers)
            if any(self._group.allgather(has_other_steps, "micro-steps on other data")):
                for controller in controllers:
                    dispatch.flush_window(controller)
        cursor.start_pass(position)
        skip_count = self._fit.shorten_epoch(cursor.partition.count_remaining_steps(position))
        self.step.skip_batches(skip_count, reads_data=False)

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self._cursor.set_position(Position(self._cursor.get_position().epoch + 1))


class DerivedDataCallback(Callback):
    """A callback that gives a derived dataset, such as `data.take(n)`, a new order each epoch.

    The optimizer's counters do not determine the position in such a dataset, so a backup resumes it
    like any other dataset, by skipping batches.
    """

    def __init__(self, sources: Sequence[ShardedData]) -> None:
        super().__init__()
        self._first_epochs = {source.cursor: source.epoch for source in sources}

    def on_train_begin(self, logs: _Logs = None) -> None:
        super().on_train_begin()
        self._fit = fit = get_running_fit(self.model)
        for cursor, first_epoch in self._first_epochs.items():
            self._first_epochs[cursor] = max(first_epoch, fit.epochs.start)
            fit.cleanup.enter_context(override_attributes(cursor, is_managed_by_fit=True))
            for controller in self.step.get_controllers():
                cursor.enable_source_check(controller)
        self._seek_epoch(fit.epochs.start)

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        if not self._fit.reuses_iterator:
            self._seek_epoch(epoch)

    def on_train_end(self, logs: _Logs = None) -> None:
        self._seek_epoch(self._fit.epochs.stop)

    def _seek_epoch(self, epoch: int) -> None:
        for cursor, first_epoch in self._first_epochs.items():
            cursor.set_position(Position(first_epoch + max(epoch - self._fit.epochs.start, 0)))
