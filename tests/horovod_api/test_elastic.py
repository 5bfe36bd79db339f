"""Tests of jobs that are preempted, lose ranks, and resume on another number of ranks."""

import itertools
import logging
import re
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from jobs import JOB_ENVIRONMENT
from launcher_helpers import LAUNCHER, TIMEOUT, start_process, wait_until
from sharded_runs import (
    assert_weights_close,
    fit_sharded_reference,
    make_compiled_model,
    make_model,
    make_problem,
    make_scheduled_adam,
    simulate_preemption_exit,
)
from tensorflow import keras

import hvd_accum as hvd
from hvd_accum.callbacks import backup_series
from hvd_accum.core import controller
from hvd_accum.horovod_api.elastic import store


@pytest.mark.slow
def test_job_matches_keras_reference_after_sigterm_sigkill_and_resizing(tmp_path):
    script = [sys.executable, Path(__file__).parents[1] / "scripts" / "train_through_failures.py"]
    with start_process([*LAUNCHER, "-np", 3, *script], JOB_ENVIRONMENT, cwd=tmp_path) as launcher:
        wait_until((tmp_path / "ready").exists, 2 * TIMEOUT)
        launcher.terminate()
        time.sleep(1.5)  # longer than mpirun's delay between SIGTERM and SIGKILL
        (tmp_path / "sent").touch()
        errors = launcher.communicate(timeout=TIMEOUT)[1].decode()
    assert launcher.returncode == 143, errors
    assert errors.count("N=3 and K=2: 12 examples per update, on the CPUs of 1 host") == 1
    assert "never applied" not in errors and "Ending the job" not in errors

    (tmp_path / "listing").write_text("localhost:2")
    flags = ["-np", 2, "--host-discovery-script", "cat listing"]
    with start_process([*LAUNCHER, *flags, *script], JOB_ENVIRONMENT, cwd=tmp_path) as launcher:
        output, errors = (text.decode() for text in launcher.communicate(timeout=4 * TIMEOUT))
    assert launcher.returncode == 0, errors
    first, second = re.findall(r"Resuming .*", errors)
    assert first == (
        "Resuming from backup at epoch 1, after batch 15, with 5 updates done (saved on 3 ranks, "
        "now 2). The batch size is unchanged: 12 examples."
    )
    assert "epoch 2" in second and "on 2 ranks, now 4" in second
    assert re.findall(r"\[\d\] Epoch 3/3", output) == ["[0] Epoch 3/3"]
    weights, losses = fit_sharded_reference(100, 12, 3, seed=5)
    for rank in range(4):
        saved = dict(np.load(tmp_path / f"rank-{rank}.npz"))
        np.testing.assert_allclose(saved.pop("losses"), losses, 1e-4)
        assert_weights_close(saved.values(), weights)
    assert not (tmp_path / "backup").exists()


def make_preemption_hook(call_number):
    """Return a function that raises SIGTERM on rank 1 in its call number `call_number`."""
    call_numbers = itertools.count(1)

    def send_sigterm_once(*_, **__):
        if next(call_numbers) == call_number and hvd.rank() == 1:
            signal.raise_signal(signal.SIGTERM)

    return send_sigterm_once


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_test_batch_end", "on_epoch_end"])
def test_sigterm_on_one_rank_saves_all_ranks_without_losing_updates(hook, shared_path, caplog):
    x, y = make_problem(32)
    local_data = tf.data.Dataset.from_tensor_slices((x, y)).shard(2, hvd.rank()).batch(2)

    def fit_model(interrupt):
        model, callback = make_model(), keras.callbacks.Callback()
        model.compile(hvd.DistributedOptimizer(make_scheduled_adam(), 2), "mse", run_eagerly=True)
        setattr(callback, hook, interrupt)
        hvd_callbacks = [
            hvd.callbacks.AccumulationCallback(),
            hvd.callbacks.BackupAndRestore(shared_path),
        ]
        validation = local_data.take(2 + 2 * hvd.rank())
        with simulate_preemption_exit():
            model.fit(
                local_data,
                epochs=2,
                validation_data=validation,
                callbacks=[*hvd_callbacks, callback],
                verbose=0,
            )
        return model

    handler = signal.getsignal(signal.SIGTERM)
    updates = fit_model(make_preemption_hook(1 if hook == "on_epoch_end" else 3)).optimizer.stats()[
        "updates"
    ]
    assert updates == (2 if hook == "on_train_batch_end" else 4)
    assert signal.getsignal(signal.SIGTERM) is handler
    logging.getLogger("hvd_accum").addHandler(caplog.handler)
    try:
        model = fit_model(lambda *_, **__: None)
    finally:
        logging.getLogger("hvd_accum").removeHandler(caplog.handler)
    weights, losses = fit_sharded_reference(32, 8, 2)
    assert_weights_close(model.get_weights(), weights)
    np.testing.assert_allclose(model.history.history["loss"], losses, 1e-4)
    expected_message = (
        f"{updates} updates done (saved on 2 ranks). The batch size is unchanged: 8 examples."
    )
    assert (expected_message in caplog.text) == (hvd.rank() == 0)


@pytest.mark.ranks(2)
def test_barrier_blocks_in_eager_and_graph_mode(shared_path):
    for name, barrier in {"eager": hvd.barrier, "graph": tf.function(hvd.barrier)}.items():
        if hvd.rank():
            time.sleep(0.2)
            (shared_path / name).touch()
        barrier()
        assert (shared_path / name).exists()


@pytest.fixture
def run_with_restart(shared_path, monkeypatch):
    """Return a function that runs a script until it is preempted, then reruns it to the end."""
    monkeypatch.setenv("HVD_ACCUM_ELASTIC_DIR", str(shared_path / "state"))

    def run_script_with_restart(script, stop_step):
        results = []
        for interrupt in (make_preemption_hook(stop_step), lambda *_, **__: None):
            monkeypatch.setattr(store, "_serial_numbers", itertools.count())
            with simulate_preemption_exit():
                results.append(script(interrupt))
        (result,) = results
        return result

    return run_script_with_restart


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("sharded", "stop_step"), [(True, 9), (False, 1), (False, 11)])
@pytest.mark.slow
def test_elastic_keras_callbacks_resume_at_saved_position(run_with_restart, sharded, stop_step):
    resets = []

    def run_script(interrupt):
        data = hvd.shard(make_problem(32), 8, 2, shuffle=sharded)
        model = make_compiled_model(data, run_eagerly=True)
        if not sharded:
            data = (
                tf.data.Dataset.from_tensor_slices(make_problem(32)).shard(2, hvd.rank()).batch(2)
            )
            model.compile(
                hvd.DistributedOptimizer(make_scheduled_adam(), 2), "mse", run_eagerly=True
            )
        state = hvd.elastic.KerasState(model, batch=0, epoch=0)
        state.register_reset_callbacks([lambda: resets.append((state.epoch, state.batch))])
        callbacks = [
            hvd.elastic.CommitStateCallback(state, batches_per_commit=1 if stop_step == 1 else 100),
            hvd.elastic.UpdateBatchStateCallback(state),
            hvd.elastic.UpdateEpochStateCallback(state),
            keras.callbacks.LambdaCallback(on_train_batch_end=interrupt),
        ]

        @hvd.elastic.run
        def train_model(state):
            model.fit(data, epochs=3 - state.epoch, callbacks=callbacks, verbose=0)
            return model

        return train_model(state)

    model = run_with_restart(run_script, stop_step)
    assert resets == [{9: (1, 1), 1: (0, 0), 11: (1, 3)}[stop_step]]
    assert_weights_close(
        model.get_weights(), fit_sharded_reference(32, 8, 3, 0 if sharded else None)[0]
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sharded", [True, False])
@pytest.mark.slow
def test_preemption_saves_elastic_state_during_validation(run_with_restart, sharded):
    validated_epochs = []

    def run_script(interrupt):
        local_data = (
            tf.data.Dataset.from_tensor_slices(make_problem(32)).shard(2, hvd.rank()).batch(2)
        )
        data, model = hvd.shard(make_problem(32), 8, 2) if sharded else local_data, make_model()
        model.compile(hvd.DistributedOptimizer(make_scheduled_adam(), 2), "mse", run_eagerly=True)
        state, validation_callback = (
            hvd.elastic.KerasState(model, batch=0, epoch=0),
            keras.callbacks.Callback(),
        )
        validated_epochs.append([])
        validation_callback.on_test_batch_begin = interrupt
        validation_callback.on_test_end = lambda logs: validated_epochs[-1].append(state.epoch)
        callbacks = [
            hvd.elastic.CommitStateCallback(state, batches_per_commit=100),
            hvd.elastic.UpdateBatchStateCallback(state),
            hvd.elastic.UpdateEpochStateCallback(state),
            validation_callback,
        ]
        options = {"validation_data": local_data.take(1 + 3 * hvd.rank()), "verbose": 0}

        @hvd.elastic.run
        def train_model(state):
            model.fit(data, epochs=2 - state.epoch, callbacks=callbacks, **options)
            return model

        return train_model(state)

    model = run_with_restart(run_script, 3)
    assert validated_epochs[1] == [0, 1]
    assert hvd.rank() == 0 or validated_epochs[0] == []
    assert_weights_close(model.get_weights(), fit_sharded_reference(32, 8, 2)[0])


@pytest.mark.ranks(2)
def test_tape_loop_resumes_with_unwrapped_optimizer(run_with_restart):
    x, y = (part[hvd.rank() :: 2].reshape(4, 4, -1) for part in make_problem(32))

    def run_script(interrupt):
        model, optimizer = make_model(seed=hvd.rank()), make_scheduled_adam()

        @hvd.elastic.run
        def train_model(state):
            for state.batch in range(state.batch, 4):  # noqa: B020
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(tf.square(model(x[state.batch]) - y[state.batch]))
                gradients = hvd.DistributedGradientTape(tape).gradient(
                    loss, model.trainable_weights
                )
                optimizer.apply_gradients(zip(gradients, model.trainable_weights))
                state.batch += 1
                state.seen.append(state.batch)
                interrupt()
                state.commit()
            return model, state.seen

        return train_model(hvd.elastic.TensorFlowKerasState(model, optimizer, batch=0, seen=[]))

    model, seen = run_with_restart(run_script, 2)
    assert seen == [1, 2, 3, 4]
    assert_weights_close(model.get_weights(), fit_sharded_reference(32, 8, 1)[0])


@pytest.mark.ranks(2)
def test_state_subclass_resumes_in_session(run_with_restart):
    class StepCountState(hvd.elastic.TensorFlowState):
        steps = 0

        def save(self):
            super().save()
            self.saved_steps = self.steps

        def restore(self):
            super().restore()
            self.steps = self.saved_steps

    def run_script(interrupt):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            total = tf.Variable(100.0 * hvd.rank() + 1)
            step = total.assign_add(hvd.allreduce(tf.constant(hvd.rank() + 1.0), op=hvd.Sum))
            session.run(total.initializer)

            @hvd.elastic.run
            def train_model(state):
                while state.steps < 5:
                    session.run(step)
                    state.steps += 1
                    interrupt()
                    state.commit()
                return session.run(total)

            return train_model(StepCountState(session=session))

    assert run_with_restart(run_script, 3) == 16


@pytest.mark.ranks(2)
def test_restore_reverts_to_mid_window_commit(shared_path, monkeypatch):
    monkeypatch.setenv("HVD_ACCUM_ELASTIC_DIR", str(shared_path))
    model = make_model()
    model.compile(hvd.DistributedOptimizer(make_scheduled_adam(), 2), "mse", run_eagerly=True)
    x, y = (part[hvd.rank() :: 2] for part in make_problem(8))
    model.train_on_batch(x[:2], y[:2])
    state = hvd.elastic.KerasState(model, note="before")
    state.commit()
    model.train_on_batch(x[2:] * 9, y[2:])
    state.note = "after"
    state.restore()
    model.train_on_batch(x[2:], y[2:])
    assert state.note == "before"
    assert_weights_close(model.get_weights(), fit_sharded_reference(8, 8, 1)[0])

    @hvd.elastic.run
    def commit_repeatedly(state):
        save_directories = set()
        for _ in range(20):
            state.commit()
            save_directories |= set(shared_path.glob("*/*/save-*"))
        return save_directories

    assert 1 <= len(commit_repeatedly(state)) < 10
    assign_unpicklable_value = hvd.elastic.run(lambda state: setattr(state, "note", lambda: None))
    with pytest.raises(TypeError, match="note cannot be pickled"):
        assign_unpicklable_value(state)


@pytest.mark.ranks(1)
def test_one_slow_write_does_not_postpone_next_write(tmp_path, monkeypatch):
    monkeypatch.setenv("HVD_ACCUM_ELASTIC_DIR", str(tmp_path))
    times = iter([0, 1, 50, 350, 351])  # a write of 1 s, one of 300 s, and a check
    monkeypatch.setattr(store, "time", SimpleNamespace(monotonic=lambda: next(times)))
    state_store = store.StateStore((), ())
    for _ in range(2):
        state_store.write_values({})
    assert state_store.is_write_due


@pytest.mark.ranks(2)
def test_tensorflow_state_saves_pending_micro_steps(run_with_restart, monkeypatch):
    def run_script(interrupt):
        monkeypatch.setattr(controller, "_serial_numbers", itertools.count(-9))
        weight = tf.Variable(tf.zeros(8))
        optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(4.0), 4)

        @hvd.elastic.run
        def train_model(state):
            while state.batch < 8:
                optimizer.apply_gradients([(-tf.one_hot(state.batch, 8), weight)])
                state.batch += 1
                interrupt()
                state.commit()
            return weight.numpy().tolist()

        return train_model(hvd.elastic.TensorFlowState([weight], batch=0))

    assert run_with_restart(run_script, 6) == [1] * 8


@pytest.mark.ranks(2)
def test_keras_state_restores_callbacks_and_logs_and_ignores_initial_batch(run_with_restart):
    def run_script(interrupt):
        x, y = (part[hvd.rank() :: 2] for part in make_problem(16))
        model, losses = make_model(), []
        model.compile(hvd.DistributedOptimizer(make_scheduled_adam(), 2), "mse", run_eagerly=True)
        callbacks = [
            hvd.callbacks.AccumulationCallback(),
            keras.callbacks.LambdaCallback(
                on_batch_end=lambda _, logs: losses.append(logs["loss"])
            ),
            keras.callbacks.LambdaCallback(on_batch_end=interrupt),
        ]

        @hvd.elastic.run
        def train_model(state):
            kinds = "CommitState", "UpdateBatchState", "UpdateEpochState"
            elastic_callbacks = [getattr(hvd.elastic, f"{kind}Callback")(state) for kind in kinds]
            options = {"initial_epoch": state.epoch, "shuffle": False, "verbose": 0}
            return model.fit(x, y, 2, epochs=2, callbacks=callbacks + elastic_callbacks, **options)

        return train_model(hvd.elastic.KerasState(model, batch=100, epoch=0))

    history, (weights, losses) = run_with_restart(run_script, 7), fit_sharded_reference(16, 8, 2)
    assert_weights_close(history.model.get_weights(), weights)
    np.testing.assert_allclose(history.history["loss"], losses, 1e-4)


@pytest.mark.ranks(1)
def test_state_directory_is_private_and_reused_after_script_edit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])

    def run_script(source):
        (tmp_path / "train.py").write_text(source)
        monkeypatch.setattr(store, "_serial_numbers", itertools.count())
        advance = hvd.elastic.run(lambda state: setattr(state, "step", state.step + 1))
        advance(state := hvd.elastic.ObjectState(step=0))
        return state.step

    assert [run_script("# first"), run_script("# second")] == [1, 2]
    (directory,) = (tmp_path / "elastic-state").iterdir()
    assert directory.stat().st_mode & 0o777 == 0o700
    directory.chmod(0o777)
    with pytest.raises(hvd.CheckpointError, match="any user can write it"):
        run_script("# second")
    monkeypatch.setenv("HVD_ACCUM_LAUNCH_ID", "another launch")
    assert run_script("# third") == 1


@pytest.mark.ranks(2)
def test_fit_saves_on_sigterm_inside_long_window(shared_path):
    def fit_model(interrupt):
        data = hvd.shard(make_problem(48), 48, 1)
        model = make_compiled_model(data, run_eagerly=True)
        callbacks = [keras.callbacks.LambdaCallback(on_batch_begin=interrupt)]
        with simulate_preemption_exit():
            model.fit(data, callbacks=[*callbacks, hvd.callbacks.BackupAndRestore(shared_path)])
        return model

    optimizer = fit_model(make_preemption_hook(5)).optimizer
    assert 5 <= int(optimizer.num_accumulated) <= 16 and (shared_path / "hvd_accum.json").exists()
    optimizer.flush()
    assert_weights_close(
        fit_model(lambda *_, **__: None).get_weights(), fit_sharded_reference(48, 48, 1)[0]
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("restarts_process", [True, False])
@pytest.mark.slow
def test_each_fit_call_resumes_matching_backup(restarts_process, shared_path):
    def run_script(failing_phase):
        model, trained = make_model(), []
        for phase, example_count in enumerate((8, 12)):
            data = hvd.shard(make_problem(example_count), 4, 2)
            sgd = keras.optimizers.SGD(0.1)
            optimizer = hvd.DistributedOptimizer(sgd, data.aggregation_frequency)
            model.compile(optimizer, "mse", run_eagerly=True)

            def begin_epoch(epoch, logs, phase=phase):
                if (phase, epoch) == (failing_phase, 1):
                    raise InterruptedError
                trained.append((phase, epoch))

            callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=begin_epoch)]
            backup = hvd.callbacks.BackupAndRestore(shared_path)
            model.fit(data, epochs=2, callbacks=[*callbacks, backup], verbose=0)
        return model.get_weights(), trained

    with pytest.raises(InterruptedError):
        run_script(failing_phase=1)
    if restarts_process:
        backup_series.get_series.cache_clear()
    weights, trained = run_script(failing_phase=None)
    assert trained == [(1, 1)]
    expected, trained = run_script(failing_phase=None)  # finished calls are not matched again
    assert len(trained) == 4
    assert_weights_close(weights, expected)


@pytest.mark.ranks(2)
def test_summed_loss_keeps_scale_when_fit_resumes_after_last_batch(shared_path):
    def fit_model(failing_batch):
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((6,)), layer])
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), 2)
        model.compile(optimizer, keras.losses.MeanAbsoluteError(reduction="sum"), run_eagerly=True)
        callbacks = [
            hvd.callbacks.AccumulationCallback(),
            hvd.callbacks.BackupAndRestore(shared_path, save_freq=3),
            keras.callbacks.LambdaCallback(on_batch_end=lambda b, logs: 1 / (b - failing_batch)),
        ]
        x = np.eye(6)[hvd.rank() :: 2]
        model.fit(x, np.full((3, 1), 9), batch_size=1, callbacks=callbacks, verbose=0)
        return model.get_weights()[0].ravel().tolist()

    with pytest.raises(ZeroDivisionError):
        fit_model(failing_batch=2)
    assert fit_model(failing_batch=-1) == [1] * 6


@pytest.mark.ranks(2)
def test_larger_job_resumes_at_same_epoch_fraction():
    model, (x, y) = make_model(), make_problem(20)
    model.compile(hvd.DistributedOptimizer(make_scheduled_adam(), 1), "mse", run_eagerly=True)
    state = hvd.elastic.ObjectState(batch=0)
    callback = hvd.elastic.UpdateBatchStateCallback(state)
    state.batch, state._is_in_epoch, state._epoch_layout = 11, True, (1, 20)  # from a 1-rank job
    model.fit(x[hvd.rank() :: 2], y[hvd.rank() :: 2], 1, callbacks=[callback], verbose=0)
    assert model.optimizer.stats()["updates"] == 4
