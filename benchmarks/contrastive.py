"""The time and memory of gradient caching: python contrastive.py [--gpu] [--peer-python PATH]

It compares `hvd.call_micro_batched` and sentence-transformers' cached loss, each with plain
accumulation of the same examples in its own framework. Plain accumulation contrasts only the
examples of one micro-batch, so it is a lower bound on the time and not an alternative.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ENVIRONMENT = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}
VOCABULARY_SIZE, HEAD_WIDTH, DROPOUT_RATE, TEMPERATURE = 8192, 64, 0.1, 0.05
TIMEOUT_SECONDS = 600


class Workload(NamedTuple):
    """A transformer that encodes both texts of each pair."""

    batch_size: int
    micro_batch_size: int
    sequence_length: int
    width: int
    depth: int
    round_count: int = 1
    uses_gpu: bool = False
    uses_xla: bool = False


CPU_WORKLOAD = Workload(128, 32, 32, 128, 2)
GPU_WORKLOAD = Workload(1024, 64, 128, 768, 6, uses_gpu=True, uses_xla=True)
LARGE_BATCH_WORKLOAD = Workload(65536, 512, 4, 64, 1)


def time_updates(updates: dict[str, Callable[[], object]], round_count: int) -> dict[str, float]:
    """Return the median seconds of each update, over interleaved rounds after a first call."""
    seconds: dict[str, list[float]] = {name: [] for name in updates}
    for _ in range(1 + round_count):
        for name, run_update in updates.items():
            start = time.perf_counter()
            run_update()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(values[1:]) for name, values in seconds.items()}


def run_worker(command: list[str], script: str, *arguments: object) -> dict[str, float]:
    """Run `script` in new processes, and return the JSON object that it prints last."""
    command = [*command, str(Path(__file__).with_name(script)), *map(json.dumps, arguments)]
    environment = os.environ | ENVIRONMENT
    job = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    if job.returncode:
        raise SystemExit(f"{script} failed:\n{job.stdout[-2000:]}{job.stderr[-4000:]}")
    return json.loads(job.stdout[job.stdout.rindex("{") : job.stdout.rindex("}") + 1])


def compare_times(workload: Workload, peer_python: str | None) -> None:
    results = {"hvd_accum": run_worker([sys.executable], "contrastive_tf.py", "time", workload)}
    if peer_python:
        results["sentence-transformers"] = run_worker(
            [peer_python], "contrastive_torch.py", workload
        )
    print("| Library | Plain accumulation, ms | Cached, ms | Ratio |\n|---|---|---|---|")
    for name, result in results.items():
        plain, cached = result["plain"], result["cached"]
        print(f"| {name} | {1e3 * plain:.0f} | {1e3 * cached:.0f} | {cached / plain:.2f}x |")


def print_memory(command: list[str], workloads: list[Workload]) -> None:
    # Make malloc return freed tensors to the system, so that fragmentation does not count.
    command = ["env", "MALLOC_MMAP_THRESHOLD_=65536", *command]
    print("| Global batch | Peak MB per rank | Inputs and embeddings, MB | First update, s |")
    print("|---|---|---|---|")
    for workload in workloads:
        result = run_worker(command, "contrastive_tf.py", "memory", workload)
        data_mb = 2 * 4 * workload.batch_size * (workload.sequence_length + workload.width) / 2**20
        cells = f"{result['peak_mb']:.0f} | {data_mb:.1f} | {result['seconds']:.1f}"
        print(f"| {workload.batch_size} | {cells} |")


def main() -> None:
    suites = ["time", "memory", "large-batch"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=suites, default=suites)
    parser.add_argument("--gpu", action="store_true", help="run a larger model on one GPU")
    parser.add_argument("--xla", action="store_true", help="compile with XLA, even on a CPU")
    parser.add_argument("--peer-python", help="an interpreter that has sentence-transformers")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    workload = GPU_WORKLOAD if args.gpu else CPU_WORKLOAD._replace(uses_xla=args.xla)
    if "time" in args.suites:
        compare_times(workload._replace(round_count=args.rounds), args.peer_python)
    if "memory" in args.suites:
        print()
        # A smaller batch uses only part of the vocabulary, so its sparse gradient is smaller too.
        size = max(workload.batch_size, 2 * VOCABULARY_SIZE // workload.sequence_length)
        print_memory([sys.executable], [workload._replace(batch_size=n * size) for n in (1, 10)])
    if "large-batch" in args.suites:
        print("\nA small encoder on 2 CPU ranks:\n")
        launcher = [sys.executable, "-m", "hvd_accum_launch", "-np", "2", sys.executable]
        print_memory(launcher, [LARGE_BATCH_WORKLOAD])


if __name__ == "__main__":
    main()
