"""One rank's failure ends the job quickly with a non-zero status, and leaves no process running."""

import json
import re
import sys
import time
from pathlib import Path

import psutil
import pytest
import two_hosts
from jobs import launch_job, make_launcher_command, run_command, write_script

#: The runtime needs no TensorFlow, so these scripts skip its slow import.
WITHOUT_TENSORFLOW = """
    import os, signal, sys, time
    from sys import exit as imported_exit
    sys.modules["hvd_accum.runtime.devices"] = type(sys)("devices")
    sys.modules["hvd_accum.runtime.devices"].assign_devices = lambda engine, pin: None
    sys.modules["hvd_accum.runtime.devices"].warn_about_undetected_gpus = lambda: None
    from hvd_accum import runtime
    from hvd_accum.distributed.handshake import perform_handshake
    runtime.init()
    print("pid", os.getpid())
    perform_handshake(runtime.get_engine(), "the first handshake")
"""

TRAINING = """
    import os, signal, sys, time
    import tensorflow as tf
    import hvd_accum as hvd
    hvd.init()
    print("pid", os.getpid())
    variable = tf.Variable(tf.zeros(100_000))
    optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(), 2)
    step = tf.function(lambda: optimizer.apply_gradients([(variable + hvd.rank() + 1, variable)]))
"""


def assert_ended_in_time(job, message):
    assert job.status != 0, job.output
    assert re.search(message, job.output), job.output
    assert time.time() - float(re.search(r"failing at ([\d.]+)", job.output)[1]) < 15
    pids = list(map(int, re.findall(r"pid (\d+)", job.output)))
    assert pids
    assert not [p for p in pids if psutil.pid_exists(p) and psutil.Process(p).status() != "zombie"]


@pytest.mark.parametrize(
    ("failure", "peer_statement", "message"),
    [
        ("1 / 0", "time.sleep(60)", "rank 1 failed with ZeroDivisionError"),
        ("imported_exit(3)", "time.sleep(60)", "rank 1 exited with 3"),
        ("raise SystemExit('no data')", "time.sleep(60)", "rank 1 exited with 'no data'"),
        ("sys.excepthook = print; 1 / 0", "time.sleep(60)", "rank 1 failed with ZeroDivisionError"),
        ("exec('try: 1 / 0\\nfinally: runtime.shutdown()')", "time.sleep(60)", "division by zero"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "time.sleep(60)", "rank 1 .*(KILL|signal 9)"),
        (
            "sys.exit(0)",
            "perform_handshake(runtime.get_engine(), 'an update')",
            "rank 1 exited while rank . was in an update",
        ),
        ("os._exit(0)", "perform_handshake(runtime.get_engine(), 'an update')", "rank 1"),
        (
            "runtime.shutdown(); time.sleep(60)",
            "perform_handshake(runtime.get_engine(), 'x')",
            "rank 1 exited while",
        ),
    ],
    ids=["error", "exit-3", "raise", "own-hook", "finally", "kill", "exit-0", "bare-0", "shutdown"],
)
def test_one_rank_fails_and_job_ends(failure, peer_statement, message, tmp_path):
    source = f"""{WITHOUT_TENSORFLOW}
    if runtime.rank() == 1:
        print("failing at", time.time()); {failure}
    {peer_statement}
    """
    assert_ended_in_time(launch_job(3, write_script(tmp_path, source), timeout=50), message)


@pytest.mark.parametrize(
    ("failure", "message"),
    [("sys.exit(0)", "rank 1 exited while rank 0 was in an update"), ("1 / 0", "rank 1 failed")],
)
@pytest.mark.slow
def test_one_rank_fails_while_peer_waits_in_graph(failure, message, tmp_path):
    source = f"""{TRAINING}
    for index in range(10):
        if (hvd.rank(), index) == (1, 5):
            print("failing at", time.time()); {failure}
        step()
    """
    assert_ended_in_time(launch_job(2, write_script(tmp_path, source)), message)


def test_one_rank_fails_in_module_run_with_dash_m(tmp_path):
    source = f"""{WITHOUT_TENSORFLOW}
    def main():
        print("failing at", time.time())
        sys.exit(3)
    main() if runtime.rank() == 1 else time.sleep(60)
    """
    write_script(tmp_path, source)
    job = launch_job(2, [sys.executable, "-m", "script"], timeout=50, cwd=tmp_path)
    assert_ended_in_time(job, "rank 1 exited with 3")


def test_one_rank_fails_during_init(tmp_path):
    failure = "print('pid', os.getpid(), 'failing at', time.time()) or engine.rank and 1 / 0"
    source = WITHOUT_TENSORFLOW.replace("pin: None", f"pin: {failure}")
    assert_ended_in_time(
        launch_job(2, write_script(tmp_path, source), timeout=50), "ZeroDivisionError"
    )


def test_exits_caught_or_in_child_are_ignored_and_shutdown_removes_hooks(tmp_path):
    source = f"""
    import sys
    tools = lambda: sys.version_info >= (3, 12) and list(map(sys.monitoring.get_tool, range(6)))
    hooks = lambda: (sys.exit, sys.excepthook, SystemExit.code, tools())
    before = hooks()
    {WITHOUT_TENSORFLOW}
    try:
        sys.exit(2)
    except SystemExit as error:
        error.code += 1
        assert error.code == 3
    import threading
    (thread := threading.Thread(target=sys.exit, args=[5])).start()
    thread.join()
    if (child := os.fork()) == 0:
        import atexit
        atexit.register(os._exit, 4)  # a child must not finalize MPI
        sys.exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4
    runtime.shutdown()
    assert hooks() == before and imported_exit is sys.exit
    """
    job = launch_job(2, write_script(tmp_path, source))
    assert job.status == 0, job.output


@pytest.mark.parametrize("hosts", ["localhost:2", two_hosts.HOSTS])
def test_wait_at_shutdown_is_exempt_from_stall_limit(hosts, tmp_path):
    source = f"""{WITHOUT_TENSORFLOW}
    os.environ["HOROVOD_STALL_CHECK_TIME_SECONDS"] = "0.2"
    os.environ["HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"] = "0.5"
    time.sleep(1.0 * (runtime.rank() == 0))
    sys.exit(0)
    """
    trace = tmp_path / "trace.json"
    command = [
        *make_launcher_command(2, "-H", hosts, "--timeline-filename", trace),
        *write_script(tmp_path, source),
    ]
    if hosts != two_hosts.HOSTS:
        job = run_command(command)
    elif reason := two_hosts.get_unavailable_reason():
        pytest.skip(reason)
    else:
        with two_hosts.create_two_hosts() as on_first_host:
            job = run_command(on_first_host(command))
    assert job.status == 0, job.output
    assert [line for line in job.output.splitlines() if "] pid " not in line] == []
    assert {event["pid"] for event in json.loads(trace.read_text())["traceEvents"]} == {1, 2}


SLOW_RANK = f"""{WITHOUT_TENSORFLOW}
    time.sleep(2.5 * (runtime.rank() == 2))
    before = time.process_time()
    perform_handshake(runtime.get_engine(), "an update")
    assert time.process_time() - before < 0.5, "waiting must not busy-poll"
    """


def test_stall_warning_names_slow_rank_and_job_continues(tmp_path):
    job = run_command(
        [
            *make_launcher_command(3, "--stall-check-warning-time-seconds", "1"),
            *write_script(tmp_path, SLOW_RANK),
        ]
    )
    assert job.status == 0, job.output
    assert re.search(r"rank 0 has been waiting \d s in an update for rank 2$", job.output, re.M)


def test_stall_limit_aborts_job(tmp_path):
    job = run_command(
        [
            *make_launcher_command(3, "--stall-check-shutdown-time-seconds", "1"),
            *write_script(tmp_path, SLOW_RANK),
        ]
    )
    assert job.status != 0
    assert "for rank 2, which is over the stall limit" in job.output


@pytest.mark.parametrize(
    ("variable", "fix"),
    [("SLURM_STEP_NUM_TASKS", "srun --mpi"), ("PMI_SIZE", "check-build"), ("HOROVOD_SIZE", "Gloo")],
)
def test_init_rejects_mpi_size_that_differs_from_launcher(variable, fix, tmp_path):
    source = f"""
    import sys
    sys.excepthook = lambda kind, error, _: print(error, open("/proc/self/maps").read())
    {WITHOUT_TENSORFLOW}
    """
    job = run_command(write_script(tmp_path, source), {variable: "4"})
    assert job.status != 0
    assert f"started 4 ranks ({variable}=4)" in job.output
    assert fix in job.output
    assert not [name for name in re.findall(r"/dev/shm/\S+", job.output) if Path(name).exists()]


def test_slurm_batch_script_without_srun_runs_single_rank(tmp_path):
    source = f"""{WITHOUT_TENSORFLOW}
    print("size", runtime.size(), "mpi4py.MPI" in sys.modules)
    """
    batch = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    assert "size 1 False" in run_command(write_script(tmp_path, source), batch).output


def test_single_process_needs_no_mpi_and_import_has_no_side_effects(tmp_path):
    source = """
    import sys
    sys.modules["mpi4py"] = None
    import hvd_accum as hvd
    assert "tensorflow" not in sys.modules
    import tensorflow as tf
    hvd.DistributedOptimizer, hvd.callbacks.AccumulationCallback
    tf.config.threading.set_intra_op_parallelism_threads(1)  # raises once devices are in use
    hvd.init()
    assert (hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()) == (0, 1, 0, 1)

    def main():
        variable = tf.Variable(1.0)
        optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(0.5), 3)
        for _ in range(5):
            optimizer.apply_gradients([(tf.constant(1.0), variable)])
        assert variable == 0.5

    main()
    """
    job = run_command(write_script(tmp_path, source))
    assert job.status == 0, job.output
    assert job.output.count("2 micro-steps were accumulated but never applied") == 1


@pytest.mark.slow
def test_restart_after_kill_in_window_and_in_save_gives_identical_weights(tmp_path):
    source = f"""
    import os, pathlib, signal, sys
    sys.path[:0] = {sys.path!r}
    import hvd_accum as hvd
    hvd.init()
    from models import make_dataset, make_examples, make_regressor
    from oracle import DEFAULT_FAMILY, assert_identical, get_keras, make_adam

    def kill_once(reason):
        marker_path = pathlib.Path({str(tmp_path)!r}, reason)
        if not marker_path.exists():
            marker_path.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def fit_model(*callbacks):
        model = make_regressor()
        model.compile(hvd.DistributedOptimizer(make_adam(), 4), "mse")

        def inject_failure(batch, logs):
            steps = model.optimizer.stats()["micro_steps"]
            if callbacks and (hvd.rank(), steps) == (1, 7):
                kill_once("mid-window")
            if callbacks and (hvd.rank(), steps) == (0, 13):
                sync = os.fsync
                os.fsync = lambda descriptor: kill_once("mid-save") or sync(descriptor)

        injector = get_keras(DEFAULT_FAMILY).callbacks.LambdaCallback(on_batch_end=inject_failure)
        data = make_dataset([make_examples(hvd.rank(), step) for step in range(10)])
        all_callbacks = [*callbacks, hvd.callbacks.AccumulationCallback(), injector]
        model.fit(data, epochs=2, callbacks=all_callbacks, verbose=0)
        return model.weights

    backup = hvd.callbacks.BackupAndRestore({str(tmp_path / "backup")!r}, 3)
    assert_identical(fit_model(backup), fit_model())
    """
    job = run_command(
        [*make_launcher_command(2, "--max-restarts", "2"), *write_script(tmp_path, source)],
        timeout=240,
    )
    assert job.status == 0, job.output
    assert {path.name for path in tmp_path.iterdir()} == {"mid-window", "mid-save", "script.py"}


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_rss_is_bounded_over_20000_micro_steps():
    import tensorflow as tf

    import hvd_accum as hvd

    table, kernel = tf.Variable(tf.zeros((1000, 16))), tf.Variable(tf.zeros(20_000))
    optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(1e-6), 4)

    @tf.function
    def train_step():
        rows = tf.IndexedSlices(tf.ones((8, 16)), tf.random.uniform([8], 0, 1000, tf.int32))
        optimizer.apply_gradients([(rows, table), (kernel + hvd.rank() + 1, kernel)])

    def measure_rss_growth(action, times):
        before = psutil.Process().memory_info().rss
        for _ in range(times):
            action()
        return psutil.Process().memory_info().rss - before

    measure_rss_growth(train_step, 1000)
    first = tf.constant(0)._id
    rss_growth = measure_rss_growth(train_step, 20_000)
    # On Python 3.11, older TensorFlows themselves lose a few bytes for each eager tensor.
    assert (
        rss_growth - measure_rss_growth(lambda: tf.constant(0), tf.constant(0)._id - first)
        < 2 << 20
    )
    assert optimizer.stats()["updates"] == 21_000 // 4
