"""Construction of the mpirun command line, for Open MPI or for MPICH's Hydra."""

import contextlib
import math
import os
import re
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from . import slurm, supervisor
from .find_mpi import MPICH, MpiComponent
from .flags import Options

# Users and Kubeflow's operator put ssh options here, which the launcher's would otherwise replace.
_SSH_VARIABLES = (
    "PRTE_MCA_plm_ssh_args",
    "OMPI_MCA_plm_rsh_args",
    "HYDRA_LAUNCHER_EXTRA_ARGS",
    "HYDRA_LAUNCH_EXTRA_ARGS",
)
_AGENT_VARIABLES = ("PRTE_MCA_plm_ssh_agent", "OMPI_MCA_plm_rsh_agent", "HYDRA_LAUNCHER_EXEC")
# Open MPI rejects --map-by in combination with any of these.
_RANKFILE_OPTIONS = {"rankfile", "rf"}
_MAPPING_OPTIONS = {"map-by", "N", "npernode", "npersocket", "pernode", "ppr", "bynode", "byslot"}


@dataclass(frozen=True)
class _RemoteConfig:
    """The settings with which mpirun connects to remote hosts."""

    ssh_arguments: str
    interfaces: str | None


def build_mpirun_command(
    mpirun: MpiComponent,
    options: Options,
    rank_hosts: list[str],
    variable_names: list[str],
    temp_directory: Path,
) -> list[str]:
    """Return the command that starts one supervisor for each entry of `rank_hosts`.

    mpirun forwards the variables in `variable_names`, and reads their values from its environment.
    """
    hosts = ",".join(f"{name}:{count}" for name, count in Counter(rank_hosts).items())
    remote = None
    if set(rank_hosts) != {"localhost"}:
        remote = _RemoteConfig(
            _build_ssh_arguments(options, temp_directory), options.network_interfaces
        )
    build_base_command = _build_hydra_command if mpirun.vendor == MPICH else _build_open_mpi_command
    command = build_base_command(mpirun, hosts, remote, variable_names)
    user_arguments = [*(options.binding_args or []), *(options.mpi_args or [])]
    if mpirun.vendor != MPICH:  # Open MPI 5 misreads long options that have a single dash.
        user_arguments = [
            re.sub(r"^-(?=[a-z][a-z-]{2,}(=|$))", "--", argument) for argument in user_arguments
        ]
    user_options = {argument.lstrip("-").partition("=")[0] for argument in user_arguments}
    if user_options.isdisjoint({"bind-to", *_RANKFILE_OPTIONS}) and not options.binding_args:
        command += ["--bind-to", "none"]
    if user_options.isdisjoint(_MAPPING_OPTIONS | _RANKFILE_OPTIONS) and mpirun.vendor != MPICH:
        # Open MPI counts an allocation's tasks, which may be fewer than its GPUs.
        command += ["--map-by", "slot:OVERSUBSCRIBE" if slurm.list_nodes() else "slot"]
    if mpirun.vendor != MPICH and mpirun.major_version >= 5:
        command += _build_session_arguments(temp_directory, bool(remote), user_arguments)
    rank_program = [sys.executable, "-I", "-S", supervisor.__file__]
    return [*command, "-np", str(len(rank_hosts)), *user_arguments, *rank_program]


def _build_session_arguments(
    temp_directory: Path, is_remote: bool, user_arguments: list[str]
) -> list[str]:
    """Return the arguments that give Open MPI 5 a new parent for its session directories.

    It names them by process ID, and fails to start if a killed daemon with that ID has left one.
    """
    is_configured = any("tmpdir_base" in name for name in [*user_arguments, *os.environ])
    if is_configured or (is_remote and temp_directory.parent != Path("/tmp")):
        return []  # another host may be unable to create a directory below this host's TMPDIR
    return ["--prtemca", "prte_tmpdir_base", tempfile.mkdtemp(prefix="mpi-", dir=temp_directory)]


def _build_open_mpi_command(
    mpirun: MpiComponent, hosts: str, remote: _RemoteConfig | None, variable_names: list[str]
) -> list[str]:
    command = [mpirun.path, "--allow-run-as-root", "-H", hosts]
    mca_flag, runtime_prefix, ssh_prefix, interface_parameter = (
        ("--prtemca", "prte", "plm_ssh", "prte_if_include")
        if mpirun.major_version >= 5
        else ("--mca", "orte", "plm_rsh", "oob_tcp_if_include")
    )
    if mpirun.major_version >= 5:  # SIGURG is `supervisor.SAVE_REQUEST_SIGNAL`.
        command += ["--forward-signals", "SIGURG,SIGUSR1,SIGUSR2"]
    else:
        command += [mca_flag, "ess_base_forward_signals", "SIGURG"]
    if remote:
        # Start every ssh from this host, because only it has the identity file.
        command += [mca_flag, f"{ssh_prefix}_no_tree_spawn", "1"]
        command += [mca_flag, f"{ssh_prefix}_args", remote.ssh_arguments]
        if remote.interfaces:
            command += [mca_flag, interface_parameter, remote.interfaces]
        if re.search(r"\.[A-Za-z]", hosts):  # Open MPI 4 would strip the domain before ssh.
            command += [mca_flag, f"{runtime_prefix}_keep_fqdn_hostnames", "1"]
    for name in variable_names:
        command += ["-x", name]
    return command


def _build_hydra_command(
    mpirun: MpiComponent, hosts: str, remote: _RemoteConfig | None, variable_names: list[str]
) -> list[str]:
    command = [mpirun.path, "-hosts", hosts, "-genvlist", ",".join(variable_names)]
    if not remote:  # In a Slurm allocation, Hydra would default to srun.
        return [*command, "-launcher", "fork"]
    if remote.interfaces:
        command += ["-iface", remote.interfaces.partition(",")[0]]
    if slurm.list_nodes():
        return [*command, "-launcher", "slurm"]
    command += ["-launcher", "ssh"]
    return ["env", f"HYDRA_LAUNCHER_EXTRA_ARGS={remote.ssh_arguments}", *command]


def build_login_command(options: Options, temp_directory: Path, host: str) -> list[str]:
    """Return a command that succeeds if mpirun can connect to `host`."""
    if host in slurm.list_nodes():
        return ["true"]
    agent = (_get_first_variable(_AGENT_VARIABLES) or "ssh").split(" : ")[0]
    return [*agent.split(), *_build_ssh_arguments(options, temp_directory).split(), host, "true"]


def _build_ssh_arguments(options: Options, temp_directory: Path) -> str:
    # Hydra does not kill an ssh that hangs, so ssh needs a timeout of its own.
    timeout_seconds = math.ceil(options.start_timeout)
    arguments = ["-o", "BatchMode=yes", "-o", f"ConnectTimeout={timeout_seconds}"]
    if options.ssh_port:
        arguments += ["-p", str(options.ssh_port)]
    if options.ssh_identity_file:
        # MPI splits the arguments at spaces and passes them to a remote shell, so link the key
        # to a path without special characters.
        link = temp_directory / "identity"
        with contextlib.suppress(FileExistsError):
            link.symlink_to(options.ssh_identity_file)
        arguments += ["-i", str(link)]
    if user_arguments := _get_first_variable(_SSH_VARIABLES):
        arguments.append(user_arguments)
    return " ".join(arguments)


def _get_first_variable(names: tuple[str, ...]) -> str | None:
    """Return the first non-empty value among the environment variables in `names`."""
    return next(filter(None, map(os.environ.get, names)), None)
