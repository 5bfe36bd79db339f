"""Loading only the weights of a checkpoint, in any process and without communication."""

from collections.abc import Sequence

from . import files
from .directory import Directory
from .errors import CheckpointError, translate_storage_errors
from .state import Trackable, TrainingState, rename_arrays, require_eager_execution


def load_weights(directory: Directory, trackables: Sequence[Trackable], update: int | None) -> int:
    """Assign the weights that rank 0 saved in `directory`, and return its micro-step count."""
    require_eager_execution()
    directory.require_driver()
    with translate_storage_errors():
        if (index := files.find_save(directory, update)) is None:
            files.reject_tensorflow_checkpoint(directory)
            raise CheckpointError(
                f"{directory} contains no checkpoint to load weights from. Pass the directory that "
                "save_checkpoint or BackupAndRestore(delete_checkpoint=False) wrote."
            )
        saved_weights = files.read_arrays(directory, index, "rank-0", "weight/")
    metadata, state = index["ranks"][0], TrainingState(trackables, [], index, include_seeds=False)
    arrays = rename_arrays(saved_weights, metadata.get("keys", state.keys))
    state.validate_arrays(arrays)
    state.load_arrays(arrays)
    return metadata["micro_steps"]
