"""The state of `fit` outside the model and the data: its logs, metrics and callbacks."""

from __future__ import annotations

import numpy as np

from ..checkpoint.saving import Progress
from ..compat.keras_fit import FitAdapter
from ..compat.types import Model
from ..optimizers.fit_step import FitStep
from . import builtin_state
from .coordinator import Coordinator


class FitProgress:
    """Saves and loads the logs, metrics and callbacks of `fit`, for backups and elastic states."""

    def __init__(
        self, model: Model, step: FitStep, fit: FitAdapter, coordinator: Coordinator
    ) -> None:
        self._model, self._step, self._fit = model, step, fit
        self._pending_metrics: dict[str, np.ndarray] = {}
        #: The metrics to save instead of the model's, after an epoch's batches have ended.
        self._final_metrics: dict[str, np.ndarray] | None = {}
        coordinator.on_last_batch_end = self._snapshot_metrics

    def _read_metrics(self) -> dict[str, np.ndarray]:
        variables = builtin_state.get_metric_variables(self._model)
        return {key: variable.numpy() for key, variable in variables.items()}

    def _snapshot_metrics(self) -> None:
        """Copy the training metrics, before validation resets them."""
        self._final_metrics = self._read_metrics()

    def get_state_dict(self) -> Progress:
        return {
            "logs": self._step.logs,
            "metrics": self._read_metrics() if self._final_metrics is None else self._final_metrics,
            "callbacks": builtin_state.get_callback_states(self._fit.callbacks),
        }

    def load_state_dict(self, progress: Progress, should_load_metrics: bool) -> None:
        """Restore the logs and the callbacks now, and the metrics at the next `begin_epoch`.

        Call this after the other callbacks' `on_train_begin`, which resets them.
        """
        builtin_state.load_callback_states(self._fit.callbacks, progress.get("callbacks", {}))
        self._step.logs, metrics = progress["logs"], progress.get("metrics", {})
        if metrics.keys() - builtin_state.get_metric_variables(self._model).keys():
            # Keras builds compiled metrics on first use.
            self._fit.trace_step(self._model.test_step)
        self._pending_metrics = metrics if should_load_metrics else {}

    def begin_epoch(self) -> None:
        for key, variable in builtin_state.get_metric_variables(self._model).items():
            if key in self._pending_metrics:  # Keras resets them at the start of an epoch
                variable.assign(np.asarray(self._pending_metrics[key], variable.dtype.name))
        self._pending_metrics, self._final_metrics = {}, None

    def end_epoch(self) -> None:
        self._final_metrics = {}
