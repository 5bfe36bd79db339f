"""A profiler that times a few accumulation windows of the user's job, to recommend a K."""

from __future__ import annotations

import statistics
import time
import weakref
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from .. import runtime
from ..compat.types import Optimizer
from ..core.controller import StepController
from ..core.options import validate_count
from ..distributed.handshake import perform_handshake
from ..ops.buckets import plan_buckets
from ..ops.compression import Codec, Compression
from ..ops.objects import allgather_object
from ..ops.store import GradientStore
from ..optimizers.mixins import is_distributed
from ..reducers import create_reducer, get_reducer_settings
from ..reducers.base import GradientSpecs, ReductionPlan
from .throughput_model import Advice

#: The number of windows to discard: they include tracing, compilation and a weight comparison.
_WARM_UP_WINDOWS = 2


class WindowProfiler:
    """A listener that records an optimizer's timing spans for `window_count` windows."""

    def __init__(self, controller: StepController, window_count: int) -> None:
        if controller.updater.outer_controller:
            raise ValueError(
                "pick_k and PickK cannot measure an optimizer that uses sync_every. Create the "
                "optimizer without sync_every for the measurement."
            )
        self._controller = controller
        self._target_window_count = validate_count(window_count, "windows") + _WARM_UP_WINDOWS
        #: The seconds of each span, for each completed window. "compute" is per micro-step.
        self._windows: list[dict[str, float]] = []
        self._current_spans: dict[str, float] = {}
        self._micro_step_count = controller.stats_collector.reduced_micro_step_count
        # The reference is weak, because the stats collector outlives an interrupted `fit`.
        method_ref = weakref.WeakMethod(self._record_span)

        def forward_span(name: str, seconds: float) -> None:
            if record_span := method_ref():
                record_span(name, seconds)

        controller.stats_collector.listener = forward_span

    @property
    def is_complete(self) -> bool:
        return len(self._windows) >= self._target_window_count

    def _record_span(self, name: str, seconds: float) -> None:
        """Add a span to the current window. An "update" span completes the window."""
        spans = self._current_spans
        spans[name] = spans.get(name, 0.0) + seconds
        if name != "update":
            return
        stats_collector = self._controller.stats_collector
        step_count = stats_collector.reduced_micro_step_count - self._micro_step_count
        self._micro_step_count += step_count
        if step_count > 0 and "compute" in spans:
            spans["compute"] /= step_count
            self._windows.append(spans)
        # An epoch may end inside a window. The compute time so far then still belongs to it.
        self._current_spans = {"compute": spans.get("compute", 0.0)} if step_count == 0 else {}
        if self.is_complete:
            stats_collector.listener = None

    def compute_advice(self, batch_size: int) -> Advice | None:
        """Stop recording and return the advice, or None if no rank got past warm-up. Collective.

        `batch_size` is the size of one rank's micro-batch.
        """
        controller, windows = self._controller, self._windows[_WARM_UP_WINDOWS:]
        controller.stats_collector.listener = None
        process_set = controller.options.process_set
        spans = ("compute", "wait", "reduce", "update")
        local_medians = []
        if windows:
            local_medians = [statistics.median(w.get(span, 0.0) for w in windows) for span in spans]
        gathered = allgather_object(local_medians, name="advice", process_set=process_set)
        medians_by_rank = [medians for medians in gathered if medians]
        if not medians_by_rank:
            return None
        compute, wait, reduce, update = np.array(medians_by_rank).T
        # The slowest rank determines the step time, and its remaining wait time is latency.
        communication = float(wait.min() + np.median(reduce))
        current_codec = controller.options.codec
        builtin_codecs = [value for value in vars(Compression).values() if isinstance(value, Codec)]
        codecs = dict.fromkeys([*builtin_codecs, Compression.low_rank(), current_codec])
        seconds_by_codec = {codec.name: self._time_reduction(codec) for codec in codecs}
        current_seconds = seconds_by_codec.pop(current_codec.name)
        compressed = {
            name: max(communication + seconds - current_seconds, 0.0)
            for name, seconds in seconds_by_codec.items()
        }
        global_batch_size = batch_size * runtime.get_engine(process_set).size
        k = controller.frequency.get_value(controller.last_update_count)
        return Advice(
            float(compute.max()),
            communication,
            float(update.max()),
            compressed,
            global_batch_size,
            k,
        )

    def _time_reduction(self, codec: Codec) -> float:
        """Return the seconds that reducing the dense gradients takes with `codec`. Collective.

        Random tensors of the same shapes are sent over the real network.
        """
        engine = runtime.get_engine(self._controller.options.process_set)
        parameters = sorted(self._controller.get_layout().shared, key=lambda p: p.spec)
        local_flags = [bool(parameter.is_sparse) for parameter in parameters]
        is_sparse = np.any(perform_handshake(engine, "advice", data=local_flags).data, axis=0)
        specs = tuple(p.spec for p, sparse in zip(parameters, is_sparse) if not sparse)
        settings = get_reducer_settings(codec, self._controller.options.through_host)
        reducer = create_reducer(engine, settings)
        gradients, min_seconds = GradientStore(), float("inf")
        for bucket in plan_buckets(specs):
            gradients.add(
                bucket, tf.random.stateless_normal(bucket.shape, (0, 0), dtype=bucket.dtype)
            )
        for _ in range(2):
            perform_handshake(engine, "advice")
            start_time = time.perf_counter()
            reducer.reduce_gradients(
                ReductionPlan(GradientSpecs(specs), 1.0), gradients
            ).sums.wait()
            min_seconds = min(min_seconds, time.perf_counter() - start_time)
        return max(perform_handshake(engine, "advice", data=min_seconds).data)


def pick_k(
    optimizer: Optimizer, step: Callable[[], object], batch_size: int, windows: int = 5
) -> Advice:
    """Time a few windows of training, and predict the throughput for each K. Collective.

    The calls of `step` are real training, so they change the weights. K is not changed.

    Args:
        optimizer: The `DistributedOptimizer` that `step` uses. It must not use `sync_every`.
        step: A function without arguments that trains one micro-step.
        batch_size: The number of examples in one rank's micro-batch.
        windows: The number of accumulation windows to time, after two warm-up windows.

    Returns:
        An `Advice`, equal on all ranks. Print it for a table, or read its `recommended` K.

    Example:
        ```python
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), aggregation_frequency=2)
        model.compile(optimizer, "mse")
        hvd.broadcast_variables(model.variables, root_rank=0)
        batch = x[hvd.rank() :: 4], y[hvd.rank() :: 4]
        advice = hvd.pick_k(optimizer, lambda: model.train_on_batch(*batch), batch_size=16)
        print(advice.recommended)
        ```
    """
    if not is_distributed(optimizer):
        raise TypeError(
            "optimizer must be the DistributedOptimizer that step uses; got "
            f"{type(optimizer).__name__}."
        )
    validate_count(batch_size, "batch_size")
    measurement = WindowProfiler(optimizer._hvd_controller, windows)
    while not measurement.is_complete:
        previous_count = optimizer.stats()["micro_steps"]
        step()
        if optimizer.stats()["micro_steps"] == previous_count:
            raise ValueError(
                f"step={step!r} ran no micro-step. It must call apply_gradients on optimizer."
            )
    advice = measurement.compute_advice(batch_size)
    assert advice is not None
    return advice
