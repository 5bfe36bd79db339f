"""A test of the Slurm recipe on real Slurm daemons, in an isolated network namespace."""

import os
import shutil
import socket
import sys
from pathlib import Path

import pytest
from jobs import run_command

RECIPE = Path(__file__).parents[2] / "launch/recipes/slurm.sbatch"
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdLogFile={directory}/steps.log
TmpFS={directory}
SlurmdPidFile={directory}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES
"""
RANK_SCRIPT = """
import os, sys, time
from hvd_accum.runtime import preemption
from mpi4py import MPI
if os.environ.get("SLURM_RESTART_COUNT"):
    print("resumed on", MPI.COMM_WORLD.size)
    sys.exit()
with preemption.handle_sigterm():
    open(f"started{MPI.COMM_WORLD.rank}", "w").close()
    while not MPI.COMM_WORLD.allreduce(preemption.is_signal_received):
        time.sleep(0.1)
    preemption.confirm_preemption()
    print("saved")
sys.exit(143)
"""
#: The recipe requests SIGTERM two minutes before the time limit, so TimeLimit=2 triggers it.
#: Slurm delays a requeued job by two minutes, unless its StartTime is updated.
DRIVER_SCRIPT = """
ip link set lo up
# Slurm resolves no name on a host that has only a loopback address.
ip link add left type veth peer name right && ip address add 10.0.0.1/24 dev left
ip link set left up && ip link set right up
slurmctld -D 2>slurmctld.log &
slurmd -D 2>slurmd.log &
until sinfo -h 2>/dev/null | grep -q idle; do sleep 0.5; done
job=$(sbatch --parsable --nodes=1 --ntasks-per-node=2 --cpus-per-task=1 --time=10 -o output "$@")
until [ -e started0 ] && [ -e started1 ]; do grep -is error output && exit 1; sleep 0.5; done
scontrol update JobId="$job" TimeLimit=2
until scontrol show job "$job" | grep -Eq 'JobState=(PENDING|FAILED|TIMEOUT)'; do sleep 0.5; done
sleep 5  # Slurm rejects a job's new credential for a few seconds after revoking the old one.
scontrol update JobId="$job" StartTime=now
while [ -n "$(squeue -h)" ]; do sleep 0.5; done
scontrol show job "$job"
cat output
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("slurmctld") or os.getuid(), reason="needs Slurm and root")
def test_slurm_recipe_saves_before_time_limit_and_requeues(tmp_path):
    host = socket.gethostname().partition(".")[0]
    (configuration := tmp_path / "slurm.conf").write_text(
        CONFIGURATION.format(host=host, directory=tmp_path)
    )
    (tmp_path / "rank.py").write_text(RANK_SCRIPT)
    environment = {
        "SLURM_CONF": str(configuration),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    # The daemons are killed when their PID namespace is destroyed.
    unshare_prefix = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    command = [*unshare_prefix, "bash", "-c", DRIVER_SCRIPT, "driver", RECIPE, "python", "rank.py"]
    output = run_command(command, environment, timeout=180, cwd=tmp_path).output
    assert output.count(": saved") == output.count("resumed on 2") == 2, output
    assert "JobState=COMPLETED" in output and "Restarts=1" in output, output
