"""Tests that `hvd.shard` either yields each example once or rejects the source."""

import functools
import sys

import numpy as np
import pytest
import tensorflow as tf
from sharded_runs import get_epoch_order, make_compiled_model, make_problem
from tensorflow import keras

import hvd_accum as hvd
from hvd_accum.data import streams


def read_pass(data):
    return np.concatenate(list(data.as_numpy_iterator())).tolist()


def train_epoch(data, **options):
    weight = tf.Variable(0.0)
    sgd = tf.compat.v1.train.GradientDescentOptimizer(1.0)
    optimizer = hvd.DistributedOptimizer(sgd, data.aggregation_frequency, **options)
    for _ in data:
        optimizer.apply_gradients([(tf.ones(()), weight)])
    optimizer.flush()


def make_stream(array):
    return tf.data.Dataset.from_tensor_slices(array).take(-1)


SOURCES = {
    "strings": lambda ids: ids.astype(str),
    "one-hot rows": lambda ids: np.eye(len(ids), dtype="float32")[ids],
    "records": lambda ids: make_stream(ids.astype(str)),
    "float stream": lambda ids: make_stream(np.sin(ids[:, None] * [1.0, 2.0])),
    "ragged stream": lambda ids: make_stream(tf.ragged.range(ids)),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", SOURCES)
def test_update_rejects_two_swapped_examples_on_one_rank(kind):
    ids = np.arange(24)
    train_epoch(hvd.shard(SOURCES[kind](ids), 4, 2))
    if hvd.rank():
        ids[[17, 18]] = 18, 17
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"source of hvd\.shard"):
        train_epoch(hvd.shard(SOURCES[kind](ids), 4, 2))


@pytest.mark.ranks(2)
def test_source_check_tolerates_rounding_but_rejects_seed_or_validation_mismatch():
    x, y = make_problem(12)
    train_epoch(hvd.shard(make_stream(x * np.float32(1 + 2e-7 * hvd.rank())), 4, 2))
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"the arguments of hvd\.shard"):
        train_epoch(hvd.shard(x, 4, 2, shuffle=True, seed=hvd.rank()), sync_every=50)
    data = hvd.shard(make_stream((np.roll(x, hvd.rank(), 0), y)), 4, 2)
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"source of hvd\.shard"):
        make_compiled_model(data, run_eagerly=True).evaluate(data, verbose=0)


@pytest.mark.ranks(1)
def test_shard_accepts_only_deterministic_pipelines():
    numbers = tf.data.Dataset.range(4)
    parts = [numbers, numbers.map(lambda n: n + 4)]
    mixture = tf.data.Dataset.sample_from_datasets(parts, seed=1)
    assert read_pass(hvd.shard(mixture, 4, 2)) == list(mixture.as_numpy_iterator())
    interleaved = numbers.interleave(lambda _: numbers, num_parallel_calls=2, deterministic=False)
    for source in interleaved, numbers.map(abs, 2, deterministic=False):
        with pytest.raises(ValueError, match="deterministic=False"):
            hvd.shard(source, 4, 2)


@pytest.mark.ranks(1)
def test_shard_accepts_big_endian_array_and_oversized_batch():
    assert read_pass(hvd.shard(np.arange(5, dtype=">f4"), sys.maxsize, 2)) == [0, 1, 2, 3, 4]


@pytest.mark.ranks(1)
def test_keras_image_directory_is_fully_permuted(tmp_path, monkeypatch, warnings_logged):
    monkeypatch.setattr(streams, "_SHUFFLE_BYTES", 1 << 11)
    load_directory = write_class_directories(tmp_path, "image")
    images = load_directory(batch_size=None, image_size=(2, 2), shuffle=False)
    ((pixels, labels),) = hvd.shard(images, 24, 24, shuffle=True).as_numpy_iterator()
    order = np.random.RandomState([0, 0]).permutation(24)
    assert pixels[:, 0, 0, 0].tolist() == order.tolist() and (labels == order // 12).all()
    assert not warnings_logged
    hvd.shard(images.take(-1), 24, 24, shuffle=True)
    assert "sorted by class" in warnings_logged[0]


def encode_image(index):
    return tf.io.encode_png(tf.fill((2, 2, 3), tf.constant(index, tf.uint8))).numpy()


def encode_audio(index):
    return tf.audio.encode_wav(tf.fill((index + 1, 1), index / 128), 8000).numpy()


#: For each kind of file: its extension, its encoder, and the indices in a batch of its examples.
FILE_KINDS = {
    "image": ("png", encode_image, lambda images: images[:, 0, 0, 0]),
    "text": ("txt", lambda index: b"%d" % index, lambda texts: texts.astype(int)),
    "audio": ("wav", encode_audio, lambda clips: clips[:, 0, 0] * 128),
}


def write_class_directories(directory, kind):
    """Write 12 files in each of two classes, and return Keras's function that reads them."""
    extension, encode, _ = FILE_KINDS[kind]
    for index in range(24) if hvd.rank() == 0 else ():
        (class_directory := directory / str(index // 12)).mkdir(exist_ok=True)
        (class_directory / f"{index:02}.{extension}").write_bytes(encode(index))
    hvd.barrier()
    return functools.partial(getattr(keras.utils, f"{kind}_dataset_from_directory"), directory)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", FILE_KINDS)
def test_keras_directory_with_default_arguments_is_permuted_like_arrays(kind, shared_path):
    load_directory = write_class_directories(shared_path, kind)
    np.random.seed(hvd.rank())  # Keras draws the seed of its file order from NumPy
    dataset = load_directory()
    if kind == "audio":
        with pytest.raises(ValueError, match="output_sequence_length"):
            hvd.shard(dataset, 24, 12, shuffle=True)
        ((clips, _),) = hvd.shard(load_directory(ragged=True), 24, 12, shuffle=True)
        assert (clips.row_lengths().numpy() == get_epoch_order(24, 0, 0)[hvd.rank() :: 2] + 1).all()
        dataset = load_directory(output_sequence_length=4)
    with pytest.raises(ValueError, match=r"Pass shuffle=True to hvd\.shard"):
        hvd.shard(dataset, 24, 12)
    data = hvd.shard(dataset, 24, 12, shuffle=True)
    for epoch in range(2):
        ((examples, labels),) = data.as_numpy_iterator()
        expected = get_epoch_order(24, epoch, 0)[hvd.rank() :: 2]
        np.testing.assert_allclose(FILE_KINDS[kind][2](examples), expected, atol=1e-3)
        np.testing.assert_array_equal(labels, expected // 12)
    train_epoch(data)  # compares the ranks' checksums


@pytest.mark.ranks(2)
def test_keras_directory_split_yields_each_file_once(shared_path):
    load_directory = write_class_directories(shared_path, "image")
    training, validation = load_directory(
        image_size=(2, 2), label_mode="categorical", validation_split=0.25, subset="both", seed=1
    )
    indices = []
    for dataset, shuffle in (training, True), (validation, False):
        ((images, labels),) = hvd.shard(dataset, 24, 12, shuffle=shuffle).as_numpy_iterator()
        np.testing.assert_array_equal(labels, np.eye(2)[images[:, 0, 0, 0].astype(int) // 12])
        indices += images[:, 0, 0, 0].tolist()
    assert sorted(np.concatenate(hvd.allgather_object(indices))) == list(range(24))
    with pytest.raises(ValueError, match=r"unchanged, and transform it with hvd\.shard's map"):
        hvd.shard(training.map(lambda x, y: (x / 255, y)), 24, 12, shuffle=True)


def build_visit_counter(row_count, data):
    """Return a model whose weight i counts the uses of example i, in updates of four examples."""
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((row_count,)), layer])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(4.0), data.aggregation_frequency)
    model.compile(optimizer, "mae", run_eagerly=True)
    return model


def shard_identity(row_count, **options):
    source = np.eye(row_count, dtype="float32"), np.full((row_count, 1), 100, "float32")
    return hvd.shard(source, 4, 2, **options)


def count_visits(model):
    return model.get_weights()[0].ravel().round().astype(int).tolist()


@pytest.mark.ranks(1)
def test_take_reshuffles_in_each_pass_and_fit_epoch():
    data = hvd.shard(np.arange(16), 4, 2, shuffle=True)
    assert read_pass(data.take(2)) != read_pass(data.take(2))
    data = shard_identity(16, shuffle=True)
    model = build_visit_counter(16, data)
    model.fit(data.take(2), epochs=3, shuffle=False, verbose=0)
    orders = [np.random.RandomState([0, epoch]).permutation(16)[:4] for epoch in range(3)]
    assert count_visits(model) == np.bincount(np.ravel(orders), minlength=16).tolist()


@pytest.mark.ranks(1)
@pytest.mark.parametrize("stage", ["with_options", "filter"])
def test_fit_resumes_derived_dataset_with_each_example_once(stage, tmp_path):
    def fit_model(failing_batch):
        data = shard_identity(12, shuffle=True)
        model = build_visit_counter(12, data)
        argument = tf.data.Options() if stage == "with_options" else lambda x, y: True
        failing_callback = keras.callbacks.LambdaCallback(
            on_batch_begin=lambda b, logs: 1 / (b - failing_batch)
        )
        callbacks = [failing_callback, hvd.callbacks.BackupAndRestore(tmp_path, save_freq=2)]
        derived = getattr(data, stage)(argument)
        model.fit(derived, epochs=2, callbacks=callbacks, shuffle=False, verbose=0)
        return model

    with pytest.raises(ZeroDivisionError):
        fit_model(failing_batch=3)
    assert count_visits(fit_model(failing_batch=-1)) == [2] * 12


@pytest.mark.ranks(1)
@pytest.mark.parametrize("restores", [True, False])
def test_fit_skips_no_examples_after_steps_on_other_data(restores, tmp_path):
    data = shard_identity(8)
    model = build_visit_counter(8, data)
    if restores:
        model.optimizer.aggregation_frequency = 2
    model.fit(np.zeros((8, 8)), np.ones((8, 1)), batch_size=2, verbose=0)
    if restores:
        hvd.save_checkpoint(tmp_path, model, model.optimizer)
        model = build_visit_counter(8, data := shard_identity(8))
        hvd.restore_checkpoint(tmp_path, model, model.optimizer)
    model.fit(data, verbose=0)
    assert count_visits(model) == [1] * 8
