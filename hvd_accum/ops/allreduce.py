"""Allreduce of dense tensors."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..compat.tensorflow import skip_autograph, to_array
from ..compat.types import ProcessSetLike
from ..distributed.engine import Engine
from ..distributed.handshake import CollectiveSignature, perform_handshake
from .bucket_allreduce import BucketAllreduce
from .buckets import Bucket, Spec, get_wide_dtype, plan_buckets
from .collectives import run_packed_collective
from .compression import Compression, CompressionLike, resolve_codec
from .store import GradientStore
from .transport import TensorTransport

#: The name of the only allreduce to which a rank without data has a correct input: a count of zero.
BATCH_NORM = "SyncBatchNormalization"


class ReduceOp(enum.IntEnum):
    """A reduction operator. The values equal Horovod's, so its constants are accepted too."""

    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5


def resolve_reduce_op(op: int | None, average: bool | None = None) -> ReduceOp:
    """Return the operator that `op` or Horovod's older `average` selects. Defaults to `Average`."""
    if op is None:
        return ReduceOp.Average if average is None or average else ReduceOp.Sum
    if average is not None:
        raise ValueError(f"Pass either op or average, not both; got op={op}, average={average!r}.")
    if op == ReduceOp.Adasum:
        raise NotImplementedError(
            "op=Adasum is not supported. Use op=Average, and scale the learning rate with the "
            "batch size."
        )
    return ReduceOp(op)


@skip_autograph
def allreduce_tensors(
    tensors: Sequence[tf.Tensor],
    op: ReduceOp,
    *,
    name: str | None = None,
    compression: CompressionLike = Compression.none,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSetLike | None = None,
    through_host: bool = False,
    scatter: bool = False,
) -> list[tf.Tensor]:
    """Reduce dense `tensors` over the ranks, with one handshake for all of them.

    With `scatter`, only the results at indices r, r + N, ... are defined on rank r of N.
    """
    tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]
    if any(tensor.dtype.is_bool for tensor in tensors):
        raise TypeError("allreduce got a tensor of dtype bool. Cast it to an integer dtype first.")
    if op in (ReduceOp.Min, ReduceOp.Max) and any(tensor.dtype.is_complex for tensor in tensors):
        raise TypeError(
            f"op={op.name} is undefined for complex tensors. Reduce the real and imaginary parts "
            "separately."
        )
    codec = resolve_codec(compression)
    if op not in (ReduceOp.Average, ReduceOp.Sum) and codec.narrow:
        raise ValueError(
            f"compression={codec.name} requires op=Sum or op=Average; got op={op.name}. Pass "
            "compression=Compression.none."
        )
    settings = {
        "name": name,
        "op": op.name,
        "compression": codec.name,
        "prescale_factor": float(prescale_factor),
        "postscale_factor": float(postscale_factor),
        "through_host": through_host,
        "scatter": scatter,
    }

    def reduce_buckets(
        engine: Engine, specs: tuple[Spec, ...], inputs: GradientStore
    ) -> GradientStore:
        signature = CollectiveSignature({**settings, "tensor": [spec[1:] for spec in specs]})
        kind = BATCH_NORM if name == BATCH_NORM else "allreduce"
        return execute_allreduce(engine, perform_handshake(engine, kind, signature).terms, inputs)

    tensors_by_key = {str(index): tensor for index, tensor in enumerate(tensors)}
    return run_packed_collective(
        "allreduce", reduce_buckets, tensors_by_key, process_set, through_host=through_host
    )


def execute_allreduce(
    engine: Engine, settings: Mapping[str, Any], inputs: GradientStore | None
) -> GradientStore:
    """Run the allreduce that `settings`, the signature values of a handshake, describe.

    If `inputs` is None, this rank contributes the operator's identity element.
    """
    op = ReduceOp[settings["op"]]
    transport = TensorTransport(engine, settings["through_host"])
    prescale = 1 if inputs is None else settings["prescale_factor"]
    postscale = settings["postscale_factor"]
    divisor = engine.size if op is ReduceOp.Average else 1
    codec = getattr(Compression, settings["compression"])
    allreduce = BucketAllreduce(transport, codec, prescale / divisor)
    buckets = plan_buckets(
        tuple(Spec(str(index), *signature) for index, signature in enumerate(settings["tensor"]))
    )
    # 16-bit floats are summed in float32, so that an average within their range cannot overflow.
    wide_buckets = {
        bucket: Bucket(
            spec._replace(dtype=get_wide_dtype(bucket.dtype).name) for spec in bucket.specs
        )
        for bucket in buckets
        if bucket.dtype.is_floating and op in (ReduceOp.Average, ReduceOp.Sum)
    }
    wide_inputs, results = GradientStore(), GradientStore()
    for bucket, wide_bucket in wide_buckets.items():
        if inputs is not None:
            wide_inputs.add(wide_bucket, tf.cast(inputs.get_bucket(bucket), wide_bucket.dtype))
        roots = {int(key) % engine.size for key in bucket.keys} if settings["scatter"] else ()
        allreduce.start_bucket(wide_bucket, wide_inputs, min(roots) if len(roots) == 1 else None)
    totals = allreduce.collect_sums().wait()
    for bucket in buckets:
        if bucket in wide_buckets:
            total = totals.get_bucket(wide_buckets[bucket])
            results.add(
                bucket, tf.cast(total if postscale == 1 else total * postscale, bucket.dtype)
            )
            continue
        dtype = np.dtype(bucket.dtype.as_numpy_dtype)
        if inputs is None:
            array = np.full(bucket.shape, _get_identity_element(op, dtype), dtype)
        else:
            array = to_array(inputs.get_bucket(bucket))
        total = _reduce_on_host(engine, op, array, prescale, divisor)
        results.add(bucket, tf.constant(np.asarray(_scale_array(total, postscale), dtype)))
    return results


def _reduce_on_host(
    engine: Engine, op: ReduceOp, array: np.ndarray, factor: float, divisor: int
) -> np.ndarray:
    """Reduce `factor * array` in NumPy, and divide the result by `divisor`.

    Used for integers, complex numbers, and the operators other than `Sum` and `Average`.
    """
    is_integer = array.dtype.kind in "iu"
    min_dtype = np.dtype(f"{array.dtype.kind}8" if is_integer else np.float32)
    wide_dtype = max(array.dtype, min_dtype, key=lambda dtype: dtype.itemsize)
    total = _scale_array(np.array(array, wide_dtype), factor)
    engine.allreduce(total.reshape(-1), "sum" if op is ReduceOp.Average else op.name.lower())
    if is_integer:  # round towards zero, as Horovod does
        return (total - np.fmod(total, total.dtype.type(divisor))) // total.dtype.type(divisor)
    return total / divisor


def _scale_array(array: np.ndarray, factor: float) -> np.ndarray:
    return array if factor == 1 else np.asarray(array * factor, array.dtype)


def _get_identity_element(op: ReduceOp, dtype: np.dtype) -> float:
    limits = np.iinfo(dtype) if dtype.kind in "iu" else None
    lowest, highest = (limits.min, limits.max) if limits else (-np.inf, np.inf)
    return {ReduceOp.Min: highest, ReduceOp.Max: lowest, ReduceOp.Product: 1}.get(op, 0)
