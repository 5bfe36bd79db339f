"""The interface through which a rank reads its examples of one pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from .checksum import SourceChecksum
from .partition import BatchPartition

SOURCE_REQUIREMENT = (
    "The source of hvd.shard must be an unbatched tf.data.Dataset, arrays with one row for each "
    "example, or an object whose __getitem__ returns one example"
)


class Source:
    """The examples of all ranks, from which each rank reads its part."""

    #: None if the source is endless, or has not been counted.
    example_count: int | None
    constants: list[np.ndarray]
    #: Maps each element from `read_examples`, such as a file name, to an example. May be None.
    decode: Callable[..., Any] | None = None
    #: Whether `read_examples` yields chunks of examples instead of single ones.
    is_chunked = False
    #: False if the examples are known to need padding before they can be batched.
    has_fixed_shapes = True

    def count_examples(self, limit: int | None) -> int:
        """Return the number of examples, but at most `limit`."""
        assert self.example_count is not None
        return min(self.example_count, limit or self.example_count)

    def create_checksum(self) -> SourceChecksum:
        raise NotImplementedError

    def read_examples(
        self,
        partition: BatchPartition,
        seed: int | None,
        epoch: tf.Tensor,
        start: tf.Tensor,
        skip_count: tf.Tensor,
        checksum: SourceChecksum,
    ) -> tf.data.Dataset:
        """Return this rank's examples from index `start` on, without the first `skip_count`."""
        raise NotImplementedError
