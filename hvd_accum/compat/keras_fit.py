"""Access to the private state of a running `fit` in Keras 2 and 3, for resuming it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from .datasets import get_shuffle_seeds
from .keras_call import KerasCall, get_call
from .keras_models import drop_batches, get_steps_per_execution, is_keras_3
from .tensorflow import Nest
from .types import KerasCallback, Model

if TYPE_CHECKING:
    import keras

#: The attributes that each builtin callback updates during training.
_CALLBACK_STATE = {
    "ModelCheckpoint": ("best", "_batches_seen_since_last_saving"),
    "EarlyStopping": ("best", "wait", "stopped_epoch", "best_epoch", "best_weights"),
    "ReduceLROnPlateau": ("best", "wait", "cooldown_counter"),
    "SwapEMAWeights": ("_ema_weights_in_model",),
    "History": ("epoch", "history"),
    "CSVLogger": ("keys",),
}


def get_callback_state_fields(callback: KerasCallback) -> tuple[str, tuple[str, ...]]:
    """Return the name of the builtin class of `callback`, and the attributes with its state."""
    bases = (c for c in type(callback).__mro__ if c.__module__.startswith(("keras.", "tf_keras.")))
    class_name = next((c.__name__ for c in bases if c.__name__ in _CALLBACK_STATE), "")
    return class_name, _CALLBACK_STATE.get(class_name, ())


def delay_batch_saves(callback: KerasCallback, batch_count: int) -> None:
    """Delay the next save of a `ModelCheckpoint` with an integer `save_freq` by `batch_count`."""
    class_name, _ = get_callback_state_fields(callback)
    if class_name == "ModelCheckpoint" and callback.save_freq != "epoch":
        callback._batches_seen_since_last_saving -= batch_count


def get_running_fit(model: Model) -> FitAdapter:
    """Return an adapter for the running `fit` of `model`.

    Keras passes a callback neither the data nor the other callbacks.
    """
    call = get_call(model)
    if call is None or call.data_handler is None:
        raise ValueError(
            "BackupAndRestore requires a running model.fit call. In a custom training loop, use "
            "hvd.save_checkpoint and hvd.restore_checkpoint."
        )
    return (_Keras3FitAdapter if is_keras_3(model) else _Keras2FitAdapter)(call)


class FitAdapter:
    """One interface to the data and the callbacks of a running `fit`, for Keras 2 and 3."""

    dataset: tf.data.Dataset
    #: Whether each epoch continues the previous epoch's iterator, instead of creating a new one.
    reuses_iterator: bool
    #: An instance of one of Keras's private `DataAdapter` classes.
    _data_adapter: Any

    def __init__(self, call: KerasCall) -> None:
        self.callbacks: list[KerasCallback] = call.callback_list.callbacks
        self.arguments, self.cleanup = call.arguments, call.cleanup
        self._model, self._data_handler = call.model, call.data_handler
        self.epochs = range(self.arguments.get("initial_epoch", 0), self.arguments.get("epochs", 1))
        self._epochs = self.epochs

    @property
    def has_arrays(self) -> bool:
        return hasattr(self._data_adapter, "_partial_batch_size")

    @property
    def sequence(self) -> keras.utils.Sequence | None:
        """The `PyDataset` or `Sequence` that was passed to `fit`, or None."""
        attributes = vars(self._data_adapter)
        return attributes.get("py_dataset", attributes.get("_keras_sequence"))

    def replay_to_epoch(self, epoch: int, reads_data: bool) -> None:
        """Start `fit` at `epoch`, and replay the earlier epochs to reproduce its data order.

        Their batches are read only if `reads_data` is true.
        """
        raise NotImplementedError

    def seek_to_epoch(self, epoch: int) -> None:
        """Start `fit` at `epoch` without a replay, for data that tracks its position itself."""
        raise NotImplementedError

    def shorten_epoch(self, step_count: int) -> int:
        """Limit the next epoch to its last `step_count` steps.

        Return the number of surplus batches that Keras will still request.
        """
        raise NotImplementedError

    def clear_initial_epoch(self) -> None:
        """Clear the resumed epoch, so that the next `fit` starts at its `initial_epoch`."""

    def get_continued_iterator(
        self, last_iterator: tf.data.Iterator | None, next_epoch: int
    ) -> tf.data.Iterator | None:
        """Return `last_iterator` if `next_epoch` continues its pass over the data, or None."""
        raise NotImplementedError

    def get_steps_per_execution(self) -> int:
        return get_steps_per_execution(self._model)

    def _advance_shuffle_seeds(self, iterator: tf.data.Iterator) -> None:
        """Read one batch, since a shuffle advances to its next order only on the first read."""
        if not self.reuses_iterator and get_shuffle_seeds(self.dataset):
            next(iterator, None)

    def trace_step(self, step: Callable[[Nest], object]) -> None:
        """Make `step` create its variables, without consuming a batch."""
        spec = self.dataset.element_spec
        if self._model.run_eagerly and all(map(_has_static_example_shape, tf.nest.flatten(spec))):
            step(tf.nest.map_structure(_make_zeros, spec))
        else:
            tf.function(step).get_concrete_function(spec)


def _has_static_example_shape(spec: tf.TypeSpec) -> bool:
    return isinstance(spec, tf.TensorSpec) and spec.shape[1:].is_fully_defined()


def _make_zeros(spec: tf.TensorSpec) -> tf.Tensor:
    return tf.zeros([size or 1 for size in spec.shape], spec.dtype)


class _Keras3FitAdapter(FitAdapter):
    def __init__(self, call: KerasCall) -> None:
        super().__init__(call)
        handler = call.data_handler
        self._data_adapter, self.dataset = handler.data_adapter, handler._distributed_dataset
        self.reuses_iterator = handler.steps_per_epoch is not None

    def replay_to_epoch(self, epoch: int, reads_data: bool) -> None:
        handler = self._data_handler
        for _ in range(self._epochs.start, epoch) if epoch in self._epochs else ():
            with handler.catch_stop_iteration():
                for first_step, *_, iterator in handler:
                    if reads_data:
                        drop_batches(self._model, iterator)
                    elif first_step == 0:
                        self._advance_shuffle_seeds(iterator)
                    if not handler.num_batches:  # the loop would end only on exhausted data
                        self._data_adapter.on_epoch_end()
                        break
        self.seek_to_epoch(epoch)

    def seek_to_epoch(self, epoch: int) -> None:
        self._model._initial_epoch = epoch

    def shorten_epoch(self, step_count: int) -> int:
        steps_per_call = self.get_steps_per_execution()
        call_count = math.ceil((self._data_handler.num_batches or 0) / steps_per_call)
        return steps_per_call * (call_count - math.ceil(step_count / steps_per_call))

    def clear_initial_epoch(self) -> None:
        self._model._initial_epoch = None

    def get_continued_iterator(
        self, last_iterator: tf.data.Iterator | None, next_epoch: int
    ) -> tf.data.Iterator | None:
        if self.reuses_iterator and self._data_handler._current_iterator is last_iterator:
            return last_iterator
        return None


class _Keras2FitAdapter(FitAdapter):
    def __init__(self, call: KerasCall) -> None:
        super().__init__(call)
        handler = call.data_handler
        self._data_adapter, self.dataset = handler._adapter, handler._dataset
        self.reuses_iterator = not handler._adapter.should_recreate_iterator()

    def replay_to_epoch(self, epoch: int, reads_data: bool) -> None:
        handler, enumerate_all_epochs = self._data_handler, self._data_handler.enumerate_epochs

        def enumerate_remaining_epochs() -> Iterator[tuple[int, tf.data.Iterator]]:
            handler._initial_epoch = self._epochs.start if epoch in self._epochs else epoch
            for index, iterator in enumerate_all_epochs():
                if index >= epoch:
                    yield index, iterator
                elif reads_data:
                    with handler.catch_stop_iteration():
                        for _ in handler.steps():
                            drop_batches(self._model, iterator)
                else:
                    self._advance_shuffle_seeds(iterator)

        handler.enumerate_epochs = enumerate_remaining_epochs

    def seek_to_epoch(self, epoch: int) -> None:
        self._epochs = range(epoch, max(epoch + 1, self._epochs.stop))
        self.replay_to_epoch(epoch, reads_data=False)

    def shorten_epoch(self, step_count: int) -> int:
        # Keras 2 requires at least one step per epoch.
        self._data_handler._initial_step = self._data_handler.inferred_steps - max(step_count, 1)
        return 0 if step_count else 1

    def get_continued_iterator(
        self, last_iterator: tf.data.Iterator | None, next_epoch: int
    ) -> tf.data.Iterator | None:
        if self.has_arrays:  # one iterator makes all the passes
            batch_count = (next_epoch - self._epochs.start) * self._data_handler.inferred_steps
            return last_iterator if batch_count % self._data_adapter.get_size() else None
        return last_iterator if self.reuses_iterator else None
