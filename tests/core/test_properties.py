"""Seeded random training runs, compared with the plain optimizer on the concatenated batches."""

import numpy as np
import pytest
from oracle import (
    FAMILIES,
    Net,
    assert_matches_reference,
    concatenate_batches,
    make_adam,
    make_batch,
    make_momentum,
    make_step_function,
    train_reference,
)

import hvd_accum as hvd

pytestmark = pytest.mark.slow


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("seed", range(8))
def test_random_batch_sizes_and_flushes_match_reference(seed):
    random = np.random.default_rng([seed, hvd.size()])
    family, make_optimizer = str(random.choice(FAMILIES)), random.choice([make_adam, make_momentum])
    k, sparse = int(random.integers(1, 5)), bool(random.integers(2))
    mode = random.choice(["eager", "eager", "function"])
    # Between two flushes, each rank has its own number of batches, of any sizes.
    flush_intervals = [
        [
            [
                make_batch(rank, int(random.integers(10**6)), int(size))
                for size in random.integers(1, 9, n)
            ]
            for rank, n in enumerate(random.integers(0, 2 * k + 2, hvd.size()))
        ]
        for _ in range(3)
    ]
    net, optimizer = Net(family, sparse=sparse), hvd.DistributedOptimizer(make_optimizer(family), k)
    optimizer.build(net.variables)

    def run_step(data, weight):
        optimizer.apply_gradients(net.compute_gradients(data), weight=weight)

    step, windows = make_step_function(mode, run_step), []
    for shards in flush_intervals:
        for data in shards[hvd.rank()]:
            step(data, np.array(len(data[0])))
        optimizer.flush()
        for start in range(0, max(map(len, shards)), k):
            windows.append(
                concatenate_batches(data for shard in shards for data in shard[start : start + k])
            )
    expected = train_reference(Net(family, sparse=sparse), make_optimizer(family), windows)
    assert_matches_reference(net.variables, expected.variables, 1e-4)
    assert optimizer.stats()["updates"] == len(windows)
