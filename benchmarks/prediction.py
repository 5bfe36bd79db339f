"""`predict` on 2 ranks against 1, with one core each: hvd-accum-run -np 2 python prediction.py

The optional argument is the number of rounds.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from tensorflow import keras

import hvd_accum as hvd

EXAMPLE_COUNT, MICRO_BATCH_SIZE, WIDTH = 32_768, 256, 1024
ROUND_COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 5

tf.config.threading.set_intra_op_parallelism_threads(1)
hvd.init()
core = sorted(os.sched_getaffinity(0))[hvd.local_rank()]
for thread_id in os.listdir("/proc/self/task"):
    os.sched_setaffinity(int(thread_id), [core])

hidden_layers = [keras.layers.Dense(WIDTH, "relu") for _ in range(5)]
model = keras.Sequential([keras.Input((64,)), *hidden_layers, keras.layers.Dense(10)])
x = np.random.default_rng(0).random((EXAMPLE_COUNT, 64), "float32")
data = hvd.shard(x, MICRO_BATCH_SIZE * hvd.size(), MICRO_BATCH_SIZE)
# On one core, tf.data's autotuner can delay the end of a pass by seconds. `hvd.shard` disables it.
options = tf.data.Options()
options.autotune.enabled = False
plain_data = tf.data.Dataset.from_tensor_slices(x).batch(MICRO_BATCH_SIZE).with_options(options)


def predict_on_all_ranks() -> np.ndarray:
    return model.predict(data, verbose=0)


def predict_on_first_rank() -> np.ndarray | None:
    return model.predict(plain_data, verbose=0) if hvd.rank() == 0 else None


def measure_seconds(predict: Callable[[], object]) -> float:
    from mpi4py import MPI  # importing it before `hvd.init` would start MPI

    request = MPI.COMM_WORLD.Ibarrier()
    while not request.Test():  # a blocking barrier would spin, and slow a core that shares its CPU
        time.sleep(0.002)
    start = time.perf_counter()
    predict()
    return time.perf_counter() - start


actual, expected = predict_on_all_ranks(), predict_on_first_rank()  # also the warm-up
variants = predict_on_first_rank, predict_on_all_ranks
rounds = [list(map(measure_seconds, variants)) for _ in range(ROUND_COUNT)]
if hvd.rank() == 0:
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    plain, sharded = (EXAMPLE_COUNT / statistics.median(seconds) for seconds in zip(*rounds))
    print(f"| Plain Keras, examples/s | {hvd.size()} ranks, examples/s | Speed-up |\n|---|---|---|")
    print(f"| {plain:,.0f} | {sharded:,.0f} | {sharded / plain:.2f}x |")
