"""Exact gradient accumulation for multi-GPU TensorFlow, with one allreduce every K steps."""

import importlib.util
from typing import TYPE_CHECKING, Any

from .compat.versions import require_supported_keras

__version__ = "0.3.0"

require_supported_keras()

if TYPE_CHECKING:
    from hvd_accum_launch.function import run as run

    from .api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """Import the names of `api` on first use, so that the engines load without TensorFlow."""
    if name == "run":
        return importlib.import_module("hvd_accum_launch.function").run
    if importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    api = importlib.import_module(f"{__name__}.api")
    if name != "__all__" and name not in api.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(api, name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "run"]
