"""Access to the private state of a layer call in Keras 2 and Keras 3."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator
from types import ModuleType

import tensorflow as tf

from .keras_models import is_keras_builtin
from .patches import Method, override_attributes
from .types import Layer


def _is_keras_2(layer: Layer) -> bool:
    return isinstance(layer, tf.Module)


def _get_module(layer: Layer, name: str) -> ModuleType:
    """Return the module `name` of the Keras package that `layer` derives from."""
    package = next(filter(is_keras_builtin, type(layer).__mro__)).__module__.partition(".")[0]
    return sys.modules[f"{package}.src.{name}"]


def _get_keras_3_state(layer: Layer, name: str) -> object:
    return _get_module(layer, "backend.common.global_state").get_global_attribute(name)


def get_inherited_arguments(layer: Layer) -> tuple[Hashable, ...] | None:
    """Return what `layer` inherits from an enclosing layer's call, such as `training`.

    Return None if there is no such call.
    """
    if _is_keras_2(layer):
        context = _get_module(layer, "engine.base_layer_utils").call_context()
        return (context.training,) if context.in_call else None
    if (context := _get_keras_3_state(layer, "current_call_ctx")) is None:
        return None
    return tuple(item for item in vars(context).items() if item[0] != "entry_layer")


def is_inferring_shapes(layer: Layer) -> bool:
    """Return whether Keras 3 is tracing a model only to build it, and will not run the trace."""
    return not _is_keras_2(layer) and _get_keras_3_state(layer, "symbolic_scope") is not None


def get_added_losses(layer: Layer) -> list[tf.Tensor]:
    """Return the mutable list of the terms that `layer` itself has passed to `add_loss`."""
    return layer._eager_losses if _is_keras_2(layer) else layer._losses


def set_keras_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> None:
    if mask is not None:
        tensor._keras_mask = mask


@contextlib.contextmanager
def replace_legacy_generators(
    layer: Layer, get_generator: Callable[[object, int], tf.random.Generator]
) -> Iterator[None]:
    """Make Keras 2's random layers draw from `get_generator(source, seed)`, inside the context.

    By default they use random ops whose state is inside the kernel, where it cannot be restored.
    """
    with contextlib.ExitStack() as stack:
        if _is_keras_2(layer):
            source_class = _get_module(layer, "backend").RandomGenerator
            initialize: Method = source_class._maybe_init

            def initialize_with_generator(source: object) -> None:
                initialize(source)
                if vars(source)["_rng_type"] == source_class.RNG_LEGACY_STATEFUL:
                    seed = source_class._create_seed(source, vars(source)["_seed"])
                    generator = get_generator(source, seed)
                    stack.enter_context(
                        override_attributes(
                            source, _rng_type=source_class.RNG_STATEFUL, _generator=generator
                        )
                    )

            stack.enter_context(
                override_attributes(source_class, _maybe_init=initialize_with_generator)
            )
        yield
