"""Steps that were written for the whole batch match plain Keras in one process."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from oracle import (
    KERAS_VERSIONS,
    assert_close,
    assert_matches_reference,
    get_keras,
    get_tf_variable,
    make_step_function,
)
from tensorflow import keras

import hvd_accum as hvd

slow = pytest.mark.slow

#: The shares are uneven on 2 and 3 ranks, and in the last batch only rank 0 has a row.
EXAMPLE_COUNT, BATCH_SIZE, MICRO_BATCH_SIZE = 23, 11, 4
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(EXAMPLE_COUNT, 3)).astype("float32")
Y = np.sin(X @ RANDOM.normal(size=(3, 3))).astype("float32")


@pytest.fixture(autouse=True)
def use_full_precision():
    tf.config.experimental.enable_tensor_float_32_execution(False)
    yield
    tf.config.experimental.enable_tensor_float_32_execution(True)


def compute_cross_entropy(logits):
    return -tf.reduce_mean(tf.linalg.diag_part(tf.nn.log_softmax(logits)))


def compute_plain_contrastive_loss(queries, keys, temperature):
    logits = tf.matmul(queries, keys, transpose_b=True) / temperature
    return (compute_cross_entropy(logits) + compute_cross_entropy(tf.transpose(logits))) / 2


def average_over_examples(gradients, row_count):
    row_count = tf.cast(row_count, tf.float32)
    terms = [tf.math.multiply_no_nan(gradient, row_count) for gradient in gradients]
    *sums, total = hvd.grouped_allreduce([*terms, row_count], op=hvd.Sum)
    return [value / total for value in sums]


def make_distributed_ops(size=MICRO_BATCH_SIZE):
    return SimpleNamespace(
        call=lambda layer, x: hvd.call_micro_batched(layer, x, size, training=True),
        gather=hvd.allgather_batch,
        contrast=hvd.losses.compute_contrastive_loss,
        average=average_over_examples,
    )


PLAIN_OPS = SimpleNamespace(
    call=lambda layer, x: layer(x, training=True),
    gather=lambda x: x,
    contrast=compute_plain_contrastive_loss,
    average=lambda gradients, _: gradients,
)


def make_encoder(seed, dtype=None):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, "tanh", dtype=dtype)])
    random = np.random.default_rng(seed)
    model.set_weights([random.normal(0, 0.7, w.shape) for w in model.get_weights()])
    return model


class Pair(keras.Model):
    """Two networks, whose step runs on `ops`: those of this package, or plain ones."""

    def __init__(self, ops, dtype=None):
        super().__init__()
        self.ops, self.first, self.second = ops, make_encoder(0, dtype), make_encoder(1, dtype)
        self.built = True

    def minimize(self, compute_loss, weights, optimizer=None):
        optimizer = optimizer or self.optimizer
        with tf.GradientTape() as tape:
            loss = compute_loss()
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return {"objective": loss}

    def train_step(self, batch):
        return self.minimize(lambda: self.compute_objective(*batch), self.trainable_weights)


class TwoTowers(Pair):
    def __init__(self, *args):
        super().__init__(*args)
        self.log_temperature = self.add_weight(name="temperature", shape=(), initializer="zeros")

    def compute_objective(self, x, y):
        queries, keys = self.ops.call(self.first, x), self.ops.call(self.second, y)
        return self.ops.contrast(queries, keys, tf.exp(self.log_temperature))

    def test_step(self, batch):
        return {"objective": self.compute_objective(*batch)}


class SimClr(Pair):
    """Calls one encoder twice. Each rank computes the whole loss, with a Keras loss."""

    def compute_objective(self, x, y):
        views = [self.ops.gather(self.ops.call(self.first, view)) for view in (x, y)]
        rows = self.ops.call(self.second, tf.concat(views, 0))
        count = tf.shape(rows)[0]
        logits = tf.matmul(rows, rows, transpose_b=True) - 1e4 * tf.eye(count)
        labels = (tf.range(count) + count // 2) % count
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)(labels, logits)


class OwnRows(TwoTowers):
    """Each rank computes the mean loss of its rows, which is NaN without rows."""

    def compute_objective(self, x, y):
        queries = self.ops.call(self.first, x) / tf.exp(self.log_temperature)
        keys = self.ops.call(self.second, y)
        logits = tf.matmul(queries, self.ops.gather(keys), transpose_b=True)
        return tf.reduce_mean(tf.reduce_logsumexp(logits, 1) - tf.reduce_sum(queries * keys, 1))


class RegularizedLookup(keras.layers.Layer):
    """Has a sparse gradient, and calls a Keras loss for its `add_loss` term."""

    def __init__(self):
        super().__init__()
        self.table = self.add_weight(name="table", shape=(9, 3))
        self.table.assign(Y[:9])

    def call(self, x):
        indices = tf.argmax(x, 1)
        rows = tf.gather(get_tf_variable(self.table), indices)
        self.add_loss(keras.losses.MeanSquaredError()(x, rows))
        return rows


class SparseTower(Pair):
    def __init__(self, ops):
        super().__init__(ops)
        self.lookup = RegularizedLookup()

    def compute_objective(self, x, y):
        queries = self.first(self.ops.call(self.lookup, x))
        return self.ops.contrast(queries, self.second(y), 0.5) + sum(self.lookup.losses)


class Gan(Pair):
    """Updates the generator `first` through the critic `second`, which has just been updated."""

    critic_step_count = 1

    def train_step(self, batch):
        def score(samples):
            return self.ops.call(self.second, samples)

        def compute_critic_loss():
            fake_scores = score(self.ops.call(self.first, noise))
            return tf.reduce_mean(tf.nn.softplus(fake_scores) + tf.nn.softplus(-score(real)))

        noise, real = batch
        for _ in range(self.critic_step_count):
            self.minimize(compute_critic_loss, self.second.weights, self.critic_optimizer)
        return self.minimize(
            lambda: tf.reduce_mean(tf.nn.softplus(-score(self.ops.call(self.first, noise)))),
            self.first.weights,
        )


class CriticLoop(Gan):
    critic_step_count = 2


class SharpnessAware(Pair):
    def train_step(self, batch):
        def compute_gradients():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self.ops.call(self.first, x) - y))
            return tape.gradient(loss, weights)

        (x, y), weights = batch, self.first.weights
        ascent = self.ops.average(compute_gradients(), tf.shape(x)[0])
        originals = list(map(tf.convert_to_tensor, weights))
        for weight, gradient in zip(weights, ascent):
            weight.assign_add(0.5 * gradient / tf.linalg.global_norm(ascent))
        gradients = compute_gradients()
        for weight, original in zip(weights, originals):
            weight.assign(original)
        self.optimizer.apply_gradients(zip(gradients, weights))
        return {}


class MeanTeacher(Pair):
    def train_step(self, batch):
        targets = self.ops.call(self.second, batch[1])
        logs = self.minimize(
            lambda: tf.reduce_mean(tf.square(self.ops.call(self.first, batch[0]) - targets)),
            self.first.weights,
        )
        for teacher, student in zip(self.second.weights, self.first.weights):
            teacher.assign(0.7 * teacher + 0.3 * student)
        return logs


class LossScaled(Pair):
    def train_step(self, batch):
        optimizer, weights = self.optimizer, self.trainable_weights
        with tf.GradientTape() as tape:
            outputs = map(self.ops.call, (self.first, self.second), batch)
            rows = [tf.cast(self.ops.gather(output), tf.float32) for output in outputs]
            loss = compute_plain_contrastive_loss(*rows, 1.0)
            loss = (getattr(optimizer, "scale_loss", None) or optimizer.get_scaled_loss)(loss)
        gradients = tape.gradient(loss, weights)
        gradients = getattr(optimizer, "get_unscaled_gradients", list)(gradients)
        optimizer.apply_gradients(zip(gradients, weights))
        return {}


def make_optimizer():
    return keras.optimizers.SGD(0.3, momentum=0.5)


def make_data(**options):
    return hvd.shard((X, Y), BATCH_SIZE, None, **options)


def compile_model(model, data, optimizer_options=None, **options):
    def wrap_optimizer():
        frequency = data.aggregation_frequency
        return hvd.DistributedOptimizer(make_optimizer(), frequency, **optimizer_options or {})

    model.compile(wrap_optimizer(), **options)
    if isinstance(model, Gan):
        model.critic_optimizer = wrap_optimizer()
    return model


def train_reference(model, epoch_count=1, optimizer=None):
    model.compile(optimizer or make_optimizer())
    model.critic_optimizer = make_optimizer()
    for start in epoch_count * list(range(0, EXAMPLE_COUNT, BATCH_SIZE)):
        model.train_step(tuple(tf.constant(a[start : start + BATCH_SIZE]) for a in (X, Y)))
    return model


def assert_fit_matches_reference(model_class, size=MICRO_BATCH_SIZE, **options):
    model = compile_model(model_class(make_distributed_ops(size)), data := make_data(), **options)
    model.fit(data, verbose=0)
    assert_matches_reference(model.weights, train_reference(model_class(PLAIN_OPS)).weights)
    return model


@slow
@pytest.mark.ranks(2)
@pytest.mark.keras_internals
def test_two_towers_match_reference_and_compile_each_micro_batch(warnings_logged):
    model = assert_fit_matches_reference(TwoTowers, jit_compile=True)
    (runner,) = vars(model.first)["_hvd_runners"].runners.values()
    assert runner.trace.function.function_def.attr["_XlaMustCompile"].b
    assert not [line for line in warnings_logged if "XLA" in line]


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "model_class",
    [TwoTowers, *(pytest.param(c, marks=slow) for c in (Gan, CriticLoop, MeanTeacher))],
)
def test_eager_fit_matches_reference(model_class):
    assert_fit_matches_reference(model_class, run_eagerly=True)


@slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "model_class, size, jit_compile",
    [
        (SparseTower, 4, False),
        (SharpnessAware, "auto", False),
        (CriticLoop, 4, False),
        (CriticLoop, 2, True),
        (MeanTeacher, 4, False),
    ],
)
def test_traced_fit_matches_reference(model_class, size, jit_compile):
    assert_fit_matches_reference(model_class, size, jit_compile=jit_compile)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["eager", pytest.param("function", marks=slow)])
def test_custom_loop_needs_no_weight(mode):
    model = compile_model(OwnRows(make_distributed_ops()), data := make_data())
    step = make_step_function(mode, lambda batch: model.train_step(batch))
    for batch in data:
        step(batch)
    assert_matches_reference(model.weights, train_reference(OwnRows(PLAIN_OPS)).weights)


@slow
@pytest.mark.ranks(2)
def test_evaluate_covers_the_whole_batch():
    model, data = TwoTowers(make_distributed_ops()), hvd.shard((X, Y), EXAMPLE_COUNT, None)
    logs = compile_model(model, data, jit_compile=True).evaluate(data, return_dict=True, verbose=0)
    assert_close([logs["objective"]], [TwoTowers(PLAIN_OPS).compute_objective(X, Y)])


@slow
@pytest.mark.ranks(2)
def test_loss_scaling_matches_reference():
    def make_scaler():
        return keras.mixed_precision.LossScaleOptimizer(make_optimizer(), initial_scale=256.0)

    model = LossScaled(make_distributed_ops(), "mixed_float16")
    model.compile(hvd.DistributedOptimizer(make_scaler(), 1), run_eagerly=True)
    model.fit(make_data(), verbose=0)
    expected = train_reference(LossScaled(PLAIN_OPS, "mixed_float16"), 1, make_scaler())
    assert_matches_reference(model.weights, expected.weights, 2e-3)


@slow
@pytest.mark.ranks(3)
def test_training_resumes_on_fewer_ranks(shared_path):
    model = compile_model(TwoTowers(make_distributed_ops()), data := make_data(), run_eagerly=True)
    for _, batch in zip(range(1), data):
        model.train_step(batch)
    hvd.save_checkpoint(shared_path, model, model.optimizer)
    process_set = hvd.add_process_set([0, 1])
    if process_set.included():
        data, options = make_data(process_set=process_set), {"process_set": process_set}
        model = compile_model(TwoTowers(make_distributed_ops()), data, options, run_eagerly=True)
        hvd.restore_checkpoint(shared_path, model, model.optimizer)
        model.fit(data, epochs=2, verbose=0)
        assert_close(model.weights, train_reference(TwoTowers(PLAIN_OPS), 2).weights)
    hvd.remove_process_set(process_set)


@slow
@pytest.mark.ranks(2)
def test_sharded_update_matches_reference():
    assert_fit_matches_reference(SimClr, optimizer_options={"shard_update": True}, run_eagerly=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", KERAS_VERSIONS)
def test_ranks_draw_different_masks_from_one_seed(family):
    dropout = get_keras(family).layers.Dropout(0.5, seed=1)
    mask = hvd.call_micro_batched(dropout, X, MICRO_BATCH_SIZE, training=True).numpy() == 0
    assert len(set(hvd.allgather_object(mask.tobytes()))) == 2


@slow
@pytest.mark.ranks(2)
def test_contrastive_example_learns_to_retrieve(monkeypatch):
    monkeypatch.setattr(keras.utils, "set_random_seed", lambda _: None)  # other tests share the job
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "contrastive.py"))
    train_pairs, test_pairs = example["load_data"]()
    model = example["train_model"](train_pairs, batch_size=479, update_count=30, seed=0)
    assert np.mean(example["compute_match_ranks"](model, test_pairs) <= 10) > 0.3  # 0.03 untrained


class LocalReduction(Pair):
    """Has no micro-batches, and reduces this rank's rows by `reduce_rows`."""

    def compute_objective(self, x, y):
        logits = tf.matmul(self.first(x), hvd.allgather_batch(self.second(y)), transpose_b=True)
        return self.reduce_rows(tf.reduce_logsumexp(logits, 1), tf.cast(x[:, 0] > 0, tf.float32))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "reduce_rows, micro_batch_size, message",
    [
        (lambda rows, _: tf.reduce_mean(rows), 2, r"micro_batch_size=None.*call_micro_batched"),
        (lambda rows, _: tf.reduce_sum(rows), None, "has a sum"),
        (lambda rows, mask: tf.reduce_sum(rows * mask) / tf.reduce_sum(mask), None, "has a sum"),
    ],
    ids=["accumulated", "sum", "masked mean"],
)
def test_fit_rejects_inexact_use_of_gathered_rows(reduce_rows, micro_batch_size, message):
    data, model = hvd.shard((X, Y), BATCH_SIZE, micro_batch_size), LocalReduction(None)
    model.reduce_rows = reduce_rows
    with pytest.raises(ValueError, match=message):
        compile_model(model, data, run_eagerly=True).fit(data, verbose=0)


@pytest.mark.ranks(2)
def test_gather_rejects_gradients_without_an_exact_weight():
    weight, rows = tf.Variable(1.0), tf.ones((hvd.rank() + 1, 2))

    def compute_loss(rows):
        return tf.reduce_sum(hvd.allgather_batch(weight * rows))

    with tf.GradientTape(persistent=True) as tape:
        losses = compute_loss(rows), compute_loss(rows[:1])
    with pytest.raises(tf.errors.InvalidArgumentError, match="fixed number of rows"):
        tape.gradient(losses, weight)
    with pytest.raises(ValueError, match="weights all ranks equally"):
        hvd.DistributedGradientTape(tape).gradient(losses[0], weight)
    with pytest.raises(ValueError, match="op=Sum"):
        optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer(), op=hvd.Sum)
        optimizer.apply_gradients([(tape.gradient(losses[0], weight), weight)])
    with pytest.raises(ValueError, match="in the same function"), tf.GradientTape() as tape:
        tape.gradient(tf.function(compute_loss, autograph=False)(rows), weight)
    with pytest.raises(ValueError, match="already has the rows"):
        hvd.losses.compute_contrastive_loss(*2 * [hvd.allgather_batch(rows)], 0.1)
