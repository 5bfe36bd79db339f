"""The peers that `run.py` compares hvd_accum with, and the cases that each can run."""

import importlib.metadata
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

from case import Case

HAS_KERAS_3 = not importlib.metadata.version("keras").startswith("2.")


class Peer(NamedTuple):
    is_installed: bool
    supports_case: Callable[[Case], bool]


#: By variant name, as in `tensorflow_worker.py`.
PEERS = {
    "horovod": Peer(
        importlib.util.find_spec("horovod") is not None,
        lambda case: case.interface != "compiled",
    ),
    # One rank, so there is no link to measure. Keras rejects gradient_accumulation_steps=1.
    "keras": Peer(
        HAS_KERAS_3,
        lambda case: case.k > 1 and case.interface != "session" and not case.link,
    ),
    "multi_worker": Peer(HAS_KERAS_3, lambda case: case.interface == "function" and not case.link),
    "uncompressed": Peer(True, lambda case: case.compression != "none"),
}


def select_peers(names: list[str], case: Case) -> list[str]:
    """Return those `names` that support `case`. No peer supports `sync_every` or `accumulate`."""
    if case.sync_every or case.interface == "accumulate":
        return []
    return [name for name in names if PEERS[name].supports_case(case)]
