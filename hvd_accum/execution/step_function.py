"""`hvd.compiled_step`, and the function object that also runs each step of `fit`.

A step is traced in the first of these forms that preserves its results:

1. It only adds its gradients to the buffers. Python counts, reduces and updates (`host.py`).
2. It returns its gradients from XLA. An outer graph accumulates, reduces and updates (`graph.py`).
3. It is an ordinary graph, in which only `call_micro_batched` and `hvd.losses` use XLA.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ..compat.tensorflow import apply_autograph, force_autograph, skip_autograph
from ..diagnostics.log import logger
from ..ops.partial_xla import use_partial_xla
from ..ops.step_trace import StepTrace, get_active_trace, request_fallback, use_trace


def compiled_step(step: Callable[..., Any]) -> StepFunction:
    """Compile a training step with XLA. Use it instead of `tf.function(step, jit_compile=True)`.

    The forward pass, the backward pass and the accumulation become one XLA executable. Every K-th
    call then reduces over the ranks and updates. If that order would change the step's results, the
    step runs without XLA and the reason is logged.

    Args:
        step: A function or method that calls `apply_gradients` on a `DistributedOptimizer`.

    Returns:
        A callable with the signature of `step` and the attributes of a `tf.function`.

    Example:
        ```python
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), aggregation_frequency=2)
        weights = model.trainable_weights
        hvd.broadcast_variables(weights, root_rank=0)

        @hvd.compiled_step
        def train_step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x) - y))
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

        for index in range(hvd.rank(), 4, hvd.size()):
            train_step(x[index::4], y[index::4])
        ```
    """
    function = StepFunction(force_autograph(step), jit_compile=True)
    functools.update_wrapper(function, step, updated=())
    return function


class _FallbackRequired(Exception):
    """Raised during a retrace to abort the call, which then uses the graph function."""


class StepFunction:
    """A traced training step, with the call interface and the attributes of a `tf.function`."""

    def __init__(self, step: Callable[..., Any], jit_compile: bool) -> None:
        self._step, self._jit_compile = step, jit_compile
        self._traces: list[StepTrace] = []
        self._is_traced = self._uses_graph = False
        self._fallback_reason: str | None = None

        def make_function(
            tracer: Callable[..., Any], **options: Any
        ) -> tf.types.experimental.PolymorphicFunction:
            @skip_autograph
            def run_step(*args: Any, **kwargs: Any) -> Any:
                return tracer(skip_autograph(lambda: step(*args, **kwargs)))

            # `tf.function` binds default and keyword arguments through the signature.
            vars(run_step)["__signature__"] = inspect.signature(step)
            run_step.__name__ = getattr(step, "__name__", "step")
            return tf.function(run_step, reduce_retracing=True, **options)

        self._host_function = make_function(self._trace_for_host, jit_compile=jit_compile or None)
        self._graph_function = make_function(self._trace_in_graph)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if tf.config.functions_run_eagerly():
            return self._step(*args, **kwargs)
        if not self._is_traced:
            self.trace_step(*args, **kwargs)
        if self._uses_graph or not tf.executing_eagerly():
            return self._graph_function(*args, **kwargs)
        try:
            outputs = self._host_function(*args, **kwargs)
        except _FallbackRequired:
            return self._graph_function(*args, **kwargs)
        ((trace_index, (result, inputs)),) = outputs.items()
        for call, call_inputs in zip(self._traces[trace_index].calls, inputs):
            call.action(*call_inputs)
        return result

    def trace_step(self, *args: Any, **kwargs: Any) -> None:
        """Trace the step without running it, which creates its variables."""
        if tf.executing_eagerly():
            self._host_function.get_concrete_function(*args, **kwargs)
            self._is_traced = True
            if self._uses_graph:
                self._graph_function.get_concrete_function(*args, **kwargs)

    @property
    def is_host_driven(self) -> bool:
        """Whether every trace only accumulates gradients, so that no op depends on the update."""
        return not self._uses_graph

    @property
    def tf_function(self) -> tf.types.experimental.PolymorphicFunction:
        """The `tf.function` that eager calls run."""
        return self._graph_function if self._uses_graph else self._host_function

    def experimental_get_tracing_count(self) -> int:
        return self.tf_function.experimental_get_tracing_count()

    def __getattr__(self, name: str) -> Any:
        """Forward public attributes to the graph function, which has no deferred Python calls."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._graph_function, name)

    def __get__(self, instance: object, owner: type | None = None) -> StepFunction:
        """Return a separate function for each `instance`, so that each can create variables."""
        if instance is None:
            return self
        key = f"_hvd_step_{id(self)}"
        if key not in vars(instance):
            method = types.MethodType(self._step, instance)
            vars(instance)[key] = StepFunction(method, self._jit_compile)
        return vars(instance)[key]

    def _trace_for_host(self, run_step: Callable[[], Any]) -> dict[int, Any]:
        """Trace only the accumulation. Return `{trace index: (result, deferred inputs)}`."""
        trace = StepTrace(tf.compat.v1.get_default_graph(), self._jit_compile, is_host_driven=True)
        result = _run_with_trace(trace, run_step)
        self._fallback_reason = trace.find_fallback_reason()
        if self._fallback_reason or trace.needs_outer_graph:
            self._uses_graph = True
            if self._is_traced:  # the first trace must complete, to initialize its variables
                raise _FallbackRequired
            return {}
        self._traces.append(trace)
        # A dictionary key is static, so it identifies the trace that ran at no run-time cost.
        return {len(self._traces) - 1: (result, [call.inputs for call in trace.calls])}

    def _trace_in_graph(self, run_step: Callable[[], Any]) -> Any:
        """Trace the update too, and use XLA for the rest unless that would change the results."""
        outer_trace = get_active_trace()
        if not self._jit_compile or (outer_trace and outer_trace.is_compiled):
            return run_step()
        request_fallback("it calls a compiled_step")
        reason, self._fallback_reason = self._fallback_reason, None
        if not reason:
            result, reason = _trace_compiled_step(run_step)
        if reason:
            with use_partial_xla() as scope:
                result = run_step()
            if not scope.has_compiled_layers:
                logger.warning("A step runs without XLA, as %s.", reason)
        return result


def _run_with_trace(trace: StepTrace, run_step: Callable[[], Any]) -> Any:
    """Call `run_step` with `trace` active, and convert the variables in its result to tensors.

    Converting them here makes those reads visible to `trace.find_fallback_reason`.
    """
    with use_trace(trace):
        result = apply_autograph(run_step)()
    return tf.nest.map_structure(
        lambda leaf: tf.convert_to_tensor(leaf) if hasattr(leaf, "assign") else leaf, result
    )


def _trace_compiled_step(run_step: Callable[[], Any]) -> tuple[Any, str | None]:
    """Trace the step under XLA, and its deferred calls after it in the current graph.

    Returns `(result, None)`, or `(None, reason)` if deferring the calls would change the results.
    """
    traces: list[StepTrace] = []

    def get_deferred_inputs() -> list[Any]:
        return tf.nest.flatten([call.inputs for call in traces[-1].calls])

    @skip_autograph
    def run_compiled_step() -> tuple[Any, list[tf.Tensor]]:
        traces.append(StepTrace(tf.compat.v1.get_default_graph(), True, is_host_driven=False))
        return _run_with_trace(traces[-1], run_step), list(
            filter(tf.is_tensor, get_deferred_inputs())
        )

    function = tf.function(run_compiled_step, jit_compile=True, autograph=False)
    concrete_function = function.get_concrete_function()
    if reason := traces[-1].find_fallback_reason():
        return None, reason
    result, outputs = concrete_function()
    output_iterator, calls = iter(outputs), traces[-1].calls
    leaves = [
        next(output_iterator) if tf.is_tensor(leaf) else leaf for leaf in get_deferred_inputs()
    ]
    for call, inputs in zip(calls, tf.nest.pack_sequence_as([c.inputs for c in calls], leaves)):
        call.action(*inputs)
    return result, None
