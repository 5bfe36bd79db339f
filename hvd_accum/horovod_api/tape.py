"""A gradient tape whose gradients are reduced over ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from .. import runtime
from ..compat.tensorflow import get_tf_variable, skip_autograph
from ..compat.types import Gradient, Layer, ProcessSetLike, Variable
from ..core.inputs import mark_reduced
from ..core.options import Options, parse_options
from ..ops.allreduce import ReduceOp
from ..ops.collectives import get_ranks, require_registered
from ..ops.compression import Codec, Compression, resolve_codec
from ..ops.gathered_rows import pop_row_count
from .optimizer import get_trainable_weights
from .process_sets import get_group_size, global_process_set
from .reductions import Average, grouped_allreduce, scale_tensor

_Source: TypeAlias = "tf.Tensor | Variable"
_SourceGradientPairs: TypeAlias = "list[tuple[_Source, Gradient | None]]"


class _DistributedTape(tf.GradientTape):
    """A tape that shares the wrapped tape's state, so either can start or stop recording."""

    __slots__ = ("_local_keys", "_options", "_reduce_gradients", "_wrapped_tape")

    def __init__(
        self,
        tape: tf.GradientTape,
        options: Options,
        reduce_gradients: Callable[..., list[Gradient]],
    ) -> None:
        object.__setattr__(self, "__dict__", vars(tape))
        self._wrapped_tape = tape
        self._options = options
        self._reduce_gradients = reduce_gradients
        self._local_keys: set[Hashable] = set()

    def register_local_source(self, source: _Source) -> None:
        """Exclude the gradient of `source` from the reduction, so it stays local to this rank."""
        self._local_keys.add(_get_source_key(source))

    def _is_local_source(self, source: _Source) -> bool:
        return bool(self._local_keys) and _get_source_key(source) in self._local_keys

    @skip_autograph
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Return the gradients of `target` with respect to `sources`, reduced over the ranks.

        `use_generic_names` is ignored, since the ranks match gradients by position. Collective.
        """
        nested_gradients = self._wrapped_tape.gradient(target, sources, output_gradients, **kwargs)
        gradients, options = tf.nest.flatten(nested_gradients), self._options
        local_factor = (
            1 / get_group_size(options.process_set) if options.scale_local_gradients else 1
        )
        global_gradients, flat_sources = {}, tf.nest.flatten(sources)
        if pop_row_count([s for s in flat_sources if hasattr(s, "assign")]) is not None:
            raise ValueError(
                "DistributedGradientTape weights all ranks equally, but hvd.allgather_batch "
                "requires their row counts. Use a plain tape and hvd.DistributedOptimizer."
            )
        for index, (source, gradient) in enumerate(zip(flat_sources, gradients)):
            if gradient is None:
                continue
            if self._is_local_source(source):
                gradients[index] = scale_tensor(gradient, local_factor)
            else:
                gradient = tf.convert_to_tensor(gradient) if options.sparse_as_dense else gradient
                gradients[index] = global_gradients[index] = gradient
        engine = runtime.get_engine()
        if engine.size > 1 and engine.rank in get_ranks(options.process_set):
            # The name lists the absent gradients, so ranks that lack different ones raise an
            # error instead of summing unrelated gradients.
            absent_indices = [
                index for index in range(len(gradients)) if index not in global_gradients
            ]
            name = f"a tape's gradients, without those of sources {absent_indices}"
            for index, reduced in zip(
                global_gradients, self._reduce_gradients(global_gradients.values(), name=name)
            ):
                gradients[index] = reduced
                if not isinstance(source := flat_sources[index], tf.Tensor):
                    mark_reduced(source, reduced, get_ranks(options.process_set))
        return tf.nest.pack_sequence_as(nested_gradients, gradients)

    @skip_autograph
    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[_SourceGradientPairs, _SourceGradientPairs]:
        """Return the (source, gradient) pairs of the local sources, and those of the others."""
        gradients = self.gradient(target, sources, output_gradients)
        pairs = list(zip(tf.nest.flatten(sources), tf.nest.flatten(gradients)))
        local_pairs = [pair for pair in pairs if self._is_local_source(pair[0])]
        return local_pairs, [pair for pair in pairs if not self._is_local_source(pair[0])]

    # Jacobians are not reduced, as they depend on this rank's examples. The inherited methods would
    # call `gradient` for each row.
    def jacobian(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapped_tape.jacobian(*args, **kwargs)

    def batch_jacobian(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapped_tape.batch_jacobian(*args, **kwargs)


def _get_source_key(source: _Source) -> Hashable:
    return (source if isinstance(source, tf.Tensor) else get_tf_variable(source)).ref()


@skip_autograph
def DistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Codec = Compression.none,
    sparse_as_dense: bool = False,
    op: ReduceOp = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Variable]] | None = None,
    process_set: ProcessSetLike | None = global_process_set,
    scale_local_gradients: bool = True,
) -> _DistributedTape:
    """Wrap a tape so that each `gradient` call reduces the gradients over the ranks.

    To accumulate several micro-steps per reduction, use `DistributedOptimizer` instead.

    Args:
        gradtape: The `tf.GradientTape` to wrap.
        device_dense: The device for dense tensors. `"/cpu:0"` sends them through host memory, not
            NCCL.
        device_sparse: The device for `tf.IndexedSlices`.
        compression: The format in which values are sent: `Compression.none`, `.fp16`, `.bf16` or
            `.int8`.
        sparse_as_dense: Whether to convert sparse gradients to dense tensors.
        op: `Average` or `Sum`, over the ranks.
        gradient_predivide_factor: Validated only: gradients are summed in at least float32.
        num_groups: Validated only: gradients are always sent in buckets.
        groups: Validated only, like `num_groups`.
        process_set: The ranks that take part. By default, all ranks.
        scale_local_gradients: Whether to divide local gradients by the number of ranks.

    Returns:
        A tape that also has `register_local_source` and `get_local_and_global_gradients`.

    Example:
        ```python
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
        ```
    """
    if not isinstance(gradtape, tf.GradientTape) or hasattr(gradtape, "register_local_source"):
        raise ValueError(
            f"gradtape must be a tf.GradientTape that is not yet wrapped; got {gradtape!r}."
        )
    require_registered(process_set)
    resolve_codec(compression)
    options = parse_options(
        op=op,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        num_groups=num_groups,
        groups=groups,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    reduce_gradients = functools.partial(
        grouped_allreduce,
        device_dense=device_dense,
        device_sparse=device_sparse,
        compression=compression,
        op=op,
        process_set=process_set,
    )
    return _DistributedTape(gradtape, options, reduce_gradients)


@skip_autograph
def PartialDistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Codec = Compression.none,
    sparse_as_dense: bool = False,
    op: ReduceOp = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Variable]] | None = None,
    process_set: ProcessSetLike | None = global_process_set,
    local_layers: Layer | Sequence[Layer] | None = None,
    scale_local_gradients: bool = True,
) -> _DistributedTape:
    """Return a `DistributedGradientTape` that does not reduce the gradients of `local_layers`.

    Args:
        gradtape: The `tf.GradientTape` to wrap.
        device_dense: The device for dense tensors. `"/cpu:0"` sends them through host memory, not
            NCCL.
        device_sparse: The device for `tf.IndexedSlices`.
        compression: The format in which values are sent: `Compression.none`, `.fp16`, `.bf16` or
            `.int8`.
        sparse_as_dense: Whether to convert sparse gradients to dense tensors.
        op: `Average` or `Sum`, over the ranks.
        gradient_predivide_factor: Validated only: gradients are summed in at least float32.
        num_groups: Validated only: gradients are always sent in buckets.
        groups: Validated only, like `num_groups`.
        process_set: The ranks that take part. By default, all ranks.
        local_layers: A built layer, or a list of them, whose gradients are not reduced.
        scale_local_gradients: Whether to divide local gradients by the number of ranks.

    Returns:
        A tape on which the weights of `local_layers` are registered as local sources.

    Example:
        ```python
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        tape = hvd.PartialDistributedGradientTape(tape, local_layers=model.layers[-1])
        gradients = tape.gradient(loss, model.trainable_variables)
        ```
    """
    arguments = dict(locals())
    local_variables = get_trainable_weights(arguments.pop("local_layers"))
    tape = DistributedGradientTape(**arguments)
    for variable in local_variables:
        tape.register_local_source(variable)
    return tape
