"""The collectives that copy tensors and variables unchanged: allgather, alltoall and broadcast."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from ..compat.tensorflow import skip_autograph
from ..compat.types import ProcessSetLike, Variable
from ..distributed.buffers import make_consecutive_slices
from ..distributed.engine import Engine
from ..distributed.errors import CollectiveArgumentError
from ..distributed.handshake import CollectiveSignature, perform_handshake
from .buckets import Spec, plan_buckets
from .collectives import Tensors, get_ranks, get_root_index, run_collective, run_packed_collective
from .control_flow import assign_variable, set_static_shape
from .store import GradientStore
from .transport import TensorTransport
from .variable_keys import get_variables_by_key, is_rank_local


def _make_row_signature(tensors: Sequence[tf.Tensor], name: str | None) -> CollectiveSignature:
    """Return a signature of the dtypes and shapes of `tensors`, without the first dimensions."""
    row_specs = [(("any", *t.shape.as_list()[1:]), t.dtype.name) for t in tensors]
    return CollectiveSignature({"tensor": row_specs, "name": name})


def _set_row_shape(result: tf.Tensor, source: tf.Tensor) -> tf.Tensor:
    """Give `result` the static shape of `source`, with an unknown first dimension."""
    return set_static_shape(result, tf.TensorShape([None]) + source.shape[1:])


@skip_autograph
def allgather_tensors(
    tensors: Sequence[tf.Tensor],
    *,
    name: str | None = None,
    process_set: ProcessSetLike | None = None,
) -> Tensors:
    """Concatenate each of `tensors` over the ranks. First dimensions may differ between ranks."""
    tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]

    def gather_rows(engine: Engine, *inputs: tf.Tensor) -> Tensors:
        parts = [part if part.shape.rank else part[None] for part in inputs]
        signature = _make_row_signature(parts, name)
        lengths = perform_handshake(engine, "allgather", signature, list(map(len, parts))).data
        futures = list(map(TensorTransport(engine).start_allgather, parts, zip(*lengths)))
        return [wait() for wait in futures]

    dtypes = [tensor.dtype for tensor in tensors]
    results = run_collective("allgather", gather_rows, tensors, dtypes, process_set)
    return list(map(_set_row_shape, results, tensors))


@skip_autograph
def alltoall_rows(
    tensor: tf.Tensor,
    splits: tf.Tensor | Sequence[int] | None,
    name: str | None,
    process_set: ProcessSetLike | None,
) -> Tensors:
    """Send `splits[r]` rows of `tensor` to rank r, or equal parts if `splits` is None.

    Returns the received rows, and the number of rows from each rank.
    """

    def exchange_rows(
        engine: Engine, rows: tf.Tensor, splits: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, list[int]]:
        local_plan = (
            tuple(rows.shape.as_list()[:1]),
            None if splits is None else splits.numpy().tolist(),
        )
        signature = _make_row_signature([rows], name)
        plans = perform_handshake(engine, "alltoall", signature, local_plan).data
        # Every rank validates every plan, so that all of them raise.
        send_counts_by_rank = [
            _compute_send_counts(engine.size, rank, *plan)
            for rank, plan in zip(engine.job_ranks, plans)
        ]
        receive_counts = [counts[engine.rank] for counts in send_counts_by_rank]
        send_slices = make_consecutive_slices(send_counts_by_rank[engine.rank])
        wait = TensorTransport(engine).start_alltoall(rows, send_slices, receive_counts)
        return wait(), receive_counts

    inputs = [tensor]
    if splits is not None:
        split_tensor = tf.convert_to_tensor(splits)
        is_integer = split_tensor.dtype.is_integer
        inputs.append(tf.cast(split_tensor, tf.int64) if is_integer else split_tensor)
    dtypes = [tensor.dtype, tf.int64]
    rows, counts = run_collective("alltoall", exchange_rows, inputs, dtypes, process_set)
    counts = set_static_shape(tf.cast(counts, tf.int32), [len(get_ranks(process_set))])
    return [_set_row_shape(rows, tensor), counts]


def _compute_send_counts(
    rank_count: int, rank: int, leading_shape: tuple[int, ...], splits: list[int] | None
) -> list[int]:
    """Validate the alltoall arguments of `rank`, and return how many rows it sends to each rank."""
    if not leading_shape:
        raise CollectiveArgumentError(
            f"alltoall requires a tensor with at least one dimension; rank {rank} passed a scalar."
        )
    (row_count,) = leading_shape
    if splits is None and row_count % rank_count:
        raise CollectiveArgumentError(
            f"The {row_count} rows of rank {rank}'s tensor do not divide evenly among "
            f"{rank_count} ranks. Pass splits."
        )
    counts = np.array([row_count // rank_count] * rank_count if splits is None else splits)
    if (
        counts.shape != (rank_count,)
        or counts.dtype.kind != "i"
        or counts.min() < 0
        or sum(counts) != row_count
    ):
        raise CollectiveArgumentError(
            f"splits must be {rank_count} non-negative integers that sum to the tensor's row "
            f"count; rank {rank} passed {splits} for {row_count} rows."
        )
    return counts.tolist()


@skip_autograph
def broadcast_tensors(
    tensors: Mapping[str, tf.Tensor],
    root_rank: int | tf.Tensor,
    *,
    name: str | None = None,
    process_set: ProcessSetLike | None = None,
) -> Tensors:
    """Return the value that each key of `tensors` has on `root_rank`, which is a global rank.

    If the ranks have different sets of keys, tensors are matched by position, as in Horovod.
    """

    def broadcast_buckets(
        engine: Engine, specs: tuple[Spec, ...], inputs: GradientStore, root: tf.Tensor
    ) -> GradientStore:
        signature = CollectiveSignature({"root_rank": int(root), "name": name})
        local_specs = CollectiveSignature({"specs": specs})
        handshake = perform_handshake(engine, "broadcast", signature, details=local_specs)
        spec_orders = [values["specs"] for values in handshake.details]
        if any(set(order) != set(specs) for order in spec_orders):
            positional_signature = CollectiveSignature({"tensor": [spec[1:] for spec in specs]})
            perform_handshake(engine, "broadcast", positional_signature)
            spec_orders = [specs]
        transport = TensorTransport(engine)
        root_index = get_root_index(process_set, int(root))
        futures = {
            bucket: transport.start_broadcast(inputs.get_bucket(bucket), root_index)
            for bucket in plan_buckets(spec_orders[0])
        }
        results = GradientStore()
        for bucket, wait in futures.items():
            results.add(bucket, wait())
        return results

    inputs = {key: tf.convert_to_tensor(tensor) for key, tensor in tensors.items()}
    root = tf.cast(root_rank, tf.int64)
    return run_packed_collective("broadcast", broadcast_buckets, inputs, process_set, [root])


@skip_autograph
def copy_variables_from_root(
    root_rank: int | tf.Tensor,
    variables: Mapping[str, tf.Variable],
    process_set: ProcessSetLike | None = None,
    name: str | None = None,
) -> tf.Operation | None:
    """Assign to each of `variables` the value that its key has on `root_rank`."""
    values = {key: variable.read_value() for key, variable in variables.items()}
    copies = broadcast_tensors(values, root_rank, name=name, process_set=process_set)
    return tf.group(list(map(assign_variable, variables.values(), copies)))


@skip_autograph
def broadcast_variables(
    variables: Iterable[Variable],
    root_rank: int | tf.Tensor = 0,
    process_set: ProcessSetLike | None = None,
    inplace: bool = False,
    *,
    name: str | None = None,
) -> tf.Operation | None:
    """Assign to each variable the value that it has on `root_rank`. Collective.

    Rank-local variables, such as random seed states and sharded optimizer slots, are skipped.

    Args:
        variables: TensorFlow or Keras variables. They are matched between ranks by name, or by
            position if the names differ.
        root_rank: The global rank whose values are sent.
        process_set: The ranks that take part. Defaults to all ranks.
        inplace: Ignored, because variables are always assigned in place. Accepted for Horovod
            compatibility.
        name: A label that must be equal on all ranks.

    Returns:
        The op to run in a graph, or None in eager code.

    Example:
        ```python
        hvd.broadcast_variables(model.variables, root_rank=0)
        ```
    """
    shared = get_variables_by_key(variable for variable in variables if not is_rank_local(variable))
    return copy_variables_from_root(root_rank, shared, process_set, name)
