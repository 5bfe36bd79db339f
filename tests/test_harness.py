"""`conftest.py` fails the run for errors that occur outside the body of a test in a shared job."""

import shutil
import sys
import textwrap
from pathlib import Path

import pytest
from jobs import run_command

TEST_DIRECTORY = Path(__file__).parent

pytestmark = pytest.mark.slow


def run_pytest(directory, source):
    """Run `source` as the only test module beside a copy of the harness."""
    for name in "conftest.py", "jobs.py", "../pyproject.toml":
        shutil.copy(TEST_DIRECTORY / name, directory)
    (directory / "test_sample.py").write_text(textwrap.dedent(source))
    return run_command(
        [sys.executable, "-m", "pytest", "test_sample.py"], timeout=240, cwd=directory
    )


def test_teardown_error_on_one_rank_fails_only_its_test(tmp_path):
    source = """
    import pytest

    @pytest.fixture
    def errors():
        yield (messages := [])
        if messages:
            raise RuntimeError(messages[0])

    @pytest.mark.ranks(2)
    def test_teardown(errors):
        import hvd_accum as hvd
        if hvd.rank() == 1:
            errors.append("injected error")

    @pytest.mark.ranks(2)
    def test_next():
        import hvd_accum as hvd
        assert hvd.allgather_object(hvd.rank()) == [0, 1]

    @pytest.mark.ranks(2)
    def test_skipped():
        pytest.skip("injected skip")
    """
    result = run_pytest(tmp_path, source)
    assert result.status == pytest.ExitCode.TESTS_FAILED, result.output
    assert "--- rank 1, teardown" in result.output
    assert "RuntimeError: injected error" in result.output
    assert "1 failed, 1 passed, 1 skipped in" in result.output


def test_crash_at_exit_fails_run(tmp_path):
    source = """
    import atexit, os, signal
    import pytest

    @pytest.mark.ranks(2)
    def test_last():
        import hvd_accum as hvd
        assert hvd.size() == 2
        if hvd.rank() == 1:
            atexit.register(os.kill, os.getpid(), signal.SIGKILL)
    """
    result = run_pytest(tmp_path, source)
    assert result.status == pytest.ExitCode.TESTS_FAILED, result.output
    assert "The shared job of size 2 exited with status" in result.output
    assert "1 passed, 1 error in" in result.output
