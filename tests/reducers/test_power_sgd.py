"""PowerSGD, compared with a NumPy implementation of the paper's algorithm."""

import numpy as np
import pytest
import tensorflow as tf
from oracle import (
    DEFAULT_FAMILY,
    assert_identical,
    assert_matches_reference,
    compute_power_sgd_weights,
    get_keras,
    get_optimizer_module,
    make_step_function,
)

import hvd_accum as hvd

SHAPE = (4, 10, 48)


def make_low_rank_sgd(k=1, rank=2, shapes=(SHAPE,), **options):
    variables = [tf.Variable(tf.zeros(shape), name=f"w{n}") for n, shape in enumerate(shapes)]
    codec, sgd = hvd.Compression.low_rank(rank), get_optimizer_module(DEFAULT_FAMILY).SGD(1.0)
    return variables, hvd.DistributedOptimizer(sgd, k, compression=codec, **options)


def make_gradient(rank, step, shape=SHAPE):
    return np.random.default_rng([rank, step]).normal(size=shape).astype("float32")


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_matrices_match_reference_algorithm_and_small_tensors_are_exact(mode):
    variables, optimizer = make_low_rank_sgd(2, shapes=[SHAPE, (48,), (3, 5)])
    step = make_step_function(
        mode, lambda gradients: (optimizer.apply_gradients(zip(gradients, variables)), 0)[1]
    )
    for index in range(10):
        step([tf.constant(make_gradient(hvd.rank(), index, v.shape)) for v in variables])

    def compute_window_means(shape):
        steps = [[make_gradient(r, s, shape) for r in range(hvd.size())] for s in range(10)]
        return np.reshape(steps, (5, 2, hvd.size(), *shape)).mean(1)

    exact = [-compute_window_means(shape).mean(1).sum(0) for shape in [(48,), (3, 5)]]
    assert_matches_reference(
        variables, [compute_power_sgd_weights(compute_window_means(SHAPE)), *exact], 1e-4
    )
    assert optimizer.stats()["bytes_sent"] == 5 * 4 * (2 * (40 + 48) + 48 + 15)


@pytest.mark.ranks(2)
def test_low_rank_gradient_is_exact_after_zeros_and_overflow():
    (weight,), optimizer = make_low_rank_sgd(rank=2, shapes=[(40, 48)], skip_nonfinite=True)
    terms = [
        np.outer(make_gradient(r, 0, 40) * (np.arange(40) > 5), make_gradient(r, 1, 48))
        for r in (0, 1)
    ]
    for factor in 0.0, np.nan if hvd.rank() else 1.0, 1.0:
        optimizer.apply_gradients([(terms[hvd.rank()] * factor, weight)])
    assert_matches_reference([weight], [-np.mean(terms, 0)])


@pytest.mark.ranks(2)
def test_residuals_preserve_gradients_with_uneven_shards_and_partial_window():
    (weight,), optimizer = make_low_rank_sgd(2)
    for index in range(3 + 2 * hvd.rank()):
        optimizer.apply_gradients([(make_gradient(hvd.rank(), index), weight)])
    optimizer.flush()
    for _ in range(2 * 60):  # zero gradients let the residual be applied
        optimizer.apply_gradients([(tf.zeros(SHAPE), weight)])
    windows = [[(0, 0), (0, 1), (1, 0), (1, 1)], [(0, 2), (1, 2), (1, 3)], [(1, 4)]]
    assert_matches_reference(
        [weight], [-sum(np.mean([make_gradient(*g) for g in w], 0) for w in windows)], 1e-3
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard_update", [False, True])
def test_resumed_fit_equals_uninterrupted_fit(shard_update, shared_path):
    def make_compiled_model():
        keras = get_keras(DEFAULT_FAMILY)
        model = keras.Sequential([keras.Input((40,)), keras.layers.Dense(48)])
        options = {"compression": hvd.Compression.low_rank(1), "shard_update": shard_update}
        model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(), 2, **options), "mse")
        return model

    def fit_model(model):
        x, y = make_gradient(hvd.rank(), 0, (6, 40)), make_gradient(hvd.rank(), 1, (6, 48))
        callbacks = [hvd.callbacks.AccumulationCallback()]
        model.fit(x, y, batch_size=2, shuffle=False, callbacks=callbacks, verbose=0)
        return model.weights

    model, resumed = make_compiled_model(), make_compiled_model()
    fit_model(model)
    hvd.save_checkpoint(shared_path, model, model.optimizer)
    hvd.restore_checkpoint(shared_path, resumed, resumed.optimizer)
    assert_identical(fit_model(resumed), fit_model(model))


@pytest.mark.ranks(1)
def test_invalid_low_rank_usage_is_rejected():
    for rank in 0, 1.5, True:
        with pytest.raises(ValueError, match="rank of at least 1"):
            hvd.Compression.low_rank(rank)
    with pytest.raises(ValueError, match="only DistributedOptimizer"):
        hvd.allreduce(tf.ones(3), compression=hvd.Compression.low_rank())
    with pytest.raises(ValueError, match="only DistributedOptimizer"):
        hvd.DistributedGradientTape(tf.GradientTape(), compression=hvd.Compression.low_rank())
