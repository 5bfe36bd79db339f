"""Time the compute-only baseline, each available peer and hvd_accum, and print the ratios.

The baseline is one process that runs K forward and backward passes and one local update. The
parallel baseline runs that on every rank, with a barrier after each window. The peers are Horovod,
Keras's gradient_accumulation_steps on one rank (keras), MultiWorkerMirroredStrategy with manual
accumulation (multi_worker), and hvd_accum without the case's compression (uncompressed).
"""

import argparse
from dataclasses import replace

from case import Case
from harness import measure_variants
from peers import PEERS, select_peers
from suites import SUITES
from table import format_header, format_row

INTERFACES = ["function", "compiled", "accumulate", "fit", "fit-xla", "eager", "session"]
#: For each codec of hvd_accum, the closest one in Horovod.
HOROVOD_CODECS = {"none": "none"} | dict.fromkeys(["fp16", "bf16", "int8", "low_rank"], "fp16")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", default=["targets"], help=f"models, or {list(SUITES)}"
    )
    parser.add_argument("--interface", choices=INTERFACES)
    parser.add_argument("--k", type=int)
    parser.add_argument("--ranks", type=int)
    parser.add_argument("--link", help="run on two hosts with this bandwidth (needs root)")
    parser.add_argument("--compression", choices=HOROVOD_CODECS)
    parser.add_argument("--rounds", type=int, default=3)
    installed_peers = [name for name, peer in PEERS.items() if peer.is_installed]
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=installed_peers,
        help="default: all that are installed; with no value, only the baselines and hvd_accum run",
    )
    arguments = parser.parse_args()
    if missing_peers := [name for name in arguments.peers if name not in installed_peers]:
        parser.error(f"--peers: {missing_peers} cannot run here; choose from {installed_peers}")
    return arguments


def list_cases(arguments: argparse.Namespace) -> list[Case]:
    overrides = {
        name: value
        for name in ("interface", "k", "ranks", "link", "compression")
        if (value := getattr(arguments, name))
    }
    if arguments.compression:
        overrides["horovod_compression"] = HOROVOD_CODECS[arguments.compression]
    return [
        replace(case, **overrides)
        for name in arguments.workloads
        for case in SUITES.get(name, [Case(name)])
    ]


def main() -> None:
    arguments = parse_arguments()
    cases = list_cases(arguments)
    peers = list(
        dict.fromkeys(peer for case in cases for peer in select_peers(arguments.peers, case))
    )
    print(format_header(peers))
    for case in cases:
        baselines = ["baseline"] if case.link else ["baseline", "parallel_baseline"]
        variants = [*baselines, *select_peers(peers, case), "hvd_accum"]
        results = measure_variants(case, variants, arguments.rounds)
        if failed_variants := {"baseline", "hvd_accum"} - results.keys():
            raise SystemExit(f"{sorted(failed_variants)} failed on {case}.")
        print(format_row(case, results, peers), flush=True)


if __name__ == "__main__":
    main()
