"""The model and optimizer of one TensorFlow variant, and its training loop for each interface."""

import functools
import importlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from case import Case
from models import MODELS
from worker_loop import WindowTimer, make_window_timer


class Trainer:
    def __init__(self, variant: str, case: Case, rank: int = 0) -> None:
        """Build the model and optimizer. `rank` seeds the data if the variant has no `hvd`."""
        self._optimizer_options: dict[str, int] = {}
        if variant == "sharded":
            self._optimizer_options["shard_update"] = True
        if variant == "uncompressed":
            case = replace(case, compression="none")
        if variant in ("sharded", "uncompressed"):
            variant = "hvd_accum"
        if variant == "hvd_accum" and case.sync_every:
            self._optimizer_options["sync_every"] = case.sync_every
        self.variant, self.case, self.k = variant, case, case.k
        #: The Keras module of Horovod or hvd_accum, or None for the other variants.
        self.hvd: Any = None
        if variant in ("horovod", "hvd_accum"):
            self.hvd = importlib.import_module(f"{variant}.tensorflow.keras")
            self.hvd.init()
        self.is_baseline = variant in ("baseline", "parallel_baseline")
        self.keras = tf.keras
        if case.interface == "session":
            tf.compat.v1.disable_eager_execution()
            if tf.__version__ >= "2.16":
                self.keras = importlib.import_module("tf_keras")
        self.keras.utils.set_random_seed(0)
        random = np.random.default_rng(self.hvd.rank() if self.hvd else rank)
        self.model, self.x, self.y = MODELS[case.model](self.keras, random)
        self.loss = self.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.optimizer = self._build_optimizer()

    def build_window_timer(self) -> WindowTimer:
        if self.case.interface == "session":
            return self._build_session_timer()
        if "fit" in self.case.interface and not self.is_baseline:
            return self._build_fit_timer()
        return self._build_custom_loop_timer()

    def _build_optimizer(self) -> "tf.keras.optimizers.Optimizer | tf.compat.v1.train.Optimizer":
        uses_sgd, hvd = self.case.model.startswith("embedding"), self.hvd
        if self.case.interface == "session":
            train = tf.compat.v1.train
            optimizer = (train.GradientDescentOptimizer if uses_sgd else train.AdamOptimizer)(1e-5)
            if hvd:
                hvd = importlib.import_module(f"{self.variant}.tensorflow")
        else:
            optimizers = self.keras.optimizers
            if tf.__version__ < "2.16":  # Horovod is fastest with the legacy optimizers.
                optimizers = optimizers.legacy
            options = {"gradient_accumulation_steps": self.k} if self.variant == "keras" else {}
            optimizer = (optimizers.SGD if uses_sgd else optimizers.Adam)(1e-5, **options)
        if not hvd:
            return optimizer
        is_horovod = self.variant == "horovod"
        codec_name = self.case.horovod_compression if is_horovod else self.case.compression
        codec = getattr(hvd.Compression, codec_name)
        return hvd.DistributedOptimizer(
            optimizer,
            backward_passes_per_step=self.k,
            average_aggregated_gradients=True,
            compression=codec() if codec_name == "low_rank" else codec,
            sparse_as_dense=is_horovod and self.k > 1,  # It cannot accumulate sparse gradients.
            **self._optimizer_options,
        )

    def _make_timer(
        self, run_micro_step: Callable[[], object], run_backward_only: Callable[[], object]
    ) -> WindowTimer:
        """Return a timer that calls `run_micro_step` on every micro-step.

        A baseline and the interface `accumulate` call `run_backward_only` on all but the last.
        """
        self.run_micro_step = run_micro_step
        windows_per_sync = self._optimizer_options.get("sync_every", 1)
        barrier = None
        if self.variant == "parallel_baseline":
            barrier = importlib.import_module("mpi4py.MPI").COMM_WORLD.Barrier
        has_separate_update = self.is_baseline or self.case.interface == "accumulate"

        def dispatch_micro_step(is_last: bool) -> None:
            if has_separate_update and not is_last:
                run_backward_only()
            else:
                run_micro_step()
            if barrier and is_last:
                barrier()

        time_windows = make_window_timer(dispatch_micro_step, self.k * windows_per_sync)
        return lambda count: [seconds / windows_per_sync for seconds in time_windows(count)]

    def _build_custom_loop_timer(self) -> WindowTimer:
        weights, x, y = self.model.trainable_variables, tf.constant(self.x), tf.constant(self.y)

        def run_step(x: tf.Tensor, y: tf.Tensor, should_update: bool) -> list[tf.Tensor] | None:
            with tf.GradientTape() as tape:
                loss = self.loss(y, self.model(x, training=True))
            if not should_update and self.is_baseline:
                return tape.gradient(loss, weights)
            if not should_update:
                self.optimizer.accumulate(zip(tape.gradient(loss, weights), weights))
            elif hasattr(self.optimizer, "minimize"):
                self.optimizer.minimize(loss, weights, tape=tape)
            else:
                self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
            return None

        interface = self.case.interface
        decorator = functools.partial(tf.function, jit_compile=interface in ("fit-xla", "compiled"))
        if interface == "compiled" and self.variant == "hvd_accum":
            decorator = self.hvd.compiled_step
        if interface == "eager":
            train_step = backward_step = run_step
        else:
            train_step, backward_step = decorator(run_step), decorator(run_step)
        return self._make_timer(lambda: train_step(x, y, True), lambda: backward_step(x, y, False))

    def _build_session_timer(self) -> WindowTimer:
        v1 = tf.compat.v1
        x = v1.placeholder(self.x.dtype, self.x.shape)
        loss = self.loss(self.y, self.model(x, training=True))
        weights = self.model.trainable_variables
        train_op = self.optimizer.minimize(loss, v1.train.get_or_create_global_step(), weights)
        gradients = tf.nest.flatten(tf.gradients(loss, weights), expand_composites=True)
        # A stateful consumer, so that the backward pass is neither pruned nor copied out.
        condition = v1.placeholder_with_default(True, ())
        backward_op = tf.raw_ops.Assert(condition=condition, data=gradients)
        session = v1.Session()
        session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        return self._make_timer(
            lambda: session.run(train_op, {x: self.x}),
            lambda: session.run(backward_op, {x: self.x}),
        )

    def _build_fit_timer(self) -> WindowTimer:
        compile_options = {"jit_compile": True} if self.case.interface == "fit-xla" else {}
        self.model.compile(self.optimizer, self.loss, **compile_options)
        dataset = tf.data.Dataset.from_tensors((self.x, self.y)).repeat()
        timestamps: list[float] = []

        def record_epoch_start(batch: int, logs: object) -> None:
            if batch == 0:
                timestamps.append(time.perf_counter())

        def record_window_end(batch: int, logs: object) -> None:
            if (batch + 1) % self.k == 0:
                timestamps.append(time.perf_counter())

        callbacks = [
            self.keras.callbacks.LambdaCallback(
                on_batch_begin=record_epoch_start, on_batch_end=record_window_end
            )
        ]
        if self.variant == "hvd_accum":
            callbacks.append(self.hvd.callbacks.AccumulationCallback())

        def time_windows(window_count: int) -> list[float]:
            timestamps.clear()
            step_count = window_count * self.k
            self.model.fit(dataset, steps_per_epoch=step_count, callbacks=callbacks, verbose=0)
            return np.diff(timestamps).tolist()

        return time_windows
