"""Horovod's learning-rate callbacks, for optimizers that update only every K-th batch."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from .. import runtime
from ..compat.keras_callbacks import PortableCallback
from ..compat.optimizers import create_adapter
from ..compat.tensorflow import get_tf_variable, is_session_program
from ..compat.types import Model, Optimizer
from ..diagnostics.log import logger
from ..ops.control_flow import assign_variable
from ..optimizers.mixins import is_distributed
from .coordinator import Coordinator
from .logs import Logs


class LearningRateScheduleCallback(PortableCallback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)` during a range of epochs.

    Args:
        initial_lr: The learning rate that `multiplier` scales.
        multiplier: A function of the epoch, or a constant that is raised to the power
            `epoch - start_epoch`.
        start_epoch: The first epoch in which the rate is set.
        end_epoch: The first epoch in which it is no longer set. None means no limit.
        staircase: Whether the rate changes only between epochs. Otherwise `epoch` is fractional,
            and an update uses the rate of the last batch of its window.
        momentum_correction: Whether to rescale the velocity of SGD and RMSprop, which is
            proportional to the previous rate.
        steps_per_epoch: The number of batches in an epoch, for `staircase=False`. It is required
            if Keras cannot infer it.

    Example:
        ```python
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), 4), "mse")
        decay = hvd.callbacks.LearningRateScheduleCallback(0.1, multiplier=0.5, start_epoch=1)
        callbacks = [hvd.callbacks.AccumulationCallback(), decay]
        model.fit(x, y, batch_size=8, epochs=3, callbacks=callbacks)
        ```
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError(
                "initial_lr must be the learning rate that multiplier scales; got None."
            )
        self.initial_lr = initial_lr
        self.multiplier: Callable[[float], float] = (
            multiplier
            if callable(multiplier)
            else lambda epoch: multiplier ** (epoch - start_epoch)
        )
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch

    def set_model(self, model: Model) -> None:
        """Add a coordinator unless `staircase`, to get the maximum epoch length over the ranks."""
        super().set_model(model)
        needs_coordinator = not self.staircase and is_distributed(getattr(model, "optimizer", None))
        self._coordinator = Coordinator.get_or_create(model) if needs_coordinator else None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        name = type(self).__name__
        if is_session_program():
            raise ValueError(
                f"{name} needs eager execution. In a Session program, pass the optimizer a "
                "learning-rate schedule instead."
            )
        self._optimizer = create_adapter(self.model.optimizer).inner_optimizer
        if isinstance(self._optimizer.get_config()["learning_rate"], dict):
            raise ValueError(
                f"{name} cannot set a learning_rate that follows a schedule. Pass the optimizer a "
                "constant learning_rate, or remove the callback."
            )
        has_momentum = self.momentum_correction and self._optimizer.get_config().get("momentum")
        if has_momentum and not _has_velocity(self._optimizer):
            logger.warning(
                "momentum_correction=True has no effect on %s: it supports only SGD and RMSprop. "
                "Pass momentum_correction=False.",
                type(self._optimizer).__name__,
            )
        if not self.staircase:
            max_steps = (
                self._coordinator.callback_summary.max_steps_per_epoch
                if self._coordinator
                else self.params.get("steps")
            )
            self._batch_count = max_steps or self.steps_per_epoch or 0
            self._epoch_length = self.steps_per_epoch or self._batch_count
            if not self._epoch_length:
                raise ValueError(
                    f"Keras cannot infer the length of an epoch, and {name} got "
                    f"steps_per_epoch={self.steps_per_epoch!r}. Pass the number of batches."
                )

    # The rate is set before each window, because a joined rank still applies that window's update.
    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch = epoch
        self._set_window_rate(0, started_batch=0)

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if batch == 0 or not self.staircase:
            self._set_window_rate(batch, started_batch=batch)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if not self.staircase:
            self._set_window_rate(batch + 1, started_batch=batch)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if logs is not None:
            logs["lr"] = self._get_learning_rate()

    def _set_window_rate(self, batch: int, started_batch: int) -> None:
        """Set the learning rate for the window that contains `batch`.

        `started_batch` is the last batch that has started, which may exceed the epoch's length.
        """
        epoch: float = self._epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            last_batch = max(self._batch_count - 1, started_batch)
            epoch += (
                min(batch + self._count_remaining_micro_steps() - 1, last_batch)
                / self._epoch_length
            )
        old_rate = self._get_learning_rate()
        self._optimizer.learning_rate = float(self.initial_lr * self.multiplier(epoch))
        if (
            self.momentum_correction
            and old_rate
            and (new_rate := self._get_learning_rate()) != old_rate
        ):
            for velocity in _list_velocities(self._optimizer):
                assign_variable(velocity, velocity * (new_rate / old_rate))

    def _count_remaining_micro_steps(self) -> int:
        if not is_distributed(optimizer := self.model.optimizer):
            return 1
        return max(
            optimizer.aggregation_frequency - optimizer._hvd_controller.get_pending_count(), 1
        )

    def _get_learning_rate(self) -> float:
        return float(np.asarray(self._optimizer.learning_rate))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Increases the learning rate linearly from `initial_lr / size()` to `initial_lr`.

    `size()` is the number of ranks in the job, even if the optimizer has a process set.

    Args:
        initial_lr: The learning rate at the end of the warm-up.
        warmup_epochs: The length of the warm-up, in epochs.
        momentum_correction: Whether to rescale the velocity of SGD and RMSprop, which is
            proportional to the previous rate.
        steps_per_epoch: The number of batches in an epoch. It is required if Keras cannot infer it.
        verbose: 1 prints a message on rank 0 when the warm-up ends.

    Example:
        ```python
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), 4), "mse")
        warmup = hvd.callbacks.LearningRateWarmupCallback(0.1, warmup_epochs=2)
        callbacks = [hvd.callbacks.AccumulationCallback(), warmup]
        model.fit(x, y, batch_size=8, epochs=3, callbacks=callbacks)
        ```
    """

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def compute_multiplier(epoch: float) -> float:
            progress = (epoch + 1 / self._epoch_length) / warmup_epochs  # 1 on the last batch
            return progress + (1 - progress) / runtime.size()

        super().__init__(
            initial_lr,
            compute_multiplier,
            0,
            warmup_epochs,
            False,
            momentum_correction,
            steps_per_epoch,
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and runtime.rank() == 0:
            rate = self._get_learning_rate()
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {rate:g}.")


def _has_velocity(optimizer: Optimizer) -> bool:
    return any(cls.__name__ in ("SGD", "RMSprop") for cls in type(optimizer).__mro__)


def _list_velocities(optimizer: Optimizer) -> list[tf.Variable]:
    """Return the velocity slots of SGD or RMSprop, for momentum correction.

    Horovod scales `momentum` for one batch instead, but here a batch may have no update.
    """
    if not _has_velocity(optimizer):
        return []
    legacy_slots = [slots.get("momentum") for slots in getattr(optimizer, "_slots", {}).values()]
    current_slots = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", ())
    return [get_tf_variable(slot) for slot in (*legacy_slots, *current_slots) if slot is not None]
