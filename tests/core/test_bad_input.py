"""Invalid input raises an error that names the cause, before any weight changes."""

import numpy as np
import pytest
import tensorflow as tf
from oracle import (
    DEFAULT_FAMILY,
    FAMILIES,
    Net,
    assert_identical,
    assert_matches_reference,
    get_keras,
    make_adam,
    make_batch,
    make_global_batch,
    make_step_function,
    needs_keras_3,
    train_reference,
)

import hvd_accum as hvd


@pytest.mark.parametrize("option_name", ["aggregation_frequency", "backward_passes_per_step"])
@pytest.mark.parametrize("k", [0, -1, 2.5, 2.0, True, "4"])
def test_invalid_frequency_is_rejected(option_name, k):
    with pytest.raises(
        (ValueError, TypeError), match=f"{option_name} must be an int of at least 1"
    ):
        hvd.DistributedOptimizer(make_adam(), **{option_name: k})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"aggregation_frequency": 2, "backward_passes_per_step": 2}, "not both"),
        ({"aggregation_frequency": 2, "average_aggregated_gradients": False}, "always averages"),
        ({"average": True, "op": 1}, "not both"),
        ({"op": 2}, "Adasum is not supported"),
        ({"op": 3}, "averaged or summed"),
        ({"compression": "fp16"}, "Compression.none"),
        ({"transform": 3}, "must be a function"),
        ({"op": 1, "gradient_predivide_factor": 2.0}, "needs op=Average"),
        ({"frequency": 2}, "frequency"),
    ],
)
def test_invalid_options_are_rejected(arguments, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        hvd.DistributedOptimizer(make_adam(), **arguments)


@pytest.mark.parametrize("family", FAMILIES)
def test_wrapping_twice_is_rejected(family):
    with pytest.raises(ValueError, match="only once"):
        hvd.DistributedOptimizer(hvd.DistributedOptimizer(make_adam(family), 2), 2)


def test_non_optimizer_is_rejected():
    with pytest.raises(TypeError, match="got 'adam'"):
        hvd.DistributedOptimizer("adam", 2)


@needs_keras_3
def test_keras_gradient_accumulation_steps_is_rejected():
    with pytest.raises(ValueError, match="gradient_accumulation_steps"):
        hvd.DistributedOptimizer(
            get_keras(DEFAULT_FAMILY).optimizers.SGD(gradient_accumulation_steps=2), 2
        )


@needs_keras_3
def test_non_tensorflow_keras_backend_is_rejected(monkeypatch):
    optimizer = make_adam()
    monkeypatch.setattr("keras.src.backend.config._BACKEND", "jax")
    with pytest.raises(ValueError, match="KERAS_BACKEND=tensorflow"):
        hvd.DistributedOptimizer(optimizer, 2)


def test_distribution_strategy_is_rejected():
    net, outer_optimizer = Net(), hvd.DistributedOptimizer(make_adam(), 2)
    pairs = net.compute_gradients(make_batch(0, 0))
    with tf.distribute.OneDeviceStrategy("/CPU:0").scope():
        with pytest.raises(ValueError, match=r"replaces tf\.distribute"):
            hvd.DistributedOptimizer(make_adam(), 2)
        with pytest.raises(ValueError, match=r"replaces tf\.distribute"):
            outer_optimizer.apply_gradients(pairs)


def test_invalid_frequency_assignment_is_rejected():
    with pytest.raises(ValueError, match="created without aggregation_frequency"):
        hvd.DistributedOptimizer(make_adam()).aggregation_frequency = 2
    with pytest.raises(ValueError, match="at least 1"):
        hvd.DistributedOptimizer(make_adam(), 2).aggregation_frequency = 0


@pytest.mark.ranks(1)
@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize(
    ("make_invalid_arguments", "message"),
    [
        (
            lambda pairs: {"grads_and_vars": [*pairs[:3], (tf.ones(1), pairs[3][1])]},
            "head has shape|head:0 has shape",
        ),
        (lambda pairs: {"grads_and_vars": [*pairs, pairs[1]]}, "listed twice"),
        (lambda pairs: {"grads_and_vars": []}, "is empty"),
        (lambda pairs: {"grads_and_vars": pairs, "weight": -1}, "not negative"),
        (lambda pairs: {"grads_and_vars": pairs, "weight": float("nan")}, "must be finite"),
        (lambda pairs: {"grads_and_vars": pairs, "weight": [1, 2]}, "must be a scalar"),
    ],
)
def test_invalid_micro_step_leaves_window_unchanged(make_invalid_arguments, message, mode):
    net, optimizer = Net(), hvd.DistributedOptimizer(make_adam(), 2)
    optimizer.apply_gradients(net.compute_gradients(make_batch(0, 0)))
    with pytest.raises(ValueError, match=message):
        make_step_function(
            mode,
            lambda: optimizer.apply_gradients(
                **make_invalid_arguments(net.compute_gradients(make_batch(0, 9)))
            ),
        )()
    optimizer.apply_gradients(net.compute_gradients(make_batch(0, 1)))
    assert_matches_reference(
        net.variables, train_reference(Net(), make_adam(), [make_global_batch([0, 1])]).variables
    )


@pytest.mark.parametrize("sum_options", [{"backward_passes_per_step": 2}, {"op": 1}])
def test_summing_optimizer_rejects_weight(sum_options):
    with pytest.raises(ValueError, match="this optimizer sums"):
        hvd.DistributedOptimizer(make_adam(), **sum_options).apply_gradients(
            Net().compute_gradients(make_batch(0, 0)), weight=2
        )


def test_apply_gradients_under_jit_compile_raises_and_suggests_compiled_step():
    net, optimizer = Net(), hvd.DistributedOptimizer(make_adam(), 2)
    step = tf.function(
        lambda: optimizer.apply_gradients(net.compute_gradients(make_batch(0, 0))), jit_compile=True
    )
    with pytest.raises(ValueError, match="compiled_step"):
        step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize(
    ("mismatch", "message"),
    [
        ("k", "disagree on K: 1 on rank 0; 2 on rank 1"),
        ("shape", r"variable 1: .*\(2,\), 'float32'\) on rank 0; .*\(3,\), 'float32'\) on rank 1"),
        ("dtype", "float32.* on rank 0; .*float64.* on rank 1"),
        ("count", "number of variables: 2 on rank 0; 1 on rank 1"),
        ("compression", "compression: none on rank 0; fp16 on rank 1"),
        ("order", "an update on rank 0; broadcast on rank 1"),
        ("weight", "on rank 1 had a weight that is negative"),
        ("index", r"rank 1, variable #0 has a sparse gradient with an index outside \[0, 4\)"),
    ],
)
def test_rank_mismatch_raises_on_all_ranks_and_is_recoverable(mismatch, message, mode):
    local_mismatch = mismatch if hvd.rank() == 1 else None
    variables = [
        tf.Variable(tf.ones((4, 2))),
        tf.Variable(
            tf.ones(
                3 if local_mismatch == "shape" else 2,
                "float64" if local_mismatch == "dtype" else "float32",
            )
        ),
    ][: 1 if local_mismatch == "count" else 2]
    optimizer = hvd.DistributedOptimizer(
        make_adam("v1"),
        2 if local_mismatch == "k" else 1,
        compression=hvd.Compression.fp16
        if local_mismatch == "compression"
        else hvd.Compression.none,
    )
    if mismatch == "weight":
        # In eager mode, a negative weight is rejected before the handshake.
        mode = "xla" if mode == "eager" else mode

    def run_step(weight):
        if local_mismatch == "order":
            return hvd.broadcast_variables(variables, 0) and None
        rows = tf.IndexedSlices(
            tf.ones((1, 2)), tf.constant([4 if local_mismatch == "index" else 3])
        )
        gradients = [rows, *map(tf.ones_like, variables[1:])]
        optimizer.apply_gradients(zip(gradients, variables), weight=weight)

    step = make_step_function(mode, run_step)
    with pytest.raises(tf.errors.FailedPreconditionError, match=message) as raised:
        for _ in range(2):
            step(tf.constant(-1.0 if local_mismatch == "weight" else 1.0))
    assert "HashTable" not in raised.value.message
    assert_identical(variables, [np.ones(v.shape, v.dtype.as_numpy_dtype) for v in variables])
    assert hvd.allgather_object(hvd.rank()) == [0, 1]
