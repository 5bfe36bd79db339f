"""The TensorFlow worker of `contrastive.py`."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from contrastive import (
    DROPOUT_RATE,
    HEAD_WIDTH,
    TEMPERATURE,
    VOCABULARY_SIZE,
    Workload,
    time_updates,
)
from tensorflow import keras

import hvd_accum as hvd


def build_encoder(workload: Workload) -> keras.Model:
    layers, width = keras.layers, workload.width
    tokens = keras.Input((workload.sequence_length,), dtype="int32")
    x = layers.Embedding(VOCABULARY_SIZE, width)(tokens)
    for _ in range(workload.depth):
        attended = layers.MultiHeadAttention(width // HEAD_WIDTH, HEAD_WIDTH)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(DROPOUT_RATE)(attended))
        transformed = layers.Dense(width)(layers.Dense(4 * width, "relu")(x))
        x = layers.LayerNormalization()(x + layers.Dropout(DROPOUT_RATE)(transformed))
    return keras.Model(tokens, layers.UnitNormalization()(layers.GlobalAveragePooling1D()(x)))


def make_update(workload: Workload, is_cached: bool) -> Callable[[], None]:
    """Return a function that trains on one global batch, and waits for the device."""
    encoder, size = build_encoder(workload), workload.micro_batch_size
    hvd.broadcast_variables(encoder.variables)
    step_count = 1 if is_cached else workload.batch_size // hvd.size() // size
    optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(1e-5), step_count)
    shape = step_count, 2, workload.batch_size // hvd.size() // step_count, workload.sequence_length
    tokens = np.random.default_rng(hvd.rank()).integers(VOCABULARY_SIZE, size=shape, dtype="int32")
    batches = [tuple(map(tf.constant, pair)) for pair in tokens]

    def compute_loss(*texts: tf.Tensor) -> tf.Tensor:
        if is_cached:
            rows = [hvd.call_micro_batched(encoder, x, size, training=True) for x in texts]
            return hvd.losses.compute_contrastive_loss(*rows, TEMPERATURE, symmetric=False)
        logits = tf.matmul(*[encoder(x, training=True) for x in texts], transpose_b=True)
        return -tf.reduce_mean(tf.linalg.diag_part(tf.nn.log_softmax(logits / TEMPERATURE)))

    @(hvd.compiled_step if workload.uses_xla else tf.function)
    def train_step(queries: tf.Tensor, documents: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = compute_loss(queries, documents)
        weights = encoder.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return loss

    def run_update() -> None:
        losses = [train_step(*batch) for batch in batches]
        assert np.isfinite(losses[-1]) and np.isfinite(encoder.weights[-1].numpy()).all()

    return run_update


def measure_memory(workload: Workload) -> dict[str, float]:
    run_update, start = make_update(workload, is_cached=True), time.perf_counter()
    run_update()
    seconds = time.perf_counter() - start
    if workload.uses_gpu:
        tf.config.experimental.reset_memory_stats("GPU:0")  # omit the memory of XLA's autotuner
        run_update()
        peak_bytes = tf.config.experimental.get_memory_info("GPU:0")["peak"]
    else:
        peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"peak_mb": max(hvd.allgather_object(peak_bytes)) / 2**20, "seconds": seconds}


def main(suite: str, workload: Workload) -> None:
    if not workload.uses_gpu:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TF_NUM_INTRAOP_THREADS="1")
    hvd.init()
    if suite == "memory":
        result = measure_memory(workload)
    else:
        if not workload.uses_gpu:  # else independent ops of the plain step use a second core
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        updates = {"plain": make_update(workload, False), "cached": make_update(workload, True)}
        result = time_updates(updates, workload.round_count)
    if hvd.rank() == 0:
        print(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Workload(*json.loads(sys.argv[2])))
