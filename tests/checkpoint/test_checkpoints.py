"""Saving and resuming at any micro-step, at any job size, and after storage failures."""

import hashlib
import json
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from checkpoint_helpers import (
    VERSION_1_DIRECTORY,
    Interrupted,
    get_tf_variables,
    train_weighted_steps,
    use_single_rank_process_set,
)
from models import make_dataset, make_examples, make_regressor
from oracle import (
    DEFAULT_FAMILY,
    KERAS_FAMILIES,
    KERAS_VERSIONS,
    Net,
    assert_identical,
    assert_matches_reference,
    get_keras,
    get_slot_values,
    get_values,
    make_adam,
    make_global_batch,
    make_momentum,
    train_reference,
)
from sharded_runs import run_success_callbacks

import hvd_accum as hvd
import hvd_accum.tensorflow as horovod
from hvd_accum.callbacks import AccumulationCallback, BackupAndRestore


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "compression"),
    [*((f, "none") for f in [*KERAS_FAMILIES, "v1"]), (DEFAULT_FAMILY, "int8")],
)
def test_resume_at_every_offset_matches_uninterrupted_run(family, compression, shared_path):
    def build_state(seed):
        codec = getattr(hvd.Compression, compression)
        net, optimizer = (
            Net(family, seed),
            hvd.DistributedOptimizer(make_adam(family), 3, compression=codec),
        )
        optimizer.build(net.variables)
        return net, optimizer

    net, optimizer = build_state(0)
    assert hvd.restore_checkpoint(shared_path / "0", get_tf_variables(net), optimizer) == 0
    for step in range(9):
        hvd.save_checkpoint(shared_path / str(step), get_tf_variables(net), optimizer)
        train_weighted_steps(net, optimizer, [step])
    for offset in (0, 3, 4, 5):
        resumed, resumed_optimizer = build_state(1)
        start = hvd.restore_checkpoint(
            shared_path / str(offset), get_tf_variables(resumed), resumed_optimizer
        )
        assert (start, int(resumed_optimizer.num_accumulated)) == (offset, offset % 3)
        train_weighted_steps(resumed, resumed_optimizer, range(start, 9))
        assert_identical(
            resumed.variables + get_slot_values(resumed_optimizer),
            net.variables + get_slot_values(optimizer),
        )
        assert resumed_optimizer.stats()["updates"] == 3


@pytest.mark.ranks(2)
def test_checkpoint_needs_no_shared_file_system(tmp_path):
    net, optimizer = Net(), hvd.DistributedOptimizer(make_adam(), 2)
    train_weighted_steps(net, optimizer, [0])
    hvd.save_checkpoint(tmp_path / "local", get_tf_variables(net), optimizer)
    assert (tmp_path / "local").exists() == (hvd.rank() == 0)
    resumed, resumed_optimizer = Net(seed=1), hvd.DistributedOptimizer(make_adam(), 2)
    resumed_optimizer.build(resumed.variables)
    hvd.restore_checkpoint(tmp_path / "local", get_tf_variables(resumed), resumed_optimizer)
    train_weighted_steps(net, optimizer, [1])
    train_weighted_steps(resumed, resumed_optimizer, [1])
    assert_identical(resumed.variables, net.variables)


@pytest.mark.ranks(1, 2, 3)
def test_version_1_checkpoint_restores_at_any_size():
    """Two ranks saved it after four micro-steps of `train_weighted_steps`, with K=3."""
    net, optimizer = Net("v1", seed=1), hvd.DistributedOptimizer(make_momentum("v1"), 3)
    assert hvd.restore_checkpoint(VERSION_1_DIRECTORY, net.variables, optimizer) == 4
    train_weighted_steps(net, optimizer, [4, 5])

    def make_window(steps, ranks):
        return make_global_batch(steps, lambda rank, step: 2 + step % 3, range(ranks))

    second_window = tuple(
        map(np.concatenate, zip(make_window([3], 2), make_window([4, 5], hvd.size())))
    )
    expected = train_reference(
        Net("v1"), make_momentum("v1"), [make_window([0, 1, 2], 2), second_window]
    )
    assert_matches_reference(net.variables, expected.variables)
    stored = b"".join(path.read_bytes() for path in sorted(VERSION_1_DIRECTORY.rglob("*.*")))
    assert hashlib.sha256(stored).hexdigest().startswith("84c2783692555645")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", KERAS_FAMILIES)
def test_variables_match_by_name_across_runs_and_ranks(family, shared_path):
    variable_class = get_keras(family).Variable if family == "keras3" else tf.Variable

    def build_state(order):
        by_name = {
            name: variable_class(np.full(2, ord(name) / 99, "float32"), name=name) for name in order
        }
        return [by_name[name] for name in "abc"], list(by_name.values())

    def run_step(weights, optimizers, step):
        for optimizer, trained in zip(optimizers, (weights[:2], weights[2:])):
            factor = 1.0 + step + hvd.rank()
            optimizer.apply_gradients([(tf.square(w) * factor, w) for w in trained])

    weights, _ = build_state("abc")
    optimizers = [hvd.DistributedOptimizer(make_adam(family), 2) for _ in range(2)]
    for step in range(3):
        run_step(weights, optimizers, step)
    hvd.save_checkpoint(shared_path, weights[::-1] if hvd.rank() else weights, optimizers)
    run_step(weights, optimizers, 3)

    resumed, reordered = build_state("cba")
    optimizers = [hvd.DistributedOptimizer(make_adam(family), 2) for _ in range(2)]
    optimizers[0].build(resumed[1::-1])
    hvd.restore_checkpoint(shared_path, reordered, optimizers)
    run_step(resumed, optimizers, 3)
    assert_identical(resumed, weights)
    with pytest.raises(hvd.CheckpointError, match="weight/d#0 is only in this run"):
        hvd.restore_checkpoint(
            shared_path, [*reordered, variable_class([1.0], name="d")], optimizers
        )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", ["Average", "Sum"])
def test_summed_window_keeps_scale_after_resize(op, shared_path):
    def run_two_steps(process_set, directory):
        weight = tf.Variable([0.0])
        optimizer = hvd.DistributedOptimizer(
            tf.compat.v1.train.GradientDescentOptimizer(1.0),
            backward_passes_per_step=4,
            op=getattr(horovod, op),
            process_set=process_set,
        )
        hvd.restore_checkpoint(directory, weight, optimizer)
        for _ in range(2):
            optimizer.apply_gradients([(tf.fill([1], 1.0 + 2 * hvd.rank()), weight)])
        return weight, optimizer

    hvd.save_checkpoint(shared_path, *run_two_steps(None, shared_path))
    with use_single_rank_process_set() as process_set:
        weight, _ = run_two_steps(process_set, shared_path)
    assert -float(weight[0]) == {"Average": 4, "Sum": 8}[op] + 2 + 4 * hvd.rank()


@pytest.mark.ranks(2)
def test_local_variables_restore_per_rank_and_reject_resize(shared_path):
    def build_state(seed, process_set=None):
        net = Net(seed=seed)
        optimizer = hvd.DistributedOptimizer(make_adam(), 2, process_set=process_set)
        optimizer.register_local_var(net.variables[-1])
        return net, optimizer

    net, optimizer = build_state(0)
    train_weighted_steps(net, optimizer, range(3))
    hvd.save_checkpoint(shared_path, net.variables, optimizer)
    resumed, resumed_optimizer = build_state(1)
    hvd.restore_checkpoint(shared_path, resumed.variables, resumed_optimizer)
    train_weighted_steps(net, optimizer, [3])
    train_weighted_steps(resumed, resumed_optimizer, [3])
    assert_identical(resumed.variables, net.variables)
    with use_single_rank_process_set() as process_set:
        net, optimizer = build_state(1, process_set)
        with pytest.raises(hvd.CheckpointError, match="Resume it on 2 ranks"):
            hvd.restore_checkpoint(shared_path, net.variables, optimizer)


@pytest.mark.ranks(1)
def test_save_deletes_incomplete_saves_before_writing(tmp_path):
    weight, optimizer = tf.Variable([1.0]), hvd.DistributedOptimizer(make_momentum("v1"), 2)
    hvd.save_checkpoint(tmp_path, weight, optimizer)
    (committed,) = tmp_path.glob("save-*")
    incomplete = shutil.copytree(committed, tmp_path / f"save-{'0' * 32}")
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8, hard))  # simulates a full disk
    try:
        with pytest.raises(hvd.CheckpointError, match="could not be accessed"):
            hvd.save_checkpoint(tmp_path, weight, optimizer)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert committed.exists()
    assert not incomplete.exists()


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def set_future_version(path):
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 3}))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("file", "corrupt_file", "message"),
    [
        ("hvd_accum.json", truncate_file, "truncated"),
        ("hvd_accum.json", lambda path: path.write_text("[1]"), "unsupported format"),
        ("hvd_accum.json", lambda path: path.rename(path.with_name("checkpoint")), "missing"),
        ("hvd_accum.json", set_future_version, "version 3"),
        ("*/rank-0.data*", truncate_file, "truncated"),
        ("*/rank-1.data*", flip_bit, "corrupt"),
        ("*/rank-1.index", truncate_file, "truncated"),
        ("*/rank-1.index", Path.unlink, "truncated"),
    ],
)
def test_restore_rejects_corrupt_checkpoint_without_loading(
    file, corrupt_file, message, shared_path
):
    if hvd.rank() == 0:
        shutil.copytree(VERSION_1_DIRECTORY, shared_path / "copy")
        corrupt_file(next((shared_path / "copy").glob(file)))
    net = Net("v1", seed=1)
    with pytest.raises(hvd.CheckpointError, match=message):
        hvd.restore_checkpoint(
            shared_path / "copy", net.variables, hvd.DistributedOptimizer(make_momentum("v1"), 3)
        )
    assert_identical(net.variables, Net("v1", seed=1).variables)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mismatch", ["optimizer", "count", "shape"])
def test_restore_rejects_checkpoint_of_different_model(mismatch):
    weights = Net("v1", seed=1).variables
    weights = {"optimizer": weights, "count": weights[:3], "shape": weights[::-1]}[mismatch]
    initial_values = get_values(weights)
    optimizer = hvd.DistributedOptimizer(
        (make_adam if mismatch == "optimizer" else make_momentum)("v1"), 3
    )
    with pytest.raises(hvd.CheckpointError, match="another model or optimizer"):
        hvd.restore_checkpoint(VERSION_1_DIRECTORY, weights, optimizer)
    assert_identical(weights, initial_values)


@pytest.mark.ranks(2)
def test_unwritable_directory_raises_on_every_rank(shared_path):
    (shared_path / "file").touch()
    with pytest.raises(hvd.CheckpointError, match="could not be accessed"):
        hvd.save_checkpoint(
            shared_path / "file" / "c",
            get_tf_variables(Net()),
            hvd.DistributedOptimizer(make_momentum("v1"), 2),
        )


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "save_freq", "repeats", "steps_per_execution"),
    [
        *((family, 3, False, 1) for family in KERAS_VERSIONS),
        *((family, "epoch", True, 1) for family in KERAS_VERSIONS),
        (DEFAULT_FAMILY, 2, True, 2),
    ],
)
@pytest.mark.slow
def test_backup_and_restore_resumes_fit(
    family, save_freq, repeats, steps_per_execution, shared_path
):
    """BatchNorm statistics and dropout seeds are rank-local, and must be restored too."""
    keras = get_keras(family)
    data = make_dataset([make_examples(hvd.rank(), step) for step in range(7)])
    arguments = {"x": data.repeat(), "steps_per_epoch": 6} if repeats else {"x": data}

    def run_fit(seed, *callbacks, stop_at=None):
        keras.utils.set_random_seed(10 * seed + hvd.rank())
        model = make_regressor(family, seed, noisy=True)
        model.compile(
            hvd.DistributedOptimizer(make_adam(family), 4),
            "mse",
            steps_per_execution=steps_per_execution,
        )

        def interrupt_training(batch, logs):
            if stop_at and model.optimizer.stats()["micro_steps"] >= stop_at:
                raise Interrupted

        callbacks += (
            AccumulationCallback(),
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.05 / (1 + epoch)),
            keras.callbacks.LambdaCallback(on_batch_begin=interrupt_training),
        )
        history = model.fit(**arguments, epochs=3, callbacks=list(callbacks), verbose=0)
        return get_values(model.weights) + get_slot_values(model.optimizer), history.epoch

    (shared_path / "notes.txt").touch()
    with pytest.raises(Interrupted):
        run_fit(0, BackupAndRestore(shared_path, save_freq), stop_at=10)
    resumed, epochs = run_fit(1, BackupAndRestore(shared_path, save_freq))
    assert epochs == [0, 1, 2]
    assert_identical(resumed, run_fit(0)[0])
    run_success_callbacks()
    assert [path.name for path in shared_path.iterdir()] == ["notes.txt"]


@pytest.mark.ranks(2)
def test_backup_supports_uneven_shards(shared_path):
    model = make_regressor()
    model.compile(hvd.DistributedOptimizer(make_adam(), 2), "mse")
    data = make_dataset([make_examples(hvd.rank(), step) for step in range((3, 8)[hvd.rank()])])
    callbacks = [AccumulationCallback(), BackupAndRestore(shared_path, 2, delete_checkpoint=False)]
    model.fit(data, epochs=2, callbacks=callbacks, verbose=0)
    assert model.optimizer.stats()["updates"] == 8
    assert hvd.restore_checkpoint(shared_path, model, model.optimizer) == (6, 16)[hvd.rank()]


@pytest.mark.ranks(1)
def test_restore_recovers_aggregation_frequency_with_tf_module(tmp_path):
    def build_state():
        module = tf.Module()
        module.weights = Net("v1").variables
        return module, hvd.DistributedOptimizer(make_momentum("v1"), 2)

    module, optimizer = build_state()
    optimizer.aggregation_frequency = 5
    hvd.save_checkpoint(tmp_path, module, optimizer)
    module, optimizer = build_state()
    hvd.restore_checkpoint(tmp_path, module, optimizer)
    assert optimizer.aggregation_frequency == 5
