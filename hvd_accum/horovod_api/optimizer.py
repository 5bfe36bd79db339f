"""Translation of Horovod's optimizer arguments into those of `hvd_accum.DistributedOptimizer`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypedDict

import tensorflow as tf

from .. import runtime
from ..compat.optimizers import Keras2LegacyAdapter, create_adapter
from ..compat.types import Gradient, Layer, Model, Optimizer, Variable
from ..core.options import FrequencySetting
from ..ops.allreduce import ReduceOp
from ..ops.collectives import get_ranks, require_registered
from ..optimizers import saving
from ..optimizers.factory import DistributedOptimizer


class OptimizerOptions(TypedDict, total=False):
    """The options of `hvd_accum.DistributedOptimizer` that no signature of Horovod has."""

    aggregation_frequency: FrequencySetting | None
    average: bool | None
    transform: Callable[[list[tuple[Gradient, Variable]]], object] | None
    skip_nonfinite: bool
    jit_compile: bool | None
    shard_update: bool
    sync_every: int | None
    outer_optimizer: Optimizer | None


class KerasOptimizerOptions(OptimizerOptions, total=False):
    """`OptimizerOptions`, plus those that only the signatures of `horovod.keras` lack."""

    backward_passes_per_step: FrequencySetting | None
    average_aggregated_gradients: bool | None
    use_locking: bool


class _DefaultInt(int):
    """An int whose identity shows that the caller did not pass the argument."""


#: Horovod's default for `backward_passes_per_step`. An explicit 1 selects Horovod's semantics.
DEFAULT_BACKWARD_PASSES = _DefaultInt(1)


def create_distributed_optimizer(
    optimizer: Optimizer, options: Mapping[str, Any], **horovod_arguments: Any
) -> Optimizer:
    """Wrap `optimizer`, given the `locals()` of a function with a Horovod signature.

    `horovod_arguments` are that function's named parameters, and `options` its `**options`.
    """
    arguments = {**horovod_arguments, **options}
    local_variables = get_trainable_weights(arguments.pop("local_layers", None))
    require_registered(arguments.get("process_set"))
    if runtime.is_initialized() and runtime.rank() not in get_ranks(arguments.get("process_set")):
        # As in Horovod, a rank outside the process set trains on its local gradients.
        arguments["process_set"] = SimpleNamespace(ranks=[runtime.rank()])
    # Drop Horovod's defaults, which would conflict with `aggregation_frequency` or `average`.
    if arguments.get("backward_passes_per_step") is DEFAULT_BACKWARD_PASSES:
        del arguments["backward_passes_per_step"]
    if horovod_arguments.get("average_aggregated_gradients") is False:
        del arguments["average_aggregated_gradients"]
    if "average" in options and horovod_arguments["op"] is ReduceOp.Average:
        del arguments["op"]
    distributed_optimizer = DistributedOptimizer(optimizer, **arguments)
    for variable in local_variables:
        distributed_optimizer.register_local_var(variable)
    return distributed_optimizer


def get_trainable_weights(local_layers: Layer | Sequence[Layer] | None) -> list[Variable]:
    """Return the trainable weights of `local_layers`: a layer, a list of layers, or None."""
    layers = [] if local_layers is None else tf.nest.flatten(local_layers)
    for layer in layers:
        if not hasattr(layer, "trainable_weights"):
            raise ValueError(f"local_layers must be Keras layers; got {layer!r}.")
        if not layer.built:
            raise ValueError(
                f"local_layers must be built; got the unbuilt layer {layer.name!r}. Build it first."
            )
    return [weight for layer in layers for weight in layer.trainable_weights]


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Iterable[type] | None,
    custom_objects: Mapping[str, object] | None,
    legacy_opts: bool,
    **options: Any,
) -> Model:
    optimizer_classes = {cls.__name__: cls for cls in custom_optimizers or ()}
    model = saving.load_distributed_model(
        filepath, {**optimizer_classes, **(custom_objects or {})}, **options
    )
    if legacy_opts and not isinstance(create_adapter(model.optimizer), Keras2LegacyAdapter):
        raise ValueError(
            f"legacy_opts=True requires a legacy optimizer, but {filepath} loads with one whose "
            "slots are incompatible. Omit legacy_opts."
        )
    return model
