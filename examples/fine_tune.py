"""Fine-tune a pretrained language model on text: horovodrun -np 2 python fine_tune.py

It needs keras-hub, and s3fs for a directory such as s3://bucket/run. If the job is stopped, run the
same command again, on any number of ranks, and it resumes.
"""

import argparse
import re
from pathlib import Path
from pydoc_data.topics import topics

import keras
import keras_hub

import hvd_accum as hvd

PRESET = "hf://distilbert/distilgpt2"
PROMPTS = ["A function returns a", "The loop ends when the", "Every object has a"]


class Paragraphs:
    """A map-style source. A Hugging Face, PyTorch or Grain dataset can take its place."""

    def __init__(self, texts: list[str]) -> None:
        self._texts = texts

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: int) -> str:
        return " ".join(self._texts[index].split())


def load_paragraphs(path: Path | None) -> tuple[Paragraphs, Paragraphs]:
    """Return the training paragraphs, and every tenth one for validation."""
    if path is None:
        documents = list(topics.values())
    else:
        files = sorted(path.rglob("*.txt")) if path.is_dir() else [path]
        documents = [file.read_text(encoding="utf-8-sig") for file in files]
    parts = re.split(r"\n\s*\n", "\n\n".join(documents))
    texts = list(dict.fromkeys(part for part in parts if len(part.split()) >= 8))
    return Paragraphs([t for i, t in enumerate(texts) if i % 10]), Paragraphs(texts[::10])


def load_model(
    sequence_length: int, dropout: float, frozen_block_count: int
) -> keras_hub.models.CausalLM:
    models = keras_hub.models
    preprocessor = models.CausalLMPreprocessor.from_preset(PRESET, sequence_length=sequence_length)
    backbone = models.Backbone.from_preset(PRESET, dropout=dropout)
    if frozen_block_count:
        embeddings = backbone.token_embedding, backbone.position_embedding
        for layer in (*embeddings, *backbone.transformer_layers[:frozen_block_count]):
            layer.trainable = False
    return models.GPT2CausalLM(backbone, preprocessor)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, help="a file, or a directory of .txt files (the Python reference)"
    )
    parser.add_argument("--backup", default="backup", help="directory or URL to resume from")
    parser.add_argument("--output", default="checkpoints", help="directory or URL for the results")
    parser.add_argument("--logs", default="logs", help="directory for TensorBoard")
    parser.add_argument("--batch-size", type=int, default=32, help="paragraphs per update")
    parser.add_argument("--sequence-length", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--updates-per-epoch", type=int, default=50)
    parser.add_argument("--log-every", type=int, default=10, metavar="UPDATES")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument(
        "--freeze", type=int, default=0, metavar="N", help="the embeddings and the first N blocks"
    )
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    hvd.init()
    train_source, validation_source = load_paragraphs(args.text)
    data = hvd.shard(
        train_source,
        args.batch_size,
        "auto",
        shuffle=True,
        seed=0,
        drop_remainder=True,
        updates_per_epoch=args.updates_per_epoch,
    )
    model = load_model(args.sequence_length, args.dropout, args.freeze)
    schedule = keras.optimizers.schedules.CosineDecay(1e-4, args.epochs * data.updates_per_epoch)
    optimizer = keras.optimizers.AdamW(schedule, global_clipnorm=1.0)
    model.compile(hvd.DistributedOptimizer(optimizer, data.aggregation_frequency))

    def save_checkpoint(epoch: int, logs: dict[str, float]) -> None:
        hvd.save_checkpoint(args.output, model, model.optimizer, max_to_keep=2)

    model.fit(
        data,
        epochs=args.epochs,
        validation_data=hvd.shard(validation_source, args.batch_size, "auto"),
        callbacks=[
            hvd.callbacks.TensorBoardStats(args.logs, update_freq=args.log_every),
            keras.callbacks.LambdaCallback(on_epoch_end=save_checkpoint),
            hvd.callbacks.BackupAndRestore(args.backup),
        ],
        verbose=2,
    )

    # An application needs only the weights, and loads them without an optimizer.
    backbone = keras_hub.models.GPT2Backbone.from_config(model.backbone.get_config())
    tuned_model = keras_hub.models.GPT2CausalLM(backbone, model.preprocessor)
    hvd.restore_checkpoint(args.output, tuned_model)
    logits = tuned_model.predict(hvd.shard(Paragraphs(PROMPTS), len(PROMPTS), 1), verbose=0)
    if hvd.rank() == 0:
        tokenizer = model.preprocessor.tokenizer
        for prompt, prompt_logits in zip(PROMPTS, logits):
            # The start token precedes the prompt, so this index is that of its last token.
            token_id = int(prompt_logits[len(tokenizer(prompt))].argmax())
            print(f"{prompt} ->{tokenizer.detokenize([token_id])}")


if __name__ == "__main__":
    main()
