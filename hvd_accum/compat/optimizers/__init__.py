"""One adapter per optimizer family, with all uses of the optimizers' private attributes."""

import tensorflow as tf

from ..types import Optimizer
from .adapter import GradientPairs, OptimizerAdapter, find_keras_base, scale_gradient
from .keras2 import Keras2Adapter, Keras2LegacyAdapter
from .keras3 import Keras3Adapter
from .v1 import V1Adapter

__all__ = [
    "GradientPairs",
    "Keras2Adapter",
    "Keras2LegacyAdapter",
    "Keras3Adapter",
    "OptimizerAdapter",
    "V1Adapter",
    "create_adapter",
    "scale_gradient",
]


def create_adapter(optimizer: Optimizer) -> OptimizerAdapter:
    """Return the adapter for the family of `optimizer`."""
    if find_keras_base(optimizer, "BaseOptimizer"):
        return Keras3Adapter(optimizer)
    if find_keras_base(optimizer, "OptimizerV2"):
        return Keras2LegacyAdapter(optimizer)
    if find_keras_base(optimizer, "_BaseOptimizer"):
        return Keras2Adapter(optimizer)
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        return V1Adapter(optimizer)
    raise TypeError(
        "optimizer must be a Keras or tf.compat.v1.train optimizer, such as "
        f"keras.optimizers.Adam(); got {optimizer!r}."
    )
