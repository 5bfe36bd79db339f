"""All ranks run the same steps, with distinct random streams and synchronized non-local state."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from sharded_runs import (
    assert_weights_close,
    fit_sharded_reference,
    make_compiled_model,
    make_model,
    make_problem,
)
from tensorflow import keras

import hvd_accum as hvd

MODES = {
    "eager": {"run_eagerly": True},
    "graph": {"jit_compile": False},
    "xla": {"jit_compile": True},
}


def compile_with_sgd(model, data, *args, **kwargs):
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), data.aggregation_frequency)
    model.compile(optimizer, *args, **kwargs)
    return model


class EmaModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.kernel = self.add_weight(shape=(3, 1), initializer="zeros", name="kernel")
        self.ema = self.add_weight(shape=(3, 1), initializer="zeros", name="ema", trainable=False)
        self.center = self.add_weight(shape=(), initializer="zeros", name="center", trainable=False)
        self.tracker = keras.metrics.Mean(name="loss")

    def train_step(self, batch):
        x, y = batch
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(x @ self.kernel - y)) + 0 * self.center
        self.optimizer.apply_gradients([(tape.gradient(loss, self.kernel), self.kernel)])
        decay = tf.where(getattr(self.optimizer, "just_updated", True), 0.5, 1.0)
        self.ema.assign(decay * self.ema + (1 - decay) * self.kernel)
        self.center.assign(tf.reduce_mean(x))  # NaN on an empty batch
        self.tracker.update_state(loss, tf.shape(x)[0])
        return {"loss": self.tracker.result()}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_fit_updates_inside_last_step_with_empty_batch(mode):
    reference, data = EmaModel(), hvd.shard(make_problem(9), 8, 2)
    reference.compile(keras.optimizers.SGD(0.1), run_eagerly=True)
    batches = tf.data.Dataset.from_tensor_slices(make_problem(9)).batch(8)
    expected = reference.fit(batches, epochs=2, verbose=0).history["loss"]
    model, batch_losses = compile_with_sgd(EmaModel(), data, **MODES[mode]), []
    gather_callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: batch_losses.extend(
            hvd.allgather_object(float(logs["loss"]))
        )
    )
    losses = model.fit(data, epochs=2, callbacks=[gather_callback], verbose=0).history["loss"]
    assert_weights_close([model.kernel, model.ema], [reference.kernel, reference.ema])
    np.testing.assert_allclose(losses, expected, 1e-5)
    assert len(batch_losses) == 2 * 2 * 3 and np.isfinite(batch_losses).all()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("mode", "micro_batch_size"), [("xla", 2), ("graph", 4)])
def test_fit_skips_builtin_train_step_on_empty_batches(mode, micro_batch_size, warnings_logged):
    data, model = hvd.shard(make_problem(9), 8, micro_batch_size), make_model()
    flatten = keras.layers.Lambda(lambda x: tf.reshape(x, (tf.shape(x)[0], -1)), output_shape=(3,))
    wrapped = keras.Sequential([keras.Input((3,)), flatten, model])
    wrapped.compile(make_compiled_model(data).optimizer, "mse", **MODES[mode])
    history = wrapped.fit(data, epochs=2, validation_data=data, verbose=0).history
    weights, losses = fit_sharded_reference(9, 8, 2)
    assert_weights_close(model.get_weights(), weights)
    np.testing.assert_allclose(history["loss"], losses, 1e-4)
    x, y = make_problem(9)
    np.testing.assert_allclose(history["val_loss"][-1], np.mean((model(x) - y) ** 2), 1e-4)
    assert not warnings_logged


@pytest.mark.ranks(2)
def test_custom_keras_loop_preserves_statistics_and_saves_at_each_step(shared_path):
    data, layer = hvd.shard(make_problem(9)[0], 8, 2), keras.layers.BatchNormalization()
    layer.build((None, 3))
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), data.aggregation_frequency)
    sizes, updates = [], []
    for x in data:
        previous_mean = layer.moving_mean.numpy()
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(layer(x, training=True) - 1))
        weights = layer.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights), weight=len(x))
        hvd.save_checkpoint(shared_path, layer, optimizer)
        sizes.append(len(x))
        updates.append(bool(optimizer.just_updated))
        assert np.array_equal(layer.moving_mean.numpy(), previous_mean) == (len(x) == 0)
    assert sizes == [2, 2, 1 - hvd.rank()] and updates == [False, True, True]
    assert np.isfinite(layer.get_weights()).all()


@pytest.mark.ranks(2)
def test_evaluate_disables_xla_for_loss_with_collective():
    def compute_loss(y_true, y_pred):
        return tf.reduce_mean(tf.square(hvd.allgather(y_pred) - hvd.allgather(y_true)))

    (x, y), data = make_problem(8), hvd.shard(make_problem(8), 8, 4)
    model = compile_with_sgd(make_model(), data, compute_loss, jit_compile=True)
    loss = model.evaluate(data, verbose=0)
    np.testing.assert_allclose(loss, np.mean((model(x) - y) ** 2), 1e-5)


@pytest.mark.ranks(2)
def test_keras_random_layers_use_distinct_stream_per_rank():
    def sample_dropout_masks():
        keras.utils.set_random_seed(0)
        layers = keras.layers.Dropout(0.5), keras.layers.Dropout(0.5, seed=1)
        return [layer(tf.ones(64), training=True).numpy().tolist() for layer in layers]

    try:
        first, second = hvd.allgather_object(sample_dropout_masks())
        assert all(left != right for left, right in zip(first, second))
        assert sample_dropout_masks() == (second if hvd.rank() else first)
    finally:
        tf.random.set_seed(None)


class QueueModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.kernel = self.add_weight(shape=(3,), initializer="ones", name="kernel")
        self.queue = self.add_weight(shape=(3,), initializer="zeros", name="queue", trainable=False)
        self.local = self.add_weight(shape=(3,), initializer="zeros", name="local", trainable=False)

    def train_step(self, x):
        self.optimizer.apply_gradients([(x[0], self.kernel)])
        self.queue.assign(x[0])
        self.local.assign(x[0])
        return {}


@pytest.mark.ranks(2)
def test_fit_broadcasts_non_trainable_weight_unless_local():
    x = make_problem(2)[0]
    data = hvd.shard(x, 2, 1)
    model = compile_with_sgd(QueueModel(), data, run_eagerly=True)
    model.optimizer.register_local_var(model.local)
    model.fit(data, verbose=0)
    assert_weights_close([model.queue, model.local], [x[0], x[hvd.rank()]])


def build_normalized_model(layer):
    return keras.Sequential([keras.Input((3,)), layer, make_model()])


@pytest.mark.ranks(2)
def test_keras_synchronized_batch_normalization_reduces_over_all_ranks():
    (x, y), data = make_problem(7), hvd.shard(make_problem(7), 6, 3)
    reference = build_normalized_model(keras.layers.BatchNormalization())
    reference.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    reference.fit(x, y, batch_size=6, shuffle=False, verbose=0)
    model = build_normalized_model(keras.layers.BatchNormalization(synchronized=True))
    compile_with_sgd(model, data, "mse", run_eagerly=True).fit(data, verbose=0)
    assert_weights_close(model.get_weights(), reference.get_weights())


@pytest.mark.ranks(1)
@pytest.mark.slow
def test_sync_batch_normalization_model_loads_in_builtin_keras(tmp_path):
    model, path = build_normalized_model(hvd.SyncBatchNormalization()), tmp_path / "model.keras"
    model.layers[0].gamma.assign([1.0, 2.0, 3.0])
    model.save(path)
    assert isinstance(model.layers[0], hvd.SyncBatchNormalization)
    other = build_normalized_model(hvd.SyncBatchNormalization())
    other.load_weights(path)
    assert_weights_close(other.get_weights(), model.get_weights())
    script = f"import keras; assert keras.saving.load_model({str(path)!r}).layers[0].synchronized"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("run_eagerly", [False, True])
def test_regularized_keras_model_accepts_empty_first_batch(run_eagerly):
    def make_regularized_model():
        layer = keras.layers.Dense(1, kernel_initializer="ones", kernel_regularizer="l2")
        return keras.Sequential([keras.Input((3,)), layer])

    x, y = make_problem(3)
    data, model = hvd.shard((x, y), 1, 1), make_regularized_model()
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), data.aggregation_frequency)
    model.compile(optimizer, "mse", run_eagerly=run_eagerly)
    model.fit(data, verbose=0)
    reference = make_regularized_model()
    reference.compile(keras.optimizers.SGD(), "mse")
    reference.fit(x, y, batch_size=1, shuffle=False, verbose=0)
    assert_weights_close(model.get_weights(), reference.get_weights())
    assert model.evaluate(data, verbose=0) == pytest.approx(
        reference.evaluate(x, y, verbose=0), 1e-4
    )
