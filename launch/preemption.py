"""Save requests to the ranks, on SIGTERM or when the hosts of an elastic job change."""

import math

from .attempt_config import AttemptConfig
from .console import Console, log_message
from .mpirun_process import MpirunProcess
from .rank_monitor import RankMonitor
from .supervisor import PACKET_HEADER, SAVE_REQUEST_HEADER, SAVE_REQUEST_SIGNAL

_REQUEST_INTERVAL_SECONDS = 1.0


class PreemptionCoordinator:
    """Sends save requests, and decides when the ranks must be stopped without saving.

    After SIGTERM or the removal of a host, the ranks have the grace period to save. If hosts were
    only added, the request is repeated until a rank can save, and no deadline applies.
    """

    def __init__(
        self, config: AttemptConfig, monitor: RankMonitor, mpirun: MpirunProcess, console: Console
    ) -> None:
        self._config = config
        self._monitor = monitor
        self._mpirun = mpirun
        self._console = console
        self._next_request_time = 0.0
        self._grace_deadline = math.inf
        #: For each rank that has acknowledged the last request, whether it can save.
        self._acknowledgements: dict[int, bool] = {}
        #: Whether the ranks have saved their state and exited.
        self.has_saved = False
        #: Whether the launcher must stop the ranks without waiting any longer.
        self.was_evicted = False

    def check_preemption(self, now: float, has_sigterm: bool) -> None:
        """Send a save request if one is due at `now`, or evict the ranks if they cannot save."""
        config, have_all_started = self._config, self._monitor.have_all_started
        must_exit = has_sigterm or not all(map(config.is_host_available, set(config.rank_hosts)))
        if must_exit and self._grace_deadline == math.inf:
            self._next_request_time, self._grace_deadline = now, now + config.grace_seconds
        if now >= self._grace_deadline and not self.has_saved:
            self._console.end_line()
            log_message(
                f"the ranks did not save within {config.grace_seconds:g} s (--grace-seconds)"
            )
        if now >= self._grace_deadline or (must_exit and not have_all_started):
            self.was_evicted = True
        elif now >= self._next_request_time and (must_exit or self._can_add_ranks()):
            self._next_request_time = now + _REQUEST_INTERVAL_SECONDS
            self._acknowledgements = {}
            if have_all_started and not self._monitor.succeeded_ranks:
                self._send_save_request()
            elif has_sigterm:
                self.was_evicted = True

    def record_acknowledgement(self, rank: int, can_save: bool) -> None:
        """Stop the requests if `rank` can save. Evict the ranks if they must exit and none can."""
        self._acknowledgements[rank] = can_save
        have_all_acknowledged = len(self._acknowledgements) == self._config.notified_rank_count
        if any(self._acknowledgements.values()):
            self._next_request_time = math.inf
        elif self._grace_deadline < math.inf and have_all_acknowledged:
            self.was_evicted = True

    def _can_add_ranks(self) -> bool:
        return len(self._config.get_target_hosts()) > len(self._config.rank_hosts)

    def _send_save_request(self) -> None:
        self._mpirun.write_input(PACKET_HEADER.pack(SAVE_REQUEST_HEADER))
        if self._config.notified_rank_count > 1:
            self._mpirun.send_signal(SAVE_REQUEST_SIGNAL)
