"""The weight that a gradient requires if it has passed through `allgather_batch`.

That gradient is exact only if the optimizer weights each rank by its number of rows. So
`GradientTape.gradient` records the row count for each of its variables, and the optimizer reads it.
"""

from __future__ import annotations

import contextvars
from collections.abc import Collection
from typing import Any, NamedTuple

import tensorflow as tf

from ..compat.patches import Method
from ..compat.tensorflow import (
    Nest,
    get_tf_variable,
    is_in_scope,
    list_control_flow_kinds,
    skip_autograph,
)
from ..compat.types import Variable


class RowCounts(NamedTuple):
    """The numbers of rows in one `allgather_batch`, as int64 tensors."""

    local: tf.Tensor
    by_rank: tf.Tensor


#: The gathers that the running `GradientTape.gradient` has differentiated.
_active_gathers = contextvars.ContextVar[list[RowCounts] | None]("active_gathers", default=None)
#: The row count of each gradient that has not been applied, by the reference of its variable.
_pending_row_counts: dict[object, tf.Tensor] = {}


def get_differentiated_gathers() -> list[RowCounts] | None:
    """Return the list to which a gather's gradient appends, or None outside a tape's `gradient`."""
    return _active_gathers.get()


@skip_autograph
def compute_gradient(
    original: Method, tape: tf.GradientTape, target: Nest, sources: Nest, *args: Any, **kwargs: Any
) -> Nest:
    """Run `GradientTape.gradient`, and record the row count if it differentiates a gather."""
    gathers: list[RowCounts] = []
    token = _active_gathers.set(gathers)
    try:
        gradients = original(tape, target, sources, *args, **kwargs)
    finally:
        _active_gathers.reset(token)
    if gathers or _pending_row_counts:
        for source in tf.nest.flatten(sources):
            if hasattr(source, "assign"):
                key = get_tf_variable(source).ref()
                if gathers:
                    _pending_row_counts[key] = gathers[0].local
                elif key in _pending_row_counts and not is_in_scope(_pending_row_counts[key]):
                    del _pending_row_counts[key]
    return gradients


def pop_row_count(variables: Collection[Variable]) -> tf.Tensor | None:
    """Return the weight that the gradients of `variables` require, or None, and forget it."""
    if not _pending_row_counts:
        return None
    counts = (_pending_row_counts.get(get_tf_variable(variable).ref()) for variable in variables)
    if (row_count := next((count for count in counts if count is not None), None)) is None:
        return None
    is_visible = is_in_scope(row_count)
    if not (is_visible and list_control_flow_kinds()):  # each branch may apply the gradients
        for variable in variables:
            _pending_row_counts.pop(get_tf_variable(variable).ref(), None)
    if not is_visible:
        raise ValueError(
            "These gradients passed through hvd.allgather_batch in another tf.function, so their "
            "weight is unknown here. Call tape.gradient and apply_gradients in the same function."
        )
    return row_count
