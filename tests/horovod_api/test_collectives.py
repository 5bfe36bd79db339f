"""Tests of Horovod's collectives on real ranks, against NumPy."""

import time

import numpy as np
import pytest
import tensorflow as tf
from oracle import assert_close, make_momentum

import hvd_accum.tensorflow as hvd

v1 = tf.compat.v1
MODES = ["eager", "function", "session"]
MismatchError = tf.errors.FailedPreconditionError


def make_input(rank, shape=(5, 2), dtype="float32"):
    values = np.random.default_rng([rank, *shape]).permutation(np.prod(shape, dtype=int)) % 5
    return (values + rank + 1).reshape(shape).astype(tf.as_dtype(dtype).as_numpy_dtype)


def stack_all_inputs(*args):
    return np.stack([make_input(rank, *args) for rank in range(hvd.size())])


def run_in_mode(mode, function, *arrays):
    """Return `function(*arrays)` in `mode`. In graphs, the row count is unknown while tracing."""
    specs = [tf.TensorSpec((None, *a.shape[1:]) if a.ndim else (), a.dtype) for a in arrays]
    if mode == "session":
        with tf.Graph().as_default(), v1.Session() as session:
            inputs = [v1.placeholder(spec.dtype, spec.shape) for spec in specs]
            return session.run(function(*inputs), dict(zip(inputs, arrays)))
    if mode == "function":
        function = tf.function(function, input_signature=specs, autograph=False)
    return tf.nest.map_structure(np.array, function(*map(tf.constant, arrays)))


def assert_equal(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


@pytest.mark.ranks(1, 2, 3)
def test_allreduce_supports_all_ops_and_dtypes():
    references = {hvd.Average: np.mean, hvd.Sum: np.sum, hvd.Min: np.min, hvd.Max: np.max}
    dtypes = ["uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    for op, reference in {**references, hvd.Product: np.prod}.items():
        for shape in ((), (0, 2), (5, 2)):
            results = hvd.grouped_allreduce(
                [make_input(hvd.rank(), shape, d) for d in dtypes], op=op
            )
            for result, dtype in zip(results, dtypes):
                expected = reference(stack_all_inputs(shape, "int64"), 0).astype(
                    result.dtype.as_numpy_dtype
                )
                assert (result.dtype, result.shape) == (dtype, shape)
                assert_close([result], [expected], 1e-6)
    assert hvd.allreduce(np.uint8(255 - hvd.rank())) == 255 - hvd.size() // 2
    assert hvd.allreduce(-hvd.rank()) == -((hvd.size() - 1) // 2)
    assert hvd.allreduce(1j * hvd.rank(), op=hvd.Sum) == 1j * sum(range(hvd.size()))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", MODES)
def test_collective_results_match_numpy(mode):
    rank, all_x = hvd.rank(), stack_all_inputs()
    splits = [[0, 2, 3], [5, 0, 0], [1, 1, 3]]

    def run_collectives(x, narrow):
        rows = tf.IndexedSlices(x, tf.range(5) + rank, tf.constant([7, 2]))
        sparse, dense = hvd.grouped_allreduce([rows, x], postscale_factor=2)
        assert isinstance(sparse, tf.IndexedSlices)
        assert dense.shape[1:] == hvd.allgather(x).shape[1:] == [2]
        return {
            "scaled": hvd.allreduce(x, False, prescale_factor=0.5, postscale_factor=4),
            "compressed": hvd.allreduce(x * 1e6, compression=hvd.Compression.fp16),
            "sparse": tf.convert_to_tensor(sparse),
            "dense": dense,
            "gathered": hvd.grouped_allgather([x[:rank], x[0, 0], x > 3, narrow]),
            "broadcast": hvd.broadcast(narrow, 2),
            "even": hvd.alltoall(narrow[:3]),
            "uneven": hvd.alltoall(x, splits[rank]),
            "scattered": hvd.grouped_reducescatter([x, x[:2]], op=hvd.Sum),
            "shape": [hvd.rank_op(), hvd.size_op(), hvd.local_rank_op(), hvd.local_size_op()],
        }

    all_narrow = stack_all_inputs((5, 2), "bfloat16")
    actual = run_in_mode(mode, run_collectives, all_x[rank], all_narrow[rank])
    sparse_sum = sum(np.pad(x, [(r, 2 - r), (0, 0)]) for r, x in enumerate(all_x))
    assert_close([actual["scaled"], actual["dense"]], [2 * all_x.sum(0), 2 * all_x.mean(0)])
    assert_close([actual["sparse"]], [sparse_sum * 2 / 3])
    assert_close([actual["compressed"]], [all_x.mean(0) * 1e6], 2e-3)
    assert_equal(actual["gathered"][0], np.concatenate([x[:r] for r, x in enumerate(all_x)]))
    assert_equal(actual["gathered"][1], all_x[:, 0, 0])
    assert_equal(actual["gathered"][2], np.concatenate(all_x) > 3)
    assert_equal(actual["gathered"][3], np.concatenate(all_narrow))
    assert_equal(actual["broadcast"], all_narrow[2])
    assert_equal(actual["even"], all_narrow[:, rank])
    received = [np.split(x, np.cumsum(rank_splits))[rank] for x, rank_splits in zip(all_x, splits)]
    assert_equal(actual["uneven"][0], np.concatenate(received))
    assert_equal(actual["uneven"][1], np.int32(splits)[:, rank])
    for rows, total in zip(actual["scattered"], (all_x.sum(0), all_x.sum(0)[:2])):
        assert_equal(rows, np.array_split(total, 3)[rank])
    assert actual["shape"] == [rank, 3, rank, 3]


#: (collective, its result on rank r given all inputs, Horovod's factor on the true gradient)
GRADIENT_CASES = [
    (hvd.allreduce, lambda xs, r: (xs[0] + xs[1]) / 2, 1),
    (lambda x: hvd.allreduce(x, False, prescale_factor=3), lambda xs, r: 3 * (xs[0] + xs[1]), 1),
    (lambda x: hvd.allreduce(x, op=hvd.Max), lambda xs, r: tf.reduce_max(xs, 0), 1),
    (lambda x: hvd.allreduce(x, op=hvd.Product), lambda xs, r: xs[0] * xs[1], 1),
    (
        lambda x: hvd.grouped_allreduce([tf.cast(x, tf.int32), x, x * x], False)[2],
        lambda xs, r: xs[0] ** 2 + xs[1] ** 2,
        1,
    ),
    (
        lambda x: hvd.allgather(x[hvd.rank() :]),
        lambda xs, r: tf.concat([xs[0], xs[1][1:]], 0),
        1 / 2,
    ),
    (lambda x: hvd.broadcast(x, 1), lambda xs, r: xs[1], 1 / 2),
    (
        lambda x: hvd.alltoall(x, [2, 3])[0],
        lambda xs, r: tf.concat([tf.split(x, [2, 3])[r] for x in xs], 0),
        1,
    ),
    (hvd.reducescatter, lambda xs, r: tf.split((xs[0] + xs[1]) / 2, [3, 2])[r], 2),
]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [*MODES, "function under a tape"])
def test_collective_gradients_match_reference(mode):
    def compute_loss(y, rank):
        return tf.reduce_sum(tf.sin(y * (rank + 1) / 8))

    def compute_total_loss(*xs):
        return tf.add_n(
            [compute_loss(f(x), hvd.rank()) for (f, _, _), x in zip(GRADIENT_CASES, xs)]
        )

    def compute_gradients(x):
        xs = [tf.identity(x) for _ in GRADIENT_CASES]
        if mode == "session":
            return tf.gradients(compute_total_loss(*xs), xs)
        with tf.GradientTape() as tape:
            tape.watch(xs)
            total = (
                tf.function(compute_total_loss, autograph=False)
                if "tape" in mode
                else compute_total_loss
            )(*xs)
        return tape.gradient(total, xs)

    expected, xs = [], list(map(tf.constant, stack_all_inputs()))
    for _, result, factor in GRADIENT_CASES:
        with tf.GradientTape() as tape:
            tape.watch(xs)
            total = sum(compute_loss(result(xs, rank), rank) for rank in range(2))
        expected.append(factor * tape.gradient(total, xs, unconnected_gradients="zero")[hvd.rank()])
    assert_close(run_in_mode(mode, compute_gradients, make_input(hvd.rank())), expected)


def delay_tensor(x, index, count):
    """Return `x` after a delay that orders `count` tensors oppositely on ranks 0 and 1."""
    delay = 0.03 * (index if hvd.rank() else count - 1 - index)
    return tf.numpy_function(lambda x: (time.sleep(delay), x)[1], [x], x.dtype, stateful=False)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["function", "session"])
def test_independent_collectives_match_regardless_of_timing(mode):
    def run_independent_allreduces(x):
        return [hvd.allreduce(delay_tensor(x * 10**index, index, 4), False) for index in range(4)]

    total = stack_all_inputs().sum(0)
    assert_close(
        run_in_mode(mode, run_independent_allreduces, make_input(hvd.rank())),
        [total * 10**p for p in range(4)],
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["function", "session"])
def test_collectives_in_conditionals_and_loops_run_in_order(mode):
    def run_nested_allreduces(x):
        def allreduce_pair(scale):
            return [hvd.allreduce(delay_tensor(x * scale * 2**p, p, 2), False) for p in range(2)]

        def run_loop_body(index, first, second):
            return index + 1, *map(tf.add, (first, second), allreduce_pair(100))

        before = hvd.allreduce(delay_tensor(x, 0, 3), False)
        branch = tf.cond(delay_tensor(x, 1, 3) > 0, lambda: allreduce_pair(10), lambda: [x, x])
        shapes = [tf.TensorShape(None)] * 3
        looped = tf.while_loop(
            lambda index, *_: index < 2, run_loop_body, (0, x * 0, x * 0), tuple(shapes)
        )
        return [before, *branch, *looped[1:], hvd.allreduce(delay_tensor(x * 1000, 2, 3), False)]

    actual = run_in_mode(mode, run_nested_allreduces, np.array(hvd.rank() + 1, "float32"))
    assert actual == [3, 30, 60, 600, 1200, 3000]


@pytest.mark.ranks(2)
def test_session_collectives_in_nested_branches_run_in_order():
    def run_nested_allreduces(x):
        def run_inner_cond(power):
            def sum_over_ranks():
                return hvd.allreduce(x * 10**power, False)

            return tf.cond(delay_tensor(x, power, 2) > 0, sum_over_ranks, lambda: x)

        return tf.cond(x > 0, lambda: [run_inner_cond(0), run_inner_cond(1)], lambda: [x, x])

    assert run_in_mode("session", run_nested_allreduces, np.array(hvd.rank() + 1, "float32")) == [
        3,
        30,
    ]


@pytest.mark.ranks(2)
def test_session_rejects_unordered_collectives():
    sum_over_ranks = tf.function(lambda x: hvd.allreduce(x, op=hvd.Sum))
    with tf.Graph().as_default(), v1.Session() as session:
        first, second = (sum_over_ranks(tf.constant(hvd.rank() + value)) for value in (1.0, 10.0))
        assert session.run([first, sum_over_ranks(first)]) == [3, 6]
        with pytest.raises(ValueError, match="no fixed order"):
            session.run([first, second])
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default(), v1.Session() as session:
            x = tf.constant(hvd.rank() + 1.0)
            sums = [tf.cond(x > 0, lambda: hvd.allreduce(x, False), lambda: x) for _ in range(2)]
            assert session.run(sums[0]) == 3
            with pytest.raises(MismatchError, match="position in the graph"):
                session.run(sums[hvd.rank()])
            with pytest.raises(ValueError, match="parallel_iterations=1"):
                tf.while_loop(lambda x: x < 9, hvd.allreduce, [x])
    finally:
        v1.enable_control_flow_v2()


@pytest.mark.ranks(2)
def test_session_runs_only_fetched_collective():
    with tf.Graph().as_default(), v1.Session() as session:
        inputs = [v1.placeholder(tf.float32, ()) for _ in range(3)]
        sums = [hvd.allreduce(x, op=hvd.Sum) for x in inputs]
        for index in (2, 0, 1):  # the others would fail, as they are not fed
            assert session.run(sums[index], {inputs[index]: index + hvd.rank()}) == 2 * index + 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", MODES)
def test_mismatch_raises_recoverable_error_on_all_ranks(mode):
    rank = hvd.rank()
    cases = [
        ("shape or dtype", lambda x: hvd.allreduce(x[rank:])),
        ("shape or dtype", lambda x: hvd.allgather(tf.cast(x, tf.int32) if rank else x)),
        ("on op", lambda x: hvd.allreduce(x, op=hvd.Max if rank else hvd.Sum)),
        ("on name", lambda x: hvd.reducescatter(x) if rank else hvd.allreduce(x)),
        ("on root_rank", lambda x: hvd.broadcast(x, rank)),
        ("must be one of", lambda x: hvd.broadcast(x, 2)),
        ("order of collectives", lambda x: hvd.allgather(x) if rank else hvd.join()),
    ]
    for message, collective in cases:
        with pytest.raises(MismatchError, match=message):
            run_in_mode(mode, collective, make_input(rank))
    for message, splits in [("do not divide", None), ("rank 1 passed", [1, 4])]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            run_in_mode(mode, lambda x: hvd.alltoall(x[rank:], splits), make_input(rank))  # noqa: B023
    assert hvd.allreduce(rank + 1, op=hvd.Sum) == 3


@pytest.mark.ranks(2)
def test_broadcast_assigns_root_values_to_variables():
    variable = tf.Variable(make_input(hvd.rank()))
    assert_close([*hvd.broadcast_([variable], 1), variable], [make_input(1)] * 2)
    with tf.Graph().as_default(), v1.Session() as session:
        variables = [
            v1.Variable(make_input(hvd.rank()), use_resource=resource) for resource in (True, False)
        ]
        for broadcast in (hvd.broadcast_global_variables(1), hvd.broadcast_(variables, 1)):
            session.run(v1.global_variables_initializer())
            returned = session.run(broadcast) or []
            assert_close(
                [*returned, *session.run(variables)], [make_input(1)] * (2 + len(returned))
            )


@pytest.mark.ranks(1, 2)
def test_queries_report_build_and_topology():
    assert hvd.mpi_built()
    assert hvd.mpi_enabled() == (hvd.size() > 1)
    assert not (hvd.gloo_enabled() or hvd.gloo_built() or hvd.ddl_built() or hvd.ccl_built())
    assert (hvd.cross_rank(), hvd.cross_size(), hvd.is_homogeneous()) == (0, 1, True)
    assert tf.function(hvd.size_op, jit_compile=True)() == hvd.size()
    if hvd.size() > 1:
        assert hvd.mpi_threads_supported()


@pytest.mark.ranks(2)
def test_invalid_arguments_raise_descriptive_errors():
    rows = tf.IndexedSlices(tf.ones((1, 2)), tf.constant([0]))
    tape = hvd.DistributedGradientTape(tf.GradientTape())
    for error, message, call in [
        (NotImplementedError, "op=Average", lambda: hvd.allreduce(1.0, op=hvd.Adasum)),
        (
            NotImplementedError,
            "Adasum",
            lambda: hvd.DistributedOptimizer(make_momentum(), op=hvd.Adasum),
        ),
        (TypeError, "elastic state", lambda: hvd.elastic.run(print)(None)),
        (ValueError, "optimizer", lambda: hvd.elastic.TensorFlowKerasState(None)),
        (NotImplementedError, "Convert them to dense", lambda: hvd.allreduce(rows, op=hvd.Max)),
        (ValueError, "not both", lambda: hvd.allreduce(1.0, True, op=hvd.Sum)),
        (ValueError, "got a scalar", lambda: hvd.reducescatter(1.0)),
        (ValueError, "got Min. Use allreduce", lambda: hvd.reducescatter([1.0], op=hvd.Min)),
        (ValueError, "distinct ranks", lambda: hvd.ProcessSet([0, 0])),
        (ValueError, "list of ProcessSet", lambda: hvd.init(process_sets=[[0]])),
        (ValueError, "not yet wrapped", lambda: hvd.DistributedGradientTape(tape)),
        (TypeError, "_object functions", lambda: hvd.broadcast("text", 0)),
        (RuntimeError, "broadcast_variables", lambda: hvd.broadcast_global_variables(0)),
    ]:
        with pytest.raises(error, match=message):
            call()
