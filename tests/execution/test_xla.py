"""Tests that XLA compilation and graph execution preserve the results of eager code."""

import numpy as np
import pytest
import tensorflow as tf
from oracle import (
    DEFAULT_FAMILY,
    FAMILIES,
    KERAS_VERSIONS,
    Net,
    assert_close,
    assert_matches_reference,
    get_keras,
    get_optimizer_module,
    get_slot_values,
    get_tf_variable,
    make_adam,
    make_batch,
    make_global_batch,
    make_momentum,
    make_step_function,
    train_reference,
)

import hvd_accum as hvd


def list_compiled_functions(function, *arguments):
    library = function.get_concrete_function(*arguments).graph.as_graph_def().library
    return [f.signature.name for f in library.function if f.attr["_XlaMustCompile"].b]


@pytest.mark.ranks(2)
def test_step_reading_updated_variable_falls_back_from_xla(warnings_logged):
    def train_both_nets(nets, optimizers, data):
        teacher, student = nets
        optimizers[0].apply_gradients(teacher.compute_gradients(data))
        optimizers[1].apply_gradients(
            student.compute_gradients(data, tf.reduce_sum(teacher.variables[2]))
        )

    nets, reference_nets = ([Net(seed=seed, sparse=False) for seed in (0, 1)] for _ in range(2))
    optimizers = [hvd.DistributedOptimizer(make_adam(), 1) for _ in nets]
    reference_optimizers = [make_adam(), make_adam()]
    step = make_step_function("xla", lambda data: train_both_nets(nets, optimizers, data))
    for index in range(2):
        step(make_batch(hvd.rank(), index))
        train_both_nets(reference_nets, reference_optimizers, make_global_batch([index]))
    assert_matches_reference(nets[1].variables, reference_nets[1].variables)
    assert "without XLA, as it uses" in warnings_logged[0]


@pytest.mark.ranks(1)
def test_control_flow_compiles_unless_it_contains_optimizer_call():
    weight = tf.Variable([1.0])
    optimizer = hvd.DistributedOptimizer(get_optimizer_module(DEFAULT_FAMILY).SGD(0.1), 2)
    optimizer.build([weight])

    @hvd.compiled_step
    def apply_inside_loop(count):
        for _ in tf.range(count):
            optimizer.apply_gradients([(tf.identity(weight), weight)])

    @hvd.compiled_step
    def apply_after_loop(count):
        gradient = tf.zeros(1)
        for index in tf.range(count):
            if index > 0:
                gradient += weight
        optimizer.apply_gradients([(gradient, weight)])

    apply_inside_loop(tf.constant(8))
    apply_after_loop(tf.constant(3))
    apply_after_loop(tf.constant(3))
    assert_close([weight], [[0.9**4 * 0.8]])
    assert list_compiled_functions(apply_after_loop, tf.constant(3))


@pytest.mark.ranks(1)
@pytest.mark.parametrize("family", FAMILIES)
def test_transform_can_return_gradients_unchanged(family):
    def double_last_gradient(pairs):
        return [*pairs[:-1], (2 * pairs[-1][0], pairs[-1][1])]

    net, expected = Net(family, sparse=False), Net(family, sparse=False)
    optimizer = hvd.DistributedOptimizer(make_momentum(family), 1, transform=double_last_gradient)

    def run_step():
        optimizer.apply_gradients(net.compute_gradients(make_batch(0, 0)))

    make_step_function("function", run_step)()
    make_momentum(family).apply_gradients(
        double_last_gradient(expected.compute_gradients(make_batch(0, 0)))
    )
    assert_close(net.variables, expected.variables)


@pytest.mark.ranks(1)
def test_graph_step_accepts_captured_gradient():
    weight, gradient = tf.Variable([0.0, 0.0]), tf.constant([1.0, 2.0])
    optimizer = hvd.DistributedOptimizer(get_optimizer_module(DEFAULT_FAMILY).SGD(1.0), 2)
    step = make_step_function("function", lambda: optimizer.apply_gradients([(gradient, weight)]))
    step()
    step()
    assert weight.numpy().tolist() == [-1, -2]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("family", [*FAMILIES, "ema"])
def test_graph_update_preserves_slots_of_unused_variables(family):
    def make_optimizer():
        return (
            make_momentum(use_ema=True, ema_momentum=0.5) if family == "ema" else make_adam(family)
        )

    expected, heads = ([tf.Variable([1.0], name=name) for name in "abc"] for _ in range(2))
    reference_optimizer, optimizer = make_optimizer(), hvd.DistributedOptimizer(make_optimizer(), 2)
    optimizer.build(heads)
    if hasattr(reference_optimizer, "build"):
        reference_optimizer.build(expected)

    def run_step(head):
        optimizer.apply_gradients([(v * 1 if v is heads[head] else None, v) for v in heads])

    step = make_step_function("function", run_step)
    for used_heads in (0, 1), (1, 1), (0, 0), (2, 0), (1, 0):
        reference_optimizer.apply_gradients(
            [(expected[h] * used_heads.count(h) / 2, expected[h]) for h in set(used_heads)]
        )
        for head in used_heads:
            step(head)
    assert_close(heads, expected)
    if family != "legacy":  # a legacy optimizer lists its slots in creation order
        assert_close(get_slot_values(optimizer), get_slot_values(reference_optimizer))


@pytest.mark.ranks(1)
@pytest.mark.parametrize("family", KERAS_VERSIONS)
def test_jit_compile_option_controls_update_compilation(family):
    def is_compiled(size, devices=("/CPU:0",), **option):
        variables = []
        for device in devices:
            with tf.device(device):
                variables.append(tf.Variable(tf.ones(size)))
        optimizer = hvd.DistributedOptimizer(get_optimizer_module(family).SGD(0.5), 1, **option)
        step = make_step_function(
            "function", lambda: optimizer.apply_gradients((v * 1, v) for v in variables)
        )
        step()
        assert all((v.numpy() == 0.5).all() for v in variables)
        return bool(list_compiled_functions(step))

    assert is_compiled(1 << 16) and not is_compiled(1 << 16, jit_compile=False)
    assert is_compiled(4, jit_compile=True) and not is_compiled(4)
    assert not is_compiled(1 << 16, ("/CPU:0", "/CPU:1"))


@pytest.mark.ranks(1)
@pytest.mark.parametrize("option", [{}, {"jit_compile": False}], ids=["default", "false"])
def test_model_jit_compile_false_disables_update_compilation(option, monkeypatch):
    keras, xla_flags = get_keras(DEFAULT_FAMILY), set()
    update_step = keras.optimizers.SGD.update_step

    def record_xla_context(*arguments):
        xla_flags.add(tf.__internal__.get_enclosing_xla_context() is not None)
        return update_step(*arguments)

    monkeypatch.setattr(keras.optimizers.SGD, "update_step", record_xla_context)
    model = keras.Sequential([keras.Input((256,)), keras.layers.Dense(256, use_bias=False)])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(), 1), "mse", **option)
    model.train_on_batch(np.ones((1, 256)), np.ones((1, 256)))
    assert xla_flags == {not option}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["function", "xla"])
def test_sparse_gradient_stores_and_sends_only_indexed_rows(mode):
    table = get_keras(DEFAULT_FAMILY).layers.Embedding(10_000, 4, embeddings_initializer="zeros")
    table.build(None)
    optimizer = hvd.DistributedOptimizer(get_optimizer_module(DEFAULT_FAMILY).SGD(1.0), 40)

    def run_step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(table(ids))
        optimizer.apply_gradients(zip(tape.gradient(loss, table.weights), table.weights))

    step = make_step_function(mode, run_step)
    ids = np.random.default_rng(0).integers(50, size=(hvd.size(), 40, 8))
    for batch_ids in ids[hvd.rank()]:
        step(batch_ids)
    counts = np.bincount(ids.ravel(), minlength=10_000)
    assert_matches_reference([get_tf_variable(table.weights[0])[:, 0]], [-counts / 40 / hvd.size()])
    assert optimizer.stats()["bytes_sent"] <= 50 * (4 * 4 + 8)


@pytest.mark.ranks(1)
def test_partially_failed_micro_step_does_not_affect_weights():
    net, optimizer = Net(sparse=False), hvd.DistributedOptimizer(make_momentum(), 2)

    def run_step(data, succeeds):
        (table, _), *rest = pairs = net.compute_gradients(data)
        with tf.control_dependencies([gradient for gradient, _ in rest]):
            gate = tf.numpy_function(
                lambda succeeds: np.float32(1 // int(succeeds)), [succeeds], "float32"
            )
        optimizer.apply_gradients([(table * tf.reshape(gate, ()), pairs[0][1]), *rest])

    step = make_step_function("function", run_step)
    with pytest.raises(tf.errors.OpError, match="ZeroDivisionError"):
        step(make_batch(0, 9), tf.constant(False))
    for index in range(2):
        step(make_batch(0, index), tf.constant(True))
    expected = train_reference(Net(sparse=False), make_momentum(), [make_global_batch([0, 1])])
    assert_close(net.variables, expected.variables)
