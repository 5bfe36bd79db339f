"""Tests of jobs on two hosts."""

import json
import os

import pytest
import two_hosts
from launcher_helpers import LAUNCHER, get_rank_lines, make_rank_command, run_process


@pytest.fixture(scope="module")
def first_host():
    if reason := two_hosts.get_unavailable_reason():
        pytest.skip(reason)
    with two_hosts.create_two_hosts() as host:
        yield host


def test_remote_ranks_receive_arguments_directory_and_environment_verbatim(first_host, tmp_path):
    directory = tmp_path / "my job; $HOME"
    directory.mkdir()
    key = directory / "key `id`"
    key.touch()
    (directory / "hosts").write_bytes(
        b"\xef\xbb\xbfhost1 # head\r\n\r\nhost2.cluster.test slots=4\r\n"
    )
    token = f"token-{os.urandom(8).hex()}"
    secret = f"{token} 'a' \"b\" $(c);\n,d=e"
    code = """
import psutil
world = sync_ranks()
token = os.environ["SECRET"].split()[0]
exposing_pids = [p.pid for p in psutil.process_iter(["cmdline"]) if token in str(p.info["cmdline"])]
print(json.dumps([
    socket.gethostname(), world.allreduce(1), os.getcwd(), sys.argv[1:], os.environ["SECRET"],
    exposing_pids, os.environ.get("CUDA_VISIBLE_DEVICES"),
]))
"""
    arguments = ["$(touch x)", "a b", ":"]
    flags = ["-np", 3, "--hostfile", "hosts", "-p", 2222, "-i", key, "--network-interfaces", "eth0"]
    result = run_process(
        first_host([*LAUNCHER, *flags, *make_rank_command(code), *arguments]),
        env={"SECRET": secret, "CUDA_VISIBLE_DEVICES": "7"},
        cwd=directory,
    )
    assert result.returncode == 0, result.stderr
    for rank, (host, gpus) in enumerate([("host1", "7"), ("host2", None), ("host2", None)]):
        actual = json.loads(get_rank_lines(rank, result.stdout)[-1])
        assert actual == [host, 3, str(directory), arguments, secret, [], gpus]
    call = first_host.get_ssh_calls()[-1]
    assert "-p 2222 -i " in call and " host2.cluster.test " in call
    assert "ConnectTimeout=30" in call and token not in call


def test_stdin_and_eof_reach_remote_rank_0(first_host):
    result = run_process(
        first_host([*LAUNCHER, "-np", 1, "-H", "host2", "wc", "-l"]), input=b"a\nb\n"
    )
    assert result.stdout == "[0] 2\n", result.stderr


def test_killed_remote_rank_is_reported_with_host(first_host, tmp_path):
    code = """
sync_ranks()
open(f"initialized-{rank}", "w").close()
if rank == 1:
    while not os.path.exists("initialized-0"): time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)
time.sleep(600)
"""
    result = run_process(
        first_host([*LAUNCHER, "-np", 2, "-H", two_hosts.HOSTS, *make_rank_command(code)]),
        cwd=tmp_path,
    )
    assert result.returncode == 137
    assert "rank 1 on host2 was killed by signal 9" in result.stderr


def test_unreachable_host_is_reported(first_host):
    result = run_process(first_host([*LAUNCHER, "-np", 1, "-H", "10.77.0.3", "true"]))
    assert result.returncode != 0
    assert "the ranks on 10.77.0.3" in result.stderr


def test_blocked_ssh_fails_at_start_timeout(first_host, tmp_path):
    (tmp_path / "ssh").write_text("#!/bin/sh\nexec sleep 10\n")
    (tmp_path / "ssh").chmod(0o755)
    path = f"PATH={tmp_path}:{os.environ['PATH']}"
    flags = ["-np", 1, "-H", "host2", "--start-timeout", 1]
    result = run_process(first_host(["env", path, *LAUNCHER, *flags, "true"]))
    assert result.returncode == 1
    assert "the ranks on host2 did not start in 1 s" in result.stderr
