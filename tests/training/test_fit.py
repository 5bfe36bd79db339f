"""`fit` with AccumulationCallback matches builtin `fit` on the concatenated batches."""

import zipfile

import numpy as np
import pytest
import tensorflow as tf
from models import fit_reference, make_dataset, make_examples, make_global_batches, make_regressor
from oracle import (
    DEFAULT_FAMILY,
    KERAS_FAMILIES,
    KERAS_VERSIONS,
    assert_close,
    assert_matches_reference,
    assert_same_on_all_ranks,
    concatenate_batches,
    get_keras,
    get_slot_values,
    get_values,
    make_adam,
    make_momentum,
    needs_keras_3,
)

import hvd_accum as hvd
from hvd_accum.callbacks import AccumulationCallback, BroadcastGlobalVariablesCallback


def compile_distributed(family, k, optimizer=None, model=None, **compile_arguments):
    """Compile a model whose initial weights differ by rank, so the callback must broadcast."""
    model = model or make_regressor(family, seed=hvd.rank())
    optimizer = hvd.DistributedOptimizer(optimizer or make_adam(family), k)
    model.compile(optimizer, **{"loss": "mse", **compile_arguments})
    return model


def fit_batches(model, batches, *callbacks, **arguments):
    callbacks = list(callbacks) or [AccumulationCallback()]
    return model.fit(
        make_dataset(batches), callbacks=callbacks, verbose=0, shuffle=False, **arguments
    )


def make_shards(*lengths):
    """Return one list of batches of unequal sizes for each of `lengths`."""
    return [[make_examples(r, s, 2 + (r + s) % 3) for s in range(n)] for r, n in enumerate(lengths)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "settings",
    [
        {"jit_compile": False},
        {"run_eagerly": True},
        {"jit_compile": True},
        {"jit_compile": False, "steps_per_execution": 3},
        {"jit_compile": True, "steps_per_execution": 3},
    ],
    ids=["graph", "eager", "xla", "grouped", "xla-grouped"],
)
@pytest.mark.parametrize("family", KERAS_VERSIONS)
def test_fit_matches_reference(family, settings):
    data = [[make_examples(r, s, 3 if s < 6 else 1 + r) for s in range(7)] for r in range(2)]
    model = compile_distributed(family, 2, **settings)
    fit_batches(model, data[hvd.rank()], epochs=2)
    reference = fit_reference(
        make_regressor(family), make_adam(family), make_global_batches(data, 2) * 2
    )
    assert_matches_reference(model.weights, reference.weights)
    assert model.optimizer.stats()["updates"] == 8


@pytest.mark.ranks(1)
@pytest.mark.parametrize("family", KERAS_FAMILIES)
@pytest.mark.parametrize("callback", [AccumulationCallback, BroadcastGlobalVariablesCallback])
def test_forward_pass_runs_under_xla(family, callback):
    xla_flags = []

    class XlaProbeLayer(get_keras(family).layers.Layer):
        def call(self, x):
            xla_flags.append(tf.__internal__.get_enclosing_xla_context() is not None)
            return x

    model = compile_distributed(
        family, 2, model=make_regressor(family, last=XlaProbeLayer()), jit_compile=True
    )
    xla_flags.clear()
    data = [[make_examples(0, step) for step in range(4)]]
    fit_batches(model, data[0], callback())
    assert xla_flags
    assert all(xla_flags)
    assert_close(
        model.weights,
        fit_reference(
            make_regressor(family), make_adam(family), make_global_batches(data, 2)
        ).weights,
    )


@pytest.mark.ranks(1)
@pytest.mark.parametrize("family", KERAS_VERSIONS)
@pytest.mark.parametrize("interface", ["fit", "train_on_batch"])
@pytest.mark.slow
def test_xla_and_batch_weighting_work_without_callback(family, interface):
    model, data = compile_distributed(family, 2, jit_compile=True), make_shards(4)
    if interface == "fit":
        model.fit(make_dataset(data[0]), verbose=0, shuffle=False)
    else:
        for x, y in data[0]:
            model.train_on_batch(x, y)
    reference = fit_reference(
        make_regressor(family), make_adam(family), make_global_batches(data, 2)
    )
    assert_close(model.weights, reference.weights)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("flush", "updates", "pending"), [("epoch", 9, 0), ("train", 8, 0), ("never", 7, 2)]
)
@pytest.mark.slow
def test_flush_mode_determines_update_count(flush, updates, pending):
    data, model = make_shards(10, 10), compile_distributed(DEFAULT_FAMILY, 4)
    fit_batches(model, data[hvd.rank()], AccumulationCallback(flush), epochs=3)
    stats = model.optimizer.stats()
    assert (stats["updates"], int(model.optimizer.num_accumulated)) == (updates, pending)
    windows = make_global_batches([shard * 3 for shard in data], 4)[:updates]
    windows = make_global_batches(data, 4) * 3 if flush == "epoch" else windows
    assert_matches_reference(
        model.weights, fit_reference(make_regressor(), make_adam(), windows).weights
    )


@pytest.mark.ranks(3)
@pytest.mark.parametrize("family", KERAS_FAMILIES)
def test_uneven_shards_match_reference(family):
    data = make_shards(10, 11, 0 if family == "keras3" else 1)  # Keras 2 rejects empty data
    model = compile_distributed(family, 4, metrics=["mae"])
    history = fit_batches(model, data[hvd.rank()], epochs=2)
    reference = fit_reference(
        make_regressor(family), make_adam(family), make_global_batches(data, 4) * 2
    )
    assert_matches_reference(model.weights, reference.weights)
    assert_matches_reference(get_slot_values(model.optimizer), get_slot_values(reference.optimizer))
    assert_same_on_all_ranks([history.history["loss"], history.history["mae"]])


def make_tagger(family, output_count=1):
    keras = get_keras(family)
    tokens = keras.Input((None,), dtype="int32")
    hidden = keras.layers.Embedding(9, 4, mask_zero=True)(tokens)
    heads = [keras.layers.Dense(9)(hidden) for _ in range(output_count)]
    model = keras.Model(tokens, heads if output_count > 1 else heads[0])
    model.set_weights(
        [np.random.default_rng(i).normal(size=w.shape) for i, w in enumerate(model.weights)]
    )
    return model


def make_padded_batch(seed, valid_count):
    rng = np.random.default_rng(seed)
    tokens = rng.integers(1, 9, 100) * (np.arange(100) < valid_count)
    labels = rng.integers(9, size=100)
    return tokens.reshape(4, 25), labels.reshape(4, 25), rng.uniform(0.5, 2, (4, 25)).astype("f")


def iterate_reductions():
    for family in KERAS_VERSIONS:
        extra = ["mean", "mean_with_sample_weight", None] if family == "keras3" else ["none"]
        for reduction in ["sum_over_batch_size", "sum", *extra]:
            yield family, reduction


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("family", "reduction"), list(iterate_reductions()))
def test_masked_loss_matches_reference_for_each_reduction(family, reduction):
    def make_loss():
        crossentropy = get_keras(family).losses.SparseCategoricalCrossentropy
        return crossentropy(from_logits=True, reduction=reduction)

    data = [
        [make_padded_batch(0, 1), make_padded_batch(1, 0)],
        [make_padded_batch(2, 99), make_padded_batch(3, 30)],
    ]
    model = compile_distributed(
        family, 2, make_momentum(family), make_tagger(family), loss=make_loss()
    )
    fit_batches(model, data[hvd.rank()])
    reference = fit_reference(
        make_tagger(family), make_momentum(family), make_global_batches(data, 2), make_loss()
    )
    assert_matches_reference(model.weights, reference.weights)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("family", KERAS_VERSIONS)
@pytest.mark.parametrize("jit", [False, True])
def test_two_losses_with_shared_mask_match_reference(family, jit):
    loss = get_keras(family).losses.SparseCategoricalCrossentropy(from_logits=True)
    data = [(x, (y, 8 - y)) for x, y, _ in (make_padded_batch(0, 1), make_padded_batch(1, 99))]
    model = compile_distributed(
        family, 2, make_momentum(family), make_tagger(family, 2), loss=[loss] * 2, jit_compile=jit
    )
    fit_batches(model, data)
    global_batch = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *data)
    assert_close(
        model.weights,
        fit_reference(
            make_tagger(family, 2), make_momentum(family), [global_batch], [loss] * 2
        ).weights,
    )


@pytest.mark.ranks(1)
@pytest.mark.parametrize("family", KERAS_VERSIONS)
def test_outputs_with_different_static_shapes_match_reference(family):
    def make_model():
        keras = get_keras(family)
        base = make_regressor(family)
        wide = keras.layers.RepeatVector(3)(base.outputs[0])
        return keras.Model(base.inputs[0], [base.outputs[0], wide])

    data = [(x, (y, np.stack([y, -y, y], 1))) for x, y in make_shards(2)[0]]
    trained = compile_distributed(family, 2, model=make_model(), loss=["mse", "mae"])
    fit_batches(trained, data)
    global_batch = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *data)
    assert_close(
        trained.weights,
        fit_reference(make_model(), make_adam(family), [global_batch], ["mse", "mae"]).weights,
    )


@pytest.mark.ranks(1)
@pytest.mark.parametrize("family", KERAS_VERSIONS)
def test_losses_with_different_denominators_require_weight_function(family):
    def make_model():
        keras, base = get_keras(family), make_tagger(family)
        pooled = keras.layers.GlobalAveragePooling1D()(base.outputs[0])
        return keras.Model(base.inputs[0], [base.outputs[0], pooled])

    loss = get_keras(family).losses.SparseCategoricalCrossentropy(from_logits=True)
    data = [
        (x[:n], (y[:n], y[:n, 0]))
        for n, (x, y, _) in ((1, make_padded_batch(0, 99)), (3, make_padded_batch(1, 99)))
    ]
    trained = compile_distributed(family, 2, model=make_model(), loss=[loss] * 2)
    with pytest.raises(ValueError, match="different divisors"):
        fit_batches(trained, data)
    fit_batches(
        trained, data, AccumulationCallback(weight=lambda x, y, sample_weight: tf.shape(x)[0])
    )
    global_batch = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *data)
    assert_close(
        trained.weights,
        fit_reference(make_model(), make_adam(family), [global_batch], [loss] * 2).weights,
    )


@pytest.mark.ranks(1)
@needs_keras_3
def test_runtime_denominator_mismatch_raises_before_update():
    crossentropy = get_keras(DEFAULT_FAMILY).losses.SparseCategoricalCrossentropy
    losses = [crossentropy(from_logits=True), crossentropy(from_logits=True, ignore_class=0)]
    model = compile_distributed(
        DEFAULT_FAMILY, 1, model=make_tagger(DEFAULT_FAMILY, 2), loss=losses, jit_compile=True
    )
    x, y, _ = make_padded_batch(0, 90)
    with pytest.raises(tf.errors.FailedPreconditionError, match="different divisors"):
        fit_batches(model, [(x, (y, y))])
    assert_close(model.weights, make_tagger(DEFAULT_FAMILY, 2).weights, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("family", KERAS_VERSIONS)
def test_unbuilt_subclass_with_custom_train_step_matches_reference(family, eager):
    keras = get_keras(family)

    class CustomModel(keras.Model):
        def __init__(self, seed):
            super().__init__()
            self.dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(seed))

        def call(self, x):
            return self.dense(tf.cast(x, tf.float32) / 10)

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self(data[0]) - data[1]))
            weights = self.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
            return {"loss": loss}

    data = make_shards(3, 3)
    model = compile_distributed(family, 2, model=CustomModel(hvd.rank() + 1.0), run_eagerly=eager)
    fit_batches(model, data[hvd.rank()])
    assert_matches_reference(
        model.weights,
        fit_reference(CustomModel(1.0), make_adam(family), make_global_batches(data, 2)).weights,
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "settings", [{"jit_compile": False}, {"jit_compile": True, "steps_per_execution": 2}], ids=str
)
@pytest.mark.parametrize("family", KERAS_VERSIONS)
@pytest.mark.slow
def test_unbuilt_sequential_matches_reference(family, settings):
    keras = get_keras(family)

    def make_unbuilt_model(seed):
        initializer = keras.initializers.GlorotUniform(seed)
        return keras.Sequential(
            [keras.layers.Dense(n, kernel_initializer=initializer) for n in (3, 1)]
        )

    data = [[(x.astype("f") / 10, y) for x, y in shard] for shard in make_shards(4, 4)]
    model = compile_distributed(family, 2, model=make_unbuilt_model(1 + hvd.rank()), **settings)
    fit_batches(model, data[hvd.rank()])
    assert_matches_reference(
        model.weights,
        fit_reference(
            make_unbuilt_model(1), make_adam(family), make_global_batches(data, 2)
        ).weights,
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", KERAS_VERSIONS)
def test_preceding_callbacks_receive_flushed_weights_and_averaged_logs(family):
    keras, observations = get_keras(family), []
    data, validation = make_shards(3, 3), [make_examples(rank, 99) for rank in range(2)]

    def make_builtin_callbacks():
        return [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.05 / (epoch + 1)),
            keras.callbacks.ReduceLROnPlateau(patience=5),
        ]

    model = compile_distributed(family, 2)
    recorder = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: observations.append(
            (get_values(model.weights), logs["val_loss"])
        )
    )
    callbacks = [recorder, *make_builtin_callbacks(), AccumulationCallback()]
    fit_batches(
        model, data[hvd.rank()], *callbacks, epochs=2, validation_data=validation[hvd.rank()]
    )
    arguments = {
        "callbacks": make_builtin_callbacks(),
        "epochs": 2,
        "validation_data": concatenate_batches(validation),
    }
    reference = fit_reference(
        make_regressor(family), make_adam(family), make_global_batches(data, 2), **arguments
    )
    assert_matches_reference(observations[-1][0], reference.weights)
    assert_matches_reference(
        [loss for _, loss in observations], reference.history.history["val_loss"]
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("position", [0, 1], ids=["before", "after"])
@pytest.mark.parametrize("hook", ["on_epoch_end", "on_train_batch_end"])
@pytest.mark.parametrize("family", KERAS_VERSIONS)
@pytest.mark.slow
def test_stop_training_on_one_rank_stops_all_ranks(family, hook, position):
    """Also verify that the last flush precedes Keras's copy of the EMA into the weights."""

    def make_ema_optimizer():
        return make_momentum(family, use_ema=True, ema_momentum=0.5)

    def stop_training(self, index, logs=None):
        self.model.stop_training = (hvd.rank() == 1 and index == 0) or self.model.stop_training

    data, model = make_shards(7, 7), compile_distributed(family, 2, make_ema_optimizer())
    callbacks = [AccumulationCallback("train")]
    callbacks.insert(
        position,
        type("StopCallback", (get_keras(family).callbacks.Callback,), {hook: stop_training})(),
    )
    history = fit_batches(model, data[hvd.rank()], *callbacks, epochs=3)
    assert history.epoch == [0]
    trained = data if hook == "on_epoch_end" else [data[0][:2], data[1][:1]]
    assert_matches_reference(
        model.weights,
        fit_reference(
            make_regressor(family), make_ema_optimizer(), make_global_batches(trained, 2)
        ).weights,
    )


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_saved_model_loads_in_builtin_keras_and_resumes_with_load_model(tmp_path):
    data, path = make_shards(4, 4), tmp_path / "model.keras"
    model = compile_distributed(DEFAULT_FAMILY, 2)
    fit_batches(model, data[hvd.rank()])
    model.save(path)
    assert b"hvd_accum" not in zipfile.ZipFile(path).read("config.json")
    loaded = get_keras(DEFAULT_FAMILY).models.load_model(path)
    assert type(loaded.optimizer) is type(make_adam())
    assert_close(get_slot_values(loaded.optimizer), get_slot_values(model.optimizer), 0)
    with pytest.raises(ValueError, match="load_model"):
        fit_batches(loaded, data[hvd.rank()], BroadcastGlobalVariablesCallback(0))
    with pytest.raises(TypeError, match="aggregation_frequency"):
        hvd.load_model(path)
    resumed = hvd.load_model(path, aggregation_frequency=2)
    fit_batches(resumed, data[hvd.rank()])
    assert_matches_reference(
        resumed.weights,
        fit_reference(make_regressor(), make_adam(), make_global_batches(data, 2) * 2).weights,
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", KERAS_FAMILIES)
def test_windows_span_epochs_without_callback(family):
    data = [[make_examples(rank, step) for step in range(3)] for rank in range(2)]
    model = make_regressor(family)
    optimizer = hvd.DistributedOptimizer(
        make_adam(family), backward_passes_per_step=2, average_aggregated_gradients=True
    )
    model.compile(optimizer, "mse")
    model.fit(make_dataset(data[hvd.rank()]), epochs=2, verbose=0)
    windows = make_global_batches([shard * 2 for shard in data], 2)
    assert_matches_reference(
        model.weights, fit_reference(make_regressor(family), make_adam(family), windows).weights
    )
