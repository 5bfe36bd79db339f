"""The replacement for `horovod.keras.callbacks`."""

import os

from ..callbacks import best_model as _best_model
from ..tensorflow.keras.callbacks import *  # noqa: F403


class BestModelCheckpoint(_best_model.BestModelCheckpoint):  # type: ignore[no-redef]
    """Keras's `ModelCheckpoint(save_best_only=True)`, with the signature of `horovod.keras`.

    Pass it to `fit` on one rank only.

    Args:
        monitor: The name of the metric to compare.
        verbose: 1 to print a message for each save, 0 for none.
        mode: `"min"`, `"max"`, or `"auto"` to infer the direction from `monitor`.
        save_freq: `"epoch"`, or the number of batches between comparisons.
        save_weights_only: Whether to save the weights instead of the full model.
        filepath: The output path. As in Horovod, it may be set later as an attribute.

    Example:
        ```python
        import hvd_accum.keras as hvd

        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
        checkpoint = hvd.callbacks.BestModelCheckpoint("loss", filepath="best.keras")
        rows = slice(hvd.rank(), None, hvd.size())
        model.fit(x[rows], y[rows], callbacks=[checkpoint] if hvd.rank() == 0 else [], verbose=0)
        ```
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        *,
        save_weights_only: bool = False,
        filepath: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(monitor, verbose, save_weights_only, mode, save_freq, filepath=filepath)
