"""The sum of the gradients of one window on one rank.

For each variable, a window holds the sum of `weight / reference_weight * gradient` over its
micro-steps, where the reference weight is that of the first one. Equal weights thus multiply by
exactly 1, and the weighted mean over ranks is `Σ reference_weight * sum / Σ weight_sum`.

The window's other values are in one float64 vector, the *state*: the scalars below, then a count of
the gradients that each parameter and each buffer has received. A micro-step only adds to it.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from ..compat.tensorflow import disable_cond_lowering, is_under_xla, to_array
from ..compat.types import Gradient, Scalar
from ..ops.buckets import Bucket
from ..ops.control_flow import (
    control_dependencies,
    create_local_variable,
    get_constant,
    get_host_device,
    read_variable,
    to_host_value,
    unstack_vector,
    where,
    write_variable,
)
from ..ops.store import GradientStore, merge_rows
from .buffer_registry import BufferRegistry, Towers
from .buffers import (
    ADD,
    REPLACE,
    REPLACE_SCALED,
    SKIP,
    GradientBuffer,
    SparseGradientBuffer,
)
from .parameter import HEADER_LENGTH, STATE_LENGTH, Parameter, ParameterRegistry
from .types import ArrayValue, OpNest

#: Indices in the state. The last three count micro-steps: those with a negative or NaN weight,
#: those that failed with only some gradients added, and those that no tape had reduced.
WEIGHT_SUM, REFERENCE_WEIGHT, INVALID_WEIGHTS, PARTIAL_STEPS, UNREDUCED_STEPS = range(5)
#: The weighted sum of the losses that were captured for the logs, and the sum of their weights.
LOSS_SUM, LOSS_WEIGHT_SUM = range(5, HEADER_LENGTH)

#: Merging rows blocks the host until the device is done, so row lists below this size are not
#: merged.
_MIN_MERGED_ROW_BYTES = 64 << 20

#: The (indices, scaled rows, weight ratio) of one sparse gradient.
_RowTerm: TypeAlias = "tuple[tf.Tensor, tf.Tensor, Scalar]"
#: What a compiled step returns: a tensor for a bucket, or a `_RowTerm` for a parameter.
_ReturnedTerm: TypeAlias = "tf.Tensor | _RowTerm"


class StepWeight(NamedTuple):
    """The values derived from one micro-step's weight. Eagerly, they are NumPy values."""

    #: False for a weight of 0 or an invalid one. Such a micro-step adds nothing, even NaN.
    is_positive: tf.Tensor
    #: Whether no earlier micro-step of the window had a positive weight.
    is_first: tf.Tensor
    #: The factor applied to the gradients: `weight / reference_weight`.
    ratio: tf.Tensor
    #: The increments of WEIGHT_SUM, REFERENCE_WEIGHT and INVALID_WEIGHTS.
    increments: list[tf.Tensor]


class GradientAccumulator:
    """The shadow variables and the state vector of the current window."""

    def __init__(self, parameters: ParameterRegistry, allows_large_buckets: bool) -> None:
        self._parameters = parameters
        self._allows_large_buckets = allows_large_buckets
        self.buffers = BufferRegistry(parameters)
        self._state: tf.Variable | None = None
        self._initial_state = np.zeros(HEADER_LENGTH)
        # The unbuffered terms, which are not stored in a variable: sums from a checkpoint that have
        # no buffer yet, and terms that a compiled step returned.
        self._restored_sums: dict[Parameter, Gradient] = {}
        self._returned_buckets = GradientStore()
        self._returned_rows: dict[Parameter, list[_RowTerm]] = collections.defaultdict(list)

    def add_gradients_fused(
        self,
        towers: Towers,
        weight: Scalar,
        is_reduced: bool,
        returns_sparse: bool = False,
        returns_dense: bool = False,
    ) -> tuple[tf.Operation, dict[Bucket | Parameter, _ReturnedTerm]]:
        """Add one micro-step under XLA, with static shapes, no branch and no host read.

        Return the op, and the terms that the compiled step must output for `add_returned_terms`.
        With `returns_sparse` these include the sparse rows, because a list cannot grow under XLA.
        With `returns_dense` they include the buckets, because a window of one micro-step needs no
        shadow variables. Either flag requires a single tower.
        """
        gradients, counter_indices = self._count_gradients(towers, is_reduced)
        dense = [
            {
                parameter: parameter.densify_gradient(gradient)
                for parameter, gradient in tower.items()
                if not (returns_sparse and parameter.is_sparse)
            }
            for tower in gradients
        ]
        packed: dict[Any, tf.Tensor] = {} if returns_dense else self._pack_gradients(dense)
        step_weight, gradient_counts = self._compute_step_weight(weight, len(towers), packed)

        def scale_term(term: tf.Tensor) -> tf.Tensor:
            scaled = term * tf.cast(step_weight.ratio, term.dtype)
            return tf.where(step_weight.is_positive, scaled, tf.zeros((), term.dtype))

        ops = [
            buffer.add_gradient_fused(scale_term(term), gradient_counts[index] <= 0)
            for index, (buffer, term) in enumerate(packed.items())
        ]
        returned: dict[Bucket | Parameter, _ReturnedTerm] = {
            parameter: (rows.indices, scale_term(rows.values), step_weight.ratio)
            for parameter, rows in gradients[0].items()
            if parameter not in dense[0]
        }
        if returns_dense:
            for bucket, members in self.buffers.plan_buckets(dense[0]):
                returned[bucket] = scale_term(bucket.pack([dense[0][p] for p in members]))
        counter_indices += [buffer.counter_index for buffer in packed]
        with control_dependencies(ops):
            return self._update_state(step_weight, counter_indices), returned

    def add_returned_terms(self, terms: Iterable[tuple[Bucket | Parameter, _ReturnedTerm]]) -> None:
        """Store the `terms` that a compiled step returned, without waiting for their values."""
        for key, term in terms:
            if isinstance(key, Bucket):
                self._returned_buckets.add(key, term, is_writable=True)
                continue
            (row_terms := self._returned_rows[key]).append(term)
            row_count = sum(len(indices) for indices, _, _ in row_terms)
            table_bytes = key.spec.size * key.wide_dtype.size
            if row_count * table_bytes > key.shape[0] * max(2 * table_bytes, _MIN_MERGED_ROW_BYTES):
                row_terms[:] = [(*merged, 1.0) for merged in _merge_row_lists(row_terms)]

    def add_gradients(
        self,
        towers: Towers,
        weight: Scalar,
        is_reduced: bool = False,
        on_added: Callable[[StepWeight, dict[GradientBuffer, OpNest]], OpNest] | None = None,
    ) -> tf.Operation:
        """Add one micro-step without XLA, each bucket as soon as its gradients are computed.

        `on_added` receives the op of each buffer, and may trace more ops, which run before the
        state is updated.
        """
        gradients, counter_indices = self._count_gradients(towers, is_reduced)
        packed = self._pack_gradients(gradients)
        # Run-time validation of the gradients comes first, so that an invalid one changes nothing.
        validated = [g for tower in towers for g in tower.values() if _is_validated_at_run_time(g)]
        with tf.device(self.host_device), control_dependencies(validated):
            step_weight, gradient_counts = self._compute_step_weight(weight, len(towers), packed)
            replace_mode = where(step_weight.is_first, REPLACE, REPLACE_SCALED, tf.int32)
            modes = where(gradient_counts > 0, ADD, replace_mode, tf.int32)
            modes = unstack_vector(
                where(step_weight.is_positive, modes, SKIP, tf.int32), len(packed)
            )
            negative_ratios = {
                dtype: where(step_weight.is_positive, -step_weight.ratio, 0, dtype)
                for dtype in {gradient.dtype for gradient in packed.values()}
            }
            with control_dependencies(gradient_counts, list(packed.values())[:1]):
                start_op = self._add_to_state([PARTIAL_STEPS], get_constant(1, tf.float64))
        ops = {}
        with self.get_conditional_scope(), control_dependencies(start_op):
            for (buffer, gradient), mode in zip(packed.items(), modes):
                with tf.device(buffer.device or None):
                    ops[buffer] = buffer.add_gradient(
                        gradient, mode, negative_ratios[gradient.dtype]
                    )
        counter_indices += [buffer.counter_index for buffer in packed]
        callback_ops = on_added and on_added(step_weight, ops)
        with tf.device(self.host_device), control_dependencies(start_op, ops, callback_ops):
            return self._update_state(step_weight, counter_indices, partial_steps=-1.0)

    def add_loss(self, loss: tf.Tensor | None, weight: Scalar) -> None:
        """Add a micro-step's float64 `loss`, if it was captured for the logs."""
        if loss is not None:
            terms = tf.stack([loss, tf.ones_like(loss)]) * weight
            self._add_to_state([LOSS_SUM, LOSS_WEIGHT_SUM], where(weight > 0, terms, 0))

    def _count_gradients(self, towers: Towers, is_reduced: bool) -> tuple[Towers, list[int]]:
        """Return the gradients, and the indices of the state counters to increment.

        A sparse gradient is densified if its parameter has ever had a dense one.
        """
        if not self.buffers and self._state is None:
            self.buffers.has_large_buckets = self._allows_large_buckets and is_under_xla()
        counter_indices = [] if is_reduced else [UNREDUCED_STEPS]
        for tower in towers:
            for parameter, gradient in tower.items():
                is_sparse = isinstance(gradient, tf.IndexedSlices)
                parameter.is_sparse = is_sparse and parameter.is_sparse is not False
                counter_indices.append(parameter.counter_index + (1 if is_sparse else 0))
        return [
            {p: g if p.is_sparse else p.densify_gradient(g) for p, g in tower.items()}
            for tower in towers
        ], counter_indices

    def _pack_gradients(self, towers: Towers) -> dict[GradientBuffer, Gradient]:
        packed = self.buffers.pack_gradients(towers)
        if self._restored_sums:
            self._move_restored_sums()
        return packed

    def _compute_step_weight(
        self, weight: Scalar, tower_count: int, buffers: Iterable[GradientBuffer]
    ) -> tuple[StepWeight, tf.Tensor]:
        """Return the `StepWeight` for `weight`, and the gradient count of each of `buffers`."""
        indices = WEIGHT_SUM, REFERENCE_WEIGHT, *(buffer.counter_index for buffer in buffers)
        state = self._get_state_variable()
        with tf.device(state.device):
            values = tf.raw_ops.ResourceGather(
                resource=state.handle, indices=get_constant(indices, tf.int32), dtype=tf.float64
            )
        values = to_host_value(values)
        is_positive, is_first, tower_weight = weight > 0, values[0] <= 0, weight / tower_count
        reference = where(is_first, tower_weight, values[1])
        ratio = where(is_positive, tower_weight / where(is_positive, reference, 1), 0)
        increments = [
            where(is_positive, weight, 0),
            where(is_positive & is_first, tower_weight, 0),
            where(weight >= 0, 0, 1),
        ]
        return StepWeight(is_positive, is_first, ratio, increments), values[2:]

    def _update_state(
        self, step_weight: StepWeight, counter_indices: Sequence[int], partial_steps: float = 0.0
    ) -> tf.Operation:
        counts = where(step_weight.is_positive, np.ones(len(counter_indices)), 0)
        concatenate = np.concatenate if tf.executing_eagerly() else tf.concat
        increments = concatenate([[*step_weight.increments, partial_steps], counts], 0)
        return self._add_to_state([*range(UNREDUCED_STEPS), *counter_indices], increments)

    def _add_to_state(
        self, indices: Sequence[int], increments: tf.Tensor | np.ndarray
    ) -> tf.Operation:
        state = self._get_state_variable()
        with tf.device(state.device):
            return tf.raw_ops.ResourceScatterAdd(
                resource=state.handle,
                indices=get_constant(tuple(indices), tf.int32),
                updates=increments,
            )

    def _get_state_variable(self) -> tf.Variable:
        """Return the state variable. The first call creates it, and selects its device.

        XLA requires all variables on one device. An uncompiled graph branches on the state, so
        there it is on the host, where a read never waits for a GPU.
        """
        if self._state is None:
            is_on_host = not (is_under_xla() or tf.executing_eagerly())
            padding = [[0, STATE_LENGTH - len(self._initial_state)]]
            self._state = create_local_variable(
                lambda: tf.pad(self._initial_state, padding),
                "state",
                self.host_device if is_on_host else self._parameters.device,
            )
        return self._state

    @property
    def host_device(self) -> str:
        return get_host_device(self._parameters.device)

    def can_add_fused(self) -> bool:
        """Return whether the state is on the gradients' device, or does not exist yet."""
        return self._state is None or self._state.device == self._parameters.device

    def get_conditional_scope(self) -> contextlib.AbstractContextManager[None]:
        """Return a scope that disables cond lowering if all variables are on one CPU.

        A conditional that stays a single op is faster.
        """
        if tf.executing_eagerly() or tf.config.get_visible_devices("GPU"):
            return contextlib.nullcontext()
        device_names = {b.device for b in self.buffers} | {
            p.storage.device for p in self._parameters
        }
        devices = list(map(tf.DeviceSpec.from_string, device_names))
        is_one_device = len({(d.job, d.task) for d in devices if d.job}) <= 1 and all(
            device.device_type in (None, "CPU") and not device.device_index for device in devices
        )
        return disable_cond_lowering() if is_one_device else contextlib.nullcontext()

    def read_state(self) -> tf.Tensor:
        """Return the state vector.

        Eagerly, return only the elements in use, because they may have to be copied from a GPU.
        """
        if not tf.executing_eagerly():
            state = self._get_state_variable()
            with tf.device(state.device):
                return read_variable(state)
        length = self._parameters.state_length
        if self._state is None:
            return tf.pad(self._initial_state, [[0, length - len(self._initial_state)]])
        return tf.raw_ops.Slice(
            input=read_variable(self._state),
            begin=get_constant((0,), tf.int32),
            size=get_constant((length,), tf.int32),
        )

    def reset_state(self) -> tf.Operation | None:
        """Start a new window. The buffers keep their memory, and a count of 0 marks them stale."""
        if self._state is None and tf.executing_eagerly():
            self._initial_state = np.zeros(HEADER_LENGTH)
            return None
        state = self._get_state_variable()
        with tf.device(state.device):
            shape, zero = get_constant((STATE_LENGTH,), tf.int32), get_constant(0, tf.float64)
            return write_variable(state, tf.raw_ops.Fill(dims=shape, value=zero))

    def list_variables(self) -> list[tf.Variable]:
        """Return the state and the shadow variables that exist."""
        variables = [variable for buffer in self.buffers for variable in buffer.list_variables()]
        return variables if self._state is None else [self._state, *variables]

    def read_buffers(self) -> list[tf.Tensor]:
        return [tensor for buffer in self.buffers for tensor in buffer.read_tensors()]

    def collect_sums(
        self,
        state: np.ndarray,
        buffers: Iterable[GradientBuffer],
        tensors: Iterable[tf.Tensor],
        is_exclusive: bool = False,
    ) -> GradientStore:
        """Return the window's sums, from `buffers` and the unbuffered terms. Eager only.

        `tensors` are the values read from `buffers`. With `is_exclusive`, nothing else references
        their memory.
        """
        store, remaining = self._returned_buckets.copy(), iter(tensors)
        row_lists = dict(self._returned_rows)
        for parameter, total in self._restored_sums.items():
            if isinstance(total, tf.IndexedSlices):
                later_rows = row_lists.get(parameter, [])
                row_lists[parameter] = [(total.indices, total.values, 1.0), *later_rows]
            else:
                store.add(Bucket([parameter.spec]), total)
        for parameter, row_terms in row_lists.items():
            for indices, rows in _merge_row_lists(row_terms):
                store.add_rows(parameter.spec.key, indices, rows)
        for buffer in buffers:
            buffer.move_to_store(store, remaining, state[buffer.counter_index], is_exclusive)
        return store

    def clear_unbuffered_terms(self) -> None:
        self._returned_buckets = GradientStore()
        self._returned_rows.clear()
        self._restored_sums.clear()

    def get_state_dict(self, get_name: Callable[[Parameter], str]) -> dict[str, ArrayValue]:
        state = to_array(self.read_state())
        store = self.collect_sums(state, self.buffers, self.read_buffers())
        values: dict[str, ArrayValue] = {"weights": state[:PARTIAL_STEPS]}
        if state[LOSS_WEIGHT_SUM]:
            values["loss/sums"] = state[[LOSS_SUM, LOSS_WEIGHT_SUM]]
        for parameter in self._parameters.assign_keys():
            name, index = get_name(parameter), parameter.counter_index
            if state[index]:
                values[f"sum/{name}"] = store.get_bucket(Bucket([parameter.spec]))
            elif state[index + 1]:
                values[f"indices/{name}"], values[f"rows/{name}"] = store.get_rows(parameter.spec)
        return values

    def load_state_dict(
        self, values: Mapping[str, np.ndarray], get_name: Callable[[Parameter], str]
    ) -> None:
        """Restore the window from `values`.

        No buffer is created, so that the first step still determines the bucket plan and the
        device.
        """
        self.clear_unbuffered_terms()
        self.reset_state()
        increments = dict(enumerate(values["weights"]))
        increments |= dict(enumerate(values.get("loss/sums", ()), LOSS_SUM))
        for parameter in self._parameters.assign_keys():
            name = get_name(parameter)
            if is_sparse := f"rows/{name}" in values:
                total = tf.IndexedSlices(values[f"rows/{name}"], values[f"indices/{name}"])
            elif (total := values.get(f"sum/{name}")) is None:
                continue
            self._restored_sums[parameter] = parameter.validate_gradient(total)
            parameter.is_sparse = is_sparse and parameter.is_sparse is not False
            counter_index = parameter.counter_index + (1 if is_sparse else 0)
            increments |= {counter_index: 1, UNREDUCED_STEPS: 1}
        self._add_restored_counts(increments)
        self._move_restored_sums()

    def _move_restored_sums(self) -> None:
        """Load the restored sums into the buffers that exist.

        Later micro-steps then round exactly as in an uninterrupted run.
        """
        for buffer in self.buffers:
            sum_type = tf.IndexedSlices if isinstance(buffer, SparseGradientBuffer) else tf.Tensor
            restored = self._restored_sums
            sums = [
                restored.pop(p) if isinstance(restored.get(p), sum_type) else None
                for p in buffer.parameters
            ]
            if any(total is not None for total in sums):
                with tf.init_scope(), tf.device(buffer.device):
                    buffer.load_sums(sums)
                    self._add_restored_counts({buffer.counter_index: 1})

    def _add_restored_counts(self, increments: Mapping[int, float]) -> None:
        indices, values = list(increments), np.array(list(increments.values()), np.float64)
        if self._state is None:
            padding = self._parameters.state_length - len(self._initial_state)
            self._initial_state = np.pad(self._initial_state, (0, padding))
            self._initial_state[indices] += values
        else:
            self._add_to_state(indices, values)


def _merge_row_lists(row_terms: Iterable[_RowTerm]) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Merge the `row_terms` whose ratio is not 0 into at most one (indices, rows) pair."""
    if not (pairs := [(indices, rows) for indices, rows, ratio in row_terms if to_array(ratio)]):
        return []
    return [merge_rows(*(tf.concat(list(column), 0) for column in zip(*pairs)))]


def _is_validated_at_run_time(gradient: Gradient) -> bool:
    op = getattr(getattr(gradient, "values", gradient), "op", None)
    return op is not None and op.type in ("EnsureShape", "CheckNumerics", "Cast")
