"""The benchmarks' models, each with one micro-batch of random data."""

import functools
from collections.abc import Callable
from types import ModuleType

import numpy as np
import tensorflow as tf

#: A model that returns logits, its inputs, and their integer labels.
Workload = tuple["tf.keras.Model", np.ndarray, np.ndarray]
CLASS_COUNT = 10


def _add_classifier_head(
    keras: ModuleType, inputs: tf.Tensor, features: tf.Tensor, x: np.ndarray
) -> Workload:
    model = keras.Model(inputs, keras.layers.Dense(CLASS_COUNT)(features))
    return model, x, np.arange(len(x)) % CLASS_COUNT


def build_transformer(
    keras: ModuleType, random: np.random.Generator, sequence_count: int = 4
) -> Workload:
    """Build a transformer on 32 tokens, with 14.6M weights, a third in the embedding table."""
    layers = keras.layers
    tokens = keras.Input((32,), dtype="int32")
    x = layers.Embedding(10_000, 512)(tokens)
    for _ in range(3):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(8, 64)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(512)(layers.Dense(2048, "relu")(x)))
    ids = random.integers(10_000, size=(sequence_count, 32), dtype="int32")
    return _add_classifier_head(keras, tokens, layers.GlobalAveragePooling1D()(x), ids)


def make_mlp_builder(width: int, depth: int, batch_size: int) -> Callable[..., Workload]:
    def build_workload(keras: ModuleType, random: np.random.Generator) -> Workload:
        x = inputs = keras.Input((width // 2,))
        for _ in range(depth):
            x = keras.layers.Dense(width, "relu")(x)
        return _add_classifier_head(
            keras, inputs, x, random.normal(size=(batch_size, width // 2)).astype("f")
        )

    return build_workload


def build_convnet(keras: ModuleType, random: np.random.Generator) -> Workload:
    """Build a residual convolutional network with 162 small tensors."""
    layers = keras.layers
    x = images = keras.Input((16, 16, 24))
    for _ in range(40):
        x = x + layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(24, 3, padding="same")(x)))
    pixels = random.normal(size=(4, 16, 16, 24)).astype("f")
    return _add_classifier_head(keras, images, layers.GlobalAveragePooling2D()(x), pixels)


def make_embedding_builder(row_count: int) -> Callable[..., Workload]:
    def build_workload(keras: ModuleType, random: np.random.Generator) -> Workload:
        tokens = keras.Input((16,), dtype="int32")
        x = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(row_count, 128)(tokens))
        return _add_classifier_head(
            keras, tokens, x, random.integers(row_count, size=(64, 16), dtype="int32")
        )

    return build_workload


def build_lstm(keras: ModuleType, random: np.random.Generator) -> Workload:
    """Build a two-layer LSTM with 4M weights."""
    x = inputs = keras.Input((20, 512))
    for is_last in (False, True):
        x = keras.layers.LSTM(512, return_sequences=not is_last)(x)
    return _add_classifier_head(keras, inputs, x, random.normal(size=(8, 20, 512)).astype("f"))


def build_mobilenet(keras: ModuleType, random: np.random.Generator) -> Workload:
    """Build Keras's MobileNetV2, with 2.2M weights in 158 tensors."""
    base = keras.applications.MobileNetV2(
        (64, 64, 3), include_top=False, weights=None, pooling="avg"
    )
    return _add_classifier_head(
        keras, base.input, base.output, random.normal(size=(4, 64, 64, 3)).astype("f")
    )


MODELS: dict[str, Callable[..., Workload]] = {
    "transformer": build_transformer,
    "transformer-half-batch": functools.partial(build_transformer, sequence_count=2),
    "mlp": make_mlp_builder(2048, 4, 32),  # 14.7M weights
    "mlp-small": make_mlp_builder(1024, 4, 32),  # 3.7M
    "mlp-x10": make_mlp_builder(6480, 4, 32),
    "convnet": build_convnet,
    "deep": make_mlp_builder(32, 75, 32),  # 152 tensors
    "deep-x10": make_mlp_builder(32, 759, 32),
    "embedding": make_embedding_builder(234_375),  # 30M weights
    "embedding-x10": make_embedding_builder(2_343_750),
    "tiny": make_mlp_builder(64, 2, 32),
    "lstm": build_lstm,
    "mobilenet": build_mobilenet,
}
