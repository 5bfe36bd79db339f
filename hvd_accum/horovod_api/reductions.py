"""`allreduce` and `reducescatter`, with Horovod's signatures and gradients."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

import tensorflow as tf

from ..compat.tensorflow import skip_autograph
from ..compat.types import Gradient, ProcessSetLike
from ..ops.allreduce import ReduceOp, allreduce_tensors, resolve_reduce_op
from ..ops.collectives import get_group_rank
from ..ops.compression import Codec, Compression
from ..ops.transfers import allgather_tensors
from .gradients import TensorLike, Tensors, call_with_gradient
from .process_sets import get_group_size, global_process_set
from .transfers import grouped_allgather

Average, Sum, Adasum, Min, Max, Product = ReduceOp

_NONLINEAR_REDUCTIONS = {Min: tf.reduce_min, Max: tf.reduce_max, Product: tf.reduce_prod}


def make_device_scope(device: str) -> contextlib.AbstractContextManager[object]:
    return tf.device(device) if device else contextlib.nullcontext()


@skip_autograph
def allreduce(
    tensor: TensorLike | tf.IndexedSlices,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Codec = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSetLike | None = global_process_set,
    ignore_name_scope: bool = False,
) -> tf.Tensor | tf.IndexedSlices:
    """Reduce a tensor elementwise over the ranks, by default to its mean. Collective.

    Args:
        tensor: A tensor of the same shape and dtype on all ranks, or `tf.IndexedSlices`, which can
            only be averaged or summed.
        average: True for `op=Average`, False for `op=Sum`. Pass at most one of `average` and `op`.
        device_dense: The device for dense tensors. `"/cpu:0"` sends them through host memory, not
            NCCL.
        device_sparse: The device for `tf.IndexedSlices`.
        compression: The format in which values are sent: `Compression.none`, `.fp16`, `.bf16` or
            `.int8`.
        op: `Average` (the default), `Sum`, `Min`, `Max` or `Product`.
        prescale_factor: Multiplies each rank's values before the reduction.
        postscale_factor: Multiplies the result.
        name: A label that must be equal on all ranks. It appears in mismatch errors.
        process_set: The ranks that take part. By default, all ranks.
        ignore_name_scope: Accepted for compatibility with Horovod, and ignored.

    Returns:
        The reduced tensor, which is equal on all ranks and differentiable.

    Example:
        ```python
        mean_loss = hvd.allreduce(tf.reduce_mean(tf.square(model(x) - y)))
        example_count = hvd.allreduce(len(x), op=hvd.Sum)
        ```
    """
    settings = (average, device_dense, device_sparse, compression, op)
    factors = (prescale_factor, postscale_factor)
    return grouped_allreduce([tensor], *settings, *factors, process_set, name=name)[0]


@skip_autograph
def grouped_allreduce(
    tensors: Sequence[TensorLike | tf.IndexedSlices],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Codec = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSetLike | None = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[tf.Tensor | tf.IndexedSlices]:
    """Apply `allreduce` to a list of tensors in one collective.

    Args:
        tensors: Tensors or `tf.IndexedSlices`, in the same order on all ranks.
        average: True for `op=Average`, False for `op=Sum`. Pass at most one of `average` and `op`.
        device_dense: The device for dense tensors. `"/cpu:0"` sends them through host memory, not
            NCCL.
        device_sparse: The device for `tf.IndexedSlices`.
        compression: The format in which values are sent: `Compression.none`, `.fp16`, `.bf16` or
            `.int8`.
        op: `Average` (the default), `Sum`, `Min`, `Max` or `Product`.
        prescale_factor: Multiplies each rank's values before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part. By default, all ranks.
        ignore_name_scope: Accepted for compatibility with Horovod, and ignored.
        name: A label that must be equal on all ranks. It appears in mismatch errors.

    Returns:
        The reduced tensors, in the order of `tensors`.

    Example:
        ```python
        total, count = hvd.grouped_allreduce([tf.reduce_sum(y), len(y)], op=hvd.Sum)
        ```
    """
    op, tensors = resolve_reduce_op(op, average), list(tensors)
    sparse = [tensor for tensor in tensors if isinstance(tensor, tf.IndexedSlices)]
    if sparse and op in _NONLINEAR_REDUCTIONS:
        raise NotImplementedError(
            f"op must be Average or Sum for IndexedSlices; got {op.name}. Convert them to dense "
            "tensors with tf.convert_to_tensor."
        )
    reduce_dense = functools.partial(
        allreduce_tensors,
        op=op,
        name=name,
        compression=compression,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        process_set=process_set,
        through_host="cpu" in device_dense.lower(),
    )

    def run_backward(inputs: Tensors, upstream: Tensors) -> Tensors:
        if op not in _NONLINEAR_REDUCTIONS:
            return reduce_dense(upstream)
        stacks = allgather_tensors([tensor[None] for tensor in inputs], process_set=process_set)
        with tf.GradientTape() as tape:
            tape.watch(stacks)
            results = [
                _NONLINEAR_REDUCTIONS[op](s * prescale_factor, 0) * postscale_factor for s in stacks
            ]
        totals = allreduce_tensors(upstream, Sum, process_set=process_set)
        return [
            stack[get_group_rank(process_set)] for stack in tape.gradient(results, stacks, totals)
        ]

    with make_device_scope(device_dense):
        dense = [tensor for tensor in tensors if not isinstance(tensor, tf.IndexedSlices)]
        reduced = iter(call_with_gradient(dense, reduce_dense, run_backward))
    with make_device_scope(device_sparse):
        factor = prescale_factor * postscale_factor
        if op is Average and sparse:  # as in Horovod, the mean of integers is a float
            group_size = get_group_size(process_set)
            sparse = [
                tf.IndexedSlices(s.values / group_size, s.indices, s.dense_shape) for s in sparse
            ]
        gathered = iter(_allgather_slices(sparse, factor, name, process_set))
    return [next(gathered if isinstance(t, tf.IndexedSlices) else reduced) for t in tensors]


def _allgather_slices(
    sparse: Sequence[tf.IndexedSlices],
    factor: float,
    name: str | None,
    process_set: ProcessSetLike | None,
) -> list[tf.IndexedSlices]:
    """Return the sum of each of `sparse` over the ranks, multiplied by `factor`.

    Rows with equal indices add up in `IndexedSlices`, so concatenating them gives the sum.
    """
    parts = [part for slices in sparse for part in (slices.values, slices.indices)]
    parts = grouped_allgather(parts, name, process_set=process_set)
    return [
        tf.IndexedSlices(scale_tensor(values, factor), indices, slices.dense_shape)
        for values, indices, slices in zip(parts[::2], parts[1::2], sparse)
    ]


def scale_tensor(tensor: Gradient, factor: float) -> Gradient:
    if factor == 1:
        return tensor
    if isinstance(tensor, tf.IndexedSlices):
        return tf.IndexedSlices(
            scale_tensor(tensor.values, factor), tensor.indices, tensor.dense_shape
        )
    if tensor.dtype.is_integer:
        return tf.cast(tf.cast(tensor, tf.float64) * factor, tensor.dtype)
    return tensor * factor


@skip_autograph
def reducescatter(
    tensor: TensorLike,
    device_dense: str = "",
    compression: Codec = Compression.none,
    op: ReduceOp = Average,
    name: str | None = None,
    process_set: ProcessSetLike | None = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    """Reduce a tensor over the ranks, and return this rank's slice of its rows. Collective.

    Args:
        tensor: A tensor with at least one dimension, of the same shape and dtype on all ranks.
        device_dense: The device on which the ops run.
        compression: The format in which values are sent: `Compression.none`, `.fp16`, `.bf16` or
            `.int8`.
        op: `Average` or `Sum`, over the ranks.
        name: A label that must be equal on all ranks. It appears in mismatch errors.
        process_set: The ranks that take part. By default, all ranks.
        ignore_name_scope: Accepted for compatibility with Horovod, and ignored.
        prescale_factor: Multiplies each rank's values before the reduction.
        postscale_factor: Multiplies the result.

    Returns:
        Consecutive rows of the result. If the number of ranks does not divide the number of rows,
        the first ranks get one more.

    Example:
        ```python
        rows = hvd.reducescatter(x, op=hvd.Sum)  # 64 / hvd.size() rows
        ```
    """
    settings = (device_dense, compression, op, process_set, prescale_factor, postscale_factor)
    return grouped_reducescatter([tensor], *settings, name=name)[0]


@skip_autograph
def grouped_reducescatter(
    tensors: Sequence[TensorLike],
    device_dense: str = "",
    compression: Codec = Compression.none,
    op: ReduceOp = Average,
    process_set: ProcessSetLike | None = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    *,
    name: str | None = None,
) -> Tensors:
    """Apply `reducescatter` to a list of tensors in one collective.

    Args:
        tensors: Tensors with at least one dimension, in the same order on all ranks.
        device_dense: The device on which the ops run.
        compression: The format in which values are sent: `Compression.none`, `.fp16`, `.bf16` or
            `.int8`.
        op: `Average` or `Sum`, over the ranks.
        process_set: The ranks that take part. By default, all ranks.
        prescale_factor: Multiplies each rank's values before the reduction.
        postscale_factor: Multiplies the result.
        name: A label that must be equal on all ranks. It appears in mismatch errors.

    Returns:
        This rank's rows of each reduced tensor.

    Example:
        ```python
        x_rows, y_rows = hvd.grouped_reducescatter([x, y])
        ```
    """
    op, group_size, group_rank = (
        resolve_reduce_op(op),
        get_group_size(process_set),
        get_group_rank(process_set),
    )
    if op in _NONLINEAR_REDUCTIONS:
        raise ValueError(
            f"op must be Average or Sum in reducescatter; got {op.name}. Use allreduce instead."
        )

    def run_forward(inputs: Tensors) -> Tensors:
        if any(tensor.shape.rank == 0 for tensor in inputs):
            raise ValueError(
                "tensor must have at least one dimension in reducescatter; got a scalar. Use "
                "allreduce instead."
            )
        totals = allreduce_tensors(
            [part for tensor in inputs for part in _split_rows(tensor, group_size)],
            op,
            name=f"reducescatter {name or ''}".strip(),
            compression=compression,
            prescale_factor=prescale_factor,
            postscale_factor=postscale_factor,
            process_set=process_set,
            scatter=True,
        )
        return totals[group_rank::group_size]

    def run_backward(inputs: Tensors, upstream: Tensors) -> Tensors:
        # The factor for Sum matches Horovod's gradient.
        factor = prescale_factor * postscale_factor * (group_size if op is Sum else 1)
        return [
            scale_tensor(gradient, factor)
            for gradient in allgather_tensors(upstream, process_set=process_set)
        ]

    with make_device_scope(device_dense):
        return call_with_gradient(tensors, run_forward, run_backward)


def _split_rows(tensor: tf.Tensor, group_size: int) -> Tensors:
    row_count = int(tensor.shape[0]) if tensor.shape[:1].is_fully_defined() else tf.shape(tensor)[0]
    return tf.split(
        tensor, [(row_count + group_size - 1 - index) // group_size for index in range(group_size)]
    )
