"""`allgather`, `broadcast` and `alltoall`, with Horovod's signatures and gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from .. import runtime
from ..compat.tensorflow import get_tf_variable, skip_autograph
from ..compat.types import ProcessSetLike, Variable
from ..ops.allreduce import ReduceOp, allreduce_tensors
from ..ops.collectives import get_group_rank
from ..ops.control_flow import control_dependencies
from ..ops.objects import broadcast_object
from ..ops.transfers import allgather_tensors, alltoall_rows, broadcast_tensors, broadcast_variables
from .gradients import TensorLike, Tensors, call_with_gradient
from .process_sets import global_process_set


@skip_autograph
def allgather(
    tensor: TensorLike,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSetLike | None = global_process_set,
) -> tf.Tensor:
    """Concatenate the ranks' tensors along the first axis, in rank order. Collective.

    Args:
        tensor: A tensor whose shape may differ between ranks in the first dimension only.
        name: A label that must be equal on all ranks. It appears in mismatch errors.
        ignore_name_scope: Accepted for compatibility with Horovod, and ignored.
        process_set: The ranks that take part. By default, all ranks.

    Returns:
        The concatenation, which is equal on all ranks and differentiable.

    Example:
        ```python
        predictions = hvd.allgather(model(x[hvd.rank() :: hvd.size()]))
        ```
    """
    return grouped_allgather([tensor], name, process_set=process_set)[0]


@skip_autograph
def grouped_allgather(
    tensors: Sequence[TensorLike],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSetLike | None = global_process_set,
) -> Tensors:
    """Apply `allgather` to a list of tensors. Collective.

    Args:
        tensors: The tensors, in the same order on all ranks.
        name: A label that must be equal on all ranks. It appears in mismatch errors.
        ignore_name_scope: Accepted for compatibility with Horovod, and ignored.
        process_set: The ranks that take part. By default, all ranks.

    Returns:
        One concatenation for each of `tensors`.

    Example:
        ```python
        predictions, labels = hvd.grouped_allgather([model(x), y])
        ```
    """
    gather_tensors = functools.partial(allgather_tensors, name=name, process_set=process_set)

    def run_backward(inputs: Tensors, upstream: Tensors) -> Tensors:
        means = allreduce_tensors(upstream, ReduceOp.Average, name=name, process_set=process_set)
        sizes = gather_tensors([tf.size(tensor, tf.int64) for tensor in inputs])
        group_rank = get_group_rank(process_set)
        starts = [tf.reduce_sum(rank_sizes[:group_rank]) for rank_sizes in sizes]
        return [
            tf.reshape(
                tf.reshape(mean, [-1])[start : start + rank_sizes[group_rank]], tf.shape(tensor)
            )
            for tensor, mean, start, rank_sizes in zip(inputs, means, starts, sizes)
        ]

    return call_with_gradient(tensors, gather_tensors, run_backward)


@skip_autograph
def broadcast(
    tensor: TensorLike,
    root_rank: int | tf.Tensor,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSetLike | None = global_process_set,
) -> tf.Tensor:
    """Send the root rank's tensor to all ranks. Collective.

    Args:
        tensor: A tensor of the same shape and dtype on all ranks.
        root_rank: The rank that sends, numbered in the job and not in `process_set`.
        name: A label that must be equal on all ranks. It appears in mismatch errors.
        ignore_name_scope: Accepted for compatibility with Horovod, and ignored.
        process_set: The ranks that take part. By default, all ranks.

    Returns:
        The root rank's value, which is differentiable.

    Example:
        ```python
        noise = hvd.broadcast(tf.random.normal([8]), root_rank=0)
        ```
    """

    def run_forward(inputs: Tensors) -> Tensors:
        return broadcast_tensors(
            {"tensor": inputs[0]}, root_rank, name=name, process_set=process_set
        )

    def run_backward(inputs: Tensors, upstream: Tensors) -> Tensors:
        (mean,) = allreduce_tensors(upstream, ReduceOp.Average, name=name, process_set=process_set)
        return [tf.where(tf.equal(root_rank, runtime.get_engine().rank), mean, tf.zeros_like(mean))]

    return call_with_gradient([tensor], run_forward, run_backward)[0]


@skip_autograph
def broadcast_(
    variables: Iterable[Variable],
    root_rank: int | tf.Tensor,
    name: str | None = None,
    process_set: ProcessSetLike | None = global_process_set,
) -> Tensors:
    """Assign the root rank's values to `variables` in place. Collective.

    Args:
        variables: The variables, in the same order on all ranks.
        root_rank: The rank that sends, numbered in the job and not in `process_set`.
        name: A label that must be equal on all ranks. It appears in mismatch errors.
        process_set: The ranks that take part. By default, all ranks.

    Returns:
        The new values of `variables`.

    Example:
        ```python
        values = hvd.broadcast_(model.variables, root_rank=0)
        ```
    """
    variables = list(variables)
    with control_dependencies(broadcast_variables(variables, root_rank, process_set, name=name)):
        return [get_tf_variable(variable).read_value() for variable in variables]


def broadcast_object_fn(
    root_rank: int = 0,
    session: tf.compat.v1.Session | None = None,
    name: str | None = None,
    process_set: ProcessSetLike | None = global_process_set,
) -> Callable[[Any], Any]:
    """Return `broadcast_object` with every argument but the object bound.

    Args:
        root_rank: The rank that sends, numbered in the job and not in `process_set`.
        session: Accepted for compatibility with Horovod, and ignored.
        name: A label that must be equal on all ranks. It appears in mismatch errors.
        process_set: The ranks that take part. By default, all ranks.

    Returns:
        A collective function that takes a picklable object and returns the root rank's.

    Example:
        ```python
        broadcast_config = hvd.broadcast_object_fn(root_rank=0)
        config = broadcast_config({"seed": hvd.rank()})
        ```
    """
    return lambda obj: broadcast_object(obj, root_rank, session, name, process_set)


@skip_autograph
def alltoall(
    tensor: TensorLike,
    splits: TensorLike | None = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSetLike | None = global_process_set,
) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
    """Send a slice of the rows of `tensor` to each rank, and receive one from each. Collective.

    Args:
        tensor: A tensor whose shape may differ between ranks in the first dimension only.
        splits: The number of rows to send to each rank. By default the rows are split equally.
        name: A label that must be equal on all ranks. It appears in mismatch errors.
        ignore_name_scope: Accepted for compatibility with Horovod, and ignored.
        process_set: The ranks that take part. By default, all ranks.

    Returns:
        The received rows, in rank order. If `splits` is given, a tuple of those rows and the number
        received from each rank.

    Example:
        ```python
        rows, received_splits = hvd.alltoall(x[: hvd.size()], splits=[1] * hvd.size())
        ```
    """
    received_splits: Tensors = []

    def run_forward(inputs: Tensors) -> Tensors:
        rows, counts = alltoall_rows(inputs[0], splits, name, process_set)
        received_splits.append(counts)
        return [rows]

    def run_backward(inputs: Tensors, upstream: Tensors) -> Tensors:
        return alltoall_rows(upstream[0], received_splits[0], name, process_set)[:1]

    (rows,) = call_with_gradient([tensor], run_forward, run_backward)
    return rows if splits is None else (rows, received_splits[0])
