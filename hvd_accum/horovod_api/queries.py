"""Queries for the features of this installation, and for the job's topology as tensors."""

import importlib.util
import sys
from collections.abc import Callable

import tensorflow as tf

from .. import runtime
from ..compat.tensorflow import is_under_xla, skip_autograph
from ..ops.python_op import call_numpy_function
from ..runtime.engine_selection import get_initialized_horovod
from .process_sets import get_registry

# Horovod's error codes, which `process_set_included_op` returns.
_NOT_INITIALIZED, _UNKNOWN_SET = -1, -3


def _query_horovod(query: str) -> bool:
    """Return real Horovod's result for `query`, or False if it is not initialized.

    While Horovod runs in this process, this package can use its transports.
    """
    horovod = get_initialized_horovod()
    return bool(horovod and getattr(horovod, query)())


def mpi_built() -> bool:
    """Return whether mpi4py finds an MPI library. This does not initialize MPI."""
    try:
        return "mpi4py.MPI" in sys.modules or importlib.util.find_spec("mpi4py.MPI") is not None
    except (ImportError, RuntimeError):
        return False


def mpi_enabled() -> bool:
    """Return whether the ranks communicate through MPI. False in a job of one rank."""
    uses_mpi = runtime.is_initialized() and runtime.get_engine().name in ("mpi", "nccl")
    return uses_mpi or _query_horovod("mpi_enabled")


def mpi_threads_supported() -> bool:
    """Return whether the script may use mpi4py beside the collectives. This initializes MPI."""
    if not mpi_built():
        return False
    from mpi4py import MPI

    return MPI.Query_thread() == MPI.THREAD_MULTIPLE


def gloo_built() -> bool:
    """Return whether real Horovod is initialized in this process and was built with Gloo."""
    return _query_horovod("gloo_built")


def gloo_enabled() -> bool:
    """Return whether real Horovod is initialized in this process and uses Gloo."""
    return _query_horovod("gloo_enabled")


def nccl_built() -> bool:
    """Return whether nccl4py (the `[gpu]` extra) is installed, or real Horovod provides NCCL."""
    return importlib.util.find_spec("nccl") is not None or _query_horovod("nccl_built")


def ddl_built() -> bool:
    """Return whether real Horovod is initialized in this process and was built with IBM DDL."""
    return _query_horovod("ddl_built")


def ccl_built() -> bool:
    """Return whether real Horovod is initialized in this process and was built with oneCCL."""
    return _query_horovod("ccl_built")


def cuda_built() -> bool:
    """Return whether TensorFlow was built with CUDA."""
    return tf.test.is_built_with_cuda()


def rocm_built() -> bool:
    """Return whether TensorFlow was built with ROCm."""
    return tf.test.is_built_with_rocm()


@skip_autograph
def _make_query_op(query: Callable[[], int], name: str | None) -> tf.Tensor:
    """Return a tensor that calls `query` on each run, so a graph can be built before `init`."""
    if is_under_xla():
        return tf.constant(query(), tf.int32, name=name)
    return tf.identity(call_numpy_function(query, [], tf.int32, "/CPU:0"), name)


def _find_members(process_set_id: int) -> tuple[int, ...] | None:
    return next(
        (
            ranks
            for ranks, registered_id in get_registry().items()
            if registered_id == process_set_id
        ),
        None,
    )


@skip_autograph
def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Return the size of a process set as an int32 tensor, evaluated each time the graph runs.

    Args:
        process_set_id: The id of the process set. 0 means all ranks.
        name: The name of the op.

    Returns:
        A scalar tensor.

    Example:
        ```python
        learning_rate = 0.01 * tf.cast(hvd.size_op(), tf.float32)
        ```
    """

    def get_size() -> int:
        if (members := _find_members(process_set_id)) is None:
            raise ValueError(
                f"process_set_id must be the id of a registered process set; got {process_set_id}."
            )
        return len(members)

    return _make_query_op(get_size if process_set_id else runtime.size, name)


@skip_autograph
def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """Return whether this rank is in a process set, evaluated each time the graph runs.

    Args:
        process_set_id: The id of the process set. 0 means all ranks.
        name: The name of the op.

    Returns:
        A scalar int32 tensor: 1 for a member, 0 for another rank, -1 before `init`, and -3 for an
        unknown id.

    Example:
        ```python
        is_member = hvd.process_set_included_op(hvd.global_process_set.process_set_id) == 1
        ```
    """

    def get_inclusion_code() -> int:
        if not runtime.is_initialized():
            return _NOT_INITIALIZED
        members = _find_members(process_set_id)
        return _UNKNOWN_SET if members is None else runtime.rank() in members

    return _make_query_op(get_inclusion_code, name)


def rank_op(name: str | None = None) -> tf.Tensor:
    """Return `rank()` as an int32 tensor named `name`, evaluated each time the graph runs."""
    return _make_query_op(runtime.rank, name)


def local_rank_op(name: str | None = None) -> tf.Tensor:
    """Return `local_rank()` as an int32 tensor named `name`, evaluated each time the graph runs."""
    return _make_query_op(runtime.local_rank, name)


def local_size_op(name: str | None = None) -> tf.Tensor:
    """Return `local_size()` as an int32 tensor named `name`, evaluated each time the graph runs."""
    return _make_query_op(runtime.local_size, name)
