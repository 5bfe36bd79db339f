"""A training problem for `hvd.shard`, and its single-process Keras reference."""

import contextlib

import numpy as np
import pytest
from tensorflow import keras

import hvd_accum as hvd
from hvd_accum.runtime import context, preemption


def make_problem(example_count):
    random = np.random.default_rng(example_count)
    x = random.normal(size=(example_count, 3)).astype("float32")
    return x, np.sin(x @ np.float32([[1], [2], [3]])) + 1


def make_model(seed=0):
    layers = [keras.Input((3,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    random = np.random.default_rng(seed)
    model.set_weights([random.normal(0, 0.5, w.shape) for w in model.get_weights()])
    return model


def make_scheduled_adam():
    return keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(0.03, 5, 0.7))


def make_compiled_model(data, process_set=None, options=(), **compile_arguments):
    model = make_model(seed=hvd.rank())
    optimizer = hvd.DistributedOptimizer(
        make_scheduled_adam(), data.aggregation_frequency, process_set=process_set, **dict(options)
    )
    model.compile(optimizer, "mse", metrics=["mae"], **compile_arguments)
    return model


def get_epoch_order(example_count, epoch, seed):
    """Return the order of the examples that the manual documents for `hvd.shard`."""
    if seed is None:
        return np.arange(example_count)
    return np.random.RandomState([seed, epoch]).permutation(example_count)


def fit_sharded_reference(example_count, batch_size, epochs, seed=None, orders=None):
    """Train in one process on full batches, and return the weights and each epoch's loss."""
    (x, y), model, losses = make_problem(example_count), make_model(), []
    model.compile(make_scheduled_adam(), "mse", jit_compile=False)
    for order in orders or [get_epoch_order(example_count, epoch, seed) for epoch in range(epochs)]:
        history = model.fit(x[order], y[order], batch_size=batch_size, shuffle=False, verbose=0)
        losses += history.history["loss"]
    return model.get_weights(), losses


def assert_weights_close(actual, expected):
    for actual_weight, expected_weight in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_weight, expected_weight, atol=2e-5)


def run_success_callbacks():
    """Run the callbacks for a successful exit now, as this job continues with other tests."""
    hvd.barrier()
    while context._success_callbacks:
        context._success_callbacks.pop()()
    hvd.barrier()


@contextlib.contextmanager
def simulate_preemption_exit():
    """Suppress a preemption exit and reset its flags, so that the rank can run further tests."""
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(SystemExit):
        patch.delenv("HVD_ACCUM_LISTENER_FILE")
        patch.setattr(preemption, "is_signal_received", False)
        patch.setattr(preemption, "is_confirmed", False)
        patch.setattr("hvd_accum.compat.exits.expected_statuses", {0})
        yield
