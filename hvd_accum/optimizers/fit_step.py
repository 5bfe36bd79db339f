"""The train function of a model that has a `DistributedOptimizer`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from .. import runtime
from ..compat import keras_models as internals
from ..compat.tensorflow import Nest, skip_autograph
from ..compat.types import Gradient, Model, Optimizer
from ..core.controller import StepController
from ..core.inputs import BatchSummary, LossWeight, StepContext, use_step_context
from ..core.losses import capture_losses
from ..core.parameter import Parameter
from ..execution import dispatch
from ..execution.step_function import StepFunction
from .auto_size import split_batch
from .loss_reduction import ReductionDetector
from .loss_weight import LossWeightRecorder, WeightFunction
from .mixins import is_distributed
from .step_runner import Step, StepRunner, count_examples


class _WeightingConfig(NamedTuple):
    """The weighting of micro-batches that `AccumulationCallback` has requested, if any."""

    is_requested: bool = False
    weight_function: WeightFunction | None = None


def list_optimizers(model: Model) -> list[Optimizer]:
    """Return the distributed optimizers among the attributes of `model`, one per controller.

    The order does not depend on which steps this rank has run.
    """
    main_optimizer = getattr(model, "optimizer", None)
    candidates: list[Optimizer] = [main_optimizer, *vars(model).values()]
    candidates += [item for c in candidates if isinstance(c, list | tuple) for item in c]
    candidates += getattr(main_optimizer, "optimizers", [])
    optimizers: dict[StepController, Optimizer] = {}
    for optimizer in filter(is_distributed, candidates):
        optimizers.setdefault(optimizer._hvd_controller, optimizer)
    return list(optimizers.values())


def list_controllers(model: Model) -> list[StepController]:
    return [optimizer._hvd_controller for optimizer in list_optimizers(model)]


class FitStep(StepRunner):
    """A `train_function` that runs `train_step` and weights each micro-batch.

    It stays on the model until the next `compile`, so a second `fit` does not retrace.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._weighting = self._traced_weighting = _WeightingConfig()
        self._is_traced = self._captures_loss = False
        #: Each controller's micro-step count at the start of a split batch.
        self._initial_step_counts: dict[StepController, int] = {}
        #: The controllers that the step calls, as in `StepContext`.
        self._called_controllers: dict[StepController, dict[Parameter, bool]] = {}
        self._empty_step: StepFunction | None = None
        self._reset_fit_state(None)

    def _reset_fit_state(self, fit_token: object) -> None:
        self._fit_token = fit_token
        #: Runs once, after the model's variables are created and before the first gradient.
        self.before_training: Callable[[], None] | None = None
        #: Runs before each call, with the iterator.
        self.before_call: Callable[[tf.data.Iterator], None] | None = None
        #: Runs after each call that was not skipped.
        self.after_call: Callable[[], None] | None = None
        #: The `DataCursor` of data from `hvd.shard`. Its class is in a higher layer.
        self.cursor: Any = None
        self.logs = {}
        self.skip_batches(0, reads_data=False)

    def skip_batches(self, count: int, reads_data: bool) -> None:
        """Skip the next `count` batches, which were trained on before a restart, and repeat `logs`.

        If `reads_data` is true, the batches are read and discarded. Otherwise the data omits them.
        """
        self._skip_count, self._reads_skipped_batches = count, reads_data

    @classmethod
    def get_or_create(cls, model: Model, fit_token: object) -> FitStep:
        """Return the `FitStep` of `model`, which is installed as `train_function` if necessary.

        `fit_token` is any object that is unique to one `fit` call. A new one resets the per-call
        state, which remains set if an exception ended the previous call.
        """
        if not isinstance(model.train_function, cls):
            model.train_function = cls(model)
        if (step := model.train_function)._fit_token is not fit_token:
            step._reset_fit_state(fit_token)
        return step

    def enable_batch_weighting(self, weight_function: WeightFunction | None) -> None:
        """Weight all optimizers' micro-batches, by `weight_function` or by the loss denominator."""
        self._weighting = _WeightingConfig(True, weight_function)

    def enable_loss_capture(self) -> None:
        """Add each micro-batch's loss to its window, for the logs. The first call retraces."""
        if not self._captures_loss:
            self._captures_loss, self._function = True, None

    def get_optimizers(self) -> list[Optimizer]:
        return list_optimizers(self._model)

    def get_controllers(self) -> list[StepController]:
        """Return the controllers of the model's optimizers, then any others that the step calls."""
        controllers = (optimizer._hvd_controller for optimizer in list_optimizers(self._model))
        return list(dict.fromkeys([*controllers, *self._called_controllers]))

    def run_before_training(self, only_if_built: bool = False) -> None:
        """Call `before_training` once. With `only_if_built`, defer it until the variables exist."""
        model = self._model
        is_built = self._is_traced or (model.built and internals.has_builtin_train_step(model))
        if self.before_training and (is_built or not only_if_built):
            hook, self.before_training = self.before_training, None
            hook()

    def __call__(self, iterator: tf.data.Iterator) -> Nest:
        self.run_before_training(only_if_built=True)
        if self.before_call:
            self.before_call(iterator)
        if self._skip_count > 0:
            self._skip_count -= internals.get_steps_per_execution(self._model)
            if self._reads_skipped_batches:
                internals.drop_batches(self._model, iterator)
            return dict(self.logs)
        logs = self._run_steps(iterator)
        if self.after_call:
            self.after_call()
        return logs

    def get_pending_count(self) -> int:
        counts = (controller.get_pending_count() for controller in self.get_controllers())
        return min(counts, default=0)

    def _get_function(self, data: Nest, iterator: tf.data.Iterator) -> Step:
        if (
            self._function is None
            or self._weighting != self._traced_weighting
            or self._context.is_split != bool(self._auto_size)
        ):
            self._function, self._empty_step = self._make_function(data, iterator), None
            self._is_traced = True
            self._stats_collectors = [c.stats_collector for c in self.get_controllers()]
            self.run_before_training()
        return self._function

    def _make_function(self, data: Nest, iterator: tf.data.Iterator) -> Step:
        """Create the step function and the model's variables, which `before_training` needs."""
        model, train_step = self._model, internals.wrap_step(self._model, "train")
        is_requested, weight_function = self._traced_weighting = self._weighting
        first_batch, controllers = _summarize_batch(data), self.get_controllers()
        self._context = template = StepContext(
            weights_all_optimizers=is_requested,
            jit_compile=False if vars(model).get("_hvd_is_xla_disabled") else None,
            first_batch=first_batch,
            is_split=bool(self._auto_size),
            process_set=controllers[0].options.process_set if controllers else None,
        )
        detector = None
        if controllers and not (weight_function or internals.has_builtin_train_step(model)):
            example_count = max(first_batch.example_count, 1)
            detector = ReductionDetector(
                example_count, _get_global_batch_size(controllers[0], example_count)
            )

        @skip_autograph
        def run_train_step(data: Nest) -> Nest:
            recorder = LossWeightRecorder(model, data, weight_function, detector)
            context = dataclasses.replace(
                template,
                get_weight=recorder.compute_weight,
                controllers={},
                applied_controllers=set(),
            )
            adapters = (controller.updater.adapter for controller in controllers)
            capture = capture_losses(adapters) if self._captures_loss else contextlib.nullcontext()
            with capture, use_step_context(context), recorder.record_losses():
                logs = train_step(data)
            self._called_controllers |= context.controllers
            return logs

        function = self._compile_step(run_train_step, data, iterator)
        if isinstance(function, StepFunction):
            if not internals.is_keras_3(model):
                model.train_tf_function = function.tf_function  # TensorBoard writes its graph
        elif self.before_training and not model.built and internals.has_call_method(model):
            if self._auto_size and first_batch.example_count > 1:  # all of it may not fit
                data, _ = split_batch(data, [1, first_batch.example_count - 1])
            model(internals.get_keras_module(model).utils.unpack_x_y_sample_weight(data)[0])
        return function

    def _begin_window(self, micro_batch_count: int) -> None:
        controllers = self.get_controllers()
        self._initial_step_counts = {c: c.get_micro_step_count() for c in controllers}
        for controller in controllers:
            controller.extend_window(micro_batch_count - 1)

    def _end_window(self, micro_batch_count: int) -> None:
        for controller in self._initial_step_counts:
            pending_count = controller.get_pending_count()
            if pending_count not in (0, 1 - micro_batch_count):
                raise ValueError(
                    'With micro_batch_size="auto", a train_step must call each optimizer on all '
                    "micro-batches of an update or on none. Pass an integer micro_batch_size."
                )
            controller.extend_window(pending_count)  # the step has not called this optimizer

    def _discard_window(self) -> bool:
        for controller, step_count in self._initial_step_counts.items():
            if controller.stats_collector.reduced_micro_step_count > step_count:
                return False
            controller.discard_window()
        return True

    def _skip_step(self) -> bool:
        """Apply zero gradients with weight 0, so that this rank runs the other ranks' updates."""
        is_traced = isinstance(self._function, StepFunction)
        is_host_driven = getattr(self._function, "is_host_driven", False)
        if not (is_host_driven or (is_traced and internals.has_builtin_train_step(self._model))):
            return False
        if self._empty_step is None:
            self._empty_step = StepFunction(self._apply_zeros, bool(self._model.jit_compile))
        self._empty_step()
        return True

    @skip_autograph
    def _apply_zeros(self) -> None:
        for controller, parameters in self._called_controllers.items():
            pairs = [
                (_make_zero_gradient(parameter, is_sparse), parameter.variable)
                for parameter, is_sparse in parameters.items()
            ]
            get_weight = functools.partial(_get_zero_weight, controller)
            context = dataclasses.replace(self._context, get_weight=get_weight, controllers={})
            with use_step_context(context):
                dispatch.run_step(controller, [pairs], None)


def _get_zero_weight(controller: StepController, *_: object) -> LossWeight:
    return controller.loss_weight._replace(value=tf.zeros(()))


def _make_zero_gradient(parameter: Parameter, is_sparse: bool) -> Gradient:
    if not is_sparse:
        return tf.zeros(parameter.shape, parameter.wide_dtype)
    row = tf.zeros((1, *parameter.shape[1:]), parameter.wide_dtype)
    return tf.IndexedSlices(row, tf.zeros(1, tf.int64))


def _get_global_batch_size(controller: StepController, micro_batch_size: int) -> int:
    """Return the number of examples per update, over all ranks."""
    if cursor := controller.frequency.cursor:
        return cursor.options.global_batch_size
    rank_count = runtime.get_engine(controller.options.process_set).size
    return rank_count * controller.frequency.constant * micro_batch_size


def _summarize_batch(data: Nest) -> BatchSummary:
    with tf.device("/CPU:0"):
        data = tf.nest.map_structure(
            lambda leaf: tf.constant(leaf) if isinstance(leaf, np.ndarray) else leaf, data
        )
        tensors = filter(tf.is_tensor, tf.nest.flatten(data, expand_composites=True))
        fingerprints = [
            tf.fingerprint(tf.reshape(tensor, (1, tf.size(tensor)))).numpy()
            for tensor in tensors
            if tensor.dtype.is_numeric or tensor.dtype == tf.string
        ]
    # Without tensors the CRC is 0, which means that there is no checksum.
    return BatchSummary(zlib.crc32(np.array(fingerprints).tobytes()), count_examples(data) or 0)
