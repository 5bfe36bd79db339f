"""The storage operations that checkpoints use, and their implementation on a file system."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, Self


class Directory(abc.ABC):
    """A directory on a disk, or a key prefix in a bucket. It need not exist."""

    #: Whether operations go to a server, and are retried while that server is unavailable.
    is_remote: ClassVar[bool]

    @abc.abstractmethod
    def __truediv__(self, name: str) -> Self:
        """Return the subdirectory `name`."""

    @abc.abstractmethod
    def require_driver(self) -> None:
        """Raise `CheckpointError` if a package that accesses the storage cannot be imported."""

    @abc.abstractmethod
    def list_names(self) -> list[str]:
        """Return the names of the files and subdirectories, or none if the directory is missing."""

    @abc.abstractmethod
    def read_file(self, name: str) -> bytes:
        """Return the contents of the file `name`, or raise `FileNotFoundError`."""

    @abc.abstractmethod
    def write_file(self, name: str, contents: bytes) -> None:
        """Write the file `name` durably, and create the directory if necessary."""

    @abc.abstractmethod
    def delete_file(self, name: str) -> None:
        """Delete the file `name`, if it exists."""

    @abc.abstractmethod
    def delete_all(self) -> None:
        """Delete the directory with its files."""

    @abc.abstractmethod
    def delete_if_empty(self) -> None: ...

    @abc.abstractmethod
    def move_to(self, target: Self) -> None:
        """Move the contents to `target`, which is on the same storage."""

    @abc.abstractmethod
    def require_write_access(self) -> None:
        """Raise `OSError` unless this process can create files in the directory."""

    @abc.abstractmethod
    def open_for_writing(self, prefix: str) -> contextlib.AbstractContextManager[Path]:
        """Yield a local directory, whose files `prefix.*` are then stored durably in this one."""

    @abc.abstractmethod
    def open_for_reading(self, prefix: str) -> contextlib.AbstractContextManager[Path]:
        """Yield a local directory that contains this one's files `prefix.*`."""


@dataclasses.dataclass(frozen=True)
class LocalDirectory(Directory):
    path: Path
    is_remote = False

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> LocalDirectory:
        return LocalDirectory(self.path / name)

    def require_driver(self) -> None:
        pass

    def list_names(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            raise NotADirectoryError(
                f"{self} has a file among the components of its path. Pass a directory."
            ) from None

    def read_file(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def write_file(self, name: str, contents: bytes) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(contents)
        sync_paths(self.path / name, self.path)

    def delete_file(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def delete_all(self) -> None:
        shutil.rmtree(self.path)

    def delete_if_empty(self) -> None:
        with contextlib.suppress(OSError):  # it contains files, or is a link or a mount point
            self.path.rmdir()

    def move_to(self, target: LocalDirectory) -> None:
        self.path.replace(target.path)

    def require_write_access(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.path).close()

    @contextlib.contextmanager
    def open_for_writing(self, prefix: str) -> Iterator[Path]:
        yield self.path
        sync_paths(*self.path.glob(f"{prefix}.*"))

    def open_for_reading(self, prefix: str) -> contextlib.AbstractContextManager[Path]:
        return contextlib.nullcontext(self.path)


def sync_paths(*paths: Path) -> None:
    """Flush the files or directories `paths` to the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:  # some network file systems cannot sync a directory
            if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
                raise
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def open_path_alias(path: Path) -> Iterator[str]:
    """Yield an alias of `path` that has no glob characters, and stays valid if it is unlinked."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)
