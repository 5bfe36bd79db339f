"""`horovodrun -np 2 python -m hvd_accum.check_nccl`: check the engine, and time a 60 MB sum.

It uses TensorFlow's tensors, or CuPy's where there is no TensorFlow.
"""

import importlib.util
import statistics
import time
from collections.abc import Callable

import numpy as np

from . import runtime
from .diagnostics import log
from .distributed.buffers import Buffer
from .distributed.engine import Engine
from .distributed.self_check import run_self_check

LENGTH = 15_000_000
#: The engine, and the functions that copy an array to its device and back.
_Backend = tuple[Engine, Callable[[np.ndarray], Buffer], Callable[[Buffer], np.ndarray]]


def _start_with_tensorflow() -> _Backend:
    from .ops.transport import TensorTransport

    engine = runtime.get_engine()
    return engine, TensorTransport(engine).to_buffer, lambda buffer: buffer.tensor.numpy()


def _start_with_cupy() -> _Backend:
    import cupy

    from .engines.nccl import NcclEngine

    def copy_to_device(values: np.ndarray) -> Buffer:
        array = cupy.asarray(values)
        cupy.cuda.Device().synchronize()
        return array

    log.configure_logging()
    engine = NcclEngine.start()
    cupy.cuda.Device(engine.local_rank % cupy.cuda.runtime.getDeviceCount()).use()
    run_self_check(engine, copy_to_device, cupy.asnumpy)
    if engine.name != "nccl":
        return engine, np.array, np.asarray
    return engine, copy_to_device, cupy.asnumpy


def main() -> None:
    start_engine = (
        _start_with_tensorflow if importlib.util.find_spec("tensorflow") else _start_with_cupy
    )
    engine, copy_to_device, copy_to_host = start_engine()
    if engine.size < 2:
        raise SystemExit(
            "check_nccl needs at least 2 ranks; got 1. Start it with `horovodrun -np 2`."
        )
    pattern = np.arange(LENGTH, dtype=np.float32) % 1000
    source, target, seconds = copy_to_device(pattern + engine.rank), copy_to_device(pattern), []
    for _ in range(11):
        start = time.perf_counter()
        engine.start_sum(source, target, None)()
        seconds.append(time.perf_counter() - start)
    np.testing.assert_array_equal(
        copy_to_host(target), pattern * engine.size + sum(range(engine.size))
    )
    if engine.rank == 0:
        print(f"The {engine.name} engine sums 60 MB in {1e3 * statistics.median(seconds):.1f} ms.")
    if engine.name != "nccl":
        raise SystemExit("NCCL is not in use, so training would go through host memory.")


if __name__ == "__main__":
    main()
