"""The process between mpirun and one rank, which starts the user's command and reports its state.

Each mpirun handles commands and output differently. They parse `:` and `--mca` among a script's
arguments as their own, Open MPI 4 drops lines when it tags a burst of them, and Hydra does not
report which rank failed. The command is therefore passed in an environment variable, and the
rank's output and state are sent to the launcher as frames on stderr.

This file is executed by path, and imports only the standard library.
"""

import base64
import contextlib
import ctypes
import json
import os
import queue
import re
import selectors
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

JOB_VARIABLE = "HVD_ACCUM_JOB"
# A rank sends SIGWINCH to this process id before MPI_Init, which blocks forever if another rank
# has already exited with status 0. A process without a handler ignores that signal.
SUPERVISOR_VARIABLE = "HVD_ACCUM_SUPERVISOR_PID"
# A process that can save on SIGTERM writes its id to this file, and "preempted" when it has saved.
LISTENER_VARIABLE = "HVD_ACCUM_LISTENER_FILE"
# The value of --network-interfaces, which each host converts to its MPI settings.
INTERFACES_VARIABLE = "HVD_ACCUM_NETWORK_INTERFACES"
PREEMPTED_STATUS = 128 + signal.SIGTERM

# A frame is one line to the launcher: rank, kind and base64 payload. The kinds are started,
# heartbeat, mpi_init, stdin (a request for input), stdout, stderr, save_ack (whether the rank can
# save), and one of FINAL_FRAME_KINDS.
FINAL_FRAME_KINDS = ("preempted", "stopped", "exited")
FRAME_PATTERN = re.compile(rb"\x1e(\d+) (\w+) ([A-Za-z0-9+/=]*) *\n")
# mpirun interleaves ranks in blocks of 4096 bytes, so frames of this size are never split.
_FRAME_BYTES = 256
_PAYLOAD_BYTES = 174
# A packet from the launcher to rank 0 is a length and a chunk of input. An empty chunk is EOF.
PACKET_HEADER = struct.Struct("!I")
# This length value is a save request. SIGTERM is not used, as mpirun kills the job soon after it.
SAVE_REQUEST_HEADER = 2**32 - 1
# The save request for the other ranks, which have no input. Open MPI forwards this signal, and the
# user's programs ignore it.
SAVE_REQUEST_SIGNAL = signal.SIGURG

_PIPE_BYTES = 1 << 16
_PR_SET_PDEATHSIG = 1
# Open MPI requires free space for one full segment, although each rank uses only part of its own.
_SEGMENT_MIB, _RANK_MIB = 16, 4
_SHARED_MEMORY_COMPONENTS = ("btl_sm", "btl_vader", "osc_sm", "osc_rdma")
_YIELD_WHEN_IDLE = {"OMPI_MCA_mpi_yield_when_idle": "1", "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1"}


class JobSpec(NamedTuple):
    """The contents of `JOB_VARIABLE`, as a JSON array."""

    command: list[str]
    search_path: str
    working_directory: str


def make_parent_death_hook(signal_number: int) -> Callable[[], None] | None:
    """Return a `preexec_fn` under which the child gets `signal_number` if its parent dies."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal_number)


def get_idle_settings(local_size: int) -> dict[str, str]:
    """Return the settings that disable MPI's busy-polling if `local_size` exceeds the cores."""
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return _YIELD_WHEN_IDLE if local_size > core_count else {}


def get_loopback_settings(size: int, local_size: int) -> dict[str, str]:
    """Return the defaults under which the ranks of a job on one host accept no remote connection.

    Ranks unpickle what they receive, and no transport authenticates. Open MPI's TCP transport
    listens on every interface, whichever it is told to use, so it is excluded.
    """
    if local_size < size:
        return {}
    return {
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "^tcp,ofi,uct,usnic,openib",
        "OMPI_MCA_osc": "^ucx",
        "FI_TCP_IFACE": "lo",
        "UCX_NET_DEVICES": "lo",
        "NCCL_SOCKET_IFNAME": "=lo",
    }


def select_interfaces(environment: dict[str, str], has_rdma: bool) -> dict[str, str]:
    """Return `environment` with MPI's TCP traffic restricted to --network-interfaces."""
    environment = dict(environment)
    if interfaces := environment.pop(INTERFACES_VARIABLE, None):
        environment["OMPI_MCA_btl_tcp_if_include"] = interfaces
        # Open MPI disables TCP if both are set. Version 5 exports its config files as variables.
        environment.pop("OMPI_MCA_btl_tcp_if_exclude", None)
        # The list would also hide RDMA devices from UCX, as they have other names.
        if not has_rdma or environment.get("UCX_TLS", "").startswith("tcp"):
            environment["UCX_NET_DEVICES"] = interfaces
    return environment


def _get_shared_memory_settings(rank: int, local_size: int) -> dict[str, str]:
    """Return the settings that move Open MPI's segments to its temporary directory.

    They apply only if /dev/shm is too small. Open MPI deletes that directory at exit.
    """
    directory = os.environ.get("PMIX_SERVER_TMPDIR")
    if not directory or local_size == 1 or not os.path.isdir("/dev/shm"):
        return {}
    free_mib = shutil.disk_usage("/dev/shm").free >> 20
    required_mib = _SEGMENT_MIB + _RANK_MIB * local_size
    if free_mib >= required_mib:
        return {}
    if os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK") == "0":
        warning = (
            f"hvd-accum-run: /dev/shm has {free_mib} MiB free and {local_size} ranks need "
            f"{required_mib} MiB, so they use files in {directory}. Enlarge /dev/shm, for example "
            "with `docker run --shm-size=1g`\n"
        )
        _send_frames(rank, "stderr", os.fsencode(warning))
    return {f"OMPI_MCA_{name}_backing_directory": directory for name in _SHARED_MEMORY_COMPONENTS}


def _read_mpi_variable(open_mpi_variable: str, hydra_variable: str) -> int:
    return int(os.environ.get(open_mpi_variable) or os.environ[hydra_variable])


def _send_frames(rank: int, kind: str, payload: bytes) -> None:
    """Send `payload` to the launcher, split into frames. An empty one is not sent."""
    for start in range(0, len(payload), _PAYLOAD_BYTES):
        encoded_chunk = base64.b64encode(payload[start : start + _PAYLOAD_BYTES])
        frame = b"\x1e%d %s %s" % (rank, kind.encode(), encoded_chunk)
        os.write(2, frame.ljust(_FRAME_BYTES - 1) + b"\n")


def _relay_output(rank: int, child: subprocess.Popen[bytes], exit_read_fd: int) -> None:
    """Send the output of `child` to the launcher until `exit_read_fd` reaches EOF.

    The output pipes cannot mark the end, because the rank's children may keep them open.
    """
    selector = selectors.DefaultSelector()
    selector.register(exit_read_fd, selectors.EVENT_READ)
    for kind in ("stdout", "stderr"):
        selector.register(getattr(child, kind), selectors.EVENT_READ, kind)
    # MPICH removes its shared memory only on a clean exit, so read its name while the rank runs.
    is_mpich = "MPI_LOCALNRANKS" in os.environ
    segments: set[str] = set()
    try:
        while exit_read_fd in selector.get_map():
            if is_mpich and not segments:
                segments = _find_mpich_segments(child.pid)
            for pipe, _ in selector.select(0.2 if is_mpich and not segments else None):
                if chunk := os.read(pipe.fd, _PIPE_BYTES):
                    _send_frames(rank, pipe.data, chunk)
                else:
                    selector.unregister(pipe.fd)
    finally:
        for segment in segments:
            Path(segment).unlink(missing_ok=True)


def _find_mpich_segments(pid: int) -> set[str]:
    try:
        maps = Path(f"/proc/{pid}/maps").read_text(errors="replace")
    except OSError:
        return set()
    return set(re.findall(r"/dev/shm/mpich_shm_\w+", maps))


def _deliver_save_request(rank: int, listener_path: Path) -> None:
    """Send SIGTERM to the process whose id is in `listener_path`, and acknowledge the request."""
    if (contents := listener_path.read_text()).isdigit():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(contents), signal.SIGTERM)
    _send_frames(rank, "save_ack", b"true" if contents else b"false")


def _read_packets(chunks: queue.SimpleQueue[bytes], listener_path: Path) -> None:
    """Put the launcher's input chunks into `chunks`, and deliver its save requests."""
    # This does not use sys.stdin, because Python would wait for its lock at exit.
    with contextlib.suppress(OSError, struct.error), open(0, "rb", closefd=False) as launcher:
        while True:
            (length,) = PACKET_HEADER.unpack(launcher.read(PACKET_HEADER.size))
            if length == SAVE_REQUEST_HEADER:
                _deliver_save_request(0, listener_path)
            else:
                chunks.put(launcher.read(length))
    chunks.put(b"")


def _forward_input(pipe: IO[bytes], chunks: queue.SimpleQueue[bytes]) -> None:
    """Request input from the launcher one chunk at a time, and write it to `pipe`."""
    with contextlib.suppress(OSError), pipe:
        while True:
            _send_frames(0, "stdin", b"more")
            if not (chunk := chunks.get()):
                return
            pipe.write(chunk)
            pipe.flush()


def _send_heartbeats(rank: int) -> None:
    with contextlib.suppress(OSError):
        while True:
            time.sleep(1)
            _send_frames(rank, "heartbeat", b"alive")


def _relay_until_exit(rank: int, child: subprocess.Popen[bytes], listener_path: Path) -> int:
    """Relay the input and output of `child` until it exits, and return its return code."""
    exit_read_fd, exit_write_fd = os.pipe()
    relay_pid = os.fork()
    if relay_pid == 0:
        # Hydra sends SIGKILL to each rank's process group. The relay must survive it to clean up.
        try:
            os.setsid()
            os.close(exit_write_fd)
            if child.stdin:
                child.stdin.close()
            _relay_output(rank, child, exit_read_fd)
        finally:
            os._exit(0)
    for pipe in (child.stdout, child.stderr):
        assert pipe
        pipe.close()
    threading.Thread(target=_send_heartbeats, args=[rank], daemon=True).start()
    if child.stdin:
        chunks = queue.SimpleQueue[bytes]()
        threading.Thread(target=_read_packets, args=[chunks, listener_path], daemon=True).start()
        threading.Thread(target=_forward_input, args=[child.stdin, chunks], daemon=True).start()
    returncode = child.wait()
    os.close(exit_write_fd)
    os.waitpid(relay_pid, 0)
    return returncode


def _run_rank(rank: int, listener_path: Path) -> int:
    """Run the user's command as rank `rank`, and return its return code."""
    job = JobSpec(*json.loads(os.environ.pop(JOB_VARIABLE)))
    local_rank = _read_mpi_variable("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
    local_size = _read_mpi_variable("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    size = _read_mpi_variable("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    defaults = {**get_idle_settings(local_size), **_get_shared_memory_settings(rank, local_size)}
    defaults |= get_loopback_settings(size, local_size)
    # mpirun prepends its directory to PATH, which may contain another `python`.
    overrides = {
        "PATH": job.search_path,
        SUPERVISOR_VARIABLE: str(os.getpid()),
        LISTENER_VARIABLE: str(listener_path),
        # Scripts for Horovod's Gloo mode read these.
        "HOROVOD_RANK": str(rank),
        "HOROVOD_SIZE": str(size),
        "HOROVOD_LOCAL_RANK": str(local_rank),
        "HOROVOD_LOCAL_SIZE": str(local_size),
    }
    has_rdma = any(Path("/sys/class/infiniband").glob("*"))
    try:
        os.chdir(job.working_directory)
        child = subprocess.Popen(
            job.command,
            env=select_interfaces({**defaults, **os.environ, **overrides}, has_rdma),
            stdin=subprocess.PIPE if rank == 0 else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            close_fds=False,  # Hydra connects to the rank through an inherited descriptor.
            preexec_fn=make_parent_death_hook(signal.SIGKILL),
        )
    except OSError as error:
        _send_frames(rank, "stderr", os.fsencode(f"{error.filename}: {error.strerror}\n"))
        return 127
    return _relay_until_exit(rank, child, listener_path)


def main() -> int:
    rank = _read_mpi_variable("OMPI_COMM_WORLD_RANK", "PMI_RANK")
    # mpirun signals the entire process group, and this process must outlive the rank.
    received_signals = set()
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signal_number, lambda number, _: received_signals.add(number))
    signal.signal(signal.SIGWINCH, lambda *_: _send_frames(rank, "mpi_init", b"MPI"))
    with tempfile.TemporaryFile() as status_file:  # It has no name, so SIGKILL cannot leak it.
        listener_path = Path(f"/proc/{os.getpid()}/fd/{status_file.fileno()}")
        if rank:
            signal.signal(
                SAVE_REQUEST_SIGNAL, lambda *_: _deliver_save_request(rank, listener_path)
            )
        _send_frames(rank, "started", socket.gethostname().encode())
        returncode = _run_rank(rank, listener_path)
        signal.signal(SAVE_REQUEST_SIGNAL, signal.SIG_DFL)
        was_preempted = status_file.read() == b"preempted"
    if was_preempted and to_shell_status(returncode) in (0, PREEMPTED_STATUS):
        _send_frames(rank, "preempted", b"saved")
        return 0  # On a non-zero status, mpirun would kill the ranks that are still saving.
    was_stopped = received_signals & {signal.SIGTERM, signal.SIGINT}
    _send_frames(rank, "stopped" if was_stopped else "exited", b"%d" % returncode)
    if returncode:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(os.getpid(), signal.SIGTERM)  # Terminate the rank's orphaned data workers.
    return to_shell_status(returncode)


def to_shell_status(returncode: int) -> int:
    """Convert `returncode` to an exit status, in which signal N is 128 + N."""
    return returncode if returncode >= 0 else 128 - returncode


if __name__ == "__main__":
    sys.exit(main())
