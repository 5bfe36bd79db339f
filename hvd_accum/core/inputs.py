"""The inputs of a micro-step: its gradients, its weight, and the context of the enclosing step."""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tensorflow as tf

from ..compat.optimizers import scale_gradient
from ..compat.tensorflow import get_tf_variable
from ..compat.types import Gradient, ProcessSetLike, Scalar, Variable
from ..ops.collectives import get_ranks
from ..ops.consistency import compute_checksums
from ..ops.gathered_rows import pop_row_count
from ..ops.transfers import allgather_tensors
from .options import Options
from .parameter import Parameter, ParameterRegistry

if TYPE_CHECKING:
    from .controller import StepController

GradsAndVars = Iterable[tuple["Gradient | None", "Variable"]]

DIFFERENT_DIVISORS_ERROR = (
    "The losses have different divisors, so no single micro-batch weight is exact for all of "
    "them. Specify the weight by passing AccumulationCallback(weight=lambda x, y, sample_weight: "
    "...) to fit."
)
WHOLE_BATCH_RECIPE = (
    "Run the step once per update: pass micro_batch_size=None to hvd.shard, so that "
    "aggregation_frequency is 1, and call each model as hvd.call_micro_batched(model, inputs, "
    "micro_batch_size)."
)
_REDUCED_BY_TAPE = "_hvd_accum_reduced"


class LossWeight(NamedTuple):
    """The divisor of a micro-batch's loss, which is the weight of its gradients."""

    #: A `Scalar`, or None in a copy that must not reference a graph tensor.
    value: Any = 1.0
    #: Whether the loss is a sum over its micro-batch, which makes the update a sum too.
    is_summed: bool = False
    #: With several losses, the ratios of their divisors. One `value` is valid for all of them only
    #: if these are constant.
    proportions: tuple[int, ...] = ()


class BatchSummary(NamedTuple):
    checksum: int
    example_count: int


@dataclass
class StepContext:
    """The settings that `fit` passes to the optimizers inside a `train_step`."""

    #: Returns the weight of a micro-step, if its caller passed no `weight`. It takes the variables,
    #: and the row count of the `allgather_batch` that their gradients passed through, if any.
    get_weight: Callable[[Collection[Variable], tf.Tensor | None], LossWeight] | None = None
    #: Whether `get_weight` applies to every optimizer, not only to those with an
    #: `aggregation_frequency`.
    weights_all_optimizers: bool = False
    #: False if the user has disabled XLA.
    jit_compile: bool | None = None
    first_batch: BatchSummary | None = None
    #: Whether `micro_batch_size="auto"` may run the step several times per update, although K is 1.
    is_split: bool = False
    #: The process set of the model's optimizer.
    process_set: ProcessSetLike | None = None
    #: The controllers that ran a micro-step, in order, and whether each gradient was sparse.
    controllers: dict[StepController, dict[Parameter, bool]] = field(default_factory=dict)
    #: The controllers whose `apply_gradients` was called. None outside a `train_step`.
    applied_controllers: set[StepController] | None = None


class _ThreadState(threading.local):
    context: StepContext | None = None


_thread_state = _ThreadState()


def get_step_context() -> StepContext:
    return _thread_state.context or StepContext()


@contextlib.contextmanager
def use_step_context(context: StepContext) -> Iterator[None]:
    outer_context, _thread_state.context = _thread_state.context, context
    try:
        yield
    finally:
        _thread_state.context = outer_context


def mark_reduced(variable: Variable, gradient: Gradient, ranks: list[int]) -> None:
    """Record that a tape has reduced `gradient` over `ranks`, to prevent a second reduction."""
    values = weakref.ref(getattr(gradient, "values", gradient))
    vars(get_tf_variable(variable))[_REDUCED_BY_TAPE] = values, ranks


def validate_gradients(
    pairs: GradsAndVars, parameters: ParameterRegistry, options: Options
) -> tuple[dict[Parameter, Gradient], bool]:
    """Return the validated gradients by parameter, and whether a tape has reduced them all.

    A gradient counts as reduced only if it is the tape's unmodified result.
    """
    gradients: dict[Parameter, Gradient] = {}
    is_reduced, modified_parameters = True, []
    for original, variable in pairs:
        if original is None:
            continue
        parameter = parameters.get_parameter(variable)
        if parameter in gradients:
            raise ValueError(
                f"{parameter.name} is listed twice in grads_and_vars. Sum its gradients and pass "
                "one pair."
            )
        gradient = parameter.validate_gradient(original)
        values, ranks = vars(parameter.storage).pop(_REDUCED_BY_TAPE, (None, ()))
        if values is None or ranks != get_ranks(options.process_set):
            is_reduced &= parameter.is_local
        else:
            is_reduced &= (is_unchanged := values() is getattr(original, "values", original))
            if options.sums_ranks and is_unchanged:  # the ranks' terms add up to the tape's result
                gradient = scale_gradient(gradient, 1 / len(ranks))
            elif options.sums_ranks:
                modified_parameters.append(parameter)
        if options.sparse_as_dense:
            gradient = parameter.densify_gradient(gradient)
        gradients[parameter] = gradient
    if modified_parameters:
        factor = _compute_replica_factor(
            [gradients[p] for p in modified_parameters], options.process_set
        )
        gradients |= {p: scale_gradient(gradients[p], factor) for p in modified_parameters}
    return gradients, is_reduced


def _compute_replica_factor(
    gradients: list[Gradient], process_set: ProcessSetLike | None
) -> tf.Tensor:
    """Return 1/N if `gradients` are equal on all ranks, and 1 otherwise. Collective.

    A tape has reduced other gradients of the same variables. Only the values show whether
    `gradients` were derived from those, for example by clipping, or are local and unrelated.
    """
    checksums = compute_checksums([getattr(g, "values", g) for g in gradients])
    (gathered,) = allgather_tensors([checksums[None]], process_set=process_set)
    are_equal = tf.reduce_all(tf.equal(gathered, checksums))
    return tf.where(are_equal, tf.constant(1 / len(get_ranks(process_set)), tf.float64), 1)


def validate_weight(
    weight: Scalar | None, options: Options, variables: Collection[Variable], frequency: int
) -> LossWeight:
    """Return the `LossWeight` from `weight`, or else from the step context or `allgather_batch`.

    Its `value` is a float, or a float64 tensor in a graph.
    """
    if weight is not None and not options.accepts_weights:
        raise ValueError(
            "weight requires an optimizer that averages, but this optimizer sums (op=Sum, or "
            "backward_passes_per_step without average_aggregated_gradients=True); got "
            f"weight={weight!r}. Omit weight, or use aggregation_frequency with op=Average."
        )
    context = get_step_context()
    uses_context = context.weights_all_optimizers or not options.reduces_in_compute_gradients
    if (row_count := pop_row_count(variables)) is not None:
        _validate_gathered_step(options, frequency)
    if weight is not None:
        loss_weight = LossWeight(weight)
    elif context.get_weight and options.accepts_weights and uses_context:
        loss_weight = context.get_weight(variables, row_count)
    elif row_count is not None:
        loss_weight = LossWeight(row_count)
    else:
        return LossWeight()
    value = loss_weight.value
    shape = value.shape if tf.is_tensor(value) else tf.TensorShape(np.shape(value))
    if not shape.is_compatible_with(()):
        raise ValueError(f"weight must be a scalar for the micro-batch; got shape {shape}.")
    if tf.is_tensor(value) and not tf.executing_eagerly():
        return loss_weight._replace(value=tf.cast(tf.reshape(value, ()), tf.float64))
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"weight must be finite and not negative; got {float(value)}.")
    return loss_weight._replace(value=float(value))


def _validate_gathered_step(options: Options, frequency: int) -> None:
    """Raise `ValueError` unless the optimizer is exact for a loss that uses `allgather_batch`."""
    if frequency != 1:
        raise ValueError(
            "This loss uses hvd.allgather_batch. With aggregation_frequency above 1, it would "
            f"cover only part of the batch. {WHOLE_BATCH_RECIPE}"
        )
    if not options.accepts_weights:
        raise ValueError(
            "The gradient of hvd.allgather_batch requires an optimizer that averages. Omit op=Sum "
            "and backward_passes_per_step."
        )
