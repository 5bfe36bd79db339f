"""The interface to an optimizer of any family, and the code that the families share."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import tensorflow as tf

from ..keras_models import is_keras_builtin
from ..patches import override_attributes
from ..tensorflow import Nest, apply_autograph, get_tf_variable
from ..types import Gradient, Optimizer, Scalar, Variable

GradientPairs: TypeAlias = "list[tuple[Gradient, Variable]]"
GradientTransform: TypeAlias = Callable[[GradientPairs], Any]
UndoFunction: TypeAlias = Callable[[], object]

#: Matches the names of an optimizer's list attributes that are not lists of slots.
_NON_SLOT_ATTRIBUTE = re.compile(r"variables$|weights$|^_self_|^_tracked")


def find_keras_base(optimizer: object, *names: str) -> type | None:
    """Return the first Keras base class of `optimizer` whose name is in `names`, or None.

    Comparing names avoids importing a Keras package that the user did not import.
    """
    bases = (c for c in type(optimizer).__mro__ if c.__name__ in names and "keras" in c.__module__)
    return next(bases, None)


class OptimizerAdapter:
    """One interface to a non-distributed `optimizer` of any family.

    `inner_optimizer` is the optimizer inside a `LossScaleOptimizer`, and otherwise `optimizer`.
    """

    #: The name of the method that evaluates the learning rate at `_iterations`.
    _schedule_method_name: str

    def __init__(self, optimizer: Optimizer, inner_optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.inner_optimizer = inner_optimizer
        self.scales_loss = inner_optimizer is not optimizer

    def build(self, variables: Sequence[Variable]) -> Sequence[Variable]:
        """Create the slots once. Return any variables that the optimizer lists as built for."""
        raise NotImplementedError

    def prepare_loss_scale(self) -> None:
        """Ensure that a graph which is traced before `build` reads the current loss scale."""

    def apply_gradients(
        self, pairs: GradientPairs, arguments: Mapping[str, Any], undo: UndoFunction | None
    ) -> Nest:
        """Call `apply_gradients(pairs, **arguments)`, then `undo` to revert part of the update."""
        update_op = apply_autograph(self.optimizer.apply_gradients)(pairs, **arguments)
        if undo is None:
            return update_op
        with tf.control_dependencies([update_op] if isinstance(update_op, tf.Operation) else []):
            return update_op, undo()

    def get_learning_rate_variable(self) -> tf.Variable | None:
        """Return the learning rate's variable, or None if it has none, as with a schedule."""
        learning_rate = self._get_learning_rate()
        return get_tf_variable(learning_rate) if hasattr(learning_rate, "assign") else None

    def compute_learning_rate(self, get_step: Callable[[], tf.Tensor]) -> tf.Tensor | None:
        """Return the learning rate, or None without a single one. A schedule gets `get_step()`."""
        rate = self._get_learning_rate()
        if rate is None or hasattr(self.inner_optimizer, "optimizers"):
            return None
        if callable(rate):
            arguments = [get_step()] if find_keras_base(rate, "LearningRateSchedule") else []
            rate = apply_autograph(rate)(*arguments)
        return tf.convert_to_tensor(rate)

    def _get_learning_rate(self) -> object:
        return getattr(self.inner_optimizer, "_learning_rate", None)

    def transform_gradients(
        self, transform: GradientTransform, pairs: GradientPairs
    ) -> GradientPairs:
        result = transform(pairs)
        if result is None:
            raise TypeError("transform returned None; it must return grads_and_vars.")
        return list(result)

    def get_iterations(self) -> tf.Variable | None:
        """Return the variable that counts updates, or None if the optimizer has none."""
        return get_tf_variable(self.inner_optimizer.iterations)

    def get_state_variables(self) -> list[tf.Variable]:
        """Return all variables of the optimizer: slots, counters and hyperparameters."""
        raise NotImplementedError

    def get_unlisted_state(self) -> list[tf.Variable]:
        """Return the state variables that the optimizer's `variables` omits."""
        return []

    def get_gradient_scale(self) -> float:
        """Return the loss scale if the optimizer receives scaled gradients. Eager only."""
        return 1.0

    def get_slots(self, variables: Sequence[Variable]) -> list[list[tf.Variable]]:
        """Return the list of slots of each of `variables`."""
        raise NotImplementedError

    def get_non_slot_state(self, variables: Sequence[Variable]) -> list[tf.Variable]:
        """Return the state variables that are not slots of `variables`."""
        slot_ids = set(map(id, itertools.chain(*self.get_slots(variables))))
        return [variable for variable in self.get_state_variables() if id(variable) not in slot_ids]

    def is_built(self) -> bool:
        optimizer = self.inner_optimizer
        has_built_flag = getattr(optimizer, "built", False) or getattr(optimizer, "_built", False)
        return has_built_flag or any(variable.shape.rank for variable in self.get_state_variables())

    def clone_unbuilt_optimizer(self) -> Optimizer:
        """Return an optimizer with the same config and no state."""
        if not hasattr(self.optimizer, "get_config"):
            clone = copy.copy(self.optimizer)
            clone._slots, clone._non_slot_dict = {}, {}
            return clone
        # A user-defined optimizer or schedule class may not be registered with Keras.
        classes = type(self.inner_optimizer), type(self._get_learning_rate())
        keras = self._get_keras_module()
        with keras.utils.custom_object_scope({cls.__name__: cls for cls in classes}):
            return type(self.optimizer).from_config(self.optimizer.get_config())

    def create_variable(self, value: tf.Tensor, name: str) -> Variable:
        """Create a variable of the class that this optimizer trains."""
        return tf.Variable(value, name=name)

    def can_compile(self, variables: Sequence[Variable], is_sparse: bool) -> bool:
        """Return whether XLA is known to compile the update of `variables`, and to speed it up."""
        return False

    def is_separable(self) -> bool:
        """Return whether a builtin optimizer updates each variable independently of the others."""
        names = ("global_clipnorm", "use_ema", "_u_product_counter")  # the last: Keras 2's Nadam
        return not (
            self.scales_loss or any(getattr(self.inner_optimizer, name, None) for name in names)
        )

    def is_dense_update_faster(self) -> bool:
        """Return whether the update is faster with dense gradients than with sparse ones.

        Adam updates every row of an embedding: in one pass if the gradient is dense, else in ten.
        """
        cls = type(self.inner_optimizer)
        is_keras_adam = is_keras_builtin(cls) and cls.__name__ in ("Adam", "AdamW")
        return is_keras_adam or cls is tf.compat.v1.train.AdamOptimizer

    def _uses_only_builtin_classes(self, variables: Sequence[Variable]) -> bool:
        """Return whether the optimizer, its schedule and all constraints are builtin Keras code.

        Only that code is known to compile under XLA.
        """
        components = [self.optimizer, self.inner_optimizer]
        components += [variable.constraint for variable in variables if variable.constraint]
        if callable(learning_rate := self.inner_optimizer._learning_rate):
            components.append(learning_rate)
        return all(is_keras_builtin(type(component)) for component in components)

    def _get_keras_module(self) -> ModuleType:
        """Return the Keras package that defines the base class of a Keras optimizer."""
        names = "BaseOptimizer", "_BaseOptimizer", "OptimizerV2"
        base = find_keras_base(self.inner_optimizer, *names)
        return sys.modules[base.__module__.partition(".")[0]]

    def remap_schedule_step(self, map_step: Callable[[tf.Tensor], tf.Tensor]) -> None:
        """Evaluate the learning rate schedule, and nothing else, at `map_step(iterations)`."""
        optimizer, name = self.inner_optimizer, self._schedule_method_name
        evaluate_schedule = functools.partial(getattr(type(optimizer), name), optimizer)

        def evaluate_at_mapped_step(*args: Any) -> tf.Tensor:
            iterations: tf.Variable = self.get_iterations()
            with override_attributes(optimizer, _iterations=map_step(iterations.read_value())):
                return evaluate_schedule(*args)

        vars(optimizer)[name] = evaluate_at_mapped_step


def get_slots_by_index(
    optimizer: Optimizer, indices_by_key: Mapping[object, int], variables: Sequence[Variable]
) -> list[list[tf.Variable]]:
    """Return the slots of each of `variables`, if `optimizer` has one list per kind of slot.

    `indices_by_key` maps a variable's `_var_key` to its index in those lists.
    """
    slot_lists = [
        value
        for name, value in sorted(vars(optimizer).items())
        if isinstance(value, list)
        and len(value) == len(indices_by_key)
        and not _NON_SLOT_ATTRIBUTE.search(name)
    ]
    indices = (indices_by_key.get(optimizer._var_key(variable)) for variable in variables)
    rows = ([] if index is None else [slots[index] for slots in slot_lists] for index in indices)
    return [[get_tf_variable(slot) for slot in row if hasattr(slot, "assign")] for row in rows]


def get_slots_by_name(
    optimizer: Optimizer, variables: Sequence[Variable]
) -> list[list[tf.Variable]]:
    """Return the slots of each of `variables`, if `optimizer` has `get_slot`."""
    rows: list[list[Variable]] = [[] for _ in variables]
    names = optimizer.get_slot_names()
    for (row, variable), name in itertools.product(zip(rows, variables), names):
        with contextlib.suppress(KeyError):  # the optimizer was not built for this variable
            row.append(optimizer.get_slot(variable, name))
    return [[get_tf_variable(slot) for slot in row if slot is not None] for row in rows]


def scale_gradient(gradient: Gradient | None, factor: Scalar) -> Gradient | None:
    if isinstance(gradient, tf.IndexedSlices):
        rows = scale_gradient(gradient.values, factor)
        return tf.IndexedSlices(rows, gradient.indices, gradient.dense_shape)
    return None if gradient is None else gradient * tf.cast(factor, gradient.dtype)


def propagate_overflow(original: GradientPairs, transformed: GradientPairs) -> GradientPairs:
    """Return `transformed`, multiplied by NaN if a gradient in `original` is not finite.

    Clipping makes inf finite, but the loss scaler must detect the overflow to skip the update.
    """
    values = [getattr(gradient, "values", gradient) for gradient, _ in original]
    is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(value)) for value in values])
    factor = tf.where(is_finite, 1.0, float("nan"))
    return [(scale_gradient(gradient, factor), variable) for gradient, variable in transformed]
