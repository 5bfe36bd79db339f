"""Polling for other ranks with a back-off, stall warnings and the stall limit."""

import math
import os
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..diagnostics.log import format_ranks, logger

#: A wait for this purpose is never a stall, as another rank may take long to save a model.
SHUTDOWN = "shutdown"

_MIN_STALL_SECONDS = 0.1


class Backoff(NamedTuple):
    """Poll continuously for `spin_seconds`, then sleep for 0.2% of the elapsed time per poll."""

    spin_seconds: float
    max_sleep_seconds: float


#: The peers of this rank may need its core.
CPU_BACKOFF = Backoff(0.002, 0.01)
#: The GPU is idle while its host sleeps, and a sleep can last 1 ms longer than requested.
GPU_BACKOFF = Backoff(0.1, 0.001)


class StallMonitor:
    """The timer of one wait. Call `back_off` between polls, or `check_stall` if a poll blocks."""

    def __init__(
        self, rank: int, purpose: str, abort: Callable[[str], None], backoff: Backoff = CPU_BACKOFF
    ) -> None:
        self.rank = rank
        self.purpose = purpose
        self.abort = abort
        self._backoff = backoff
        self._start = time.monotonic()
        self._warning_count = 0

    def back_off(self, missing_ranks: Iterable[int]) -> bool:
        """Yield the CPU, and return whether the spin phase is over, so that slow checks may run."""
        elapsed_seconds = time.monotonic() - self._start
        if elapsed_seconds < self._backoff.spin_seconds:
            os.sched_yield()
            return False
        time.sleep(min(elapsed_seconds / 500, self._backoff.max_sleep_seconds))
        self.check_stall(missing_ranks)
        return True

    def is_near_stall(self) -> bool:
        """Return whether half of the time until the first warning or the limit has passed."""
        doubled_seconds = 2 * (time.monotonic() - self._start)
        return doubled_seconds > _MIN_STALL_SECONDS and doubled_seconds > min(
            _read_stall_thresholds()
        )

    def check_stall(self, missing_ranks: Iterable[int]) -> None:
        """Warn about `missing_ranks` at each interval, and abort the job after the stall limit."""
        elapsed_seconds = time.monotonic() - self._start
        if elapsed_seconds < _MIN_STALL_SECONDS or self.purpose == SHUTDOWN:
            return
        warning_interval, limit = _read_stall_thresholds()
        if elapsed_seconds > limit:
            description = self._describe_stall(elapsed_seconds, missing_ranks)
            self.abort(f"{description}, which is over the stall limit")
        if elapsed_seconds > warning_interval * (self._warning_count + 1):
            self._warning_count += 1
            logger.warning(self._describe_stall(elapsed_seconds, missing_ranks))

    def _describe_stall(self, elapsed_seconds: float, missing_ranks: Iterable[int]) -> str:
        return (
            f"rank {self.rank} has been waiting {elapsed_seconds:.0f} s in {self.purpose} "
            f"for {format_ranks(missing_ranks)}"
        )


def _read_stall_thresholds() -> tuple[float, float]:
    """Return the interval between warnings and the stall limit, in seconds."""
    if os.environ.get("HOROVOD_STALL_CHECK_DISABLE") == "1":
        return math.inf, math.inf
    warning_interval = float(os.environ.get("HOROVOD_STALL_CHECK_TIME_SECONDS", 60))
    limit = float(os.environ.get("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", 0))
    return max(warning_interval, _MIN_STALL_SECONDS), limit if limit > 0 else math.inf
