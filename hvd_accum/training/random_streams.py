"""Patches that give each rank a distinct stream from Keras's random generators.

Rank 0 keeps the original stream. The generators' state is not modified, so the streams remain
distinct after a broadcast or a restore.
"""

from __future__ import annotations

import sys
from typing import Any

import tensorflow as tf

from .. import runtime
from ..compat.patches import Method
from ..core.inputs import get_step_context


def _get_rank_mask() -> int:
    """Return a 31-bit hash of the rank, which is 0 for rank 0 and dissimilar for adjacent ranks."""
    return runtime.rank() * 0x85EBCA6B % 2**31 if runtime.is_initialized() else 0


def _mask_seed(seed: tf.Tensor | None) -> tf.Tensor | None:
    if seed is None or not (mask := _get_rank_mask()):
        return seed
    return tf.bitwise.bitwise_xor(seed, tf.constant([mask, 0], tf.as_dtype(seed.dtype)))


def get_next_seed(
    original: Method, generator: object, *args: Any, **kwargs: Any
) -> tf.Tensor | None:
    """Return the next seed of a Keras 3 `generator`, XORed with this rank's mask.

    The global generator is exempt outside a `train_step`, where it may generate data that must be
    equal on all ranks.
    """
    seed = original(generator, *args, **kwargs)
    global_state = sys.modules["keras.src.backend.common.global_state"]
    is_global = generator is global_state.get_global_attribute("global_seed_generator")
    return seed if is_global and get_step_context().get_weight is None else _mask_seed(seed)


def make_stateless_seed(original: Method, generator: object) -> tf.Tensor | list[int] | None:
    """Return a masked Keras 2 seed. A list, the fixed seed of an initializer, is unchanged."""
    seed = original(generator)
    return seed if isinstance(seed, list) else _mask_seed(seed)


def make_legacy_seed(original: Method, generator: object) -> int | None:
    """Return a masked Keras 2 op seed. An unseeded layer uses TensorFlow's global seed, if set."""
    seed = original(generator)
    if not (mask := _get_rank_mask()):
        return seed
    if seed is None:
        _, seed = tf.compat.v1.get_seed(None)
    return seed if seed is None else seed ^ mask
