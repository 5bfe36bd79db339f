"""The NCCL engine on CuPy's memory, against NumPy. The argument names one of `SCENARIOS`."""

import math
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cupy
import numpy as np
import psutil
from mpi4py import MPI

from hvd_accum.diagnostics import log
from hvd_accum.distributed.self_check import run_self_check
from hvd_accum.engines import nccl_communicator
from hvd_accum.engines.nccl import NcclEngine

sys.path.append(str(Path(__file__).parents[1]))
from gpu_selection import select_gpu


class GpuBuffer:
    """A CuPy array that exports, like TensorFlow, an unversioned DLPack capsule."""

    def __init__(self, values):
        self.array = cupy.asarray(values)
        self.export_count = 0
        cupy.cuda.Stream.null.synchronize()

    def __dlpack__(self, **_):
        self.export_count += 1
        return self.array.__dlpack__(stream=-1)

    def __dlpack_device__(self):
        return 2, 0

    def to_numpy(self):
        return self.array.get()


def make_values(rank, shape, dtype):
    """Return small integers, so that a sum is exact in any order."""
    return np.random.default_rng(rank).integers(1, 100, shape).astype(dtype)


def check_sums(engine):
    ranks, factors = range(engine.size), [0.25 * (1 + 2 * rank) for rank in range(engine.size)]
    for dtype in np.float32, np.float64:
        for shape in (), (1,), (7, 33), (5_000_001,):
            local_values = make_values(engine.rank, shape, dtype)
            expected = sum(factors[rank] * make_values(rank, shape, dtype) for rank in ranks)
            for root in None, *ranks:
                source = GpuBuffer(local_values)
                for target in GpuBuffer(np.full(shape, np.nan, dtype)), source:
                    np.testing.assert_array_equal(source.to_numpy(), local_values)
                    if root is None:
                        engine.start_sum(source, target, factors[engine.rank])()
                    else:
                        engine.start_reduce(source, target, factors[engine.rank], root)()
                    if root in (None, engine.rank):
                        np.testing.assert_array_equal(target.to_numpy(), expected)


def check_plain_sums(engine):
    for shape in (), (1_000_001,):
        expected = sum(make_values(rank, shape, np.float32) for rank in range(engine.size))
        source, target, reduced = (
            GpuBuffer(make_values(engine.rank, shape, "f")) for _ in range(3)
        )
        engine.start_sum(source, target, None)()
        engine.start_reduce(source, reduced, None, 0)()
        engine.start_sum(source, source, None)()
        assert (source.export_count, target.export_count, reduced.export_count) == (3, 1, 1)
        for result in [source, target, reduced] if engine.rank == 0 else [source, target]:
            np.testing.assert_array_equal(result.to_numpy(), expected)


def check_allgather(engine):
    ranks = range(engine.size)
    for dtype in np.float32, np.int8:
        for counts in [1001] * engine.size, [0] * engine.size, [777 * rank for rank in ranks]:
            parts = [make_values(rank, counts[rank], dtype) for rank in ranks]
            source, target = GpuBuffer(parts[engine.rank]), GpuBuffer(np.zeros(sum(counts), dtype))
            engine.start_allgather(source, target, counts)()
            np.testing.assert_array_equal(target.to_numpy(), np.concatenate(parts))
            assert source.export_count == target.export_count == 1


def check_concurrent_threads(engine):
    """Sum from several threads. The transfers are identical, so their order is irrelevant."""

    def compute_sum(buffer):
        engine.start_sum(buffer, buffer, 0.5)()

    buffers = [GpuBuffer(np.full(1000, 2, np.float32)) for _ in range(24)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(compute_sum, buffers))
    assert all((buffer.to_numpy() == engine.size).all() for buffer in buffers)


def check_rounded_sums_are_bitwise_equal(engine):
    terms = [np.random.default_rng(r).normal(size=1_000_003) for r in range(engine.size)]
    buffer = GpuBuffer(terms[engine.rank].astype(np.float32))
    engine.start_sum(buffer, buffer, 1 / 3)()
    np.testing.assert_allclose(buffer.to_numpy(), sum(terms) / 3, atol=1e-6)
    assert len(set(map(bytes, engine.allgather_bytes(buffer.to_numpy().tobytes(), "a test")))) == 1


def check_queued_sums_keep_their_factors(engine):
    """Start and wait for sums on different threads, as TensorFlow does."""
    buffers = [GpuBuffer(make_values(engine.rank, 50_000, np.float32)) for _ in range(40)]
    with ThreadPoolExecutor(1) as starter, ThreadPoolExecutor(1) as finisher:
        pending = list(starter.map(engine.start_sum, buffers, buffers, range(40)))
        list(finisher.map(lambda wait_for_sum: wait_for_sum(), pending))
    total = sum(make_values(rank, 50_000, np.float32) for rank in range(engine.size))
    for factor, buffer in enumerate(buffers):
        np.testing.assert_array_equal(buffer.to_numpy(), factor * total)


def check_broadcast_and_alltoall(engine):
    ranks = range(engine.size)
    for dtype in np.float32, np.float64, np.float16, np.int64, np.int8:
        for root in ranks:
            buffer = GpuBuffer(make_values(engine.rank, (301, 7), dtype))
            engine.start_broadcast(buffer, root)()
            np.testing.assert_array_equal(buffer.to_numpy(), make_values(root, (301, 7), dtype))
        parts = [
            [slice(receiver, receiver + 999 * ((sender + 2 * receiver) % 3)) for receiver in ranks]
            for sender in ranks
        ]
        expected = [
            make_values(sender, 3000, dtype)[parts[sender][engine.rank]] for sender in ranks
        ]
        source = GpuBuffer(make_values(engine.rank, 3000, dtype))
        counts = list(map(len, expected))
        target = GpuBuffer(np.zeros(sum(counts), dtype))
        engine.start_alltoall(source, parts[engine.rank], target, counts)()
        np.testing.assert_array_equal(target.to_numpy(), np.concatenate(expected))
        assert source.export_count == target.export_count == 1


def check_alltoall_with_empty_rank(engine):
    """Exchange rows that only rank 0 has, as with a sparse gradient."""
    rows = make_values(0, 5 * (engine.rank == 0), np.float32)
    for receiver in range(engine.size):
        sends = [slice(0, len(rows) * (peer == receiver)) for peer in range(engine.size)]
        counts = [5 * (peer == 0 and engine.rank == receiver) for peer in range(engine.size)]
        target = GpuBuffer(np.zeros(sum(counts), np.float32))
        engine.start_alltoall(GpuBuffer(rows), sends, target, counts)()
        np.testing.assert_array_equal(target.to_numpy(), make_values(0, sum(counts), np.float32))


def check_host_memory(engine):
    buffer = make_values(engine.rank, 9, np.float32)
    engine.start_sum(buffer, buffer, 1.0)()
    expected = sum(make_values(rank, 9, np.float32) for rank in range(engine.size))
    np.testing.assert_array_equal(buffer, expected)


def check_memory_does_not_leak(engine):
    pool, memory = cupy.get_default_memory_pool(), []
    for _ in range(2):
        for _ in range(1000):
            buffer = GpuBuffer(np.ones(256, np.float32))
            engine.start_sum(buffer, buffer, 0.5)()
        memory.append((pool.used_bytes(), psutil.Process().memory_info().rss))
    assert memory[1][0] <= memory[0][0] and memory[1][1] - memory[0][1] < 1e6, memory


def run_transfer_checks(engine):
    assert engine.name == "nccl"
    for name, check in globals().items():
        if name.startswith("check_"):
            check(engine)
    if engine.size > 2 and engine.rank > 0:
        group = engine.create_subgroup(range(1, engine.size), None)
        run_self_check(group, GpuBuffer, GpuBuffer.to_numpy)
        assert group.name == "nccl"
        check_sums(group)


def measure_free_bytes():
    """Return the GPU's free memory, between barriers that keep all ranks from allocating."""
    MPI.COMM_WORLD.Barrier()
    free_bytes, _ = cupy.cuda.runtime.memGetInfo()
    MPI.COMM_WORLD.Barrier()
    return free_bytes


def release_memory(engine):
    """Check that a fallback, a reconnect and shutdown each free their communicators."""
    assert engine.name == "nccl"
    free_when_connected = measure_free_bytes()
    engine.use_host_memory()
    communicator_bytes = measure_free_bytes() - free_when_connected
    assert communicator_bytes > 0, communicator_bytes

    engine.device_type = "GPU"
    for _ in range(2):
        engine.connect(cupy.cuda.Device().id)
    nccl_communicator.LOW_MEMORY_BYTES = math.inf  # as after TensorFlow has reserved the GPU
    group = engine.create_subgroup(range(engine.size), None)
    group.start_alltoall = None  # the self-check must not connect send and receive
    run_self_check(group, GpuBuffer, GpuBuffer.to_numpy)
    assert group.name == "nccl"
    engine.shutdown(b"")
    retained_bytes = free_when_connected + communicator_bytes - measure_free_bytes()
    assert retained_bytes < communicator_bytes, (retained_bytes, communicator_bytes)


def fail_rank_before_transfer(engine, fail):
    engine.allgather_bytes(b"", "a test")
    if engine.rank == 1:
        fail(engine)
        time.sleep(600)
    buffer = GpuBuffer(np.ones(1_000_000, np.float32))
    engine.start_sum(buffer, buffer, 1.0)()


def stall_transfer(engine):
    os.environ.update(
        HOROVOD_STALL_CHECK_TIME_SECONDS="1", HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="2.5"
    )
    fail_rank_before_transfer(engine, lambda _: None)


def close_connections(engine):
    """Close NCCL's connections while the process runs, so that only NCCL reports it."""
    time.sleep(0.5)
    engine.use_host_memory()


def fail_start_on_one_rank(engine):
    """Raise an error on rank 1, so that rank 0 blocks in NCCL's initialization."""

    def raise_error(*_):
        raise RuntimeError("injected failure")

    os.environ["HVD_ACCUM_NCCL_START_TIMEOUT"] = "2"
    if engine.rank == 1:
        nccl_communicator.Communicator = raise_error
    engine.connect(cupy.cuda.Device().id)


SCENARIOS = {
    "transfers": run_transfer_checks,
    "shared": check_host_memory,
    "memory": release_memory,
    "killed": lambda engine: fail_rank_before_transfer(engine, lambda _: os.kill(os.getpid(), 9)),
    "stalled": stall_transfer,
    "disconnected": lambda engine: fail_rank_before_transfer(engine, close_connections),
    "start_timeout": fail_start_on_one_rank,
}

log.configure_logging()
engine, scenario = NcclEngine.start(), sys.argv[1]
if scenario == "disconnected":  # between GPUs of one host, NCCL has no connection to lose
    os.environ["NCCL_NET"] = "Socket"
gpu_count = 1 if scenario == "disconnected" else cupy.cuda.runtime.getDeviceCount()
cupy.cuda.Device(0 if scenario == "shared" else select_gpu(engine, gpu_count)).use()
if scenario != "start_timeout":
    run_self_check(engine, GpuBuffer, GpuBuffer.to_numpy)
SCENARIOS[scenario](engine)
if scenario != "memory":
    engine.shutdown(b"")
print(f"passed on the {engine.name} engine")
