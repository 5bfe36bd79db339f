"""The error of all checkpoint operations."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf


class CheckpointError(ValueError):
    """A checkpoint cannot be written, is corrupt, has an unknown format, or is for another model.

    It is raised on all ranks.

    Example:
        ```python
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), aggregation_frequency=4)
        try:
            hvd.restore_checkpoint("checkpoint", model, optimizer)
        except hvd.CheckpointError as error:
            print(f"Cannot resume: {error}")
        ```
    """


@contextlib.contextmanager
def translate_storage_errors() -> Iterator[None]:
    """Raise `CheckpointError` for an I/O error in the block."""
    try:
        yield
    except (OSError, tf.errors.OpError) as error:
        raise CheckpointError(f"The checkpoint could not be accessed: {error}") from None
