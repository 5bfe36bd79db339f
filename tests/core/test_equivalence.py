"""N ranks with K micro-steps give the result of the plain optimizer on the concatenated batch."""

import functools
import itertools

import numpy as np
import pytest
import tensorflow as tf
from oracle import (
    DEFAULT_FAMILY,
    DENSE_ONLY,
    FAMILIES,
    KERAS_FAMILIES,
    KERAS_VERSIONS,
    Net,
    assert_close,
    assert_identical,
    assert_matches_reference,
    get_keras,
    get_optimizer_module,
    get_slot_values,
    get_values,
    list_builtin_optimizers,
    make_adam,
    make_batch,
    make_global_batch,
    make_momentum,
    make_step_function,
    merge_duplicate_rows,
    train_reference,
)

import hvd_accum as hvd


def train_net(net, optimizer, step_count, mode="eager"):
    step = make_step_function(
        mode, lambda data: (optimizer.apply_gradients(net.compute_gradients(data)), None)[1]
    )
    for index in range(step_count):
        step(make_batch(hvd.rank(), index))
    return net


def assert_large_batch_equivalence(
    make_optimizer, family=DEFAULT_FAMILY, mode="eager", **net_options
):
    optimizer, reference_optimizer = (
        hvd.DistributedOptimizer(make_optimizer(), aggregation_frequency=2),
        make_optimizer(),
    )
    expected = Net(family, **net_options)
    if family in KERAS_VERSIONS:  # some optimizers lose their initial slots if built inside a trace
        reference_optimizer.build(expected.variables)
    apply_reference = make_step_function(
        mode,
        lambda grads: (reference_optimizer.apply_gradients(zip(grads, expected.variables)), 0)[1],
    )
    for start in (0, 2, 4):  # in the same mode: Keras 2's Nadam differs when eager
        apply_reference(
            [
                gradient
                for gradient, _ in merge_duplicate_rows(
                    expected.compute_gradients(make_global_batch([start, start + 1]))
                )
            ]
        )
    assert_matches_reference(
        train_net(Net(family, **net_options), optimizer, 7, mode).variables, expected.variables
    )
    assert_matches_reference(get_slot_values(optimizer), get_slot_values(reference_optimizer))


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
@pytest.mark.parametrize("family", FAMILIES)
def test_one_reduction_and_update_run_every_k_steps(family, mode):
    net, optimizer = (
        Net(family),
        hvd.DistributedOptimizer(make_adam(family), aggregation_frequency=3),
    )
    optimizer.build(net.variables)
    step = make_step_function(
        mode, lambda data: (optimizer.apply_gradients(net.compute_gradients(data)), None)[1]
    )
    for index in range(11):
        previous_values, bytes_sent = (
            get_values(net.variables) + get_slot_values(optimizer),
            optimizer.stats()["bytes_sent"],
        )
        step(make_batch(hvd.rank(), index))
        assert int(optimizer.num_accumulated) == (index + 1) % 3
        assert bool(optimizer.just_updated) == (index % 3 == 2)
        if index % 3 != 2:
            assert_identical(
                get_values(net.variables) + get_slot_values(optimizer), previous_values
            )
            assert optimizer.stats()["bytes_sent"] == bytes_sent
    windows = [make_global_batch(range(start, start + 3)) for start in (0, 3, 6)]
    assert_matches_reference(
        net.variables, train_reference(Net(family), make_adam(family), windows).variables
    )
    stats = optimizer.stats()
    assert (stats["micro_steps"], stats["updates"], stats["skipped"]) == (11, 3, 0)
    assert (stats["bytes_sent"] > 0) == (hvd.size() > 1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("family", "cls"), list(list_builtin_optimizers()))
@pytest.mark.slow
def test_builtin_optimizer_matches_reference(family, cls):
    assert_large_batch_equivalence(
        lambda: cls(0.02), family, "function", sparse=cls.__name__ not in DENSE_ONLY
    )


@pytest.mark.ranks(1)
@pytest.mark.parametrize("row_count", [600, 3000], ids=["small-table", "mostly-table"])
@pytest.mark.parametrize(
    ("family", "cls"),
    [case for case in list_builtin_optimizers() if case.values[0] == DEFAULT_FAMILY],
)
@pytest.mark.slow
def test_compiled_update_of_large_variables_matches_reference(family, cls, row_count):
    def create_variables():
        random, variable_class = (
            np.random.default_rng(0),
            getattr(get_keras(family), "Variable", tf.Variable),
        )
        return [
            variable_class(random.normal(size=(n, 64)).astype("f"), name="w")
            for n in (row_count, 1500)
        ]

    def make_gradients(step):
        random = np.random.default_rng(step)
        row_indices = tf.constant(random.choice(row_count, 20 + step, replace=False))
        table, dense = (random.normal(size=(n, 64)).astype("f") for n in (20 + step, 1500))
        return [
            tf.IndexedSlices(tf.constant(table), row_indices, [row_count, 64]),
            tf.constant(dense),
        ]

    variables_under_test, reference_variables = create_variables(), create_variables()
    optimizer, reference_optimizer = hvd.DistributedOptimizer(cls(0.02), 1), cls(0.02)
    reference_optimizer.build(reference_variables)

    def apply_gradients(optimizer, variables, values, indices, dense):
        table = tf.IndexedSlices(values, indices, tf.constant([row_count, 64], tf.int64))
        table = tf.convert_to_tensor(table) if cls.__name__ in DENSE_ONLY else table
        optimizer.apply_gradients(zip([table, dense], variables))

    specs = [tf.TensorSpec([None, 64]), tf.TensorSpec([None], tf.int64), tf.TensorSpec([1500, 64])]
    steps = [
        tf.function(functools.partial(apply_gradients, *arguments), specs, autograph=False)
        for arguments in (
            (optimizer, variables_under_test),
            (reference_optimizer, reference_variables),
        )
    ]
    for step, (table, dense) in itertools.product(steps, map(make_gradients, range(3))):
        step(table.values, table.indices, dense)
    assert_close(variables_under_test, reference_variables)
    graph = str(steps[0].get_concrete_function().graph.as_graph_def())
    keeps_rows = row_count == 3000 and cls.__name__ not in (*DENSE_ONLY, "Adam", "AdamW")
    assert ("_XlaMustCompile" in graph) == (family == "keras3" or not keeps_rows)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "settings",
    [
        {"clipnorm": 0.1},
        {"global_clipnorm": 0.1},
        {"clipvalue": 0.05},
        {"weight_decay": 0.3},
        {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2},
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.parametrize("family", KERAS_VERSIONS)
def test_optimizer_settings_apply_once_per_update(family, settings):
    def make_optimizer():
        optimizer = make_momentum(family, **settings)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        return optimizer

    assert_large_batch_equivalence(
        make_optimizer, family, "function", sparse="clipvalue" not in settings
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", KERAS_FAMILIES)
def test_schedules_count_updates_and_constraints_apply_once(family):
    def make_optimizer():
        return make_momentum(
            family, get_keras(family).optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
        )

    class ScalingConstraint(get_keras(family).constraints.Constraint):
        def __call__(self, kernel):
            return kernel * 0.9

    assert_large_batch_equivalence(
        make_optimizer, family, "function", constraint=ScalingConstraint()
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", KERAS_FAMILIES)
def test_wrapper_preserves_subclass_overrides(family):
    class ClippingSGD(get_optimizer_module(family).SGD):
        def apply_gradients(self, grads_and_vars, **kwargs):
            clipped = [(tf.clip_by_norm(gradient, 0.1), v) for gradient, v in grads_and_vars]
            return super().apply_gradients(clipped, **kwargs)

    assert isinstance(hvd.DistributedOptimizer(ClippingSGD(0.1), 2), ClippingSGD)
    assert_large_batch_equivalence(lambda: ClippingSGD(0.1), family, "function")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_wrapper_preserves_trained_optimizer_state(family):
    net, optimizer = Net(family), make_adam(family)
    train_reference(net, optimizer, [make_batch(9, 9)])
    train_net(net, hvd.DistributedOptimizer(optimizer, 2), 2)
    expected = train_reference(
        Net(family), make_adam(family), [make_batch(9, 9), make_global_batch([0, 1])]
    )
    assert_matches_reference(net.variables, expected.variables)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize("family", KERAS_FAMILIES)
def test_backward_passes_per_step_sums_window_and_schedule_counts_micro_steps(
    family, averaged, mode
):
    schedule = get_keras(family).optimizers.schedules.ExponentialDecay(0.1, 1, 0.8)
    optimizer = hvd.DistributedOptimizer(
        make_adam(family, schedule),
        backward_passes_per_step=3,
        average_aggregated_gradients=averaged,
    )
    net = train_net(Net(family), optimizer, 8, mode)
    optimizer.flush()
    expected, reference_optimizer = Net(family), make_adam(family)
    for steps in ([0, 1, 2], [3, 4, 5], [6, 7]):
        reference_optimizer.learning_rate = 0.1 * 0.8 ** steps[-1]
        train_reference(
            expected, reference_optimizer, [make_global_batch(steps)], 1 if averaged else len(steps)
        )
    assert_matches_reference(net.variables, expected.variables)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("sum_options", [{"average": False}, {"op": 1}], ids=["average", "op"])
def test_sum_op_adds_gradients_over_ranks(sum_options):
    net = train_net(Net(), hvd.DistributedOptimizer(make_momentum(), 2, **sum_options), 2)
    assert_matches_reference(
        net.variables,
        train_reference(Net(), make_momentum(), [make_global_batch([0, 1])], 3).variables,
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
def test_two_optimizers_in_one_step_match_reference(mode):
    nets = [Net(seed=0), Net(seed=1)]
    optimizers = [hvd.DistributedOptimizer(make_adam(), k) for k in (2, 3)]

    def run_step(data):
        for net, optimizer in zip(nets, optimizers):
            optimizer.apply_gradients(net.compute_gradients(data))

    step = make_step_function(mode, run_step)
    for index in range(6):
        step(make_batch(hvd.rank(), index))
    for seed, k in enumerate((2, 3)):
        windows = [make_global_batch(range(start, start + k)) for start in range(0, 6, k)]
        assert_matches_reference(
            nets[seed].variables, train_reference(Net(seed=seed), make_adam(), windows).variables
        )


@pytest.mark.ranks(2)
def test_multiple_windows_in_graph_loop_match_reference():
    net, optimizer = Net(), hvd.DistributedOptimizer(make_adam(), 2)
    stacked = [np.stack(part) for part in zip(*(make_batch(hvd.rank(), step) for step in range(6)))]

    @tf.function
    def run_training_loop(ids, x, y):
        for step in tf.range(6):
            optimizer.apply_gradients(net.compute_gradients((ids[step], x[step], y[step])))

    run_training_loop(*stacked)
    windows = [make_global_batch([start, start + 1]) for start in (0, 2, 4)]
    assert_matches_reference(net.variables, train_reference(Net(), make_adam(), windows).variables)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float16", 4e-3)])
@pytest.mark.parametrize("family", KERAS_FAMILIES)
def test_float16_and_float64_variables_match_reference(family, dtype, tolerance):
    settings = {"dtype": dtype, "sparse": False}
    net = train_net(
        Net(family, **settings), hvd.DistributedOptimizer(make_momentum(family), 2), 2, "function"
    )
    expected = train_reference(
        Net(family, **settings), make_momentum(family), [make_global_batch([0, 1])]
    )
    assert_matches_reference(net.variables, expected.variables, tolerance)


@pytest.mark.ranks(1)
def test_float16_gradients_accumulate_in_float32():
    variable = tf.Variable([0.0], dtype=tf.float16)
    optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(1.0), 4)
    for _ in range(4):
        optimizer.apply_gradients([(tf.constant([40000.0], tf.float16), variable)])
    assert variable.numpy() == [-40000.0]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize("family", FAMILIES)
def test_transform_applies_once_to_reduced_gradient(family, mode):
    def clip_gradients(pairs):
        gradients, variables = zip(*pairs)
        return zip(tf.clip_by_global_norm(gradients, 0.2)[0], variables)

    optimizer = hvd.DistributedOptimizer(make_momentum(family), 2, transform=clip_gradients)
    expected, reference_optimizer = Net(family), make_momentum(family)
    for steps in ([0, 1], [2, 3]):
        reference_optimizer.apply_gradients(
            list(
                clip_gradients(
                    merge_duplicate_rows(expected.compute_gradients(make_global_batch(steps)))
                )
            )
        )
    assert_matches_reference(
        train_net(Net(family), optimizer, 4, mode).variables, expected.variables
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_multi_chunk_reduction_does_not_overwrite_previous_results(mode):
    """An optimizer may keep a reference to the gradient's buffer."""

    class GradientRecordingOptimizer(tf.compat.v1.train.GradientDescentOptimizer):
        def _resource_apply_dense(self, gradient, variable):
            previous_gradients[variable.shape].assign(last_gradients[variable.shape])
            return last_gradients[variable.shape].assign(gradient)

    def make_gradient(rank, step, size):
        return np.random.default_rng([rank, step, size]).normal(size=size).astype("float32")

    sizes = (300_001, 7, 140_000)
    variables = [tf.Variable(tf.zeros(size)) for size in sizes]
    previous_gradients, last_gradients = (
        {v.shape: tf.Variable(v) for v in variables} for _ in range(2)
    )
    optimizer = hvd.DistributedOptimizer(GradientRecordingOptimizer(1.0), 1)
    step = make_step_function(
        mode, lambda grads: (optimizer.apply_gradients(zip(grads, variables)), None)[1]
    )
    for index in range(3):
        step([tf.constant(make_gradient(hvd.rank(), index, size)) for size in sizes])
    for recorded, index in ((previous_gradients, 1), (last_gradients, 2)):
        means = [
            (make_gradient(0, index, size) + make_gradient(1, index, size)) / 2 for size in sizes
        ]
        assert_close(recorded.values(), means)
