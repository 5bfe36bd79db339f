"""A worker's main loop: time some windows, report, and suspend until `harness.py` resumes it."""

import json
import os
import resource
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

#: Runs the given number of windows, and returns the seconds that each took.
WindowTimer = Callable[[int], list[float]]
#: The file in which the harness puts the number of windows in the next round. 0 ends the worker.
WINDOW_COUNT_FILE = "window_count"


class WorkerReport(NamedTuple):
    window_seconds: list[float]
    end_time: float
    peak_mb: float
    predicted_step_rates: list[float]


def make_window_timer(run_micro_step: Callable[[bool], object], k: int) -> WindowTimer:
    """Return a timer for windows of `k` calls. `run_micro_step` gets True on a window's last."""

    def time_windows(window_count: int) -> list[float]:
        window_seconds = []
        for _ in range(window_count):
            start = time.perf_counter()
            for index in range(k):
                run_micro_step(index == k - 1)
            window_seconds.append(time.perf_counter() - start)
        return window_seconds

    return time_windows


def run_rounds(
    time_windows: WindowTimer, report_directory: Path, predicted_step_rates: Sequence[float] = ()
) -> None:
    """Run the rounds that the harness requests, and write a report after each."""
    window_count = 1
    while window_count:
        window_seconds = time_windows(window_count)
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        report = WorkerReport(window_seconds, time.time(), peak_mb, list(predicted_step_rates))
        (report_directory / f"{os.getpid()}.json").write_text(json.dumps(report))
        os.kill(os.getpid(), signal.SIGSTOP)  # This also suspends Horovod's background thread.
        window_count = int((report_directory / WINDOW_COUNT_FILE).read_text())
