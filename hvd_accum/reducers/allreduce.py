"""The allreduce reducer: every rank receives the full gradient, exact or quantized."""

from ..ops.bucket_allreduce import BucketAllreduce
from ..ops.buckets import Bucket, Spec, plan_buckets
from ..ops.compression import Compression
from ..ops.store import GradientStore
from .base import GradientReducer, ReductionPlan, ReductionResult


class AllreduceReducer(GradientReducer):
    _allreduce: BucketAllreduce | None = None

    def is_compressed(self, spec: Spec) -> bool:
        return self.engine.size > 1 and self._uses_compression

    def _get_allreduce(self, plan: ReductionPlan) -> tuple[BucketAllreduce, tuple[Bucket, ...]]:
        """Return the current window's allreduce, and the buckets that it has not started yet."""
        if self._allreduce is None:
            codec = getattr(Compression, self.settings["compression"])
            self._allreduce = BucketAllreduce(
                self._create_transport(), codec, plan.scale, self._residuals
            )
        buckets = plan_buckets(plan.specs.dense, plan.has_large_buckets)
        return self._allreduce, buckets[len(self._allreduce) :]

    def start_bucket(self, plan: ReductionPlan, sums: GradientStore, bucket: Bucket) -> None:
        allreduce, remaining = self._get_allreduce(plan)
        if remaining[:1] == (bucket,):  # otherwise `reduce_gradients` repacks it
            allreduce.start_bucket(bucket, sums)

    def reduce_gradients(self, plan: ReductionPlan, sums: GradientStore) -> ReductionResult:
        allreduce, remaining = self._get_allreduce(plan)
        self._allreduce = None
        for bucket in remaining:
            allreduce.start_bucket(bucket, sums)
        totals = allreduce.collect_sums(plan.specs.sparse, sums)
        self._residuals = allreduce.next_residuals
        return ReductionResult(totals, plan.specs, allreduce.bytes_sent)
