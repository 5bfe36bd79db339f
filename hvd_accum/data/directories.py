"""The source for the result of Keras's `image_dataset_from_directory` and its siblings."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from ..compat.datasets import has_changing_order, is_batched, split_elementwise_pipeline
from .random_access import ArraySource

_REORDERING_STAGES = ("_ShuffleDataset", "_BatchDataset")


def create_directory_source(dataset: tf.data.Dataset, shuffle: bool) -> ArraySource | None:
    """Return the files of `dataset` in order of path, without Keras's shuffling and batching.

    Return None unless `dataset` is directly from such a function, and shuffles or batches.
    """
    is_shuffled = has_changing_order(dataset)
    if not hasattr(dataset, "class_names") or not (is_shuffled or is_batched(dataset)):
        return None
    if type(dataset).__name__ == "_PaddedBatchDataset":
        raise ValueError(
            "The examples from audio_dataset_from_directory may differ in length, so hvd.shard "
            "cannot batch them. Pass output_sequence_length or ragged=True to that function."
        )
    if is_shuffled and not shuffle:
        raise ValueError(
            "The source of hvd.shard is a shuffled dataset from a directory, but hvd.shard has "
            "shuffle=False, and would read the files sorted by class. Pass shuffle=True to "
            "hvd.shard, or shuffle=False to Keras's function."
        )
    if not (arrays_and_decoder := split_elementwise_pipeline(dataset, _REORDERING_STAGES)):
        return None
    arrays, decode = arrays_and_decoder
    order = np.argsort(arrays[0])  # without a seed, Keras lists the paths in a random order
    return ArraySource(tuple(array[order] for array in arrays), decode)
