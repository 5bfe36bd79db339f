"""The mpirun child process: its start, its input, and its termination."""

import contextlib
import math
import os
import signal
import subprocess
import time
from pathlib import Path

from .listeners import block_continue_signal
from .supervisor import make_parent_death_hook, to_shell_status

#: The time between SIGTERM and SIGKILL.
_KILL_TIMEOUT_SECONDS = 8.0
#: The same if no rank has started. Open MPI 5 does not exit while an ssh hangs, and without ranks
#: it has little to clean up.
_STARTUP_KILL_TIMEOUT_SECONDS = 3.0
_SESSION_EXIT_TIMEOUT_SECONDS = 3.0


class MpirunProcess:
    """mpirun in a new session, with its stderr merged into its stdout."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        set_parent_death_signal = make_parent_death_hook(signal.SIGTERM)

        def prepare_child() -> None:
            block_continue_signal()
            if set_parent_death_signal:
                set_parent_death_signal()

        self._process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # A second signal makes mpirun skip its cleanup, so the terminal must not signal it.
            start_new_session=True,
            preexec_fn=prepare_child,
        )
        assert self._process.stdin and self._process.stdout
        self.pid = self._process.pid
        self.output_fd = self._process.stdout.fileno()
        self._input_fd = self._process.stdin.fileno()
        self._kill_deadline = math.inf

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    @property
    def status(self) -> int | None:
        """The exit status as a shell reports it, or None if no exit has been observed."""
        returncode = self._process.returncode
        return None if returncode is None else to_shell_status(returncode)

    def write_input(self, packet: bytes) -> None:
        """Send `packet` to the supervisor of rank 0, unless mpirun has closed its input."""
        with contextlib.suppress(BrokenPipeError):
            os.write(self._input_fd, packet)

    def send_signal(self, signal_number: int) -> None:
        self._process.send_signal(signal_number)

    def request_stop(self, has_ranks: bool) -> None:
        """Send SIGTERM and set the deadline for SIGKILL. Only the first call has an effect."""
        if self._kill_deadline == math.inf:
            timeout = _KILL_TIMEOUT_SECONDS if has_ranks else _STARTUP_KILL_TIMEOUT_SECONDS
            self._kill_deadline = time.monotonic() + timeout
            self._process.terminate()

    def kill_after_deadline(self, now: float) -> None:
        """Send SIGKILL if `now` is past the deadline that `request_stop` set."""
        if now > self._kill_deadline and self.is_running:
            self._process.kill()

    def drain_output(self) -> None:
        """Discard the output until mpirun exits, for at most `_KILL_TIMEOUT_SECONDS`."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=_KILL_TIMEOUT_SECONDS)

    def kill_session(self) -> None:
        """Kill the processes left in mpirun's session, and wait until they free GPUs and files."""
        deadline = time.monotonic() + _SESSION_EXIT_TIMEOUT_SECONDS
        while (pids := _list_session_pids(self.pid)) and time.monotonic() < deadline:
            for pid in pids:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.02)


def _list_session_pids(session_id: int) -> list[int]:
    """Return the ids of the processes in session `session_id`, excluding zombies."""
    pids = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, _, _, session = (entry / "stat").read_bytes().rpartition(b")")[2].split()[:4]
            if int(session) == session_id and state != b"Z":
                pids.append(int(entry.name))
    return pids
