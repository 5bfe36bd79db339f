"""The lock of a directory in an object store, which has neither locks nor renames.

Conditional writes provide the safety. Each index names its writer, and a change creates the next
generation, which fails if that file exists. A job takes over the directory by creating the next
generation in its own name, after which the previous writer can commit and delete nothing.

A heartbeat only decides when to take over. The writer rewrites the lock file periodically, and the
lease has expired once another job has seen no change for `_LEASE_SECONDS`. No clocks are compared.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import itertools
import os
import threading
import time
import uuid
import weakref
from typing import NamedTuple

from ..diagnostics.log import log_status, logger
from . import locks
from .errors import CheckpointError
from .index import (
    INDEX_FILE_NAME,
    Index,
    find_index,
    get_index_file_name,
    parse_generations,
    read_current_index,
    serialize_index,
)
from .locks import LOCK_FILE_NAME, DirectoryLock
from .remote import RemoteDirectory

_LEASE_SECONDS = 30.0
_HEARTBEAT_INTERVAL_SECONDS = 5.0
#: If the server does not confirm a release within this time, the lease expires instead.
_RELEASE_TIMEOUT_SECONDS = 5.0
_RELEASED = "released"

_leases: weakref.WeakValueDictionary[RemoteDirectory, Lease] = weakref.WeakValueDictionary()


class _Writer(NamedTuple):
    """The holder of one lease. The index stores it as a dict."""

    id: str
    launch_id: str
    restart_count: int

    def format_heartbeat(self, state: int | str) -> bytes:
        return f"{self.id} {state}".encode()

    def owns_index(self, index: Index) -> bool:
        return index.get("writer") == self._asdict()

    def supersedes_writer(self, other: _Writer) -> bool:
        """Return whether the launcher has ended `other`, and started this writer instead."""
        is_same_launch = bool(self.launch_id) and self.launch_id == other.launch_id
        return is_same_launch and self.restart_count > other.restart_count


class _Heartbeat:
    """A thread that renews a lease until `stop_event` is set, and then releases it."""

    def __init__(self, directory: RemoteDirectory, writer: _Writer) -> None:
        self._directory, self._writer = dataclasses.replace(directory, should_retry=False), writer
        self.stop_event = threading.Event()
        self._thread = threading.Thread(target=self._renew_lease, name="hvd_accum_lease")
        self._thread.daemon = True
        if threading.main_thread().is_alive():  # Python 3.12 cannot start a thread during `atexit`
            atexit.register(self.stop)
            self._thread.start()

    def _renew_lease(self) -> None:
        for count in itertools.count():
            if self.stop_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
                break
            self._write_state(count)
        self._write_state(_RELEASED)

    def _write_state(self, state: int | str) -> None:
        try:
            if self._writer.owns_index(read_current_index(self._directory)[1]):
                self._directory.write_file(LOCK_FILE_NAME, self._writer.format_heartbeat(state))
        except (OSError, CheckpointError) as error:  # the next save reports a lasting error
            logger.debug("The lease on %s could not be updated: %s", self._directory, error)

    def stop(self) -> None:
        self.stop_event.set()
        atexit.unregister(self.stop)
        if self._thread.is_alive():
            self._thread.join(_RELEASE_TIMEOUT_SECONDS)


class Lease(DirectoryLock):
    def __init__(self, directory: RemoteDirectory, writer: _Writer) -> None:
        self._directory, self._writer = directory, writer
        self._heartbeat = _Heartbeat(directory, writer)
        # The garbage collector may run in the driver's own thread, so it must send no request.
        weakref.finalize(self, self._heartbeat.stop_event.set)

    @property
    def is_released(self) -> bool:
        return self._heartbeat.stop_event.is_set()

    def require_ownership(self) -> int:
        """Return the current generation, or raise if another job has taken over the directory."""
        generation, index = read_current_index(self._directory)
        if not self._writer.owns_index(index):
            raise self._report_takeover()
        return generation

    def _report_takeover(self) -> CheckpointError:
        self.release()
        return CheckpointError(
            f"Another job has taken over the checkpoint directory {self._directory}, because this "
            f"job did not renew its lease for {_LEASE_SECONDS:g} s. This job cannot save there. "
            "Use a separate directory for each job."
        )

    def replace_index(self, index: Index) -> None:
        if not _create_index(self._directory, self.require_ownership() + 1, index, self._writer):
            raise self._report_takeover()
        if "folder" in index:
            (self._directory / index["folder"]).delete_file(INDEX_FILE_NAME)

    def delete_index(self) -> None:
        self.replace_index({})

    def release(self) -> None:
        self._heartbeat.stop()

    def delete_files(self) -> None:
        self.release()
        generation = self.require_ownership()
        self._directory.delete_file(get_index_file_name(generation))
        self._directory.delete_file(LOCK_FILE_NAME)


def acquire_lease(directory: RemoteDirectory) -> Lease:
    lease = _leases.get(directory)
    if lease and not lease.is_released and parse_generations(directory.list_names()):
        return lease
    directory.require_write_access()
    find_index(directory)  # raises for a save whose index is missing, which protects it
    launch_id, restart_count = map(os.environ.get, ("HVD_ACCUM_LAUNCH_ID", "HVD_ACCUM_RESTARTS"))
    writer = _Writer(uuid.uuid4().hex, launch_id or "", int(restart_count or 0))
    deadline = locks.get_lock_deadline()
    while True:
        generation, index = read_current_index(directory)
        holder = _Writer(**index["writer"]) if "writer" in index else None
        is_free = (
            not holder or writer.supersedes_writer(holder) or _wait_for_expiry(directory, holder)
        )
        if is_free and _create_index(directory, generation + 1, index, writer):
            break
        if not is_free and time.monotonic() >= deadline:
            raise CheckpointError(locks.describe_lock_conflict(directory))
    lease = _leases[directory] = Lease(directory, writer)
    return lease


def _wait_for_expiry(directory: RemoteDirectory, holder: _Writer) -> bool:
    """Return True once the lease of `holder` is released or has expired, or False if renewed."""
    first_heartbeat = None
    # Polls are counted instead of seconds, because nobody can renew while the server is down.
    for poll_count in range(round(_LEASE_SECONDS / locks.POLL_INTERVAL_SECONDS)):
        heartbeat = b""
        with contextlib.suppress(FileNotFoundError):
            heartbeat = directory.read_file(LOCK_FILE_NAME)
        if heartbeat == holder.format_heartbeat(_RELEASED):
            break
        if first_heartbeat is None:
            first_heartbeat = heartbeat
        elif heartbeat != first_heartbeat:
            return False
        if poll_count == 1:
            log_status(
                f"Waiting up to {_LEASE_SECONDS:g} s for the lease on {directory} to expire."
            )
        time.sleep(locks.POLL_INTERVAL_SECONDS)
    return True


def _create_index(
    directory: RemoteDirectory, generation: int, index: Index, writer: _Writer
) -> bool:
    """Try to write `index` as `generation`, and return whether it became the current index."""
    contents = serialize_index(index | {"writer": writer._asdict()})
    if not directory.create_file(get_index_file_name(generation), contents):
        return False
    # The name was also free if that generation had already been replaced, or had been deleted with
    # the whole checkpoint. Then a later generation exists, or the previous one does not.
    *old_generations, current_generation = sorted(parse_generations(directory.list_names())) or [0]
    if current_generation != generation:
        return False
    if generation > 1 and generation - 1 not in old_generations:
        directory.delete_file(get_index_file_name(generation))
        return False
    for old_generation in old_generations:
        directory.delete_file(get_index_file_name(old_generation))
    return True
