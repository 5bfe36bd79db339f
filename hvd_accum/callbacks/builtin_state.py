"""Saving and loading the state of Keras's builtin callbacks, and of metrics."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

import numpy as np
import tensorflow as tf

from ..checkpoint.saving import Progress
from ..compat.keras_fit import get_callback_state_fields
from ..compat.tensorflow import get_tf_variable
from ..compat.types import KerasCallback, Model
from ..ops.variable_keys import get_variable_name

T = TypeVar("T")


def _assign_unique_keys(named_items: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Key each item as `name#n`, where `n` counts the earlier items with the same name."""
    name_counts, items_by_key = collections.Counter[str](), {}
    for name, item in named_items:
        items_by_key[f"{name}#{name_counts[name]}"] = item
        name_counts[name] += 1
    return items_by_key


def _get_callbacks_by_key(callbacks: Iterable[KerasCallback]) -> dict[str, KerasCallback]:
    """Key the stateful callbacks by class and `monitor`.

    A list index would not identify them, because the list may differ between ranks and runs.
    """
    return _assign_unique_keys(
        (f"{class_name}/{getattr(callback, 'monitor', '')}", callback)
        for callback in callbacks
        if (class_name := get_callback_state_fields(callback)[0])
    )


def _has_csv_file(callback: KerasCallback) -> bool:
    return getattr(callback, "csv_file", None) is not None


def get_callback_states(callbacks: Iterable[KerasCallback]) -> dict[str, Progress]:
    states = {}
    for key, callback in _get_callbacks_by_key(callbacks).items():
        names = get_callback_state_fields(callback)[1]
        states[key] = {name: getattr(callback, name) for name in names if hasattr(callback, name)}
        # Keras 2 does not truncate an earlier run's file until it writes the first row.
        has_rows = _has_csv_file(callback) and (callback.keys or callback.append)
        if has_rows and tf.io.gfile.exists(callback.filename):
            with tf.io.gfile.GFile(callback.filename, "rb") as file:
                states[key]["rows"] = np.frombuffer(file.read(), np.uint8)
    return states


def load_callback_states(
    callbacks: Iterable[KerasCallback], states: Mapping[str, Progress]
) -> None:
    """Load the result of `get_callback_states` into `callbacks`.

    Call this after their `on_train_begin`, which resets them and truncates CSVLogger's file.
    """
    for key, callback in _get_callbacks_by_key(callbacks).items():
        state = dict(states.get(key, {}))
        if (rows := state.pop("rows", None)) is not None and _has_csv_file(callback):
            callback.csv_file.close()
            with tf.io.gfile.GFile(callback.filename, "wb") as file:
                file.write(rows.tobytes())
            original_append, callback.append = callback.append, True
            callback.on_train_begin()
            callback.append = original_append
        vars(callback).update(state)


def has_stopped_early(callbacks: Iterable[KerasCallback]) -> bool:
    return any(
        getattr(callback, "stopped_epoch", 0) and callback.wait >= callback.patience
        for callback in callbacks
        if get_callback_state_fields(callback)[0] == "EarlyStopping"
    )


def get_metric_variables(model: Model) -> dict[str, tf.Variable]:
    """Return the variables of the model's metrics, keyed by name.

    Suffixes such as the one in `auc_1` are removed, because they depend on the creation order.
    """
    return _assign_unique_keys(
        (
            re.sub(r"_\d+\b", "", f"{metric.name}/{get_variable_name(variable)}"),
            get_tf_variable(variable),
        )
        for metric in model.metrics
        for variable in metric.variables
    )
