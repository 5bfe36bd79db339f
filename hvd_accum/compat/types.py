"""Type aliases for objects whose class depends on the version of Keras or TensorFlow."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, TypeAlias

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

#: Keras 3's variables wrap a `tf.Variable`. Keras 2 uses `tf.Variable` itself.
Variable: TypeAlias = "tf.Variable | keras.Variable"
Gradient: TypeAlias = "tf.Tensor | tf.IndexedSlices"
#: A number in eager code, and a scalar tensor in a graph.
Scalar: TypeAlias = "float | tf.Tensor"
#: The next four stand for the classes of both Keras 2 and Keras 3.
Model: TypeAlias = "keras.Model"
Layer: TypeAlias = "keras.layers.Layer"
KerasCallback: TypeAlias = "keras.callbacks.Callback"
Optimizer: TypeAlias = "keras.optimizers.Optimizer | tf.compat.v1.train.Optimizer"


class ProcessSetLike(Protocol):
    """A process set of this package or of real Horovod."""

    @property
    def ranks(self) -> list[int] | None: ...
