"""A test of an engine's transfers on known values, before it sends gradients."""

import contextlib
from collections.abc import Callable

import numpy as np

from ..diagnostics.log import logger
from .buffers import Buffer
from .engine import Engine
from .handshake import run_and_propagate_errors
from .watchdog import read_start_timeout, watch_start

_LENGTH = 4096


def run_self_check(
    engine: Engine,
    copy_to_device: Callable[[np.ndarray], Buffer],
    copy_to_host: Callable[[Buffer], np.ndarray],
) -> None:
    """Test `engine`, and switch it to host memory if it fails on a GPU. Collective.

    The test omits all-to-all, for which NCCL would allocate buffers that most jobs never use.
    """
    engine.is_checked = True
    pattern, size = np.arange(_LENGTH, dtype=np.float32) % 16, engine.size
    source, gathered = copy_to_device(pattern + engine.rank), copy_to_device(np.tile(pattern, size))
    total, reduced, copy = (
        copy_to_device(pattern),
        copy_to_device(pattern),
        copy_to_device(pattern + engine.rank),
    )
    plain_total = copy_to_device(pattern)
    watchdog = (
        watch_start(engine, "NCCL's self-check", read_start_timeout())
        if engine.device_type == "GPU"
        else contextlib.nullcontext()
    )

    def run_transfers() -> None:
        with watchdog:
            engine.start_sum(source, total, 0.5)()
            engine.start_sum(source, plain_total, None)()
            engine.start_broadcast(copy, size - 1)()
            engine.start_allgather(source, gathered, [_LENGTH] * size)()
            engine.start_reduce(source, reduced, 0.5, 0)()
        terms = pattern + np.arange(size)[:, None]
        results = [(total, terms.sum(0) / 2), (plain_total, terms.sum(0))]
        results += [(copy, terms[-1]), (gathered, terms)]
        if engine.rank == 0:
            results.append((reduced, terms.sum(0) / 2))
        for actual, expected in results:
            if not np.array_equal(copy_to_host(actual), expected.reshape(-1)):
                raise ArithmeticError("a transfer of known values gave an incorrect result")

    try:
        engine.prepare_device(source)
        run_and_propagate_errors(engine, run_transfers, "the self-check")
    except RuntimeError as error:
        if engine.device_type == "CPU":
            raise
        fall_back_to_host_memory(engine, error)


def fall_back_to_host_memory(engine: Engine, error: Exception) -> None:
    engine.use_host_memory()
    if engine.rank == 0:
        logger.warning(
            "NCCL failed its self-check (%s), so gradients go through host memory, which is slow. "
            "Run `pip install 'hvd-accum[gpu]'`, then `horovodrun --check-build`.",
            error,
        )
