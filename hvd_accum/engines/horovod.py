"""Real Horovod as the transport, for its Gloo mode and its NCCL build."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

from ..compat.tensorflow import eager_mode
from ..distributed.buffers import Buffer
from ..distributed.engine import Engine, WaitFunction, skip_wait


class HorovodEngine(Engine):
    """An engine on Horovod's ops. Horovod itself reports stalled and exited ranks."""

    name = "horovod"

    def __init__(
        self, horovod: ModuleType, process_set: Any, hosts: Sequence[bytes] | None = None
    ) -> None:
        self._horovod = horovod
        self._process_set = process_set
        self._hosts = hosts or self.allgather_bytes(socket.gethostname().encode(), "start-up")
        super().__init__(process_set.rank(), self._hosts)
        if horovod.nccl_built() and tf.config.list_physical_devices("GPU"):
            self.device_type = "GPU"

    @classmethod
    def start(cls) -> HorovodEngine:
        try:
            import horovod.tensorflow as horovod
        except ImportError as error:
            raise RuntimeError(
                "HVD_ACCUM_ENGINE=horovod needs a working Horovod, which builds only up to "
                "TensorFlow 2.15. Unset the variable to use MPI."
            ) from error
        if not horovod.is_initialized():
            horovod.init()
        return cls(horovod, horovod.global_process_set)

    def _call_collective(
        self, collective: str, values: tf.Tensor | np.ndarray, **arguments: Any
    ) -> Any:
        with eager_mode(), tf.device(values.device if isinstance(values, tf.Tensor) else "/CPU:0"):
            return getattr(self._horovod, collective)(
                tf.convert_to_tensor(values),
                name=f"hvd_accum_{collective}",
                ignore_name_scope=True,
                process_set=self._process_set,
                **arguments,
            )

    def allgather_bytes(self, message: bytes, purpose: str) -> list[bytes]:
        framed = np.frombuffer(len(message).to_bytes(8, "little") + message, np.uint8)
        stream, start, messages = (
            self._call_collective("allgather", framed).numpy().tobytes(),
            0,
            [],
        )
        while start < len(stream):
            end = start + 8 + int.from_bytes(stream[start : start + 8], "little")
            messages.append(stream[start + 8 : end])
            start = end
        return messages

    def start_sum(self, source: Buffer, target: Buffer, factor: float | None) -> WaitFunction:
        # Horovod's own prescale_factor must be the same on all ranks.
        terms = source.tensor if factor is None else source.tensor * factor
        target.tensor = self._call_collective("allreduce", terms, op=self._horovod.Sum)
        return skip_wait

    def start_broadcast(self, buffer: Buffer, root: int) -> WaitFunction:
        if not _is_supported_tensor(buffer):
            return super().start_broadcast(buffer, root)
        buffer.tensor = self._call_collective(
            "broadcast", buffer.tensor, root_rank=self.job_ranks[root]
        )
        return skip_wait

    def start_alltoall(
        self, source: Buffer, sends: Sequence[slice], target: Buffer, counts: Sequence[int]
    ) -> WaitFunction:
        if not _is_supported_tensor(target):
            return super().start_alltoall(source, sends, target, counts)
        flat = tf.reshape(source.tensor, [-1])
        padding = tf.zeros(1, flat.dtype)  # Horovod mishandles empty tensors
        sent = tf.concat([segment for part in sends for segment in (flat[part], padding)], 0)
        received, _ = self._call_collective(
            "alltoall", sent, splits=[s.stop - s.start + 1 for s in sends]
        )
        parts = tf.split(received, [size for count in counts for size in (count, 1)])
        target.tensor = tf.reshape(tf.concat(parts[::2], 0), target.tensor.shape)
        return skip_wait

    def create_subgroup(self, ranks: Sequence[int], process_set: object) -> Engine:
        if not isinstance(process_set, self._horovod.ProcessSet):
            raise TypeError(
                "Under the horovod engine, process_set must be a horovod.tensorflow.ProcessSet; "
                f"got {process_set!r}. Create it with Horovod's add_process_set."
            )
        group = HorovodEngine(self._horovod, process_set, [self._hosts[rank] for rank in ranks])
        group.job_ranks = list(ranks)
        return group


def _is_supported_tensor(buffer: Buffer) -> bool:
    """Return whether `buffer` holds a tensor of a dtype that Horovod's ops support."""
    dtypes = (tf.float16, tf.float32, tf.float64, tf.int8, tf.int32, tf.int64, tf.uint8)
    return hasattr(buffer, "tensor") and buffer.tensor.dtype in dtypes
