"""Wrote the fixtures in this directory with hvd_accum 0.2.0 on 2 ranks. Never regenerate them.

`keras2/` is from TensorFlow 2.15, and `keras3/` from TensorFlow 2.16 with Keras 3.7: Keras opens
the files of its earlier releases, but not always those of later ones. The commands, in `tests/`:

    hvd-accum-run -np 2 python -m data.release_0_2_0.write_fixtures
    HVD_ACCUM_ELASTIC_DIR=data/release_0_2_0/keras3/elastic \
        hvd-accum-run -np 2 python -m data.release_0_2_0.elastic_job

| Fixture        | Contents                                                                    |
|----------------|-----------------------------------------------------------------------------|
| `shard_update` | Sharded Adam slots, 1 update, 2 of 3 micro-steps, sparse rows, weights      |
| `low_rank`     | Residuals and a warm start after 2 updates, 1 of 2 micro-steps              |
| `diloco`       | 1 outer update, 1 of 3 windows, 1 of 2 micro-steps, unequal weights         |
| `data_position`| `hvd.shard` with shuffle: the second epoch, 1 update, 1 of 2 micro-steps    |
| `elastic`      | A `KerasState` with two attributes, 1 update, 2 of 3 micro-steps            |
| `model.pickle` | A compiled model after 1 update, with `compression=fp16` and `op=Sum`       |

`test_released_formats.py` imports the functions here to rebuild each program and continue it.
"""

import itertools
import os
import pickle
import signal
from pathlib import Path

import numpy as np
import tensorflow as tf
from models import make_examples, make_regressor
from oracle import (
    DEFAULT_FAMILY,
    Net,
    get_optimizer_module,
    get_tf_variable,
    make_adam,
    make_batch,
    make_momentum,
)

import hvd_accum as hvd

FIXTURE_DIRECTORY = Path(__file__).with_name(DEFAULT_FAMILY)
SAVED_RANK_COUNT = 2
#: Micro-steps per rank before the save, and at the end of the continued run.
SAVED_STEP_COUNT, FINAL_STEP_COUNT = 5, 12
DILOCO_SAVED_STEP_COUNT, DILOCO_FINAL_STEP_COUNT = 9, 18
LOW_RANK_SHAPES = (40, 48), (48,)
EXAMPLE_COUNT, GLOBAL_BATCH_SIZE, SHUFFLE_SEED = 22, 8, 7


def get_batch_size(rank, step):
    return 1 + (2 * rank + step) % 4


def generate_normal_array(rank, step, shape):
    return np.random.default_rng([rank, step]).normal(size=shape).astype("float32")


def build_net_program(aggregation_frequency, seed=0, **options):
    net = Net(seed=seed)
    optimizer = hvd.DistributedOptimizer(make_adam(), aggregation_frequency, **options)
    return net, list(map(get_tf_variable, net.variables)), optimizer


def train_net(net, optimizer, batches):
    for data in batches:
        optimizer.apply_gradients(net.compute_gradients(data), weight=len(data[0]))


def generate_batches(steps):
    return (make_batch(hvd.rank(), step, get_batch_size(hvd.rank(), step)) for step in steps)


def build_low_rank_program():
    variables = [
        tf.Variable(tf.zeros(shape), name=name)
        for name, shape in zip(("matrix", "vector"), LOW_RANK_SHAPES)
    ]
    sgd = get_optimizer_module(DEFAULT_FAMILY).SGD(1.0)
    return variables, hvd.DistributedOptimizer(sgd, 2, compression=hvd.Compression.low_rank(2))


def train_low_rank(variables, optimizer, steps):
    for step in steps:
        optimizer.apply_gradients(
            (tf.constant(generate_normal_array(hvd.rank(), step, variable.shape)), variable)
            for variable in variables
        )


def build_diloco_program():
    variable = tf.Variable(tf.ones(3), name="position")
    outer_optimizer = get_optimizer_module(DEFAULT_FAMILY).SGD(0.7, momentum=0.9, nesterov=True)
    optimizer = hvd.DistributedOptimizer(
        make_momentum(rate=0.1), 2, sync_every=3, outer_optimizer=outer_optimizer
    )
    optimizer.build([variable])
    return variable, optimizer


def train_diloco(variable, optimizer, steps):
    """The loss is half the squared distance from `variable` to a random target."""
    for step in steps:
        gradient = variable - generate_normal_array(hvd.rank(), step, 3)
        optimizer.apply_gradients([(gradient, variable)], weight=get_batch_size(hvd.rank(), step))


def generate_source():
    return make_batch(0, 0, EXAMPLE_COUNT)


def shard_source():
    return hvd.shard(
        generate_source(),
        global_batch_size=GLOBAL_BATCH_SIZE,
        micro_batch_size=2,
        shuffle=True,
        seed=SHUFFLE_SEED,
    )


def build_summing_model(compression):
    model = make_regressor()
    optimizer = hvd.DistributedOptimizer(make_momentum(), 2, compression=compression, op=hvd.Sum)
    model.compile(optimizer, "mse", run_eagerly=True)
    return model


def train_summing_model(model, steps):
    for step in steps:
        model.train_on_batch(*make_examples(hvd.rank(), step))


def run_elastic_job():
    """Preempts itself at SAVED_STEP_COUNT. Once resumed, writes its results to ELASTIC_OUTPUT."""
    hvd.init()
    model = make_regressor()
    model.compile(hvd.DistributedOptimizer(make_adam(), 3), "mse", run_eagerly=True)
    state = hvd.elastic.KerasState(model, step=0, rank_counts=[])

    @hvd.elastic.run
    def train_model(state):
        first_step = state.step
        for step in range(first_step, FINAL_STEP_COUNT):
            model.train_on_batch(*make_examples(hvd.rank(), step, get_batch_size(hvd.rank(), step)))
            state.step, state.rank_counts = step + 1, [*state.rank_counts, hvd.size()]
            if state.step == SAVED_STEP_COUNT:
                signal.raise_signal(signal.SIGTERM)
            state.commit()
        return first_step, state.rank_counts, model.get_weights()

    results = train_model(state)
    Path(os.environ["ELASTIC_OUTPUT"], f"{hvd.rank()}.pickle").write_bytes(pickle.dumps(results))


def write_fixtures():
    hvd.init()
    assert hvd.size() == SAVED_RANK_COUNT
    assert not FIXTURE_DIRECTORY.exists(), f"{FIXTURE_DIRECTORY} must not be regenerated"
    hvd.barrier()

    net, variables, optimizer = build_net_program(3, shard_update=True)
    train_net(net, optimizer, generate_batches(range(SAVED_STEP_COUNT)))
    hvd.save_checkpoint(FIXTURE_DIRECTORY / "shard_update", variables, optimizer)

    variables, optimizer = build_low_rank_program()
    train_low_rank(variables, optimizer, range(SAVED_STEP_COUNT))
    hvd.save_checkpoint(FIXTURE_DIRECTORY / "low_rank", variables, optimizer)

    variable, optimizer = build_diloco_program()
    train_diloco(variable, optimizer, range(DILOCO_SAVED_STEP_COUNT))
    hvd.save_checkpoint(FIXTURE_DIRECTORY / "diloco", variable, optimizer)

    data = shard_source()
    net, variables, optimizer = build_net_program(data.aggregation_frequency)
    train_net(net, optimizer, data)
    optimizer.flush()
    train_net(net, optimizer, itertools.islice(data, 3))
    hvd.save_checkpoint(FIXTURE_DIRECTORY / "data_position", variables, optimizer)

    model = build_summing_model(hvd.Compression.fp16)
    train_summing_model(model, range(2))
    if hvd.rank() == 0:
        (FIXTURE_DIRECTORY / "model.pickle").write_bytes(pickle.dumps(model))


if __name__ == "__main__":
    write_fixtures()
