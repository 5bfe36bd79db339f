"""The names that `import hvd_accum` exports."""
# ruff: noqa: F401, F403

import typing as _typing

from . import callbacks
from .horovod_api import elastic
from .horovod_api.common_names import *
from .horovod_api.tensor_names import *
from .optimizers.factory import DistributedOptimizer
from .optimizers.saving import load_model

if not _typing.TYPE_CHECKING:  # a type checker treats a computed `__all__` as empty
    __all__ = [name for name in dir() if not name.startswith("_")]
