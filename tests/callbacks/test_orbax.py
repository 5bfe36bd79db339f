"""The requirements of Keras's `OrbaxCheckpoint`, tested without the Orbax package."""

import pytest
from tensorflow import keras

import hvd_accum as hvd
from hvd_accum.callbacks.summary import validate_sharded_callbacks

pytestmark = [
    pytest.mark.ranks(1),
    pytest.mark.skipif(
        not hasattr(keras.callbacks, "OrbaxCheckpoint"), reason="this Keras has no OrbaxCheckpoint"
    ),
]


def test_slot_paths_match_builtin_keras():
    """Loading an Orbax checkpoint matches variables by path, and silently skips the others."""
    weights = [keras.Variable([1.0], name="weight")]
    builtin = keras.optimizers.Adam(name="adam")
    distributed = hvd.DistributedOptimizer(keras.optimizers.Adam(name="adam"), 2)
    builtin.build(weights)
    distributed.build(weights)
    expected = [variable.path for variable in builtin.variables]
    assert [variable.path for variable in distributed.variables] == expected


def test_shard_update_rejects_keras_orbax_checkpoint_with_slots():
    callback = object.__new__(keras.callbacks.OrbaxCheckpoint)  # its constructor imports Orbax
    callback.save_weights_only = True
    validate_sharded_callbacks([callback])
    callback.save_weights_only = False
    with pytest.raises(ValueError, match="save_weights_only=True"):
        validate_sharded_callbacks([callback])
