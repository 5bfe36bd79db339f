"""`TensorBoardStats`, which writes an optimizer's `stats()` and training logs to TensorBoard."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

import tensorflow as tf

from .. import runtime
from ..compat.keras_call import get_call
from ..compat.keras_callbacks import PortableCallback
from ..compat.patches import override_attributes
from ..compat.types import Optimizer
from ..core.controller import StepController
from ..core.losses import capture_losses
from ..core.metadata import GatheredMetadata
from ..core.options import validate_count
from ..core.synchronizer import ReducedGradients
from ..diagnostics.log import logger
from ..ops.control_flow import get_constant
from ..optimizers.fit_step import FitStep
from ..reducers.sharded import compute_squared_norm
from .logs import Logs
from .process_group import ProcessGroup

#: A flush uploads the whole file if `log_dir` is remote, so updates flush at most this often.
_FLUSH_INTERVAL_MILLISECONDS = 5000


class TensorBoardStats(PortableCallback):
    """Writes the optimizer's `stats()` and the training logs as TensorBoard scalars.

    The step of each scalar is the number of updates.

    Args:
        log_dir: The output directory. A rank writes to its subdirectory `rank<n>`.
        all_ranks: Whether every rank writes a run. By default only the first rank does.
        update_freq: `"epoch"` writes `stats()` after each epoch. A number also writes `loss`,
            `gradient_norm`, `learning_rate` and `examples_per_second` every that many updates.

    Example:
        ```python
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(), 4), "mse")
        stats = hvd.callbacks.TensorBoardStats("logs", update_freq=2)
        model.fit(x, y, batch_size=8, callbacks=[hvd.callbacks.AccumulationCallback(), stats])
        ```
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        all_ranks: bool = False,
        update_freq: str | int = "epoch",
    ) -> None:
        super().__init__()
        if isinstance(update_freq, str) and update_freq != "epoch":
            raise ValueError(
                f'update_freq must be "epoch" or a number of updates; got {update_freq!r}.'
            )
        self._log_dir, self._all_ranks = log_dir, all_ranks
        #: The number of updates between two training logs; 0 for none.
        self.update_interval = (
            0 if update_freq == "epoch" else validate_count(update_freq, "update_freq")
        )

    def on_train_begin(self, logs: Logs | None = None) -> None:
        # Keras 2 sets `params` only if the `CallbackList` of a custom loop was given some.
        self.step = step = FitStep.get_or_create(self.model, getattr(self, "params", None))
        self._cleanup = cleanup = contextlib.ExitStack()
        self._loggers: list[_OptimizerLogger] = []
        controllers = step.get_controllers()
        if call := get_call(self.model):
            call.cleanup.enter_context(cleanup)
        if self.update_interval and call:
            step.enable_loss_capture()
        elif self.update_interval:  # a custom loop
            cleanup.enter_context(capture_losses(c.updater.adapter for c in controllers))
        if not self._all_ranks and ProcessGroup.from_controllers(controllers).group_rank:
            return
        self._writer = writer = tf.summary.create_file_writer(
            os.path.join(self._log_dir, f"rank{runtime.rank()}"),
            flush_millis=_FLUSH_INTERVAL_MILLISECONDS,
        )
        cleanup.callback(writer.close)
        is_traced = bool(call) and not self.model.run_eagerly
        for index, optimizer in enumerate(step.get_optimizers()):
            prefix = f"hvd_accum{index}" if index else "hvd_accum"
            self._loggers.append(
                _OptimizerLogger(optimizer, writer, prefix, self.update_interval, is_traced)
            )
            if self.update_interval:
                synchronizer = optimizer._hvd_controller.synchronizer
                listeners = (*synchronizer.update_listeners, self._loggers[-1].log_update)
                cleanup.enter_context(override_attributes(synchronizer, update_listeners=listeners))

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        for optimizer_logger in self._loggers:
            optimizer_logger.log_epoch()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._cleanup.close()


class _OptimizerLogger:
    """The writer of one optimizer's scalars, during one `fit`."""

    def __init__(
        self,
        optimizer: Optimizer,
        writer: tf.summary.SummaryWriter,
        prefix: str,
        interval: int,
        is_traced: bool,
    ) -> None:
        self._optimizer, self._writer = optimizer, writer
        self._prefix, self._interval = prefix, interval
        self._controller: StepController = optimizer._hvd_controller
        self._job_stats = (
            self._controller.updater.outer_controller or self._controller
        ).stats_collector
        self._logged_throughput = self._job_stats.throughput
        self._step_offset: int | None = None
        self._compute_learning_rate = self._controller.updater.compute_learning_rate
        if is_traced:  # as the update is; evaluating a schedule op by op takes milliseconds
            self._compute_learning_rate = tf.function(self._compute_learning_rate, autograph=False)
        self._has_reported_missing_loss = False

    def _get_step(self, unapplied_count: int) -> int:
        """Return the update count, of which the optimizer has yet to apply `unapplied_count`.

        A model from Keras's own files has earlier updates, which only the optimizer has counted.
        """
        stats = self._controller.stats_collector
        if self._step_offset is None:
            iterations = int(self._controller.updater.get_update_count()) + unapplied_count
            self._step_offset = max(iterations - stats.updates - stats.skipped, 0)
        return stats.updates + self._step_offset

    def log_epoch(self) -> None:
        stats = self._optimizer.stats()
        stats["aggregation_frequency"] = self._optimizer.aggregation_frequency
        if self._interval:  # `log_update` writes these
            del stats["examples_per_second"], stats["learning_rate"]
        self._write_scalars(stats, self._get_step(unapplied_count=0))
        self._writer.flush()

    def log_update(self, metadata: GatheredMetadata, reduced: ReducedGradients) -> None:
        """Write the logs of the update that is about to apply `reduced`, if they are due."""
        controller, decision = self._controller, reduced.decision
        unapplied_count = 1 + controller.synchronizer.count_missed_updates(metadata)
        if (step := self._get_step(unapplied_count)) % self._interval:
            return
        loss_scale = metadata.loss_scale or controller.updater.adapter.get_gradient_scale()
        squared_norm = compute_squared_norm(reduced.sums.get_tensors()) * reduced.scale**2
        loss = metadata.compute_loss(controller.loss_weight.is_summed)
        if loss is None:
            self._report_missing_loss(step)
        throughput = self._job_stats.throughput
        learning_rate = decision.learning_rate
        if learning_rate < 0:  # this rank has the rate that the update uses
            counts = (get_constant(n, tf.int64) for n in (unapplied_count, decision.step_count))
            rate = self._compute_learning_rate(*counts)
            learning_rate = None if rate is None else float(rate)
        scalars = {
            "loss": loss and loss / loss_scale,
            "gradient_norm": (squared_norm + decision.remote_norm**2) ** 0.5 / loss_scale,
            "learning_rate": learning_rate,
            "examples_per_second": throughput.compute_rate(since=self._logged_throughput),
        }
        self._logged_throughput = throughput
        self._write_scalars(scalars, step)

    def _report_missing_loss(self, step: int) -> None:
        if not self._has_reported_missing_loss:
            self._has_reported_missing_loss = True
            logger.warning(
                "TensorBoardStats has no loss for update %d. Pass the callback on every rank, and "
                "call GradientTape.gradient and apply_gradients in one function that is first "
                "called after on_train_begin.",
                step,
            )

    def _write_scalars(self, scalars: Mapping[str, object], step: int) -> None:
        """Write the numbers among `scalars` in one op. `tf.summary.scalar` needs several each."""
        summary = tf.compat.v1.Summary()
        for name, value in scalars.items():
            if isinstance(value, int | float):
                entry = summary.value.add(tag=f"{self._prefix}/{name}")
                entry.metadata.plugin_data.plugin_name = "scalars"
                entry.tensor.dtype = tf.float32.as_datatype_enum
                entry.tensor.float_val.append(value)
        with self._writer.as_default():
            tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)
