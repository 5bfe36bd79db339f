"""The examples' test accuracy against wall time at low bandwidth, compared with Horovod.

It needs Horovod, and root for the network namespaces. It writes docs/accuracy.png.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import ADDRESSES, ENVIRONMENT, create_two_hosts
from matplotlib.figure import Figure

LINK, SEED_COUNT, TIMEOUT_SECONDS = "100mbit", 3, 1800
#: Each example's title, and its target accuracy.
EXAMPLES = {"train": ("Digits", 0.96), "language_model": ("Language model", 0.16)}
METHODS = {
    "horovod": "Horovod",
    "none": "No compression",
    "int8": "int8",
    "low_rank": "low_rank(4)",
    "diloco": "DiLoCo, sync_every=10",
}


def measure_curves(example: str, methods: list[str]) -> dict[str, np.ndarray]:
    """Return, for each of `methods`, the (seconds, accuracy) pairs by seed and epoch."""
    with create_two_hosts(LINK) as first_host, tempfile.NamedTemporaryFile() as results_file:
        worker_command = [sys.executable, Path(__file__).with_name("accuracy_worker.py")]
        command = [sys.executable, "-m", "hvd_accum_launch", "-np", 2, "-H", ",".join(ADDRESSES)]
        command += [*worker_command, example, SEED_COUNT, results_file.name, *methods]
        host_command = first_host(command, ENVIRONMENT)
        subprocess.run(host_command, stdout=sys.stderr, timeout=TIMEOUT_SECONDS, check=True)
        return {method: np.array(runs) for method, runs in json.load(results_file).items()}


def main() -> None:
    figure = Figure(figsize=(11, 3.8), layout="tight")
    print("| example | method | final accuracy, % | seconds to the target | total seconds |")
    for axes, (example, (title, target)) in zip(figure.subplots(1, 2), EXAMPLES.items()):
        curves = measure_curves(example, ["horovod"]) | measure_curves(example, list(METHODS)[1:])
        for method, runs in curves.items():
            seconds, accuracy = runs[..., 0], runs[..., 1]
            final = ", ".join(f"{100 * value:.1f}" for value in accuracy[:, -1])
            passing_times = (times[values >= target] for times, values in zip(seconds, accuracy))
            times_to_target = ", ".join(
                f"{times[0]:.1f}" if len(times) else "never" for times in passing_times
            )
            total = seconds[:, -1].mean()
            print(
                f"| {title} | {METHODS[method]} | {final} | {times_to_target} | {total:.1f} |",
                flush=True,
            )
            times, percent = seconds.mean(0), 100 * accuracy
            axes.plot(times, percent.mean(0), ".-", label=METHODS[method])
            axes.fill_between(times, percent.min(0), percent.max(0), alpha=0.15)
        axes.axhline(100 * target, color="gray", linestyle=":")
        axes.set(title=title, xlabel="seconds of training", ylabel="held-out accuracy, %")
    figure.axes[0].set_ylim(80, 100)
    figure.axes[0].legend()
    figure.savefig(Path(__file__).parents[1] / "docs" / "accuracy.png", dpi=90)


if __name__ == "__main__":
    main()
