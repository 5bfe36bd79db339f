"""Saving and restoring the training state of all ranks.

Only rank 0 needs access to the directory, so the ranks need no shared file system.
"""

from __future__ import annotations

import functools
import operator
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from .. import runtime
from ..compat.types import Optimizer
from ..core.controller import StepController
from ..core.options import validate_count
from ..core.status import GlobalBatch
from ..diagnostics.log import format_count, logger
from ..distributed.engine import Engine
from ..optimizers.mixins import DistributedOptimizerMixin, is_distributed
from ..runtime import environment
from . import files, resizing, values
from .collective import CheckpointOperation
from .directory import Directory
from .errors import CheckpointError
from .files import Arrays, DirectoryLike
from .locks import DirectoryLock
from .state import (
    OPTIMIZER_STATE_PATTERN,
    Trackable,
    TrainingState,
    rename_arrays,
    require_eager_execution,
)
from .weights import load_weights

T = TypeVar("T")
Optimizers = Sequence[DistributedOptimizerMixin]
#: The caller's additional state: nested dicts and lists of numbers, strings and arrays.
Progress = dict[str, Any]

_GLOBAL_BATCH_KEY = "optimizer/0/batch"

#: The objects that were restored and have not been passed to `pop_restored_flag` since, by id.
_restored_objects: weakref.WeakValueDictionary[int, Trackable] = weakref.WeakValueDictionary()
#: An optimizer keeps the lock on the directory of its last save until it is garbage-collected.
_locks: weakref.WeakKeyDictionary[StepController | Engine, DirectoryLock] = (
    weakref.WeakKeyDictionary()
)


class RestoreResult(NamedTuple):
    micro_step_count: int
    progress: Progress
    #: The number of ranks that saved the checkpoint.
    size: int
    #: None if the checkpoint does not record it.
    global_batch: GlobalBatch | None


def save_checkpoint(
    directory: str | os.PathLike[str],
    model: Trackable | Sequence[Trackable],
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    max_to_keep: int | None = 1,
) -> None:
    """Save the training state of all ranks, atomically and at any micro-step. Collective.

    The checkpoint includes the pending gradients, and each rank's local state.

    Args:
        directory: The output directory: a file system path, or a URL such as `s3://bucket/run`.
        model: A Keras model, a `tf.Module` or a variable, or a list of them.
        optimizer: A `DistributedOptimizer`, or a list of them.
        max_to_keep: The number of most recent saves that remain in `directory`, or None for all.
            A save replaces an earlier one with the same update count.

    Raises:
        CheckpointError: On all ranks, if `directory` is not writable or another job has locked it.

    Example:
        ```python
        optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(), aggregation_frequency=4)
        hvd.save_checkpoint("checkpoint", model, optimizer)
        ```
    """
    optimizers, max_to_keep = validate_optimizers(optimizer), validate_max_to_keep(max_to_keep)
    save_state(directory, model, optimizers, max_to_keep=max_to_keep)


def restore_checkpoint(
    directory: str | os.PathLike[str],
    model: Trackable | Sequence[Trackable],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    update: int | None = None,
) -> int:
    """Restore the state that `save_checkpoint` saved, on any number of ranks. Collective.

    Args:
        directory: The checkpoint's path or URL. If it has no checkpoint, nothing is changed.
        model: A built Keras model, a `tf.Module` or a variable, or a list of them.
        optimizer: A `DistributedOptimizer`, or a list of them. With None, only the weights are
            loaded, a missing checkpoint is an error, and the call is not collective.
        update: The update count of the save to open, as in `stats()["updates"]` of the first
            optimizer. The default is the latest save.

    Returns:
        The number of micro-steps that this rank had run, or 0 if there is no checkpoint.

    Raises:
        CheckpointError: On all ranks, if the checkpoint is corrupt, is for another model, or has
            no save at `update`.

    Example:
        ```python
        optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(), aggregation_frequency=4)
        first_step = hvd.restore_checkpoint("checkpoint", model, optimizer)
        ```
    """
    resolved_directory, update = files.resolve_directory(directory), _validate_update(update)
    if optimizer is None:
        return load_weights(resolved_directory, _to_list(model), update)
    optimizers = validate_optimizers(optimizer)
    restored = restore_state(resolved_directory, model, optimizers, update=update)
    if resolved_directory.is_remote or not restored:
        check_directory = functools.partial(_check_directory, resolved_directory, bool(restored))
        run_on_first_rank(resolved_directory, optimizers, check_directory)
    if not restored:
        return 0
    position = f"micro-step {restored.micro_step_count + 1}"
    log_restore(restored, os.fspath(directory), optimizers, position)
    return restored.micro_step_count


def _check_directory(directory: Directory, has_checkpoint: bool) -> None:
    """Report an unusable `directory` when it is restored, instead of at the first save."""
    if not has_checkpoint:
        files.reject_tensorflow_checkpoint(directory)
    if directory.is_remote:
        try:
            directory.require_write_access()
        except OSError as error:
            if not has_checkpoint:
                raise
            logger.warning("This job can restore, but cannot save to %s", error)


def validate_max_to_keep(max_to_keep: int | None) -> int | None:
    return None if max_to_keep is None else validate_count(max_to_keep, "max_to_keep")


def _validate_update(update: int | None) -> int | None:
    if update is None:
        return None
    if isinstance(update, bool) or not hasattr(update, "__index__"):
        raise TypeError(f"update must be an int or None; got {update!r}.")
    return operator.index(update)


def log_restore(
    restored: RestoreResult, directory: Directory | str, optimizers: Optimizers, position: str
) -> None:
    """Schedule the log line that reports resuming from `directory` at `position`."""
    controller = optimizers[0]._hvd_controller
    status = controller.synchronizer.status
    saved_batch = restored.global_batch or status.get_global_batch()._replace(
        rank_count=restored.size, example_count=0
    )
    update_count = controller.stats_collector.updates
    description = (
        f"from {directory} at {position}, with {format_count(update_count, 'update')} done"
    )
    status.schedule_resume_message(description, saved_batch)


def lock_directory(directory: Directory, optimizers: Optimizers) -> None:
    """Lock `directory` against other jobs. Raise if it is locked or not writable. Collective."""

    def acquire_lock() -> None:
        _locks[_get_lock_owner(optimizers)] = files.acquire_lock(directory)

    engine = get_checkpoint_engine(optimizers)
    operation = CheckpointOperation(engine, directory, "locking a checkpoint directory")
    operation.access_on_rank_0(acquire_lock)


def unlock_directory(optimizers: Optimizers) -> None:
    """Release the lock that `lock_directory` acquired for `optimizers`."""
    if lock := _locks.pop(_get_lock_owner(optimizers), None):
        lock.release()


def run_on_first_rank(directory: Directory, optimizers: Optimizers, action: Callable[[], T]) -> T:
    """Return the result of `action`, which accesses `directory`, or raise its error. Collective."""
    engine = get_checkpoint_engine(optimizers)
    return CheckpointOperation(engine, directory, "accessing a checkpoint").broadcast_result(action)


def save_state(
    directory: DirectoryLike,
    model: Trackable | Sequence[Trackable],
    optimizers: Optimizers,
    get_progress: Callable[[], Progress] = dict,
    max_to_keep: int | None = 1,
) -> None:
    """Save a checkpoint that also stores each rank's result of `get_progress`. Collective."""
    directory, engine = files.resolve_directory(directory), get_checkpoint_engine(optimizers)
    arguments = {"max_to_keep": max_to_keep}
    operation = CheckpointOperation(engine, directory, "save_checkpoint", arguments)
    controllers = _get_controllers(optimizers)
    state = operation.run_on_all_ranks(lambda: TrainingState(_to_list(model), controllers))
    lock_directory(directory, optimizers)
    progress_arrays: dict[str, np.ndarray] = {}
    metadata = {
        "micro_steps": controllers[0].get_micro_step_count() if controllers else 0,
        "progress": operation.run_on_all_ranks(
            lambda: values.pack_value(get_progress(), progress_arrays)
        ),
    }
    # Other ranks omit the keys and the arrays that rank 0 stores.
    root_keys, root_names = operation.broadcast_result(lambda: (state.keys, list(progress_arrays)))
    if engine.rank == 0 or state.keys != root_keys:
        metadata["keys"] = state.keys
    if engine.rank != 0:
        for name in root_names:
            progress_arrays.pop(name, None)
    metadata_by_rank = operation.allgather(metadata)
    writer = operation.access_on_rank_0(lambda: files.CheckpointWriter(directory))
    save_directory = directory / operation.broadcast_result(lambda: writer.save_name)
    can_write = operation.allgather(
        operation.access_storage(lambda: engine.rank == 0 or files.can_write_save(save_directory))
    )
    if not all(can_write) and engine.rank == 0 and environment.is_elastic():
        _warn_directory_not_shared(directory)

    local_arrays = operation.run_on_all_ranks(
        lambda: state.export_arrays(include_shared=engine.rank == 0) | progress_arrays
    )

    def write_local_arrays() -> None:
        if can_write[engine.rank]:
            files.write_arrays(save_directory, f"rank-{engine.rank}", local_arrays)

    operation.access_storage(write_local_arrays)
    for rank in range(engine.size):  # one at a time, to bound rank 0's memory use
        if not can_write[rank]:
            arrays = operation.send_arrays(local_arrays if rank == engine.rank else {}, rank, 0)
            operation.access_on_rank_0(
                functools.partial(files.write_arrays, save_directory, f"rank-{rank}", arrays)
            )
    index = {
        "update": controllers[0].stats_collector.updates if controllers else 0,
        "ranks": metadata_by_rank,
        "trained": state.list_trained_weights(),
        "sharded": any(controller.updater.is_sharded for controller in controllers),
    }
    operation.access_on_rank_0(lambda: writer.commit_save(index, max_to_keep))


@functools.cache
def _warn_directory_not_shared(directory: Directory) -> None:
    logger.warning(
        "Not all hosts can write to %s. If rank 0's host leaves this elastic job, training "
        "restarts from the beginning. Use a directory on a shared file system, or a bucket.",
        directory,
    )


def restore_state(
    directory: DirectoryLike,
    model: Trackable | Sequence[Trackable],
    optimizers: Optimizers,
    merge_progress: Callable[[Progress, Progress], Progress] = lambda first, second: first,
    update: int | None = None,
) -> RestoreResult | None:
    """Restore the checkpoint in `directory`, or return None if there is none. Collective.

    If the number of ranks has changed, every rank gets the same progress: that of the saved ranks,
    reduced with `merge_progress`.
    """
    directory, engine = files.resolve_directory(directory), get_checkpoint_engine(optimizers)
    operation = CheckpointOperation(engine, directory, "restore_checkpoint", {"update": update})
    index = operation.broadcast_result(lambda: files.find_save(directory, update))
    if index is None:
        return None
    metadata_by_rank, controllers = index["ranks"], _get_controllers(optimizers)
    saved_size, trackables = len(metadata_by_rank), _to_list(model)
    state = operation.run_on_all_ranks(lambda: TrainingState(trackables, controllers, index))
    is_same_size = saved_size == engine.size
    if "keys" not in metadata_by_rank[0]:  # then arrays match by position in unsharded optimizers
        unsharded_controllers = operation.run_on_all_ranks(
            lambda: list(map(_make_unsharded_controller, optimizers))
        )
        metadata_by_rank[0]["keys"] = TrainingState(trackables, unsharded_controllers).keys
    slot_names_by_rank = operation.allgather(state.get_optimizer_state_names())

    def read_rank_arrays(rank: int) -> dict[str, np.ndarray]:
        keys = metadata_by_rank[rank].get("keys", metadata_by_rank[0]["keys"])
        return rename_arrays(files.read_arrays(directory, index, f"rank-{rank}"), keys)

    def read_root_arrays() -> dict[str, np.ndarray]:
        """Return rank 0's arrays, with the other ranks' slots if the optimizer was sharded."""
        slots = {
            name: array
            for rank in range(1, saved_size if index.get("sharded") else 0)
            for name, array in read_rank_arrays(rank).items()
            if OPTIMIZER_STATE_PATTERN.match(name)
        }
        return slots | read_rank_arrays(0)

    def merge_saved_ranks() -> values.Json:
        """Merge all saved ranks into `root_arrays`, and return their packed progress."""
        if any(parameter.is_local for each in controllers for parameter in each.parameters):
            raise CheckpointError(
                f"{directory} contains the local variables of {saved_size} ranks, which cannot be "
                f"restored on {engine.size}. Resume it on {saved_size} ranks."
            )
        merged = values.unpack_value(metadata_by_rank[0]["progress"], root_arrays)
        for rank in range(1, saved_size):
            arrays = read_rank_arrays(rank)
            resizing.merge_accumulators(root_arrays, arrays)
            resizing.merge_local_sgd_parameters(root_arrays, arrays)
            progress = values.unpack_value(metadata_by_rank[rank]["progress"], root_arrays | arrays)
            merged = merge_progress(merged, progress)
        options = [controller.options for controller in controllers]
        resizing.rescale_summed_gradients(root_arrays, options, engine.size / saved_size)
        return values.pack_value(merged, root_arrays)

    def select_rank_arrays(rank: int) -> Arrays:
        """Return the arrays that `rank` loads, without the slots that only other ranks have."""
        slot_names = slot_names_by_rank[rank]
        if rank == 0:
            arrays = root_arrays
        elif is_same_size:
            fallback_arrays = {
                name: array
                for name, array in root_arrays.items()
                if name.startswith(values.ARRAY_PREFIX) or name in slot_names
            }
            arrays = fallback_arrays | state.filter_shared_arrays(root_arrays)
            arrays |= read_rank_arrays(rank)
        else:
            arrays = resizing.derive_rank_state(root_arrays, rank)
        remote_slot_names = set().union(*slot_names_by_rank) - slot_names
        return {name: arrays[name] for name in arrays.keys() - remote_slot_names}

    root_arrays = operation.access_on_rank_0(read_root_arrays)
    metadata = metadata_by_rank[engine.rank if is_same_size else 0]
    packed = metadata["progress"] if is_same_size else operation.broadcast_result(merge_saved_ranks)
    for rank in range(engine.size):
        arrays = operation.access_on_rank_0(functools.partial(select_rank_arrays, rank)) or {}
        arrays = operation.send_arrays(arrays, 0, rank)
        if rank == engine.rank:
            local_arrays = arrays
    if index["version"] == 1:
        local_arrays = state.get_defaults_for_version_1() | dict(local_arrays)
    if state.weights or controllers:  # otherwise the caller needs only the progress
        operation.run_on_all_ranks(lambda: state.validate_arrays(local_arrays))
    state.load_arrays(local_arrays)
    _restored_objects.update({id(trackable): trackable for trackable in trackables})
    global_batch = None
    if _GLOBAL_BATCH_KEY in local_arrays:
        global_batch = GlobalBatch(*local_arrays[_GLOBAL_BATCH_KEY].tolist())
    progress = values.unpack_value(packed, local_arrays)
    return RestoreResult(metadata["micro_steps"], progress, saved_size, global_batch)


def _make_unsharded_controller(optimizer: Optimizer) -> StepController:
    """Return the controller of `optimizer`, or of an unsharded clone if it is sharded."""
    controller = optimizer._hvd_controller
    if not controller.updater.is_sharded:
        return controller
    clone = optimizer._hvd_wrap_optimizer(
        controller.updater.adapter.clone_unbuilt_optimizer(), shard_update=False
    )
    clone.build(controller.updater.get_built_variables())
    return clone._hvd_controller


def pop_restored_flag(model: Trackable) -> bool:
    """Return whether `model` was restored on all ranks since the last call of this function."""
    return _restored_objects.pop(id(model), None) is not None


def _to_list(value: T | Sequence[T]) -> list[T]:
    return list(value) if isinstance(value, list | tuple) else [cast(T, value)]


def _get_lock_owner(optimizers: Optimizers) -> StepController | Engine:
    return optimizers[0]._hvd_controller if optimizers else runtime.get_engine()


def validate_optimizers(
    optimizer: Optimizer | Sequence[Optimizer],
) -> list[DistributedOptimizerMixin]:
    """Return `optimizer` as a list, or raise unless it is one or more distributed optimizers.

    Only an elastic state may save without an optimizer.
    """
    optimizers: list[Optimizer] = _to_list(optimizer)
    if not optimizers or not all(map(is_distributed, optimizers)):
        raise TypeError(
            "A checkpoint needs the DistributedOptimizer, which stores the pending gradients; got "
            f"optimizer={optimizer!r}. Wrap the optimizer with hvd.DistributedOptimizer."
        )
    return optimizers


def get_checkpoint_engine(optimizers: Optimizers) -> Engine:
    """Return the engine of the optimizers' process set. Raise if a graph is being built."""
    require_eager_execution()
    process_set = optimizers[0]._hvd_controller.options.process_set if optimizers else None
    return runtime.get_engine(process_set)


def _get_controllers(optimizers: Optimizers) -> list[StepController]:
    return [optimizer._hvd_controller for optimizer in optimizers]
