"""`hvd_accum.run`, which runs a Python function as a job. Each rank runs this module."""

import collections
import hashlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from .flags import ALL_FLAGS
from .supervisor import make_parent_death_hook

_Result = TypeVar("_Result")

#: The keywords of `horovod.run` that are not named after their flags.
_KEYWORD_TO_FLAG = {
    "np": "-np",
    "slots": "--slots-per-host",
    "cooldown_range": "--blacklist-cooldown-range",
    "use_gloo": "--gloo",
    "use_mpi": "--mpi",
    "network_interface": "--network-interfaces",
}
_ERROR_LINE_COUNT = 40
#: Identifies the call for an elastic state, because the ranks' `sys.argv` differs in every launch.
CALL_VARIABLE = "HVD_ACCUM_CALL"


def run(
    func: Callable[..., _Result],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    *,
    np: int | None = None,
    hosts: str | list[str] | None = None,
    hostfile: str | os.PathLike[str] | None = None,
    host_discovery_script: str | os.PathLike[str] | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
    max_restarts: int | None = None,
    start_timeout: float | None = None,
    output_filename: str | os.PathLike[str] | None = None,
    verbose: bool = False,
    executable: str | None = None,
    **flags: object,
) -> list[_Result]:
    """Call `func(*args, **kwargs)` on each rank of a new job, and return the results by rank.

    The function and its results are serialized with cloudpickle into a temporary directory. For
    a job on several hosts, that is inside the working directory, which the hosts must share.

    Args:
        func: The function that each rank calls.
        args: The positional arguments of `func`.
        kwargs: The keyword arguments of `func`.
        num_proc: The number of ranks. Default: 1.
        np: An alias of `num_proc`, which takes precedence.
        hosts: The hosts and their slots, as in `"host1:4,host2:4"`. Default: this host, or the
            nodes of the Slurm allocation.
        hostfile: A file that lists the hosts, as an alternative to `hosts`.
        host_discovery_script: A script that prints the current hosts. It makes the job elastic.
        min_np: The minimum number of ranks. It makes the job elastic.
        max_np: The maximum number of ranks of an elastic job. Default: all slots.
        max_restarts: The maximum number of restarts after a failure.
        start_timeout: The seconds within which all ranks must start. Default: 30.
        output_filename: A directory for copies of each rank's stdout and stderr.
        verbose: Whether to print the `mpirun` command.
        executable: The Python interpreter of the ranks. Default: `sys.executable`.
        **flags: Any other flag of the launcher, with underscores for hyphens, as in `ssh_port=22`.

    Returns:
        The return value of `func` on each rank, in rank order.

    Raises:
        RuntimeError: If the job fails. The message contains the last lines of its output.

    Example:
        ```python
        def get_rank():
            import hvd_accum as hvd

            hvd.init()
            return hvd.rank()


        assert hvd.run(get_rank, np=2) == [0, 1]
        ```
    """
    python = executable or sys.executable
    flags |= {
        "np": np,
        "hosts": hosts,
        "hostfile": hostfile,
        "host_discovery_script": host_discovery_script,
        "min_np": min_np,
        "max_np": max_np,
        "max_restarts": max_restarts,
        "start_timeout": start_timeout,
        "output_filename": output_filename,
        "verbose": bool(verbose),
    }
    arguments = ["-np", str(num_proc or 1), *_convert_to_arguments(flags)]
    may_be_remote = hosts or hostfile or host_discovery_script or "SLURM_JOB_ID" in os.environ
    parent_directory = os.getcwd() if may_be_remote else None
    with tempfile.TemporaryDirectory(prefix=".hvd-accum-", dir=parent_directory) as directory_name:
        directory = Path(directory_name)
        pickled_call = cloudpickle.dumps((func, tuple(args), dict(kwargs or {})))
        import_paths = sys.path if python == sys.executable else _get_user_import_paths()
        (directory / "call").write_bytes(pickle.dumps((import_paths, pickled_call)))
        rank_command = [python, "-m", __name__, directory_name]
        _run_launcher([python, "-m", __package__, *arguments, *rank_command])
        size = int((directory / "size").read_text())
        return [pickle.loads((directory / str(rank)).read_bytes()) for rank in range(size)]


def _get_user_import_paths() -> list[str]:
    """Return `sys.path` without this interpreter's libraries, which would shadow another's."""
    return [path for path in sys.path if not path.startswith((sys.prefix, sys.base_prefix))]


def _convert_to_arguments(flags: Mapping[str, object]) -> list[str]:
    """Convert the keywords in `flags` to command-line arguments. None and False are omitted."""
    known_flags = {name for flag in ALL_FLAGS for name in flag.names.split()}
    arguments = []
    for keyword, value in flags.items():
        flag = _KEYWORD_TO_FLAG.get(keyword, f"--{keyword.replace('_', '-')}")
        if flag not in known_flags:
            raise TypeError(
                f"run() got an unexpected keyword argument {keyword!r}. "
                "Pass only flags that `hvd-accum-run --help` lists."
            )
        if value is None or value is False:
            continue
        if value is True:
            arguments.append(flag)
        elif flag == "--blacklist-cooldown-range" and isinstance(value, Iterable):
            arguments += [flag, *map(str, value)]
        else:
            arguments.append(f"{flag}={','.join(value) if isinstance(value, list) else value}")
    return arguments


def _run_launcher(command: list[str]) -> None:
    """Run `command` and copy its output to `sys.stdout`, the only output that a notebook shows."""
    last_lines = collections.deque[str](maxlen=_ERROR_LINE_COUNT)
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        preexec_fn=make_parent_death_hook(signal.SIGTERM),
    ) as launcher:
        try:
            for line in launcher.stdout or ():
                last_lines.append(line)
                print(line, end="", flush=True)
        except BaseException:
            launcher.terminate()
            raise
    if launcher.returncode:
        raise RuntimeError(
            f"The job exited with status {launcher.returncode}:\n{''.join(last_lines)}"
        )


def _execute_call(directory: Path) -> None:
    """Run the pickled call in `directory` on this rank, and write its result there."""
    if not directory.is_dir():
        sys.exit(f"{directory} does not exist on this host. Call run() in a shared directory.")
    import_paths, pickled_call = pickle.loads((directory / "call").read_bytes())
    sys.path[:] = dict.fromkeys([*import_paths, *sys.path])
    func, args, kwargs = pickle.loads(pickled_call)
    # cloudpickle gives each class of `__main__` a random id, and a notebook's path has its pid.
    normalized_call = re.sub(rb"[0-9a-f]{32}|ipykernel_\d+", b"", pickled_call)
    digest = hashlib.blake2b(normalized_call, digest_size=6)
    os.environ[CALL_VARIABLE] = f"run-{digest.hexdigest()}"
    result = func(*args, **kwargs)
    rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]
    (directory / rank).write_bytes(cloudpickle.dumps(result))
    if rank == "0":
        (directory / "size").write_text(os.environ["HVD_ACCUM_SIZE"])


if __name__ == "__main__":
    _execute_call(Path(sys.argv[1]))
