"""The compression ratio of `low_rank`, and the imbalance of slots under `shard_update`.

Run: hvd-accum-run -np 2 python compression_and_slots.py
"""

from typing import Any

import numpy as np
import tensorflow as tf
from models import MODELS

import hvd_accum as hvd


def run_one_update(model: tf.keras.Model, **options: Any) -> tf.keras.optimizers.Optimizer:
    """Return a new optimizer after one update, without embeddings, which are never compressed."""
    optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.Adam(), 1, **options)
    optimizer.build(model.trainable_variables)
    dense_variables = [v for v in model.trainable_variables if "embeddings" not in v.name]
    optimizer.apply_gradients((tf.random.normal(v.shape), v) for v in dense_variables)
    return optimizer


hvd.init()
for name in ("transformer", "mlp", "convnet", "lstm"):
    model, *_ = MODELS[name](tf.keras, np.random.default_rng(0))
    uncompressed_bytes, low_rank_bytes = (
        run_one_update(model, compression=codec).stats()["bytes_sent"]
        for codec in (hvd.Compression.none, hvd.Compression.low_rank(4))
    )
    variables = run_one_update(model, shard_update=True).variables
    slot_sizes = hvd.allgather_object(sum(int(np.prod(v.shape)) for v in variables))
    if hvd.rank() == 0:
        ratio = uncompressed_bytes / low_rank_bytes
        print(f"| {name} | {ratio:.0f}x | {max(slot_sizes) / np.mean(slot_sizes) - 1:+.1%} |")
