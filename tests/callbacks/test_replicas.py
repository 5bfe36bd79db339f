"""All ranks have identical models whenever `fit` validates, saves or returns."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf
from oracle import (
    DEFAULT_FAMILY,
    KERAS_VERSIONS,
    assert_close,
    assert_matches_reference,
    assert_same_on_all_ranks,
    get_keras,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hvd_accum as hvd
import hvd_accum.keras as horovod
from hvd_accum.callbacks import AccumulationCallback

pytestmark = pytest.mark.ranks(2)
parametrize_keras = pytest.mark.parametrize(
    "keras", [*map(get_keras, KERAS_VERSIONS)], ids=KERAS_VERSIONS
)
FIT_ARGUMENTS = {"shuffle": False, "verbose": 0}


def make_shard(rank, batch_count=4):
    """Return the inputs and targets of `rank`, with two examples for each batch."""
    rows = np.random.default_rng(rank).normal(rank + 1, size=(2 * batch_count, 4)).astype("float32")
    return rows[:, :3], rows[:, 3:]


def make_global_data():
    """Return both shards, interleaved in windows of two batches from each."""
    return [
        np.hstack([array.reshape(2, 4, -1) for array in arrays]).reshape(16, -1)
        for arrays in zip(*SHARDS)
    ]


SHARDS = [make_shard(0), make_shard(1)]


def build_model(keras, *layers, frequency=2):
    head = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.3))
    model = keras.Sequential([keras.Input((3,)), *layers, head])
    optimizer = keras.optimizers.SGD(0.02, momentum=0.9)
    model.compile(hvd.DistributedOptimizer(optimizer, frequency) if frequency else optimizer, "mse")
    return model


def fit_model(model, *callbacks, data=None, **arguments):
    data = data or SHARDS[hvd.rank()]
    return model.fit(*data, batch_size=2, callbacks=list(callbacks), **FIT_ARGUMENTS, **arguments)


def keep_on_rank_0(*callbacks):
    return callbacks if hvd.rank() == 0 else ()


def compute_moving_mean(batch_counts):
    """Return the mean over ranks of the moving mean after `batch_counts[rank]` batches."""
    means = [
        make_shard(rank, count)[0].reshape(-1, 2, 3).mean(1)
        for rank, count in enumerate(batch_counts)
    ]
    return np.mean([0.5 ** np.arange(len(mean), 0, -1) @ mean for mean in means if len(mean)], 0)


@parametrize_keras
def test_batchnorm_statistics_are_averaged_before_saves_and_validation(keras, tmp_path):
    model = build_model(keras, norm := keras.layers.BatchNormalization(momentum=0.5))
    path = str(tmp_path / "{batch}.weights.h5")
    saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=3)
    callbacks = [*keep_on_rank_0(saver), horovod.callbacks.BroadcastGlobalVariablesCallback(0)]
    validation = keep_on_rank_0(make_shard(9))
    logs = fit_model(model, *callbacks, validation_data=next(iter(validation), None)).history
    assert_matches_reference([norm.moving_mean], [compute_moving_mean([4, 4])])
    assert_same_on_all_ranks(model.weights)
    if hvd.rank() == 0:
        assert_close(logs["val_loss"], [model.evaluate(*make_shard(9), 2, verbose=0)])
        model.load_weights(path.format(batch=3))
        assert_close([norm.moving_mean], [compute_moving_mean([3, 3])])


@pytest.mark.parametrize(
    "batch_counts", [(1, 5), (0, 3)] if DEFAULT_FAMILY == "keras3" else [(1, 5)], ids=str
)
def test_rank_0_batch_hooks_and_saves_support_uneven_shards(batch_counts, tmp_path):
    keras = get_keras(DEFAULT_FAMILY)
    model = build_model(keras, norm := keras.layers.BatchNormalization(momentum=0.5))
    batch_hook = keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: None)
    saver = keras.callbacks.ModelCheckpoint(str(tmp_path / "model.keras"), save_freq=2)
    data = tf.data.Dataset.from_tensor_slices(make_shard(hvd.rank(), 5)).batch(2)
    callbacks = [AccumulationCallback(), saver, *keep_on_rank_0(batch_hook)]
    model.fit(data.take(batch_counts[hvd.rank()]), callbacks=callbacks, **FIT_ARGUMENTS)
    assert_same_on_all_ranks(model.weights)
    if not batch_counts[0]:
        assert_close([norm.moving_mean], [compute_moving_mean(batch_counts)])


@parametrize_keras
def test_rank_0_callback_changes_are_broadcast(keras):
    class ClipWeights(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.set_weights([np.minimum(w, 0.31) for w in self.model.get_weights()])

    def make_callbacks():
        no_improvement = {"monitor": "loss", "min_delta": 1e9}
        return [
            ClipWeights(),
            keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5, **no_improvement),
            keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True, **no_improvement),
        ]

    model, reference = build_model(keras), build_model(keras, frequency=None)
    actual = fit_model(model, *keep_on_rank_0(*make_callbacks()), AccumulationCallback(), epochs=9)
    expected = reference.fit(
        *make_global_data(), batch_size=8, epochs=9, callbacks=make_callbacks(), **FIT_ARGUMENTS
    )
    assert_matches_reference(actual.history["loss"], expected.history["loss"])
    assert_matches_reference(model.weights, reference.weights)
    assert_matches_reference([model.optimizer.learning_rate], [reference.optimizer.learning_rate])


def test_rank_0_warmup_equals_warmup_on_all_ranks():
    rank_0_model, all_ranks_model = (
        build_model(get_keras(DEFAULT_FAMILY)),
        build_model(get_keras(DEFAULT_FAMILY)),
    )
    warmup = hvd.callbacks.LearningRateWarmupCallback(0.02, 2)
    fit_model(
        rank_0_model, *keep_on_rank_0(warmup), hvd.callbacks.MetricAverageCallback(), epochs=2
    )
    fit_model(all_ranks_model, warmup, epochs=2)
    assert_matches_reference(rank_0_model.weights, all_ranks_model.weights)
    with pytest.raises(ValueError, match=r"PickK runs collectives, .* on rank 1 too"):
        fit_model(rank_0_model, *keep_on_rank_0(hvd.callbacks.PickK(2)), AccumulationCallback())


@parametrize_keras
def test_local_variables_and_rnn_states_are_not_synchronized(keras):
    rnn = keras.layers.SimpleRNN(2, stateful=True, unroll=True)
    inputs = keras.Input((3,), batch_size=2)
    model = keras.Model(inputs, keras.layers.Dense(1)(rnn(keras.layers.Reshape((1, 3))(inputs))))
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1), 2), "mse")
    *shared, local = model.trainable_weights
    model.optimizer.register_local_var(local)
    fit_model(model, AccumulationCallback())
    assert_same_on_all_ranks(shared)
    for variable in (local, rnn.states[0]):
        assert not np.allclose(*hvd.allgather_object(variable.numpy()))


@parametrize_keras
@pytest.mark.parametrize("reduces", [False, True], ids=["unreduced", "allreduce"])
def test_second_optimizer_requires_reduced_gradients(keras, reduces):
    class TwoOptimizerModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.nets = [keras.layers.Dense(1), keras.layers.Dense(1, name="critic")]
            self.second = keras.optimizers.SGD(0.1)

        def train_step(self, data):
            for net, optimizer in zip(self.nets, (self.optimizer, self.second)):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(tf.square(net(data[0]) - data[1]))
                gradients = tape.gradient(loss, net.weights)
                if reduces and optimizer is self.second:
                    gradients = hvd.grouped_allreduce(gradients)
                optimizer.apply_gradients(zip(gradients, net.weights))
            return {"error": loss}

    model = TwoOptimizerModel()
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), 1), run_eagerly=True)
    for net in model.nets:
        net(SHARDS[0][0])
    if reduces:
        fit_model(model, AccumulationCallback())
        assert_same_on_all_ranks(model.weights)
    else:
        with pytest.raises(ValueError, match=r"critic/.*model\.second is not a DistributedOpt"):
            fit_model(model, AccumulationCallback())
        assert model.second.iterations.numpy() == 1


def test_horovod_callbacks_accept_unwrapped_optimizer():
    keras = get_keras(DEFAULT_FAMILY)
    model, reference = build_model(keras, frequency=None), build_model(keras, frequency=None)
    model.set_weights([weight + 1 - hvd.rank() for weight in model.get_weights()])
    with pytest.raises(ValueError, match="not a DistributedOptimizer"):
        fit_model(model, hvd.callbacks.BroadcastGlobalVariablesCallback(1))
    fit_model(
        model,
        horovod.callbacks.BroadcastGlobalVariablesCallback(1),
        horovod.callbacks.MetricAverageCallback(),
    )
    fit_model(reference)
    assert_close(model.weights, reference.weights)


@parametrize_keras
def test_adapted_layers_are_broadcast_or_rejected_by_name(keras):
    def adapt_layer(layer, rank):
        layer.adapt(np.round(SHARDS[rank][0]).astype("int64"))
        return layer

    def make_layers(rank):
        lookup = adapt_layer(keras.layers.IntegerLookup(), 0)
        return keras.layers.Lambda(lambda x: tf.cast(x, "int64")), lookup, make_normalization(rank)

    def make_normalization(rank):
        return adapt_layer(keras.layers.Normalization(), rank)

    model, reference = (
        build_model(keras, *make_layers(hvd.rank())),
        build_model(keras, *make_layers(0), frequency=None),
    )
    model.predict(SHARDS[0][0], verbose=0)  # its trace captures this rank's statistics
    fit_model(model, AccumulationCallback())
    reference.fit(*make_global_data(), batch_size=8, **FIT_ARGUMENTS)
    assert_matches_reference([model.predict(SHARDS[0][0], verbose=0)], [reference(SHARDS[0][0])])
    bins = adapt_layer(keras.layers.Discretization(num_bins=3, name="bins"), hvd.rank())
    vocabulary = adapt_layer(keras.layers.IntegerLookup(name="vocabulary"), hvd.rank())
    for layer in (bins, vocabulary):
        with pytest.raises(ValueError, match=f"layer '{layer.name}' has a different"):
            fit_model(
                build_model(keras, make_layers(0)[0], layer, make_normalization(0)),
                AccumulationCallback(),
            )


@parametrize_keras
def test_files_are_written_once_and_keras_backup_resumes_all_ranks(keras, shared_path):
    def interrupt_training(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    def make_writers():
        return [
            keras.callbacks.TensorBoard(str(shared_path / "board")),
            keras.callbacks.CSVLogger(shared_path / "log.csv", append=True),
            keras.callbacks.CSVLogger(shared_path / f"log{hvd.rank()}.csv", append=True),
            keras.callbacks.BackupAndRestore(str(shared_path / "backup")),
            AccumulationCallback(),
            keras.callbacks.ModelCheckpoint(str(shared_path / "best.keras"), "loss", 0, True),
        ]

    interrupter = keras.callbacks.LambdaCallback(on_epoch_begin=interrupt_training)
    with pytest.raises(KeyboardInterrupt):
        fit_model(build_model(keras), *(first_callbacks := make_writers()), interrupter, epochs=2)
    if hvd.rank() == 0:
        first_callbacks[0].on_train_end()  # otherwise its writer remains the default
    model, reference = build_model(keras), build_model(keras, frequency=None)
    history = fit_model(model, *(callbacks := make_writers()), epochs=2)
    reference.fit(*make_global_data(), batch_size=8, epochs=2, **FIT_ARGUMENTS)
    assert history.epoch == [1]
    assert_matches_reference(model.weights, reference.weights)
    assert_matches_reference(
        keras.models.load_model(shared_path / "best.keras").weights, reference.weights
    )
    assert callbacks[-1].best == history.history["loss"][0]
    for name in ("log.csv", "log0.csv", "log1.csv"):
        assert [row[0] for row in (shared_path / name).read_text().splitlines()] == ["e", "0", "1"]
    log_directory = shared_path / "board" / "train"
    assert len(list(log_directory.glob("events.*"))) == 2  # one for each fit
    assert len(EventAccumulator(str(log_directory)).Reload().Tensors("epoch_loss")) == 2


def test_callbacks_communicate_only_within_process_set(tmp_path):
    process_set = hvd.add_process_set([1])
    if hvd.rank() == 1:
        model = build_model(keras := get_keras(DEFAULT_FAMILY))
        sgd = keras.optimizers.SGD(0.01)
        model.compile(hvd.DistributedOptimizer(sgd, 1, process_set=process_set), "mse")
        pick_k = hvd.callbacks.PickK(2, windows=1)
        others = [
            hvd.callbacks.MetricAverageCallback(),
            hvd.callbacks.TensorBoardStats(tmp_path),
            pick_k,
        ]
        fit_model(model, AccumulationCallback(), *others)
        assert pick_k.advice.batch == 2
        assert (tmp_path / "rank1").exists()
    hvd.remove_process_set(process_set)


@parametrize_keras
def test_deleted_model_is_garbage_collected(keras):
    fit_model(model := build_model(keras), AccumulationCallback())
    reference = weakref.ref(model)
    del model
    keras.backend.clear_session()
    for _ in range(3):
        gc.collect()
    assert reference() is None
