"""A small language model on padded sentences: horovodrun -np 2 python language_model.py

The text is the Python language reference, which ships with Python. Sentences differ in length, so
micro-batches differ in their number of real tokens. AccumulationCallback weights them by that
number, and each update is the mean over all real tokens in the window.
"""

import argparse
import collections
import re
from pydoc_data.topics import topics

import numpy as np
import tensorflow as tf
from tensorflow import keras

import hvd_accum as hvd

SEQUENCE_LENGTH, VOCABULARY_SIZE = 32, 1000
PADDING_ID, UNKNOWN_ID = 0, 1
BATCH_SIZE, MICRO_BATCH_SIZE, EPOCHS = 64, 8, 6
ADAM_OPTIONS = {"learning_rate": 1e-2, "global_clipnorm": 1.0}
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=PADDING_ID)
COMPRESSIONS = {name: getattr(hvd.Compression, name) for name in ("none", "fp16", "bf16", "int8")}
COMPRESSIONS["low_rank"] = hvd.Compression.low_rank(4)

Examples = tuple[np.ndarray, np.ndarray]


def load_data() -> tuple[Examples, Examples]:
    text = " ".join(topics.values()).lower()
    sentences = sorted({tuple(re.findall(r"[a-z]+", part)) for part in re.split(r"\.\s", text)})
    sentences = [words[: SEQUENCE_LENGTH + 1] for words in sentences if len(words) > 2]
    counts = collections.Counter(word for words in sentences for word in words)
    frequent_words = counts.most_common(VOCABULARY_SIZE - 2)
    token_ids = {
        word: token_id for token_id, (word, _) in enumerate(frequent_words, UNKNOWN_ID + 1)
    }

    x, y = np.full((2, len(sentences), SEQUENCE_LENGTH), PADDING_ID)
    for row, words in zip(np.random.default_rng(0).permutation(len(sentences)), sentences):
        tokens = [token_ids.get(word, UNKNOWN_ID) for word in words]
        x[row, : len(tokens) - 1], y[row, : len(tokens) - 1] = tokens[:-1], tokens[1:]
    test_count = len(x) // 10
    return (x[test_count:], y[test_count:]), (x[:test_count], y[:test_count])


def build_model() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((SEQUENCE_LENGTH,), dtype="int32"),
            keras.layers.Embedding(VOCABULARY_SIZE, 64),
            keras.layers.GRU(96, return_sequences=True),
            keras.layers.Dense(VOCABULARY_SIZE),
        ]
    )


def compute_accuracy(logits: np.ndarray, tokens: np.ndarray) -> float:
    return np.mean((logits.argmax(-1) == tokens)[tokens != PADDING_ID])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE, help="examples per update")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--compression", default="none", choices=[*COMPRESSIONS])
    parser.add_argument("--diloco", type=int, metavar="H", help="synchronize only every H windows")
    parser.add_argument("--backup", metavar="DIR", help="directory to save to and resume from")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    hvd.init()
    keras.utils.set_random_seed(args.seed)
    train_data, (x_test, y_test) = load_data()
    data = hvd.shard(train_data, args.batch_size, MICRO_BATCH_SIZE, shuffle=True, seed=args.seed)
    model = build_model()
    outer_optimizer = (
        keras.optimizers.SGD(0.7, momentum=0.9, nesterov=True) if args.diloco else None
    )
    optimizer = hvd.DistributedOptimizer(
        keras.optimizers.Adam(**ADAM_OPTIONS),
        aggregation_frequency=data.aggregation_frequency,
        compression=COMPRESSIONS[args.compression],
        sync_every=args.diloco,
        outer_optimizer=outer_optimizer,
    )
    model.compile(optimizer=optimizer, loss=LOSS)
    callbacks = [hvd.callbacks.AccumulationCallback()]
    if args.backup:
        callbacks.append(hvd.callbacks.BackupAndRestore(args.backup))
    model.fit(data, epochs=args.epochs, callbacks=callbacks, verbose=2)

    if hvd.rank() == 0:
        logits = model.predict(x_test, verbose=0)
        print(f"test perplexity: {np.exp(LOSS(y_test, tf.constant(logits))):.1f}")
        print(f"test accuracy: {compute_accuracy(logits, y_test):.1%}")


if __name__ == "__main__":
    main()
