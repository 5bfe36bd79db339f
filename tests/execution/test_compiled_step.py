"""Tests of `fit` and `compiled_step`, where a micro-step is one executable counted in Python."""

import collections

import numpy as np
import pytest
import tensorflow as tf
from models import fit_reference, make_dataset, make_examples, make_global_batches, make_regressor
from oracle import (
    DEFAULT_FAMILY,
    KERAS_VERSIONS,
    Net,
    assert_close,
    assert_identical,
    assert_matches_reference,
    concatenate_batches,
    get_keras,
    get_optimizer_module,
    get_tf_variable,
    make_adam,
    make_batch,
    make_global_batch,
    make_momentum,
    make_step_function,
    train_reference,
)
from tensorflow.python.framework import ops
from tensorflow.python.ops import script_ops

import hvd_accum as hvd
from hvd_accum.ops.transport import DLPackBuffer


@pytest.fixture
def host_events(monkeypatch):
    """Count the calls that make the host wait for a GPU. The original functions still run."""
    counts = collections.Counter()

    def count_calls(owner, attribute, event):
        original = getattr(owner, attribute)

        def count_and_call(*args, **kwargs):
            counts[event] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, attribute, count_and_call)

    count_calls(script_ops.FuncRegistry, "__call__", "python_ops")
    count_calls(tf.experimental.dlpack, "to_dlpack", "exports")
    count_calls(ops._EagerTensorBase, "_numpy", "host_reads")
    return counts


def make_compiled_step(net, optimizer):
    def run_step(data):
        optimizer.apply_gradients(net.compute_gradients(data))

    return make_step_function("xla", run_step)


def build_deep_model(family=DEFAULT_FAMILY):
    """Return a model with an embedding table and 40 dense tensors, 20 too large to be packed."""
    keras = get_keras(family)
    hidden = [keras.layers.Dense(260, "tanh") for _ in range(20)]
    return keras.Sequential(
        [keras.Input((2,), dtype="int32"), keras.layers.Embedding(11, 260), *hidden]
    )


def assert_host_is_idle_between_updates(events_by_step, k, expected_reads=0):
    """Check the events of the third window, because updates 1, 2 and 4 also compare the ranks."""
    *accumulation_steps, update = events_by_step[2 * k : 3 * k]
    assert accumulation_steps == [collections.Counter(host_reads=expected_reads)] * (k - 1)
    assert update["python_ops"] == 0 and 0 < update["exports"] <= 16


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_compiled_window_has_no_python_op_and_few_exports(host_events):
    model = build_deep_model()
    optimizer = hvd.DistributedOptimizer(get_optimizer_module(DEFAULT_FAMILY).AdamW(), 3)
    hvd.broadcast_variables(model.variables, 0)

    @hvd.compiled_step
    def run_step(token_ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(token_ids)))
        pairs = zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        optimizer.apply_gradients(pairs, weight=tf.reduce_sum(token_ids))
        return loss

    events_by_step = []
    for index in range(9):
        token_ids = tf.constant(make_examples(hvd.rank(), index)[0])
        host_events.clear()
        run_step(token_ids)
        events_by_step.append(host_events.copy())
    assert_host_is_idle_between_updates(events_by_step, 3)
    graph = run_step.tf_function.get_concrete_function(token_ids).graph
    # The outputs are the loss, and the table's indices, rows and weight ratio.
    assert [output.shape.as_list() for output in graph.outputs] == [[], [8], [8, 260], []]
    assert not {"If", "StatelessIf", "Case"} & {op.type for op in graph.get_operations()}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", KERAS_VERSIONS)
@pytest.mark.slow
def test_fit_window_has_no_python_op_and_few_exports(family, host_events):
    events_by_step = []

    class EventRecorder(get_keras(family).callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            events_by_step.append(host_events.copy())
            host_events.clear()

    model = build_deep_model(family)
    model.compile(
        hvd.DistributedOptimizer(get_optimizer_module(family).AdamW(), 3), "mse", jit_compile=True
    )
    batches = [
        (make_examples(hvd.rank(), i)[0], np.ones((4, 2, 260), "float32")) for i in range(10)
    ]
    callbacks = [hvd.callbacks.AccumulationCallback(), EventRecorder()]
    history = model.fit(make_dataset(batches), callbacks=callbacks, shuffle=False, verbose=0)
    # Keras 2 keeps steps_per_execution in a variable. Keras and hvd_accum each read it per batch.
    expected_reads = 2 if family == "keras2" else 0
    assert_host_is_idle_between_updates(events_by_step[1:], 3, expected_reads)
    assert 0 < history.history["loss"][0] < 2


@pytest.mark.ranks(1)
@pytest.mark.parametrize("family", KERAS_VERSIONS)
def test_batch_hook_receives_logs_for_every_batch(family):
    losses, batches = [], [make_examples(0, index) for index in range(4)]
    recorder = get_keras(family).callbacks.LambdaCallback(
        on_batch_end=lambda batch, logs: losses.append(logs["loss"])
    )
    model = make_regressor(family)
    model.compile(hvd.DistributedOptimizer(make_momentum(family), 2), "mse", jit_compile=True)
    callbacks = [hvd.callbacks.AccumulationCallback(), recorder]
    history = model.fit(make_dataset(batches), callbacks=callbacks, shuffle=False, verbose=0)
    assert len(set(losses)) == 4 and losses[-1] == pytest.approx(history.history["loss"][0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("k", [1, 3])
def test_gradient_buffers_are_reused_and_not_allocated_for_k_1(k):
    net, optimizer = Net(sparse=False), hvd.DistributedOptimizer(make_adam(), k)
    step = make_compiled_step(net, optimizer)
    addresses = set()
    for index in range(6):
        step(make_batch(hvd.rank(), index))
        addresses |= {
            np.from_dlpack(DLPackBuffer(tensor, "CPU")).ctypes.data
            for tensor in optimizer._hvd_controller.accumulator.read_buffers()
        }
    assert len(addresses) == (1 if k > 1 else 0)
    windows = [make_global_batch(range(start, start + k)) for start in range(0, 6, k)]
    assert_matches_reference(
        net.variables, train_reference(Net(sparse=False), make_adam(), windows).variables
    )


@pytest.mark.ranks(1)
@pytest.mark.parametrize("jit_compile", [True, False])
@pytest.mark.parametrize("source", ["learning_rate", "schedule"])
def test_update_uses_variable_values_at_call_time(source, jit_compile):
    keras = get_keras(DEFAULT_FAMILY)

    def train_model(wrap_optimizer, batches):
        learning_rate_variable = tf.Variable(0.1)

        class Schedule(keras.optimizers.schedules.LearningRateSchedule):
            def __call__(self, step):
                return learning_rate_variable.read_value()

        inner_optimizer = keras.optimizers.SGD(Schedule() if source == "schedule" else 0.1)
        variable = learning_rate_variable if source == "schedule" else inner_optimizer.learning_rate

        class Model(keras.Sequential):
            def train_step(self, data):
                variable.assign(variable * 4)
                logs = super().train_step(data)
                variable.assign(variable / 4)
                return logs

        model = Model([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="zeros")])
        model.compile(wrap_optimizer(inner_optimizer), "mse", jit_compile=jit_compile)
        model.fit(make_dataset([(x / 10, y) for x, y in batches]), shuffle=False, verbose=0)
        return model.weights

    batches = [make_examples(0, index) for index in range(4)]
    actual = train_model(
        lambda inner_optimizer: hvd.DistributedOptimizer(inner_optimizer, 2), batches
    )
    assert_close(
        actual,
        train_model(lambda inner_optimizer: inner_optimizer, make_global_batches([batches], 2)),
    )


@pytest.mark.ranks(1)
def test_step_reads_variable_written_by_transform():
    weight, norm = tf.Variable([0.0, 0.0]), tf.Variable(0.0)

    def record_norm(pairs):
        norm.assign(tf.norm(pairs[0][0]))
        return pairs

    optimizer = hvd.DistributedOptimizer(make_momentum(), 2, transform=record_norm)

    @hvd.compiled_step
    def run_step(gradient):
        optimizer.apply_gradients([(gradient, weight)])
        return norm

    assert [float(run_step(tf.constant([3.0, 4.0]))) for _ in range(2)] == [0, 5]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("has_loss_scaler", [False, True])
def test_reading_learning_rate_after_apply_gradients_keeps_xla(has_loss_scaler, warnings_logged):
    net, inner_optimizer = Net(), make_momentum()
    scaler = get_keras(DEFAULT_FAMILY).mixed_precision.LossScaleOptimizer
    optimizer = hvd.DistributedOptimizer(
        scaler(inner_optimizer) if has_loss_scaler else inner_optimizer, 1
    )

    @hvd.compiled_step
    def run_step(data):
        optimizer.apply_gradients(net.compute_gradients(data))
        return inner_optimizer.learning_rate

    assert float(run_step(make_batch(0, 0))) == pytest.approx(0.05)
    assert warnings_logged == [] and optimizer.stats()["updates"] == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("first_mode", ["eager", "function", "xla"])
@pytest.mark.slow
def test_execution_modes_share_one_window(first_mode, k):
    net, optimizer = Net(), hvd.DistributedOptimizer(make_adam(), k)

    def run_step(data):
        optimizer.apply_gradients(net.compute_gradients(data), weight=tf.shape(data[0])[0])

    steps = {mode: make_step_function(mode, run_step) for mode in ("eager", "function", "xla")}
    modes = [first_mode, "xla", "function", "eager", "function", "xla"]

    def get_batch_size(rank, step):
        return 2 + (rank + step) % 2

    for index, mode in enumerate(modes):
        steps[mode](make_batch(hvd.rank(), index, get_batch_size(hvd.rank(), index)))
        assert int(optimizer.num_accumulated) == (index + 1) % k
    windows = [
        make_global_batch(range(start, start + k), get_batch_size) for start in range(0, 6, k)
    ]
    assert_matches_reference(net.variables, train_reference(Net(), make_adam(), windows).variables)


@pytest.mark.ranks(2)
def test_changing_k_from_1_does_not_retrace():
    net, optimizer = Net(), hvd.DistributedOptimizer(make_adam(), 1)
    step = make_compiled_step(net, optimizer)
    step(make_batch(hvd.rank(), 0))
    trace_count, optimizer.aggregation_frequency = step.experimental_get_tracing_count(), 3
    for index in range(1, 4):
        step(make_batch(hvd.rank(), index))
    assert step.experimental_get_tracing_count() == trace_count
    expected = train_reference(
        Net(), make_adam(), [make_global_batch([0]), make_global_batch([1, 2, 3])]
    )
    assert_matches_reference(net.variables, expected.variables)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("form", ["method", "nested", "two_calls", "later_fallback"])
@pytest.mark.slow
def test_compiled_step_call_variants_match_reference(form, warnings_logged):
    net, optimizer = Net(), hvd.DistributedOptimizer(make_adam(), 2)

    class Trainer:
        @hvd.compiled_step
        def run_steps(self, batches, reads_weights=False):
            for pairs in [net.compute_gradients(data) for data in batches]:
                optimizer.apply_gradients(pairs)
            return get_tf_variable(net.variables[2]) if reads_weights else None

    method = Trainer().run_steps
    run_steps = tf.function(lambda batches: method(batches)) if form == "nested" else method
    batches = [make_batch(hvd.rank(), index) for index in range(4)]
    if form == "two_calls":
        run_steps(batches[:2])
        run_steps(batches[2:])
    else:
        for data in batches[:3]:
            run_steps([data])
        bias = run_steps(batches[3:], True) if form == "later_fallback" else run_steps(batches[3:])
    expected = train_reference(
        Net(), make_adam(), [make_global_batch([0, 1]), make_global_batch([2, 3])]
    )
    assert_matches_reference(net.variables, expected.variables)
    if form == "later_fallback":
        assert_close([bias], [expected.variables[2]])
    assert len(warnings_logged) == (1 if form == "later_fallback" else 0)


@pytest.mark.ranks(2)
def test_checkpoint_resumes_compiled_window_bitwise(shared_path):
    def build_training_run():
        net, optimizer = Net(), hvd.DistributedOptimizer(make_adam(), 3)
        step = make_compiled_step(net, optimizer)
        return net, optimizer, step

    net, optimizer, step = build_training_run()
    for index in range(2):
        step(make_batch(hvd.rank(), index))
    hvd.save_checkpoint(shared_path, net.variables, optimizer)
    step(make_batch(hvd.rank(), 2))
    uninterrupted_variables = net.variables
    net, optimizer, step = build_training_run()
    assert hvd.restore_checkpoint(shared_path, net.variables, optimizer) == 2
    step(make_batch(hvd.rank(), 2))
    assert_matches_reference(
        net.variables, train_reference(Net(), make_adam(), [make_global_batch(range(3))]).variables
    )
    assert_identical(net.variables, uninterrupted_variables)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("idle_call", ["flush", "join"])
def test_compiled_step_matches_reference_with_idle_rank(idle_call):
    import hvd_accum.tensorflow as horovod_api

    net, optimizer = Net(), hvd.DistributedOptimizer(make_adam(), 2)
    optimizer.build(net.variables)
    step = make_compiled_step(net, optimizer)
    for index in range(4 if hvd.rank() else 0):
        step(make_batch(hvd.rank(), index))
    if idle_call == "flush":
        optimizer.flush()
    else:
        hvd.broadcast_variables(net.variables, int(horovod_api.join()))
    windows = [
        concatenate_batches(make_batch(r, s) for r in (1, 2) for s in (i, i + 1)) for i in (0, 2)
    ]
    assert_matches_reference(net.variables, train_reference(Net(), make_adam(), windows).variables)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("jit_compile", [True, False])
@pytest.mark.slow
def test_steps_per_execution_spans_windows(jit_compile):
    data = [[make_examples(rank, step) for step in range(7)] for rank in range(2)]
    model, optimizer = make_regressor(), hvd.DistributedOptimizer(make_momentum(), 2)
    model.compile(optimizer, "mse", jit_compile=jit_compile, steps_per_execution=3)
    callbacks = [hvd.callbacks.AccumulationCallback()]
    model.fit(make_dataset(data[hvd.rank()]), callbacks=callbacks, shuffle=False, verbose=0)
    assert_matches_reference(
        model.weights,
        fit_reference(make_regressor(), make_momentum(), make_global_batches(data, 2)).weights,
    )
