"""Host discovery for elastic jobs: runs the user's script, and tests ssh to each listed host."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable

from .console import log_message
from .errors import MAX_FILE_BYTES, LaunchError
from .hosts import HostSlots, parse_host_lines
from .supervisor import make_parent_death_hook

_POLL_INTERVAL_SECONDS = 1.0
_COMMAND_TIMEOUT_SECONDS = 20.0
_SCRIPT_FLAG = "--host-discovery-script"


class HostDiscovery:
    """The listed hosts that are reachable, which a background thread keeps current in `hosts`."""

    def __init__(
        self,
        list_hosts: Callable[[], HostSlots],
        build_login_command: Callable[[str], list[str]],
        is_dynamic: bool,
    ) -> None:
        """List and probe the hosts. Only this first call of `list_hosts` propagates its error.

        `build_login_command` returns a command that succeeds if the given host is reachable.
        `is_dynamic` is whether the result of `list_hosts` can change.
        """
        self._list_hosts = list_hosts
        self._build_login_command = build_login_command
        self.is_dynamic = is_dynamic
        self._listed_hosts = list_hosts()
        self._reachable_hosts: set[str] = set()
        self._probe_threads: dict[str, threading.Thread] = {}
        self._last_messages: dict[str, str] = {}
        self._lock = threading.Lock()
        self.hosts: HostSlots = {}
        self._update_hosts(blocking=True)
        threading.Thread(target=self._poll_hosts, daemon=True).start()

    def refresh_hosts(self) -> None:
        """List and probe all hosts again, because any of them may be down after a failure."""
        with self._lock:
            self._reachable_hosts.clear()
            self._listed_hosts = self._try_list_hosts()
            self._update_hosts(blocking=True)

    def _poll_hosts(self) -> None:
        previous_hosts = self._listed_hosts
        while True:
            time.sleep(_POLL_INTERVAL_SECONDS)
            listed_hosts = self._try_list_hosts()
            with self._lock:
                # Two results must match, because the script may have read a partly written file.
                if listed_hosts == previous_hosts:
                    self._listed_hosts = listed_hosts
                    self._update_hosts(blocking=False)
            previous_hosts = listed_hosts

    def _try_list_hosts(self) -> HostSlots:
        """Return the listed hosts. On an error, log it and return the previous result."""
        try:
            listed_hosts = self._list_hosts()
        except LaunchError as error:
            self._log_once(_SCRIPT_FLAG, f"error: {error}. Continuing with the current hosts")
            return self._listed_hosts
        self._last_messages.pop(_SCRIPT_FLAG, None)
        return listed_hosts

    def _update_hosts(self, blocking: bool) -> None:
        """Probe the new hosts and update `hosts`. With `blocking`, wait for every probe.

        Each probe has its own thread, so an unresponsive host does not delay the others.
        """
        listed_hosts, threads = self._listed_hosts, self._probe_threads
        self._reachable_hosts.intersection_update(listed_hosts)
        for name in listed_hosts.keys() - self._reachable_hosts:
            if name not in threads or not threads[name].is_alive():
                threads[name] = threading.Thread(target=self._probe_host, args=[name], daemon=True)
                threads[name].start()
        for name in listed_hosts:
            threads[name].join(None if blocking else _POLL_INTERVAL_SECONDS / len(listed_hosts))
        hosts = {
            name: slots for name, slots in listed_hosts.items() if name in self._reachable_hosts
        }
        # A list without any reachable host may be a one-word error message, so it is ignored.
        if hosts or not listed_hosts:
            self.hosts = hosts

    def _probe_host(self, host: str) -> None:
        try:
            if not _is_local_host(host):
                _read_command_output(self._build_login_command(host), "ssh")
            self._reachable_hosts.add(host)
        except LaunchError as error:
            self._log_once(host, f"{host} is not used until it is reachable: {error}")

    def _log_once(self, key: str, message: str) -> None:
        """Log `message` unless it equals the last message that was logged under `key`."""
        if self._last_messages.get(key) != message:
            self._last_messages[key] = message
            log_message(message)


def _is_local_host(name: str) -> bool:
    with contextlib.suppress(OSError, UnicodeError), socket.socket() as test_socket:
        test_socket.bind((name, 0))
        return True
    return name == socket.gethostname()


def run_discovery_script(command: list[str], default_slots: int) -> HostSlots:
    """Run `command` and return the hosts that it prints. Duplicate lines count once."""
    if len(command) == 1 and os.path.isfile(command[0]):  # sh also runs a file with no #! line.
        command = ["sh", "-c", 'exec "$0"', os.path.abspath(command[0])]
    lines = _read_command_output(command, _SCRIPT_FLAG).splitlines()
    return parse_host_lines(dict.fromkeys(lines), f"the output of {_SCRIPT_FLAG}", default_slots)


def _read_command_output(command: list[str], label: str) -> str:
    """Run `command` with time and size limits, and return its stdout. Errors name `label`."""
    with contextlib.ExitStack() as cleanup:
        stderr_file = cleanup.enter_context(tempfile.TemporaryFile())
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=stderr_file,
                start_new_session=True,
                preexec_fn=make_parent_death_hook(signal.SIGKILL),
            )
        except OSError as error:
            raise LaunchError(f"{label}: cannot run {command[0]}: {error.strerror}") from None

        def kill_process_group() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        cleanup.enter_context(process)
        cleanup.callback(kill_process_group)
        start_time = time.monotonic()
        timer = threading.Timer(_COMMAND_TIMEOUT_SECONDS, kill_process_group)
        timer.daemon = True
        timer.start()
        cleanup.callback(timer.cancel)
        assert process.stdout
        if len(output := process.stdout.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
            raise LaunchError(f"{label} printed more than the limit of 1 MiB")
        if process.wait() and time.monotonic() - start_time >= _COMMAND_TIMEOUT_SECONDS:
            raise LaunchError(f"{label} timed out after {_COMMAND_TIMEOUT_SECONDS:g} s")
        if process.returncode:
            stderr_file.seek(0)
            reason = " ".join(stderr_file.read(400).decode(errors="replace").split())
            message = f"{label} exited with status {process.returncode}"
            raise LaunchError(f"{message}: {reason}" if reason else message)
    return output.decode("utf-8-sig", "replace")
