"""The first half of a training run, saved both as an HDF5 file and as a TensorFlow checkpoint."""

import horovod.tensorflow.keras as hvd
import tensorflow as tf
from parity import problem

hvd.init()
model = problem.make_model()
optimizer = hvd.DistributedOptimizer(
    problem.make_sgd(clipnorm=problem.CLIP_NORM), backward_passes_per_step=problem.K
)
model.compile(optimizer, "mse")
model.fit(*problem.make_shard(hvd.rank(), range(6)), batch_size=4, shuffle=False, verbose=0)
if hvd.rank() == 0:
    model.save(output_directory / "half.h5")  # noqa: F821
    checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
    checkpoint.write(str(output_directory / "half"))  # noqa: F821
results = {"iterations": optimizer.iterations.numpy()}
