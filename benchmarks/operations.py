"""Time collectives, checkpoints and flushes: hvd-accum-run -np 2 python operations.py BACKEND

BACKEND is hvd_accum, horovod, or ps for the parameter-server engine on loopback.
"""

import functools
import importlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from models import MODELS

PS_CLUSTER = {"ps": ["127.0.0.1:29510"], "worker": ["127.0.0.1:29511", "127.0.0.1:29512"]}
SIZES = {"1 KB": 256, "60 MB": 15_000_000}

backend = sys.argv[1]
hvd = importlib.import_module(
    "horovod.tensorflow" if backend == "horovod" else "hvd_accum.tensorflow"
)
if backend == "ps":
    task = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])
    jobs = ["worker", "ps"] if task == 0 else ["worker"]
    servers = [tf.distribute.Server(PS_CLUSTER, job, task) for job in jobs]
    hvd.init(server=servers[0])
else:
    hvd.init()


def print_median_ms(
    name: str, action: Callable[[], object], prepare: Callable[[], object] = lambda: None
) -> None:
    seconds = []
    for _ in range(15):
        prepare()
        hvd.allreduce(tf.zeros(()))
        start = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - start)
    if hvd.rank() == 0:
        print(f"| {name} | {1e3 * statistics.median(seconds):.2f} |")


for label, length in SIZES.items():
    tensor = tf.random.normal([length])
    for name in ("allreduce", "allgather", "broadcast", "alltoall", "reducescatter"):
        root = {"root_rank": 0} if name == "broadcast" else {}
        print_median_ms(f"{name}, {label}", functools.partial(getattr(hvd, name), tensor, **root))

model = MODELS["mlp"](tf.keras, np.random.default_rng(0))[0]
weights = model.trainable_variables
print_median_ms("broadcast_variables, 15M weights", lambda: hvd.broadcast_variables(weights, 0))

if backend != "horovod":
    optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.Adam(), aggregation_frequency=4)
    gradients = [tf.random.normal(weight.shape) for weight in weights]
    print_median_ms(
        "flush, eager", optimizer.flush, lambda: optimizer.accumulate(zip(gradients, weights))
    )
    with tempfile.TemporaryDirectory() as directory:
        print_median_ms("save_checkpoint", lambda: hvd.save_checkpoint(directory, model, optimizer))
        print_median_ms(
            "restore_checkpoint", lambda: hvd.restore_checkpoint(directory, model, optimizer)
        )

    # With one weight per variable, a window is pure overhead: an upper bound on the checks' cost.
    scalars = [tf.Variable(0.0) for _ in weights]
    scalar_optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(), aggregation_frequency=4)
    step = tf.function(
        lambda w: scalar_optimizer.apply_gradients([(w, v) for v in scalars], weight=w)
    )
    one = tf.constant(1.0)
    print_median_ms(
        "a window's counters, weights and checks", lambda: [step(one) for _ in range(4)]
    )

    small_variables = [tf.Variable(tf.zeros((16, 16))) for _ in range(400)]
    sgd = tf.compat.v1.train.GradientDescentOptimizer(0.1)

    def run_window(optimizer: tf.compat.v1.train.Optimizer) -> None:
        optimizer.apply_gradients(
            [(variable + hvd.rank(), variable) for variable in small_variables]
        )

    for name, variant in ("plain", sgd), ("wrapped", hvd.DistributedOptimizer(sgd)):
        print_median_ms(
            f"400 small tensors, {name}", tf.function(functools.partial(run_window, variant))
        )
hvd.allreduce(tf.zeros(()))
