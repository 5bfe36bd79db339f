"""`micro_batch_size="auto"`: splitting a batch, and halving the size when memory is exhausted."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf

from .. import runtime
from ..compat.tensorflow import Nest
from ..diagnostics.log import format_count, log_status

#: Autotuning and host-to-device copies report exhausted memory under other error codes.
_OUT_OF_MEMORY_MESSAGES = (
    "RESOURCE_EXHAUSTED",
    "OOM when allocating",
    "Out of memory",
    "Dst tensor is not initialized",
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, tf.errors.ResourceExhaustedError | MemoryError):
        return True
    return isinstance(error, tf.errors.OpError) and any(
        text in error.message for text in _OUT_OF_MEMORY_MESSAGES
    )


class AutoMicroBatchSize:
    """This rank's micro-batch size for one dataset. The ranks' sizes are independent."""

    def __init__(self) -> None:
        #: The largest number of examples in a micro-batch, or 0 while every batch has fitted.
        self.limit = 0
        self._logged_limit: int | None = None

    def list_sizes(self, example_count: int) -> list[int]:
        """Return the micro-batch sizes for a batch, in descending order. They differ by 0 or 1."""
        count = math.ceil(example_count / self.limit) if self.limit else 1
        return [len(range(first, example_count, count)) for first in range(count)]

    def halve_limit(self, failed_size: int, error: BaseException) -> None:
        """Lower `limit` after `error` occurred in a micro-batch of `failed_size` examples."""
        if failed_size <= 1:
            raise tf.errors.ResourceExhaustedError(
                None,
                None,
                f"Rank {runtime.rank()} is out of memory at a micro-batch size of 1, so "
                'micro_batch_size="auto" cannot lower it. Use a smaller model or shorter examples, '
                "mixed precision, or shard_update=True.",
            ) from error
        self.limit = math.ceil(failed_size / 2)

    def log_size(self, size: int, activity: str) -> None:
        """Log that `size` fits: on rank 0 the first time, and on any rank once it has a limit."""
        if self.limit != self._logged_limit and (self.limit or not runtime.rank()):
            log_status(
                f'With micro_batch_size="auto", rank {runtime.rank()} {activity} on '
                f"micro-batches of {format_count(size, 'example')}."
            )
        self._logged_limit = self.limit


def split_batch(data: Nest, sizes: Sequence[int]) -> list[Nest]:
    """Split `data` into batches of `sizes` rows. A leaf without a row per example is repeated."""
    if len(sizes) == 1:
        return [data]

    def split_leaf(leaf: Nest) -> Sequence[Nest]:
        shape = getattr(leaf, "shape", None)
        if shape is None or list(shape[:1]) != [sum(sizes)]:
            return [leaf] * len(sizes)
        if isinstance(leaf, tf.SparseTensor):
            rest = list(shape[1:])
            return [
                tf.sparse.slice(leaf, [sum(sizes[:index])] + [0] * len(rest), [size, *rest])
                for index, size in enumerate(sizes)
            ]
        return tf.split(leaf, sizes)

    with tf.device("/CPU:0"):  # the GPU receives one micro-batch at a time
        columns = list(map(split_leaf, tf.nest.flatten(data)))
    return [tf.nest.pack_sequence_as(data, leaves) for leaves in zip(*columns)]
