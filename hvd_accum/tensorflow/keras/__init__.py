"""The replacement for `horovod.tensorflow.keras`."""
# ruff: noqa: F401, F403

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ...horovod_api import optimizer as _optimizer
from ...horovod_api import tensor_names as _ops
from ...horovod_api.common_names import *
from ...horovod_api.process_sets import global_process_set
from ...horovod_api.reductions import Average
from ...horovod_api.sessions import evaluate_in_session
from ...ops.compression import Compression
from . import callbacks, elastic

if TYPE_CHECKING:
    import os
    from typing import Unpack

    import numpy as np
    import tensorflow as tf

    from ...compat.types import Model, Optimizer, ProcessSetLike, Variable
    from ...core.options import FrequencySetting
    from ...horovod_api.gradients import TensorLike
    from ...horovod_api.optimizer import OptimizerOptions
    from ...ops.allreduce import ReduceOp
    from ...ops.compression import Codec


def DistributedOptimizer(
    optimizer: Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Codec = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: ReduceOp = Average,
    backward_passes_per_step: FrequencySetting = _optimizer.DEFAULT_BACKWARD_PASSES,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: int | list[list[Variable]] | None = None,
    process_set: ProcessSetLike | None = global_process_set,
    scale_local_gradients: bool = True,
    *,
    use_locking: bool = False,
    **options: Unpack[OptimizerOptions],
) -> Optimizer:
    """Call `hvd_accum.DistributedOptimizer` with the signature of `horovod.tensorflow.keras`.

    Args:
        optimizer: The Keras or `tf.compat.v1.train` optimizer to wrap.
        name: The name of the train op in a `Session` program.
        device_dense: `"/cpu:0"` sends gradients through host memory, not NCCL.
        device_sparse: Accepted for compatibility with Horovod, and ignored.
        compression: The format in which gradients are sent. See `Compression`.
        sparse_as_dense: Whether to convert sparse gradients to dense tensors.
        gradient_predivide_factor: Validated only: gradients are summed in at least float32.
        op: `Average` or `Sum`, over the ranks.
        backward_passes_per_step: The micro-steps per update, with Horovod's semantics: gradients
            are summed, and schedules count micro-steps.
        average_aggregated_gradients: Whether to average those micro-steps instead of summing them.
        num_groups: Validated only: gradients are always sent in buckets.
        groups: Validated only, like `num_groups`.
        process_set: The ranks that take part. By default, all ranks.
        scale_local_gradients: Whether to divide local gradients by the number of ranks.
        use_locking: Whether several threads may call `apply_gradients`.
        **options: The other keyword arguments of `hvd_accum.DistributedOptimizer`, such as
            `aggregation_frequency`.

    Returns:
        An instance of the class of `optimizer` that accumulates and reduces gradients.

    Example:
        ```python
        import hvd_accum.tensorflow.keras as hvd

        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), backward_passes_per_step=4)
        model.compile(optimizer, "mse")
        ```
    """
    return _optimizer.create_distributed_optimizer(**locals())


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, object] | None = None,
    compression: Codec = Compression.none,
    legacy_opts: bool = False,
    **options: Any,
) -> Model:
    """Load a saved Keras model, and wrap its optimizer in `DistributedOptimizer`.

    Args:
        filepath: The path of a model that was saved with its optimizer.
        custom_optimizers: The custom optimizer classes that the file refers to.
        custom_objects: Other custom classes and functions, by name.
        compression: The format in which gradients are sent. See `Compression`.
        legacy_opts: Whether to require that the model loads with a legacy Keras 2 optimizer.
        **options: The other keyword arguments of `hvd_accum.DistributedOptimizer`. The file does
            not record `aggregation_frequency`, so pass it here.

    Returns:
        The compiled model.

    Example:
        ```python
        import hvd_accum.tensorflow.keras as hvd

        model.compile(keras.optimizers.SGD(), "mse")
        if hvd.rank() == 0:
            model.save("model.keras")
        hvd.barrier()
        model = hvd.load_model("model.keras", aggregation_frequency=4)
        ```
    """
    return _optimizer.load_model(
        filepath, custom_optimizers, custom_objects, legacy_opts, compression=compression, **options
    )


def allreduce(
    value: TensorLike,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: ReduceOp | None = None,
    compression: Codec = Compression.none,
) -> tf.Tensor | np.ndarray:
    """Reduce `value` elementwise over all ranks, by default to its mean. Collective.

    Args:
        value: A tensor, or a value that converts to one.
        name: A label that must be equal on all ranks. It appears in mismatch errors.
        average: True for `op=Average`, False for `op=Sum`. Pass at most one of `average` and `op`.
        prescale_factor: Multiplies each rank's values before the reduction.
        postscale_factor: Multiplies the result.
        op: `Average` (the default), `Sum`, `Min`, `Max` or `Product`.
        compression: The format in which values are sent: `Compression.none`, `.fp16`, `.bf16` or
            `.int8`.

    Returns:
        The reduced tensor. In a `Session` program, its value.

    Example:
        ```python
        import hvd_accum.tensorflow.keras as hvd

        mean_rank = hvd.allreduce(float(hvd.rank()))
        ```
    """
    settings = (compression, op, prescale_factor, postscale_factor, name)
    return evaluate_in_session(_ops.allreduce(value, average, "", "", *settings))


def allgather(value: TensorLike, name: str | None = None) -> tf.Tensor | np.ndarray:
    """Concatenate the ranks' values along the first axis, in rank order. Collective.

    Args:
        value: A tensor, or a value that converts to one.
        name: A label that must be equal on all ranks. It appears in mismatch errors.

    Returns:
        The concatenated tensor. In a `Session` program, its value.

    Example:
        ```python
        import hvd_accum.tensorflow.keras as hvd

        ranks = hvd.allgather([hvd.rank()])
        ```
    """
    return evaluate_in_session(_ops.allgather(value, name))


def broadcast(value: TensorLike, root_rank: int, name: str | None = None) -> tf.Tensor | np.ndarray:
    """Send the root rank's `value` to all ranks. Collective.

    Args:
        value: A tensor, or a value that converts to one.
        root_rank: The rank that sends.
        name: A label that must be equal on all ranks. It appears in mismatch errors.

    Returns:
        The root rank's tensor. In a `Session` program, its value.

    Example:
        ```python
        import hvd_accum.tensorflow.keras as hvd

        seed = hvd.broadcast(np.random.randint(1000), root_rank=0)
        ```
    """
    return evaluate_in_session(_ops.broadcast(value, root_rank, name))


def reducescatter(
    value: TensorLike, name: str | None = None, op: ReduceOp = Average
) -> tf.Tensor | np.ndarray:
    """Reduce `value` over all ranks, and return this rank's slice of its rows. Collective.

    Args:
        value: A tensor, or a value that converts to one.
        name: A label that must be equal on all ranks. It appears in mismatch errors.
        op: `Average` or `Sum`, over the ranks.

    Returns:
        Consecutive rows of the reduced tensor. In a `Session` program, their value.

    Example:
        ```python
        import hvd_accum.tensorflow.keras as hvd

        rows = hvd.reducescatter(x)
        ```
    """
    return evaluate_in_session(_ops.reducescatter(value, op=op, name=name))


def broadcast_global_variables(root_rank: int) -> None:
    """Assign the root rank's values to the global variables of a `Session` program. Collective.

    Args:
        root_rank: The rank that sends.

    Example:
        ```python
        import hvd_accum.tensorflow.keras as hvd

        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            variable = tf.compat.v1.Variable(float(hvd.rank()))
            session.run(variable.initializer)
            hvd.broadcast_global_variables(0)
        ```
    """
    evaluate_in_session(_ops.broadcast_global_variables(root_rank))
