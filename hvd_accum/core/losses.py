"""The capture of a micro-step's loss, for the training logs.

The loss is the target from which a tape computed the gradients. Keras's loss metric cannot replace
it, because that weights micro-batches by their rows, and not by the divisor of the loss.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterable, Iterator

import tensorflow as tf

from ..compat.optimizers import OptimizerAdapter
from ..compat.patches import Method, override_attributes
from ..compat.tensorflow import Nest, get_tf_variable, is_in_scope, skip_autograph
from ..compat.types import Optimizer
from .parameter import Parameter

#: The last target that was differentiated for each `tf.Variable`, by the variable's id.
_targets = contextvars.ContextVar[dict[int, Nest] | None]("targets", default=None)


@contextlib.contextmanager
def capture_losses(adapters: Iterable[OptimizerAdapter]) -> Iterator[None]:
    """Record the target of each `GradientTape.gradient` for `pop_loss`, until the context exits.

    A recorded loss has the same loss scale as the gradients that the optimizer receives. Keras 2
    unscales the gradients before `apply_gradients`, so its loss is recorded before the scaling.
    """
    targets: dict[int, Nest] = {}
    scaled_loss = unscaled_loss = None
    compute_gradient = tf.GradientTape.gradient

    @skip_autograph
    def record_target(
        tape: tf.GradientTape, target: Nest, sources: Nest, *args: Nest, **kwargs: Nest
    ) -> Nest:
        gradients = compute_gradient(tape, target, sources, *args, **kwargs)
        variables = (source for source in tf.nest.flatten(sources) if hasattr(source, "assign"))
        for variable in variables:
            targets[id(get_tf_variable(variable))] = (
                unscaled_loss if target is scaled_loss else target
            )
        return gradients

    def wrap_scaling(get_scaled_loss: Method) -> Method:
        @skip_autograph
        def record_scaling(optimizer: Optimizer, loss: tf.Tensor) -> tf.Tensor:
            nonlocal scaled_loss, unscaled_loss
            scaled_loss, unscaled_loss = get_scaled_loss(optimizer, loss), loss
            return scaled_loss

        return record_scaling

    with contextlib.ExitStack() as stack:
        stack.callback(_targets.reset, _targets.set(targets))
        stack.enter_context(override_attributes(tf.GradientTape, gradient=record_target))
        for cls in {type(adapter.optimizer) for adapter in adapters}:
            if method := getattr(cls, "get_scaled_loss", None):
                stack.enter_context(override_attributes(cls, get_scaled_loss=wrap_scaling(method)))
        yield


def pop_loss(parameters: Iterable[Parameter]) -> tf.Tensor | None:
    """Return the float64 loss of the gradients of `parameters`, or None if none was captured."""
    if not (targets := _targets.get()):
        return None
    found = [targets.pop(id(p.storage)) for p in parameters if id(p.storage) in targets]
    tensors = tf.nest.flatten(found[:1])
    if not tensors or not all(map(is_in_scope, tensors)):
        return None
    # A tape differentiates the sum of all elements of its target.
    return tf.add_n([tf.cast(tf.reduce_sum(tensor), tf.float64) for tensor in tensors])
