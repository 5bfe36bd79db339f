"""Sources that are read by index, and the options that count in updates."""

import sys

import h5py
import numpy as np
import pytest
import tensorflow as tf
from map_style_sources import MapStyleDataset
from sharded_runs import (
    assert_weights_close,
    fit_sharded_reference,
    get_epoch_order,
    make_compiled_model,
    make_problem,
)
from tensorflow import keras

import hvd_accum as hvd

pytestmark = pytest.mark.ranks(2)


def read_all_ranks(data):
    return hvd.allgather_object(list(data.as_numpy_iterator()))


@pytest.mark.parametrize("kind", ["map-style", "hdf5"])
def test_fit_on_indexed_source_matches_reference(kind, tmp_path):
    x, y = make_problem(21)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        source = MapStyleDataset(21, lambda index: (x[index].tolist(), y[index]))
        if kind == "hdf5":
            source = file.create_dataset("x", data=x), y
        data = hvd.shard(source, 8, 3, shuffle=True, seed=5)
        model = make_compiled_model(data)
        model.fit(data, epochs=2, verbose=0)
    assert_weights_close(model.get_weights(), fit_sharded_reference(21, 8, 2, seed=5)[0])
    assert model.optimizer.stats()["updates"] == 2 * data.updates_per_epoch == 6


def test_rank_reads_only_its_examples():
    source = MapStyleDataset(100, lambda index: {"id": index, "text": f"é{index}", "score": 0.5})
    data = hvd.shard(source, 10, 5, worker_count=0)
    assert len(source.read_indices) < 40
    source.read_indices.clear()
    batches = list(data.as_numpy_iterator())
    assert source.read_indices == list(range(hvd.rank(), 100, 2))
    assert batches[0]["text"][0].decode() == f"é{hvd.rank()}"
    assert (batches[0]["id"].dtype, batches[0]["score"].dtype) == (np.int64, np.float32)


def test_examples_of_variable_length_need_map():
    source = MapStyleDataset(6, lambda index: list(range(index + 1)))
    with pytest.raises(ValueError, match="differ in shape"):
        hvd.shard(source, 6, 3)
    (batch,) = hvd.shard(source, 6, 3, map=lambda row: tf.pad(row, [[0, 6 - tf.size(row)]]))
    assert batch.numpy().sum(1).tolist() == [[0, 3, 10], [1, 6, 15]][hvd.rank()]


def test_parts_of_fixed_and_variable_shape_reach_map_unchanged():
    def make_example(index):
        image = np.arange(index * 6, dtype="uint8").reshape(index, 2, 3)
        return {"words": ["a\0"] * (index + 1), "image": image}, [index, 1]

    def summarize_example(features, label):
        assert features["image"].shape.as_list() == [None, 2, 3]
        channel_sums = tf.reduce_sum(tf.cast(features["image"], tf.int32), [0, 1])
        return tf.strings.reduce_join(features["words"]), channel_sums, label

    data = hvd.shard(MapStyleDataset(6, make_example), 6, 3, map=summarize_example)
    ((texts, channel_sums, labels),) = data.as_numpy_iterator()
    for row, index in enumerate(range(hvd.rank(), 6, 2)):
        features, label = make_example(index)
        assert texts[row].decode() == "".join(features["words"]) and list(labels[row]) == label
        np.testing.assert_array_equal(channel_sums[row], features["image"].sum((0, 1)))


def test_batched_read_is_used_unless_subclass_overrides_single_read():
    class BatchedDataset(MapStyleDataset):
        def __getitems__(self, indices):
            return list(map(self.make_example, indices))

    class NegatedDataset(BatchedDataset):
        def __getitem__(self, index):
            return -index

    expected = np.arange(hvd.rank(), 8, 2)
    source = BatchedDataset(8, int)
    assert (next(iter(hvd.shard(source, 8, 4))).numpy() == expected).all()
    assert not source.read_indices
    assert (next(iter(hvd.shard(NegatedDataset(8, int), 8, 4))).numpy() == -expected).all()
    with pytest.raises(ValueError, match=r"example 5 .* ZeroDivisionError"):
        hvd.shard(BatchedDataset(8, lambda index: 1 / (index - 5)), 8, 4)


@pytest.mark.parametrize("is_same_source", [True, False])
def test_checksum_ignores_random_parts_and_compares_others(is_same_source):
    random, offset = np.random.default_rng(hvd.rank()), 0 if is_same_source else hvd.rank()
    source = MapStyleDataset(4, lambda index: (random.normal(size=3), [float(index + offset)]))
    data = hvd.shard(source, 4, 2)
    weight = tf.Variable(0.0)
    sgd = tf.compat.v1.train.GradientDescentOptimizer(1.0)
    optimizer = hvd.DistributedOptimizer(sgd, data.aggregation_frequency)
    if is_same_source:
        optimizer.apply_gradients([(tf.ones(()), weight)])
        assert weight.numpy() == -1
    else:
        with pytest.raises(tf.errors.FailedPreconditionError, match="different examples"):
            optimizer.apply_gradients([(tf.ones(()), weight)])


def raise_stop_iteration():
    raise StopIteration


@pytest.mark.parametrize(
    ("make_invalid_example", "message"),
    [
        (raise_stop_iteration, "example {} .* raised StopIteration"),
        (lambda: None, "Example {} .* is None"),
        (lambda: (1, 2), r"Example {} .* is \(int64\[\], int64\[\]\); expected int64"),
        (lambda: 0.5, "Example {} .*float32.*; expected int64"),
        (lambda: [1, 2], r"Example {} .* is int64\[2\]"),
    ],
)
def test_invalid_example_is_reported_with_index(make_invalid_example, message):
    def make_source(invalid_indices):
        return MapStyleDataset(99, lambda i: make_invalid_example() if i in invalid_indices else i)

    with pytest.raises(ValueError, match=message.format(98)):
        hvd.shard(make_source([98]), 4, 2)
    data = hvd.shard(make_source([2, 3]), 4, 2)  # these are not among the sampled examples
    with pytest.raises(tf.errors.OpError, match=message.format(2 + hvd.rank())):
        list(data)


def test_shard_rejects_sources_without_single_examples():
    class Batches(keras.utils.Sequence):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return np.ones((4, 3))

    for source in Batches(), "text", (MapStyleDataset(3, int), np.arange(4)):
        with pytest.raises(ValueError, match="returns one example"):
            hvd.shard(source, 4, 2)
    with pytest.raises(ValueError, match="no examples"):
        hvd.shard(MapStyleDataset(0, int), 4, 2)
    with pytest.raises(ValueError, match="must be finite"):
        hvd.shard(MapStyleDataset(sys.maxsize, int), 4, 2)


@pytest.mark.parametrize("kind", ["array", "stream"])
def test_drop_remainder_omits_other_examples_in_each_epoch(kind):
    source = np.arange(11) if kind == "array" else tf.data.Dataset.range(11)
    data = hvd.shard(source, 4, None, shuffle=True, drop_remainder=True)
    assert (data.updates_per_epoch, data.aggregation_frequency, len(data)) == (2, 1, 2)
    epochs = [set(np.ravel(read_all_ranks(data))) for _ in range(3)]
    assert list(map(len, epochs)) == [8] * 3 and len(set().union(*epochs)) > 8
    if kind == "array":
        assert epochs == [set(get_epoch_order(11, epoch, 0)[:8]) for epoch in range(3)]
    with pytest.raises(ValueError, match="would drop all 11 examples"):
        hvd.shard(source, 12, 2, drop_remainder=True)


@pytest.mark.parametrize("kind", ["array", "stream"])
def test_drop_remainder_does_not_apply_to_evaluate_and_predict(kind):
    x, y = source = make_problem(11)
    if kind == "stream":
        source = tf.data.Dataset.from_tensor_slices(source).take(-1)
    data = hvd.shard(source, 4, 2, drop_remainder=True)
    model = make_compiled_model(data)
    history = model.fit(data, validation_data=data, verbose=0).history
    assert model.optimizer.stats()["updates"] == 2
    expected = model(x).numpy()
    assert history["val_loss"] == pytest.approx([np.mean((expected - y) ** 2)], rel=1e-5)
    np.testing.assert_allclose(model.predict(data, verbose=0), expected, atol=1e-6)
