"""The `tf.data.Dataset` that `hvd.shard` returns."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from ..compat.datasets import WrappedDataset
from ..compat.tensorflow import offset_graph_seed, skip_autograph
from ..core.options import DataFrequency
from .base import Source
from .batching import batch_examples, disable_implicit_reads, insert_empty_batches
from .checksum import SourceChecksum
from .continuous import ContinuousReader
from .cursor import DataCursor, ShardOptions
from .partition import BatchPartition


class OrderedData(WrappedDataset):
    """This rank's micro-batches of one pass in source order, for `evaluate` and `predict`."""

    def __init__(
        self,
        dataset: tf.data.Dataset,
        cursor: DataCursor,
        partition: BatchPartition,
        checksum: SourceChecksum,
    ) -> None:
        super().__init__(dataset)
        self.cursor, self.checksum = cursor, checksum
        #: Unlike the cursor's partition, it includes the examples that `drop_remainder` omits, and
        #: ends with the source.
        self.partition = partition


class ShardedData(WrappedDataset):
    """The `tf.data.Dataset` of this rank's micro-batches that `hvd.shard` returns.

    One pass yields the rest of the current epoch. Once an optimizer has been given
    `aggregation_frequency`, the position advances only as that optimizer trains. Until then, each
    complete pass is one epoch.

    `map`, `prefetch` and `with_options` act on micro-batches and return a `ShardedData`. Every
    other method returns an ordinary dataset, whose position is not saved in checkpoints.
    """

    def __init__(
        self,
        cursor: DataCursor,
        dataset: tf.data.Dataset,
        make_ordered_data: Callable[[], OrderedData],
        read_epoch: tf.Variable,
    ) -> None:
        super().__init__(cursor.count_yielded_batches(dataset))
        self._batches = dataset
        self.cursor, self.get_ordered_data = cursor, functools.cache(make_ordered_data)
        #: The epoch of the most recent pass.
        self._read_epoch = read_epoch

    @classmethod
    def from_source(
        cls,
        source: Source,
        partition: BatchPartition,
        seed: int | None,
        map_function: Callable[..., Any] | None,
        options: ShardOptions,
    ) -> ShardedData:
        cursor = DataCursor(partition, seed, source.create_checksum(), options)
        next_start, checksum = cursor.next_start, cursor.checksum
        read_micro_batches = functools.partial(_read_micro_batches, source, map_function)

        if options.updates_per_epoch:
            read_epoch_batches = ContinuousReader(source, map_function, cursor).read_epoch
        else:
            read_epoch_batches = functools.partial(read_micro_batches, partition, checksum, seed)

        with tf.device("/CPU:0"):
            read_epoch = tf.Variable(0, dtype=tf.int64, trainable=False)

        @skip_autograph
        def make_pass_dataset(_: tf.Tensor) -> tf.data.Dataset:
            offset_graph_seed(partition.rank)  # gives each rank different random augmentations
            # Not tf.unstack: tf.data's optimizer crashes on a count that is an op's second output.
            epoch, example, pending = (next_start.read_value()[field] for field in range(3))
            return read_epoch_batches(tf.identity(read_epoch.assign(epoch)), example, pending)

        def make_ordered_data() -> OrderedData:
            zero, checksum = tf.constant(0, tf.int64), source.create_checksum()
            limit = partition.example_count if options.updates_per_epoch else None
            example_count = source.count_examples(limit)
            full_partition = dataclasses.replace(partition, example_count=example_count)
            dataset = read_micro_batches(full_partition, checksum, None, zero, zero, zero)
            set_length = tf.data.experimental.assert_cardinality(full_partition.steps_per_epoch)
            dataset = disable_implicit_reads(dataset).apply(set_length)
            return OrderedData(dataset, cursor, full_partition, checksum)

        batches = _append_epoch_end(
            tf.data.Dataset.range(1).flat_map(make_pass_dataset), next_start, read_epoch
        )
        return cls(cursor, disable_implicit_reads(batches), make_ordered_data, read_epoch)

    @property
    def aggregation_frequency(self) -> int:
        """The number of micro-steps per update, to pass to `hvd.DistributedOptimizer`.

        It is `global_batch_size / (rank count * micro_batch_size)`, rounded up. The value also
        links the optimizer to this dataset: the optimizer then saves the data position in its
        checkpoints, and shortens the last window of each epoch.
        """
        return DataFrequency(self.cursor.partition.max_window_length, self.cursor)

    @property
    def updates_per_epoch(self) -> int:
        """The number of updates in an epoch, which does not depend on the number of ranks."""
        partition = self.cursor.partition
        return math.ceil(partition.example_count / partition.global_batch_size)

    @property
    def epoch(self) -> int:
        """The index of the current epoch, which equals the number of completed epochs.

        `hvd.restore_checkpoint` restores it, so a loop over `range(data.epoch, epoch_count)`
        resumes at the saved epoch.
        """
        return self.cursor.get_position().epoch

    def __iter__(self) -> Iterator[Any]:
        if tf.executing_eagerly() and not self.cursor.is_managed_by_fit:
            self.cursor.begin_pass()
        return super().__iter__()

    def cardinality(self) -> tf.Tensor:
        """Return the number of micro-batches in a full epoch, which is equal on all ranks."""
        return tf.constant(self.cursor.partition.steps_per_epoch, tf.int64)

    def map(self, *args: Any, **kwargs: Any) -> ShardedData:
        """Apply `tf.data.Dataset.map` to each micro-batch, and keep tracking the position."""
        return self._apply_stage(lambda dataset: dataset.map(*args, **kwargs))

    def prefetch(self, *args: Any, **kwargs: Any) -> ShardedData:
        """Apply `tf.data.Dataset.prefetch`, and keep tracking the position."""
        return self._apply_stage(lambda dataset: dataset.prefetch(*args, **kwargs))

    def with_options(self, *args: Any, **kwargs: Any) -> ShardedData:
        """Apply `tf.data.Dataset.with_options`, and keep tracking the position."""
        return self._apply_stage(lambda dataset: dataset.with_options(*args, **kwargs))

    def take(self, *args: Any, **kwargs: Any) -> tf.data.Dataset:
        """Return an ordinary dataset of the first micro-batches. Each pass reads a new epoch."""
        taken = super().take(*args, **kwargs)
        return _append_epoch_end(taken, self.cursor.next_start, self._read_epoch)

    def _apply_stage(self, transform: Callable[[tf.data.Dataset], tf.data.Dataset]) -> ShardedData:
        def make_ordered_data() -> OrderedData:
            ordered = self.get_ordered_data()
            return OrderedData(
                transform(ordered.wrapped), self.cursor, ordered.partition, ordered.checksum
            )

        return ShardedData(
            self.cursor, transform(self._batches), make_ordered_data, self._read_epoch
        )


def _append_epoch_end(
    dataset: tf.data.Dataset, next_start: tf.Variable, read_epoch: tf.Variable
) -> tf.data.Dataset:
    """Return `dataset` with a final stage that advances `next_start` to the next epoch."""

    @skip_autograph
    def end_epoch(_: tf.Tensor) -> tf.data.Dataset:
        with tf.control_dependencies([next_start.assign([read_epoch + 1, 0, 0])]):
            return tf.data.Dataset.take(dataset, 0)

    return dataset.concatenate(tf.data.Dataset.range(1).flat_map(end_epoch))


def _read_micro_batches(
    source: Source,
    map_function: Callable[..., Any] | None,
    partition: BatchPartition,
    checksum: SourceChecksum,
    seed: int | None,
    epoch: tf.Tensor,
    start: tf.Tensor,
    completed_count: tf.Tensor,
) -> tf.data.Dataset:
    """Return this rank's micro-batches from the update at index `start` to the epoch's end.

    The first `completed_count` micro-batches are skipped.
    """
    default_size = max(partition.micro_batch_sizes[0], 1)

    def plan_pass(
        start: int, completed_count: int
    ) -> tuple[np.int64, np.ndarray, np.bool_, np.ndarray]:
        completed_sizes, sizes = np.split(partition.list_sizes(int(start)), [completed_count])
        nonempty = sizes[sizes > 0]
        is_uneven = np.any(nonempty[:-1] != default_size)
        return (
            completed_sizes.sum(),
            np.append(nonempty, 1),
            is_uneven,
            (sizes == 0).astype(np.int64),
        )

    plan = tf.numpy_function(
        plan_pass, [start, completed_count], [tf.int64, tf.int64, tf.bool, tf.int64]
    )
    # A copy, since tf.data's optimizer crashes on a count that is one of an op's several outputs.
    skip_count, sizes, is_uneven, is_empty = map(tf.ensure_shape, plan, [(), [None], (), [None]])
    dataset = source.read_examples(partition, seed, epoch, start, skip_count, checksum)
    dataset = batch_examples(dataset, source, map_function, sizes, default_size, is_uneven)
    if partition.rank:  # rank 0 has at least one example in every micro-step
        dataset = insert_empty_batches(dataset, tf.data.Dataset.from_tensor_slices(is_empty))
    return dataset.prefetch(tf.data.AUTOTUNE)
