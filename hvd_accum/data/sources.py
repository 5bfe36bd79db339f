"""Selecting the reader for the `source` argument of `hvd.shard`."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from ..compat.datasets import (
    get_sliced_tensors,
    split_elementwise_pipeline,
)
from ..diagnostics.log import logger
from .base import SOURCE_REQUIREMENT, Source
from .directories import create_directory_source
from .map_style import is_map_style, list_leaves
from .random_access import ArraySource, MapStyleSource
from .streams import DatasetSource


def create_source(
    source: Any,
    shuffle: bool,
    shuffle_buffer_size: int | None,
    worker_count: int | None,
    requires_count: bool,
) -> Source:
    """Return the reader for `source`, with random access where possible.

    With `requires_count`, a dataset of unknown length is counted.
    """
    is_dataset = isinstance(source, tf.data.Dataset)
    source = source if is_dataset else _normalize_nest(source)
    parts = list_leaves(source)
    if worker_count and not any(map(is_map_style, parts)):
        raise ValueError(
            f"worker_count={worker_count} applies only to a map-style source, and not to arrays "
            "or a tf.data.Dataset. Omit it."
        )
    if not is_dataset:
        if not any(isinstance(part, tf.RaggedTensor | tf.SparseTensor) for part in parts):
            if shuffle_buffer_size:
                raise ValueError(
                    "shuffle_buffer_size does not apply to arrays or map-style sources, which are "
                    f"fully permuted; got {shuffle_buffer_size}. Omit it."
                )
            if any(map(is_map_style, parts)):
                return MapStyleSource(source, worker_count)
            return ArraySource(source)
        source = tf.data.Dataset.from_tensor_slices(source)
        shuffle_buffer_size = shuffle_buffer_size or len(source)
    elif not shuffle_buffer_size and (arrays := get_sliced_tensors(source)) is not None:
        return ArraySource(arrays)  # each rank reads only its rows, even when shuffling
    elif not shuffle_buffer_size and (files := create_directory_source(source, shuffle)):
        return files
    stream = DatasetSource(source, shuffle_buffer_size, requires_count)
    if shuffle and not shuffle_buffer_size and stream.example_count and not stream.fits_in_buffer:
        # For example, file names and the map that reads them.
        if arrays_and_decoder := split_elementwise_pipeline(source):
            return ArraySource(*arrays_and_decoder)
        logger.warning(
            "hvd.shard shuffles %d examples through a buffer of only %d, which does not mix a "
            "source that is sorted by class. Pass file names or raw records and decode them in "
            "map, or set shuffle_buffer_size.",
            stream.example_count,
            stream.buffer_size,
        )
    return stream


def _normalize_nest(nest: Any) -> Any:
    """Convert the lists and leaves of `nest` to tuples and NumPy arrays.

    As in Keras, a list of arrays means several inputs. Any other list is one array.
    """
    if isinstance(nest, dict):
        return {name: _normalize_nest(part) for name, part in nest.items()}
    is_list_of_arrays = isinstance(nest, list) and nest and getattr(nest[0], "shape", None)
    if isinstance(nest, tuple) or is_list_of_arrays:
        parts = map(_normalize_nest, nest)
        return nest._make(parts) if hasattr(nest, "_make") else tuple(parts)
    if isinstance(nest, tf.RaggedTensor | tf.SparseTensor) or is_map_style(nest):
        return nest
    if not (isinstance(nest, list | range) or hasattr(nest, "shape")):
        raise ValueError(f"{SOURCE_REQUIREMENT}; got a {type(nest).__name__}.")
    array = np.asarray(nest)
    is_mixed = array.dtype == object and array.size and not isinstance(array.flat[0], str | bytes)
    return array.astype(np.float32) if is_mixed else array  # such as a table of mixed dtypes
