"""The flat list of tensors in which reduced gradients are passed to a traced update."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import tensorflow as tf

from ..compat.optimizers import scale_gradient
from ..compat.types import Gradient, Scalar
from ..ops.buckets import Bucket
from ..ops.control_flow import set_static_shape
from ..ops.store import GradientStore
from .parameter import Parameter, plan_parameter_buckets

#: Each stage costs a Python op or a function call, and under XLA a compilation.
_MAX_STAGE_COUNT = 6
_MIN_STAGE_BYTES = 4 << 20


class GradientPacking:
    """A tensor list's format: one per bucket, then the indices and rows of each sparse gradient."""

    def __init__(
        self, dense: Iterable[Parameter], sparse: Iterable[Parameter], buckets: Sequence[Bucket]
    ) -> None:
        self._dense, self.sparse = {p.spec.key: p for p in dense}, list(sparse)
        self._buckets = buckets
        self.parameters = [*self._dense.values(), *self.sparse]
        self.signature = [tf.TensorSpec(bucket.shape, bucket.dtype) for bucket in buckets]
        for parameter in self.sparse:
            rows = tf.TensorSpec((None, *parameter.shape[1:]), parameter.wide_dtype)
            self.signature += [tf.TensorSpec([None], tf.int64), rows]
        self.dtypes = [spec.dtype for spec in self.signature]

    @classmethod
    def from_parameters(
        cls,
        parameters: Collection[Parameter] = (),
        has_large_buckets: bool = False,
        sparse: Collection[Parameter] | None = None,
    ) -> GradientPacking:
        """Return a packing of `parameters` that uses the same buckets as the reduction.

        `sparse` defaults to the parameters that have had only sparse gradients.
        """
        sparse = [p for p in parameters if p.is_sparse] if sparse is None else sparse
        dense = [p for p in parameters if p not in sparse]
        return cls(dense, sparse, plan_parameter_buckets(dense, has_large_buckets))

    def densify_tables(self) -> GradientPacking:
        """Return a packing with static shapes, where each sparse gradient is a dense bucket."""
        tables = [Bucket([parameter.spec]) for parameter in self.sparse]
        return GradientPacking(self.parameters, (), [*self._buckets, *tables])

    def split_stages(self) -> list[GradientPacking]:
        """Split the buckets into stages of about equal byte size, in transfer order."""
        sizes = [bucket.size * bucket.dtype.size for bucket in self._buckets]
        min_bytes = max(sum(sizes) / _MAX_STAGE_COUNT, _MIN_STAGE_BYTES)
        stages: list[list[Bucket]] = [[]]
        stage_bytes = 0
        for bucket, size in zip(self._buckets, sizes):
            if stage_bytes >= min_bytes:
                stages.append([])
                stage_bytes = 0
            stages[-1].append(bucket)
            stage_bytes += size
        # Updating an embedding table is slow, so it overlaps the transfer of the last stage.
        sparse_stage = stages[-2] if len(stages) > 1 else stages[0]
        return [
            GradientPacking(
                (self._dense[spec.key] for bucket in buckets for spec in bucket.specs),
                self.sparse if buckets is sparse_stage else (),
                buckets,
            )
            for buckets in stages
        ]

    def pack(self, sums: GradientStore) -> list[tf.Tensor]:
        rows = (part for p in self.sparse for part in sums.get_rows(p.spec, with_zeros=True))
        return [*map(sums.get_bucket, self._buckets), *rows]

    def make_placeholders(self) -> list[tf.Tensor]:
        return [tf.zeros(0, dtype) for dtype in self.dtypes]

    def unpack(
        self, tensors: Iterable[tf.Tensor], scale: Scalar | None = None
    ) -> dict[Parameter, Gradient]:
        remaining = iter(tensors)

        def apply_scale(gradient: Gradient) -> Gradient:
            return gradient if scale is None else scale_gradient(gradient, scale)

        gradients: dict[Parameter, Gradient] = {}
        for bucket in self._buckets:
            values = bucket.unpack(set_static_shape(next(remaining), bucket.shape))
            gradients |= zip((self._dense[spec.key] for spec in bucket.specs), values)
        for parameter in self.sparse:
            gradients[parameter] = tf.IndexedSlices(indices=next(remaining), values=next(remaining))
        return {p: p.cast_gradient(apply_scale(gradient)) for p, gradient in gradients.items()}
