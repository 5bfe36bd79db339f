"""The validated and normalized arguments of `DistributedOptimizer`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import SupportsIndex

import numpy as np

from ..compat.optimizers import GradientPairs
from ..compat.types import Gradient, Optimizer, ProcessSetLike, Variable
from ..ops.allreduce import ReduceOp, resolve_reduce_op
from ..ops.compression import Codec, Compression, CompressionLike, resolve_codec
from .types import DataCursorLike

FrequencySetting = int | Callable[[int], int]
#: A function from (gradient, variable) pairs to such pairs.
GradientTransform = Callable[[GradientPairs], Iterable[tuple[Gradient, Variable]]]


class DataFrequency(int):
    """A K from `hvd.shard`, whose `cursor` links the optimizer to that dataset."""

    cursor: DataCursorLike

    def __new__(cls, frequency: int, cursor: DataCursorLike) -> DataFrequency:
        instance = super().__new__(cls, frequency)
        instance.cursor = cursor
        return instance

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


@dataclass(frozen=True)
class Options:
    """The settings of one distributed optimizer, as `parse_options` returns them."""

    #: K, or None if the user passed neither `aggregation_frequency` nor `backward_passes_per_step`.
    frequency: FrequencySetting | None
    #: True with `backward_passes_per_step`: schedules and `global_step` count micro-steps.
    counts_micro_steps: bool
    sums_window: bool
    sums_ranks: bool
    codec: Codec
    transform: GradientTransform | None
    skip_nonfinite: bool
    sparse_as_dense: bool
    through_host: bool
    use_locking: bool
    process_set: ProcessSetLike | None
    scale_local_gradients: bool
    name: str | None
    jit_compile: bool | None
    shard_update: bool
    #: The number of windows between two synchronizations under local SGD; otherwise 0.
    sync_every: int
    outer_optimizer: Optimizer | None

    @property
    def reduces_to_owners(self) -> bool:
        """Whether each gradient is reduced only to the rank that owns its variable.

        A transform needs the full gradient on every rank, and so do compression residuals.
        """
        return self.shard_update and not self.transform and self.codec == Compression.none

    @property
    def allows_large_buckets(self) -> bool:
        """Whether large buckets may be used.

        Compression works per tensor, so it would have to split a large bucket again.
        """
        return self.codec == Compression.none

    @property
    def reduces_in_compute_gradients(self) -> bool:
        return self.counts_micro_steps or self.frequency is None

    @property
    def accepts_weights(self) -> bool:
        return not (self.sums_window or self.sums_ranks)


def parse_options(
    aggregation_frequency: FrequencySetting | None = None,
    *,
    backward_passes_per_step: FrequencySetting | None = None,
    average_aggregated_gradients: bool | None = None,
    average: bool | None = None,
    op: int | None = None,
    compression: CompressionLike = Compression.none,
    transform: GradientTransform | None = None,
    skip_nonfinite: bool = False,
    jit_compile: bool | None = None,
    shard_update: bool = False,
    sync_every: int | None = None,
    outer_optimizer: Optimizer | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSetLike | None = None,
    scale_local_gradients: bool = True,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Variable]] | None = None,
) -> Options:
    """Validate the options of `DistributedOptimizer`, which documents them, and normalize them."""
    counts_micro_steps = backward_passes_per_step is not None
    if counts_micro_steps and aggregation_frequency is not None:
        raise ValueError(
            "Pass aggregation_frequency or backward_passes_per_step, not both; got "
            f"{aggregation_frequency!r} and {backward_passes_per_step!r}. Both set K: the first "
            "averages a window, and the second sums it as Horovod does."
        )
    if aggregation_frequency is not None and average_aggregated_gradients is False:
        raise ValueError(
            "aggregation_frequency always averages a window; got "
            "average_aggregated_gradients=False. To sum the window, use backward_passes_per_step."
        )
    frequency = backward_passes_per_step if counts_micro_steps else aggregation_frequency
    if frequency is not None:
        option_name = "backward_passes_per_step" if counts_micro_steps else "aggregation_frequency"
        frequency = validate_frequency(frequency, option_name)
    reduce_op = resolve_reduce_op(op, average)
    if reduce_op not in (ReduceOp.Average, ReduceOp.Sum):
        raise ValueError(
            f"Gradients can only be averaged or summed; got op={reduce_op.name}. Pass op=Average "
            "or op=Sum."
        )
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be a function of grads_and_vars; got {transform!r}.")
    if outer_optimizer is not None and sync_every is None:
        raise ValueError(
            "outer_optimizer needs sync_every; got sync_every=None. Pass the number of windows "
            "between two synchronizations."
        )
    if hasattr(outer_optimizer, "flush"):
        raise ValueError(
            "outer_optimizer must be a plain optimizer; got a DistributedOptimizer. Pass the "
            "optimizer without wrapping it."
        )
    if sync_every is not None and (shard_update or reduce_op is ReduceOp.Sum):
        raise ValueError(
            f"With sync_every={sync_every!r}, each rank updates all variables and the weight "
            f"changes are averaged; got shard_update={shard_update} and op={reduce_op.name}. Omit "
            "shard_update and op=Sum."
        )
    _validate_horovod_hints(reduce_op, gradient_predivide_factor, num_groups, groups)
    return Options(
        frequency=frequency,
        counts_micro_steps=counts_micro_steps,
        sums_window=counts_micro_steps and not average_aggregated_gradients,
        sums_ranks=reduce_op is ReduceOp.Sum,
        codec=resolve_codec(compression, for_optimizer=True),
        transform=transform,
        skip_nonfinite=skip_nonfinite,
        sparse_as_dense=sparse_as_dense,
        through_host="cpu" in device_dense.lower(),
        use_locking=use_locking,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
        name=name,
        jit_compile=jit_compile,
        shard_update=shard_update,
        sync_every=0 if sync_every is None else validate_count(sync_every, "sync_every"),
        outer_optimizer=outer_optimizer,
    )


def _validate_horovod_hints(
    op: ReduceOp, predivide_factor: float, num_groups: int, groups: object
) -> None:
    """Reject invalid values of Horovod's `gradient_predivide_factor`, `num_groups` and `groups`.

    Valid values have no effect, because gradients are always summed in at least float32 and sent in
    buckets.
    """
    if predivide_factor != 1 and (op is not ReduceOp.Average or predivide_factor <= 0):
        raise ValueError(
            "gradient_predivide_factor must be positive, and needs op=Average; got "
            f"{predivide_factor!r} with op={op.name}."
        )
    is_group_count = isinstance(groups, int) and groups > 0
    if num_groups < 0 or not (groups is None or is_group_count or isinstance(groups, list)):
        raise ValueError(
            "groups must be a positive int or a list of lists of variables, and num_groups must "
            f"not be negative; got groups={groups!r} and num_groups={num_groups!r}."
        )


def validate_frequency(setting: object, name: str) -> FrequencySetting:
    if callable(setting) or isinstance(setting, DataFrequency):
        return setting
    return validate_count(setting, name, may_be_function=True)


def validate_count(
    value: object, name: str, may_be_function: bool = False, minimum: int = 1
) -> int:
    """Return `value` as an int of at least `minimum`, or raise an error that names `name`."""
    alternative = ", or a function that returns one" if may_be_function else ""
    message = f"{name} must be an int of at least {minimum}{alternative}; got {value!r}."
    if isinstance(value, bool | np.bool_) or not isinstance(value, SupportsIndex):
        raise TypeError(message)
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(message) from None
    if count < minimum:
        raise ValueError(message)
    return count
