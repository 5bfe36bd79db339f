"""Horovod's elastic API. The launcher restarts the script, which reloads its state from disk."""

from .callbacks import CommitStateCallback, UpdateBatchStateCallback, UpdateEpochStateCallback
from .state import ObjectState, State, run
from .variables import KerasState, TensorFlowKerasState, TensorFlowState

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "ObjectState",
    "State",
    "TensorFlowKerasState",
    "TensorFlowState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]
