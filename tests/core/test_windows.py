"""Micro-batch weights, `flush`, uneven shards, missing gradients, and changes of K."""

import gc
import threading
import time

import numpy as np
import psutil
import pytest
import tensorflow as tf
from oracle import (
    DEFAULT_FAMILY,
    FAMILIES,
    KERAS_FAMILIES,
    Net,
    assert_identical,
    assert_matches_reference,
    assert_same_on_all_ranks,
    concatenate_batches,
    get_keras,
    get_optimizer_module,
    get_slot_values,
    get_tf_variable,
    get_values,
    make_adam,
    make_batch,
    make_global_batch,
    make_momentum,
    make_step_function,
    train_reference,
)

import hvd_accum as hvd
from hvd_accum.ops.transport import DLPackBuffer

MODES = ["eager", "function"]


def make_train_step(net, optimizer, mode="eager"):
    def run_step(data, weight=None):
        optimizer.apply_gradients(net.compute_gradients(data), weight=weight)

    return make_step_function(mode, run_step)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("mode", [*MODES, "xla"])
def test_unequal_batches_are_weighted_by_size(mode):
    net, optimizer = Net(), hvd.DistributedOptimizer(make_momentum(), 2 // hvd.size())
    step, batches = (
        make_train_step(net, optimizer, mode),
        [make_batch(0, 0, 1), make_batch(0, 1, 99)],
    )
    for data in batches[hvd.rank() :: hvd.size()]:
        step(data, tf.constant(len(data[0])))
    assert_matches_reference(
        net.variables,
        train_reference(Net(), make_momentum(), [concatenate_batches(batches)]).variables,
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [*MODES, "xla"])
def test_zero_weight_excludes_nan_gradients(mode):
    net, optimizer = Net(), hvd.DistributedOptimizer(make_momentum(), 3)
    step = make_train_step(net, optimizer, mode)
    weighted_steps = {(0, 1), (1, 0), (1, 2)}
    for index in range(6):  # all weights of the second window are 0
        ids, x, y = make_batch(hvd.rank(), index)
        is_weighted = (hvd.rank(), index) in weighted_steps
        step((ids, x if is_weighted else x * np.nan, y), tf.constant(4.0 if is_weighted else 0.0))
    data = concatenate_batches(make_batch(rank, index) for rank, index in weighted_steps)
    assert_matches_reference(
        net.variables, train_reference(Net(), make_momentum(), [data]).variables
    )
    assert (optimizer.stats()["updates"], bool(optimizer.just_updated)) == (1, False)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("family", "mode"), [*((family, "function") for family in FAMILIES), (DEFAULT_FAMILY, "eager")]
)
def test_uneven_and_empty_shards_match_reference(family, mode):
    lengths = (10, 11, 0)
    net, optimizer = Net(family), hvd.DistributedOptimizer(make_adam(family), 4)
    optimizer.build(net.variables)
    step = make_train_step(net, optimizer, mode)
    for index in range(lengths[hvd.rank()]):
        step(make_batch(hvd.rank(), index))
    make_step_function(mode, lambda: (optimizer.flush(), None)[1])()
    windows = [
        concatenate_batches(
            make_batch(r, s) for r, n in enumerate(lengths) for s in range(start, min(start + 4, n))
        )
        for start in (0, 4, 8)
    ]
    reference_optimizer = make_adam(family)
    assert_matches_reference(
        net.variables, train_reference(Net(family), reference_optimizer, windows).variables
    )
    assert_matches_reference(get_slot_values(optimizer), get_slot_values(reference_optimizer))
    assert (optimizer.stats()["updates"], int(optimizer.num_accumulated)) == (3, 0)


@pytest.mark.ranks(2)
def test_joined_rank_participates_in_updates_of_two_optimizers():
    nets = [Net(seed=0), Net(seed=1)]
    optimizers = [hvd.DistributedOptimizer(make_adam(), 2) for _ in nets]
    for index in range((2, 6)[hvd.rank()]):
        for net, optimizer in zip(nets, optimizers):
            optimizer.apply_gradients(net.compute_gradients(make_batch(hvd.rank(), index)))
    for optimizer in optimizers:
        optimizer.flush()
    windows = [
        make_global_batch([0, 1]),
        make_global_batch([2, 3], ranks=[1]),
        make_global_batch([4, 5], ranks=[1]),
    ]
    for seed, net in enumerate(nets):
        assert_matches_reference(
            net.variables, train_reference(Net(seed=seed), make_adam(), windows).variables
        )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", [*MODES, "xla"])
def test_accumulate_defers_update_and_flush_averages_pending_steps(mode):
    net, optimizer = Net(), hvd.DistributedOptimizer(make_adam(), 2)
    initial_values = get_values(net.variables)

    def accumulate_step(data, local_step):
        optimizer.accumulate(net.compute_gradients(data), local_step=local_step)

    accumulate_step = (
        accumulate_step
        if mode == "eager"
        else tf.function(accumulate_step, jit_compile=mode == "xla", autograph=False)
    )
    for index in range(5):
        accumulate_step(make_batch(hvd.rank(), index), tf.constant(0))
    assert int(optimizer.num_accumulated) == 5
    assert_identical(net.variables, initial_values)
    for _ in range(2):  # the second flush has no pending micro-steps
        optimizer.flush()
    accumulate_step(make_batch(hvd.rank(), 5), tf.constant(0))  # stale
    accumulate_step(make_batch(hvd.rank(), 6), tf.constant(1))
    assert int(optimizer.num_accumulated) == 1
    optimizer.flush()
    expected = train_reference(
        Net(), make_adam(), [make_global_batch(range(5)), make_global_batch([6])]
    )
    assert_matches_reference(net.variables, expected.variables)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("mode", MODES)
def test_accumulate_is_thread_safe(mode):
    variable = tf.Variable(np.zeros(1000))
    optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(1.0), 1)
    accumulate_step = make_step_function(
        mode, lambda g: (optimizer.accumulate([(g, variable)]), None)[1]
    )

    def accumulate_in_thread(thread_index):
        for index in range(20):
            accumulate_step(tf.fill([1000], np.float64(20 * thread_index + index)))

    threads = [threading.Thread(target=accumulate_in_thread, args=[index]) for index in range(10)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert int(optimizer.num_accumulated) == 200
    optimizer.flush()
    np.testing.assert_allclose(variable.numpy(), -99.5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shape", [(), (7,), (300, 300)], ids=str)
@pytest.mark.parametrize("source", ["argument", "constant", "variable", "result", "twice"])
def test_reduction_at_k_1_does_not_modify_input_gradient(source, shape):
    initial_value = np.full(shape, hvd.rank() + 1.0, np.float32)
    variables, source_variable = (
        [tf.Variable(tf.zeros(shape)) for _ in range(2)],
        tf.Variable(initial_value),
    )
    optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(1.0), 1)
    variables = variables if source == "twice" else variables[:1]

    @tf.function(autograph=False)
    def run_step(argument):
        choices = {
            "argument": argument,
            "constant": tf.constant(initial_value),
            "variable": source_variable.value(),
        }
        gradient = choices.get(source, tf.abs(argument))
        optimizer.apply_gradients([(gradient, variable) for variable in variables])
        return gradient if source != "twice" else argument

    argument = tf.constant(initial_value)
    for _ in range(3):
        assert_identical([run_step(argument), argument, source_variable], [initial_value] * 3)
    assert_identical(variables, [np.full(shape, -4.5, np.float32)] * len(variables))


@pytest.mark.ranks(2)
def test_reduction_at_k_1_runs_in_place_and_releases_buffer():
    def get_memory_address(tensor):
        return np.from_dlpack(DLPackBuffer(tensor, "CPU")).ctypes.data

    def record_address(tensor):
        addresses.append(get_memory_address(tensor))
        return True

    def add_address_probe(gradient):
        with tf.control_dependencies([tf.py_function(record_address, [gradient], tf.bool)]):
            return tf.identity(gradient)

    addresses, variable = [], tf.Variable(tf.zeros((300, 300)))
    optimizer = hvd.DistributedOptimizer(
        tf.compat.v1.train.GradientDescentOptimizer(1.0),
        1,
        transform=lambda pairs: [(add_address_probe(gradient), v) for gradient, v in pairs],
    )
    step = make_step_function(
        "function",
        lambda x: optimizer.apply_gradients([(add_address_probe(-x), variable)]) and None,
    )
    step(tf.fill((300, 300), hvd.rank() + 1.0))
    assert_identical([variable], [np.full((300, 300), 1.5, np.float32)])
    assert addresses == addresses[:1] * 2
    assert tf.size(*optimizer._hvd_controller.accumulator.read_buffers()) == 0


@pytest.mark.ranks(2)
def test_compiled_accumulate_between_updates_at_k_1_matches_reference():
    net, optimizer = Net(sparse=False), hvd.DistributedOptimizer(make_adam(), 1)
    apply_step = make_train_step(net, optimizer, "function")
    accumulate_step = tf.function(
        lambda x: optimizer.accumulate(net.compute_gradients(x)) and None, jit_compile=True
    )
    for index, call in enumerate(
        [apply_step, accumulate_step, apply_step, accumulate_step, apply_step]
    ):
        call(make_batch(hvd.rank(), index))
    windows = [make_global_batch([0]), make_global_batch([1, 2]), make_global_batch([3, 4])]
    assert_matches_reference(
        net.variables, train_reference(Net(sparse=False), make_adam(), windows).variables
    )


def make_adamw(family):
    return get_optimizer_module(family).AdamW(0.05, weight_decay=0.5, epsilon=0.1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "has_gradient",
    [
        lambda rank, step: rank == 0,
        lambda rank, step: step % 2 == 0,
        lambda rank, step: step % 2 == 1,
        lambda rank, step: False,
    ],
    ids=["one-rank", "not-on-last-step", "only-on-last-step", "never"],
)
def test_none_gradients_match_reference(has_gradient, mode):
    """The table and bias gradients are None on some calls. An unused variable must not decay."""
    net, expected = Net(), Net()
    unused = Net(seed=5).variables[1]
    initial_unused_values = get_values([unused])
    optimizer, reference_optimizer = (
        hvd.DistributedOptimizer(make_adamw(DEFAULT_FAMILY), 2),
        make_adamw(DEFAULT_FAMILY),
    )
    reference_optimizer.build(expected.variables)

    def run_step(data, has_all_gradients):
        pairs = [
            (g if has_all_gradients or i % 2 else None, v)
            for i, (g, v) in enumerate(net.compute_gradients(data))
        ]
        optimizer.apply_gradients([*pairs, (None, unused)])

    step = make_step_function(mode, run_step)
    for start in (0, 2):
        calls = [(rank, index) for rank in range(2) for index in (start, start + 1)]
        gradients = {
            call: [g for g, _ in expected.compute_gradients(make_batch(*call))] for call in calls
        }
        for index in (start, start + 1):
            step(make_batch(hvd.rank(), index), has_gradient(hvd.rank(), index))
        pairs = []
        for i, variable in enumerate(expected.variables):
            terms = [
                tf.convert_to_tensor(gradients[c][i]) for c in calls if i % 2 or has_gradient(*c)
            ]
            if terms:
                pairs.append((tf.add_n(terms) / 4, variable))
        reference_optimizer.apply_gradients(pairs)
        assert_matches_reference(net.variables, expected.variables)
    assert_identical([unused], initial_unused_values)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", MODES)
def test_variable_without_gradient_is_not_updated(mode):
    net, optimizer = Net(), hvd.DistributedOptimizer(make_adamw(DEFAULT_FAMILY), 1)
    step = make_step_function(
        mode, lambda data, n: (optimizer.apply_gradients(net.compute_gradients(data)[:n]), None)[1]
    )
    step(make_batch(hvd.rank(), 0), 4)
    before = get_values(net.variables)
    step(make_batch(hvd.rank(), 1), 2)
    assert_identical(net.variables[2:], before[2:])
    assert not np.array_equal(get_values(net.variables)[1], before[1])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "is_sparse",
    [
        lambda rank, step: step % 2 == 0,
        lambda rank, step: step % 2 == 1,
        lambda rank, step: rank == 0,
    ],
    ids=["sparse-then-dense", "dense-then-sparse", "by-rank"],
)
def test_mixed_sparse_and_dense_gradients_match_reference(is_sparse, mode):
    net, optimizer = Net(), hvd.DistributedOptimizer(make_adam(), 2)

    def run_step(data, sparse):
        net.sparse = sparse
        optimizer.apply_gradients(net.compute_gradients(data))

    step = make_step_function(mode, run_step)
    for index in range(4):
        step(make_batch(hvd.rank(), index), is_sparse(hvd.rank(), index))
    expected = train_reference(
        Net(sparse=False), make_adam(), [make_global_batch([0, 1]), make_global_batch([2, 3])]
    )
    assert_matches_reference(net.variables, expected.variables)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_apply_gradients_accepts_reordered_pairs_from_generator(family):
    net, optimizer = Net(family), hvd.DistributedOptimizer(make_adam(family), 2)
    for index in range(4):
        pairs = net.compute_gradients(make_batch(hvd.rank(), index))
        optimizer.apply_gradients(
            pair for pair in (pairs[::-1] if (index + hvd.rank()) % 2 else pairs)
        )
    expected = train_reference(
        Net(family), make_adam(family), [make_global_batch([0, 1]), make_global_batch([2, 3])]
    )
    assert_matches_reference(net.variables, expected.variables)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("mode", [*MODES, "xla"])
@pytest.mark.parametrize("overlap", [False, True])
def test_sparse_gradients_are_not_densified(mode, overlap):
    table = tf.Variable(tf.zeros((5000, 8)))
    gradient_types = []

    def record_gradient_type(pairs):
        gradient_types.append(type(pairs[0][0]))
        return pairs

    sgd = tf.compat.v1.train.GradientDescentOptimizer(1.0)
    optimizer = hvd.DistributedOptimizer(sgd, 3, transform=record_gradient_type)

    def run_step(indices, rows):
        optimizer.apply_gradients([(tf.IndexedSlices(rows, indices), table)])

    step, expected = make_step_function(mode, run_step), np.zeros(table.shape)
    for rank in range(3):
        for index in range(3):
            random = np.random.default_rng([rank, index])
            indices = random.integers(10, size=4000) + (0 if overlap else 100 * rank)
            rows = random.normal(size=(4000, 8)).astype("float32")
            np.add.at(expected, indices, -rows / 9)
            if rank == hvd.rank():
                step(indices, rows)
    assert_matches_reference([table], [expected], 1e-4)
    assert set(gradient_types) == {tf.IndexedSlices}
    assert optimizer.stats()["bytes_sent"] == 10 * (8 * 4 + 8)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", [DEFAULT_FAMILY, "v1"])
def test_callable_frequency_receives_update_count(family):
    net, optimizer = (
        Net(family),
        hvd.DistributedOptimizer(make_adam(family), lambda updates: updates + 1),
    )
    step = make_train_step(net, optimizer, "function")
    for index in range(6):
        step(make_batch(hvd.rank(), index))
    expected = train_reference(
        Net(family), make_adam(family), map(make_global_batch, [[0], [1, 2], [3, 4, 5]])
    )
    assert_matches_reference(net.variables, expected.variables)
    assert optimizer.aggregation_frequency == 4


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_frequency_change_applies_to_next_window_without_retracing(family):
    net, optimizer = Net(family), hvd.DistributedOptimizer(make_adam(family), 3)
    step = make_train_step(net, optimizer, "function")
    changes = {1: 1, 4: 2}  # inside a window, then between two
    for index in range(6):
        if index in changes:
            trace_count = step.experimental_get_tracing_count()
            optimizer.aggregation_frequency = changes[index]
        step(make_batch(hvd.rank(), index))
    expected = train_reference(
        Net(family), make_adam(family), map(make_global_batch, [[0, 1, 2], [3], [4, 5]])
    )
    assert_matches_reference(net.variables, expected.variables)
    assert (optimizer.aggregation_frequency, step.experimental_get_tracing_count()) == (
        2,
        trace_count,
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("nonfinite_value", [np.nan, np.inf])
def test_skip_nonfinite_discards_window_on_all_ranks(mode, nonfinite_value):
    net, optimizer = Net(), hvd.DistributedOptimizer(make_adam(), 2, skip_nonfinite=True)
    step = make_train_step(net, optimizer, mode)
    for index in range(6):
        ids, x, y = make_batch(hvd.rank(), index)
        step((ids, x, y * np.float32(nonfinite_value) if (hvd.rank(), index) == (1, 2) else y))
        assert bool(optimizer.just_updated) == (index in (1, 5))
    expected = train_reference(
        Net(), make_adam(), [make_global_batch([0, 1]), make_global_batch([4, 5])]
    )
    assert_matches_reference(net.variables, expected.variables)
    stats = optimizer.stats()
    assert (stats["updates"], stats["skipped"], int(optimizer.iterations)) == (2, 1, 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "mode"), [*((family, "function") for family in FAMILIES), (DEFAULT_FAMILY, "eager")]
)
def test_ranks_without_broadcast_are_resynchronized_at_second_update(family, mode, warnings_logged):
    net, optimizer = Net(family, seed=hvd.rank()), hvd.DistributedOptimizer(make_adam(family), 2)
    step = make_train_step(net, optimizer, mode)
    for index in range(8):
        step(make_batch(hvd.rank(), index))
        if index >= 3:
            assert_same_on_all_ranks(get_values(net.variables) + get_slot_values(optimizer))
    expected_matches = [True] if hvd.rank() == 0 else []
    assert ["rank 1 differ" in line for line in warnings_logged] == expected_matches


@pytest.mark.ranks(2)
def test_weight_comparison_waits_for_slow_update(warnings_logged):
    class DelayedSchedule(get_keras(DEFAULT_FAMILY).optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            def compute_learning_rate(_):
                time.sleep(0.05 * hvd.rank())
                return np.float32(0.05)

            return tf.reshape(
                tf.numpy_function(compute_learning_rate, [step], tf.float32, stateful=False), ()
            )

    net, optimizer = Net(), hvd.DistributedOptimizer(make_momentum(rate=DelayedSchedule()), 1)
    step = make_train_step(net, optimizer, "function")
    for index in range(4):
        step(make_batch(hvd.rank(), index))
    expected = train_reference(
        Net(), make_momentum(), [make_global_batch([index]) for index in range(4)]
    )
    assert_matches_reference(net.variables, expected.variables)
    assert warnings_logged == []


@pytest.mark.ranks(2)
def test_broadcast_after_first_update_logs_no_warning(warnings_logged):
    net, optimizer = Net(seed=hvd.rank()), hvd.DistributedOptimizer(make_adam())
    for index in range(3):
        optimizer.apply_gradients(net.compute_gradients(make_batch(hvd.rank(), index)))
        if index == 0:
            hvd.broadcast_variables([*net.variables, *optimizer.variables], 0)
    assert_same_on_all_ranks(net.variables)
    assert warnings_logged == []


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", KERAS_FAMILIES)
def test_shadow_variables_are_excluded_from_variables_and_checkpoints(family, tmp_path):
    def list_saved_variables(optimizer):
        net = Net(family)
        optimizer.apply_gradients(net.compute_gradients(make_batch(hvd.rank(), 0)))
        model = list(map(get_tf_variable, net.variables))
        path = tf.train.Checkpoint(model=model, optimizer=optimizer).write(str(tmp_path / "c"))
        return len(get_slot_values(optimizer)), tf.train.list_variables(path)

    assert list_saved_variables(
        hvd.DistributedOptimizer(make_adam(family), 1)
    ) == list_saved_variables(make_adam(family))


@pytest.mark.ranks(1)
def test_deleted_optimizers_release_threads():
    def count_threads(optimizer_count):
        for _ in range(optimizer_count):
            optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(1), 2)
            optimizer.accumulate([(tf.ones(1), tf.Variable([0.0]))])
            optimizer.flush()
        del optimizer
        gc.collect()
        gc.collect()  # the first frees the optimizer's class, which references the controller
        return psutil.Process().num_threads()

    baseline = count_threads(1)
    assert count_threads(8) <= baseline + 2
