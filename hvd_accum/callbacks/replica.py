"""This rank's copy of the model, and the collectives that synchronize it with the other ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf

from ..compat import keras_callbacks as internals
from ..compat.keras_models import list_layers
from ..compat.optimizers import create_adapter
from ..compat.tensorflow import get_tf_variable
from ..compat.types import Model, Optimizer, Variable
from ..ops import consistency, transfers
from ..ops.allreduce import ReduceOp, allreduce_tensors
from ..ops.variable_keys import get_variables_by_key, is_rank_local
from ..optimizers.fit_step import FitStep
from ..optimizers.mixins import is_distributed
from .adapted_layers import require_equal_adapted_state
from .process_group import ProcessGroup

_OPTIMIZER_BASE_NAMES = {"BaseOptimizer", "_BaseOptimizer", "OptimizerV2"}


class Replica:
    def __init__(
        self, model: Model, step: FitStep, group: ProcessGroup, local_variables: Sequence[Variable]
    ) -> None:
        self._model = model
        self._step = step
        self.group = group
        self._local_variables = local_variables

    def get_shared_weights(
        self, weights: Iterable[Variable] | None = None
    ) -> dict[str, tf.Variable]:
        """Return those of `weights` that are replicated, by key. The default is all weights."""
        local_ids = _get_variable_ids(
            [*self._local_variables, *internals.get_metric_and_rnn_variables(self._model)]
        )
        local_ids |= {
            id(parameter.storage)
            for controller in self._step.get_controllers()
            for parameter in controller.parameters
            if parameter.is_local
        }
        variables = get_variables_by_key(
            filter(_is_variable, self._model.weights if weights is None else weights)
        )
        local_ids |= {id(variable) for variable in variables.values() if is_rank_local(variable)}
        return {
            key: variable
            for key, variable in variables.items()
            if id(variable) not in local_ids and variable.dtype != tf.string
        }

    def get_shared_variables(self) -> dict[str, tf.Variable]:
        return self.get_shared_weights() | self.get_optimizer_variables()

    def get_optimizer_variables(self) -> dict[str, tf.Variable]:
        """Return the optimizers' replicated slots, counters and learning rates, by key."""
        states = [
            controller.updater.get_keyed_variables() for controller in self._step.get_controllers()
        ]
        if not states:
            for optimizer in self.find_unwrapped_optimizers().values():
                variables = create_adapter(optimizer).get_state_variables()
                if self._local_variables:  # their slots cannot be identified, so share only scalars
                    variables = [variable for variable in variables if not variable.shape.rank]
                states.append({str(index): variable for index, variable in enumerate(variables)})
        return {
            f"optimizer {index}/{key}": variable
            for index, state in enumerate(states)
            for key, variable in state.items()
        }

    def find_unwrapped_optimizers(self) -> dict[str, Optimizer]:
        """Return the model's Keras optimizers that are not distributed, by attribute name."""
        attributes = {
            name: value
            for name, value in vars(self._model).items()
            if not name.startswith("_self_")
        }
        for name, value in list(attributes.items()):
            if isinstance(value, list | tuple | dict):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                attributes |= {f"{name}[{key!r}]": item for key, item in items}
        return {
            name: value
            for name, value in attributes.items()
            if _OPTIMIZER_BASE_NAMES & set(internals.get_keras_base_names(value))
            and not is_distributed(value)
        }

    def build_from_peer_config(self) -> None:
        """Build an unbuilt model from the build config of another rank. Collective.

        A model that infers its shapes from the first batch is never built by an empty shard.
        """
        model = self._model
        configs = self.group.allgather(
            model.built and model.get_build_config(), "the input's shape"
        )
        if not model.built and (config := next(filter(None, configs), None)):
            model.build_from_config(config)

    def find_mismatched_variables(
        self, variables: Mapping[str, tf.Variable]
    ) -> dict[str, tf.Variable]:
        """Return those of `variables` whose values differ between ranks. Collective."""
        if self.group.is_single_rank:
            return {}
        keys = consistency.find_mismatched_keys(variables, self.group.process_set)
        if not keys:
            return {}
        missing_by_rank = self.group.allgather([k for k in keys if k not in variables], "variables")
        for rank, missing_keys in zip(self.group.ranks, missing_by_rank):
            if missing_keys:
                raise ValueError(
                    f"Rank {rank} lacks the variable {missing_keys[0]!r}, which another rank has. "
                    "Build the same model and optimizers on every rank before fit, with the same "
                    "names."
                )
        return {key: variables[key] for key in keys}

    def broadcast_variables(self, root_rank: int, variables: Mapping[str, tf.Variable]) -> bool:
        """Broadcast those of `variables` that differ, and return whether any did. Collective."""
        if not (changed := self.find_mismatched_variables(variables)):
            return False
        transfers.copy_variables_from_root(root_rank, changed, self.group.process_set)
        # Normalization caches its weights as constants, which its traced functions capture.
        changed_ids = _get_variable_ids(changed.values())
        stale_layers = [
            layer
            for layer in list_layers(self._model)
            if hasattr(layer, "adapt") and changed_ids & _get_variable_ids(layer.weights)
        ]
        for layer in stale_layers:
            if hasattr(layer, "finalize_state"):
                layer.finalize_state()
        if stale_layers:
            self._model.make_test_function(force=True)
            self._model.make_predict_function(force=True)
        return True

    def synchronize_adapted_layers(self, root_rank: int) -> None:
        """Broadcast adapted layers' weights, and raise if their other state differs. Collective.

        Call this before any tracing, because a trace captures that state as constants.
        """
        layers = [layer for layer in list_layers(self._model) if hasattr(layer, "adapt")]
        weights = self.get_shared_weights([weight for layer in layers for weight in layer.weights])
        self.broadcast_variables(
            root_rank,
            {key: weight for key, weight in weights.items() if weight.shape.is_fully_defined()},
        )
        require_equal_adapted_state(layers, self.group)

    def broadcast_model(self) -> None:
        """Copy the first rank's model to all ranks, for `evaluate` or `predict`. Collective."""
        root_rank = self.group.ranks[0]
        self.synchronize_adapted_layers(root_rank)
        weights = self.get_shared_weights(None if self._model.built else ())
        self.broadcast_variables(root_rank, weights)

    def average_statistics(self, includes_this_rank: bool = True) -> None:
        """Average the moving statistics of normalization layers over the ranks. Collective.

        Other non-trainable state, such as a queue, is excluded, because its mean is meaningless.
        """
        statistics = internals.list_normalization_statistics(self._model)
        mismatched = self.find_mismatched_variables(self.get_shared_weights(statistics))
        variables = [variable for variable in mismatched.values() if variable.dtype.is_floating]
        if variables:
            addends = [tf.cast(value, tf.float64) for value in (1, *variables)]
            rank_count, *sums = allreduce_tensors(
                addends if includes_this_rank else list(map(tf.zeros_like, addends)),
                ReduceOp.Sum,
                name="statistics",
                process_set=self.group.process_set,
            )
            for variable, total in zip(variables, sums):
                variable.assign(tf.cast(total / rank_count, variable.dtype))


def _is_variable(weight: object) -> bool:
    return hasattr(weight, "assign")  # Keras 2 lists vocabularies among the weights


def _get_variable_ids(variables: Iterable[Variable]) -> set[int]:
    return {id(get_tf_variable(variable)) for variable in filter(_is_variable, variables)}
