"""The base class of a model's train and test functions, and the test function."""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import tensorflow as tf

from .. import runtime
from ..compat import keras_models as internals
from ..compat.keras_call import get_call
from ..compat.patches import override_attributes
from ..compat.tensorflow import Nest, offset_graph_seed, skip_autograph
from ..compat.types import Model
from ..core.controller import StepController
from ..diagnostics.stats import StatsCollector
from ..execution.step_function import StepFunction
from ..ops import collectives
from .auto_size import AutoMicroBatchSize, is_out_of_memory, split_batch
from .step_state import StepState, preserve_statistics, restore_snapshot

if TYPE_CHECKING:
    import keras

#: A function from one batch to its logs.
Step: TypeAlias = Callable[[Nest], Nest]

_COMMUNICATION_ERROR = (
    'micro_batch_size="auto" requires a step that does not communicate, as each rank runs its own '
    "number of micro-batches; got a step with a collective or a synchronized BatchNormalization. "
    "Pass an integer micro_batch_size. For a loss over the whole batch, pass None and use "
    'hvd.call_micro_batched(layer, inputs, "auto") in the step.'
)


class StepRunner:
    """Runs a step as a `StepFunction` on each batch, and handles the empty ones of `hvd.shard`.

    Many models fail on an empty batch, so the step is skipped for it, unless other ranks wait for
    the step's collectives or the step uses the result of the update.
    """

    #: The verb for the step in log messages.
    _activity = "trains"

    def __init__(self, model: Model) -> None:
        self._model = model
        self._function: Step | None = None
        self._has_collectives = False
        #: Set while the data has `micro_batch_size="auto"`.
        self._auto_size: AutoMicroBatchSize | None = None
        self._state: StepState | None = None
        #: The collectors that count the examples of each batch.
        self._stats_collectors: list[StatsCollector] = []
        #: The logs of the last non-empty batch.
        self.logs: Nest = {}

    def _get_function(self, data: Nest, iterator: tf.data.Iterator) -> Step:
        raise NotImplementedError

    def get_controllers(self) -> list[StepController]:
        return []

    def _skip_step(self) -> bool:
        """Run the substitute for the step on an empty batch. Return False if there is none."""
        return True

    def _run_steps(self, iterator: tf.data.Iterator) -> Nest:
        """Run the step on the next `steps_per_execution` batches, or on the remaining ones."""
        batch_count, call = 0, get_call(self._model)
        self._auto_size = call.auto_size if call else None
        for data in itertools.islice(iterator, internals.get_steps_per_execution(self._model)):
            data, batch_count = internals.replace_optionals(data), batch_count + 1
            example_count = count_examples(data)
            for stats_collector in self._stats_collectors:
                stats_collector.pending_example_count += example_count or 0
            if example_count and self._auto_size:
                self.logs = self._run_split_batch(data, example_count, self._auto_size, iterator)
            elif example_count != 0 or not (call and call.is_sharded):
                self.logs = self._get_function(data, iterator)(data)
            elif not (
                self.logs and self._function and not self._has_collectives and self._skip_step()
            ):
                with _reduce_empty_losses(self._model):
                    function = self._get_function(data, iterator)
                    with preserve_statistics(self._model):
                        logs = function(data)
                self.logs = self.logs or tf.nest.map_structure(tf.zeros_like, logs)
        if not batch_count:
            raise StopIteration  # signals the end of the data to Keras
        return self.logs

    def _run_split_batch(
        self,
        data: Nest,
        example_count: int,
        auto_size: AutoMicroBatchSize,
        iterator: tf.data.Iterator,
    ) -> Nest:
        """Run the step on `data` in micro-batches, and restart with smaller ones if they fail.

        No micro-batch communicates before the last one has finished, so a restart is local.
        """
        while True:
            sizes = auto_size.list_sizes(example_count)
            batches = split_batch(data, sizes)
            function = self._get_function(batches[0], iterator)
            if self._has_collectives and isinstance(function, StepFunction):
                raise ValueError(_COMMUNICATION_ERROR)
            if self._state is None or self._state.function is not function:
                self._state = StepState(self._model, function, batches[0], self.get_controllers())
            snapshot = self._state.take_snapshot()
            self._begin_window(len(batches))
            try:
                call_count = collectives.call_count
                for batch in batches:
                    if collectives.call_count > call_count:  # an eager step has no trace to check
                        raise ValueError(_COMMUNICATION_ERROR)
                    references = self._state.retain_memory()
                    logs = function(batch)
                    del references
            except (tf.errors.OpError, MemoryError) as error:
                if not (is_out_of_memory(error) and self._discard_window()):
                    raise
                auto_size.halve_limit(sizes[0], error)
            else:
                self._end_window(len(batches))
                auto_size.log_size(sizes[0], self._activity)
                return logs
            gc.collect()  # the failed call's tensors may be in reference cycles
            restore_snapshot(self._model, snapshot)

    def _begin_window(self, micro_batch_count: int) -> None:
        """Prepare for the `micro_batch_count` parts of one batch."""

    def _end_window(self, micro_batch_count: int) -> None:
        """Finish the batch that `_begin_window` has begun."""

    def _discard_window(self) -> bool:
        """Discard the gradients of the current batch. Return False if that is too late."""
        return True

    def _compile_step(self, step: Step, data: Nest, iterator: tf.data.Iterator) -> Step:
        """Wrap `step`, and trace it unless it is eager. Tracing creates the model's variables."""
        model = self._model

        @skip_autograph
        def run_step(data: Nest) -> Nest:
            offset_graph_seed(runtime.get_engine().rank)
            call_count = collectives.call_count
            logs = step(data)
            self._has_collectives |= collectives.call_count > call_count
            return logs

        if model.run_eagerly or tf.config.functions_run_eagerly():
            return run_step
        function = StepFunction(run_step, bool(model.jit_compile))
        # Keras 2 traces once for all batch sizes.
        function.trace_step(data if internals.is_keras_3(model) else iterator.element_spec)
        return function


class EvaluationStep(StepRunner):
    """A `test_function` that runs without XLA if the step has collectives, as in training."""

    _activity = "evaluates"

    def __call__(self, iterator: tf.data.Iterator) -> Nest:
        return self._run_steps(iterator)

    def _get_function(self, data: Nest, iterator: tf.data.Iterator) -> Step:
        if self._function is None:
            step = internals.wrap_step(self._model, "test")
            self._function = self._compile_step(step, data, iterator)
        return self._function


def count_examples(data: Nest) -> int | None:
    """Return the length of the first tensor in `data`, or None if it is missing or a scalar."""
    for leaf in tf.nest.flatten(data):
        if (shape := getattr(leaf, "shape", None)) is not None:
            return int(shape[0]) if len(shape) else None
    return None


def _reduce_empty_losses(model: Model) -> contextlib.AbstractContextManager[None]:
    """Return a context in which a Keras loss of no rows is 0.

    Keras 3 returns an empty vector, to which it then fails to add a regularizer.
    """
    loss_class = internals.get_keras_module(model).losses.Loss
    compute_loss = loss_class.__call__

    @skip_autograph
    def compute_scalar_loss(loss: keras.losses.Loss, *args: Nest, **kwargs: Nest) -> tf.Tensor:
        value = compute_loss(loss, *args, **kwargs)
        is_reduced = loss.reduction not in (None, "none")
        return tf.reduce_sum(value) if is_reduced and value.shape == (0,) else value

    return override_attributes(loss_class, __call__=compute_scalar_loss)
