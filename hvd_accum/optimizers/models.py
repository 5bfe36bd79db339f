"""Saving, loading and copying a model that has a `DistributedOptimizer`.

`training/patches.py` installs the functions that take `original`, the method that they replace.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from ..compat.optimizers import create_adapter
from ..compat.partial_slots import clone_for_saving, replace_optimizer
from ..compat.patches import Method
from ..compat.types import Model, Optimizer
from ..diagnostics.log import logger
from .mixins import OptimizerWrapper, is_distributed


def _get_sharded_optimizer(model: Model) -> Optimizer | None:
    optimizer: Optimizer = getattr(model, "optimizer", None)
    is_sharded = is_distributed(optimizer) and optimizer._hvd_controller.options.shard_update
    return optimizer if is_sharded else None


def save_model(original: Method, model: Model, *args: Any, **kwargs: Any) -> Any:
    """Call `original`, with a sharded optimizer replaced by a clone in its initial state."""
    if not (optimizer := _get_sharded_optimizer(model)):
        return original(model, *args, **kwargs)
    clone = clone_for_saving(optimizer._hvd_adapter, model.trainable_weights)
    with replace_optimizer(model, clone):
        return original(model, *args, **kwargs)


def call_without_sharded_optimizer(
    original: Method, model: Model, *args: Any, **kwargs: Any
) -> Any:
    with replace_optimizer(model) if _get_sharded_optimizer(model) else contextlib.nullcontext():
        return original(model, *args, **kwargs)


def load_weights(original: Method, model: Model, *args: Any, **kwargs: Any) -> Any:
    """Load the weights. Under `shard_update`, skip the optimizer and reset its moving averages."""
    result = call_without_sharded_optimizer(original, model, *args, **kwargs)
    if optimizer := _get_sharded_optimizer(model):
        logger.warning(
            "With shard_update=True, load_weights does not load the optimizer's state. Use "
            "hvd.save_checkpoint and hvd.restore_checkpoint to include it."
        )
        optimizer._hvd_controller.updater.reset_moving_averages()
    return result


def wrap_loaded_optimizer(model: Model, wrap_optimizer: OptimizerWrapper) -> None:
    """Replace the optimizer that Keras loaded into `model` by a distributed one with its state."""
    if not wrap_optimizer.keywords.get("shard_update"):
        model.optimizer = wrap_optimizer(model.optimizer)
        model.optimizer.build(model.trainable_weights)
        return
    loaded, weights = create_adapter(model.optimizer), model.trainable_weights
    loaded.build(weights)
    model.optimizer = wrap_optimizer(loaded.clone_unbuilt_optimizer())
    model.optimizer.build(weights)
    sharded, updater = model.optimizer._hvd_adapter, model.optimizer._hvd_controller.updater
    target_groups = [
        *sharded.get_slots(weights),
        sharded.get_non_slot_state(updater.select_owned_variables(weights)),
    ]
    source_groups = [*loaded.get_slots(weights), loaded.get_non_slot_state(weights)]
    for targets, sources in zip(target_groups, source_groups):
        for target, source in zip(targets, sources):
            target.assign(source)


def _get_optimizer_wrapper(model: Model) -> OptimizerWrapper | None:
    optimizer: Optimizer = getattr(model, "optimizer", None)
    return optimizer._hvd_get_wrapper() if is_distributed(optimizer) else None


def reduce_model(original: Method, model: Model) -> tuple[Any, ...]:
    """Implement `Model.__reduce__` so that the copy's optimizer is distributed too.

    Keras copies a model by saving it, which drops the wrapper, so the ranks' copies would diverge.
    """
    reduce_value, wrap_optimizer = save_model(original, model), _get_optimizer_wrapper(model)
    if not wrap_optimizer or len(reduce_value) != 2:
        return reduce_value
    build_model, args = reduce_value
    return _rebuilt, (wrap_optimizer, build_model, *args)


def deepcopy_model(original: Method, model: Model, memo: dict[int, object]) -> Model:
    return _rebuilt(_get_optimizer_wrapper(model), save_model, original, model, memo)


def _rebuilt(
    wrap_optimizer: OptimizerWrapper | None, build_model: Callable[..., Model], *args: Any
) -> Model:
    """Return `build_model(*args)` with its optimizer wrapped.

    Existing pickles refer to this function by its module and name, so neither may change.
    """
    model = build_model(*args)
    if wrap_optimizer and getattr(model, "optimizer", None) and not is_distributed(model.optimizer):
        wrap_loaded_optimizer(model, wrap_optimizer)
    return model
