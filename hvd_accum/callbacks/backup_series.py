"""The backups of a script's `fit` calls that share one `backup_dir`.

Each call has a separate backup: the first in the directory itself, and later ones in `fit-1`,
`fit-2` and so on. They are kept until the script succeeds, so a restart repeats no finished call.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import numbers
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..checkpoint import files
from ..checkpoint.directory import Directory
from ..checkpoint.errors import CheckpointError
from ..checkpoint.index import find_index
from ..checkpoint.saving import Progress
from ..compat.datasets import list_constants
from ..compat.keras_models import list_layers
from ..compat.types import Model
from ..optimizers.mixins import DistributedOptimizerMixin
from ..runtime import context, preemption

_SUBDIRECTORY_PATTERN = re.compile(r"fit-[1-9]\d*")
_SAMPLED_ROW_COUNT = 64


class BackupSeries:
    """This process's position in the series of backups. Only a group's first rank uses it."""

    def __init__(self, root: Directory) -> None:
        self.root = root
        #: The index of the next call's backup, and the lowest that it may match by fingerprint.
        self._next_index = self._min_match_index = 0
        self._is_running = self._should_delete = False

    def _get_directory(self, index: int) -> Directory:
        return self.root / _get_subdirectory_name(index)

    def _list_indices(self) -> list[int]:
        names = filter(_SUBDIRECTORY_PATTERN.fullmatch, self.root.list_names())
        return sorted([0, *(int(name.removeprefix("fit-")) for name in names)])

    def start_call(self, fingerprint: str, rank_count: int) -> str:
        """Return the directory of the call's backup, relative to `root`.

        A backup that matches `fingerprint` is preferred, because a restarted script may omit calls.
        Otherwise the call order selects it, because settings may have changed: the learning rate
        often depends on `rank_count`.
        """
        saved_ranks = {
            index: contents["ranks"]
            for index in self._list_indices()
            if (contents := find_index(self._get_directory(index)))
        }
        calls = {
            index: ranks[0]["progress"].get("call", {}) for index, ranks in saved_ranks.items()
        }
        if (
            self._is_running
        ):  # the last call has raised, and the script may be retrying from the start
            self._min_match_index = 0
        index = self._next_index
        matches = [
            i
            for i, call in calls.items()
            if i >= self._min_match_index and call.get("fingerprint") == fingerprint
        ]
        if matches:
            index = index if self._is_running and index in matches else matches[0]
        elif calls.get(index, {}).get("is_obsolete") and len(saved_ranks[index]) == rank_count:
            index = max(saved_ranks) + 1
        self._next_index, self._is_running = index, True
        return _get_subdirectory_name(index)

    def finish_call(self, epoch_count: int, should_delete: bool) -> None:
        """Mark the call's backup as finished, and schedule its deletion if `should_delete`."""
        directory = self._get_directory(self._next_index)
        if index := find_index(directory):
            progress: Progress = index["ranks"][0]["progress"]
            if progress:  # a checkpoint from save_checkpoint has no progress
                completion = {"finished_epochs": epoch_count, "is_obsolete": should_delete}
                progress["call"] = progress.get("call", {}) | completion
                files.acquire_lock(directory).replace_index(index)
        # A later call can continue training from a backup that is kept.
        self._min_match_index = self._next_index + 1 if should_delete else self._next_index
        self._next_index += 1
        self._is_running, self._should_delete = False, should_delete
        if should_delete:
            context.register_success_callback(self._delete_backups)

    def _delete_backups(self) -> None:
        if self._is_running or not self._should_delete or preemption.is_confirmed:
            return
        for directory in map(self._get_directory, reversed(self._list_indices())):
            # Another job may have locked or deleted the directory in the meantime.
            with contextlib.suppress(CheckpointError, FileNotFoundError):
                index = find_index(directory)
                call = index["ranks"][0]["progress"].get("call", {}) if index else {}
                if call.get("is_obsolete", True) and directory.list_names():
                    files.delete_checkpoint(directory)
        self._next_index = self._min_match_index = 0


get_series = functools.cache(BackupSeries)


def _get_subdirectory_name(index: int) -> str:
    return f"fit-{index}" if index else ""


def compute_fingerprint(
    model: Model,
    optimizers: Sequence[DistributedOptimizerMixin],
    arguments: Mapping[str, Any],
    cursor: Any,
) -> str:
    """Return a hash that distinguishes one `fit` call from others, and is stable across restarts.

    `arguments` are those of `fit`. `cursor` is the `DataCursor` of `hvd.shard`'s data, or None.
    """
    learning_rates = (
        optimizer._hvd_adapter.get_learning_rate_variable() for optimizer in optimizers
    )
    layer_settings = [
        (name, value)
        for layer in list_layers(model)[1:]
        for name, value in sorted(vars(layer).items(), key=lambda item: item[0])
        if name[0] != "_" and isinstance(value, numbers.Real)
    ]
    if cursor:
        data: object = cursor.description, list(map(_hash_sample, cursor.options.constants))
    else:
        inputs = tf.nest.flatten([arguments.get("x"), arguments.get("y")])
        arrays = [value for value in inputs if isinstance(value, np.ndarray)]
        arrays += (
            constant
            for value in inputs
            if isinstance(value, tf.data.Dataset)
            for constant in list_constants(value)
        )
        data = list(map(_hash_sample, arrays))
    description = (
        [tuple(weight.shape) for weight in model.trainable_weights],
        layer_settings,
        [type(optimizer._hvd_adapter.inner_optimizer).__name__ for optimizer in optimizers],
        [None if rate is None else float(rate.numpy()) for rate in learning_rates],
        arguments.get("initial_epoch", 0),
        data,
    )
    return hashlib.blake2b(repr(description).encode(), digest_size=8).hexdigest()


def _hash_sample(array: np.ndarray) -> tuple[tuple[int, ...], int]:
    """Return the shape of `array`, and a checksum of evenly spaced rows."""
    rows = np.atleast_1d(array)
    rows = rows[:: len(rows) // _SAMPLED_ROW_COUNT + 1]
    contents = repr(rows.tolist()).encode() if rows.dtype == object else rows.tobytes()
    return np.shape(array), zlib.crc32(contents)
