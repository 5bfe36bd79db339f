"""A custom `train_step` matches a single process on the global batch, or is rejected."""

import numpy as np
import pytest
import tensorflow as tf
from oracle import assert_same_on_all_ranks
from sharded_runs import assert_weights_close, make_problem
from tensorflow import keras

import hvd_accum as hvd

GLOBAL_BATCH_SIZE = 12


def compute_squared_error(y, predicted):
    return tf.square(y - predicted)


def compute_masked_mean(y, predicted):
    mask = tf.cast(y > 1, tf.float32)
    return tf.reduce_sum(mask * compute_squared_error(y, predicted)) / tf.maximum(
        tf.reduce_sum(mask), 1
    )


#: Each loss takes the targets and the predictions, both of shape (batch, 2).
SUM_LOSSES = {
    "keras sum": lambda y, p: keras.losses.MeanSquaredError(reduction="sum")(y, p) + tf.zeros(()),
    "reduce_sum": lambda y, p: 0.1 * tf.reduce_sum(compute_squared_error(y, p)),
    "l2_loss": lambda y, p: tf.nn.l2_loss(y - p),
    "not reduced": compute_squared_error,
    "compute_average_loss": lambda y, p: tf.nn.compute_average_loss(
        tf.reduce_mean(compute_squared_error(y, p), 1), global_batch_size=GLOBAL_BATCH_SIZE
    ),
    "times 1 / global size": lambda y, p: (
        tf.reduce_sum(compute_squared_error(y, p)) * (1 / GLOBAL_BATCH_SIZE)
    ),
}
MEAN_LOSSES = {
    "keras mean": lambda y, p: keras.losses.MeanSquaredError()(y, p),
    "mean of sums": lambda y, p: tf.reduce_mean(tf.reduce_sum(compute_squared_error(y, p), 1)),
    "sum of means": lambda y, p: tf.reduce_sum(tf.reduce_mean(compute_squared_error(y, p), 0)),
    "over tf.shape": lambda y, p: (
        tf.reduce_sum(compute_squared_error(y, p)) / (4 * tf.cast(tf.shape(y)[0], tf.float32))
    ),
    "over its size": lambda y, p: (
        tf.reduce_sum(compute_squared_error(y, p)) / tf.cast(tf.size(y), y.dtype)
    ),
    "divided first": lambda y, p: tf.reduce_sum(
        compute_squared_error(y, p) / tf.reduce_sum(1 + 0 * y)
    ),
    "masked": lambda y, p: compute_masked_mean(y, p) / 2,
    "two masked terms": lambda y, p: compute_masked_mean(y, p) + 0.5 * compute_masked_mean(y, -p),
    "default compute_average_loss": lambda y, p: tf.nn.compute_average_loss(
        tf.reduce_mean(compute_squared_error(y, p), 1)
    ),
}


class CustomModel(keras.Model):
    def __init__(self, compute_loss, repeat_count=1, noise=0.0):
        super().__init__()
        self.kernel = self.add_weight(shape=(3, 2), initializer="ones", name="kernel")
        self.loss_function, self.repeat_count, self.noise = compute_loss, repeat_count, noise

    def train_step(self, batch):
        x, y = batch
        for _ in range(self.repeat_count):
            offset = self.noise * tf.reduce_sum(x)
            self.kernel.assign_add(offset * tf.ones((3, 2)))
            with tf.GradientTape() as tape:
                loss = self.loss_function(tf.tile(y, (1, 2)), x @ self.kernel)
            gradient = tape.gradient(loss, self.kernel)
            self.kernel.assign_sub(offset * tf.ones((3, 2)))
            self.optimizer.apply_gradients([(gradient, self.kernel)])
        return {}


def fit_distributed(model, micro_batch_size=3, run_eagerly=True):
    data = hvd.shard(make_problem(GLOBAL_BATCH_SIZE), GLOBAL_BATCH_SIZE, micro_batch_size)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.01), data.aggregation_frequency)
    model.compile(optimizer, run_eagerly=run_eagerly, jit_compile=False)
    model.fit(data, epochs=2, verbose=0)
    return model.get_weights()


def train_reference(model):
    model.compile(keras.optimizers.SGD(0.01))
    for _ in range(2):
        model.train_step(tuple(map(tf.constant, make_problem(GLOBAL_BATCH_SIZE))))
    return model.get_weights()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "run_eagerly", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["eager", "graph"]
)
@pytest.mark.parametrize("name", [*SUM_LOSSES, *MEAN_LOSSES])
def test_sum_and_mean_losses_match_reference(name, run_eagerly):
    compute_loss = (SUM_LOSSES | MEAN_LOSSES)[name]
    weights = fit_distributed(CustomModel(compute_loss), run_eagerly=run_eagerly)
    assert_weights_close(weights, train_reference(CustomModel(compute_loss)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("run_eagerly", [True, False], ids=["eager", "graph"])
def test_fit_rejects_summed_loss_with_regularizer(run_eagerly):
    model = CustomModel(lambda y, p: SUM_LOSSES["l2_loss"](y, p) + tf.nn.l2_loss(model.kernel))
    with pytest.raises(ValueError, match="adds a sum over the examples"):
        fit_distributed(model, run_eagerly=run_eagerly)


@pytest.mark.ranks(2)
def test_fit_rejects_masked_mean_with_unmasked_mean():
    model = CustomModel(lambda y, p: compute_masked_mean(y, p) + MEAN_LOSSES["mean of sums"](y, p))
    with pytest.raises(ValueError, match="different divisors"):
        fit_distributed(model)


@pytest.mark.ranks(2)
def test_repeated_apply_gradients_is_exact_without_accumulation_and_rejected_with_it():
    def build_critic():
        return CustomModel(MEAN_LOSSES["mean of sums"], repeat_count=3)

    assert_weights_close(fit_distributed(build_critic(), 6), train_reference(build_critic()))
    with pytest.raises(ValueError, match=r"one optimizer several times.*call_micro_batched"):
        fit_distributed(critic := build_critic(), 2)
    critic.optimizer.flush()


@pytest.mark.ranks(2)
def test_fit_accepts_weight_perturbation_in_train_step(warnings_logged):
    weights = fit_distributed(CustomModel(MEAN_LOSSES["mean of sums"], noise=123.4))
    assert_same_on_all_ranks(weights)
    assert np.isfinite(weights).all() and not warnings_logged


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_applied", [True, False])
def test_optimizer_skips_reduction_only_for_distributed_tape_gradients(is_applied):
    weight = tf.Variable([0.0])
    optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(1), op=hvd.Sum)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(weight)
    gradient = hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, weight)
    optimizer.apply_gradients([(5 * gradient if is_applied else [hvd.rank() + 1.0], weight)])
    assert float(weight[0]) == (-10 if is_applied else -3)
