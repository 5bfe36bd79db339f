"""The launcher's output: its log messages, and the ranks' output, tagged by rank."""

import contextlib
import os
import re
import select
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from .errors import LaunchError

# A line without a newline is buffered this long, so that several writes can form one line.
_PARTIAL_LINE_TIMEOUT_SECONDS = 2.0
_MAX_PARTIAL_LINE_BYTES = 1 << 20
_SEGMENT_PATTERN = re.compile(rb"[^\r\n]*\r?\n|[^\r\n]+|\r")

#: A rank, and "stdout" or "stderr".
OutputSource = tuple[int, str]


def log_message(message: str) -> None:
    """Write `message` to stderr with the launcher's prefix. Write errors are ignored."""
    with contextlib.suppress(OSError, LaunchError):
        write_unbuffered("stderr", os.fsencode(f"hvd-accum-run: {message}\n"))


def write_unbuffered(stream: str, text: bytes | bytearray) -> None:
    """Write `text` to the descriptor of `stream`, which is "stdout" or "stderr".

    This bypasses Python's buffers, which would repeat a failed write at exit.
    """
    while text and (file := getattr(sys, stream)):
        try:
            text = text[os.write(file.fileno(), text) :]
        except BlockingIOError:
            select.select([], [file], [])
        except BrokenPipeError:
            raise
        except OSError as error:
            raise LaunchError(f"cannot write to {stream}: {error.strerror}") from None


def drop_unwritable_streams(includes_blocked: bool) -> None:
    """Discard the output whose reader has exited or, with `includes_blocked`, has stalled.

    In a signal handler, this also ends the write that was interrupted.
    """
    for file in filter(None, (sys.stdout, sys.stderr)):
        poller = select.poll()
        poller.register(file, select.POLLOUT)
        events = sum(mask for _, mask in poller.poll(0))
        if events & select.POLLERR or (includes_blocked and not events):
            with open(os.devnull, "wb") as null_device:
                os.dup2(null_device.fileno(), file.fileno())


@dataclass
class _PartialLine:
    text: bytes
    start_time: float


class Console:
    """Multiplexes the ranks' output by line, and copies it to files in `output_directory`.

    A progress bar is redrawn after its rank's tag.
    """

    def __init__(self, output_directory: str | None, has_timestamps: bool) -> None:
        self._output_directory = output_directory
        self._has_timestamps = has_timestamps
        self._log_paths: dict[OutputSource, Path] = {}
        self._partial_lines: dict[OutputSource, _PartialLine] = {}
        #: The source of the unterminated line that contains the cursor.
        self._current_source: OutputSource | None = None
        self._is_at_line_start = True

    def add_ranks(self, size: int) -> None:
        """Create the log files of the ranks below `size` that have none yet."""
        if self._output_directory:
            new_ranks = range(len({rank for rank, _ in self._log_paths}), size)
            self._log_paths |= _create_log_files(Path(self._output_directory), new_ranks)

    def write_output(self, source: OutputSource, chunk: bytes) -> None:
        """Print the complete lines and progress bars in `chunk`, and buffer the remainder."""
        if source in self._log_paths:
            self._append_to_log(self._log_paths[source], chunk)
        buffered = self._partial_lines.pop(source, _PartialLine(b"", time.monotonic()))
        lines, newline, remainder = (buffered.text + chunk).rpartition(b"\n")
        if newline:
            self._write_tagged_output(source, lines + newline)
        is_too_long = len(remainder) > _MAX_PARTIAL_LINE_BYTES
        if b"\r" in remainder or source == self._current_source or is_too_long:
            self._write_tagged_output(source, remainder)
        elif remainder:
            start_time = time.monotonic() if newline else buffered.start_time
            self._partial_lines[source] = _PartialLine(remainder, start_time)

    def write_untagged_output(self, text: bytes) -> None:
        """Write `text`, a message of mpirun, to stderr on a new line."""
        self.end_line()
        # Open MPI 5 prints the NUL terminators of its strings.
        write_unbuffered("stderr", text.replace(b"\0", b""))

    def flush_partial_lines(self, min_age_seconds: float = _PARTIAL_LINE_TIMEOUT_SECONDS) -> None:
        """Print the partial lines that have been buffered for at least `min_age_seconds`."""
        for source, line in list(self._partial_lines.items()):
            if time.monotonic() - line.start_time >= min_age_seconds:
                self._write_tagged_output(source, self._partial_lines.pop(source).text)

    def end_line(self) -> None:
        if self._current_source:
            write_unbuffered(self._current_source[1], b"\n")
        self._current_source, self._is_at_line_start = None, True

    def _append_to_log(self, path: Path, chunk: bytes) -> None:
        try:
            with path.open("ab") as file:
                file.write(chunk)
        except OSError as error:
            self._output_directory, self._log_paths = None, {}
            self.end_line()
            log_message(
                f"cannot write {path}: {error.strerror}. Continuing without --output-filename"
            )

    def _write_tagged_output(self, source: OutputSource, text: bytes) -> None:
        if not text:
            return
        if source != self._current_source:
            self.end_line()
        rank, stream = source
        timestamp = time.strftime("%Y-%m-%d %H:%M:%S ") if self._has_timestamps else ""
        tag = f"{timestamp}[{rank}] ".encode()
        output = bytearray()
        # Keras writes backspaces before each carriage return, which would move into the tag.
        for segment in _SEGMENT_PATTERN.findall(re.sub(rb"\x08+(?=\r|\Z)", b"", text)):
            if self._is_at_line_start and segment != b"\r":
                output += tag
            output += segment
            self._is_at_line_start = segment.endswith((b"\r", b"\n"))
        self._current_source = None if text.endswith(b"\n") else source
        write_unbuffered(stream, output)


def _create_log_files(directory: Path, ranks: range) -> dict[OutputSource, Path]:
    digit_count = len(str(ranks.stop - 1))
    paths = {
        (rank, stream): directory / f"rank.{rank:0{digit_count}}" / stream
        for rank in ranks
        for stream in ("stdout", "stderr")
    }
    try:
        for path in paths.values():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")
    except OSError as error:
        raise LaunchError(f"--output-filename must be a writable directory: {error}") from None
    return paths
