"""The buffers that engines transfer: objects that implement DLPack, on the host or on a GPU."""

import itertools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

import numpy as np

#: A NumPy array, a `DLPackBuffer` or a CuPy array. These share only the DLPack methods.
Buffer: TypeAlias = Any
_View = TypeVar("_View")


def get_host_view(buffer: Buffer) -> np.ndarray:
    """Return a flat, writable view of `buffer`. Write to it only if it is a transfer's target."""
    if isinstance(buffer, np.ndarray):
        return buffer.reshape(-1)
    view = np.from_dlpack(buffer).reshape(-1)
    if not view.size:
        return view.copy()
    # NumPy marks what it imports as read-only, as TensorFlow's DLPack has no writable flag.
    interface = view.__array_interface__
    interface["data"] = interface["data"][0], False
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=view))


def export_buffer_views(
    export: Callable[[Buffer], _View], source: Buffer, target: Buffer
) -> tuple[_View, _View]:
    """Return views of `source` and `target`, with a single export if they are one buffer."""
    source_view = export(source)
    return source_view, source_view if target is source else export(target)


def write_scaled_array(source: np.ndarray, factor: float | None, target: np.ndarray) -> np.ndarray:
    """Write `factor * source` to `target`, and return it. `factor=None` only copies."""
    if factor is not None:
        return np.multiply(source, factor, out=target)
    np.copyto(target, source)  # NumPy skips a copy onto the same memory
    return target


def view_as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def make_consecutive_slices(counts: Sequence[int]) -> list[slice]:
    """Return adjacent slices whose lengths are `counts`, starting at 0."""
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]
