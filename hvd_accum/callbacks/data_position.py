"""Saving and restoring the position of `fit` in its training data."""

from __future__ import annotations

import math
import random
from fractions import Fraction

import numpy as np
import tensorflow as tf

from ..checkpoint.saving import Progress
from ..compat.datasets import UNSEEDED, get_iterator_state, get_shuffle_seeds, load_iterator_state
from ..compat.keras_fit import FitAdapter
from ..diagnostics.log import logger
from ..distributed.engine import Engine

#: An integer array of a PyDataset or Sequence is backed up if its name contains one of these.
INDEX_NAME_PARTS = ("index", "indices", "idx", "order", "perm")


class DataPosition:
    """The epoch, the batch and the shuffle order of data that is not from `hvd.shard`.

    An order that seeds determine is replayed. Any other is saved as the iterator's state.
    """

    def __init__(self, fit: FitAdapter, steps_per_epoch: int | None) -> None:
        self._fit, self._steps_per_epoch = fit, steps_per_epoch
        self._seeds = get_shuffle_seeds(fit.dataset)
        #: Keras shuffles the batches of a PyDataset or Sequence with Python's generator.
        self._random_state = random.getstate()
        self._epoch = self._batch_count = self.skip_count = 0
        self._iterator: tf.data.Iterator | None = None
        self._pending_iterator_state: np.ndarray | None = None
        self._initial_iterator_state: np.ndarray | None = None
        self._pending_index_arrays: dict[str, np.ndarray] = {}
        self._is_random_state_pending = False
        #: Whether the iterator's state was restored, so that it omits the skipped batches.
        self.is_iterator_restored = False

    def get_state_dict(self) -> Progress:
        # For arrays the iterator's state is small, and restores the order under other seeds too.
        should_save_iterator = UNSEEDED in self._seeds or (self._seeds and self._fit.has_arrays)
        is_iterating = self._iterator is not None
        iterator_state = None
        if should_save_iterator and is_iterating:
            iterator_state = get_iterator_state(self._iterator)
        return {
            "epoch": self._epoch,
            "batches": self._batch_count,
            "steps": self._steps_per_epoch,
            "seeds": self._seeds if is_iterating else None,
            "iterator": iterator_state,
            "indexes": get_index_arrays(self._fit.sequence) if is_iterating else {},
            "python_random": np.array(self._random_state[1]),
        }

    @staticmethod
    def merge_state_dicts(first: Progress, second: Progress) -> Progress:
        """Return the combined position of two ranks."""
        step_counts = first.get("steps"), second.get("steps")
        return {
            "batches": first["batches"] + second["batches"],
            "steps": None if None in step_counts else sum(filter(None, step_counts)),
            "iterator": None,
        }

    def load_state_dict(
        self, state: Progress, saved_size: int, engine: Engine, allows_uneven: bool
    ) -> None:
        """Make `fit` continue from `state`, which a job of `saved_size` ranks saved.

        `allows_uneven` is whether the ranks may be left with different numbers of batches.
        """
        epoch, batch_count, saved_steps = state["epoch"], state["batches"], state.get("steps")
        is_same_size = saved_size == engine.size
        if is_same_size and state.get("steps", self._steps_per_epoch) == self._steps_per_epoch:
            self.skip_count = batch_count
            self._restore_order(state)
        elif batch_count or state.get("seeds") is not None:
            # After a resize, `batch_count` is the sum over the saved ranks.
            scale = Fraction(1, 1 if is_same_size else engine.size)
            if saved_steps and self._steps_per_epoch:
                scale = Fraction(self._steps_per_epoch, saved_steps)
            # Lower ranks round up, because round-robin sharding gives them the earlier examples.
            offset = Fraction(engine.rank, engine.size) if allows_uneven else Fraction(1, 2)
            self.skip_count = math.ceil(batch_count * scale - offset)
            if engine.rank == 0:
                logger.warning(
                    "The data is partitioned differently than in the backup (saved on %d ranks, "
                    "now %d). Epoch %d resumes at the same fraction, after batch %d, so it may "
                    "repeat or omit some examples. Use hvd.shard to resume exactly.",
                    *(saved_size, engine.size, epoch + 1, self.skip_count),
                )
        self._epoch = epoch
        should_read = self._fit.reuses_iterator and self._pending_iterator_state is None
        self._fit.replay_to_epoch(epoch, should_read)

    def _restore_order(self, state: Progress) -> None:
        if "python_random" in state:
            generator_state = tuple(state["python_random"].tolist())
            self._random_state = random.Random.VERSION, generator_state, None
            self._is_random_state_pending = True
            random.setstate(self._random_state)
        self._pending_index_arrays, seeds = state.get("indexes", {}), state.get("seeds")
        if seeds and (UNSEEDED in seeds or seeds != self._seeds):
            self._pending_iterator_state = state["iterator"]
            self._seeds.append(UNSEEDED)  # this run's seeds no longer determine its order
            if self._pending_iterator_state is None:
                _warn_order_changed()

    def begin_epoch(self, epoch: int) -> None:
        self._fit.clear_initial_epoch()
        self._epoch = epoch
        self._load_index_arrays()  # before Keras starts its workers
        if not self._fit.reuses_iterator:
            if self._is_random_state_pending:  # replaying the earlier epochs has advanced it
                random.setstate(self._random_state)
            self._random_state, self._is_random_state_pending = random.getstate(), False

    def count_batches(self, iterator: tf.data.Iterator) -> bool:
        """Count the batches of one train function call, and return whether to skip them.

        They are skipped if they were trained on before the restart.
        """
        self._load_index_arrays()  # the sequence's on_epoch_begin may have shuffled them again
        self._pending_index_arrays = {}
        if self._pending_iterator_state is not None:
            self._initial_iterator_state = get_iterator_state(iterator)
            self.is_iterator_restored = load_iterator_state(iterator, self._pending_iterator_state)
            self._pending_iterator_state = None
            if not self.is_iterator_restored:
                _warn_order_changed()
        self._iterator = iterator
        self._batch_count += self._fit.get_steps_per_execution()
        return self._batch_count <= self.skip_count

    def _load_index_arrays(self) -> None:
        """Restore each saved index array whose attribute is unset, or is a permutation of it."""
        for name, saved in self._pending_index_arrays.items():
            current = getattr(self._fit.sequence, name, None)
            if current is None or np.array_equal(np.sort(current), np.sort(saved)):
                indices = saved.tolist() if isinstance(current, list) else saved.copy()
                setattr(self._fit.sequence, name, indices)

    def end_epoch(self) -> None:
        self._epoch, self._batch_count, self.skip_count = self._epoch + 1, 0, 0
        last_iterator = self._iterator
        self._iterator = self._fit.get_continued_iterator(last_iterator, self._epoch)
        if self._iterator is None and self._initial_iterator_state is not None:
            # Keras 2's iterator over arrays ends with the saved run's epochs, which may be fewer.
            load_iterator_state(last_iterator, self._initial_iterator_state)
            self._initial_iterator_state = None
        if not self._fit.reuses_iterator:
            self._random_state = random.getstate()


class ShardedDataPosition(DataPosition):
    """The epoch of data from `hvd.shard`, whose cursor saves the position within the epoch."""

    def get_state_dict(self) -> Progress:
        return {"epoch": self._epoch, "batches": 0}

    def load_state_dict(
        self, state: Progress, saved_size: int, engine: Engine, allows_uneven: bool
    ) -> None:
        self._epoch = state["epoch"]
        self._fit.seek_to_epoch(self._epoch)


def get_index_arrays(sequence: object) -> dict[str, np.ndarray]:
    """Return the attributes that store the shuffle order of a PyDataset or Sequence.

    These are its one-dimensional integer lists and arrays whose name contains one of
    `INDEX_NAME_PARTS`, such as `index_array` in Keras's image iterators. The rule needs the name
    because values do not distinguish indices from labels, and restoring the order of labels
    without that of their inputs would corrupt the data.
    """
    return {
        name: np.array(value)
        for name, value in getattr(sequence, "__dict__", {}).items()
        if _is_integer_vector(value) and any(part in name.lower() for part in INDEX_NAME_PARTS)
    }


def _is_integer_vector(value: object) -> bool:
    if not isinstance(value, list | np.ndarray) or getattr(value, "ndim", 1) != 1:
        return False
    return len(value) > 0 and isinstance(value[0], int | np.integer)


def _warn_order_changed() -> None:
    logger.warning(
        "The data's shuffle order differs from that in the backup, so this pass over the data may "
        "repeat or omit some examples. Pass each shuffle() a seed that is the same in every run."
    )
