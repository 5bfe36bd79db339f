"""One rank of PyTorch on the MLP of `models.py`: `torch_baseline`, `ddp` or `ddp_zero`."""

import contextlib
import os
import sys
from itertools import pairwise
from pathlib import Path

import torch
from case import Case
from torch import distributed, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from worker_loop import make_window_timer, run_rounds

WIDTH, DEPTH, BATCH_SIZE, CLASS_COUNT = 2048, 4, 32, 10


def main(variant: str, case: Case, report_directory: Path) -> None:
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))
    torch.set_num_threads(1)
    sizes = [WIDTH // 2, *[WIDTH] * DEPTH]
    hidden_layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    model = nn.Sequential(*hidden_layers, nn.Linear(WIDTH, CLASS_COUNT))
    if variant != "torch_baseline":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        distributed.init_process_group(
            "gloo", f"file://{report_directory}/store", rank=rank, world_size=case.ranks
        )
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    adam_options = {"lr": 1e-5, "fused": True}
    if variant == "ddp_zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, **adam_options)
    else:
        optimizer = torch.optim.Adam(model.parameters(), **adam_options)
    torch.manual_seed(rank)
    x, y = torch.randn(BATCH_SIZE, sizes[0]), torch.arange(BATCH_SIZE) % CLASS_COUNT

    def run_micro_step(is_last: bool) -> None:
        is_local = variant != "torch_baseline" and not is_last
        with model.no_sync() if is_local else contextlib.nullcontext():
            (nn.functional.cross_entropy(model(x), y) / case.k).backward()
        if is_last:
            optimizer.step()
        if is_last or variant == "torch_baseline":  # A baseline does not accumulate.
            optimizer.zero_grad()

    run_rounds(make_window_timer(run_micro_step, case.k), report_directory)


if __name__ == "__main__":
    main(sys.argv[1], Case.from_json(sys.argv[2]), Path(sys.argv[3]))
