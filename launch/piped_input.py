"""Forwarding of the launcher's stdin to rank 0, with a replay after each restart."""

import contextlib
import os
import sys

from .supervisor import PACKET_HEADER

MAX_BUFFERED_BYTES = 16 << 20
_CHUNK_BYTES = 1 << 15  # A chunk must fit in a pipe's buffer.
_STDIN_FD = 0


class PipedInput:
    """The launcher's stdin, which rank 0 requests one chunk at a time. An empty chunk is EOF.

    mpirun's own forwarding is unreliable. Open MPI 5 never forwards EOF, and hangs on input that
    is not read. Hydra fails as soon as a pipe is full.
    """

    def __init__(self) -> None:
        self._is_piped = sys.stdin is not None and not sys.stdin.isatty()
        self._buffer = bytearray()
        self._position = 0
        #: Whether rank 0 is waiting for a chunk.
        self.is_requested = False

    @property
    def can_replay(self) -> bool:
        return len(self._buffer) <= MAX_BUFFERED_BYTES

    def rewind_position(self) -> None:
        self._position, self.is_requested = 0, False

    def get_pending_fds(self) -> list[int]:
        """Return the file descriptor, if any, that must be readable before `read_packet`."""
        needs_read = self.is_requested and self._is_piped and not self._get_buffered_chunk()
        return [_STDIN_FD] if needs_read else []

    def read_packet(self) -> bytes:
        """Return the next chunk, from the buffer or from stdin, prefixed with its length."""
        chunk = self._get_buffered_chunk()
        if self.get_pending_fds():
            with contextlib.suppress(OSError):  # Under `nohup`, stdin is not readable.
                chunk = os.read(_STDIN_FD, _CHUNK_BYTES)
            if self.can_replay:
                self._buffer += chunk
        self._position += len(chunk)
        self.is_requested = False
        return PACKET_HEADER.pack(len(chunk)) + chunk

    def _get_buffered_chunk(self) -> bytes:
        return bytes(self._buffer[self._position : self._position + _CHUNK_BYTES])
