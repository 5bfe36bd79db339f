"""Access to the private attributes of Keras's callbacks, metrics and layers."""

from __future__ import annotations

import glob
import os
import socket
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from .keras_models import is_keras_3, is_keras_builtin, list_layers
from .patches import ensure_keras_patched
from .types import KerasCallback, Model, Variable

if TYPE_CHECKING:
    import keras

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
#: The builtin callbacks that change the model or its optimizer.
_MUTATING_CALLBACKS = {
    "EarlyStopping",
    "LearningRateScheduler",
    "ReduceLROnPlateau",
    "SwapEMAWeights",
}


class PortableCallback(tf.keras.callbacks.Callback):
    """A callback base class for both Keras 2 and Keras 3, whichever of them `tf.keras` is."""

    _supports_tf_logs = True  # otherwise Keras 2 blocks to convert each batch's logs to NumPy

    def __init__(self) -> None:
        super().__init__()
        ensure_keras_patched()

    def _implements_train_batch_hooks(self) -> bool:
        return any(getattr(type(self), h) is not getattr(PortableCallback, h) for h in _BATCH_HOOKS)

    def _implements_test_batch_hooks(self) -> bool:
        return type(self).on_test_batch_end is not PortableCallback.on_test_batch_end

    def _implements_predict_batch_hooks(self) -> bool:
        return False


def get_keras_base_names(instance: object) -> list[str]:
    """Return the names of the builtin Keras 2 or Keras 3 classes that `instance` belongs to."""
    return [base.__name__ for base in type(instance).__mro__ if is_keras_builtin(base)]


def may_change_model(callback: KerasCallback, hook: str) -> bool:
    """Return whether the method `hook` of `callback` may change the model.

    Any user-defined hook may. Most builtin callbacks are read-only.
    """
    if hook.startswith("on_train_batch") and may_change_model(callback, hook.replace("_train", "")):
        return True
    method = getattr(callback, hook)
    return (
        not is_keras_builtin(method) or method.__qualname__.partition(".")[0] in _MUTATING_CALLBACKS
    )


def get_example_count(model: Model) -> float:
    """Return the count of the loss metric, which the builtin steps weight by batch size."""
    if is_keras_3(model):
        loss_metric = model._loss_tracker
    else:
        loss_metric = getattr(model.compiled_loss, "_total_loss_mean", None)
    return float(loss_metric.count.numpy()) if loss_metric else 0.0


def get_result_order(model: Model, logs: Mapping[str, object]) -> list[str]:
    """Return the keys of `logs` in the order in which `evaluate` lists their values."""
    if is_keras_3(model):
        return tf.nest.flatten(model._flatten_metrics_in_order({name: name for name in logs}))
    return list(dict.fromkeys([*(n for n in model.metrics_names if n in logs), *sorted(logs)]))


def order_logs(logs: Mapping[str, Any], order: list[str]) -> dict[str, Any]:
    """Return a copy of `logs` whose keys sort into `order`.

    `evaluate` sorts the keys of the metrics that it has not built.
    """

    class OrderedKey(str):
        def __lt__(self, other: str) -> bool:
            return order.index(self) < order.index(other)

        def __reduce__(self) -> tuple[type, tuple[str]]:
            return str, (str(self),)

    return {OrderedKey(name): logs[name] for name in order if name in logs}


def get_metrics(model: Model) -> list[keras.metrics.Metric]:
    """Return each metric of `model` once, with Keras 3's `CompileMetrics` container flattened."""
    metrics: list[keras.metrics.Metric] = []
    for metric in model.metrics:
        metrics += metric.metrics if "CompileMetrics" in get_keras_base_names(metric) else [metric]
    return list({id(metric): metric for metric in metrics}.values())


def get_metric_and_rnn_variables(model: Model) -> list[Variable]:
    """Return the variables of metrics and stateful RNNs, which some versions list as weights."""
    layers = list_layers(model)
    states = [
        getattr(layer, "states", None) for layer in layers if "RNN" in get_keras_base_names(layer)
    ]
    variables = [v for layer in layers for metric in layer._metrics for v in metric.variables]
    return tf.nest.flatten(states) + [variable for variable in variables if not variable.trainable]


def list_normalization_statistics(model: Model) -> list[Variable]:
    """Return the non-trainable weights of the layers that have `moving_mean` or `running_mean`."""
    names = "moving_mean", "running_mean"
    layers = (layer for layer in list_layers(model) if any(hasattr(layer, n) for n in names))
    return [weight for layer in layers for weight in layer.non_trainable_weights]


def get_save_schedule(callback: KerasCallback) -> tuple[int, int] | None:
    """Return `save_freq` and the batch counter of a builtin callback that saves by batch count."""
    interval = getattr(callback, "save_freq", None)
    for counter_name in ("_batches_seen_since_last_saving", "_batches_count"):
        if isinstance(interval, int) and hasattr(callback, counter_name):
            return interval, getattr(callback, counter_name)
    return None


def broadcast_initial_epoch(model: Model, broadcast: Callable[[Any], Any]) -> None:
    """Replace the position at which the builtin `BackupAndRestore` resumes by its `broadcast`."""
    if is_keras_3(model):
        model._initial_epoch = broadcast(model._initial_epoch)
        return
    name = "_maybe_load_initial_counters_from_ckpt"

    def load_counters(*args: Any) -> tuple[int, ...]:
        del vars(model)[name]
        return broadcast(tuple(map(int, getattr(model, name)(*args))))

    vars(model)[name] = load_counters


def discard_event_file(tensorboard: KerasCallback) -> None:
    """Close the writers of `tensorboard`, and delete the event file that this process opened.

    `TensorBoard.set_model` opens the file before the ranks have selected which of them writes.
    """
    if tensorboard._writers:
        tensorboard._close_writers()
        pattern = f"events.out.tfevents.*.{socket.gethostname()}.{os.getpid()}.*"
        if paths := tf.io.gfile.glob(os.path.join(glob.escape(tensorboard._train_dir), pattern)):
            tf.io.gfile.remove(max(paths))
