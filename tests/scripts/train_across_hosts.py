"""Check that transfers between hosts overlap the last backward pass, and match the reference."""

import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import hvd_accum as hvd

hvd.init()

import numpy as np
import psutil
import pytest
import tensorflow as tf
from oracle import assert_matches_reference, make_step_function

from hvd_accum.core.synchronizer import GradientSynchronizer

SHAPES = [(50, 4), (1100, 1000), (3,), (1000, 1200), (900, 7)]
DENSE_BYTES = 4 * sum(map(np.prod, SHAPES[1:]))


def get_sent_bytes():
    return psutil.net_io_counters(pernic=True)[sys.argv[1]].bytes_sent


def make_gradients(rank, step):
    random = np.random.default_rng([rank, step])
    return [random.standard_normal(shape, np.float32) for shape in SHAPES]


def check_training(k, weights, eager_rank=None, compression=hvd.Compression.none, tolerance=1e-5):
    """Train on each rank's micro-step `weights`, and return the bytes sent per gradient byte."""
    variables = [tf.Variable(tf.zeros(shape)) for shape in SHAPES]
    sgd = tf.compat.v1.train.GradientDescentOptimizer(1.0)
    optimizer = hvd.DistributedOptimizer(sgd, k, compression=compression)

    def train_step(table, dense, weight):
        rows = tf.IndexedSlices(table, tf.range(50))
        optimizer.apply_gradients(zip([rows, *dense], variables), weight=weight)

    step = train_step if hvd.rank() == eager_rank else tf.function(train_step)
    hvd.allgather_object(None)
    before = get_sent_bytes()
    for index, weight in enumerate(weights[hvd.rank()]):
        table, *dense = make_gradients(hvd.rank(), index)
        step(table, dense, tf.constant(weight))
    optimizer.flush()
    hvd.allgather_object(None)
    sent_bytes = get_sent_bytes() - before
    expected = [np.zeros(shape) for shape in SHAPES]
    for start in range(0, max(map(len, weights)), k):
        calls = [
            (r, i, w) for r, rank_weights in enumerate(weights) for i, w in enumerate(rank_weights)
        ]
        calls = [call for call in calls if start <= call[1] < start + k]
        for rank, index, weight in calls:
            for total, gradient in zip(expected, make_gradients(rank, index)):
                total -= gradient * weight / sum(call[2] for call in calls)
    assert_matches_reference(variables, expected, tolerance)
    return sent_bytes / DENSE_BYTES


# Rank 2 shares a host with rank 1.
check_training(2, [[1, 2, 0, 3, 5, 1, 1], [4, 1, 2, 0, 1, 1, 2, 2, 3, 1], [2] * 7])
check_training(1, [[1, 2, 3, 4], [3, 2, 1, 1], [1] * 4], eager_rank=1)
assert 4 < check_training(2, [[1] * 8] * 3) < 4.4
assert 1 < check_training(2, [[1] * 8] * 3, compression=hvd.Compression.int8, tolerance=0.04) < 1.15

# The last layer's gradient is sent while that of the first layer is being computed.
first, last = (tf.Variable(tf.zeros(1 << 20)) for _ in range(2))
optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(1.0), 1)
bytes_during_backward = []


def delay_gradient(ready):
    time.sleep(0.3)
    bytes_during_backward.append(get_sent_bytes() - before)
    return ready


@tf.function
def run_backward_pass(ready):
    with tf.control_dependencies([ready]):
        late = tf.numpy_function(delay_gradient, [ready], tf.float32, stateful=False)
    optimizer.apply_gradients([(tf.reshape(late, first.shape), first), (ready, last)])


for _ in range(4):
    before = get_sent_bytes()
    run_backward_pass(tf.fill(last.shape, hvd.rank() + 1.0))
assert bytes_during_backward[-1] > 4 << 20 or hvd.rank(), bytes_during_backward
assert_matches_reference([first, last], [np.full(last.shape, -8.0)] * 2)

# An update starts on the first gradients while the last are still in transit.
events = []
receive = GradientSynchronizer.receive_stage
GradientSynchronizer.receive_stage = lambda *inputs: (
    time.sleep(0.1),
    receive(*inputs),
    events.append("arrived"),
)[1]


class RecordingOptimizer(tf.compat.v1.train.GradientDescentOptimizer):
    def _resource_apply_dense(self, gradient, variable):
        record_op = tf.numpy_function(
            lambda _: events.append("updated") or True, [gradient], tf.bool, False
        )
        with tf.control_dependencies([record_op]):
            return super()._resource_apply_dense(gradient, variable)


optimizer = hvd.DistributedOptimizer(RecordingOptimizer(1.0), 1)
tf.function(lambda ready: optimizer.apply_gradients([(ready, first), (ready, last)]) and None)(
    tf.ones(1 << 20)
)
assert events == ["arrived", "updated"] * 2, events
GradientSynchronizer.receive_stage = receive


# An update that is compiled in stages must equal one plain update.
def check_compiled_update(name, mode, **settings):
    rates = tf.keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    plain, wrapped = (getattr(tf.keras.optimizers, name)(rates, **settings) for _ in range(2))
    wrapped = hvd.DistributedOptimizer(wrapped, 1, jit_compile=True)
    variable_class = getattr(tf.keras, "Variable", tf.Variable)
    actual, expected = ([variable_class(tf.ones(shape)) for shape in SHAPES] for _ in range(2))
    step = make_step_function(
        mode, lambda inputs: (wrapped.apply_gradients(zip(map(tf.abs, inputs), actual)), 0)[1]
    )
    for index in range(3):
        step([g + 9 for g in make_gradients(hvd.rank(), index)])
        terms = zip(*(make_gradients(rank, index) for rank in range(hvd.size())))
        plain.apply_gradients(zip((tf.reduce_mean(t, 0) + 9 for t in terms), expected))
    assert_matches_reference(actual, [variable.numpy() for variable in expected])


# Keras 2's rank_weights Nadam gives other results traced than eagerly.
for mode in "function", "xla":
    check_compiled_update("Nadam" if hasattr(tf.keras, "ops") else "AdamW", mode, weight_decay=0.1)
assert len(set(hvd.allgather_object(tf.config.threading.get_intra_op_parallelism_threads()))) == 1
check_compiled_update("SGD", "function", global_clipnorm=9.0)

variable = tf.Variable([1.0])
optimizer = hvd.DistributedOptimizer(
    tf.compat.v1.train.GradientDescentOptimizer(1.0), 2 + (hvd.rank() == 1)
)
step = make_step_function(
    "function", lambda: (optimizer.apply_gradients([(variable + hvd.rank(), variable)]), 0)[1]
)
with pytest.raises(tf.errors.FailedPreconditionError, match="disagree on K"):
    step(), step(), step()
optimizer.aggregation_frequency = 2
step(), step()
assert_matches_reference([variable], [[-1.0]])
print("passed on the mpi engine")
