"""The aggregation frequency K, and the micro-step counter that determines when a window is full."""

from __future__ import annotations

import contextlib
import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ..compat.tensorflow import eager_mode, is_under_xla
from ..compat.types import Scalar
from ..ops import step_trace
from ..ops.control_flow import create_local_variable, get_host_device, read_variable, write_variable
from .options import FrequencySetting, validate_count, validate_frequency
from .parameter import ParameterRegistry
from .types import DataCursorLike


class Frequency:
    """The aggregation frequency K: a constant, or a function of the update count."""

    def __init__(self, setting: FrequencySetting | None) -> None:
        self._is_settable = setting is not None
        self.setting = setting or 1
        self.was_set = False
        #: A checkpoint's position in data from `hvd.shard`, kept until a cursor loads it. The key
        #: is the micro-step count at the save, because training on other data makes the position
        #: stale.
        self.restored_position: dict[int, np.ndarray] = {}

    def set_value(self, setting: FrequencySetting) -> None:
        if not self._is_settable:
            raise ValueError(
                f"Cannot set aggregation_frequency to {setting!r}: this optimizer was created "
                "without aggregation_frequency or backward_passes_per_step, so it is undefined "
                "whether a window is averaged or summed. Create it with aggregation_frequency=1."
            )
        self.setting = validate_frequency(setting, "aggregation_frequency")
        self.was_set = True

    def get_value(self, update_count: int) -> int:
        if not callable(self.setting):
            return int(self.setting)
        return validate_count(self.setting(update_count), f"aggregation_frequency({update_count})")

    @property
    def constant(self) -> int:
        """The value of K, or 0 if it depends on the update count."""
        return 0 if callable(self.setting) else int(self.setting)

    @property
    def fixed_window_length(self) -> int:
        """The value of `constant`, or 0 if an epoch of `hvd.shard` may end in a shorter window."""
        return 0 if self.cursor and self.constant > 1 else self.constant

    @property
    def cursor(self) -> DataCursorLike:
        """The cursor of the `hvd.shard` dataset that this K comes from, or None."""
        return getattr(self.setting, "cursor", None)


class StepCounts(NamedTuple):
    """The counter's values: Python numbers in eager code, and float64 tensors in a graph."""

    pending_count: Scalar = 0
    #: This window's K; 0 until it is known.
    steps_per_update: Scalar = 0
    just_updated: Scalar = 0


class StepCounter:
    """The storage of `StepCounts`: Python values until a graph uses them, and then a variable."""

    def __init__(self, parameters: ParameterRegistry) -> None:
        self._parameters = parameters
        self._counts = StepCounts()
        self._variable: tf.Variable | None = None

    def _get_variable(self) -> tf.Variable:
        """Return the counter variable, creating it on first use.

        It is on the host, unless the user compiles `accumulate`: XLA requires all variables on one
        device.
        """
        if self._variable is None:
            device = self._parameters.device
            if not is_under_xla() or step_trace.get_active_trace():
                device = get_host_device(device)
            initializer = functools.partial(tf.constant, self._counts, tf.float64)
            self._variable = create_local_variable(initializer, "counts", device)
        return self._variable

    def read_tensor(self) -> tf.Tensor:
        variable = self._get_variable()
        with tf.device(variable.device):
            return read_variable(variable)

    def read_counts(self) -> StepCounts:
        if tf.executing_eagerly() and self._variable is None:
            return self._counts
        if tf.executing_eagerly():
            return StepCounts(*read_variable(self._variable).numpy().tolist())
        with self.get_device_scope():
            return StepCounts(*tf.unstack(self.read_tensor(), len(StepCounts._fields)))

    def write_counts(self, counts: StepCounts) -> tf.Operation | None:
        if tf.executing_eagerly() and self._variable is None:
            self._counts = counts
            return None
        with self.get_device_scope():
            values = np.array(counts, np.float64) if tf.executing_eagerly() else list(counts)
            return write_variable(self._get_variable(), tf.convert_to_tensor(values, tf.float64))

    def get_device_scope(self) -> contextlib.AbstractContextManager[None]:
        """Return the device scope for arithmetic on the counts."""
        return tf.device(self._get_variable().device)

    def get_pending_count(self) -> int | None:
        """Return the number of pending micro-steps, also while a graph is traced.

        Return None if the variable belongs to a session, where Python cannot read it.
        """
        if self._variable is None:
            return int(self._counts.pending_count)
        if not hasattr(self._variable.handle, "numpy"):
            return None
        with tf.init_scope(), eager_mode():
            return int(self.read_counts().pending_count)
