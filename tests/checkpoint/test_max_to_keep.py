"""`max_to_keep` keeps older saves, and `restore_checkpoint(update=...)` opens them."""

import shutil

import pytest
import tensorflow as tf
from checkpoint_helpers import VERSION_1_DIRECTORY, Counter
from oracle import Net, assert_identical, make_momentum
from sharded_runs import (
    assert_weights_close,
    fit_sharded_reference,
    make_compiled_model,
    make_model,
    make_problem,
    run_success_callbacks,
)

import hvd_accum as hvd

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize(("max_to_keep", "kept"), [(1, [4]), (3, [2, 3, 4]), (None, range(5))])
def test_last_save_of_each_recent_update_remains(max_to_keep, kept, shared_path):
    counter = Counter()
    for _ in range(9):
        hvd.save_checkpoint(shared_path, *counter.run_micro_steps(1).state, max_to_keep=max_to_keep)
    assert len(list(shared_path.glob("save-*"))) == len(kept)
    for update in kept:
        resumed, weights_only = Counter(), Counter()
        assert hvd.restore_checkpoint(shared_path, *resumed.state, update=update) == 2 * update + 1
        assert resumed.run_micro_steps(1).get_value() == update + 1
        hvd.restore_checkpoint(shared_path, weights_only.weight, update=update)
        assert weights_only.get_value() == update
    with pytest.raises(hvd.CheckpointError, match=rf"update=7: .* updates \[{kept[0]}"):
        hvd.restore_checkpoint(shared_path, *counter.state, update=7)
    hvd.save_checkpoint(shared_path, *counter.state)
    assert len(list(shared_path.glob("save-*"))) == 1


def test_invalid_arguments_raise_on_all_ranks(shared_path):
    state = Counter().state
    with pytest.raises(ValueError, match="max_to_keep must be an int of at least 1"):
        hvd.save_checkpoint(shared_path, *state, max_to_keep=0)
    with pytest.raises(TypeError, match="max_to_keep"):
        hvd.callbacks.BackupAndRestore(shared_path, max_to_keep="all")
    with pytest.raises(TypeError, match="update must be an int"):
        hvd.restore_checkpoint(shared_path, *state, update=1.5)
    with pytest.raises(hvd.CheckpointError, match="contains no checkpoint"):
        hvd.restore_checkpoint(shared_path, *state, update=0)
    with pytest.raises(tf.errors.FailedPreconditionError, match="disagree on update"):
        hvd.restore_checkpoint(shared_path, *state, update=hvd.rank())


def test_save_of_earlier_release_is_kept_under_its_update_count(shared_path):
    if hvd.rank() == 0:
        shutil.copytree(VERSION_1_DIRECTORY, shared_path / "run")
    expected, actual = Net("v1", seed=1), Net("v1", seed=2)
    optimizer = hvd.DistributedOptimizer(make_momentum("v1"), 3)
    hvd.restore_checkpoint(shared_path / "run", expected.variables, optimizer)
    update = optimizer.stats()["updates"]
    assert update > 0
    hvd.save_checkpoint(shared_path / "run", *Counter().state, max_to_keep=2)
    hvd.restore_checkpoint(shared_path / "run", actual.variables, update=update)
    assert_identical(actual.variables, expected.variables)


def test_backup_keeps_earlier_epochs_until_script_succeeds(shared_path):
    data = hvd.shard(make_problem(16), 8, 2)
    backup = hvd.callbacks.BackupAndRestore(shared_path / "run", max_to_keep=2)
    make_compiled_model(data, run_eagerly=True).fit(data, epochs=3, callbacks=[backup], verbose=0)
    hvd.restore_checkpoint(shared_path / "run", model := make_model(), update=4)
    assert_weights_close(model.get_weights(), fit_sharded_reference(16, 8, 2)[0])
    run_success_callbacks()
    assert not (shared_path / "run").exists()
