"""Tests of `tf.compat.v1` programs against an unwrapped optimizer on the concatenated batch."""

import contextlib
import threading

import numpy as np
import pytest
import tensorflow as tf
from oracle import (
    WIDTH,
    assert_close,
    assert_matches_reference,
    concatenate_batches,
    make_batch,
    make_global_batch,
)

import hvd_accum as hvd
import hvd_accum.tensorflow as horovod_api

v1 = tf.compat.v1
THREE_CPU_CONFIG = v1.ConfigProto(device_count={"CPU": 3})


@pytest.fixture(autouse=True)
def v1_tensor_shapes():
    """Enable TensorFlow 1 shapes, as `disable_v2_behavior` does in nearly all session programs.

    Other test files cover TensorFlow 2 shapes.
    """
    v1.disable_v2_tensorshape()
    v1.disable_tensor_equality()
    yield
    v1.enable_tensor_equality()
    v1.enable_v2_tensorshape()


@contextlib.contextmanager
def use_new_graph(use_resources=True):
    """Enter a new graph. `use_resources=False` selects reference variables and v1 control flow."""
    if not use_resources:
        v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.variable_scope("", use_resource=use_resources):
            yield
    finally:
        v1.enable_control_flow_v2()


def create_placeholders():
    return tuple(
        v1.placeholder(dtype, (None, width))
        for dtype, width in ((tf.int64, 2), (tf.float32, WIDTH), (tf.float32, 1))
    )


def compute_loss(ids, x, y, seed=0):
    def get_variable(name, *shape):
        value = np.random.default_rng([seed, len(name)]).normal(0, 0.5, shape).astype("f")
        with v1.variable_scope("net", reuse=v1.AUTO_REUSE):
            return v1.get_variable(name, initializer=value)

    rows = tf.nn.embedding_lookup(get_variable("embeddings", 11, WIDTH), ids)
    hidden = tf.tanh((tf.reduce_sum(rows, 1) + x) @ get_variable("kernel", WIDTH, 5))
    return tf.reduce_mean(tf.square(hidden @ get_variable("head", 5, 1) - y))


def start_session(config=None):
    session = v1.Session(config=config)
    session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
    return session


def train_session_reference(build_train_op, batches):
    """Run `build_train_op(loss)` on `batches`, and return the global variables' values."""
    with use_new_graph():
        data = create_placeholders()
        train_op = build_train_op(compute_loss(*data))
        with start_session() as session:
            for values in batches:
                session.run(train_op, dict(zip(data, values)))
            return session.run(v1.global_variables())


def clip_gradients(pairs):
    gradients, variables = zip(*pairs)
    return list(zip(tf.clip_by_global_norm(gradients, 0.3)[0], variables))


def merge_sparse_gradients(pairs):
    def merge_rows(rows):
        unique_indices, segment_ids = tf.unique(rows.indices)
        total = tf.math.unsorted_segment_sum(rows.values, segment_ids, tf.size(unique_indices))
        return tf.IndexedSlices(total, unique_indices, rows.dense_shape)

    return [(merge_rows(g) if isinstance(g, tf.IndexedSlices) else g, v) for g, v in pairs]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("use_resources", [True, False], ids=["resource", "reference"])
@pytest.mark.slow
def test_minimize_supports_schedule_update_ops_ema_summaries_and_saver(use_resources, tmp_path):
    def build_train_op(loss, wrap_optimizer=lambda optimizer: optimizer):
        step = v1.train.get_or_create_global_step()
        warm_up = tf.minimum(tf.cast(step + 1, tf.float32) / 2, 1.0)
        rate = warm_up * v1.train.polynomial_decay(0.1, step, 5, 0.01)
        optimizer = wrap_optimizer(v1.train.AdamOptimizer(rate, epsilon=0.1))
        with tf.control_dependencies(v1.get_collection(v1.GraphKeys.UPDATE_OPS)):
            train_op = optimizer.minimize(loss, step)
        average = v1.train.ExponentialMovingAverage(0.5)
        with tf.control_dependencies([train_op]):
            updated = tf.convert_to_tensor(getattr(optimizer, "just_updated", True))
            return tf.cond(updated, lambda: average.apply(v1.trainable_variables()), tf.no_op)

    for steps in (range(4), range(4, 8)):  # the second run resumes in a new graph
        with use_new_graph(use_resources):
            data = create_placeholders()
            loss = compute_loss(*data)
            update_op_count = v1.Variable(
                0, trainable=False, collections=[v1.GraphKeys.LOCAL_VARIABLES]
            )
            v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, update_op_count.assign_add(1))
            train_op = build_train_op(
                loss, lambda optimizer: hvd.DistributedOptimizer(optimizer, 2)
            )
            summary, saver = v1.summary.scalar("loss", loss), v1.train.Saver()
            with start_session() as session:
                if steps[0]:
                    saver.restore(session, str(tmp_path / "model"))
                for step in steps:
                    fetched = session.run(
                        [train_op, summary], dict(zip(data, make_batch(hvd.rank(), step)))
                    )
                assert v1.Summary.FromString(fetched[1]).value[0].simple_value > 0
                assert session.run(update_op_count) == 4
                saver.save(session, str(tmp_path / "model"))
                trained_values = session.run(v1.global_variables())
    assert_matches_reference(
        trained_values,
        train_session_reference(
            build_train_op, [make_global_batch([s, s + 1]) for s in range(0, 8, 2)]
        ),
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("option_name", ["aggregation_frequency", "backward_passes_per_step"])
@pytest.mark.slow
def test_monitored_training_session_matches_reference(option_name):
    from hvd_accum.tensorflow import BroadcastGlobalVariablesHook

    def build_train_op(loss, wrap_optimizer=lambda optimizer: optimizer):
        optimizer = wrap_optimizer(v1.train.MomentumOptimizer(0.05, 0.9))
        return optimizer.minimize(loss, v1.train.get_or_create_global_step())

    counts_updates = option_name == "aggregation_frequency"
    with use_new_graph():
        data = create_placeholders()
        loss = compute_loss(*data, seed=hvd.rank())
        train_op = build_train_op(
            loss, lambda optimizer: hvd.DistributedOptimizer(optimizer, **{option_name: 2})
        )
        assert v1.get_collection(v1.GraphKeys.TRAIN_OP) == [train_op]
        hooks = [
            BroadcastGlobalVariablesHook(0),
            v1.train.StopAtStepHook(last_step=3 if counts_updates else 6),
            v1.train.NanTensorHook(loss),
        ]
        scaffold = v1.train.Scaffold(saver=v1.train.Saver())
        with v1.train.MonitoredTrainingSession(scaffold=scaffold, hooks=hooks) as session:
            steps = 0
            while not session.should_stop():
                session.run(train_op, dict(zip(data, make_batch(hvd.rank(), steps))))
                steps += 1
            trained_values = session.run_step_fn(
                lambda step_context: step_context.session.run(v1.trainable_variables())
            )
    assert steps == 6
    scale = 1 if counts_updates else 2
    expected = train_session_reference(
        lambda loss: build_train_op(loss * scale),
        [make_global_batch([s, s + 1]) for s in (0, 2, 4)],
    )
    assert_matches_reference(trained_values, expected[:3])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("k", [1, 3])
def test_clipping_between_compute_and_apply_uses_reduced_sum(k):
    def build_train_op(loss, optimizer, transform):
        pairs = transform(optimizer.compute_gradients(loss))
        return optimizer.apply_gradients(pairs, v1.train.get_or_create_global_step())

    with use_new_graph():
        data = create_placeholders()
        optimizer = v1.train.MomentumOptimizer(0.05, 0.9)
        optimizer = hvd.DistributedOptimizer(optimizer, backward_passes_per_step=k)
        train_op = build_train_op(compute_loss(*data), optimizer, clip_gradients)
        with start_session() as session:
            for step in range(2 * k):
                session.run(train_op, dict(zip(data, make_batch(hvd.rank(), step))))
            assert session.run(v1.train.get_global_step()) == 2 * k
            trained_values = session.run(v1.trainable_variables())
    inner_optimizer = v1.train.MomentumOptimizer(0.05, 0.9)
    expected = train_session_reference(
        lambda loss: build_train_op(
            loss * k, inner_optimizer, lambda pairs: clip_gradients(merge_sparse_gradients(pairs))
        ),
        [make_global_batch(range(k)), make_global_batch(range(k, 2 * k))],
    )
    assert_matches_reference(trained_values, expected[:3])
    assert optimizer.stats()["micro_steps"] == 2 * k


@pytest.mark.ranks(2)
@pytest.mark.parametrize("averaged_by", ["optimizer", "user"])
def test_tower_gradients_match_reference(averaged_by):
    with use_new_graph():
        optimizer = hvd.DistributedOptimizer(
            v1.train.MomentumOptimizer(0.05, 0.9), 2, transform=clip_gradients
        )
        with tf.device("/CPU:0"):
            compute_loss(*create_placeholders())
        feeds, towers = [], []
        for device in (1, 2):
            with tf.device(f"/CPU:{device}"):
                feeds.append(create_placeholders())
                towers.append(optimizer.compute_gradients(compute_loss(*feeds[-1])))
        if averaged_by == "user":
            means = [
                tf.add_n([tf.convert_to_tensor(g) for g, _ in pairs]) / 2 for pairs in zip(*towers)
            ]
            train_op = optimizer.apply_gradients(zip(means, v1.trainable_variables()))
        else:
            train_op = optimizer.apply_tower_gradients(towers)
            buffer_devices = {v.device[-1] for v in v1.local_variables() if "shadow" in v.name}
            assert buffer_devices >= {"1", "2"}
        with start_session(THREE_CPU_CONFIG) as session:
            for step in (0, 2):
                tower_batches = [make_batch(hvd.rank(), step + tower) for tower in range(2)]
                session.run(train_op, dict(zip(sum(feeds, ()), sum(tower_batches, ()))))
            trained_values = session.run(v1.trainable_variables())

    def build_train_op(loss):
        inner_optimizer = v1.train.MomentumOptimizer(0.05, 0.9)
        return inner_optimizer.apply_gradients(
            clip_gradients(merge_sparse_gradients(inner_optimizer.compute_gradients(loss)))
        )

    assert_matches_reference(
        trained_values, train_session_reference(build_train_op, [make_global_batch(range(4))])[:3]
    )


@pytest.mark.ranks(1)
@pytest.mark.parametrize("eager", [True, False])
def test_tower_buffers_are_allocated_on_tower_devices(eager):
    variable = tf.Variable([0.0, 0.0])
    optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0), 2)

    def apply_towers(x):
        towers = []
        for device in (1, 2):
            with tf.device(f"/CPU:{device}"):
                towers.append([(x * device, variable)])
        optimizer.apply_tower_gradients(towers)

    step = apply_towers if eager else tf.function(apply_towers)
    for x in ([1.0, 2.0], [3.0, 4.0]):
        step(tf.constant(x))
    if not eager:
        handles = step.get_concrete_function(tf.zeros(2)).captured_inputs
        assert {handle.device[-5:] for handle in handles} == {"CPU:0", "CPU:1", "CPU:2"}
    assert_close([variable], [[-3.0, -4.5]])


class AccumulatorPair:
    """A `DistributedOptimizer` and a `ConditionalAccumulator` that receive the same gradients.

    With a learning rate of 1, an update equals the negated result of `take_grad`.
    """

    def __init__(self, dtype=tf.float32, multiplier=1.0):
        self.variable = v1.Variable(tf.zeros((2, 3), dtype), use_resource=True)
        self.optimizer = hvd.DistributedOptimizer(
            v1.train.GradientDescentOptimizer(1.0),
            1,
            transform=lambda pairs: [(gradient * multiplier, v) for gradient, v in pairs],
        )
        self.gradient = v1.placeholder(dtype)
        self.local_step = v1.placeholder_with_default(tf.constant(10**6, tf.int64), ())
        self.step = v1.train.get_or_create_global_step()
        reference = v1.ConditionalAccumulator(dtype, (2, 3))
        self.optimizer_accumulate_op = self.optimizer.accumulate(
            [(self.gradient, self.variable)], local_step=self.local_step
        )
        self.accumulate_ops = [
            self.optimizer_accumulate_op,
            reference.apply_grad(self.gradient, self.local_step),
        ]
        self.counts = [self.optimizer.num_accumulated, reference.num_accumulated()]
        self.flush_op, self.take_grad_op = (
            self.optimizer.flush(global_step=self.step),
            reference.take_grad(1),
        )
        self.multiplier = multiplier

    def assert_flush_matches_take_grad(self, session, count, tolerance=1e-6):
        assert session.run(self.counts) == [count, count]
        session.run(self.variable.initializer)
        _, mean_gradient = session.run([self.flush_op, self.take_grad_op])
        assert_close([-session.run(self.variable)], [mean_gradient * self.multiplier], tolerance)
        assert session.run(self.counts) == [0, 0]


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float16", 2e-3), ("float32", 1e-6), ("float64", 1e-14)]
)
def test_accumulate_and_flush_match_conditional_accumulator(dtype, tolerance):
    random = np.random.default_rng(0)
    with use_new_graph():
        pair = AccumulatorPair(tf.as_dtype(dtype), multiplier=0.5)
        with start_session() as session:
            for update_count, local_steps in enumerate([(0, 0, 0), (0, 1, 5, 0), (1, 2)]):
                for local_step in local_steps:
                    session.run(
                        pair.accumulate_ops,
                        {pair.gradient: random.normal(size=(2, 3)), pair.local_step: local_step},
                    )
                pair.assert_flush_matches_take_grad(
                    session, sum(s >= update_count for s in local_steps), tolerance
                )
            assert session.run(pair.step) == 3


@pytest.mark.ranks(1)
def test_accumulate_rejects_wrong_static_and_dynamic_shapes():
    with use_new_graph():
        pair = AccumulatorPair()
        with pytest.raises(ValueError, match=r"has shape \(3, 2\), but needs shape \(2, 3\)"):
            pair.optimizer.accumulate([(tf.zeros((3, 2)), pair.variable)])
        with start_session() as session:
            for _ in range(2):  # first with an empty window, then with a non-empty one
                for shape in ((3, 2), (3,), ()):
                    with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible"):
                        session.run(pair.optimizer_accumulate_op, {pair.gradient: np.ones(shape)})
                session.run(pair.accumulate_ops, {pair.gradient: np.arange(6).reshape(2, 3)})
            pair.assert_flush_matches_take_grad(session, 2)


@pytest.mark.ranks(1)
def test_accumulate_is_thread_safe():
    with use_new_graph():
        pair = AccumulatorPair(tf.float64)
        with start_session() as session:

            def accumulate_random_gradients(seed):
                for gradient in np.random.default_rng(seed).normal(size=(30, 2, 3)):
                    session.run(pair.accumulate_ops, {pair.gradient: gradient})

            threads = [
                threading.Thread(target=accumulate_random_gradients, args=[seed])
                for seed in range(10)
            ]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join(60)
            pair.assert_flush_matches_take_grad(session, 300, 1e-12)


@pytest.mark.ranks(3)
@pytest.mark.slow
def test_session_flush_applies_uneven_shards():
    def build_train_op(loss, optimizer):
        return optimizer.minimize(loss, v1.train.get_or_create_global_step())

    lengths = (3, 5, 0)
    with use_new_graph():
        data = create_placeholders()
        optimizer = hvd.DistributedOptimizer(v1.train.AdamOptimizer(0.05, epsilon=0.1), 2)
        train_op = build_train_op(compute_loss(*data), optimizer)
        flush_op = optimizer.flush(global_step=v1.train.get_global_step())
        with start_session() as session:
            for step in range(lengths[hvd.rank()]):
                session.run(train_op, dict(zip(data, make_batch(hvd.rank(), step))))
            session.run(flush_op)
            trained_values = session.run(v1.global_variables())
    windows = [
        concatenate_batches(
            make_batch(r, s) for r, n in enumerate(lengths) for s in range(start, min(start + 2, n))
        )
        for start in (0, 2, 4)
    ]
    assert_matches_reference(
        trained_values,
        train_session_reference(
            lambda loss: build_train_op(loss, v1.train.AdamOptimizer(0.05, epsilon=0.1)), windows
        ),
    )


@pytest.mark.ranks(2)
def test_collectives_accept_v1_tensor_shapes():
    with use_new_graph(use_resources=False):
        local_value = tf.fill((2, 3), hvd.rank() + 1.0)
        variable = v1.Variable(local_value)
        results = [
            horovod_api.allreduce(local_value),
            horovod_api.allreduce(local_value, compression=hvd.Compression.fp16),
            horovod_api.allgather(local_value),
            horovod_api.broadcast(local_value, 1),
            horovod_api.alltoall(local_value),
            horovod_api.reducescatter(local_value),
        ]
        with start_session() as session:
            columns = [result[:, 0].tolist() for result in session.run(results)]
            session.run(hvd.broadcast_variables([variable], 1))
            assert session.run(variable).tolist() == [[2.0] * 3] * 2
    assert columns == [[1.5, 1.5], [1.5, 1.5], [1, 1, 2, 2], [2, 2], [1, 2], [1.5]]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compression", ["int8", "low_rank"])
def test_compressed_gradients_accept_v1_tensor_shapes(compression):
    codec = hvd.Compression.low_rank(1) if compression == "low_rank" else hvd.Compression.int8
    with use_new_graph(use_resources=False):
        variable = v1.Variable(tf.zeros((32, 32)))
        inner_optimizer = v1.train.GradientDescentOptimizer(1.0)
        optimizer = hvd.DistributedOptimizer(inner_optimizer, 1, compression=codec)
        train_op = optimizer.minimize(tf.reduce_sum(variable) * (hvd.rank() + 1))
        with start_session() as session:
            session.run(train_op)
            assert_matches_reference([session.run(variable)], [np.full((32, 32), -1.5)], 0.01)
