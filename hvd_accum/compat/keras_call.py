"""The running call of `fit`, `evaluate` or `predict`, and the objects that Keras creates in it."""

from __future__ import annotations

import contextlib
import contextvars
import importlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

from .patches import Method
from .types import Model

if TYPE_CHECKING:
    from keras.callbacks import CallbackList

#: Keras 3's `EpochIterator` or Keras 2's `DataHandler`, which iterate over the data by epoch.
DataHandler: TypeAlias = Any


@dataclass
class KerasCall:
    """The state of one call of `fit`, `evaluate` or `predict`."""

    model: Model
    #: The arguments that the caller passed, by name.
    arguments: dict[str, Any]
    #: Whether any of its data comes from `hvd.shard`.
    is_sharded: bool = False
    #: The `AutoMicroBatchSize` of `x`, or None. Its class is in a higher layer.
    auto_size: Any = None
    callback_list: CallbackList = None
    data_handler: DataHandler = None
    #: Closed when the call ends, even by an exception, for which Keras has no callback hook.
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


active_call = contextvars.ContextVar[KerasCall | None]("active_call", default=None)
#: The `CallbackList` whose `set_model` is running, in `fit` or in a custom loop.
active_callback_list = contextvars.ContextVar["CallbackList | None"](
    "active_callback_list", default=None
)


@contextlib.contextmanager
def start_call(
    method: Method, model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[KerasCall]:
    """Bind `args` and `kwargs` to `method`, and set `active_call` until the context exits."""
    _, *names = inspect.signature(method).bind(model, *args, **kwargs).arguments
    call = KerasCall(model, dict(zip(names, args), **kwargs))
    if hasattr(callbacks := call.arguments.get("callbacks"), "callbacks"):
        call.callback_list = callbacks
    with call.cleanup:
        call.cleanup.callback(active_call.reset, active_call.set(call))
        yield call


def get_call(model: Model) -> KerasCall | None:
    """Return the innermost running call if it belongs to `model`, or None."""
    call = active_call.get()
    return call if call and call.model is model else None


def record_callback_list(set_model: Method, callback_list: CallbackList, model: Model) -> None:
    """Run `set_model` with `active_callback_list` set, and store the list in the running call."""
    if (call := get_call(model)) and call.callback_list is None:
        call.callback_list = callback_list
    token = active_callback_list.set(callback_list)
    try:
        set_model(callback_list, model)
    finally:
        active_callback_list.reset(token)


def record_data_handler(
    initialize: Method, handler: DataHandler, *args: Any, **kwargs: Any
) -> None:
    """Store the first `handler` of the running call. A later one is for validation."""
    if (call := active_call.get()) and call.data_handler is None:
        call.data_handler = handler
    initialize(handler, *args, **kwargs)


def get_data_handler_class(keras: ModuleType) -> type:
    if hasattr(keras, "ops"):
        return importlib.import_module("keras.src.trainers.epoch_iterator").EpochIterator
    return importlib.import_module(f"{keras.__name__}.src.engine.data_adapter").DataHandler


def get_final_logs_method(keras: ModuleType) -> str:
    """Return the name of the method that computes the logs of an epoch or of an evaluation."""
    is_keras_3 = hasattr(keras, "ops")
    return "_get_metrics_result_or_logs" if is_keras_3 else "_validate_and_get_metrics_result"
