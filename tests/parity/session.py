import horovod.tensorflow as hvd
import tensorflow.compat.v1 as tf
from parity import problem

hvd.init()
with tf.Graph().as_default():
    x, y = tf.placeholder(tf.float32, (None, 3)), tf.placeholder(tf.float32, (None, 1))
    weights = tf.get_variable("weights", initializer=problem.INITIAL_WEIGHTS + hvd.rank())
    step = tf.train.get_or_create_global_step()
    rate = tf.train.exponential_decay(problem.LEARNING_RATE, step, 1, problem.DECAY)
    optimizer = hvd.DistributedOptimizer(
        tf.train.MomentumOptimizer(rate, problem.MOMENTUM), backward_passes_per_step=problem.K
    )
    loss = tf.reduce_mean(tf.square(x @ weights - y))
    gradients, variables = zip(*optimizer.compute_gradients(loss))
    clipped, _ = tf.clip_by_global_norm(gradients, problem.CLIP_NORM)
    train_op = optimizer.apply_gradients(list(zip(clipped, variables)), global_step=step)
    final_hook = tf.train.FinalOpsHook({"weights": weights, "global_step": step})
    hooks = [
        hvd.BroadcastGlobalVariablesHook(0),
        tf.train.StopAtStepHook(last_step=problem.STEP_COUNT),
        final_hook,
    ]
    run_count = 0
    with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
        while not session.should_stop():
            session.run(train_op, dict(zip((x, y), problem.make_batch(hvd.rank(), run_count))))
            run_count += 1
results = {**final_hook.final_ops_values, "runs": run_count}
