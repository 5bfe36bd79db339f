"""`hvd.allgather_batch`.

The optimizer averages the ranks' gradients, weighted by their row counts n. The gradient of the
gather on rank r is therefore its rows of Σ n[s] * upstream[s] over all ranks s, divided by n[r].
"""

from __future__ import annotations

import tensorflow as tf

from ..compat.keras_call import active_call
from ..compat.tapes import stop_recording
from ..compat.tensorflow import skip_autograph
from ..compat.types import ProcessSetLike
from ..ops.allreduce import ReduceOp, allreduce_tensors
from ..ops.buckets import get_wide_dtype
from ..ops.collectives import get_group_rank
from ..ops.control_flow import control_dependencies, set_static_shape
from ..ops.gathered_rows import RowCounts, get_differentiated_gathers
from ..ops.transfers import allgather_tensors
from ..optimizers.fit_step import list_controllers
from ..optimizers.loss_reduction import TensorKind, declare_kind
from .gradients import Tensors, attach_gradient

_NAME = "hvd.allgather_batch"


@skip_autograph
def allgather_batch(tensor: tf.Tensor, *, process_set: ProcessSetLike | None = None) -> tf.Tensor:
    """Concatenate the ranks' rows in rank order, with a gradient that keeps the update exact.

    It is collective, and ranks may have different numbers of rows, or none. Each rank may then
    compute the loss of the whole batch, or the mean loss of its own rows. `apply_gradients` weights
    each rank by its rows, so it needs no `weight`.

    Args:
        tensor: A tensor with the same number of rows for each of this rank's examples.
        process_set: The ranks that take part. By default, those of the model's optimizer under
            `fit` and `evaluate`, and otherwise all ranks.

    Returns:
        The rows of all ranks.

    Example:
        ```python
        predictions = hvd.allgather_batch(model(x[hvd.rank() :: hvd.size()]))
        ```
    """
    tensor = tf.convert_to_tensor(tensor)
    if tensor.shape.rank == 0:
        raise ValueError(f"{_NAME} requires one row per example; got a scalar. Use hvd.allreduce.")
    if is_gathered(tensor):
        raise ValueError(
            "This tensor already has the rows of all ranks, from hvd.allgather_batch. Pass this "
            "rank's rows."
        )
    if process_set is None and (call := active_call.get()):
        process_set = next((c.options.process_set for c in list_controllers(call.model)), None)
    with stop_recording():
        local_count = tf.shape(tensor, tf.int64)[:1]
        rows, counts = allgather_tensors([tensor, local_count], name=_NAME, process_set=process_set)
    forward_graph = tf.compat.v1.get_default_graph()

    def compute_gradients(upstream: Tensors) -> Tensors:
        gathers = get_differentiated_gathers()
        if gathers is None or tf.compat.v1.get_default_graph() is not forward_graph:
            raise ValueError(
                f"{_NAME} must be differentiated by a tf.GradientTape in the same function, so "
                "that the optimizer learns its row count. Move the call out of the nested "
                "tf.function, conditional or loop."
            )
        gathers.append(RowCounts(local_count[0], counts))
        with control_dependencies(
            [_assert_proportional(first.by_rank, counts) for first in gathers[:-1][:1]]
        ):
            return [_reduce_gradient(upstream[0], tensor, counts, process_set)]

    (rows,) = attach_gradient(_NAME, [rows], [tensor], compute_gradients)
    rows._hvd_is_gathered = True
    declare_kind(rows, TensorKind.STATISTIC)
    return rows


def is_gathered(tensor: tf.Tensor) -> bool:
    return hasattr(tensor, "_hvd_is_gathered")


def _reduce_gradient(
    upstream: tf.Tensor, tensor: tf.Tensor, counts: tf.Tensor, process_set: ProcessSetLike | None
) -> tf.Tensor:
    """Return the gradient of this rank's `tensor`, given its `upstream` for all ranks' rows."""
    rank, dtype = get_group_rank(process_set), get_wide_dtype(tensor.dtype)
    share = tf.cast(counts[rank] / tf.reduce_sum(counts), dtype)
    # The mean loss of a rank without rows may have a NaN gradient.
    term = tf.math.multiply_no_nan(tf.cast(upstream, dtype), share)
    (total,) = allreduce_tensors([term], ReduceOp.Sum, name=_NAME, process_set=process_set)
    start = tf.reduce_sum(counts[:rank])
    gradient = tf.cast(total[start : start + counts[rank]] / share, tensor.dtype)
    return set_static_shape(gradient, tensor.shape)


def _assert_proportional(first_counts: tf.Tensor, counts: tf.Tensor) -> tf.Operation | None:
    """Fail on all ranks unless one weight per rank is exact for both gathers."""
    with tf.device("/CPU:0"):
        is_proportional = tf.reduce_all(
            tf.equal(first_counts * tf.reduce_sum(counts), counts * tf.reduce_sum(first_counts))
        )
        message = (
            f"The tensors that a step passes to {_NAME} must each have a fixed number of rows per "
            "example. Pad them. The ranks' row counts are"
        )
        return tf.raw_ops.Assert(
            condition=is_proportional, data=[message, first_counts, counts], summarize=100
        )
