"""`hvd.shard`, which validates its arguments and builds the input pipeline."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any, Literal

import tensorflow as tf

from .. import runtime
from ..compat.patches import ensure_keras_patched
from ..compat.types import ProcessSetLike
from ..core.options import validate_count
from ..ops.collectives import require_registered
from .cursor import ShardOptions
from .dataset import ShardedData
from .partition import BatchPartition
from .sources import create_source

#: Whether this process has created a dataset that can yield an empty micro-batch.
may_have_empty_batches = False


def shard(
    source: Any,
    global_batch_size: int,
    micro_batch_size: int | Literal["auto"] | None,
    *,
    shuffle: bool = False,
    seed: int = 0,
    updates_per_epoch: int | None = None,
    drop_remainder: bool = False,
    map: Callable[..., Any] | None = None,
    shuffle_buffer_size: int | None = None,
    worker_count: int | None = None,
    process_set: ProcessSetLike | None = None,
) -> ShardedData:
    """Split one dataset across the ranks, so that the updates do not depend on their number.

    Each update trains on the next `global_batch_size` examples of the source, and a pass's last
    update on the remainder. By default no example is padded, dropped or repeated. All ranks take
    the same number of steps, some of which may be empty. Call it eagerly, with the same arguments
    on all ranks.

    Args:
        source: The complete data: an array with one row per example, an object with `__len__` and
            a `__getitem__` that returns one example, a tuple or dict of those, an
            unbatched `tf.data.Dataset` with a deterministic order, or the result of Keras's
            `image_dataset_from_directory` or its text or audio sibling.
        global_batch_size: The number of examples per update, over all ranks. It need not be a
            multiple of the number of ranks.
        micro_batch_size: The largest number of examples in one backward pass on one rank. With
            None, a rank's entire part of the batch is one micro-batch, so K is 1. With
            "auto", `fit`, `evaluate` and `predict` split that part, and halve the size whenever
            the rank runs out of memory.
        shuffle: Whether to read each pass in a new order, determined by `seed` and its index.
        seed: The seed for `shuffle`, from 0 to 2**32 - 1.
        updates_per_epoch: The number of updates in an epoch, by default those of one pass over the
            source. The next epoch continues in the source, which may then be endless and is not
            counted. `evaluate` and `predict` read at most this many batches.
        drop_remainder: Whether training omits each pass's last batch if it is incomplete.
            `evaluate` and `predict` still read that batch. The source must fill one batch.
        map: A function of one example, as for `tf.data.Dataset.map`. Each rank applies it only to
            its examples, so use it for decoding and random augmentation.
        shuffle_buffer_size: The number of examples in the shuffle buffer of a dataset, by default
            at most 256 MB. Other sources are fully permuted and do not accept it.
        worker_count: The number of processes per rank that read a source with `__getitem__`. With
            0, one thread of the rank reads it. By default, up to 8 are started if the source is
            slow or random, and can be pickled.
        process_set: The ranks that split the data, by default all. Use the optimizer's set.

    Returns:
        A `tf.data.Dataset` of this rank's micro-batches. Pass its `aggregation_frequency` to
        `DistributedOptimizer`, whose checkpoints then include the data position. Its `epoch` is the
        number of completed epochs, and `updates_per_epoch` sizes a learning rate schedule.

    Example:
        ```python
        data = hvd.shard((x, y), global_batch_size=32, micro_batch_size=4, shuffle=True)
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), data.aggregation_frequency)
        model.compile(optimizer, "mse")
        model.fit(data, epochs=2, verbose=0)
        ```
    """
    global may_have_empty_batches
    if not tf.executing_eagerly():
        raise ValueError(
            "hvd.shard requires eager execution. Call it outside any tf.function or Session graph."
        )
    global_batch_size = validate_count(global_batch_size, "global_batch_size")
    if isinstance(micro_batch_size, str):
        if micro_batch_size != "auto":
            raise ValueError(
                f'micro_batch_size must be an int, "auto" or None; got {micro_batch_size!r}.'
            )
    elif micro_batch_size is not None:
        micro_batch_size = validate_count(micro_batch_size, "micro_batch_size")
    if updates_per_epoch is not None:
        updates_per_epoch = validate_count(updates_per_epoch, "updates_per_epoch")
    for name, flag in ("shuffle", shuffle), ("drop_remainder", drop_remainder):
        if flag not in (True, False):
            raise TypeError(f"{name} must be True or False; got {flag!r}.")
    if not isinstance(seed, numbers.Integral) or not 0 <= int(seed) < 2**32:
        raise ValueError(
            f"seed must be an int from 0 to 2**32 - 1, equal on all ranks; got {seed!r}."
        )
    if map is not None and not callable(map):
        raise TypeError(f"map must be a function of one example; got {map!r}.")
    if shuffle_buffer_size is not None:
        shuffle_buffer_size = validate_count(shuffle_buffer_size, "shuffle_buffer_size")
        if not shuffle:
            raise ValueError(
                f"shuffle_buffer_size={shuffle_buffer_size} requires shuffle=True. Pass that, or "
                "omit shuffle_buffer_size."
            )
    if worker_count is not None:
        worker_count = validate_count(worker_count, "worker_count", minimum=0)
    require_registered(process_set)
    engine = runtime.get_engine(process_set)
    reader = create_source(
        source, shuffle, shuffle_buffer_size, worker_count, requires_count=not updates_per_epoch
    )
    # An uncounted source is read only as far as the first batch.
    if not (example_count := reader.count_examples(reader.example_count or global_batch_size)):
        raise ValueError("The source of hvd.shard has no examples. Pass at least one.")
    if drop_remainder:
        if example_count < global_batch_size:
            raise ValueError(
                f"drop_remainder=True would drop all {example_count} examples, as "
                f"global_batch_size is {global_batch_size}. Lower it, or omit drop_remainder."
            )
        example_count -= example_count % global_batch_size
    if not reader.has_fixed_shapes and map is None:
        raise ValueError(
            "The examples in the source of hvd.shard differ in shape, so they cannot be batched. "
            "Pass a map function that pads them, or converts them to tf.RaggedTensor."
        )
    ensure_keras_patched()
    batch_size = min(global_batch_size, example_count)
    if isinstance(micro_batch_size, int):
        micro_batch_size = max_size = min(micro_batch_size, example_count)
    else:
        max_size = math.ceil(batch_size / engine.size)
    epoch_length = updates_per_epoch * batch_size if updates_per_epoch else example_count
    partition = BatchPartition(epoch_length, batch_size, max_size, engine.size, engine.rank)
    may_have_empty_batches |= engine.rank > 0 or bool(updates_per_epoch)
    options = ShardOptions(
        process_set,
        global_batch_size,
        reader.decode is not None,
        reader.constants,
        micro_batch_size,
        updates_per_epoch,
        bool(drop_remainder),
        reader.example_count,
    )
    return ShardedData.from_source(reader, partition, int(seed) if shuffle else None, map, options)
