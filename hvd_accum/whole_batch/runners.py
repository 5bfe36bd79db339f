"""Running the passes of a traced layer, with a fixed micro-batch size or with one that fits."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from ..compat.tapes import stop_recording
from ..compat.tensorflow import Nest
from ..compat.types import Gradient
from ..diagnostics.log import log_status
from ..ops.control_flow import control_dependencies, set_static_shape
from ..ops.ordering import run_ordered
from ..ops.python_op import call_py_function
from .gradients import Tensors
from .layer_trace import LayerTrace
from .loop import Rows, count_rows
from .passes import Selection, trace_backward, trace_forward

#: The size at which "auto" starts. Larger micro-batches are no faster. On a CPU, the kernel also
#: kills a process that exhausts the memory, so a trial cannot be relied on.
MAX_GPU_SIZE, MAX_CPU_SIZE = 1024, 32


class FixedSizeRunner:
    """Runs the passes with the size that the caller has passed."""

    def __init__(self, trace: LayerTrace, is_retried: bool = False) -> None:
        self.trace, self._forward = trace, trace_forward(trace, is_retried)
        self._get_backward = functools.cache(functools.partial(trace_backward, trace, is_retried))

    def run_forward(
        self, size: int | str, inputs: list[Rows], selection: Selection | None
    ) -> tuple[Tensors, tf.Tensor]:
        """Return the outputs, and the size that the backward pass for `selection` must use."""
        size_tensor = tf.constant(size, tf.int32)
        return self._forward(size_tensor, inputs), size_tensor

    def run_backward(
        self,
        size: tf.Tensor,
        inputs: list[Rows],
        selection: Selection,
        upstream: Tensors,
        forward_values: Tensors,
    ) -> list[Gradient | None]:
        """Return the gradients in `selection`."""
        backward = self._get_backward(selection)
        # Backward passes must not overlap: they assign the variables, and each holds activations.
        return run_ordered(lambda: backward(size, inputs, upstream, forward_values))


class AutoSizeRunner(FixedSizeRunner):
    """Runs each pass from Python, and halves the size when the device is out of memory.

    The failure stays inside one op, so the step continues and the other ranks notice nothing.
    """

    def __init__(self, trace: LayerTrace) -> None:
        super().__init__(trace, is_retried=True)
        self._size = MAX_GPU_SIZE if tf.config.list_logical_devices("GPU") else MAX_CPU_SIZE
        #: The largest number of input elements in a micro-batch whose trial has succeeded.
        self._tested_element_count = 0.0

    def run_forward(
        self, size: int | str, inputs: list[Rows], selection: Selection | None
    ) -> tuple[Tensors, tf.Tensor]:
        if selection:
            self._get_backward(selection)  # so that an error is raised while the step is traced

        def run_until_fits(inputs: list[Rows]) -> tuple[Tensors, tf.Tensor]:
            while True:
                with self._shrink_on_failure(min(self._size, int(count_rows(inputs[0])))):
                    if selection:
                        self._run_trial(inputs, selection)
                    return self._forward(size := tf.constant(self._size), inputs), size

        specs = self.trace.output_specs, tf.TensorSpec((), tf.int32)
        return self._call_in_python(run_until_fits, [inputs], specs)

    def run_backward(
        self,
        size: tf.Tensor,
        inputs: list[Rows],
        selection: Selection,
        upstream: Tensors,
        forward_values: Tensors,
    ) -> list[Gradient | None]:
        backward = self._get_backward(selection)
        has_state = any(variable.is_written for variable in self.trace.variables)

        def run_until_fits(forward_size: tf.Tensor, inputs: list[Rows], *arguments: Nest) -> Nest:
            size = int(forward_size)
            while True:
                with self._shrink_on_failure(min(size, int(count_rows(inputs[0])))):
                    return backward(tf.constant(size), inputs, *arguments)
                if has_state:
                    raise tf.errors.ResourceExhaustedError(
                        None,
                        None,
                        f"The backward pass of the layer {self.trace.name!r} ran out of memory. It "
                        "cannot split the micro-batches of the forward pass, because the layer has "
                        "random numbers or moving statistics. Pass "
                        f"micro_batch_size={self._size} to call_micro_batched.",
                    )
                size = self._size

        arguments = [size, inputs, upstream, forward_values]
        return self._call_in_python(run_until_fits, arguments, backward.structured_outputs)

    def _run_trial(self, inputs: list[Rows], selection: Selection) -> None:
        """Check that the backward pass will fit, before the forward pass fixes its size.

        The trial has twice the rows, and reserves two copies of the weights. That leaves memory
        for what the step allocates later, such as the optimizer's slots.
        """
        row_count = int(count_rows(inputs[0]))
        size = min(self._size, row_count)
        total_element_count = sum(int(tf.size(x, tf.int64)) for x in inputs)
        element_count = total_element_count * size / max(row_count, 1)
        if size <= 1 or element_count <= self._tested_element_count:
            return
        variables = self.trace.variables
        values = [variable.read_value() for variable in variables]
        reserve = [tf.stack([x, x]) for x, v in zip(values, variables) if v.is_trainable]
        indices = tf.range(2 * size) % row_count
        rows = [tf.gather(x, indices) for x in inputs]
        upstream = [
            tf.zeros([2 * size, *output.shape[1:]], output.dtype)
            for output in self._forward(tf.constant(1), [x[:1] for x in inputs])
            if output.dtype.is_floating
        ]
        self._assign_variables(values)
        self._get_backward(selection)(tf.constant(2 * size), rows, upstream, values)
        del reserve
        self._tested_element_count = element_count

    @contextlib.contextmanager
    def _shrink_on_failure(self, size: int) -> Iterator[None]:
        """Suppress an out-of-memory error at `size`, restore the variables, and lower the size."""
        values = [variable.read_value() for variable in self.trace.variables]
        try:
            yield
        except tf.errors.OpError as error:
            # An autotuner whose candidates all fail reports their errors under another code.
            is_exhausted = isinstance(error, tf.errors.ResourceExhaustedError)
            if not (is_exhausted or "RESOURCE_EXHAUSTED" in error.message):
                raise
            self._assign_variables(values)
            if size <= 1:
                raise tf.errors.ResourceExhaustedError(
                    None,
                    None,
                    f"The layer {self.trace.name!r} runs out of memory even with micro-batches of "
                    f"one example. Use a smaller model or global batch.\n{error.message}",
                ) from None
            self._size = min(self._size, 1 << (size - 1).bit_length() - 1)
            self._tested_element_count = 0
            log_status(
                f"The layer {self.trace.name!r} needs too much memory for {size} examples, and "
                f"continues with micro_batch_size={self._size}."
            )

    def _assign_variables(self, values: Tensors) -> None:
        for variable, value in zip(self.trace.variables, values):
            variable.assign_value(value)

    def _call_in_python(
        self, function: Callable[..., Nest], arguments: Sequence[Nest], like: Nest
    ) -> Nest:
        """Run `function(*arguments)` eagerly. `like` has the specs or tensors of its results."""
        if tf.executing_eagerly():
            return function(*arguments)
        if tf.config.threading.get_inter_op_parallelism_threads() == 1:
            raise ValueError(
                'micro_batch_size="auto" requires at least 2 inter-op threads; got 1. Raise '
                "TF_NUM_INTEROP_THREADS, or pass a number as micro_batch_size."
            )
        inputs, expected = _list_tensors(arguments), _list_tensors(like)
        specs = [tf.TensorSpec(x.shape, x.dtype) for x in expected]
        argument_specs = tf.nest.map_structure(tf.type_spec_from_value, arguments)
        dtypes = [tensor.dtype for tensor in inputs]

        def call_function(*tensors: tf.Tensor) -> Tensors:
            with stop_recording(), tf.device(None):
                values = _pack_tensors(argument_specs, list(map(tf.cast, tensors, dtypes)))
                try:
                    return list(map(_widen_tensor, _list_tensors(function(*values))))
                except tf.errors.ResourceExhaustedError as error:
                    raise MemoryError(error.message) from None  # the op converts this type back

        def create_op() -> Tensors:
            has_strings = tf.string in [tensor.dtype for tensor in (*inputs, *specs)]
            with control_dependencies(self._create_variable_barrier()):
                results = call_py_function(
                    call_function,
                    list(map(_widen_tensor, inputs)),
                    [_widen_dtype(spec.dtype) for spec in specs],
                    "/CPU:0" if has_strings else "",
                    catches_mismatch=False,
                )
            with control_dependencies(results):
                self._create_variable_barrier()
            return results

        results = zip(run_ordered(create_op), specs)
        return _pack_tensors(
            like, [tf.cast(set_static_shape(x, spec.shape), spec.dtype) for x, spec in results]
        )

    def _create_variable_barrier(self) -> Tensors:
        """Return ops that `tf.function` orders like writes to the variables.

        It cannot see which variables a Python op uses.
        """
        return [tf.raw_ops.VarIsInitializedOp(resource=v.handle) for v in self.trace.variables]


def _list_tensors(nest: Nest) -> Tensors:
    return [x for x in tf.nest.flatten(nest, expand_composites=True) if x is not None]


def _pack_tensors(like: Nest, tensors: Tensors) -> Nest:
    """Invert `_list_tensors`."""
    remaining = iter(tensors)
    leaves = tf.nest.flatten(like, expand_composites=True)
    leaves = [None if leaf is None else next(remaining) for leaf in leaves]
    return tf.nest.pack_sequence_as(like, leaves, expand_composites=True)


def _widen_dtype(dtype: tf.DType) -> tf.DType:
    """Avoid int32, which TensorFlow keeps in host memory even for an op on a GPU."""
    return tf.int64 if dtype == tf.int32 else dtype


def _widen_tensor(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, _widen_dtype(tensor.dtype))
