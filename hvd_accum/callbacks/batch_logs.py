"""An optimization that keeps a batch's logs on the device when no callback reads them.

Keras converts the logs to Python numbers after every batch. That makes the host wait for the GPU,
which is then idle while the host prepares the next micro-step.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from ..compat.keras_models import is_keras_builtin
from ..compat.types import KerasCallback
from .logs import Logs

if TYPE_CHECKING:
    from keras.callbacks import CallbackList

_PROGRESS_BAR_INTERVAL_SECONDS = 0.5


def _reads_batch_logs(callback: KerasCallback, hook: str) -> bool:
    method = getattr(callback, hook)
    if not is_keras_builtin(method):
        return not (getattr(method, "__module__", None) or "").startswith("hvd_accum.")
    class_name = method.__qualname__.partition(".")[0]
    if class_name in ("ModelCheckpoint", "TensorBoard"):
        return getattr(callback, "save_freq", getattr(callback, "update_freq", None)) != "epoch"
    return class_name not in ("Callback", "ProgbarLogger", "BackupAndRestore")


def skip_unread_batch_logs(callback_list: CallbackList) -> None:
    """Pass empty logs to the batch hooks, except twice a second if there is a progress bar."""
    vars(callback_list).pop("on_train_batch_end", None)
    callbacks, hooks = callback_list.callbacks, ("on_batch_end", "on_train_batch_end")
    if any(_reads_batch_logs(callback, hook) for callback in callbacks for hook in hooks):
        return
    has_progress_bar = any(hasattr(each, "progbar") and each.verbose == 1 for each in callbacks)
    call_hooks, next_refresh_time = callback_list.on_train_batch_end, 0.0

    def on_train_batch_end(batch: int, logs: Logs | None = None) -> None:
        nonlocal next_refresh_time
        if is_due := has_progress_bar and time.monotonic() >= next_refresh_time:
            next_refresh_time = time.monotonic() + _PROGRESS_BAR_INTERVAL_SECONDS
        call_hooks(batch, logs if is_due else {})

    vars(callback_list)["on_train_batch_end"] = on_train_batch_end
