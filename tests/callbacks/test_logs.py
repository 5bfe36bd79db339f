"""The merged logs equal those of a single process that ran every rank's data."""

import numpy as np
import pytest
import tensorflow as tf
from oracle import (
    DEFAULT_FAMILY,
    KERAS_VERSIONS,
    assert_same_on_all_ranks,
    get_keras,
    needs_keras_3,
)

import hvd_accum as hvd
from hvd_accum.callbacks import AccumulationCallback

pytestmark = pytest.mark.ranks(2)
parametrize_keras = pytest.mark.parametrize(
    "keras", [*map(get_keras, KERAS_VERSIONS)], ids=KERAS_VERSIONS
)
X = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
Y = (X + np.random.default_rng(1).normal(size=X.shape) > 0).astype("float32")
BATCH_ARGUMENTS = {"batch_size": 4, "verbose": 0}


def get_local_slice(boundary=16):
    return slice(boundary, None) if hvd.rank() else slice(boundary)


def compile_model(keras, model, is_distributed, **arguments):
    """Compile `model` with fixed weights, so that training logs are comparable too."""
    model(X)
    for weight in model.trainable_weights:
        weight.assign(np.sin(np.arange(np.prod(weight.shape))).reshape(weight.shape))
    optimizer = keras.optimizers.SGD(0.0)
    model.compile(
        hvd.DistributedOptimizer(optimizer, 2) if is_distributed else optimizer, **arguments
    )
    return model


def assert_logs_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 1e-5, err_msg=name)
    assert_same_on_all_ranks([np.asarray(actual[name]) for name in sorted(actual)])


@parametrize_keras
@pytest.mark.slow
def test_multi_output_and_per_class_logs_are_exact_on_uneven_shards(keras):
    def build_model(is_distributed):
        inputs, metrics = keras.Input((3,)), keras.metrics
        heads = [keras.layers.Dense(3, "sigmoid", name=name)(inputs) for name in "ab"]
        first_metrics = [metrics.AUC(name="auc"), metrics.F1Score(threshold=0.5, name="f1")]
        second_metrics = [
            metrics.RootMeanSquaredError(),
            metrics.BinaryIoU(name="iou"),
            metrics.R2Score(),
        ]
        arguments = {
            "loss": ["binary_crossentropy", "mse"],
            "metrics": [first_metrics, second_metrics],
        }
        return compile_model(keras, keras.Model(inputs, heads), is_distributed, **arguments)

    def collect_logs(model, rows, *callbacks):
        data = X[rows], (Y[rows], 1 - Y[rows])
        arguments = {"callbacks": list(callbacks), **BATCH_ARGUMENTS}
        history = model.fit(*data, epochs=2, validation_data=data, shuffle=False, **arguments)
        return history.history, model.evaluate(*data, return_dict=True, **arguments)

    for pair in zip(
        collect_logs(build_model(True), get_local_slice(), AccumulationCallback()),
        collect_logs(build_model(False), slice(24)),
    ):
        assert_logs_close(*pair)


@needs_keras_3  # Keras 2 rejects empty data
def test_rank_without_data_receives_merged_logs():
    def build_model(is_distributed):
        model = keras.Sequential([keras.layers.Dense(3)])
        return compile_model(keras, model, is_distributed, loss="huber", metrics=["mse", "mae"])

    keras, arguments = (
        get_keras(DEFAULT_FAMILY),
        {"callbacks": [AccumulationCallback()], "verbose": 0},
    )
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(4)
    model, reference = build_model(True), build_model(False)
    results = model.evaluate(data.take(6 * hvd.rank()), **arguments)
    np.testing.assert_allclose(results, reference.evaluate(data, verbose=0), 1e-5)
    actual = model.fit(
        data.take(6 * hvd.rank()), validation_data=None if hvd.rank() else data, **arguments
    )
    assert_logs_close(actual.history, reference.fit(data, validation_data=data, verbose=0).history)


@parametrize_keras
def test_custom_step_sums_additive_metrics_and_averages_others(keras, warnings_logged):
    class Total(keras.metrics.Metric):
        def __init__(self, name):
            super().__init__(name=name)
            self.value = self.add_weight(name="value", initializer="zeros")
            self.unit = self.add_weight(name="unit", initializer="ones")

        def reset_state(self):
            self.value.assign(0.0)

        def update_state(self, values):
            self.value.assign(self.value + tf.reduce_sum(values))

        def result(self):
            return self.value * self.unit

    class Maximum(Total):
        def update_state(self, values):
            self.value.assign(tf.maximum(self.value, tf.reduce_max(values)))

    class RunningMean(Total):
        def update_state(self, values):
            self.value.assign_add(tf.reduce_mean(values) - self.value)

    class CustomStepModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(3)
            self.trackers = [Total("total"), Maximum("largest"), RunningMean("running")]

        def call(self, x):
            return self.dense(x)

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self(data[0]) - data[1]))
            weights = self.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
            for tracker in self.trackers:
                tracker.update_state(data[0])
            total, largest, running = (tracker.result() for tracker in self.trackers)
            return {"renamed": total, "largest": largest, "running": running, "raw": data[0][0, 0]}

    model = compile_model(keras, CustomStepModel(), True)
    arguments = {
        "epochs": 2,
        "shuffle": False,
        "callbacks": [AccumulationCallback()],
        **BATCH_ARGUMENTS,
    }
    history = model.fit(X[get_local_slice(18)], Y[get_local_slice(18)], **arguments).history
    by_rank = {
        "largest": (X[:18].max(), X[18:].max()),
        "running": (X[16:18].mean(), X[22:].mean()),
        "raw": (X[16, 0], X[22, 0]),
    }
    expected = {name: [np.average(pair, weights=(18, 6))] * 2 for name, pair in by_rank.items()}
    assert_logs_close(history, {"renamed": [X.sum()] * 2, **expected})
    warned_names = [[name for name in history if repr(name) in line] for line in warnings_logged]
    assert list(map(sorted, warned_names)) == ([sorted(by_rank)] if hvd.rank() == 0 else [])
