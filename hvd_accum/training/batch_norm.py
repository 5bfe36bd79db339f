"""Patches of `BatchNormalization`, for `synchronized=True`, empty batches and model files."""

from __future__ import annotations

import contextlib
import os
import zipfile
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from .. import runtime
from ..compat.keras_models import list_layers
from ..compat.patches import Method
from ..compat.tensorflow import get_tf_variable, is_session_program
from ..compat.types import Layer, Model
from ..core.inputs import get_step_context
from ..data import shard
from ..horovod_api.sync_batch_norm import SyncBatchNormalization, compute_joint_moments
from ..runtime.engine_selection import get_initialized_horovod


def _is_synchronized(layer: Layer) -> bool:
    if not getattr(layer, "synchronized", False) or tf.distribute.has_strategy():
        return False
    is_initialized = runtime.is_initialized() or get_initialized_horovod()
    return bool(is_initialized) and runtime.get_engine(get_step_context().process_set).size > 1


def compute_moments(
    original: Method, layer: Layer, inputs: tf.Tensor, *args: Any, **kwargs: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the mean and variance of `inputs`, over all ranks if `layer` is synchronized."""
    if not _is_synchronized(layer):
        return original(layer, inputs, *args, **kwargs)
    # Keras 2 passes the axes and keep_dims itself.
    axes = (layer._reduction_axes, False) if hasattr(layer, "_reduction_axes") else ()
    process_set = get_step_context().process_set
    return compute_joint_moments(inputs, *axes, *args, **kwargs, process_set=process_set)


def call_layer(
    original: Method, layer: Layer, inputs: tf.Tensor, *args: Any, **kwargs: Any
) -> tf.Tensor:
    """Call `layer`, and preserve its moving statistics on an empty batch, whose mean is NaN."""
    is_training = kwargs.get("training", args[0] if args else None)
    if not (shard.may_have_empty_batches and is_training is True and tf.is_tensor(inputs)):
        return original(layer, inputs, *args, **kwargs)
    if inputs.shape[:1].num_elements() or _is_synchronized(layer) or is_session_program():
        return original(layer, inputs, *args, **kwargs)
    statistics = list(map(get_tf_variable, layer.non_trainable_weights))
    previous_values = [variable.read_value() for variable in statistics]
    outputs = original(layer, inputs, *args, **kwargs)
    has_rows = tf.shape(inputs)[0] > 0
    for variable, previous in zip(statistics, previous_values):
        variable.assign(tf.where(has_rows, variable.read_value(), previous))
    return outputs


def get_config(original: Method, layer: Layer) -> dict[str, Any]:
    """Add `synchronized` to the config of `layer`.

    Keras 2 omits it, so a loaded layer would use the statistics of one rank.
    """
    return original(layer) | ({"synchronized": True} if layer.synchronized else {})


@contextlib.contextmanager
def _use_builtin_class(model: Model) -> Iterator[None]:
    """Give each `SyncBatchNormalization` in `model` its Keras base class, inside the context."""
    layers = [layer for layer in list_layers(model) if type(layer) is SyncBatchNormalization]
    try:
        for layer in layers:
            object.__setattr__(layer, "__class__", SyncBatchNormalization.__base__)
        yield
    finally:
        for layer in layers:
            object.__setattr__(layer, "__class__", SyncBatchNormalization)


def save_model(original: Method, model: Model, *args: Any, **kwargs: Any) -> Any:
    """Save `model` with builtin layer classes, so that it loads without this package."""
    with _use_builtin_class(model):
        return original(model, *args, **kwargs)


def load_weights(
    original: Method, model: Model, filepath: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> Any:
    """Load weights with the layer classes of the saved model, which name them in `.keras` files."""
    has_builtin_classes = False
    if os.fspath(filepath).endswith(".keras") and zipfile.is_zipfile(filepath):
        with zipfile.ZipFile(filepath) as archive:
            has_builtin_classes = b"hvd_accum>SyncBatchNorm" not in archive.read("config.json")
    with _use_builtin_class(model) if has_builtin_classes else contextlib.nullcontext():
        return original(model, filepath, *args, **kwargs)
