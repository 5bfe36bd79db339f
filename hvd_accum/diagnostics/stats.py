"""The counters and timings that an optimizer's `stats()` returns."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import timeline
from .log import logger

_STRAGGLER_SECONDS = 2.0
_STRAGGLER_FRACTION = 0.25


class Throughput(NamedTuple):
    """The examples of all ranks in the windows that were timed, and the duration of those."""

    example_count: int = 0
    seconds: float = 0.0

    def compute_rate(self, since: Throughput | None = None) -> float | None:
        """Return the examples per second after the totals `since`, or None if there were none."""
        example_count, seconds = since or (0, 0.0)
        if self.example_count == example_count:
            return None
        return (self.example_count - example_count) / (self.seconds - seconds)


class StatsCollector:
    def __init__(self, outer_collector: StatsCollector | None = None) -> None:
        """Under local SGD, `outer_collector` is that of the synchronizations between ranks."""
        self._outer_collector = outer_collector
        self.reduced_micro_step_count = 0
        #: The micro-steps in the open window, as of the last check of whether it is full.
        self.pending = 0
        #: This rank's examples in the open window, if `fit` counts them.
        self.pending_example_count = 0
        self.throughput = Throughput()
        #: None if the open window is not timed, as the first one, which includes compilation.
        self._window_start: float | None = None
        self._is_paused_between_windows = False
        self.updates = 0
        self.skipped = 0
        self.bytes_sent = 0
        self.seconds = {"compute": 0.0, "wait": 0.0, "reduce": 0.0}
        #: Called with the name and the duration of each span.
        self.listener: Callable[[str, float], object] | None = None
        self._span_start: float | None = None
        self._compute_at_last_handshake = 0.0
        self._delay_by_rank: dict[int, float] = {}
        self._handshake_count = 0
        self._has_reported_straggler = False

    @property
    def is_observed(self) -> bool:
        return self.listener is not None or timeline.active is not None

    def end_span(self, name: str) -> None:
        """Attribute the time since the end of the last span to `name`."""
        start, self._span_start = self._span_start, time.perf_counter()
        if start is None:
            return
        self.seconds[name if name in self.seconds else "compute"] += self._span_start - start
        timeline.record_span(name, start, self._span_start, self)
        if self.listener:
            self.listener(name, self._span_start - start)

    def end_window(self, example_count: int) -> None:
        """Add a window with `example_count` examples on all ranks to `throughput`."""
        start, self._window_start = self._window_start, time.perf_counter()
        self._is_paused_between_windows = False
        if start is not None and example_count:
            self.throughput = Throughput(
                self.throughput.example_count + example_count,
                self.throughput.seconds + self._window_start - start,
            )
        if self._outer_collector:
            self._outer_collector.pending_example_count += example_count

    def restart_span(self) -> None:
        """Discard the time since the end of the last span, which was not spent training."""
        self._span_start = self._span_start and time.perf_counter()
        for collector in filter(None, (self, self._outer_collector)):
            if collector._is_paused_between_windows:
                collector._window_start = time.perf_counter()

    def pause_timer(self, is_window_open: bool) -> None:
        """Discard the time until the next span ends, unless an observer needs the update's.

        The next window is timed only if it starts after `restart_span`.
        """
        self._window_start = None
        self._is_paused_between_windows = self.updates > 0 and not is_window_open
        if not self.is_observed:
            self._span_start = None

    def pop_busy_seconds(self) -> float:
        """Return the compute time since the last call."""
        busy = self.seconds["compute"] - self._compute_at_last_handshake
        self._compute_at_last_handshake = self.seconds["compute"]
        return busy

    def compare_ranks(
        self, ranks: Sequence[int], busy_seconds: Sequence[float], should_log: bool
    ) -> None:
        """Record the delay that the slowest rank caused, and warn once about a straggler."""
        self._handshake_count += 1
        if len(ranks) < 2 or self._handshake_count < 2:  # the first window includes compilation
            return
        order = sorted(zip(busy_seconds, ranks))
        (second_longest, _), (longest, last) = order[-2:]
        delay = self._delay_by_rank[last] = (
            self._delay_by_rank.get(last, 0.0) + longest - second_longest
        )
        if (
            should_log
            and delay > _STRAGGLER_SECONDS
            and self._find_slowest_rank() == last
            and not self._has_reported_straggler
        ):
            self._has_reported_straggler = True
            logger.warning(
                "rank %d is the slowest: it has kept the others waiting for %.1f s in %d windows.",
                *(last, delay, self._handshake_count),
            )

    def get_stats(self, pending: int) -> dict[str, Any]:
        micro_steps = self.reduced_micro_step_count + pending
        return {
            "micro_steps": micro_steps,
            "pending": pending,
            "updates": self.updates,
            "skipped": self.skipped,
            "reductions_saved": max(self.reduced_micro_step_count - self.updates - self.skipped, 0),
            **self.get_traffic(),
        }

    def get_traffic(self) -> dict[str, Any]:
        return {
            "bytes_sent": self.bytes_sent,
            **{f"{name}_seconds": s for name, s in self.seconds.items()},
            "examples_per_second": self.throughput.compute_rate(),
            "slowest_rank": self._find_slowest_rank(),
        }

    def _find_slowest_rank(self) -> int | None:
        """Return the rank that caused the most delay, or None if that delay is negligible."""
        limit = _STRAGGLER_FRACTION * sum(self.seconds.values())
        delay = [rank for rank, seconds in self._delay_by_rank.items() if seconds > limit]
        return max(delay, key=self._delay_by_rank.__getitem__, default=None)
