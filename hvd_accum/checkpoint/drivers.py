"""fsspec drivers that still work during `atexit`, when leases are released and backups deleted.

By then fsspec may have stopped its own event loop, and asyncio's thread pool, in which drivers
resolve host names, rejects tasks. So the drivers get a separate loop and pool.
"""

from __future__ import annotations

import asyncio
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from .errors import CheckpointError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")
P = ParamSpec("P")

_DRIVER_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}


def import_driver(url: str) -> type[AbstractFileSystem]:
    """Return the driver class for `url`, or raise `CheckpointError` with the package to install."""
    protocol = url.partition(":")[0]
    try:
        import fsspec

        return fsspec.get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        package = _DRIVER_PACKAGES.get(protocol, f"fsspec and its driver for {protocol}://")
        raise CheckpointError(
            f"{url} needs a storage driver that cannot be imported ({error}). Install {package} "
            "on all hosts."
        ) from None


def open_filesystem(url: str) -> tuple[AbstractFileSystem, str]:
    """Return the driver for `url`, and the path that it uses for `url`."""
    import fsspec

    options = {"loop": _start_event_loop(os.getpid())} if import_driver(url).async_impl else {}
    filesystem, path = fsspec.url_to_fs(url, **options)  # fsspec reuses the instance
    filesystem.invalidate_cache()  # other processes change the listings
    return filesystem, path


def run_into_future(action: Callable[[], T], future: Future[T]) -> Future[T]:
    """Call `action` in this thread, and return `future` with its result or its exception."""
    try:
        future.set_result(action())
    except Exception as error:
        future.set_exception(error)
    return future


@functools.cache
def _start_event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Return a running loop. It is cached by `process_id`, as a forked child lacks its thread."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_ExitSafeExecutor())
    threading.Thread(target=loop.run_forever, name="hvd_accum_storage", daemon=True).start()
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
    return loop


class _ExitSafeExecutor(ThreadPoolExecutor):
    """A thread pool that runs a task in the calling thread once the interpreter is exiting."""

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        action = functools.partial(function, *args, **kwargs)
        try:
            return super().submit(action)
        except RuntimeError:
            return run_into_future(action, Future())
