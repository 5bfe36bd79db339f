"""The deliberate differences from Horovod that the migration guide lists."""

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf
from horovod.tensorflow.keras import callbacks
from parity import problem

hvd.init()
rank, results = hvd.rank(), {}
legacy = tf.keras.optimizers.legacy


def measure_weight_change(optimizer, step_count=1):
    """Return the decrease of a weight whose gradient is 1 on rank 0 and 3 on rank 1."""
    weight = tf.Variable(0.0)
    for _ in range(step_count):
        optimizer.minimize(lambda: weight * (1 + 2 * rank), [weight])
    return -weight.numpy()


def fit_model(optimizer, k, callback):
    model = problem.make_model()
    model.compile(hvd.DistributedOptimizer(optimizer, backward_passes_per_step=k), "mse")
    data = problem.make_shard(rank, range(4))
    model.fit(*data, batch_size=4, epochs=2, shuffle=False, verbose=0, callbacks=[callback])
    return model.get_weights()[0]


def has_momentum_correction(make_optimizer, k):
    schedules = [
        callbacks.LearningRateScheduleCallback(0.05, 0.5, momentum_correction=is_enabled)
        for is_enabled in (False, True)
    ]
    return not np.allclose(
        *(fit_model(make_optimizer(0.05, 0.9), k, schedule) for schedule in schedules)
    )


results["op=Sum"] = measure_weight_change(hvd.DistributedOptimizer(legacy.SGD(1.0), op=hvd.Sum))
adam = hvd.DistributedOptimizer(legacy.Adam(1.0), backward_passes_per_step=4)
results["Adam's first update"], results["iterations"] = (
    measure_weight_change(adam, 4),
    adam.iterations.numpy(),
)

weight = tf.Variable(0.0)
optimizer = hvd.DistributedOptimizer(legacy.SGD(1.0), backward_passes_per_step=2)
results["apply_gradients alone"] = []
for _ in range(2):
    optimizer.apply_gradients([(tf.constant(1.0 + 2 * rank), weight)])
    results["apply_gradients alone"].append(-weight.numpy())

results["momentum correction at K=2"] = has_momentum_correction(legacy.SGD, 2)
try:
    results["momentum correction, new SGD"] = has_momentum_correction(tf.keras.optimizers.SGD, 1)
except AttributeError:
    results["momentum correction, new SGD"] = "AttributeError"

layer = hvd.SyncBatchNormalization(momentum=0.0)
layer(tf.fill((1 + 2 * rank, 1), 4.0 * rank), training=True)
results["mean of unequal batches"] = layer.moving_mean.numpy()[0]

x = tf.constant(1.0 + rank)
with tf.GradientTape() as tape:
    tape.watch(x)
    minimum = hvd.allreduce(x, op=hvd.Min)
results["gradient of Min"] = tape.gradient(minimum, x).numpy()
