"""Handshakes, transfers and the start watchdog under real MPI, without TensorFlow."""

import re
import textwrap

import pytest
import two_hosts
from jobs import assert_passed, launch_job, make_launcher_command, run_command, write_script

PRELUDE = """
import os, pickle, sys, time
import numpy as np
from hvd_accum.distributed.errors import RankMismatchError
from hvd_accum.distributed.handshake import CollectiveSignature, perform_handshake
from hvd_accum.diagnostics import log
from hvd_accum.engines.mpi import MpiEngine
log.configure_logging()
engine = MpiEngine.start()
rank, size = engine.rank, engine.size
"""
EPILOGUE = """
engine.shutdown(b"")
print(f"passed on the {engine.name} engine")
"""


def write_program(directory, source):
    return write_script(directory, PRELUDE + textwrap.dedent(source) + EPILOGUE)


def run_ranks(size, directory, source, environment=None):
    return launch_job(size, write_program(directory, source), environment, timeout=60)


@pytest.mark.parametrize("size", [2, 3])
def test_handshake_data_of_any_length_arrives(size, tmp_path):
    source = """
    def make_payload(sender, length):
        return np.random.default_rng(sender).bytes(max(length - 1, 0)) + b"\\0"[:length]

    from hvd_accum.engines import mpi_control
    mpi_control.MAX_MESSAGE_BYTES = 300_000  # so that the longest payload is split
    subgroups = [engine.create_subgroup([0, size - 1], None)] if rank in (0, size - 1) else []
    for group in [engine, *subgroups]:
        for length in 0, 1, 128, 256, 263, 264, 1_000_000:
            for lengths in [length] * group.size, [length] + [3] * (group.size - 1):
                expected = list(map(make_payload, range(group.size), lengths))
                received = perform_handshake(group, "a test", data=expected[group.rank]).data
                assert received == expected and {type(item) for item in received} == {bytes}
    expected = [None, {"key": "value" * 100}, bytearray(b"x")][:size]
    assert repr(perform_handshake(engine, "a test", data=expected[rank]).data) == repr(expected)
    try:
        perform_handshake(engine, "a test", CollectiveSignature({"K": min(rank, 1)}), b"x" * 999)
    except RankMismatchError as error:
        assert "disagree on K: 0 on rank 0; 1 on rank" in str(error)
    else:
        raise AssertionError("expected a RankMismatchError")
    """
    assert_passed(run_ranks(size, tmp_path, source), size, "mpi")


def test_handshake_with_256_bytes_is_one_collective_without_pickle(tmp_path):
    source = """
    os.environ["HOROVOD_STALL_CHECK_DISABLE"] = "1"
    perform_handshake(engine, "the first handshake")
    calls = []
    sys.setprofile(lambda frame, event, arg: calls.append(
        arg.__name__ if event == "c_call" else frame.f_code.co_name * (event == "call")
    ))
    perform_handshake(engine, "an update", data=bytes(256))
    sys.setprofile(None)
    assert calls.count("allgather") == 1, calls
    assert not {"dumps", "send_notice", "_exchange_remainders"} & set(calls), calls
    perform_handshake(engine, "the last handshake")
    """
    assert_passed(run_ranks(2, tmp_path, source), 2, "mpi")


def test_stall_warning_names_only_the_missing_member_of_a_process_set(tmp_path):
    source = """
    perform_handshake(engine, "the first handshake")
    os.environ["HOROVOD_STALL_CHECK_TIME_SECONDS"] = "1.5"
    if rank > 0:
        group = engine.create_subgroup([1, 2, 3], None)
        for purpose in "the creation", "an update":
            time.sleep({1: 0, 2: 1.0, 3: 2.2}[rank])  # rank 2 arrives shortly before the warning
            perform_handshake(group, purpose)
    """
    job = run_ranks(4, tmp_path, source)
    assert_passed(job, 4, "mpi")
    warnings = re.findall(r"rank 1 has been waiting \d s in (.*)", job.output)
    assert warnings == ["the creation for rank 3", "an update for rank 3"], job.output


@pytest.mark.parametrize("handshake_count", [0, 2])
def test_exit_of_process_set_member_aborts_job(handshake_count, tmp_path):
    source = f"""
    if rank > 0:
        group = engine.create_subgroup([1, 2], None)
        for _ in range({handshake_count} + (rank == 1)):
            perform_handshake(group, "an update")
    """
    job = run_ranks(3, tmp_path, source)
    assert job.status != 0 and "rank 2 exited while rank 1 was in an update" in job.output


def test_exit_after_handshake_does_not_abort_slower_rank(tmp_path):
    source = """
    for _ in range(30):
        time.sleep(0.01 * rank)
        perform_handshake(engine, "the last update", data=bytes(200_000 * (rank == 1)))
        messages = [bytes([sender]) * 100_000 for sender in range(size)]
        assert engine.shutdown(messages[rank]) == messages
        engine = MpiEngine.start()
    """
    assert_passed(run_ranks(3, tmp_path, source), 3, "mpi")


TRANSFERS = """
class CountingBuffer:
    def __init__(self, values):
        self.array, self.export_count = np.array(values), 0

    def __dlpack__(self, **options):
        self.export_count += 1
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return 1, 0

for length in 7, 600_001:
    terms = [np.arange(length, dtype=np.float32) % 100 + sender for sender in range(size)]
    for factors in [None] * size, [1.0, 0.5, 0.25][:size]:
        expected = sum(term * (factor or 1) for term, factor in zip(terms, factors))
        for root, in_place in (None, False), (None, True), (1, False), (1, True):
            source = CountingBuffer(terms[rank])
            target = source if in_place else CountingBuffer(terms[rank] * np.nan)
            if root is None:
                engine.start_sum(source, target, factors[rank])()
            else:
                engine.start_reduce(source, target, factors[rank], root)()
            assert source.export_count == 1 and target.export_count <= 1
            assert root not in (None, rank) or np.array_equal(target.array, expected)
            assert in_place or np.array_equal(source.array, terms[rank])
parts = [np.arange(3 * sender) + sender for sender in range(size)]
source, target = CountingBuffer(parts[rank]), CountingBuffer(np.concatenate(parts) * 0)
engine.start_allgather(source, target, list(map(len, parts)))()
assert np.array_equal(target.array, np.concatenate(parts))
assert source.export_count == target.export_count == 1
"""


@pytest.mark.parametrize("size", [2, 3])
def test_transfers_export_each_buffer_once(size, tmp_path):
    assert_passed(run_ranks(size, tmp_path, TRANSFERS), size, "mpi")


@pytest.mark.slow
@pytest.mark.parametrize("thread_level", ["multiple", "serialized"])
def test_background_thread_needs_thread_multiple(thread_level, tmp_path):
    if reason := two_hosts.get_unavailable_reason():
        pytest.skip(reason)
    source = f"""{TRANSFERS}
import threading
assert engine.is_asynchronous == (threading.active_count() > 1) == {thread_level == "multiple"}
"""
    command = [
        *make_launcher_command(3, "-H", "host1:2,host2:1"),
        *map(str, write_program(tmp_path, source)),
    ]
    with two_hosts.create_two_hosts() as on_first_host:
        job = run_command(
            on_first_host(["env", f"MPI4PY_RC_THREAD_LEVEL={thread_level}", *command])
        )
    assert_passed(job, 3, "mpi")


def test_thread_level_below_serialized_is_reported(tmp_path):
    job = run_ranks(2, tmp_path, "", {"MPI4PY_RC_THREAD_LEVEL": "funneled"})
    assert_passed(job, 2, "mpi")
    assert job.output.count("below MPI_THREAD_SERIALIZED") == 1, job.output


def test_start_timeout_logs_error_of_failed_rank(tmp_path):
    source = """
    from hvd_accum.distributed.handshake import run_and_propagate_errors
    from hvd_accum.distributed.watchdog import read_start_timeout, watch_start

    def start_engine():
        with watch_start(engine, "the start", read_start_timeout()):
            if rank == 1:
                raise RuntimeError("invalid device ordinal")
            time.sleep(600)

    run_and_propagate_errors(engine, start_engine, "the start")
    """
    job = run_ranks(2, tmp_path, source, {"HVD_ACCUM_NCCL_START_TIMEOUT": "1"})
    assert job.status != 0
    assert "the start failed on rank 1: invalid device ordinal" in job.output, job.output
    assert re.search("timed out on rank 0 after 1 s.*--network-interfaces", job.output), job.output


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "soon"])
def test_invalid_start_timeout_is_rejected(text, monkeypatch):
    from hvd_accum.distributed.watchdog import read_start_timeout

    monkeypatch.setenv("HVD_ACCUM_NCCL_START_TIMEOUT", text)
    with pytest.raises(ValueError, match=f"HVD_ACCUM_NCCL_START_TIMEOUT must be .* got '{text}'"):
        read_start_timeout()
