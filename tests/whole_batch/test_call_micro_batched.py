"""`call_micro_batched` matches a plain call of the layer. On a host with a GPU, these run on it."""

import copy

import numpy as np
import pytest
import tensorflow as tf
from oracle import (
    KERAS_VERSIONS,
    assert_close,
    assert_identical,
    get_keras,
    get_tf_variable,
    get_values,
    make_step_function,
)
from tensorflow import keras

import hvd_accum as hvd
from hvd_accum.whole_batch import contrastive, runners

pytestmark = [pytest.mark.ranks(1), pytest.mark.keras_internals]
slow = pytest.mark.slow

RANDOM = np.random.default_rng(0)
X = tf.constant(RANDOM.normal(size=(11, 3)), tf.float32)
TOKENS = tf.constant(
    RANDOM.integers(1, 9, (11, 4)) * (np.arange(4) < 2 + np.arange(11)[:, None] % 3), tf.int32
)
#: Pairs of an execution mode and a micro-batch size.
ROUTES = [
    ("xla", 4),
    ("function", "auto"),
    pytest.param("eager", 4, marks=slow),
    pytest.param("xla", "auto", marks=slow),
]


@pytest.fixture(autouse=True)
def use_small_sizes_and_full_precision(monkeypatch):
    monkeypatch.setattr(runners, "MAX_CPU_SIZE", 4)
    monkeypatch.setattr(runners, "MAX_GPU_SIZE", 4)
    tf.config.experimental.enable_tensor_float_32_execution(False)
    yield
    tf.config.experimental.enable_tensor_float_32_execution(True)


def call_plain(layer, inputs, _, **call_arguments):
    return layer(inputs, **call_arguments)


def compute_coupled_loss(outputs):
    """Return a loss in which each row's gradient depends on all other rows."""
    return tf.square(tf.reduce_sum(tf.sin(tf.cast(outputs, tf.float32)))) / 10


def compute_gradients(call, layer, inputs, size=4, **call_arguments):
    """Return the outputs, and then the dense gradients of the weights."""
    with tf.GradientTape() as tape:
        outputs = call(layer, inputs, size, **call_arguments)
        loss = compute_coupled_loss(outputs) + sum(layer.losses)
    return [outputs, *map(tf.convert_to_tensor, tape.gradient(loss, layer.trainable_weights))]


def assert_matches_plain_call(layer, inputs, size=4, **call_arguments):
    actual = compute_gradients(hvd.call_micro_batched, layer, inputs, size, **call_arguments)
    assert_close(actual, compute_gradients(call_plain, layer, inputs, **call_arguments))


class TextEncoder(keras.layers.Layer):
    """Has nested inputs and outputs, masks, a sparse gradient, an unused weight and a loss."""

    def __init__(self):
        super().__init__()
        self.embedding = keras.layers.Embedding(20, 3, mask_zero=True)
        self.dense = keras.layers.Dense(3, "tanh")
        self.unused = self.add_weight(name="unused", shape=(2,))

    def call(self, inputs, offsets=None, scale=1.0):
        sequence = self.embedding(inputs["tokens"])
        hidden = self.dense(inputs["features"][0] + offsets) * scale
        self.add_loss(tf.reduce_mean(tf.square(hidden)))
        flat = tf.reshape(hidden[:, None], [tf.shape(hidden)[0], -1])
        return {"sequence": sequence, "rest": (flat, tf.argmax(hidden, 1, tf.int32))}


@pytest.mark.parametrize("mode, size", ROUTES)
def test_nested_call_matches_plain_call(mode, size):
    encoder, pooling = TextEncoder(), keras.layers.GlobalAveragePooling1D()

    def run_step(call, features, scale):
        with tf.GradientTape() as tape:
            tape.watch([features, scale])
            inputs = {"tokens": TOKENS, "features": [features]}
            outputs = call(encoder, inputs, size, offsets=X.numpy()[::-1], scale=scale)
            pooled = call(pooling, outputs["sequence"], size)
            flat, indices = outputs["rest"]
            assert flat.shape == (11, 3) and len(encoder.losses) == 1
            loss = compute_coupled_loss(pooled * flat) + encoder.losses[0]
        weights = [*encoder.dense.weights, features, scale]
        table, unused, *dense = tape.gradient(
            loss, [encoder.embedding.embeddings, encoder.unused, *weights]
        )
        assert isinstance(table, tf.IndexedSlices) and unused is None
        return [loss, indices, tf.convert_to_tensor(table), *dense], table.indices

    step = make_step_function(mode, lambda *args: run_step(hvd.call_micro_batched, *args))
    for scale in tf.constant([0.5, 2.0]):
        results, rows = step(X, scale)
        assert_close(results, run_step(call_plain, X, scale)[0])
        assert sorted(rows.numpy()) == list(np.unique(TOKENS))


@pytest.mark.parametrize("family", KERAS_VERSIONS)
@pytest.mark.parametrize("mode, size", ROUTES)
def test_backward_pass_replays_random_numbers_and_keeps_statistics(family, mode, size):
    layers = get_keras(family).layers
    normalization = layers.BatchNormalization(momentum=0.5, center=False, scale=False)
    scaling = layers.Dense(3, use_bias=False, kernel_initializer="identity")
    model = get_keras(family).Sequential([normalization, scaling, layers.Dropout(0.5)])

    def run_step(x):
        with tf.GradientTape() as tape:
            views = [hvd.call_micro_batched(model, x, size, training=True) for _ in range(2)]
        return views, tape.gradient(views, scaling.kernel)

    step, chunks = make_step_function(mode, run_step), np.split(X.numpy(), [4, 8])
    normalized = np.concatenate([(c - c.mean(0)) / np.sqrt(c.var(0) + 1e-3) for c in chunks])
    masks, moving_mean = [], 0
    for _ in range(2):
        views, gradient = step(X)
        masks += [2.0 * (view.numpy() != 0) for view in views]
        assert_close(
            [*views, gradient], [*(normalized * masks[-2:]), normalized.T @ sum(masks[-2:])], 1e-4
        )
        for chunk in 2 * chunks:
            moving_mean = (moving_mean + chunk.mean(0)) / 2
        assert_close([normalization.moving_mean], [moving_mean])
    assert len({mask.tobytes() for mask in masks}) == 4
    assert any((mask[:4] != mask[4:8]).any() for mask in masks)


class FunctionLayer(keras.layers.Layer):
    """Calls `function(layer, x @ kernel)`."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.kernel = self.add_weight(name="kernel", shape=(3, 3), initializer="orthogonal")

    def call(self, x):
        return self.function(self, x @ self.kernel)


def test_generator_outside_the_layer_is_replayed():
    generator = tf.random.Generator.from_seed(1)
    layer = FunctionLayer(lambda _, x: x * generator.normal(tf.shape(x)))
    with tf.GradientTape() as tape:
        outputs = hvd.call_micro_batched(layer, X, 4)
    state = get_values([generator.state])
    noise = outputs / (X @ layer.kernel)
    assert_close([tape.gradient(outputs, layer.kernel)], [tf.transpose(X) @ noise], 1e-4)
    assert_identical([generator.state], state)


def test_weights_of_realistic_sizes_match_plain_call():
    """The graph optimizer treats large constants differently from small ones."""
    layers = [keras.layers.Dense(width, "tanh") for width in (256, 32, 256, 1)]
    assert_matches_plain_call(keras.Sequential([keras.Input((3,)), *layers]), X)


def test_gradient_uses_the_weights_of_the_forward_pass():
    layer = FunctionLayer(lambda _, x: tf.tanh(x))
    expected = compute_gradients(call_plain, layer, X)[1]
    with tf.GradientTape() as tape:
        loss = compute_coupled_loss(hvd.call_micro_batched(layer, X, 4))
    layer.kernel.assign(tf.ones((3, 3)))
    assert_close([tape.gradient(loss, layer.kernel), layer.kernel], [expected, np.ones((3, 3))])


@pytest.mark.parametrize("size", [4, pytest.param("auto", marks=slow)])
def test_layer_does_not_run_without_rows(size):
    layer = FunctionLayer(lambda _, x: x + tf.debugging.check_numerics(tf.reduce_mean(x), "empty"))
    outputs, gradient = compute_gradients(hvd.call_micro_batched, layer, X[:0], size)
    assert outputs.shape == (0, 3)
    assert_identical([gradient], [np.zeros((3, 3), "float32")])


def test_eager_call_is_traced_again_only_after_a_change():
    traces = []
    layer = FunctionLayer(lambda layer, x: traces.append(x.shape) or x * layer.factor)
    for factor in 1.0, 1.0, 3.0:
        layer.factor = factor
        assert_close([hvd.call_micro_batched(layer, X, 4)], [factor * (X @ layer.kernel)])
    assert sum(shape[0] is None for shape in traces) == 2


class PenalizedCritic(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1, "tanh")

    def call(self, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            scores = self.dense(x)
        return scores + tf.reduce_sum(tf.square(tape.gradient(scores, x)), 1, keepdims=True)


def test_gradient_penalty_is_rejected_outside_the_layer_and_exact_inside():
    critic = PenalizedCritic()
    assert_matches_plain_call(critic, X)
    with tf.GradientTape() as outer_tape:
        with tf.GradientTape() as tape:
            tape.watch(X)
            scores = hvd.call_micro_batched(critic.dense, X, 4)
        penalty = tf.reduce_sum(tf.square(tape.gradient(scores, X)))
    with pytest.raises(ValueError, match="cannot be differentiated twice"):
        outer_tape.gradient(penalty, critic.trainable_weights)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda _, x: x + tf.random.normal(tf.shape(x)), "RandomStandardNormal"),
        (lambda _, x: tf.function(tf.nn.dropout, autograph=False)(x, 0.5, seed=1), "RandomUniform"),
        (lambda _, x: x * tf.reshape(tf.numpy_function(np.float32, [1], tf.float32), ()), "PyFunc"),
        (lambda _, x: tf.reduce_mean(x), "one row per example"),
        (lambda _, x: hvd.allreduce(x), "communicates"),
        (lambda layer, x: layer.add_loss(tf.nn.l2_loss(x)) or x, "passes a sum"),
    ],
    ids=["unseeded", "seeded", "python", "scalar", "collective", "summed loss"],
)
def test_unsupported_layer_is_rejected(function, message):
    with pytest.raises(ValueError, match=message):
        compute_gradients(hvd.call_micro_batched, FunctionLayer(function), X)


def test_invalid_arguments_are_rejected():
    layer = keras.layers.Add()
    for size in 0, "4", None, True:
        with pytest.raises((TypeError, ValueError), match="micro_batch_size"):
            hvd.call_micro_batched(layer, [X, X], size)
    with pytest.raises(TypeError, match="Keras layer"):
        hvd.call_micro_batched(tf.tanh, X, 4)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"row counts.*8 11"):
        hvd.call_micro_batched(layer, [X[:8], X], 4)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Every output.*11 22"):
        hvd.call_micro_batched(keras.layers.Concatenate(0), [X, X], 4)
    with pytest.raises(ValueError, match=r"hvd\.compiled_step"):
        tf.function(lambda: hvd.call_micro_batched(layer, [X, X], 4), jit_compile=True)()


def limit_rows(x, limit):
    """Return `x`, or fail to allocate memory if it has more than `limit` rows."""
    length = tf.where(tf.shape(x, tf.int64)[0] > limit, tf.constant(2**45), 1)
    return x + tf.reduce_sum(tf.fill([length], 0 * tf.reduce_sum(x)))


def make_limited_layer(generator=None):
    """Return a layer, and the row counts above which its two passes run out of memory."""
    limits = [tf.Variable(np.int64(99)) for _ in range(2)]

    def apply_limits(_, x):
        limit = limits[1].read_value()
        x = tf.custom_gradient(lambda x: (x, lambda dy: limit_rows(dy, limit)))(x)
        noise = generator.normal(tf.shape(x)) if generator else 1
        return limit_rows(tf.tanh(x) * noise, limits[0])

    return FunctionLayer(apply_limits), limits


@pytest.mark.parametrize("mode", ["function", pytest.param("eager", marks=slow)])
def test_auto_size_recovers_when_memory_shrinks(mode, monkeypatch):
    monkeypatch.setattr(runners, "MAX_CPU_SIZE", 16)
    monkeypatch.setattr(runners, "MAX_GPU_SIZE", 16)
    layer, limits = make_limited_layer()
    expected = compute_gradients(call_plain, layer, X)
    step = make_step_function(
        mode, lambda x: compute_gradients(hvd.call_micro_batched, layer, x, "auto")
    )
    for forward_limit, backward_limit in (99, 99), (99, 5), (1, 5):
        limits[0].assign(forward_limit), limits[1].assign(backward_limit)
        assert_close(step(X), expected)
    limits[0].assign(0)
    with pytest.raises(tf.errors.ResourceExhaustedError, match="one example"):
        step(X)


@slow
def test_auto_size_keeps_the_random_numbers_of_the_size_that_fits():
    generator = tf.random.Generator.from_seed(1)
    layer, limits = make_limited_layer(generator)
    expected = compute_gradients(hvd.call_micro_batched, layer, X, 2)
    generator.reset_from_seed(1)
    limits[1].assign(5)  # the trial has twice the rows
    assert_close(compute_gradients(hvd.call_micro_batched, layer, X, "auto"), expected)
    limits[1].assign(1)
    with pytest.raises(tf.errors.ResourceExhaustedError, match="Pass micro_batch_size=1"):
        compute_gradients(hvd.call_micro_batched, layer, X, "auto")


@slow
def test_tape_outside_a_function_differentiates_the_inputs():
    layer = FunctionLayer(lambda _, x: tf.tanh(x))
    function, results = tf.function(lambda x: hvd.call_micro_batched(layer, x, 4)), []
    for call in function, layer:
        with tf.GradientTape() as tape:
            tape.watch(X)
            loss = compute_coupled_loss(call(X))
        results.append(tape.gradient(loss, [X, layer.kernel]))
    assert_close(*results)


@slow
def test_recurrent_and_attention_layers_match_plain_call():
    tokens = keras.Input((4,), dtype="int32")
    sequence = keras.layers.Embedding(9, 4, mask_zero=True)(tokens)
    sequence = keras.layers.MultiHeadAttention(2, 2)(sequence, sequence)
    model = keras.Model(tokens, keras.layers.SimpleRNN(3)(sequence))
    step = make_step_function("xla", lambda x: compute_gradients(hvd.call_micro_batched, model, x))
    assert_close(step(TOKENS), compute_gradients(call_plain, model, TOKENS))


class RaggedEncoder(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.table = self.add_weight(name="table", shape=(9, 3))

    def call(self, texts):
        tokens = tf.strings.to_hash_bucket_fast(texts, 9)
        return tf.reduce_sum(tf.gather(get_tf_variable(self.table), tokens), 1)


@slow
@pytest.mark.parametrize("size", [4, "auto"])
def test_ragged_strings_match_plain_call(size):
    layer, texts = RaggedEncoder(), tf.strings.split([f"{'a b ' * n} {n}" for n in range(7)])
    step = tf.function(lambda x: compute_gradients(hvd.call_micro_batched, layer, x, size))
    assert_close(step(texts), compute_gradients(call_plain, layer, texts))


class Wrapper(keras.Model):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def call(self, x, training=None):
        return hvd.call_micro_batched(self.encoder, x, 4)


@slow
def test_call_inside_a_model_inherits_training_and_exports(tmp_path):
    layers = [keras.Input((3,)), keras.layers.Dense(3), keras.layers.Dropout(0.5)]
    model = Wrapper(keras.Sequential(layers))
    model.compile("sgd", "mse", jit_compile=False)
    model.fit(X, X, verbose=0)
    assert (model(X, training=True).numpy() == 0).any()
    assert_close([model(X, training=False)], [expected := model.encoder(X)])
    assert_close([copy.deepcopy(model.encoder)(X)], [expected])
    model.encoder.save(tmp_path / "encoder.keras")
    assert b"hvd" not in (tmp_path / "encoder.keras").read_bytes()
    model.export(str(tmp_path / "export"))
    loaded = tf.saved_model.load(str(tmp_path / "export"))
    assert_close([loaded.serve(X)], [expected])


def compute_plain_contrastive_loss(queries, keys, temperature, symmetric):
    logits = queries @ tf.transpose(keys) / temperature
    directions = [logits, tf.transpose(logits)][: 1 + symmetric]
    return -tf.reduce_mean([tf.linalg.diag_part(tf.nn.log_softmax(x)) for x in directions])


@pytest.mark.parametrize(
    "mode, symmetric", [("eager", False), pytest.param("xla", True, marks=slow)]
)
def test_contrastive_loss_in_blocks_matches_full_matrix(mode, symmetric, monkeypatch):
    monkeypatch.setattr(contrastive, "BLOCK_ELEMENT_COUNT", 44)

    def run_step(compute_loss, *sources):
        with tf.GradientTape() as tape:
            tape.watch(sources)
            loss = compute_loss(*sources, symmetric)
        return loss, *tape.gradient(loss, sources)

    step = make_step_function(mode, lambda *x: run_step(hvd.losses.compute_contrastive_loss, *x))
    sources = X, tf.sin(3 * X), tf.constant(0.2)
    assert_close(step(*sources), run_step(compute_plain_contrastive_loss, *sources))
