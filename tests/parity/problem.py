"""The linear regression that the scripts train, and its NumPy reference."""

import numpy as np
from tensorflow import keras

K, STEP_COUNT, CLIP_NORM, MOMENTUM = 3, 12, 2.0, 0.9
LEARNING_RATE, DECAY = 0.05, 0.9
INITIAL_WEIGHTS = np.array([[0.5], [-1.0], [2.0]], "float32")


def make_batch(rank, step):
    random = np.random.default_rng([rank, step])
    return random.normal(size=(4, 3)).astype("f4"), random.normal(1, size=(4, 1)).astype("f4")


def make_shard(rank, steps=range(STEP_COUNT)):
    return tuple(map(np.concatenate, zip(*(make_batch(rank, step) for step in steps))))


def compute_gradient(weights, rank, step):
    x, y = make_batch(rank, step)
    return 2 * x.T @ (x @ weights - y) / len(x)


def train_reference(rank_count, k=K, rate_in_velocity=True):
    """Return the weights after training on summed windows of `k` micro-steps.

    The schedule is evaluated at each window's last micro-step. Keras's SGD includes the learning
    rate in its velocity, and `MomentumOptimizer` does not.
    """
    weights, velocity = INITIAL_WEIGHTS.astype(float), 0
    for first_step in range(0, STEP_COUNT, k):
        steps = range(first_step, first_step + k)
        total = (
            sum(compute_gradient(weights, r, step) for r in range(rank_count) for step in steps)
            / rank_count
        )
        rate = LEARNING_RATE * DECAY ** steps[-1]
        gradient_scale, velocity_scale = (rate, 1) if rate_in_velocity else (1, rate)
        velocity = MOMENTUM * velocity + gradient_scale * total * min(
            1, CLIP_NORM / np.linalg.norm(total)
        )
        weights = weights - velocity_scale * velocity
    return weights


def make_model():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([INITIAL_WEIGHTS])
    return model


def make_sgd(**settings):
    schedule = keras.optimizers.schedules.ExponentialDecay(LEARNING_RATE, 1, DECAY)
    return keras.optimizers.SGD(schedule, momentum=MOMENTUM, **settings)
