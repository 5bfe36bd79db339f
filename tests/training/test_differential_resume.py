"""Scripts with two `fit` calls match builtin Keras when interrupted and resumed at any size.

HVD_ACCUM_TEST_SEEDS=100:200 runs that range of seeds instead of the default one.
"""

import itertools
import random
import signal
import sys

import numpy as np
import pytest
import tensorflow as tf
from jobs import get_seeds
from sharded_runs import make_model, make_problem, simulate_preemption_exit
from tensorflow import keras

import hvd_accum as hvd
from hvd_accum.callbacks import backup_series

SOURCES = [
    lambda arrays: arrays,
    lambda arrays: tf.data.Dataset.from_tensor_slices(arrays).map(lambda x, y: (x, y)),
    lambda arrays: tf.data.Dataset.from_tensor_slices(arrays).filter(lambda x, y: True),
]
OPTIMIZERS = [
    lambda learning_rate: keras.optimizers.Adam(learning_rate),
    lambda learning_rate: keras.optimizers.SGD(learning_rate, momentum=0.5),
    lambda learning_rate: keras.mixed_precision.LossScaleOptimizer(
        keras.optimizers.Nadam(learning_rate)
    ),
]


class CustomModel(keras.Model):
    def __init__(self, reduce_loss):
        super().__init__()
        self.network, self.reduce_loss = make_model(), reduce_loss

    def call(self, x):
        return self.network(x)

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = 0.1 * self.reduce_loss(tf.square(self(batch[0]) - batch[1]))
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return {"error": loss}


def run_script(seed, fit_phase):
    """Train the model of `seed` in two phases, and return its weights.

    `fit_phase(model, optimizer, arrays, batch_size, make_source)` runs one phase.
    """
    rng = random.Random(seed)
    reduce_loss = [None, tf.reduce_mean, tf.reduce_sum][seed % 3]
    model = CustomModel(reduce_loss) if reduce_loss else make_model()
    model(np.zeros((1, 3), "float32"))
    for learning_rate in 0.05, 0.01:
        x, y = make_problem(rng.randint(7, 20))
        create_optimizer = OPTIMIZERS[rng.randrange(2) if reduce_loss else 2]
        if not reduce_loss:
            y[rng.randrange(len(y))] = np.inf  # one update of each epoch overflows
        fit_phase(
            model, create_optimizer(learning_rate), (x, y), rng.randint(3, 8), rng.choice(SOURCES)
        )
    return model.get_weights()


def fit_reference(model, optimizer, arrays, batch_size, make_source):
    model.compile(optimizer, "mse", run_eagerly=True)
    model.fit(*arrays, batch_size=batch_size, epochs=2, shuffle=False, verbose=0)


def run_attempt(seed, directory, process_set, stop_step, rng):
    """Run the script until `stop_step`, where all ranks crash or the last rank gets SIGTERM."""
    step_counter, micro_batch_size = itertools.count(1), rng.randint(1, 3)
    steps_per_execution, save_freq = rng.choice([1, 1, 2]), rng.choice(["epoch", 1, 3])

    def interrupt_training(batch, logs):
        if next(step_counter) == stop_step:
            if stop_step % 2:
                sys.exit("simulated crash")
            if hvd.rank() == process_set.size() - 1:
                signal.raise_signal(signal.SIGTERM)

    def fit_phase(model, optimizer, arrays, batch_size, make_source):
        data = hvd.shard(make_source(arrays), batch_size, micro_batch_size, process_set=process_set)
        k = data.aggregation_frequency
        optimizer = hvd.DistributedOptimizer(optimizer, k, process_set=process_set)
        model.compile(
            optimizer,
            "mse",
            steps_per_execution=steps_per_execution,
            run_eagerly=steps_per_execution == 1,
        )
        callbacks = [
            hvd.callbacks.BackupAndRestore(directory, save_freq),
            keras.callbacks.LambdaCallback(on_train_batch_end=interrupt_training),
        ]
        model.fit(data, epochs=2, callbacks=callbacks, verbose=0)

    backup_series.get_series.cache_clear()  # as in a new process
    with simulate_preemption_exit():
        return run_script(seed, fit_phase)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("seed", get_seeds(3))
@pytest.mark.slow
def test_resumed_fit_calls_match_reference(seed, shared_path):
    rng = random.Random(-seed - 1)
    for stop_step in rng.randint(1, 12), rng.randint(1, 12), None:
        size, attempt_rng = rng.randint(1, 3), random.Random(rng.random())
        process_set = hvd.add_process_set(list(range(size))) if size < 3 else hvd.global_process_set
        if hvd.rank() < size:
            weights = run_attempt(seed, shared_path, process_set, stop_step, attempt_rng)
        hvd.barrier()
        if size < 3:
            hvd.remove_process_set(process_set)
    if hvd.rank() == 0:
        for actual, expected in zip(weights, run_script(seed, fit_reference), strict=True):
            np.testing.assert_allclose(actual, expected, atol=5e-5)
