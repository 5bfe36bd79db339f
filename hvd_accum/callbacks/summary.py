"""A comparison of the callbacks that the ranks passed to one `fit` call."""

from __future__ import annotations

from collections.abc import Sequence

from ..compat.keras_callbacks import get_keras_base_names, may_change_model
from ..compat.types import KerasCallback
from ..diagnostics.log import format_ranks
from .process_group import ProcessGroup
from .tensorboard import TensorBoardStats

BATCH_BEGIN, BATCH_END = "on_train_batch_begin", "on_train_batch_end"
_HOOKS = ("on_epoch_begin", BATCH_BEGIN, BATCH_END, "on_test_begin", "on_test_end", "on_epoch_end")


class CallbackSummary:
    """The hooks that may change the model on any rank. The constructor is collective.

    It raises unless every rank has the callbacks in `collective_names`, which run collectives.
    """

    def __init__(
        self,
        group: ProcessGroup,
        callbacks: Sequence[KerasCallback],
        collective_names: set[str],
        root_rank: int | None,
        step_count: int,
    ) -> None:
        local_hooks = {
            hook: sorted(type(each).__name__ for each in callbacks if may_change_model(each, hook))
            for hook in _HOOKS
        }
        logs_loss = any(isinstance(c, TensorBoardStats) and c.update_interval for c in callbacks)
        reports = group.allgather(
            (local_hooks, collective_names, root_rank, step_count, logs_loss), "callbacks"
        )
        hooks_by_rank, names_by_rank, root_ranks, step_counts, loss_flags = zip(*reports)
        for name in sorted(set.union(*names_by_rank) - set.intersection(*names_by_rank)):
            ranks = [rank for rank, names in zip(group.ranks, names_by_rank) if name not in names]
            raise ValueError(
                f"{name} runs collectives, so add it to callbacks on {format_ranks(ranks)} too."
            )
        requested_roots = set() if group.is_single_rank else set(root_ranks) - {None}
        if len(requested_roots) > 1 or not requested_roots <= set(group.ranks):
            raise ValueError(
                "root_rank must be the same on all ranks, and in the optimizer's process set "
                f"{group.ranks}; got {sorted(requested_roots)}."
            )
        #: The source of the initial broadcast.
        self.root_rank: int = min(requested_roots, default=group.ranks[0])
        self.max_steps_per_epoch: int = max(step_counts)
        #: Whether some rank logs the loss of each update, which all ranks must then capture.
        self.logs_loss = any(loss_flags)
        #: The hooks that may change the model on some rank.
        self.mutating_hooks = {
            hook for hook in _HOOKS if any(hooks[hook] for hooks in hooks_by_rank)
        }
        self.has_batch_hooks = bool(self.mutating_hooks & {BATCH_BEGIN, BATCH_END})
        if self.has_batch_hooks:
            self.mutating_hooks.add("on_epoch_end")
        #: The hooks for which the ranks have different mutating callbacks.
        self.asymmetric_hooks = {
            hook
            for hook in _HOOKS
            if any(hooks[hook] != local_hooks[hook] for hooks in hooks_by_rank)
        }


def validate_sharded_callbacks(callbacks: Sequence[KerasCallback]) -> None:
    """Raise if a callback needs every variable's slots, which no rank has under `shard_update`."""
    names = {name for callback in callbacks for name in get_keras_base_names(callback)}
    if "SwapEMAWeights" in names:
        raise ValueError(
            "SwapEMAWeights needs every variable's slots, which shard_update=True partitions "
            "over the ranks. Remove the callback, or pass shard_update=False."
        )
    if "BackupAndRestore" in names:
        raise ValueError(
            "Keras's BackupAndRestore would lose the slots under shard_update. Use "
            "hvd.callbacks.BackupAndRestore."
        )
    for callback in callbacks:
        if "OrbaxCheckpoint" in get_keras_base_names(callback) and not callback.save_weights_only:
            raise ValueError(
                "OrbaxCheckpoint(save_weights_only=False) would save only one rank's slots under "
                "shard_update. Pass save_weights_only=True, or use hvd.callbacks.BackupAndRestore."
            )
