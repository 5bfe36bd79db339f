"""The adapter for the optimizers of `tf.compat.v1.train`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from ..tensorflow import Nest, untracked_init_scope
from ..types import Optimizer, Variable
from .adapter import (
    GradientPairs,
    OptimizerAdapter,
    UndoFunction,
    get_slots_by_name,
)


class V1Adapter(OptimizerAdapter):
    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer, optimizer)
        self.scales_loss = hasattr(optimizer, "_loss_scale")
        self._state: dict[int, tf.Variable] = {}

    def build(self, variables: Sequence[Variable]) -> Sequence[Variable]:
        if variables:
            with untracked_init_scope():
                self.optimizer._create_slots(list(variables))
            self.get_state_variables()
        return ()

    def apply_gradients(
        self, pairs: GradientPairs, arguments: Mapping[str, Any], undo: UndoFunction | None
    ) -> Nest:
        # This op is inside a conditional, so it must not enter the TRAIN_OP collection.
        train_ops = tf.compat.v1.get_collection_ref(tf.compat.v1.GraphKeys.TRAIN_OP)
        previous_ops = list(train_ops)
        update_op = super().apply_gradients(pairs, arguments, undo)
        train_ops[:] = previous_ops
        return update_op

    def get_iterations(self) -> tf.Variable | None:
        return None

    def _get_learning_rate(self) -> object:
        return None

    def get_state_variables(self) -> list[tf.Variable]:
        # `variables()` lists only those of the default graph, which is thread-local.
        with tf.init_scope():
            self._state |= {id(variable): variable for variable in self.optimizer.variables()}
        return sorted(self._state.values(), key=lambda variable: variable.name)

    def get_slots(self, variables: Sequence[Variable]) -> list[list[tf.Variable]]:
        return get_slots_by_name(getattr(self.optimizer, "_optimizer", self.optimizer), variables)
