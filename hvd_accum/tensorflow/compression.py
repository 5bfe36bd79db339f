"""The replacement for `horovod.tensorflow.compression`."""

from ..ops.compression import Compression

__all__ = ["Compression"]
