"""The launcher's signal handlers."""

import contextlib
import signal
from collections.abc import Iterator
from types import FrameType

from .console import drop_unwritable_streams

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_BLOCKED_OUTPUT_TIMEOUT_SECONDS = 1.0


class SignalRecorder:
    """The signals that the launcher has received, in order."""

    def __init__(self) -> None:
        self.stop_signals: list[int] = []
        self.signals_to_forward: list[int] = []

    @property
    def requires_immediate_stop(self) -> bool:
        """Whether a stop signal other than SIGTERM was received, which allows no time to save.

        A repeated SIGTERM does not count, because `timeout` and Slurm send several.
        """
        return any(signal_number != signal.SIGTERM for signal_number in self.stop_signals)

    @contextlib.contextmanager
    def install_handlers(self) -> Iterator[None]:
        """Start recording signals. SIGHUP stays ignored under `nohup`."""
        for signal_number in _STOP_SIGNALS + _FORWARDED_SIGNALS:
            if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:
                signal.signal(signal_number, self._record_signal)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _record_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if signal_number in _FORWARDED_SIGNALS:
            self.signals_to_forward.append(signal_number)
            return
        if not self.stop_signals:
            # From now on, a reader that has exited or stalled must not prevent the save.
            drop_unwritable_streams(includes_blocked=False)
            interval = _BLOCKED_OUTPUT_TIMEOUT_SECONDS
            signal.signal(signal.SIGALRM, lambda *_: drop_unwritable_streams(includes_blocked=True))
            signal.setitimer(signal.ITIMER_REAL, interval, interval)
        self.stop_signals.append(signal_number)
