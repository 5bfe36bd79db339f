"""Saving and restoring the metrics, statistics and seeds that a step writes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import tensorflow as tf

from ..compat.tensorflow import Nest, get_tf_variable, make_flat_caller
from ..compat.types import Model
from ..core.controller import StepController
from ..execution.step_function import StepFunction
from ..ops.control_flow import read_variable
from ..ops.step_trace import find_written_variables
from ..ops.variable_keys import deduplicate_variables

Snapshot: TypeAlias = "list[tuple[tf.Variable, tf.Tensor]]"


class StepState:
    """The variables that one step function may write, apart from those of the optimizers.

    Reading a variable does not copy it. TensorFlow copies it on the next write, if at all.
    """

    def __init__(
        self,
        model: Model,
        function: Callable[[Nest], Nest],
        data: Nest,
        controllers: Sequence[StepController],
    ) -> None:
        self.function, self._model = function, model
        self._variables: list[tf.Variable] = []
        self._read_values: Callable[[], list[tf.Tensor]] | None = None
        #: Returns references that must be held during a call. XLA takes ownership of the memory of
        #: a written variable that has no other reference, and frees it if the call fails.
        self.retain_memory: Callable[[], object] = tuple
        if not isinstance(function, StepFunction):
            return
        graph = function.tf_function.get_concrete_function(data).graph
        buffers = [v for controller in controllers for v in controller.accumulator.list_variables()]
        updated = [v for c in controllers for v in c.updater.get_written_variables({})]
        excluded_ids = set(map(id, (*buffers, *updated)))
        candidates = (
            v for v in (*_list_state(model), *graph.variables) if id(v) not in excluded_ids
        )
        written = find_written_variables(graph, graph.get_operations(), candidates)
        self._variables = deduplicate_variables([*written, *_list_metric_variables(model)])
        self._read_values = _trace_reads(self._variables)
        if model.jit_compile:
            compiled_buffers = buffers if function.is_host_driven else []
            self.retain_memory = _trace_reads([*self._variables, *compiled_buffers])

    def take_snapshot(self) -> Snapshot:
        if self._read_values is None:  # an eager step may create variables at any time
            return [(variable, variable.read_value()) for variable in _list_state(self._model)]
        return list(zip(self._variables, self._read_values()))


def _trace_reads(variables: Sequence[tf.Variable]) -> Callable[[], list[tf.Tensor]]:
    """Return a function that reads all `variables` in one call."""

    def read_variables() -> list[tf.Tensor]:
        values = []
        for variable in variables:
            with tf.device(variable.device):
                values.append(read_variable(variable))
        return values

    call = make_flat_caller(tf.function(read_variables, autograph=False).get_concrete_function())
    return lambda: call([])


def _list_metric_variables(model: Model) -> list[tf.Variable]:
    return [get_tf_variable(v) for metric in model.metrics for v in metric.variables]


def _list_state(model: Model) -> list[tf.Variable]:
    variables = [get_tf_variable(v) for v in model.non_trainable_variables if hasattr(v, "assign")]
    return [*variables, *_list_metric_variables(model)]


def restore_snapshot(model: Model, snapshot: Snapshot) -> None:
    """Assign the values of `snapshot`, and reset any metric that has been created since."""
    for variable in _list_metric_variables(model):
        variable.assign(tf.zeros_like(variable))
    for variable, value in snapshot:
        variable.assign(value)


@contextlib.contextmanager
def preserve_statistics(model: Model) -> Iterator[None]:
    """On exit, restore all metrics, and the non-trainable values that became inf or NaN."""
    weights = [get_tf_variable(w) for w in model.non_trainable_weights if hasattr(w, "assign")]
    saved_weights = [(w, w.read_value()) for w in weights if w.dtype.is_floating]
    saved_metrics = [(v, v.read_value()) for v in _list_metric_variables(model)]
    yield
    for weight, value in saved_weights:
        weight.assign(tf.where(tf.math.is_finite(weight), weight, value))
    restore_snapshot(model, saved_metrics)
