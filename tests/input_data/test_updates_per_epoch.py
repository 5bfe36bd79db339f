"""Tests that `updates_per_epoch` only regroups the updates of consecutive passes into epochs."""

import gc
import itertools
import signal
import weakref

import numpy as np
import pytest
import tensorflow as tf
from sharded_runs import (
    assert_weights_close,
    fit_sharded_reference,
    get_epoch_order,
    make_compiled_model,
    make_problem,
    simulate_preemption_exit,
)
from tensorflow import keras

import hvd_accum as hvd


def make_uncounted(nest):
    return tf.data.Dataset.from_tensor_slices(nest).filter(lambda *_: True)


def make_stream(nest):
    return tf.data.Dataset.from_tensor_slices(nest).take(-1)


def gather_updates(data):
    """Read one epoch, and return each update's examples from all ranks."""
    batches, k = [batch.numpy().tolist() for batch in data], data.aggregation_frequency
    assert len(batches) == len(data) == k * data.updates_per_epoch
    updates = [list(itertools.chain(*batches[i : i + k])) for i in range(0, len(batches), k)]
    return [sorted(itertools.chain(*parts)) for parts in zip(*hvd.allgather_object(updates))]


def list_batches(example_count, batch_size, drop_remainder=False, seed=None):
    """Yield the batches of consecutive passes."""
    stop = example_count - example_count % batch_size if drop_remainder else example_count
    for index in itertools.count():
        order = get_epoch_order(example_count, index, seed).tolist()
        yield from (sorted(order[i : i + batch_size]) for i in range(0, stop, batch_size))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("wrap", "example_count", "batch_size", "micro_batch_size", "drop_remainder"),
    [
        (np.asarray, 25, 12, 2, False),
        (np.asarray, 25, 7, 1, True),
        (np.asarray, 5, 50, 1, False),
        (make_stream, 19, 6, 1, False),
        (make_uncounted, 25, 12, 3, False),
        (make_uncounted, 22, 7, 1, False),
        (make_uncounted, 25, 11, 3, True),
        (make_uncounted, 5, 2, 4, False),
    ],
)
def test_epochs_continue_in_source(
    wrap, example_count, batch_size, micro_batch_size, drop_remainder
):
    seed = 3 if wrap is np.asarray else None
    data = hvd.shard(
        wrap(np.arange(example_count)),
        batch_size,
        micro_batch_size,
        shuffle=seed is not None,
        seed=3,
        updates_per_epoch=2,
        drop_remainder=drop_remainder,
        map=lambda example: example,
    )
    expected = list_batches(example_count, batch_size, drop_remainder, seed)
    for epoch in range(5):
        if epoch in (1, 3):
            next(iter(data))  # abandons the iterator, so the next epoch must seek
        assert data.epoch == epoch
        assert gather_updates(data) == list(itertools.islice(expected, 2))


@pytest.mark.ranks(2)
def test_endless_source_is_read_once_and_never_counted():
    read_numbers = []

    def generate_numbers():
        for number in itertools.count():
            read_numbers.append(number)
            yield number

    source = tf.data.Dataset.from_generator(
        generate_numbers, output_signature=tf.TensorSpec((), tf.int64)
    )
    data = hvd.shard(source, 4, 1, updates_per_epoch=3)
    updates = [update for _ in range(4) for update in gather_updates(data)]
    assert updates == np.arange(48).reshape(12, 4).tolist()
    assert read_numbers.count(5) == 1


@pytest.mark.ranks(2)
def test_uncounted_source_has_new_order_in_each_pass():
    data = hvd.shard(make_uncounted(np.arange(20)), 5, 2, shuffle=True, updates_per_epoch=4)
    passes = [gather_updates(data) for _ in range(2)]
    assert passes[0] != passes[1]
    assert all(sorted(itertools.chain(*updates)) == list(range(20)) for updates in passes)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("wrap", "micro_batch_size"), [(tuple, "auto"), (make_uncounted, 2)], ids=["arrays", "dataset"]
)
@pytest.mark.slow
def test_resumed_fit_with_updates_per_epoch_matches_reference(wrap, micro_batch_size, shared_path):
    x, y = make_problem(25)  # 4 updates per pass, and the last has one example

    def fit_model(*callbacks):
        data = hvd.shard(wrap((x, y)), 8, micro_batch_size, updates_per_epoch=3)
        endless = tf.data.Dataset.from_tensor_slices((x, y)).repeat()
        model = make_compiled_model(data)
        history = model.fit(
            data,
            epochs=4,
            validation_data=hvd.shard(endless, 5, 2, updates_per_epoch=2),
            callbacks=[hvd.callbacks.BackupAndRestore(shared_path), *callbacks],
            verbose=0,
        )
        return model, history.history

    class Preemption(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if int(self.model.optimizer.iterations) == 7:
                signal.raise_signal(signal.SIGTERM)

    with simulate_preemption_exit():
        fit_model(Preemption())
        pytest.fail("fit was not preempted")
    model, history = fit_model()
    assert int(model.optimizer.iterations) == 12
    assert_weights_close(model.get_weights(), fit_sharded_reference(25, 8, 3)[0])
    expected_loss = np.mean(np.square(model(x[:10]) - y[:10]))
    assert history["val_loss"][-1] == pytest.approx(expected_loss, rel=1e-4)


@pytest.mark.ranks(2)
def test_restore_rejects_other_updates_per_epoch(shared_path):
    data = hvd.shard(make_problem(25), 8, 4, updates_per_epoch=2)
    model = make_compiled_model(data)
    model.fit(data, verbose=0)
    hvd.save_checkpoint(shared_path, model, model.optimizer)
    model = make_compiled_model(hvd.shard(make_problem(25), 8, 4, updates_per_epoch=3))
    with pytest.raises(ValueError, match="The updates_per_epoch of"):
        hvd.restore_checkpoint(shared_path, model, model.optimizer)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("updates_per_epoch", [None, 2])
def test_unequal_source_lengths_fail_before_first_batch(updates_per_epoch):
    data = hvd.shard(make_problem(16 + hvd.rank()), 8, 2, updates_per_epoch=updates_per_epoch)
    callback = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: pytest.fail("it started"))
    with pytest.raises(Exception, match=r"arguments of hvd.shard(.|\n)*17"):
        make_compiled_model(data).fit(data, callbacks=[callback], verbose=0)


@pytest.mark.ranks(1)
def test_updates_per_epoch_rejects_bad_input():
    with pytest.raises(ValueError, match="updates_per_epoch"):
        hvd.shard(np.arange(9), 4, 2, updates_per_epoch=0)
    with pytest.raises(ValueError, match="or pass updates_per_epoch"):
        hvd.shard(tf.data.Dataset.range(9).repeat(), 4, 2)
    with pytest.raises(ValueError, match="has no examples"):
        hvd.shard(make_uncounted(np.arange(0)), 4, 2, updates_per_epoch=2)
    with pytest.raises(ValueError, match="would drop all 3 examples"):
        hvd.shard(make_uncounted(np.arange(3)), 4, 2, updates_per_epoch=2, drop_remainder=True)


@pytest.mark.ranks(1)
def test_dropped_data_frees_source_and_idle_iterator():
    source = np.arange(40)
    reference = weakref.ref(source)
    batches = hvd.shard(source, 4, 2, updates_per_epoch=2).batch(2)
    del source
    gc.collect()
    assert [batch.numpy().max() for _ in range(2) for batch in batches] == [3, 7, 11, 15]
    del batches
    for _ in range(3):  # TensorFlow releases a traced function in stages
        gc.collect()
    assert reference() is None
