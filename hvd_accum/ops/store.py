"""A container of eager gradient sums by key, which converts between bucket layouts and rows."""

import collections
from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf

from .buckets import Bucket, Spec

#: Unique indices, and their rows.
Rows = tuple[tf.Tensor, tf.Tensor]


def merge_rows(indices: tf.Tensor, rows: tf.Tensor) -> Rows:
    """Sum the `rows` that have equal `indices`."""
    unique_indices, segment_ids = tf.unique(indices)
    return unique_indices, tf.math.unsorted_segment_sum(rows, segment_ids, tf.size(unique_indices))


class GradientStore:
    """The sum of all tensors added for each key. A missing key reads as zero.

    A bucket is usually read in the layout in which it was added, which needs no copy and no loop
    over keys.
    """

    def __init__(self) -> None:
        self.dense: dict[Bucket, tf.Tensor] = {}
        self.rows: dict[str, Rows] = {}
        self._writable: set[Bucket] = set()
        #: The keys of all stored or pending tensors, and the keys that occur in more than one.
        self._keys: set[str] = set()
        self._repeated_keys: set[str] = set()
        self._locations: dict[str, list[tuple[Bucket, int]]] | None = None
        self._split_buckets: dict[Bucket, list[tf.Tensor]] = {}
        #: The pending transfers, each as a function that waits for its result.
        self._futures: dict[Bucket, Callable[[], tf.Tensor]] = {}
        self._row_futures: dict[str, Callable[[], Rows]] = {}

    def copy(self) -> "GradientStore":
        """Wait for all pending transfers, and return a new store with the same tensors."""
        other = GradientStore()
        for bucket, packed in self.wait().dense.items():
            other.add(bucket, packed, bucket in self._writable)
        for key, rows in self.rows.items():
            other.add_rows(key, *rows)
        return other

    def __contains__(self, key: str) -> bool:
        return key in self._keys

    def _register_keys(self, keys: Iterable[str]) -> None:
        self._repeated_keys |= self._keys.intersection(keys)
        self._keys.update(keys)
        self._locations = None

    def add(self, bucket: Bucket, packed: tf.Tensor, is_writable: bool = False) -> None:
        """Add `packed`, a tensor in the layout of `bucket`.

        Set `is_writable` if nothing else references its memory, so an allreduce may overwrite it.
        """
        if bucket in self.dense:
            self.dense[bucket] += packed
            self._split_buckets.pop(bucket, None)
            return
        self._register_keys(bucket.keys)
        self.dense[bucket] = packed
        if is_writable and bucket.shape:
            self._writable.add(bucket)

    def add_rows(self, key: str, indices: tf.Tensor, rows: tf.Tensor) -> None:
        """Add `rows` to the sum for `key`, at `indices`, which must be unique."""
        if key in self.rows:
            columns = zip(self.rows[key], (indices, rows))
            indices, rows = merge_rows(*(tf.concat(column, 0) for column in columns))
        else:
            self._register_keys([key])
        self.rows[key] = indices, rows

    def add_future(self, bucket: Bucket, wait: Callable[[], tf.Tensor]) -> None:
        self._register_keys(bucket.keys)
        self._futures[bucket] = wait

    def add_row_future(self, key: str, wait: Callable[[], Rows]) -> None:
        self._register_keys([key])
        self._row_futures[key] = wait

    def wait(self, keys: frozenset[str] | None = None) -> "GradientStore":
        """Wait for the transfers of `keys`, or for all if it is None, and return this store.

        Buckets are awaited in the order of addition, because a wait may start a collective.
        """
        while any(keys is None or not keys.isdisjoint(bucket.keys) for bucket in self._futures):
            bucket = next(iter(self._futures))
            self.dense[bucket], self._locations = self._futures.pop(bucket)(), None
        for key in [key for key in self._row_futures if keys is None or key in keys]:
            self.rows[key] = self._row_futures.pop(key)()
        return self

    def get_tensors(self) -> list[tf.Tensor]:
        self.wait()
        return [*self.dense.values(), *(rows for _, rows in self.rows.values())]

    def are_finite(self) -> bool:
        """Return whether all values are finite.

        A finite sum proves that in one pass, so the usual case waits for the device only once.
        """
        tensors = self.get_tensors()
        totals = [tf.cast(tf.reduce_sum(tensor), tf.float64) for tensor in tensors]
        if not totals or np.isfinite(tf.stack(totals)).all():
            return True
        return all(tf.reduce_all(tf.math.is_finite(tensor)) for tensor in tensors)

    def _has_exact_bucket(self, bucket: Bucket) -> bool:
        return bucket in self.dense and self._repeated_keys.isdisjoint(bucket.keys)

    def is_writable(self, bucket: Bucket) -> bool:
        return bucket in self._writable and self._has_exact_bucket(bucket)

    def get_bucket(self, bucket: Bucket) -> tf.Tensor:
        """Return the sums for the keys of `bucket`, packed in its layout."""
        if self.wait(bucket.keys)._has_exact_bucket(bucket):
            return self.dense[bucket]
        return bucket.pack(list(map(self._sum_terms, bucket.specs)))

    def pop(self, bucket: Bucket) -> tf.Tensor:
        """Remove and return the tensor of `bucket`, which must have been added in that layout."""
        self._keys -= bucket.keys
        self._locations = None
        self._split_buckets.pop(bucket, None)
        return self.dense.pop(bucket)

    def get_rows(self, spec: Spec, with_zeros: bool = False) -> Rows:
        """Return the sum for `spec` as indices and rows.

        If the sum has a dense term, all-zero rows are omitted unless `with_zeros` is true.
        """
        self.wait(frozenset([spec.key]))
        if spec.key in self.rows and spec.key not in self._repeated_keys:
            return self.rows[spec.key]
        if spec.key not in self._keys:
            return tf.zeros(0, tf.int64), tf.zeros((0, *spec.shape[1:]), spec.dtype)
        table = self.get_bucket(Bucket([spec]))
        is_used = tf.reduce_any(tf.not_equal(table, 0), list(range(1, len(spec.shape))))
        indices = tf.reshape(tf.where(is_used | with_zeros), [-1])
        return indices, tf.gather(table, indices)

    def _sum_terms(self, spec: Spec) -> tf.Tensor | None:
        """Return the dense sum for `spec`, possibly flattened, or None if nothing was added."""
        if self._locations is None:
            self._locations = collections.defaultdict(list)
            for bucket in self.dense:
                for index, bucket_spec in enumerate(bucket.specs):
                    self._locations[bucket_spec.key].append((bucket, index))
        terms = []
        for bucket, index in self._locations.get(spec.key, ()):
            if bucket not in self._split_buckets:
                self._split_buckets[bucket] = bucket.split(self.dense[bucket])
            terms.append(self._split_buckets[bucket][index])
        if spec.key in self.rows:
            indices, rows = self.rows[spec.key]
            terms.append(tf.scatter_nd(indices[:, None], rows, tf.constant(spec.shape, tf.int64)))
        if len(terms) > 1:
            return tf.add_n([tf.reshape(term, [-1]) for term in terms])
        return terms[0] if terms else None
