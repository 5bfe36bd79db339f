"""Merging of the ranks' epoch and evaluation logs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from ..compat import keras_callbacks as internals
from ..compat.types import Model
from ..diagnostics.log import logger
from .additive_metrics import find_additive_variables
from .process_group import ProcessGroup

Logs = dict[str, Any]

_KERAS_DEFAULT_BATCH_SIZE = 32


class LogMerger:
    """Converts this rank's logs into those of a single process that ran every rank's batches."""

    def __init__(self, model: Model, group: ProcessGroup) -> None:
        self._model = model
        self._group = group
        self._warned_names: set[str] = set()

    def merge_logs(self, logs: Logs, batch_count: int, arguments: Mapping[str, Any]) -> Logs:
        """Return the logs of all ranks' data. Collective.

        `logs` is empty on a rank that had no data. `arguments` are those of `fit` or `evaluate`.
        """
        if self._group.is_single_rank:
            return logs
        example_count: float = batch_count  # a dataset's batch size is unknown
        if shape := getattr(tf.nest.flatten(arguments.get("x"))[0], "shape", None):
            row_count = int(shape[0] * (1 - (arguments.get("validation_split") or 0)))
            batch_size = arguments.get("batch_size") or _KERAS_DEFAULT_BATCH_SIZE
            example_count = min(batch_count * batch_size, row_count)
        example_count = max(example_count, internals.get_example_count(self._model))
        metric_names = self._match_logs_to_metrics(logs) if logs else {}
        self._merge_metrics(has_data=bool(logs))
        results = self._model.get_metrics_result() if metric_names else {}
        logs = logs | {name: results[metric_name] for name, metric_name in metric_names.items()}
        merged, averaged_names = average_logs(logs, example_count, self._group)
        new_names = [name for name in averaged_names if name not in self._warned_names]
        if new_names and self._group.group_rank == 0:
            logger.warning(
                "The log entries %s have no state that can be summed over ranks, so the ranks' "
                "values are averaged by example count. For an exact value, use a Metric whose "
                "update_state takes tensors and only adds to its variables.",
                ", ".join(map(repr, new_names)),
            )
        self._warned_names.update(new_names)
        return merged

    def reorder_logs(self, logs: Logs, has_data: bool) -> Logs:
        """Return `logs` in the same order on all ranks. Collective.

        `evaluate` orders its results by the model's metrics, which are not built without data.
        """
        local_order = internals.get_result_order(self._model, logs) if has_data else []
        order = max(self._group.allgather(local_order, "the order of the logs"), key=len)
        return logs if has_data else internals.order_logs(logs, order)

    def _match_logs_to_metrics(self, logs: Logs) -> dict[str, str]:
        """Map each log entry to the name of its metric, which a custom step may have renamed."""
        try:
            results = self._model.get_metrics_result()
        except ValueError:  # compiled metrics that the step never uses
            return {}
        unlogged_names = [name for name in results if name not in logs]
        return {
            name: metric_name
            for name, value in logs.items()
            for metric_name in ([name] if name in results else unlogged_names)
            if _is_close(value, results[metric_name])
        }

    def _merge_metrics(self, has_data: bool) -> None:
        metrics = internals.get_metrics(self._model) if has_data else []
        variables = {
            id(variable): variable
            for metric in metrics
            for variable in find_additive_variables(metric) or ()
        }
        local_state = [variable.numpy() for variable in variables.values()]
        states = [
            state for state in self._group.allgather(local_state, "the metrics' state") if state
        ]
        if len(shapes := {tuple(map(np.shape, state)) for state in states}) > 1:
            raise ValueError(
                f"The ranks have different metrics, with variables of shapes {sorted(shapes)}. "
                "Pass the same metrics to compile() on every rank."
            )
        for variable, values in zip(variables.values(), zip(*states)):
            variable.assign(np.sum(values, 0).astype(values[0].dtype))


def average_logs(
    logs: Mapping[str, Any], weight: float, group: ProcessGroup
) -> tuple[Logs, list[str]]:
    """Average each numeric entry over the ranks that have it, weighted by `weight`. Collective.

    Return the averaged logs, and the names of the entries that differed between ranks.
    """
    flat_logs = dict(logs)
    for name, value in logs.items():
        if isinstance(value, dict):  # Keras 3 also flattens these before it calls callbacks
            flat_logs |= flat_logs.pop(name)
    arrays = {name: np.asarray(value) for name, value in flat_logs.items()}
    numeric_logs = {name: array for name, array in arrays.items() if array.dtype.kind in "biufV"}
    reports = group.allgather((numeric_logs, weight), "the logs")
    averaged_names = []
    for name in dict.fromkeys(name for rank_logs, _ in reports for name in rank_logs):
        values = [np.float64(rank_logs[name]) for rank_logs, _ in reports if name in rank_logs]
        weights = [rank_weight for rank_logs, rank_weight in reports if name in rank_logs]
        mean: np.float64 | np.ndarray = values[0]
        if any(np.shape(value) != np.shape(mean) for value in values):
            continue  # one value for each example of the last batch
        if not all(_is_close(value, mean) for value in values):
            mean = np.average(values, 0, weights if any(weights) else None)
            averaged_names.append(name)
        flat_logs[name] = mean if np.ndim(mean) else float(mean)
    return flat_logs, averaged_names


def _is_close(first: ArrayLike, second: ArrayLike) -> bool:
    """Return whether two values are numeric and equal up to rounding error.

    A compiled step and an eager call may round the same result differently.
    """
    try:
        first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    except (TypeError, ValueError):
        return False
    return first.shape == second.shape and np.allclose(first, second, 1e-6, 0, equal_nan=True)
