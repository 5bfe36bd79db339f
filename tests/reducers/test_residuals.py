"""Unit tests of a reducer's residual handling. They run without a multi-process job."""

import numpy as np
import pytest
import tensorflow as tf

from hvd_accum.distributed.engine import SingleRankEngine
from hvd_accum.ops.buckets import Bucket, Spec
from hvd_accum.ops.compression import Compression
from hvd_accum.ops.store import GradientStore
from hvd_accum.reducers import create_reducer, get_reducer_settings
from hvd_accum.reducers.base import GradientSpecs

SPEC = Spec("weight", (2,), "float32")


def make_reducer(codec, has_residuals):
    reducer = create_reducer(SingleRankEngine(), get_reducer_settings(codec, False))
    if has_residuals:
        state = {"residual/weight": np.float32([2, 4]), "residual_scale": np.float64(2)}
        reducer.load_state_dict(state, {SPEC: "weight"})
    return reducer


@pytest.mark.parametrize(
    ("codec", "has_residuals", "expected_read_count"),
    [
        (Compression.none, False, 0),
        (Compression.none, True, 1),
        (Compression.int8, False, 1),
        (Compression.low_rank(1), False, 1),
    ],
    ids=["exact", "restored", "int8", "low-rank"],
)
def test_loss_scale_is_read_only_if_residuals_are_possible(
    codec, has_residuals, expected_read_count
):
    read_count = 0

    def get_loss_scale():
        nonlocal read_count
        read_count += 1
        return 8.0

    make_reducer(codec, has_residuals).rescale_residuals(get_loss_scale)
    assert read_count == expected_read_count


def test_unused_residuals_are_rescaled_and_added_to_terms():
    reducer, sums = make_reducer(Compression.none, has_residuals=True), GradientStore()
    sums.add(Bucket([SPEC]), tf.constant([10.0, 20.0]))
    assert reducer.has_unused_residuals
    reducer.rescale_residuals(lambda: 4.0)
    terms, scale = reducer.prepare_terms(GradientSpecs((SPEC,)), sums, 0.5, may_overflow=False)
    assert (terms.get_bucket(Bucket([SPEC])).numpy().tolist(), scale) == ([9, 18], 1)
    assert not reducer.has_residuals
