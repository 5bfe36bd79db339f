"""The same training on each engine and each cluster topology."""

import importlib.util
import json
import os
import socket
import subprocess
import sys

import pytest
import two_hosts
from jobs import (
    JOB_ENVIRONMENT,
    SCRIPTS,
    assert_passed,
    launch_job,
    make_launcher_command,
    run_command,
    write_script,
)

needs_horovod = pytest.mark.skipif(
    not importlib.util.find_spec("horovod"), reason="real Horovod is not installed"
)


@needs_horovod
@pytest.mark.parametrize(
    ("controller", "requested_engine", "engine"),
    [("--mpi", "", "mpi"), ("--mpi", "horovod", "horovod"), ("--gloo", "", "horovod")],
)
def test_optimizer_trains_under_real_horovod(controller, requested_engine, engine):
    command = [sys.executable, "-m", "horovod.runner.launch", "-np", "2", controller]
    job = run_command(
        [*command, sys.executable, SCRIPTS / "train_anywhere.py", "horovod"],
        {"HVD_ACCUM_ENGINE": requested_engine},
        240,
    )
    assert_passed(job, 2, engine)


@needs_horovod
@pytest.mark.parametrize("controller", ["--mpi", "--gloo"])
def test_early_exit_under_real_horovod_aborts_job(controller, tmp_path):
    source = """
    import horovod.tensorflow as hvd, tensorflow as tf
    from hvd_accum import DistributedOptimizer
    hvd.init()
    variable, optimizer = tf.Variable(1.0), DistributedOptimizer(tf.keras.optimizers.SGD(), 1)
    for _ in range(2 + hvd.rank()):
        optimizer.apply_gradients([(variable + hvd.rank(), variable)])
    print(f"finished on rank {hvd.rank()}")  # in one write, as mpirun tags each
    """
    command = [sys.executable, "-m", "horovod.runner.launch", "-np", "2", controller]
    job = run_command([*command, *write_script(tmp_path, source)])
    assert job.status != 0
    assert "finished on rank 0" in job.output
    assert "finished on rank 1" not in job.output


@pytest.mark.slow
def test_failed_nccl_self_check_warns_and_uses_host_memory():
    environment = {"HVD_ACCUM_ENGINE": "nccl", "CUDA_VISIBLE_DEVICES": ""}
    job = launch_job(2, [sys.executable, SCRIPTS / "train_anywhere.py"], environment)
    assert_passed(job, 2, "mpi")
    assert job.output.count("NCCL failed its self-check") == 1


@pytest.mark.slow
def test_session_trains_after_disabling_eager_execution(tmp_path):
    source = """
    import hvd_accum as hvd, tensorflow.compat.v1 as tf
    hvd.init()
    tf.disable_eager_execution()
    variable = tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(tf.train.MomentumOptimizer(1.0, 0.5), 2)
    train = optimizer.minimize(variable * (1 + hvd.rank()), tf.train.get_or_create_global_step())
    with tf.train.MonitoredSession() as session:
        for _ in range(4):
            session.run(train)
        assert session.run(variable) == -1.5 * 2.5
    print("passed on the mpi engine")
    """
    assert_passed(launch_job(2, write_script(tmp_path, source)), 2, "mpi")


@pytest.mark.ranks(2)
def test_tf_data_threads_use_batch_scheduling():
    import tensorflow as tf

    def get_scheduling_policy(_):
        return tf.numpy_function(lambda: os.sched_getscheduler(0), [], tf.int64)

    data = tf.data.Dataset.range(2).map(get_scheduling_policy).prefetch(1)
    assert list(data.as_numpy_iterator()) == [os.SCHED_BATCH] * 2


@pytest.mark.ranks(1, 2)
def test_transport_sums_without_factor():
    import tensorflow as tf

    from hvd_accum import runtime
    from hvd_accum.distributed.handshake import perform_handshake
    from hvd_accum.ops.transport import TensorTransport

    perform_handshake(runtime.get_engine(), "a test")
    transport, tensor = TensorTransport(runtime.get_engine()), tf.constant([1.5, 2.0])
    total = transport.start_sum(tensor, None)()
    assert total.numpy().tolist() == [1.5 * runtime.size(), 2.0 * runtime.size()]
    assert (total is tensor) == (runtime.size() == 1)


def run_on_two_hosts(slots, name):
    if reason := two_hosts.get_unavailable_reason():
        pytest.skip(reason)
    hosts = ",".join(f"{host}:{count}" for host, count in zip(two_hosts.ADDRESSES, slots))
    command = [*make_launcher_command(sum(slots), "-H", hosts), sys.executable, str(SCRIPTS / name)]
    with two_hosts.create_two_hosts() as on_first_host:
        assert_passed(
            run_command(on_first_host([*command, two_hosts.INTERFACE])), sum(slots), "mpi"
        )


@pytest.mark.parametrize("slots", [(1, 1), (2, 2), (3, 2), (1, 3)], ids=str)
@pytest.mark.slow
def test_sum_crosses_host_link_once(slots):
    run_on_two_hosts(slots, "sum_across_hosts.py")


@pytest.mark.slow
def test_transfers_overlap_backward_pass_and_update():
    run_on_two_hosts((1, 2), "train_across_hosts.py")


def run_cluster(scenario, ps_tasks=1):
    """Run a parameter server cluster, and return each worker's output and exit status."""
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(ps_tasks + 2)]
    addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
    for listener in listeners:
        listener.close()
    cluster = json.dumps({"ps": addresses[2:], "worker": addresses[:2]})

    def start_task(*task):
        command = [sys.executable, SCRIPTS / "cluster_task.py", cluster, scenario, *task]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, env=os.environ | JOB_ENVIRONMENT, **pipes)

    processes = [start_task("worker", "0"), start_task("worker", "1"), start_task("ps")]
    try:
        return [(worker.communicate(timeout=180)[0], worker.returncode) for worker in processes[:2]]
    finally:
        for process in processes:
            process.kill()
            process.communicate()


@pytest.mark.slow
def test_parameter_server_trains_and_session_close_cancels_wait():
    for output, status in run_cluster("train"):
        assert status == 0, output
        assert "passed on the parameter server engine" in output


@pytest.mark.slow
def test_killed_worker_aborts_job_with_two_parameter_servers():
    (output, status), _ = run_cluster("kill", ps_tasks=2)
    assert "passed on the parameter server engine" in output
    assert status != 0
    assert "rank 1 became unreachable" in output
