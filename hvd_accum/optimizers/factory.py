"""`DistributedOptimizer`, which makes an optimizer accumulate and reduce its gradients."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ..compat import optimizers as adapters
from ..compat.partial_slots import disable_serialization
from ..compat.patches import Method, ensure_keras_patched
from ..compat.types import Gradient, Optimizer, ProcessSetLike, Variable
from ..core.controller import StepController
from ..core.inputs import GradsAndVars
from ..core.options import FrequencySetting, parse_options
from ..core.parameter import STRATEGY_ERROR
from ..execution.split_step import SplitStep
from ..ops.allreduce import ReduceOp
from ..ops.compression import Codec, Compression
from ..updaters import create_controller
from . import mixins
from .mixins import OptimizerWrapper, is_distributed

_MIXINS_BY_ADAPTER = {
    adapters.Keras3Adapter: mixins.Keras3Mixin,
    adapters.Keras2Adapter: mixins.Keras2Mixin,
    adapters.Keras2LegacyAdapter: mixins.Keras2LegacyMixin,
    adapters.V1Adapter: mixins.V1Mixin,
}

#: Keyed by the controller's serial number, which is the same in each run of a script.
live_optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()


def DistributedOptimizer(
    optimizer: Optimizer,
    aggregation_frequency: FrequencySetting | None = None,
    *,
    backward_passes_per_step: FrequencySetting | None = None,
    average_aggregated_gradients: bool | None = None,
    average: bool | None = None,
    op: ReduceOp | None = None,
    compression: Codec = Compression.none,
    transform: Callable[[list[tuple[Gradient, Variable]]], GradsAndVars] | None = None,
    skip_nonfinite: bool = False,
    jit_compile: bool | None = None,
    shard_update: bool = False,
    sync_every: int | None = None,
    outer_optimizer: Optimizer | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSetLike | None = None,
    scale_local_gradients: bool = True,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Variable]] | None = None,
) -> Any:  # both `type(optimizer)` and a mixin, and Python has no intersection type
    """Wrap `optimizer` so that it accumulates the gradients of K micro-steps, reduces them over
    the ranks, and applies one update.

    Args:
        optimizer: A Keras 3, Keras 2 (current or legacy) or `tf.compat.v1.train` optimizer, a
            `LossScaleOptimizer`, or an instance of a subclass.
        aggregation_frequency: K, as an int of at least 1 or a function of the update count. The
            window is averaged, and schedules and `global_step` count updates. K is 1 by default.
        backward_passes_per_step: K with Horovod's semantics, instead of `aggregation_frequency`.
            The window is summed, and schedules and `global_step` count micro-steps.
        average_aggregated_gradients: If true, `backward_passes_per_step` averages the window.
        average: Whether to average (the default) or sum over the ranks. An alternative to `op`.
        op: `hvd.Average` (the default) or `hvd.Sum`, the reduction over the ranks.
        compression: The format in which gradients are sent: `Compression.none`, `.fp16`, `.bf16`,
            `.int8` or `.low_rank(rank)`.
        transform: A function that takes and returns `grads_and_vars`. It is called once per
            update, with the reduced, unscaled gradients.
        skip_nonfinite: If true, all ranks skip an update in which any rank has inf or NaN.
        jit_compile: Whether XLA compiles the update. By default it does for a builtin Keras
            optimizer on one device, if the step is compiled or the variables are large, unless
            `model.compile` was given `jit_compile=False`.
        shard_update: If true, each of the N ranks stores about 1/N of the optimizer's slots.
        sync_every: Enables local SGD: each rank updates its copy of the model, and the ranks
            synchronize once per `sync_every` windows. Excludes `shard_update` and `op=hvd.Sum`.
        outer_optimizer: With `sync_every`, a non-distributed optimizer that applies the ranks'
            mean weight change, as in DiLoCo. By default the weights are averaged.
        sparse_as_dense: If true, sparse gradients are converted to dense ones. Never required.
        process_set: The ranks to reduce over. All ranks by default.
        scale_local_gradients: Whether to divide the gradients of the variables passed to
            `register_local_var` by the number of ranks.
        name: The name of the train op in a `tf.compat.v1.Session` program.
        use_locking: If true, several threads may call `apply_gradients`.
        device_dense: `"/cpu:0"` sends gradients through host memory instead of NCCL.
        device_sparse: Accepted for compatibility with Horovod. It has no effect.
        gradient_predivide_factor: Validated for compatibility with Horovod. It has no effect,
            since gradients are summed in at least float32.
        num_groups: Validated for compatibility with Horovod. It has no effect, since gradients
            are always sent in buckets.
        groups: Validated, and without effect, like `num_groups`.

    Returns:
        An instance of the class of `optimizer` that shares its state and settings, and has
        additional members such as `flush` and `stats`.

    Example:
        ```python
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), aggregation_frequency=4)
        model.compile(optimizer=optimizer, loss="mse")
        model.fit(x, y, batch_size=8, callbacks=[hvd.callbacks.AccumulationCallback()])
        ```
    """
    options: dict[str, Any] = {
        "aggregation_frequency": aggregation_frequency,
        "backward_passes_per_step": backward_passes_per_step,
        "average_aggregated_gradients": average_aggregated_gradients,
        "average": average,
        "op": op,
        "compression": compression,
        "transform": transform,
        "skip_nonfinite": skip_nonfinite,
        "jit_compile": jit_compile,
        "shard_update": shard_update,
        "sync_every": sync_every,
        "outer_optimizer": outer_optimizer,
        "sparse_as_dense": sparse_as_dense,
        "process_set": process_set,
        "scale_local_gradients": scale_local_gradients,
        "name": name,
        "use_locking": use_locking,
        "device_dense": device_dense,
        "device_sparse": device_sparse,
        "gradient_predivide_factor": gradient_predivide_factor,
        "num_groups": num_groups,
        "groups": groups,
    }
    _validate_optimizer(optimizer)
    adapter = adapters.create_adapter(optimizer)
    controller = create_controller(adapter, parse_options(**options))
    ensure_keras_patched()
    wrap_optimizer = functools.partial(DistributedOptimizer, **options)
    distributed_class = _create_distributed_class(adapter, controller, wrap_optimizer)
    distributed_optimizer = _create_view(optimizer, distributed_class)
    live_optimizers[controller.serial_number] = distributed_optimizer
    return distributed_optimizer


def _validate_optimizer(optimizer: Optimizer) -> None:
    """Raise `ValueError` if the gradients of `optimizer` are already reduced by something else."""
    class_name = type(optimizer).__name__
    if is_distributed(optimizer) or type(optimizer).__module__.startswith("horovod."):
        raise ValueError(
            f"optimizer ({class_name}) is already a DistributedOptimizer. Wrap it only once."
        )
    if hasattr(optimizer, "_allreduce_grads"):
        raise ValueError(
            f"optimizer ({class_name}) is already wrapped by Horovod. Pass the unwrapped optimizer."
        )
    if tf.distribute.has_strategy():
        raise ValueError(STRATEGY_ERROR)


def _create_distributed_class(
    adapter: adapters.OptimizerAdapter, controller: StepController, wrap_optimizer: OptimizerWrapper
) -> type:
    """Create a subclass of the optimizer's class and its family's mixin, for one instance."""
    base_class: Any = type(adapter.optimizer)
    adapter.prepare_loss_scale()
    if controller.options.shard_update:
        disable_serialization(adapter)
    members = {
        "__module__": base_class.__module__,
        "_hvd_controller": controller,
        "_hvd_adapter": adapter,
        "_hvd_split_step": SplitStep(controller),
        "_hvd_wrap_optimizer": staticmethod(wrap_optimizer),
    }
    mixin = _MIXINS_BY_ADAPTER[type(adapter)]
    return type(base_class)(base_class.__name__, (mixin, base_class), members)


def _create_view(original: Optimizer, cls: type) -> Optimizer:
    """Return an instance of `cls` that shares the `__dict__` of `original`."""
    view: Optimizer = object.__new__(cls)
    object.__setattr__(view, "__dict__", object.__getattribute__(original, "__dict__"))
    return view


def initialize_loss_scaler(
    original: Method, scaler: Optimizer, inner_optimizer: Optimizer, *args: Any, **kwargs: Any
) -> None:
    """Turn `Scaler(Distributed(x))`, which `compile` also builds, into `Distributed(Scaler(x))`.

    An outer scaler would skip the micro-steps that overflow on its rank. That rank's window and
    loss scale would then diverge from those of the other ranks.
    """
    if any(map(is_distributed, getattr(inner_optimizer, "optimizers", ()))):
        raise ValueError(
            "Loss scaling does not support a MultiOptimizer that contains a DistributedOptimizer. "
            "Pass the MultiOptimizer itself to DistributedOptimizer."
        )
    if not is_distributed(inner_optimizer):
        original(scaler, inner_optimizer, *args, **kwargs)
        return
    original(scaler, inner_optimizer._hvd_adapter.optimizer, *args, **kwargs)
    controller = inner_optimizer._hvd_controller
    adapter = adapters.create_adapter(_create_view(scaler, type(scaler)))
    controller.updater.adapter = adapter
    cls = _create_distributed_class(adapter, controller, inner_optimizer._hvd_wrap_optimizer)
    object.__setattr__(scaler, "__class__", cls)
    live_optimizers[controller.serial_number] = scaler
