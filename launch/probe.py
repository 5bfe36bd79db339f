"""Inspection of installed packages in subprocesses, so that the launcher imports none of them."""

import json
import subprocess
import sys
from typing import Any

_TIMEOUT_SECONDS = 120
_RESULT_PREFIX = "result: "


class ProbeError(Exception):
    """A failure of a probe's subprocess. The message is its last error line."""


def run_probe(code: str) -> Any:
    """Run `code` in a new interpreter, and return the JSON value that it assigns to `result`."""
    program = "\n".join(
        [
            # Remove the working directory, whose files could shadow installed packages.
            "import sys; sys.path = [directory for directory in sys.path if directory]",
            code,
            f"import json; print('\\n{_RESULT_PREFIX}' + json.dumps(result))",
        ]
    )
    process = capture_output([sys.executable, "-c", program])
    for line in process.stdout.splitlines():
        if line.startswith(_RESULT_PREFIX):
            return json.loads(line.removeprefix(_RESULT_PREFIX))
    raise ProbeError(get_last_error_line(process))


def capture_output(command: list[str]) -> subprocess.CompletedProcess[str]:
    """Run `command` to completion. Raise `ProbeError` if it cannot start or times out."""
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ProbeError(f"timed out after {_TIMEOUT_SECONDS} s") from None
    except OSError as error:
        raise ProbeError(str(error)) from None


def get_last_error_line(process: subprocess.CompletedProcess[str]) -> str:
    """Return the last exception in the stderr of `process`, or else its last line."""
    lines = process.stderr.strip().splitlines() or [f"exit status {process.returncode}"]
    error_lines = [line for line in lines if line.partition(":")[0].endswith("Error")]
    return (error_lines or lines)[-1]
