"""The harness that times several variants of a case, each in its own processes.

A variant is one implementation: a baseline, a peer or hvd_accum. The variants run in interleaved
rounds, so that drift in the machine's speed affects them equally.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
from case import Case
from worker_loop import WINDOW_COUNT_FILE, WorkerReport

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from two_hosts import ADDRESSES, FirstHost, create_two_hosts

TIMEOUT_SECONDS = 900
#: `nox -s ddp` creates this environment.
TORCH_PYTHON = Path(__file__).parents[1] / ".nox" / "ddp" / "bin" / "python"
TORCH_VARIANTS = ("torch_baseline", "ddp", "ddp_zero")
SINGLE_RANK_VARIANTS = ("baseline", "keras", "torch_baseline")
#: TensorFlow's gRPC server listens on every interface and has no authentication, so this command
#: prefix gives the workers a network namespace that has only the loopback interface.
LOOPBACK_ONLY_PREFIX = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-ec",
    'ip link set lo up; exec "$@"',
    "sh",
]
ENVIRONMENT = {
    "TF_NUM_INTRAOP_THREADS": "1",
    # oneDNN is the default only on Intel CPUs, but is three times faster on the test machine too.
    "TF_ENABLE_ONEDNN_OPTS": os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1"),
    "TF_CPP_MIN_LOG_LEVEL": "2",
}


class Result(NamedTuple):
    window_ms: float
    first_window_seconds: float
    peak_mb: float
    #: Micro-steps per second, for each K in the case's `predicted_k_values`.
    predicted_step_rates: list[float]


class _VariantJob:
    """The worker processes of one variant, which suspend themselves between rounds."""

    def __init__(
        self, variant: str, case: Case, report_directory: Path, first_host: FirstHost | None
    ) -> None:
        self._report_directory = report_directory
        self._rank_count = 1 if variant in SINGLE_RANK_VARIANTS else case.ranks
        if variant in TORCH_VARIANTS:
            python, script = str(TORCH_PYTHON), "torch_worker.py"
        else:
            python, script = sys.executable, "tensorflow_worker.py"
        command = [python, str(Path(__file__).with_name(script))]
        command += [variant, case.to_json(), str(report_directory)]
        if self._rank_count > 1:
            command = [*_build_launcher_command(variant, case), *command]
        if variant == "multi_worker":
            command = [*LOOPBACK_ONLY_PREFIX, *command]
        if first_host:
            command = first_host(command, env=ENVIRONMENT)
        self._log_path = report_directory / "log"
        self.start_time = time.time()
        with self._log_path.open("w") as log:
            self._process = subprocess.Popen(
                command, env=os.environ | ENVIRONMENT, stdout=log, stderr=log
            )

    def _list_workers(self) -> list[psutil.Process]:
        return [psutil.Process(int(path.stem)) for path in self._report_directory.glob("*.json")]

    def wait_for_reports(self) -> list[WorkerReport]:
        """Wait until all workers are suspended, and return their reports of the last round."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
            statuses = [worker.status() for worker in self._list_workers()]
            if statuses.count(psutil.STATUS_STOPPED) == self._rank_count:
                paths = self._report_directory.glob("*.json")
                return [WorkerReport(*json.loads(path.read_text())) for path in paths]
        raise RuntimeError(f"A worker failed or timed out:\n{self._log_path.read_text()[-3000:]}")

    def start_round(self, window_count: int) -> None:
        (self._report_directory / WINDOW_COUNT_FILE).write_text(str(window_count))
        for worker in self._list_workers():
            worker.resume()

    def stop_workers(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self.start_round(0)
        try:
            self._process.wait(30)
        except subprocess.TimeoutExpired:
            self._process.terminate()


def _build_launcher_command(variant: str, case: Case) -> list[str]:
    uses_horovod_launcher = variant == "horovod" and not case.link
    launcher = "horovod.runner.launch" if uses_horovod_launcher else "hvd_accum_launch"
    command = [sys.executable, "-m", launcher, "-np", str(case.ranks)]
    if case.link:
        command += ["-H", ",".join(f"{host}:{case.ranks // 2}" for host in ADDRESSES)]
    return command


def measure_variants(
    case: Case, variants: Sequence[str], round_count: int, round_seconds: float = 1.0
) -> dict[str, Result]:
    """Return the result of each variant. One that cannot run `case` is logged and omitted."""
    with contextlib.ExitStack() as stack:
        first_host = stack.enter_context(create_two_hosts(case.link)) if case.link else None
        jobs, first_window_seconds, window_counts = {}, {}, {}
        for variant in variants:
            report_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            job = _VariantJob(variant, case, report_directory, first_host)
            stack.callback(job.stop_workers)
            try:
                end_time = max(report.end_time for report in job.wait_for_reports())
            except RuntimeError as error:
                print(f"{variant} cannot run {case}. {error}", file=sys.stderr)
                continue
            first_window_seconds[variant] = end_time - job.start_time
            job.start_round(3)
            min_window_seconds = min(job.wait_for_reports()[0].window_seconds)
            window_counts[variant] = max(3, round(round_seconds / min_window_seconds))
            jobs[variant] = job
        window_seconds: dict[str, list[float]] = {variant: [] for variant in jobs}
        last_reports = {}
        for _ in range(round_count):
            for variant, job in jobs.items():
                job.start_round(window_counts[variant])
                reports = last_reports[variant] = job.wait_for_reports()
                # Discard the first window, because the ranks resume at different times.
                window_seconds[variant] += reports[0].window_seconds[1:]
    return {
        variant: Result(
            window_ms=1e3 * statistics.median(window_seconds[variant]),
            first_window_seconds=first_window_seconds[variant],
            peak_mb=max(report.peak_mb for report in last_reports[variant]),
            predicted_step_rates=last_reports[variant][0].predicted_step_rates,
        )
        for variant in jobs
    }
