"""The names that every import path exports."""
# ruff: noqa: F401

from .. import losses
from ..checkpoint.errors import CheckpointError
from ..checkpoint.saving import restore_checkpoint, save_checkpoint
from ..compat.patches import ensure_keras_patched as _ensure_keras_patched
from ..data.shard import shard
from ..execution.step_function import compiled_step
from ..ops.compression import Compression
from ..ops.objects import allgather_object, broadcast_object
from ..ops.transfers import broadcast_variables
from ..runtime import (
    cross_rank,
    cross_size,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
    start_timeline,
    stop_timeline,
)
from ..tuning.advisor import pick_k
from ..whole_batch.gather import allgather_batch
from ..whole_batch.micro_batched import call_micro_batched
from .barrier import barrier, preempted
from .join import join
from .process_sets import ProcessSet, add_process_set, global_process_set, init, remove_process_set
from .queries import (
    ccl_built,
    cuda_built,
    ddl_built,
    gloo_built,
    gloo_enabled,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rocm_built,
)
from .reductions import Adasum, Average, Max, Min, Product, Sum
from .sync_batch_norm import SyncBatchNormalization

_ensure_keras_patched()
