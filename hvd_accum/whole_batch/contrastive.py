"""`hvd.losses.compute_contrastive_loss`, the InfoNCE loss of van den Oord et al. (2018)."""

from __future__ import annotations

import functools

import tensorflow as tf

from ..compat.tapes import stop_recording
from ..compat.tensorflow import skip_autograph
from ..compat.types import ProcessSetLike, Scalar
from ..ops.buckets import get_wide_dtype
from ..ops.partial_xla import should_compile_part
from .gather import allgather_batch
from .gradients import Tensors, attach_gradient
from .loop import count_rows, get_rows_spec, map_micro_batches

_NAME = "hvd.losses.compute_contrastive_loss"
#: The limits on the block of logits that is computed at a time.
BLOCK_ROW_COUNT, BLOCK_ELEMENT_COUNT = 256, 2**24


@skip_autograph
def compute_contrastive_loss(
    queries: tf.Tensor,
    keys: tf.Tensor,
    temperature: Scalar,
    symmetric: bool = True,
    *,
    process_set: ProcessSetLike | None = None,
) -> tf.Tensor:
    """Return the InfoNCE loss over the rows of all ranks. Collective.

    Each query must select the key of its own row among the keys of all ranks. The logits are dot
    products divided by `temperature`. Each rank computes those of its own rows, in blocks, so that
    no rank holds a batch-by-batch matrix.

    Args:
        queries: This rank's embeddings, of shape `(rows, width)`. Normalize them, and the keys, for
            cosine similarity.
        keys: The matching embeddings, of the same shape.
        temperature: A positive scalar, which may be a variable or depend on one.
        symmetric: Whether to average with the loss in which each key must select its query.
        process_set: The ranks that take part, as for `allgather_batch`.

    Returns:
        The mean cross-entropy over all ranks' rows, which is equal on all ranks. It is float32,
        or float64 for float64 embeddings.

    Example:
        ```python
        queries = tf.math.l2_normalize(x[hvd.rank() :: hvd.size()], axis=1)
        loss = hvd.losses.compute_contrastive_loss(queries, queries + 0.1, temperature=0.05)
        ```
    """
    queries, keys = tf.convert_to_tensor(queries), tf.convert_to_tensor(keys)
    are_matrices = queries.shape.rank == keys.shape.rank == 2
    if not (are_matrices and queries.shape.is_compatible_with(keys.shape)):
        raise ValueError(
            "queries and keys must have the same shape (rows, width); got "
            f"{queries.shape} and {keys.shape}."
        )
    if not (queries.dtype.is_floating and keys.dtype.is_floating):
        raise TypeError(
            f"queries and keys must be floats; got {queries.dtype.name} and {keys.dtype.name}."
        )
    if isinstance(temperature, int | float) and not temperature > 0:
        raise ValueError(f"temperature must be positive; got {temperature}.")
    dtype = get_wide_dtype(queries.dtype)
    temperature = tf.cast(tf.convert_to_tensor(temperature, dtype_hint=dtype), dtype)
    if temperature.shape.num_elements() not in (1, None):
        raise ValueError(f"temperature must be a scalar; got shape {temperature.shape}.")
    scale = 1 / tf.reshape(temperature, ())
    gather_rows = functools.partial(allgather_batch, process_set=process_set)

    def compute_row_losses(anchors: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        anchors, candidates = tf.cast(anchors, dtype) * scale, tf.cast(gather_rows(targets), dtype)
        positive_logits = tf.reduce_sum(anchors * tf.cast(targets, dtype), 1)
        return _compute_log_sums(anchors, candidates) - positive_logits

    losses = compute_row_losses(queries, keys)
    if symmetric:
        losses = (losses + compute_row_losses(keys, queries)) / 2
    return tf.reduce_mean(gather_rows(losses))


def _compute_log_sums(anchors: tf.Tensor, candidates: tf.Tensor) -> tf.Tensor:
    """Return the log-sum-exp of each row of `anchors @ candidates.T`, without storing that."""
    forward, backward = _trace_passes(
        get_rows_spec(anchors), should_compile_part(_NAME, is_layer=False), BLOCK_ELEMENT_COUNT
    )
    with stop_recording():
        log_sums = forward(anchors, candidates)
    return attach_gradient(
        _NAME,
        [log_sums],
        [anchors, candidates],
        lambda upstream: backward(anchors, candidates, log_sums, upstream[0]),
    )[0]


@functools.cache
def _trace_passes(
    spec: tf.TensorSpec, jit_compile: bool, block_element_count: int
) -> tuple[tf.types.experimental.PolymorphicFunction, tf.types.experimental.PolymorphicFunction]:
    """Return the forward and the backward function of `_compute_log_sums`."""
    vector_spec = tf.TensorSpec([None], spec.dtype)
    compile_block = tf.function(autograph=False, jit_compile=jit_compile or None)

    def get_block_size(candidates: tf.Tensor) -> tf.Tensor:
        row_count = block_element_count // tf.maximum(count_rows(candidates), 1)
        return tf.maximum(tf.minimum(row_count, BLOCK_ROW_COUNT), 1)

    @compile_block
    def compute_block_log_sums(anchors: tf.Tensor, candidates: tf.Tensor) -> tf.Tensor:
        return tf.reduce_logsumexp(tf.matmul(anchors, candidates, transpose_b=True), 1)

    @compile_block
    def add_block_gradients(
        rows: Tensors, candidates: tf.Tensor, candidate_gradient: tf.Tensor
    ) -> tuple[Tensors, Tensors]:
        anchors, log_sums, upstream = rows[0], rows[1][:, None], rows[2][:, None]
        probabilities = tf.exp(tf.matmul(anchors, candidates, transpose_b=True) - log_sums)
        candidate_gradient += tf.matmul(probabilities, upstream * anchors, transpose_a=True)
        return [upstream * tf.matmul(probabilities, candidates)], [candidate_gradient]

    @tf.function(input_signature=[spec, spec], autograph=False)
    def run_forward(anchors: tf.Tensor, candidates: tf.Tensor) -> tf.Tensor:
        (log_sums,), _ = map_micro_batches(
            lambda rows, state: ([compute_block_log_sums(rows[0], candidates)], state),
            [anchors],
            get_block_size(candidates),
            [vector_spec],
        )
        return log_sums

    @tf.function(input_signature=[spec, spec, vector_spec, vector_spec], autograph=False)
    def run_backward(
        anchors: tf.Tensor, candidates: tf.Tensor, log_sums: tf.Tensor, upstream: tf.Tensor
    ) -> Tensors:
        anchor_gradients, candidate_gradients = map_micro_batches(
            lambda rows, state: add_block_gradients(rows, candidates, state[0]),
            [anchors, log_sums, upstream],
            get_block_size(candidates),
            [spec],
            [tf.zeros_like(candidates)],
        )
        return [*anchor_gradients, *candidate_gradients]

    return run_forward, run_backward
