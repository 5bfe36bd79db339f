"""The methods that `DistributedOptimizer` adds or overrides, with one mixin per family."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn, SupportsIndex, TypeAlias

import tensorflow as tf

from .. import runtime
from ..compat.optimizers import OptimizerAdapter
from ..compat.tensorflow import (
    Nest,
    apply_autograph,
    is_session_program,
    is_under_xla,
    skip_autograph,
)
from ..compat.types import Gradient, Optimizer, Scalar, Variable
from ..core.controller import StepController
from ..core.inputs import GradsAndVars
from ..core.options import FrequencySetting
from ..execution import dispatch
from ..execution.split_step import SplitStep
from ..ops import step_trace
from ..ops.control_flow import flatten_ops

#: `DistributedOptimizer` with its options bound.
OptimizerWrapper: TypeAlias = "functools.partial[Optimizer]"

SCHEDULE_OFFSET_FILE = "hvd_accum_schedule_offset"


class DistributedOptimizerMixin:
    """The members that all distributed optimizers have, mixed into the user's optimizer class.

    Each optimizer gets a new subclass, and the attributes below are set on that class, so that
    code which saves or tracks instance attributes does not find them.
    """

    _hvd_controller: StepController
    _hvd_adapter: OptimizerAdapter
    _hvd_split_step: SplitStep
    #: Wraps another optimizer with the options of this one.
    _hvd_wrap_optimizer: OptimizerWrapper

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The original class, which Keras saves, so that a model loads without this package."""
        return type(self._hvd_adapter.optimizer)

    @classmethod
    def _hvd_get_wrapper(cls) -> OptimizerWrapper:
        """Return `_hvd_wrap_optimizer` with the current K."""
        controller = cls._hvd_controller
        if not controller.frequency.was_set:
            return cls._hvd_wrap_optimizer
        counts_micro_steps = controller.options.counts_micro_steps
        name = "backward_passes_per_step" if counts_micro_steps else "aggregation_frequency"
        return functools.partial(cls._hvd_wrap_optimizer, **{name: controller.frequency.setting})

    @classmethod
    def from_config(cls, *args: Any, **kwargs: Any) -> Optimizer:
        """Create an optimizer from a Keras config, and wrap it with the options of this one."""
        optimizer = type(cls._hvd_adapter.optimizer).from_config(*args, **kwargs)
        return cls._hvd_get_wrapper()(optimizer)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[OptimizerWrapper, tuple[Optimizer]]:
        """Make a pickled or copied optimizer distributed too, with an empty window."""
        return self._hvd_get_wrapper(), (self._hvd_adapter.optimizer,)

    def save_assets(self, dir_path: str) -> None:
        """Write the schedule offset into a `.keras` file. Keras ignores it when loading."""
        if (updater := self._hvd_controller.updater).shifts_schedule:
            offset = int(updater.schedule_offset.numpy())
            Path(dir_path, SCHEDULE_OFFSET_FILE).write_text(str(offset))

    def _hvd_activate_controller(self) -> StepController:
        """Return the controller, set to update through this optimizer's adapter.

        A loss scaler and the distributed optimizer that it was given share one controller.
        """
        self._hvd_controller.updater.adapter = self._hvd_adapter
        return self._hvd_controller

    @skip_autograph
    def build(self, variables: Iterable[Variable]) -> None:
        """Create the optimizer's slots. A rank that may receive no data must call this.

        Args:
            variables: The variables that the optimizer will train.

        Example:
            ```python
            optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(), aggregation_frequency=4)
            optimizer.build(model.trainable_variables)
            ```
        """
        self._hvd_activate_controller().build(variables)

    @skip_autograph
    def accumulate(
        self,
        grads_and_vars: GradsAndVars,
        weight: Scalar | None = None,
        local_step: int | tf.Tensor | None = None,
    ) -> tf.Operation | None:
        """Add gradients to the window, and never update or communicate. This compiles under XLA
        and is thread-safe.

        Args:
            grads_and_vars: Pairs of a gradient and its variable.
            weight: The denominator of the mean loss, such as the batch size.
            local_step: The update count at which the gradients were computed. They are dropped
                as stale if it is less than the current count.

        Returns:
            An op in a graph, and None in eager mode.

        Example:
            ```python
            optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), aggregation_frequency=4)
            optimizer.accumulate([(tf.ones(v.shape), v) for v in model.trainable_variables])
            optimizer.flush()
            ```
        """
        controller = self._hvd_activate_controller()
        return _group_ops(
            dispatch.accumulate_gradients(controller, [grads_and_vars], weight, local_step)
        )

    @skip_autograph
    def apply_tower_gradients(
        self,
        towers: Iterable[GradsAndVars],
        global_step: tf.Variable | None = None,
        *,
        weight: Scalar | None = None,
    ) -> tf.Operation | None:
        """Run one micro-step with the mean of the gradients from several devices.

        Args:
            towers: One `grads_and_vars` per device.
            global_step: The variable to increment. Only for `tf.compat.v1` optimizers.
            weight: The weight of the micro-step, as in `apply_gradients`.

        Returns:
            An op in a graph, and None in eager mode.

        Example:
            ```python
            optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), aggregation_frequency=1)
            tower = [(tf.ones(v.shape), v) for v in model.trainable_variables]
            optimizer.apply_tower_gradients([tower, tower])
            ```
        """
        arguments = self._hvd_get_step_arguments(global_step)
        controller = self._hvd_activate_controller()
        return _group_ops(dispatch.run_step(controller, list(towers), weight, **arguments))

    @skip_autograph
    def flush(self, global_step: tf.Variable | None = None) -> tf.Operation | None:
        """Apply the micro-steps that are pending on any rank. Collective: until all ranks have
        called it, this rank takes part in their updates, and all end with the same weights.

        Args:
            global_step: The variable to increment. Only for `tf.compat.v1` optimizers.

        Returns:
            An op in a graph, and None in eager mode.

        Example:
            ```python
            optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), aggregation_frequency=4)
            optimizer.apply_gradients([(tf.ones(v.shape), v) for v in model.trainable_variables])
            optimizer.flush()
            assert optimizer.num_accumulated == 0
            ```
        """
        arguments = self._hvd_get_step_arguments(global_step)
        return _group_ops(dispatch.flush_window(self._hvd_controller, **arguments))

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Copy the `use_ema` averages into `var_list`. Keras calls this at the end of `fit`."""
        self._hvd_controller.updater.finalize_variables(self._hvd_adapter, var_list)

    def _hvd_get_step_arguments(self, global_step: tf.Variable | None) -> dict[str, Any]:
        if global_step is not None and self._hvd_adapter.get_iterations() is not None:
            raise ValueError(
                f"global_step is only for tf.compat.v1 optimizers, but {type(self).__name__} is a "
                "Keras optimizer. Omit global_step, and read optimizer.iterations."
            )
        return {} if global_step is None else {"global_step": global_step}

    @property
    def num_accumulated(self) -> tf.Tensor:
        """The number of micro-steps that are pending on this rank, as a scalar tensor."""
        return tf.cast(dispatch.read_counts(self._hvd_controller).pending_count, tf.int64)

    @property
    def just_updated(self) -> tf.Tensor:
        """Whether the last call updated the weights, as a scalar tensor."""
        return tf.convert_to_tensor(dispatch.read_counts(self._hvd_controller).just_updated > 0)

    @property
    def aggregation_frequency(self) -> int:
        """K, the number of micro-steps per update. It can be set if the optimizer was created
        with a K. A new value takes effect from the next window, without a retrace."""
        controller = self._hvd_controller
        if callable(controller.frequency.setting) and tf.executing_eagerly():
            return controller.frequency.get_value(int(controller.updater.get_update_count()))
        return controller.frequency.get_value(int(controller.last_update_count))

    @aggregation_frequency.setter
    def aggregation_frequency(self, setting: FrequencySetting) -> None:
        self._hvd_controller.set_frequency(setting)

    def stats(self) -> dict[str, Any]:
        """Return this rank's cumulative counters and timings.

        Returns:
            A dict with the keys `micro_steps`, `pending`, `updates`, `skipped`,
            `reductions_saved`, `bytes_sent`, `compute_seconds`, `wait_seconds`, `reduce_seconds`,
            `examples_per_second`, `learning_rate`, `slowest_rank` and `engine`.

        Example:
            ```python
            optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), aggregation_frequency=4)
            print(optimizer.stats()["updates"])
            ```
        """
        controller = self._hvd_controller
        engine = runtime.get_engine().name if runtime.is_initialized() else None
        outer_controller = controller.updater.outer_controller
        traffic = outer_controller.stats_collector.get_traffic() if outer_controller else {}
        return {
            **controller.stats_collector.get_stats(controller.get_pending_count()),
            **traffic,
            "learning_rate": controller.updater.read_learning_rate(),
            "engine": engine,
        }

    def register_local_var(self, var: Variable) -> None:
        """Train `var` on this rank's gradients only. Call this before the first step.

        Args:
            var: The variable to exclude from the reduction.

        Example:
            ```python
            optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), aggregation_frequency=4)
            optimizer.register_local_var(model.layers[-1].bias)
            ```
        """
        self._hvd_controller.parameters.set_local(var)


def is_distributed(optimizer: object) -> bool:
    return isinstance(optimizer, DistributedOptimizerMixin)


def _group_ops(ops: Nest) -> tf.Operation | None:
    return None if tf.executing_eagerly() else tf.group(list(flatten_ops(ops)))


class Keras3Mixin(DistributedOptimizerMixin):
    """The overrides for Keras 3's optimizers."""

    @skip_autograph
    def apply_gradients(
        self, grads_and_vars: GradsAndVars, weight: Scalar | None = None
    ) -> Variable:
        """Run one micro-step. The K-th call reduces the window and updates the variables.

        Args:
            grads_and_vars: Pairs of a gradient and its variable.
            weight: The denominator of the mean loss, such as the batch size. Weight 0 adds
                nothing, not even NaN. An optimizer that sums its gradients rejects it.

        Returns:
            The optimizer's `iterations`.

        Example:
            ```python
            optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), aggregation_frequency=2)
            variables = model.trainable_variables
            for rows in slice(0, 40), slice(40, 64):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(tf.square(model(x[rows]) - y[rows]))
                gradients = tape.gradient(loss, variables)
                optimizer.apply_gradients(zip(gradients, variables), weight=len(x[rows]))
            ```
        """
        dispatch.run_step(self._hvd_activate_controller(), [grads_and_vars], weight)
        return self._hvd_adapter.inner_optimizer.iterations

    @skip_autograph
    def apply(
        self,
        grads: Sequence[Gradient | None],
        trainable_variables: Sequence[Variable] | None = None,
        weight: Scalar | None = None,
    ) -> None:
        """Run one micro-step like `apply_gradients`, with gradients and variables in two lists.

        Args:
            grads: One gradient per variable.
            trainable_variables: The variables. By default, those that the optimizer was built for.
            weight: The weight of the micro-step, as in `apply_gradients`.
        """
        if len(grads) == 0:
            return
        variables = list(trainable_variables or self._hvd_controller.updater.get_built_variables())
        if len(grads) != len(variables):
            raise ValueError(
                f"grads has {len(grads)} gradients for {len(variables)} variables. Pass one "
                "variable per gradient in trainable_variables, or build the optimizer first."
            )
        self.apply_gradients(zip(grads, variables), weight)

    def stateless_apply(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "DistributedOptimizer is stateful, and does not support stateless_apply. Use "
            "apply_gradients."
        )


class _ComputeGradientsMixin(DistributedOptimizerMixin):
    """The overrides for the families that have `compute_gradients`.

    As in Horovod, that method also reduces, unless K was given as `aggregation_frequency`.
    """

    @skip_autograph
    def _hvd_call_original(self, method_name: str, *args: Any, **kwargs: Any) -> Any:
        return apply_autograph(getattr(self._hvd_adapter.optimizer, method_name))(*args, **kwargs)

    @skip_autograph
    def _hvd_reduce_gradients(self, pairs: GradsAndVars) -> GradsAndVars:
        """Return `pairs` reduced, or unchanged if `apply_gradients` is to reduce them."""
        options = self._hvd_controller.options
        if not options.reduces_in_compute_gradients or self._hvd_split_step.is_disabled:
            return pairs
        if options.shard_update:
            raise ValueError(
                "With shard_update=True no rank has the full reduced gradient, so "
                "compute_gradients cannot return it. Pass K as aggregation_frequency, and modify "
                "the gradients with transform=."
            )
        if step_trace.request_fallback(
            "compute_gradients reduces; aggregation_frequency=K avoids that"
        ):
            return pairs
        if is_under_xla():
            raise ValueError("compute_gradients cannot reduce under XLA. Use hvd.compiled_step.")
        self._hvd_activate_controller()
        return self._hvd_split_step.reduce_gradients(pairs)

    @skip_autograph
    def _hvd_apply_gradients(
        self, pairs: GradsAndVars, weight: Scalar | None, **arguments: Any
    ) -> Nest:
        controller = self._hvd_activate_controller()
        if self._hvd_split_step.is_open:
            return self._hvd_split_step.apply_gradients(pairs, weight, arguments)
        return dispatch.run_step(controller, [pairs], weight, **arguments)

    @skip_autograph
    def compute_gradients(self, *args: Any, **kwargs: Any) -> GradsAndVars:
        """Call the original method. Also reduce, unless K was given as `aggregation_frequency`."""
        pairs = self._hvd_call_original("compute_gradients", *args, **kwargs)
        return self._hvd_reduce_gradients(pairs)

    @skip_autograph
    def minimize(self, *args: Any, **kwargs: Any) -> tf.Operation | tf.Variable | None:
        """Compute the gradients and run one micro-step. Takes the original method's arguments."""
        # No user code runs between computing and applying, so the step need not be split.
        with self._hvd_split_step.disable_splitting():
            return apply_autograph(super().minimize)(*args, **kwargs)  # type: ignore[misc]


class Keras2Mixin(_ComputeGradientsMixin):
    """The overrides for Keras 2's optimizers."""

    @skip_autograph
    def apply_gradients(
        self, grads_and_vars: GradsAndVars, *args: Any, weight: Scalar | None = None, **kwargs: Any
    ) -> tf.Operation | tf.Variable | None:
        """Run one micro-step. The K-th call reduces the window and updates the variables.

        Args:
            grads_and_vars: Pairs of a gradient and its variable.
            *args: Passed to the original `apply_gradients`.
            weight: The denominator of the mean loss, such as the batch size.
            **kwargs: Passed to the original `apply_gradients`.

        Returns:
            An op in a `Session` program, and otherwise the optimizer's `iterations`.
        """
        names = list(inspect.signature(self._hvd_adapter.optimizer.apply_gradients).parameters)[1:]
        ops = self._hvd_apply_gradients(grads_and_vars, weight, **dict(zip(names, args)), **kwargs)
        return _group_ops(ops) if is_session_program() else self._hvd_adapter.get_iterations()


class Keras2LegacyMixin(Keras2Mixin):
    """The overrides for the optimizers in Keras 2's `optimizers.legacy`."""

    @skip_autograph
    def _compute_gradients(self, *args: Any, **kwargs: Any) -> GradsAndVars:
        pairs = self._hvd_call_original("_compute_gradients", *args, **kwargs)
        return self._hvd_reduce_gradients(pairs)

    compute_gradients = _compute_gradients

    @skip_autograph
    def get_gradients(self, loss: tf.Tensor, params: Sequence[tf.Variable]) -> list[Gradient]:
        """Return the gradients of `loss` for `params`, reduced as by `compute_gradients`."""
        pairs = zip(self._hvd_call_original("get_gradients", loss, params), params)
        return [gradient for gradient, _ in self._hvd_reduce_gradients(pairs)]


class V1Mixin(_ComputeGradientsMixin):
    """The overrides for the optimizers of `tf.compat.v1.train`."""

    @skip_autograph
    def apply_gradients(
        self,
        grads_and_vars: GradsAndVars,
        global_step: tf.Variable | None = None,
        name: str | None = None,
        *,
        weight: Scalar | None = None,
        **kwargs: Any,
    ) -> tf.Operation | None:
        """Run one micro-step. The K-th call reduces the window and updates the variables.

        Args:
            grads_and_vars: Pairs of a gradient and its variable.
            global_step: The variable that counts updates, or micro-steps if K was given as
                `backward_passes_per_step`.
            name: The name of the returned op.
            weight: The denominator of the mean loss, such as the batch size.
            **kwargs: Passed to the original `apply_gradients`.

        Returns:
            The train op in a graph, and None in eager mode.
        """
        arguments = {**self._hvd_get_step_arguments(global_step), **kwargs}
        step_op = _group_ops(self._hvd_apply_gradients(grads_and_vars, weight, **arguments))
        if tf.executing_eagerly():
            return None
        train_op = tf.group(step_op, name=name or self._hvd_controller.options.name)
        tf.compat.v1.add_to_collection(tf.compat.v1.GraphKeys.TRAIN_OP, train_op)
        return train_op
