"""Tests of jobs that fail, are interrupted, or are restarted."""

import os
import select
import signal
import time
from pathlib import Path

import psutil
import pytest
from launcher_helpers import (
    LAUNCHER,
    get_rank_lines,
    is_running,
    make_rank_command,
    run_launcher,
    run_process,
    start_process,
    wait_until,
)

pytestmark = pytest.mark.slow

#: Each rank starts a child process, writes its own process id to a file, and sleeps.
SLEEPING_RANK = """
import subprocess
world = sync_ranks()
worker = subprocess.Popen(["sleep", "600"])
if "MPI_LOCALNRANKS" in os.environ:  # The supervisor polls for MPICH's shared memory every 0.2 s.
    time.sleep(0.5)
open(f"{rank}.new", "w").write(str(os.getpid()))
os.rename(f"{rank}.new", f"{rank}.pid")
time.sleep(600)
"""


@pytest.fixture
def idle_job(tmp_path, request):
    """Yield a launcher and its two ranks, then assert that no process or shared memory leaked."""
    flags = ["-np", 2, *getattr(request, "param", [])]
    command = [*LAUNCHER, *flags, *make_rank_command(SLEEPING_RANK)]
    with start_process(command, cwd=tmp_path) as launcher:
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        ranks = [psutil.Process(int((tmp_path / f"{rank}.pid").read_text())) for rank in range(2)]
        processes = psutil.Process(launcher.pid).children(recursive=True)
        mapped_paths = [Path(mapping.path) for rank in ranks for mapping in rank.memory_maps()]
        yield launcher, ranks
    wait_until(lambda: not any(map(is_running, processes)), 15)
    assert [
        path for path in mapped_paths if path.is_relative_to("/dev/shm") and path.exists()
    ] == []


def test_killed_rank_ends_job_and_is_reported(idle_job):
    launcher, ranks = idle_job
    ranks[1].kill()
    stderr = launcher.communicate(timeout=15)[1].decode()
    assert launcher.returncode == 137
    assert "rank 1 on" in stderr and "was killed by signal 9" in stderr
    assert "rank 0 on" not in stderr


@pytest.mark.parametrize("idle_job", [["--max-restarts", 3]], indirect=True)
def test_repeated_sigint_cleans_up_without_restart(idle_job):
    launcher, _ = idle_job
    for _ in range(2):
        os.killpg(launcher.pid, signal.SIGINT)
        time.sleep(0.05)
    stderr = launcher.communicate(timeout=15)[1].decode()
    assert launcher.returncode == 130
    assert "restart" not in stderr


def test_ranks_exit_when_launcher_is_killed(idle_job):
    launcher, ranks = idle_job
    launcher.kill()
    wait_until(lambda: not any(map(is_running, ranks)), 15)


@pytest.mark.parametrize(
    ("exit_statement", "status", "message"),
    [
        ("sys.exit(3)", 3, "exited with status 3"),
        ("sys.exit(0)", 1, "exited with status 0 before init()"),
    ],
)
def test_rank_exit_before_mpi_init_ends_job(exit_statement, status, message):
    code = f"""
if rank == 1:
    time.sleep(0.3)
    {exit_statement}
os.kill(int(os.environ["HVD_ACCUM_SUPERVISOR_PID"]), signal.SIGWINCH)
sync_ranks()
"""
    result = run_launcher("-np", 2, *make_rank_command(code))
    assert result.returncode == status
    assert "rank 1 on" in result.stderr and message in result.stderr


def test_closed_stdout_pipe_stops_job():
    code = "while True: print(os.getpid()); time.sleep(0.01)"
    with start_process([*LAUNCHER, "-np", 1, *make_rank_command(code)]) as launcher:
        rank = psutil.Process(int(launcher.stdout.readline().split()[1]))
        launcher.stdout.close()
        assert launcher.wait(15) == 141
        assert b"Traceback" not in launcher.stderr.read()
    wait_until(lambda: not is_running(rank), 15)


def is_stdout_pipe_full(pid):
    with open(f"/proc/{pid}/fd/1", "wb") as pipe:
        return not select.select([], [pipe], [], 0)[1]


def test_sigterm_stops_job_with_blocked_stdout():
    code = """
print(os.getpid())
for stream in (sys.stdout, sys.stderr): print(("x" * 999 + "\\n") * 500, file=stream)
time.sleep(600)
"""
    with start_process([*LAUNCHER, "-np", 1, *make_rank_command(code)]) as launcher:
        rank = psutil.Process(int(launcher.stdout.readline().split()[1]))
        wait_until(lambda: is_stdout_pipe_full(launcher.pid))
        launcher.terminate()
        assert launcher.wait(15) == 143
        assert not is_running(rank)


def test_job_continues_after_output_directory_is_deleted(tmp_path):
    script = "rm -r logs; echo one; sleep 0.2; echo two"
    result = run_launcher("-np", 1, "--output-filename", "logs", "sh", "-c", script, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "[0] one\n[0] two\n")
    (line,) = result.stderr.splitlines()
    assert f"cannot write {tmp_path}/logs" in line


@pytest.mark.parametrize(
    ("script", "status", "message"),
    [
        ('"$@" -np 1 echo hello >/dev/full', 2, "cannot write to stdout: No space left on device"),
        ('"$@" --help >/dev/full', 2, "cannot write to stdout: No space left on device"),
        ('rmdir "$PWD"; "$@" -np 1 true', 2, "the working directory has been deleted"),
        ('"$@" -np 1 sh -c "cat; echo lost; echo kept >&2" <&- >&-', 0, "[0] kept"),
    ],
    ids=["full disk", "help to a full disk", "deleted directory", "closed streams"],
)
def test_unusable_stream_or_directory_gives_single_line_message(tmp_path, script, status, message):
    result = run_process(["sh", "-c", script, "sh", *LAUNCHER], cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert message in line
    assert result.returncode == status


def test_small_dev_shm_falls_back_to_files():
    mount = 'mount -t tmpfs -o size=2m none /dev/shm && exec "$@"'
    small_shm_prefix = ["unshare", "-rm", "sh", "-c", mount, "sh"]
    if run_process([*small_shm_prefix, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    code = """
from mpi4py import MPI
window = MPI.Win.Allocate_shared(2 << 20, comm=sync_ranks())
window.tomemory()[:] = bytes([rank + 1]) * (2 << 20)
sync_ranks()
print(window.Shared_query(1 - rank)[0][-1])
"""
    result = run_process(
        [*small_shm_prefix, *LAUNCHER, "-np", 2, *make_rank_command(code)],
        env={"OMPI_MCA_osc": "^ucx"},
    )
    assert sorted(result.stdout.splitlines()) == ["[0] 2", "[1] 1"], result.stderr
    (line,) = result.stderr.splitlines()
    assert "/dev/shm has 2 MiB free" in line


@pytest.mark.parametrize(("max_restarts", "status", "attempt_count"), [(1, 5, 2), (5, 0, 3)])
def test_restarts_stop_at_success_or_limit(tmp_path, max_restarts, status, attempt_count):
    code = """
attempt = len(os.listdir())
open(str(attempt), "w")
print(attempt)
sys.exit(5 if attempt < 2 else 0)
"""
    result = run_launcher(
        "-np", 1, "--max-restarts", max_restarts, *make_rank_command(code), cwd=tmp_path
    )
    assert result.returncode == status
    assert get_rank_lines(0, result.stdout) == [str(attempt) for attempt in range(attempt_count)]
    assert f"restart 1 of {max_restarts}" in result.stderr
