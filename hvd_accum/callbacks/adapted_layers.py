"""The comparison between ranks of the state that preprocessing layers compute in `adapt`."""

from __future__ import annotations

import hashlib
import numbers
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from ..compat import keras_callbacks as internals
from ..compat.types import Layer
from .process_group import ProcessGroup


def require_equal_adapted_state(layers: Sequence[Layer], group: ProcessGroup) -> None:
    """Raise if the state of any of `layers` differs between ranks. Collective."""
    digests_by_rank = group.allgather(list(map(_compute_state_digest, layers)), "adapted layers")
    for layer, digests in zip(layers, zip(*digests_by_rank)):
        if len(set(digests)) > 1:
            raise ValueError(
                f"The {type(layer).__name__} layer {layer.name!r} has a different vocabulary, bins "
                "or statistics on each rank, so the ranks would encode the same input differently. "
                "Call adapt() on the same data on every rank, before sharding."
            )


def _compute_state_digest(layer: Layer) -> bytes:
    """Hash the state that determines the output of `layer`.

    Builtin layers also store intermediate results of `adapt`. Those may differ, and are excluded.
    """
    names = ["bin_boundaries", "idf_weights_const", "mean", "variance"]
    if not internals.is_keras_builtin(layer.adapt):
        names = sorted(name for name in vars(layer) if name[0] != "_" and name != "name")
    values = [getattr(layer, name, None) for name in names]
    if hasattr(layer, "get_vocabulary"):
        values.append(layer.get_vocabulary())
    data_types = (numbers.Number, str, bytes, np.ndarray, tf.Tensor)
    python_values = [
        np.asarray(item).tolist()
        for item in tf.nest.flatten(values)
        if isinstance(item, data_types)
    ]
    return hashlib.blake2b(repr(python_values).encode()).digest()
