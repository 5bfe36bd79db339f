"""The worker processes that read a map-style source."""

import gc
import importlib
import os
import random
import re
import signal
import sys
import threading
import time

import h5py
import map_style_sources
import numpy as np
import psutil
import pytest
import tensorflow as tf
from jobs import launch_job, run_command, write_script
from map_style_sources import MapStyleDataset
from sharded_runs import (
    assert_weights_close,
    fit_sharded_reference,
    get_epoch_order,
    make_compiled_model,
    make_problem,
)
from tensorflow import keras

import hvd_accum as hvd
from hvd_accum.data import map_style, messages, random_access

on_two_ranks = pytest.mark.ranks(2)


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    """Make each micro-batch a chunk, so that a short pass involves all workers."""
    monkeypatch.setattr(random_access, "_CHUNK_BYTES", 1)
    yield
    gc.collect()  # stops the workers


@pytest.fixture
def treat_sources_as_slow(monkeypatch):
    monkeypatch.setattr(map_style, "_SECONDS_PER_WORKER", 1e-9)


def read_pass(data):
    return np.concatenate(list(data.as_numpy_iterator()))


def make_pid_source(length=40):
    return MapStyleDataset(length, lambda index: os.getpid())


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
@on_two_ranks
def test_fit_with_workers_resumes_and_matches_reference(shared_path):
    x, y = make_problem(21)

    def fit_model(worker_count, failing_batch):
        source = MapStyleDataset(21, lambda index: (x[index], y[index]))
        data = hvd.shard(source, 8, 2, shuffle=True, seed=5, worker_count=worker_count)
        model = make_compiled_model(data)
        failing_callback = keras.callbacks.LambdaCallback(
            on_batch_begin=lambda batch, logs: 1 / (batch - failing_batch)
        )
        callbacks = [failing_callback, hvd.callbacks.BackupAndRestore(shared_path, save_freq=2)]
        model.fit(data, epochs=2, callbacks=callbacks, verbose=0)
        return model

    with pytest.raises(ZeroDivisionError):
        fit_model(worker_count=1, failing_batch=3)
    model = fit_model(worker_count=2, failing_batch=-1)
    assert_weights_close(model.get_weights(), fit_sharded_reference(21, 8, 2, seed=5)[0])


@on_two_ranks
def test_abandoned_and_concurrent_passes_keep_order_and_see_modified_source():
    source = MapStyleDataset(60, int)
    data = hvd.shard(source, 4, 2, shuffle=True, worker_count=2)
    first_order, second_order = (get_epoch_order(60, e, 0)[hvd.rank() :: 2] for e in (0, 1))
    for _ in range(4):
        assert next(iter(data)).numpy().tolist() == first_order[:2].tolist()
    ordered_data = data.get_ordered_data()
    rows = np.concatenate(list(zip(data, ordered_data, ordered_data, strict=True)), axis=1)
    assert rows.tolist() == [first_order.tolist(), *[list(range(hvd.rank(), 60, 2))] * 2]
    source.make_example = lambda index: -index
    np.testing.assert_array_equal(read_pass(data), -second_order)


@on_two_ranks
def test_workers_survive_sigterm_and_exit_with_their_dataset():
    data = hvd.shard(make_pid_source(), 4, 2, worker_count=2)
    pids = set(read_pass(data).tolist())
    assert len(pids) == 2 and os.getpid() not in pids
    for pid, signal_number in zip(pids, (signal.SIGTERM, signal.SIGINT)):
        os.kill(pid, signal_number)
    assert set(read_pass(data).tolist()) == pids
    del data
    gc.collect()
    assert not any(map(psutil.pid_exists, pids))


@on_two_ranks
def test_failure_in_worker_is_error_and_next_pass_recovers(tmp_path):
    def make_example(index):
        if index in (2, 3) and (tmp_path / "kill").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        if index in (2, 3) and (tmp_path / "raise").exists():
            raise KeyError("missing label")
        return index

    data = hvd.shard(MapStyleDataset(99, make_example), 20, 10, worker_count=1)
    for name, message in [
        ("raise", f"(?s)example {2 + hvd.rank()} .*missing label.*in make_example"),
        ("kill", "was killed by signal 9"),
    ]:
        (tmp_path / name).touch()
        with pytest.raises(tf.errors.OpError, match=message):
            list(data)
        (tmp_path / name).unlink()
    assert read_pass(data).tolist() == list(range(hvd.rank(), 99, 2))


@on_two_ranks
def test_random_draws_differ_by_example_and_epoch_but_not_by_worker_count():
    def read_draws(worker_count):
        keras.utils.set_random_seed(1)  # equal on all ranks
        generators = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
        source = MapStyleDataset(
            12, lambda _: np.array([g.random() for g in (random, np.random, *generators)])
        )
        data = hvd.shard(source, 4, 2, worker_count=worker_count)
        return np.array(hvd.allgather_object([read_pass(data), read_pass(data)]))

    draws = [read_draws(worker_count) for worker_count in (0, 1, 2)]
    for values in draws:
        assert len(np.unique(values)) == 2 * 12 * 5
    np.testing.assert_array_equal(draws[1], draws[2])


@on_two_ranks
def test_workers_reopen_files_instead_of_copying_them(tmp_path, monkeypatch):
    monkeypatch.setattr(messages, "MAX_COPY_BYTES", 100_000)
    values = np.arange(120_000).reshape(12, -1)
    np.save(tmp_path / "values.npy", values)
    with h5py.File(tmp_path / "values.h5", "w") as file:
        file["group/values"] = values
    view = np.asarray(np.load(tmp_path / "values.npy", mmap_mode="r"))[::-1, 5::2]
    with h5py.File(tmp_path / "values.h5") as hdf5, (tmp_path / "values.npy").open("rb") as file:

        def read_first_value(index):
            file.seek((index - 12) * 80_000, os.SEEK_END)
            return int.from_bytes(file.read(8), sys.byteorder)

        source = hdf5["group/values"], view, MapStyleDataset(12, read_first_value)
        (batch,) = hvd.shard(source, 12, 6, worker_count=1).as_numpy_iterator()
    for actual, expected in zip(batch, (values, values[::-1, 5::2], values[:, 0]), strict=True):
        np.testing.assert_array_equal(actual, expected[hvd.rank() :: 2])


@on_two_ranks
def test_workers_share_one_copy_of_arrays_up_to_limit(monkeypatch):
    values = np.arange(12_000).reshape(12, -1)
    source = MapStyleDataset(12, lambda index: values[index])
    monkeypatch.setattr(messages, "MAX_COPY_BYTES", int(1.5 * values.nbytes))
    data = hvd.shard(source, 4, 2, worker_count=2)
    np.testing.assert_array_equal(read_pass(data), values[hvd.rank() :: 2])
    monkeypatch.setattr(messages, "MAX_COPY_BYTES", values.nbytes // 2)
    with pytest.raises(ValueError, match="mmap_mode"):
        hvd.shard(source, 4, 2, worker_count=2)


@on_two_ranks
def test_source_may_open_unpicklable_handle_in_first_read():
    class LazyDataset(MapStyleDataset):
        def __getitem__(self, index):
            self.handle = getattr(self, "handle", None) or threading.Lock()
            return os.getpid()

    assert os.getpid() not in read_pass(hvd.shard(LazyDataset(4, None), 4, 2, worker_count=1))


@on_two_ranks
@pytest.mark.parametrize("is_slow", [False, True])
def test_default_starts_workers_only_for_slow_source(is_slow, monkeypatch, warnings_logged):
    monkeypatch.setattr(map_style, "_SECONDS_PER_WORKER", 0.1)

    def make_example(index):
        time.sleep(0.002 * is_slow)
        return index

    source = MapStyleDataset(200 if is_slow else 2, make_example)
    data = hvd.shard(source, 40, 20)
    children = set(psutil.Process().children())
    assert read_pass(data).tolist() == list(range(hvd.rank(), len(source), 2))
    assert bool(set(psutil.Process().children()) - children) == is_slow
    assert not warnings_logged


@on_two_ranks
@pytest.mark.usefixtures("treat_sources_as_slow")
def test_default_reads_unpicklable_source_in_one_thread_at_a_time(warnings_logged):
    lock = threading.Lock()

    def make_example(index):
        assert lock.acquire(blocking=False), "another thread is reading"
        time.sleep(0.001)
        lock.release()
        return index

    source = MapStyleDataset(40, make_example)
    rows = np.concatenate(list(zip(hvd.shard(source, 4, 2), hvd.shard(source, 4, 2))), axis=1)
    assert rows.tolist() == [list(range(hvd.rank(), 40, 2))] * 2
    assert "cannot pickle '_thread.lock'" in warnings_logged[0]
    with pytest.raises(ValueError, match=r"Pass worker_count=0 .* cannot pickle"):
        hvd.shard(source, 4, 2, worker_count=1)


@on_two_ranks
@pytest.mark.usefixtures("treat_sources_as_slow")
def test_default_stops_workers_that_read_other_values(monkeypatch, warnings_logged):
    data = hvd.shard(MapStyleDataset(8, map_style_sources.add_offset), 4, 2)
    assert read_pass(data).tolist() == list(range(hvd.rank(), 8, 2)) and not warnings_logged
    monkeypatch.setattr(map_style_sources, "offset", 100)
    assert read_pass(data).tolist() == list(range(100 + hvd.rank(), 108, 2))
    assert "state that is not pickled" in warnings_logged[0]


@on_two_ranks
def test_worker_has_no_mpi_gpu_or_tensorflow():
    def describe_process(index):
        try:
            has_mpi = bool(importlib.import_module("mpi4py.MPI"))
        except ImportError:
            has_mpi = False
        has_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") != ""
        return [has_mpi, has_gpus, "tensorflow" in sys.modules]

    assert not read_pass(
        hvd.shard(MapStyleDataset(2, describe_process), 2, 1, worker_count=1)
    ).any()


@pytest.mark.slow
@on_two_ranks
def test_source_module_cannot_initialize_job_in_worker(tmp_path, monkeypatch):
    module_source = "import hvd_accum\nhvd_accum.init()\ndef make_example(index): return index"
    (tmp_path / "initializing_module.py").write_text(module_source)
    monkeypatch.syspath_prepend(tmp_path)
    source = MapStyleDataset(4, importlib.import_module("initializing_module").make_example)
    with pytest.raises(ValueError, match=r"hvd\.init\(\) was called in a worker"):
        hvd.shard(source, 4, 2, worker_count=1)


@on_two_ranks
def test_shard_rejects_invalid_worker_count():
    for worker_count in -1, 1.5, True, "auto":
        with pytest.raises((TypeError, ValueError), match="worker_count must be an int"):
            hvd.shard(make_pid_source(), 4, 2, worker_count=worker_count)
    for source in np.arange(4), tf.data.Dataset.range(4):
        with pytest.raises(ValueError, match="only to a map-style source"):
            hvd.shard(source, 4, 2, worker_count=2)


def test_busy_worker_exits_when_rank_is_killed(tmp_path):
    script = f"""
        import itertools, os, pathlib, signal, threading, time
        from hvd_accum.data.messages import Message
        from hvd_accum.data.workers import LoadRequest, ReadRequest, WorkerPool

        pid_path = pathlib.Path({str(tmp_path / "pid")!r})

        class Source:
            def __getitem__(self, index):
                pid_path.write_text(str(os.getpid()))
                sum(itertools.repeat(0, 10**11))  # holds the GIL for minutes

        pools = []
        thread = threading.Thread(target=lambda: pools.append(WorkerPool(1)))
        thread.start(), thread.join()  # the worker must outlive this thread
        pools[0].load_source(Message.from_source(LoadRequest(Source(), {{}}), 1))
        pools[0].start_read(ReadRequest(None, [1], ()))
        while not (pid_path.exists() and pid_path.read_text()):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    job = run_command(write_script(tmp_path, script), timeout=60)
    assert job.status == -signal.SIGKILL, job.output
    pid, deadline = int((tmp_path / "pid").read_text()), time.monotonic() + 10
    while is_running(pid):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
def test_exception_in_one_worker_ends_job_of_unguarded_script(tmp_path):
    script = """
        import os
        import numpy as np
        from tensorflow import keras
        import hvd_accum as hvd

        class Source:
            def __len__(self):
                return 2000

            def __getitem__(self, index):
                if index == 1501:
                    raise OSError(f"corrupt file in process {os.getpid()}")
                return np.float32([index / 2000]), 1.0

        hvd.init()
        print("script started", flush=True)
        data = hvd.shard(Source(), 100, 50, worker_count=2)
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), data.aggregation_frequency)
        model.compile(optimizer, "mse")
        model.fit(data, verbose=0)
    """
    job = launch_job(2, write_script(tmp_path, script))
    assert job.status == 1 and job.output.count("script started") == 2, job.output
    pid = re.search(r"example 1501 .*corrupt file in process (\d+)", job.output)[1]
    assert not is_running(int(pid))
