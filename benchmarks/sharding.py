"""The sharded update, the replicated update and PyTorch DDP, each against its own baseline."""

from case import Case
from harness import TORCH_PYTHON, TORCH_VARIANTS, measure_variants


def main() -> None:
    print(f"| model | variant | ms | overhead, ms | peak MB |\n{'|---' * 5}|")
    for model in "mlp", "transformer":
        variants = ["baseline", "hvd_accum", "sharded"]
        if model == "mlp" and TORCH_PYTHON.exists():
            variants += TORCH_VARIANTS
        results = measure_variants(Case(model), variants, round_count=3)
        for variant, result in results.items():
            baseline = results["torch_baseline" if variant in TORCH_VARIANTS else "baseline"]
            overhead_ms = result.window_ms - baseline.window_ms
            cells = f"{result.window_ms:.1f} | {overhead_ms:.1f} | {result.peak_mb:.0f}"
            print(f"| {model} | {variant} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
