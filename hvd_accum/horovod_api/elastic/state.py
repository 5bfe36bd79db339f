"""Training state that persists across restarts, and the decorator that restores it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from ...callbacks.process_group import ProcessGroup
from ...compat.patches import override_attributes
from ...compat.types import Model, Optimizer
from ...ops.objects import broadcast_object
from ...runtime import preemption
from .store import StateStore

_Result = TypeVar("_Result")


class State:
    """The base class of elastic states.

    A subclass implements `save`, `restore` and `sync`. The attributes that `save` assigns are
    pickled and written to disk.

    Args:
        bcast_object: Accepted for compatibility with Horovod, and ignored.
        get_rank: Accepted for compatibility with Horovod, and ignored.

    Example:
        ```python
        class StepState(hvd.elastic.State):
            step = 0

            def save(self):
                self.saved_step = self.step

            def restore(self):
                self.step = self.saved_step

            def sync(self):
                self.step = hvd.broadcast_object(self.step)

        StepState().commit()
        ```
    """

    #: The models and distributed optimizers that are saved as a checkpoint instead of pickled.
    _checkpointed_objects: tuple[Sequence[Model], Sequence[Optimizer]] = (), ()

    def __init__(self, bcast_object: object = None, get_rank: object = None) -> None:
        self._reset_callbacks: list[Callable[[], object]] = []
        self._store = StateStore(*self._checkpointed_objects)
        self._group = ProcessGroup.from_controllers(
            [optimizer._hvd_controller for optimizer in self._checkpointed_objects[1]]
        )
        self._saved_attribute_names: set[str] = set()
        self._is_running = self._is_resuming = False
        #: The number of ranks that wrote the state which this run has loaded, or 0.
        self._saved_rank_count = 0
        #: Returns the progress of `fit` to write with the state. `CommitStateCallback` sets it.
        self._export_fit_progress: Callable[[], object] = lambda: vars(self).get("_fit_progress")

    def save(self) -> None:
        """Copy the current values to memory."""
        raise NotImplementedError

    def restore(self) -> None:
        """Restore the values that `save` last copied."""
        raise NotImplementedError

    def sync(self) -> None:
        """Broadcast the first rank's state to the other ranks. Collective."""
        raise NotImplementedError

    def reset(self) -> None:
        """Handle a restart, before the reset callbacks run. By default, do nothing."""

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Register `callbacks`, which are called without arguments after each restart."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        """Call `reset`, then the reset callbacks."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def on_hosts_updated(self, timestamp: object, update_res: object) -> None:
        """Make the next commit save and exit, so that the launcher restarts the job."""
        preemption.is_signal_received = True

    def commit(self) -> None:
        """Call `save`, write to disk if a write is due, and check for host updates. Collective."""
        self._save_and_track_attributes()
        if self._is_running and self._group.allreduce_any("a commit", self._store.is_write_due):
            self._write_to_disk()

    def check_host_updates(self) -> None:
        """Save and exit if the hosts have changed or the job is preempted. Collective."""
        if self._is_running and self._group.allreduce_any("a commit"):
            self._save_and_track_attributes()
            self._write_to_disk()

    def _save_and_track_attributes(self) -> None:
        """Call `save`, and record the attributes that it assigns, which are written to disk."""
        previous = dict(vars(self))
        self.save()
        self._saved_attribute_names |= {
            name for name, value in vars(self).items() if value is not previous.get(name)
        }

    def _export_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved_attribute_names}

    def _write_to_disk(self) -> None:
        self._store.write_values(
            self._export_values() | {"_fit_progress": self._export_fit_progress()}
        )
        if preemption.is_confirmed:
            raise SystemExit(preemption.EXIT_STATUS)

    def _load_values(self, values: dict[str, Any]) -> None:
        vars(self).update(values)
        self.restore()


class ObjectState(State):
    """An elastic state of picklable Python values.

    Args:
        bcast_object: Accepted for compatibility with Horovod, and ignored.
        get_rank: Accepted for compatibility with Horovod, and ignored.
        **kwargs: Picklable values. Each becomes an attribute and part of the state.

    Example:
        ```python
        state = hvd.elastic.ObjectState(step=0)
        state.step += 1
        state.commit()
        ```
    """

    if TYPE_CHECKING:  # the attributes are defined by `kwargs`

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: object) -> None: ...

    def __init__(self, bcast_object: object = None, get_rank: object = None, **kwargs: Any) -> None:
        super().__init__()
        self._saved_state = kwargs
        vars(self).update(kwargs)

    def save(self) -> None:
        self._saved_state = {name: getattr(self, name) for name in self._saved_state}

    def restore(self) -> None:
        vars(self).update(self._saved_state)

    def sync(self) -> None:
        ObjectState.save(self)
        group = self._group
        self._saved_state = broadcast_object(
            self._saved_state,
            group.ranks[0],
            name="an elastic state",
            process_set=group.process_set,
        )
        ObjectState.restore(self)

    def _export_values(self) -> dict[str, Any]:
        """Return each attribute under its name, so that a pickling error can identify it."""
        private_values = {
            name: value
            for name, value in super()._export_values().items()
            if name != "_saved_state"
        }
        return private_values | self._saved_state | {"_names": list(self._saved_state)}

    def _load_values(self, values: dict[str, Any]) -> None:
        self._saved_state |= {name: values.pop(name) for name in values.pop("_names")}
        super()._load_values(values)


def run(func: Callable[..., _Result]) -> Callable[..., _Result]:
    """Decorate a training function so that it resumes from its saved state after a restart.

    After a restart, the state is loaded and its reset callbacks run. The ranks then synchronize the
    state and call `func`.

    Args:
        func: A function whose first argument is a `State`.

    Returns:
        A function with the same arguments and result. Call it on all ranks.

    Example:
        ```python
        @hvd.elastic.run
        def train(state):
            while state.step < 3:
                state.step += 1
                state.commit()

        train(hvd.elastic.ObjectState(step=0))
        ```
    """

    @functools.wraps(func)
    def run_with_state(state: State, *args: Any, **kwargs: Any) -> _Result:
        if not isinstance(state, State):
            raise TypeError(
                f"state, the first argument, must be an hvd.elastic state; got {state!r}."
            )
        if (values := state._store.load_saved_state()) is not None:
            state._saved_rank_count = state._store.saved_rank_count
            state._load_values(values)
            state.on_reset()
        with override_attributes(state, _is_resuming=values is not None):
            state.sync()
        with override_attributes(state, _is_running=True), preemption.handle_sigterm():
            result = func(state, *args, **kwargs)
            vars(state).pop("_fit_progress", None)
            # Save the final state, so that a later failure of the script does not repeat training.
            state._save_and_track_attributes()
            state._group.allreduce_any("the end of training")
            state._write_to_disk()
        return result

    return run_with_state
