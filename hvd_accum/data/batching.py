"""Mapping one rank's examples, and grouping them into its micro-batches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from .base import Source


def batch_examples(
    dataset: tf.data.Dataset,
    source: Source,
    map_function: Callable[..., Any] | None,
    sizes: Sequence[int] | tf.Tensor,
    default_size: int,
    is_uneven: tf.Tensor,
) -> tf.data.Dataset:
    """Return the examples of `dataset`, which `source` has read, in batches of `sizes`, cyclically.

    `is_uneven` must be true if a batch other than the last does not have `default_size`.
    """
    functions = [function for function in (source.decode, map_function) if function is not None]
    if source.is_chunked and not functions:
        return dataset.rebatch(sizes)
    examples = dataset.unbatch() if source.is_chunked else dataset
    for function in functions:
        examples = examples.map(function, tf.data.AUTOTUNE, deterministic=True)
    batches = examples.batch(default_size)
    return tf.cond(is_uneven, lambda: batches.rebatch(sizes), lambda: batches)


def insert_empty_batches(dataset: tf.data.Dataset, is_empty: tf.data.Dataset) -> tf.data.Dataset:
    """Insert an empty batch at each 1 in `is_empty`, which has a 0 for each batch of `dataset`."""
    return tf.data.Dataset.choose_from_datasets([dataset, repeat_empty_batch(dataset)], is_empty)


def repeat_empty_batch(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Return an endless dataset of batches with no rows, and the structure of `dataset`."""
    empty = tf.nest.map_structure(_make_empty_batch, dataset.element_spec)
    return tf.data.Dataset.from_tensors(empty).repeat()


def disable_implicit_reads(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Return `dataset` without implicit prefetching, or any read before the first request."""
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    options.experimental_warm_start = False
    # On busy cores, the autotuning thread can miss the end of a pass and delay it by seconds.
    options.autotune.enabled = False
    return dataset.with_options(options)


def _make_empty_batch(spec: tf.TypeSpec) -> tf.Tensor | tf.RaggedTensor | tf.SparseTensor | None:
    if not hasattr(spec, "shape"):  # an input that is None
        return None
    shape = [0, *(1 if size is None else size for size in list(spec.shape or [0])[1:])]
    zeros = tf.zeros(shape, spec.dtype)
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensor.from_tensor(
            zeros, ragged_rank=spec.ragged_rank, row_splits_dtype=spec.row_splits_dtype
        )
    return tf.sparse.from_dense(zeros) if isinstance(spec, tf.SparseTensorSpec) else zeros
