"""A training script that awaits SIGTERM on 3 ranks, kills a rank on 2, and completes on 4."""

import os
import signal
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
import numpy as np
from sharded_runs import make_compiled_model, make_problem
from tensorflow import keras

import hvd_accum as hvd

hvd.init()
data = hvd.shard(make_problem(100), 12, 2, shuffle=True, seed=5)
model = make_compiled_model(data)


def inject_failure(batch, logs):
    update_count = int(model.optimizer.iterations.numpy())
    if hvd.size() == 3 and update_count == 4 and not hvd.rank():
        Path("ready").touch()
        while not Path("sent").exists():
            time.sleep(0.01)
    if hvd.size() == 2 and update_count == 14 and batch % 3 == 1 and hvd.rank():
        Path("listing").write_text("localhost:4")
        os.kill(os.getpid(), signal.SIGKILL)


backup = hvd.callbacks.BackupAndRestore("backup", save_freq=1000 if hvd.size() == 3 else 4)
callbacks = [backup, keras.callbacks.LambdaCallback(on_train_batch_end=inject_failure)]
history = model.fit(data, epochs=3, callbacks=callbacks, verbose=2)
np.savez(f"rank-{hvd.rank()}", *model.get_weights(), losses=history.history["loss"])
