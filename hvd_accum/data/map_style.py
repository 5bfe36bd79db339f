"""Loading examples from objects with `__len__` and `__getitem__`, in the rank or in workers.

Hugging Face, PyTorch and Grain datasets and `h5py.Dataset` have that interface. None is imported.
"""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from ..compat.keras_callbacks import get_keras_base_names
from ..diagnostics.log import logger
from .examples import Column, Indexable, Nest, PartSpec, read_columns, read_spec
from .messages import Message
from .random_generators import (
    SeededGenerators,
    find_generators,
    hash_global_states,
    seed_generators,
)
from .workers import LoadRequest, ReadRequest, Reply, WorkerPool

#: The number of evenly spaced examples from which the structure and the checksum are derived.
_SAMPLE_SIZE = 16
#: Tensors and tables have one of these. `table[i]` of a table is not its row i.
_IN_MEMORY_ATTRIBUTES = ("numpy", "to_numpy", "__dlpack__")
#: By default, one worker is started for each of these that a rank needs to read an epoch.
_SECONDS_PER_WORKER = 1.0
_MAX_DEFAULT_WORKER_COUNT = 8
#: The number of chunks that each worker reads ahead.
_PREFETCH_DEPTH = 2
#: The number of passes whose prefetched chunks are kept. A pass can be abandoned without notice.
_CONCURRENT_PASS_COUNT = 2

#: Serializes the reads in this process. Sources need not be thread-safe, and may share a file.
_read_lock = threading.RLock()


def is_map_style(value: object) -> bool:
    """Return whether `value` is read by index, as opposed to being converted to an array."""
    if not (hasattr(value, "__len__") and hasattr(value, "__getitem__")):
        return False
    is_builtin = isinstance(value, list | tuple | range | str | bytes | Mapping)
    yields_batches = not {"PyDataset", "Sequence"}.isdisjoint(get_keras_base_names(value))
    is_in_memory = any(hasattr(value, name) for name in _IN_MEMORY_ATTRIBUTES)
    return not (is_builtin or yields_batches or is_in_memory)


def list_leaves(nest: Any) -> list[Any]:
    """Flatten dicts and tuples. `tf.nest` would also iterate over a map-style `Sequence`."""
    if not isinstance(nest, dict | tuple):
        return [nest]
    parts = nest.values() if isinstance(nest, dict) else nest
    return [leaf for part in parts for leaf in list_leaves(part)]


class SourceSample:
    """The properties of a source, inferred from evenly spaced examples.

    Attributes:
        indices: The indices of the sampled examples.
        spec: The nest of the `PartSpec`s of one example.
        constants: The values of the parts that are not random, and so are equal on all ranks.
        is_constant: For each flattened part, whether two reads returned equal values.
        is_random: Whether any part differs between two reads.
        example_seconds: The mean time to read one example.
        example_bytes: The mean size of one example.
    """

    def __init__(self, source: Nest[Indexable], example_count: int) -> None:
        self.indices = np.unique(
            np.linspace(0, example_count - 1, _SAMPLE_SIZE, dtype=int)
        ).tolist()
        with _read_lock:
            spec = read_spec(source)  # not timed, as a first read may import or open something
            start_time = time.perf_counter()
            columns = tf.nest.flatten(read_columns(source, spec, self.indices))
            self.example_seconds = (time.perf_counter() - start_time) / len(self.indices)
            repeats = tf.nest.flatten(read_columns(source, spec, self.indices))
        self.spec = tf.nest.pack_sequence_as(spec, list(map(_infer_part_spec, columns, repeats)))
        self.is_constant = np.array(list(map(_are_identical, columns, repeats)))
        self.is_random = not self.is_constant.all()
        self.constants = [c.values for c in itertools.compress(columns, self.is_constant)]
        self.example_bytes = sum(map(_count_bytes, columns)) // len(self.indices) + 1


class ChunkLoader:
    """A thread-safe loader of the chunks of any number of passes over `source`."""

    def __init__(
        self, source: Nest[Indexable], example_count: int, worker_count: int | None
    ) -> None:
        self._source, self._is_automatic = source, worker_count is None
        self._worker_count = worker_count or 0
        self._pool: WorkerPool | None = None
        self._replies: dict[tuple[int, ...], Reply] = {}
        self._lock, self._pass_ids = threading.Lock(), itertools.count()
        self._global_hashes = hash_global_states()
        #: The generators that the source draws from in this process, once they are known.
        self._generators: SeededGenerators | None = None
        #: The source before its first read, which may open a handle that cannot be pickled.
        self._initial_message: Message | None = None
        if worker_count:
            try:
                self._initial_message = self._pickle_source()
                self._load_workers(self._initial_message)
            except Exception as error:
                self._stop_workers()
                raise ValueError(
                    f"worker_count={worker_count} requires a source that worker processes can "
                    "load with pickle. Pass worker_count=0 to read it in the rank's own process. "
                    f"The cause: {error}"
                ) from error
        self.sample = SourceSample(source, example_count)

    def begin_pass(self, local_example_count: int) -> int:
        """Give the workers the source's current state, and return the ID of a new pass."""
        with self._lock:
            pass_id = next(self._pass_ids)
            if self._is_automatic:
                if not pass_id:
                    self._worker_count = self._select_worker_count(local_example_count)
                self._update_automatic_workers()
            elif self._initial_message:
                try:
                    message = self._pickle_source()
                except Exception:
                    message = self._initial_message
                self._load_workers(message)
            return pass_id

    def load_chunk(self, chunks: Iterator[tuple[tuple[int, ...], np.ndarray]]) -> list[Column]:
        """Return the flattened columns of the first of `chunks`, and prefetch the next ones.

        Each chunk is a key, which is unique among all passes and ranks, and the examples' indices.
        """
        with self._lock:
            if self._pool:
                return self._load_from_workers(self._pool, chunks)
        key, indices = next(chunks)
        with _read_lock:
            if self._generators is None:
                self._generators = self._find_used_generators() if self.sample.is_random else []
            seed_generators(self._generators, key)
            return self._read_locally(indices.tolist())

    def _load_from_workers(
        self, pool: WorkerPool, chunks: Iterator[tuple[tuple[int, ...], np.ndarray]]
    ) -> list[Column]:
        window = dict(itertools.islice(chunks, _PREFETCH_DEPTH * self._worker_count + 1))
        for key, indices in window.items():
            reply = self._replies.pop(key, None)  # so that the dict is in the order of last use
            self._replies[key] = reply or pool.start_read(
                ReadRequest(self.sample.spec, indices.tolist(), key)
            )
        reply = self._replies.pop(next(iter(window)))
        capacity = _CONCURRENT_PASS_COUNT * _PREFETCH_DEPTH * self._worker_count
        self._replies = dict(list(self._replies.items())[-capacity:])
        return tf.nest.flatten(reply.wait_for_result())

    def _read_locally(self, indices: list[int]) -> list[Column]:
        with _read_lock:
            return tf.nest.flatten(read_columns(self._source, self.sample.spec, indices))

    def _find_used_generators(self) -> SeededGenerators:
        """Return the generators that a read advances. All others belong to the rank's script."""
        generators = find_generators(self._global_hashes)
        hashes = [generator.hash_state() for generator, _ in generators]
        self._read_locally(self.sample.indices)
        return [pair for pair, old in zip(generators, hashes) if pair[0].hash_state() != old]

    def _select_worker_count(self, local_example_count: int) -> int:
        # `init` sets the thread count to this rank's share of the cores.
        core_count = tf.config.threading.get_intra_op_parallelism_threads()
        limit = min(core_count or len(os.sched_getaffinity(0)), _MAX_DEFAULT_WORKER_COUNT)
        count = int(self.sample.example_seconds * local_example_count / _SECONDS_PER_WORKER)
        # The draws of a random source must not depend on whether the timing selects workers.
        return min(max(count, int(self.sample.is_random)), limit)

    def _update_automatic_workers(self) -> None:
        """Load the source into the workers. If they cannot reproduce it, stop using them."""
        if not self._worker_count:
            return
        try:
            self._compare_worker_examples(self._load_workers(self._pickle_source()))
        except ChildProcessError:
            raise
        except Exception as error:
            self._stop_workers()
            self._worker_count = 0
            logger.warning(
                "hvd.shard reads its source in one thread, as worker processes cannot read it: "
                "%s. Pass worker_count=0 to select that without this warning.",
                str(error).partition("\n")[0].rstrip("."),
            )

    def _compare_worker_examples(self, pool: WorkerPool) -> None:
        """Raise if a worker reads other values, as when the script sets a module's variable."""
        indices = self.sample.indices[::5]
        is_mismatched = self.sample.is_constant.copy()
        for attempt in range(3):  # an augmentation that is rare does not differ in each attempt
            reply = pool.start_read(ReadRequest(self.sample.spec, indices, (attempt,)))
            columns = self._read_locally(indices), tf.nest.flatten(reply.wait_for_result())
            is_mismatched &= ~np.array(list(map(_are_identical, *columns)))
            if not is_mismatched.any():
                return
        raise ValueError("its examples depend on state that is not pickled with it")

    def _pickle_source(self) -> Message:
        with _read_lock:
            request = LoadRequest(self._source, self._global_hashes)
            return Message.from_source(request, self._worker_count)

    def _load_workers(self, message: Message) -> WorkerPool:
        if self._pool and self._pool.has_failed:
            self._stop_workers()
        self._pool = self._pool or WorkerPool(self._worker_count)
        self._pool.load_source(message)
        return self._pool

    def _stop_workers(self) -> None:
        if self._pool:
            self._pool.close()
        self._pool, self._replies = None, {}


def _infer_part_spec(*columns: Column) -> PartSpec:
    """Return the spec with the sizes that are equal in all examples of `columns`."""
    shapes = [column.shapes for column in columns if column.shapes is not None]
    sizes = map(set, np.concatenate(shapes).T.tolist()) if shapes else ()
    return PartSpec(columns[0].values.dtype, tuple(s.pop() if len(s) == 1 else None for s in sizes))


def _are_identical(first: Column, second: Column) -> bool:
    return np.array_equal(first.values, second.values, equal_nan=first.values.dtype.kind == "f")


def _count_bytes(column: Column) -> int:
    values = column.values
    return sum(map(len, values.flat)) if values.dtype.hasobject else values.nbytes
