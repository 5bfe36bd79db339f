"""Detecting whether the loss that a custom `train_step` differentiates is a sum over the examples.

A `TensorKind` is propagated through the ops from the batch to that loss. A loss that is not
recognized as a sum is treated as a mean.
"""

from __future__ import annotations

import contextlib
import contextvars
import enum
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ..compat.patches import override_attributes
from ..compat.tensorflow import (
    Nest,
    OpRecord,
    get_tf_variable,
    list_graph_ops,
    record_eager_ops,
    skip_autograph,
)
from ..compat.types import Variable


class TensorKind(enum.Enum):
    """How a tensor depends on the batch."""

    CONSTANT = enum.auto()
    #: Depends on variables, but not on the batch.
    PARAMETER = enum.auto()
    #: Has values for each example.
    PER_EXAMPLE = enum.auto()
    #: Per-example values, divided by the batch size or by another statistic.
    NORMALIZED = enum.auto()
    #: Any other function of the batch, such as a mean or a size.
    STATISTIC = enum.auto()
    SUM = enum.auto()
    #: A sum plus a statistic or a regularizer.
    MIXED = enum.auto()


_BATCHED_KINDS = {TensorKind.PER_EXAMPLE, TensorKind.NORMALIZED}
_SUMMED_KINDS = {TensorKind.SUM, TensorKind.MIXED}
_DATA_KINDS = {*_BATCHED_KINDS, *_SUMMED_KINDS, TensorKind.STATISTIC}

_COPY_OPS = {"Cast", "Identity", "Reshape", "Squeeze", "ExpandDims", "Neg", "CheckNumerics"}
_PRODUCT_OPS, _DIVISION_OPS = {"Mul", "MulNoNan"}, {"RealDiv", "DivNoNan"}
_ADDITION_OPS = {"Add", "AddV2", "AddN", "Sub", "Pack"}
_REDUCTION_OPS = {"Sum", "Mean", "Max", "Min", "Prod", "EuclideanNorm"}
#: A collective is a Python op, whose result covers other ranks' examples.
_OPAQUE_OPS = {"Shape", "ShapeN", "Size", "EagerPyFunc"}


class LossReduction(NamedTuple):
    """How a loss is reduced over the examples."""

    #: SUM, MIXED or STATISTIC.
    kind: TensorKind
    #: For each term of a mean: the count that it is divided by, such as that of the unmasked
    #: tokens, or None if there is no such count.
    counts: tuple[tf.Tensor | None, ...] = ()


class ReductionDetector:
    """Detects the reduction of the losses of one train function.

    The result of the first step is cached, unless it has `counts`, which change with each batch.
    """

    def __init__(self, example_count: int, global_batch_size: int) -> None:
        self._example_count, self._global_batch_size = example_count, global_batch_size
        #: Keyed by the ids of an optimizer's variables.
        self._results: dict[frozenset[int], LossReduction] = {}
        self._has_counts = False
        self._reset_step_state()

    def _reset_step_state(self) -> None:
        self._eager_ops: list[OpRecord] = []
        #: Keyed by tensor id. The tensor is referenced, so that its id is not reused.
        self._kinds: dict[int, tuple[tf.Tensor, TensorKind]] = {}
        #: The ids of the tensors that depend on a variable.
        self._trainable_ids: set[int] = set()
        #: The `Sum` output that each count derives from, by the count's id.
        self._count_sources: dict[int, tf.Tensor] = {}
        #: The `LossReduction.counts` of each mean, by the mean's id.
        self._counts: dict[int, tuple[tf.Tensor | None, ...]] = {}
        #: The target of each gradient, and the ids of its sources.
        self._targets: list[tuple[Nest, set[int]]] = []

    @contextlib.contextmanager
    def record_step(self, data: Nest) -> Iterator[None]:
        """Record the ops and the gradient targets of a step on `data`, inside the context."""
        compute_gradient = tf.GradientTape.gradient

        @skip_autograph
        def record_target(
            tape: tf.GradientTape, target: Nest, sources: Nest, *args: Any, **kwargs: Any
        ) -> Nest:
            variables = (s for s in tf.nest.flatten(sources) if hasattr(s, "assign"))
            self._targets.append((target, {id(get_tf_variable(v)) for v in variables}))
            op_count = len(self._eager_ops)
            gradients = compute_gradient(tape, target, sources, *args, **kwargs)
            del self._eager_ops[op_count:]
            return gradients

        with contextlib.ExitStack() as stack:
            stack.callback(self._reset_step_state)
            if self._has_counts or not self._results:
                for tensor in tf.nest.flatten(data, expand_composites=True):
                    self.set_kind(tensor, TensorKind.PER_EXAMPLE)
                stack.callback(_active_detector.reset, _active_detector.set(self))
                stack.enter_context(override_attributes(tf.GradientTape, gradient=record_target))
                if tf.executing_eagerly():
                    stack.enter_context(record_eager_ops(self._eager_ops))
            yield

    def set_kind(self, tensor: tf.Tensor, kind: TensorKind) -> None:
        self._kinds.setdefault(id(tensor), (tensor, kind))

    def detect_reduction(self, variables: Collection[Variable]) -> LossReduction:
        """Return the reduction of the last loss that was differentiated for `variables`."""
        ids = frozenset(id(get_tf_variable(variable)) for variable in variables)
        if ids in self._results:
            return self._results[ids]
        self._propagate_kinds([get_tf_variable(v).shape for v in variables if len(v.shape)])
        target = next((t for t, sources in reversed(self._targets) if sources & ids), ())
        terms = tf.nest.flatten(target)
        kinds = list(map(self._get_kind, terms))
        # A tape sums a target that is not a scalar.
        kind = _infer_addition_kind(
            {TensorKind.SUM if kind is TensorKind.PER_EXAMPLE else kind for kind in kinds}
        )
        if kind not in _SUMMED_KINDS and any(id(term) in self._counts for term in terms):
            self._has_counts = True
            return LossReduction(TensorKind.STATISTIC, self._collect_counts(terms))
        self._results[ids] = LossReduction(kind if kind in _SUMMED_KINDS else TensorKind.STATISTIC)
        return self._results[ids]

    def _propagate_kinds(self, variable_shapes: Sequence[tf.TensorShape]) -> None:
        """Infer the kind of each output of the ops that have been traced or recorded."""
        for op in list(self._eager_ops) if tf.executing_eagerly() else list_graph_ops():
            # An eager op that is given a tf.Variable reads it without a recorded op.
            for tensor in op.inputs:
                is_unknown = id(tensor) not in self._kinds and isinstance(tensor, tf.Tensor)
                if is_unknown and tensor.dtype.is_floating and tensor.shape in variable_shapes:
                    self.set_kind(tensor, TensorKind.PARAMETER)
            kinds = list(map(self._get_kind, op.inputs))
            kind = self._infer_output_kind(op, kinds)
            for output in op.outputs:
                self.set_kind(output, kind)
                self._track_counts(op, kinds, output)

    def _collect_counts(self, terms: Iterable[tf.Tensor]) -> tuple[tf.Tensor | None, ...]:
        data_terms = (term for term in terms if self._get_kind(term) in _DATA_KINDS)
        return tuple(count for term in data_terms for count in self._counts.get(id(term), [None]))

    def _track_counts(self, op: OpRecord, kinds: Sequence[TensorKind], output: tf.Tensor) -> None:
        """Record whether `output` is a count, or a mean that is divided by one.

        A count is a scalar sum over the batch that depends on no variable.
        """
        key, inputs = id(output), op.inputs
        is_trainable = TensorKind.PARAMETER in kinds or any(
            id(t) in self._trainable_ids for t in inputs
        )
        if is_trainable and op.type not in _OPAQUE_OPS:
            self._trainable_ids.add(key)
        data_inputs = [tensor for tensor, kind in zip(inputs, kinds) if kind in _DATA_KINDS]
        is_linear = len(data_inputs) == 1 and op.type in _COPY_OPS | _PRODUCT_OPS | _ADDITION_OPS
        if not is_trainable and output.shape.rank == 0 and data_inputs:
            if op.type == "Sum" and self._get_kind(output) is TensorKind.SUM:
                self._count_sources[key] = output
            elif (is_linear or op.type == "Maximum") and id(data_inputs[0]) in self._count_sources:
                self._count_sources[key] = self._count_sources[id(data_inputs[0])]
        is_division = op.type in _DIVISION_OPS and id(inputs[1]) in self._count_sources
        if is_division and kinds[0] in (TensorKind.SUM, TensorKind.PER_EXAMPLE):
            self._counts[key] = (self._count_sources[id(inputs[1])],)
        elif any(id(tensor) in self._counts for tensor in data_inputs):
            is_scaled = op.type in _DIVISION_OPS and kinds[1] not in _DATA_KINDS
            if is_linear or is_scaled or op.type == "Sum" or op.type in _ADDITION_OPS:
                self._counts[key] = self._collect_counts(data_inputs)

    def _get_kind(self, tensor: tf.Tensor) -> TensorKind:
        default = TensorKind.PARAMETER if hasattr(tensor, "assign") else TensorKind.CONSTANT
        return self._kinds.get(id(tensor), (None, default))[1]

    def _infer_output_kind(self, op: OpRecord, kinds: Sequence[TensorKind]) -> TensorKind:
        if op.is_folded_shape:
            return TensorKind.STATISTIC
        if _DATA_KINDS.isdisjoint(kinds):
            reads_variable = op.type == "ReadVariableOp" or TensorKind.PARAMETER in kinds
            return (
                TensorKind.PARAMETER
                if reads_variable and op.type not in _OPAQUE_OPS
                else TensorKind.CONSTANT
            )
        if op.type in _COPY_OPS:
            return kinds[0]
        if op.type in _PRODUCT_OPS | _DIVISION_OPS:
            return self._infer_product_kind(op, kinds)
        if op.type in _ADDITION_OPS:
            return _infer_addition_kind(set(kinds))
        if op.type == "L2Loss" and kinds[0] is TensorKind.PER_EXAMPLE:
            return TensorKind.SUM
        if op.type in _REDUCTION_OPS:
            return _infer_reduction_kind(op, kinds[0])
        is_transposed = op.type == "Transpose" and len(op.outputs[0].shape or ()) == 2
        contracts_batch = op.type == "MatMul" and (
            op.transposes_left or kinds[0] not in _BATCHED_KINDS
        )
        if (
            op.type in _OPAQUE_OPS
            or is_transposed
            or contracts_batch
            or _BATCHED_KINDS.isdisjoint(kinds)
        ):
            return TensorKind.STATISTIC
        return TensorKind.PER_EXAMPLE

    def _infer_product_kind(self, op: OpRecord, kinds: Sequence[TensorKind]) -> TensorKind:
        is_division = op.type in _DIVISION_OPS
        for index in (0,) if is_division else (0, 1):
            kind, factor_kind, factor = kinds[index], kinds[1 - index], op.inputs[1 - index]
            if kind not in _BATCHED_KINDS | _SUMMED_KINDS or factor_kind in _BATCHED_KINDS:
                continue
            if factor_kind is TensorKind.CONSTANT:
                is_normalized = self._is_batch_size(factor, is_division)
            else:
                is_scalar = np.prod([size or 1 for size in getattr(factor, "shape", ())]) == 1
                is_normalized = factor_kind in _DATA_KINDS and (is_scalar or kind in _SUMMED_KINDS)
            if not is_normalized:
                return kind
            return TensorKind.NORMALIZED if kind in _BATCHED_KINDS else TensorKind.STATISTIC
        if _BATCHED_KINDS.isdisjoint(kinds):
            return TensorKind.STATISTIC
        return TensorKind.NORMALIZED if TensorKind.NORMALIZED in kinds else TensorKind.PER_EXAMPLE

    def _is_batch_size(self, constant: tf.Tensor, is_divisor: bool) -> bool:
        """Return whether `constant` divides by the micro-batch's size or its element count.

        Dividing by the global batch size, as for `tf.distribute`, leaves a sum.
        """
        value = tf.get_static_value(constant)
        if value is None:
            return is_divisor
        if np.size(value) != 1 or not (number := abs(float(np.ravel(value)[0]))):
            return False
        is_round = np.isclose(number, float(f"{number:.0e}"), 1e-3)
        if is_round and not is_divisor:  # a coefficient, such as 0.5 or 0.01
            return False
        divisor = number if is_divisor else 1 / number
        multiple = divisor / self._example_count
        is_multiple = round(multiple) > 0 and np.isclose(multiple, round(multiple), 1e-3)
        return bool(is_multiple and not np.isclose(divisor, self._global_batch_size, 1e-3))


_active_detector = contextvars.ContextVar[ReductionDetector | None]("detector", default=None)


def declare_kind(tensor: tf.Tensor, kind: TensorKind) -> None:
    """Set the kind of the result of an opaque computation, if a detector is recording."""
    if detector := _active_detector.get():
        detector.set_kind(tensor, kind)
        if tensor.dtype.is_floating:  # it may depend on a variable, so its sum is no count
            detector._trainable_ids.add(id(tensor))


def has_summed_term(terms: Sequence[tf.Tensor], batch: Nest) -> bool:
    """Return whether one of `terms` has a sum over the examples of `batch`, in the current graph.

    The size of `batch` must be dynamic, so that no constant stands for it.
    """
    detector = ReductionDetector(example_count=sys.maxsize, global_batch_size=sys.maxsize)
    for tensor in tf.nest.flatten(batch, expand_composites=True):
        detector.set_kind(tensor, TensorKind.PER_EXAMPLE)
    detector._propagate_kinds(())
    return not _SUMMED_KINDS.isdisjoint(map(detector._get_kind, terms))


def _infer_addition_kind(kinds: set[TensorKind]) -> TensorKind:
    if kinds & _BATCHED_KINDS:
        return TensorKind.NORMALIZED if TensorKind.NORMALIZED in kinds else TensorKind.PER_EXAMPLE
    if kinds & _SUMMED_KINDS:
        return (
            TensorKind.SUM if kinds <= {TensorKind.SUM, TensorKind.CONSTANT} else TensorKind.MIXED
        )
    return TensorKind.STATISTIC


def _infer_reduction_kind(op: OpRecord, kind: TensorKind) -> TensorKind:
    if kind in _SUMMED_KINDS:
        return kind if op.type in ("Sum", "Mean") else TensorKind.STATISTIC
    axes, rank = tf.get_static_value(op.inputs[1]), op.inputs[0].shape.rank
    if kind not in _BATCHED_KINDS or axes is None or not rank:
        return TensorKind.STATISTIC
    if 0 not in np.ravel(axes) % rank:
        return kind
    return (
        TensorKind.SUM
        if op.type == "Sum" and kind is TensorKind.PER_EXAMPLE
        else TensorKind.STATISTIC
    )
