"""A checkpoint is never misread or discarded, and contains all of the optimizer's state."""

import copy
import os
import re
import subprocess
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow import keras

import hvd_accum as hvd
from hvd_accum.checkpoint import files, locks, saving
from hvd_accum.checkpoint.directory import LocalDirectory
from hvd_accum.checkpoint.index import find_index

needs_keras_3 = pytest.mark.skipif(not hasattr(keras, "ops"), reason="Keras 3's loss scaler")


def save_example(directory):
    weight = tf.Variable([1.0, 2.0], name="weight")
    optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(1.0), 2)
    for _ in range(2):
        optimizer.apply_gradients([(tf.ones(2), weight)])
    hvd.save_checkpoint(directory, weight, optimizer)
    weight.assign([9.0, 9.0])
    return weight, optimizer


@pytest.mark.ranks(1)
def test_index_bit_flips_are_detected(tmp_path):
    save_example(tmp_path)
    path, expected = tmp_path / "hvd_accum.json", find_index(LocalDirectory(tmp_path))
    contents = path.read_bytes()
    for offset in range(len(contents)):
        flipped = bytes([contents[offset] ^ 1 << offset % 8])
        path.write_bytes(contents[:offset] + flipped + contents[offset + 1 :])
        try:
            assert find_index(LocalDirectory(tmp_path)) == expected
        except hvd.CheckpointError:
            continue


@pytest.mark.ranks(1)
@pytest.mark.parametrize("damage", ["missing", "unreadable"])
def test_unreadable_index_raises_and_preserves_save(damage, tmp_path):
    state = save_example(tmp_path)
    (path := tmp_path / "hvd_accum.json").rename(tmp_path / "copy")
    if damage == "unreadable":
        path.symlink_to(path.name)
    for access in hvd.restore_checkpoint, hvd.save_checkpoint:
        with pytest.raises(hvd.CheckpointError, match=r"hvd_accum\.json"):
            access(tmp_path, *state)
    (tmp_path / "copy").replace(path)
    assert hvd.restore_checkpoint(tmp_path, *state) == 2


@pytest.mark.ranks(1)
def test_restore_ignores_uncommitted_first_save(tmp_path):
    save_name = files.CheckpointWriter(LocalDirectory(tmp_path / "run")).save_name
    (tmp_path / "run" / save_name / "rank-0.index").touch()
    assert hvd.restore_checkpoint(tmp_path / "run", *save_example(tmp_path / "other")) == 0


@pytest.fixture
def lock_holder(tmp_path, monkeypatch):
    """A child process that holds the lock on `tmp_path` until its standard input is closed."""
    for name in "HVD_ACCUM_RESTARTS", "SLURM_RESTART_COUNT":
        monkeypatch.delenv(name, raising=False)
    script = (
        "import fcntl, sys; file = open(sys.argv[1], 'ab'); fcntl.lockf(file, fcntl.LOCK_EX); "
        "print('locked', flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-I", "-S", "-c", script, tmp_path / "hvd_accum.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"locked\n"
        yield process


@pytest.mark.ranks(1)
def test_first_start_fails_immediately_on_held_lock(lock_holder, tmp_path):
    start_time = time.monotonic()
    with pytest.raises(hvd.CheckpointError, match=re.escape(f"delete {tmp_path}/hvd_accum.lock")):
        save_example(tmp_path)
    assert time.monotonic() - start_time < locks._LOCK_TIMEOUT_SECONDS / 4


@pytest.mark.ranks(1)
def test_restarted_job_waits_for_held_lock(lock_holder, tmp_path, monkeypatch):
    monkeypatch.setenv("HVD_ACCUM_RESTARTS", "1")
    monkeypatch.setattr(locks, "POLL_INTERVAL_SECONDS", 0.01)
    try_lock_file, results = locks._try_lock_file, []

    def record_attempt(file):
        results.append(try_lock_file(file))
        if len(results) == 2:
            lock_holder.stdin.close()
        return results[-1]

    monkeypatch.setattr(locks, "_try_lock_file", record_attempt)
    state = save_example(tmp_path)
    assert results[:2] == [False, False] and results[-1]
    assert hvd.restore_checkpoint(tmp_path, *state) == 2


@pytest.mark.ranks(1)
def test_restarted_job_times_out_on_held_lock(lock_holder, tmp_path, monkeypatch):
    monkeypatch.setenv("HVD_ACCUM_RESTARTS", "1")
    monkeypatch.setattr(locks, "POLL_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(locks, "_LOCK_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(hvd.CheckpointError, match="Another running job"):
        save_example(tmp_path)


@pytest.mark.ranks(2)
def test_unexpected_error_keeps_its_type_and_raises_on_every_rank(tmp_path):
    optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(1.0), 2)
    expected_type = tf.errors.FailedPreconditionError if hvd.rank() else ZeroDivisionError
    with pytest.raises(expected_type, match="division by zero"):
        saving.run_on_first_rank(LocalDirectory(tmp_path), [optimizer], lambda: 1 / 0)


@pytest.mark.ranks(1)
def test_directory_is_literal_path_and_may_contain_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weight, optimizer = save_example("layers=[64,32]/*?")
    hvd.restore_checkpoint("layers=[64,32]/*?", weight, optimizer)
    assert weight.numpy().tolist() == [0, 1]
    assert hvd.restore_checkpoint(f"file://{tmp_path}/layers=[64,32]/*?", weight, optimizer) == 2
    (tmp_path / "best.keras").touch()
    assert hvd.restore_checkpoint(".", weight, optimizer) == 0
    tf.train.Checkpoint(weight=weight).save("other/model")
    with pytest.raises(hvd.CheckpointError, match="TensorFlow checkpoint"):
        hvd.restore_checkpoint("other", weight, optimizer)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("unknown://bucket/run", "Install fsspec and its driver for unknown://"),
        (Path("unknown://bucket/run"), "Pass it as a str"),
        ("simplecache::unknown://bucket/run", "without chained protocols"),
        ("unknown://user:top/secret@bucket/run", "must not contain a password"),
        ("unknown://bucket/run?token=secret", "must not contain a password"),
    ],
    ids=["driver", "pathlib", "chained", "password", "query"],
)
def test_unusable_url_is_rejected_without_its_credentials(url, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weight, optimizer = save_example("local")
    for access in (
        lambda: hvd.save_checkpoint(url, weight, optimizer),
        lambda: hvd.restore_checkpoint(url, weight, optimizer),
        lambda: hvd.restore_checkpoint(url, weight),
    ):
        with pytest.raises(hvd.CheckpointError, match=message) as error:
            access()
        assert "secret" not in "".join(traceback.format_exception(error.value))
    assert os.listdir() == ["local"]


@pytest.mark.ranks(1)
def test_local_directory_needs_no_fsspec(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    state = save_example(tmp_path)
    assert hvd.restore_checkpoint(tmp_path, *state) == 2
    with pytest.raises(hvd.CheckpointError, match="Install gcsfs on all hosts"):
        hvd.restore_checkpoint("gs://bucket/run", *state)


@pytest.mark.ranks(1)
def test_keys_do_not_depend_on_unrelated_keras_layer_classes(tmp_path):
    def save_model(directory):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="neck")])
        hvd.save_checkpoint(directory, model, hvd.DistributedOptimizer(keras.optimizers.SGD(), 2))
        keys = find_index(LocalDirectory(directory))["ranks"][0]["keys"]
        return [key for key in keys.values() if "#" in key]

    expected = save_model(tmp_path / "before")

    class Neck(keras.layers.Layer):
        pass

    assert save_model(tmp_path / "after") == expected and "neck" in expected[0]


@pytest.mark.ranks(1)
@needs_keras_3
def test_keras_nadam_resumes_exactly_under_a_loss_scaler(tmp_path):
    def build_state():
        scaler = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.Nadam(0.1), 4.0)
        return keras.Variable([1.0], name="weight"), hvd.DistributedOptimizer(scaler, 1)

    def run_training(weight, optimizer):
        optimizer.apply_gradients([(optimizer.scale_loss(weight * 1.0), weight)])
        return weight.numpy()

    run_training(*(saved := build_state()))
    hvd.save_checkpoint(tmp_path, *saved)
    hvd.restore_checkpoint(tmp_path, *(restored := build_state()))
    assert run_training(*restored) == run_training(*saved)


@pytest.mark.ranks(2)
@needs_keras_3
@pytest.mark.parametrize("compression", [hvd.Compression.low_rank(2), hvd.Compression.int8])
def test_residuals_are_invariant_to_overflows_and_loss_scale(compression):
    def run_training(growth_steps, overflow_step):
        weight = keras.Variable(np.zeros((32, 32), "float32"), name="weight")
        sgd = keras.optimizers.SGD(1.0)
        scaler = keras.mixed_precision.LossScaleOptimizer(sgd, 4.0, growth_steps)
        optimizer = hvd.DistributedOptimizer(scaler, 1, compression=compression)
        gradients = np.random.default_rng(hvd.rank()).normal(size=(5, 32, 32)).astype("float32")
        for step, gradient in enumerate(gradients):
            if step == overflow_step:
                optimizer.apply_gradients([(tf.fill((32, 32), np.inf), weight)])
            optimizer.apply_gradients([(optimizer.scale_loss(tf.constant(gradient)), weight)])
        return weight.numpy()

    np.testing.assert_allclose(run_training(2, 3), run_training(100, None), atol=1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [{}, {"shard_update": True}], ids=["replicated", "sharded"])
def test_restored_residual_is_applied_without_compression(options, shared_path):
    def run_training(gradient, **options):
        weight = tf.Variable(tf.zeros((32, 32)), name="weight")
        sgd = tf.compat.v1.train.GradientDescentOptimizer(1.0)
        optimizer = hvd.DistributedOptimizer(sgd, 1, **options)
        hvd.restore_checkpoint(shared_path, weight, optimizer)
        optimizer.apply_gradients([(tf.constant(gradient), weight)], weight=3)
        hvd.save_checkpoint(shared_path, weight, optimizer)
        return weight.numpy()

    gradients = np.random.default_rng(0).normal(size=(2, 2, 32, 32)).astype("float32")
    run_training(gradients[0, hvd.rank()], compression=hvd.Compression.low_rank(2))
    weight = run_training(gradients[1, hvd.rank()], **options)
    np.testing.assert_allclose(weight, -gradients.mean(1).sum(0), atol=1e-5)


@pytest.mark.ranks(1)
def test_copied_optimizer_keeps_current_aggregation_frequency():
    optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(1.0), 4)
    optimizer.aggregation_frequency = 8
    assert copy.deepcopy(optimizer).aggregation_frequency == 8
