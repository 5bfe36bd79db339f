"""Loss scaling: an overflow on any rank skips the update on all, and the scales stay equal."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from models import fit_reference, make_dataset, make_examples, make_global_batches, make_regressor
from oracle import (
    KERAS_FAMILIES,
    KERAS_VERSIONS,
    Net,
    assert_matches_reference,
    get_keras,
    get_tf_variable,
    make_batch,
    make_global_batch,
    make_momentum,
    make_step_function,
    merge_duplicate_rows,
    needs_keras_3,
)

import hvd_accum as hvd


@contextlib.contextmanager
def use_dtype_policy(family, name):
    get_keras(family).mixed_precision.set_global_policy(name)
    try:
        yield
    finally:
        get_keras(family).mixed_precision.set_global_policy("float32")


def make_loss_scaler(family, optimizer):
    return get_keras(family).mixed_precision.LossScaleOptimizer(optimizer, initial_scale=64.0)


def get_loss_scale(optimizer):
    return float(
        optimizer.dynamic_scale if hasattr(optimizer, "scale_loss") else optimizer.loss_scale
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "order", "jit"),
    [
        *((f, order, False) for f in KERAS_FAMILIES for order in ("inside", "outside", "compile")),
        (KERAS_VERSIONS[0], "compile", True),
    ],
)
@pytest.mark.slow
def test_overflow_on_one_rank_skips_update_at_any_window_position(family, order, jit):
    """Windows 1, 2 and 3 overflow at their first, second and third micro-step."""
    data = [[make_examples(rank, step) for step in range(15)] for rank in range(2)]
    data = [[(x, y / 10) for x, y in shard] for shard in data]
    for step in (3, 7, 11):
        data[1][step][1][0] = 1e8
    with use_dtype_policy(family, "mixed_float16"):
        model, reference_model = make_regressor(family), make_regressor(family)
        distributed_optimizer = hvd.DistributedOptimizer(make_momentum(family), 3)
        optimizer = {
            "inside": lambda: hvd.DistributedOptimizer(
                make_loss_scaler(family, make_momentum(family)), 3
            ),
            "outside": lambda: make_loss_scaler(family, distributed_optimizer),
            "compile": lambda: distributed_optimizer,
        }[order]()
        for regressor in (
            model,
            reference_model,
        ):  # small enough not to overflow at the default scale
            regressor.layers[-1].kernel.assign(regressor.layers[-1].kernel / 10)
        model.compile(optimizer, "mse", jit_compile=jit)
        callbacks = [hvd.callbacks.AccumulationCallback()]
        model.fit(make_dataset(data[hvd.rank()]), callbacks=callbacks, verbose=0)
        reference_optimizer = (
            make_momentum(family)
            if order == "compile"
            else make_loss_scaler(family, make_momentum(family))
        )
        fit_reference(reference_model, reference_optimizer, make_global_batches(data, 3))
    assert_matches_reference(model.weights, reference_model.weights, 1e-3)
    assert get_loss_scale(model.optimizer) == get_loss_scale(reference_model.optimizer)
    assert get_loss_scale(model.optimizer) == (2**15 if order == "compile" else 64) / 8
    assert (optimizer.stats()["updates"], optimizer.stats()["skipped"]) == (2, 3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", KERAS_VERSIONS)
def test_mixed_bfloat16_matches_reference(family):
    data = [[make_examples(rank, step) for step in range(4)] for rank in range(2)]
    with use_dtype_policy(family, "mixed_bfloat16"):
        model = make_regressor(family)
        model.compile(hvd.DistributedOptimizer(make_momentum(family), 2), "mse")
        model.fit(make_dataset(data[hvd.rank()]), verbose=0)
        reference_model = fit_reference(
            make_regressor(family), make_momentum(family), make_global_batches(data, 2)
        )
    assert_matches_reference(model.weights, reference_model.weights, 3e-3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", KERAS_FAMILIES)
def test_transform_receives_unscaled_gradients_and_preserves_overflow(family):
    def clip_gradients(pairs):
        return [(tf.clip_by_value(tf.convert_to_tensor(g), -0.1, 0.1), v) for g, v in pairs]

    net = Net(family)
    optimizer = hvd.DistributedOptimizer(
        make_loss_scaler(family, make_momentum(family)), 2, transform=clip_gradients
    )
    for step in range(4):
        pairs = net.compute_gradients(
            make_batch(hvd.rank(), step), 64.0 if family == "keras3" else 1.0
        )
        if (hvd.rank(), step) == (1, 2):
            pairs[2] = (tf.fill([5], np.inf), pairs[2][1])
        optimizer.apply_gradients(pairs)
    expected = Net(family)
    make_momentum(family).apply_gradients(
        clip_gradients(merge_duplicate_rows(expected.compute_gradients(make_global_batch([0, 1]))))
    )
    assert_matches_reference(list(map(get_tf_variable, net.variables)), expected.variables)
    assert get_loss_scale(optimizer) == 32


@needs_keras_3
@pytest.mark.ranks(1)
@pytest.mark.parametrize("interface", ["function", "xla", "train_on_batch", "fit"])
def test_unbuilt_loss_scaler_uses_dynamic_scale(interface):
    """The default scale overflows here, so training starts only once the scale has decreased."""
    keras = get_keras("keras3")
    x, y = np.ones((12, 1), "float32"), np.full((12, 1), 4, "float32")

    def train_model(optimizer, interface):
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((1,)), layer])
        model.compile(optimizer, "mse")

        def run_step(x, y):
            with tf.GradientTape() as tape:
                error = tf.cast(model(x), tf.float32) - y
                loss = model.optimizer.scale_loss(tf.reduce_mean(tf.square(error)))
            model.optimizer.apply_gradients(zip(tape.gradient(loss, model.weights), model.weights))

        if interface == "fit":
            model.fit(x, y, batch_size=1, verbose=0)
            return model
        step = (
            model.train_on_batch
            if "batch" in interface
            else make_step_function(interface, run_step)
        )
        for _ in x:
            step(x[:1], y[:1])
        return model

    with use_dtype_policy("keras3", "mixed_float16"):
        model = train_model(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), 1), interface)
        expected = train_model(keras.optimizers.SGD(0.1), "eager")
    assert expected.get_weights()[0] > 3
    assert_matches_reference(model.weights, expected.weights, 3e-3)
    assert get_loss_scale(model.optimizer) == get_loss_scale(expected.optimizer) < 2**15
