"""Horovod's `MetricAverageCallback`."""

from ..optimizers.fit_step import list_controllers
from .base import Callback
from .logs import Logs, average_logs
from .process_group import ProcessGroup


class MetricAverageCallback(Callback):
    """Replaces each epoch's logs by their unweighted mean over the ranks.

    Pass it on every rank, before the callbacks that read the logs.

    Args:
        device: Ignored. It is accepted for compatibility with Horovod.

    Example:
        ```python
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(), 4), "mse")
        model.fit(x, y, batch_size=8, callbacks=[hvd.callbacks.MetricAverageCallback()])
        ```
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = {} if logs is None else logs
        group = ProcessGroup.from_controllers(list_controllers(self.model))
        logs.update(average_logs(logs, 1, group)[0])
