"""Runs the tests marked `ranks(...)` on every rank of real jobs.

Starting TensorFlow is slow, so all the selected tests of one job size share a single launch of
pytest under the launcher. The outer pytest then reports each of them from that launch's records.
A failure in any phase of a test on any rank fails that test, and a job's non-zero exit status fails
the run.
"""

import functools
import gc
import json
import logging
import os
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import pytest
from jobs import ALL_PACKAGES, launch_job

RECORD_DIRECTORY = os.environ.get("HVD_ACCUM_TEST_RECORDS")
IS_INSIDE_JOB = RECORD_DIRECTORY is not None
JOB_TIMEOUT = 1800
JOB_EXECUTOR = ThreadPoolExecutor(1)
#: The order of job sizes. The job of two ranks has tests that measure time, so it runs last.
JOB_ORDER = [None, 1, 3, 2]
#: How long each test took inside its job.
TEST_DURATIONS = {}
#: The option `<marker>_tests` in pyproject.toml lists the tests that get each of these.
PATTERN_MARKERS = ("keras_internals", "runtime_internals", "tf_keras", "slow")
#: The result of each shared job that has ended, by job size.
FINISHED_JOBS = {}


class Record(NamedTuple):
    """One phase (setup, call or teardown) of one test on one rank."""

    node_id: str
    rank: int
    phase: str
    outcome: str
    text: str
    duration: float


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("job_size", marker.args, ids=[f"np{size}" for size in marker.args])


@pytest.fixture(autouse=True)
def job_size():
    """Provide the parameter that the `ranks` marker overrides."""


def get_job_size(item):
    return item.callspec.params["job_size"] if item.get_closest_marker("ranks") else None


def pytest_addoption(parser):
    for marker in PATTERN_MARKERS:
        parser.addini(
            f"{marker}_tests", f"Patterns of the tests that get the marker {marker}", "args"
        )


def pytest_itemcollected(item):
    """Add the markers by which `noxfile.py` divides the tests among its environments."""
    if re.search(r"\[.*(keras2|legacy)", item.name):
        item.add_marker("keras2")
        if version("keras").startswith("3"):
            item.add_marker("slow")
    if any("Horovod" in mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif")):
        item.add_marker("horovod")
    test_id = f"{item.path.stem}::{item.name}"
    for marker in PATTERN_MARKERS:
        if any(fnmatchcase(test_id, p) for p in item.config.getini(f"{marker}_tests")):
            item.add_marker(marker)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: JOB_ORDER.index(get_job_size(item)))


def pytest_runtestloop(session):
    """Start the shared jobs in the background, so that they use idle CPU time."""
    if not IS_INSIDE_JOB and not session.config.option.collectonly:
        for size in sorted(
            {get_job_size(item) for item in session.items} - {None}, key=JOB_ORDER.index
        ):
            start_job(session, size)


@functools.cache
def start_job(session, size):
    return JOB_EXECUTOR.submit(run_job, session, size)


def run_job(session, size):
    tests = [item.nodeid for item in session.items if get_job_size(item) == size]
    with tempfile.TemporaryDirectory() as records:
        options = ["-qs", "-m", "", "-pno:cacheprovider", "--tb=short"]
        command = ["nice", sys.executable, "-m", "pytest", *options]
        environment = {**ALL_PACKAGES, "HVD_ACCUM_TEST_RECORDS": records}
        job = launch_job(
            size, [*command, *tests], environment, JOB_TIMEOUT, session.config.rootpath
        )
        outcomes = {}
        for path in sorted(Path(records).glob("*.jsonl")):
            for line in path.read_text().splitlines():
                record = Record(*json.loads(line))
                outcomes.setdefault(record.node_id, []).append(record)
                if record.phase == "call":
                    TEST_DURATIONS[record.node_id] = record.duration
    FINISHED_JOBS[size] = job
    return outcomes, job.output


@pytest.fixture(scope="session", autouse=True)
def check_job_statuses():
    """Fail the run if a shared job crashed after its last test, as at interpreter exit."""
    yield
    if failures := [
        f"The shared job of size {size} exited with status {job.status}:\n{job.output[-3000:]}"
        for size, job in list(FINISHED_JOBS.items())
        if job.status != 0
    ]:
        pytest.fail("\n".join(failures), pytrace=False)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    size = get_job_size(pyfuncitem)
    if size is None or IS_INSIDE_JOB:
        return None
    outcomes, output = start_job(pyfuncitem.session, size).result()
    records = outcomes.get(pyfuncitem.nodeid, [])
    if failures := [
        f"--- rank {record.rank}, {record.phase}\n{record.text}"
        for record in records
        if record.outcome == "failed"
    ]:
        pytest.fail("\n".join(failures), pytrace=False)
    if sum(record.phase == "teardown" for record in records) < size:
        pytest.fail(f"The job ended before this test did:\n{output[-3000:]}", pytrace=False)
    for record in records:
        if record.rank == 0 and record.outcome == "skipped":
            pytest.skip(record.text)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Report each test's duration inside its job, so that `--durations` is accurate."""
    report = yield
    if call.when == "call":
        report.duration = TEST_DURATIONS.get(item.nodeid, report.duration)
    return report


if IS_INSIDE_JOB:

    def pytest_sessionstart():
        import hvd_accum as hvd

        gc.set_threshold(100_000)  # tracing makes many objects, and little garbage
        hvd.init()
        import tensorflow as tf

        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 3
        )

    def pytest_runtest_logreport(report):
        import hvd_accum as hvd

        record = Record(
            report.nodeid,
            hvd.rank(),
            report.when,
            report.outcome,
            report.longreprtext,
            report.duration,
        )
        with Path(RECORD_DIRECTORY, f"rank{hvd.rank()}.jsonl").open("a") as records:
            print(json.dumps(record), file=records)
        if report.when == "teardown":
            gc.freeze()  # else each collection walks the graphs of all earlier tests
            wait_for_all_ranks()

    def wait_for_all_ranks():
        """Block until all ranks end the test. A failure on one raises in the others' collective."""
        import tensorflow as tf

        import hvd_accum as hvd

        hvd.core.synchronizer._optimizer_ids.clear()  # a failure may leave the counts unequal
        while True:
            try:
                return hvd.allgather_object(None, name="the end of a test")
            except tf.errors.FailedPreconditionError:
                continue

    def pytest_sessionfinish(session):
        """Exit with 0 after failed tests, which the records report, so other errors stand out."""
        if session.exitstatus == pytest.ExitCode.TESTS_FAILED:
            session.exitstatus = pytest.ExitCode.OK


@pytest.fixture
def shared_path(tmp_path):
    """Return a temporary directory that all ranks share."""
    if not IS_INSIDE_JOB:
        return tmp_path
    import hvd_accum as hvd

    return hvd.broadcast_object(tmp_path)


@pytest.fixture
def warnings_logged():
    """Collect the package's warnings, except those about the optimizers of earlier tests."""
    lines = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: "training ends" in record.msg or lines.append(record.getMessage())
    logging.getLogger("hvd_accum").addHandler(handler)
    yield lines
    logging.getLogger("hvd_accum").removeHandler(handler)
