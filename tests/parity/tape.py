import horovod.tensorflow as hvd
import tensorflow as tf
from parity import problem

hvd.init()


def train_model(make_optimizer, compute_gradients):
    model, optimizer = problem.make_model(), make_optimizer(problem.make_sgd())

    @tf.function
    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        gradients = compute_gradients(optimizer, tape, loss, model.trainable_variables)
        clipped, _ = tf.clip_by_global_norm(gradients, problem.CLIP_NORM)
        optimizer.apply_gradients(zip(clipped, model.trainable_variables))

    for index in range(problem.STEP_COUNT):
        train_step(*problem.make_batch(hvd.rank(), index))
        if index == 0:
            hvd.broadcast_variables(model.variables, root_rank=0)
            hvd.broadcast_variables(optimizer.variables, root_rank=0)
    return model.get_weights()[0]


def compute_tape_gradients(optimizer, tape, loss, variables):
    return hvd.DistributedGradientTape(tape).gradient(loss, variables)


def compute_optimizer_gradients(optimizer, tape, loss, variables):
    return [gradient for gradient, _ in optimizer.compute_gradients(loss, variables, tape=tape)]


results = {"every step": train_model(lambda sgd: sgd, compute_tape_gradients)}
if hasattr(problem.make_sgd(), "compute_gradients"):  # Keras 3 has removed it
    results["weights"] = train_model(
        lambda sgd: hvd.DistributedOptimizer(sgd, backward_passes_per_step=problem.K),
        compute_optimizer_gradients,
    )
