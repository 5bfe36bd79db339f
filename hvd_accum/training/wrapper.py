"""The wrappers of `compile`, `fit`, `evaluate` and `predict`, and of the methods that they call.

`patches.py` installs them. Each takes `original`, the Keras method that it replaces.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import runtime
from ..callbacks.coordinator import Coordinator
from ..compat.keras_call import get_call, start_call
from ..compat.patches import Method
from ..compat.tensorflow import Nest
from ..compat.types import Model
from ..data.dataset import OrderedData, ShardedData
from ..data.fit_callbacks import DerivedDataCallback
from ..ops.collectives import get_ranks
from ..optimizers.fit_step import FitStep, list_controllers, list_optimizers
from ..optimizers.step_runner import EvaluationStep
from . import sharded_data
from .prediction import predict_local_rows, predict_sharded

if TYPE_CHECKING:
    import keras
    import tensorflow as tf


def fit_model(original: Method, model: Model, *args: Any, **kwargs: Any) -> keras.callbacks.History:
    """Prepare any data from `hvd.shard`, and default to `verbose=0` on all ranks but the first."""
    with start_call(original, model, args, kwargs) as call:
        arguments, controllers = call.arguments, list_controllers(model)
        if controllers and runtime.rank() != get_ranks(controllers[0].options.process_set)[0]:
            arguments.setdefault("verbose", 0)
        sharded_data.prepare_sharded_data(call, "validation_data", "validation_steps")
        if call.auto_size:
            sharded_data.validate_auto_size(controllers)
        if isinstance(data := arguments.get("x"), ShardedData):
            sharded_data.prepare_training_data(call, data, controllers)
            return original(model, **arguments)
        for controller in controllers:
            call.cleanup.enter_context(sharded_data.detach_from_data(controller))
        if sources := sharded_data.find_sharded_sources(data):
            arguments["callbacks"] = [DerivedDataCallback(sources), *arguments["callbacks"]]
        return original(model, **arguments)


def evaluate_model(original: Method, model: Model, *args: Any, **kwargs: Any) -> Nest:
    """Evaluate `model`, and verify that all ranks read the same source if `x` is sharded."""
    with start_call(original, model, args, kwargs) as call:
        sharded_data.prepare_sharded_data(call, "x", "steps")
        results = original(model, **call.arguments)
    if isinstance(data := call.arguments.get("x"), OrderedData):
        sharded_data.compare_sources(data)
    return results


def predict_outputs(original: Method, model: Model, *args: Any, **kwargs: Any) -> Nest:
    """Run `predict`. The ranks split data from `hvd.shard`, and each returns all the rows."""
    with start_call(original, model, args, kwargs) as call:
        arguments = call.arguments
        if not isinstance(data := arguments["x"], ShardedData):
            return original(model, **arguments)
        partition, ordered_data = data.cursor.partition, data.get_ordered_data()

        def predict_batches(dataset: tf.data.Dataset) -> Nest:
            return original(model, **arguments | {"x": dataset})

        if partition.rank_count == 1:
            return predict_local_rows(ordered_data, predict_batches)
        if (step_count := arguments.get("steps")) is not None:
            raise ValueError(
                f"Got steps={step_count}, but x is from hvd.shard, which sets the number of "
                "steps. Omit steps, and pass updates_per_epoch to hvd.shard to predict fewer rows."
            )
        if partition.rank:
            arguments.setdefault("verbose", 0)
        return predict_sharded(model, ordered_data, predict_batches)


def compile_model(original: Method, model: Model, *args: Any, **kwargs: Any) -> None:
    """Compile `model`, and record whether the caller passed `jit_compile=False`.

    Keras 3 may resolve `jit_compile="auto"` to False, after which the two are indistinguishable.
    """
    vars(model)["_hvd_is_xla_disabled"] = kwargs.get("jit_compile") is False
    return original(model, *args, **kwargs)


def make_train_function(original: Method, model: Model, force: bool = False) -> FitStep | None:
    """Install a `FitStep` if `model` has a distributed optimizer, or call `original`."""
    if not list_optimizers(model):
        return original(model, force)
    if force:
        model.train_function = FitStep(model)
    return FitStep.get_or_create(model, None)


def make_test_function(
    original: Method, model: Model, force: bool = False
) -> EvaluationStep | None:
    """Install an `EvaluationStep` for sharded data or a distributed optimizer."""
    call = get_call(model)
    if not ((call and call.is_sharded) or list_optimizers(model)):
        return original(model, force)
    if force or not isinstance(model.test_function, EvaluationStep):
        model.test_function = EvaluationStep(model)
    return model.test_function


def get_final_logs(original: Method, model: Model, logs: Nest) -> Nest:
    """Return the logs of an epoch or an evaluation, as finalized by the `Coordinator`, if any.

    The public callback hooks cannot replace the logs, since they receive a copy.
    """
    call = get_call(model)
    callbacks = getattr(call and call.callback_list, "callbacks", ())
    coordinator = next((c for c in callbacks if isinstance(c, Coordinator)), None)
    if not (coordinator and coordinator.has_components):
        return original(model, logs)
    # Keras 3 raises if no batch has built the metrics.
    return coordinator.finalize_logs(original(model, logs) if logs else logs, call)
