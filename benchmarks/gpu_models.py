"""The models of `gpu.py`, each with one micro-batch, and their narrow versions for a CPU.

A narrow version has the same variables in the same order, but almost no arithmetic. Its time is
therefore the host overhead, which a GPU does not reduce.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from tensorflow import keras

layers = keras.layers

#: A model that returns logits, its inputs, and their integer labels.
Workload = tuple[keras.Model, np.ndarray, np.ndarray]


class TiedEmbedding(keras.layers.Layer):
    """Token and position embeddings. The token table also computes the logits, as in GPT-2."""

    def __init__(self, vocabulary_size: int, sequence_length: int, width: int) -> None:
        super().__init__()
        initializer = keras.initializers.RandomNormal(stddev=0.02)
        self.tokens = self.add_weight((vocabulary_size, width), initializer, name="tokens")
        self.positions = self.add_weight((sequence_length, width), initializer, name="positions")

    def call(self, inputs: tf.Tensor, reverse: bool = False) -> tf.Tensor:
        if reverse:
            return keras.ops.einsum("btw,vw->btv", inputs, self.tokens)
        return keras.ops.take(self.tokens, inputs, axis=0) + self.positions


def build_transformer(random: np.random.Generator, narrow: bool) -> Workload:
    """Build a model of GPT-2's shape: 124M weights in 196 tensors, on 8 sequences of 512 tokens."""
    vocabulary_size, length, width, head_count, batch_size = (
        (1024, 8, 16, 2, 2) if narrow else (50_304, 512, 768, 12, 8)
    )
    embedding = TiedEmbedding(vocabulary_size, length, width)
    tokens = keras.Input((length,), dtype="int32")
    x = embedding(tokens)
    for _ in range(12):
        normalized = layers.LayerNormalization()(x)
        attention = layers.MultiHeadAttention(head_count, width // head_count)
        x = x + attention(normalized, normalized, use_causal_mask=True)
        x = x + layers.Dense(width)(layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x)))
    model = keras.Model(tokens, embedding(layers.LayerNormalization()(x), reverse=True))
    token_ids = random.integers(vocabulary_size, size=(batch_size, length + 1), dtype="int32")
    return model, token_ids[:, :-1], token_ids[:, 1:]


def build_resnet(random: np.random.Generator, narrow: bool) -> Workload:
    """Build ResNet-50: 26M weights in 161 tensors, on 64 images of 224 x 224."""
    width, image_size, batch_size = (2, 32, 2) if narrow else (64, 224, 64)

    def apply_convolution(
        x: tf.Tensor, filter_count: int, kernel_size: int, stride: int = 1
    ) -> tf.Tensor:
        convolution = layers.Conv2D(filter_count, kernel_size, stride, "same", use_bias=False)
        return layers.BatchNormalization()(convolution(x))

    images = keras.Input((image_size, image_size, 3), dtype="uint8")
    x = layers.ReLU()(apply_convolution(layers.Rescaling(1 / 255)(images), width, 7, 2))
    x = layers.MaxPooling2D(3, 2, "same")(x)
    for stage, block_count in enumerate((3, 4, 6, 3)):
        for block in range(block_count):
            filter_count, stride = width << stage, 2 if stage and not block else 1
            shortcut = x if block else apply_convolution(x, 4 * filter_count, 1, stride)
            x = layers.ReLU()(apply_convolution(x, filter_count, 1))
            x = layers.ReLU()(apply_convolution(x, filter_count, 3, stride))
            x = layers.ReLU()(shortcut + apply_convolution(x, 4 * filter_count, 1))
    model = keras.Model(images, layers.Dense(1000)(layers.GlobalAveragePooling2D()(x)))
    pixels = random.integers(256, size=(batch_size, *images.shape[1:]), dtype="uint8")
    return model, pixels, random.integers(1000, size=batch_size, dtype="int32")


def build_mlp(random: np.random.Generator, narrow: bool) -> Workload:
    """Build six layers of 8,192 units: 338M weights in 14 tensors, on 4,096 examples."""
    width, batch_size = (16, 8) if narrow else (8192, 4096)
    features = keras.Input((256,), dtype="uint8")
    x = layers.Rescaling(1 / 255)(features)
    for _ in range(6):
        x = layers.Dense(width, "relu")(x)
    model = keras.Model(features, layers.Dense(16)(x))
    inputs = random.integers(256, size=(batch_size, 256), dtype="uint8")
    return model, inputs, random.integers(16, size=batch_size, dtype="int32")


MODELS: dict[str, Callable[[np.random.Generator, bool], Workload]] = {
    "transformer": build_transformer,
    "resnet50": build_resnet,
    "mlp": build_mlp,
}
