"""The entry points: `hvd-accum-run`, and `horovodrun`, which delegates to Horovod if it works."""

import functools
import math
import os
import shlex
import signal
import socket
import sys
import tempfile
from argparse import ArgumentTypeError
from pathlib import Path

from . import flags, hosts, real_horovod, slurm
from .attempt_config import AttemptConfig
from .check_build import check_build
from .config_file import apply_config_file
from .console import log_message
from .discovery import HostDiscovery, run_discovery_script
from .environment import (
    build_job_environment,
    check_command,
    check_working_directory,
    list_forwarded_variables,
)
from .errors import LaunchError
from .find_mpi import MPICH, MpiComponent, find_library, find_mpirun
from .flags import Options
from .host_pool import ElasticHostPool, HostPool
from .job import run_job
from .mpirun import build_login_command, build_mpirun_command
from .supervisor import to_shell_status
from .value_parsers import parse_timeout


def main(arguments: list[str] | None = None) -> int:
    """Run `hvd-accum-run` with `arguments` or `sys.argv`, and return its exit status."""
    return _run_cli(arguments, prefer_horovod=False)


def horovodrun(arguments: list[str] | None = None) -> int:
    """Run Horovod's launcher if it is installed and supports `arguments`, and otherwise `main`."""
    return _run_cli(arguments, prefer_horovod=True)


def _run_cli(arguments: list[str] | None, prefer_horovod: bool) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        check_working_directory()
        options = flags.parse_arguments(arguments)
        if options.check_build:
            return check_build()
        if prefer_horovod and _can_use_horovod_launcher(options):
            real_horovod.exec_launcher(arguments, options)
        return _launch_job(options)
    except KeyboardInterrupt:
        return to_shell_status(-signal.SIGINT)
    except BrokenPipeError:
        return to_shell_status(-signal.SIGPIPE)
    except (LaunchError, OSError) as error:
        log_message(f"error: {error}")
        return 2


def _can_use_horovod_launcher(options: Options) -> bool:
    if not real_horovod.is_installed():
        return False
    if feature := _find_feature_missing_in_horovod(options):
        log_message(f"Horovod's launcher does not support {feature}; using hvd-accum-run")
        return False
    if error := real_horovod.get_launcher_error(options):
        log_message(f"Horovod's launcher is unusable; using hvd-accum-run. Cause: {error}")
    return error is None


def _find_feature_missing_in_horovod(options: Options) -> str | None:
    if options.max_restarts is not None:
        return "--max-restarts"
    if options.grace_seconds is not None:
        return "--grace-seconds"
    if _is_elastic(options) and not options.gloo:
        return "elastic mode under MPI"
    return None


def _launch_job(options: Options) -> int:
    if options.config_file:
        apply_config_file(options, options.config_file)
    _validate_options(options)
    options.start_timeout = options.start_timeout or _read_timeout("HOROVOD_START_TIMEOUT", 30)
    with tempfile.TemporaryDirectory(prefix="hvd-accum-") as directory_name:
        temp_directory = Path(directory_name)
        pool = _create_host_pool(options, temp_directory)
        mpirun = find_mpirun(find_library())
        for reason, ignored_flags in flags.IGNORED_FLAGS.items():
            if names := flags.list_specified_flags(options, ignored_flags):
                log_message(f"{', '.join(names)}: ignored, because {reason}")
        build_config = functools.partial(
            _build_attempt_config, options, mpirun, pool, temp_directory
        )
        return run_job(options, pool, build_config)


def _build_attempt_config(
    options: Options,
    mpirun: MpiComponent,
    pool: HostPool,
    temp_directory: Path,
    rank_hosts: list[str],
    restart_count: int,
) -> AttemptConfig:
    environment = build_job_environment(options, len(rank_hosts), pool.is_elastic, restart_count)
    variable_names = list_forwarded_variables(environment)
    command = build_mpirun_command(mpirun, options, rank_hosts, variable_names, temp_directory)
    if options.verbose:
        log_message(f"{mpirun} starts {shlex.join(options.command)} with: {shlex.join(command)}")
    # A job that cannot restart has no heartbeat timeout, because the network may recover.
    can_restart = pool.is_elastic or options.max_restarts
    heartbeat_timeout = _read_timeout("HVD_ACCUM_SILENCE_SECONDS", 60) if can_restart else math.inf
    return AttemptConfig(
        mpirun_command=command,
        environment=environment,
        rank_hosts=rank_hosts,
        notified_rank_count=1 if mpirun.vendor == MPICH else len(rank_hosts),
        is_local=set(rank_hosts) <= {"localhost", "127.0.0.1", socket.gethostname()},
        start_timeout=options.start_timeout,
        grace_seconds=25 if options.grace_seconds is None else options.grace_seconds,
        heartbeat_timeout=heartbeat_timeout,
        get_target_hosts=pool.get_target_hosts,
        is_host_available=pool.is_host_available,
    )


def _is_elastic(options: Options) -> bool:
    return bool(options.host_discovery_script or options.min_np)


def _create_host_pool(options: Options, temp_directory: Path) -> HostPool:
    if not _is_elastic(options):
        return HostPool(options.num_proc, _get_static_hosts(options))
    if options.elastic_timeout is None:
        options.elastic_timeout = _read_timeout("HOROVOD_ELASTIC_TIMEOUT", 600)
    build_login = functools.partial(build_login_command, options, temp_directory)
    if script := options.host_discovery_script:
        list_hosts = functools.partial(run_discovery_script, script, options.slots_per_host or 1)
        discovery = HostDiscovery(list_hosts, build_login, is_dynamic=True)
    else:
        discovery = HostDiscovery(_get_static_hosts(options).copy, build_login, is_dynamic=False)
    return ElasticHostPool(options, discovery)


def _validate_options(options: Options) -> None:
    errors = [
        f"{', '.join(names)}: {reason}"
        for reason, unsupported_flags in flags.UNSUPPORTED_FLAGS.items()
        if (names := flags.list_specified_flags(options, unsupported_flags))
    ]
    if errors:
        raise LaunchError("; ".join(errors))
    if options.num_proc is None or not options.command:
        missing = "the command" if options.num_proc else "-np"
        raise LaunchError(f"{missing} is missing. Example: horovodrun -np 4 python train.py")
    host_flags = {
        "-H": options.hosts,
        "--hostfile": options.hostfile,
        "--host-discovery-script": options.host_discovery_script,
    }
    host_sources = [name for name, value in host_flags.items() if value is not None]
    if len(host_sources) > 1:
        raise LaunchError(f"{' and '.join(host_sources)} are mutually exclusive; pass only one")
    elastic_names = flags.list_specified_flags(options, flags.ELASTIC_FLAGS)
    if elastic_names and not _is_elastic(options):
        raise LaunchError(
            f"{', '.join(elastic_names)}: an elastic job needs --host-discovery-script or --min-np"
        )
    if not host_sources:
        check_command(options.command)


def _get_static_hosts(options: Options) -> hosts.HostSlots:
    """Return the hosts of --hostfile, -H or the Slurm allocation, or else this host."""
    default_slots = options.slots_per_host or 1
    if options.hostfile is not None:
        return hosts.read_hostfile(options.hostfile, default_slots)
    if options.hosts is not None:
        return hosts.parse_host_list(options.hosts, default_slots)
    allocated_hosts = slurm.get_host_slots(options.num_proc) if slurm.list_nodes() else {}
    if allocated_hosts.keys() <= {os.environ.get("SLURMD_NODENAME"), socket.gethostname()}:
        return {"localhost": options.num_proc}
    return allocated_hosts


def _read_timeout(variable: str, default: int) -> float:
    """Return the seconds in the environment variable `variable`, or `default` if it is unset."""
    try:
        return parse_timeout(os.environ.get(variable) or str(default))
    except ArgumentTypeError as error:
        raise LaunchError(f"{variable}: {error}") from None
