"""`PickK`, which recommends an aggregation frequency from timings during `fit`."""

import os

from ..core.options import validate_count
from ..diagnostics.log import logger
from ..tuning.advisor import WindowProfiler
from ..tuning.throughput_model import Advice
from .base import Callback
from .logs import Logs
from .process_group import ProcessGroup


class PickK(Callback):
    """Times the first windows of `fit`, and predicts the throughput at other values of K.

    At the end of that epoch, rank 0 prints a table, and every rank stores the result in `advice`.
    It does not change K. Pass it on every rank.

    Args:
        batch_size: The number of examples in one rank's micro-batch.
        windows: The number of accumulation windows to time.
        plot: The path of an image of the predictions, which rank 0 writes. It needs matplotlib.

    Example:
        ```python
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(), 2), "mse")
        pick_k = hvd.callbacks.PickK(batch_size=4)
        model.fit(x, y, batch_size=4, callbacks=[hvd.callbacks.AccumulationCallback(), pick_k])
        ```
    """

    def __init__(
        self, batch_size: int, windows: int = 5, plot: str | os.PathLike[str] | None = None
    ) -> None:
        super().__init__()
        self._batch_size = validate_count(batch_size, "batch_size")
        self._window_count = validate_count(windows, "windows")
        self._plot_path = plot
        self.advice: Advice | None = None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin()
        controllers = self.step.get_controllers()
        if len(controllers) != 1:
            raise ValueError(
                f"PickK needs one DistributedOptimizer; the model has {len(controllers)}."
            )
        self._group = ProcessGroup.from_controllers(controllers)
        self._measurement = WindowProfiler(controllers[0], self._window_count)
        self.advice = None

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if not self.advice and any(self._group.allgather(self._measurement.is_complete, "PickK")):
            self._report_advice()

    def on_train_end(self, logs: Logs | None = None) -> None:
        if not self.advice:
            self._report_advice()

    def _report_advice(self) -> None:
        self.advice = self._measurement.compute_advice(self._batch_size)
        if self._group.group_rank != 0:
            return
        if self.advice is None:
            logger.warning(
                "PickK needs at least three windows to give advice. Train for more steps."
            )
            return
        print(f"\n{self.advice}")
        if self._plot_path and not self.advice.plot(self._plot_path):
            logger.warning("PickK cannot write plot=%r. Install matplotlib.", self._plot_path)
