"""Train with `micro_batch_size="auto"` while the allocator has a real limit, on a CPU or a GPU.

Rank 1 has half of rank 0's memory, and rank 0 loses most of its memory in mid-run.
"""

import os
import sys

RANK = int(os.environ["OMPI_COMM_WORLD_RANK"])
LIMIT_MB = 256 >> RANK
os.environ |= {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_CPU_BFC_MEM_LIMIT_IN_MB": str(LIMIT_MB)}

import numpy as np
import tensorflow as tf
from tensorflow import keras

import hvd_accum as hvd

for gpu in tf.config.list_physical_devices("GPU"):
    del os.environ["TF_CPU_ALLOCATOR_USE_BFC"]
    limit = tf.config.LogicalDeviceConfiguration(memory_limit=LIMIT_MB)
    tf.config.set_logical_device_configuration(gpu, [limit])
hvd.init()
jit_compile = "--no-xla" not in sys.argv


def make_model():
    """Return a model whose activations need at least 1 MB per example."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(32, "tanh") for _ in range(4)]
    pooling = keras.layers.GlobalAveragePooling1D()
    return keras.Sequential([keras.Input((2048, 1)), *layers, pooling, keras.layers.Dense(1)])


random = np.random.default_rng(0)
y = random.normal(size=(1536, 1)).astype("float32")
x = y[:, None] + random.normal(size=(1536, 2048, 1)).astype("float32")
data, model, ballast = hvd.shard((x, y), 512, "auto"), make_model(), []
optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), data.aggregation_frequency)
model.compile(optimizer, "mse", jit_compile=jit_compile)
limits = []


def occupy_memory(batch, logs):
    limits.append(data.cursor.auto_size.limit)
    if batch == 0 and RANK == 0:
        ballast.extend(tf.fill([1 << 18], 1.0) for _ in range(170))


callback = keras.callbacks.LambdaCallback(on_train_batch_end=occupy_memory)
(loss,) = model.fit(data, callbacks=[callback], verbose=0).history["loss"]
ballast.clear()
print(f"rank {RANK}: limits {limits}")
assert 0 < limits[0] < 256 and (RANK or limits[-1] < limits[0]), limits

reference, plain_optimizer, losses = make_model(), keras.optimizers.SGD(0.1), []
weights = reference.trainable_weights


@tf.function
def compute_gradients(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(reference(x) - y))
    return loss, *tape.gradient(loss, weights)


for batch_start in range(0, len(x), 512):
    starts = range(batch_start, batch_start + 512, 16)  # the whole batch does not fit
    results = [compute_gradients(x[i : i + 16], y[i : i + 16]) for i in starts]
    batch_loss, *gradients = (tf.reduce_mean(column, 0) for column in zip(*results))
    losses.append(batch_loss)
    plain_optimizer.apply_gradients(zip(gradients, weights))
np.testing.assert_allclose(loss, np.mean(losses), rtol=1e-4)
for actual, expected in zip(model.get_weights(), reference.get_weights()):
    np.testing.assert_allclose(actual, expected, atol=1e-4)
