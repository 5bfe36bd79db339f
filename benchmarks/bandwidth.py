"""Throughput against K at three bandwidths, compared with Horovod and with `pick_k`'s prediction.

It needs root for the network namespaces, and writes docs/throughput.png.
"""

import importlib.util
from pathlib import Path

from case import Case
from harness import measure_variants
from matplotlib.figure import Figure

MODEL, GLOBAL_MICRO_BATCH_SIZE = "mlp-small", 2 * 32
LINKS = ("250mbit", "1gbit", "10gbit")
K_VALUES = (1, 4, 16, 64)
#: The K of the job in which `pick_k` takes its measurements.
PROFILED_K = 4


def make_case(link: str, k: int) -> Case:
    return Case(MODEL, k=k, link=link, predicted_k_values=K_VALUES if k == PROFILED_K else ())


def main() -> None:
    variants = ["horovod", "hvd_accum"] if importlib.util.find_spec("horovod") else ["hvd_accum"]
    figure = Figure(figsize=(11, 3.4), layout="tight")
    print(f"| link | K | {' | '.join(variants)} | predicted | error |")
    print(f"{'|---' * (len(variants) + 4)}|")
    for axes, link in zip(figure.subplots(1, len(LINKS), sharey=True), LINKS):
        results = {k: measure_variants(make_case(link, k), variants, 1) for k in K_VALUES}
        throughputs = {
            variant: [
                1e3 * k * GLOBAL_MICRO_BATCH_SIZE / results[k][variant].window_ms for k in K_VALUES
            ]
            for variant in variants
        }
        step_rates = results[PROFILED_K]["hvd_accum"].predicted_step_rates
        predictions = [GLOBAL_MICRO_BATCH_SIZE * rate for rate in step_rates]
        for k, predicted, *measured in zip(K_VALUES, predictions, *throughputs.values()):
            cells = " | ".join(f"{throughput:.0f}" for throughput in (*measured, predicted))
            print(f"| {link} | {k} | {cells} | {predicted / measured[-1] - 1:+.0%} |", flush=True)
        for variant, curve in throughputs.items():
            axes.plot(K_VALUES, curve, "o-", label=variant)
        axes.plot(K_VALUES, predictions, "k:", label=f"predicted at K={PROFILED_K}")
        axes.set_xscale("log", base=2)
        axes.set(title=f"{link}/s", xlabel="K", xticks=K_VALUES, xticklabels=K_VALUES)
    figure.axes[0].set(ylabel="examples per second", ylim=(0, None))
    figure.axes[0].legend()
    figure.savefig(Path(__file__).parents[1] / "docs" / "throughput.png", dpi=90)


if __name__ == "__main__":
    main()
