"""The index file of a checkpoint directory, which lists its saves.

On a disk, a rename replaces `hvd_accum.json`. An object store has no rename, so each change creates
`hvd_accum.<generation>.json`. On both, the file with the highest generation is the current one.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

from .directory import Directory
from .errors import CheckpointError

FORMAT_NAME = "hvd_accum checkpoint"
FORMAT_VERSION = 2

INDEX_FILE_NAME = "hvd_accum.json"
SAVE_DIRECTORY_PATTERN = re.compile(r"save-[0-9a-f]{32}")
_NUMBERED_INDEX_PATTERN = re.compile(r"hvd_accum\.([1-9][0-9]*)\.json")

#: The parsed contents of an index file. In a bucket, one without a "folder" lists no save.
Index = dict[str, Any]


def get_index_file_name(generation: int) -> str:
    return f"hvd_accum.{generation}.json" if generation else INDEX_FILE_NAME


def parse_generations(names: Iterable[str]) -> list[int]:
    """Return the generations of the index files among `names`."""
    return [
        int(match[1]) if match else 0
        for name in names
        if (match := _NUMBERED_INDEX_PATTERN.fullmatch(name)) or name == INDEX_FILE_NAME
    ]


def find_current_generation(directory: Directory) -> int:
    return max(parse_generations(directory.list_names()), default=0)


def read_current_index(directory: Directory) -> tuple[int, Index]:
    """Return the current generation and its index, which is empty if there is no index file."""
    generation = find_current_generation(directory)
    while True:
        try:
            return generation, read_index(directory, get_index_file_name(generation))
        except FileNotFoundError:  # a writer may have replaced it since the listing
            missing_generation, generation = generation, find_current_generation(directory)
            if generation != missing_generation:
                continue
            if generation:
                raise
            return 0, {}


def find_index(directory: Directory) -> Index | None:
    """Return the index of the latest save, or None if nothing was saved. I/O errors propagate."""
    _, index = read_current_index(directory)
    if index:
        return index if "folder" in index else None
    for name in filter(SAVE_DIRECTORY_PATTERN.fullmatch, directory.list_names()):
        if (names := (directory / name).list_names()) and INDEX_FILE_NAME not in names:
            raise CheckpointError(
                f"{directory / INDEX_FILE_NAME} is missing, but {directory / name} contains a "
                f"save. Restore that file from a copy, or delete {directory / name} to train from "
                "the beginning."
            )
    return None


def serialize_index(index: Index) -> bytes:
    fields = {"format": FORMAT_NAME, "version": FORMAT_VERSION, **index}
    return json.dumps({**fields, "checksum": _compute_checksum(fields)}, indent=1).encode()


def _compute_checksum(index: Index) -> str:
    fields = {name: value for name, value in index.items() if name != "checksum"}
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()


def read_index(directory: Directory, name: str) -> Index:
    """Parse and validate the index file `name`."""
    path, contents = directory / name, directory.read_file(name)
    try:
        index = json.loads(contents)
    except ValueError as error:
        raise CheckpointError(f"{path} is truncated or corrupt: {error}") from None
    if not isinstance(index, dict) or index.get("format") != FORMAT_NAME:
        raise CheckpointError(
            f"{path} has an unsupported format: hvd.save_checkpoint did not write it. Pass another "
            "directory."
        )
    if (version := index.get("version")) not in range(1, FORMAT_VERSION + 1):
        raise CheckpointError(
            f"{path} has format version {version}, but this hvd_accum reads versions up to "
            f"{FORMAT_VERSION}. Upgrade hvd_accum."
        )
    if (version != 1 or "checksum" in index) and index.get("checksum") != _compute_checksum(index):
        raise CheckpointError(f"{path} is corrupt: its contents do not match its checksum.")
    if "writer" in index and "folder" not in index:
        return index
    ranks = index.get("ranks")
    has_ranks = ranks and all({"micro_steps", "progress"} <= set(entry) for entry in ranks)
    if not (has_ranks and all(map(SAVE_DIRECTORY_PATTERN.fullmatch, list_save_names(index)))):
        raise CheckpointError(f"{path} is corrupt: its 'folder' or 'ranks' field is invalid.")
    return index


def list_save_names(index: Index | None) -> list[str]:
    """Return the subdirectories of the saves that `index` keeps."""
    return [str(save.get("folder")) for save in (*index.get("older", ()), index)] if index else []
