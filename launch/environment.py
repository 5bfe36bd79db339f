"""The environment that ranks start with."""

import json
import os
import re
import shutil
import sys
import uuid

from .errors import LaunchError
from .flags import Options
from .supervisor import INTERFACES_VARIABLE, JOB_VARIABLE, JobSpec

#: The same for all attempts of one launch.
_LAUNCH_ID = uuid.uuid4().hex

# The command is sent in one environment variable, which Linux limits to 128 KiB.
MAX_JOB_BYTES = 120_000

_OPTION_TO_VARIABLE = {
    "timeline_filename": "HOROVOD_TIMELINE",
    "stall_check_warning_time_seconds": "HOROVOD_STALL_CHECK_TIME_SECONDS",
    "stall_check_shutdown_time_seconds": "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS",
    "log_level": "HOROVOD_LOG_LEVEL",
}
#: These variables hold the negation of their option.
_NEGATED_OPTION_TO_VARIABLE = {
    "stall_check": "HOROVOD_STALL_CHECK_DISABLE",
    "log_with_timestamp": "HOROVOD_LOG_HIDE_TIME",
}
_TCP_ONLY_SETTINGS = {
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET": "Socket",  # NCCL_IB_DISABLE does not apply to network plugins.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^openib,ofi,uct,usnic",
    "FI_PROVIDER": "tcp",
    "UCX_TLS": "tcp,self,sm",
}
# These describe the launcher's own host or process.
_UNFORWARDED_PATTERN = re.compile(
    r".*CUDA_VISIBLE_DEVICES|HOSTNAME|OLDPWD|_|SSH_.*|PMIX?_(?!MCA_).*|OMPI_(?!MCA_).*"
    r"|SLURMD_NODENAME|SLURM_(NODEID|PROCID|LOCALID|GTIDS|TASK_PID|TOPOLOGY_.*|.*_ON_NODE|JOB_GPUS)"
)


def build_search_path() -> str:
    """Return PATH, with this interpreter's directory prepended if PATH does not contain it."""
    directories, python_directory = os.get_exec_path(), os.path.dirname(sys.executable)
    if python_directory not in directories:
        directories.insert(0, python_directory)
    return os.pathsep.join(directories)


def build_job_environment(
    options: Options, size: int, is_elastic: bool, restart_count: int
) -> dict[str, str]:
    environment = {"PYTHONUNBUFFERED": "1", **os.environ, "PATH": build_search_path()}
    environment |= {"HVD_ACCUM_SIZE": str(size), "HVD_ACCUM_ELASTIC": "1" if is_elastic else ""}
    environment |= {"HVD_ACCUM_LAUNCH_ID": _LAUNCH_ID, "HVD_ACCUM_RESTARTS": str(restart_count)}
    for option, variable in _OPTION_TO_VARIABLE.items():
        if (value := getattr(options, option)) is not None:
            environment[variable] = str(value)
    for option, variable in _NEGATED_OPTION_TO_VARIABLE.items():
        if (value := getattr(options, option)) is not None:
            environment[variable] = "0" if value else "1"
    if interfaces := options.network_interfaces:
        environment[INTERFACES_VARIABLE] = interfaces
        environment["NCCL_SOCKET_IFNAME"] = f"={interfaces}"  # Without "=", names are prefixes.
        environment["FI_TCP_IFACE"] = interfaces.partition(",")[0]
    if options.tcp:
        environment.update(_TCP_ONLY_SETTINGS)
    environment[JOB_VARIABLE] = _serialize_job(options.command, environment["PATH"])
    return environment


def list_forwarded_variables(environment: dict[str, str]) -> list[str]:
    """Return the names in `environment` that remote ranks receive, excluding shell functions."""
    return sorted(
        name
        for name in environment
        if name.isascii() and name.isidentifier() and not _UNFORWARDED_PATTERN.fullmatch(name)
    )


def check_working_directory() -> None:
    try:
        os.getcwd()
    except FileNotFoundError:
        raise LaunchError(
            "the working directory has been deleted; cd to an existing directory"
        ) from None


def check_command(command: list[str]) -> None:
    """Raise `LaunchError` if this host cannot execute the program of `command`."""
    if not shutil.which(command[0], path=build_search_path()):
        hint = f"; try `python {command[0]}`" if command[0].endswith(".py") else ""
        raise LaunchError(f"{command[0]!r} is not a program on PATH or an executable file{hint}")


def _serialize_job(command: list[str], path: str) -> str:
    job = json.dumps(JobSpec(command, path, os.getcwd()))
    if len(job) > MAX_JOB_BYTES:
        raise LaunchError(
            f"the command has {len(job):,} bytes and the limit is {MAX_JOB_BYTES:,}; "
            "pass long arguments in a file"
        )
    return job
