"""Detection and repair of variables that differ between ranks, using on-device checksums."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from ..compat.types import ProcessSetLike, Scalar
from ..diagnostics.log import format_ranks, logger
from ..distributed.engine import Engine
from ..distributed.handshake import perform_handshake
from .collectives import get_ranks, run_collective
from .control_flow import OpNest, cond, get_constant
from .objects import allgather_object
from .transfers import copy_variables_from_root

#: A value of `source_rank`: no variable needs to be copied.
IN_SYNC = -1
#: A value of `source_rank`: compare the weights, and copy from the first rank if they differ.
COMPARE = -2


def compute_checksums(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Return one int64 checksum per tensor: the sum of its bit patterns as integers.

    An integer sum does not depend on the order of addition.
    """

    # `fit` runs this eagerly after each epoch, and raw ops take half the time of their wrappers.
    def convert_to_int64(tensor: tf.Tensor) -> tf.Tensor:
        values_per_int64 = max(8 // tensor.dtype.size, 1)
        if tensor.dtype.is_floating and values_per_int64 > 1:
            if (tensor.shape.num_elements() or 1) % values_per_int64:
                return tf.cast(tf.bitcast(tensor, f"uint{64 // values_per_int64}"), tf.int64)
            shape = get_constant((-1, values_per_int64), tf.int64)
            tensor = tf.raw_ops.Reshape(tensor=tensor, shape=shape)
        if tensor.dtype.is_floating or tensor.dtype.is_complex:
            return tf.raw_ops.Bitcast(input=tensor, type=tf.int64)
        return tf.cast(tensor, tf.int64)

    def sum_elements(tensor: tf.Tensor) -> tf.Tensor:
        flat = tf.raw_ops.Reshape(tensor=tensor, shape=get_constant((-1,), tf.int64))
        return tf.raw_ops.Sum(input=flat, axis=get_constant(0, tf.int32))

    checksums = [sum_elements(convert_to_int64(tensor)) for tensor in tensors]
    return tf.convert_to_tensor(checksums, tf.int64)


def find_mismatched_keys(
    variables: Mapping[str, tf.Variable], process_set: ProcessSetLike | None = None
) -> list[str]:
    """Return the keys of the `variables` that differ between ranks. Collective, and eager only."""
    values = [variable.read_value() for variable in variables.values()]
    local_checksums = dict(zip(variables, compute_checksums(values).numpy()))
    by_rank = allgather_object(
        local_checksums, name="a comparison of weights", process_set=process_set
    )
    keys = dict.fromkeys(key for checksums in by_rank for key in checksums)
    return [key for key in keys if len({checksums.get(key) for checksums in by_rank}) > 1]


def resynchronize_variables(
    source_rank: Scalar,
    weights: Mapping[str, tf.Variable],
    optimizer_state: Mapping[str, tf.Variable],
    process_set: ProcessSetLike | None,
    should_warn: bool,
) -> OpNest:
    """Copy `weights` and `optimizer_state` from `source_rank` to all ranks. Collective.

    `source_rank` is an index into the ranks of `process_set`, or `COMPARE`. With `should_warn`, a
    difference that the comparison finds is logged.
    """

    def find_root(engine: Engine, source_rank: tf.Tensor, checksums: tf.Tensor) -> list[np.int64]:
        ranks = get_ranks(process_set)
        if int(source_rank) != COMPARE:
            return [np.int64(ranks[int(source_rank)])]
        by_rank = perform_handshake(
            engine, "a comparison of weights", data=checksums.numpy().tolist()
        ).data
        diverged_ranks = [rank for rank, values in zip(ranks, by_rank) if values != by_rank[0]]
        if diverged_ranks and should_warn and engine.rank == 0:
            logger.warning(
                "The weights of %s differ from rank %d's, so its weights and optimizer state are "
                "copied to all ranks. Call broadcast_variables before the first step, and after "
                "loading weights.",
                format_ranks(diverged_ranks),
                ranks[0],
            )
        return [np.int64(ranks[0] if diverged_ranks else IN_SYNC)]

    checksums = compute_checksums([weights[key].read_value() for key in sorted(weights)])
    inputs = [tf.cast(source_rank, tf.int64), checksums]
    (root,) = run_collective("resynchronize", find_root, inputs, [tf.int64], process_set)
    root = tf.reshape(root, ())
    variables = {**weights, **optimizer_state}
    return cond(root >= 0, lambda: copy_variables_from_root(root, variables, process_set))
