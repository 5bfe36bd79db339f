"""Collectives, gradients, layers and callbacks whose results must equal Horovod's."""

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf
from horovod.tensorflow.keras import callbacks
from parity import problem

hvd.init()
rank, results = hvd.rank(), {}
random = np.random.default_rng(rank)
factors = {"prescale_factor": 0.5, "postscale_factor": 3.0}
collectives = {
    "average": hvd.allreduce,
    "sum": lambda x: hvd.allreduce(x, op=hvd.Sum, **factors),
    "grouped": lambda x: tf.concat(hvd.grouped_allreduce([x, x * x]), 0),
    "allgather": lambda x: hvd.allgather(x[: 2 + rank]),
    "broadcast": lambda x: hvd.broadcast(x, 1),
    "alltoall": lambda x: hvd.alltoall(x, [1 + rank, 4 - rank])[0],
    "reducescatter": hvd.reducescatter,
    "reducescatter sum": lambda x: hvd.reducescatter(x, op=hvd.Sum, **factors),
    "batch norm": lambda x: hvd.SyncBatchNormalization()(x, training=True),
}
for name, collective in collectives.items():
    x = tf.constant(random.normal(size=(5, 2)), tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = collective(x)
    upstream = tf.constant(random.normal(size=y.shape), tf.float32)
    results[name], results[f"{name} gradient"] = y.numpy(), tape.gradient(y, x, upstream).numpy()

integers = tf.constant([-7 + 4 * rank, -4 + rank, 4 + rank])
for op in ("Average", "Sum", "Min", "Max", "Product"):
    results[f"integer {op}"] = hvd.allreduce(integers, op=getattr(hvd, op)).numpy()
rows = hvd.allreduce(tf.IndexedSlices(x, tf.range(5) + rank, tf.constant([6, 2])))
results["rows"], results["indices"] = rows.values.numpy(), rows.indices.numpy()
if rank == 0:
    results["with a joined rank"] = hvd.allreduce(x).numpy()
results["last to join"] = hvd.join().numpy()

layers = [tf.keras.layers.Dense(2, kernel_initializer="ones", use_bias=False) for _ in range(2)]
with tf.GradientTape() as tape:
    loss = tf.reduce_sum(layers[1](layers[0](x)) ** 2)
tape = hvd.PartialDistributedGradientTape(tape, local_layers=layers[0])
results["partial tape"] = np.array(tape.gradient(loss, [layer.kernel for layer in layers]))

model = problem.make_model()
model.compile(hvd.DistributedOptimizer(tf.keras.optimizers.legacy.SGD(0.05, 0.9)), "mse")
schedule = [
    callbacks.LearningRateWarmupCallback(0.05, 2),
    callbacks.LearningRateScheduleCallback(0.02, 0.5, start_epoch=2),
]
data = problem.make_shard(rank, range(4))
history = model.fit(*data, batch_size=4, epochs=4, shuffle=False, verbose=0, callbacks=schedule)
results["scheduled weights"], results["rates"] = model.get_weights()[0], history.history["lr"]
