"""A test of `examples/fine_tune.py` on the real model, through a preemption and a resize."""

import os
import re
import runpy
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from jobs import JOB_ENVIRONMENT, JOB_TIMEOUT_SECONDS, launch_job, make_launcher_command
from s3_server import needs_s3_server, run_s3_server
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hvd_accum as hvd

pytest.importorskip("keras_hub")
pytestmark = [pytest.mark.slow, needs_s3_server]

SCRIPT = Path(__file__).parents[2] / "examples" / "fine_tune.py"
NOUNS = ["list", "set", "tuple", "dict", "str", "int", "float", "bool", "slice", "type", "range"]
#: Nine paragraphs are for training, so a pass has two updates and drops one paragraph.
PARAGRAPHS = [
    f"Rule {index} says that a function returns a {noun} to its caller" + ", always" * (index % 3)
    for index, noun in enumerate(NOUNS)
]
BATCH_SIZE, SEQUENCE_LENGTH, EPOCHS, UPDATES_PER_EPOCH = 4, 16, 2, 3
#: Training only the last block makes a save a third as large, and the update faster to compile.
FROZEN_BLOCK_COUNT = 5


def preempt_at_first_update(command, environment, output_path):
    """Run `command` on one rank, send SIGTERM during its first update, and return its status."""
    deadline = time.monotonic() + JOB_TIMEOUT_SECONDS
    with (
        output_path.open("w") as output,
        subprocess.Popen(
            [*make_launcher_command(1, "--grace-seconds", "120"), *command],
            env=os.environ | JOB_ENVIRONMENT | environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        ) as job,
    ):
        while job.poll() is None and time.monotonic() < deadline:
            if "Training with N=1" in output_path.read_text():
                break
            time.sleep(0.1)
        job.terminate()  # the launcher kills the rank after the grace period
    return job.returncode


def list_batches(source):
    """Return the paragraphs of each update, from the shuffled order of successive passes."""
    hvd.init()
    passes = hvd.shard(np.arange(len(source)), BATCH_SIZE, None, shuffle=True, drop_remainder=True)
    batches = [[source[i] for i in batch.numpy()] for _ in range(3) for batch in passes]
    hvd.shutdown()
    assert len(batches) == EPOCHS * UPDATES_PER_EPOCH
    return batches


def train_reference(model, batches):
    """Train with plain Keras on whole batches, and return the loss of each update."""
    schedule = tf.keras.optimizers.schedules.CosineDecay(1e-4, len(batches))
    model.compile(tf.keras.optimizers.AdamW(schedule, global_clipnorm=1.0))
    losses = []
    for batch in batches:
        model.reset_metrics()
        losses.append(float(model.train_on_batch(batch, return_dict=True)["loss"]))
    return losses


def compute_distance(first_weights, second_weights):
    pairs = zip(first_weights, second_weights, strict=True)
    return np.sqrt(sum(np.square(first - second).sum(dtype=float) for first, second in pairs))


def test_fine_tuning_resumes_from_bucket_on_more_ranks_and_matches_keras(tmp_path):
    (text_path := tmp_path / "text.txt").write_text("\n\n".join(PARAGRAPHS))
    example = runpy.run_path(str(SCRIPT))
    train_source, validation_source = example["load_paragraphs"](text_path)
    batches = list_batches(train_source)
    with run_s3_server() as server, ThreadPoolExecutor() as executor:
        options = {
            "text": text_path,
            "backup": f"{server.url}/run",
            "output": tmp_path / "checkpoints",
            "logs": tmp_path / "logs",
            "batch-size": BATCH_SIZE,
            "sequence-length": SEQUENCE_LENGTH,
            "epochs": EPOCHS,
            "updates-per-epoch": UPDATES_PER_EPOCH,
            "log-every": 1,
            "dropout": 0,
            "freeze": FROZEN_BLOCK_COUNT,
        }
        command = [sys.executable, SCRIPT, *(f"--{key}={value}" for key, value in options.items())]
        output_path = tmp_path / "first_job.txt"
        status = executor.submit(preempt_at_first_update, command, server.environment, output_path)

        model = example["load_model"](SEQUENCE_LENGTH, 0.0, FROZEN_BLOCK_COUNT)
        initial_weights = model.get_weights()
        expected_losses = train_reference(model, batches)

        assert status.result() == 143, output_path.read_text()
        assert server.list_keys("run/")
        job = launch_job(2, command, server.environment)
        assert job.status == 0, job.output
    assert re.search(r"Resuming .*epoch 1, after .*\(saved on 1 rank, now 2\)", job.output)

    run = EventAccumulator(str(tmp_path / "logs" / "rank0")).Reload()
    events = run.Tensors("hvd_accum/loss")
    assert [event.step for event in events] == list(range(1, len(batches) + 1))
    losses = [float(tf.make_ndarray(event.tensor_proto)) for event in events]
    assert losses == pytest.approx(expected_losses, rel=1e-4)

    inputs, labels, mask = model.preprocessor(list(validation_source))
    validation_loss = float(model.compute_loss(inputs, labels, model(inputs), mask))
    logged_loss = float(re.findall(r"val_loss: ([\d.]+)", job.output)[-1])
    assert logged_loss == pytest.approx(validation_loss, abs=1e-3)

    tokenizer, prompts = model.preprocessor.tokenizer, example["PROMPTS"]
    for prompt, logits in zip(prompts, model(model.preprocessor(prompts)[0]).numpy(), strict=True):
        next_token = tokenizer.detokenize([int(logits[len(tokenizer(prompt))].argmax())])
        assert f"{prompt} ->{next_token}\n" in job.output

    expected_weights = model.get_weights()
    hvd.restore_checkpoint(tmp_path / "checkpoints", model)
    error = compute_distance(model.get_weights(), expected_weights)
    change = compute_distance(initial_weights, expected_weights)
    assert error < 1e-3 * change
