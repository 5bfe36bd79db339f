"""Files written by hvd_accum 0.2.0 open completely, and training continues from them.

`data/release_0_2_0/write_fixtures.py` describes the fixtures.
"""

import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from data.release_0_2_0 import write_fixtures as release
from jobs import launch_job
from models import fit_reference, make_examples, make_regressor
from oracle import (
    Net,
    assert_close,
    assert_matches_reference,
    compute_power_sgd_weights,
    concatenate_batches,
    make_adam,
    make_batch,
    make_momentum,
    train_reference,
)

import hvd_accum as hvd


@pytest.fixture
def restore_fixture(shared_path):
    """Return a function that restores a copy of a fixture and returns its micro-step count."""

    def restore_copy(name, variables, optimizer):
        if hvd.rank() == 0:
            shutil.copytree(release.FIXTURE_DIRECTORY / name, shared_path / name)
        hvd.barrier()
        return hvd.restore_checkpoint(shared_path / name, variables, optimizer)

    return restore_copy


def list_windows(aggregation_frequency, rank_count):
    """Return the (rank, step) pairs of each window of a run resumed on `rank_count` ranks."""
    return [
        [
            (rank, step)
            for step in range(start, start + aggregation_frequency)
            for rank in range(
                release.SAVED_RANK_COUNT if step < release.SAVED_STEP_COUNT else rank_count
            )
        ]
        for start in range(0, release.FINAL_STEP_COUNT, aggregation_frequency)
    ]


def concatenate_windows(generate_batch, rank_count):
    return [
        concatenate_batches(generate_batch(*pair, release.get_batch_size(*pair)) for pair in window)
        for window in list_windows(3, rank_count)
    ]


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("shard_update", [True, False])
def test_sharded_update_checkpoint_resumes(shard_update, restore_fixture):
    net, variables, optimizer = release.build_net_program(3, seed=1, shard_update=shard_update)
    step_count = restore_fixture("shard_update", variables, optimizer)
    assert step_count == release.SAVED_STEP_COUNT
    batches = release.generate_batches(range(step_count, release.FINAL_STEP_COUNT))
    release.train_net(net, optimizer, batches)
    expected = train_reference(Net(), make_adam(), concatenate_windows(make_batch, hvd.size()))
    assert_matches_reference(net.variables, expected.variables)
    assert optimizer.stats()["updates"] == 4


@pytest.mark.ranks(2, 3)
def test_low_rank_checkpoint_resumes(restore_fixture):
    """PowerSGD is linear in the ranks' gradients, so the reference needs only their mean."""
    variables, optimizer = release.build_low_rank_program()
    step_count = restore_fixture("low_rank", variables, optimizer)
    assert step_count == release.SAVED_STEP_COUNT
    release.train_low_rank(variables, optimizer, range(step_count, release.FINAL_STEP_COUNT))
    matrix_gradients, vector_gradients = (
        [
            np.mean([release.generate_normal_array(*pair, shape) for pair in window], 0)
            for window in list_windows(2, hvd.size())
        ]
        for shape in release.LOW_RANK_SHAPES
    )
    expected_matrix = compute_power_sgd_weights(matrix_gradients).reshape(
        release.LOW_RANK_SHAPES[0]
    )
    assert_matches_reference(variables, [expected_matrix, -np.sum(vector_gradients, 0)], 1e-4)


def compute_diloco_reference(rank_count):
    """Return the final parameters of DiLoCo when it is resumed on `rank_count` ranks.

    On 1 rank, the restore merges the replicas: it takes the mean position and rank 0's velocity.
    """
    global_position, outer_velocity = np.ones(3), 0
    positions, velocities = np.ones((2, 3)), np.zeros((2, 3))
    round_weights, windows = np.zeros(2), [[], []]
    for step in range(release.DILOCO_FINAL_STEP_COUNT):
        if step == release.DILOCO_SAVED_STEP_COUNT and rank_count == 1:
            positions = np.average(positions, 0, round_weights, keepdims=True)
            velocities, round_weights = velocities[:1], round_weights.sum(keepdims=True)
            windows = [windows[0] + windows[1]]
        for rank, window in enumerate(windows):
            gradient = positions[rank] - release.generate_normal_array(rank, step, 3)
            window.append((gradient, release.get_batch_size(rank, step)))
            if step % 2 == 1:
                gradients, weights = zip(*window)
                velocities[rank] = 0.9 * velocities[rank] - 0.1 * np.average(gradients, 0, weights)
                positions[rank] += velocities[rank]
                round_weights[rank] += sum(weights)
                window.clear()
        if step % 6 == 5:
            outer_gradient = global_position - np.average(positions, 0, round_weights)
            outer_velocity = 0.9 * outer_velocity + outer_gradient
            global_position = global_position - 0.7 * (outer_gradient + 0.9 * outer_velocity)
            positions[:], round_weights[:] = global_position, 0
    return global_position


@pytest.mark.ranks(1, 2)
def test_diloco_checkpoint_resumes(restore_fixture):
    variable, optimizer = release.build_diloco_program()
    step_count = restore_fixture("diloco", variable, optimizer)
    assert step_count == release.DILOCO_SAVED_STEP_COUNT
    release.train_diloco(variable, optimizer, range(step_count, release.DILOCO_FINAL_STEP_COUNT))
    assert_matches_reference([variable], [compute_diloco_reference(hvd.size())])


@pytest.mark.ranks(2, 3)
def test_data_position_checkpoint_resumes(restore_fixture):
    data = release.shard_source()
    net, variables, optimizer = release.build_net_program(data.aggregation_frequency, seed=1)
    restore_fixture("data_position", variables, optimizer)
    assert data.epoch == 1
    for _ in range(2):
        release.train_net(net, optimizer, data)
        optimizer.flush()

    batches, count, size = [], release.EXAMPLE_COUNT, release.GLOBAL_BATCH_SIZE
    for epoch in range(3):
        order = np.random.RandomState([release.SHUFFLE_SEED, epoch]).permutation(count)
        for indices in np.split(order, range(size, count, size)):
            batches.append([array[indices] for array in release.generate_source()])
    assert_matches_reference(net.variables, train_reference(Net(), make_adam(), batches).variables)


@pytest.mark.parametrize("rank_count", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_elastic_state_resumes(rank_count, tmp_path):
    """Run a separate job, because the state's directory depends on the command line."""
    state_directory = shutil.copytree(release.FIXTURE_DIRECTORY / "elastic", tmp_path / "state")
    environment = {"HVD_ACCUM_ELASTIC_DIR": str(state_directory), "ELASTIC_OUTPUT": str(tmp_path)}
    command = [sys.executable, "-m", "data.release_0_2_0.elastic_job"]
    job = launch_job(rank_count, command, environment, timeout=240, cwd=Path(__file__).parents[1])
    assert job.status == 0, job.output

    expected = fit_reference(
        make_regressor(), make_adam(), concatenate_windows(make_examples, rank_count)
    )
    for rank in range(rank_count):
        first_step, rank_counts, weights = pickle.loads((tmp_path / f"{rank}.pickle").read_bytes())
        assert first_step == release.SAVED_STEP_COUNT
        assert rank_counts == [release.SAVED_RANK_COUNT] * 5 + [rank_count] * 7
        assert_close(weights, expected.weights)


@pytest.mark.ranks(2, 3)
def test_pickled_model_resumes():
    model = pickle.loads((release.FIXTURE_DIRECTORY / "model.pickle").read_bytes())
    model.run_eagerly = True
    release.train_summing_model(model, range(2, 4))

    expected, optimizer = make_regressor(), make_momentum()
    for rank_count, steps in (release.SAVED_RANK_COUNT, (0, 1)), (hvd.size(), (2, 3)):
        optimizer.learning_rate = 0.05 * rank_count  # equivalent to op=Sum under SGD
        data = concatenate_batches(
            make_examples(rank, step) for rank in range(rank_count) for step in steps
        )
        fit_reference(expected, optimizer, [data])
    assert_matches_reference(model.weights, expected.weights, 1e-3)  # the precision of fp16

    def measure_bytes_sent(compression):
        new_model = release.build_summing_model(compression)
        release.train_summing_model(new_model, range(2, 4))
        return new_model.optimizer.stats()["bytes_sent"]

    fp16_bytes, exact_bytes = map(measure_bytes_sent, (hvd.Compression.fp16, hvd.Compression.none))
    assert model.optimizer.stats()["bytes_sent"] == fp16_bytes != exact_bytes
