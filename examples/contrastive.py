"""Retrieve the right half of a digit from its left half: horovodrun -np 2 python contrastive.py

Two encoders are trained with a contrastive loss, in which each half must find its partner among
the whole batch. The script trains with a small and a large batch, for equally many updates. Both
runs hold the activations of at most MICRO_BATCH_SIZE examples at a time.

The data is the test part of UCI's Optical Recognition of Handwritten Digits (E. Alpaydin and
C. Kaynak, 1998), which ships with scikit-learn.
"""

import argparse
import math

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tensorflow import keras

import hvd_accum as hvd

MICRO_BATCH_SIZE, TEST_COUNT = 64, 360

Pairs = tuple[np.ndarray, np.ndarray]


def load_data() -> tuple[Pairs, Pairs]:
    images = (load_digits().images / 16).astype("float32")
    left, left_test, right, right_test = train_test_split(
        images[:, :, :4], images[:, :, 4:], test_size=TEST_COUNT, random_state=0
    )
    return (left, right), (left_test, right_test)


def build_encoder() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((8, 4)),
            keras.layers.Flatten(),
            keras.layers.Dense(256, activation="relu"),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(32),
            keras.layers.UnitNormalization(),
        ]
    )


class TwoTowers(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.left_encoder, self.right_encoder = build_encoder(), build_encoder()
        self.tracker = keras.metrics.Mean(name="contrastive_loss")
        initializer = keras.initializers.Constant(math.log(0.1))
        self.log_temperature = self.add_weight(
            name="log_temperature", shape=(), initializer=initializer
        )

    def call(self, halves: Pairs) -> tuple[tf.Tensor, tf.Tensor]:
        return self.left_encoder(halves[0]), self.right_encoder(halves[1])

    def train_step(self, batch: tuple[tf.Tensor, tf.Tensor]) -> dict[str, tf.Tensor]:
        left, right = batch
        with tf.GradientTape() as tape:
            queries = hvd.call_micro_batched(
                self.left_encoder, left, MICRO_BATCH_SIZE, training=True
            )
            keys = hvd.call_micro_batched(
                self.right_encoder, right, MICRO_BATCH_SIZE, training=True
            )
            loss = hvd.losses.compute_contrastive_loss(queries, keys, tf.exp(self.log_temperature))
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights))
        self.tracker.update_state(loss, sample_weight=tf.shape(left)[0])
        return {"contrastive_loss": self.tracker.result()}


def train_model(pairs: Pairs, batch_size: int, update_count: int, seed: int) -> TwoTowers:
    keras.utils.set_random_seed(seed)
    data = hvd.shard(pairs, batch_size, None, shuffle=True, seed=seed, drop_remainder=True)
    model = TwoTowers()
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(3e-3), data.aggregation_frequency))
    model.fit(data, epochs=math.ceil(update_count / data.updates_per_epoch), verbose=0)
    return model


def compute_match_ranks(model: TwoTowers, pairs: Pairs) -> np.ndarray:
    """Return, for each left half, how many right halves are at least as similar as its own."""
    queries, keys = map(np.asarray, model(pairs))
    similarities = queries @ keys.T
    return (similarities >= similarities.diagonal()[:, None]).sum(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 479])
    parser.add_argument("--updates", type=int, default=178, help="rounded up to whole epochs")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    hvd.init()
    train_pairs, test_pairs = load_data()
    for batch_size in args.batch_sizes:
        model = train_model(train_pairs, batch_size, args.updates, args.seed)
        if hvd.rank() == 0:
            ranks = compute_match_ranks(model, test_pairs)
            print(
                f"batch of {batch_size}, {model.optimizer.stats()['updates']} updates: retrieval "
                f"among {TEST_COUNT} is {np.mean(ranks == 1):.1%} top-1 and "
                f"{np.mean(ranks <= 10):.1%} top-10"
            )


if __name__ == "__main__":
    main()
