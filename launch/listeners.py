"""Restriction of mpirun's listening sockets to loopback, for a job on one host.

Open MPI 4 and 5.0 and Hydra listen on every interface for the daemons of other hosts, with no
authentication, and have no setting that disables this. The launcher therefore duplicates those
sockets from its child, and rebinds them.
"""

import contextlib
import ctypes
import os
import signal
import socket
from collections.abc import Iterator

# Some builds of Python lack os.pidfd_open, and none has pidfd_getfd.
_SYS_PIDFD_OPEN, _SYS_PIDFD_GETFD = 434, 438
_WILDCARD_TO_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def block_continue_signal() -> None:
    """Block SIGCONT, which mpirun would forward and log. Call this in the child, before exec."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])


def restrict_to_loopback(pid: int) -> None:
    """Rebind the wildcard listening sockets of the child process `pid` to loopback.

    This does nothing if the kernel or a sandbox denies access to a child's descriptors.
    """
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        listeners = list(map(cleanup.enter_context, _duplicate_wildcard_listeners(pid)))
        if not listeners:
            return
        # Suspend mpirun, so that it cannot poll the sockets while they are shut down.
        os.kill(pid, signal.SIGSTOP)
        cleanup.callback(os.kill, pid, signal.SIGCONT)
        os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        for listener in listeners:
            host, port = listener.getsockname()[:2]
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            listener.shutdown(socket.SHUT_RD)
            with contextlib.suppress(OSError):  # SO_BINDTODEVICE alone is sufficient.
                listener.bind((_WILDCARD_TO_LOOPBACK[host], port))
            listener.listen(socket.SOMAXCONN)


def _duplicate_wildcard_listeners(pid: int) -> Iterator[socket.socket]:
    syscall = ctypes.CDLL(None).syscall
    if (process_descriptor := syscall(_SYS_PIDFD_OPEN, pid, 0)) < 0:
        return
    with open(process_descriptor, "rb") as process:
        for name in os.listdir(f"/proc/{pid}/fd"):
            descriptor = syscall(_SYS_PIDFD_GETFD, process.fileno(), int(name), 0)
            if descriptor < 0:
                continue
            try:
                duplicate = socket.socket(fileno=descriptor)
            except OSError:  # The descriptor is not a socket.
                os.close(descriptor)
                continue
            is_listening = duplicate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            is_internet = duplicate.family in (socket.AF_INET, socket.AF_INET6)
            if is_listening and is_internet and duplicate.getsockname()[0] in _WILDCARD_TO_LOOPBACK:
                yield duplicate
            else:
                duplicate.close()
