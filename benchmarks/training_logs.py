"""The cost of `TensorBoardStats(update_freq=10)` under `fit`, which should be below 1%.

`python training_logs.py` trains a small MLP, which suits a CPU. `python training_logs.py
transformer` trains a model of `gpu_models.py` in bfloat16, and `--narrow` its narrow version in
float32. Each variant has its own model, and their rounds are interleaved. The second variant
without logs shows the noise. Under `horovodrun`, the ranks train together.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from gpu import get_synchronized_time
from gpu_models import MODELS, Workload
from tensorflow import keras

import hvd_accum as hvd

K = 4
#: The `update_freq` of each variant.
VARIANTS = {"no logs": None, "no logs, again": None, "every 10 updates": 10, "every update": 1}


def build_small_mlp(random: np.random.Generator, narrow: bool) -> Workload:
    """Build three layers of 512 units: 0.7M weights, on 256 examples."""
    layers = [keras.layers.Dense(512, "relu") for _ in range(3)]
    model = keras.Sequential([keras.Input((256,)), *layers, keras.layers.Dense(16)])
    return model, random.random((256, 256), "float32"), random.integers(16, size=256, dtype="int32")


def make_timer(workload: Workload, update_freq: int | None, log_dir: str) -> Callable[[int], float]:
    """Return a function that trains for a number of updates, and returns their mean seconds."""
    model, *batch = workload
    dataset = tf.data.Dataset.from_tensors(tuple(batch)).repeat()
    schedule = keras.optimizers.schedules.CosineDecay(1e-5, 100_000)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.AdamW(schedule), K)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=True)

    def time_updates(update_count: int) -> float:
        boundaries, times = (K, K * (update_count + 1)), []

        def record_time(batch: int, logs: object) -> None:
            if batch in boundaries:
                times.append(get_synchronized_time())

        callbacks = [
            hvd.callbacks.AccumulationCallback(),
            keras.callbacks.LambdaCallback(on_train_batch_begin=record_time),
        ]
        if update_freq:
            callbacks.append(hvd.callbacks.TensorBoardStats(log_dir, update_freq=update_freq))
        step_count = K * (update_count + 2)
        model.fit(
            dataset, steps_per_epoch=step_count, callbacks=callbacks, shuffle=False, verbose=0
        )
        return (times[1] - times[0]) / update_count

    time_updates(10)
    return time_updates


def main() -> None:
    builders = {"small_mlp": build_small_mlp, **MODELS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["small_mlp"], help=f"any of {list(builders)}")
    parser.add_argument("--narrow", action="store_true", help="run the narrow models, for a CPU")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--updates", type=int, default=20, help="per round; a multiple of 10")
    arguments = parser.parse_args()
    hvd.init()
    if tf.config.get_visible_devices("GPU") and not arguments.narrow:
        keras.mixed_precision.set_global_policy("mixed_bfloat16")
    if hvd.rank() == 0:
        print(f"| model | variant | update, ms | overhead, ms |\n{'|---' * 4}|")
    for model_name in arguments.models:
        with tempfile.TemporaryDirectory() as log_dir:
            timers = []
            for update_freq in VARIANTS.values():
                random = np.random.default_rng(hvd.rank())
                workload = builders[model_name](random, arguments.narrow)
                timers.append(make_timer(workload, update_freq, log_dir))
            rounds = [[t(arguments.updates) for t in timers] for _ in range(arguments.rounds)]
        milliseconds = 1e3 * np.transpose(rounds)
        for name, values in zip(VARIANTS, milliseconds) if hvd.rank() == 0 else ():
            overhead = statistics.median(values - milliseconds[0])
            cells = f"{overhead:+.2f} ({overhead / statistics.median(milliseconds[0]):+.1%})"
            print(f"| {model_name} | {name} | {statistics.median(values):.2f} | {cells} |")


if __name__ == "__main__":
    main()
