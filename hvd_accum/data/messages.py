"""Messages between a rank and its worker processes.

A message is a pickle in an anonymous file in memory, whose descriptor is sent over a Unix socket.
A sender therefore never waits for the receiver, several receivers can share one copy of an array,
and a killed process leaves nothing in /dev/shm. This module does not import TensorFlow.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
import mmap
import os
import pickle
import socket
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import cloudpickle
import numpy as np

#: TensorFlow uses an array without a copy if its address is a multiple of this.
_ALIGNMENT = 64
#: The limit on the memory for the workers' copies of one source.
MAX_COPY_BYTES = 2 << 30
#: Some builds of Python, such as conda's, lack `os.memfd_create`.
_libc = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1


class Message(NamedTuple):
    """A pickle, followed by the memory of its arrays, which is not copied."""

    segments: list[memoryview]

    @classmethod
    def from_value(cls, value: object) -> Message:
        buffers: list[pickle.PickleBuffer] = []
        stream = pickle.dumps(value, 5, buffer_callback=buffers.append)
        return cls([memoryview(stream), *(buffer.raw() for buffer in buffers)])

    @classmethod
    def from_source(cls, source: object, worker_count: int) -> Message:
        """Pickle `source`. Raise `MemoryError` if its copies would exceed `MAX_COPY_BYTES`."""
        stream = _LimitedStream(worker_count)
        _SourcePickler(stream).dump(source)
        return cls([memoryview(stream.getvalue()), *stream.buffers])

    def compute_checksum(self) -> int:
        return functools.reduce(lambda total, part: zlib.crc32(part, total), self.segments, 0)

    @contextlib.contextmanager
    def open_file(self) -> Iterator[IO[bytes]]:
        """Write the number of segments, their sizes and the segments to a file in memory."""
        if (descriptor := _libc.memfd_create(b"hvd_accum", _MFD_CLOEXEC)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        with open(descriptor, "wb") as file:
            header = np.array([len(self.segments), *map(len, self.segments)], np.int64)
            for segment in header.data, *self.segments:
                file.write(segment)
                file.write(bytes(-segment.nbytes % _ALIGNMENT))
            file.flush()
            yield file


def send_file(connection: socket.socket, file: IO[bytes]) -> None:
    socket.send_fds(connection, [b"\0"], [file.fileno()])


def receive_file(connection: socket.socket) -> io.FileIO:
    """Return the next file from `connection`. Raise `EOFError` if the sender has exited."""
    data, descriptors, *_ = socket.recv_fds(connection, 1, 1)
    if not data:
        raise EOFError
    return io.FileIO(descriptors[0])


def map_value(file: io.FileIO) -> Any:
    """Unpickle `file`. The arrays share its memory, and are copied on write."""
    return _load_value(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)))


def read_value(file: io.FileIO) -> Any:
    """Unpickle a copy of `file`. A mapping would hold a descriptor for as long as its arrays."""
    size = os.fstat(file.fileno()).st_size
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    contents = memory[-memory.ctypes.data % _ALIGNMENT :][:size].data
    offset = 0
    while offset < size:  # one call reads at most 2 GB
        offset += os.preadv(file.fileno(), [contents[offset:]], offset)
    return _load_value(contents)


def _load_value(contents: memoryview) -> Any:
    header = contents.cast("q")
    segments, offset = [], 8 * (header[0] + 1)
    for size in header[1 : header[0] + 1]:
        offset += -offset % _ALIGNMENT
        segments.append(contents[offset : offset + size])
        offset += size
    return pickle.loads(segments[0], buffers=segments[1:])


class _LimitedStream(io.BytesIO):
    """The output of a pickler. Each worker copies the stream, but all share the buffers."""

    def __init__(self, worker_count: int) -> None:
        super().__init__()
        self.buffers: list[memoryview] = []
        self._worker_count, self._byte_count = worker_count, 0

    def write(self, data: Any) -> int:
        self.reserve_bytes(memoryview(data).nbytes * self._worker_count)
        return super().write(data)

    def add_buffer(self, buffer: pickle.PickleBuffer) -> None:
        self.reserve_bytes(buffer.raw().nbytes)
        self.buffers.append(buffer.raw())

    def reserve_bytes(self, byte_count: int) -> None:
        self.require_capacity(byte_count)
        self._byte_count += byte_count

    def require_capacity(self, byte_count: int) -> None:
        if self._byte_count + byte_count > MAX_COPY_BYTES:
            raise MemoryError(
                f"copying the source would take over {MAX_COPY_BYTES >> 20} MB. Keep its data in "
                "files, for example with np.load(path, mmap_mode='r') or datasets.load_from_disk"
            )


class _SourcePickler(cloudpickle.Pickler):
    """A pickler that refers to open files by path, and does not copy the memory of arrays.

    Classes and functions of the script are pickled by value, so a worker does not run the script.
    """

    def __init__(self, stream: _LimitedStream) -> None:
        super().__init__(stream, 5, buffer_callback=stream.add_buffer)
        self._stream = stream

    def reducer_override(self, value: object) -> Any:
        torch, h5py = sys.modules.get("torch"), sys.modules.get("h5py")
        if isinstance(value, np.ndarray) and type(value) in (np.ndarray, np.memmap):
            return self._reduce_array(value)
        if torch and type(value) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy has no equivalent
                return torch.from_numpy, (value.numpy(),)  # type: ignore[attr-defined]
        if h5py and isinstance(value, h5py.HLObject):
            if value.file.mode != "r":
                raise TypeError(f"{value.file.filename} is open for writing. Use h5py's mode 'r'")
            name = None if isinstance(value, h5py.File) else value.name
            return _open_hdf5, (h5py.File, os.path.abspath(value.file.filename), name)
        if isinstance(value, io.BufferedReader) and isinstance(value.name, str | os.PathLike):
            return open, (os.path.abspath(value.name), "rb")
        if isinstance(value, io.TextIOWrapper) and value not in (sys.stdout, sys.stderr):
            # cloudpickle would load the whole file, as a string with other offsets.
            raise TypeError(f"{value.name} is open in text mode. Use the mode 'rb'")
        return super().reducer_override(value)

    def _reduce_array(self, array: np.ndarray) -> Any:
        root = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        if isinstance(root, np.memmap) and root.filename and root.mode != "c" and array.size:
            offset = root.offset + array.ctypes.data - root.ctypes.data
            return _map_array, (root.filename, array.shape, array.dtype, offset, array.strides)
        self._stream.require_capacity(array.nbytes)
        is_contiguous = array.flags.c_contiguous or array.flags.f_contiguous
        return (np.asarray(array) if is_contiguous else np.array(array)).__reduce_ex__(5)


def _map_array(
    path: str, shape: tuple[int, ...], dtype: np.dtype, offset: int, strides: tuple[int, ...]
) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)


def _open_hdf5(open_file: Callable[[str, str], Any], path: str, name: str | None) -> object:
    file = open_file(path, "r")
    return file if name is None else file[name]
