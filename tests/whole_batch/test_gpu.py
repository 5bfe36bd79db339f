"""Tests of `call_micro_batched` against a GPU's kernels and memory.

On a host with a GPU, run `pytest -m "" tests/whole_batch`: the other modules then use it too.
"""

import numpy as np
import pytest
import tensorflow as tf
from gpu_kernels import has_gpu_kernel
from oracle import assert_close, make_step_function
from tensorflow import keras

import hvd_accum as hvd

pytestmark = pytest.mark.ranks(1)


@pytest.fixture
def gpu():
    if not tf.config.list_logical_devices("GPU"):
        pytest.skip("this host has no GPU")
    return "GPU:0"


def build_encoder(width):
    """Return a model with int32 inputs, a sparse gradient, seeds and moving statistics."""
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((64,), dtype="int32"),
            layers.Embedding(100, width),
            layers.Dropout(0.1),
            layers.Dense(width, "tanh"),
            layers.GlobalAveragePooling1D(),
            layers.BatchNormalization(),
            layers.Dense(8),
        ]
    )


def make_train_step(encoder, size):
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.01), 1)

    def train_step(tokens):
        with tf.GradientTape() as tape:
            rows = [hvd.call_micro_batched(encoder, tokens, size, training=True) for _ in range(2)]
            loss = hvd.losses.compute_contrastive_loss(*rows, 1.0)
        weights = encoder.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return loss

    return train_step


def make_tokens(row_count):
    return tf.constant(np.random.default_rng(0).integers(100, size=(row_count, 64)), tf.int32)


@pytest.mark.slow
@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this build lists no GPU kernels")
def test_loops_have_gpu_kernels():
    step = make_step_function("xla", make_train_step(build_encoder(4), 4))
    library = step.get_concrete_function(make_tokens(9)).graph.as_graph_def().library
    loops = [
        f
        for f in library.function
        if f.signature.name.startswith(
            ("while_", "__inference_run_forward", "__inference_run_backward")
        )
    ]
    nodes = [node for function in loops for node in function.node_def if "CPU:0" not in node.device]
    assert {"TensorListSetItem", "GatherV2"} <= {node.op for node in nodes}
    assert [f"{node.op} {node.name}" for node in nodes if not has_gpu_kernel(node)] == []


@pytest.mark.parametrize("mode", ["xla", "function"])
def test_peak_memory_does_not_grow_with_the_activations(gpu, mode):
    """One activation takes 64 MB for a micro-batch, and 2.5 GB for the larger batch."""
    step, peaks = make_step_function(mode, make_train_step(build_encoder(4096), 64)), []
    for tokens in make_tokens(256), make_tokens(2560):
        step(tokens)
        tf.config.experimental.reset_memory_stats(gpu)
        assert np.isfinite(step(tokens))
        peaks.append(tf.config.experimental.get_memory_info(gpu)["peak"])
    assert peaks[1] - peaks[0] < 128 * 2**20


class WideLayer(keras.layers.Layer):
    """Has 512 MB of activations per example, between two products that XLA cannot fuse."""

    def __init__(self):
        super().__init__()
        initializer = keras.initializers.RandomNormal(stddev=0.01)
        self.kernel = self.add_weight(name="kernel", shape=(256, 2**14), initializer=initializer)

    def call(self, x):
        rows = x[:, None] * tf.linspace(0.0, 1.0, 2**13)[:, None]
        hidden = tf.tanh(tf.einsum("brd,dh->brh", rows, self.kernel))
        return tf.reduce_mean(tf.tanh(tf.einsum("brh,dh->brd", hidden, self.kernel)), 1)


@pytest.mark.parametrize("mode", ["xla", "function"])
def test_auto_size_fits_a_batch_that_exceeds_the_memory(gpu, mode):
    layer, x = WideLayer(), tf.random.stateless_normal((384, 256), (0, 0))

    def compute_gradient(size):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(hvd.call_micro_batched(layer, x, size)))
        return tape.gradient(loss, layer.kernel)

    step = make_step_function(mode, compute_gradient)
    actual, expected = step("auto"), step(2)
    scale = tf.reduce_max(tf.abs(expected))
    assert_close([actual / scale], [expected / scale], 1e-2)
