"""`horovodrun -np 2 python benchmarks/nccl.py`: the NCCL engine against torch.distributed.

It needs PyTorch and a GPU, and no TensorFlow. Ranks that share a GPU use distinct NCCL host ids.
"""

import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as distributed

from hvd_accum.engines.nccl import NcclEngine

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from gpu_selection import select_gpu

SIZES = {"1 KB": 256, "4 MB": 1_000_000, "60 MB": 15_000_000}
ROUND_COUNT = 30


def measure_median_ms(engine: NcclEngine, operations: list[Callable[[], object]]) -> list[float]:
    """Return the median milliseconds of each of `operations`, timed in interleaved rounds."""
    times: list[list[float]] = [[] for _ in operations]
    for _ in range(ROUND_COUNT):
        for operation, operation_times in zip(operations, times):
            engine.comm.Barrier()
            start = time.perf_counter()
            operation()
            operation_times.append(1e3 * (time.perf_counter() - start))
    return list(map(statistics.median, times))


def run_engine_collective(start_collective: Callable[[], Callable[[], object]]) -> None:
    wait = start_collective()
    wait()


def run_torch_collective(start_collective: Callable[[], object]) -> None:
    start_collective()
    torch.cuda.synchronize()


def compare_collectives(engine: NcclEngine, label: str, length: int) -> None:
    tensor = torch.zeros(length, device="cuda")
    gathered = torch.zeros(length * engine.size, device="cuda")
    counts = [length] * engine.size
    pairs = {
        "sum": (
            lambda: engine.start_sum(tensor, tensor, None),
            lambda: distributed.all_reduce(tensor),
        ),
        "scaled sum": (
            lambda: engine.start_sum(tensor, tensor, 0.5),
            lambda: distributed.all_reduce(tensor),
        ),
        "sum to one rank": (
            lambda: engine.start_reduce(tensor, tensor, 0.5, 0),
            lambda: distributed.reduce(tensor, 0),
        ),
        "broadcast": (
            lambda: engine.start_broadcast(tensor, 0),
            lambda: distributed.broadcast(tensor, 0),
        ),
        "allgather": (
            lambda: engine.start_allgather(tensor, gathered, counts),
            lambda: distributed.all_gather_into_tensor(gathered, tensor),
        ),
    }
    for name, (start_engine_op, start_torch_op) in pairs.items():
        times = measure_median_ms(
            engine,
            [
                functools.partial(run_engine_collective, start_engine_op),
                functools.partial(run_torch_collective, start_torch_op),
            ],
        )
        if engine.rank == 0:
            print(f"| {name} | {label} | {times[0]:.2f} | {times[1]:.2f} |", flush=True)


def main() -> None:
    engine = NcclEngine.start()
    gpu = select_gpu(engine, torch.cuda.device_count())
    torch.cuda.set_device(gpu)
    engine.connect(gpu)
    with tempfile.TemporaryDirectory() as directory:
        init_method = f"file://{engine.comm.bcast(directory)}/store"
        distributed.init_process_group(
            "nccl", init_method, rank=engine.rank, world_size=engine.size
        )
        if engine.rank == 0:
            print(f"| transfer | size | hvd_accum, ms | PyTorch, ms |\n{'|---' * 4}|")
        for label, length in SIZES.items():
            compare_collectives(engine, label, length)
        distributed.destroy_process_group()
    engine.shutdown(b"")


if __name__ == "__main__":
    main()
