"""Small problems with distinct data per rank, and a plain optimizer as the reference."""

import importlib
import importlib.util

import numpy as np
import pytest
import tensorflow as tf

import hvd_accum as hvd

HAS_KERAS_3 = not tf.__version__.startswith("2.15")
HAS_KERAS_2 = not HAS_KERAS_3 or importlib.util.find_spec("tf_keras") is not None
KERAS_VERSIONS = ["keras3"] * HAS_KERAS_3 + ["keras2"] * HAS_KERAS_2
KERAS_FAMILIES = KERAS_VERSIONS + ["legacy"] * HAS_KERAS_2
FAMILIES = [*KERAS_FAMILIES, "v1"]
#: The Keras that `tf.keras` is.
DEFAULT_FAMILY = KERAS_VERSIONS[0]

needs_keras_2 = pytest.mark.skipif(not HAS_KERAS_2, reason="tf_keras is not installed")
needs_keras_3 = pytest.mark.skipif(not HAS_KERAS_3, reason="this TensorFlow has Keras 2")

VOCABULARY, WIDTH = 11, 3
#: Of the variable of `compute_power_sgd_weights`, which reshapes it to a 40 x 48 matrix.
MATRIX_SHAPE = (4, 10, 48)
DENSE_ONLY = ("Adafactor", "Muon", "Lamb", "ScheduleFreeAdamW")


def get_keras(family):
    return importlib.import_module("tf_keras" if HAS_KERAS_3 and family != "keras3" else "keras")


def get_optimizer_module(family):
    module = get_keras(family).optimizers
    return module.legacy if family == "legacy" else module


def make_adam(family=DEFAULT_FAMILY, rate=0.05):
    """Return Adam with a large epsilon, so that the update depends on the gradient's scale."""
    if family == "v1":
        return tf.compat.v1.train.AdamOptimizer(rate, epsilon=0.1)
    return get_optimizer_module(family).Adam(rate, epsilon=0.1)


def make_momentum(family=DEFAULT_FAMILY, rate=0.05, **settings):
    if family == "v1":
        return tf.compat.v1.train.MomentumOptimizer(rate, 0.9)
    return get_optimizer_module(family).SGD(rate, momentum=0.9, **settings)


def make_batch(rank, step, size=4):
    """Return token IDs with duplicates, features and targets, seeded by `rank` and `step`."""
    random = np.random.default_rng([rank, step])
    return (
        random.integers(VOCABULARY, size=(size, 2)),
        random.normal(size=(size, WIDTH)).astype("float32"),
        random.normal(1, size=(size, 1)).astype("float32"),
    )


def concatenate_batches(batches):
    return tuple(np.concatenate(parts) for parts in zip(*batches))


def make_global_batch(steps, size=lambda rank, step: 4, ranks=None):
    """Return the concatenation of the batches of `steps` on all `ranks`."""
    ranks = range(hvd.size()) if ranks is None else ranks
    return concatenate_batches(
        make_batch(rank, step, size(rank, step)) for rank in ranks for step in steps
    )


class Net:
    """An embedding, a hidden layer and a head, on the variables that `family` takes."""

    def __init__(
        self, family=DEFAULT_FAMILY, seed=0, dtype="float32", sparse=True, constraint=None
    ):
        random = np.random.default_rng(seed)
        variable_class = get_keras(family).Variable if family == "keras3" else tf.Variable
        shapes = {"table": (VOCABULARY, WIDTH), "kernel": (WIDTH, 5), "bias": (5,), "head": (5, 1)}
        self.variables = []
        for name, shape in shapes.items():
            extra = {"constraint": constraint} if constraint and name == "kernel" else {}
            value = random.normal(0, 0.5, shape).astype(dtype)
            self.variables.append(
                variable_class(
                    value, name=name, dtype=dtype, **({} if family == "keras3" else extra)
                )
            )
            if extra and family == "keras3":
                self.variables[-1].constraint = constraint
        self.sparse = sparse

    @tf.autograph.experimental.do_not_convert
    def compute_loss(self, ids, x, y):
        table, kernel, bias, head = map(get_tf_variable, self.variables)
        rows = tf.gather(table if self.sparse else table * 1, ids)
        hidden = tf.tanh((tf.reduce_sum(rows, 1) + tf.cast(x, rows.dtype)) @ kernel + bias)
        return tf.reduce_mean(tf.square(hidden @ head - tf.cast(y, rows.dtype)))

    @tf.autograph.experimental.do_not_convert
    def compute_gradients(self, data, scale=1.0):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(*data) * scale
        return list(
            zip(tape.gradient(loss, list(map(get_tf_variable, self.variables))), self.variables)
        )


def get_tf_variable(variable):
    return variable if isinstance(variable, tf.Variable) else variable.value


def merge_duplicate_rows(pairs):
    """Sum the duplicate rows of sparse gradients, which some builtin optimizers mishandle."""

    def merge_rows(gradient):
        if not isinstance(gradient, tf.IndexedSlices):
            return gradient
        distinct, inverse_indices = np.unique(gradient.indices, return_inverse=True)
        rows = np.zeros((len(distinct), *gradient.values.shape[1:]), gradient.dtype.as_numpy_dtype)
        np.add.at(rows, inverse_indices, gradient.values.numpy())
        return tf.IndexedSlices(tf.constant(rows), tf.constant(distinct), gradient.dense_shape)

    return [(merge_rows(gradient), variable) for gradient, variable in pairs]


def train_reference(net, optimizer, batches, scale=1.0):
    for data in batches:
        optimizer.apply_gradients(merge_duplicate_rows(net.compute_gradients(data, scale)))
    return net


def get_values(variables):
    return [np.array(v.numpy() if hasattr(v, "numpy") else v) for v in variables]


def get_slot_values(optimizer):
    return get_values(
        optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    )


def assert_close(actual, expected, tolerance=2e-5):
    for actual_value, expected_value in zip(get_values(actual), get_values(expected), strict=True):
        assert np.isfinite(expected_value.astype(float)).all()
        np.testing.assert_allclose(
            actual_value.astype(float), expected_value.astype(float), tolerance, tolerance
        )


def assert_identical(actual, expected):
    assert [a.tobytes() for a in get_values(actual)] == [e.tobytes() for e in get_values(expected)]


def assert_same_on_all_ranks(variables):
    for rank_values in hvd.allgather_object(get_values(variables)):
        assert_identical(variables, rank_values)


def assert_matches_reference(variables, expected, tolerance=2e-5):
    assert_same_on_all_ranks(variables)
    assert_close(variables, expected, tolerance)


def make_step_function(mode, step):
    """Wrap `step` for `mode`: eager, function (`tf.function`) or xla (`compiled_step`)."""
    step = tf.autograph.experimental.do_not_convert(step)
    if mode == "eager":
        return step
    return hvd.compiled_step(step) if mode == "xla" else tf.function(step, reduce_retracing=True)


def list_builtin_optimizers():
    for family in KERAS_FAMILIES:
        module = get_optimizer_module(family)
        for name, cls in sorted(vars(module).items()):
            is_optimizer = isinstance(cls, type) and issubclass(cls, module.Optimizer)
            if is_optimizer and not name.endswith("Optimizer"):
                yield pytest.param(family, cls, id=f"{family}-{name}")
    for name in ("Adadelta", "Adagrad", "Adam", "Ftrl", "GradientDescent", "RMSProp"):
        yield pytest.param("v1", getattr(tf.compat.v1.train, f"{name}Optimizer"), id=f"v1-{name}")


def compute_power_sgd_weights(windows, rank=2):
    """Run algorithms 1 and 2 of Vogels et al., with a learning rate of 1 and no momentum."""
    weights, errors = np.zeros((40, 48)), 0
    q = np.random.default_rng(0).normal(size=(48, rank))
    for gradients in windows:
        deltas = np.reshape(gradients, (-1, 40, 48)) + errors
        p = np.mean(deltas @ q, 0)
        for column in range(rank):  # Gram-Schmidt
            p[:, column] -= p[:, :column] @ (p[:, :column].T @ p[:, column])
            p[:, column] /= np.linalg.norm(p[:, column])
        local_q = deltas.transpose(0, 2, 1) @ p
        q, errors = local_q.mean(0), deltas - p @ local_q.transpose(0, 2, 1)
        weights -= p @ q.T
    return weights.reshape(MATRIX_SHAPE)
