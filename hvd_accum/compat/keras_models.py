"""Access to the private attributes of Keras 2 and Keras 3 models."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import ModuleType

import tensorflow as tf

from .tensorflow import Nest, force_autograph
from .types import Layer, Model, Variable


def _get_model_base_class(model: Model) -> type[Model]:
    return next(c for c in type(model).__mro__ if c.__name__ == "Model" and is_keras_builtin(c))


def is_keras_builtin(definition: object) -> bool:
    """Return whether `definition`, a class or a function, is defined in Keras."""
    package = (getattr(definition, "__module__", None) or "").partition(".")[0]
    return package in ("keras", "tf_keras")


def get_keras_module(model: Model) -> ModuleType:
    return sys.modules[_get_model_base_class(model).__module__.partition(".")[0]]


def get_layer_class_names() -> set[str]:
    """Return the names of all layer classes, user-defined ones included.

    Keras derives a layer's default name from its class name.
    """
    modules = (sys.modules.get(name) for name in ("keras", "tf_keras"))
    classes = [module.layers.Layer for module in modules if module]
    for layer_class in classes:
        classes += layer_class.__subclasses__()
    return {layer_class.__name__ for layer_class in classes}


def list_layers(model: object) -> list[Layer]:
    """Return `model` and all its sublayers, or an empty list if it is not a Keras layer."""
    return list(model._flatten_layers()) if hasattr(model, "_flatten_layers") else []


def is_keras_3(model: Model) -> bool:
    return hasattr(model, "_compile_loss")


def has_builtin_train_step(model: Model) -> bool:
    return is_keras_builtin(model.train_step)


def has_call_method(model: Model) -> bool:
    return type(model).call is not _get_model_base_class(model).call


def get_compiled_loss(model: Model) -> Callable[..., tf.Tensor] | None:
    """Return the container of the losses that were passed to `compile`."""
    return model._compile_loss if is_keras_3(model) else model.compiled_loss


def get_keras_mask(tensor: tf.Tensor) -> tf.Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def is_seed_state(variable: Variable) -> bool:
    """Return whether `variable` is a `SeedGenerator`'s, which Keras 3 lists in `variables`."""
    return getattr(variable, "name", None) == "seed_generator_state"


def get_seed_states(model: Model) -> list[Variable]:
    """Return the generator state of dropout and other random layers.

    Keras 2 has none unless `tf.random.Generator` is enabled for its layers.
    """
    if not isinstance(model, tf.Module):  # Keras 3
        weight_ids = set(map(id, model.weights))
        return [variable for variable in model.variables if id(variable) not in weight_ids]
    sources = (getattr(layer, "_random_generator", None) for layer in model._flatten_layers())
    generators = (getattr(source, "_generator", None) for source in sources)
    return [generator.state for generator in generators if generator is not None]


def wrap_step(model: Model, mode: str) -> Callable[[Nest], Nest]:
    """Return the step for `mode`, "train" or "test", wrapped as in Keras's builtin function."""
    if is_keras_3(model):
        return tf.autograph.experimental.do_not_convert(getattr(model, f"{mode}_step"))
    step = force_autograph(getattr(model, f"{mode}_step"))

    def run_step(data: Nest) -> Nest:
        logs = step(data)
        getattr(model, f"_{mode}_counter").assign_add(1, read_value=False)  # TensorBoard's step
        return logs

    return run_step


def get_steps_per_execution(model: Model) -> int:
    """Return the current `steps_per_execution`, which Keras 2 lowers for an epoch's last call."""
    if is_keras_3(model):
        return model.steps_per_execution
    return 1 if model._steps_per_execution is None else int(model._steps_per_execution.numpy())


def drop_batches(model: Model, iterator: Iterator[Nest]) -> None:
    """Read and discard the batches of one call of the train function."""
    if not sum(1 for _ in zip(range(get_steps_per_execution(model)), iterator)):
        raise StopIteration  # signals the end of the data to Keras


def replace_optionals(data: Nest) -> Nest:
    """Replace each `Optional` in `data` with None. Keras 3 passes a missing input as one."""
    return tf.nest.map_structure(
        lambda leaf: None if isinstance(leaf, tf.experimental.Optional) else leaf, data
    )
