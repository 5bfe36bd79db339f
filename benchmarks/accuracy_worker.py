"""One rank of `accuracy.py`, which trains an example with each method and seed."""

import importlib
import json
import sys
import time
from pathlib import Path
from types import ModuleType

import numpy as np
import tensorflow as tf
from tensorflow import keras
from tensorflow_worker import limit_to_one_core

sys.path.append(str(Path(__file__).parents[1] / "examples"))


class AccuracyRecorder(keras.callbacks.Callback):
    """A callback that records the training time and the test accuracy after each epoch.

    Timing starts after `warmup_steps` batches, when tracing and compilation are complete, and
    excludes evaluation. The time of those batches is extrapolated from the rest of the epoch.
    """

    def __init__(
        self, example: ModuleType, test_data: tuple[np.ndarray, np.ndarray], warmup_steps: int
    ) -> None:
        super().__init__()
        self._example, self._test_data, self._warmup_steps = example, test_data, warmup_steps
        self._seconds = 0.0
        self.points: list[tuple[float, float]] = []

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        if not self.points and batch + 1 == self._warmup_steps:
            self._start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        timed_fraction = 1 if self.points else 1 - self._warmup_steps / self.params["steps"]
        self._seconds += (time.perf_counter() - self._start) / timed_fraction
        x, y = self._test_data
        logits = self.model.predict(x, batch_size=len(x), verbose=0)
        self.points.append((self._seconds, float(self._example.compute_accuracy(logits, y))))


def train_example(
    hvd: ModuleType, example: ModuleType, method: str, seed: int
) -> list[tuple[float, float]]:
    keras.utils.set_random_seed(seed)
    (x, y), test_data = example.load_data()
    model, adam = example.build_model(), keras.optimizers.legacy.Adam(**example.ADAM_OPTIONS)
    k = example.BATCH_SIZE // (hvd.size() * example.MICRO_BATCH_SIZE)
    if method == "horovod":
        optimizer = hvd.DistributedOptimizer(
            adam,
            backward_passes_per_step=k,
            average_aggregated_gradients=True,
            sparse_as_dense=True,
        )
        examples = tf.data.Dataset.from_tensor_slices((x, y)).take(
            len(x) // hvd.size() * hvd.size()
        )
        local_examples = examples.shard(hvd.size(), hvd.rank()).shuffle(len(x), seed)
        data = local_examples.batch(example.MICRO_BATCH_SIZE)
    else:
        outer_optimizer = keras.optimizers.legacy.SGD(0.7, momentum=0.9, nesterov=True)
        local_sgd_options = (
            {"sync_every": 10, "outer_optimizer": outer_optimizer} if method == "diloco" else {}
        )
        sizes = example.BATCH_SIZE, example.MICRO_BATCH_SIZE
        data = hvd.shard((x, y), *sizes, shuffle=True, seed=seed)
        optimizer = hvd.DistributedOptimizer(
            adam,
            aggregation_frequency=data.aggregation_frequency,
            compression=example.COMPRESSIONS.get(method, hvd.Compression.none),
            **local_sgd_options,
        )
    model.compile(optimizer, example.LOSS)
    recorder = AccuracyRecorder(example, test_data, 2 * k)
    model.fit(data, epochs=example.EPOCHS, callbacks=[recorder], verbose=0)
    return recorder.points


def main(example_name: str, seed_count: str, results_path: str, *methods: str) -> None:
    limit_to_one_core(has_transfer_thread=True)
    library = "horovod" if methods == ("horovod",) else "hvd_accum"
    hvd, example = map(importlib.import_module, (f"{library}.tensorflow.keras", example_name))
    hvd.init()
    curves = {
        method: [train_example(hvd, example, method, seed) for seed in range(int(seed_count))]
        for method in methods
    }
    if hvd.rank() == 0:
        Path(results_path).write_text(json.dumps(curves))


if __name__ == "__main__":
    main(*sys.argv[1:])
