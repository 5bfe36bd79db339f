"""Support for an optimizer that has the slots of only some variables, under `shard_update`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import tensorflow as tf

from .keras_models import is_keras_builtin
from .optimizers import Keras2Adapter, OptimizerAdapter
from .types import Model, Optimizer, Variable

_TF_CHECKPOINT_ERROR = (
    "With shard_update=True each rank has only some of the optimizer's slots, which "
    "tf.train.Checkpoint cannot save or restore. Use hvd.save_checkpoint, or model.save_weights "
    "to save only the weights."
)


def is_exempt_from_sharding(adapter: OptimizerAdapter, variable: Variable) -> bool:
    """Return whether every rank should update `variable` itself.

    SGD without momentum has no slots. Adagrad updates only the embedding rows that a batch used,
    which costs less on every rank than sending the table.
    """
    optimizer, class_name = adapter.inner_optimizer, type(adapter.inner_optimizer).__name__
    if not is_keras_builtin(type(optimizer)) or getattr(optimizer, "use_ema", False):
        return False
    if class_name == "SGD":
        return not getattr(optimizer, "_momentum", optimizer.momentum)
    is_embedding = variable.name.removesuffix(":0").endswith("embeddings")
    return class_name == "Adagrad" and is_embedding and not optimizer.global_clipnorm


def depends_on_variable_count(adapter: OptimizerAdapter) -> bool:
    """Return whether the update depends on the number of variables that the optimizer has.

    In a graph, Keras 2's Nadam advances its momentum schedule once for each variable.
    """
    return type(adapter) is Keras2Adapter and type(adapter.inner_optimizer).__name__ == "Nadam"


def get_moving_averages(adapter: OptimizerAdapter) -> list[Variable]:
    """Return the `use_ema` average of each variable that the optimizer was built for."""
    return list(getattr(adapter.inner_optimizer, "_model_variables_moving_average", None) or ())


class _UnserializableTrackable(tf.__internal__.tracking.Trackable):
    def _serialize_to_tensors(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(_TF_CHECKPOINT_ERROR)


def disable_serialization(adapter: OptimizerAdapter) -> None:
    """Make Keras's savers skip the optimizer's state, and make `tf.train.Checkpoint` raise.

    A shard of the slots must never be saved or restored as if it were the complete state.
    """
    guard = _UnserializableTrackable()

    def get_trackable_children(save_type: str = "checkpoint", **_: Any) -> dict[str, object]:
        return {"sharded": guard} if save_type == "checkpoint" else {}

    def lookup_dependency(optimizer: Optimizer, name: str, *children: object) -> object:
        if children:  # only a restore passes these
            raise ValueError(_TF_CHECKPOINT_ERROR)
        return type(optimizer)._lookup_dependency(optimizer, name)

    for optimizer in adapter.optimizer, adapter.inner_optimizer:
        vars(optimizer).update(
            save_own_variables=lambda store: None,
            load_own_variables=lambda store: None,
            _trackable_children=get_trackable_children,
            _lookup_dependency=functools.partial(lookup_dependency, optimizer),
        )


def clone_for_saving(adapter: OptimizerAdapter, variables: Sequence[Variable]) -> Optimizer:
    """Return the optimizer to write to a model file: the same config, with the initial state."""
    clone = adapter.clone_unbuilt_optimizer()
    # Keras 2 cannot load an unbuilt LossScaleOptimizer.
    if adapter.scales_loss and type(adapter) is Keras2Adapter:
        Keras2Adapter(clone).build(variables)
    return clone


@contextlib.contextmanager
def replace_optimizer(model: Model, replacement: Optimizer | None = None) -> Iterator[None]:
    """Set `model.optimizer` to `replacement`, or to an empty object, until the context exits."""
    original = model.optimizer
    # Keras 2 keeps tracking the original until another trackable object replaces it.
    model.optimizer = replacement or tf.__internal__.tracking.AutoTrackable()
    try:
        yield
    finally:
        model.optimizer = original
