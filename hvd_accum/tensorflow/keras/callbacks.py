"""The replacement for `horovod.tensorflow.keras.callbacks`."""

from ... import callbacks as _callbacks
from ...callbacks import *  # noqa: F403


class BroadcastGlobalVariablesCallback(_callbacks.BroadcastGlobalVariablesCallback):  # type: ignore[no-redef]
    """A callback that broadcasts the weights and optimizer state before the first batch.

    As in Horovod, the optimizer need not be a `DistributedOptimizer`. The ranks then start with
    equal weights, and diverge afterwards.

    Args:
        root_rank: The rank that sends.
        device: Accepted for compatibility with Horovod, and ignored.
        local_variables: Variables that are not broadcast.

    Example:
        ```python
        import hvd_accum.tensorflow.keras as hvd

        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
        callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
        rows = slice(hvd.rank(), None, hvd.size())
        model.fit(x[rows], y[rows], callbacks=callbacks, verbose=0)
        ```
    """

    accepts_unwrapped_optimizer = True


class MetricAverageCallback(_callbacks.MetricAverageCallback):  # type: ignore[no-redef]
    """A callback that averages each epoch's logs over the ranks, with equal weights.

    List it before the callbacks that read the logs. As in Horovod, the optimizer need not be a
    `DistributedOptimizer`.

    Args:
        device: Accepted for compatibility with Horovod, and ignored.

    Example:
        ```python
        import hvd_accum.tensorflow.keras as hvd

        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
        rows = slice(hvd.rank(), None, hvd.size())
        model.fit(x[rows], y[rows], callbacks=[hvd.callbacks.MetricAverageCallback()], verbose=0)
        ```
    """

    accepts_unwrapped_optimizer = True
