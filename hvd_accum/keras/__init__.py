"""The replacement for `horovod.keras`. Some signatures differ from `horovod.tensorflow.keras`."""
# ruff: noqa: F401, F403

from __future__ import annotations

from typing import TYPE_CHECKING

from ..horovod_api.common_names import *
from ..horovod_api.optimizer import create_distributed_optimizer
from ..horovod_api.process_sets import global_process_set
from ..horovod_api.reductions import Average
from ..ops.compression import Compression
from ..tensorflow.keras import (
    allgather,
    broadcast,
    broadcast_global_variables,
    load_model,
    reducescatter,
)
from ..tensorflow.keras import allreduce as _allreduce
from . import callbacks, elastic

if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Unpack

    import numpy as np
    import tensorflow as tf

    from ..compat.types import Layer, Optimizer, ProcessSetLike, Variable
    from ..horovod_api.gradients import TensorLike
    from ..horovod_api.optimizer import KerasOptimizerOptions
    from ..ops.allreduce import ReduceOp
    from ..ops.compression import Codec


def DistributedOptimizer(
    optimizer: Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Codec = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: ReduceOp = Average,
    num_groups: int = 0,
    groups: int | list[list[Variable]] | None = None,
    *,
    process_set: ProcessSetLike | None = None,
    scale_local_gradients: bool = True,
    **options: Unpack[KerasOptimizerOptions],
) -> Optimizer:
    """Call `hvd_accum.DistributedOptimizer` with the signature of `horovod.keras`.

    Args:
        optimizer: The Keras or `tf.compat.v1.train` optimizer to wrap.
        name: The name of the train op in a `Session` program.
        device_dense: `"/cpu:0"` sends gradients through host memory, not NCCL.
        device_sparse: Accepted for compatibility with Horovod, and ignored.
        compression: The format in which gradients are sent. See `Compression`.
        sparse_as_dense: Whether to convert sparse gradients to dense tensors.
        gradient_predivide_factor: Validated only: gradients are summed in at least float32.
        op: `Average` or `Sum`, over the ranks.
        num_groups: Validated only: gradients are always sent in buckets.
        groups: Validated only, like `num_groups`.
        process_set: The ranks that take part. By default, all ranks.
        scale_local_gradients: Whether to divide local gradients by the number of ranks.
        **options: The other keyword arguments of `hvd_accum.DistributedOptimizer`, such as
            `aggregation_frequency`.

    Returns:
        An instance of the class of `optimizer` that accumulates and reduces gradients.

    Example:
        ```python
        import hvd_accum.keras as hvd

        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), aggregation_frequency=4)
        model.compile(optimizer, "mse")
        ```
    """
    return create_distributed_optimizer(**locals())


def PartialDistributedOptimizer(
    optimizer: Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Codec = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: ReduceOp = Average,
    groups: int | list[list[Variable]] | None = None,
    process_set: ProcessSetLike | None = global_process_set,
    local_layers: Layer | Sequence[Layer] | None = None,
    scale_local_gradients: bool = True,
    **options: Unpack[KerasOptimizerOptions],
) -> Optimizer:
    """Return a `DistributedOptimizer` that trains `local_layers` on this rank's gradients only.

    Args:
        optimizer: The Keras or `tf.compat.v1.train` optimizer to wrap.
        name: The name of the train op in a `Session` program.
        device_dense: `"/cpu:0"` sends gradients through host memory, not NCCL.
        device_sparse: Accepted for compatibility with Horovod, and ignored.
        compression: The format in which gradients are sent. See `Compression`.
        sparse_as_dense: Whether to convert sparse gradients to dense tensors.
        gradient_predivide_factor: Validated only: gradients are summed in at least float32.
        op: `Average` or `Sum`, over the ranks.
        groups: Validated only: gradients are always sent in buckets.
        process_set: The ranks that take part. By default, all ranks.
        local_layers: A built layer, or a list of them, whose gradients are not reduced.
        scale_local_gradients: Whether to divide local gradients by the number of ranks.
        **options: The other keyword arguments of `hvd_accum.DistributedOptimizer`, such as
            `aggregation_frequency`.

    Returns:
        An instance of the class of `optimizer` that reduces the gradients of all other layers.

    Example:
        ```python
        import hvd_accum.keras as hvd

        sgd = keras.optimizers.SGD()
        optimizer = hvd.PartialDistributedOptimizer(sgd, local_layers=model.layers[-1])
        ```
    """
    return create_distributed_optimizer(**locals())


def allreduce(
    value: TensorLike,
    name: str | None = None,
    average: bool | None = True,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: ReduceOp | None = None,
    compression: Codec = Compression.none,
) -> tf.Tensor | np.ndarray:
    """Reduce `value` elementwise over all ranks, by default to its mean. Collective.

    Args:
        value: A tensor, or a value that converts to one.
        name: A label that must be equal on all ranks. It appears in mismatch errors.
        average: True for the mean, False for the sum. As in Horovod, it must be None to use `op`.
        prescale_factor: Multiplies each rank's values before the reduction.
        postscale_factor: Multiplies the result.
        op: `Average`, `Sum`, `Min`, `Max` or `Product`.
        compression: The format in which values are sent: `Compression.none`, `.fp16`, `.bf16` or
            `.int8`.

    Returns:
        The reduced tensor. In a `Session` program, its value.

    Example:
        ```python
        import hvd_accum.keras as hvd

        example_count = hvd.allreduce(len(x), average=False)
        ```
    """
    return _allreduce(**locals())
