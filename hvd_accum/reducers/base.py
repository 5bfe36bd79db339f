"""The interface of the reducers, and their residuals for error feedback."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ..distributed.engine import Engine
from ..ops.buckets import Bucket, Spec, plan_buckets
from ..ops.compression import Compression
from ..ops.store import GradientStore
from ..ops.transport import TensorTransport


class GradientSpecs(NamedTuple):
    """The variables that have a gradient in a window."""

    dense: tuple[Spec, ...] = ()
    sparse: tuple[Spec, ...] = ()


class ReductionPlan(NamedTuple):
    """The description of a sum over ranks of `scale * sums`. Only `scale` may differ by rank."""

    specs: GradientSpecs
    #: None on all ranks for an unscaled sum.
    scale: float | None
    has_large_buckets: bool = False


class ReductionResult(NamedTuple):
    """The output of a reduction on this rank."""

    #: The gradients that this rank receives, which may still be in transit, and their specs.
    sums: GradientStore
    specs: GradientSpecs
    bytes_sent: int
    #: The norm of the gradients that only other ranks receive.
    remote_norm: float = 0.0


class GradientReducer(ABC):
    """An algorithm that sums gradients over the ranks, and the residuals of its compression.

    Its methods are called eagerly, after the handshake, in every execution mode. For each window
    they run in this order: `rescale_residuals`, `prepare_terms`, `reduce_gradients` and, if the
    window may overflow, `commit_residuals`.
    """

    def __init__(self, engine: Engine, settings: Mapping[str, Any]) -> None:
        self.engine, self.settings = engine, settings
        self._uses_compression = settings["compression"] != Compression.none.name
        #: The compression error that is added to the next window.
        self._residuals = GradientStore()
        #: The residuals from before the current reduction, kept until `commit_residuals`.
        self._previous_residuals = GradientStore()
        #: The loss scale that `_residuals` are multiplied by; 0 if it is the current one.
        self._loss_scale = 0.0
        #: The initial value of the next window's compression, by variable key.
        self._warm_starts: dict[str, tf.Tensor] = {}

    @property
    def has_residuals(self) -> bool:
        return bool(self._residuals.dense)

    @property
    def has_unused_residuals(self) -> bool:
        """Whether a checkpoint has restored residuals although compression is now disabled."""
        return not self._uses_compression and self.has_residuals

    def _create_transport(self) -> TensorTransport:
        return TensorTransport(self.engine, self.settings["through_host"])

    def is_compressed(self, spec: Spec) -> bool:
        """Return whether `reduce_gradients` compresses this variable and adds its residual."""
        return False

    def rescale_residuals(self, get_loss_scale: Callable[[], float] | None) -> None:
        """Convert the residuals to the current loss scale.

        `get_loss_scale` is None without loss scaling. It waits for the device, so it is called only
        if there are residuals, or if compression may create some.
        """
        if not (self._uses_compression or self.has_residuals):
            return
        loss_scale = get_loss_scale() if get_loss_scale else 1.0
        if self._loss_scale not in (0, loss_scale):
            previous, self._residuals = self._residuals, GradientStore()
            for bucket, packed in previous.dense.items():
                self._residuals.add(bucket, packed * (loss_scale / self._loss_scale))
        self._loss_scale = loss_scale

    def prepare_terms(
        self, specs: GradientSpecs, sums: GradientStore, scale: float, may_overflow: bool
    ) -> tuple[GradientStore, float]:
        """Return this rank's terms for `reduce_gradients`, and their scale factor.

        These are `sums` and `scale`, unless a checkpoint has restored residuals for variables that
        are no longer compressed. Those residuals are added to the terms here, and removed. With
        `may_overflow`, the remaining residuals are kept until `commit_residuals`.
        """
        if self.has_residuals and (unused := self._pop_unused_residuals(specs.dense)):
            sums, scale = scale_sums(specs, sums, scale), 1.0
            for bucket, residual in unused.items():
                sums.add(bucket, residual)
        if may_overflow:
            self._previous_residuals = self._residuals.copy()
        return sums, scale

    def _pop_unused_residuals(self, specs: Sequence[Spec]) -> dict[Bucket, tf.Tensor]:
        unused = (
            Bucket([s]) for s in specs if s.key in self._residuals and not self.is_compressed(s)
        )
        return {bucket: self._residuals.pop(bucket) for bucket in unused}

    def start_bucket(self, plan: ReductionPlan, sums: GradientStore, bucket: Bucket) -> None:
        """Start the transfer of a `bucket` that is complete during the backward pass, if possible.

        Other ranks may send the same bucket only later, in `reduce_gradients`.
        """
        return None

    @abstractmethod
    def reduce_gradients(self, plan: ReductionPlan, sums: GradientStore) -> ReductionResult:
        """Sum `sums` over the ranks, starting the transfers that `start_bucket` has not started."""

    def commit_residuals(self, is_finite: bool) -> None:
        """Keep the last reduction's residuals if `is_finite`, or else restore the previous ones."""
        if not is_finite:
            self._residuals = self._previous_residuals
        self._previous_residuals = GradientStore()

    def participate_as_joined(self, plan: ReductionPlan) -> None:
        """Contribute zeros to the other ranks' sum, on a rank that has no data."""
        self.reduce_gradients(plan, GradientStore()).sums.wait()

    def get_state_dict(self, names: Mapping[Spec, str]) -> dict[str, tf.Tensor | np.float64]:
        values: dict[str, tf.Tensor | np.float64] = {"residual_scale": np.float64(self._loss_scale)}
        for spec, name in names.items():
            if spec.key in self._residuals:
                values[f"residual/{name}"] = self._residuals.get_bucket(Bucket([spec]))
            if spec.key in self._warm_starts:
                values[f"warm_start/{name}"] = self._warm_starts[spec.key]
        return values

    def load_state_dict(self, values: Mapping[str, np.ndarray], names: Mapping[Spec, str]) -> None:
        self._residuals, self._warm_starts = GradientStore(), {}
        self._loss_scale = float(values.get("residual_scale", 0))
        for spec, name in names.items():
            if f"residual/{name}" in values:
                self._residuals.add(Bucket([spec]), tf.constant(values[f"residual/{name}"]))
            if f"warm_start/{name}" in values:
                self._warm_starts[spec.key] = tf.constant(values[f"warm_start/{name}"])


def scale_sums(
    specs: GradientSpecs, sums: GradientStore, scale: float, output: GradientStore | None = None
) -> GradientStore:
    """Add `scale * sums` to `output`, or to a new store, and return it. Nothing is sent."""
    output = GradientStore() if output is None else output
    for bucket in plan_buckets(specs.dense):
        output.add(bucket, sums.get_bucket(bucket) * scale)
    for spec in specs.sparse:
        indices, rows = sums.get_rows(spec)
        output.add_rows(spec.key, indices, rows * scale)
    return output
