"""The training position in a dataset from `hvd.shard`.

The position is derived from the optimizers' micro-step counters, so prefetching and peeking do not
affect it.
"""

from __future__ import annotations

import weakref
import zlib
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import tensorflow as tf

from ..callbacks.process_group import ProcessGroup
from ..compat.tensorflow import skip_autograph
from ..compat.types import ProcessSetLike
from ..diagnostics.log import logger
from ..optimizers.auto_size import AutoMicroBatchSize
from .checksum import SourceChecksum
from .partition import BatchPartition, Position

if TYPE_CHECKING:
    from ..core.controller import StepController


class ShardOptions(NamedTuple):
    process_set: ProcessSetLike | None
    #: The argument of `hvd.shard`. `BatchPartition` limits its copy to the number of examples.
    global_batch_size: int
    #: Whether a dataset is shuffled by a full permutation. Format version 1 used a buffer.
    permutes_dataset: bool
    #: The arrays, file names and counts that the source is made from.
    constants: list[np.ndarray]
    #: The argument of `hvd.shard` if it is None or "auto", and otherwise the partition's value.
    micro_batch_size: int | str | None
    updates_per_epoch: int | None
    drop_remainder: bool
    #: The length of the source, or None if it is not counted.
    source_length: int | None


class DataCursor:
    """The position of training in one dataset from `hvd.shard`, which checkpoints save."""

    def __init__(
        self,
        partition: BatchPartition,
        seed: int | None,
        checksum: SourceChecksum,
        options: ShardOptions,
    ) -> None:
        self.partition, self.seed, self.checksum, self.options = partition, seed, checksum, options
        #: The arguments that must be equal on all ranks. Backups store a hash of this text.
        self.description = (
            f"{partition.example_count} examples, batches of {partition.global_batch_size} and "
            f"{options.micro_batch_size}, and seed {seed}"
        )
        if options.updates_per_epoch:
            self.description += (
                f", from a source of length {options.source_length}, with "
                f"drop_remainder={options.drop_remainder}"
            )
        self.auto_size = AutoMicroBatchSize() if options.micro_batch_size == "auto" else None
        with tf.device("/CPU:0"):
            #: The `Position` at which the next pass begins. A complete pass advances it.
            self.next_start = tf.Variable(Position(), dtype=tf.int64, trainable=False)
            #: With K=1, the number of batches that the current pass has yielded.
            self._yielded_count = tf.Variable(0, dtype=tf.int64, trainable=False)
        #: Whether `fit` is running. Its callbacks then advance the epoch.
        self.is_managed_by_fit = False
        #: Whether a custom loop iterates over this dataset, and not over a derived one.
        self._is_iterated = False
        self._base_position = Position()
        #: Each attached controller's micro-step count at `_base_position`.
        self._base_step_counts: weakref.WeakKeyDictionary[StepController, int] = (
            weakref.WeakKeyDictionary()
        )

    def attach_optimizer(self, controller: StepController) -> None:
        """Track the micro-steps of `controller`, and load its restored position if it has one."""
        if not controller.options.accepts_weights:
            raise ValueError(
                "hvd.shard requires an optimizer that averages gradients, but this one sums them. "
                "Pass aggregation_frequency=data.aggregation_frequency, and omit op=Sum."
            )
        self.enable_source_check(controller)
        if controller not in self._base_step_counts:
            position = self.get_position() if self._base_step_counts else Position()
            self._base_step_counts[controller] = 0
            self.set_position(position)
        saved = controller.frequency.restored_position.pop(controller.get_micro_step_count(), None)
        if saved is not None:
            self._load_state(saved, controller)

    def detach_optimizer(self, controller: StepController) -> None:
        self.set_position(self.get_position())
        del self._base_step_counts[controller]

    def enable_source_check(self, controller: StepController) -> None:
        """Make each update of `controller` compare the ranks' arguments and source checksums."""
        (controller.updater.outer_controller or controller).synchronizer.cursor = self

    def compare_arguments(self, purpose: str) -> None:
        """Raise if the ranks' arguments of `hvd.shard` or source lengths differ. Collective."""
        group = ProcessGroup.from_process_set(self.options.process_set)
        group.require_equal({"the arguments of hvd.shard": self.description}, purpose)

    def reset_position(self) -> None:
        """Reset the position to the start, as restored counters do not refer to this data."""
        self.set_position(Position())

    def get_window_length(self, controller: StepController) -> int:
        """Return the length of the current window of `controller`.

        The last window of an epoch may be shorter than the others.
        """
        if not (self.is_managed_by_fit or self._is_iterated):
            return self.partition.max_window_length
        step_count = controller.get_micro_step_count() - self._base_step_counts[controller]
        position = self.partition.advance_position(
            self._base_position, step_count, controller.get_pending_count()
        )
        return self.partition.get_window_length(position)

    def count_window_examples(self, controller: StepController) -> int:
        """Return the number of this rank's examples in the current window of a custom loop."""
        partition = self.partition
        if not self._is_iterated:
            return partition.local_batch_size
        step_count = (
            controller.stats_collector.reduced_micro_step_count - self._base_step_counts[controller]
        )
        start = partition.advance_position(self._base_position, step_count, 0).example
        return min(partition.local_batch_size, partition.count_local_examples(start))

    def set_position(self, position: Position) -> None:
        """Set the position, and count the attached optimizers' micro-steps from it."""
        self._base_position, self._is_iterated = position, False
        self.next_start.assign(position)
        for controller in self._base_step_counts:
            self._base_step_counts[controller] = controller.get_micro_step_count()

    def count_yielded_batches(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Return `dataset`, with a last stage that counts its batches if K is 1.

        A step may then call one optimizer several times, so its micro-steps overstate the position.
        """
        if self.partition.max_window_length > 1:
            return dataset
        yielded_count = self._yielded_count
        return dataset.filter(skip_autograph(lambda *_: yielded_count.assign_add(1) > 0))

    def start_pass(self, position: Position) -> None:
        """Set the position of a pass that has not yielded a batch yet."""
        self.set_position(position)
        self._yielded_count.assign(0)

    def _count_steps_since_base(self) -> tuple[int, int]:
        """Return the number of micro-steps since `_base_position`, and the number pending.

        The smallest positive count applies, since an optimizer such as a GAN critic's may take
        several micro-steps per micro-batch.
        """
        counts = [
            (controller.get_micro_step_count() - base_count, controller.get_pending_count())
            for controller, base_count in self._base_step_counts.items()
        ]
        step_count, pending = min(
            (pair for pair in counts if pair[0] > 0), default=(0, self._base_position.pending)
        )
        if self.partition.max_window_length == 1:
            step_count = min(step_count, int(self._yielded_count.numpy()))
        return step_count, pending

    def get_position(self) -> Position:
        """Return the position that training has reached."""
        position, (step_count, pending) = self._base_position, self._count_steps_since_base()
        read_position = Position(*self.next_start.numpy().tolist())
        if not (self._base_step_counts or self.is_managed_by_fit):
            return read_position
        while position.epoch < read_position.epoch and not self.is_managed_by_fit:
            remaining_count = self.partition.count_remaining_steps(position)
            if step_count < remaining_count or (step_count == remaining_count and pending):
                break
            position, step_count = Position(position.epoch + 1), step_count - remaining_count
        return self.partition.advance_position(position, step_count, pending)

    def begin_pass(self) -> None:
        """Set the start of a custom loop's next pass: the next epoch if this one is complete."""
        position, (step_count, pending) = self.get_position(), self._count_steps_since_base()
        is_fully_read = (
            self.next_start.numpy()[0] > position.epoch
            and position.example > self._base_position.example
        )
        if step_count and (is_fully_read or not self.partition.count_remaining_steps(position)):
            if pending:
                raise ValueError(
                    f"The previous epoch ended with {pending} pending micro-steps. Call "
                    "optimizer.flush() after each pass over hvd.shard's data."
                )
            position = Position(position.epoch + 1)
        self.start_pass(position)
        self._is_iterated = True

    def _get_settings(self) -> list[int]:
        partition = self.partition
        order = [partition.example_count, -1 if self.seed is None else self.seed]
        sizes = partition.rank_count, partition.global_batch_size, partition.micro_batch_size
        return [*order, *sizes, int(self.options.permutes_dataset)]

    def export_state(self) -> np.ndarray:
        """Return the position followed by the settings. Checkpoints store this field order."""
        size_limit = self.auto_size.limit if self.auto_size else 0
        fields = [*self.get_position(), *self._get_settings(), size_limit, self._get_epoch_key()]
        return np.array(fields, np.int64)

    def _get_epoch_key(self) -> int:
        """Return a hash of what maps a position to the source, or 0 if each epoch is one pass."""
        options, partition = self.options, self.partition
        settings = options.updates_per_epoch, partition.global_batch_size, options.drop_remainder
        key = zlib.crc32(repr((*settings, options.source_length)).encode())
        return key if options.updates_per_epoch else 0

    def _load_state(self, saved: np.ndarray, controller: StepController) -> None:
        epoch, example, pending, *order = saved[:5].tolist()
        settings, partition = self._get_settings(), self.partition
        # Format version 1 lacks the last three fields, so pad with 0.
        fields = [*saved[3:].tolist(), 0, 0, 0][: len(settings) + 2]
        *saved_settings, permutes_dataset, size_limit, epoch_key = fields
        if self.auto_size:
            self.auto_size.limit = size_limit
        is_same_order = order == settings[:2] and permutes_dataset == settings[-1]
        if (example or epoch) and epoch_key != self._get_epoch_key():
            raise ValueError(
                "The updates_per_epoch of hvd.shard, or with it global_batch_size, drop_remainder "
                "or the source's length, differs from the checkpoint's, so the saved position "
                "refers to other examples. Pass the same arguments, or load only the weights with "
                "hvd.restore_checkpoint(directory, model)."
            )
        if example and not is_same_order and not partition.rank:
            logger.warning(
                "The seed, shuffle or example count of hvd.shard differs from the checkpoint's, "
                "so epoch %d may repeat or omit some examples.",
                epoch + 1,
            )
        # Format version 1 had no empty micro-batches, and split an epoch's last update differently.
        is_last = partition.example_count - example < partition.global_batch_size
        is_uneven = (
            is_last
            or partition.global_batch_size // partition.rank_count < partition.max_window_length
        )
        if saved_settings != settings[:-1] or (len(saved[3:]) < len(settings) and is_uneven):
            controller.discard_window()  # it was partitioned differently, so repeat it
            pending = 0
        self.set_position(Position(epoch, min(example, self.partition.example_count), pending))
