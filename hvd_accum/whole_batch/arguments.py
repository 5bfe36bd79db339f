"""The arguments and the results of a layer call, as flat lists of tensors with one row each."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Sequence

import numpy as np
import tensorflow as tf

from ..compat.keras_layers import set_keras_mask
from ..compat.keras_models import get_keras_mask
from ..compat.tensorflow import Nest
from .loop import Rows, count_rows


class _Slot(enum.Enum):
    """The placeholder of a tensor in a `Template`."""

    ROWS = enum.auto()
    #: Two tensors: the rows and their Keras mask.
    MASKED_ROWS = enum.auto()
    #: A scalar, which is repeated for each row.
    SCALAR = enum.auto()


class Template:
    """A nest without its tensors."""

    def __init__(self, structure: Nest, leaves: list[object]) -> None:
        self._structure = tf.nest.map_structure(lambda _: None, structure)
        self._leaves = leaves
        #: Equal for templates that build equal nests. `True` and `1` differ by their types.
        self.key: Hashable = repr(self._structure), tuple((type(x), x) for x in leaves)

    def build_nest(self, tensors: Sequence[Rows]) -> Nest:
        """Return the nest with `tensors`, which may have any number of rows."""
        remaining, leaves = iter(tensors), []
        for leaf in self._leaves:
            if leaf is _Slot.MASKED_ROWS:
                leaves.append(next(remaining))
                set_keras_mask(leaves[-1], next(remaining))
            elif leaf is _Slot.SCALAR:
                leaves.append(next(remaining)[0])
            else:
                leaves.append(next(remaining) if leaf is _Slot.ROWS else leaf)
        return tf.nest.pack_sequence_as(self._structure, leaves)


def split_nest(nest: Nest) -> tuple[Template, list[Rows]]:
    """Return the template of `nest`, and its tensors and masks. At least one must have rows."""
    values = [
        tf.convert_to_tensor(x) if isinstance(x, np.ndarray) or hasattr(x, "assign") else x
        for x in tf.nest.flatten(nest)
    ]
    first = next((x for x in values if tf.is_tensor(x) and x.shape.rank != 0), None)
    leaves: list[object] = []
    tensors: list[Rows] = []
    for value in values:
        if not tf.is_tensor(value):
            leaves.append(value)
        elif not isinstance(value, tf.Tensor | tf.RaggedTensor):
            raise TypeError(
                "call_micro_batched takes and returns dense or ragged tensors; got a "
                f"{type(value).__name__}. Convert it to one of those."
            )
        elif first is None:
            break
        elif value.shape.rank == 0:
            leaves.append(_Slot.SCALAR)
            tensors.append(tf.broadcast_to(value, [count_rows(first)]))
        elif (mask := get_keras_mask(value)) is not None:
            leaves.append(_Slot.MASKED_ROWS)
            tensors += [value, mask]
        else:
            leaves.append(_Slot.ROWS)
            tensors.append(value)
    return Template(nest, leaves), tensors
