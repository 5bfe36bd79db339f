"""The base class of the callbacks that use the coordinator."""

from __future__ import annotations

from ..compat.keras_call import active_callback_list
from ..compat.keras_callbacks import PortableCallback
from ..compat.types import Model
from ..optimizers.fit_step import FitStep
from .coordinator import Coordinator
from .logs import Logs


class Callback(PortableCallback):
    """A callback that adds a `Coordinator` to its callback list.

    An override of `set_model` or `on_train_begin` must call the base method first.
    """

    step: FitStep
    #: Whether its hooks run collectives, so that every rank must have the callback.
    is_collective = True
    accepts_unwrapped_optimizer = False

    def set_model(self, model: Model) -> None:
        super().set_model(model)
        self.coordinator = coordinator = Coordinator.get_or_create(model)
        if coordinator:
            coordinator.accepts_unwrapped_optimizer |= self.accepts_unwrapped_optimizer
            if self.is_collective:
                coordinator.collective_callback_names.add(type(self).__name__)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.step = FitStep.get_or_create(self.model, self.params)

    def require_coordinator(self) -> Coordinator:
        """Return the coordinator, or raise if this callback is in no `CallbackList`."""
        if self.coordinator is None:
            raise ValueError(
                f"{type(self).__name__} must be in a CallbackList. Pass it to fit(callbacks=...), "
                "or in a custom loop to keras.callbacks.CallbackList(callbacks, model=model)."
            )
        return self.coordinator

    def move_to_end(self) -> None:
        """Move this callback to the end of its list. Call this from `set_model`.

        A callback that saves must run last, because the others may change the saved state.
        """
        if (callback_list := active_callback_list.get()) is not None:
            others = [callback for callback in callback_list.callbacks if callback is not self]
            callback_list.callbacks = [*others, self]
