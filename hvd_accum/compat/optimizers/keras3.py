"""The adapter for Keras 3's optimizers."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from ..patches import override_attributes
from ..tensorflow import Nest, get_tf_variable, untracked_init_scope
from ..types import Optimizer, Variable
from .adapter import (
    GradientPairs,
    GradientTransform,
    OptimizerAdapter,
    UndoFunction,
    find_keras_base,
    get_slots_by_index,
    propagate_overflow,
    scale_gradient,
)

_BIND_SCALE_ATTRIBUTE = "_hvd_bind_scale"


class Keras3Adapter(OptimizerAdapter):
    _schedule_method_name = "_get_current_learning_rate"

    def __init__(self, optimizer: Optimizer) -> None:
        is_loss_scaler = find_keras_base(optimizer, "LossScaleOptimizer")
        super().__init__(optimizer, optimizer.inner_optimizer if is_loss_scaler else optimizer)
        self._keras = sys.modules["keras"]
        if self._keras.backend.backend() != "tensorflow":
            raise ValueError(
                f"Keras is using its {self._keras.backend.backend()} backend, but hvd_accum "
                "requires TensorFlow. Set KERAS_BACKEND=tensorflow."
            )
        if self.inner_optimizer.gradient_accumulation_steps:
            raise ValueError(
                "optimizer has gradient_accumulation_steps="
                f"{self.inner_optimizer.gradient_accumulation_steps}, which would multiply the "
                "window length. Remove it, and pass that number as aggregation_frequency."
            )

    def prepare_loss_scale(self) -> None:
        """Make an unbuilt loss scaler multiply by a variable that later stores `dynamic_scale`.

        Keras uses the constant `initial_scale` until the build, and relies on `tf.function` to
        retrace after it. The slots are created outside the trace, so there is no retrace.
        """
        scaler = self.optimizer
        if not self.scales_loss or scaler.built or "scale_loss" in vars(scaler):
            return
        with untracked_init_scope():
            scale = tf.Variable(float(scaler.initial_scale), trainable=False, name="dynamic_scale")

        def scale_loss(loss: tf.Tensor) -> tf.Tensor:
            return self._keras.ops.multiply(loss, scaler.dynamic_scale if scaler.built else scale)

        def bind_scale() -> None:
            scale.assign(scaler.dynamic_scale)
            scaler.dynamic_scale._value = scale
            del vars(scaler)["scale_loss"], vars(scaler)[_BIND_SCALE_ATTRIBUTE]

        vars(scaler).update({"scale_loss": scale_loss, _BIND_SCALE_ATTRIBUTE: bind_scale})

    def build(self, variables: Sequence[Variable]) -> Sequence[Variable]:
        optimizer = self.optimizer
        if variables and not optimizer.built:
            with untracked_init_scope():
                optimizer.build(list(variables))
            optimizer.built = True
        if optimizer.built and (bind_scale := vars(optimizer).get(_BIND_SCALE_ATTRIBUTE)):
            with untracked_init_scope():
                bind_scale()
        if variables:
            self.inner_optimizer._check_variables_are_known(variables)
        return self.inner_optimizer._trainable_variables

    def apply_gradients(
        self, pairs: GradientPairs, arguments: Mapping[str, Any], undo: UndoFunction | None
    ) -> Nest:
        if not (undo and self.inner_optimizer.use_ema):
            return super().apply_gradients(pairs, arguments, undo)
        # This method reads every variable, so `undo` must run before it.
        update_averages = self.inner_optimizer._update_model_variables_moving_average

        def undo_and_update_averages(variables: Sequence[Variable]) -> None:
            undo()  # the averages are not updated yet, so this does not change them
            update_averages(variables)

        with override_attributes(
            self.inner_optimizer, _update_model_variables_moving_average=undo_and_update_averages
        ):
            return super().apply_gradients(pairs, arguments, None)

    def transform_gradients(
        self, transform: GradientTransform, pairs: GradientPairs
    ) -> GradientPairs:
        """Unscale `pairs`, call `transform`, and rescale, since Keras 3 unscales in `apply`."""
        scale = self.optimizer.scale_loss(tf.constant(1.0))
        if not self.scales_loss and self.inner_optimizer.loss_scale_factor is None:
            return super().transform_gradients(transform, pairs)
        unscaled = [(scale_gradient(gradient, 1 / scale), variable) for gradient, variable in pairs]
        result = super().transform_gradients(transform, unscaled)
        return propagate_overflow(
            pairs, [(scale_gradient(g, scale), variable) for g, variable in result]
        )

    def get_state_variables(self) -> list[tf.Variable]:
        return [*map(get_tf_variable, self.optimizer.variables), *self.get_unlisted_state()]

    def get_unlisted_state(self) -> list[tf.Variable]:
        """Return the variables that are untracked, such as Nadam's under a loss scaler.

        A loss scaler builds its inner optimizer with tracking disabled.
        """
        listed_ids = set(map(id, self.optimizer.variables))
        return [
            get_tf_variable(value)
            for optimizer in getattr(self.inner_optimizer, "optimizers", [self.inner_optimizer])
            for value in vars(optimizer).values()
            if isinstance(value, self._keras.Variable) and id(value) not in listed_ids
        ]

    def get_gradient_scale(self) -> float:
        return float(self.optimizer.scale_loss(1.0))

    def get_slots(self, variables: Sequence[Variable]) -> list[list[tf.Variable]]:
        # A MultiOptimizer contains several optimizers.
        slots_by_optimizer = [
            get_slots_by_index(optimizer, optimizer._trainable_variables_indices, variables)
            for optimizer in getattr(self.inner_optimizer, "optimizers", [self.inner_optimizer])
        ]
        return [[slot for row in rows for slot in row] for rows in zip(*slots_by_optimizer)]

    def can_compile(self, variables: Sequence[Variable], is_sparse: bool) -> bool:
        return self._uses_only_builtin_classes(variables) and not hasattr(
            self.inner_optimizer, "optimizers"
        )

    def create_variable(self, value: tf.Tensor, name: str) -> Variable:
        return self._keras.Variable(value, dtype=value.dtype.name, name=name)
