"""The assignment of gradients to buffers. The first gradients fix it; later ones only extend it."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from ..compat.tensorflow import is_under_xla
from ..compat.types import Gradient
from ..ops.buckets import Bucket
from .buffers import DenseGradientBuffer, GradientBuffer, SparseGradientBuffer
from .parameter import Parameter, ParameterRegistry, plan_parameter_buckets

#: The gradients of one micro-step: one mapping per tower, which is a device that computed
#: gradients.
Towers = Sequence[Mapping[Parameter, Gradient]]


class BufferRegistry:
    """The buffers of one accumulator, which are created on demand."""

    def __init__(self, parameters: ParameterRegistry) -> None:
        self._parameters = parameters
        self._buffers: list[GradientBuffer] = []
        #: The buffers, keyed by (parameter, tower index, is_sparse).
        self._buffer_index: dict[tuple[Parameter, int, bool], Any] = {}
        #: Whether the buckets are few and large, which is faster only if XLA packs them.
        self.has_large_buckets = False

    def __iter__(self) -> Iterator[GradientBuffer]:
        return iter(self._buffers)

    def __len__(self) -> int:
        return len(self._buffers)

    def pack_gradients(self, towers: Towers) -> dict[GradientBuffer, Gradient]:
        """Return the packed gradient for each buffer, in the order of the backward pass."""
        packed: dict[GradientBuffer, Gradient] = {}
        for tower_index, gradients in enumerate(towers):
            dense = {p: g for p, g in gradients.items() if not isinstance(g, tf.IndexedSlices)}
            for parameter, rows in gradients.items():
                if parameter not in dense:
                    packed[self._get_sparse_buffer(parameter, tower_index, rows.device)] = rows
            self._create_dense_buffers(
                tower_index,
                {
                    p: g.device
                    for p, g in dense.items()
                    if (p, tower_index, False) not in self._buffer_index
                },
            )
            for buffer in {self._buffer_index[p, tower_index, False] for p in dense}:
                with tf.device(buffer.device or None):
                    packed[buffer] = buffer.bucket.pack(list(map(dense.get, buffer.parameters)))
        order = sorted(packed, key=lambda b: (isinstance(b, SparseGradientBuffer), b.counter_index))
        return {buffer: packed[buffer] for buffer in order}

    def plan_buckets(self, members: Iterable[Parameter]) -> list[tuple[Bucket, list[Parameter]]]:
        """Return the buckets for `members`, each with its parameters."""
        included = set(members)
        by_spec = {p.spec: p for p in self._parameters.assign_keys() if p in included}
        return [
            (bucket, [by_spec[spec] for spec in bucket.specs])
            for bucket in plan_parameter_buckets(by_spec.values(), self.has_large_buckets)
        ]

    def _create_dense_buffers(self, tower_index: int, devices: Mapping[Parameter, str]) -> None:
        new_by_device = collections.defaultdict(list)
        for parameter, device in devices.items():
            if (parameter, tower_index, False) not in self._buffer_index:
                has_device = device and not is_under_xla()  # XLA ignores the devices of its ops
                new_by_device[device if has_device else parameter.storage.device].append(parameter)
        for device, new_parameters in new_by_device.items():
            for bucket, members in self.plan_buckets(new_parameters):
                counter_index = self._parameters.allocate_counters(1)
                self._buffers.append(DenseGradientBuffer(bucket, members, device, counter_index))
                self._buffer_index |= {(p, tower_index, False): self._buffers[-1] for p in members}

    def _get_sparse_buffer(
        self, parameter: Parameter, tower_index: int, device: str
    ) -> GradientBuffer:
        if (parameter, tower_index, True) not in self._buffer_index:
            self._parameters.assign_keys()
            device = device or parameter.storage.device
            index = self._parameters.allocate_counters(1)
            self._buffers.append(SparseGradientBuffer(parameter, device, index))
            self._buffer_index[parameter, tower_index, True] = self._buffers[-1]
        return self._buffer_index[parameter, tower_index, True]

    def create_all_buffers(self) -> list[GradientBuffer]:
        """Create every buffer that a parameter may need later, and return all buffers.

        A traced graph cannot read buffers that are created after it.
        """
        for parameter in self._parameters:
            if parameter.is_sparse is not False:
                self._create_dense_buffers(0, {parameter: ""})
            if parameter.is_sparse is None and parameter.shape:
                self._get_sparse_buffer(parameter, 0, "")
        self._create_dense_buffers(0, dict.fromkeys(self._parameters, ""))
        return list(self._buffers)

    def has_one_buffer_per_parameter(self) -> bool:
        """Return whether no parameter has several buffers. Sparse parameters are ignored."""
        parameters = [
            parameter for parameter, _, _ in self._buffer_index if not parameter.is_sparse
        ]
        return len(parameters) == len(set(parameters))
