"""Conversion between a model with its optimizers and the named arrays of a checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from ..compat.keras_models import get_seed_states
from ..compat.tensorflow import get_tf_variable, is_session_program, to_array
from ..compat.types import Model, Variable
from ..core.controller import StepController
from ..core.parameter import Parameter
from ..ops.control_flow import assign_variable
from ..ops.variable_keys import match_saved_keys
from .errors import CheckpointError
from .files import Arrays
from .index import Index

#: An object whose variables a checkpoint stores.
Trackable: TypeAlias = "Model | tf.Module | Variable"

#: Matches the prefix of a gradient that has not been applied. The name of its weight follows.
PENDING_GRADIENT_PATTERN = re.compile(r"optimizer/\d+/(?:sum|rows|indices|residual|loss)/")
OPTIMIZER_STATE_PATTERN = re.compile(r"optimizer/\d+/state/")
_VARIABLE_PATTERN = re.compile(r"weight/|seed/|optimizer/\d+/(?:state|anchor)/")
_MISMATCH_MESSAGE = "The checkpoint is for another model or optimizer"


class TrainingState:
    """The variables of `trackables` and `controllers`, and their pending gradients.

    Trainable weights and optimizer state are shared by all ranks, except for sharded slots. The
    rest is rank-local. Arrays are named by key in memory, and by position on disk. `saved_index`
    is the index of the checkpoint to load, if any.
    """

    def __init__(
        self,
        trackables: Sequence[Trackable],
        controllers: Sequence[StepController],
        saved_index: Index | None = None,
        include_seeds: bool = True,
    ) -> None:
        self._controllers = list(controllers)
        self._variables: dict[str, tf.Variable] = {}
        self._names_by_id: dict[int, str] = {}
        #: Maps the names on disk to the names in memory.
        self.keys: dict[str, str] = {}
        weights, trainable_weights, seeds = _collect_variables(trackables)
        self.weights = weights
        saved_names = saved_index["ranks"][0].get("keys", {}).values() if saved_index else ()
        saved_keys = [
            name.removeprefix("weight/") for name in saved_names if name.startswith("weight/")
        ]
        self._add_variables("weight/", match_saved_keys(weights, trackables, saved_keys).items())
        if include_seeds:  # keyed by position, as their names only reflect the creation order
            self._add_variables("seed/", enumerate(map(get_tf_variable, seeds)))
        weights_by_name = {
            self._names_by_id[id(get_tf_variable(weight))]: weight for weight in weights
        }
        trained_names = (saved_index or {}).get("trained", [])
        self._shared_names: set[str] = set()
        for index, controller in enumerate(controllers):
            controller.build()
            if all(parameter.is_local for parameter in controller.parameters):  # not built
                if len(controllers) == 1:
                    controller.build(trainable_weights)
                elif index < len(trained_names):
                    controller.build(
                        weights_by_name[name]
                        for name in trained_names[index]
                        if name in weights_by_name
                    )
                else:
                    raise ValueError(
                        f"optimizer[{index}] is not built, so its variables are unknown. With "
                        "several optimizers, call build(variables) on each first."
                    )
            outer_controller = controller.updater.outer_controller
            self._add_optimizer(index, controller, is_shared=not outer_controller)
            if outer_controller:
                global_parameters = [
                    (self._get_parameter_name(parameter), variable)
                    for parameter, variable in controller.updater.get_global_parameters().items()
                ]
                self._add_variables(f"optimizer/{index}/anchor/", global_parameters)
                self._add_optimizer(len(self._controllers), outer_controller, is_shared=False)
                self._controllers.append(outer_controller)

    def _add_variables(
        self, prefix: str, keyed_variables: Iterable[tuple[str | int, tf.Variable]]
    ) -> None:
        for position, (key, variable) in enumerate(keyed_variables):
            name = f"{prefix}{key}"
            self.keys[f"{prefix}{position}"] = self._names_by_id[id(variable)] = name
            self._variables[name] = variable

    def _add_optimizer(self, index: int, controller: StepController, is_shared: bool) -> None:
        parameters, updater = controller.parameters.assign_keys(), controller.updater
        for parameter in parameters:
            if id(parameter.storage) not in self._names_by_id:
                raise CheckpointError(
                    f"The optimizer trains {parameter.name}, which is not in the model. Pass as "
                    "`model` a list of all the models and variables that it trains."
                )
        # The optimizer numbers duplicate names in order of first use, which may differ by run.
        weight_names = {
            parameter.spec.key: self._get_parameter_name(parameter) for parameter in parameters
        }
        shared_state = updater.get_keyed_variables()
        keys = {}
        for key, variable in (shared_state | updater.get_keyed_variables(is_local=True)).items():
            weight_key, separator, slot_name = key.rpartition("/")
            keys[id(variable)] = weight_names.get(weight_key, weight_key) + separator + slot_name
        self._add_variables(
            f"optimizer/{index}/state/",
            [(keys[id(each)], each) for each in updater.get_variables() if id(each) in keys],
        )
        if is_shared:
            weights = [parameter.storage for parameter in parameters if not parameter.is_local]
            for variable in (*shared_state.values(), *weights):
                self._shared_names.add(self._names_by_id[id(variable)])

    def _get_parameter_name(self, parameter: Parameter) -> str:
        return self._names_by_id[id(parameter.storage)]

    def list_trained_weights(self) -> list[list[str]]:
        """Return, for each optimizer, the names of the weights that it trains."""
        return [
            list(map(self._get_parameter_name, controller.parameters))
            for controller in self._controllers
        ]

    def export_arrays(self, include_shared: bool) -> dict[str, np.ndarray]:
        """Return the state as arrays, keyed by their names on disk."""
        arrays = self._read_variables(include_shared) | self._read_controller_states()
        return rename_arrays(arrays, {name: disk_name for disk_name, name in self.keys.items()})

    def create_snapshot(self) -> dict[str, np.ndarray]:
        """Return a copy of the state, keyed by the names in memory, that training cannot change.

        TensorFlow copies variables on write. Gradient buffers are reduced in place, and so need an
        explicit copy.
        """
        copies = {name: array.copy() for name, array in self._read_controller_states().items()}
        return self._read_variables(include_shared=True) | copies

    def _read_variables(self, include_shared: bool) -> dict[str, np.ndarray]:
        return {
            name: to_array(variable.read_value())
            for name, variable in self._variables.items()
            if include_shared or name not in self._shared_names
        }

    def _read_controller_states(self) -> dict[str, np.ndarray]:
        return {
            f"optimizer/{index}/{name}": np.asarray(array)
            for index, controller in enumerate(self._controllers)
            for name, array in controller.get_state_dict(self._get_parameter_name).items()
        }

    def get_optimizer_state_names(self) -> set[str]:
        return set(filter(OPTIMIZER_STATE_PATTERN.match, self._variables))

    def filter_shared_arrays(self, arrays: Arrays) -> dict[str, np.ndarray]:
        return {name: array for name, array in arrays.items() if name in self._shared_names}

    def get_defaults_for_version_1(self) -> dict[str, np.ndarray]:
        """Return the optimizer state that Keras does not list, which format version 1 lacks."""
        return {
            self._names_by_id[id(variable)]: variable.numpy()
            for controller in self._controllers
            for variable in controller.updater.adapter.get_unlisted_state()
        }

    def validate_arrays(self, arrays: Arrays) -> None:
        """Raise `CheckpointError` if `arrays` are for another model or optimizer."""
        saved_names = set(filter(_VARIABLE_PATTERN.match, arrays))
        if unmatched_names := saved_names ^ self._variables.keys():
            name = max(unmatched_names)  # "weight/" sorts last, and is more informative than a slot
            location = "the checkpoint" if name in saved_names else "this run"
            raise CheckpointError(
                f"{_MISMATCH_MESSAGE}: {name} is only in {location}. Build the same model, with "
                "the same names and the same optimizer, before restoring."
            )
        for name, variable in self._variables.items():
            shape, dtype = arrays[name].shape, arrays[name].dtype.name
            if not variable.shape.is_compatible_with(shape) or variable.dtype.name != dtype:
                raise CheckpointError(
                    f"{_MISMATCH_MESSAGE}: the saved {name} is {dtype} {shape}, but "
                    f"{variable.name} is {variable.dtype.name} {variable.shape}. Build the same "
                    "model before restoring."
                )

    def load_arrays(self, arrays: Arrays) -> None:
        """Assign `arrays`, which are keyed by the names in memory."""
        for name, variable in self._variables.items():
            assign_variable(variable, arrays[name])
        for index, controller in enumerate(self._controllers):
            state_dict = filter_by_prefix(f"optimizer/{index}/", arrays)
            controller.load_state_dict(state_dict, self._get_parameter_name)


def require_eager_execution() -> None:
    if not tf.executing_eagerly():
        fix = "use tf.compat.v1.train.Saver" if is_session_program() else "call this outside it"
        raise ValueError(f"A checkpoint cannot be saved or restored inside a graph: {fix}.")


def _collect_variables(
    trackables: Sequence[Trackable],
) -> tuple[list[Variable], list[Variable], list[Variable]]:
    """Return the weights, the trainable weights and the random seed states of `trackables`."""
    weights, trainable_weights, seeds = [], [], []
    for trackable in trackables:
        if hasattr(trackable, "trainable_weights"):
            # Keras 2 also lists vocabularies, which the script recreates.
            weights += [weight for weight in trackable.weights if hasattr(weight, "assign")]
            trainable_weights += trackable.trainable_weights
            seeds += get_seed_states(trackable)
        else:
            variables = list(getattr(trackable, "variables", [trackable]))
            weights += variables
            trainable_weights += [variable for variable in variables if variable.trainable]
    return weights, trainable_weights, seeds


def rename_arrays(arrays: Arrays, new_names: Mapping[str, str]) -> dict[str, np.ndarray]:
    """Apply `new_names` to the keys of `arrays`, and to the weight names inside gradient keys."""

    def translate_name(name: str) -> str:
        start = match.end() if (match := PENDING_GRADIENT_PATTERN.match(name)) else 0
        return name[:start] + new_names.get(name[start:], name[start:])

    return {translate_name(name): np.asarray(array) for name, array in arrays.items()}


def filter_by_prefix(prefix: str, arrays: Arrays) -> dict[str, np.ndarray]:
    """Return the arrays whose names start with `prefix`, with that prefix removed."""
    return {
        name.removeprefix(prefix): array
        for name, array in arrays.items()
        if name.startswith(prefix)
    }
