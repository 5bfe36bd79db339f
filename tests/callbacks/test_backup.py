"""A resumed `fit` restores its position in the data, its metrics and Keras's callbacks."""

import numpy as np
import pytest
import tensorflow as tf
from checkpoint_helpers import Interrupted, use_single_rank_process_set
from oracle import (
    DEFAULT_FAMILY,
    KERAS_VERSIONS,
    assert_close,
    assert_identical,
    assert_matches_reference,
    get_keras,
    make_momentum,
)
from sharded_runs import run_success_callbacks

import hvd_accum as hvd
from hvd_accum.callbacks import AccumulationCallback, BackupAndRestore

pytestmark = pytest.mark.ranks(2)

EXAMPLE_COUNT = 12
X, Y = np.eye(EXAMPLE_COUNT, dtype="float32"), np.arange(50.0, 62, dtype="float32")[:, None]


def make_interrupt_callback(keras, model, micro_steps, hook="on_batch_begin"):
    def interrupt_training(*_, **__):
        if micro_steps and model.optimizer.stats()["micro_steps"] >= micro_steps:
            raise Interrupted

    return keras.callbacks.LambdaCallback(**{hook: interrupt_training})


def fit_counting_model(
    family, directory, stop_at=None, process_set=None, callbacks=(), **arguments
):
    """Train a model whose weight i counts how often example i was visit_totals on."""
    keras = get_keras(family)
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((EXAMPLE_COUNT,)), keras.layers.Dropout(1e-9), layer])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), 2, process_set=process_set)
    loss = keras.losses.MeanAbsoluteError(reduction="sum")
    model.compile(optimizer, loss, metrics=["mse"], run_eagerly=True)
    callbacks = [AccumulationCallback(), BackupAndRestore(directory, 3), *callbacks]
    callbacks.append(make_interrupt_callback(keras, model, stop_at))
    model.fit(**{"epochs": 2, **arguments}, callbacks=callbacks, verbose=0)
    return model


def get_visit_counts(model):
    return model.get_weights()[0].ravel().round(3).tolist()


def make_shard():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shard(2, hvd.rank())


def make_array_input(keras):
    return {"x": X[hvd.rank() :: 2], "y": Y[hvd.rank() :: 2], "batch_size": 1}


def make_sequence_input(keras):
    class ShuffledSequence(keras.utils.Sequence):
        def __init__(self):
            super().__init__()
            self.indexes = np.random.default_rng().permutation(range(hvd.rank(), EXAMPLE_COUNT, 2))

        def on_epoch_end(self):
            np.random.default_rng().shuffle(self.indexes)

        def __len__(self):
            return EXAMPLE_COUNT // 2

        def __getitem__(self, index):
            return X[self.indexes[[index]]], Y[self.indexes[[index]]]

    return {"x": ShuffledSequence()}


INPUT_FACTORIES = {
    "arrays": make_array_input,
    "sequence": make_sequence_input,
    "unseeded": lambda _: {"x": make_shard().shuffle(4).batch(1)},
    "seeded": lambda _: {"x": make_shard().shuffle(6, seed=1).shuffle(3, seed=2).batch(1)},
    "unsized": lambda _: {"x": make_shard().filter(lambda *_: True).shuffle(6, seed=1).batch(1)},
    "repeated": lambda _: {"x": make_shard().shuffle(6).repeat().batch(1), "steps_per_epoch": 4},
}


@pytest.mark.parametrize("family", KERAS_VERSIONS)
@pytest.mark.parametrize("kind", INPUT_FACTORIES)
@pytest.mark.slow
def test_resume_trains_each_shuffled_example_once(kind, family, shared_path, warnings_logged):
    """The second run requests one more epoch than the first."""
    tf.random.set_seed(None)
    stop_at = 7 if kind == "repeated" else 10
    with pytest.raises(Interrupted):
        fit_counting_model(family, shared_path, stop_at, **INPUT_FACTORIES[kind](get_keras(family)))
    model = fit_counting_model(
        family, shared_path, epochs=3, **INPUT_FACTORIES[kind](get_keras(family))
    )
    assert get_visit_counts(model) == [2 if kind == "repeated" else 3] * EXAMPLE_COUNT
    assert not warnings_logged


@pytest.mark.parametrize("grows", [False, True])
def test_resume_after_resize_continues_at_same_epoch_fraction(grows, shared_path, warnings_logged):
    def run_fit(rank_count, stop_at=None):
        data = tf.data.Dataset.from_tensor_slices((X, Y)).shard(rank_count, hvd.rank()).batch(1)
        process_set = single_rank_set if rank_count == 1 else None
        return fit_counting_model(
            DEFAULT_FAMILY, shared_path, stop_at, process_set, x=data, epochs=1
        )

    old_size, new_size = (1, 2) if grows else (2, 1)
    with use_single_rank_process_set() as single_rank_set:
        if hvd.rank() < old_size:
            with pytest.raises(Interrupted):
                run_fit(old_size, stop_at=4)
        hvd.allgather_object(None)
        model = run_fit(new_size) if hvd.rank() < new_size else None
    if model:
        assert get_visit_counts(model) == [1] * EXAMPLE_COUNT
        assert any("same fraction" in line for line in warnings_logged) == (hvd.rank() == 0)
    if grows and DEFAULT_FAMILY == "keras3":
        seed = model.layers[0].variables[0].numpy()[0]
        assert len(set(hvd.allgather_object(seed))) == 2
    elif not grows and hvd.rank() == 0:
        assert_close(model.history.history["mse"], [np.mean(Y**2)])


@pytest.mark.parametrize("family", KERAS_VERSIONS)
@pytest.mark.slow
def test_resume_restores_builtin_callbacks_and_metrics(family, shared_path):
    """The model has no Input. Validation gets worse, so the first epoch stays the best."""
    keras, is_root = get_keras(family), hvd.rank() == 0

    def run_fit(run_name, stop_at=None, hook="on_train_end"):
        layers = [keras.layers.Dense(1, kernel_initializer="ones", name="head")]
        model = keras.Sequential(layers)
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), 2)
        metrics = [keras.metrics.RootMeanSquaredError()]
        model.compile(optimizer, "mse", metrics=metrics, run_eagerly=stop_at != 18)
        best_path = str(shared_path / f"{run_name}.weights.h5")
        writers = [
            keras.callbacks.ModelCheckpoint(best_path, save_best_only=True, save_weights_only=True),
            keras.callbacks.CSVLogger(shared_path / f"{run_name}.csv"),
        ]
        callbacks = [
            AccumulationCallback(),
            BackupAndRestore(shared_path / run_name, 3),
            keras.callbacks.ReduceLROnPlateau(patience=2),
            keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True),
            *(writers if is_root else []),
            make_interrupt_callback(keras, model, stop_at, hook),
        ]
        data = {**make_array_input(keras), "validation_data": (X[:1], -Y[:1]), "shuffle": False}
        history = model.fit(**data, epochs=9, callbacks=callbacks, verbose=0)
        final_weights = model.get_weights()
        model.load_weights(best_path)
        rows = (shared_path / f"{run_name}.csv").read_text().splitlines()
        return (
            [*final_weights, *model.get_weights(), *history.history.values()],
            history.epoch,
            rows,
        )

    # In mid-epoch, after an epoch's last batch, and once EarlyStopping has stopped the run.
    for stop in ((16, "on_batch_begin"), (18, "on_test_begin"), (30, "on_train_end")):
        with pytest.raises(Interrupted):
            run_fit("resumed", *stop)
    (*resumed, rows), (*expected, expected_rows) = run_fit("resumed"), run_fit("reference")
    assert resumed[1] == expected[1] == [0, 1, 2, 3, 4]
    assert_matches_reference(resumed[0], expected[0])
    assert rows[0] == expected_rows[0]
    assert_matches_reference(
        *([np.loadtxt(lines[1:], delimiter=",")] for lines in (rows, expected_rows))
    )


def test_periodic_model_checkpoints_match_uninterrupted_run(shared_path):
    keras = get_keras(DEFAULT_FAMILY)

    def run_fit(stop_at=None):
        path = str(shared_path / f"{hvd.rank()}-{{epoch}}-{{batch}}.weights.h5")
        saver = keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=4)
        return fit_counting_model(
            DEFAULT_FAMILY, shared_path / "backup", stop_at, None, [saver], x=make_shard().batch(1)
        )

    with pytest.raises(Interrupted):
        run_fit(stop_at=10)
    model, visit_totals = run_fit(), []
    for path in sorted(shared_path.glob(f"{hvd.rank()}-*.h5")):
        model.load_weights(str(path))
        visit_totals.append(sum(get_visit_counts(model)))
    assert visit_totals == [8, 16, 24]


@pytest.mark.parametrize("family", KERAS_VERSIONS)
def test_backup_includes_adapted_lookup_layer(family, shared_path):
    keras = get_keras(family)

    def run_fit(*callbacks):
        lookup = keras.layers.IntegerLookup(output_mode="one_hot")
        lookup.adapt(np.arange(4))
        head = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((1,), dtype="int64"), lookup, head])
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), 2)
        model.compile(optimizer, "mse", run_eagerly=True)
        early_stopping = keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
        x = np.arange(2)[:, None] + hvd.rank()
        model.fit(x, Y[:2], callbacks=[early_stopping, *callbacks], verbose=0)
        return [*head.get_weights(), *early_stopping.best_weights[-2:]]

    saved = run_fit(BackupAndRestore(shared_path, delete_checkpoint=False))
    assert_identical(run_fit(BackupAndRestore(shared_path)), saved)


def test_backup_supports_empty_shard_and_symlinked_directory(shared_path):
    if hvd.rank() == 0:
        (shared_path / "disk").mkdir()
        (shared_path / "link").symlink_to("disk")
    keras = get_keras(DEFAULT_FAMILY)
    min_batch_count = 1 if DEFAULT_FAMILY == "keras2" else 0  # Keras 2 rejects an empty epoch
    data = make_shard().batch(1).take(4 if hvd.rank() else min_batch_count)
    index_file_counts = []
    recorder = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: index_file_counts.append(
            len(list(shared_path.glob("disk/*.json")))
        )
    )
    fit_counting_model(DEFAULT_FAMILY, shared_path / "link", x=data, callbacks=[recorder])
    assert index_file_counts == [0, 1]
    assert (shared_path / "disk" / "hvd_accum.json").exists()
    run_success_callbacks()
    assert not list((shared_path / "disk").iterdir())


def test_locked_or_unwritable_directory_raises_before_training(shared_path):
    """Each rank simulates a separate job."""
    (shared_path / "file").touch()
    with use_single_rank_process_set() as single_rank_set:
        optimizer = hvd.DistributedOptimizer(make_momentum("v1"), 2, process_set=single_rank_set)
        if hvd.rank() == 0:
            hvd.save_checkpoint(shared_path / "locked", tf.Variable([1.0]), optimizer)
        hvd.allgather_object(None)
        cases = [("file/backup", "not be accessed"), ("locked", "Another running job")]
        directory, message = cases[hvd.rank()]
        with pytest.raises(hvd.CheckpointError, match=message):
            fit_counting_model(
                DEFAULT_FAMILY, shared_path / directory, 1, single_rank_set, x=make_shard().batch(1)
            )
