"""Compression sends fewer bytes, carries its error in residuals, and does not overflow."""

import gc

import numpy as np
import pytest
import tensorflow as tf
from oracle import assert_matches_reference, assert_same_on_all_ranks

import hvd_accum as hvd

#: Bytes per value, and the worst error of one rounding, relative to the largest value.
FORMATS = {"fp16": (2, 2**-11), "bf16": (2, 2**-8), "int8": (1, 1 / 254)}


def make_compressed_sgd(name, *sizes, **options):
    variables = [tf.Variable(tf.zeros(size)) for size in sizes]
    sgd = tf.compat.v1.train.GradientDescentOptimizer(1.0)
    codec = getattr(hvd.Compression, name)
    return variables, hvd.DistributedOptimizer(sgd, 1, compression=codec, **options)


def make_gradient(rank, size, scale=1.0):
    return (np.random.default_rng([rank, size]).uniform(-1, 1, size) * scale).astype("float32")


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.slow
def test_residuals_compensate_rounding_error(name):
    """After 30 equal gradients, the error is bounded by the rounding error of one window."""
    scales = {700_001: 1.0, 5: 1e-12, 1000: 1e30}  # each tensor needs separate scale factors
    variables, optimizer = make_compressed_sgd(name, *scales)
    local_gradients = [tf.constant(make_gradient(hvd.rank(), *item)) for item in scales.items()]
    for _ in range(30):
        optimizer.apply_gradients(zip(local_gradients, variables))
    assert_same_on_all_ranks(variables)
    bytes_per_value, rounding_error = FORMATS[name]
    for variable, (size, scale) in zip(variables, scales.items()):
        expected = -30 * np.mean(
            [make_gradient(r, size, scale) for r in range(hvd.size())], 0, float
        )
        assert np.abs(variable.numpy() - expected).max() < 2.5 * rounding_error * scale
    assert optimizer.stats()["bytes_sent"] == pytest.approx(
        30 * sum(scales) * bytes_per_value, rel=0.02
    )


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("name", FORMATS)
def test_overflow_is_detected_and_excluded_from_residuals(name):
    variables, optimizer = make_compressed_sgd(name, 100, skip_nonfinite=True)
    overflowing_gradient = make_gradient(hvd.rank(), 100, 1e9)
    overflowing_gradient[3] = np.inf if hvd.rank() == 1 else 0
    for values in (overflowing_gradient, make_gradient(hvd.rank(), 100)):
        optimizer.apply_gradients([(tf.constant(values), variables[0])])
    expected = -np.mean([make_gradient(rank, 100) for rank in range(hvd.size())], 0)
    assert_matches_reference(variables, [expected], 2 * FORMATS[name][1])
    assert optimizer.stats()["skipped"] == 1


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": hvd.Compression.int8},
        {"compression": hvd.Compression.low_rank(1)},
        {"shard_update": True},
        {"sync_every": 1},
    ],
    ids=["exact", "int8", "low-rank", "sharded", "local"],
)
def test_buffers_are_freed_without_garbage_collection(options):
    weight = tf.Variable(tf.zeros((101, 103)))
    optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer(), 1, **options)
    tensor_counts = []
    gc.disable()
    try:
        for _ in range(4):
            optimizer.apply_gradients([(weight + hvd.rank() + 1, weight)])
            tensors = [
                instance
                for instance in gc.get_objects()
                if type(instance).__name__ == "EagerTensor"
            ]
            tensor_counts.append(sum(tensor.shape.num_elements() > 5000 for tensor in tensors))
            del tensors
    finally:
        gc.enable()
    assert tensor_counts[-1] <= tensor_counts[1]
