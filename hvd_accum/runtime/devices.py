"""The assignment of a GPU and of CPU threads to each rank, unless the script has set them."""

import contextlib
import os
from pathlib import Path

import tensorflow as tf

from ..compat.sessions import pin_sessions
from ..diagnostics.log import logger
from ..distributed.engine import Engine
from ..distributed.handshake import allgather_objects


def assign_devices(engine: Engine, pin: bool) -> int | None:
    """Return this rank's CUDA device ordinal or None, and with `pin` bind to it. Collective."""
    cores = os.sched_getaffinity(0)
    all_cores = allgather_objects(engine, cores, "init")
    if engine.local_rank == 0:
        warn_about_undetected_gpus()
    if pin:
        _set_batch_scheduling()
    if pin and len(engine.local_ranks) > 1:
        _pin_gpu(engine.local_rank, len(engine.local_ranks))
    # All ranks use the smallest thread count, as XLA's rounding depends on it.
    thread_count = min(
        len(all_cores[rank]) // sum(bool(all_cores[rank] & all_cores[peer]) for peer in host)
        for host in engine.ranks_by_host
        for rank in host
    )
    if pin and (len(engine.local_ranks) > 1 or thread_count < len(cores)):
        with contextlib.suppress(RuntimeError):  # TensorFlow has started its threads
            _limit_threads(max(thread_count, 1))
    gpus, visible = tf.config.list_physical_devices("GPU"), tf.config.get_visible_devices("GPU")
    if visible == gpus:  # the script may still select one, as Horovod scripts do
        return engine.local_rank % len(gpus) if gpus else None
    return gpus.index(visible[0]) if visible else None


def warn_about_undetected_gpus() -> None:
    has_gpu_devices = any(Path("/dev").glob("nvidia[0-9]*"))
    are_gpus_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if has_gpu_devices and not are_gpus_hidden and not tf.config.list_physical_devices("GPU"):
        logger.warning(
            "This host has NVIDIA GPUs, but TensorFlow sees none, so it trains on the CPU. Run "
            "`pip install 'hvd-accum[gpu]'`, then `horovodrun --check-build`."
        )


def _pin_gpu(local_rank: int, local_size: int) -> None:
    # Not CUDA_VISIBLE_DEVICES: Horovod scripts go on to index the physical list by local rank.
    gpus = tf.config.list_physical_devices("GPU")
    if not gpus or tf.config.get_visible_devices("GPU") != gpus:
        return
    try:
        tf.config.set_visible_devices(gpus[local_rank % len(gpus)], "GPU")
    except RuntimeError:
        raise RuntimeError(
            "TensorFlow ran an op before hvd.init(), so it is too late to give each rank its own "
            "GPU, and all would share GPU 0. Call hvd.init() first, right after the imports."
        ) from None
    pin_sessions(local_rank % len(gpus))
    if local_size > len(gpus):  # else the first rank on a GPU takes all its memory
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")


def _set_batch_scheduling() -> None:
    """Set `SCHED_BATCH` for future threads, so that a woken thread does not preempt another.

    On busy cores, tf.data's autotuner otherwise wakes before its stop flag is set, and sleeps
    again. Destroying an epoch's iterator then takes up to a minute, and stalls all ranks.
    """
    with contextlib.suppress(OSError):  # sandboxes may have just one policy
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _limit_threads(thread_count: int) -> None:
    threading = tf.config.threading
    # The variables also apply to sessions that have their own ConfigProto.
    if not threading.get_intra_op_parallelism_threads():
        setting = os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(thread_count))
        threading.set_intra_op_parallelism_threads(int(setting))
    if not threading.get_inter_op_parallelism_threads():
        # With a single thread, a Python op that calls a tf.function would deadlock.
        setting = os.environ.setdefault("TF_NUM_INTEROP_THREADS", str(max(thread_count, 2)))
        threading.set_inter_op_parallelism_threads(int(setting))
