import horovod.tensorflow.keras as hvd
from parity import problem

hvd.init()
model = problem.make_model()
optimizer = hvd.DistributedOptimizer(
    problem.make_sgd(clipnorm=problem.CLIP_NORM), backward_passes_per_step=problem.K
)
model.compile(optimizer, "mse")
history = model.fit(
    *problem.make_shard(hvd.rank()),
    batch_size=4,
    shuffle=False,
    verbose=0,
    callbacks=[
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
    ],
)
results = {"weights": model.get_weights()[0], "loss": history.history["loss"]}
