"""Reading map-style sources with `hvd.shard` and with PyTorch's `DataLoader`: python map_style.py

It needs torch, datasets, h5py and Pillow. Both sides shuffle, keep their workers between epochs,
and yield batches of 32 to a consumer that reads one value from each page of memory. The rates
count from an epoch's first batch, and the last column is the time until that batch.
"""

import argparse
import gc
import io
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import datasets
import h5py
import numpy as np
import psutil
import pyarrow
import tensorflow as tf
import torch
from PIL import Image

import hvd_accum as hvd

BATCH_SIZE, WORKER_COUNTS, MEMORY_ROW_COUNT = 32, (0, 1, 2), 20_000


class FunctionDataset:
    def __init__(self, length: int, make_example: Callable[[int], object]) -> None:
        self.length, self.make_example = length, make_example

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> object:
        return self.make_example(index)


def make_row_source(directory: Path) -> object:
    rows = np.random.default_rng(0).random((16_000, 32), "float32")
    return FunctionDataset(len(rows), lambda index: (rows[index], index))


def make_tensor_source(directory: Path) -> object:
    return torch.utils.data.TensorDataset(torch.rand(16_000, 32), torch.arange(16_000))


def make_python_source(directory: Path) -> object:
    return FunctionDataset(2400, lambda index: (sum(index ^ n for n in range(3000)), index))


def make_jpeg_source(directory: Path) -> object:
    pixels = np.random.default_rng(0).integers(256, size=(28, 28, 3), dtype="uint8")
    Image.fromarray(pixels).resize((224, 224)).save(jpeg := io.BytesIO(), "JPEG")
    contents = jpeg.getvalue()
    return FunctionDataset(
        640, lambda index: (np.asarray(Image.open(io.BytesIO(contents)), "float32"), index)
    )


def make_hugging_face_source(directory: Path) -> object:
    tokens = np.random.default_rng(0).integers(50_000, size=(4800, 128))
    table = pyarrow.table({"tokens": tokens.tolist(), "label": np.arange(len(tokens))})
    datasets.Dataset(table, fingerprint="benchmark").save_to_disk(directory / "arrow")
    return datasets.load_from_disk(directory / "arrow").with_format("numpy")


def make_hdf5_source(directory: Path, row_count: int = 8000) -> object:
    with h5py.File(path := directory / f"{row_count}.h5", "w") as file:
        rows = file.create_dataset("rows", (row_count, 1024), "float32")
        for first in range(0, row_count, 1000):
            rows[first : first + 1000] = np.ones((1000, 1024), "float32")
    return h5py.File(path)["rows"]


SOURCES = {
    "NumPy rows of 32 floats": make_row_source,
    "`TensorDataset` of 32 floats": make_tensor_source,
    "Python code that holds the GIL": make_python_source,
    "JPEG to 224 x 224 floats": make_jpeg_source,
    "Hugging Face, 128 tokens": make_hugging_face_source,
    "HDF5 rows of 4 KB": make_hdf5_source,
}


def make_loaders(source: object, worker_count: int) -> list[Iterable[object]]:
    torch_loader = torch.utils.data.DataLoader(
        source,
        BATCH_SIZE,
        shuffle=True,
        num_workers=worker_count,
        # The default start method of Python 3.14 would run this script again in each worker.
        multiprocessing_context="fork" if worker_count else None,
        persistent_workers=worker_count > 0,
    )
    data = hvd.shard(source, BATCH_SIZE, BATCH_SIZE, shuffle=True, worker_count=worker_count)
    return [torch_loader, data]


def read_batches(batches: Iterable[object]) -> None:
    for batch in batches:
        parts = batch.values() if isinstance(batch, dict) else batch
        for part in parts if isinstance(batch, dict | list | tuple) else [batch]:
            array = part.numpy() if isinstance(part, torch.Tensor) else np.asarray(memoryview(part))
            array.reshape(-1)[::1024].copy()


def list_processes() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def get_cpu_seconds() -> float:
    return sum(sum(process.cpu_times()[:2]) for process in list_processes())


def measure_epoch(loader: Iterable[object], clock: Callable[[], float]) -> tuple[float, float]:
    """Return the seconds until the first batch, and the seconds for the other batches."""
    start_time = clock()
    next(batches := iter(loader))
    first_batch_time = clock()
    read_batches(batches)
    return first_batch_time - start_time, clock() - first_batch_time


def print_speed_table(directory: Path, round_count: int, clock: Callable[[], float]) -> None:
    rate_columns = "`DataLoader`, examples/s | `hvd.shard`, examples/s | Speed-up"
    print(f"| Source | Workers | {rate_columns} | First batch, ms |\n|---|---|---|---|---|---|")
    for name, make_source in SOURCES.items():
        source = make_source(directory)
        for worker_count in WORKER_COUNTS:
            gc.collect()  # stops the previous workers
            loaders = make_loaders(source, worker_count)
            for loader in loaders:  # starts the workers
                read_batches(loader)
            rounds = [
                [measure_epoch(loader, clock) for loader in loaders] for _ in range(round_count)
            ]
            start_seconds, seconds = np.median(rounds, axis=0).T
            peer, ours = (len(source) - BATCH_SIZE) / seconds
            rates = f"{peer:,.0f} | {ours:,.0f} | {ours / peer:.2f}x"
            start_times = " and ".join(f"{1e3 * value:.0f}" for value in start_seconds)
            print(f"| {name} | {worker_count} | {rates} | {start_times} |")
            del loader, loaders


def measure_peak_mb(directory: Path, row_count: int) -> float:
    """Return the sum of the peak resident sizes of this process and its two workers."""
    source = make_hdf5_source(directory, row_count)
    data = hvd.shard(source, BATCH_SIZE, BATCH_SIZE, shuffle=True, worker_count=2)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    read_batches(data)
    statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in list_processes()]
    return sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) / 1024


def print_memory_table(directory: Path) -> None:
    print("| HDF5 rows of 4 KB | File, MB | Peak of the rank and 2 workers, MB |\n|---|---|---|")
    for row_count in MEMORY_ROW_COUNT, 10 * MEMORY_ROW_COUNT:
        gc.collect()  # stops the previous workers
        peak_mb = measure_peak_mb(directory, row_count)
        print(f"| {row_count:,} | {row_count / 256:.0f} | {peak_mb:.0f} |")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds of all processes")
arguments = parser.parse_args()
sys.stdout.reconfigure(line_buffering=True)
datasets.disable_progress_bars()
tf.config.set_visible_devices([], "GPU")
hvd.init()
with tempfile.TemporaryDirectory() as directory:
    print_memory_table(Path(directory))
    print()
    clock = get_cpu_seconds if arguments.cpu_time else time.perf_counter
    print_speed_table(Path(directory), arguments.rounds, clock)
