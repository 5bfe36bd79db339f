"""A directory in an object store, which is accessed through fsspec, with retries."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import math
import os
import posixpath
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..diagnostics.log import logger
from .directory import Directory, open_path_alias
from .drivers import import_driver, open_filesystem
from .errors import CheckpointError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")

_TIMEOUT_VARIABLE = "HVD_ACCUM_STORAGE_TIMEOUT"
_DEFAULT_TIMEOUT_SECONDS = 600
_MIN_RETRY_DELAY_SECONDS, _MAX_RETRY_DELAY_SECONDS = 0.25, 5
#: Matches `user:password@`, but not `host:port/`, and a query, which may contain a token.
_CREDENTIALS_PATTERN = re.compile(r"://[^/]*:(?!\d+/).*@|\?", re.DOTALL)
#: Matches the user information and the query of a request's URL in a driver's error message.
_URL_SECRETS_PATTERN = re.compile(r"(?<=://)[^/\s]*@|\?[\w-]+=[^\s\"']*")

_PERMANENT_ERROR_TYPES = (
    FileNotFoundError,
    PermissionError,
    ImportError,
    NotImplementedError,
    TypeError,
    ValueError,
)
_PERMANENT_ERROR_NUMBERS = (errno.EINVAL, errno.ENOSPC, errno.ENOSYS, errno.EROFS)
#: Matches the `repr` of the permanent errors that botocore and gcsfs give no standard type.
_PERMANENT_ERROR_PATTERN = re.compile(
    r"\w*Credentials\w*\(|ParamValidationError\(|OSError\(.Forbidden|HttpError\(.*, 401.\)"
)


@dataclasses.dataclass(frozen=True)
class RemoteDirectory(Directory):
    """The objects below `url`.

    A permanent error is an `OSError`. Any other error is retried, and is a `CheckpointError` once
    the timeout has passed.
    """

    url: str
    should_retry: bool = True
    is_remote = True

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> RemoteDirectory:
        return dataclasses.replace(self, url=f"{self.url}/{name}".rstrip("/"))

    def require_driver(self) -> None:
        import_driver(self.url)

    def _run_request(self, request: Callable[[AbstractFileSystem, str], T]) -> T:
        """Return the result of `request`, which receives the driver and this directory's path."""
        timeout = _read_timeout() if self.should_retry else 0
        deadline, delay = None, _MIN_RETRY_DELAY_SECONDS
        while True:
            try:
                return request(*open_filesystem(self.url))
            except Exception as error:
                description = _URL_SECRETS_PATTERN.sub("", f"{type(error).__name__}: {error}")
                if _is_permanent(error):
                    is_missing = isinstance(error, FileNotFoundError)
                    error_type = FileNotFoundError if is_missing else OSError
                    raise error_type(f"{self}: {description}") from None
            if deadline is None and timeout:
                logger.warning(
                    "%s is unavailable (%s). Retrying for up to %g s.", self, description, timeout
                )
            deadline = deadline or time.monotonic() + timeout
            if (remaining_seconds := deadline - time.monotonic()) <= 0:
                raise CheckpointError(
                    f"{self} has been unavailable for {timeout:g} s ({description}). Its last "
                    f"complete save is intact. Check the server, or raise {_TIMEOUT_VARIABLE}."
                )
            time.sleep(min(delay, remaining_seconds))
            delay = min(2 * delay, _MAX_RETRY_DELAY_SECONDS)

    def list_names(self) -> list[str]:
        def list_children(filesystem: AbstractFileSystem, path: str) -> list[str]:
            children = (child.rstrip("/") for child in filesystem.ls(path, detail=False))
            return [posixpath.basename(child) for child in children if child != path]

        try:
            return self._run_request(list_children)
        except FileNotFoundError:
            return []

    def read_file(self, name: str) -> bytes:
        return self._run_request(lambda filesystem, path: filesystem.cat_file(f"{path}/{name}"))

    def write_file(self, name: str, contents: bytes) -> None:
        """Upload `contents`. If they are empty, s3fs's next request may wait for its timeout."""
        self._run_request(lambda filesystem, path: filesystem.pipe_file(f"{path}/{name}", contents))

    def create_file(self, name: str, contents: bytes) -> bool:
        """Write the file `name` unless it exists, and return whether it now has `contents`."""

        def create_object(filesystem: AbstractFileSystem, path: str) -> bool:
            try:
                filesystem.pipe_file(f"{path}/{name}", contents, mode="create")
                return True
            except OSError:
                # Servers report a conflict with different errors. It may also be a conflict with
                # an earlier attempt of this request, whose response was lost.
                with contextlib.suppress(FileNotFoundError):
                    return filesystem.cat_file(f"{path}/{name}") == contents
                raise

        return self._run_request(create_object)

    def delete_file(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._run_request(lambda filesystem, path: filesystem.rm_file(f"{path}/{name}"))

    def _list_files_recursively(self) -> list[str]:
        def list_descendants(filesystem: AbstractFileSystem, path: str) -> list[str]:
            names = filesystem.find(path)  # it may include an entry for the directory itself
            return [name.removeprefix(f"{path}/") for name in names if name.rstrip("/") != path]

        return self._run_request(list_descendants)

    def delete_all(self) -> None:
        for name in self._list_files_recursively():
            self.delete_file(name)

    def delete_if_empty(self) -> None:
        """Do nothing, because a prefix exists only while it has objects."""

    def move_to(self, target: RemoteDirectory) -> None:
        def copy_object(name: str) -> None:
            self._run_request(
                lambda filesystem, path: filesystem.cp_file(f"{path}/{name}", f"{target}/{name}")
            )

        # Copy the subdirectories first, so that no index refers to a save that is still missing.
        for name in sorted(self._list_files_recursively(), key=lambda name: "/" not in name):
            copy_object(name)
        self.delete_all()

    def require_write_access(self) -> None:
        name = f"hvd_accum.probe-{uuid.uuid4().hex}"
        try:
            self.write_file(name, b"probe")
            self.delete_file(name)
        except OSError as error:
            raise OSError(
                f"{error}. Check that the bucket exists, and that this job's credentials can "
                "write and delete objects in it."
            ) from None

    @contextlib.contextmanager
    def open_for_writing(self, prefix: str) -> Iterator[Path]:
        def upload_file(local_path: str, name: str) -> None:
            self._run_request(
                lambda filesystem, path: filesystem.put_file(local_path, f"{path}/{name}")
            )

        with contextlib.ExitStack() as stack:
            # The files are unlinked before the upload, so that a kill does not leave them on disk.
            with tempfile.TemporaryDirectory(prefix="hvd_accum-") as staging_directory:
                yield Path(staging_directory)
                aliases = {
                    path.name: stack.enter_context(open_path_alias(path))
                    for path in sorted(Path(staging_directory).glob(f"{prefix}.*"))
                }
            for name, alias in aliases.items():
                upload_file(alias, name)

    @contextlib.contextmanager
    def open_for_reading(self, prefix: str) -> Iterator[Path]:
        def download_file(name: str, local_path: str) -> None:
            self._run_request(
                lambda filesystem, path: filesystem.get_file(f"{path}/{name}", local_path)
            )

        with tempfile.TemporaryDirectory(prefix="hvd_accum-") as staging_directory:
            for name in self.list_names():
                if name.startswith(f"{prefix}."):
                    download_file(name, f"{staging_directory}/{name}")
            yield Path(staging_directory)


def parse_url(url: str) -> RemoteDirectory:
    """Return the directory at `url`. No error contains the URL, which may contain credentials."""
    protocol, _, location = url.partition(":")
    if _CREDENTIALS_PATTERN.search(url):
        raise CheckpointError(
            f"A checkpoint directory must not contain a password or a query, because its URL is "
            f"logged; got such a {protocol}:// URL. Give the credentials to the driver through "
            "environment variables or fsspec's configuration."
        )
    if not re.fullmatch(r"//[^/]+.*", location) or "::" in location:
        raise CheckpointError(
            f"A checkpoint directory's URL must have the form {protocol}://bucket/path, without "
            "chained protocols. Pass it as a str, because pathlib removes one of the two slashes."
        )
    return RemoteDirectory(url.rstrip("/"))


def _read_timeout() -> float:
    text = os.environ.get(_TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT_SECONDS)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise CheckpointError(f"{_TIMEOUT_VARIABLE} must be a number of seconds; got {text!r}.")


def _is_permanent(error: Exception) -> bool:
    return (
        isinstance(error, _PERMANENT_ERROR_TYPES)
        or getattr(error, "errno", None) in _PERMANENT_ERROR_NUMBERS
        or bool(_PERMANENT_ERROR_PATTERN.match(repr(error)))
    )
