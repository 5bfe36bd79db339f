"""Code shared by all tensor collectives: the Python op, its ordering, and bucket packing."""

import functools
import time
from collections.abc import Callable, Sequence

import tensorflow as tf

from .. import runtime
from ..compat.types import ProcessSetLike
from ..diagnostics import timeline
from ..distributed.engine import Engine
from ..distributed.errors import RankMismatchError
from ..distributed.handshake import CollectiveSignature, perform_handshake
from .buckets import Bucket, Spec, plan_buckets
from .control_flow import get_host_device, set_static_shape
from .ordering import is_in_v1_control_flow, run_ordered
from .python_op import call_py_function
from .store import GradientStore
from .transport import DEVICE_DTYPES

Tensors = list[tf.Tensor]

#: The number of tensor collectives traced or run eagerly. Used to detect steps that communicate.
call_count = 0


def require_registered(process_set: ProcessSetLike | None) -> None:
    """Raise `ValueError` if `process_set` is not registered.

    Registration validates the set's ranks against the job, and against the other ranks' sets.
    """
    if getattr(process_set, "process_set_id", 0) is None:
        raise ValueError(
            f"process_set={process_set} is not registered. Pass it to init(process_sets=[...]) "
            "or add_process_set, on every rank."
        )


def get_ranks(process_set: ProcessSetLike | None) -> list[int]:
    """Return the sorted global ranks of `process_set`, or all ranks if it is None."""
    return sorted(getattr(process_set, "ranks", None) or range(runtime.get_engine().size))


def get_group_rank(process_set: ProcessSetLike | None) -> int:
    """Return this process's index among the members of `process_set`.

    Unlike `ProcessSet.rank`, it is also defined for non-members, since every rank may build a graph
    that only members run.
    """
    return sum(member < runtime.get_engine().rank for member in get_ranks(process_set))


def get_root_index(process_set: ProcessSetLike | None, root_rank: int) -> int:
    """Return the index of the global rank `root_rank` within `process_set`."""
    if root_rank not in (ranks := get_ranks(process_set)):
        raise RankMismatchError(f"root_rank must be one of {ranks}; got {root_rank}.")
    return ranks.index(root_rank)


def run_collective(
    kind: str,
    function: Callable[..., Sequence[object]],
    tensors: Sequence[tf.Tensor],
    dtypes: Sequence[tf.DType],
    process_set: ProcessSetLike | None,
    through_host: bool = False,
) -> Tensors:
    """Run `function(engine, *tensors)` as an op that is ordered with the other collectives.

    `dtypes` are those of its results. `kind` names it in errors and in the timeline.
    """
    global call_count
    call_count += 1
    require_registered(process_set)
    for dtype in dtypes:
        if not (dtype.is_numeric or dtype.is_bool):
            raise TypeError(
                f"{kind} requires a numeric or bool tensor; got dtype {dtype.name}. Use the "
                "*_object functions."
            )

    # TensorFlow 1 control flow cannot be ordered, so detect ranks that run different ops instead.
    position_signature = None
    if is_in_v1_control_flow():
        position_signature = CollectiveSignature({"its position in the graph": _create_op_name()})

    def call_with_engine(*inputs: tf.Tensor) -> Sequence[object]:
        start_time = time.perf_counter()
        engine = runtime.get_engine(process_set)
        if position_signature:
            perform_handshake(
                engine, f"{kind} inside TensorFlow 1 control flow", position_signature
            )
        results = function(engine, *inputs)
        timeline.record_span(kind, start_time, time.perf_counter())
        return results

    if not tensors:
        return []
    device = tensors[0].device  # in a graph, an empty string leaves placement to TensorFlow
    if through_host or not {*dtypes, *(tensor.dtype for tensor in tensors)} <= {*DEVICE_DTYPES}:
        device = get_host_device(device)
    return run_ordered(lambda: call_py_function(call_with_engine, tensors, dtypes, device))


def _create_op_name() -> str:
    """Return a name that numbers this collective within the default graph."""
    with tf.name_scope("hvd_accum/"):
        return tf.compat.v1.get_default_graph().unique_name("collective")


def run_packed_collective(
    kind: str,
    function: Callable[..., GradientStore],
    tensors: dict[str, tf.Tensor],
    process_set: ProcessSetLike | None,
    extra_inputs: Sequence[tf.Tensor] = (),
    through_host: bool = False,
) -> Tensors:
    """Pack `tensors` into a store of buckets, and run a collective on that store.

    The collective is `function(engine, specs, store, *extra_inputs)`. Returns its results, unpacked
    to the shapes of `tensors`.
    """
    keys, inputs = list(tensors), list(tensors.values())

    def call_on_buckets(specs: tuple[Spec, ...], engine: Engine, *packed: tf.Tensor) -> Tensors:
        store, buckets = GradientStore(), plan_buckets(specs)
        for bucket, tensor in zip(buckets, packed):
            store.add(bucket, tensor)
        results = function(engine, specs, store, *packed[len(buckets) :])
        return list(map(results.get_bucket, buckets))

    def transfer_in_buckets(
        values: Sequence[tf.Tensor], transfer: Callable[[tuple[Spec, ...], Tensors], Tensors]
    ) -> Tensors:
        """Pack `values`, call `transfer(specs, packed)`, and unpack its results."""
        specs = tuple(Spec(k, tuple(v.shape.as_list()), v.dtype.name) for k, v in zip(keys, values))
        by_key, buckets = dict(zip(keys, values)), plan_buckets(specs)
        packed = [bucket.pack([by_key[spec.key] for spec in bucket.specs]) for bucket in buckets]
        for bucket, result in zip(buckets, transfer(specs, packed)):
            by_key |= zip((spec.key for spec in bucket.specs), _unpack_result(bucket, result))
        return list(by_key.values())

    def run_as_op(body: Callable[..., Tensors], values: Sequence[tf.Tensor]) -> Tensors:
        dtypes = [value.dtype for value in values]
        op_inputs = [*values, *extra_inputs]
        return run_collective(kind, body, op_inputs, dtypes, process_set, through_host)

    if not inputs:
        return []
    if all(tensor.shape.is_fully_defined() for tensor in inputs):
        return transfer_in_buckets(
            inputs,
            lambda specs, packed: run_as_op(functools.partial(call_on_buckets, specs), packed),
        )

    def pack_at_run_time(engine: Engine, *values: tf.Tensor) -> Tensors:
        """Plan the buckets inside the op, where the dynamic shapes are known."""
        extra_values = values[len(keys) :]
        return transfer_in_buckets(
            values, lambda specs, packed: call_on_buckets(specs, engine, *packed, *extra_values)
        )

    results = run_as_op(pack_at_run_time, inputs)
    return [set_static_shape(result, tensor.shape) for result, tensor in zip(results, inputs)]


def _unpack_result(bucket: Bucket, packed: tf.Tensor) -> Tensors:
    return bucket.unpack(set_static_shape(packed, bucket.shape))
