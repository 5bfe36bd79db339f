"""Assigning GPUs to the ranks of a test or benchmark, which may outnumber the GPUs."""

import os


def select_gpu(engine, gpu_count):
    """Return this rank's CUDA device ordinal. Call it before NCCL starts.

    NCCL accepts one rank per GPU of a host, so ranks that share a GPU get separate host IDs.
    """
    if gpu_count < len(engine.local_ranks):
        os.environ.update(NCCL_HOSTID=f"host{engine.rank}", NCCL_SOCKET_IFNAME="lo")
    return engine.local_rank % gpu_count
