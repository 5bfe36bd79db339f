"""The synchronization at the end of a window: handshake, sum over ranks and update decision."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from .. import runtime
from ..compat.types import Scalar
from ..diagnostics.log import logger
from ..diagnostics.stats import StatsCollector
from ..distributed.engine import Engine, SingleRankEngine
from ..distributed.errors import RankMismatchError
from ..distributed.handshake import perform_handshake
from ..ops.allreduce import BATCH_NORM, execute_allreduce
from ..ops.buckets import Bucket
from ..ops.consistency import COMPARE, IN_SYNC, compute_checksums
from ..ops.store import GradientStore
from ..reducers import create_reducer
from ..reducers.base import GradientReducer, GradientSpecs, scale_sums
from .accumulator import (
    INVALID_WEIGHTS,
    LOSS_SUM,
    LOSS_WEIGHT_SUM,
    PARTIAL_STEPS,
    REFERENCE_WEIGHT,
    UNREDUCED_STEPS,
    WEIGHT_SUM,
)
from .counter import Frequency, StepCounts
from .inputs import LossWeight
from .layout import Layout
from .metadata import (
    EPOCH_END,
    FLUSH,
    OPTIONAL_BARRIER,
    UPDATE,
    GatheredMetadata,
    RankMetadata,
    SourceReport,
)
from .options import Options
from .parameter import STATE_LENGTH
from .status import StatusLogger
from .types import DataCursorLike

#: Weights are compared after updates 2, 4, 8 and so on up to this count, and then at this interval.
_COMPARISON_INTERVAL = 1024

_optimizer_ids: weakref.WeakKeyDictionary[Engine, Iterator[int]] = weakref.WeakKeyDictionary()


class ReductionConfig(NamedTuple):
    """The settings of a synchronization that are static once its step is traced."""

    kind: str
    layout: Layout
    #: The presence mask of the last micro-step's gradients.
    presence_mask: np.ndarray
    loss_weight: LossWeight
    is_loss_scaled: bool
    device: str
    has_large_buckets: bool
    program_hash: int = 0
    can_postscale: bool = False
    #: Whether the caller waits for the sums stage by stage, through `receive_stage`.
    is_staged: bool = False


class LocalGradients(NamedTuple):
    """The contents of this rank's window, before the reduction."""

    counts: StepCounts
    state: np.ndarray
    sums: GradientStore
    learning_rate: float
    example_count: int = 0

    @classmethod
    def create_empty(cls, learning_rate: float) -> LocalGradients:
        return cls(StepCounts(), np.zeros(STATE_LENGTH), GradientStore(), learning_rate)


class UpdateDecision(NamedTuple):
    """The outcome of a synchronization: Python numbers, or float64 tensors in a graph."""

    #: Whether to call the optimizer. A loss scaler is also called after an overflow, to lower its
    #: scale.
    calls_optimizer: Scalar = 0
    is_updated: Scalar = 0
    #: The number of micro-steps in the longest window of any rank.
    step_count: Scalar = 0
    #: The sum of the micro-batch weights of all ranks.
    weight_sum: Scalar = 0
    #: The rank that broadcasts its weights, or IN_SYNC, or COMPARE.
    source_rank: int | tf.Tensor = IN_SYNC
    #: K for the next window; 0 if it is not known yet.
    next_steps_per_update: Scalar = 0
    #: The learning rate that this rank must set; negative if it already has that value.
    learning_rate: Scalar = -1
    #: The norm of the gradients that only other ranks receive.
    remote_norm: Scalar = 0
    #: Whether the update's duration is recorded.
    is_timed: Scalar = 0


class ReducedGradients(NamedTuple):
    """The result of a synchronization. The update's gradient is `scale * sums`."""

    decision: UpdateDecision
    specs: GradientSpecs
    sums: GradientStore
    scale: float = 1.0
    #: Whether this rank's window was included in an update.
    is_window_consumed: bool = True


class GradientSynchronizer:
    """The host-side protocol that reduces the windows of all ranks. It always runs eagerly."""

    def __init__(
        self,
        options: Options,
        frequency: Frequency,
        stats_collector: StatsCollector,
        create_engine: Callable[[], Engine],
        get_loss_scale: Callable[[], float],
        count_examples: Callable[[], int],
    ) -> None:
        self._options, self._frequency, self._stats_collector = options, frequency, stats_collector
        self._create_engine, self._get_loss_scale = create_engine, get_loss_scale
        self._count_examples = count_examples
        #: The job's engine, and the engine for this optimizer that was created from it.
        self._engines: tuple[Engine, Engine] | None = None
        self._optimizer_id: int | None = None
        self._reducer: GradientReducer | None = None
        #: The number of updates that have been applied to this rank's weights.
        self._update_count = 0
        self._has_stepped_since_flush = True
        self._has_reported_identical_data = False
        #: The outcome of a handshake that `start_bucket` performed during the backward pass.
        self._early_result: GatheredMetadata | RankMismatchError | None = None
        self._staged_sums = GradientStore()
        #: Set this to request that all ranks stop training. Each rank then calls its `on_stop`.
        self.requests_stop = False
        self.on_stop: Callable[[], None] | None = None
        #: Called before each update that is not skipped.
        self.update_listeners: Sequence[Callable[[GatheredMetadata, ReducedGradients], None]] = ()
        #: The cursor of the data from `hvd.shard` that the ranks compare, or None.
        self.cursor: DataCursorLike = None
        self.status = StatusLogger(frequency, options.process_set)

    @property
    def engine(self) -> Engine:
        """The engine of the reduction. It is created again only after `shutdown`."""
        job_engine = runtime.get_engine()
        if self._engines is None or self._engines[0] is not job_engine:
            self._engines = job_engine, self._create_engine()
        return self._engines[1]

    @property
    def can_overlap_transfers(self) -> bool:
        """Whether transfers cross hosts asynchronously, so that they can overlap computation."""
        return self.engine.is_asynchronous and len(self.engine.ranks_by_host) > 1

    @property
    def optimizer_id(self) -> int:
        if self._optimizer_id is None:
            self._optimizer_id = next(_optimizer_ids.setdefault(self.engine, itertools.count()))
        return self._optimizer_id

    def get_reducer(self, layout: Layout) -> GradientReducer:
        if self._reducer is None or self._reducer.engine is not self.engine:
            self._reducer = create_reducer(self.engine, layout.signature.values)
        return self._reducer

    def synchronize_window(
        self,
        config: ReductionConfig,
        local: LocalGradients,
        apply_as_joined: Callable[[ReducedGradients], None],
    ) -> ReducedGradients:
        """Reduce this rank's window, `local`, with those of the other ranks. Collective.

        Unless `config.kind` is UPDATE, this rank first joins the updates of the ranks that are
        still training, and passes the result of each to `apply_as_joined`.
        """
        early_result, self._early_result = self._early_result, None
        if local.counts.pending_count:
            local = local._replace(example_count=self._count_examples())
        if is_consumed := config.kind != EPOCH_END:
            self._record_consumed_window(local)
        if isinstance(early_result, RankMismatchError):
            raise early_result
        metadata = early_result or self._exchange_metadata(config, local)
        while metadata.kind != config.kind:
            if metadata.handshake.data[self.engine.rank] is None:  # another optimizer's update
                metadata.participate_as_joined()
            else:
                if not is_consumed:
                    self._record_consumed_window(local)
                apply_as_joined(reduced := self.reduce_gradients(config, local, metadata))
                agreed_rate = reduced.decision.learning_rate
                has_new_rate = self._options.shard_update and agreed_rate >= 0
                local = LocalGradients.create_empty(
                    agreed_rate if has_new_rate else local.learning_rate
                )
                is_consumed = True
            metadata = self._exchange_metadata(config, local)

        reduced = ReducedGradients(UpdateDecision(), GradientSpecs(), GradientStore())
        if config.kind != EPOCH_END and any(rank.pending_count for rank in metadata.ranks):
            reduced = self.reduce_gradients(config, local, metadata)
            if metadata.weight_sum:
                self._update_count += 1
        # After a flush K is looked up again, which restarts the statistics timer.
        next_k = self._frequency.fixed_window_length if config.kind == UPDATE else 0
        decision = reduced.decision._replace(
            source_rank=self._select_source_rank(metadata, reduced.decision),
            next_steps_per_update=next_k,
            is_timed=self._stats_collector.is_observed,
        )
        if config.kind != UPDATE:
            is_open = config.kind == EPOCH_END and any(r.pending_count for r in metadata.ranks)
            self._stats_collector.pause_timer(is_open)
        return reduced._replace(decision=decision, is_window_consumed=is_consumed)

    def _exchange_metadata(
        self, config: ReductionConfig, local: LocalGradients
    ) -> GatheredMetadata:
        """Perform the handshake, and return the metadata of all ranks. Collective."""
        stats_collector, state = self._stats_collector, local.state
        is_update = config.kind == UPDATE
        specs = config.layout.get_gradient_specs(state, config.presence_mask)
        self._finish_stages()  # in case the last update failed between two stages
        stats_collector.end_span("compute")
        has_local_overflow = (
            self._should_check_overflow(config)
            and not scale_sums(specs.local, local.sums, 1).are_finite()
        )
        # Residuals are already scaled, so they cannot be added to an unscaled sum. Without
        # compression, they exist only after a checkpoint has restored them.
        has_residuals = self.get_reducer(config.layout).has_residuals
        is_already_reduced = not state[UNREDUCED_STEPS]
        checksum = self.cursor.checksum if self.cursor and self.engine.size > 1 else None
        local_metadata = RankMetadata(
            pending_count=int(local.counts.pending_count),
            weight_sum=state[WEIGHT_SUM],
            reference_weight=state[REFERENCE_WEIGHT],
            update_count=self._update_count,
            learning_rate=local.learning_rate,
            busy_seconds=stats_collector.pop_busy_seconds(),
            program_hash=config.program_hash,
            data_checksum=self._compute_data_checksum(local.sums) if is_update else 0,
            example_count=local.example_count,
            loss_sum=state[LOSS_SUM],
            loss_weight_sum=state[LOSS_WEIGHT_SUM],
            loss_scale=self._get_loss_scale() if state[LOSS_WEIGHT_SUM] else 0.0,
            is_already_reduced=is_already_reduced,
            has_invalid_weight=bool(state[INVALID_WEIGHTS]) or math.isinf(state[WEIGHT_SUM]),
            has_partial_step=bool(state[PARTIAL_STEPS]),
            has_local_overflow=has_local_overflow,
            has_stepped_since_flush=self._has_stepped_since_flush,
            requests_stop=self.requests_stop,
            has_large_buckets=config.has_large_buckets,
            can_postscale=config.can_postscale and not (is_already_reduced or has_residuals),
            source_report=checksum.make_report() if checksum else SourceReport(),
        )
        joinable_kinds = (
            (OPTIONAL_BARRIER,) if is_update else (UPDATE, OPTIONAL_BARRIER, BATCH_NORM)
        )
        while True:
            handshake = perform_handshake(
                self.engine,
                config.kind,
                config.layout.signature,
                local_metadata.serialize(),
                details=specs.signature,
                among_callers=self._get_window_settings(config, local),
                joinable_kinds=joinable_kinds,
            )
            stats_collector.end_span("wait")
            if handshake.kind == BATCH_NORM:
                execute_allreduce(self.engine, handshake.terms, None)
            elif handshake.kind != OPTIONAL_BARRIER:
                metadata = GatheredMetadata(self.engine, handshake)
                if checksum and metadata.ranks:
                    checksum.compare_reports([rank.source_report for rank in metadata.ranks])
                return metadata

    def reduce_gradients(
        self, config: ReductionConfig, local: LocalGradients, metadata: GatheredMetadata
    ) -> ReducedGradients:
        """Sum the ranks' windows after the handshake, and decide whether to update. Collective."""
        engine, stats_collector = self.engine, self._stats_collector
        reducer = self.get_reducer(config.layout)
        scale, local_scale = self._compute_scales(config, local, metadata)
        if metadata.is_already_reduced and not self._options.shard_update:
            reducer = create_reducer(SingleRankEngine(), metadata.handshake.terms)
            scale *= engine.size
        checks_overflow = self._should_check_overflow(config)
        reducer.rescale_residuals(self._get_loss_scale if config.is_loss_scaled else None)
        terms, scale = reducer.prepare_terms(metadata.specs, local.sums, scale, checks_overflow)
        reduction_plan = metadata.make_plan(scale)
        self._report_metadata(metadata)
        self.status.log_before_update(int(local.counts.steps_per_update), config.device)
        sums, specs, bytes_sent, remote_norm = reducer.reduce_gradients(reduction_plan, terms)
        if engine.size > 1 and reducer.engine is engine:
            stats_collector.bytes_sent += bytes_sent
        is_finite = not checks_overflow or (
            math.isfinite(remote_norm)
            and sums.are_finite()
            and not any(rank.has_local_overflow for rank in metadata.ranks)
        )
        if checks_overflow:
            reducer.commit_residuals(is_finite)
        local_specs = config.layout.get_gradient_specs(local.state, config.presence_mask).local
        scale_sums(local_specs, local.sums, local_scale, sums)
        specs = GradientSpecs(specs.dense + local_specs.dense, specs.sparse + local_specs.sparse)
        if not is_finite:
            # The loss scaler must detect the overflow, even if it is in another rank's variable.
            sums, remote_norm = scale_sums(specs, sums, math.nan), math.nan
        if is_finite and metadata.weight_sum:
            stats_collector.updates += 1
        else:
            stats_collector.skipped += 1
        calls_optimizer = bool(metadata.weight_sum) and (is_finite or config.is_loss_scaled)
        if is_staged := config.is_staged and calls_optimizer:
            self._staged_sums = sums
        if not is_staged or stats_collector.listener:  # PickK times transfer and update separately
            sums.wait()
        stats_collector.end_span("reduce")
        stats_collector.end_window(sum(rank.example_count for rank in metadata.ranks))
        if not metadata.weight_sum:
            return ReducedGradients(UpdateDecision(), specs, sums)
        learning_rate = next(rank.learning_rate for rank in metadata.ranks if rank.pending_count)
        decision = UpdateDecision(
            calls_optimizer=calls_optimizer,
            is_updated=is_finite,
            step_count=max(rank.pending_count for rank in metadata.ranks),
            weight_sum=metadata.weight_sum,
            learning_rate=-1 if learning_rate == local.learning_rate else learning_rate,
            remote_norm=remote_norm,
        )
        reduced = ReducedGradients(decision, specs, sums, scale if metadata.is_postscaled else 1.0)
        if is_finite:
            for listener in self.update_listeners:
                listener(metadata, reduced)
        return reduced

    def count_missed_updates(self, metadata: GatheredMetadata) -> int:
        """Return the number of updates that this rank has not applied, because it had joined."""
        if self._options.shard_update:  # a joined rank applies its shard
            return 0
        return max(rank.update_count for rank in metadata.ranks) - self._update_count

    def _compute_scales(
        self, config: ReductionConfig, local: LocalGradients, metadata: GatheredMetadata
    ) -> tuple[float, float]:
        """Return the scale factors of this rank's sums for shared variables and for local ones."""
        options, rank_count = self._options, self.engine.size
        is_summed = config.loss_weight.is_summed
        weight_sum, reference_weight = local.state[[WEIGHT_SUM, REFERENCE_WEIGHT]].tolist()
        if not weight_sum:
            return 0.0, 0.0
        if options.accepts_weights:
            divisor = 1 if is_summed else metadata.weight_sum
        else:
            divisor = 1 if options.sums_window else local.counts.pending_count
            divisor *= 1 if options.sums_ranks else rank_count
        local_divisor = 1 if is_summed or options.sums_window else weight_sum
        local_divisor *= rank_count if options.scale_local_gradients else 1
        return reference_weight / divisor, reference_weight / local_divisor

    def _select_source_rank(self, metadata: GatheredMetadata, decision: UpdateDecision) -> int:
        """Return the rank that must broadcast its weights, or else COMPARE or IN_SYNC."""
        engine, ranks, kind = self.engine, metadata.ranks, metadata.kind
        ends_training = kind != UPDATE and any(rank.has_stepped_since_flush for rank in ranks)
        self._has_stepped_since_flush = kind == UPDATE
        if engine.size == 1 or len(metadata.callers) < engine.size:
            return IN_SYNC  # a joined rank copies the weights when all have finished
        progress = [(rank.update_count, rank.pending_count) for rank in ranks]
        max_progress = max(progress)
        counts_micro_steps = kind == FLUSH and self._options.counts_micro_steps
        if min(progress)[0] < max_progress[0] or (counts_micro_steps and len(set(progress)) > 1):
            self._update_count += max_progress[0] - ranks[engine.rank].update_count
            return progress.index(max_progress)
        # Update 1 is excluded, because Horovod scripts broadcast only after it.
        count = self._update_count
        is_due = count > 1 and (count.bit_count() == 1 or count % _COMPARISON_INTERVAL == 0)
        may_differ = decision.calls_optimizer and len({rank.program_hash for rank in ranks}) > 1
        should_compare = ends_training or may_differ or (is_due and decision.step_count)
        return COMPARE if should_compare else IN_SYNC

    def start_bucket(
        self, config: ReductionConfig, local: LocalGradients, bucket: Bucket, is_first: bool
    ) -> None:
        """Start the transfer of `bucket` during the backward pass, before `synchronize_window`.

        With `is_first`, perform the handshake too. A mismatch is stored, and raised by
        `synchronize_window`.
        """
        if is_first and self._early_result is not None:
            self.engine.abort(
                f"on rank {runtime.rank()}, a backward pass failed during a reduction"
            )
        try:
            # The first windows need a checksum of all gradients, and PickK times computation and
            # transfer separately.
            can_start = self._update_count > 1 and not self._stats_collector.listener
            reducer = self.get_reducer(config.layout)
            if is_first and can_start and not reducer.has_unused_residuals:
                local = local._replace(example_count=self._count_examples())
                self._early_result = self._exchange_metadata(config, local)
            if isinstance(metadata := self._early_result, GatheredMetadata):
                scale, _ = self._compute_scales(config, local, metadata)
                if is_first:
                    get_loss_scale = self._get_loss_scale if config.is_loss_scaled else None
                    reducer.rescale_residuals(get_loss_scale)
                reducer.start_bucket(metadata.make_plan(scale), local.sums, bucket)
        except RankMismatchError as error:
            self._early_result = error

    def receive_stage(
        self, pack: Callable[[GradientStore], list[tf.Tensor]], is_last: bool
    ) -> list[tf.Tensor]:
        """Return `pack(sums)`, which waits for one stage of a staged reduction."""
        tensors = pack(self._staged_sums)
        if is_last:
            self._finish_stages()
        self._stats_collector.end_span("reduce")
        return tensors

    def _finish_stages(self) -> None:
        sums, self._staged_sums = self._staged_sums, GradientStore()
        sums.wait()

    def _get_window_settings(
        self, config: ReductionConfig, local: LocalGradients
    ) -> dict[str, object]:
        """Return the settings that must be equal on all ranks that have not joined."""
        settings = {"the arguments of hvd.shard": self.cursor.description} if self.cursor else {}
        if config.kind != UPDATE:
            return settings
        return settings | {
            "K": int(local.counts.steps_per_update),
            "the ratios of the loss divisors": config.loss_weight.proportions,
            "whether the loss is a sum": config.loss_weight.is_summed,
        }

    def _compute_data_checksum(self, sums: GradientStore) -> int:
        if self._update_count > 1 or self.engine.size == 1:
            return 0
        # Prefer the batch's checksum, because dropout makes the gradients of equal batches differ.
        if self.status.first_batch is not None:
            return self.status.first_batch.checksum
        return int(compute_checksums(sums.get_tensors()).numpy().sum())

    def _should_check_overflow(self, config: ReductionConfig) -> bool:
        return config.is_loss_scaled or self._options.skip_nonfinite

    def _record_consumed_window(self, local: LocalGradients) -> None:
        self._stats_collector.reduced_micro_step_count += int(local.counts.pending_count)
        self._stats_collector.pending = self._stats_collector.pending_example_count = 0

    def _report_metadata(self, metadata: GatheredMetadata) -> None:
        if self.on_stop and any(rank.requests_stop for rank in metadata.ranks):
            self.on_stop()
        if metadata.kind != UPDATE:
            return
        should_log, callers = self.engine.rank == 0, metadata.callers
        busy_seconds = [rank.busy_seconds for rank in callers.values()]
        self._stats_collector.compare_ranks(list(callers), busy_seconds, should_log)
        if should_log and not self._has_reported_identical_data and metadata.has_identical_data:
            self._has_reported_identical_data = True
            logger.warning(
                "All ranks train on the same data, so they compute duplicate gradients. Shard the "
                "data by rank, for example with dataset.shard(hvd.size(), hvd.rank())."
            )
