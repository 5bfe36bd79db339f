"""Tests of preemption, elastic jobs, Slurm and `hvd_accum.run`. No rank imports TensorFlow."""

import os
import re
import signal
import sys
import time

import psutil
import pytest
import two_hosts
from hvd_accum_launch import discovery, slurm
from hvd_accum_launch.errors import LaunchError
from launcher_helpers import (
    LAUNCHER,
    TIMEOUT,
    get_rank_lines,
    is_running,
    make_rank_command,
    run_launcher,
    run_process,
    start_process,
    wait_until,
)

import hvd_accum

pytestmark = pytest.mark.slow

#: Appends its hosts to the file `attempts`, then runs until SIGTERM or until `done` exists.
PREEMPTIBLE_RANK = """
from hvd_accum.runtime import preemption
world = sync_ranks()
with preemption.handle_sigterm():
    hosts = world.gather(socket.gethostname())
    if rank == 0:
        print(*hosts, file=open("attempts", "a"), flush=True)
    while not world.allreduce(os.path.exists("done")):
        if os.path.exists(f"kill-{socket.gethostname()}"):
            os.kill(os.getpid(), signal.SIGKILL)
        if world.allreduce(preemption.is_signal_received):
            time.sleep(float(os.environ.get("SECONDS_TO_SAVE", 0)))
            preemption.confirm_preemption()
            print("saved")
            sys.exit(143)
        time.sleep(0.05)
"""


def read_attempt_hosts(directory):
    """Return the hosts of each attempt that `PREEMPTIBLE_RANK` has recorded in `directory`."""
    path = directory / "attempts"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def wait_for_exit(launcher):
    """Wait for `launcher` to exit, and return its status, stdout and stderr."""
    stdout, stderr = launcher.communicate(timeout=TIMEOUT)
    return launcher.returncode, stdout.decode(), stderr.decode()


@pytest.mark.parametrize(("grace_seconds", "expects_save"), [(25, True), (0.5, False)])
def test_sigterm_allows_saving_within_grace_period(tmp_path, grace_seconds, expects_save):
    flags = ["-np", 2, "--max-restarts", 2, "--grace-seconds", grace_seconds]
    command = [*LAUNCHER, *flags, *make_rank_command(PREEMPTIBLE_RANK)]
    environment = {"SECONDS_TO_SAVE": "1.5" if expects_save else "60"}
    with start_process(command, environment, cwd=tmp_path) as launcher:
        launcher.stdin.write(b"never read" * 4000)
        launcher.stdin.flush()
        wait_until(lambda: read_attempt_hosts(tmp_path))
        for _ in range(2):
            launcher.terminate()
        status, stdout, stderr = wait_for_exit(launcher)
    assert status == 143 and len(read_attempt_hosts(tmp_path)) == 1
    assert stdout.count("saved") == (2 if expects_save else 0)
    assert ("did not save within 0.5 s" in stderr) != expects_save


def test_sigterm_stops_job_without_handler_immediately():
    with start_process(
        [*LAUNCHER, "-np", 2, *make_rank_command("print(); time.sleep(600)")]
    ) as launcher:
        launcher.stdout.readline()
        start = time.monotonic()
        launcher.terminate()
        assert wait_for_exit(launcher)[0] == 143 and time.monotonic() - start < 10


def make_elastic_command(directory, host_list, *flags):
    """Return a launcher command for `PREEMPTIBLE_RANK` that discovers `host_list`."""
    (directory / "host_list").write_text(host_list)
    (script := directory / "my hosts.sh").write_text("cat host_list\n")
    script.chmod(0o755)
    return [
        *LAUNCHER,
        "--host-discovery-script",
        script.name,
        *flags,
        *make_rank_command(PREEMPTIBLE_RANK),
    ]


def test_elastic_job_resizes_with_hosts_and_tolerates_invalid_script_output(tmp_path):
    flags = ["-np", 2, "--min-np", 2, "--max-np", 3, "--output-filename", "logs"]
    host_list = tmp_path / "host_list"
    with start_process(
        make_elastic_command(tmp_path, "\ufefflocalhost:2 # me\r\n", *flags), cwd=tmp_path
    ) as launcher:
        wait_until(lambda: read_attempt_hosts(tmp_path))
        host_list.write_text("<html>Bad gateway</html>")
        while b"Continuing with the current hosts" not in (line := launcher.stderr.readline()):
            assert line
        assert b"line 1: cannot parse '<html>" in line
        host_list.write_text("localhost:8")
        wait_until(lambda: len(read_attempt_hosts(tmp_path)) == 2)
        host_list.write_text("localhost:1")
        while b"waiting for hosts: 1 of the 2 required slots" not in (
            line := launcher.stderr.readline()
        ):
            assert line
        (tmp_path / "done").touch()
        host_list.write_text("localhost:2")
        status, stdout, _ = wait_for_exit(launcher)
    assert status == 0 and list(map(len, read_attempt_hosts(tmp_path))) == [2, 3, 2]
    assert stdout.count("saved") == 5
    log_paths = sorted(tmp_path.glob("logs/*/stdout"))
    assert [path.read_text().count("saved") for path in log_paths] == [2, 2, 1]


def test_failing_and_unreachable_hosts_are_excluded(first_host, tmp_path):
    (tmp_path / "kill-host2").touch()
    command = make_elastic_command(tmp_path, "host1\nhost2\nhost3\n", "-np", 2, "--min-np", 1)
    with start_process(first_host(command), cwd=tmp_path) as launcher:
        wait_until(lambda: ["host1"] in read_attempt_hosts(tmp_path))
        (tmp_path / "done").touch()
        status, _, stderr = wait_for_exit(launcher)
    assert status == 0 and stderr.count("on host2 was killed by signal 9") == 3
    assert "host2 has failed 3 times, so it is blacklisted" in stderr
    assert stderr.count("host3 is not used until it is reachable") == 1


@pytest.fixture
def first_host():
    if reason := two_hosts.get_unavailable_reason():
        pytest.skip(reason)
    with two_hosts.create_two_hosts() as host:
        yield host


def test_job_fails_when_all_processes_on_host_are_killed(first_host):
    sleep_command = make_rank_command("print(); time.sleep(600)")
    with start_process(
        first_host([*LAUNCHER, "-np", 2, "-H", two_hosts.HOSTS, *sleep_command])
    ) as launcher:
        assert launcher.stdout.readline() and launcher.stdout.readline()
        processes = psutil.Process(launcher.pid).children(recursive=True)
        first_host.kill_processes("host2")
        status, _, stderr = wait_for_exit(launcher)
    assert status != 0 and "mpirun exited before the ranks did" in stderr
    wait_until(lambda: not any(map(is_running, processes)), 10)


def test_heartbeat_timeout_restarts_job_without_disconnected_host(first_host, tmp_path):
    command = [
        *LAUNCHER,
        "-np",
        2,
        "--min-np",
        1,
        "-H",
        two_hosts.HOSTS,
        *make_rank_command(PREEMPTIBLE_RANK),
    ]
    with start_process(
        first_host(command), {"HVD_ACCUM_SILENCE_SECONDS": "4"}, cwd=tmp_path
    ) as launcher:
        wait_until(lambda: read_attempt_hosts(tmp_path))
        # Neither a suspended launcher nor an idle job may trigger the timeout of 4 s.
        launcher.send_signal(signal.SIGSTOP)
        time.sleep(5)
        launcher.send_signal(signal.SIGCONT)
        time.sleep(5)
        with first_host.disconnect_host("host2"):
            wait_until(lambda: read_attempt_hosts(tmp_path)[1:])
        (tmp_path / "done").touch()
        status, _, stderr = wait_for_exit(launcher)
    assert status == 0 and read_attempt_hosts(tmp_path) == [["host1", "host2"], ["host1"]]
    assert re.findall(r"(\w+) sent no heartbeat for 4 s", stderr) == ["host2"]


def test_run_executes_function_on_two_hosts(first_host, tmp_path):
    call = f"run(lambda: __import__('socket').gethostname(), np=2, hosts='{two_hosts.HOSTS}')"
    result = run_process(
        first_host([sys.executable, "-c", f"from hvd_accum import run; print({call})"]),
        cwd=tmp_path,
    )
    assert result.stdout.splitlines()[-1] == "['host1', 'host2']", result


@pytest.mark.parametrize(
    ("flags", "message", "attempt_count"),
    [
        ("--min-np 1", "only 0 of the 1 required slots are available (blacklisted", 3),
        ("--min-np 1 --reset-limit 1", "--reset-limit of 1", 2),
        ("--min-np 1 --max-restarts 0", "exited with status 5", 1),
        ("--host-discovery-script true --elastic-timeout 0.3", "(--elastic-timeout), only 0 of", 0),
    ],
)
def test_elastic_job_reports_reason_for_ending(flags, message, attempt_count):
    result = run_launcher("-np", 1, *flags.split(), "sh", "-c", "echo run; exit 5")
    assert result.returncode == (5 if attempt_count else 2)
    assert message in result.stderr and result.stdout.count("run") == attempt_count


def test_discovery_script_times_out_and_duplicate_lines_count_once(monkeypatch):
    monkeypatch.setattr(discovery, "_COMMAND_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(LaunchError, match=r"timed out after 0\.2 s"):
        discovery.run_discovery_script(["sh", "-c", "sleep 600 | cat"], 1)
    assert discovery.run_discovery_script(["printf", "a\\na\\nb:2\\n"], 4) == {"a": 4, "b": 2}


@pytest.mark.parametrize(
    ("nodes", "tasks", "size", "expected"),
    [
        (
            "gpu[08-10,13],big",
            "1(x5)",
            7,
            {"gpu08": 2, "gpu09": 2, "gpu10": 1, "gpu13": 1, "big": 1},
        ),
        ("r[1-2]n[7]-ib", "3,1", 4, {"r1n7-ib": 3, "r2n7-ib": 1}),
        ("a,b,c", "4(x3)", 2, {"a": 1, "b": 1}),
    ],
)
def test_slurm_allocation_determines_host_slots(monkeypatch, nodes, tasks, size, expected):
    for name, value in {"JOB_ID": "1", "JOB_NODELIST": nodes, "TASKS_PER_NODE": tasks}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert slurm.get_host_slots(size) == expected


def test_rank_count_can_exceed_slurm_task_count():
    node = os.uname().nodename
    values = {"JOB_ID": "1", "JOBID": "1", "JOB_NODELIST": node, "NODELIST": node}
    values |= {"TASKS_PER_NODE": "1", "JOB_CPUS_PER_NODE": "1", "NTASKS": "1"}
    allocation = {f"SLURM_{name}": value for name, value in values.items()}
    result = run_process(
        [*LAUNCHER, "-np", 3, *make_rank_command("print(sync_ranks().size)")], allocation
    )
    assert get_rank_lines(2, result.stdout) == ["3"], result.stderr


def test_run_returns_results_by_rank_or_raises_with_output(capsys):
    offset = 10

    def compute_result(factor, *, should_fail=False):
        from mpi4py import MPI

        print("working")
        return MPI.COMM_WORLD.rank * factor + offset / (0 if should_fail else 1)

    assert hvd_accum.run(compute_result, args=(2,), np=2, start_timeout=TIMEOUT) == [10, 12]
    assert "[1] working" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        hvd_accum.run(compute_result, (2,), {"should_fail": True})
    with pytest.raises(TypeError, match="ranks"):
        hvd_accum.run(compute_result, ranks=2)


def test_run_preserves_sys_path_order(tmp_path, monkeypatch):
    (tmp_path / "experiment").mkdir()
    for directory in tmp_path, tmp_path / "experiment":
        (directory / "user_settings.py").write_text(f"NAME = {directory.name!r}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "experiment")
    assert hvd_accum.run(lambda: __import__("user_settings").NAME) == ["experiment"]


def test_run_stops_ranks_when_caller_is_killed(tmp_path):
    rank_code = make_rank_command(PREEMPTIBLE_RANK)[-1]
    source = f"import hvd_accum; hvd_accum.run(exec, ({rank_code!r}, {{}}), np=2)"
    with start_process(
        [sys.executable, "-c", source], {"TMPDIR": str(tmp_path)}, cwd=tmp_path
    ) as caller:
        wait_until(lambda: read_attempt_hosts(tmp_path))
        processes = psutil.Process(caller.pid).children(recursive=True)
        caller.kill()
    wait_until(lambda: not any(map(is_running, processes)), 20)


def test_sigterm_reaches_ranks_independently_of_rank_0(tmp_path):
    source = """
from hvd_accum.runtime import preemption
if rank:
    with preemption.handle_sigterm():
        print("listening")
        while not preemption.is_signal_received:
            time.sleep(0.05)
        time.sleep(1.5)  # Longer than mpirun allows after SIGTERM.
        print("saved")
time.sleep(600)
"""
    with start_process(
        [*LAUNCHER, "-np", 2, "--grace-seconds", 4, *make_rank_command(source)]
    ) as launcher:
        launcher.stdout.readline()
        launcher.terminate()
        assert get_rank_lines(1, wait_for_exit(launcher)[1]) == ["saved"]
