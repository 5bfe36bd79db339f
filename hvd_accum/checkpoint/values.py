"""Serialization of nested Python values to JSON and arrays, without pickle."""

import hashlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from ..distributed.buffers import view_as_bytes
from .files import Arrays

ARRAY_PREFIX = "value/"

Json: TypeAlias = "dict[str, Any] | list[Any] | str | int | float | None"


def pack_value(value: object, arrays: dict[str, np.ndarray]) -> Json:
    """Return `value` as JSON data, and move its numeric arrays to `arrays`.

    Each array is named by a hash of its contents, so one that several ranks have is stored once.
    """
    if isinstance(value, Mapping):
        return {str(name): pack_value(item, arrays) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [pack_value(item, arrays) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    array = np.asarray(value)
    if array.dtype.kind in "OSU":  # such as the vocabulary among Keras 2's weights
        strings = [item if isinstance(item, bytes) else str(item).encode() for item in array.flat]
        return {"$words": [item.decode("latin-1") for item in strings]}
    if not array.ndim:
        return array.item()
    digest = hashlib.blake2b(f"{array.dtype}{array.shape}".encode(), digest_size=16)
    digest.update(view_as_bytes(array).data)
    arrays[name := ARRAY_PREFIX + digest.hexdigest()] = array
    return {"$array": name}


def unpack_value(packed: Json, arrays: Arrays) -> Any:
    """Return the value that `pack_value` converted to `packed` and `arrays`."""
    if isinstance(packed, list):
        return [unpack_value(item, arrays) for item in packed]
    if not isinstance(packed, dict):
        return packed
    if "$array" in packed:
        return arrays[packed["$array"]]
    if "$words" in packed:
        return np.array([item.encode("latin-1") for item in packed["$words"]], object)
    return {name: unpack_value(item, arrays) for name, item in packed.items()}
