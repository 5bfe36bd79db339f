"""The adapters for Keras 2's current optimizers and for those in `optimizers.legacy`."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from ..tensorflow import get_tf_variable, untracked_init_scope
from ..types import Optimizer, Variable
from .adapter import (
    GradientPairs,
    GradientTransform,
    OptimizerAdapter,
    find_keras_base,
    get_slots_by_index,
    get_slots_by_name,
    propagate_overflow,
)


class Keras2Adapter(OptimizerAdapter):
    _schedule_method_name = "_compute_current_learning_rate"

    def __init__(self, optimizer: Optimizer) -> None:
        is_loss_scaler = find_keras_base(optimizer, "BaseLossScaleOptimizer")
        super().__init__(optimizer, optimizer.inner_optimizer if is_loss_scaler else optimizer)

    def build(self, variables: Sequence[Variable]) -> Sequence[Variable]:
        if variables and not getattr(self.inner_optimizer, "_built", False):
            with tf.name_scope(self.inner_optimizer.name or "optimizer"), untracked_init_scope():
                self.inner_optimizer.build(list(variables))
        return ()

    def transform_gradients(
        self, transform: GradientTransform, pairs: GradientPairs
    ) -> GradientPairs:
        result = super().transform_gradients(transform, pairs)
        return propagate_overflow(pairs, result) if self.scales_loss else result

    def get_state_variables(self) -> list[tf.Variable]:
        variables = [*self.inner_optimizer.variables(), *self._list_hyperparameters()]
        if self.scales_loss and self.optimizer.dynamic:
            variables += [
                self.optimizer._loss_scale.current_loss_scale,
                self.optimizer.dynamic_counter,
            ]
        return [
            get_tf_variable(variable) for variable in variables if isinstance(variable, tf.Variable)
        ]

    def get_slots(self, variables: Sequence[Variable]) -> list[list[tf.Variable]]:
        return get_slots_by_index(
            self.inner_optimizer, getattr(self.inner_optimizer, "_index_dict", {}), variables
        )

    def _list_hyperparameters(self) -> list[tf.Variable]:
        return [self.inner_optimizer._learning_rate]

    def can_compile(self, variables: Sequence[Variable], is_sparse: bool) -> bool:
        # The sparse update has data-dependent shapes, and the legacy kernels are already fused.
        if type(self) is not Keras2Adapter or is_sparse:
            return False
        # Without a GPU, Keras 2 sets `jit_compile` to False, whatever the user passed.
        is_enabled = self.inner_optimizer.jit_compile or not tf.config.list_physical_devices("GPU")
        return is_enabled and self._uses_only_builtin_classes(variables)


class Keras2LegacyAdapter(Keras2Adapter):
    _schedule_method_name = "_decayed_lr"

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._built_variable_ids: set[int] = set()

    def build(self, variables: Sequence[Variable]) -> Sequence[Variable]:
        if not self._built_variable_ids.issuperset(map(id, variables)):
            with tf.name_scope(self.inner_optimizer._name), untracked_init_scope():
                self.inner_optimizer._create_all_weights(list(variables))
            self._built_variable_ids.update(map(id, variables))
        return ()

    def get_iterations(self) -> tf.Variable | None:
        if self.inner_optimizer._iterations is None:
            with untracked_init_scope():
                return self.inner_optimizer.iterations  # created on first access
        return self.inner_optimizer._iterations

    def get_slots(self, variables: Sequence[Variable]) -> list[list[tf.Variable]]:
        return get_slots_by_name(self.inner_optimizer, variables)

    def _get_learning_rate(self) -> object:
        return self.inner_optimizer._hyper.get("learning_rate")

    def _list_hyperparameters(self) -> list[tf.Variable]:
        return [value for _, value in sorted(self.inner_optimizer._hyper.items())]
