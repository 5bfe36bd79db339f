"""Loading a saved Keras model to continue distributed training."""

from __future__ import annotations

import functools
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from ..compat.types import Model
from ..core.options import FrequencySetting
from .factory import DistributedOptimizer
from .mixins import SCHEDULE_OFFSET_FILE
from .models import wrap_loaded_optimizer


def load_model(
    filepath: str | os.PathLike[str],
    aggregation_frequency: FrequencySetting | None = None,
    *,
    backward_passes_per_step: FrequencySetting | None = None,
    custom_objects: Mapping[str, object] | None = None,
    **options: Any,
) -> Model:
    """Load a Keras model and wrap its optimizer, keeping its slots and step count. A model file
    records neither K nor the other options, so pass them again.

    Args:
        filepath: A model that `model.save` wrote with its optimizer.
        aggregation_frequency: K, as in `DistributedOptimizer`. Required unless
            `backward_passes_per_step` is given.
        backward_passes_per_step: K with Horovod's semantics, as in `DistributedOptimizer`.
        custom_objects: Custom classes and functions by name, as in `keras.models.load_model`.
        **options: Any other keyword arguments of `DistributedOptimizer`.

    Returns:
        The compiled model, whose `optimizer` is a `DistributedOptimizer`.

    Example:
        ```python
        model.compile(optimizer=keras.optimizers.Adam(), loss="mse")
        if hvd.rank() == 0:
            model.save("model.keras")
        hvd.barrier()
        model = hvd.load_model("model.keras", aggregation_frequency=4)
        ```
    """
    if aggregation_frequency is None and backward_passes_per_step is None:
        raise TypeError(
            "load_model requires aggregation_frequency, since a model file does not record it. "
            "Call load_model(filepath, aggregation_frequency=K)."
        )
    return load_distributed_model(
        filepath,
        custom_objects,
        aggregation_frequency=aggregation_frequency,
        backward_passes_per_step=backward_passes_per_step,
        **options,
    )


def load_distributed_model(
    filepath: str | os.PathLike[str], custom_objects: Mapping[str, object] | None, **options: Any
) -> Model:
    """Load a model, wrap its optimizer with `options`, and restore its schedule offset."""
    model = tf.keras.models.load_model(os.fspath(filepath), custom_objects=custom_objects)
    if getattr(model, "optimizer", None) is None:
        raise ValueError(
            f"filepath {os.fspath(filepath)!r} was saved without an optimizer. Load it with "
            "keras.models.load_model, and compile it with a DistributedOptimizer."
        )
    wrap_loaded_optimizer(model, functools.partial(DistributedOptimizer, **options))
    updater = model.optimizer._hvd_controller.updater
    if updater.shifts_schedule and zipfile.is_zipfile(filepath):
        with zipfile.ZipFile(filepath) as archive:
            for name in archive.namelist():
                if name.endswith(SCHEDULE_OFFSET_FILE):
                    updater.schedule_offset.assign(int(archive.read(name)))
    return model
