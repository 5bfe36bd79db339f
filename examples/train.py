"""Classify handwritten digits: horovodrun -np 8 python train.py

The data is the test part of UCI's Optical Recognition of Handwritten Digits (E. Alpaydin and
C. Kaynak, 1998), which ships with scikit-learn.
"""

import argparse
import zlib

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tensorflow import keras

import hvd_accum as hvd

BATCH_SIZE, MICRO_BATCH_SIZE, EPOCHS = 128, 8, 15
ADAM_OPTIONS = {"learning_rate": 5e-3}
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
COMPRESSIONS = {name: getattr(hvd.Compression, name) for name in ("none", "fp16", "bf16", "int8")}
COMPRESSIONS["low_rank"] = hvd.Compression.low_rank(4)

Examples = tuple[np.ndarray, np.ndarray]


def load_data() -> tuple[Examples, Examples]:
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32").reshape(-1, 8, 8, 1)
    x, x_test, y, y_test = train_test_split(images, labels, test_size=0.2, random_state=0)
    return (x, y), (x_test, y_test)


def build_model() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(10),
        ]
    )


def compute_accuracy(logits: np.ndarray, labels: np.ndarray) -> float:
    return np.mean(logits.argmax(-1) == labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE, help="examples per update")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--compression", default="none", choices=[*COMPRESSIONS])
    parser.add_argument("--diloco", type=int, metavar="H", help="synchronize only every H windows")
    parser.add_argument("--backup", metavar="DIR", help="directory to save to and resume from")
    parser.add_argument("--xla", action="store_true", help="compile with XLA, even on a CPU")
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
    compile_options = {"jit_compile": True} if args.xla else {}
    model.compile(optimizer=optimizer, loss=LOSS, **compile_options)
    callbacks = [hvd.callbacks.AccumulationCallback()]
    if args.backup:
        callbacks.append(hvd.callbacks.BackupAndRestore(args.backup))
    model.fit(data, epochs=args.epochs, callbacks=callbacks, verbose=2)

    checksums = hvd.allgather_object(tuple(zlib.crc32(weight) for weight in model.get_weights()))
    if hvd.rank() == 0:
        stats = optimizer.stats()
        print(f"weights identical on all {hvd.size()} ranks: {len(set(checksums)) == 1}")
        print(f"test accuracy: {compute_accuracy(model.predict(x_test, verbose=0), y_test):.1%}")
        print(
            f"reductions saved: {stats['reductions_saved']} "
            f"({stats['updates']} for {stats['micro_steps']} micro-steps)"
        )


if __name__ == "__main__":
    main()
