"""Tests that `micro_batch_size="auto"` recovers from failed allocations with an exact result."""

import contextlib
import logging
import sys

import numpy as np
import pytest
import tensorflow as tf
from jobs import SCRIPTS, launch_job
from sharded_runs import assert_weights_close, make_problem, make_scheduled_adam
from tensorflow import keras

import hvd_accum as hvd


class MemoryLimit:
    """Requests 256 TB for a batch of more than `row_count` rows, so the allocator really fails."""

    def __init__(self, row_count):
        self.row_count = tf.Variable(row_count, dtype=tf.int64)

    def allocate(self, tensor):
        is_too_large = tf.shape(tensor, tf.int64)[0] > self.row_count
        block = tf.fill([tf.cast(is_too_large, tf.int64) * 2**46 + 1], 0.0)
        return tensor + tf.cast(tf.reduce_sum(block), tensor.dtype)


class LimitedLayer(keras.layers.Layer):
    """Fails late in the backward pass, after the metrics and the other gradients are added."""

    def __init__(self, limit):
        super().__init__()
        self.allocate = limit.allocate

    def compute_output_shape(self, shape):
        return shape

    def call(self, inputs, training=False):
        if not training:
            return self.allocate(inputs)
        return tf.custom_gradient(lambda x: (tf.identity(x), self.allocate))(inputs)


class RowCounter(keras.layers.Layer):
    def build(self, shape):
        self.count = self.add_weight(name="count", shape=(), initializer="zeros", trainable=False)

    def call(self, inputs, training=False):
        if training:
            self.count.assign_add(tf.cast(tf.shape(inputs)[0], tf.float32))
        return inputs


def make_model(limit, *layers, model_class=keras.Model):
    outputs = inputs = keras.Input((3,))
    for layer in keras.layers.Dense(4, "tanh"), LimitedLayer(limit), *layers, keras.layers.Dense(1):
        outputs = layer(outputs)
    model, random = model_class(inputs, outputs), np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(random.normal(0, 0.5, weight.shape).astype("float32"))
    return model


def compile_model(model, data, options=(), **arguments):
    optimizer = hvd.DistributedOptimizer(
        make_scheduled_adam(), data.aggregation_frequency, **dict(options)
    )
    model.compile(optimizer, "mse", metrics=["mae"], **{"jit_compile": False} | arguments)
    return model


def fit_reference(x, y, batch_size, epochs):
    model = make_model(MemoryLimit(1000))
    model.compile(make_scheduled_adam(), "mse", metrics=["mae"], jit_compile=False)
    history = model.fit(x, y, batch_size, epochs, validation_data=(x, y), shuffle=False, verbose=0)
    return model, history.history


@contextlib.contextmanager
def capture_size_messages():
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("hvd_accum").addHandler(handler)
    yield messages
    logging.getLogger("hvd_accum").removeHandler(handler)
    messages[:] = [message for message in messages if '"auto"' in message]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("run_eagerly", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_auto_size_matches_keras_after_failures_on_unequal_ranks(run_eagerly):
    # The last batch has one example, so rank 1 has none.
    (x, y), limit = make_problem(65), MemoryLimit([9, 16][hvd.rank()])
    data = hvd.shard((x, y), 32, "auto")
    model = compile_model(make_model(limit), data, run_eagerly=run_eagerly)

    def lower_limit(batch, logs):
        if batch == 1 and hvd.rank() == 1:
            limit.row_count.assign(3)

    callback = keras.callbacks.LambdaCallback(on_train_batch_begin=lower_limit)
    validation_data = hvd.shard((x, y), 64, "auto")
    with capture_size_messages() as messages:
        history = model.fit(
            data, epochs=2, validation_data=validation_data, callbacks=[callback], verbose=0
        ).history

    reference, expected_history = fit_reference(x, y, 32, 2)
    assert_weights_close(model.get_weights(), reference.get_weights())
    for name in "mae", "val_mae", "loss", "val_loss":
        np.testing.assert_allclose(history[name], expected_history[name], rtol=1e-4)
    assert int(model.optimizer.iterations) == 6
    assert (
        f"rank {hvd.rank()} trains on micro-batches of {[8, 2][hvd.rank()]} examples" in messages[0]
    )
    predictions = model.predict(hvd.shard(x, 65, "auto"), verbose=0)
    np.testing.assert_allclose(predictions, reference.predict(x, verbose=0), atol=1e-4)


@pytest.mark.ranks(1)
def test_auto_size_restores_statistics_and_seeds_of_keras_layers():
    def fit_model(micro_batch_size, row_count):
        keras.utils.set_random_seed(0)
        layers = keras.layers.BatchNormalization(), RowCounter()
        if hasattr(keras, "ops"):  # Keras 2's dropout has no seed variable
            layers += (keras.layers.Dropout(0.5, seed=1),)
        data = hvd.shard(make_problem(32), 16, micro_batch_size)
        model = compile_model(make_model(MemoryLimit(row_count), *layers), data)
        model.fit(data, verbose=0)
        assert float(layers[1].count.numpy()) == 32
        return model.get_weights()

    try:
        assert_weights_close(fit_model("auto", 5), fit_model(4, 1000))
    finally:
        tf.random.set_seed(None)


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_auto_size_runs_step_that_reads_update():
    class LoggingModel(keras.Model):
        def train_step(self, data):
            return super().train_step(data) | {"norm": tf.norm(self.trainable_weights[0])}

    x, y = make_problem(40)
    data, limit = hvd.shard((x, y), 20, "auto"), MemoryLimit(3 + 2 * hvd.rank())
    model = compile_model(make_model(limit, model_class=LoggingModel), data)
    model.fit(data, epochs=2, verbose=0)
    assert_weights_close(model.get_weights(), fit_reference(x, y, 20, 2)[0].get_weights())


@pytest.mark.ranks(2)
@pytest.mark.slow
@pytest.mark.parametrize("option", ["shard_update", "use_locking", "skip_nonfinite"])
def test_auto_size_supports_optimizer_options(option):
    x, y = make_problem(40)
    data, limit = hvd.shard((x, y), 20, "auto"), MemoryLimit(3 + 2 * hvd.rank())
    model = compile_model(make_model(limit), data, {option: True})
    model.fit(data, epochs=2, verbose=0)
    assert_weights_close(model.get_weights(), fit_reference(x, y, 20, 2)[0].get_weights())


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_backup_keeps_auto_size(shared_path):
    x, y = make_problem(64)

    def fit_model(row_count, *callbacks):
        data = hvd.shard((x, y), 16, "auto")
        model = compile_model(make_model(MemoryLimit(row_count)), data)
        backup = hvd.callbacks.BackupAndRestore(shared_path, save_freq=1)
        model.fit(data, callbacks=[backup, *callbacks], verbose=0)
        return model

    with pytest.raises(ZeroDivisionError):
        fit_model(2, keras.callbacks.LambdaCallback(on_train_batch_end=lambda i, logs: 1 / (2 - i)))
    with capture_size_messages() as messages:
        model = fit_model(1000)
    assert len(messages) == 1 and "micro-batches of 2 examples" in messages[0]
    assert_weights_close(model.get_weights(), fit_reference(x, y, 16, 1)[0].get_weights())


@pytest.mark.ranks(1)
def test_auto_size_rejects_unsupported_programs():
    class CommunicatingModel(keras.Model):
        def train_step(self, data):
            return {"loss": hvd.allreduce(super().train_step(data)["loss"])}

    data = hvd.shard(make_problem(8), 4, "auto")
    with pytest.raises(tf.errors.ResourceExhaustedError, match="micro-batch size of 1"):
        compile_model(make_model(MemoryLimit(0)), data).fit(data, verbose=0)
    data = hvd.shard(make_problem(8), 4, "auto")
    model = compile_model(make_model(MemoryLimit(9), model_class=CommunicatingModel), data)
    with pytest.raises(ValueError, match="a step that does not communicate"):
        model.fit(data, verbose=0)
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(), 2), "mse")
    with pytest.raises(ValueError, match="requires aggregation_frequency=data"):
        model.fit(data, verbose=0)
    with pytest.raises(ValueError, match="\"auto\" or None; got 'Auto'"):
        hvd.shard(make_problem(8), 4, "Auto")


@pytest.mark.ranks(1)
def test_auto_size_splits_ragged_sparse_and_constant_inputs():
    class SummingModel(keras.Model):
        def test_step(self, data):
            ragged, sparse, factor = data
            rows = tf.reduce_sum(ragged, 1) * tf.sparse.reduce_sum(sparse, 1)
            total.assign_add(factor * tf.reduce_sum(limit.allocate(rows)))
            return {}

    total, limit = tf.Variable(0.0), MemoryLimit(3)
    ragged = tf.ragged.constant([[1.0] * count for count in range(7)])
    sparse = tf.sparse.from_dense(np.diag(np.arange(7, dtype="float32")))
    data = hvd.shard((ragged, sparse), 7, "auto").map(lambda a, b: (a, b, tf.constant(2.0)))
    model = SummingModel()
    model.compile(jit_compile=False)
    model.evaluate(data, verbose=0)
    assert float(total) == 2 * sum(count**2 for count in range(7))


@pytest.mark.slow
def test_auto_size_recovers_under_xla_with_exhausted_allocator():
    job = launch_job(2, [sys.executable, SCRIPTS / "train_under_memory_limit.py"])
    assert job.status == 0, job.output
