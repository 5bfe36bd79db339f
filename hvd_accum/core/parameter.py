"""The trainable variables of one optimizer, their keys, and the validation of their gradients."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from ..compat.tensorflow import get_static_shape, get_tf_variable
from ..compat.types import Gradient, Variable
from ..ops.buckets import Bucket, Spec, get_wide_dtype, plan_buckets
from ..ops.control_flow import set_static_shape
from ..ops.variable_keys import compute_keys, mark_rank_local

MAX_VARIABLES = 16_384
#: The accumulator's state starts with this many scalars. The gradient counters follow them.
HEADER_LENGTH = 7
#: A parameter uses two counters, and each of its at most two buffers uses one.
STATE_LENGTH = HEADER_LENGTH + 4 * MAX_VARIABLES

STRATEGY_ERROR = (
    "DistributedOptimizer replaces tf.distribute: remove the strategy, and start one process per "
    "GPU with horovodrun."
)
_NO_SPEC = Spec("", (), "")


class Parameter:
    """One trainable variable."""

    def __init__(self, variable: Variable, counter_index: int) -> None:
        self.variable = variable
        self.storage: tf.Variable = get_tf_variable(variable)
        self.name: str = getattr(variable, "path", None) or variable.name
        self.dtype = self.storage.dtype.base_dtype
        if isinstance(self.storage, tf.distribute.DistributedValues):
            raise ValueError(f"{self.name} belongs to a tf.distribute strategy. {STRATEGY_ERROR}")
        if not self.dtype.is_floating:
            raise TypeError(
                f"{self.name} has dtype {self.dtype.name}, but only real floating-point variables "
                "can be trained."
            )
        if getattr(variable, "overwrite_with_gradient", False):
            raise ValueError(
                f"{self.name} is float8 state (overwrite_with_gradient), which cannot be averaged. "
                "Use a mixed_bfloat16 or mixed_float16 policy."
            )
        if tf.DeviceSpec.from_string(self.storage.device).job == "ps":
            raise ValueError(
                f"{self.name} is on a ps task, where every worker would apply each update to it. "
                "Build the model under tf.device('/job:worker/task:<index>')."
            )
        self.shape: tuple[int, ...] = tuple(self.storage.shape.as_list())
        self.wide_dtype = get_wide_dtype(self.dtype)
        #: The state index of the count of dense gradients. The count of sparse ones follows it.
        self.counter_index = counter_index
        #: Whether every gradient so far was sparse; None before the first.
        self.is_sparse: bool | None = None
        #: Whether the parameter is trained only on this rank's gradients.
        self.is_local = False
        #: Under a sharded update, the rank that stores the parameter's slots.
        self.owner: int | None = None
        #: Set by `ParameterRegistry.assign_keys`, since the key depends on `is_local`.
        self.spec = _NO_SPEC

    def validate_gradient(self, gradient: Gradient | np.ndarray) -> Gradient:
        """Return `gradient` in the accumulation dtype.

        A wrong shape raises an error now if it is static, and otherwise when the graph runs.
        """
        if not isinstance(gradient, tf.IndexedSlices):
            return self._validate_values(gradient, self.shape)
        if not self.shape:
            raise ValueError(f"{self.name} is a scalar, so its gradient cannot be sparse.")
        rows = self._validate_values(gradient.values, (None, *self.shape[1:]))
        indices = tf.cast(gradient.indices, tf.int64)
        if not indices.shape.is_compatible_with(rows.shape[:1]):
            raise ValueError(
                f"The sparse gradient of {self.name} has rows of shape {rows.shape}, "
                f"but indices of shape {indices.shape}."
            )
        return tf.IndexedSlices(rows, indices)

    def _validate_values(
        self, values: tf.Tensor | np.ndarray, shape: tuple[int | None, ...]
    ) -> tf.Tensor:
        if not isinstance(values, tf.Tensor):
            values = tf.convert_to_tensor(values, dtype_hint=self.wide_dtype)
        elif values.dtype == self.wide_dtype and get_static_shape(values) == shape:
            return values
        if not values.dtype.is_floating:
            raise TypeError(f"The gradient of {self.name} is {values.dtype.name}, not a float.")
        if not values.shape.is_compatible_with(shape):
            raise ValueError(
                f"The gradient of {self.name} has shape {values.shape}, but needs shape {shape}. "
                "Pass the gradients and the variables in the same order."
            )
        with tf.device(values.device or None):
            if not values.shape.is_subtype_of(tf.TensorShape(shape)):
                values = tf.ensure_shape(values, shape)
            return tf.cast(values, self.wide_dtype)

    def cast_gradient(self, gradient: Gradient) -> Gradient:
        """Return a reduced gradient in the variable's dtype, with its static shape."""
        if not isinstance(gradient, tf.IndexedSlices):
            return gradient if gradient.dtype == self.dtype else tf.cast(gradient, self.dtype)
        rows = self.cast_gradient(set_static_shape(gradient.values, (None, *self.shape[1:])))
        return tf.IndexedSlices(
            rows, set_static_shape(gradient.indices, [None]), tf.constant(self.shape, tf.int64)
        )

    def densify_gradient(self, gradient: Gradient) -> tf.Tensor:
        if not isinstance(gradient, tf.IndexedSlices):
            return gradient
        table = tf.math.unsorted_segment_sum(gradient.values, gradient.indices, self.shape[0])
        return set_static_shape(table, self.shape)


class ParameterRegistry:
    """The parameters of one optimizer, in the order of their registration."""

    def __init__(self) -> None:
        self._parameters: dict[int, Parameter] = {}
        #: The variables that were registered as local while they were not trainable, keyed by id.
        self._frozen_local: dict[int, Variable] = {}
        #: The number of elements of the accumulator's state that are in use.
        self.state_length = HEADER_LENGTH
        #: Increases when a parameter is added, becomes local or gets an owner.
        self.version = 0
        #: The device that gradients are sent from: that of the first variable on a GPU, or else
        #: that of the first variable.
        self.device = ""

    def __iter__(self) -> Iterator[Parameter]:
        return iter(list(self._parameters.values()))

    def __len__(self) -> int:
        return len(self._parameters)

    def get_parameter(self, variable: Variable) -> Parameter:
        """Look up `variable`, and register it if it is new."""
        key = id(get_tf_variable(variable))
        if key not in self._parameters:
            parameter = self._parameters[key] = Parameter(variable, self.allocate_counters(2))
            parameter.is_local = key in self._frozen_local
            devices = self.device or parameter.storage.device, parameter.storage.device
            self.device = max(devices, key=lambda name: "GPU" in name.upper())
            self.version += 1
        return self._parameters[key]

    def set_local(self, variable: Variable) -> None:
        """Exclude `variable` from the reduction, so that it is trained on local gradients."""
        if not variable.trainable and id(get_tf_variable(variable)) not in self._parameters:
            self._frozen_local[id(get_tf_variable(variable))] = variable
            mark_rank_local([variable])
            return
        parameter = self.get_parameter(variable)
        if parameter.is_local:
            return
        if parameter.is_sparse is not None or parameter.owner is not None:
            raise ValueError(
                f"Register {parameter.name} as local before the first training step, and under "
                "shard_update before the optimizer is built."
            )
        parameter.is_local, parameter.spec = True, _NO_SPEC
        self.version += 1

    def set_owner(self, parameter: Parameter, rank: int) -> None:
        parameter.owner = rank
        self.version += 1

    def assign_keys(self) -> list[Parameter]:
        """Assign a `spec` to each parameter that has none, and return all parameters.

        Local parameters may differ between ranks, so they are numbered separately.
        """
        for is_local, prefix in (False, ""), (True, "local:"):
            group = [p for p in self if p.is_local == is_local]
            if unkeyed := [p for p in group if p.spec is _NO_SPEC]:
                used_keys = [
                    p.spec.key.removeprefix(prefix) for p in group if p.spec is not _NO_SPEC
                ]
                for p, key in zip(unkeyed, compute_keys([p.variable for p in unkeyed], used_keys)):
                    p.spec = Spec(prefix + key, p.shape, p.wide_dtype.name)
        return list(self)

    def allocate_counters(self, count: int) -> int:
        """Reserve `count` elements of the accumulator's state, and return the first index."""
        if self.state_length + count > STATE_LENGTH:
            raise ValueError(
                f"One optimizer supports at most {MAX_VARIABLES} variables, counted once per "
                "tower. Split the variables between several optimizers."
            )
        self.state_length += count
        return self.state_length - count


def plan_parameter_buckets(
    parameters: Iterable[Parameter], has_large_buckets: bool
) -> list[Bucket]:
    """Return the buckets for the dense gradients of `parameters`.

    A bucket has one destination, so its parameters have the same `is_local` and `owner`.
    """
    groups = collections.defaultdict(list)
    for parameter in parameters:
        groups[parameter.is_local, parameter.owner].append(parameter.spec)
    return [
        bucket
        for specs in groups.values()
        for bucket in plan_buckets(tuple(specs), has_large_buckets)
    ]
