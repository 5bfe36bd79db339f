#!/bin/bash
# One rank per Slurm task. Activate your Python environment, then:
#
#   sbatch slurm.sbatch python train.py
#
# Options before the file name override those below, as in: sbatch --nodes=4 --gpus-per-node=4 ...
#
#SBATCH --job-name=hvd-accum
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#
# The ranks get SIGTERM two minutes before the time limit, and when the job is preempted. A script
# with hvd.callbacks.BackupAndRestore then saves and exits with status 143, and the job is requeued.
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Remove one # to request GPUs. All GPUs of a node are visible to its ranks, and init() selects one.
##SBATCH --gpus-per-node=4

set -euo pipefail

if [[ $# -eq 0 ]]; then
  echo "usage: sbatch slurm.sbatch python train.py [arguments]" >&2
  exit 2
fi

# With the wrong plugin, each task would start as a job of one rank.
plugin=$(python -c '
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print("pmix" if MPI.get_vendor()[0] == "Open MPI" else "pmi2")')

if ! srun --mpi=list 2>&1 | grep -qw "$plugin"; then
  echo "This Slurm has no $plugin plugin. Run horovodrun -np $SLURM_NTASKS $* in a batch script." >&2
  exit 2
fi

options=(--mpi="$plugin" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 --label)
# --gpus-per-task hides each task's GPU from the others, and NCCL then cannot connect them.
if [[ -n ${SLURM_GPUS_PER_TASK:-} ]]; then
  options+=(--gpu-bind=none)
fi

# The ranks write "preempted" to this file when they save on SIGTERM.
HVD_ACCUM_LISTENER_FILE=$(mktemp -d)/status
trap 'rm -r "${HVD_ACCUM_LISTENER_FILE%/*}"' EXIT
export HVD_ACCUM_LISTENER_FILE PYTHONUNBUFFERED=1

# scancel and preemption signal this script too. The time limit's warning reaches only the ranks.
is_cancelled=false status=0
trap 'is_cancelled=true' TERM
srun "${options[@]}" "$@" || status=$?

# --requeue only permits a requeue. A job that has saved before its time limit must request one.
if [[ $status -ne 0 ]] && ! $is_cancelled && grep -qs preempted "$HVD_ACCUM_LISTENER_FILE"; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
