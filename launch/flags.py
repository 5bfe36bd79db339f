"""The launcher's flags: those of Horovod's launcher, each supported, ignored or rejected."""

import argparse
import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, NoReturn

from .console import write_unbuffered
from .errors import LaunchError
from .hosts import MAX_RANKS
from .value_parsers import (
    LOG_LEVELS,
    make_integer_parser,
    parse_command,
    parse_existing_file,
    parse_interfaces,
    parse_log_level,
    parse_number,
    parse_path,
    parse_timeout,
    split_arguments,
)


class Options(argparse.Namespace):
    """The parsed command line, with one attribute per flag, which is None if it was not specified.

    Only the attributes that are read by name are declared. `cli` requires `num_proc` and sets the
    default of `start_timeout` before it starts a job.
    """

    command: list[str]
    num_proc: int
    start_timeout: float
    hosts: str | None
    hostfile: str | None
    ssh_port: int | None
    ssh_identity_file: str | None
    network_interface: list[str] | None
    network_interfaces: str | None
    max_restarts: int | None
    grace_seconds: float | None
    config_file: str | None
    output_filename: str | None
    prefix_output_with_timestamp: bool | None
    mpi: bool | None
    gloo: bool | None
    mpi_args: list[str] | None
    binding_args: list[str] | None
    tcp: bool | None
    verbose: bool | None
    check_build: bool | None
    host_discovery_script: list[str] | None
    min_np: int | None
    max_np: int | None
    slots_per_host: int | None
    elastic_timeout: float | None
    reset_limit: int | None
    blacklist_cooldown_range: list[float] | None


@dataclass(frozen=True)
class Flag:
    #: The spellings, separated by spaces. The first long one names the option.
    names: str
    #: None for a boolean flag, which takes no value.
    parse_value: Callable[[str], object] | None = None
    help: str | None = None
    #: The spellings that set a boolean flag to False.
    negated_names: str = ""
    config_key: str | None = None
    value_count: int | None = None

    @property
    def name(self) -> str:
        return next(name for name in self.names.split() if name.startswith("--"))

    @property
    def option_name(self) -> str:
        """The attribute of `Options` that holds the value."""
        return self.name[2:].replace("-", "_")


def _make_boolean_flag(name: str, config_key: str | None = None, help: str | None = None) -> Flag:
    return Flag(name, None, help, f"--no-{name[2:]}", config_key)


def _make_ignored_flag(
    name: str, section: str, parse_value: Callable[[str], object] | None = parse_number
) -> Flag:
    """Return a flag without help text, whose config key is derived from `section` and `name`."""
    key = f"{section}.{name[2:].removeprefix(f'{section}-').replace('-', '_')}"
    return Flag(name, parse_value, config_key=key) if parse_value else _make_boolean_flag(name, key)


_parse_rank_count = make_integer_parser(1, MAX_RANKS)

GENERAL_FLAGS = [
    Flag("-np --num-proc", _parse_rank_count, "number of ranks"),
    Flag("-H --hosts", str, "hosts and their slots, as in host1:4,host2:4 (default: this host)"),
    Flag(
        "-hostfile --hostfile",
        parse_path,
        "file with a `host slots=4`, `host:4` or `host` per line",
    ),
    Flag("-p --ssh-port", make_integer_parser(1, 65535), "ssh port of all hosts"),
    Flag("-i --ssh-identity-file", parse_existing_file, "private key for ssh"),
    Flag("--network-interfaces", parse_interfaces, "interfaces for MPI and NCCL, as in eth0,eth1"),
    Flag("--start-timeout", parse_timeout, "seconds for all ranks to start (default: 30)"),
    Flag(
        "--max-restarts",
        make_integer_parser(0, 10000),
        "maximum number of restarts after a failure",
    ),
    Flag("--grace-seconds", parse_number, "seconds for the ranks to save on SIGTERM (default: 25)"),
    Flag(
        "--config-file", parse_path, "YAML file in Horovod's format; the command line overrides it"
    ),
    Flag("--output-filename", parse_path, "directory for copies of each rank's stdout and stderr"),
    Flag(
        "-prefix-timestamp --prefix-output-with-timestamp",
        None,
        "prefix each line with a timestamp",
    ),
    Flag(
        "--timeline-filename",
        parse_path,
        "write a trace of all ranks, for Perfetto",
        config_key="timeline.filename",
    ),
    _make_boolean_flag(
        "--stall-check", "stall_check.enabled", "warn about ranks that stall a collective"
    ),
    Flag(
        "--stall-check-warning-time-seconds",
        parse_number,
        "seconds before a stall warning (default: 60)",
        config_key="stall_check.warning_time_seconds",
    ),
    Flag(
        "--stall-check-shutdown-time-seconds",
        parse_number,
        "seconds before a stalled job is terminated (default: 0, never)",
        config_key="stall_check.shutdown_time_seconds",
    ),
    Flag("--log-level", parse_log_level, ", ".join(LOG_LEVELS), config_key="logging.level"),
    Flag(
        "--log-with-timestamp --no-log-hide-timestamp",
        None,
        "prefix the library's log lines with a timestamp",
        "--log-without-timestamp --log-hide-timestamp",
        "logging.with_timestamp",
    ),
    Flag("--mpi", None, "use MPI, which is the default"),
    Flag(
        "--mpi-args",
        split_arguments,
        'extra arguments for mpirun, as in --mpi-args="--map-by node"',
    ),
    Flag("--binding-args", split_arguments, "mpirun's arguments for CPU binding (default: none)"),
    Flag("--tcp", None, "use TCP between hosts, not InfiniBand"),
    Flag("--verbose", None, "print the mpirun command"),
    Flag("-cb --check-build", None, "report the installed components and any problems"),
]

ELASTIC_FLAGS = [
    Flag(
        "--host-discovery-script",
        parse_command,
        "script that prints a `host:slots` line for each host",
    ),
    Flag(
        "--min-np --min-num-proc",
        _parse_rank_count,
        "minimum ranks of an elastic job (default: -np)",
    ),
    Flag(
        "--max-np --max-num-proc",
        _parse_rank_count,
        "maximum ranks of an elastic job (default: all slots)",
    ),
    Flag(
        "--slots-per-host", _parse_rank_count, "slots of a host listed without a count (default: 1)"
    ),
    Flag("--elastic-timeout", parse_number, "seconds to wait for enough hosts (default: 600)"),
    Flag("--reset-limit", make_integer_parser(0, 10**6), "maximum restarts of an elastic job"),
    Flag(
        "--blacklist-cooldown-range",
        parse_timeout,
        "minimum and maximum seconds to blacklist a failing host (default: permanently)",
        value_count=2,
    ),
]

#: By the reason why they have no effect.
IGNORED_FLAGS = {
    "gradients are reduced once per window, with no fusion cycle to tune": [
        _make_ignored_flag("--fusion-threshold-mb", "params"),
        _make_ignored_flag("--cycle-time-ms", "params"),
        _make_ignored_flag("--cache-capacity", "params"),
        _make_ignored_flag("--timeline-mark-cycles", "timeline", None),
        _make_boolean_flag("--autotune", "autotune.enabled"),
        _make_ignored_flag("--autotune-log-file", "autotune", str),
        _make_ignored_flag("--autotune-warmup-samples", "autotune"),
        _make_ignored_flag("--autotune-steps-per-sample", "autotune"),
        _make_ignored_flag("--autotune-bayes-opt-max-samples", "autotune"),
        _make_ignored_flag("--autotune-gaussian-process-noise", "autotune"),
    ],
    "gradients are always reduced within each host first": [
        _make_ignored_flag("--hierarchical-allreduce", "params", None),
        _make_ignored_flag("--hierarchical-allgather", "params", None),
        _make_ignored_flag("--torus-allreduce", "params", None),
    ],
    "Horovod's background thread and its streams are not used": [
        _make_ignored_flag("--mpi-threads-disable", "library_options", None),
        _make_ignored_flag("--num-nccl-streams", "library_options"),
        _make_ignored_flag("--thread-affinity", "library_options", str),
    ],
    "Gloo is not used": [_make_ignored_flag("--gloo-timeout-seconds", "library_options")],
    "no host checks are cached": [Flag("--disable-cache")],
}

#: By the error message.
UNSUPPORTED_FLAGS = {
    "this launcher starts MPI jobs only. Use --mpi, or real Horovod's launcher": [Flag("--gloo")],
    "run jsrun directly, as in `jsrun -n 8 python train.py`": [Flag("--jsrun")],
}

ALL_FLAGS = [
    flag
    for group in (
        GENERAL_FLAGS,
        ELASTIC_FLAGS,
        *IGNORED_FLAGS.values(),
        *UNSUPPORTED_FLAGS.values(),
    )
    for flag in group
]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LaunchError(f"{message} (--help lists the flags)")

    def print_help(self, file: object = None) -> None:
        write_unbuffered("stdout", self.format_help().encode())


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        write_unbuffered("stdout", f"hvd-accum {version('hvd-accum')}\n".encode())
        parser.exit()


def parse_arguments(arguments: list[str]) -> Options:
    """Parse the command line `arguments`. An option that they do not specify is None."""
    parser = _Parser(
        usage="%(prog)s -np N [options] command ...",
        description="Start N ranks of a command under MPI.",
        epilog="Horovod's tuning flags are accepted and ignored. "
        "Its Gloo and jsrun flags are rejected.",
    )
    parser.add_argument("-v", "--version", action=_VersionAction, nargs=0, help="print the version")
    for flag in ALL_FLAGS:
        _add_flag(parser, flag)
    parser.add_argument(
        "--network-interface", action="append", type=parse_interfaces, help=argparse.SUPPRESS
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the command that each rank runs")
    options = parser.parse_args(arguments, Options())
    if options.command[:1] == ["--"]:
        del options.command[0]
    if options.network_interface:  # The older spelling, which is repeated for each interface.
        interfaces = [*options.network_interface, options.network_interfaces]
        options.network_interfaces = ",".join(filter(None, interfaces))
    return options


def list_specified_flags(options: Options, flags: list[Flag]) -> list[str]:
    """Return the names of those `flags` that have a value in `options`."""
    return [flag.name for flag in flags if getattr(options, flag.option_name) is not None]


def _add_flag(parser: argparse.ArgumentParser, flag: Flag) -> None:
    add_argument = functools.partial(parser.add_argument, dest=flag.option_name)
    names, help_text = flag.names.split(), flag.help or argparse.SUPPRESS
    if flag.parse_value:
        add_argument(
            *names, type=flag.parse_value, nargs=flag.value_count, metavar="VALUE", help=help_text
        )
        return
    add_argument(*names, action="store_const", const=True, help=help_text)
    if flag.negated_names:
        help_text = f"the opposite of {flag.name}" if flag.help else argparse.SUPPRESS
        add_argument(*flag.negated_names.split(), action="store_const", const=False, help=help_text)
