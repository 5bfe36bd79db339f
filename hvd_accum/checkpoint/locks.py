"""The exclusive right to change a checkpoint directory, and its implementation on a disk."""

from __future__ import annotations

import abc
import errno
import fcntl
import os
import time
import weakref
from typing import IO, Self

from ..diagnostics.log import logger
from ..runtime import environment
from .directory import Directory, LocalDirectory, sync_paths
from .errors import CheckpointError
from .index import (
    INDEX_FILE_NAME,
    Index,
    find_current_generation,
    get_index_file_name,
    parse_generations,
    serialize_index,
)

LOCK_FILE_NAME = "hvd_accum.lock"
POLL_INTERVAL_SECONDS = 0.5
#: NFSv4 keeps the lock of a lost host until its lease ends, after 90 s by default.
_LOCK_TIMEOUT_SECONDS = 120

#: Closing any descriptor of a file drops the process's lock on it, so each is opened only once.
_file_locks: weakref.WeakValueDictionary[tuple[int, int], FileLock] = weakref.WeakValueDictionary()


class DirectoryLock(abc.ABC):
    """Held until it is released or garbage-collected, or until its process exits."""

    @abc.abstractmethod
    def replace_index(self, index: Index) -> None:
        """Make `index` the current index, atomically."""

    @abc.abstractmethod
    def delete_index(self) -> None:
        """Make the directory list no save, atomically."""

    @abc.abstractmethod
    def require_ownership(self) -> object:
        """Raise `CheckpointError` if another job has taken over the lock."""

    @abc.abstractmethod
    def release(self) -> None: ...

    @abc.abstractmethod
    def delete_files(self) -> None:
        """Release the lock, and delete the files that implement it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def get_lock_deadline() -> float:
    """Return the time until which to wait for a running job. Only a restarted job waits."""
    return time.monotonic() + (_LOCK_TIMEOUT_SECONDS if environment.is_restarted() else 0)


def describe_lock_conflict(directory: Directory) -> str:
    return (
        f"Another running job has locked the checkpoint directory {directory}. Use a separate "
        "directory for each job, or stop the other job."
    )


class FileLock(DirectoryLock):
    """A POSIX lock, which no other process can take over."""

    def __init__(self, directory: LocalDirectory, file: IO[bytes]) -> None:
        self._directory, self._file = directory, file

    def replace_index(self, index: Index) -> None:
        path, save_directory = self._directory.path, self._directory / index["folder"]
        save_directory.write_file(INDEX_FILE_NAME, serialize_index(index))
        sync_paths(path)
        # The current file is numbered if the directory was copied from a bucket.
        name = get_index_file_name(find_current_generation(self._directory))
        (save_directory.path / INDEX_FILE_NAME).replace(path / name)
        sync_paths(path)

    def delete_index(self) -> None:
        for generation in sorted(parse_generations(self._directory.list_names())):
            self._directory.delete_file(get_index_file_name(generation))

    def require_ownership(self) -> None:
        pass

    def release(self) -> None:
        self._file.close()

    def delete_files(self) -> None:
        self._directory.delete_file(LOCK_FILE_NAME)
        self.release()


def acquire_file_lock(directory: LocalDirectory) -> FileLock:
    path = directory.path / LOCK_FILE_NAME
    lock = _file_locks.get(_get_file_id(path.stat())) if path.exists() else None
    if lock and not lock._file.closed:
        lock._directory = directory  # it may have been renamed
        return lock
    directory.require_write_access()  # a lock file can be opened even in a read-only directory
    file, deadline = path.open("ab"), get_lock_deadline()
    while not _try_lock_file(file):
        if time.monotonic() >= deadline:
            file.close()
            raise CheckpointError(
                f"{describe_lock_conflict(directory)} If its host is lost, delete {path}."
            )
        time.sleep(POLL_INTERVAL_SECONDS)
    lock = _file_locks[_get_file_id(os.fstat(file.fileno()))] = FileLock(directory, file)
    return lock


def _try_lock_file(file: IO[bytes]) -> bool:
    try:
        # Unlike flock, lockf is not inherited by forked workers.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        logger.warning(
            "%s cannot be locked (%s). Ensure that no other job writes to its directory.",
            file.name,
            error,
        )
    return True


def _get_file_id(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
