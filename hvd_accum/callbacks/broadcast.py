"""`BroadcastGlobalVariablesCallback`, which starts every rank from the same state."""

from __future__ import annotations

from collections.abc import Iterable

from ..compat.types import Model, Variable
from ..optimizers.mixins import is_distributed
from .base import Callback
from .logs import Logs


class BroadcastGlobalVariablesCallback(Callback):
    """Broadcasts the weights and the optimizer state of `root_rank` before the first batch.

    Args:
        root_rank: The source rank. It must be the same on all ranks.
        device: Ignored. It is accepted for compatibility with Horovod.
        local_variables: Variables that are excluded from the broadcast, and keep a separate
            value on each rank.

    Example:
        ```python
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(), 4), "mse")
        broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0)
        model.fit(x, y, batch_size=8, callbacks=[broadcast])
        ```
    """

    is_collective = False  # the coordinator runs the broadcast

    def __init__(
        self,
        root_rank: int = 0,
        device: str = "",
        local_variables: Iterable[Variable] | None = None,
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        is_single_variable = hasattr(local_variables, "assign")
        self._local_variables: list[Variable] = (
            [local_variables] if is_single_variable else list(local_variables or ())
        )

    def register_local_var(self, var: Variable) -> None:
        """Add `var` to `local_variables`. Call this before `fit`."""
        self._local_variables.append(var)

    def set_model(self, model: Model) -> None:
        super().set_model(model)
        coordinator = self.require_coordinator()
        coordinator.root_rank = self.root_rank
        coordinator.local_variables += self._local_variables

    def on_train_begin(self, logs: Logs | None = None) -> None:
        """Register the local variables, so that the optimizer does not resynchronize them."""
        super().on_train_begin()
        if is_distributed(optimizer := self.model.optimizer):
            for variable in self._local_variables:
                if variable.trainable:
                    optimizer.register_local_var(variable)
