"""Checksums that verify that all ranks read the same examples in the same order.

A checksum is a float that is compared with a tolerance, since hosts may round differently while
they prepare the same data. It is sent in the handshake of each update.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..compat.datasets import scan_elements
from ..compat.tensorflow import eager_mode
from ..core.metadata import SourceReport
from ..distributed.errors import RankMismatchError
from .examples import convert_array

#: An array above these limits is sampled at evenly spaced rows.
_MAX_SAMPLED_VALUES, _MAX_SAMPLED_ROWS, _MIN_SAMPLED_ROWS = 1 << 22, 1 << 18, 16
#: The number of chunk checksums that are kept. One rank may read this far ahead of another.
_HISTORY_LENGTH = 1 << 16
_CHUNK_BYTES, _MAX_CHUNK_LENGTH = 1 << 20, 256
_ASSUMED_STRING_BYTES = 8 << 10


def _hash_rows(rows: tf.Tensor) -> tf.Tensor:
    """Return a float64 hash of each row that is insensitive to rounding errors in the row."""
    rows = tf.reshape(rows, (tf.shape(rows)[0], -1))
    if rows.dtype == tf.string or (rows.dtype.is_integer and rows.dtype.size > 1):
        digest = tf.cast(tf.fingerprint(rows)[:, :3], tf.float64)
        return tf.reduce_sum(digest * [2.0**-8, 2.0**-16, 2.0**-24], 1)
    values = tf.cast(tf.math.real(rows) if rows.dtype.is_complex else rows, tf.float64)
    values = tf.where(tf.math.is_finite(values), values, tf.zeros((), tf.float64))
    norms = tf.norm(values, axis=1)
    projections = tf.linalg.matvec(values, _compute_index_weights(0, tf.shape(values)[1]))
    return tf.math.divide_no_nan(projections, norms) + tf.math.log1p(norms)


def _compute_index_weights(first_index: int | tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Return a different factor for each index, so that a weighted sum depends on the order."""
    return tf.cos(tf.cast(tf.range(count), tf.float64) + tf.cast(first_index, tf.float64))


def compute_checksum(batches: Sequence[tf.Tensor], first_index: int | tf.Tensor = 0) -> tf.Tensor:
    """Return an order-dependent checksum of `batches`, dense tensors with one row per example.

    `first_index` is the index of their first example in the epoch.
    """
    hashes = (
        _hash_rows(batch) for batch in batches if batch.dtype not in (tf.variant, tf.resource)
    )
    weighted = [
        tf.reduce_sum(row_hashes * _compute_index_weights(first_index, tf.size(row_hashes)))
        for row_hashes in hashes
    ]
    return sum(weighted, tf.zeros((), tf.float64))


def compute_array_checksum(arrays: Sequence[np.ndarray]) -> float:
    samples = []
    for array in (candidate for candidate in arrays if candidate.size):
        row_count = _MAX_SAMPLED_VALUES * len(array) // array.size
        row_count = min(max(row_count, _MIN_SAMPLED_ROWS), _MAX_SAMPLED_ROWS)
        samples.append(convert_array(array[:: math.ceil(len(array) / row_count)]))
    with tf.device("/CPU:0"):
        return float(compute_checksum(list(map(tf.constant, samples))))


class SourceChecksum:
    """The checksum of a source that can be hashed before it is read, such as arrays."""

    def __init__(self, value: float, example_count: int) -> None:
        self._value = value
        self._tolerance = 1e-3 * max(1, math.sqrt(example_count) / 300)

    def make_report(self) -> SourceReport:
        return SourceReport(1, 1, self._value)

    def compare_reports(self, reports: Sequence[SourceReport]) -> None:
        checksums: dict[int, float] = {}
        for _, chunk, checksum in reports:
            if chunk and abs(checksums.setdefault(chunk, checksum) - checksum) > self._tolerance:
                raise RankMismatchError(
                    "The ranks have read different examples from the source of hvd.shard, or the "
                    "same ones in different orders, so some would be repeated and others omitted. "
                    "Pass the same source on every rank: sort lists of files, use the same seeds, "
                    "and move random augmentation into hvd.shard's map argument."
                )


class StreamChecksum(SourceChecksum):
    """The running checksum of each pass over a dataset, which the pipeline writes to a variable.

    Ranks read ahead by different amounts, so each comparison also selects the chunk for the next
    comparison: the last one that all ranks have read.
    """

    def __init__(self, element_spec: Any, example_count: int) -> None:
        super().__init__(0.0, example_count)
        self._chunk_length = _get_chunk_length(tf.nest.flatten(element_spec))
        self._chunks_per_epoch = math.ceil(example_count / (self._chunk_length or 1))
        self._common_chunk: tuple[int, float] | None = None
        with tf.init_scope(), tf.device("/CPU:0"):
            #: Rows of (chunk, checksum), in a ring buffer. The last row repeats the newest.
            self._history = tf.Variable(
                tf.zeros((_HISTORY_LENGTH + 1, 2), tf.float64), trainable=False
            )

    def record_dataset(self, dataset: tf.data.Dataset, epoch: tf.Tensor) -> tf.data.Dataset:
        """Return `dataset` unchanged, with a stage that records its checksum.

        Examples of a fixed shape are hashed in chunks, which is faster.
        """
        length = self._chunk_length

        def record_chunk(
            state: tuple[tf.Tensor, tf.Tensor], chunk: Any
        ) -> tuple[tf.Tensor, tf.Tensor]:
            index, checksum = state
            parts = tf.nest.flatten(chunk, expand_composites=True)
            batches = [
                part if length else tf.expand_dims(part, 0) for part in parts if part is not None
            ]
            checksum += compute_checksum(batches, index * (length or 1))
            chunk_number = epoch * self._chunks_per_epoch + index + 1
            row = tf.stack([tf.cast(chunk_number, tf.float64), checksum])
            write_op = tf.raw_ops.ResourceScatterUpdate(
                resource=self._history.handle,
                indices=tf.stack([chunk_number % _HISTORY_LENGTH, _HISTORY_LENGTH]),
                updates=tf.stack([row, row]),
            )
            with tf.control_dependencies([write_op]):
                return index + 1, tf.identity(checksum)

        initial_state = tf.zeros((), tf.int64), tf.zeros((), tf.float64)
        if not length:
            return scan_elements(dataset, initial_state, record_chunk)
        return scan_elements(dataset.batch(length), initial_state, record_chunk).unbatch()

    def _read_row(self, index: int) -> tuple[int, float]:
        with eager_mode(), tf.device("/CPU:0"):
            chunk_number, checksum = self._history.sparse_read(index).numpy().tolist()
        return int(chunk_number), checksum

    def _read_chunk(self, chunk_number: int) -> tuple[int, float]:
        row = self._read_row(chunk_number % _HISTORY_LENGTH)
        return row if row[0] == chunk_number else (0, 0.0)

    def make_report(self) -> SourceReport:
        last_chunk, _ = self._read_row(_HISTORY_LENGTH)
        first_chunk = last_chunk - (last_chunk - 1) % self._chunks_per_epoch
        return SourceReport(last_chunk, *(self._common_chunk or self._read_chunk(first_chunk)))

    def compare_reports(self, reports: Sequence[SourceReport]) -> None:
        last_chunks = [report.last_chunk for report in reports if report.last_chunk]
        self._common_chunk = self._read_chunk(min(last_chunks)) if last_chunks else None
        super().compare_reports(reports)


def _get_chunk_length(specs: Sequence[tf.TypeSpec]) -> int | None:
    """Return the number of examples to hash at once, or None if their shapes may differ."""
    if not all(type(spec) is tf.TensorSpec and spec.shape.is_fully_defined() for spec in specs):
        return None
    example_bytes = sum(
        spec.shape.num_elements() * (_ASSUMED_STRING_BYTES if spec.dtype == tf.string else 4)
        for spec in specs
    )
    return min(_CHUNK_BYTES // (example_bytes + 1) + 1, _MAX_CHUNK_LENGTH)
