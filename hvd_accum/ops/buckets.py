"""Buckets: groups of tensors that are sent in one transfer."""

import collections
import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from ..compat.tensorflow import get_static_shape
from .control_flow import get_constant

#: A larger tensor is sent unpacked, because packing it costs more than an extra transfer.
_MAX_PACKED_TENSOR_BYTES = 1 << 18
BUCKET_BYTES = 4 << 20
#: Each large bucket except the last holds at least the total bytes divided by this count.
_MAX_LARGE_BUCKET_COUNT = 12
_MAX_LARGE_BUCKET_BYTES = 1 << 30


def get_wide_dtype(dtype: tf.DType) -> tf.DType:
    """Return the dtype in which floats of `dtype` are summed."""
    return tf.float64 if dtype == tf.float64 else tf.float32


class Spec(NamedTuple):
    """The key, shape and dtype that identify a tensor on all ranks."""

    key: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Bucket:
    """The layout of one tensor in its own shape, or of several of one dtype in a flat vector."""

    def __init__(self, specs: Iterable[Spec]) -> None:
        self.specs = tuple(specs)
        self.sizes = tuple(spec.size for spec in self.specs)
        self.size = sum(self.sizes)
        self.shape = self.specs[0].shape if len(self.specs) == 1 else (self.size,)
        self.dtype = tf.as_dtype(self.specs[0].dtype)
        self.keys = frozenset(spec.key for spec in self.specs)
        self._hash = hash(self.specs)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bucket) and self.specs == other.specs

    def pack(self, tensors: Sequence[tf.Tensor | None]) -> tf.Tensor:
        """Concatenate `tensors`, which may already be flat. None is packed as zeros."""
        parts = [
            tf.zeros(size, self.dtype) if tensor is None else tensor
            for tensor, size in zip(tensors, self.sizes)
        ]
        if len(parts) == 1:
            return _reshape_if_needed(parts[0], self.shape)
        return tf.concat(
            [_reshape_if_needed(part, (size,)) for part, size in zip(parts, self.sizes)], 0
        )

    def split(self, packed: tf.Tensor) -> list[tf.Tensor]:
        """Split `packed` into one tensor per spec, without restoring their shapes."""
        if len(self.specs) == 1:
            return [packed]
        return tf.raw_ops.SplitV(
            value=packed,
            size_splits=get_constant(self.sizes, tf.int64),
            axis=get_constant(0, tf.int32),
            num_split=len(self.sizes),
        )

    def unpack(self, packed: tf.Tensor) -> list[tf.Tensor]:
        """Split `packed` into one tensor per spec, each in the spec's shape."""
        return [
            _reshape_if_needed(part, spec.shape)
            for part, spec in zip(self.split(packed), self.specs)
        ]


def _reshape_if_needed(tensor: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
    if get_static_shape(tensor) == shape:
        return tensor
    return tf.raw_ops.Reshape(tensor=tensor, shape=get_constant(shape, tf.int64))


@functools.lru_cache(maxsize=256)
def plan_buckets(specs: tuple[Spec, ...], has_large_buckets: bool = False) -> tuple[Bucket, ...]:
    """Return buckets in the order that a backward pass completes them: from the last tensor on.

    Set `has_large_buckets` where packing costs nothing, as under XLA. There are then at most 12
    buckets per dtype, for up to 12 GB of tensors.
    """
    sizes = [spec.size * tf.as_dtype(spec.dtype).size for spec in specs]
    max_packed_bytes, bucket_bytes = _MAX_PACKED_TENSOR_BYTES, BUCKET_BYTES
    if has_large_buckets:
        target_bytes = min(sum(sizes) // _MAX_LARGE_BUCKET_COUNT + 1, _MAX_LARGE_BUCKET_BYTES)
        max_packed_bytes = bucket_bytes = max(target_bytes, BUCKET_BYTES)
    buckets: list[Bucket] = []
    open_specs: dict[str, list[Spec]] = collections.defaultdict(list)
    open_bytes = collections.Counter[str]()
    for spec, size in zip(reversed(specs), reversed(sizes)):
        if size > max_packed_bytes:
            buckets.append(Bucket([spec]))
            continue
        open_specs[spec.dtype].append(spec)
        open_bytes[spec.dtype] += size
        if open_bytes[spec.dtype] >= bucket_bytes:
            buckets.append(Bucket(open_specs.pop(spec.dtype)))
            open_bytes[spec.dtype] = 0
    return (*buckets, *map(Bucket, open_specs.values()))
