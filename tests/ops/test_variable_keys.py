"""Tests of matching variables between ranks and runs, and of copying optimizers and models."""

import copy
import pickle

import numpy as np
import pytest
import tensorflow as tf
from models import make_examples, make_regressor
from oracle import (
    DEFAULT_FAMILY,
    KERAS_VERSIONS,
    Net,
    assert_close,
    assert_matches_reference,
    assert_same_on_all_ranks,
    get_keras,
    get_optimizer_module,
    make_batch,
    make_global_batch,
    make_momentum,
    needs_keras_3,
    train_reference,
)

import hvd_accum as hvd
import hvd_accum.tensorflow as horovod


def make_sgd(learning_rate=1.0):
    return get_optimizer_module(DEFAULT_FAMILY).SGD(learning_rate)


@pytest.mark.ranks(2)
def test_variables_match_by_name_regardless_of_order():
    order, slopes = "ba" if hvd.rank() else "ab", {"a": 1.0, "b": -10.0}
    variables = {name: tf.Variable([slopes[name] + hvd.rank()], name=name) for name in order}
    hvd.broadcast_variables(variables.values(), 0)
    optimizer = hvd.DistributedOptimizer(make_momentum(rate=1.0), 1)
    for _ in range(1 + hvd.rank()):  # rank 1's slots are then copied to rank 0
        optimizer.apply_gradients([([slopes[n] * (1 + hvd.rank())], variables[n]) for n in order])
    optimizer.flush()
    optimizer.apply_gradients([([0.0], variables[name]) for name in order])
    displacement = 1.5 + (0.9 * 1.5 + 2) * 1.9
    assert_matches_reference(
        [variables[name] for name in "ab"], [[slopes[n] * (1 - displacement)] for n in "ab"]
    )


@pytest.mark.ranks(2)
def test_duplicate_names_in_different_creation_order_raise():
    variables = [tf.Variable([0.0]), tf.Variable([0.0])]
    if hvd.rank() == 1:
        variables.reverse()
    optimizer = hvd.DistributedOptimizer(make_sgd(), 1)
    with pytest.raises(tf.errors.FailedPreconditionError, match="give them names"):
        optimizer.apply_gradients([([1.0], variable) for variable in variables])
    assert_close(variables, [[0], [0]])


@pytest.mark.ranks(2)
def test_local_variable_keeps_shared_slots_synchronized():
    shared, local = tf.Variable([1.0, 1.0]), tf.Variable([1.0])
    optimizer = hvd.DistributedOptimizer(make_momentum(rate=0.1), 2)
    optimizer.register_local_var(local)
    for step_count in (2 if hvd.rank() else 6, 2):
        for _ in range(step_count):
            optimizer.apply_gradients([(v * 1, v) for v in (shared, local)])
        optimizer.flush()
    expected, reference_optimizer = tf.Variable([1.0, 1.0]), make_momentum(rate=0.1)
    for _ in range(4):
        reference_optimizer.apply_gradients([(expected * 1, expected)])
    assert_matches_reference([shared], [expected])


@pytest.mark.ranks(2)
def test_rank_0_learning_rate_applies_to_all_ranks():
    net, optimizer = Net(), hvd.DistributedOptimizer(make_momentum(rate=0.5), 1)
    if hvd.rank() == 0:
        optimizer.learning_rate.assign(0.05)
    optimizer.apply_gradients(net.compute_gradients(make_batch(hvd.rank(), 0)))
    assert_matches_reference(
        net.variables, train_reference(Net(), make_momentum(), [make_global_batch([0])]).variables
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_sharded", [True, False])
def test_unsharded_data_logs_warning(is_sharded, warnings_logged):
    net, optimizer = Net(), hvd.DistributedOptimizer(make_momentum(), 1)
    shard_index = hvd.rank() if is_sharded else 0
    for index in range(3):
        optimizer.apply_gradients(net.compute_gradients(make_batch(shard_index, index)))
    expected_count = 1 if not is_sharded and hvd.rank() == 0 else 0
    assert sum("same data" in line for line in warnings_logged) == expected_count


@needs_keras_3
@pytest.mark.ranks(2)
def test_broadcast_skips_dropout_seed_state():
    keras = get_keras("keras3")
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dropout(0.5, seed=hvd.rank())])
    hvd.broadcast_variables(model.variables, 0)
    output = model(tf.ones((1, 64)), training=True)
    assert len(set(hvd.allgather_object(output.numpy().tobytes()))) == 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", ["Sum", "Average"])
def test_distributed_tape_with_optimizer_reduces_once(op):
    weight, op = tf.Variable([0.0]), getattr(horovod, op)
    optimizer = horovod.DistributedOptimizer(make_sgd(), op=op)
    with tf.GradientTape() as tape:
        loss = weight * (hvd.rank() + 1.0)
    gradients = horovod.DistributedGradientTape(tape, op=op).gradient(loss, [weight])
    optimizer.apply_gradients(zip(gradients, [weight]))
    assert_matches_reference([weight], [[-3 if op == horovod.Sum else -1.5]])
    assert optimizer.stats()["bytes_sent"] == 0


@pytest.mark.ranks(2)
def test_from_config_returns_independent_distributed_optimizer():
    first, weight = hvd.DistributedOptimizer(make_sgd(0.1), 2), tf.Variable([0.0])
    second = first.from_config({**first.get_config(), "learning_rate": 0.5})
    for _ in range(2):
        second.apply_gradients([([1.0 + hvd.rank()], weight)])
    assert_matches_reference([weight], [[-0.75]])
    assert int(first.iterations.numpy()) == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", KERAS_VERSIONS)
def test_copied_and_pickled_models_remain_distributed(family):
    model = make_regressor(family)
    model.compile(hvd.DistributedOptimizer(make_momentum(family), 2), "mse", run_eagerly=True)
    for duplicate in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        duplicate.run_eagerly = True
        for index in range(2):
            duplicate.train_on_batch(*make_examples(hvd.rank(), index))
        assert duplicate.optimizer.stats()["updates"] == 1
        assert_same_on_all_ranks(duplicate.weights)
    assert_close(model.weights, make_regressor(family).weights)


@pytest.mark.ranks(1)
def test_load_model_restores_schedule_position(tmp_path):
    keras, x = get_keras(DEFAULT_FAMILY), np.ones((5, 1), "float32")
    options = {"backward_passes_per_step": 4, "average_aggregated_gradients": True}

    def measure_weight_change(model):
        """Train, and return the weight's change: the sum of the rates, as the gradient is -1."""
        initial_weight = model.get_weights()[0].item()
        callbacks = [hvd.callbacks.AccumulationCallback()]
        model.fit(x, 1000 * x, batch_size=1, verbose=0, callbacks=callbacks)
        return model.get_weights()[0].item() - initial_weight

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    schedule = keras.optimizers.schedules.PolynomialDecay(1.0, 100, 0.0)
    model.compile(hvd.DistributedOptimizer(make_sgd(schedule), **options), "mae")
    measure_weight_change(model)
    model.save(tmp_path / "model.keras")
    displacement = measure_weight_change(hvd.load_model(tmp_path / "model.keras", **options))
    assert displacement == pytest.approx(float(schedule(8) + schedule(9)), abs=1e-5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("k", [1, 2])
def test_reduction_does_not_overwrite_caller_gradient(k):
    weight, gradient = tf.Variable(tf.zeros(100_000)), tf.fill([100_000], 1.0 + hvd.rank())
    optimizer = hvd.DistributedOptimizer(make_sgd(), k)
    step = tf.function(lambda value: optimizer.apply_gradients([(value, weight)]))
    for call in [step, step.python_function] * 2 * k:
        call(gradient)
    assert set(gradient.numpy()) == {1.0 + hvd.rank()} and set(weight.numpy()) == {-6.0}


@pytest.mark.ranks(2)
def test_horovod_api_averages_integer_slices_and_updates_non_member_locally():
    rows = tf.IndexedSlices(tf.constant([[4], [8]]), tf.constant([0, 1]), tf.constant([2, 1]))
    mean = horovod.allreduce(rows)
    assert mean.dtype == (rows.values / 2).dtype
    assert tf.convert_to_tensor(mean).numpy().tolist() == [[4], [8]]

    process_set, weight = horovod.add_process_set([0]), tf.Variable([0.0])
    optimizer = horovod.DistributedOptimizer(make_sgd(), process_set=process_set)
    optimizer.apply_gradients([([1.0 + hvd.rank()], weight)])
    horovod.remove_process_set(process_set)
    assert_close([weight], [[-1.0 - hvd.rank()]])


@pytest.mark.ranks(1)
def test_checkpoint_restore_ignores_unrelated_layer_classes(tmp_path):
    keras = get_keras(DEFAULT_FAMILY)

    def build_model(value):
        names = "projector", "classifier"
        layers = [keras.layers.Dense(2, kernel_initializer="zeros", name=name) for name in names]
        model = keras.Sequential([keras.Input((2,)), *layers])
        layers[0].kernel.assign(tf.fill((2, 2), value))
        return model, hvd.DistributedOptimizer(make_momentum(), 1)

    hvd.save_checkpoint(tmp_path / "before", *build_model(1.0))
    unrelated_class = type("Projector", (keras.layers.Layer,), {})
    hvd.save_checkpoint(tmp_path / "after", *build_model(2.0))
    for name, value in ("before", 1), ("after", 2):
        model, optimizer = build_model(0.0)
        hvd.restore_checkpoint(tmp_path / name, model, optimizer)
        assert [float(layer.kernel[0, 0]) for layer in model.layers] == [value, 0]
        unrelated_class.__name__ = "RenamedLayer"
