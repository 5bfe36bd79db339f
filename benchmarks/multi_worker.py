"""The peer `tf.distribute.MultiWorkerMirroredStrategy`, with manual gradient accumulation.

Each worker sums its gradients in SyncOnRead variables. The last micro-step of a window passes the
local sums to the optimizer, whose all-reduce is the window's only communication.
"""

import json
import os
import socket

import tensorflow as tf
from case import Case
from mpi4py import MPI
from tensorflow.python.distribute.collective_all_reduce_strategy import coordination_config_pb2
from tensorflow.python.eager import context
from trainer import Trainer
from worker_loop import WindowTimer, make_window_timer


def create_local_variable(
    initial_value: tf.Tensor, shape: list[int | None] | None = None
) -> tf.Variable:
    """Create a variable whose reads and writes in a replica context access only the local copy."""
    return tf.Variable(
        initial_value,
        trainable=False,
        shape=shape,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.SUM,
    )


class DenseSum:
    def __init__(self, gradient: tf.Tensor) -> None:
        self._total = create_local_variable(tf.zeros_like(gradient))

    def store_gradient(self, gradient: tf.Tensor, is_first: bool) -> None:
        """Add `gradient` to the sum. `is_first` overwrites it, which saves a zeroing pass."""
        (self._total.assign if is_first else self._total.assign_add)(gradient)

    def compute_total(self, gradient: tf.Tensor) -> tf.Tensor:
        return self._total + gradient


class SparseSum:
    """A sum stored as concatenated rows, so that an embedding's gradient never becomes dense."""

    def __init__(self, gradient: tf.IndexedSlices) -> None:
        self._rows = create_local_variable(gradient.values, [None, *gradient.values.shape[1:]])
        self._indices = create_local_variable(gradient.indices, [None])

    def store_gradient(self, gradient: tf.IndexedSlices, is_first: bool) -> None:
        total = gradient if is_first else self.compute_total(gradient)
        self._rows.assign(total.values)
        self._indices.assign(total.indices)

    def compute_total(self, gradient: tf.IndexedSlices) -> tf.IndexedSlices:
        return tf.IndexedSlices(
            tf.concat([self._rows, gradient.values], 0),
            tf.concat([self._indices, gradient.indices], 0),
            gradient.dense_shape,
        )


def create_strategy(rank: int) -> tf.distribute.Strategy:
    """Create the strategy. Collective. MPI only exchanges the workers' loopback addresses."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        addresses = MPI.COMM_WORLD.allgather(f"127.0.0.1:{listener.getsockname()[1]}")
    os.environ["TF_CONFIG"] = json.dumps(
        {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": rank}}
    )
    # The workers are suspended while other variants run, so missed heartbeats must be tolerated.
    context.context().configure_coordination_service(
        "standalone",
        service_leader="/job:worker/replica:0/task:0",
        enable_health_check=False,
        heartbeat_timeout_in_ms=24 * 3600 * 1000,
        coordinated_jobs=[
            coordination_config_pb2.CoordinatedJob(name="worker", num_tasks=len(addresses))
        ],
    )
    return tf.distribute.MultiWorkerMirroredStrategy()


def build_multi_worker_loop(case: Case, rank: int) -> WindowTimer:
    strategy = create_strategy(rank)
    with strategy.scope():
        trainer = Trainer("multi_worker", case, rank)
    return build_training_loop(strategy, trainer)


def build_training_loop(strategy: tf.distribute.Strategy, trainer: Trainer) -> WindowTimer:
    weights, batch = (
        trainer.model.trainable_variables,
        (tf.constant(trainer.x), tf.constant(trainer.y)),
    )

    def compute_gradients(x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor | tf.IndexedSlices]:
        with tf.GradientTape() as tape:
            # The Keras loss already divides by the number of replicas.
            loss = trainer.loss(y, trainer.model(x, training=True)) / trainer.k
        return tape.gradient(loss, weights)

    with strategy.scope():
        trainer.optimizer.build(weights)
        sums = [
            (SparseSum if isinstance(gradient, tf.IndexedSlices) else DenseSum)(gradient)
            for gradient in (strategy.run(compute_gradients, batch) if trainer.k > 1 else [])
        ]

    def run_replica_step(x: tf.Tensor, y: tf.Tensor, is_first: bool, is_last: bool) -> None:
        gradients = compute_gradients(x, y)
        if not is_last:
            for total, gradient in zip(sums, gradients):
                total.store_gradient(gradient, is_first)
            return
        if not is_first:
            gradients = [total.compute_total(gradient) for total, gradient in zip(sums, gradients)]
        trainer.optimizer.apply_gradients(zip(gradients, weights))

    @tf.function
    def run_step(x: tf.Tensor, y: tf.Tensor, is_first: bool, is_last: bool) -> None:
        strategy.run(run_replica_step, (x, y, is_first, is_last))

    is_first = True

    def run_micro_step(is_last: bool) -> None:
        nonlocal is_first
        run_step(*batch, is_first, is_last)
        is_first = is_last

    return make_window_timer(run_micro_step, trainer.k)
