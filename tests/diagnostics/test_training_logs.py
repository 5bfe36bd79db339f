"""Tests of the throughput, learning rate, loss and gradient norm, against plain Keras."""

import collections
import time

import numpy as np
import pytest
import tensorflow as tf
from models import make_dataset, make_examples, make_global_batches, make_regressor
from oracle import (
    DEFAULT_FAMILY,
    KERAS_VERSIONS,
    VOCABULARY,
    Net,
    get_keras,
    get_optimizer_module,
    get_tf_variable,
    make_batch,
    make_step_function,
    merge_duplicate_rows,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hvd_accum as hvd
from hvd_accum.core.accumulator import GradientAccumulator

#: With batches of 8, an epoch's last update has one example, so rank 1 has an empty share.
EXAMPLES = make_examples(0, 0, size=17)
BATCH_SIZE = 8
EXAMPLES_WITHOUT_REMAINDER = make_examples(0, 0, size=2 * BATCH_SIZE)


def read_scalars(log_dir, rank=0, prefix="hvd_accum"):
    """Return `{name: {step: value}}` from the run of `rank`, on all ranks."""
    scalars = collections.defaultdict(dict)
    if hvd.rank() == rank:
        run = EventAccumulator(str(log_dir / f"rank{rank}"), {"tensors": 0}).Reload()
        for tag in run.PluginTagToContent("scalars"):
            tag_prefix, name = tag.split("/")
            for event in run.Tensors(tag) if tag_prefix == prefix else ():
                assert event.step not in scalars[name]
                scalars[name][event.step] = float(tf.make_ndarray(event.tensor_proto))
    return hvd.broadcast_object(scalars, rank)


def make_schedule(family=DEFAULT_FAMILY):
    return get_keras(family).optimizers.schedules.ExponentialDecay(0.1, 1, 0.8)


def make_optimizer(family=DEFAULT_FAMILY, **settings):
    """Return an optimizer that clips every gradient of these tests."""
    module = get_optimizer_module(family)
    return module.SGD(make_schedule(family), global_clipnorm=0.05, **settings)


def split_batches(arrays):
    starts = range(0, len(arrays[0]), BATCH_SIZE)
    return [tuple(array[start : start + BATCH_SIZE] for array in arrays) for start in starts]


def compute_reference_logs(compute_loss, variables, batches):
    """Train on each whole batch with the unwrapped optimizer, and return the expected scalars."""
    optimizer, logs = make_optimizer(), collections.defaultdict(dict)
    for step, batch in enumerate(batches, 1):
        with tf.GradientTape() as tape:
            loss = compute_loss(*batch)
        gradients = tape.gradient(loss, list(map(get_tf_variable, variables)))
        pairs = merge_duplicate_rows(zip(gradients, variables))
        logs["loss"][step] = float(loss)
        logs["gradient_norm"][step] = float(tf.linalg.global_norm([g for g, _ in pairs]))
        optimizer.apply_gradients(pairs)
        logs["learning_rate"][step] = float(make_schedule()(step))
    return logs


def compute_model_logs(model, batches, loss="mse"):
    model.compile(loss=loss)
    return compute_reference_logs(
        lambda x, y, sample_weight=None: model.compute_loss(x, y, model(x), sample_weight),
        model.trainable_weights,
        [tuple(map(tf.constant, batch)) for batch in batches],
    )


def assert_logs_match(scalars, expected, steps=None):
    for name, values in expected.items():
        expected_values = {step: values[step] for step in steps or values}
        assert scalars[name] == pytest.approx(expected_values, rel=1e-4), name


def fit_sharded(model, optimizer, callbacks, arrays=EXAMPLES, epochs=2, options=None, **settings):
    data = hvd.shard(arrays, BATCH_SIZE, 3)
    optimizer = hvd.DistributedOptimizer(optimizer, data.aggregation_frequency, **options or {})
    model.compile(optimizer, **{"loss": "mse", **settings})
    model.fit(data, epochs=epochs, callbacks=callbacks, verbose=0)
    return model.optimizer


def slow_case(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        *((family, {"jit_compile": family == "keras3"}, {}) for family in KERAS_VERSIONS),
        slow_case(DEFAULT_FAMILY, {"steps_per_execution": 4}, {"shard_update": True}),
    ],
    ids=str,
)
def test_logs_match_whole_batch(family, settings, options, tmp_path):
    callback = hvd.callbacks.TensorBoardStats(tmp_path, all_ranks=True, update_freq=1)
    optimizer = fit_sharded(
        make_regressor(family), make_optimizer(family), [callback], options=options, **settings
    )
    expected = compute_model_logs(make_regressor(), split_batches(EXAMPLES) * 2)
    assert_logs_match(read_scalars(tmp_path, rank=1), expected)
    assert optimizer.stats()["learning_rate"] == pytest.approx(0.1 * 0.8**6)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", KERAS_VERSIONS)
def test_logs_exclude_loss_scale_and_overflow(family, tmp_path):
    """The second batch overflows, which halves the scale and does not count as an update."""
    x, y = make_examples(0, 0, size=3 * BATCH_SIZE)
    y[BATCH_SIZE] = np.inf
    inner_optimizer = get_optimizer_module(family).SGD(0.08)
    optimizer = get_keras(family).mixed_precision.LossScaleOptimizer(inner_optimizer)
    callback = hvd.callbacks.TensorBoardStats(tmp_path, update_freq=1)
    fit_sharded(make_regressor(family), optimizer, [callback], (x, y), epochs=1)

    first_batch, _, last_batch = split_batches((x, y))
    first_logs = compute_model_logs(make_regressor(), [first_batch])
    model = make_regressor()
    model.compile(get_keras(DEFAULT_FAMILY).optimizers.SGD(0.08), "mse", run_eagerly=True)
    model.train_on_batch(*first_batch)
    last_logs = compute_model_logs(model, [last_batch])
    expected = {n: {1: first_logs[n][1], 2: last_logs[n][1]} for n in ("loss", "gradient_norm")}
    assert_logs_match(read_scalars(tmp_path), expected | {"learning_rate": {1: 0.08, 2: 0.08}})


def make_language_model():
    keras = get_keras(DEFAULT_FAMILY)
    model = keras.Sequential(
        [
            keras.Input((2,), dtype="int32"),
            keras.layers.Embedding(VOCABULARY, 3),
            keras.layers.Dense(3),
        ]
    )
    random = np.random.default_rng(0)
    model.set_weights([random.normal(size=weight.shape) for weight in model.weights])
    return model


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reduction", ["sum_over_batch_size", slow_case("sum")])
def test_loss_counts_tokens_and_throughput_counts_rows(reduction, tmp_path):
    labels = np.random.default_rng(1).integers(3, size=(17, 2))
    labels[-1] = 1
    loss = tf.keras.losses.SparseCategoricalCrossentropy(True, 0, reduction=reduction)
    callback = hvd.callbacks.TensorBoardStats(tmp_path, update_freq=2)
    arrays = EXAMPLES[0], labels
    optimizer = fit_sharded(
        make_language_model(), make_optimizer(), [callback], arrays, loss=loss, run_eagerly=True
    )
    scalars = read_scalars(tmp_path)
    expected = compute_model_logs(make_language_model(), split_batches(arrays) * 2, loss)
    assert_logs_match(scalars, expected, steps=[2, 4, 6])
    assert list(scalars["examples_per_second"]) == [2, 4, 6]
    assert list(scalars["updates"]) == [3, 6]
    throughput = optimizer._hvd_controller.stats_collector.throughput
    assert throughput.example_count == 2 * 17 - BATCH_SIZE  # the first update is not timed


@pytest.mark.ranks(2)
def test_only_rank_0_has_callback_and_runs_out_of_data(tmp_path):
    shards = [
        [make_examples(rank, step, 2 + rank) for step in range(1 + 4 * rank)] for rank in range(2)
    ]
    model, callbacks = make_regressor(), [hvd.callbacks.AccumulationCallback()]
    if hvd.rank() == 0:
        callbacks.append(hvd.callbacks.TensorBoardStats(tmp_path, update_freq=1))
    model.compile(hvd.DistributedOptimizer(make_optimizer(), 1), "mse")
    model.fit(make_dataset(shards[hvd.rank()]), callbacks=callbacks, shuffle=False, verbose=0)
    expected = compute_model_logs(make_regressor(), make_global_batches(shards, 1))
    assert_logs_match(read_scalars(tmp_path), expected)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_schedule_of_micro_steps_logs_rate_after_update(tmp_path):
    """Five micro-steps make windows of 2, 2 and 1."""
    model, callback = make_regressor(), hvd.callbacks.TensorBoardStats(tmp_path, update_freq=1)
    model.compile(hvd.DistributedOptimizer(make_optimizer(), backward_passes_per_step=2), "mse")
    data = make_dataset([make_examples(hvd.rank(), step) for step in range(5)])
    model.fit(data, callbacks=[hvd.callbacks.AccumulationCallback(), callback], verbose=0)
    expected = {1: 0.1 * 0.8**2, 2: 0.1 * 0.8**4, 3: 0.1 * 0.8**5}
    assert read_scalars(tmp_path)["learning_rate"] == pytest.approx(expected)
    assert model.optimizer.stats()["learning_rate"] == pytest.approx(expected[3])


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_window_that_is_retried_after_out_of_memory_counts_once(tmp_path):
    """Rank 1 fails in the second update's first micro-step, and then runs two per update."""
    row_limit = tf.Variable(BATCH_SIZE)

    def allocate_memory(gradient):
        is_too_large = tf.shape(gradient)[0] > row_limit
        return gradient + tf.reduce_sum(tf.fill([tf.cast(is_too_large, tf.int64) * 2**46], 0.0))

    def lower_limit(batch, logs):
        row_limit.assign(2 if hvd.rank() else BATCH_SIZE)

    identity = tf.custom_gradient(lambda x: (tf.identity(x), allocate_memory))
    model = make_regressor(last=tf.keras.layers.Lambda(lambda x: identity(x), output_shape=(1,)))
    data = hvd.shard(EXAMPLES_WITHOUT_REMAINDER, BATCH_SIZE, "auto")
    optimizer = hvd.DistributedOptimizer(make_optimizer(), data.aggregation_frequency)
    model.compile(optimizer, "mse", jit_compile=False)
    callbacks = [
        hvd.callbacks.TensorBoardStats(tmp_path, update_freq=1),
        tf.keras.callbacks.LambdaCallback(on_train_batch_end=lower_limit),
    ]
    model.fit(data, callbacks=callbacks, verbose=0)
    assert data.cursor.auto_size.limit == 2 * hvd.rank()
    expected = compute_model_logs(make_regressor(), split_batches(EXAMPLES_WITHOUT_REMAINDER))
    assert_logs_match(read_scalars(tmp_path), expected)
    assert optimizer._hvd_controller.stats_collector.throughput.example_count == BATCH_SIZE


class StopTraining(Exception):
    pass


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_steps_continue_after_resume(shared_path):
    def stop_in_second_epoch(epoch, logs):
        if epoch == 1:
            raise StopTraining

    def fit_with_backup(*callbacks):
        backup = hvd.callbacks.BackupAndRestore(shared_path / "backup")
        stats = hvd.callbacks.TensorBoardStats(shared_path, update_freq=2)
        fit_sharded(make_regressor(), make_optimizer(), [stats, backup, *callbacks])

    with pytest.raises(StopTraining):
        fit_with_backup(tf.keras.callbacks.LambdaCallback(on_epoch_begin=stop_in_second_epoch))
    fit_with_backup()
    expected = compute_model_logs(make_regressor(), split_batches(EXAMPLES) * 2)
    assert_logs_match(read_scalars(shared_path), expected, steps=[2, 4, 6])


@pytest.mark.ranks(2)
def test_steps_continue_from_iterations_of_loaded_optimizer(tmp_path):
    optimizer = make_optimizer()
    optimizer.iterations.assign(100)
    callback = hvd.callbacks.TensorBoardStats(tmp_path, update_freq=2)
    fit_sharded(
        make_regressor(), optimizer, [callback], EXAMPLES_WITHOUT_REMAINDER, 1, run_eagerly=True
    )
    scalars = read_scalars(tmp_path)
    assert (list(scalars["loss"]), list(scalars["updates"])) == ([102], [102])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["eager", slow_case("xla")])
def test_custom_loop_logs_match_whole_batch(mode, shared_path):
    """The loop restarts from a checkpoint in the middle of the second window."""
    arrays = make_batch(0, 0, size=17)

    def train_steps(step_count):
        net, model, data = Net(), tf.keras.Model(), hvd.shard(arrays, BATCH_SIZE, 2)
        optimizer = hvd.DistributedOptimizer(make_optimizer(), data.aggregation_frequency)
        optimizer.build(net.variables)
        hvd.restore_checkpoint(shared_path / "checkpoint", net.variables, optimizer)
        model.compile(optimizer)
        callback = hvd.callbacks.TensorBoardStats(shared_path, update_freq=1)
        callbacks = tf.keras.callbacks.CallbackList([callback], model=model)
        step = make_step_function(
            mode,
            lambda *batch: optimizer.apply_gradients(
                net.compute_gradients(batch), weight=tf.shape(batch[0])[0]
            ),
        )
        callbacks.on_train_begin()
        for _, batch in zip(range(step_count), data):
            step(*batch)
        callbacks.on_train_end()
        hvd.save_checkpoint(shared_path / "checkpoint", net.variables, optimizer)
        optimizer._hvd_controller.discard_window()
        return optimizer

    train_steps(3)
    optimizer = train_steps(2)
    net = Net()
    expected = compute_reference_logs(net.compute_loss, net.variables, split_batches(arrays))
    assert_logs_match(read_scalars(shared_path), expected)
    assert optimizer._hvd_controller.stats_collector.throughput.example_count == 1


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_each_optimizer_of_custom_step_logs_its_own_loss(tmp_path):
    class TwoNetModel(tf.keras.Model):
        def call(self, x):
            return x

        def train_step(self, batch):
            for net, optimizer in zip(nets, self.net_optimizers):
                optimizer.apply_gradients(net.compute_gradients(batch))
            return {}

    arrays = make_batch(0, 0, size=16)
    nets, model, data = [Net(seed=0), Net(seed=1)], TwoNetModel(), hvd.shard(arrays, BATCH_SIZE, 3)
    model.net_optimizers = [
        hvd.DistributedOptimizer(make_optimizer(), data.aggregation_frequency) for _ in nets
    ]
    model.compile(model.net_optimizers[0])
    model.fit(data, callbacks=[hvd.callbacks.TensorBoardStats(tmp_path, update_freq=1)], verbose=0)
    for prefix, net in ("hvd_accum", Net(seed=0)), ("hvd_accum1", Net(seed=1)):
        expected = compute_reference_logs(net.compute_loss, net.variables, split_batches(arrays))
        assert_logs_match(read_scalars(tmp_path, prefix=prefix), expected)


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [{}, {"sync_every": 2}], ids=str)
def test_throughput_counts_all_ranks_and_excludes_pauses(options):
    """Each update has 8 rows in 2 micro-steps of at least 0.03 s, so the rate is below 145."""
    callback = tf.keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda _, logs: time.sleep(0.03),
        on_epoch_begin=lambda _, logs: time.sleep(0.3),
    )
    arrays, start_time = make_examples(0, 0, size=4 * BATCH_SIZE), time.perf_counter()
    optimizer = fit_sharded(
        make_regressor(), make_optimizer(), [callback], arrays, options=options, run_eagerly=True
    )
    controller = optimizer._hvd_controller
    throughput = (controller.updater.outer_controller or controller).stats_collector.throughput
    assert throughput.example_count == 64 - BATCH_SIZE * options.get("sync_every", 1)
    rate = optimizer.stats()["examples_per_second"]
    assert rate == pytest.approx(throughput.example_count / throughput.seconds)
    assert rate < 145
    assert throughput.seconds < time.perf_counter() - start_time - 2 * 0.3


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_fit_without_update_freq_captures_no_loss(tmp_path, monkeypatch):
    losses = []
    monkeypatch.setattr(GradientAccumulator, "add_loss", lambda _, loss, __: losses.append(loss))
    fit_sharded(make_regressor(), make_optimizer(), [hvd.callbacks.TensorBoardStats(tmp_path)])
    assert set(losses) == {None}
    scalars = read_scalars(tmp_path)
    assert not scalars.keys() & {"loss", "gradient_norm"}
    assert scalars["learning_rate"] == pytest.approx({3: 0.1 * 0.8**3, 6: 0.1 * 0.8**6})
    assert list(scalars["examples_per_second"]) == [3, 6]


@pytest.mark.ranks(1)
def test_stats_report_none_for_unknown_values():
    variable = tf.Variable(1.0)
    optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(0.1), 1)
    for _ in range(3):
        optimizer.apply_gradients([(tf.constant(1.0), variable)], weight=100)
    assert optimizer.stats().items() >= {"examples_per_second": None, "learning_rate": None}.items()


@pytest.mark.parametrize("update_freq", ["batch", 0, 2.5])
def test_invalid_update_freq_is_rejected(update_freq):
    with pytest.raises((TypeError, ValueError), match="update_freq must be"):
        hvd.callbacks.TensorBoardStats("logs", update_freq=update_freq)
