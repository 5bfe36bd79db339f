"""The saves in a checkpoint directory. `docs/checkpoints.md` describes the format."""

import fnmatch
import os
import re
import uuid
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from ..compat.tensorflow import eager_mode
from ..diagnostics.log import logger
from .directory import Directory, LocalDirectory, open_path_alias
from .errors import CheckpointError
from .index import (
    INDEX_FILE_NAME,
    SAVE_DIRECTORY_PATTERN,
    Index,
    find_index,
    list_save_names,
    read_index,
    serialize_index,
)
from .lease import acquire_lease
from .locks import LOCK_FILE_NAME, DirectoryLock, acquire_file_lock
from .remote import RemoteDirectory, parse_url

#: In the subdirectory of a save that is not the latest: the index that it had when it was.
_OLDER_INDEX_FILE_NAME = "index.json"
_COUNTERS_ARRAY_NAME, _UPDATE_COUNTER_INDEX = "optimizer/0/tallies", 1
_TENSORFLOW_FILE_PATTERNS = ("checkpoint", "*.index", "saved_model.pb")
_URL_PATTERN = re.compile(r"(?:\w+::)*[A-Za-z][A-Za-z0-9+.-]*:/")

Arrays = Mapping[str, np.ndarray]
#: A file system path or a URL, or the result of `resolve_directory`.
DirectoryLike = str | os.PathLike[str] | Directory


def resolve_directory(directory: DirectoryLike) -> Directory:
    if isinstance(directory, Directory):
        return directory
    name = os.fspath(directory).removeprefix("file://")
    return parse_url(name) if _URL_PATTERN.match(name) else LocalDirectory(Path(name).absolute())


def acquire_lock(directory: Directory) -> DirectoryLock:
    """Lock `directory` against other jobs, or return the lock that this process already holds.

    If another job holds the lock, a restarted job waits for it, and any other job raises.
    """
    if isinstance(directory, RemoteDirectory):
        return acquire_lease(directory)
    assert isinstance(directory, LocalDirectory)
    return acquire_file_lock(directory)


class CheckpointWriter:
    """Writes a save to a new subdirectory, and commits it by replacing the index.

    The subdirectory contains an index file until the save is committed. So a subdirectory without
    one is a complete save, whose index must be in the parent directory.
    """

    def __init__(self, directory: Directory) -> None:
        self._directory, self._lock = directory, acquire_lock(directory)
        self._previous_index = find_index(directory)  # raises if unreadable, which protects it
        # Delete incomplete saves first, because they may fill the disk.
        _delete_unlisted_saves(directory, self._lock, self._previous_index)
        self.save_name = f"save-{uuid.uuid4().hex}"
        _mark_incomplete(directory / self.save_name)

    def commit_save(self, fields: Index, max_to_keep: int | None) -> None:
        """Make this the latest save, with `fields` in its index, and delete the surplus saves."""
        older_saves = self._keep_older_saves(fields["update"], max_to_keep)
        index = {"folder": self.save_name, **fields, "older": older_saves}
        self._lock.replace_index(index)
        try:
            _delete_unlisted_saves(self._directory, self._lock, index)
        except OSError as error:  # the next save tries again
            logger.warning("An old save in %s could not be deleted: %s", self._directory, error)

    def _keep_older_saves(self, update: int, max_to_keep: int | None) -> list[Index]:
        """Return the saves that stay beside the new one, which replaces any of equal `update`."""
        if not (previous_index := self._previous_index) or max_to_keep == 1:
            return []
        previous_directory = self._directory / previous_index["folder"]
        previous_directory.write_file(_OLDER_INDEX_FILE_NAME, serialize_index(previous_index))
        saves = _list_saves(self._directory, previous_index)
        saves = [save for save in saves if save["update"] != update]
        return saves[1 - max_to_keep :] if max_to_keep else saves


def can_write_save(save_directory: Directory) -> bool:
    """Return whether this process can write to a subdirectory that a `CheckpointWriter` created."""
    try:
        if INDEX_FILE_NAME not in save_directory.list_names():
            return False
        save_directory.require_write_access()
    except OSError:
        return False
    return True


def _list_saves(directory: Directory, index: Index) -> list[Index]:
    """Return the subdirectory and the update count of each save in `index`, oldest first."""
    if (update := index.get("update")) is None:  # earlier releases store it only among the counters
        counters = read_arrays(directory, index, "rank-0", _COUNTERS_ARRAY_NAME)
        update = int(counters[_COUNTERS_ARRAY_NAME][_UPDATE_COUNTER_INDEX]) if counters else 0
    return [*index.get("older", ()), {"folder": index["folder"], "update": update}]


def find_save(directory: Directory, update: int | None) -> Index | None:
    """Return the index of the save with `update` updates done, or else of the latest, if any."""
    index = find_index(directory)
    if update is None:
        return index
    saves = _list_saves(directory, index) if index else []
    names = {save["update"]: save["folder"] for save in saves}
    if not index or update not in names:
        kept_saves = f"the saves at updates {list(names)}" if names else "no checkpoint"
        raise CheckpointError(
            f"{directory} has no save at update={update}: it contains {kept_saves}. The "
            "max_to_keep of a save sets how many remain."
        )
    if names[update] == index["folder"]:
        return index
    return read_index(directory / names[update], _OLDER_INDEX_FILE_NAME)


def write_arrays(save_directory: Directory, prefix: str, arrays: Arrays) -> None:
    arrays = arrays or {"empty": np.zeros(0)}  # TensorFlow writes no file for zero tensors
    with save_directory.open_for_writing(prefix) as path, eager_mode(), tf.device("/CPU:0"):
        tf.raw_ops.SaveV2(
            prefix=os.fsencode(path / prefix),
            tensor_names=list(arrays),
            shape_and_slices=[""] * len(arrays),
            tensors=[tf.constant(array) for array in arrays.values()],
        )


def read_arrays(
    directory: Directory, index: Index, prefix: str, name_prefix: str = ""
) -> dict[str, np.ndarray]:
    """Return the arrays in the file `prefix` whose names start with `name_prefix`."""
    save_directory = directory / index["folder"]
    with save_directory.open_for_reading(prefix) as path:
        try:
            with open_path_alias(path) as alias:  # TensorFlow would treat `path` as a glob pattern
                reader = tf.train.load_checkpoint(f"{alias}/{prefix}")  # verifies the checksums
                names = [n for n in reader.get_variable_to_shape_map() if n.startswith(name_prefix)]
                return {name: np.asarray(reader.get_tensor(name)) for name in names}
        except (
            tf.errors.OpError,
            FileNotFoundError,
            ValueError,
            IndexError,
            RuntimeError,
        ) as error:
            raise CheckpointError(
                f"{save_directory / prefix} is truncated or corrupt: {error}"
            ) from None


def reject_tensorflow_checkpoint(directory: Directory) -> None:
    """Raise if `directory` contains a TensorFlow checkpoint or SavedModel, and no lock file."""
    names = directory.list_names()
    has_tensorflow_files = any(fnmatch.filter(names, each) for each in _TENSORFLOW_FILE_PATTERNS)
    if has_tensorflow_files and LOCK_FILE_NAME not in names:
        raise CheckpointError(
            f"{directory} contains a TensorFlow checkpoint, not one from hvd.save_checkpoint. Load "
            "it with the library that wrote it, and pass another directory."
        )


def delete_checkpoint(directory: Directory) -> None:
    """Delete all saves, and `directory` itself unless it contains other files."""
    with acquire_lock(directory) as lock:
        index = find_index(directory)
        _delete_unlisted_saves(directory, lock, index)
        for name in set(list_save_names(index)) & set(directory.list_names()):
            _mark_incomplete(directory / name)
        lock.delete_index()
        _delete_unlisted_saves(directory, lock, None)
        lock.delete_files()
    directory.delete_if_empty()


def _mark_incomplete(save_directory: Directory) -> None:
    save_directory.write_file(INDEX_FILE_NAME, b"incomplete")


def _delete_unlisted_saves(directory: Directory, lock: DirectoryLock, index: Index | None) -> None:
    """Delete every save in `directory` that `index` does not list."""
    names = set(filter(SAVE_DIRECTORY_PATTERN.fullmatch, directory.list_names()))
    # Checked after the listing, which therefore contains no save of a job that takes over later.
    lock.require_ownership()
    for name in names.difference(list_save_names(index)):
        save_directory = directory / name
        # Delete the marker last, so that an interruption leaves no save that looks complete.
        for file_name in save_directory.list_names():
            if file_name.startswith("rank-") or file_name == _OLDER_INDEX_FILE_NAME:
                save_directory.delete_file(file_name)
        save_directory.delete_all()
