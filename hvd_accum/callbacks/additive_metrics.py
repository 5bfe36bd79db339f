"""Detection of additive metrics, whose state on all the data is the sum of the shards' states.

Keras's builtin metrics are additive. Nothing in the interface of a custom metric distinguishes a
total from a running maximum, so its `update_state` is traced, and the resulting ops are checked:
every variable that it writes must only be incremented, by a value that depends on no such variable.
A metric that cannot be traced is run on sample inputs instead, from several initial states.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np
import tensorflow as tf

from ..compat import keras_callbacks as internals
from ..compat.tensorflow import apply_autograph, skip_autograph
from ..compat.types import Variable
from .dataflow import DataflowGraph

if TYPE_CHECKING:
    import keras

Metric: TypeAlias = "keras.metrics.Metric"

#: The input shapes to try, in order. The result does not depend on which one the metric accepts.
_INPUT_SHAPES: list[list[None] | None] = [[None] * 2, [None], [], None, [None] * 3, [None] * 4]

#: For each custom metric: its variable count when it was traced, and the result.
_cache: weakref.WeakKeyDictionary[Metric, tuple[int, list[Variable] | None]] = (
    weakref.WeakKeyDictionary()
)


def find_additive_variables(metric: Metric) -> list[Variable] | None:
    """Return the variables to sum over ranks, or None if `metric` is not additive."""
    items = [item for value in vars(metric).values() for item in _list_items(value)]
    nested_variables = []
    for nested_metric in filter(_is_metric, items):
        if (variables := find_additive_variables(nested_metric)) is None:
            return None
        nested_variables += variables
    variables = _deduplicate_variables(item for item in items if hasattr(item, "assign"))
    update_class = next(cls for cls in type(metric).__mro__ if "update_state" in vars(cls))
    if internals.is_keras_builtin(update_class):
        if update_class.__name__ == "Metric":  # the abstract base class updates nothing
            variables = []
        return _deduplicate_variables([*variables, *nested_variables]) or None
    variable_count = len(variables) + len(nested_variables)  # a metric may build lazily
    if metric not in _cache or _cache[metric][0] != variable_count:
        _cache[metric] = variable_count, _analyze_metric(metric, variables, nested_variables)
    return _cache[metric][1]


def _analyze_metric(
    metric: Metric, variables: list[Variable], nested_variables: list[Variable]
) -> list[Variable] | None:
    """Implement `find_additive_variables` for a metric with a custom `update_state`."""
    required_count, optional_names = _inspect_update_signature(metric)
    graphs = [_trace_update(metric, required_count, [])]
    reset_graph = _trace_method(metric, lambda clone: clone.reset_state(), [])
    if graphs[0] is None:
        state = [v for v in variables if not reset_graph or reset_graph.has_write(v)]
        state = _deduplicate_variables([*state, *nested_variables])
        return state if state and _has_constant_increments(metric, state, required_count) else None
    # An optional argument, such as `sample_weight`, may select another branch.
    graphs += [_trace_update(metric, required_count, [name]) for name in optional_names]
    updated_variables = []
    for variable in [*variables, *nested_variables]:
        writing_graphs = [graph for graph in graphs if graph and graph.has_write(variable)]
        if not all(graph.has_only_increments(variable) for graph in writing_graphs):
            return None
        if writing_graphs or any(variable is nested for nested in nested_variables):
            updated_variables.append(variable)
        elif reset_graph and reset_graph.has_write(variable):
            return None  # it is state, and is updated in a way that no trace has shown
    return _deduplicate_variables(updated_variables) or None


def _inspect_update_signature(metric: Metric) -> tuple[int, list[str]]:
    """Return the number of required arguments of `update_state`, and those that default to None."""
    parameters = list(inspect.signature(type(metric).update_state).parameters.values())[1:]
    required_count = sum(
        parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        for parameter in parameters
    )
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        required_count = required_count or 2  # y_true and y_pred
    return required_count, [parameter.name for parameter in parameters if parameter.default is None]


def _trace_update(
    metric: Metric, positional_count: int, keywords: list[str]
) -> DataflowGraph | None:
    """Trace `update_state` with the first inputs that it accepts. Return None if there are none."""

    def update_state(clone: Metric, *inputs: tf.Tensor) -> None:
        keyword_inputs = dict(zip(keywords, inputs[positional_count:]))
        clone.update_state(*inputs[:positional_count], **keyword_inputs)

    for inputs in _generate_inputs(positional_count + len(keywords), metric.dtype):
        if graph := _trace_method(metric, update_state, inputs):
            return graph
    return None


def _generate_inputs(count: int, dtype: str) -> Iterator[list[tf.TensorSpec | tf.Tensor]]:
    """Yield candidate argument lists. The first argument may be integer labels."""
    dtype = dtype if tf.as_dtype(dtype).is_floating else "float32"
    for first_dtype, shape in itertools.product((dtype, "int64", "int32"), _INPUT_SHAPES):
        yield [tf.TensorSpec(shape, dtype if index else first_dtype) for index in range(count)]
    for sizes in [2, 2], [2]:  # for code that needs static sizes, or calls NumPy on its inputs
        yield [tf.ones(sizes, dtype)] * count


def _has_constant_increments(metric: Metric, state: list[Variable], input_count: int) -> bool:
    """Return whether an eager update adds the same values to `state`, whatever it holds."""
    saved_values = [variable.numpy() for variable in state]

    def compute_increments(inputs: Sequence[object], initial_value: int) -> np.ndarray:
        for variable, value in zip(state, saved_values):
            variable.assign(np.full_like(value, initial_value))
        _call_on_clone(metric, lambda clone: clone.update_state(*inputs))
        return np.concatenate([np.ravel(variable.numpy()) - initial_value for variable in state])

    try:
        for inputs in _generate_sample_inputs(input_count):
            with contextlib.suppress(Exception):  # user code may reject the inputs in any way
                first, *others = (compute_increments(inputs, value) for value in (0, 3, -3))
                return np.allclose(others, first, atol=1e-5, equal_nan=True)
        return False
    finally:
        for variable, value in zip(state, saved_values):
            variable.assign(value)


def _generate_sample_inputs(count: int) -> Iterator[Sequence[object]]:
    """Yield labels and predictions as tensors, as dicts that have every key, and as tuples."""
    scores = tf.constant([[0.8, 0.2], [0.3, 0.7], [0.6, 0.4], [0.1, 0.9]])
    labels = tf.constant([[1.0, 0.0], [0.0, 1.0], [0.0, 1.0], [1.0, 0.0]])

    def list_nests(tensor: tf.Tensor) -> list[object]:
        return [tensor, collections.defaultdict(lambda: tensor), (tensor,) * 2, (tensor,) * 3]

    for first, second in (labels, scores), (labels[:, 1], scores), (labels[:, 1], scores[:, 1]):
        for first_nest, second_nest in itertools.product(list_nests(first), list_nests(second)):
            yield [first_nest, *[second_nest] * count][:count]


def _trace_method(
    metric: Metric, method: Callable[..., object], inputs: Sequence[tf.TensorSpec | tf.Tensor]
) -> DataflowGraph | None:
    """Trace `method(metric, *inputs)` on a clone of `metric`.

    Return None if it raises or changes a Python attribute, which cannot be summed over ranks.
    """
    specs = [value for value in inputs if isinstance(value, tf.TensorSpec)]

    def call_method(*placeholders: tf.Tensor) -> None:
        _call_on_clone(metric, lambda clone: method(clone, *(placeholders or inputs)))

    try:
        return DataflowGraph(tf.function(call_method).get_concrete_function(*specs).graph)
    except Exception:  # user code may raise anything for inputs of the wrong shape or dtype
        return None


@skip_autograph
def _call_on_clone(metric: Metric, method: Callable[[Metric], object]) -> None:
    """Call `method` on a clone of `metric`, and raise `ValueError` if it changes an attribute."""
    clone = _clone_metric(metric)
    attributes = {name: _list_items(value) for name, value in vars(clone).items()}
    with tf.variable_creator_scope(_reject_variable_creation):
        apply_autograph(method)(clone)
    for name, items in attributes.items():
        if list(map(id, _list_items(vars(clone).get(name)))) != list(map(id, items)):
            raise ValueError(f"The metric keeps state in the Python attribute {name!r}.")


def _reject_variable_creation(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("The metric is not built, and must not be built from placeholder inputs.")


def _clone_metric(metric: Metric) -> Metric:
    """Return a copy that shares the variables of `metric`, but not its mutable containers."""

    def clone_value(value: object) -> object:
        if _is_metric(value):
            return _clone_metric(value)
        if isinstance(value, dict):
            return {key: clone_value(item) for key, item in value.items()}
        return list(map(clone_value, value)) if isinstance(value, list) else value

    clone = object.__new__(type(metric))
    for name, value in vars(metric).items():
        if name not in ("update_state", "result"):  # Keras 2 binds these to the instance
            vars(clone)[name] = clone_value(value)
    return clone


def _is_metric(value: object) -> bool:
    return "Metric" in internals.get_keras_base_names(value)


def _list_items(value: object) -> list[Any]:
    """Return the items of a dict, list or tuple, and any other value as a list of one."""
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]


def _deduplicate_variables(variables: Iterable[Variable]) -> list[Variable]:
    return list({id(variable): variable for variable in variables}.values())
