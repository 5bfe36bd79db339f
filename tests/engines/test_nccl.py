"""The NCCL engine on a real GPU. One is enough, and TensorFlow is not needed."""

import importlib.util
import re
import sys

import pytest
from jobs import SCRIPTS, assert_passed, launch_job

CAN_RUN = all(map(importlib.util.find_spec, ["cupy", "nccl"]))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CAN_RUN, reason="needs CuPy and nccl4py")]
#: `-m mpi4py` ends the job as soon as one rank raises an exception.
PROGRAM = [sys.executable, "-m", "mpi4py", SCRIPTS / "transfers_on_gpus.py"]


@pytest.mark.parametrize("size", [2, 3, 4])
def test_transfers_equal_numpy(size):
    assert_passed(launch_job(size, [*PROGRAM, "transfers"]), size, "nccl")


def test_ranks_on_same_gpu_fall_back_to_host_memory():
    job = launch_job(2, [*PROGRAM, "shared"], timeout=60)
    assert_passed(job, 2, "mpi")
    assert job.output.count("go through host memory") == 1, job.output


def test_killed_rank_aborts_job():
    job = launch_job(2, [*PROGRAM, "killed"], timeout=60)
    assert job.status and "SIGKILL" in job.output and "passed" not in job.output, job.output


def test_stalled_transfer_reports_missing_rank():
    job = launch_job(2, [*PROGRAM, "stalled"], timeout=60)
    assert job.status and "in a transfer for rank 1" in job.output, job.output


def test_lost_connection_aborts_job_with_nccl_error():
    job = launch_job(2, [*PROGRAM, "disconnected"], timeout=40)
    assert job.status and re.search(r"NCCL failed on rank 0: \w+", job.output), job.output


def test_start_times_out_after_logging_the_error_of_one_rank():
    job = launch_job(2, [*PROGRAM, "start_timeout"], timeout=40)
    assert job.status and "NCCL's start failed on rank 1: injected" in job.output, job.output
    assert re.search("timed out on rank 0 .*--network-interfaces", job.output), job.output


def test_gpu_memory_is_released():
    assert_passed(launch_job(2, [*PROGRAM, "memory"], timeout=60), 2, "nccl")
