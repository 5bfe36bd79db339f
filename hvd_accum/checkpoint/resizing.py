"""Conversion of a checkpoint's arrays to a different number of ranks."""

import re
from collections.abc import Sequence

import numpy as np

from ..core.controller import WindowSummary
from ..core.options import Options
from .files import Arrays
from .state import PENDING_GRADIENT_PATTERN, filter_by_prefix


def _list_optimizer_prefixes(arrays: Arrays) -> list[str]:
    return [
        name.removesuffix("counts")
        for name in arrays
        if re.fullmatch(r"optimizer/\d+/counts", name)
    ]


def merge_accumulators(target: dict[str, np.ndarray], source: Arrays) -> None:
    """Add the pending gradients of `source` to those of `target`, so that each counts once."""
    for prefix in _list_optimizer_prefixes(target):
        target_window = WindowSummary(*target[prefix + "counts"])
        source_window = WindowSummary(*source[prefix + "counts"])
        reference_weight = (
            target_window if target_window.weight_sum else source_window
        ).reference_weight
        longer_window = max(target_window, source_window, key=lambda window: window.pending_count)
        merged_window = longer_window._replace(
            weight_sum=target_window.weight_sum + source_window.weight_sum,
            reference_weight=reference_weight,
        )
        target[prefix + "counts"] = np.array(merged_window, np.float64)
        for name, array in filter_by_prefix(prefix, source).items():
            if not PENDING_GRADIENT_PATTERN.match(prefix + name):
                continue
            if name.startswith(("sum/", "rows/")):
                array = array * float(source_window.reference_weight / reference_weight)
            if prefix + name in target:
                is_sparse = name.startswith(("rows/", "indices/"))
                existing = target[prefix + name]
                array = np.concatenate([existing, array]) if is_sparse else existing + array
            target[prefix + name] = np.asarray(array)
        # A gradient may be dense on one rank and sparse on another.
        for name in filter_by_prefix(prefix + "sum/", target):
            if (rows := target.pop(f"{prefix}rows/{name}", None)) is not None:
                indices = target.pop(f"{prefix}indices/{name}")
                np.add.at(target[f"{prefix}sum/{name}"], indices, rows)


def merge_local_sgd_parameters(target: dict[str, np.ndarray], source: Arrays) -> None:
    """Set the parameters in `target` to their weighted mean with those in `source`.

    Under local SGD the ranks' parameters differ, and the end of the round computes the same mean.
    """
    for prefix in _list_optimizer_prefixes(target):
        _, source_weight = source.get(prefix + "round", (0, 0))
        if not source_weight:
            continue
        total_weight = target[prefix + "round"][1] + source_weight
        source_fraction = float(source_weight / total_weight)
        for name, global_parameter in filter_by_prefix(prefix + "anchor/", source).items():
            difference = source[name] - target[name]
            target[name] = np.asarray(target[name] + difference * source_fraction)
            target[f"{prefix}anchor/{name}"] = global_parameter
        target[prefix + "round"] = np.array([source[prefix + "round"][0], total_weight])


def rescale_summed_gradients(
    arrays: dict[str, np.ndarray], all_options: Sequence[Options], size_ratio: float
) -> None:
    """Multiply by `size_ratio` the gradients that are summed over steps and averaged over ranks.

    Their divisor is the number of ranks, which is now `size_ratio` times as large.
    """
    for index, options in enumerate(all_options):
        if options.sums_window and not options.sums_ranks:
            for name in arrays:
                if name.startswith((f"optimizer/{index}/sum/", f"optimizer/{index}/rows/")):
                    arrays[name] = np.asarray(arrays[name] * size_ratio)


def derive_rank_state(arrays: Arrays, rank: int) -> dict[str, np.ndarray]:
    """Return the arrays for `rank`, given the merged `arrays` of rank 0.

    They have the same state and window positions, no pending gradients, and different random seeds.
    """
    derived = {
        name: array for name, array in arrays.items() if not PENDING_GRADIENT_PATTERN.match(name)
    }
    for prefix in _list_optimizer_prefixes(arrays):
        window = WindowSummary(*arrays[prefix + "counts"])
        empty_window = window._replace(weight_sum=0, reference_weight=0)
        derived[prefix + "counts"] = np.array(empty_window, np.float64)
    for name, seed in filter_by_prefix("seed/", arrays).items():
        if seed.dtype.kind in "iu":
            derived[f"seed/{name}"] = new_seed = seed.copy()
            # A multiplicative hash is injective, and gives consecutive ranks distant seeds.
            new_seed.flat[0] ^= rank * 0x9E3779B1 % 2**31
    return derived
