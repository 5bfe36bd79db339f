"""Detection of a failing exit, before the process waits for the other ranks.

Python has no hook for an exit status, and MPI's finalization blocks until all ranks have ended.
"""

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, TracebackType

#: The exit statuses that are no failure, because all ranks end with them together.
expected_statuses = {0}


def is_failure(error: BaseException | None) -> bool:
    """Return whether `error` would end the process with an unexpected status."""
    if isinstance(error, SystemExit):
        code = error.code
        return code is not None and not (isinstance(code, int) and code in expected_statuses)
    return error is not None


if sys.version_info >= (3, 12):
    #: The IDs of `sys.monitoring` that debuggers, coverage tools and profilers do not use.
    _TOOL_IDS = (3, 4, 5)

    @contextlib.contextmanager
    def _watch_system_exit(on_exit: Callable[[SystemExit], None]) -> Iterator[None]:
        """Call `on_exit` when a `SystemExit` leaves the outermost frame of the main thread."""
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        while frame.f_back:
            frame = frame.f_back
        outermost_code, monitoring = frame.f_code, sys.monitoring
        del frame

        def handle_unwind(code: CodeType, offset: int, error: BaseException) -> None:
            if code is outermost_code and isinstance(error, SystemExit):
                on_exit(error)

        tool_id = next(index for index in _TOOL_IDS if monitoring.get_tool(index) is None)
        monitoring.use_tool_id(tool_id, "hvd_accum")
        monitoring.register_callback(tool_id, monitoring.events.PY_UNWIND, handle_unwind)
        monitoring.set_events(tool_id, monitoring.events.PY_UNWIND)
        try:
            yield
        finally:
            monitoring.set_events(tool_id, monitoring.events.NO_EVENTS)
            monitoring.register_callback(tool_id, monitoring.events.PY_UNWIND, None)
            monitoring.free_tool_id(tool_id)

else:
    from .exits_py311 import watch_system_exit as _watch_system_exit


@contextlib.contextmanager
def watch_exit(on_failure: Callable[[str], None]) -> Iterator[None]:
    """Call `on_failure` with a description if the process ends by an exception or error status."""
    previous_excepthook = sys.excepthook
    pid = os.getpid()  # forked children inherit the hooks, but are not ranks

    def report_failure(description: str) -> None:
        if os.getpid() == pid:
            on_failure(description)

    def handle_exception(
        error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        previous_excepthook(error_type, error, traceback)
        report_failure(f"failed with {error_type.__name__}")

    def check_last_exception() -> None:
        """Report an uncaught exception at exit, in case the script has replaced the excepthook."""
        traceback = getattr(sys, "last_traceback", None)  # pytest sets it too, from an inner frame
        if traceback and traceback.tb_frame.f_back is None:
            report_failure(f"failed with {type(sys.last_value).__name__}")

    def handle_system_exit(error: SystemExit) -> None:
        if is_failure(error):
            report_failure(f"exited with {error.code!r}")

    sys.excepthook = handle_exception
    atexit.register(check_last_exception)
    try:
        with _watch_system_exit(handle_system_exit):
            yield
    finally:
        atexit.unregister(check_last_exception)
        if sys.excepthook is handle_exception:
            sys.excepthook = previous_excepthook
