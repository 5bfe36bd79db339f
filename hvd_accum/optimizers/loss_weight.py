"""Recording the denominator of a micro-batch's loss, which is the weight of its micro-step."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import tensorflow as tf

from ..compat import keras_models as internals
from ..compat.patches import Method, override_attributes
from ..compat.tensorflow import Nest, apply_autograph, skip_autograph
from ..compat.types import Model, Scalar, Variable
from ..core.inputs import DIFFERENT_DIVISORS_ERROR, LossWeight
from .loss_reduction import LossReduction, ReductionDetector, TensorKind

if TYPE_CHECKING:
    import keras

#: Computes the weight of a micro-batch from `(x, y, sample_weight)`.
WeightFunction: TypeAlias = Callable[[Nest, Nest, Nest], Scalar]

#: The `LossDenominator.value` of a loss that is a sum.
_SUMMED = object()
_UNMASKED_COUNT = "its number of unmasked elements"
_BATCH_SIZE = "the batch size"

_is_ignoring_losses = contextvars.ContextVar("is_ignoring_losses", default=False)


@contextlib.contextmanager
def ignore_losses() -> Iterator[None]:
    """Do not record the losses that are called inside the context, which traces another graph."""
    token = _is_ignoring_losses.set(True)
    try:
        yield
    finally:
        _is_ignoring_losses.reset(token)


class LossDenominator(NamedTuple):
    """The value by which one loss was divided."""

    loss_name: str
    #: What `value` counts. Denominators of different kinds are equal only by chance.
    kind: str
    value: tf.Tensor | object
    #: The ratio of `value` to the batch size, if it is constant.
    elements_per_example: int = 1


class LossWeightRecorder:
    """Records the loss denominators of one training step, while it is traced or run eagerly."""

    def __init__(
        self,
        model: Model,
        data: Nest,
        weight_function: WeightFunction | None,
        detector: ReductionDetector | None,
    ) -> None:
        """Pass a `detector` for a custom `train_step`, which may reduce its loss itself."""
        self._model, self._detector = model, detector
        self._data = data
        self._weight_function = weight_function
        #: The denominators of the losses that were passed to `compile`, and of all other losses.
        self._compiled_denominators: list[LossDenominator] = []
        self._other_denominators: list[LossDenominator] = []
        #: The list that the next loss call appends to.
        self._active_list = self._other_denominators
        self._previous_denominators: list[LossDenominator] = []

    @contextlib.contextmanager
    def record_losses(self) -> Iterator[None]:
        """Record each call of a Keras loss until the context exits."""
        loss_class = internals.get_keras_module(self._model).losses.Loss
        container = internals.get_compiled_loss(self._model)
        with contextlib.ExitStack() as stack:
            wrapper = self._wrap_loss_call(loss_class.__call__)
            stack.enter_context(override_attributes(loss_class, __call__=wrapper))
            if container is not None:
                wrapper = self._wrap_container_call(type(container).__call__)
                stack.enter_context(override_attributes(type(container), __call__=wrapper))
            if self._detector:
                stack.enter_context(self._detector.record_step(self._data))
            yield

    def _wrap_container_call(self, original: Method) -> Method:
        @skip_autograph
        def call_container(*args: Any, **kwargs: Any) -> tf.Tensor:
            with override_attributes(self, _active_list=self._compiled_denominators):
                return original(*args, **kwargs)

        return call_container

    def _wrap_loss_call(self, original: Method) -> Method:
        @skip_autograph
        def call_loss(
            loss: keras.losses.Loss, y_true: Nest, y_pred: Nest, sample_weight: Nest = None
        ) -> tf.Tensor:
            if _is_ignoring_losses.get():
                return original(loss, y_true, y_pred, sample_weight)
            nested: list[LossDenominator] = []
            unreduced, compute_values = [], loss.call

            @skip_autograph
            def record_values(*args: Any) -> tf.Tensor:
                unreduced.append(apply_autograph(compute_values)(*args))
                return unreduced[0]

            with (
                override_attributes(loss, call=record_values),
                override_attributes(self, _active_list=nested),
            ):
                result = original(loss, y_true, y_pred, sample_weight)
            if unreduced[0].shape.rank == 0:  # `call` reduced it, possibly through other losses
                self._active_list += _filter_means(nested) or [
                    self._get_batch_denominator(loss.name)
                ]
            else:
                denominator = _compute_denominator(loss, unreduced[0], y_pred, sample_weight)
                self._active_list.append(denominator)
                if self._detector and denominator.value is not _SUMMED:
                    self._detector.set_kind(result, TensorKind.STATISTIC)
            return result

        return call_loss

    def _get_batch_denominator(self, loss_name: str) -> LossDenominator:
        """Return the denominator of a mean over the examples."""
        first = next(leaf for leaf in tf.nest.flatten(self._data) if leaf is not None)
        count = first.nrows() if isinstance(first, tf.RaggedTensor) else tf.shape(first)[0]
        return LossDenominator(loss_name, _BATCH_SIZE, count)

    def compute_weight(
        self, variables: Collection[Variable], row_count: tf.Tensor | None = None
    ) -> LossWeight:
        """Return the weight for the losses that were recorded since the previous call.

        Each optimizer of a GAN therefore gets the weight of its loss. `row_count` is the weight
        that `allgather_batch` requires, if the loss depends on it.
        """
        # A summed loss that user code called directly is ignored, since that code may divide it.
        denominators = self._previous_denominators = (
            self._compiled_denominators[:]
            or _filter_means(self._other_denominators)
            or self._previous_denominators
        )
        self._compiled_denominators.clear()
        self._other_denominators.clear()
        if self._weight_function:
            unpack = internals.get_keras_module(self._model).utils.unpack_x_y_sample_weight
            return LossWeight(apply_autograph(self._weight_function)(*unpack(self._data)))
        is_summed = any(denominator.value is _SUMMED for denominator in denominators)
        kind, counts = LossReduction(TensorKind.STATISTIC)
        if self._detector and not is_summed:
            kind, counts = self._detector.detect_reduction(variables)
        masked = [
            LossDenominator("a masked mean", _UNMASKED_COUNT, c) for c in counts if c is not None
        ]
        if masked:
            unmasked = denominators or [self._get_batch_denominator("another term of the loss")]
            denominators = masked + unmasked if len(masked) < len(counts) else masked
        if row_count is not None:
            is_mean = all(denominator.kind.startswith(_BATCH_SIZE) for denominator in denominators)
            if kind is not TensorKind.STATISTIC or not is_mean:
                raise ValueError(
                    "The loss of this train_step uses hvd.allgather_batch, but has a sum, a masked "
                    "mean or a weighted mean over this rank's rows. Pass the terms and the mask of "
                    "each row to hvd.allgather_batch, and reduce its results."
                )
            return LossWeight(row_count)
        if kind is TensorKind.SUM:
            return LossWeight(is_summed=True)
        if kind is TensorKind.MIXED:
            raise ValueError(
                "The loss of this train_step adds a sum over the examples to a mean or to a "
                "regularizer, which would count once per micro-batch. Use only means, or pass "
                "weight= to apply_gradients to average the micro-batches."
            )
        first, *remaining = denominators or [self._get_batch_denominator("loss")]
        for other in remaining:
            if other.kind != first.kind:
                raise ValueError(
                    f"{first.loss_name} is divided by {first.kind}, and {other.loss_name} by "
                    f"{other.kind}. {DIFFERENT_DIVISORS_ERROR}"
                )
        if first.value is _SUMMED:
            if self._model.losses:
                raise ValueError(
                    f"The loss {first.loss_name!r} is a sum, but the model also has regularizers "
                    "or add_loss terms, which would count once per micro-batch. Use a mean "
                    "reduction, or weight decay."
                )
            return LossWeight(is_summed=True)
        weight = first_value = tf.cast(first.value, tf.float64)
        for other in remaining:
            is_proportional = tf.equal(
                tf.cast(other.value, tf.float64) * first.elements_per_example,
                first_value * other.elements_per_example,
            )
            if tf.executing_eagerly() and not is_proportional:
                raise ValueError(DIFFERENT_DIVISORS_ERROR)
            # XLA drops assertions, so gradient synchronization reports this NaN instead.
            weight = tf.where(is_proportional, weight, tf.constant(float("nan"), tf.float64))
        multiples = [d.elements_per_example for d in denominators] if remaining else []
        return LossWeight(weight, proportions=tuple(n // math.gcd(*multiples) for n in multiples))


def _filter_means(denominators: list[LossDenominator]) -> list[LossDenominator]:
    return [denominator for denominator in denominators if denominator.value is not _SUMMED]


def _compute_denominator(
    loss: keras.losses.Loss, values: tf.Tensor, y_pred: Nest, sample_weight: Nest
) -> LossDenominator:
    """Return the value by which `loss.reduction` divides the sum of the unreduced `values`."""
    name = loss.name or type(loss).__name__
    if loss.reduction in (None, "none", "sum"):
        return LossDenominator(name, "nothing", _SUMMED)
    masks = [mask for mask in map(internals.get_keras_mask, (y_pred, values)) if mask is not None]
    mask = tf.cast(masks[0] & masks[-1], tf.float64) if masks else None
    if loss.reduction == "mean_with_sample_weight" and sample_weight is not None:
        weights = tf.cast(sample_weight, tf.float64)
        if mask is not None:
            rank = max(mask.shape.rank, weights.shape.rank)
            weights = _expand_to_rank(weights, rank) * _expand_to_rank(mask, rank)
        return LossDenominator(name, "the sum of its sample weights", tf.reduce_sum(weights))
    if mask is not None:
        count = tf.reduce_sum(mask)
        if loss.reduction != "mean_with_sample_weight":  # one mask entry may cover many values
            count *= tf.math.divide_no_nan(_count_elements(values), _count_elements(mask))
        return LossDenominator(name, _UNMASKED_COUNT, count)
    elements_per_example = values.shape[1:].num_elements()
    kind = _BATCH_SIZE if elements_per_example else f"{_BATCH_SIZE} times a variable length"
    return LossDenominator(name, kind, _count_elements(values), elements_per_example or 1)


def _count_elements(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.size(tensor, out_type=tf.int64), tf.float64)


def _expand_to_rank(tensor: tf.Tensor, rank: int) -> tf.Tensor:
    return tensor[(..., *[tf.newaxis] * (rank - tensor.shape.rank))]
