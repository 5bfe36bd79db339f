"""The reducer that sends each gradient only to its variable's owner. See `updaters/sharded.py`."""

import collections
import math

import numpy as np
import tensorflow as tf

from ..distributed.handshake import allgather_objects
from ..ops.bucket_allreduce import BucketAllreduce
from ..ops.buckets import plan_buckets
from ..ops.compression import Compression
from ..ops.store import GradientStore
from .base import GradientReducer, GradientSpecs, ReductionPlan, ReductionResult


class ShardedReducer(GradientReducer):
    def reduce_gradients(self, plan: ReductionPlan, sums: GradientStore) -> ReductionResult:
        engine, owners, specs = self.engine, self.settings["owners"], plan.specs
        specs_by_owner = collections.defaultdict(list)
        for spec in specs.dense:
            specs_by_owner[owners.get(spec.key)].append(spec)
        buckets = {  # the gradient of a variable with no owner is sent to every rank
            owner: plan_buckets(tuple(specs_by_owner[owner]), plan.has_large_buckets)
            for owner in (None, *range(engine.size))
        }
        allreduce = BucketAllreduce(self._create_transport(), Compression.none, plan.scale)
        for owner, owner_buckets in buckets.items():
            for bucket in owner_buckets:
                allreduce.start_bucket(bucket, sums, owner)
        totals = allreduce.collect_sums(specs.sparse, sums).wait()

        owned_sums = list(map(totals.get_bucket, buckets[engine.rank]))
        owned_sums += [
            totals.rows[s.key][1] for s in specs.sparse if owners.get(s.key) == engine.rank
        ]
        squared_norms = allgather_objects(engine, compute_squared_norm(owned_sums), "an update")
        is_finite = math.isfinite(sum(squared_norms))  # equal on all ranks
        squared_norms[engine.rank] = 0.0
        remote_norm = math.sqrt(sum(squared_norms)) if is_finite else math.nan

        received_specs = GradientSpecs(
            *(
                tuple(s for s in group if owners.get(s.key) in (None, engine.rank))
                for group in specs
            )
        )
        received = GradientStore()
        for bucket in (*buckets[None], *buckets[engine.rank]):
            received.add(bucket, totals.get_bucket(bucket))
        for spec in received_specs.sparse:
            received.add_rows(spec.key, *totals.rows[spec.key])
        return ReductionResult(received, received_specs, allreduce.bytes_sent, remote_norm)


def compute_squared_norm(tensors: list[tf.Tensor]) -> float:
    """Return the squared L2 norm of all `tensors`.

    This waits for the device once, or twice if the squares overflow and need float64.
    """

    def sum_l2_losses(l2_losses: list[tf.Tensor]) -> float:
        return 2 * float(np.sum(tf.stack([tf.cast(loss, tf.float64) for loss in l2_losses])))

    total = sum_l2_losses([tf.raw_ops.L2Loss(t=tensor) for tensor in tensors])
    if math.isinf(total):
        return sum_l2_losses([tf.nn.l2_loss(tf.cast(tensor, tf.float64)) for tensor in tensors])
    return total
