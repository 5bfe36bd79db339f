"""A trace of all ranks in the Trace Event format, which Perfetto opens."""

import json
import time
from collections.abc import Sequence
from pathlib import Path

from .log import logger

MAX_EVENTS = 1_000_000

#: Name, start and duration in microseconds, and track.
Event = tuple[str, int, int, int]


class Timeline:
    def __init__(self, path: str, rank: int) -> None:
        self._path = Path(path).absolute()
        self._wall_clock_offset = time.time() - time.perf_counter()
        self.events: list[Event] = []
        self._tracks: dict[int, int] = {}
        if rank == 0:
            self.write_file([])  # an invalid path must fail before training

    def add_span(self, name: str, start: float, end: float, source: object) -> None:
        if len(self.events) < MAX_EVENTS:
            # Perfetto drops spans that overlap on one track, even by a rounding error.
            track = self._tracks.setdefault(id(source), len(self._tracks))
            first, last = (
                round((timestamp + self._wall_clock_offset) * 1e6) for timestamp in (start, end)
            )
            self.events.append((name, first, last - first, track))
            if len(self.events) == MAX_EVENTS:
                logger.warning("The timeline has reached its limit of %d events.", MAX_EVENTS)

    def write_file(self, events_by_rank: Sequence[Sequence[Event]]) -> None:
        origin = min((event[1] for events in events_by_rank for event in events), default=0)
        records: list[dict[str, object]] = []
        for rank, events in enumerate(events_by_rank):
            pid, label = rank + 1, {"name": f"rank {rank}"}  # Perfetto reserves 0 for the kernel
            records.append({"pid": pid, "ph": "M", "name": "process_name", "args": label})
            for name, timestamp, duration, track in events:
                track_ids = {"pid": pid, "tid": pid + track * len(events_by_rank)}
                records.append(
                    {
                        **track_ids,
                        "ph": "X",
                        "name": name,
                        "ts": timestamp - origin,
                        "dur": duration,
                    }
                )
        self._path.write_text(json.dumps({"traceEvents": records}), encoding="utf-8")


#: The timeline being recorded, if any.
active: Timeline | None = None


def record_span(name: str, start: float, end: float, source: object = None) -> None:
    """Add a span in `time.perf_counter` seconds to the active timeline, on `source`'s track."""
    if active is not None:
        active.add_span(name, start, end, source)
