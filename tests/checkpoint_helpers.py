"""Helpers for the tests that save and restore a training state."""

import contextlib
from pathlib import Path

import tensorflow as tf
from oracle import get_tf_variable, make_batch

import hvd_accum as hvd
import hvd_accum.tensorflow as horovod

VERSION_1_DIRECTORY = Path(__file__).with_name("data") / "checkpoint_v1"


def train_weighted_steps(net, optimizer, steps):
    for step in steps:
        data = make_batch(hvd.rank(), step, 2 + step % 3)
        optimizer.apply_gradients(net.compute_gradients(data), weight=len(data[0]))


@contextlib.contextmanager
def use_single_rank_process_set():
    """Yield a process set of only this rank, which simulates a job of size 1."""
    process_sets = [horovod.add_process_set([rank]) for rank in range(2)]
    yield process_sets[hvd.rank()]
    for process_set in process_sets:
        horovod.remove_process_set(process_set)


class Counter:
    """A weight that each update increments by 1, with K=2. `state` is what a checkpoint takes."""

    def __init__(self, process_set=None):
        self.weight = tf.Variable([0.0], name="weight")
        sgd = tf.compat.v1.train.GradientDescentOptimizer(1.0)
        self.optimizer = hvd.DistributedOptimizer(sgd, 2, process_set=process_set)
        self.state = self.weight, self.optimizer

    def run_micro_steps(self, step_count):
        for _ in range(step_count):
            self.optimizer.apply_gradients([(-tf.ones(1), self.weight)])
        return self

    def get_value(self):
        return float(self.weight[0])


def get_tf_variables(net):
    return list(map(get_tf_variable, net.variables))


class Interrupted(Exception):
    """Raised by a test to simulate a crash during training."""
