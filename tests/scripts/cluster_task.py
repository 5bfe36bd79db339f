"""One task of a parameter-server cluster on the loopback interface, without MPI."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
sys.modules["mpi4py"] = None

import pytest
import tensorflow as tf
from execution.test_sessions import (
    compute_loss,
    create_placeholders,
    train_session_reference,
    use_new_graph,
)
from oracle import assert_matches_reference, make_batch, make_global_batch

import hvd_accum as hvd

v1 = tf.compat.v1
cluster, scenario, job_name = json.loads(sys.argv[1]), sys.argv[2], sys.argv[3]
if job_name == "ps":
    servers = [
        tf.distribute.Server(cluster, "ps", task_index) for task_index in range(len(cluster["ps"]))
    ]
    servers[0].join()

task_index = int(sys.argv[4])
server = tf.distribute.Server(cluster, "worker", task_index)
hvd.init(server=server)
assert (hvd.rank(), hvd.size()) == (task_index, 2)


def build_train_op(loss, wrap_optimizer=lambda optimizer: optimizer):
    optimizer = wrap_optimizer(v1.train.AdamOptimizer(0.05, epsilon=0.1))
    return optimizer, optimizer.minimize(loss, v1.train.get_or_create_global_step())


expected = train_session_reference(
    lambda loss: build_train_op(loss)[1],
    [make_global_batch([0, 1]), make_global_batch([2, 3]), make_batch(1, 4)],
)
with use_new_graph(), tf.device(f"/job:worker/task:{task_index}"):
    data = create_placeholders()
    optimizer, train_op = build_train_op(
        compute_loss(*data, seed=task_index), lambda o: hvd.DistributedOptimizer(o, 2)
    )
    flush_op = optimizer.flush(v1.train.get_global_step())
    broadcast_op = hvd.broadcast_variables(v1.global_variables(), 0)
    config = v1.ConfigProto(device_filters=["/job:ps", f"/job:worker/task:{task_index}"])
    session = v1.Session(server.target, config=config)
    session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
    session.run(broadcast_op)
    for step in range(4 + task_index):
        session.run(train_op, dict(zip(data, make_batch(task_index, step))))
    session.run(flush_op)
    assert_matches_reference(session.run(v1.global_variables()), expected)
    print(f"passed on the {optimizer.stats()['engine']} engine")

    if task_index == 1:
        time.sleep(1 if scenario == "kill" else 6)
        if scenario == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
    elif scenario == "kill":
        session.run(flush_op)
    else:
        threading.Timer(1, session.close).start()
        with pytest.raises((tf.errors.CancelledError, tf.errors.FailedPreconditionError)):
            session.run(flush_op)
