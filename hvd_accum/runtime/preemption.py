"""SIGTERM as a request to save, while code that can save a checkpoint is running.

The launcher gives each rank a listener file. It sends SIGTERM to the process ID in that file, and
ends the job at once if the file is empty.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

from ..compat import exits

#: The status that a shell reports for a process that SIGTERM has ended.
EXIT_STATUS = 128 + signal.SIGTERM

_handler_count = 0
_previous_handler: Callable[[int, FrameType | None], object] | int | None = signal.SIG_DFL
#: Whether this rank has received SIGTERM, and whether all ranks have confirmed the preemption.
is_signal_received = is_confirmed = False


@contextlib.contextmanager
def handle_sigterm() -> Iterator[None]:
    """Record SIGTERM in `is_signal_received` during the block, and do not terminate."""
    global _handler_count, _previous_handler
    if threading.current_thread() is not threading.main_thread():  # only it receives signals
        yield
        return
    if not _handler_count:
        _previous_handler = signal.signal(signal.SIGTERM, _record_signal)
        _write_listener_file(str(os.getpid()))
    _handler_count += 1
    try:
        yield
    finally:
        _handler_count -= 1
        if not _handler_count:
            _write_listener_file("")
            signal.signal(signal.SIGTERM, _previous_handler or signal.SIG_DFL)


def confirm_preemption() -> None:
    """Allow an exit with `EXIT_STATUS` without aborting the job. All ranks must call it."""
    global is_confirmed
    _write_listener_file("preempted")
    is_confirmed = True
    exits.expected_statuses.add(EXIT_STATUS)


def _record_signal(number: int, frame: FrameType | None) -> None:
    global is_signal_received
    is_signal_received = True
    if callable(_previous_handler):
        _previous_handler(number, frame)


def _write_listener_file(content: str) -> None:
    if (path := os.environ.get("HVD_ACCUM_LISTENER_FILE")) and not is_confirmed:
        with contextlib.suppress(OSError):
            Path(path).write_text(content)


# Forked data workers need the default handler, as their pool terminates them with SIGTERM.
os.register_at_fork(
    after_in_child=lambda: _handler_count and signal.signal(signal.SIGTERM, signal.SIG_DFL)
)
