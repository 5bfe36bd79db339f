"""The environment variables that a launcher sets: ours, mpirun, srun or Horovod's."""

import contextlib
import os
import signal

# In order of precedence: an mpirun inside a Slurm step overrides the step. SLURM_NTASKS is
# omitted, as it is also set in a batch script, which is one process.
_SIZE_VARIABLES = (
    "HVD_ACCUM_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "HOROVOD_SIZE",
    "SLURM_STEP_NUM_TASKS",
)


def get_declared_size() -> tuple[int, str] | None:
    """Return the number of ranks that were started, and the variable that holds it."""
    name = next(filter(os.environ.get, _SIZE_VARIABLES), None)
    return (int(os.environ[name]), name) if name else None


def has_peers() -> bool:
    declared = get_declared_size()
    return declared[0] > 1 if declared else "PMIX_RANK" in os.environ


def is_elastic() -> bool:
    return bool(os.environ.get("HVD_ACCUM_ELASTIC"))


def is_restarted() -> bool:
    """Return whether the launcher or Slurm has restarted this job."""
    return any(int(os.environ.get(n) or 0) for n in ("HVD_ACCUM_RESTARTS", "SLURM_RESTART_COUNT"))


def signal_mpi_init() -> None:
    """Signal the launcher, so that it ends the job if another rank exits before `MPI_Init`."""
    if "PMIX_RANK" not in os.environ and "PMI_FD" not in os.environ:
        # Open MPI 5 then starts as a singleton, and would leak its segment in /dev/shm.
        os.environ.setdefault("OMPI_MCA_btl", "^sm")
    if supervisor := os.environ.get("HVD_ACCUM_SUPERVISOR_PID"):
        with contextlib.suppress(OSError):
            os.kill(int(supervisor), signal.SIGWINCH)


def require_size(engine_name: str, size: int) -> None:
    """Raise `RuntimeError` if `size` differs from the number of ranks that were started."""
    declared = get_declared_size()
    if declared is None or declared[0] == size:
        return
    count, variable = declared
    if variable == "HOROVOD_SIZE":
        fix = "Horovod's Gloo mode has no MPI world: call Horovod's own init() first, or use --mpi."
    elif variable.startswith("SLURM"):
        fix = "Start it with `srun --mpi=pmix` (Open MPI) or `srun --mpi=pmi2` (MPICH)."
    else:
        fix = "The mpirun is not from the MPI that mpi4py loads: see `horovodrun --check-build`."
    raise RuntimeError(
        f"The launcher started {count} ranks ({variable}={count}), but the {engine_name} engine's "
        f"world has {size}, so the ranks would not synchronize. {fix}"
    )
