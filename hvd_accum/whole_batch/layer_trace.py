"""The trace of a layer on one micro-batch, which both the forward and the backward pass run."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import tensorflow as tf

from .. import runtime
from ..compat import keras_layers
from ..compat.keras_models import list_layers
from ..compat.tapes import ConcreteFunction, list_captured_variables
from ..compat.tensorflow import skip_autograph, untracked_init_scope
from ..compat.types import Layer
from ..ops import collectives
from ..optimizers.loss_reduction import has_summed_term
from ..optimizers.loss_weight import ignore_losses
from .arguments import Template, split_nest
from .gradients import Tensors
from .loop import Rows, count_rows

#: The generator that replaces each random source of Keras 2.
_generators = weakref.WeakKeyDictionary[object, tf.random.Generator]()


class LayerTrace:
    """A function from the tensors of a call's arguments to those of its results.

    The results end with the layer's `add_loss` terms, each repeated for every row.
    """

    def __init__(
        self, layer: Layer, arguments: Template, specs: Sequence[tf.TypeSpec], jit_compile: bool
    ) -> None:
        self.name, self.input_specs, self.jit_compile = layer.name, list(specs), jit_compile
        #: The layer that added each of the loss terms.
        self._loss_owners: list[Layer] = []

        def trace_layer(specs: list[tf.TypeSpec]) -> ConcreteFunction:
            @skip_autograph
            def call_layer(tensors: list[Rows]) -> Tensors:
                return self._call_layer(layer, arguments, tensors)

            function = tf.function(call_layer, jit_compile=jit_compile or None)
            return function.get_concrete_function(specs)

        self.function = trace_layer(self.input_specs)
        self.variables = list_captured_variables(self.function)
        self._reject_captured_tensors()
        outputs = self.function.structured_outputs
        if not all(x.shape.rank and x.shape[1:].is_fully_defined() for x in outputs):
            # An op such as a reshape to [batch, -1] has a static shape only if the batch has one.
            fixed_specs = [
                tf.TensorSpec([2, *spec.shape[1:]], spec.dtype)
                if isinstance(spec, tf.TensorSpec) and spec.shape.rank
                else spec
                for spec in specs
            ]
            outputs = trace_layer(fixed_specs).structured_outputs
        if not all(output.shape.rank for output in outputs):
            raise ValueError(
                f"The layer {self.name!r} returns a tensor of unknown rank. Set its shape with "
                "tf.ensure_shape."
            )
        self.output_specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in outputs]

    def _call_layer(self, layer: Layer, arguments: Template, tensors: list[Rows]) -> Tensors:
        inputs, call_arguments = arguments.build_nest(tensors)
        earlier_losses = {id(x): keras_layers.get_added_losses(x)[:] for x in list_layers(layer)}
        for sublayer in list_layers(layer):
            keras_layers.get_added_losses(sublayer)[:] = []
        losses: Tensors = []
        collective_count, self._loss_owners = collectives.call_count, []
        try:
            with keras_layers.replace_legacy_generators(layer, _get_generator), ignore_losses():
                results = layer(inputs, **call_arguments)
        finally:
            for sublayer in list_layers(layer):
                terms = keras_layers.get_added_losses(sublayer)
                losses += map(tf.reduce_sum, terms)
                self._loss_owners += [sublayer] * len(terms)
                terms[:] = earlier_losses.get(id(sublayer), [])
        if collectives.call_count > collective_count:
            raise ValueError(
                f"The layer {self.name!r} communicates, as BatchNormalization(synchronized=True) "
                "does, but ranks may have different numbers of micro-batches. Call it outside "
                "call_micro_batched, or use a layer that does not communicate."
            )
        if losses and has_summed_term(losses, tensors):
            raise ValueError(
                f"The layer {self.name!r} passes a sum over the examples to add_loss, but "
                "call_micro_batched averages those terms. Use a mean over the examples."
            )
        for result in filter(tf.is_tensor, leaves := tf.nest.flatten(results)):
            if not isinstance(result, tf.Tensor) or result.shape.rank == 0:
                raise ValueError(
                    f"The layer {self.name!r} must return dense tensors with one row per example; "
                    f"got a {type(result).__name__} of shape {result.shape}."
                )
        if not any(map(tf.is_tensor, leaves)):
            raise ValueError(f"The layer {self.name!r} must return a tensor; got {results!r}.")
        self._results, outputs = split_nest(results)
        return outputs + [tf.broadcast_to(loss, [count_rows(tensors[0])]) for loss in losses]

    def _reject_captured_tensors(self) -> None:
        for tensor in self.function.captured_inputs:
            if not hasattr(tensor, "numpy"):
                raise ValueError(
                    f"The layer {self.name!r} uses the tensor {tensor.name} of the enclosing step. "
                    "Pass that tensor to call_micro_batched as an argument."
                )

    def publish_results(self, layer: Layer, outputs: Tensors) -> object:
        """Return the nest of the concatenated `outputs`, and add their terms to `layer.losses`."""
        if keras_layers.get_inherited_arguments(layer) is None:  # as Keras's outermost call does
            for sublayer in list_layers(layer):
                keras_layers.get_added_losses(sublayer)[:] = []
        result_count = len(outputs) - len(self._loss_owners)
        for owner, terms in zip(self._loss_owners, outputs[result_count:]):
            row_count = tf.cast(tf.maximum(count_rows(terms), 1), tf.float64)
            mean = tf.reduce_sum(tf.cast(terms, tf.float64)) / row_count
            keras_layers.get_added_losses(owner).append(tf.cast(mean, terms.dtype))
        return self._results.build_nest(outputs[:result_count])

    def require_replayable(self) -> None:
        """Raise `ValueError` if restoring the variables does not reproduce the layer's results."""
        if op_type := _find_unreplayable_op(self.function):
            raise ValueError(
                f"The layer {self.name!r} uses the op {op_type}, whose results call_micro_batched "
                "cannot reproduce in the backward pass. Draw random numbers with keras.random and "
                "a SeedGenerator, or with a tf.random.Generator, or pass the values as an input."
            )


def _find_unreplayable_op(function: ConcreteFunction) -> str | None:
    """Return the type of an op whose state is in its kernel or in Python, if `function` has one."""
    graph = function.graph.as_graph_def()
    for nodes in graph.node, *(callee.node_def for callee in graph.library.function):
        for node in nodes:
            # Every kernel with a random state has the attribute seed2. cuDNN's is for dropout.
            is_random = "seed2" in node.attr and not (
                node.op.startswith("CudnnRNN") and node.attr["dropout"].f == 0
            )
            if is_random or node.op in ("PyFunc", "EagerPyFunc"):
                return node.op
    return None


def _get_generator(source: object, seed: int) -> tf.random.Generator:
    """Return the generator for `source`, whose stream differs between the ranks."""
    if source not in _generators:
        rank = runtime.rank() if runtime.is_initialized() else 0
        with untracked_init_scope():
            _generators[source] = tf.random.Generator.from_key_counter(seed, [0, rank], "philox")
    return _generators[source]
