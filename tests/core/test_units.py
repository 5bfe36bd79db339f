"""Unit tests of the core's components. They run without a multi-process job."""

import math

import numpy as np
import pytest
import tensorflow as tf

from hvd_accum.core.accumulator import REFERENCE_WEIGHT, WEIGHT_SUM, GradientAccumulator
from hvd_accum.core.counter import StepCounter, StepCounts
from hvd_accum.core.parameter import ParameterRegistry
from hvd_accum.ops.buckets import Bucket, Spec, plan_buckets
from hvd_accum.ops.store import GradientStore

SHAPES = [(5, 3), (), (300, 300), (4,)]


@pytest.mark.parametrize("mode", ["eager", "function", "xla"])
def test_accumulator_computes_weighted_sum(mode):
    registry = ParameterRegistry()
    parameters = [registry.get_parameter(tf.Variable(tf.zeros(shape))) for shape in SHAPES]
    accumulator = GradientAccumulator(registry, allows_large_buckets=True)

    def add_step(gradients, weight):
        add_gradients = (
            accumulator.add_gradients_fused if mode == "xla" else accumulator.add_gradients
        )
        add_gradients([dict(zip(parameters, gradients))], weight, False)

    if mode != "eager":
        add_step = tf.function(add_step, jit_compile=mode == "xla", autograph=False)
    random = np.random.default_rng(0)
    for weights in [2, 0, 5], [0, 3], [0]:  # each window starts with stale sums in the buffers
        expected = [np.zeros(shape) for shape in SHAPES]
        for weight in weights:
            gradients = [random.normal(size=s) * (1 if weight else np.nan) for s in SHAPES]
            expected = [e + weight * g if weight else e for e, g in zip(expected, gradients)]
            weight = float(weight) if mode == "eager" else tf.constant(weight, tf.float64)
            add_step([tf.constant(gradient, tf.float32) for gradient in gradients], weight)
        state = accumulator.read_state().numpy()
        sums = accumulator.collect_sums(state, accumulator.buffers, accumulator.read_buffers())
        assert state[WEIGHT_SUM] == sum(weights)
        for parameter, total in zip(parameters, expected):
            actual = sums.get_bucket(Bucket([parameter.spec])) * state[REFERENCE_WEIGHT]
            np.testing.assert_allclose(actual, total, atol=1e-5)
        accumulator.reset_state()
    assert len(accumulator.buffers) == (1 if mode == "xla" else 2)


def test_counter_preserves_counts_when_first_traced():
    counter = StepCounter(ParameterRegistry())
    counter.write_counts(StepCounts(2, 4))

    @tf.function(autograph=False)
    def count_step():
        counts = counter.read_counts()
        counter.write_counts(counts._replace(pending_count=counts.pending_count + 1))

    count_step()
    assert counter.read_counts() == (3, 4, 0)
    counter.write_counts(StepCounts())
    count_step()
    assert counter.get_pending_count() == 1


def get_gpt2_shapes():
    attention = [(768, 768), (768,)] * 4
    block = [*[(768,)] * 4, *attention, (768, 3072), (3072,), (3072, 768), (768,)]
    return [(50_257, 768), (1024, 768), *block * 12, (768,), (768,)]


@pytest.mark.parametrize("seed", [None, *range(20)])
def test_plan_buckets_returns_at_most_12_large_buckets(seed):
    random = np.random.default_rng(seed)
    sizes = 2 ** random.uniform(0, random.uniform(10, 24), random.integers(1, 1500))
    shapes = get_gpt2_shapes() if seed is None else [(int(size),) for size in sizes]
    specs = tuple(Spec(str(index), shape, "float32") for index, shape in enumerate(shapes))
    buckets = plan_buckets(specs, has_large_buckets=True)
    assert len(buckets) <= 12
    assert sorted(spec for bucket in buckets for spec in bucket.specs) == sorted(specs)


def test_store_sums_terms_across_bucket_layouts():
    first, second = Spec("first", (3, 2), "float32"), Spec("second", (2,), "float32")
    store, combined_bucket = GradientStore(), Bucket([first, second])
    store.add(combined_bucket, packed := tf.range(8.0), is_writable=True)
    assert store.get_bucket(combined_bucket) is packed and store.is_writable(combined_bucket)
    store.add(Bucket([second]), tf.ones(2))
    store.add_rows("first", tf.constant([2], tf.int64), tf.fill((1, 2), 10.0))
    assert store.get_bucket(combined_bucket).numpy().tolist() == [0, 1, 2, 3, 14, 15, 7, 8]
    assert not store.is_writable(combined_bucket) and store.are_finite()
    store.add(combined_bucket, packed * math.inf)
    assert not store.are_finite()
