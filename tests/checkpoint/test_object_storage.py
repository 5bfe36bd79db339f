"""Checkpoints in a bucket of a real S3 server."""

import contextlib
import itertools
import os
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from checkpoint_helpers import (
    VERSION_1_DIRECTORY,
    Counter,
    Interrupted,
    get_tf_variables,
    train_weighted_steps,
    use_single_rank_process_set,
)
from conftest import IS_INSIDE_JOB
from jobs import SCRIPTS, launch_job
from oracle import Net, assert_identical, make_adam, make_momentum
from s3_server import needs_s3_server, run_s3_server
from sharded_runs import (
    assert_weights_close,
    fit_sharded_reference,
    make_compiled_model,
    make_problem,
    run_success_callbacks,
)
from tensorflow import keras

import hvd_accum as hvd
from hvd_accum.checkpoint import files, lease, locks
from hvd_accum.checkpoint.remote import RemoteDirectory
from hvd_accum.horovod_api.elastic import store

pytestmark = needs_s3_server


@pytest.fixture(scope="module")
def server():
    """Run one server for all ranks. Only rank 0's object can stop and start it."""
    if not IS_INSIDE_JOB:
        yield None
        return
    with contextlib.ExitStack() as stack:
        server = None if hvd.rank() else stack.enter_context(run_s3_server())
        attributes = "url", "environment", "read_only_environment"
        view = server and SimpleNamespace(**{name: getattr(server, name) for name in attributes})
        view = hvd.broadcast_object(view)
        yield server or view
        hvd.barrier()


def set_credentials(monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    pytest.importorskip("s3fs").S3FileSystem.clear_instance_cache()


@pytest.fixture
def url(server, monkeypatch):
    """Yield an unused URL, whose name has glob characters, and make leases short."""
    if not IS_INSIDE_JOB:
        yield None
        return
    set_credentials(monkeypatch, server.environment)
    monkeypatch.setattr(lease, "_LEASE_SECONDS", 20)
    monkeypatch.setattr(lease, "_HEARTBEAT_INTERVAL_SECONDS", 0.2)
    monkeypatch.setattr(locks, "POLL_INTERVAL_SECONDS", 0.02)
    yield f"{server.url}/{hvd.broadcast_object(uuid.uuid4().hex)}/run [1]"
    release_leases()  # a heartbeat must not outlive the server's environment variables
    pytest.importorskip("s3fs").S3FileSystem.clear_instance_cache()


def release_leases():
    for each in list(lease._leases.values()):
        each.release()


def list_files(url):
    """Return the names of the objects below `url`, on all ranks, once all have called this."""
    hvd.barrier()
    return hvd.broadcast_object(RemoteDirectory(url)._list_files_recursively())


def count_saves(url):
    return len({name.partition("/")[0] for name in list_files(url) if "/" in name})


def fit_model(url, process_set=None, stop_epoch=None):
    def interrupt_training(epoch, logs):
        if epoch == stop_epoch:
            raise Interrupted

    data = hvd.shard(make_problem(16), 8, 2, shuffle=True, seed=5, process_set=process_set)
    model = make_compiled_model(data, process_set, run_eagerly=True)
    callbacks = [
        hvd.callbacks.BackupAndRestore(url),
        keras.callbacks.LambdaCallback(on_epoch_begin=interrupt_training),
    ]
    model.fit(data, epochs=2, callbacks=callbacks, verbose=0)
    return model


@pytest.mark.ranks(2)
def test_sharded_optimizer_resumes_older_save_in_mid_window(url):
    def build_state(seed):
        net, optimizer = Net(seed=seed), hvd.DistributedOptimizer(make_adam(), 2, shard_update=True)
        return net, (get_tf_variables(net), optimizer)

    net, state = build_state(0)
    assert hvd.restore_checkpoint(url, *state) == 0
    for steps in [0], [1, 2], [3, 4]:
        train_weighted_steps(net, state[1], steps)
        hvd.save_checkpoint(url, *state, max_to_keep=2)
    assert count_saves(url) == 2
    resumed, state = build_state(1)
    assert hvd.restore_checkpoint(url, *state, update=1) == 3
    train_weighted_steps(resumed, state[1], [3, 4])
    assert_identical(resumed.variables, net.variables)
    weights_only = Net(seed=2)
    assert hvd.restore_checkpoint(url, get_tf_variables(weights_only)) == 5
    assert_identical(weights_only.variables, net.variables)


@pytest.mark.ranks(2)
def test_fit_resumes_on_fewer_ranks_and_deletes_backup(url):
    with pytest.raises(Interrupted):
        fit_model(url, stop_epoch=1)
    with use_single_rank_process_set() as process_set:
        model = None if hvd.rank() else fit_model(url, process_set)
    assert count_saves(url) == 1
    run_success_callbacks()
    assert not list_files(url)
    if model:
        assert model.optimizer.stats()["micro_steps"] == 4 + 8
        assert_weights_close(model.get_weights(), fit_sharded_reference(16, 8, 2, seed=5)[0])


@pytest.mark.ranks(2)
def test_elastic_state_resumes_after_script_edit(url, tmp_path, monkeypatch):
    monkeypatch.setenv("HVD_ACCUM_ELASTIC_DIR", url)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])

    @hvd.elastic.run
    def increment_state(state):
        state.variables[0].assign_add(1.0)
        state.run_count += 1
        return state.run_count, float(state.variables[0])

    for restart_count, source in enumerate(["# first", "# first", "# edited"]):
        (tmp_path / "train.py").write_text(source)
        monkeypatch.setenv("HVD_ACCUM_RESTARTS", str(restart_count))
        monkeypatch.setattr(store, "_serial_numbers", itertools.count())
        state = hvd.elastic.TensorFlowState([tf.Variable(10.0)], run_count=0)
        assert increment_state(state) == (restart_count + 1, restart_count + 11)
    assert count_saves(url) == 1 and os.listdir() == ["train.py"]
    run_success_callbacks()
    assert not list_files(url)


@pytest.mark.ranks(2)
def test_checkpoint_opens_after_copy_between_disk_and_bucket(url, shared_path):
    def build_state():
        return Net("v1", seed=1).variables, hvd.DistributedOptimizer(make_momentum("v1"), 3)

    if hvd.rank() == 0:
        for path in VERSION_1_DIRECTORY.rglob("*.*"):
            name = str(path.relative_to(VERSION_1_DIRECTORY))
            RemoteDirectory(url).write_file(name, path.read_bytes())
    step_count = hvd.restore_checkpoint(VERSION_1_DIRECTORY, *(expected := build_state()))
    state = build_state()
    assert hvd.restore_checkpoint(url, *state) == step_count
    hvd.save_checkpoint(url, *state)
    names = list_files(url)
    for name in names if hvd.rank() == 0 else ():
        (shared_path / name).parent.mkdir(exist_ok=True)
        (shared_path / name).write_bytes(RemoteDirectory(url).read_file(name))
    state = build_state()
    assert hvd.restore_checkpoint(shared_path, *state) == step_count
    assert_identical(state[0], expected[0])
    hvd.save_checkpoint(shared_path, *Counter().run_micro_steps(2).state)
    assert hvd.restore_checkpoint(shared_path, *Counter().state) == 2


@pytest.mark.ranks(2)
def test_driver_missing_on_one_rank_raises_on_all_before_training(url, monkeypatch):
    if hvd.rank() == 1:
        monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(hvd.CheckpointError, match="Install s3fs on all hosts"):
        fit_model(url, stop_epoch=0)


@pytest.mark.ranks(2)
def test_unwritable_bucket_raises_before_training(url, server, monkeypatch, warnings_logged):
    hvd.save_checkpoint(url, *Counter().run_micro_steps(2).state)
    release_leases()
    for environment, unwritable_url in [
        (server.read_only_environment, f"{url}/new"),
        (server.read_only_environment, "s3://missing-bucket/run"),
        (server.environment | {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, url),
    ]:
        set_credentials(monkeypatch, environment)
        with pytest.raises(hvd.CheckpointError, match="could not be accessed: s3://"):
            fit_model(unwritable_url, stop_epoch=0)
        with pytest.raises(hvd.CheckpointError, match="could not be accessed: s3://") as error:
            hvd.restore_checkpoint(unwritable_url, *Counter().state)
        assert "secret" not in str(error.value)
    set_credentials(monkeypatch, server.read_only_environment)
    assert hvd.restore_checkpoint(url, *Counter().state) == 2
    assert any("cannot save" in line for line in warnings_logged) == (hvd.rank() == 0)


@pytest.mark.ranks(2)
def test_rank_without_write_access_sends_its_state_to_rank_0(url, server, monkeypatch):
    if hvd.rank() == 1:
        set_credentials(monkeypatch, server.read_only_environment)
    hvd.save_checkpoint(url, *Counter().run_micro_steps(3).state)
    hvd.restore_checkpoint(url, *(resumed := Counter()).state)
    assert resumed.run_micro_steps(1).get_value() == 2


@pytest.fixture
def separate_job(url):
    """Yield a `Counter` that only this rank trains, so that each rank is a job of its own."""
    if not IS_INSIDE_JOB:
        yield None
        return
    with use_single_rank_process_set() as process_set:
        yield Counter(process_set).run_micro_steps(2 + 2 * hvd.rank())


@pytest.mark.ranks(2)
def test_one_of_two_simultaneous_jobs_gets_directory_until_it_ends(url, separate_job):
    hvd.barrier()
    try:
        hvd.save_checkpoint(url, *separate_job.state)
        message = None
    except hvd.CheckpointError as error:
        message = str(error)
    messages = hvd.allgather_object(message)
    winner = messages.index(None)
    assert "Another running job has locked" in messages[1 - winner]
    assert hvd.restore_checkpoint(url, Counter().weight) == 2 + 2 * winner
    release_leases()
    hvd.barrier()
    start_time = time.monotonic()
    if hvd.rank() != winner:
        hvd.save_checkpoint(url, *separate_job.state)
    hvd.barrier()
    assert time.monotonic() - start_time < lease._LEASE_SECONDS
    assert hvd.restore_checkpoint(url, Counter().weight) == 4 - 2 * winner


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("paused_method", "successor"),
    [
        ("open_for_writing", "waits"),
        ("create_file", "waits"),
        ("create_file", "is restarted"),
        ("create_file", "finishes"),
    ],
)
def test_paused_job_cannot_change_its_successors_checkpoint(
    paused_method, successor, url, separate_job, monkeypatch
):
    """Rank 0 is paused in a save, as by a network partition, while rank 1 takes over."""
    has_paused, may_continue = threading.Event(), threading.Event()
    method = getattr(RemoteDirectory, paused_method)

    def pause_then_call(*arguments):
        has_paused.set()
        assert may_continue.wait(60)
        return method(*arguments)

    if hvd.rank() == 0:
        monkeypatch.setattr(lease, "_HEARTBEAT_INTERVAL_SECONDS", 3600)
        hvd.save_checkpoint(url, *separate_job.state)
        monkeypatch.setattr(RemoteDirectory, paused_method, pause_then_call)
        paused_save = ThreadPoolExecutor(1).submit(hvd.save_checkpoint, url, *separate_job.state)
        assert has_paused.wait(60)
    hvd.barrier()
    if hvd.rank() == 1:
        is_restarted = successor == "is restarted"
        monkeypatch.setenv("HVD_ACCUM_RESTARTS", str(int(is_restarted)))
        monkeypatch.setattr(lease, "_LEASE_SECONDS", 3600 if is_restarted else 0.1)
        hvd.save_checkpoint(url, *separate_job.state)
        if successor == "finishes":
            files.delete_checkpoint(RemoteDirectory(url))
    hvd.barrier()
    if hvd.rank() == 0:
        may_continue.set()
        with pytest.raises(hvd.CheckpointError, match="Another job has taken over"):
            paused_save.result()
    hvd.barrier()
    expected_step_count = 0 if successor == "finishes" else 4
    assert hvd.restore_checkpoint(url, *Counter().state) == expected_step_count


@pytest.mark.ranks(2)
def test_commit_succeeds_if_its_response_is_lost(url, monkeypatch):
    filesystem_class = pytest.importorskip("s3fs").S3FileSystem
    write_object, written_paths = filesystem_class._pipe_file, set()

    async def lose_first_response(filesystem, path, *arguments, **options):
        await write_object(filesystem, path, *arguments, **options)
        if options.get("mode") == "create" and path not in written_paths:
            written_paths.add(path)
            raise ConnectionResetError

    monkeypatch.setattr(filesystem_class, "_pipe_file", lose_first_response)
    hvd.save_checkpoint(url, *Counter().run_micro_steps(2).state)
    assert len(written_paths) == (0 if hvd.rank() else 2)
    assert hvd.restore_checkpoint(url, *Counter().state) == 2


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_outage_is_retried_without_stall_until_timeout(url, server, monkeypatch, warnings_logged):
    counter, write_arrays = Counter(), files.write_arrays
    hvd.save_checkpoint(url, *counter.run_micro_steps(2).state)
    hvd.barrier()
    if hvd.rank() == 0:
        server.stop()
    monkeypatch.setenv("HVD_ACCUM_STORAGE_TIMEOUT", "0.5")
    with pytest.raises(hvd.CheckpointError, match=r"unavailable for 0\.5 s .*STORAGE_TIMEOUT"):
        hvd.save_checkpoint(url, *counter.run_micro_steps(2).state)
    monkeypatch.delenv("HVD_ACCUM_STORAGE_TIMEOUT")

    def stop_server_then_write(*arguments):
        server.stop()
        threading.Timer(4, server.start).start()
        write_arrays(*arguments)

    if hvd.rank() == 0:
        threading.Timer(1, server.start).start()
        monkeypatch.setattr(files, "write_arrays", stop_server_then_write)
    hvd.barrier()
    monkeypatch.setenv("HOROVOD_STALL_CHECK_TIME_SECONDS", "4")
    assert hvd.restore_checkpoint(url, *counter.state) == 2
    hvd.save_checkpoint(url, *counter.run_micro_steps(4).state)
    hvd.restore_checkpoint(url, *(resumed := Counter()).state)
    assert resumed.get_value() == 3
    assert not any("has been waiting" in line for line in warnings_logged)
    assert hvd.rank() or any("Retrying for up to 600 s" in line for line in warnings_logged)


@pytest.mark.slow
def test_job_killed_during_upload_resumes_on_one_rank_and_matches_keras(tmp_path):
    (temporary_directory := tmp_path / "tmp").mkdir()
    with run_s3_server() as server:
        command = [sys.executable, SCRIPTS / "train_in_bucket.py", f"{server.url}/run"]
        # A host name, unlike an address, is resolved in a thread pool, which is closed at exit.
        endpoint = server.environment["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost")
        environment = server.environment | {"AWS_ENDPOINT_URL": endpoint}
        environment["TMPDIR"] = str(temporary_directory)
        job = launch_job(2, command, environment, cwd=tmp_path)
        assert job.status == 137, job.output
        keys = server.list_keys()
        assert [sum(name in key for key in keys) for name in ("0.data", "0.index")] == [2, 1]
        job = launch_job(1, command, environment, cwd=tmp_path)
        assert job.status == 0 and "Traceback" not in job.output, job.output
        assert "with 4 updates done (saved on 2 ranks, now 1)" in job.output
        assert not server.list_keys(), job.output
    assert not list(temporary_directory.rglob("rank-0.*"))
    result = dict(np.load(tmp_path / "result.npz"))
    weights, losses = fit_sharded_reference(48, 12, 3, seed=5)
    np.testing.assert_allclose(result.pop("losses"), losses, 1e-4)
    assert_weights_close(result.values(), weights)
