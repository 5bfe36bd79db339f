"""`restore_checkpoint` without an optimizer loads the weights alone."""

import pytest
from checkpoint_helpers import get_tf_variables, train_weighted_steps
from models import make_regressor
from oracle import Net, assert_identical, make_adam

import hvd_accum as hvd

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("shard_update", [False, True])
def test_weights_load_on_one_rank_without_optimizer(shard_update, shared_path):
    net, optimizer = Net(), hvd.DistributedOptimizer(make_adam(), 2, shard_update=shard_update)
    train_weighted_steps(net, optimizer, range(4))
    hvd.save_checkpoint(shared_path, get_tf_variables(net), optimizer)
    if hvd.rank() == 1:
        restored = Net(seed=1)
        assert hvd.restore_checkpoint(shared_path, get_tf_variables(restored)) == 4
        assert_identical(restored.variables, net.variables)


def test_weights_load_into_equal_model_and_into_no_other(shared_path):
    model = make_regressor(noisy=True)
    hvd.save_checkpoint(shared_path / "run", model, hvd.DistributedOptimizer(make_adam(), 2))
    restored, other = make_regressor(seed=1, noisy=True), make_regressor(seed=1)
    hvd.restore_checkpoint(shared_path / "run", restored)
    assert_identical(restored.weights, model.weights)
    with pytest.raises(hvd.CheckpointError, match="another model"):
        hvd.restore_checkpoint(shared_path / "run", other)
    assert_identical(other.weights, make_regressor(seed=1).weights)
    with pytest.raises(hvd.CheckpointError, match="contains no checkpoint"):
        hvd.restore_checkpoint(shared_path / "missing", restored)
