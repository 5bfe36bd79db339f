"""The second half of the run in first_half.py, on hvd_accum, with and without the upgrade step."""

import tensorflow as tf
from parity import problem

import hvd_accum.tensorflow.keras as hvd

K = problem.K


def load_checkpoint():
    model, sgd = problem.make_model(), problem.make_sgd(clipnorm=problem.CLIP_NORM)
    model.compile(hvd.DistributedOptimizer(sgd, backward_passes_per_step=K), "mse")
    model.optimizer.build(model.trainable_weights)
    checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
    checkpoint.read(str(output_directory / "half")).expect_partial()  # noqa: F821
    return model


def finish_training(model, upgrade=True):
    if upgrade:
        model.optimizer.iterations.assign(model.optimizer.iterations // K)
    model.fit(*problem.make_shard(hvd.rank(), range(6, 12)), batch_size=4, shuffle=False, verbose=0)
    return model.get_weights()[0]


hvd.init()
h5_path = output_directory / "half.h5"  # noqa: F821
results = {
    "checkpoint": finish_training(load_checkpoint()),
    "h5": finish_training(hvd.load_model(h5_path, backward_passes_per_step=K)),
    "not upgraded": finish_training(load_checkpoint(), upgrade=False),
}
