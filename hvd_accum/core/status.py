"""The log messages that report a job's training configuration and its resume position."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from .. import runtime
from ..compat.types import ProcessSetLike
from ..diagnostics.log import format_count, log_status
from .counter import Frequency
from .inputs import BatchSummary


class GlobalBatch(NamedTuple):
    """The size of the batch of one update. Checkpoints store the fields in this order."""

    rank_count: int
    steps_per_update: int
    #: 0 if it is unknown, as in a custom training loop.
    example_count: int

    def format_size(self, in_examples: bool = True) -> str:
        if self.example_count and in_examples:
            return format_count(self.example_count, "example")
        return format_count(self.rank_count * self.steps_per_update, "micro-batch", "micro-batches")


class StatusLogger:
    """A logger of the start and resume messages.

    The micro-batch size may be unknown until the next update, so a message may be deferred until
    then.
    """

    def __init__(self, frequency: Frequency, process_set: ProcessSetLike | None) -> None:
        self._frequency, self._process_set = frequency, process_set
        self._steps_per_update = 1
        #: The first micro-batch; set only under `fit` and `train_on_batch`.
        self.first_batch: BatchSummary | None = None
        self.should_log_start = True
        #: The resume position and the saved global batch, for a deferred resume message.
        self._pending_resume: tuple[str, GlobalBatch] | None = None

    def get_global_batch(self) -> GlobalBatch:
        rank_count = runtime.get_engine(self._process_set).size
        if cursor := self._frequency.cursor:
            partition = cursor.partition
            return GlobalBatch(rank_count, partition.max_window_length, partition.global_batch_size)
        k = self._frequency.constant or self._steps_per_update
        micro_batch_size = self.first_batch.example_count if self.first_batch else 0
        return GlobalBatch(rank_count, k, rank_count * k * micro_batch_size)

    def schedule_resume_message(self, position: str, saved_batch: GlobalBatch) -> None:
        if saved_batch.example_count and not self.get_global_batch().example_count:
            self._pending_resume = position, saved_batch
        else:
            log_resume(position, saved_batch, self.get_global_batch(), self._process_set)

    def log_before_update(self, steps_per_update: int, device: str) -> None:
        self._steps_per_update = steps_per_update or self._steps_per_update
        if self.should_log_start:
            _log_start(self.get_global_batch(), device, self._process_set)
        if self._pending_resume:
            log_resume(*self._pending_resume, self.get_global_batch(), self._process_set)
        self.should_log_start, self._pending_resume = False, None


def _log_start(batch: GlobalBatch, device: str, process_set: ProcessSetLike | None) -> None:
    if not (engine := runtime.get_engine(process_set)).rank:
        device_type = tf.DeviceSpec.from_string(device).device_type or "CPU"
        hosts = format_count(len(engine.ranks_by_host), "host")
        log_status(
            f"Training with N={batch.rank_count} and K={batch.steps_per_update}: "
            f"{batch.format_size()} per update, on the {device_type}s of {hosts}, with the "
            f"{engine.name} engine."
        )


def log_resume(
    position: str,
    saved_batch: GlobalBatch,
    current_batch: GlobalBatch,
    process_set: ProcessSetLike | None,
) -> None:
    if not runtime.get_engine(process_set).rank:
        in_examples = bool(saved_batch.example_count and current_batch.example_count)
        saved_size, current_size = (
            saved_batch.format_size(in_examples),
            current_batch.format_size(in_examples),
        )
        is_resized = saved_batch.rank_count != current_batch.rank_count
        resized = f", now {current_batch.rank_count}" if is_resized else ""
        if saved_size == current_size:
            change = f"is unchanged: {current_size}"
        else:
            change = f"has changed from {saved_size} to {current_size}"
        saved_ranks = format_count(saved_batch.rank_count, "rank")
        log_status(
            f"Resuming {position} (saved on {saved_ranks}{resized}). The batch size {change}."
        )
