"""`AccumulationCallback`, the only callback that a new script needs."""

from __future__ import annotations

from ..compat.types import Model
from ..optimizers.loss_weight import WeightFunction
from .base import Callback
from .logs import Logs

_FLUSH_MODES = ("epoch", "train", "never")


class AccumulationCallback(Callback):
    """Makes `fit` on several ranks equivalent to `fit` in one process with the global batch.

    It broadcasts the initial state, weights each micro-batch, flushes partial windows, merges the
    ranks' logs, and stops all ranks together. Pass it on every rank.

    Args:
        flush: When a partially filled window is applied: after each `"epoch"`, at the end of
            training (`"train"`), or `"never"`.
        weight: A function `weight(x, y, sample_weight)` that returns a micro-batch's weight. The
            default is the denominator of Keras's loss.

    Example:
        ```python
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), aggregation_frequency=4)
        model.compile(optimizer, "mse")
        model.fit(x, y, batch_size=8, callbacks=[hvd.callbacks.AccumulationCallback()])
        ```
    """

    def __init__(self, flush: str = "epoch", weight: WeightFunction | None = None) -> None:
        super().__init__()
        if flush not in _FLUSH_MODES:
            raise ValueError(f"flush must be one of {_FLUSH_MODES}; got {flush!r}.")
        if weight is not None and not callable(weight):
            raise TypeError(f"weight must be a function of x, y and sample_weight; got {weight!r}.")
        self._flush_mode = flush
        self._weight_function = weight

    def set_model(self, model: Model) -> None:
        super().set_model(model)
        coordinator = self.require_coordinator()
        coordinator.flush_mode, coordinator.merges_logs = self._flush_mode, True

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin()
        self.step.enable_batch_weighting(self._weight_function)
        if self._weight_function and not all(
            controller.options.accepts_weights for controller in self.step.get_controllers()
        ):
            raise ValueError(
                f"weight={self._weight_function!r} makes a weighted mean, but the optimizer sums "
                "gradients. Omit weight, or configure the optimizer to average."
            )
