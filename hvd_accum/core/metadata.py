"""The metadata that the ranks exchange in an update's handshake, and the values derived from it."""

from __future__ import annotations

import functools
import math
import struct
import weakref
from typing import TYPE_CHECKING, NamedTuple

from ..diagnostics.log import format_ranks
from ..distributed.engine import Engine
from ..distributed.errors import RankMismatchError
from ..distributed.handshake import Handshake
from ..reducers import create_reducer
from ..reducers.base import GradientSpecs, ReductionPlan
from .layout import OPTIMIZER_ID

if TYPE_CHECKING:
    from .controller import StepController

#: The kinds of collective. Each string is both the tag that the handshake compares and the
#: description in error messages. UPDATE ends a full window, and FLUSH a partial one.
UPDATE = "an update"
FLUSH = "flush"
#: Like FLUSH, but pending micro-steps stay pending.
EPOCH_END = "the end of an epoch"
#: A barrier that is skipped unless all ranks have reached it.
OPTIONAL_BARRIER = "a backup"

#: The controllers with a sharded update, keyed by (engine, optimizer id). A rank must apply its
#: shard of their updates, even if it has no data.
sharded_controllers: weakref.WeakValueDictionary[tuple[Engine, int], StepController] = (
    weakref.WeakValueDictionary()
)

_METADATA_FORMAT = struct.Struct("<qddqddqqqddd8?qqd")


class SourceReport(NamedTuple):
    """A rank's progress and checksum in the source of `hvd.shard`. Chunks are numbered from 1."""

    last_chunk: int = 0
    #: The chunk at which `checksum` was computed; 0 for none.
    checked_chunk: int = 0
    checksum: float = 0.0


class RankMetadata(NamedTuple):
    """The metadata that one rank sends. Its size does not depend on the model."""

    pending_count: int
    weight_sum: float
    reference_weight: float
    #: The number of updates that this rank has applied, which identifies ranks that missed some.
    update_count: int
    learning_rate: float
    busy_seconds: float
    #: A hash of the update's program. Ranks with different programs may round differently.
    program_hash: int
    #: In the first windows, a checksum of the data.
    data_checksum: int
    #: The number of rows in the window; 0 if it is unknown.
    example_count: int
    #: The weighted sum of the captured losses, the sum of their weights, and their loss scale. All
    #: are 0 unless the loss is logged.
    loss_sum: float
    loss_weight_sum: float
    loss_scale: float
    is_already_reduced: bool
    has_invalid_weight: bool
    has_partial_step: bool
    has_local_overflow: bool
    has_stepped_since_flush: bool
    requests_stop: bool
    has_large_buckets: bool
    #: Whether this rank's update can scale the gradients at no extra cost.
    can_postscale: bool
    source_report: SourceReport

    def serialize(self) -> bytes:
        return _METADATA_FORMAT.pack(*self[:-1], *self.source_report)

    @classmethod
    def deserialize(cls, data: bytes) -> RankMetadata:
        fields, count = _METADATA_FORMAT.unpack(data), len(SourceReport._fields)
        return cls._make([*fields[:-count], SourceReport(*fields[-count:])])


class GatheredMetadata:
    """The metadata of all ranks, from one handshake."""

    def __init__(self, engine: Engine, handshake: Handshake) -> None:
        self.engine, self.handshake, self.kind = engine, handshake, handshake.kind
        #: The metadata of the ranks that have this optimizer, keyed by global rank.
        self.by_rank = {
            rank: RankMetadata.deserialize(data)
            for rank, data in zip(engine.job_ranks, handshake.data)
            if data
        }
        self.ranks = list(self.by_rank.values())
        #: `by_rank` without the joined ranks, which wait in `flush` or `join`.
        self.callers = {
            r: self.by_rank[r] for r in map(engine.job_ranks.__getitem__, handshake.callers)
        }
        self.weight_sum = sum(rank.weight_sum for rank in self.ranks)

    @functools.cached_property
    def specs(self) -> GradientSpecs:
        """The specs of the variables that have a gradient on any rank.

        Raises `RankMismatchError` on all ranks if the window is invalid.
        """
        handshake = self.handshake
        if invalid_ranks := [
            rank for rank, metadata in self.by_rank.items() if metadata.has_invalid_weight
        ]:
            raise RankMismatchError(
                f"A micro-batch on {format_ranks(invalid_ranks)} had a weight that is negative or "
                "not finite. Under fit, this means that the model's losses have different "
                "divisors: specify the weight with AccumulationCallback(weight=fn(x, y, "
                "sample_weight))."
            )
        if partial_ranks := [
            rank for rank, metadata in self.by_rank.items() if metadata.has_partial_step
        ]:
            raise RankMismatchError(
                f"A micro-step on {format_ranks(partial_ranks)} failed after only some of its "
                "gradients were accumulated, so this window is discarded."
            )
        specs = GradientSpecs(**handshake.details[0])
        if handshake.details[1:]:  # a variable that is dense on any rank is summed densely
            dense, sparse = (
                dict.fromkeys(spec for details in handshake.details for spec in details[field])
                for field in GradientSpecs._fields
            )
            specs = GradientSpecs(tuple(dense), tuple(s for s in sparse if s not in dense))
        if handshake.terms["variable"] and not any(specs) and self.weight_sum:
            raise RankMismatchError(
                "No variable had a gradient on any rank in this window. Check that the loss "
                "depends on the variables in grads_and_vars."
            )
        return specs

    @property
    def is_already_reduced(self) -> bool:
        """Whether a `DistributedGradientTape` has already reduced the windows of all ranks."""
        if not all(rank.is_already_reduced for rank in self.ranks):
            return False
        sizes = {(rank.pending_count, rank.weight_sum) for rank in self.ranks}
        return len(self.ranks) == self.engine.size and len(sizes) == 1

    @functools.cached_property
    def is_postscaled(self) -> bool:
        """Whether the ranks sum unscaled terms, and the update applies their common scale factor.

        That saves a pass over memory, and NCCL's fastest algorithms support only unscaled sums.
        """
        windows = {(rank.reference_weight, rank.pending_count) for rank in self.ranks}
        return len(windows) == 1 and all(r.can_postscale and r.weight_sum for r in self.ranks)

    @property
    def has_identical_data(self) -> bool:
        checksums = {0 if r.is_already_reduced else r.data_checksum for r in self.callers.values()}
        return len(self.callers) > 1 and len(checksums) == 1 and any(checksums)

    @property
    def loss_scale(self) -> float:
        """The loss scale of the ranks that captured a loss, or 0. A joined rank's may be stale."""
        return next((rank.loss_scale for rank in self.ranks if rank.loss_scale), 0.0)

    def compute_loss(self, is_summed: bool) -> float | None:
        """Return the scaled loss of the global batch, or None if a micro-step's is missing."""
        if not math.isclose(sum(rank.loss_weight_sum for rank in self.ranks), self.weight_sum):
            return None
        return sum(rank.loss_sum for rank in self.ranks) / (1 if is_summed else self.weight_sum)

    def make_plan(self, scale: float) -> ReductionPlan:
        has_large_buckets = any(rank.has_large_buckets for rank in self.ranks)
        return ReductionPlan(self.specs, None if self.is_postscaled else scale, has_large_buckets)

    def participate_as_joined(self) -> None:
        """Participate with weight 0 in the update of an optimizer that this rank has not called."""
        settings = self.handshake.terms
        if not settings["owners"]:
            create_reducer(self.engine, settings).participate_as_joined(self.make_plan(0.0))
        elif controller := sharded_controllers.get((self.engine, settings[OPTIMIZER_ID])):
            controller.participate_as_joined(self)
        else:
            raise RuntimeError(
                "The other ranks have an optimizer with shard_update=True that this rank has not "
                "built. A rank that may get no data must call optimizer.build(variables)."
            )
