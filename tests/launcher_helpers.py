"""Helpers that start the launcher and build small programs for its ranks."""

import contextlib
import os
import subprocess
import sys
import time

import psutil

LAUNCHER = [sys.executable, "-m", "hvd_accum_launch"]
TIMEOUT = 90

_PRELUDE = """
import json, os, signal, socket, sys, time
rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])
def sync_ranks():
    from mpi4py import MPI
    MPI.COMM_WORLD.barrier()
    return MPI.COMM_WORLD
"""


def make_rank_command(code):
    """Return a command that runs `code` with `rank` and `sync_ranks` defined.

    `sync_ranks()` initializes MPI, waits at a barrier, and returns `MPI.COMM_WORLD`.
    """
    return [sys.executable, "-c", _PRELUDE + code]


@contextlib.contextmanager
def start_process(command, env=None, **options):
    """Start `command` and yield its process. On exit, terminate it and its job."""
    process = subprocess.Popen(
        [str(part) for part in command],
        env={**os.environ, **(env or {})},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        **options,
    )
    with process:
        try:
            yield process
        finally:
            process.terminate()
            process.wait(TIMEOUT)


def run_process(command, env=None, input=b"", **options):
    with start_process(command, env, **options) as process:
        stdout, stderr = process.communicate(input, timeout=TIMEOUT)
    return subprocess.CompletedProcess(
        command, process.returncode, stdout.decode(), stderr.decode()
    )


def run_launcher(*arguments, **options):
    return run_process([*LAUNCHER, *arguments], **options)


def get_rank_lines(rank, text):
    """Return the lines of `rank` in the launcher's output `text`, without their tag."""
    tag = f"[{rank}] "
    return [line.removeprefix(tag) for line in text.split("\n") if line.startswith(tag)]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, timeout_seconds=TIMEOUT):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
