"""The assignment of an epoch's examples to ranks and micro-batches.

The examples of each update are assigned to the ranks round-robin. A rank splits its examples into
the same micro-batch sizes in every update except the epoch's last. All ranks have the same number
of micro-batches in each update, so a rank with fewer examples than that has empty micro-batches.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import tensorflow as tf


class Position(NamedTuple):
    """A position in the training data."""

    epoch: int = 0
    #: The index in the epoch's order at which the current window begins, on any number of ranks.
    example: int = 0
    #: The number of micro-steps that this rank has accumulated in that window.
    pending: int = 0


@dataclass(frozen=True)
class BatchPartition:
    """One rank's part of the global batches of an epoch."""

    example_count: int
    global_batch_size: int
    micro_batch_size: int
    rank_count: int
    rank: int

    @property
    def max_window_length(self) -> int:
        """The number of micro-steps in a full update."""
        step_size = self.rank_count * self.micro_batch_size
        return (self.global_batch_size + step_size - 1) // step_size

    @functools.cached_property
    def local_batch_size(self) -> int:
        """The number of this rank's examples in a full update."""
        return self._count_local_batch_examples(self.global_batch_size)

    @functools.cached_property
    def micro_batch_sizes(self) -> list[int]:
        """The sizes of this rank's micro-batches in a full update."""
        count = self.max_window_length
        return [len(range(first, self.local_batch_size, count)) for first in range(count)]

    def _count_local_batch_examples(self, batch_size: int | tf.Tensor) -> int | tf.Tensor:
        return (batch_size - self.rank + self.rank_count - 1) // self.rank_count

    def _count_required_steps(self, example_count: int) -> int:
        """Return how many micro-batches this rank needs for a global batch of `example_count`."""
        starts = itertools.accumulate(self.micro_batch_sizes[:-1], initial=0)
        return sum(start < self._count_local_batch_examples(example_count) for start in starts)

    def get_last_sizes(self, start: int) -> list[int]:
        """Return the micro-batch sizes of the partial last update of an epoch read from `start`."""
        return _compute_last_sizes(self, (self.example_count - start) % self.global_batch_size)

    def list_sizes(self, start: int) -> np.ndarray:
        """Return the size of each micro-batch from index `start` to the epoch's end."""
        full_sizes = np.tile(
            self.micro_batch_sizes, (self.example_count - start) // self.global_batch_size
        )
        return np.concatenate([full_sizes, self.get_last_sizes(start)]).astype(np.int64)

    def get_window_length(self, position: Position) -> int:
        is_last = 0 < self.example_count - position.example < self.global_batch_size
        return len(self.get_last_sizes(position.example) if is_last else self.micro_batch_sizes)

    def count_local_examples(self, start: int | tf.Tensor) -> int | tf.Tensor:
        """Return the number of this rank's examples from index `start` to the epoch's end."""
        remaining, batch_size = self.example_count - start, self.global_batch_size
        last_count = self._count_local_batch_examples(remaining % batch_size)
        return remaining // batch_size * self.local_batch_size + last_count

    def get_example_indices(self, start: int, local_indices: np.ndarray) -> np.ndarray:
        """Map `local_indices`, counted from `start`, to indices in the epoch's order."""
        update, offset = divmod(local_indices, self.local_batch_size)
        return start + update * self.global_batch_size + offset * self.rank_count + self.rank

    @property
    def steps_per_epoch(self) -> int:
        return self.count_remaining_steps(Position())

    def count_remaining_steps(self, position: Position) -> int:
        update_count = (self.example_count - position.example) // self.global_batch_size
        last_window_length = len(self.get_last_sizes(position.example))
        return update_count * len(self.micro_batch_sizes) + last_window_length - position.pending

    def advance_position(self, position: Position, step_count: int, pending: int) -> Position:
        """Return the position `step_count` micro-steps later, at most the end of the epoch.

        The last `pending` micro-steps are not applied yet.
        """
        total_steps = position.pending + min(step_count, self.count_remaining_steps(position))
        pending = min(pending, total_steps)
        window_length = len(self.micro_batch_sizes)
        update_count = (total_steps - pending + window_length - 1) // window_length
        example = min(position.example + update_count * self.global_batch_size, self.example_count)
        return Position(position.epoch, example, pending)


@functools.lru_cache(64)
def _compute_last_sizes(partition: BatchPartition, example_count: int) -> list[int]:
    """Return the micro-batch sizes for a partial global batch of `example_count` examples.

    The sizes of a full update are kept where possible, as XLA recompiles for each new size.
    """
    # The local batch sizes change only at these ranks, so the maximum is among them.
    ranks = {
        0,
        partition.global_batch_size % partition.rank_count,
        example_count % partition.rank_count,
    }
    step_count = max(replace(partition, rank=r)._count_required_steps(example_count) for r in ranks)
    remaining, sizes = partition._count_local_batch_examples(example_count), []
    for default_size, later_step_count in zip(
        partition.micro_batch_sizes, reversed(range(step_count))
    ):
        sizes.append(max(min(default_size, remaining - later_step_count), min(remaining, 1)))
        remaining -= sizes[-1]
    return sizes
