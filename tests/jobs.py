"""Helpers that start real jobs, always with a timeout."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import psutil

SCRIPTS = Path(__file__).with_name("scripts")
#: Detects a hang. A job may share two slow cores with the ranks of another.
JOB_TIMEOUT_SECONDS = 360
#: Pass this as `environment` to a job that needs scikit-learn or matplotlib.
ALL_PACKAGES = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
JOB_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "PYTHONUNBUFFERED": "1",
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(Path(__file__).with_name("minimal_site")), ALL_PACKAGES["PYTHONPATH"]])
    ),
}


class JobResult(NamedTuple):
    status: int
    output: str


def make_launcher_command(size, *flags):
    return [sys.executable, "-m", "hvd_accum_launch", "-np", str(size), *flags]


def run_command(command, environment=None, timeout=JOB_TIMEOUT_SECONDS, cwd=None):
    process = subprocess.Popen(
        list(map(str, command)),
        env={**os.environ, **JOB_ENVIRONMENT, **(environment or {})},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    try:
        output, _ = process.communicate(timeout=timeout)
        return JobResult(process.returncode, output)
    except subprocess.TimeoutExpired:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        output = process.communicate()[0]
        raise AssertionError(
            f"The command timed out after {timeout} s:\n{output[-4000:]}"
        ) from None


def launch_job(size, command, environment=None, timeout=JOB_TIMEOUT_SECONDS, cwd=None):
    return run_command([*make_launcher_command(size), *command], environment, timeout, cwd)


def assert_passed(job, ranks, engine):
    assert job.status == 0, job.output
    assert job.output.count(f"passed on the {engine} engine") == ranks, job.output


def write_script(directory, source):
    """Write `source` to a script in `directory`, and return the command that runs it."""
    path = directory / "script.py"
    path.write_text(textwrap.dedent(source))
    return [sys.executable, path]


def get_seeds(count):
    """Return the seeds of a property test. `HVD_ACCUM_TEST_SEEDS=100:200` overrides `count`."""
    return range(*map(int, os.environ.get("HVD_ACCUM_TEST_SEEDS", f"0:{count}").split(":")))
