"""A timeout for NCCL's initialization, whose calls can block forever."""

import contextlib
import math
import os
import threading
from collections.abc import Iterator

from ..diagnostics.log import logger
from .engine import Engine

_TIMEOUT_VARIABLE = "HVD_ACCUM_NCCL_START_TIMEOUT"
_DEFAULT_TIMEOUT_SECONDS = 300
_WARNING_SECONDS = 60
_ADVICE = (
    "If no rank has logged an error, NCCL may have chosen a network interface that does not reach "
    "the other hosts: pass --network-interfaces to horovodrun, or set NCCL_SOCKET_IFNAME. "
    "NCCL_DEBUG=INFO shows the choice"
)


def read_start_timeout() -> float:
    text = os.environ.get(_TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT_SECONDS)
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return min(float(text), threading.TIMEOUT_MAX)
    raise ValueError(f"{_TIMEOUT_VARIABLE} must be a number of seconds above 0; got {text!r}.")


@contextlib.contextmanager
def watch_start(engine: Engine, purpose: str, timeout: float) -> Iterator[None]:
    """End the job if the block runs for more than `timeout` seconds.

    The block must release the GIL. An exception is logged at once, as the other ranks may never
    return to receive it.
    """
    rank, is_finished = engine.job_ranks[engine.rank], threading.Event()

    def enforce_timeout() -> None:
        delay = min(_WARNING_SECONDS, timeout / 2)
        if is_finished.wait(delay):
            return
        logger.warning("rank %d has been in %s for %g s. %s.", rank, purpose, delay, _ADVICE)
        if not is_finished.wait(timeout - delay):
            engine.abort(
                f"{purpose} timed out on rank {rank} after {timeout:g} s ({_TIMEOUT_VARIABLE}). "
                f"{_ADVICE}"
            )

    threading.Thread(target=enforce_timeout, name="hvd_accum_watchdog", daemon=True).start()
    try:
        yield
    except Exception as error:
        logger.error("%s failed on rank %d: %s", purpose, rank, error)
        raise
    finally:
        is_finished.set()
