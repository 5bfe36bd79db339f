"""The sentence-transformers worker of `contrastive.py`."""

import json
import sys
from collections.abc import Callable

import torch
from contrastive import (
    DROPOUT_RATE,
    HEAD_WIDTH,
    TEMPERATURE,
    VOCABULARY_SIZE,
    Workload,
    time_updates,
)
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from torch import nn

Features = dict[str, torch.Tensor]


class Encoder(nn.Module):
    """The encoder of `contrastive_tf.py`."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        width = workload.width
        self.layers = nn.Sequential(nn.Embedding(VOCABULARY_SIZE, width))
        for _ in range(workload.depth):
            block = nn.TransformerEncoderLayer(
                width, width // HEAD_WIDTH, 4 * width, DROPOUT_RATE, batch_first=True
            )
            block.self_attn.dropout = block.dropout.p = 0.0
            self.layers.append(block)

    def forward(self, features: Features) -> Features:
        return {"sentence_embedding": self.layers(features["input_ids"]).mean(1)}


def make_update(workload: Workload, is_cached: bool) -> Callable[[], None]:
    """Return a function that trains on one global batch, and waits for the device."""
    device, size = "cuda" if workload.uses_gpu else "cpu", workload.micro_batch_size
    model = SentenceTransformer(modules=[Encoder(workload)], device=device).train()
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    if is_cached:
        loss = losses.CachedMultipleNegativesRankingLoss(
            model, 1 / TEMPERATURE, mini_batch_size=size
        )
    else:
        loss = losses.MultipleNegativesRankingLoss(model, 1 / TEMPERATURE)
    shape = 2, workload.batch_size, workload.sequence_length
    tokens = torch.randint(VOCABULARY_SIZE, shape, device=device)
    batches = [tokens] if is_cached else tokens.split(size, 1)

    def run_update() -> None:
        optimizer.zero_grad()
        for batch in batches:
            (loss([{"input_ids": texts} for texts in batch], None) / len(batches)).backward()
        optimizer.step()
        assert list(model.parameters())[-1].isfinite().all()

    return run_update


def main(workload: Workload) -> None:
    torch.set_num_threads(1)
    if workload.uses_gpu:
        torch.set_float32_matmul_precision("high")  # TensorFloat-32, as TensorFlow uses
    updates = {"plain": make_update(workload, False), "cached": make_update(workload, True)}
    print(json.dumps(time_updates(updates, workload.round_count)))


if __name__ == "__main__":
    main(Workload(*json.loads(sys.argv[1])))
