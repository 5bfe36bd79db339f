"""The sources that are read by index: arrays and map-style objects."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ..compat.tensorflow import skip_autograph
from .base import SOURCE_REQUIREMENT, Source
from .checksum import SourceChecksum, compute_array_checksum
from .examples import Indexable, Nest, PartSpec, convert_array
from .map_style import ChunkLoader, list_leaves
from .partition import BatchPartition

#: A chunk has as many micro-batches as fit in this size and reading time, and at least one.
_CHUNK_BYTES, _CHUNK_SECONDS = 1 << 20, 0.02
#: Workers read a larger micro-batch in several chunks, which limits the prefetched memory.
_MAX_CHUNK_BYTES = 32 << 20


class _RandomAccessSource(Source):
    """A source that is fully permuted, and of which each rank reads only its own rows."""

    is_chunked = True

    def __init__(self, example_count: int, constants: list[np.ndarray]) -> None:
        self.example_count, self.constants = example_count, constants
        self._checksum = SourceChecksum(compute_array_checksum(constants), example_count)
        self._get_permutation = functools.lru_cache(2)(
            functools.partial(_compute_permutation, example_count)
        )

    def create_checksum(self) -> SourceChecksum:
        return self._checksum

    def _list_rows(
        self, partition: BatchPartition, seed: int | None, epoch: int, start: int, local: range
    ) -> np.ndarray:
        """Return the source's indices of this rank's examples `local`, counted from `start`."""
        stop = min(local.stop, partition.count_local_examples(start))
        rows = partition.get_example_indices(start, np.arange(local.start, stop))
        return rows if seed is None else self._get_permutation(seed, int(epoch))[rows]


class ArraySource(_RandomAccessSource):
    """Arrays in memory or in a memory-mapped file, which are read in chunks without a copy."""

    def __init__(self, nest: Any, decode: Callable[..., Any] | None = None) -> None:
        self._structure, self._arrays, self.decode = nest, tf.nest.flatten(nest), decode
        super().__init__(_get_common_length(self._arrays), self._arrays)

    def read_examples(
        self,
        partition: BatchPartition,
        seed: int | None,
        epoch: tf.Tensor,
        start: tf.Tensor,
        skip_count: tf.Tensor,
        checksum: SourceChecksum,
    ) -> tf.data.Dataset:
        arrays, micro_batch_size = self._arrays, partition.micro_batch_size
        micro_batch_bytes = micro_batch_size * sum(array[:1].nbytes for array in arrays)
        chunk_length = micro_batch_size * max(_CHUNK_BYTES // (micro_batch_bytes + 1), 1)
        specs = [
            tf.TensorSpec((None, *array.shape[1:]), convert_array(array[:0]).dtype)
            for array in arrays
        ]

        def gather_chunk(epoch: int, start: int, first: int) -> list[np.ndarray]:
            rows = self._list_rows(
                partition, seed, epoch, start, range(first, first + chunk_length)
            )
            return [convert_array(array[rows]) for array in arrays]

        @skip_autograph
        def read_chunk(first: tf.Tensor) -> Nest[tf.Tensor]:
            parts = _call_numpy_function(gather_chunk, [epoch, start, first], specs)
            return tf.nest.pack_sequence_as(self._structure, parts)

        local_count = partition.count_local_examples(start)
        return tf.data.Dataset.range(skip_count, local_count, chunk_length).map(read_chunk)


class MapStyleSource(_RandomAccessSource):
    """Objects with `__getitem__`, which a `ChunkLoader` reads."""

    def __init__(self, nest: Nest[Indexable], worker_count: int | None) -> None:
        self.example_count = _get_common_length(list_leaves(nest))
        if not self.example_count:  # `hvd.shard` rejects it
            return
        if self.example_count == sys.maxsize:  # the length of Grain's `repeat()`
            raise ValueError(
                "The source of hvd.shard must be finite; got one of length sys.maxsize. Remove "
                "its repeat()."
            )
        self._loader = ChunkLoader(nest, self.example_count, worker_count)
        self._sample = self._loader.sample
        super().__init__(self.example_count, self._sample.constants)
        self._part_specs: list[PartSpec] = tf.nest.flatten(self._sample.spec)
        self.has_fixed_shapes = all(None not in spec.shape for spec in self._part_specs)
        self.is_chunked = self.has_fixed_shapes

    def read_examples(
        self,
        partition: BatchPartition,
        seed: int | None,
        epoch: tf.Tensor,
        start: tf.Tensor,
        skip_count: tf.Tensor,
        checksum: SourceChecksum,
    ) -> tf.data.Dataset:
        length = self._get_chunk_length(partition.micro_batch_size)
        tensor_specs = list(map(_get_tensor_specs, self._part_specs))
        # TensorFlow never frees a `numpy_function`, which would keep the workers running.
        source = weakref.proxy(self)

        def begin_pass() -> np.int64:
            return np.int64(source._loader.begin_pass(source.example_count // partition.rank_count))

        def load_chunk(*arguments: np.int64) -> list[np.ndarray]:
            pass_id, epoch, start, first = map(int, arguments)
            chunks = (
                (
                    (pass_id, partition.rank, epoch, start, index),
                    source._list_rows(partition, seed, epoch, start, range(index, index + length)),
                )
                for index in range(first, partition.count_local_examples(start), length)
            )
            columns = source._loader.load_chunk(chunks)
            return [a for c in columns for a in (c.values, c.shapes) if a is not None]

        @skip_autograph
        def read_pass(_: tf.Tensor) -> tf.data.Dataset:
            (pass_id,) = _call_numpy_function(begin_pass, [], [tf.TensorSpec((), tf.int64)])

            @skip_autograph
            def read_chunk(first: tf.Tensor) -> Nest[tf.Tensor]:
                arguments = [pass_id, epoch, start, first]
                columns = _call_numpy_function(load_chunk, arguments, tensor_specs)
                if self.is_chunked:
                    return tf.nest.pack_sequence_as(self._sample.spec, columns)
                return tuple(map(_split_column, columns))

            local_count = partition.count_local_examples(start)
            return tf.data.Dataset.range(skip_count, local_count, length).map(read_chunk)

        chunks = tf.data.Dataset.range(1).flat_map(read_pass)
        return chunks if self.is_chunked else chunks.unbatch().map(self._restore_shapes)

    def _get_chunk_length(self, micro_batch_size: int) -> int:
        sample = self._sample
        # Each chunk is seeded, so the length for a random source must not depend on a timing.
        seconds_limit = 0 if sample.is_random else _CHUNK_SECONDS / (sample.example_seconds + 1e-9)
        batch_count = int(
            min(_CHUNK_BYTES / sample.example_bytes, seconds_limit) / micro_batch_size
        )
        max_length = _MAX_CHUNK_BYTES // sample.example_bytes + 1
        return min(micro_batch_size * max(batch_count, 1), max_length)

    @skip_autograph
    def _restore_shapes(self, *rows: Nest[tf.Tensor]) -> Nest[tf.Tensor]:
        """Return the example that consists of one row of each result of `_split_column`."""
        parts = [
            tf.ensure_shape(tf.reshape(*row), spec.shape) if isinstance(row, tuple) else row
            for row, spec in zip(rows, self._part_specs)
        ]
        return tf.nest.pack_sequence_as(self._sample.spec, parts)


def _get_tensor_specs(spec: PartSpec) -> Nest[tf.TensorSpec]:
    """Return the specs of the arrays in a `Column` of parts that match `spec`."""
    if None not in spec.shape:
        return tf.TensorSpec((None, *spec.shape), spec.dtype)
    return tf.TensorSpec([None], spec.dtype), tf.TensorSpec((None, len(spec.shape)), tf.int64)


def _split_column(column: Nest[tf.Tensor]) -> Nest[tf.Tensor]:
    """Return the tensors of a `Column` with one row for each example."""
    if not isinstance(column, tuple):
        return column
    values, shapes = column
    row_lengths = tf.reduce_prod(shapes, 1)
    return tf.RaggedTensor.from_row_lengths(values, row_lengths, validate=False), shapes


def _call_numpy_function(
    function: Callable[..., object], arguments: list[tf.Tensor], specs: list[Nest[tf.TensorSpec]]
) -> list[Nest[tf.Tensor]]:
    """Call `function`, which returns an array for each leaf of `specs`, in the current graph."""
    flat_specs = tf.nest.flatten(specs)
    results = tf.numpy_function(function, arguments, [spec.dtype for spec in flat_specs])
    tensors = [tf.ensure_shape(r, s.shape) for r, s in zip(tf.nest.flatten(results), flat_specs)]
    return tf.nest.pack_sequence_as(specs, tensors)


def _compute_permutation(example_count: int, seed: int, epoch: int) -> np.ndarray:
    """Return `RandomState([seed, epoch]).permutation(example_count)`, in the smallest dtype."""
    indices = np.arange(example_count, dtype=np.min_scalar_type(example_count))
    # Unlike the newer generators, this one gives the same numbers in every NumPy release.
    np.random.RandomState([seed, epoch]).shuffle(indices)
    return indices


def _get_common_length(parts: list[Any]) -> int:
    """Return the number of rows in each of `parts`, or raise if they differ."""
    shapes = [part.shape if isinstance(part, np.ndarray) else (len(part),) for part in parts]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(f"{SOURCE_REQUIREMENT}; got shapes {shapes}. Pass parts of equal length.")
    return shapes[0][0]
