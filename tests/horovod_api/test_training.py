"""Tests of Horovod's tape, optimizer signatures, layer and callbacks on real ranks."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from models import make_dataset
from oracle import (
    DEFAULT_FAMILY,
    KERAS_FAMILIES,
    Net,
    assert_close,
    assert_matches_reference,
    concatenate_batches,
    get_keras,
    get_optimizer_module,
    make_batch,
    make_global_batch,
    make_momentum,
    make_step_function,
)
from parity import problem

import hvd_accum
import hvd_accum.keras
import hvd_accum.tensorflow as hvd
import hvd_accum.tensorflow.keras as hvd_keras
from hvd_accum.tensorflow.keras.callbacks import (
    AccumulationCallback,
    BestModelCheckpoint,
    LearningRateScheduleCallback,
    LearningRateWarmupCallback,
)

keras = tf.keras
HOROVOD_MODULES = [hvd, hvd_keras, hvd_accum.keras]
FIT_OPTIONS = {"batch_size": 4, "shuffle": False, "verbose": 0}


def convert_to_dense(gradients):
    return [tf.convert_to_tensor(gradient) for gradient in gradients]


def compute_reference_gradients(data):
    return convert_to_dense(gradient for gradient, _ in Net().compute_gradients(data))


def test_package_import_does_not_load_tensorflow():
    check = "import sys, hvd_accum; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], timeout=60).returncode == 0


def test_all_import_paths_export_extensions():
    for path in [*HOROVOD_MODULES, hvd_accum]:
        assert path.callbacks.AccumulationCallback is AccumulationCallback
        assert path.save_checkpoint is hvd_accum.save_checkpoint
        assert path.compiled_step is hvd_accum.compiled_step
    assert hvd_accum.DistributedGradientTape is hvd.DistributedGradientTape


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize(
    "settings", [{}, {"sparse_as_dense": True, "op": hvd.Sum, "scale_local_gradients": False}]
)
def test_tape_reduces_global_gradients_and_scales_local_gradients(mode, settings):
    net, unused = Net(), tf.Variable(1.0)
    head = net.variables[-1]

    def compute_gradients(data):
        with tf.GradientTape() as tape:
            loss = net.compute_loss(*data)
        tape = hvd.DistributedGradientTape(tape, **settings)
        tape.register_local_source(head)
        local, shared = tape.get_local_and_global_gradients(loss, [*net.variables, unused])
        assert local[0][0] is head
        assert shared.pop()[1] is None
        assert isinstance(shared[0][1], tf.IndexedSlices) == (not settings)
        return convert_to_dense(gradient for _, gradient in shared + local)

    *shared, local = make_step_function(mode, compute_gradients)(make_batch(hvd.rank(), 0))
    factor = 2 if settings else 1
    assert_matches_reference(
        shared,
        [
            factor * gradient
            for gradient in compute_reference_gradients(make_global_batch([0]))[:-1]
        ],
    )
    assert_close([local], [compute_reference_gradients(make_batch(hvd.rank(), 0))[-1] * factor / 2])


@pytest.mark.ranks(2)
def test_distributed_tape_preserves_gradient_tape_behavior():
    x, y, scale = tf.Variable(2.0), tf.Variable(3.0), hvd.rank() + 1.0
    with tf.GradientTape(persistent=True) as wrapped_tape:
        tape = hvd.DistributedGradientTape(wrapped_tape)
        with tape.stop_recording():
            ignored = x * y
        loss, asymmetric_loss = x * x * scale + ignored, [x, y][hvd.rank()] * 1
    assert tape.gradient(loss, {"x": x, "y": [y]}) == {"x": 6, "y": [None]}
    assert tape.gradient(loss, y, unconnected_gradients="zero") == 0
    assert tape.jacobian(loss, x, experimental_use_pfor=False) == 4 * scale
    with pytest.raises(tf.errors.FailedPreconditionError, match="without those of sources"):
        tape.gradient(asymmetric_loss, [x, y])


@pytest.mark.ranks(2)
def test_partial_tape_and_optimizer_do_not_reduce_local_layers():
    def build_layers_and_loss():
        layers = [
            keras.layers.Dense(1, use_bias=False, kernel_initializer="ones") for _ in range(2)
        ]
        with pytest.raises(ValueError, match="Build it first"):
            hvd.PartialDistributedGradientTape(tf.GradientTape(), local_layers=layers)
        with tf.GradientTape() as tape:
            loss = layers[1](layers[0](tf.fill((1, 1), 2.0 + 4 * hvd.rank())))
        return layers[0], [layer.kernel for layer in layers], tape, loss

    expected = np.reshape([1 + 2 * hvd.rank(), 4], (2, 1, 1))
    local, kernels, tape, loss = build_layers_and_loss()
    tape = hvd.PartialDistributedGradientTape(tape, local_layers=local)
    assert_close(tape.gradient(loss, kernels), expected)
    local, kernels, tape, loss = build_layers_and_loss()
    sgd = keras.optimizers.SGD(1.0)
    optimizer = hvd_accum.keras.PartialDistributedOptimizer(sgd, local_layers=[local])
    optimizer.apply_gradients(zip(tape.gradient(loss, kernels), kernels))
    assert_close(kernels, 1 - expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("path", HOROVOD_MODULES, ids=lambda path: path.__name__)
def test_all_import_paths_accept_both_frequency_arguments(path):
    def measure_weight_change(**settings):
        weight = Net().variables[2]
        start = weight.numpy()
        optimizer = path.DistributedOptimizer(keras.optimizers.SGD(1.0), **settings)
        for step in range(2):
            optimizer.apply_gradients([(tf.fill([5], 1.0 + 2 * hvd.rank() + 4 * step), weight)])
        return round(float((start - weight.numpy()).mean()), 4)

    assert measure_weight_change() == measure_weight_change(backward_passes_per_step=2) == 8
    assert measure_weight_change(backward_passes_per_step=2, average_aggregated_gradients=True) == 4
    assert measure_weight_change(aggregation_frequency=2) == 4
    assert measure_weight_change(aggregation_frequency=2, average=False) == 8
    assert measure_weight_change(op=path.Sum) == 16
    with pytest.raises(ValueError, match="not both"):
        measure_weight_change(aggregation_frequency=2, backward_passes_per_step=1)
    with pytest.raises(TypeError, match="agregation_frequency"):
        measure_weight_change(agregation_frequency=2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("path", HOROVOD_MODULES[1:], ids=lambda path: path.__name__)
def test_keras_module_collectives_return_values(path):
    def run_collectives():
        x = [1.0 + hvd.rank(), 5.0]
        reduced = [path.allreduce(x), path.allreduce(x, "sum", False, 2.0), path.reducescatter(x)]
        return [*reduced, path.allgather(x), path.broadcast(x, 1)]

    expected = [[1.5, 5], [6, 20], [[1.5], [5]][hvd.rank()], [1, 5, 2, 5], [2, 5]]
    assert_close(run_collectives(), expected)
    with tf.Graph().as_default(), tf.compat.v1.Session():
        assert_close(run_collectives(), expected)
        variable = tf.compat.v1.Variable(hvd.rank())
        variable.initializer.run()
        path.broadcast_global_variables(1)
        assert variable.eval() == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize("rows", [(3, 1), (4, 0)])
def test_sync_batch_norm_matches_builtin_layer_on_global_batch(mode, rows):
    random = np.random.default_rng(0)
    x, output_weights = random.normal(30, 1, (4, 3, 2)).astype("f4"), random.normal(size=(4, 3, 2))
    mask = random.random((4, 3)) < 0.7 if rows[1] else None
    local_rows = slice(rows[0], None) if hvd.rank() else slice(rows[0])

    def run_layer(layer, part):
        inputs = tf.constant(x[part])
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = layer(
                inputs, training=True, mask=None if mask is None else tf.constant(mask[part])
            )
            loss = tf.reduce_sum(outputs * output_weights[part].astype("f4"))
        return outputs, tape.gradient(loss, inputs)

    synchronized, reference = hvd.SyncBatchNormalization(), keras.layers.BatchNormalization()
    synchronized.build(x.shape)
    actual = make_step_function(mode, lambda: run_layer(synchronized, local_rows))()
    assert_close(actual, [result[local_rows] for result in run_layer(reference, slice(None))], 1e-4)
    assert_matches_reference(synchronized.weights, reference.weights)


@pytest.mark.ranks(2)
def test_sync_batch_norm_ignores_joined_rank():
    if hvd.rank() == 1:
        x, results = tf.constant(problem.make_batch(0, 0)[0]), []
        for layer in (hvd.SyncBatchNormalization(), keras.layers.BatchNormalization()):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = layer(x, training=True)
            results.append([y, tape.gradient(y, x, tf.sin(x)), *layer.weights])
        assert_close(*results)
    assert hvd.join() == 1


@pytest.mark.ranks(2)
def test_sync_batch_norm_matches_reference_in_fit_with_uneven_shards():
    def fit_model(normalization, optimizer, batches, callbacks):
        layers = [keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")]
        model = keras.Sequential([*layers, normalization()])
        model.compile(optimizer, "mse")
        model.fit(make_dataset(batches), callbacks=callbacks, verbose=0)
        return model.trainable_weights

    first, second, third = (
        problem.make_batch(*batch_key) for batch_key in [(0, 0), (1, 0), (1, 1)]
    )
    shard, callback = (
        [second, third] if hvd.rank() else [first],
        hvd_keras.callbacks.AccumulationCallback,
    )
    optimizer = hvd_keras.DistributedOptimizer(keras.optimizers.SGD(0.1))
    global_batches = [concatenate_batches([first, second]), third]
    expected = fit_model(
        keras.layers.BatchNormalization, keras.optimizers.SGD(0.1), global_batches, []
    )
    assert_matches_reference(
        fit_model(hvd.SyncBatchNormalization, optimizer, shard, [callback()]), expected
    )


@pytest.mark.ranks(2)
def test_fit_with_sync_batch_norm_resumes_from_best_model_checkpoint(shared_path):
    def build_model(normalization, optimizer):
        layers = [keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")]
        model = keras.Sequential([*layers, normalization()])
        model.compile(optimizer, "mse")
        return model

    class CustomSGD(keras.optimizers.SGD):
        pass

    def log_increasing_loss(epoch, logs):
        logs["val_loss"] = epoch

    path, local_batch = shared_path / "best.keras", problem.make_batch(hvd.rank(), 0)
    model = build_model(
        hvd.SyncBatchNormalization, hvd_keras.DistributedOptimizer(CustomSGD(0.1, 0.9))
    )
    with pytest.raises(ValueError, match="filepath"):
        model.fit(
            *local_batch, callbacks=[hvd_accum.keras.callbacks.BestModelCheckpoint()], **FIT_OPTIONS
        )
    checkpoint = BestModelCheckpoint()
    checkpoint.filepath = path
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=log_increasing_loss)]
    if hvd.rank() == 0:
        callbacks.append(checkpoint)
    model.fit(*local_batch, epochs=2, callbacks=callbacks, **FIT_OPTIONS)
    reference = build_model(keras.layers.BatchNormalization, keras.optimizers.SGD(0.1, 0.9))
    global_batch = map(np.concatenate, zip(problem.make_batch(0, 0), problem.make_batch(1, 0)))
    reference.fit(*global_batch, epochs=2, verbose=0)
    assert_matches_reference(model.weights, reference.weights)

    loaded = hvd_keras.load_model(path, [CustomSGD])
    assert int(loaded.optimizer.iterations) == 1
    loaded.fit(*local_batch, **FIT_OPTIONS)
    assert_matches_reference(loaded.weights, reference.weights)
    reloaded = hvd_accum.keras.load_model(path, [CustomSGD], aggregation_frequency=3)
    assert reloaded.optimizer.aggregation_frequency == 3
    with pytest.raises(ValueError, match="legacy_opts"):
        hvd_keras.load_model(path, [CustomSGD], legacy_opts=True)


def make_linear_model(family, optimizer):
    module = get_keras(family)
    model = module.Sequential([module.Input((3,)), module.layers.Dense(1, use_bias=False)])
    model.set_weights([problem.INITIAL_WEIGHTS])
    model.compile(optimizer, "mse")
    return model


def train_momentum_reference(windows, corrected=True):
    """Return the weights after momentum SGD on `windows` of (learning rate, [(rank, step)]).

    If `corrected`, the velocity does not include the learning rate.
    """
    weights, velocity = problem.INITIAL_WEIGHTS.astype(float), 0
    for rate, batches in windows:
        gradient = np.mean(
            [problem.compute_gradient(weights, *batch_key) for batch_key in batches], 0
        )
        velocity = 0.9 * velocity + gradient * (1 if corrected else rate)
        weights = weights - velocity * (rate if corrected else 1)
    return weights


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "corrected"),
    [*((family, True) for family in KERAS_FAMILIES), (DEFAULT_FAMILY, False)],
)
def test_update_uses_learning_rate_of_last_micro_batch(family, corrected):
    def get_learning_rate(micro_step):
        warmup_factor = 0.5 + 0.5 * (micro_step + 1) / 8
        return 0.1 * warmup_factor if micro_step < 8 else 0.04 * 0.5 ** (micro_step // 4 - 2)

    optimizer = hvd.DistributedOptimizer(make_momentum(family), aggregation_frequency=3)
    model = make_linear_model(family, optimizer)
    callbacks = [
        LearningRateWarmupCallback(0.1, 2, corrected),
        LearningRateScheduleCallback(0.04, 0.5, 2, momentum_correction=corrected),
    ]
    data = problem.make_shard(hvd.rank(), range(4))
    history = model.fit(*data, epochs=6, callbacks=callbacks, **FIT_OPTIONS).history
    windows = [
        (
            get_learning_rate(first + 2),
            [(r, step % 4) for r in range(2) for step in range(first, first + 3)],
        )
        for first in range(0, 24, 3)
    ]
    assert_matches_reference(model.weights, [train_momentum_reference(windows, corrected)])
    assert_close(history["lr"], [get_learning_rate(4 * epoch + 3) for epoch in range(6)])


@pytest.mark.ranks(2)
def test_uneven_shards_flush_with_equal_learning_rate():
    model = make_linear_model(
        DEFAULT_FAMILY, hvd.DistributedOptimizer(make_momentum(), aggregation_frequency=3)
    )
    callbacks = [LearningRateWarmupCallback(0.1, 2), AccumulationCallback()]
    data = problem.make_shard(hvd.rank(), range(3 + 2 * hvd.rank()))
    model.fit(*data, epochs=2, callbacks=callbacks, **FIT_OPTIONS)
    full, short = [(r, step) for r in range(2) for step in range(3)], [(1, 3), (1, 4)]
    windows = zip([0.065, 0.075, 0.09, 0.1], [full, short] * 2)
    assert_matches_reference(model.weights, [train_momentum_reference(windows)])


@pytest.mark.ranks(1)
@pytest.mark.parametrize("family", KERAS_FAMILIES)
def test_momentum_correction_rescales_rmsprop_velocity(family):
    def measure_second_update(factor):
        model = make_linear_model(family, get_optimizer_module(family).RMSprop(0.1, momentum=0.9))
        schedule, data = [LearningRateScheduleCallback(0.1, factor)], problem.make_batch(0, 0)
        model.fit(*data, callbacks=schedule, **FIT_OPTIONS)
        before = model.get_weights()[0]
        model.fit(*data, initial_epoch=1, epochs=2, callbacks=schedule, **FIT_OPTIONS)
        return model.get_weights()[0] - before

    assert_close([measure_second_update(0.25)], [0.25 * measure_second_update(1.0)])


@pytest.mark.ranks(2)
def test_broadcast_callback_skips_local_variable():
    model = make_linear_model(
        DEFAULT_FAMILY, hvd.DistributedOptimizer(make_momentum(), aggregation_frequency=2)
    )
    model.set_weights([local_weights := problem.INITIAL_WEIGHTS + hvd.rank()])
    callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=model.weights[0])
    model.fit(*problem.make_batch(0, 0), callbacks=[callback], **FIT_OPTIONS)
    assert_close(model.weights, [local_weights])
    model.optimizer.flush()


@pytest.mark.ranks(1)
@pytest.mark.parametrize("family", KERAS_FAMILIES)
def test_warmup_callback_rejects_schedule_and_unknown_epoch_length(family):
    data = tf.data.Dataset.from_tensors(problem.make_batch(0, 0)).filter(lambda *_: True)
    schedule = get_keras(family).optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    for rate, message in ((schedule, "follows a schedule"), (0.1, "steps_per_epoch")):
        model = make_linear_model(family, get_optimizer_module(family).SGD(rate))
        with pytest.raises(ValueError, match=message):
            model.fit(data, callbacks=[LearningRateWarmupCallback(0.1)], shuffle=False, verbose=0)
