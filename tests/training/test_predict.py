"""`predict` on data from `hvd.shard` equals rank 0's `predict` on the source."""

import numpy as np
import pytest
from oracle import DEFAULT_FAMILY, KERAS_VERSIONS, get_keras

import hvd_accum as hvd


def make_model(keras, seed):
    inputs = keras.Input((3,))
    model = keras.Model(inputs, {"scores": keras.layers.Dense(2)(inputs), "copy": inputs * 1})
    random = np.random.default_rng(seed)
    model.set_weights([random.normal(size=weight.shape) for weight in model.weights])
    return model


@pytest.mark.ranks(3)
@pytest.mark.parametrize("family", KERAS_VERSIONS)
def test_predict_returns_all_rows_in_source_order(family):
    model = make_model(get_keras(family), hvd.rank())
    reference = make_model(get_keras(family), 0)
    # The second case has empty micro-batches, and the third a rank without examples.
    for example_count, batch_size, micro_batch_size in (23, 8, 2), (9, 4, 1), (2, 8, 2):
        x = np.random.default_rng(0).normal(size=(example_count, 3)).astype("float32")
        actual = model.predict(hvd.shard(x, batch_size, micro_batch_size, shuffle=True), verbose=0)
        np.testing.assert_array_equal(actual["copy"], x)
        np.testing.assert_allclose(actual["scores"], reference(x)["scores"], atol=1e-6)


@pytest.mark.ranks(2)
def test_predict_rejects_steps_and_unbuilt_model():
    keras, data = get_keras(DEFAULT_FAMILY), hvd.shard(np.ones((8, 3), "float32"), 4, 2)
    with pytest.raises(ValueError, match="Omit steps"):
        make_model(keras, 0).predict(data, steps=1)
    with pytest.raises(ValueError, match="needs a built model"):
        keras.Sequential([keras.layers.Dense(1)]).predict(data)
