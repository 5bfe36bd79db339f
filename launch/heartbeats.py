"""Detection of unresponsive hosts, which mpirun reports only after many minutes."""

import time

_MAX_CLOCK_STEP_SECONDS = 1.0


class HeartbeatMonitor:
    def __init__(self) -> None:
        self._last_poll_time = time.monotonic()
        #: Elapsed seconds, excluding the time in which the launcher was suspended or blocked and
        #: could not receive heartbeats.
        self._clock = 0.0
        self._heartbeat_times: dict[int, float] = {}
        #: The ranks that have sent their final frame.
        self.exited_ranks: set[int] = set()

    def record_heartbeat(self, rank: int, is_final: bool) -> None:
        self._heartbeat_times[rank] = self._clock
        if is_final:
            self.exited_ranks.add(rank)

    def get_timed_out_ranks(self, timeout: float) -> list[int]:
        """Return the running ranks that have sent no heartbeat for over `timeout` seconds.

        This also advances the clock, so it must be called several times per second.
        """
        previous_poll_time, self._last_poll_time = self._last_poll_time, time.monotonic()
        self._clock += min(self._last_poll_time - previous_poll_time, _MAX_CLOCK_STEP_SECONDS)
        running_ranks = sorted(self._heartbeat_times.keys() - self.exited_ranks)
        return [
            rank for rank in running_ranks if self._clock - self._heartbeat_times[rank] > timeout
        ]
