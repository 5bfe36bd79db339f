"""The reducers, which sum the ranks' windows into the update's gradient, and their registry."""

from collections.abc import Mapping
from typing import Any

from ..distributed.engine import Engine
from ..ops.compression import Codec
from .allreduce import AllreduceReducer
from .base import GradientReducer
from .power_sgd import PowerSGDReducer
from .sharded import ShardedReducer

_REDUCERS: dict[str, type[GradientReducer]] = {
    "allreduce": AllreduceReducer,
    "low_rank": PowerSGDReducer,
    "sharded": ShardedReducer,
}


def get_reducer_settings(
    codec: Codec, through_host: bool, to_owners: bool = False
) -> dict[str, Any]:
    return {
        "compression": codec.name,
        "reducer": "sharded" if to_owners else "low_rank" if codec.rank else "allreduce",
        "rank": codec.rank,
        "through_host": through_host,
    }


def create_reducer(engine: Engine, settings: Mapping[str, Any]) -> GradientReducer:
    """Return the reducer that `settings` specifies.

    `settings` comes from the handshake, because a rank in `join` has no other information.
    """
    return _REDUCERS[settings["reducer"]](engine, settings)
