"""The configuration of one measurement, which the harness sends to its workers as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self


@dataclass(frozen=True)
class Case:
    model: str
    interface: str = "function"
    k: int = 4
    ranks: int = 2
    #: The bandwidth between two hosts, as a tc rate. None runs on one host.
    link: str | None = None
    #: Horovod's codec and hvd_accum's codec.
    horovod_compression: str = "none"
    compression: str = "none"
    #: Applies only to hvd_accum. A window's time is then the mean over this many windows.
    sync_every: int | None = None
    #: The values of K for which `pick_k` predicts the throughput.
    predicted_k_values: Sequence[int] = ()

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))
