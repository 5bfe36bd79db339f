"""Asynchronous sums over the ranks: of dense buckets, exact or quantized, and of sparse rows."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from ..distributed.buffers import make_consecutive_slices
from ..distributed.errors import RankMismatchError
from ..distributed.handshake import allgather_objects
from .buckets import Bucket, Spec
from .compression import Codec, compute_residual, decode_blocks, encode_blocks
from .store import GradientStore, Rows
from .transport import TensorFuture, TensorTransport


class BucketAllreduce:
    """One sum of `factor * inputs` over the ranks. All must start the same buckets, in order.

    `factor=None` requests an unscaled sum, and must then be None on all ranks. `residuals` holds
    the quantization error of the previous sum, which is added to the inputs (error feedback).
    `next_residuals` receives the quantization error of this sum.
    """

    def __init__(
        self,
        transport: TensorTransport,
        codec: Codec,
        factor: float | None,
        residuals: GradientStore | None = None,
    ) -> None:
        self._transport, self._factor = transport, factor
        self._residuals = residuals or GradientStore()
        self._wire_dtype = codec.narrow if transport.engine.size > 1 else None
        self._futures: list[tuple[Bucket, TensorFuture]] = []
        self.next_residuals = GradientStore()
        #: The size of this rank's inputs as they are sent, after compression.
        self.bytes_sent = 0
        #: For quantized sums: the transports within this host, and between the hosts' first ranks.
        self._intra_host: TensorTransport | None = None
        self._inter_host: TensorTransport | None = None
        if self._wire_dtype:
            intra_host_engine, inter_host_engine = transport.engine.get_hierarchy()
            if intra_host_engine:
                self._intra_host = TensorTransport(intra_host_engine, transport.through_host)
            if inter_host_engine and (not intra_host_engine or intra_host_engine.rank == 0):
                self._inter_host = TensorTransport(inter_host_engine, transport.through_host)

    def __len__(self) -> int:
        return len(self._futures)

    def start_bucket(self, bucket: Bucket, inputs: GradientStore, root: int | None = None) -> None:
        """Start the sum of `bucket`. With `root`, the result is defined only on that rank."""
        if self._wire_dtype and bucket.size:
            self._futures.append(self._start_quantized_sum(bucket, inputs, self._wire_dtype))
            return
        packed = inputs.get_bucket(bucket)
        future = self._transport.start_sum(packed, self._factor, inputs.is_writable(bucket), root)
        self._futures.append((bucket, future))
        self.bytes_sent += bucket.size * bucket.dtype.size

    def collect_sums(
        self, sparse_specs: Sequence[Spec] = (), inputs: GradientStore | None = None
    ) -> GradientStore:
        """Start the sums of the rows of `sparse_specs`, and return a store of all the sums.

        The store waits for a sum when that sum is read.
        """
        totals = GradientStore()
        while self._futures:  # a future references its buffers and `self`, so break the cycle
            totals.add_future(*self._futures.pop(0))
        if sparse_specs and inputs:
            try:
                self._start_sparse_sums(sparse_specs, inputs, totals)
            except RankMismatchError:
                totals.wait()
                raise
        return totals

    def _start_quantized_sum(
        self, bucket: Bucket, inputs: GradientStore, wire_dtype: tf.DType
    ) -> tuple[Bucket, TensorFuture]:
        """Sum exactly within each host, and in `wire_dtype` between the hosts' first ranks.

        Returns the padded bucket and its future.
        """
        bucket, block_size = _pad_to_blocks(bucket)
        blocks = tf.reshape(inputs.get_bucket(bucket), (-1, block_size))
        residual = tf.reshape(self._residuals.get_bucket(bucket), (-1, block_size))
        factor = tf.constant(self._factor, bucket.dtype)
        self.bytes_sent += bucket.size * wire_dtype.size + len(blocks) * bucket.dtype.size
        if self._intra_host:
            blocks = self._intra_host.start_sum(factor * blocks + residual, None)()
            factor, residual = tf.ones_like(factor), tf.zeros_like(residual)
        inter_host_future = None
        if self._inter_host:
            inter_host_future = _start_quantized_allreduce(
                self._inter_host, wire_dtype, blocks, factor, residual
            )

        def wait_for_sum() -> tf.Tensor:
            total = blocks
            if inter_host_future:
                total, next_residual = inter_host_future()
                self.next_residuals.add(bucket, tf.reshape(next_residual, bucket.shape))
            if self._intra_host:
                total = self._intra_host.start_broadcast(total, 0)()
            return tf.reshape(total, bucket.shape)

        return bucket, wait_for_sum

    def _start_sparse_sums(
        self, specs: Sequence[Spec], inputs: GradientStore, totals: GradientStore
    ) -> None:
        """Add a future to `totals` for each of `specs`. Only the indices are copied to the host."""
        engine = self._transport.engine
        local_rows = list(map(inputs.get_rows, specs))
        local_indices = [indices.numpy() for indices, _ in local_rows]
        gathered_indices = allgather_objects(engine, local_indices, "sparse rows")
        for spec, (_, rows), indices_by_rank in zip(specs, local_rows, zip(*gathered_indices)):
            for rank, indices in zip(engine.job_ranks, indices_by_rank):
                if indices.size and not 0 <= indices.min() <= indices.max() < spec.shape[0]:
                    raise RankMismatchError(
                        f"On rank {rank}, variable {spec.key} has a sparse gradient with an index "
                        f"outside [0, {spec.shape[0]}); got indices from {indices.min()} to "
                        f"{indices.max()}. Check the IDs that are looked up in that variable."
                    )
            totals.add_row_future(spec.key, self._start_row_sum(indices_by_rank, rows))

    def _start_row_sum(
        self, indices_by_rank: Sequence[np.ndarray], rows: tf.Tensor
    ) -> Callable[[], Rows]:
        """Start the sum of one variable's `rows`. No array in `indices_by_rank` has duplicates."""
        transport = self._transport
        local_indices = indices_by_rank[transport.engine.rank]
        row_counts = list(map(len, indices_by_rank))
        all_indices = np.concatenate(indices_by_rank)
        source_ranks = np.repeat(np.arange(len(row_counts)), row_counts)
        order = np.argsort(all_indices * len(row_counts) + source_ranks)
        is_first = np.diff(all_indices[order], prepend=-1) > 0
        unique_indices = all_indices[order][is_first]
        if all_indices.size > 2 * unique_indices.size:  # with this overlap, a dense sum sends less
            segment_ids = np.searchsorted(unique_indices, local_indices)
            rows = tf.math.unsorted_segment_sum(rows, segment_ids, unique_indices.size)
            wait_for_sum = transport.start_sum(rows, self._factor)
        else:
            # The `*` operator takes twice as long to dispatch as the raw op.
            scaled = rows if self._factor is None else tf.raw_ops.Mul(x=rows, y=self._factor)
            wait_for_rows = transport.start_allgather(scaled, row_counts)

            def wait_for_sum() -> tf.Tensor:
                # This kernel adds in a fixed order, on a GPU too, so all ranks get identical bits.
                return tf.raw_ops.SparseSegmentSum(
                    data=wait_for_rows(), indices=order, segment_ids=is_first.cumsum() - 1
                )

        self.bytes_sent += local_indices.nbytes + rows.shape.num_elements() * rows.dtype.size
        return lambda: (tf.constant(unique_indices), wait_for_sum())


@functools.lru_cache(maxsize=1024)
def _pad_to_blocks(bucket: Bucket) -> tuple[Bucket, int]:
    """Return `bucket` with each tensor padded to a multiple of the block size, and that size.

    No block, and so no scale, is then shared between tensors. The padding adds about 2%.
    """
    block_size = 1 << min(max((bucket.size // len(bucket.specs)).bit_length() - 6, 4), 10)
    padded_specs = []
    for spec in bucket.specs:
        padding = Spec(f"after {spec.key}", (-spec.size % block_size,), spec.dtype)
        padded_specs += [spec, padding] if padding.size else [spec]
    return Bucket(padded_specs), block_size


def _start_quantized_allreduce(
    transport: TensorTransport,
    wire_dtype: tf.DType,
    blocks: tf.Tensor,
    factor: tf.Tensor,
    residual: tf.Tensor,
) -> Callable[[], tuple[tf.Tensor, tf.Tensor]]:
    """Start an allreduce of `factor * blocks + residual` that is sent as `wire_dtype`.

    Returns a function that waits, and returns the sum and this rank's quantization error.
    """
    size, rank, block_count = transport.engine.size, transport.engine.rank, len(blocks)
    # Two ranks exchange all their blocks, which quantizes once. With more ranks, each sums one
    # chunk, and the chunks are quantized again and gathered.
    lengths = [block_count] * 2 if size == 2 else [(block_count + r) // size for r in range(size)]
    chunks = make_consecutive_slices(lengths)
    message = encode_blocks(blocks, factor, residual, wire_dtype)
    futures = [
        transport.start_allgather(part, lengths)
        if size == 2
        else transport.start_alltoall(part, chunks, [lengths[rank]] * size)
        for part in message
    ]
    next_residual = compute_residual(blocks, factor, residual, *message)

    def wait_for_sum() -> tuple[tf.Tensor, tf.Tensor]:
        total = decode_blocks(*(wait() for wait in futures), size)
        if size == 2:
            return total, next_residual
        chunk_inputs = total, tf.ones((), total.dtype), tf.zeros((), total.dtype)
        chunk_message = encode_blocks(*chunk_inputs, wire_dtype)
        chunk_futures = [transport.start_allgather(part, lengths) for part in chunk_message]
        paddings = [[sum(lengths[:rank]), sum(lengths[rank + 1 :])], [0, 0]]
        chunk_residual = tf.pad(compute_residual(*chunk_inputs, *chunk_message), paddings)
        total_residual = next_residual + chunk_residual
        return decode_blocks(*(wait() for wait in chunk_futures), 1), total_residual

    return wait_for_sum
