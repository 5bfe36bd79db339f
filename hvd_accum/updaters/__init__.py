"""The sharded and local SGD updaters, and the selection of an updater from the options."""

from ..compat.optimizers import OptimizerAdapter
from ..core.controller import StepController
from ..core.options import Options
from ..core.parameter import ParameterRegistry
from ..core.updater import ParameterUpdater
from .local_sgd import LocalSGDUpdater
from .sharded import ShardedUpdater


def create_controller(adapter: OptimizerAdapter, options: Options) -> StepController:
    updater_class = ParameterUpdater
    if options.shard_update:
        updater_class = ShardedUpdater
    elif options.sync_every:
        updater_class = LocalSGDUpdater
    parameters = ParameterRegistry()
    return StepController(options, parameters, updater_class(adapter, options, parameters))
