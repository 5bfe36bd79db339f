"""One rank of a TensorFlow variant. `harness.py` starts it, and resumes it for each round."""

import os
import sys
from pathlib import Path

from case import Case
from trainer import Trainer
from worker_loop import run_rounds


def get_launcher_rank() -> int:
    return int(os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK", 0)))


def limit_to_one_core(has_transfer_thread: bool) -> None:
    """Limit TensorFlow to one core.

    With `has_transfer_thread`, a second thread on that core can wait for the network while the
    first one computes.
    """
    os.environ["TF_NUM_INTEROP_THREADS"] = "2" if has_transfer_thread else "1"
    if has_transfer_thread:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[get_launcher_rank() % len(cores)]])


def main(variant: str, case: Case, report_directory: Path) -> None:
    limit_to_one_core(has_transfer_thread=bool(case.link))
    if variant == "multi_worker":
        from multi_worker import build_multi_worker_loop  # The import initializes MPI.

        run_rounds(build_multi_worker_loop(case, get_launcher_rank()), report_directory)
        return
    trainer = Trainer(variant, case)
    time_windows, predicted_step_rates = trainer.build_window_timer(), []
    if variant == "hvd_accum" and case.predicted_k_values:
        advice = trainer.hvd.pick_k(trainer.optimizer, trainer.run_micro_step, batch_size=1)
        predicted_step_rates = [
            advice.predict(k).examples_per_second / trainer.hvd.size()
            for k in case.predicted_k_values
        ]
    run_rounds(time_windows, report_directory, predicted_step_rates)


if __name__ == "__main__":
    main(sys.argv[1], Case.from_json(sys.argv[2]), Path(sys.argv[3]))
