"""Keras models and datasets for the tests of `fit`."""

import itertools

import numpy as np
import tensorflow as tf
from oracle import (
    DEFAULT_FAMILY,
    VOCABULARY,
    concatenate_batches,
    get_keras,
    make_batch,
    merge_duplicate_rows,
)


def make_regressor(family=DEFAULT_FAMILY, seed=0, last=None, noisy=False):
    keras = get_keras(family)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((2,), dtype="int32"),
            layers.Embedding(VOCABULARY, 3),
            layers.Flatten(),
            *([layers.BatchNormalization(), layers.Dropout(0.3 * (family == "keras3"))] * noisy),
            layers.Dense(4, activation="tanh", kernel_regularizer="l2"),
            layers.Dense(1, dtype="float32"),
            *([last] if last else []),
        ]
    )
    random = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        weight.assign(random.normal(0, 0.5, weight.shape))
    return model


def make_examples(rank, step, size=4):
    ids, _, targets = make_batch(rank, step, size)
    return ids, targets


def make_dataset(batches):
    """Return a dataset that yields `batches` in order."""
    if not batches:
        return make_dataset([make_examples(0, 0)]).take(0)
    parts = tf.nest.map_structure(lambda *arrays: tf.concat(arrays, 0), *batches)
    ends = tf.constant(np.cumsum([0, *(len(data[0]) for data in batches)]))
    return tf.data.Dataset.range(len(batches)).map(
        tf.autograph.experimental.do_not_convert(
            lambda i: tf.nest.map_structure(lambda part: part[ends[i] : ends[i + 1]], parts)
        )
    )


def make_global_batches(shards, k):
    """Return the concatenated batch of each window of `k` steps, including a shorter last one."""
    starts = range(0, max(map(len, shards)), k)
    return [
        concatenate_batches(itertools.chain(*(shard[s : s + k] for shard in shards)))
        for s in starts
    ]


def fit_reference(model, optimizer, batches, loss="mse", **arguments):
    model.compile(optimizer, loss=loss, jit_compile=False, run_eagerly=True)
    apply = model.optimizer.apply_gradients
    vars(model.optimizer)["apply_gradients"] = lambda pairs, **kw: apply(
        merge_duplicate_rows(pairs), **kw
    )
    model.fit(make_dataset(batches), verbose=0, shuffle=False, **arguments)
    return model
