"""The event loop of one attempt, which runs mpirun until it exits."""

import base64
import os
import select
import time
from dataclasses import dataclass

from .attempt_config import AttemptConfig
from .console import Console, log_message
from .listeners import restrict_to_loopback
from .mpirun_process import MpirunProcess
from .piped_input import PipedInput
from .preemption import PreemptionCoordinator
from .rank_monitor import RankMonitor
from .signals import SignalRecorder
from .supervisor import FRAME_PATTERN, PREEMPTED_STATUS, SAVE_REQUEST_SIGNAL

_SIGNAL_FORWARDING_MESSAGE = b": Forwarding signal %d to job" % SAVE_REQUEST_SIGNAL
_READ_BYTES = 1 << 16
_POLL_SECONDS = 0.1
#: The interval after mpirun has closed its output, when its exit is imminent.
_EXIT_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class AttemptResult:
    status: int
    #: Whether the ranks saved their state and exited.
    has_saved: bool
    #: Whether the launcher stopped the ranks, on SIGTERM or because a host was removed.
    was_evicted: bool
    #: The host of the rank that failed first, or None if no rank is known to have failed.
    failed_host: str | None


class Attempt:
    """Dispatches mpirun's output, the launcher's input and signals to their handlers."""

    def __init__(
        self,
        config: AttemptConfig,
        console: Console,
        piped_input: PipedInput,
        signals: SignalRecorder,
    ) -> None:
        self._is_local = config.is_local
        self._console = console
        self._piped_input = piped_input
        self._signals = signals
        self._monitor = RankMonitor(config)
        self._mpirun = MpirunProcess(config.mpirun_command, config.environment)
        self._preemption = PreemptionCoordinator(config, self._monitor, self._mpirun, console)

    def run_until_exit(self) -> AttemptResult:
        """Process events until mpirun exits, then log the failures and return the result."""
        try:
            self._run_event_loop()
        finally:
            if self._mpirun.is_running:  # A write to the console failed, as under `| head`.
                self._mpirun.request_stop(self._monitor.has_any_started)
                self._mpirun.drain_output()
            # After losing a host, Open MPI 5 exits with 0 and leaves the local ranks running.
            has_succeeded = self._mpirun.status == 0 and self._monitor.have_all_exited
            if not has_succeeded or self._monitor.status:
                self._mpirun.kill_session()
        self._console.flush_partial_lines(min_age_seconds=0)
        self._console.end_line()
        return AttemptResult(
            status=self._report_exit(),
            has_saved=self._preemption.has_saved,
            was_evicted=self._preemption.was_evicted,
            failed_host=self._monitor.failed_host,
        )

    def _report_exit(self) -> int:
        """Log why the attempt failed, if it did, and return its exit status."""
        monitor = self._monitor
        was_preempted = self._preemption.has_saved or self._preemption.was_evicted
        if was_preempted and not (monitor.failure_messages or monitor.have_all_succeeded):
            return PREEMPTED_STATUS
        # Open MPI 5 exits with 0 when it has lost a host.
        status = monitor.status or self._mpirun.status or (0 if monitor.have_all_exited else 1)
        if status and not monitor.failure_messages and not self._signals.stop_signals:
            monitor.diagnose_failure(status)
        for message in monitor.failure_messages:
            log_message(message)
        return status

    def _run_event_loop(self) -> None:
        piped_input, output_fd = self._piped_input, self._mpirun.output_fd
        piped_input.rewind_position()
        output_fds, partial_line = [output_fd], b""
        while True:
            has_exited = not self._mpirun.is_running
            poll_seconds = _POLL_SECONDS if output_fds else _EXIT_POLL_SECONDS
            if piped_input.is_requested and not piped_input.get_pending_fds():
                self._mpirun.write_input(piped_input.read_packet())
            input_fds = piped_input.get_pending_fds()
            timeout = 0 if has_exited else poll_seconds
            readable_fds = select.select(output_fds + input_fds, [], [], timeout)[0]
            if set(readable_fds) & set(input_fds):
                self._mpirun.write_input(piped_input.read_packet())
            if output_fd in readable_fds:
                if chunk := os.read(output_fd, _READ_BYTES):
                    *lines, partial_line = (partial_line + chunk).split(b"\n")
                    for line in lines:
                        self._handle_line(line + b"\n")
                else:
                    output_fds = []
            elif has_exited:
                break
            self._console.flush_partial_lines()
            self._handle_signals_and_deadlines()
        if partial_line:
            self._console.write_untagged_output(partial_line + b"\n")

    def _handle_line(self, line: bytes) -> None:
        """Handle one line of output: a message of mpirun, a supervisor's frame, or both."""
        frame = FRAME_PATTERN.search(line)
        if not frame:
            if _SIGNAL_FORWARDING_MESSAGE not in line:
                self._console.write_untagged_output(line)
            return
        if mpirun_message := line[: frame.start()]:
            self._console.write_untagged_output(mpirun_message)
        self._handle_frame(int(frame[1]), frame[2].decode(), base64.b64decode(frame[3]))

    def _handle_frame(self, rank: int, kind: str, payload: bytes) -> None:
        self._monitor.record_frame(rank, kind, payload)
        if kind in ("stdout", "stderr"):
            self._console.write_output((rank, kind), payload)
        elif kind == "stdin":
            self._piped_input.is_requested = True
        elif kind == "save_ack":
            self._preemption.record_acknowledgement(rank, can_save=payload == b"true")
        elif kind == "preempted":
            self._preemption.has_saved = True
        elif kind == "started" and self._monitor.have_all_started and self._is_local:
            restrict_to_loopback(self._mpirun.pid)

    def _handle_signals_and_deadlines(self) -> None:
        signals, now = self._signals, time.monotonic()
        while signals.signals_to_forward:
            self._mpirun.send_signal(signals.signals_to_forward.pop(0))
        self._monitor.check_timeouts(now)
        must_stop = now >= self._monitor.stop_deadline or signals.requires_immediate_stop
        if not (must_stop or self._monitor.status or self._preemption.was_evicted):
            self._preemption.check_preemption(now, has_sigterm=bool(signals.stop_signals))
        if must_stop or self._preemption.was_evicted:
            self._mpirun.request_stop(self._monitor.has_any_started)
        self._mpirun.kill_after_deadline(now)
