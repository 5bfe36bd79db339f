"""Horovod's `BestModelCheckpoint`."""

import os

import tensorflow as tf

from .logs import Logs


class BestModelCheckpoint(tf.keras.callbacks.ModelCheckpoint):
    """Keras's `ModelCheckpoint` with `save_best_only=True`. Pass it on one rank.

    Args:
        monitor: The name of the log entry to compare.
        verbose: 1 prints a message for each save.
        save_weights_only: Whether to save only the weights, instead of the model.
        mode: Whether the `"min"` or the `"max"` is best. `"auto"` infers it from `monitor`.
        save_freq: `"epoch"`, or the number of batches between comparisons.
        filepath: The output path. As in Horovod, it may instead be assigned to the attribute
            `filepath` before `fit`.

    Example:
        ```python
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(), 4), "mse")
        callbacks = [hvd.callbacks.AccumulationCallback()]
        if hvd.rank() == 0:
            callbacks.append(hvd.callbacks.BestModelCheckpoint("loss", filepath="best.keras"))
        model.fit(x, y, batch_size=8, callbacks=callbacks)
        ```
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        *,
        filepath: str | os.PathLike[str] | None = None,
    ) -> None:
        # Keras 3 validates the extension in the constructor.
        placeholder_path = "unset.weights.h5" if save_weights_only else "unset.keras"
        super().__init__(
            filepath or placeholder_path, monitor, verbose, True, save_weights_only, mode, save_freq
        )
        self.filepath = filepath and os.fspath(filepath)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if not self.filepath:
            raise ValueError(
                f"BestModelCheckpoint needs a filepath; got {self.filepath!r}. Pass filepath=..., "
                "or set the attribute before fit."
            )
        self.filepath = os.fspath(self.filepath)
        super().on_train_begin(logs)
