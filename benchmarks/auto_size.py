"""Time of an update with `micro_batch_size="auto"`, against every fixed size that fits.

`python auto_size.py` needs one GPU, whose memory it limits. `python auto_size.py --narrow` runs the
narrow models on a CPU, and limits TensorFlow's allocator there.
"""

import argparse
import os
import statistics
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from gpu import get_synchronized_time
from gpu_models import MODELS
from tensorflow import keras

import hvd_accum as hvd

UPDATE_COUNT = 4


def make_timer(
    model: keras.Model, batch: list[np.ndarray], batch_size: int, size: int | str
) -> Callable[[], float]:
    """Return a function that trains with micro-batches of `size`, and returns an update's time."""
    rows = np.arange(batch_size) % len(batch[0])
    source = tuple(part[rows] for part in batch)
    data = hvd.shard(source, batch_size, size, updates_per_epoch=UPDATE_COUNT + 1)
    # The wrapper has its own step function, and shares the weights to save memory.
    wrapper = keras.Sequential([keras.Input(batch[0].shape[1:], dtype=batch[0].dtype), model])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1e-5), data.aggregation_frequency)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    wrapper.compile(optimizer, loss, jit_compile=True)

    def time_update() -> float:
        times, boundaries = [], (data.aggregation_frequency - 1, len(data) - 1)

        def record_time(index: int, logs: object) -> None:
            if index in boundaries:
                times.append(get_synchronized_time())

        timer = keras.callbacks.LambdaCallback(on_train_batch_end=record_time)
        wrapper.fit(data, callbacks=[timer], verbose=0)
        return (times[1] - times[0]) / UPDATE_COUNT

    time_update()
    return time_update


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=list(MODELS))
    parser.add_argument("--narrow", action="store_true", help="run the narrow model, for a CPU")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 16, 32, 64, 128])
    parser.add_argument("--memory-mb", type=int, default=16384)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.narrow:
        os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"
        os.environ["TF_CPU_BFC_MEM_LIMIT_IN_MB"] = str(arguments.memory_mb)
    else:
        limit = tf.config.LogicalDeviceConfiguration(memory_limit=arguments.memory_mb)
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("GPU")[0], [limit]
        )
        keras.mixed_precision.set_global_policy("mixed_bfloat16")
    hvd.init()
    model, *batch = MODELS[arguments.model](np.random.default_rng(0), arguments.narrow)
    timers = {}
    for size in *arguments.sizes, "auto":
        try:
            timers[size] = make_timer(model, batch, arguments.batch_size, size)
        except tf.errors.ResourceExhaustedError:
            print(f"A size of {size} does not fit.")
    rounds = [[timer() for timer in timers.values()] for _ in range(arguments.rounds)]
    seconds = dict(zip(timers, map(statistics.median, zip(*rounds))))
    best = min(value for size, value in seconds.items() if size != "auto")
    print(
        "| model | micro_batch_size | update, ms | against the best fixed size |\n|---|---|---|---|"
    )
    for size, value in seconds.items():
        print(f"| {arguments.model} | {size} | {1e3 * value:.1f} | {value / best - 1:+.1%} |")


if __name__ == "__main__":
    main()
