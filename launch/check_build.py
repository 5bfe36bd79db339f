"""--check-build: a report of the installed components, the engine of a job, and any problems."""

import os
import platform
import re
import shutil
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from . import real_horovod
from .console import write_unbuffered
from .errors import LaunchError
from .find_mpi import find_library, find_mpirun, identify_mpirun
from .probe import ProbeError, capture_output, get_last_error_line, run_probe

_Info = TypeVar("_Info")

_TENSORFLOW_PROBE = """
import tensorflow as tf
gpu_names = [
    tf.config.experimental.get_device_details(gpu).get("device_name", gpu.name)
    for gpu in tf.config.list_physical_devices("GPU")
]
try:
    import keras
    result = tf.__version__, gpu_names, keras.__version__, keras.backend.backend(), None
except Exception as error:
    result = tf.__version__, gpu_names, None, None, f"{type(error).__name__}: {error}"
"""
_HOROVOD_PROBE = """
import horovod, horovod.tensorflow as hvd
built = {"MPI": hvd.mpi_built(), "Gloo": hvd.gloo_built(), "NCCL": hvd.nccl_built()}
result = horovod.__version__, [name for name in built if built[name]]
"""
_NCCL_PROBE = """
import importlib.util
result = None
if importlib.util.find_spec("nccl"):
    import nccl.core
    versions = nccl.core.get_version()
    if versions.libnccl is None:
        raise ImportError("nccl4py finds no libnccl.so.2")
    result = str(versions.libnccl.version), str(versions.libnccl.path), str(versions.nccl4py)
"""
_TRIAL_JOB_CODE = (
    "from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 2, 'world size is 1'"
)
_MIN_TENSORFLOW_VERSION = (2, 15)
_MIN_NCCL_VERSION = (2, 23)  # nccl4py starts every communicator with ncclCommInitRankScalable.
_INSTALL_GPU_HINT = "Run: pip install 'hvd-accum[gpu]'"


class _TensorFlowInfo(NamedTuple):
    version: str
    gpu_names: list[str]
    keras_version: str | None
    keras_backend: str | None
    keras_import_error: str | None


class _HorovodInfo(NamedTuple):
    version: str
    #: Those of MPI, Gloo and NCCL that Horovod was built with.
    backends: list[str]


class _NcclInfo(NamedTuple):
    version: str
    path: str
    nccl4py_version: str


@dataclass
class _Report:
    rows: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def check_build() -> int:
    """Print the report, and return the exit status: 1 if it lists a problem, otherwise 0."""
    report = _Report({"Python": f"{platform.python_version()} ({sys.executable})"})
    with ThreadPoolExecutor() as pool:
        tensorflow_future = pool.submit(_probe_package, _TENSORFLOW_PROBE, _TensorFlowInfo)
        horovod_future = pool.submit(_probe_package, _HOROVOD_PROBE, _HorovodInfo)
        nccl_future = pool.submit(_probe_package, _NCCL_PROBE, _NcclInfo)
        mpi_report = _check_mpi()
        has_gpus = _check_tensorflow(report, tensorflow_future.result())
        report.rows.update(mpi_report.rows)
        report.problems += mpi_report.problems
        horovod_backends = _check_horovod(report, horovod_future.result())
        has_nccl = _check_nccl(report, nccl_future.result(), has_gpus)
    _check_engine(report, has_gpus, has_nccl, horovod_backends)
    lines = [f"{name:<12}{text}" for name, text in report.rows.items()]
    lines += ["", "Problems:" if report.problems else "No problems found."]
    lines += [f"- {problem}" for problem in report.problems]
    write_unbuffered("stdout", os.fsencode("\n".join(lines) + "\n"))
    return 1 if report.problems else 0


def _probe_package(code: str, info_type: Callable[..., _Info]) -> _Info | ProbeError | None:
    """Return the result of the probe `code` as an `info_type`, its error, or None if it is None."""
    try:
        fields = run_probe(code)
    except ProbeError as error:
        return error
    return None if fields is None else info_type(*fields)


def _parse_version(version: str) -> tuple[int, ...]:
    """Return the major and minor numbers of `version`."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _check_tensorflow(report: _Report, info: _TensorFlowInfo | ProbeError | None) -> bool:
    """Add TensorFlow, Keras and the GPUs to `report`, and return whether there is a GPU."""
    if not isinstance(info, _TensorFlowInfo):
        report.rows.update(TensorFlow="does not load", Keras="unknown", GPUs="unknown")
        report.problems.append(f"TensorFlow does not load ({info}). Run: pip install tensorflow")
        return False
    report.rows["TensorFlow"] = info.version
    if _parse_version(info.version) < _MIN_TENSORFLOW_VERSION:
        report.problems.append(
            f"TensorFlow {info.version} is older than 2.15. Run: pip install -U tensorflow"
        )
    if info.keras_version:
        report.rows["Keras"] = f"{info.keras_version}, on {info.keras_backend}"
    else:
        report.rows["Keras"] = f"does not load ({info.keras_import_error})"
    if info.keras_backend != "tensorflow":
        install_hint = "" if info.keras_version else ", and run: pip install keras"
        report.problems.append(
            f"Keras must run on TensorFlow. Set KERAS_BACKEND=tensorflow{install_hint}"
        )
    if info.keras_version and (3, 0) <= _parse_version(info.keras_version) < (3, 7):
        report.problems.append(
            f"Keras must be version 2, or 3 from 3.7 on, got {info.keras_version}. "
            "Run: pip install 'keras>=3.7'"
        )
    report.rows["GPUs"] = ", ".join(info.gpu_names) or "none"
    are_gpus_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not info.gpu_names and not are_gpus_hidden and _has_nvidia_gpu():
        report.problems.append(
            f"nvidia-smi lists a GPU that TensorFlow does not detect. {_INSTALL_GPU_HINT}"
        )
    return bool(info.gpu_names)


def _has_nvidia_gpu() -> bool:
    try:
        return capture_output(["nvidia-smi", "--list-gpus"]).stdout.startswith("GPU")
    except ProbeError:
        return False


def _check_mpi() -> _Report:
    """Find the MPI library and its mpirun, and run a test job of 2 ranks."""
    report = _Report({"mpi4py": "no MPI", "mpirun": "none"})
    try:
        library = find_library()
        report.rows["mpi4py"] = str(library)
        mpirun = find_mpirun(library)
        report.rows["mpirun"] = f"{mpirun}, the same MPI as mpi4py's"
        default_path = shutil.which("mpirun")
        default_mpirun = identify_mpirun(default_path) if default_path else None
        if default_mpirun and not default_mpirun.is_compatible(library):
            report.rows["On PATH"] = f"{default_mpirun}, a different MPI: do not run it directly"
        trial = capture_output(
            [sys.executable, "-m", __package__, "-np", "2", sys.executable, "-c", _TRIAL_JOB_CODE]
        )
        report.rows["Trial job"] = "failed" if trial.returncode else "passed on 2 ranks"
        if trial.returncode:
            report.problems.append(
                f"A job of 2 ranks failed ({get_last_error_line(trial)}). "
                "For MPI's full output, run: "
                'hvd-accum-run -np 2 python -c "from mpi4py import MPI"'
            )
    except (LaunchError, ProbeError) as error:
        report.problems.append(str(error))
    return report


def _check_horovod(report: _Report, info: _HorovodInfo | ProbeError | None) -> list[str] | None:
    """Add Horovod to `report`, and return its backends, or None if it is unusable."""
    if not real_horovod.is_installed():
        report.rows["Horovod"] = "not installed (optional)"
        return None
    if real_horovod.has_openmpi_wheel():
        report.problems.append(
            f"Horovod's launcher is unusable: {real_horovod.WHEEL_CONFLICT_MESSAGE}"
        )
    if not isinstance(info, _HorovodInfo):
        report.rows["Horovod"] = "does not load"
        report.problems.append(
            f"Horovod does not load ({info}). Rebuild it against TensorFlow 2.15, "
            "or run `pip uninstall horovod` and import hvd_accum instead"
        )
        return None
    report.rows["Horovod"] = f"{info.version}, built with {', '.join(info.backends)}"
    return info.backends


def _check_nccl(report: _Report, info: _NcclInfo | ProbeError | None, has_gpus: bool) -> bool:
    """Add NCCL to `report`, and return whether a job can use it."""
    if info is None:
        report.rows["NCCL"] = "no nccl4py (only GPUs need it)"
        if has_gpus or _get_requested_engine() == "nccl":
            report.problems.append(f"NCCL is needed, but nccl4py is missing. {_INSTALL_GPU_HINT}")
        return False
    if isinstance(info, ProbeError):
        report.rows["NCCL"] = "does not load"
        report.problems.append(f"NCCL does not load ({info}). {_INSTALL_GPU_HINT}")
        return False
    is_usable = _parse_version(info.version) >= _MIN_NCCL_VERSION
    support = "new enough" if is_usable else "too old"
    report.rows["NCCL"] = (
        f"{info.version} ({info.path}), {support} for nccl4py {info.nccl4py_version}"
    )
    if not is_usable:
        min_version = ".".join(map(str, _MIN_NCCL_VERSION))
        report.problems.append(
            f"NCCL {info.version} is older than {min_version}. {_INSTALL_GPU_HINT}"
        )
    return is_usable


def _get_requested_engine() -> str:
    return os.environ.get("HVD_ACCUM_ENGINE", "").lower()


def _check_engine(
    report: _Report, has_gpus: bool, has_nccl: bool, horovod_backends: list[str] | None
) -> None:
    if requested_engine := _get_requested_engine():
        report.rows["Engine"] = f"{requested_engine}, set by HVD_ACCUM_ENGINE"
        if requested_engine not in ("mpi", "nccl", "horovod"):
            report.problems.append(
                f"HVD_ACCUM_ENGINE must be mpi, nccl or horovod, or unset, got {requested_engine!r}"
            )
        elif requested_engine == "horovod" and horovod_backends is None:
            report.problems.append("HVD_ACCUM_ENGINE=horovod needs a working Horovod. Unset it")
        return
    engine = (
        "MPI, with NCCL for GPU tensors" if has_gpus and has_nccl else "MPI, through host memory"
    )
    report.rows["Engine"] = f"{engine}; a job of one rank needs none"
    if horovod_backends is not None:
        condition = (
            "" if has_gpus and "NCCL" in horovod_backends else " under --gloo, and MPI otherwise"
        )
        report.rows[""] = (
            f"a script that calls Horovod's init() uses Horovod's transport{condition}"
        )
