"""Local SGD and DiLoCo, compared with a NumPy implementation."""

import numpy as np
import pytest
import tensorflow as tf
from checkpoint_helpers import get_tf_variables, train_weighted_steps, use_single_rank_process_set
from models import fit_reference, make_dataset, make_examples, make_global_batches, make_regressor
from oracle import (
    DEFAULT_FAMILY,
    KERAS_VERSIONS,
    Net,
    assert_close,
    assert_identical,
    assert_matches_reference,
    assert_same_on_all_ranks,
    get_keras,
    get_optimizer_module,
    make_adam,
    make_momentum,
    make_step_function,
)

import hvd_accum as hvd

LEARNING_RATE, K, SYNC_EVERY = 0.1, 2, 3


def make_diloco_optimizer(family=DEFAULT_FAMILY):
    return get_optimizer_module(family).SGD(0.7, momentum=0.9, nesterov=True)


def make_micro_batch(rank, step):
    """Return the target of a squared error, and the micro-batch's number of examples."""
    return np.random.default_rng([rank, step]).normal(size=3).astype("f"), 1.0 + (rank + step) % 3


def compute_reference_weights(lengths, has_outer):
    """Return the weights after rank r runs `lengths[r]` micro-steps of SGD with momentum 0.9."""
    global_weights, outer_velocity, velocities = np.ones(3), 0, [0] * len(lengths)
    for start in range(0, max(lengths), K * SYNC_EVERY):
        pseudo_gradients, example_counts = [], []
        for rank, length in enumerate(lengths):
            weights, steps = global_weights, range(start, min(start + K * SYNC_EVERY, length))
            for window_start in range(0, len(steps), K):
                targets, sizes = zip(
                    *(make_micro_batch(rank, s) for s in steps[window_start : window_start + K])
                )
                gradient = weights - np.average(targets, 0, sizes)
                velocities[rank] = 0.9 * velocities[rank] - LEARNING_RATE * gradient
                weights = weights + velocities[rank]
            pseudo_gradients.append(global_weights - weights)
            example_counts.append(sum(make_micro_batch(rank, step)[1] for step in steps))
        pseudo_gradient = np.average(pseudo_gradients, 0, example_counts)
        outer_velocity = 0.9 * outer_velocity + pseudo_gradient
        global_weights = global_weights - (
            0.7 * (pseudo_gradient + 0.9 * outer_velocity) if has_outer else pseudo_gradient
        )
    return global_weights


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("family", "has_outer", "mode"),
    [
        (DEFAULT_FAMILY, False, "eager"),
        (DEFAULT_FAMILY, True, "xla"),
        (KERAS_VERSIONS[-1], True, "function"),
    ],
)
def test_uneven_shards_match_numpy_reference(family, has_outer, mode):
    lengths, weight = (15, 7, 0), tf.Variable(tf.ones(3) + hvd.rank())
    outer_optimizer = make_diloco_optimizer(family) if has_outer else None
    optimizer = hvd.DistributedOptimizer(
        make_momentum(family, LEARNING_RATE),
        K,
        sync_every=SYNC_EVERY,
        outer_optimizer=outer_optimizer,
    )
    optimizer.build([weight])
    hvd.broadcast_variables([weight], 0)
    step = make_step_function(
        mode,
        lambda target, n: (optimizer.apply_gradients([(weight - target, weight)], weight=n), 0)[1],
    )
    for index in range(lengths[hvd.rank()]):
        step(*map(tf.constant, make_micro_batch(hvd.rank(), index)))
        assert optimizer.stats()["bytes_sent"] == 12 * ((index + 1) // (K * SYNC_EVERY))
    make_step_function(mode.replace("xla", "eager"), lambda: (optimizer.flush(), 0)[1])()
    assert_matches_reference([weight], [compute_reference_weights(lengths, has_outer)])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", KERAS_VERSIONS)
def test_sgd_with_sync_every_1_matches_large_batch(family):
    data = [[make_examples(rank, step, 2 + rank) for step in range(5 - rank)] for rank in range(2)]
    model, sgd = make_regressor(family, seed=hvd.rank()), get_optimizer_module(family).SGD
    model.compile(hvd.DistributedOptimizer(sgd(0.1), 2, sync_every=1), "mse")
    model.fit(
        make_dataset(data[hvd.rank()]), callbacks=[hvd.callbacks.AccumulationCallback()], verbose=0
    )
    assert_matches_reference(
        model.weights,
        fit_reference(make_regressor(family), sgd(0.1), make_global_batches(data, 2)).weights,
    )


@pytest.mark.ranks(2)
def test_mid_round_save_synchronizes_weights_and_stop_propagates(shared_path):
    keras, recorded_weights = get_keras(DEFAULT_FAMILY), []

    class RecordAndStopCallback(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 2:
                recorded_weights.extend(self.model.get_weights())
            self.model.stop_training |= (hvd.rank(), batch) == (0, 3)

    model, path = make_regressor(), str(shared_path / "{epoch}.weights.h5")
    options = {"sync_every": 4, "compression": hvd.Compression.int8}
    model.compile(hvd.DistributedOptimizer(make_adam(), 1, **options), "mse")
    checkpoint_callback = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=3)
    callbacks = [hvd.callbacks.AccumulationCallback(), checkpoint_callback, RecordAndStopCallback()]
    data = make_dataset([make_examples(hvd.rank(), step) for step in range(40)])
    model.fit(data, epochs=2, callbacks=callbacks, verbose=0)
    assert_same_on_all_ranks(recorded_weights)
    assert_same_on_all_ranks(model.weights)
    assert recorded_weights and model.optimizer.stats()["micro_steps"] < 10


@pytest.mark.ranks(2)
def test_mid_round_resume_matches_uninterrupted_run(shared_path):
    def build_training_state(seed, **options):
        net = Net(seed=seed)
        optimizer = hvd.DistributedOptimizer(
            make_adam(),
            K,
            sync_every=SYNC_EVERY,
            outer_optimizer=make_diloco_optimizer(),
            **options,
        )
        optimizer.build(net.variables)
        return net, optimizer

    def restore_training_state(**options):
        net, optimizer = build_training_state(1, **options)
        assert hvd.restore_checkpoint(shared_path, get_tf_variables(net), optimizer) == 10
        return net, optimizer

    net, optimizer = build_training_state(0)
    train_weighted_steps(net, optimizer, range(10))
    hvd.save_checkpoint(shared_path, get_tf_variables(net), optimizer)
    resumed, resumed_optimizer = restore_training_state()
    for training_state in (net, optimizer), (resumed, resumed_optimizer):
        train_weighted_steps(*training_state, range(10, 13))
        training_state[1].flush()
    assert_identical(resumed.variables, net.variables)

    two_rank_net, resumed_optimizer = restore_training_state()
    resumed_optimizer.flush()
    with use_single_rank_process_set() as process_set:
        single_rank_net, resumed_optimizer = restore_training_state(process_set=process_set)
        resumed_optimizer.flush()
    assert_close(single_rank_net.variables, two_rank_net.variables)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sync_every": 0}, "sync_every must be an int of at least 1;"),
        ({"outer_optimizer": "sgd"}, "needs sync_every"),
        ({"sync_every": 2, "shard_update": True}, "Omit shard_update"),
        ({"sync_every": 2, "average": False}, "op=Sum"),
    ],
)
def test_invalid_option_combinations_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        hvd.DistributedOptimizer(make_adam(), 2, **options)
