"""Preparing the arguments of `fit` and `evaluate` that contain data from `hvd.shard`."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from ..callbacks.accumulation import AccumulationCallback
from ..callbacks.process_group import ProcessGroup
from ..compat.datasets import iterate_stages
from ..compat.keras_call import KerasCall
from ..compat.keras_models import is_keras_3
from ..compat.patches import override_attributes
from ..core.controller import StepController
from ..data.dataset import OrderedData, ShardedData
from ..data.fit_callbacks import ShardedDataCallback
from ..ops.python_op import translate_errors


def find_sharded_sources(value: object) -> list[ShardedData | OrderedData]:
    """Return the stages of `value` that come from `hvd.shard`, if `value` is a dataset."""
    stages = iterate_stages(value) if isinstance(value, tf.data.Dataset) else ()
    return [stage for stage in stages if isinstance(stage, ShardedData | OrderedData)]


def prepare_sharded_data(call: KerasCall, data_name: str, steps_name: str) -> None:
    """Put the evaluation data in source order, and add `AccumulationCallback` for sharded data.

    `data_name` and `steps_name` name the arguments with the evaluation data and its step count.
    """
    arguments = call.arguments
    call.is_sharded = any(map(find_sharded_sources, arguments.values()))
    for source in find_sharded_sources(arguments.get("x")):
        call.auto_size = call.auto_size or source.cursor.auto_size
    if isinstance(data := arguments.get(data_name), ShardedData):
        if arguments.get(steps_name) is not None:
            raise ValueError(
                f"Got {steps_name}={arguments[steps_name]}, but {data_name} is from hvd.shard, "
                f"which sets the number of steps. Omit {steps_name}, and pass updates_per_epoch "
                "to hvd.shard to evaluate fewer examples."
            )
        arguments[data_name] = data.get_ordered_data()
    # `fit` passes `_use_cached_eval_dataset` to `evaluate`, along with its prepared callbacks.
    if call.is_sharded and "_use_cached_eval_dataset" not in arguments:
        user_callbacks = arguments.get("callbacks") or []
        callbacks = tf.nest.flatten(getattr(user_callbacks, "callbacks", user_callbacks))
        if not any(isinstance(callback, AccumulationCallback) for callback in callbacks):
            callbacks.insert(0, AccumulationCallback())
        arguments["callbacks"], call.callback_list = callbacks, None


def prepare_training_data(
    call: KerasCall, data: ShardedData, controllers: list[StepController]
) -> None:
    """Validate `steps_per_epoch` and K against `data`, and attach `controllers` to its cursor."""
    arguments, cursor, required = call.arguments, data.cursor, data.aggregation_frequency
    if (step_count := arguments.pop("steps_per_epoch", None)) not in (None, len(data)):
        raise ValueError(
            f"Got steps_per_epoch={step_count}, but an epoch of data from hvd.shard has "
            f"{len(data)} steps. Omit steps_per_epoch, and pass updates_per_epoch to hvd.shard."
        )
    is_one_window = cursor.options.global_batch_size > cursor.partition.global_batch_size
    for controller in controllers:
        frequency = controller.frequency
        if frequency.setting != required and not (is_one_window and frequency.constant > required):
            raise ValueError(
                f"The global batch of hvd.shard requires K={required} micro-steps, but the "
                f"optimizer has K={frequency.setting}. Pass "
                "aggregation_frequency=data.aggregation_frequency to DistributedOptimizer."
            )
        frequency.setting = required
        cursor.attach_optimizer(controller)
    arguments |= {
        "callbacks": [ShardedDataCallback(data), *arguments["callbacks"]],
        "shuffle": False,
    }
    if not is_keras_3(call.model):  # Keras 2 reads the cardinality from the dataset's graph
        arguments["x"] = data.apply(tf.data.experimental.assert_cardinality(len(data)))
    call.cleanup.enter_context(override_attributes(cursor, is_managed_by_fit=True))


def validate_auto_size(controllers: list[StepController]) -> None:
    """Raise unless each batch is one update, whose number of micro-steps nothing depends on."""
    for controller in controllers:
        if controller.frequency.constant != 1 or controller.options.counts_micro_steps:
            raise ValueError(
                'micro_batch_size="auto" requires aggregation_frequency=data.aggregation_frequency '
                f"in DistributedOptimizer; got K={controller.frequency.setting}, or "
                "backward_passes_per_step."
            )


@contextlib.contextmanager
def detach_from_data(controller: StepController) -> Iterator[None]:
    """Detach `controller` from the data that its K came from, until the context exits.

    Steps on other data must not advance the position in that data.
    """
    frequency, setting = controller.frequency, controller.frequency.setting
    if not (cursor := frequency.cursor):
        yield
        return
    position, frequency.setting = cursor.get_position(), frequency.constant
    cursor.detach_optimizer(controller)
    try:
        yield
    finally:
        if frequency.setting == setting:  # no callback has changed K
            frequency.setting = setting
            position = max(
                position, cursor.get_position()
            )  # a derived dataset may have advanced it
            cursor.attach_optimizer(controller)
            cursor.set_position(position)


def compare_sources(data: OrderedData) -> None:
    """Raise if the ranks passed different arguments or examples to `hvd.shard`. Collective."""
    group = ProcessGroup.from_process_set(data.cursor.options.process_set)
    data.cursor.compare_arguments("an evaluation")
    for _ in range(2):  # the first round finds the last chunk that all ranks have read
        reports = group.allgather(data.checksum.make_report(), "the source of hvd.shard")
        with translate_errors():
            data.checksum.compare_reports(reports)
