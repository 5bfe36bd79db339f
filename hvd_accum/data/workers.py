"""The worker processes that read a map-style source for one rank.

A worker is a new interpreter, because forking is unsafe once MPI and TensorFlow have started, and
`multiprocessing` would run the user's script again. This module does not import TensorFlow.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import ctypes
import gc
import io
import itertools
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from typing import IO, NamedTuple

from .examples import Column, Indexable, Nest, PartSpec, read_columns
from .messages import Message, map_value, read_value, receive_file, send_file
from .random_generators import SeededGenerators, find_generators, seed_generators

_WORKER_PROGRAM = (
    "import sys; _, descriptor, rank_pid, *sys.path[:] = sys.argv; "
    f"from {__name__} import run_worker; run_worker(int(descriptor), int(rank_pid))"
)
#: Schedulers send these to all processes of a job. The rank needs data until it has saved.
_IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
#: Importing these could initialize MPI, or join the job in the rank's name.
_BLOCKED_MODULES = ("mpi4py.MPI", "horovod")
_DEFAULT_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1"}
_FORCED_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "HVD_ACCUM_DATA_WORKER": "1"}
_PR_SET_PDEATHSIG = 1
_LIVENESS_INTERVAL_MS = 1000
#: A worker that is still reading this long after its connection was closed is killed.
_EXIT_TIMEOUT_SECONDS = 1.0


class LoadRequest(NamedTuple):
    source: Nest[Indexable]
    #: The hashes of the rank's global random generators.
    global_hashes: Mapping[str, int]


class ReadRequest(NamedTuple):
    spec: Nest[PartSpec]
    indices: list[int]
    random_key: tuple[int, ...]


class Reply:
    """A worker's pending reply to one request."""

    def __init__(self, worker: _Worker) -> None:
        self._worker = worker
        self.file: io.FileIO | None = None

    def __del__(self) -> None:
        if self.file:
            self.file.close()

    def wait_for_result(self) -> Nest[Column]:
        """Return the result. Raise `ValueError` if the request failed."""
        while not self.file:
            self._worker.receive_reply()
        result, error_message = read_value(self.file)
        if error_message:
            raise ValueError(error_message)
        return result


class _Worker:
    """The rank's handle of one process, which replies to requests in order."""

    def __init__(self) -> None:
        self._connection, worker_connection = socket.socketpair()
        self._poller = select.poll()
        self._poller.register(self._connection, select.POLLIN)
        self._replies: collections.deque[Reply] = collections.deque()
        with worker_connection:
            descriptor = worker_connection.fileno()
            arguments = map(str, [descriptor, os.getpid(), *sys.path])
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", _WORKER_PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor],
                env={**_DEFAULT_ENVIRONMENT, **os.environ, **_FORCED_ENVIRONMENT},
            )

    def send_request(self, file: IO[bytes]) -> Reply:
        with contextlib.suppress(ConnectionError):  # `receive_reply` reports the worker's exit
            send_file(self._connection, file)
        self._replies.append(reply := Reply(self))
        return reply

    def receive_reply(self) -> None:
        """Complete the oldest pending reply. Raise `ChildProcessError` if the worker has exited."""
        with contextlib.suppress(EOFError, ConnectionError):
            # A child of the worker can keep the connection open, so check the process too.
            while self.process.poll() is None:
                if self._poller.poll(_LIVENESS_INTERVAL_MS):
                    self._replies[0].file = receive_file(self._connection)
                    self._replies.popleft()
                    return
        self.process.kill()
        status = self.process.wait()
        cause = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
        hint = " If the host ran out of memory, lower worker_count." * (status == -signal.SIGKILL)
        raise ChildProcessError(
            f"Worker process {self.process.pid} of hvd.shard {cause}.{hint} To debug the source "
            "in the rank's own process, pass worker_count=0."
        )

    def close_connection(self) -> None:
        """Discard the pending replies, and make the process exit after its current request."""
        with self._connection, contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)  # a forked child may hold a duplicate
        self._replies.clear()


class WorkerPool:
    """Processes that each hold a copy of one source. It is not thread-safe.

    They exit when the pool is closed or garbage-collected, and when the rank exits in any way.
    """

    def __init__(self, worker_count: int) -> None:
        started: Future[list[_Worker]] = Future()
        is_closed = threading.Event()
        arguments = worker_count, started, is_closed
        threading.Thread(target=_start_workers, args=arguments, daemon=True).start()
        self._workers = started.result()
        self._next_workers = itertools.cycle(self._workers)
        self._source_checksum: int | None = None
        self.close = weakref.finalize(self, _stop_workers, self._workers, is_closed, os.getpid())

    @property
    def has_failed(self) -> bool:
        """Whether a reply has raised `ChildProcessError`."""
        return any(worker.process.returncode is not None for worker in self._workers)

    def load_source(self, message: Message) -> None:
        """Send a pickled `LoadRequest` to all workers, unless it equals the previous one."""
        if (checksum := message.compute_checksum()) != self._source_checksum:
            self._source_checksum = None
            with message.open_file() as file:
                replies = [worker.send_request(file) for worker in self._workers]
            for reply in replies:
                reply.wait_for_result()
            self._source_checksum = checksum

    def start_read(self, request: ReadRequest) -> Reply:
        with Message.from_value(request).open_file() as file:
            return next(self._next_workers).send_request(file)


def _start_workers(count: int, started: Future[list[_Worker]], is_closed: threading.Event) -> None:
    """Start `count` workers, and block until their pool is closed.

    The kernel kills a worker when its parent thread exits, as tf.data's threads do after a pass.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED_SIGNALS)  # inherited, until `run_worker`
    try:
        started.set_result([_Worker() for _ in range(count)])
    except Exception as error:
        started.set_exception(error)
    else:
        is_closed.wait()


def _stop_workers(workers: list[_Worker], is_closed: threading.Event, rank_pid: int) -> None:
    if os.getpid() != rank_pid:  # forked children inherit the finalizer
        return
    for worker in workers:
        worker.close_connection()
    deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
    for worker in workers:
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.process.wait(deadline - time.monotonic())
        worker.process.kill()
        worker.process.wait()
    is_closed.set()


def run_worker(descriptor: int, rank_pid: int) -> None:
    """Reply to the requests on the socket `descriptor`, until the process `rank_pid` exits."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != rank_pid:  # it exited before the call above
        return
    for signal_number in _IGNORED_SIGNALS:
        signal.signal(signal_number, lambda *_: None)  # subprocesses would inherit SIG_IGN
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _IGNORED_SIGNALS)
    sys.modules.update(dict.fromkeys(_BLOCKED_MODULES))  # type: ignore[arg-type]
    os.set_inheritable(descriptor, False)
    handler = _RequestHandler()
    connection = socket.socket(fileno=descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            with receive_file(connection) as file:
                try:
                    reply = Message.from_value((handler.handle_request(map_value(file)), None))
                except Exception as error:
                    reply = Message.from_value((None, f"{error}\n\n{traceback.format_exc()}"))
            with reply.open_file() as reply_file:
                send_file(connection, reply_file)
    atexit._run_exitfuncs()  # libraries release their semaphores and temporary files
    os._exit(0)  # unloading PyTorch or TensorFlow would delay the rank


class _RequestHandler:
    """The state of a worker process."""

    _source: Nest[Indexable]
    _generators: SeededGenerators

    def handle_request(self, request: LoadRequest | ReadRequest) -> Nest[Column] | None:
        if isinstance(request, ReadRequest):
            seed_generators(self._generators, request.random_key)
            return read_columns(self._source, request.spec, request.indices)
        self._source, self._generators = request.source, []
        gc.collect()  # frees the previous copy
        self._generators = find_generators(request.global_hashes)
        return None
