"""Tests that `hvd.shard` assigns each example once, and that training matches one process."""

import contextlib
import itertools
import random
import signal
import sys

import numpy as np
import psutil
import pytest
import tensorflow as tf
from jobs import assert_passed, get_seeds, launch_job, write_script
from sharded_runs import (
    assert_weights_close,
    fit_sharded_reference,
    get_epoch_order,
    make_compiled_model,
    make_model,
    make_problem,
    make_scheduled_adam,
    simulate_preemption_exit,
)
from tensorflow import keras

import hvd_accum as hvd


def make_stream(nest):
    """Return a dataset of the rows of `nest` that has no random access."""
    return tf.data.Dataset.from_tensor_slices(nest).take(-1)


def gather_updates(data, micro_batch_size):
    """Read one pass, and return each update's examples from all ranks."""
    batches, k = [batch.numpy().tolist() for batch in data], data.aggregation_frequency
    assert all(len(batch) <= micro_batch_size for batch in batches)
    assert set(hvd.allgather_object(len(batches))) == {len(data)}
    local_updates = [sum(batches[start : start + k], []) for start in range(0, len(batches), k)]  # noqa: RUF017
    rank_updates = itertools.zip_longest(*hvd.allgather_object(local_updates), fillvalue=[])
    return [sorted(itertools.chain(*update)) for update in rank_updates]


def split_into_batches(order, batch_size):
    return [sorted(order[start : start + batch_size]) for start in range(0, len(order), batch_size)]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("sizes", [(41, 12, 2), (41, 16, 4), (20, 7, 1), (5, 2, 4), (9, 50, 8)])
@pytest.mark.parametrize(
    "source", [np.arange, lambda n: tf.data.Dataset.range(n).filter(lambda i: True)]
)
def test_each_example_appears_once_in_expected_update(source, sizes):
    example_count, batch_size, micro_batch_size = sizes
    assert gather_updates(
        hvd.shard(source(example_count), batch_size, micro_batch_size), micro_batch_size
    ) == split_into_batches(range(example_count), batch_size)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "source", [np.arange(50), tf.data.Dataset.range], ids=["arrays", "dataset"]
)
def test_shuffle_order_depends_only_on_seed_and_epoch(source):
    source, single_rank_set = source(50) if callable(source) else source, hvd.add_process_set([0])
    tf.random.set_seed(hvd.rank())
    try:
        data = hvd.shard(source, 8, 2, shuffle=True)
        next(iter(data))  # reading one batch does not advance the epoch
        epochs = [gather_updates(data, 2) for _ in range(2)]
        assert data.epoch == 2 and epochs[0] != epochs[1] != split_into_batches(range(50), 8)
        assert gather_updates(hvd.shard(source, 8, 2, shuffle=True, seed=1), 2) != epochs[0]
        if hvd.rank() == 0:
            tf.random.set_seed(7)
            data = hvd.shard(source, 8, 8, shuffle=True, process_set=single_rank_set)
            assert [sorted(b) for b in data.repeat(2).as_numpy_iterator()] == epochs[0] + epochs[1]
    finally:
        tf.random.set_seed(None)
        hvd.remove_process_set(single_rank_set)
    if isinstance(source, np.ndarray):
        assert epochs[1] == split_into_batches(get_epoch_order(50, 1, 0).tolist(), 8)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("wrap", [lambda nest: nest, make_stream], ids=["arrays", "dataset"])
def test_shard_preserves_nests_strings_and_ragged_rows(wrap):
    words, rows = [f"é{n}" for n in range(11)], [[n] * (n % 3) for n in range(11)]
    nest = {"word": words, "number": np.arange(11)}, np.arange(11.0)
    for x, y in hvd.shard(wrap(nest), 10, 3):
        assert [word.decode() for word in x["word"].numpy()] == [words[n] for n in x["number"]]
        assert y.numpy().tolist() == x["number"].numpy().tolist()
    for row, number in hvd.shard(wrap((tf.ragged.constant(rows), np.arange(11))), 10, 3):
        assert row.to_list() == [rows[n] for n in number]


@pytest.mark.ranks(3)
@pytest.mark.slow
def test_shard_supports_mixed_dtypes_random_map_and_derived_dataset():
    table = np.array([[0.5, True]] * 9, object)
    tf.random.set_seed(1)
    data = hvd.shard(table, 9, 3, map=lambda row: (row, tf.random.uniform(())))
    ((rows, draws),) = data.as_numpy_iterator()
    tf.random.set_seed(None)
    assert rows.tolist() == [[0.5, 1.0]] * 3
    assert len(set(np.concatenate(hvd.allgather_object(draws)))) == 9

    data = hvd.shard(make_problem(13), 6, 2)
    model = make_compiled_model(data, run_eagerly=True)
    history = model.fit(data.cache(), validation_data=data.take(9), verbose=0).history
    assert_weights_close(model.get_weights(), fit_sharded_reference(13, 6, 1)[0])
    assert history["val_loss"][0] == pytest.approx(model.evaluate(data, verbose=0)[0])
    expected = model(make_problem(13)[0]).numpy()
    np.testing.assert_allclose(model.predict(data, verbose=0), expected, atol=1e-6)


@pytest.mark.ranks(1)
def test_large_array_is_not_copied():
    array, process = np.ones((1 << 13, 1 << 13), np.float32), psutil.Process()
    list(hvd.shard(array[:9], 4, 4))
    before = process.memory_info().rss
    batches = iter(hvd.shard(array, 64, 16, shuffle=True))
    assert next(batches).shape == (16, 1 << 13)
    assert process.memory_info().rss - before < array.nbytes / 4


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("sizes", "arguments"),
    [
        ((45, 16, 4), {"jit_compile": True}),
        ((22, 7, 1), {"steps_per_execution": 2, "options": {"shard_update": True}}),
        ((5, 2, 4), {"run_eagerly": True}),
    ],
)
@pytest.mark.slow
def test_fit_and_evaluate_match_keras_reference(sizes, arguments):
    example_count, batch_size, micro_batch_size = sizes
    source = tf.data.Dataset.from_tensor_slices(make_problem(example_count))
    data = hvd.shard(source, batch_size, micro_batch_size, shuffle=True, seed=3)
    model = make_compiled_model(data, **arguments)
    model.build((None, 3))
    model.optimizer.build(model.trainable_weights)
    losses = model.fit(data, epochs=2, validation_data=data, verbose=0).history["loss"]
    history = model.fit(data.map(lambda x, y: (x, y)), validation_data=data, verbose=0).history
    weights, expected = fit_sharded_reference(example_count, batch_size, 3, seed=3)
    assert_weights_close(model.get_weights(), weights)
    np.testing.assert_allclose(losses + history["loss"], expected, 1e-4)
    x, y = make_problem(example_count)
    scores = [model.evaluate(data, verbose=0)[0], history["val_loss"][0]]
    np.testing.assert_allclose(scores, np.mean((model(x) - y) ** 2), 1e-5)


def run_tape_loop(model, data, epochs, handle_step_end):
    model.optimizer.build(model.trainable_weights)  # for a rank that gets no example

    @tf.function(reduce_retracing=True)
    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        pairs = zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        model.optimizer.apply_gradients(pairs, weight=len(x))

    for _ in range(data.epoch, epochs):
        for x, y in data:
            train_step(x, y)
            handle_step_end()
        model.optimizer.flush()


@contextlib.contextmanager
def register_process_set(size):
    """Yield a process set of the first `size` ranks, or None for all ranks."""
    process_set = hvd.add_process_set(list(range(size))) if size < hvd.size() else None
    yield process_set
    hvd.barrier()
    if process_set:
        hvd.remove_process_set(process_set)


def train_until_step(stop_step, model, data, process_set, directory, save_freq):
    """Train until `stop_step`, then send SIGTERM to the last rank or exit on all ranks.

    All ranks exit only if they reach `stop_step` together.
    """
    lengths = hvd.allgather_object((len(data), data.aggregation_frequency), process_set=process_set)
    steps = itertools.count(1)

    def interrupt_at_stop_step(*_, **__):
        if next(steps) == stop_step:
            if stop_step % 2 and len(set(lengths)) == 1:
                sys.exit("a crash")
            if hvd.rank() == len(lengths) - 1:
                signal.raise_signal(signal.SIGTERM)

    def handle_step_end():
        is_preempted = hvd.preempted(process_set)
        if is_preempted:
            hvd.save_checkpoint(directory, model, model.optimizer)
            sys.exit(143)
        interrupt_at_stop_step()

    if save_freq:
        backup = hvd.callbacks.BackupAndRestore(directory, save_freq, delete_checkpoint=False)
        callbacks = [
            backup,
            keras.callbacks.LambdaCallback(on_train_batch_end=interrupt_at_stop_step),
        ]
        return model.fit(data, epochs=2, callbacks=callbacks, verbose=0).history["loss"]
    model.set_weights(make_model().get_weights())
    hvd.restore_checkpoint(directory, model, model.optimizer)
    run_tape_loop(model, data, 2, handle_step_end)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("seed", get_seeds(6))
@pytest.mark.slow
def test_random_interruptions_and_resizing_match_single_process(seed, shared_path):
    generator = random.Random(seed)
    example_count, batch_size, steps_per_execution = (
        generator.randint(8, 40),
        generator.randint(2, 12),
        generator.choice([1, 1, 3]),
    )
    for stop_step in (generator.randint(1, 8), generator.randint(1, 8), None):
        size, micro_batch_size = generator.randint(1, 3), generator.randint(1, 4)
        save_freq = generator.randint(1, 3)
        if seed % 3 == 0:
            save_freq = 0  # selects the tape loop
        with register_process_set(size) as process_set:
            if hvd.rank() >= size:
                continue
            source = make_problem(example_count)
            data = hvd.shard(
                source,
                batch_size,
                micro_batch_size,
                shuffle=True,
                seed=seed,
                process_set=process_set,
            )
            model = make_compiled_model(
                data,
                process_set,
                steps_per_execution=steps_per_execution,
                run_eagerly=steps_per_execution == 1,
            )
            with simulate_preemption_exit():
                losses = train_until_step(
                    stop_step, model, data, process_set, shared_path, save_freq
                )
            model.optimizer.flush()
    if hvd.rank() < size:
        weights, expected = fit_sharded_reference(example_count, batch_size, 2, seed)
        assert_weights_close(model.get_weights(), weights)
        if save_freq and steps_per_execution == 1:
            np.testing.assert_allclose(losses, expected, 1e-4)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("wrap", [lambda nest: nest, make_stream], ids=["arrays", "dataset"])
@pytest.mark.slow
def test_resumed_epoch_maps_only_remaining_local_examples(wrap, shared_path):
    mapped, (x, y) = [], make_problem(40)

    def record_index(number, x, y):
        with tf.control_dependencies([tf.numpy_function(mapped.append, [number], [])]):
            return tf.identity(x), y

    def fit_model(*callbacks):
        data = hvd.shard(wrap((np.arange(40), x, y)), 8, 2, map=record_index)
        model = make_compiled_model(data, run_eagerly=True)
        backup = hvd.callbacks.BackupAndRestore(shared_path, save_freq=1)
        model.fit(data, callbacks=[backup, *callbacks], verbose=0)
        return model

    with pytest.raises(ZeroDivisionError):
        fit_model(
            keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: 1 / (5 - batch))
        )
    mapped, first_run_indices = [], mapped
    assert_weights_close(fit_model().get_weights(), fit_sharded_reference(40, 8, 1)[0])
    assert first_run_indices and sorted(itertools.chain(*hvd.allgather_object(mapped))) == list(
        range(24, 40)
    )


@pytest.mark.ranks(1)
@pytest.mark.parametrize("micro_batch_size", [2, 4])
@pytest.mark.slow
def test_fit_loads_restored_position_with_integer_frequency(micro_batch_size, shared_path):
    def build_model_and_data(size):
        model = make_model()
        model.compile(
            hvd.DistributedOptimizer(make_scheduled_adam(), 8 // size), "mse", run_eagerly=True
        )
        hvd.restore_checkpoint(shared_path, model, model.optimizer)
        hvd.save_checkpoint(shared_path, model, model.optimizer)
        return model, hvd.shard(make_problem(24), 8, size)

    def save_in_mid_window(batch, logs):
        if batch == 5:
            hvd.save_checkpoint(shared_path, model, model.optimizer)

    model, data = build_model_and_data(2)
    saver = keras.callbacks.LambdaCallback(on_train_batch_end=save_in_mid_window)
    model.fit(data, callbacks=[saver], verbose=0)
    model, data = build_model_and_data(micro_batch_size)
    model.fit(data, verbose=0)
    assert_weights_close(model.get_weights(), fit_sharded_reference(24, 8, 1)[0])


@pytest.mark.ranks(1)
def test_invalid_arguments_raise_descriptive_errors():
    numbers, data = tf.data.Dataset.range(9), hvd.shard(make_problem(9), 8, 2)
    mismatched_model = make_model()
    mismatched_model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(), 3), "mse")
    never_flush = [hvd.callbacks.AccumulationCallback(flush="never")]
    for message, call in {
        "global_batch_size": lambda: hvd.shard(numbers, 0, 2),
        "seed must": lambda: hvd.shard(numbers, 4, 2, seed=None),
        "no examples": lambda: hvd.shard(numbers.take(0), 4, 2),
        "one row for each": lambda: hvd.shard((np.ones(3), np.ones(4)), 4, 2),
        "repeat": lambda: hvd.shard(numbers.repeat(), 4, 2),
        "Remove its shuffle": lambda: hvd.shard(numbers.shuffle(9, seed=1).map(abs), 4, 2),
        "unbatch": lambda: hvd.shard(numbers.batch(2).prefetch(1), 4, 2),
        "got a generator": lambda: hvd.shard((n for n in range(9)), 4, 2),
        "validation_steps": lambda: make_compiled_model(data).fit(
            data, validation_data=data, validation_steps=1
        ),
        "requires shuffle=True": lambda: hvd.shard(numbers, 4, 2, shuffle_buffer_size=3),
        "K=4": lambda: mismatched_model.fit(data),
        "steps_per_epoch": lambda: make_compiled_model(data).fit(data, steps_per_epoch=2),
        "flush=": lambda: make_compiled_model(data).fit(data, callbacks=never_flush),
        "averages": lambda: make_compiled_model(data, options={"op": hvd.Sum}),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    data = hvd.shard(make_problem(9), 8, 2)
    model = make_compiled_model(data)
    for _ in data:
        model.optimizer.accumulate((tf.ones_like(w), w) for w in model.trainable_weights)
    with pytest.raises(ValueError, match=r"optimizer\.flush"):
        iter(data)
    model.optimizer.flush()
    assert len(list(data)) == 5 and data.epoch == 1


@pytest.mark.ranks(3)
def test_update_rejects_different_sources_across_ranks():
    x, y = make_problem(12)
    data = hvd.shard((np.roll(x, hvd.rank(), 0), y), 6, 2)
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"source of hvd\.shard"):
        make_compiled_model(data, run_eagerly=True).fit(data, verbose=0)


@pytest.mark.parametrize("method", ["fit", "evaluate"])
@pytest.mark.slow
def test_first_shard_call_works_as_keras_method_argument(method, tmp_path):
    source = f"""
    import numpy as np
    from tensorflow import keras
    import hvd_accum as hvd

    hvd.init()
    x = np.random.default_rng(0).normal(size=(20, 4)).astype("float32")

    def build_model(optimizer):
        layer = keras.layers.Dense(1, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((4,)), layer])
        model.compile(optimizer, "mse")
        return model

    reference = build_model(keras.optimizers.SGD(0.1))
    if "{method}" == "fit":
        model = build_model(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), 4))
        model.fit(hvd.shard((x, x[:, :1]), 16, 2), epochs=2, verbose=0)
        reference.fit(x, x[:, :1], batch_size=16, shuffle=False, epochs=2, verbose=0)
        np.testing.assert_allclose(model.get_weights()[0], reference.get_weights()[0], atol=1e-6)
    else:
        loss = reference.evaluate(hvd.shard((x, x[:, :1]), 16, 2), verbose=0)
        np.testing.assert_allclose(loss, np.mean(x[:, 0] ** 2), 1e-6)
    print("passed on the mpi engine")
    """
    assert_passed(launch_job(2, write_script(tmp_path, source)), 2, "mpi")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("interface", ["loop", "fit"])
def test_position_counts_batches_when_step_updates_twice(interface, shared_path):
    class CriticModel(keras.Sequential):
        def train_step(self, batch):
            for _ in range(2):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(self(batch))
                weights = self.trainable_weights
                self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
            return {}

    def create_run():
        data = hvd.shard(np.arange(24, dtype="float32")[:, None], 4, None).prefetch(2)
        model = CriticModel([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(), data.aggregation_frequency))
        return data, model

    def save_after_second_batch(index, logs=None):
        if index == 1:
            hvd.save_checkpoint(shared_path, model, model.optimizer)

    data, model = create_run()
    if interface == "fit":
        callback = keras.callbacks.LambdaCallback(on_train_batch_end=save_after_second_batch)
        model.fit(data, callbacks=[callback], verbose=0)
    else:
        for index, batch in enumerate(data):
            model.train_step(batch)
            save_after_second_batch(index)
    assert data.epoch == 1
    data, model = create_run()
    hvd.restore_checkpoint(shared_path, model, model.optimizer)
    assert [int(batch[0, 0]) - hvd.rank() for batch in data] == [8, 12, 16, 20]
