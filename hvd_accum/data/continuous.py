"""Reading for `updates_per_epoch=n`, where each epoch continues in the source.

The passes over the source form one endless stream with K micro-batches per update, and a pass's
short last batch is filled up with empty ones. An epoch is thus the next n * K micro-batches, and
the cursor can treat it as n full batches, whether or not the source's length is known.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ..compat.tensorflow import offset_graph_seed, skip_autograph
from .base import Source
from .batching import (
    batch_examples,
    disable_implicit_reads,
    insert_empty_batches,
    repeat_empty_batch,
)
from .cursor import DataCursor
from .streams import DatasetSource


class ContinuousReader:
    """This rank's stream of micro-batches, from which each epoch takes its part.

    The iterator is kept from one epoch to the next, because seeking in a `tf.data.Dataset` reads
    all the examples before the position.
    """

    def __init__(
        self, source: Source, map_function: Callable[..., Any] | None, cursor: DataCursor
    ) -> None:
        self._source, self._map_function = source, map_function
        self._partition, self._checksum = cursor.partition, cursor.checksum
        self._seed, self._drop_remainder = cursor.seed, cursor.options.drop_remainder
        index_spec = tf.TensorSpec((), tf.int64)
        self._make_stream = tf.function(self._read_passes, autograph=False).get_concrete_function(
            *[index_spec] * 3
        )
        self._iterator_spec = tf.data.IteratorSpec(
            self._make_stream.structured_outputs.element_spec
        )
        #: The iterator of the last complete epoch, keyed by the index of its next micro-batch.
        self._idle_iterators: dict[int, tf.data.Iterator] = {}

    def read_epoch(
        self, epoch: tf.Tensor, start: tf.Tensor, completed_count: tf.Tensor
    ) -> tf.data.Dataset:
        """Return the micro-batches from the update at example `start` to the end of `epoch`.

        The first `completed_count` of them are skipped.
        """
        partition = self._partition
        stop = (epoch + 1) * partition.steps_per_epoch
        remaining_updates = (partition.example_count - start) // partition.global_batch_size
        first = stop - remaining_updates * partition.max_window_length + completed_count
        # TensorFlow never frees a `py_function`, which would keep the iterator's buffers.
        reader = weakref.proxy(self)
        iterator = tf.py_function(
            lambda i: reader._acquire_iterator(i), [first], self._iterator_spec
        )

        @skip_autograph
        def read_last_batch(_: tf.Tensor) -> Any:
            batch = iterator.get_next()
            tensors = tf.nest.flatten(batch, expand_composites=True)
            with tf.control_dependencies(list(filter(tf.is_tensor, tensors))):
                tf.py_function(lambda *args: reader._release_iterator(*args), [iterator, stop], [])
            return batch

        batches = tf.data.Dataset.range(first, stop - 1).map(
            skip_autograph(lambda _: iterator.get_next())
        )
        last_batch = tf.data.Dataset.range(tf.maximum(first, stop - 1), stop).map(read_last_batch)
        return batches.concatenate(last_batch)

    def _acquire_iterator(self, index: tf.Tensor) -> tf.data.Iterator:
        """Return an iterator at the micro-batch `index`, which no other pass uses."""
        if (iterator := self._idle_iterators.pop(int(index), None)) is not None:
            return iterator
        update, skip_count = divmod(int(index), self._partition.max_window_length)
        batch_size = self._partition.global_batch_size
        # A source that is longer than this limit is still in its first pass.
        example_count = self._source.count_examples((update + 1) * batch_size)
        pass_index, update = divmod(update, self._count_updates(example_count))
        arguments = pass_index, update * batch_size, skip_count
        stream = self._make_stream(*(tf.constant(value, tf.int64) for value in arguments))
        return iter(disable_implicit_reads(stream))

    def _release_iterator(self, iterator: tf.data.Iterator, index: tf.Tensor) -> None:
        self._idle_iterators = {int(index): iterator}

    def _count_updates(self, example_count: int) -> int:
        """Return the number of updates in a pass over `example_count` examples."""
        count, remainder = divmod(example_count, self._partition.global_batch_size)
        return count + 1 if remainder and not self._drop_remainder else count

    def _read_passes(
        self, first_pass: tf.Tensor, start: tf.Tensor, skip_count: tf.Tensor
    ) -> tf.data.Dataset:
        """Return the stream from example `start` of `first_pass`, less `skip_count` batches."""

        @skip_autograph
        def read_pass(index: tf.Tensor) -> tf.data.Dataset:
            offset_graph_seed(self._partition.rank)
            return self._read_pass(index, start * tf.cast(index == first_pass, tf.int64))

        passes = tf.data.Dataset.range(first_pass, tf.int64.max).flat_map(read_pass)
        return passes.skip(skip_count).prefetch(tf.data.AUTOTUNE)

    def _read_pass(self, index: tf.Tensor, start: tf.Tensor) -> tf.data.Dataset:
        """Return pass `index` from example `start` on, in K micro-batches per update."""
        source, partition = self._source, self._partition
        if source.example_count is None:
            assert isinstance(source, DatasetSource)
            examples = source.read_uncounted(
                partition, self._seed, index, start, self._checksum, self._drop_remainder
            )
            get_update_count = source.get_read_update_count
        else:
            update_count = self._count_updates(source.example_count)
            count = min(update_count * partition.global_batch_size, source.example_count)
            examples = source.read_examples(
                dataclasses.replace(partition, example_count=count),
                self._seed,
                index,
                start,
                tf.constant(0, tf.int64),
                self._checksum,
            )
            get_update_count = lambda: update_count  # noqa: E731

        all_sizes = partition.micro_batch_sizes
        sizes = [size for size in all_sizes if size] or [1]
        is_uneven = tf.constant(len(set(sizes)) > 1)
        batches = batch_examples(examples, source, self._map_function, sizes, sizes[0], is_uneven)
        if 0 < partition.local_batch_size < len(all_sizes):
            is_empty = tf.constant([size == 0 for size in all_sizes])
            choices = tf.data.Dataset.from_tensor_slices(tf.cast(is_empty, tf.int64)).repeat()
            batches = insert_empty_batches(batches, choices)

        @skip_autograph
        def is_in_pass(step: tf.Tensor, _: Any) -> tf.Tensor:
            return (
                start // partition.global_batch_size + step // len(all_sizes) < get_update_count()
            )

        padded = batches.concatenate(repeat_empty_batch(batches)).enumerate()
        return padded.take_while(is_in_pass).map(skip_autograph(lambda _, batch: batch))
