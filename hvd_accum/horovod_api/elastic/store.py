"""Writing an elastic state to disk at a limited rate, and loading it after a restart."""

from __future__ import annotations

import itertools
import pickle
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import runtime
from ...checkpoint import saving as checkpoint
from ...checkpoint.index import find_index
from ...compat.tensorflow import eager_mode, get_tf_variable, is_session_program
from ...compat.types import Model, Optimizer, Variable
from ...core.status import GlobalBatch, log_resume
from ...diagnostics.log import logger
from ...ops.collectives import get_ranks
from ...optimizers.factory import live_optimizers
from ...runtime import context, preemption
from .directories import StateLocation

#: The largest fraction of the run time that commits may spend writing to disk.
_MAX_WRITE_TIME_FRACTION = 0.02

_serial_numbers = itertools.count()


class StateStore:
    """The on-disk storage of one elastic state.

    `optimizers` are distributed optimizers. If there are none, `models` is empty too.
    """

    def __init__(self, models: Sequence[Model], optimizers: Sequence[Optimizer]) -> None:
        self._checkpointed_objects = list(models), list(optimizers)
        self._location = StateLocation(next(_serial_numbers))
        self._directory = self._location.directory
        self._next_write_time = 0.0
        self._is_loaded = False
        #: Variables given without an optimizer. Its pending micro-steps are saved with them.
        self.variables: Sequence[Variable] = ()
        #: The number of ranks that wrote the state that `load_saved_state` loaded.
        self.saved_rank_count = 0

    @property
    def is_write_due(self) -> bool:
        return time.monotonic() >= self._next_write_time

    def write_values(self, values: dict[str, object]) -> None:
        """Write the pickled `values` and a checkpoint of the models and optimizers. Collective."""
        start_time, pickled = time.monotonic(), {}
        for name, value in values.items():
            try:
                pickled[name] = np.frombuffer(pickle.dumps(value), np.uint8)
            except Exception as error:
                raise TypeError(
                    f"The elastic state's attribute {name} cannot be pickled: {error}. Assign it a "
                    "picklable value, or keep it outside the state."
                ) from error
        trained_indices = self._find_trained_variables()
        models, optimizers = self._get_checkpointed_objects(trained_indices)
        with eager_mode():
            checkpoint.save_state(
                self._directory,
                models,
                optimizers,
                lambda: {"values": pickled, "trained": trained_indices},
            )
        unsaved_controllers = (
            optimizer._hvd_controller
            for optimizer in live_optimizers.values()
            if all(optimizer is not saved for saved in optimizers)
        )
        if preemption.is_confirmed and any(c.get_pending_count() for c in unsaved_controllers):
            logger.warning(
                "An optimizer has pending micro-steps that this elastic state does not save. Pass "
                "all its variables to the state or, in a Session program, commit only after an "
                "update."
            )
        self._next_write_time = (
            start_time + (time.monotonic() - start_time) / _MAX_WRITE_TIME_FRACTION
        )

    def _find_trained_variables(self) -> dict[str, list[int]]:
        """Return the indices into `self.variables` of each optimizer's variables.

        The keys are serial numbers. An optimizer that also trains other variables is omitted.
        """
        if is_session_program():
            return {}
        indices = {
            id(get_tf_variable(variable)): index for index, variable in enumerate(self.variables)
        }
        trained_indices = {}
        for serial_number, optimizer in live_optimizers.items():
            controller = optimizer._hvd_controller
            ids = [id(parameter.storage) for parameter in controller.parameters]
            is_global = runtime.get_engine().size == len(get_ranks(controller.options.process_set))
            if ids and is_global and indices.keys() >= set(ids):
                trained_indices[str(serial_number)] = [indices[variable_id] for variable_id in ids]
        return trained_indices

    def _get_checkpointed_objects(
        self, trained_indices: dict[str, list[int]]
    ) -> tuple[list[Model | Variable], list[Optimizer]]:
        if not trained_indices:
            return self._checkpointed_objects
        indices = sorted(set().union(*trained_indices.values()))
        optimizers = [live_optimizers[int(serial_number)] for serial_number in trained_indices]
        return [self.variables[index] for index in indices], optimizers

    def _prepare_directory(self) -> dict[str, list[int]]:
        """Create the directory, and return the `trained_indices` of the last write, if any."""
        self._location.prepare_directory()
        index = find_index(self._directory)
        return index["ranks"][0]["progress"].get("trained", {}) if index else {}

    def _build_optimizers(self, trained_indices: dict[str, list[int]]) -> bool:
        """Build the optimizers in `trained_indices`, and return whether all exist in this run."""
        index_count = max(map(max, trained_indices.values()), default=-1) + 1
        if index_count > len(self.variables) or any(
            int(serial_number) not in live_optimizers for serial_number in trained_indices
        ):
            logger.warning(
                "The elastic state holds the pending micro-steps of an optimizer that does not "
                "exist yet, so they are lost. Create it before calling the elastic function."
            )
            return False
        for serial_number, indices in trained_indices.items():
            live_optimizers[int(serial_number)].build([self.variables[index] for index in indices])
        return True

    def load_saved_state(self) -> dict[str, Any] | None:
        """Return the values that a previous run saved, and restore its checkpoint. Collective.

        Return None if there is no saved state, and on every call after the first.
        """
        if self._is_loaded:
            return None
        self._is_loaded, optimizers = True, self._checkpointed_objects[1]
        with eager_mode():
            trained_indices = checkpoint.run_on_first_rank(
                self._directory, optimizers, self._prepare_directory
            )
            checkpoint.lock_directory(self._directory, optimizers)
            objects = self._get_checkpointed_objects(
                trained_indices if self._build_optimizers(trained_indices) else {}
            )
            saved = checkpoint.restore_state(self._directory, *objects)
            if not checkpoint.get_checkpoint_engine(optimizers).rank:
                context.register_success_callback(self._delete_unless_preempted)
        if saved is None:
            return None
        self.saved_rank_count = saved.size
        values = {name: pickle.loads(data.data) for name, data in saved.progress["values"].items()}
        counters = [f"state.{name}={values[name]}" for name in ("epoch", "batch") if name in values]
        position = ", ".join(counters) or "the last commit"
        if optimizers:
            checkpoint.log_restore(saved, self._directory, optimizers, position)
        else:
            global_batches = GlobalBatch(saved.size, 1, 0), GlobalBatch(runtime.size(), 1, 0)
            log_resume(f"from {self._directory} at {position}", *global_batches, None)
        return values

    def _delete_unless_preempted(self) -> None:
        if not preemption.is_confirmed:
            self._location.delete_directory()
