"""The communication during one checkpoint operation, whose errors are raised on all ranks."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import TypeVar, cast

import numpy as np
import tensorflow as tf

from ..diagnostics.log import log_status
from ..distributed.buffers import view_as_bytes
from ..distributed.engine import Engine
from ..distributed.handshake import (
    CollectiveSignature,
    allgather_objects,
    perform_handshake,
    run_and_propagate_errors,
)
from ..ops.python_op import translate_errors
from .directory import Directory
from .drivers import run_into_future
from .errors import CheckpointError, translate_storage_errors
from .files import Arrays

T = TypeVar("T")

#: The name of these collectives in error messages.
_PURPOSE = "a checkpoint"
_POLL_INTERVAL_SECONDS = 0.1
_LOG_INTERVAL_SECONDS = 60


class CheckpointOperation:
    """An operation of all ranks of `engine` on `directory`. Every method is a collective.

    The constructor checks that all ranks call it with the same `purpose` and `arguments`.
    """

    def __init__(
        self,
        engine: Engine,
        directory: Directory,
        purpose: str,
        arguments: Mapping[str, object] | None = None,
    ) -> None:
        self.rank, self.size = engine.rank, engine.size
        self._engine, self._directory = engine, directory
        terms = {"whether the directory is a URL": directory.is_remote, **(arguments or {})}
        with translate_errors():
            perform_handshake(engine, purpose, CollectiveSignature(terms))
        self.access_storage(directory.require_driver)

    def allgather(self, value: T) -> list[T]:
        return allgather_objects(self._engine, value, _PURPOSE)

    def run_on_all_ranks(self, action: Callable[[], T]) -> T:
        """Return this rank's result of `action`. If it fails on any rank, raise on all.

        A storage error is a `CheckpointError` on all ranks. Any other error keeps its type on the
        rank that raised it.
        """
        return self._wait_for_all_ranks(run_into_future(action, Future()))

    def access_storage(self, action: Callable[[], T]) -> T:
        """Like `run_on_all_ranks`, for an `action` that accesses the directory.

        A request to a server may be retried for minutes. It runs in another thread, while this one
        keeps answering the other ranks, so that they report no stall.
        """
        if not self._directory.is_remote:
            return self.run_on_all_ranks(action)
        future: Future[T] = Future()
        threading.Thread(target=run_into_future, args=(action, future), daemon=True).start()
        return self._wait_for_all_ranks(future)

    def access_on_rank_0(self, action: Callable[[], T]) -> T:
        """Call `access_storage` with `action` on rank 0 only. Other ranks return None."""
        return cast(T, self.access_storage(action if self.rank == 0 else lambda: None))

    def broadcast_result(self, action: Callable[[], T]) -> T:
        """Return the result of `access_on_rank_0` on all ranks."""
        return self.allgather(self.access_on_rank_0(action))[0]

    def _wait_for_all_ranks(self, future: Future[T]) -> T:
        def poll_future() -> bool | CheckpointError:
            """Return whether `future` is done. Its result may be large or unpicklable."""
            if not wait([future], _POLL_INTERVAL_SECONDS).done:
                return False
            try:
                with translate_storage_errors():
                    future.result()
            except CheckpointError as error:
                return error
            return True

        start_time, log_count = time.monotonic(), 0
        try:
            with translate_errors():
                while not all(
                    reports := run_and_propagate_errors(self._engine, poll_future, _PURPOSE)
                ):
                    seconds = time.monotonic() - start_time
                    if self.rank == 0 and seconds > (log_count + 1) * _LOG_INTERVAL_SECONDS:
                        log_count += 1
                        log_status(f"Still waiting for {self._directory} after {seconds:.0f} s.")
        except tf.errors.FailedPreconditionError as error:
            local_error = future.exception() if future.done() else None
            raise local_error or error from None
        for report in reports:
            if isinstance(report, CheckpointError):
                raise report
        return future.result()

    def send_arrays(self, arrays: Arrays, source: int, target: int) -> Arrays:
        """Send `arrays` from rank `source`, and return them on rank `target`."""
        if source == target:
            return arrays
        is_source, is_target = self.rank == source, self.rank == target
        specs = {name: (array.shape, array.dtype) for name, array in arrays.items()}
        specs = self.allgather(specs if is_source else {})[source]
        received = {}
        for name, (shape, dtype) in specs.items():
            outgoing = view_as_bytes(arrays[name] if is_source else np.zeros(0))
            incoming = np.empty(shape if is_target else 0, dtype)
            send_slices, receive_counts = [slice(0, 0)] * self.size, [0] * self.size
            send_slices[target], receive_counts[source] = slice(0, outgoing.size), incoming.nbytes
            buffer = view_as_bytes(incoming)
            self._engine.start_alltoall(outgoing, send_slices, buffer, receive_counts)()
            received[name] = incoming
        return received if is_target else {}
