"""Two hosts on one Linux machine, for tests and benchmarks. Needs root and iproute2.

Each host is a network namespace with its own hostname and /dev/shm. A fake `ssh`, first on PATH,
connects to either. Like a real login, it starts with an empty environment in another directory.

    python tests/two_hosts.py 1gbit horovodrun -np 2 -H host1,host2 python train.py

RATE is a tc rate (100mbit, 1gbit) for each direction, or `unlimited`.
"""

import contextlib
import functools
import itertools
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ADDRESSES = {"host1": "10.77.0.1", "host2": "10.77.0.2"}
HOSTS = ",".join(ADDRESSES)
INTERFACE = "eth0"

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# `enter HOST COMMAND...`; the directory's name is also the prefix of the namespaces.
_ENTER_SCRIPT = """#!/bin/sh
directory=$(dirname "$0")
exec {ip} netns exec "$(basename "$directory")-$1" unshare --uts --mount sh -ec '
  echo "$1" >/proc/sys/kernel/hostname
  mount --bind "$0/hosts" /etc/hosts
  mount --bind "$0/shm-$1" /dev/shm
  shift
  exec "$@"' "$directory" "$@"
"""

_SSH_SCRIPT = """#!/bin/sh
directory=$(dirname "$0")
echo "$*" >>"$directory/ssh.log"
while :; do
  case $1 in -[Filop]) shift 2 ;; -*) shift ;; *) break ;; esac
done
host=$(awk -v name="$1" '$3 && ($1 == name || $2 == name || $3 == name) {{print $2}}' \\
  "$directory/hosts")
[ -n "$host" ] || {{ echo "ssh: Could not resolve hostname $1" >&2; exit 255; }}
[ ! -e "$directory/disconnected-$host" ] || {{ echo "ssh: No route to host" >&2; exit 255; }}
shift
cd /
exec "$directory/enter" "$host" env -i HOME="$HOME" PATH="$directory:{path}" sh -c "$*"
"""


class FirstHost:
    """A callable that wraps a command to run on host1. Its methods inspect or disrupt the hosts."""

    def __init__(self, directory):
        self._directory = directory

    def __call__(self, command, env=None):
        """Return a command that runs `command` on host1, with `env` added to its environment."""
        settings = {"PATH": os.environ["PATH"], **(env or {})}
        settings["PATH"] = f"{self._directory}{os.pathsep}{settings['PATH']}"
        assignments = [f"{name}={value}" for name, value in settings.items()]
        return [str(self._directory / "enter"), "host1", "env", *assignments, *map(str, command)]

    def get_ssh_calls(self):
        """Return the arguments of every ssh call so far, one string per call."""
        return (self._directory / "ssh.log").read_text().splitlines()

    @contextlib.contextmanager
    def disconnect_host(self, host):
        """Make `host` unreachable without closing its connections. On exit, kill its processes."""
        (self._directory / f"disconnected-{host}").touch()
        _run_system_command(f"ip -n {self._directory.name}-{host} address flush dev {INTERFACE}")
        try:
            yield
        finally:
            self.kill_processes(host)

    def kill_processes(self, host):
        """Kill all processes on `host`. Suspend them first, so that none reports another's exit."""
        pids = _run_system_command(f"ip netns pids {self._directory.name}-{host}").split()
        for signal_number, pid in itertools.product((signal.SIGSTOP, signal.SIGKILL), pids):
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal_number)


@contextlib.contextmanager
def create_two_hosts(rate=None):
    """Create both hosts and yield a `FirstHost`. `rate` limits the link in each direction."""
    with contextlib.ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hosts-")))
        first, second = namespaces = [f"{directory.name}-{host}" for host in ADDRESSES]
        for namespace in namespaces:
            _run_system_command(f"ip netns add {namespace}")
            cleanup.callback(_run_system_command, f"ip netns delete {namespace}")
        _run_system_command(
            f"ip link add {INTERFACE} netns {first} type veth peer {INTERFACE} netns {second}"
        )
        for namespace, (host, address) in zip(namespaces, ADDRESSES.items()):
            _run_system_command(f"ip -n {namespace} address add {address}/24 dev {INTERFACE}")
            _run_system_command(f"ip -n {namespace} link set lo up")
            _run_system_command(f"ip -n {namespace} link set {INTERFACE} up")
            if rate:
                shaping = f"tbf rate {shlex.quote(rate)} burst 1mb latency 50ms"
                _run_system_command(f"tc -n {namespace} qdisc add dev {INTERFACE} root {shaping}")
            shm_directory = directory / f"shm-{host}"
            shm_directory.mkdir()
            _run_system_command(f"mount -t tmpfs tmpfs {shlex.quote(str(shm_directory))}")
            cleanup.callback(
                _run_system_command, f"umount --lazy {shlex.quote(str(shm_directory))}"
            )
        _write_host_files(directory)
        _wait_for_link(namespaces)
        yield FirstHost(directory)


@functools.cache
def get_unavailable_reason():
    """Return the reason why this machine cannot create the two hosts, or None if it can."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "network namespaces need root on Linux"
    try:
        with create_two_hosts("1gbit") as first_host:
            _run_system_command(shlex.join(first_host(["ssh", "host2", "true"])))
    except OSError as error:
        return f"cannot create network namespaces with iproute2: {error}"
    return None


def _wait_for_link(namespaces):
    # The kernel reports the carrier up to a second late, and until then UCX skips the interface.
    for _ in range(100):
        if all(
            "state UP" in _run_system_command(f"ip -n {name} link show {INTERFACE}")
            for name in namespaces
        ):
            return
        time.sleep(0.05)
    raise OSError("the link between the hosts was not up after 5 s")


def _write_host_files(directory):
    names = "".join(
        f"{address} {host} {host}.cluster.test\n" for host, address in ADDRESSES.items()
    )
    (directory / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    (directory / "ssh.log").touch()
    for name, script in {"enter": _ENTER_SCRIPT, "ssh": _SSH_SCRIPT}.items():
        ip = shutil.which("ip", path=_SYSTEM_PATH)
        (directory / name).write_text(script.format(ip=ip, path=_SYSTEM_PATH))
        (directory / name).chmod(0o755)


def _run_system_command(command):
    env = {**os.environ, "PATH": _SYSTEM_PATH}
    result = subprocess.run(
        shlex.split(command), env=env, capture_output=True, text=True, timeout=30
    )
    if result.returncode:
        raise OSError(f"`{command}` failed: {result.stderr.strip()}")
    return result.stdout


def main(arguments):
    if len(arguments) < 2:
        return __doc__
    rate, *command = arguments
    try:
        with create_two_hosts(None if rate == "unlimited" else rate) as first_host:
            return subprocess.call(first_host(command))
    except OSError as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
