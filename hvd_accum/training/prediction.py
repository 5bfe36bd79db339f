"""`predict` on data from `hvd.shard`: each rank computes its rows, and receives all of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from ..callbacks.process_group import ProcessGroup
from ..callbacks.replica import Replica
from ..compat.tensorflow import Nest, skip_autograph
from ..compat.types import Model
from ..data.dataset import OrderedData
from ..data.partition import BatchPartition
from ..optimizers.auto_size import is_out_of_memory
from ..optimizers.fit_step import FitStep
from .sharded_data import compare_sources


def predict_sharded(
    model: Model, data: OrderedData, predict: Callable[[tf.data.Dataset], Nest]
) -> Nest:
    """Return the first rank's model's outputs for all of `data`, in source order. Collective.

    `predict` runs Keras's `predict` on one dataset.
    """
    partition = data.partition
    group = ProcessGroup.from_process_set(data.cursor.options.process_set)
    _require_built_model(model, group)
    Replica(model, FitStep(model), group, []).broadcast_model()
    outputs = predict_local_rows(data, predict)
    compare_sources(data)

    # A rank without examples has no outputs, and no indices.
    outputs_by_rank = [part for part in group.allgather(outputs, "predictions") if part is not None]
    indices = [_list_example_indices(partition, rank) for rank in range(partition.rank_count)]
    order = np.argsort(np.concatenate(indices))

    def merge_output(*parts: np.ndarray | tf.RaggedTensor) -> np.ndarray | tf.RaggedTensor:
        is_numpy = all(isinstance(part, np.ndarray) for part in parts)
        rows = np.concatenate(parts) if is_numpy else tf.concat(parts, 0)
        if rows.shape[0] != len(order):
            raise ValueError(
                f"predict on data from hvd.shard needs one output row per example; got "
                f"{rows.shape[0]} rows for {len(order)} examples. Pass the unsharded source as x."
            )
        return rows[order] if is_numpy else tf.gather(rows, order)

    return tf.nest.map_structure(merge_output, *outputs_by_rank)


def predict_local_rows(data: OrderedData, predict: Callable[[tf.data.Dataset], Nest]) -> Nest:
    """Return the outputs for this rank's examples, or None if it has none."""
    sizes, auto_size = data.partition.list_sizes(0), data.cursor.auto_size
    if not sizes.any():
        return None
    batches = _select_batches(data, sizes > 0)
    while auto_size:
        limit = auto_size.limit or int(sizes.max())
        try:
            return predict(_split_batches(batches, sizes, limit))
        except (tf.errors.OpError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            auto_size.halve_limit(limit, error)
    return predict(batches)


def _split_batches(dataset: tf.data.Dataset, sizes: np.ndarray, limit: int) -> tf.data.Dataset:
    """Return `dataset`, whose batches have `sizes` rows, with at most `limit` rows in a batch."""
    rebatch = skip_autograph(lambda _, batch: tf.data.Dataset.from_tensors(batch).rebatch(limit))
    batch_count = int(np.ceil(sizes / limit).sum())
    batches = dataset.enumerate().flat_map(rebatch)
    return batches.apply(tf.data.experimental.assert_cardinality(batch_count))


def _require_built_model(model: Model, group: ProcessGroup) -> None:
    if not all(group.allgather(model.built, "whether the model is built")):
        raise ValueError(
            "predict on data from hvd.shard needs a built model, as the ranks would initialize "
            "different weights. Build the model, or load its weights, on every rank first."
        )


def _select_batches(dataset: tf.data.Dataset, mask: np.ndarray) -> tf.data.Dataset:
    """Return the batches of `dataset` for which `mask` is true."""
    if mask.all():
        return dataset
    pairs = tf.data.Dataset.zip((dataset, tf.data.Dataset.from_tensor_slices(mask)))
    pairs = pairs.filter(skip_autograph(lambda _, is_selected: is_selected))
    batches = pairs.map(skip_autograph(lambda batch, _: batch))
    return batches.apply(tf.data.experimental.assert_cardinality(int(mask.sum())))


def _list_example_indices(partition: BatchPartition, rank: int) -> np.ndarray:
    """Return the index in the source of each example that `rank` reads, in its order."""
    partition = dataclasses.replace(partition, rank=rank)
    return partition.get_example_indices(0, np.arange(partition.count_local_examples(0)))
