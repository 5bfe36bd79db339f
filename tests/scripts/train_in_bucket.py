"""Trains with a backup at the URL `sys.argv[1]`. On 2 ranks, rank 0 is killed during an upload."""

import itertools
import os
import signal
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
import numpy as np
from sharded_runs import make_compiled_model, make_problem

import hvd_accum as hvd
from hvd_accum.checkpoint import lease

lease._LEASE_SECONDS = 2
hvd.init()

# As in a user's script, the driver is imported after init, so its exit handlers run before ours.
from s3fs import S3FileSystem

upload_file, upload_counts = S3FileSystem._put_file, itertools.count(1)


async def upload_until_killed(*arguments, **options):
    """Kill the process between the two files of its third save."""
    if next(upload_counts) == 6:
        os.kill(os.getpid(), signal.SIGKILL)
    await upload_file(*arguments, **options)


if hvd.size() == 2 and hvd.rank() == 0:
    S3FileSystem._put_file = upload_until_killed
data = hvd.shard(make_problem(48), 12, 2, shuffle=True, seed=5)
model = make_compiled_model(data)
backup = hvd.callbacks.BackupAndRestore(sys.argv[1], save_freq=9)
history = model.fit(data, epochs=3, callbacks=[backup], verbose=0)
np.savez("result", *model.get_weights(), losses=history.history["loss"])
