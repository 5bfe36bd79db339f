"""The names that only `hvd_accum.tensorflow` and the top-level package export."""
# ruff: noqa: F401

from .queries import local_rank_op, local_size_op, process_set_included_op, rank_op, size_op
from .reductions import allreduce, grouped_allreduce, grouped_reducescatter, reducescatter
from .sessions import BroadcastGlobalVariablesHook, broadcast_global_variables
from .tape import DistributedGradientTape, PartialDistributedGradientTape
from .transfers import (
    allgather,
    alltoall,
    broadcast,
    broadcast_,
    broadcast_object_fn,
    grouped_allgather,
)
