"""The lifecycle of the ranks of one attempt: which have started, exited or failed."""

import math
import signal
import sys
import time

from .attempt_config import AttemptConfig
from .heartbeats import HeartbeatMonitor
from .supervisor import FINAL_FRAME_KINDS, to_shell_status

#: mpirun usually ends a failed job by itself. The launcher stops it if it has not after this time.
_STOP_DELAY_SECONDS = 3.0


class RankMonitor:
    """Derives the job's exit status and failure messages from the supervisors' frames."""

    def __init__(self, config: AttemptConfig) -> None:
        self._config = config
        self._size = len(config.rank_hosts)
        self._start_deadline = time.monotonic() + config.start_timeout
        self._heartbeats = HeartbeatMonitor()
        #: The hostname of each rank that has started.
        self._hostnames: dict[int, str] = {}
        self._initializing_ranks: set[int] = set()
        #: The return code of each rank that has failed.
        self._exit_codes: dict[int, int] = {}
        #: The ranks that have exited with status 0, in that order.
        self.succeeded_ranks: list[int] = []
        self.failure_messages: list[str] = []
        #: The job's exit status, which is 0 until a failure is detected.
        self.status = 0
        #: The monotonic time at which to stop mpirun after a failure.
        self.stop_deadline = math.inf

    @property
    def has_any_started(self) -> bool:
        return bool(self._hostnames)

    @property
    def have_all_started(self) -> bool:
        return len(self._hostnames) == self._size

    @property
    def have_all_exited(self) -> bool:
        return len(self._heartbeats.exited_ranks) == self._size

    @property
    def have_all_succeeded(self) -> bool:
        return len(self.succeeded_ranks) == self._size

    @property
    def failed_host(self) -> str | None:
        """The host of the rank that failed first, or None if no rank is known to have failed."""
        if not self._exit_codes:
            return None
        return self._config.rank_hosts[self._find_first_failed_rank()]

    def record_frame(self, rank: int, kind: str, payload: bytes) -> None:
        """Update the state of `rank` from one frame. Every frame counts as a heartbeat."""
        self._heartbeats.record_heartbeat(rank, is_final=kind in FINAL_FRAME_KINDS)
        if kind == "started":
            self._hostnames[rank] = payload.decode()
        elif kind == "mpi_init":
            self._initializing_ranks.add(rank)
        elif kind == "exited":
            self._record_exit(rank, int(payload))
        if self._initializing_ranks and self.succeeded_ranks and not self.status:
            reason = "exited with status 0 before init(), which blocks the other ranks"
            for absent_rank in set(self.succeeded_ranks) - self._initializing_ranks:
                self._record_failure(absent_rank, reason, 1)

    def check_timeouts(self, now: float) -> None:
        """Record a failure for each rank that exceeds the start or the heartbeat timeout."""
        if now > self._start_deadline:
            self._start_deadline = math.inf
            if not self.have_all_started:
                timeout = self._config.start_timeout
                self._record_unstarted_ranks(f"did not start in {timeout:g} s (--start-timeout)")
                self.status, self.stop_deadline = 1, now
        if not self.status:
            timeout = self._config.heartbeat_timeout
            reason = (
                f"sent no heartbeat for {timeout:g} s (HVD_ACCUM_SILENCE_SECONDS); "
                "is its host down?"
            )
            for rank in self._heartbeats.get_timed_out_ranks(timeout):
                self._exit_codes[rank] = 1
                self._record_failure(rank, reason, 1)

    def diagnose_failure(self, status: int) -> None:
        """Record the likely cause of `status` when no rank has reported a failure."""
        if not self.have_all_started:
            self._record_unstarted_ranks("could not start")
        if self.succeeded_ranks:
            reason = "exited with status 0 before the other ranks had finished"
            self._record_failure(self.succeeded_ranks[0], reason, status)
        if not self.have_all_exited and not self.failure_messages:
            self.failure_messages.append(
                "mpirun exited before the ranks did; look for a rank's error above, or else check "
                "that all hosts are reachable"
            )

    def _record_exit(self, rank: int, returncode: int) -> None:
        if returncode == 0:
            self.succeeded_ranks.append(rank)
            return
        self._exit_codes[rank] = returncode
        self._record_failure(rank, _describe_exit(returncode), to_shell_status(returncode))
        self.status = to_shell_status(self._exit_codes[self._find_first_failed_rank()])

    def _find_first_failed_rank(self) -> int:
        """Return the first rank killed by a signal, else with status 1, else with any status.

        The order of the frames is not enough: a rank that loses its peer exits with one of MPI's
        error codes, and its frame may arrive before the peer's.
        """
        codes = self._exit_codes
        return min(codes, key=lambda rank: (codes[rank] > 0, codes[rank] != 1))

    def _record_failure(self, rank: int, reason: str, status: int) -> None:
        self.failure_messages.append(f"rank {rank} on {self._hostnames[rank]} {reason}")
        self.status = self.status or status
        self.stop_deadline = min(self.stop_deadline, time.monotonic() + _STOP_DELAY_SECONDS)

    def _record_unstarted_ranks(self, reason: str) -> None:
        hosts = dict.fromkeys(
            host for rank, host in enumerate(self._config.rank_hosts) if rank not in self._hostnames
        )
        if list(hosts) == ["localhost"]:
            hint = "run `--check-build` to test this host's MPI"
        else:
            hint = f"each host needs passwordless ssh, and {sys.executable} at the same path"
        self.failure_messages.append(f"the ranks on {', '.join(hosts)} {reason}; {hint}")


def _describe_exit(returncode: int) -> str:
    if returncode > 0:
        return f"exited with status {returncode}"
    hint = "; did the host run out of memory?" if returncode == -signal.SIGKILL else ""
    return f"was killed by signal {-returncode} ({signal.strsignal(-returncode)}){hint}"
