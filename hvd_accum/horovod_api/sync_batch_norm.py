"""Batch normalization over the batches of all ranks."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ..compat.types import ProcessSetLike
from ..ops.allreduce import BATCH_NORM
from .reductions import Sum, allreduce


@tf.keras.utils.register_keras_serializable("hvd_accum")
class SyncBatchNormalization(tf.keras.layers.BatchNormalization):
    """Batch normalization by the mean and variance of a micro-step's examples on all ranks.

    It equals Keras's `BatchNormalization(synchronized=True)`, and `model.save` stores it as that.
    It communicates in every forward and backward pass of training, so XLA cannot compile it.

    Args:
        fused: Must be False, as the fused kernel cannot be synchronized.
        **kwargs: The arguments of `keras.layers.BatchNormalization`.

    Example:
        ```python
        layer = hvd.SyncBatchNormalization(momentum=0.9)
        normalized = layer(tf.constant(x), training=True)
        ```
    """

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused or fused is None:
            raise ValueError(
                f"fused must be False, as the fused kernel cannot be synchronized; got {fused!r}. "
                "Omit the argument."
            )
        super().__init__(**kwargs | {"synchronized": True})
        self.supports_jit = False  # makes Keras 3 disable XLA


def compute_joint_moments(
    inputs: tf.Tensor,
    reduction_axes: Sequence[int],
    keep_dims: bool,
    mask: tf.Tensor | None = None,
    *,
    process_set: ProcessSetLike | None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the mean and variance of `inputs` over all ranks of `process_set`. Collective.

    Each rank is weighted by its number of unmasked elements, so batches may be unequal or empty.
    """
    axes = list(reduction_axes)

    def sum_unmasked(values: tf.Tensor) -> tf.Tensor:
        if mask is not None:
            values = tf.where(tf.cast(mask, tf.bool)[..., None], values, tf.zeros_like(values))
        return tf.reduce_sum(values, axes, keepdims=True)

    count = sum_unmasked(tf.ones_like(inputs))
    mean = tf.math.divide_no_nan(sum_unmasked(inputs), count)
    squared_deviations = sum_unmasked(tf.square(inputs - mean))
    # Use float64, as the variance is computed as a difference of squares.
    count, mean, squared_deviations = (
        tf.cast(part, tf.float64) for part in (count, mean, squared_deviations)
    )
    local_sums = tf.stack([count, count * mean, squared_deviations + count * tf.square(mean)])
    global_sums = allreduce(local_sums, op=Sum, name=BATCH_NORM, process_set=process_set)
    count, value_sum, square_sum = tf.unstack(global_sums, 3)
    mean = tf.math.divide_no_nan(value_sum, count)
    variance = tf.maximum(tf.math.divide_no_nan(square_sum, count) - tf.square(mean), 0)
    mean, variance = (
        tf.cast(moment if keep_dims else tf.squeeze(moment, axes), inputs.dtype)
        for moment in (mean, variance)
    )
    return mean, variance
