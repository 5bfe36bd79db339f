"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): a large gradient is sent as two low-rank factors.

With M a rank's gradient as a matrix, plus its residual, and Q from the last window:

    P = orthonormal(Σ M Q),   Q = Σ Mᵀ P,   gradient = P Qᵀ,   residual = M - P Pᵀ M
"""

import functools
import math

import numpy as np
import tensorflow as tf

from ..compat.tensorflow import get_static_shape
from ..ops.bucket_allreduce import BucketAllreduce
from ..ops.buckets import Bucket, Spec, plan_buckets
from ..ops.compression import Compression
from ..ops.store import GradientStore
from ..ops.transport import TensorTransport
from .base import GradientReducer, ReductionPlan, ReductionResult

#: A matrix is sent uncompressed unless its factors are smaller by at least this ratio.
_MIN_COMPRESSION_RATIO = 4

#: `tf.matmul` takes longer to dispatch than a small product takes to compute.
_matmul = tf.raw_ops.MatMul


class PowerSGDReducer(GradientReducer):
    def is_compressed(self, spec: Spec) -> bool:
        factor_size = self.settings["rank"] * sum(_get_matrix_shape(spec.shape))
        return self.engine.size > 1 and _MIN_COMPRESSION_RATIO * factor_size <= spec.size

    def reduce_gradients(self, plan: ReductionPlan, sums: GradientStore) -> ReductionResult:
        transport, rank, specs = self._create_transport(), self.settings["rank"], plan.specs
        shapes = {s: _get_matrix_shape(s.shape) for s in specs.dense if self.is_compressed(s)}
        exact_allreduce = BucketAllreduce(transport, Compression.none, plan.scale)
        for bucket in plan_buckets(tuple(spec for spec in specs.dense if spec not in shapes)):
            exact_allreduce.start_bucket(bucket, sums)
        totals = exact_allreduce.collect_sums(specs.sparse, sums)

        matrices, warm_starts = {}, {}
        for spec, shape in shapes.items():
            bucket, scale = Bucket([spec]), tf.constant(plan.scale, spec.dtype)
            residual = self._residuals.pop(bucket) if spec.key in self._residuals else 0 * scale
            matrices[spec] = tf.reshape(
                _add_scaled_term(residual, scale, sums.get_bucket(bucket)), shape
            )
            warm_starts[spec] = self._get_warm_start(spec, shape[1], rank)
        local_left = {
            spec: _matmul(a=matrix, b=warm_starts[spec]) for spec, matrix in matrices.items()
        }
        left, left_bytes = _allreduce_factors(transport, local_left)
        left = {spec: tf.raw_ops.Qr(input=p)[0] for spec, p in left.items()}
        # Qᵀ = Pᵀ M. On a CPU, a product that transposes M takes up to ten times as long.
        local_right = {s: _matmul(a=tf.transpose(left[s]), b=m) for s, m in matrices.items()}
        right, right_bytes = _allreduce_factors(transport, local_right)
        for spec, p in left.items():
            residual = tf.raw_ops.Sub(x=matrices.pop(spec), y=_matmul(a=p, b=local_right[spec]))
            self._residuals.add(Bucket([spec]), tf.reshape(residual, spec.shape))
            totals.add(Bucket([spec]), tf.reshape(_matmul(a=p, b=right[spec]), spec.shape))
            self._warm_starts[spec.key] = _normalize_factor(right[spec], warm_starts[spec])
        return ReductionResult(totals, specs, exact_allreduce.bytes_sent + left_bytes + right_bytes)

    def _get_warm_start(self, spec: Spec, length: int, rank: int) -> tf.Tensor:
        previous = self._warm_starts.get(spec.key)
        if previous is not None and previous.shape == (length, rank):
            return previous
        return tf.constant(np.random.default_rng(0).normal(size=(length, rank)), spec.dtype)


@tf.function(jit_compile=True, autograph=False, reduce_retracing=True)
def _add_scaled_term(residual: tf.Tensor, scale: tf.Tensor, term: tf.Tensor) -> tf.Tensor:
    return residual + scale * term


@tf.function(jit_compile=True, autograph=False, reduce_retracing=True)
def _normalize_factor(transposed: tf.Tensor, previous: tf.Tensor) -> tf.Tensor:
    """Return the factor Q from `transposed`, with each column scaled to a maximum norm of 1.

    A column of zeros or NaN would persist in all later iterations, so it keeps its `previous`
    value.
    """
    factor = tf.transpose(transposed)
    norms = tf.reduce_max(tf.abs(factor), 0)
    is_finite = tf.reduce_all(tf.math.is_finite(factor), 0)
    is_usable = is_finite & (norms > np.finfo(factor.dtype.as_numpy_dtype).tiny)
    return tf.where(is_usable, factor / norms, previous)


@functools.cache
def _get_matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the most nearly square 2-D reshape of `shape`, which has the smallest factors."""
    splits = ((math.prod(shape[:n]), math.prod(shape[n:])) for n in range(len(shape) + 1))
    return min(splits, key=sum)


def _allreduce_factors(
    transport: TensorTransport, factors: dict[Spec, tf.Tensor]
) -> tuple[dict[Spec, tf.Tensor], int]:
    """Return the sums of `factors` over the ranks, and the number of bytes sent.

    The factors are packed into buckets, so that they share a transfer.
    """
    terms, allreduce = GradientStore(), BucketAllreduce(transport, Compression.none, None)
    by_key = {spec.key: spec for spec in factors}
    buckets = plan_buckets(
        tuple(spec._replace(shape=get_static_shape(f)) for spec, f in factors.items())
    )
    for bucket in buckets:
        terms.add(bucket, bucket.pack([factors[by_key[spec.key]] for spec in bucket.specs]))
        allreduce.start_bucket(bucket, terms)
    totals = allreduce.collect_sums()
    parts = (part for b in buckets for part in zip(b.specs, b.unpack(totals.get_bucket(b))))
    return {by_key[spec.key]: value for spec, value in parts}, allreduce.bytes_sent
