"""`call_micro_batched(..., "auto")` under XLA, with an allocator that has a real limit."""

import pytest
from jobs import launch_job, write_script

SOURCE = """
import os
os.environ.update(TF_CPU_ALLOCATOR_USE_BFC="true", TF_CPU_BFC_MEM_LIMIT_IN_MB="256")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
import numpy as np
import tensorflow as tf
from tensorflow import keras
import hvd_accum as hvd

hvd.init()
layers = keras.layers
model = keras.Sequential([
    keras.Input((1024,), dtype="int32"),
    layers.Embedding(50, 4),
    layers.Dense(512, "tanh"),
    layers.Dense(4, "tanh"),
    layers.GlobalAveragePooling1D(),
    layers.BatchNormalization(),
])
tokens = tf.constant(np.random.default_rng(0).integers(50, size=(32, 1024)), tf.int32)

@hvd.compiled_step
def compute_gradients(size):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sin(hvd.call_micro_batched(model, tokens, size)))
    return list(map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights)))

expected = compute_gradients(4)
for actual, reference in zip(compute_gradients("auto"), expected):
    np.testing.assert_allclose(actual, reference, 1e-3, 1e-3)
"""


@pytest.mark.slow
def test_auto_size_survives_a_failed_xla_execution(tmp_path):
    job = launch_job(1, write_script(tmp_path, SOURCE))
    assert job.status == 0, job.output
    assert "continues with micro_batch_size=" in job.output
