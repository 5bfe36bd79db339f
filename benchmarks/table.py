"""The Markdown table that `run.py` prints: one row per case, and three columns per peer."""

from case import Case
from harness import Result


def format_cells(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_header(peers: list[str]) -> str:
    variants = [*peers, "hvd_accum"]
    cells = [
        "case",
        *(f"{variant}, ms" for variant in ("baseline", "parallel_baseline", *variants)),
    ]
    for peer in peers:
        cells += [f"speed-up against {peer}", f"overhead reduction against {peer}"]
    cells += [f"{title} ({' / '.join(variants)})" for title in ("first window, s", "peak MB")]
    return f"{format_cells(cells)}\n{'|---' * len(cells)}|"


def describe_case(case: Case, has_horovod: bool) -> str:
    fields = [case.model, case.interface, f"K={case.k}", f"{case.ranks} ranks", case.link]
    if case.compression != "none":
        comparison = f" against Horovod's {case.horovod_compression}" if has_horovod else ""
        fields.append(case.compression + comparison)
    if case.sync_every:
        fields.append(f"sync_every={case.sync_every}")
    return ", ".join(filter(None, fields))


def format_ratios(results: dict[str, Result], peer: str) -> list[str]:
    """Return the ratios of `peer` to hvd_accum, in window time and in time above the baseline."""
    if peer not in results:
        return ["-", "-"]
    baseline_ms, peer_ms, hvd_accum_ms = (
        results[variant].window_ms for variant in ("baseline", peer, "hvd_accum")
    )
    return [
        f"{peer_ms / hvd_accum_ms:.2f}x",
        f"{(peer_ms - baseline_ms) / (hvd_accum_ms - baseline_ms):.1f}x"
        if hvd_accum_ms > baseline_ms
        else "below the baseline",
    ]


def format_row(case: Case, results: dict[str, Result], peers: list[str]) -> str:
    """Return the row of `case`, with a dash for each variant that is not in `results`."""

    def format_field(variants: list[str], field: str, precision: int) -> list[str]:
        return [
            f"{getattr(results[variant], field):.{precision}f}" if variant in results else "-"
            for variant in variants
        ]

    variants = [*peers, "hvd_accum"]
    return format_cells(
        [
            describe_case(case, "horovod" in results),
            *format_field(["baseline", "parallel_baseline", *variants], "window_ms", 1),
            *(cell for peer in peers for cell in format_ratios(results, peer)),
            " / ".join(format_field(variants, "first_window_seconds", 1)),
            " / ".join(format_field(variants, "peak_mb", 0)),
        ]
    )
