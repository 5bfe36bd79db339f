"""Tests of the index arithmetic of `hvd.shard`."""

import random

from hvd_accum.data.partition import BatchPartition, Position


def test_partition_assigns_each_example_once_for_random_sizes():
    generator = random.Random(0)
    for _ in range(500):
        example_count, batch_size, micro_batch_size, rank_count = (
            generator.randint(1, maximum) for maximum in (90, 30, 9, 7)
        )
        start = generator.choice([0, generator.randint(0, example_count)])
        updates = [[] for _ in range(start, example_count, batch_size)]
        step_counts = set()
        for rank in range(rank_count):
            partition = BatchPartition(
                example_count, batch_size, micro_batch_size, rank_count, rank
            )
            local_indices = [
                partition.get_example_indices(start, n)
                for n in range(partition.count_local_examples(start))
            ]
            sizes, k = partition.list_sizes(start).tolist(), partition.max_window_length
            for step, size in enumerate(sizes):
                assert size <= micro_batch_size and (size or rank)
                updates[step // k] += local_indices[:size]
                del local_indices[:size]
            for first in range(0, len(sizes), k):
                window = sizes[first : first + k]
                assert all(window) or sum(window) < len(window)  # no needless empty batch
                position = partition.advance_position(Position(0, start), first, 0)
                assert partition.get_window_length(position) == len(window)
            step_counts |= {len(sizes), partition.count_remaining_steps(Position(0, start))}
        assert len(step_counts) == 1
        expected = [
            range(s, min(s + batch_size, example_count))
            for s in range(start, example_count, batch_size)
        ]
        assert list(map(sorted, updates)) == list(map(list, expected))
