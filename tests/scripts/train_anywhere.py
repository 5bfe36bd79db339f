"""Compare training with the reference on any engine. An argument selects real Horovod's `init`."""

# ruff: noqa: B023

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import hvd_accum

if sys.argv[1:]:
    import horovod.tensorflow as hvd
else:
    hvd = hvd_accum
hvd.init()

import pytest
import tensorflow as tf
from checkpoint import test_checkpoints
from core import test_windows
from execution import test_sessions
from oracle import (
    DEFAULT_FAMILY,
    Net,
    assert_matches_reference,
    make_adam,
    make_batch,
    make_global_batch,
    make_step_function,
    train_reference,
)
from reducers import test_compression

for mode in ("eager", "function"):
    net = Net(seed=hvd.rank())
    hvd.broadcast_variables(net.variables, 0)
    optimizer = hvd_accum.DistributedOptimizer(
        make_adam(), 2, op=hvd.Average, compression=hvd.Compression.none
    )
    step = make_step_function(
        mode, lambda data: (optimizer.apply_gradients(net.compute_gradients(data)), None)[1]
    )
    for index in range(3 + 2 * hvd.rank()):
        step(make_batch(hvd.rank(), index))
    optimizer.flush()
    second = tuple(tf.concat(parts, 0) for parts in zip(make_global_batch([2]), make_batch(1, 3)))
    windows = [make_global_batch([0, 1]), second, make_batch(1, 4)]
    assert_matches_reference(net.variables, train_reference(Net(), make_adam(), windows).variables)

test_windows.test_skip_nonfinite_discards_window_on_all_ranks("function", float("inf"))
test_compression.test_overflow_is_detected_and_excluded_from_residuals("int8")
test_sessions.test_clipping_between_compute_and_apply_uses_reduced_sum(3)
test_checkpoints.test_version_1_checkpoint_restores_at_any_size()

optimizer = hvd_accum.DistributedOptimizer(make_adam(DEFAULT_FAMILY), 1 + hvd.rank())
step = make_step_function(
    "function",
    lambda: (optimizer.apply_gradients(net.compute_gradients(make_batch(0, 0))), None)[1],
)
with pytest.raises(tf.errors.FailedPreconditionError, match="disagree on K"):
    step(), step()
print(f"passed on the {optimizer.stats()['engine']} engine")
