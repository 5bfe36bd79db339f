"""The signature of one optimizer's variables that the ranks compare, and their gradient specs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..distributed.handshake import CollectiveSignature
from ..ops.variable_keys import get_duplicate_name_order
from ..reducers import get_reducer_settings
from ..reducers.base import GradientSpecs
from .options import Options
from .parameter import Parameter

OPTIMIZER_ID = "the optimizer index (in order of first use)"
_DUPLICATE_NAMES = (
    "the creation order of variables with the same name and shape. Only that order distinguishes "
    "them, so give them names"
)
_MAX_CACHED_SPECS = 64


class LocalGradientSpecs(NamedTuple):
    """The variables that have a gradient on this rank."""

    shared: GradientSpecs
    local: GradientSpecs
    #: The handshake signature of `shared`.
    signature: CollectiveSignature


class Layout:
    """A snapshot of the parameters and of the settings that must be equal on all ranks."""

    def __init__(
        self, parameters: Sequence[Parameter], options: Options, optimizer_id: int, rank: int
    ) -> None:
        self.parameters = parameters
        self.shared = [p for p in parameters if not p.is_local]
        owners = dict(sorted((p.spec.key, p.owner) for p in self.shared if p.owner is not None))
        to_owners = bool(owners) and options.reduces_to_owners
        #: The parameters whose reduced gradient this rank receives.
        self.received_parameters = [
            p for p in parameters if not to_owners or p.owner in (None, rank)
        ]
        keys, variables = [p.spec.key for p in self.shared], [p.variable for p in self.shared]
        #: The values that must be equal on all ranks. The keys appear in mismatch errors.
        self.signature = CollectiveSignature(
            {
                OPTIMIZER_ID: optimizer_id,
                "variable": sorted((p.spec.key, p.shape, p.dtype.name) for p in self.shared),
                _DUPLICATE_NAMES: ", ".join(get_duplicate_name_order(keys, variables)),
                "whether a window is summed (average_aggregated_gradients)": options.sums_window,
                "whether ranks are summed (op)": options.sums_ranks,
                "skip_nonfinite": options.skip_nonfinite,
                "shard_update": options.shard_update,
                **get_reducer_settings(options.codec, options.through_host, to_owners),
                "owners": owners,
            }
        )
        self._counter_indices = np.array([p.counter_index for p in parameters], int)[:, None]
        self._counter_indices = self._counter_indices + np.arange(2)
        self._cached_specs: dict[bytes, LocalGradientSpecs] = {}

    def make_presence_mask(self, is_sparse: Mapping[Parameter, bool]) -> np.ndarray:
        """Return a row of (has a dense gradient, has a sparse gradient) for each parameter.

        `is_sparse` has an entry for each parameter that has a gradient.
        """
        rows = [[is_sparse.get(p) is False, is_sparse.get(p) is True] for p in self.parameters]
        return np.array(rows, bool).reshape(-1, 2)

    def get_gradient_specs(
        self, state: np.ndarray, presence_mask: np.ndarray
    ) -> LocalGradientSpecs:
        """Return the specs of the parameters that have a gradient in the window.

        These are the ones counted in the accumulator's `state`, and those in `presence_mask`, which
        are included even if their weight was 0.
        """
        mask = (state[self._counter_indices] > 0) | presence_mask
        if (key := mask.tobytes()) not in self._cached_specs:
            if len(self._cached_specs) == _MAX_CACHED_SPECS:
                self._cached_specs.clear()
            shared, local = (self._select_specs(mask, is_local) for is_local in (False, True))
            self._cached_specs[key] = LocalGradientSpecs(
                shared, local, CollectiveSignature(shared._asdict())
            )
        return self._cached_specs[key]

    def _select_specs(self, mask: np.ndarray, is_local: bool) -> GradientSpecs:
        rows = [(p.spec, *row) for p, row in zip(self.parameters, mask) if p.is_local == is_local]
        return GradientSpecs(
            tuple(spec for spec, is_dense, _ in rows if is_dense),
            tuple(spec for spec, is_dense, is_sparse in rows if is_sparse and not is_dense),
        )
