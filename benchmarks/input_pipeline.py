"""`hvd.shard` against a manual tf.data pipeline: hvd-accum-run -np 2 python input_pipeline.py"""

import os
import statistics
import time
from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf

import hvd_accum as hvd

MICRO_BATCH_SIZE, ROUND_COUNT = 32, 5


def preprocess_image(image: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.image.flip_left_right(tf.cast(image, tf.float32) / 255), label


def measure_microseconds_per_batch(data: Iterable[object]) -> float:
    hvd.barrier()
    start = time.perf_counter()
    # Stop at the last batch, because closing an autotuned pipeline can be slow.
    batch_times = [time.perf_counter() for _ in data]
    return 1e6 * (batch_times[-1] - start) / len(batch_times)


def compare_pipelines(
    name: str,
    arrays: tuple[np.ndarray, np.ndarray],
    as_dataset: bool,
    shuffle: bool = False,
    map_function: Callable[..., object] | None = None,
    batch_size: int = 512,
) -> None:
    source = tf.data.Dataset.from_tensor_slices(arrays)
    source = source.take(-1) if as_dataset else source  # A stream has no random access.
    manual = source.shard(hvd.size(), hvd.rank())
    manual = manual.shuffle(len(manual)) if shuffle else manual
    manual = manual.map(map_function, tf.data.AUTOTUNE) if map_function else manual
    pipelines = [
        manual.batch(MICRO_BATCH_SIZE).prefetch(tf.data.AUTOTUNE),
        hvd.shard(
            source if as_dataset else arrays,
            batch_size,
            MICRO_BATCH_SIZE,
            shuffle=shuffle,
            map=map_function,
        ),
    ]
    rounds = [list(map(measure_microseconds_per_batch, pipelines)) for _ in range(ROUND_COUNT)]
    manual_us, shard_us = map(statistics.median, zip(*rounds))
    if hvd.rank() == 0:
        kind = "Stream" if as_dataset else "Arrays"
        cells = f"{manual_us:.0f} | {shard_us:.0f} | {shard_us / manual_us - 1:+.0%}"
        print(f"| {kind} | {name} | {cells} |")


hvd.init()
cores = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, [cores[hvd.local_rank() % len(cores)]])
random = np.random.default_rng(0)
rows = random.random((300_000, 32), "float32"), np.arange(300_000)
images = random.integers(256, size=(60_000, 32, 32, 3), dtype="uint8"), np.arange(60_000)
for as_dataset in (False, True):
    compare_pipelines("Rows of 32 floats", rows, as_dataset)
    compare_pipelines("The same, shuffled", rows, as_dataset, shuffle=True)
    compare_pipelines(
        "The same, with a batch that N does not divide", rows, as_dataset, batch_size=501
    )
    compare_pipelines(
        "Images of 32 x 32, with `map`", images, as_dataset, map_function=preprocess_image
    )
