"""Lossy gradient formats for communication. XLA compiles the kernels for the gradient's device."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import tensorflow as tf

_compile_kernel = tf.function(jit_compile=True, autograph=False, reduce_retracing=True)


@dataclass(frozen=True)
class Codec:
    """A compression format. Users get one from `Compression`.

    A quantizing codec sends each block of values as one scale and low-precision multiples of that
    scale, so no value overflows. Pickles store this class's path and field names.
    """

    name: str
    #: The dtype of the multiples, or None if the codec does not quantize.
    narrow: tf.DType | None = None
    #: The matrix rank for low-rank compression, which the optimizer's reducer implements; else 0.
    rank: int = 0

    def compress(self, tensor: tf.Tensor) -> tuple[tf.Tensor, tf.DType | None]:
        """Cast a float `tensor` to this codec's dtype, as Horovod's compressors do.

        Returns the result, and the `ctx` argument for `decompress`.
        """
        if self.narrow == tf.int8 or self.rank:
            raise ValueError(
                f"compress() supports only none, fp16 and bf16; got {self.name}. Pass the codec "
                "as the compression argument instead."
            )
        if self.narrow is None or not tensor.dtype.is_floating:
            return tensor, None
        return tf.cast(tensor, self.narrow), tensor.dtype

    def decompress(self, tensor: tf.Tensor, ctx: tf.DType | None) -> tf.Tensor:
        """Cast `tensor` back to its original dtype, given the `ctx` that `compress` returned."""
        return tensor if ctx is None else tf.cast(tensor, ctx)


#: A codec, or one of Horovod's compressor classes.
CompressionLike: TypeAlias = Codec | type


class Compression:
    """The values of the `compression` option: `none`, `fp16`, `bf16`, `int8` and `low_rank(rank)`.

    All except `none` are lossy. `fp16`, `bf16` and `int8` quantize each block of values with its
    own scale, so large gradients do not overflow.

    Example:
        ```python
        optimizer = hvd.DistributedOptimizer(
            keras.optimizers.SGD(), aggregation_frequency=4, compression=hvd.Compression.fp16
        )
        ```
    """

    none = Codec("none")
    fp16 = Codec("fp16", tf.float16)
    bf16 = Codec("bf16", tf.bfloat16)
    int8 = Codec("int8", tf.int8)

    @staticmethod
    def low_rank(rank: int = 4) -> Codec:
        """Return the PowerSGD codec, which sends each large gradient as two low-rank factors.

        Args:
            rank: The number of columns of each factor, at least 1. A higher rank sends more bytes
                and has a smaller error.

        Returns:
            A value for the `compression` option of `DistributedOptimizer`. Collectives reject it.

        Example:
            ```python
            codec = hvd.Compression.low_rank(2)
            optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(), 4, compression=codec)
            ```
        """
        if isinstance(rank, bool) or not isinstance(rank, int | np.integer) or rank < 1:
            raise ValueError(f"low_rank requires an int rank of at least 1; got rank={rank!r}.")
        return Codec(f"low_rank({rank})", rank=int(rank))


_HOROVOD_CLASSES = {"NoneCompressor": Compression.none, "FP16Compressor": Compression.fp16}


def resolve_codec(compression: CompressionLike, for_optimizer: bool = False) -> Codec:
    """Validate `compression`, and return its codec. Low rank requires `for_optimizer`."""
    codec = _HOROVOD_CLASSES.get(getattr(compression, "__name__", ""), compression)
    if not isinstance(codec, Codec):
        raise ValueError(
            "compression must be Compression.none, .fp16, .bf16, .int8 or .low_rank(rank); got "
            f"{compression!r}."
        )
    if codec.rank and not for_optimizer:
        raise ValueError(
            f"compression={codec.name} adds its residual to the next window, so only "
            "DistributedOptimizer accepts it. Use Compression.fp16, .bf16 or .int8 here."
        )
    return codec


@_compile_kernel
def encode_blocks(
    blocks: tf.Tensor, factor: tf.Tensor, residual: tf.Tensor, wire_dtype: tf.DType
) -> tuple[tf.Tensor, tf.Tensor]:
    """Quantize `factor * blocks + residual`. Return a scale per row, and `wire_dtype` multiples."""
    values, finfo = factor * blocks + residual, np.finfo(blocks.dtype.as_numpy_dtype)
    magnitudes = tf.where(tf.math.is_nan(values), finfo.dtype.type(np.inf), tf.abs(values))
    max_multiple, mantissa_bits = (127.0, 7) if wire_dtype.is_integer else (2.0**15, 0)
    scales = tf.maximum(tf.reduce_max(magnitudes, 1, keepdims=True) / max_multiple, finfo.tiny)
    # Round each scale up to `mantissa_bits` bits. Its products are then exact, and therefore
    # bitwise identical on any hardware.
    integer_dtype = tf.as_dtype(f"int{finfo.bits}")
    low_bits_mask = (1 << (finfo.nmant - mantissa_bits)) - 1
    scale_bits = tf.bitcast(scales, integer_dtype) + low_bits_mask
    scales = tf.bitcast(tf.bitwise.bitwise_and(scale_bits, ~low_bits_mask), blocks.dtype)
    multiples = values * (1 / scales)
    return scales, tf.cast(tf.round(multiples) if wire_dtype.is_integer else multiples, wire_dtype)


@_compile_kernel
def compute_residual(
    blocks: tf.Tensor,
    factor: tf.Tensor,
    residual: tf.Tensor,
    scales: tf.Tensor,
    multiples: tf.Tensor,
) -> tf.Tensor:
    """Return the quantization error of the `scales` and `multiples` from `encode_blocks`.

    This is a separate kernel because, within one kernel, XLA may remove a cast and its inverse.
    """
    return factor * blocks + residual - scales * tf.cast(multiples, scales.dtype)


@_compile_kernel
def decode_blocks(scales: tf.Tensor, multiples: tf.Tensor, message_count: int) -> tf.Tensor:
    """Dequantize `message_count` messages that are concatenated on axis 0, and return their sum."""
    return tf.add_n(tf.split(scales * tf.cast(multiples, scales.dtype), message_count))
