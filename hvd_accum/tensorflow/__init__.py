"""The replacement for `horovod.tensorflow`."""
# ruff: noqa: F401, F403

from __future__ import annotations

from typing import TYPE_CHECKING

from ..horovod_api.common_names import *
from ..horovod_api.optimizer import DEFAULT_BACKWARD_PASSES, create_distributed_optimizer
from ..horovod_api.process_sets import global_process_set
from ..horovod_api.reductions import Average
from ..horovod_api.tensor_names import *
from ..ops.compression import Compression
from . import elastic
from .keras import callbacks

if TYPE_CHECKING:
    from typing import Unpack

    from ..compat.types import Optimizer, ProcessSetLike, Variable
    from ..core.options import FrequencySetting
    from ..horovod_api.optimizer import OptimizerOptions
    from ..ops.allreduce import ReduceOp
    from ..ops.compression import Codec


def DistributedOptimizer(
    optimizer: Optimizer,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Codec = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: FrequencySetting = DEFAULT_BACKWARD_PASSES,
    op: ReduceOp = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: int | list[list[Variable]] | None = None,
    process_set: ProcessSetLike | None = global_process_set,
    scale_local_gradients: bool = True,
    **options: Unpack[OptimizerOptions],
) -> Optimizer:
    """Call `hvd_accum.DistributedOptimizer` with the signature of `horovod.tensorflow`.

    Args:
        optimizer: The Keras or `tf.compat.v1.train` optimizer to wrap.
        name: The name of the train op in a `Session` program.
        use_locking: Whether several threads may call `apply_gradients`.
        device_dense: `"/cpu:0"` sends gradients through host memory, not NCCL.
        device_sparse: Accepted for compatibility with Horovod, and ignored.
        compression: The format in which gradients are sent. See `Compression`.
        sparse_as_dense: Whether to convert sparse gradients to dense tensors.
        backward_passes_per_step: The micro-steps per update, with Horovod's semantics: gradients
            are summed, and schedules count micro-steps.
        op: `Average` or `Sum`, over the ranks.
        gradient_predivide_factor: Validated only: gradients are summed in at least float32.
        average_aggregated_gradients: Whether to average those micro-steps instead of summing them.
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
        import hvd_accum.tensorflow as hvd

        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), backward_passes_per_step=4)
        ```
    """
    return create_distributed_optimizer(**locals())
