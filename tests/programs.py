"""Typical Keras programs, generated from a seed. This module does not use hvd_accum."""

import random
from types import SimpleNamespace

import numpy as np
import tensorflow as tf
from oracle import KERAS_VERSIONS, get_keras

#: The keys seed the random generators, so renaming one changes the generated programs.
OPTIONS = {
    "family": KERAS_VERSIONS,
    "model": ["sequential", "two inputs", "two heads", "subclass", "custom step", "masked", "rnn"],
    "built": [True, False],
    "feed": ["arrays", "dicts", "dataset", "sequence"],
    "weights": [None, "sample", "class"],
    "loss": ["mse", "huber", "function", "sum", "binary", "sparse", "categorical"],
    "optimizer": ["momentum", "adam", "clipped adamw", "rmsprop", "schedule", "ema"],
    "callback": [None, "early stopping", "plateau", "scheduler"],
    "callbacks_on": ["rank 0", "all"],
    "mode": ["graph", "xla", "eager"],
    "steps_per_execution": [1, 3],
    "k": [1, 2, 3],
    "shards": ["even", "uneven", "one empty"],
}
BATCH_SIZE, EPOCH_COUNT, CLASS_COUNT, SEQUENCE_LENGTH = 4, 3, 3, 5


def generate_program(seed):
    """Return the options for `seed`.

    Consecutive seeds iterate over a permutation of each option's values, so a few cover them all.
    """
    program = SimpleNamespace(seed=seed)
    for name, options in OPTIONS.items():
        cycle, index = divmod(seed, len(options))
        permutation = random.Random(f"{name} {cycle}").sample(options, len(options))
        setattr(program, name, permutation[index])
    # Replace the combinations that Keras does not support, or whose result is ambiguous.
    if program.model in ("two inputs", "two heads", "masked"):
        program.built = True
    elif program.feed == "dicts":
        program.model, program.built = "two inputs", True
    if program.weights == "class" and (
        program.model in ("two heads", "masked") or not is_classifier(program)
    ):
        program.weights = "sample"
    if program.weights == "class" and program.feed == "sequence":
        program.feed = "dataset"
    if program.optimizer == "schedule" and program.callback in ("plateau", "scheduler"):
        program.optimizer = "adam"
    if program.shards == "one empty" and (program.family != "keras3" or program.feed != "dataset"):
        program.shards = "uneven"
    if program.mode == "eager":
        program.steps_per_execution = 1
    return program


def is_classifier(program):
    return program.loss in ("binary", "sparse", "categorical")


def get_class_indices(y):
    return y.argmax(1) if y.shape[1:] == (CLASS_COUNT,) else y.ravel().astype(int)


def make_model(program, seed):
    keras = get_keras(program.family)
    layers, seeds = keras.layers, iter(range(100 * seed + 1, 100 * seed + 100))

    def make_initializer():
        return keras.initializers.RandomNormal(stddev=0.5, seed=next(seeds))

    def make_hidden_layer():
        regularizer = None if program.loss == "sum" else "l2"
        return layers.Dense(
            4, "tanh", kernel_initializer=make_initializer(), kernel_regularizer=regularizer
        )

    def make_head(name=None):
        if program.loss in ("sparse", "categorical"):
            return layers.Dense(
                CLASS_COUNT, "softmax", kernel_initializer=make_initializer(), name=name
            )
        activation = "sigmoid" if program.loss == "binary" else None
        return layers.Dense(1, activation, kernel_initializer=make_initializer(), name=name)

    class SubclassModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.hidden, self.head = make_hidden_layer(), make_head()

        def call(self, x):
            return self.head(self.hidden(x))

    class CustomStepModel(SubclassModel):
        def train_step(self, data):
            x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
            with tf.GradientTape() as tape:
                predicted = self(x, training=True)
                loss = self.compute_loss(x, y, predicted, weight)
            variables = self.trainable_variables
            self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
            if program.family == "keras3":
                self.metrics[0].update_state(loss, sample_weight=tf.shape(x)[0])
            return self.compute_metrics(x, y, predicted, weight)

    if program.model == "two inputs":
        a, b = keras.Input((3,), name="a"), keras.Input((3,), name="b")
        shared = make_hidden_layer()
        inputs = {"a": a, "b": b} if program.feed == "dicts" else [a, b]
        return keras.Model(inputs, make_head()(layers.Concatenate()([shared(a), shared(b)])))
    if program.model == "two heads":
        features = make_hidden_layer()(x := keras.Input((3,)))
        heads = {name: make_head(name)(features) for name in ("one", "two")}
        return keras.Model(x, heads if program.feed == "dicts" else list(heads.values()))
    if program.model == "masked":
        embedding = layers.Embedding(
            9, 3, embeddings_initializer=make_initializer(), mask_zero=True
        )
        return keras.Sequential(
            [
                keras.Input((SEQUENCE_LENGTH,), dtype="int32"),
                embedding,
                make_hidden_layer(),
                make_head(),
            ]
        )
    if program.model == "rnn":
        rnn = layers.SimpleRNN(
            3, kernel_initializer=make_initializer(), recurrent_initializer=make_initializer()
        )
        model = keras.Sequential([rnn, make_head()])
    elif program.model == "sequential":
        model = keras.Sequential([make_hidden_layer(), make_head()])
    else:
        model = SubclassModel() if program.model == "subclass" else CustomStepModel()
    if program.built:
        model(make_examples(program, 0, 1)[0])
    return model


def make_examples(program, seed, count):
    """Return `(x, y)`, or `(x, y, sample_weight)` if `program` uses sample weights."""
    rng = np.random.default_rng([program.seed, seed])

    def sample_normal(*shape):
        return rng.normal(0.3, 1, (count, *shape)).astype("float32")

    def sample_labels(*shape):
        if program.loss in ("sparse", "categorical"):
            classes = rng.integers(CLASS_COUNT, size=(count, *shape))
            is_sparse = program.loss == "sparse"
            return classes if is_sparse else np.eye(CLASS_COUNT, dtype="float32")[classes]
        values = sample_normal(*shape, 1)
        return np.float32(values > 0) if program.loss == "binary" else values

    def pack_values(**arrays):
        return arrays if program.feed == "dicts" else tuple(arrays.values())

    x, y, weight = sample_normal(3), sample_labels(), np.exp(sample_normal() / 2)
    if program.model == "two inputs":
        x = pack_values(a=x, b=sample_normal(3))
    elif program.model == "two heads":
        y = pack_values(one=y, two=sample_labels())
        weight = pack_values(one=weight, two=np.exp(sample_normal() / 2))
    elif program.model == "rnn":
        x = sample_normal(SEQUENCE_LENGTH, 3)
    elif program.model == "masked":
        mask = np.arange(SEQUENCE_LENGTH) < rng.integers(1, SEQUENCE_LENGTH + 1, (count, 1))
        x = np.int32(rng.integers(1, 9, (count, SEQUENCE_LENGTH)) * mask)
        y, weight = sample_labels(SEQUENCE_LENGTH), np.exp(sample_normal(SEQUENCE_LENGTH) / 2)
    return (x, y, weight) if program.weights == "sample" else (x, y)


def make_shard(program, rank, size, is_validation=False):
    """Return the training or validation batches of `rank` in a job of `size` ranks."""
    counts = [6, 9, 3] if is_validation else [18, 7, 13]
    count = counts[0 if program.shards == "even" else (rank + program.seed) % 3]
    if program.shards == "one empty" and rank == program.seed % size:
        count = 0
    data = make_examples(program, 1 + 2 * rank + int(is_validation), count)
    return [
        tf.nest.map_structure(lambda array, start=start: array[start : start + BATCH_SIZE], data)
        for start in range(0, count, BATCH_SIZE)
    ]


def concatenate_batches(batches):
    return tf.nest.map_structure(lambda *arrays: np.concatenate(arrays), *batches)


def make_sequence(program, batches):
    class BatchSequence(get_keras(program.family).utils.Sequence):
        def __len__(self):
            return len(batches)

        def __getitem__(self, index):
            return batches[index]

    return BatchSequence()


def make_data_arguments(program, batches):
    """Return `batches` as the leading positional arguments of `fit` or `evaluate`."""
    if program.feed == "sequence":
        return (make_sequence(program, batches),)
    if program.feed == "dataset":
        data = concatenate_batches(batches or [make_examples(program, 0, 1)])
        return (tf.data.Dataset.from_tensor_slices(data).batch(BATCH_SIZE).take(len(batches)),)
    return concatenate_batches(batches)


def make_optimizer(program):
    optimizers = get_keras(program.family).optimizers
    # A large epsilon keeps the rounding error of a near-zero gradient from causing a full step.
    return {
        "momentum": lambda: optimizers.SGD(0.02, momentum=0.9, nesterov=True),
        "adam": lambda: optimizers.Adam(0.02, epsilon=1e-3),
        "clipped adamw": lambda: optimizers.AdamW(0.02, 0.1, epsilon=1e-3, global_clipnorm=0.3),
        "rmsprop": lambda: optimizers.RMSprop(0.02, epsilon=1e-3),
        "schedule": lambda: optimizers.SGD(optimizers.schedules.ExponentialDecay(0.02, 2, 0.5)),
        "ema": lambda: optimizers.SGD(0.02, use_ema=True, ema_momentum=0.5),
    }[program.optimizer]()


def make_compile_arguments(program):
    keras = get_keras(program.family)
    loss = {
        "mse": "mse",
        "huber": keras.losses.Huber(),
        "function": lambda y, predicted: tf.reduce_mean(tf.abs(y - predicted) ** 3, -1) / 9,
        "sum": keras.losses.LogCosh(reduction="sum"),
        "binary": "binary_crossentropy",
        "sparse": "sparse_categorical_crossentropy",
        "categorical": keras.losses.CategoricalCrossentropy(label_smoothing=0.1),
    }[program.loss]

    def make_metrics():
        if program.loss == "binary":
            return [keras.metrics.AUC(name="auc"), keras.metrics.Precision(name="precision")]
        has_static_class_count = (program.family, program.feed) != ("keras2", "sequence")
        if program.loss == "categorical" and program.model != "masked" and has_static_class_count:
            return ["accuracy", keras.metrics.F1Score("macro", name="f1")]
        if is_classifier(program):
            return ["accuracy"]
        return ["mae", keras.metrics.RootMeanSquaredError(name="rmse")]

    metrics_key = "weighted_metrics" if program.weights or program.model == "masked" else "metrics"
    if program.model != "two heads":
        return {"loss": loss, metrics_key: make_metrics()}
    arguments = {
        "loss": (loss, loss),
        "loss_weights": (1.0, 0.5),
        metrics_key: (make_metrics(), make_metrics()),
    }
    return {
        name: dict(zip(("one", "two"), values)) if program.feed == "dicts" else list(values)
        for name, values in arguments.items()
    }


def make_builtin_callbacks(program, output_directory):
    callbacks = get_keras(program.family).callbacks
    mutating_callbacks = {
        None: [],
        "early stopping": [callbacks.EarlyStopping(min_delta=99, restore_best_weights=True)],
        "plateau": [callbacks.ReduceLROnPlateau(factor=0.3, patience=1, min_delta=99)],
        "scheduler": [callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) * 0.6)],
    }[program.callback]
    best_path = str(output_directory / "best.weights.h5")
    return [
        *mutating_callbacks,
        callbacks.ModelCheckpoint(best_path, save_best_only=True, save_weights_only=True),
        callbacks.CSVLogger(str(output_directory / "log.csv")),
    ]
