"""Time and peak memory of a window under XLA, against the baseline and Keras's accumulation.

`python gpu.py` needs one GPU, and trains in bfloat16. `python gpu.py --narrow` runs the narrow
models in float32 on a CPU. The variants of a model are interleaved in one process, so XLA selects
the same kernels for them. Under `horovodrun`, the hvd_accum variants reduce over the ranks.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from gpu_models import MODELS
from tensorflow import keras

import hvd_accum as hvd

VARIANTS = ("baseline", "keras", "compiled_step", "fit")


def get_synchronized_time() -> float:
    tf.test.experimental.sync_devices()
    return time.perf_counter()


def get_gpu_memory(statistic: str) -> int:
    """Return the allocator's `statistic`, "current" or "peak", in bytes, or 0 without a GPU."""
    has_gpu = tf.config.get_visible_devices("GPU")
    return tf.config.experimental.get_memory_info("GPU:0")[statistic] if has_gpu else 0


class Variant:
    """One implementation of training. Each reads its micro-batches from a dataset on the host."""

    def __init__(self, name: str, model_name: str, narrow: bool, k: int) -> None:
        initial_bytes = get_gpu_memory("current")
        keras.utils.set_random_seed(0)
        self.name, self._k = name, k
        self.model, *batch = MODELS[model_name](np.random.default_rng(hvd.rank()), narrow)
        self._dataset = tf.data.Dataset.from_tensors(tuple(batch)).repeat()
        self._loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        accumulation = {"gradient_accumulation_steps": k} if name == "keras" else {}
        self._optimizer = keras.optimizers.AdamW(1e-5, **accumulation)
        if name in ("compiled_step", "fit"):
            self._optimizer = hvd.DistributedOptimizer(self._optimizer, k)
        #: Runs one warm-up window and then the given number, and returns their mean seconds.
        self.time_windows = (
            self._make_fit_timer() if name in ("keras", "fit") else self._make_custom_loop_timer()
        )
        self.time_windows(2)
        self._resident_bytes = get_gpu_memory("current") - initial_bytes

    def _make_custom_loop_timer(self) -> Callable[[int], float]:
        variables, iterator = self.model.trainable_variables, iter(self._dataset)

        def compute_gradients(x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
            with tf.GradientTape() as tape:
                loss = self._loss(y, self.model(x, training=True))
            return tape.gradient(loss, variables)

        def apply_gradients(gradients: list[tf.Tensor], **arguments: Any) -> None:
            self._optimizer.apply_gradients(zip(gradients, variables), **arguments)

        backward = tf.function(compute_gradients, jit_compile=True)
        update = tf.function(apply_gradients, jit_compile=True)
        step = hvd.compiled_step(
            lambda x, y: apply_gradients(compute_gradients(x, y), weight=tf.shape(x)[0])
        )

        def run_window() -> None:
            for _ in range(self._k - 1):
                (backward if self.name == "baseline" else step)(*next(iterator))
            if self.name == "baseline":
                update(backward(*next(iterator)))
            else:
                step(*next(iterator))

        def time_windows(window_count: int) -> float:
            run_window()
            start = get_synchronized_time()
            for _ in range(window_count):
                run_window()
            return (get_synchronized_time() - start) / window_count

        self._optimizer.build(variables)
        return time_windows

    def _make_fit_timer(self) -> Callable[[int], float]:
        self.model.compile(self._optimizer, self._loss, jit_compile=True)
        callbacks = [hvd.callbacks.AccumulationCallback()] if self.name == "fit" else []

        def time_windows(window_count: int) -> float:
            boundaries, times = (self._k, self._k * (window_count + 1)), []

            def record_time(batch: int, logs: object) -> None:
                if batch in boundaries:
                    times.append(get_synchronized_time())

            timer = keras.callbacks.LambdaCallback(on_train_batch_begin=record_time)
            step_count = self._k * (window_count + 2)
            self.model.fit(
                self._dataset,
                steps_per_epoch=step_count,
                callbacks=[*callbacks, timer],
                shuffle=False,
                verbose=0,
            )
            return (times[1] - times[0]) / window_count

        return time_windows

    def measure_peak_bytes(self) -> int:
        """Return the bytes resident between windows, plus the peak allocation within a window."""
        if not (idle_bytes := get_gpu_memory("current")):
            return 0
        tf.config.experimental.reset_memory_stats("GPU:0")
        self.time_windows(1)
        return self._resident_bytes + get_gpu_memory("peak") - idle_bytes


def print_comparison(model_name: str, variants: Sequence[Variant], round_count: int) -> None:
    """Time `variants` in interleaved rounds, and print one row each. The first is the baseline."""
    seconds: dict[Variant, list[float]] = {variant: [] for variant in variants}
    for _, variant in itertools.product(range(round_count), variants):
        seconds[variant].append(variant.time_windows(10))
    baseline_ms = 1e3 * statistics.median(seconds[variants[0]])
    weight_bytes = sum(4 * np.prod(weight.shape) for weight in variants[0].model.trainable_weights)
    memory_target = variants[0].measure_peak_bytes() + weight_bytes
    for variant in variants:
        window_ms = 1e3 * statistics.median(seconds[variant])
        peak_bytes = variant.measure_peak_bytes()
        cells = [model_name, variant.name, f"{window_ms:.1f}"]
        cells += [f"{window_ms - baseline_ms:+.1f} ({window_ms / baseline_ms - 1:+.1%})"]
        if peak_bytes:
            cells.append(f"{peak_bytes / 1e6:.0f} ({peak_bytes / memory_target - 1:+.1%})")
        else:
            cells.append("")
        if hvd.rank() == 0:
            print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"any of {list(MODELS)}")
    parser.add_argument("--narrow", action="store_true", help="run the narrow models, for a CPU")
    parser.add_argument("--k", type=int, default=4, help="at least 2, as Keras requires")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    hvd.init()
    if not arguments.narrow:
        if not tf.config.get_visible_devices("GPU"):
            parser.error("TensorFlow detects no GPU. Pass --narrow to run on a CPU.")
        keras.mixed_precision.set_global_policy("mixed_bfloat16")
    if hvd.rank() == 0:
        memory = "peak MB (against the baseline's plus the weights)"
        print(f"| model | variant | window, ms | overhead, ms | {memory} |\n{'|---' * 5}|")
    for model_name in arguments.models:
        variants = [Variant(name, model_name, arguments.narrow, arguments.k) for name in VARIANTS]
        print_comparison(model_name, variants, arguments.rounds)


if __name__ == "__main__":
    main()
