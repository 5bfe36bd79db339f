"""Wrappers of the private TensorFlow APIs for tapes, and for the variables that a function uses."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.framework import auto_control_deps_utils
from tensorflow.python.ops import resource_variable_ops

ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction

stop_recording = record.stop_recording
is_tape_active = record.could_possibly_record


def is_watched(tensor: tf.Tensor) -> bool:
    """Return whether an active tape may need the gradient of `tensor`."""
    return tensor.dtype.is_floating and record.should_record_backprop([tensor])


class CapturedVariable(NamedTuple):
    """A variable that a traced function reads or writes."""

    handle: tf.Tensor
    dtype: tf.DType
    shape: tf.TensorShape
    is_trainable: bool
    is_written: bool

    def read_value(self) -> tf.Tensor:
        """Return the value. It shares the variable's memory until the next write."""
        return tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)

    def assign_value(self, value: tf.Tensor) -> None:
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)


def list_captured_variables(function: ConcreteFunction) -> list[CapturedVariable]:
    """Return the variables of `function`.

    `function.variables` omits those that only raw ops use, such as a `tf.random.Generator`'s state.
    """
    graph, variables = function.graph, []
    read_only_indices = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
    read_only_ids = {id(graph.inputs[index]) for index in read_only_indices}
    trainable_ids = {id(variable.handle) for variable in function.trainable_variables}
    for handle, placeholder in graph.captures:
        # Other resources, such as lookup tables, have no handle data.
        if entries := getattr(getattr(handle, "_handle_data", None), "shape_and_type", None):
            dtype, shape = tf.as_dtype(entries[0].dtype), tf.TensorShape(entries[0].shape)
            flags = id(handle) in trainable_ids, id(placeholder) not in read_only_ids
            variables.append(CapturedVariable(handle, dtype, shape, *flags))
    return variables


def watch_variables(function: ConcreteFunction) -> None:
    """Notify the active tapes and the current graph that the variables of `function` are used."""
    for variable in function.variables:
        resource_variable_ops.variable_accessed(variable)
