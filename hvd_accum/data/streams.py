"""The source for a `tf.data.Dataset`, which can only be read in order."""

from __future__ import annotations

import functools
import time
from typing import Any

import tensorflow as tf

from ..compat.datasets import (
    has_changing_order,
    is_batched,
    is_nondeterministic,
    list_constants,
    shuffle_with_seeds,
)
from ..compat.tensorflow import skip_autograph
from ..diagnostics.log import logger
from .base import Source
from .checksum import SourceChecksum, StreamChecksum
from .partition import BatchPartition

_SHUFFLE_BYTES = 256 << 20
#: The memory overhead of each tensor in a shuffle buffer.
_TENSOR_BYTES = 200
_SECONDS_BETWEEN_REPORTS = 30
#: The length by which the checksum of an uncounted source numbers its chunks. A power of two would
#: give all passes the same slots of the checksum's ring buffer.
_ASSUMED_LENGTH = 10**10


class DatasetSource(Source):
    """A `tf.data.Dataset` without random access. Each rank reads all of it and keeps its part."""

    def __init__(
        self, dataset: tf.data.Dataset, shuffle_buffer_size: int | None, requires_count: bool
    ) -> None:
        if has_changing_order(dataset):
            raise ValueError(
                "The source of hvd.shard must have the same order on all ranks and in every pass; "
                "got a dataset with a random order. Remove its shuffle stage, pass shuffle=False "
                "to list_files, or pass a seed to sample_from_datasets. To shuffle, pass "
                "shuffle=True to hvd.shard. Pass the result of image_dataset_from_directory "
                "unchanged, and transform it with hvd.shard's map argument."
            )
        if is_nondeterministic(dataset):
            raise ValueError(
                "The source of hvd.shard must have the same order on all ranks; got a dataset "
                "with a stage that has deterministic=False. Remove that argument."
            )
        if is_batched(dataset):
            raise ValueError(
                "The source of hvd.shard must be unbatched; got a batched dataset. Pass "
                "dataset.unbatch()."
            )
        self._dataset, self._requested_buffer_size = dataset, shuffle_buffer_size
        self.constants, cardinality = list_constants(dataset), int(dataset.cardinality())
        self._is_endless = cardinality == tf.data.INFINITE_CARDINALITY
        if self._is_endless and requires_count:
            raise ValueError(
                "The source of hvd.shard must be finite; got an infinite dataset. Remove its "
                "repeat(), or pass updates_per_epoch."
            )
        self.example_count = cardinality if cardinality >= 0 else None
        if requires_count:
            self.example_count = self.count_examples(None)
        with tf.device("/CPU:0"):
            self._read_update_count = tf.Variable([0], dtype=tf.int64, trainable=False)

    def count_examples(self, limit: int | None) -> int:
        if self.example_count is not None:
            return super().count_examples(limit)
        if limit and self._is_endless:
            return limit
        return _count_examples(self._dataset.take(limit or -1))

    @functools.cached_property
    def buffer_size(self) -> int:
        with tf.init_scope():
            parts = tf.nest.flatten(next(iter(self._dataset)), expand_composites=True)
            size = sum(len(tf.io.serialize_tensor(part).numpy()) + _TENSOR_BYTES for part in parts)
        # A power of two, so that ranks agree even if their examples differ slightly in size.
        return max(_SHUFFLE_BYTES >> size.bit_length(), 2)

    @property
    def fits_in_buffer(self) -> bool:
        return self.count_examples(self.buffer_size + 1) <= self.buffer_size

    def create_checksum(self) -> SourceChecksum:
        return StreamChecksum(self._dataset.element_spec, self.example_count or _ASSUMED_LENGTH)

    def read_examples(
        self,
        partition: BatchPartition,
        seed: int | None,
        epoch: tf.Tensor,
        start: tf.Tensor,
        skip_count: tf.Tensor,
        checksum: SourceChecksum,
    ) -> tf.data.Dataset:
        dataset = self._read_pass(seed, epoch)
        if partition.example_count != self.example_count:
            dataset = dataset.take(partition.example_count)
        dataset = _record_checksum(dataset, partition, epoch, checksum)
        if partition.global_batch_size % partition.rank_count:
            updates = _skip_examples(dataset, start).window(partition.global_batch_size)
            return _skip_examples(_select_local_examples(updates, partition), skip_count)
        first = start + partition.rank
        local_examples = dataset.shard(partition.rank_count, first % partition.rank_count)
        return _skip_examples(local_examples, first // partition.rank_count + skip_count)

    def read_uncounted(
        self,
        partition: BatchPartition,
        seed: int | None,
        epoch: tf.Tensor,
        start: tf.Tensor,
        checksum: SourceChecksum,
        drop_remainder: bool,
    ) -> tf.data.Dataset:
        """Return this rank's examples from index `start` on, and count the updates read."""
        batch_size = partition.global_batch_size

        @skip_autograph
        def count_update(count: tf.Tensor, update: Any) -> Any:
            write_op = tf.raw_ops.ResourceScatterMax(
                resource=self._read_update_count.handle, indices=[0], updates=[count]
            )
            with tf.control_dependencies([write_op]):
                return update

        dataset = _record_checksum(self._read_pass(seed, epoch), partition, epoch, checksum)
        updates = _skip_examples(dataset, start).window(batch_size, drop_remainder=drop_remainder)
        updates = updates.enumerate(start // batch_size + 1).map(count_update)
        return _select_local_examples(updates, partition)

    def get_read_update_count(self) -> tf.Tensor:
        """Return the most updates that `read_uncounted` has read from one pass.

        When any pass has ended, that is the number of updates in every pass.
        """
        return self._read_update_count.sparse_read(0)

    def _read_pass(self, seed: int | None, epoch: tf.Tensor) -> tf.data.Dataset:
        if seed is None:
            return self._dataset
        size = self._requested_buffer_size or self.buffer_size
        # Add 1, as TensorFlow treats two zero seeds as no seed.
        return shuffle_with_seeds(
            self._dataset, min(size, self.example_count or size), seed, epoch + 1
        )


def _record_checksum(
    dataset: tf.data.Dataset, partition: BatchPartition, epoch: tf.Tensor, checksum: SourceChecksum
) -> tf.data.Dataset:
    assert isinstance(checksum, StreamChecksum)
    return checksum.record_dataset(dataset, epoch) if partition.rank_count > 1 else dataset


def _select_local_examples(updates: tf.data.Dataset, partition: BatchPartition) -> tf.data.Dataset:
    """Return this rank's examples of `updates`, which has one window per global batch."""

    @skip_autograph
    def select_examples(*update: Any) -> tf.data.Dataset:
        windows = update if isinstance(updates.element_spec, tuple) else update[0]
        return tf.data.Dataset.zip(windows).shard(partition.rank_count, partition.rank)

    return updates.flat_map(select_examples)


def _skip_examples(dataset: tf.data.Dataset, count: tf.Tensor) -> tf.data.Dataset:
    """Return `dataset` without its first `count` examples.

    The stage is omitted if `count` is 0, as it would still cost microseconds per example.
    """
    return tf.cond(count > 0, lambda: dataset.skip(count), lambda: dataset)


def _count_examples(dataset: tf.data.Dataset) -> int:
    count, last_report_time = 0, time.monotonic()
    for batch in dataset.map(skip_autograph(lambda *_: True)).batch(1024):
        count += len(batch)
        if time.monotonic() - last_report_time > _SECONDS_BETWEEN_REPORTS:
            last_report_time = time.monotonic()
            logger.warning(
                "hvd.shard is counting the dataset's examples: %d so far. To skip this pass, use "
                "dataset.apply(tf.data.experimental.assert_cardinality(example_count)).",
                count,
            )
    return count
