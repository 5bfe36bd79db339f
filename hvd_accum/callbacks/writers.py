"""Deduplication across ranks of the Keras callbacks that write files or a progress bar."""

from __future__ import annotations

import os

from ..compat import keras_callbacks as internals
from ..compat.types import KerasCallback
from .process_group import ProcessGroup

#: For each Keras callback class, the attribute that stores its output path.
_PATH_ATTRIBUTES = {
    "ModelCheckpoint": "filepath",
    "CSVLogger": "filename",
    "TensorBoard": "log_dir",
    "BackupAndRestore": "backup_dir",
    "OrbaxCheckpoint": "directory",
}


class WriterDeduplicator:
    """Removes a callback from `callbacks` if a lower rank has one with the same output path.

    The constructor is collective.
    """

    def __init__(self, callbacks: list[KerasCallback], group: ProcessGroup) -> None:
        self.group = group
        self._writers = [
            (target, callback) for callback in callbacks if (target := _get_target(callback))
        ]
        local_targets = {target for target, _ in self._writers}
        targets_by_rank = group.allgather(local_targets, "the callbacks' files")
        self.has_keras_backup = any(name == "BackupAndRestore" for name, _ in targets_by_rank[0])
        lower_rank_targets = set().union(*targets_by_rank[: group.group_rank])
        self._removed_writers = [
            (target, callback) for target, callback in self._writers if target in lower_rank_targets
        ]
        for (class_name, _), callback in self._removed_writers:
            callbacks.remove(callback)
            if class_name == "TensorBoard":
                internals.discard_event_file(callback)

    def broadcast_best_values(self) -> None:
        """Copy `best` to each removed checkpoint callback, for scripts that read it. Collective."""
        local_values = {
            target: callback.best for target, callback in self._writers if hasattr(callback, "best")
        }
        values_by_rank = self.group.allgather(local_values, "the best monitored values")
        for target, callback in self._removed_writers:
            if target in local_values:
                callback.best = next(each[target] for each in values_by_rank if target in each)


def _get_target(callback: KerasCallback) -> tuple[str, str] | None:
    """Return the Keras class name and the output path of `callback`, or None if it has none."""
    base_names = internals.get_keras_base_names(callback)
    if "ProgbarLogger" in base_names and callback.verbose:
        return "ProgbarLogger", "the console"
    for class_name in _PATH_ATTRIBUTES.keys() & base_names:
        if path := os.fspath(getattr(callback, _PATH_ATTRIBUTES[class_name]) or ""):
            return class_name, path if "://" in path else os.path.realpath(path)
    return None
