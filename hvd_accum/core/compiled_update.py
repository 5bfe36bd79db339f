"""XLA compilation of the optimizer's update, where the speedup justifies the compile time.

Keras's newer optimizers make a dozen passes over each variable, and their scatter ops put an
embedding table into copy-on-read mode, in which every forward pass copies it. XLA makes one pass,
and scatters in place.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import tensorflow as tf

from ..compat.optimizers import GradientPairs, OptimizerAdapter
from ..compat.tensorflow import get_tf_variable, is_session_program, is_under_xla
from ..compat.types import Gradient, Variable
from .types import OpNest

#: Below this mean variable size, the passes fit in the cache and compilation costs more than it
#: saves.
_MIN_MEAN_ELEMENTS = 1 << 16
_MIN_PADDED_ROWS = 1 << 12

#: A dense gradient, or the padded (rows, indices) of a sparse one.
_CompiledInput: TypeAlias = "tf.Tensor | tuple[tf.Tensor, ...]"


def _count_elements(variables: Sequence[Variable]) -> int:
    return sum(math.prod(get_tf_variable(variable).shape.as_list()) for variable in variables)


def is_mostly_sparse(variables: Sequence[Variable], tables: Sequence[Variable]) -> bool:
    """Return whether `tables`, the variables with sparse gradients, hold most elements.

    If they do not, a compiled update receives their gradients as dense tensors.
    """
    return 2 * _count_elements(tables) > _count_elements(variables)


def should_compile(
    adapter: OptimizerAdapter,
    variables: Sequence[Variable],
    tables: Sequence[Variable],
    jit_compile: bool | None,
) -> bool:
    """Return whether to compile the update of `variables` with XLA.

    With `jit_compile=None`, the result depends on the mean size of the variables.
    """
    if jit_compile is False or not variables:
        return False
    is_faster = jit_compile or _count_elements(variables) >= _MIN_MEAN_ELEMENTS * len(variables)
    # XLA requires all variables on one device.
    devices = {get_tf_variable(v).device for v in (*variables, *adapter.get_state_variables())}
    is_sparse = is_mostly_sparse(variables, tables)
    return is_faster and len(devices) == 1 and adapter.can_compile(variables, is_sparse)


@contextlib.contextmanager
def preserve_variables(variables: Sequence[tf.Variable]) -> Iterator[None]:
    """Restore the values of `variables` when the block exits.

    This resets the optimizer's counters, so that the next stage belongs to the same update.
    """
    values = [variable.read_value() for variable in variables]
    yield
    for variable, value in zip(variables, values):
        variable.assign(value)


def apply_compiled(
    adapter: OptimizerAdapter,
    pairs: GradientPairs,
    apply: Callable[[GradientPairs], OpNest],
    jit_compile: bool | None,
    stage_indices: Mapping[int, int],
) -> OpNest:
    """Call `apply(pairs)`, compiled with XLA in an uncompiled graph if `should_compile` is true.

    `stage_indices` maps the id of each `tf.Variable` to the stage in which its gradient arrives.
    """
    if tf.executing_eagerly() or is_session_program() or is_under_xla():
        return apply(pairs)
    gradients, variables = [g for g, _ in pairs], [v for _, v in pairs]
    tables = [variable for gradient, variable in pairs if isinstance(gradient, tf.IndexedSlices)]
    if not should_compile(adapter, variables, tables, jit_compile):
        return apply(pairs)

    # XLA recompiles for each new shape, so sparse gradients are densified or padded to a few
    # lengths.
    keeps_rows = is_mostly_sparse(variables, tables)
    inputs = _pad_rows(gradients) if keeps_rows else list(map(tf.convert_to_tensor, gradients))

    # A compiled function waits for all its inputs, so each stage is a separate function.
    stages = collections.defaultdict(list)
    for gradient, variable in zip(inputs, variables):
        index = stage_indices.get(id(get_tf_variable(variable)), 0) if adapter.is_separable() else 0
        stages[index].append((gradient, variable))
    counters = adapter.get_non_slot_state(variables) if len(stages) > 1 else []
    for index, stage_pairs in sorted(stages.items()):
        _call_compiled(apply, stage_pairs, counters if index < max(stages) else [])
    return None


def _call_compiled(
    apply: Callable[[GradientPairs], OpNest], pairs: GradientPairs, preserved: list[tf.Variable]
) -> None:
    @functools.partial(tf.function, jit_compile=True, autograph=False)
    def apply_stage(inputs: list[_CompiledInput]) -> None:
        with preserve_variables(preserved):
            apply([(_rebuild_gradient(g, v), v) for g, (_, v) in zip(inputs, pairs)])

    apply_stage([gradient for gradient, _ in pairs])


def _pad_rows(gradients: list[Gradient]) -> list[_CompiledInput]:
    """Replace each sparse gradient by (rows, indices), padded to a power-of-two length."""
    row_counts = [tf.size(g.indices) for g in gradients if isinstance(g, tf.IndexedSlices)]
    with tf.device("/CPU:0"):
        max_row_count = tf.cast(tf.maximum(tf.reduce_max(row_counts), _MIN_PADDED_ROWS), tf.float64)
        length = tf.cast(
            2 ** tf.math.ceil(tf.math.log(max_row_count - 0.5) / math.log(2)), tf.int32
        )

    def pad_gradient(gradient: tf.IndexedSlices) -> tuple[tf.Tensor, ...]:
        padding = length - tf.size(gradient.indices)  # zeros, which are added to row 0
        return tuple(  # tf.pad has no GPU kernel for int64
            tf.concat([part, tf.zeros([padding, *part.shape.as_list()[1:]], part.dtype)], 0)
            for part in (gradient.values, gradient.indices)
        )

    return [pad_gradient(g) if isinstance(g, tf.IndexedSlices) else g for g in gradients]


def _rebuild_gradient(gradient: _CompiledInput, variable: Variable) -> Gradient:
    if not isinstance(gradient, tuple):
        return gradient
    return tf.IndexedSlices(
        *gradient, tf.constant(get_tf_variable(variable).shape.as_list(), tf.int64)
    )
