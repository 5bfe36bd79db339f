"""The sharded update: each rank stores the slots of some variables, updates and broadcasts those.

The wrapped optimizer is built for this rank's variables, and for a one-element *proxy variable*,
whose gradient is the norm of all other ranks' gradients. The optimizer therefore computes the true
global norm, detects any overflow, and increments its counter even if this rank owns no variable.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from ..compat.optimizers import GradientPairs, OptimizerAdapter
from ..compat.partial_slots import (
    depends_on_variable_count,
    get_moving_averages,
    is_exempt_from_sharding,
)
from ..compat.tensorflow import get_tf_variable, is_session_program, untracked_init_scope
from ..compat.types import Scalar, Variable
from ..core.options import Options
from ..core.parameter import Parameter, ParameterRegistry
from ..core.types import OpNest
from ..core.updater import Arguments, ParameterUpdater
from ..distributed.engine import Engine
from ..distributed.handshake import perform_handshake
from ..ops.buckets import Bucket, Spec, plan_buckets
from ..ops.collectives import run_collective
from ..ops.control_flow import assign_variable, cond, control_dependencies, set_static_shape
from ..ops.transport import TensorTransport
from ..ops.variable_keys import mark_rank_local

#: Received weights need memory in addition to the old ones, so each rank broadcasts about this many
#: bytes at a time.
_BROADCAST_CHUNK_BYTES = 32 << 20
#: The proxy variable's initial value; see `_detect_copied_slots`. It can be any value that is
#: exact in every float dtype, including bfloat16, and is not a usual initial value of a slot.
_SLOT_PROBE_VALUE = 13 / 16


def _validate_optimizer(adapter: OptimizerAdapter) -> None:
    if is_session_program():
        raise ValueError(
            "shard_update is not supported in a Session, because a Saver needs all slots on one "
            "rank. Omit shard_update, or use eager execution or tf.function."
        )
    if hasattr(adapter.inner_optimizer, "optimizers"):
        raise ValueError(
            "shard_update does not support a MultiOptimizer. Wrap each of its optimizers instead."
        )
    if depends_on_variable_count(adapter):
        raise ValueError(
            "shard_update would change Keras 2's Nadam, whose momentum schedule depends on the "
            "number of variables. Use optimizers.legacy.Nadam."
        )
    if adapter.is_built():
        raise ValueError(
            "shard_update needs an optimizer that has no slots yet. Wrap it before it is built, "
            "or open a saved model with hvd.load_model(path, K, shard_update=True)."
        )


def _detect_copied_slots(proxy_slots: Sequence[tf.Variable]) -> list[bool]:
    """Return, for each kind of slot, whether the optimizer initializes it from its variable.

    Keras 2's moving averages are an example, and a custom optimizer may have others. No API reports
    a slot's initializer, and comparing a slot with a model variable is ambiguous: a zero bias
    equals its zero momentum. The proxy variable is used as a probe instead. It starts at
    `_SLOT_PROBE_VALUE`, so those of `proxy_slots` that have this value were copied from it.
    """
    with untracked_init_scope():
        return [bool(np.all(slot.numpy() == _SLOT_PROBE_VALUE)) for slot in proxy_slots]


class ShardedUpdater(ParameterUpdater):
    """An updater that assigns each variable, with its slots, to one owner rank."""

    def __init__(
        self, adapter: OptimizerAdapter, options: Options, parameters: ParameterRegistry
    ) -> None:
        _validate_optimizer(adapter)
        super().__init__(adapter, options, parameters)
        self._assigned_parameters: set[Parameter] = set()
        #: The variables of all ranks, in the order of their registration.
        self._variables: list[Variable] = []
        self._element_counts = collections.Counter[int]()
        self._rank = 0
        #: None while every rank stores all slots.
        self._proxy_variable: Variable | None = None
        #: The slots that start as a copy of their variable, each with that variable.
        self._copied_slots: list[tuple[tf.Variable, tf.Variable]] = []

    def _has_slots(self, variable: Variable) -> bool:
        return self._parameters.get_parameter(variable).owner in (None, self._rank)

    def select_owned_variables(self, variables: Sequence[Variable]) -> list[Variable]:
        """Return those of `variables` whose slots this rank stores, and the proxy variable."""
        owned_variables = list(filter(self._has_slots, variables))
        return [*owned_variables, self._proxy_variable] if self.is_sharded else owned_variables

    def get_built_variables(self) -> Sequence[Variable]:
        return self._variables

    def build(self, variables: Sequence[Variable], get_engine: Callable[[], Engine]) -> None:
        """Assign an owner to each new variable, and create this rank's slots.

        The variables are assigned in decreasing size, each to the rank that has the fewest
        elements.
        """
        adapter, parameters, engine = self.adapter, self._parameters, get_engine()
        if not (
            new_parameters := set(map(parameters.get_parameter, variables))
            - self._assigned_parameters
        ):
            return
        parameters.assign_keys()
        self._rank = engine.rank
        for p in sorted(new_parameters, key=lambda p: (-p.spec.size, p.spec.key)):
            if engine.size > 1 and not (p.is_local or is_exempt_from_sharding(adapter, p.variable)):
                owner = min(range(engine.size), key=self._element_counts.__getitem__)
                parameters.set_owner(p, owner)
                self._element_counts[owner] += p.spec.size
        if self._element_counts and not self.is_sharded:
            first_variable = get_tf_variable(variables[0])
            with untracked_init_scope(), tf.device(first_variable.device):
                self._proxy_variable = adapter.create_variable(
                    tf.constant([_SLOT_PROBE_VALUE], first_variable.dtype), "proxy"
                )
            self.is_sharded = True
        owned_variables = self.select_owned_variables(variables)
        adapter.build(owned_variables)
        self._assigned_parameters |= new_parameters
        self._variables += [v for v in variables if parameters.get_parameter(v) in new_parameters]
        if self.is_sharded:
            self._register_slots(owned_variables)

    def _register_slots(self, owned_variables: list[Variable]) -> None:
        """Mark the slots as rank-local, and record those that start as a copy of their variable.

        The last of `owned_variables` is the proxy variable.
        """
        slots = self.adapter.get_slots(owned_variables)
        mark_rank_local(itertools.chain(*slots))
        is_copy = _detect_copied_slots(slots[-1])
        for variable, variable_slots in zip(owned_variables[:-1], slots):
            copies = itertools.compress(variable_slots, is_copy)
            self._copied_slots += [(slot, get_tf_variable(variable)) for slot in copies]
        other_state = self.adapter.get_non_slot_state(self.select_owned_variables(self._variables))
        if unknown := [variable for variable in other_state if variable.shape.rank]:
            raise ValueError(
                f"shard_update cannot determine the variable of the slot {unknown[0].name}. Store "
                "each kind of slot in a list with one entry per variable."
            )

    def _prepare_slots(self, arguments: Arguments) -> OpNest:
        """Reinitialize the copied slots from their variables before the first update.

        They were created before the initial broadcast of the weights, which skips rank-local slots.
        """
        return self._copied_slots and cond(
            tf.equal(self.get_update_count(arguments), 0),
            lambda: [
                assign_variable(slot, variable.read_value())
                for slot, variable in self._copied_slots
            ],
        )

    def reset_moving_averages(self) -> None:
        owned_variables = self.select_owned_variables(self._variables)
        for average, variable in zip(get_moving_averages(self.adapter), owned_variables):
            if average is not None:
                average.assign(variable)

    def finalize_variables(self, adapter: OptimizerAdapter, variables: Sequence[Variable]) -> None:
        if not (self.is_sharded and adapter.inner_optimizer.use_ema):
            return super().finalize_variables(adapter, variables)
        super().finalize_variables(adapter, self.select_owned_variables(self._variables))
        self.broadcast_weights()

    def _select_pairs(self, pairs: GradientPairs, remote_norm: Scalar) -> GradientPairs:
        """Return the `pairs` whose slots this rank stores, and a pair for the proxy variable.

        The proxy's gradient is the combined norm of the other gradients and `remote_norm`.
        """
        if not self.is_sharded:
            return pairs
        owned_pairs, squared_norm = [], tf.square(tf.convert_to_tensor(remote_norm, tf.float64))
        for gradient, variable in pairs:
            if self._has_slots(variable):
                owned_pairs.append((gradient, variable))
            else:
                values = tf.cast(getattr(gradient, "values", gradient), tf.float64)
                squared_norm += 2 * tf.nn.l2_loss(values)
        norm = tf.cast(tf.sqrt(squared_norm), get_tf_variable(self._proxy_variable).dtype)
        return [*owned_pairs, (tf.reshape(norm, [1]), self._proxy_variable)]

    def _has_local_slots(self, parameter: Parameter) -> bool:
        return parameter.is_local or parameter.owner is not None

    def _get_internal_slots(self) -> list[tf.Variable]:
        return self.adapter.get_slots([self._proxy_variable])[0] if self.is_sharded else []

    def broadcast_weights(self) -> OpNest:
        """Broadcast each owner's new weights to all ranks. Collective."""
        sharded_parameters = {p.spec.key: p for p in self._parameters if p.owner is not None}
        chunks: dict[int, dict[Bucket, int]] = collections.defaultdict(dict)
        for owner in sorted(self._element_counts):
            members = (p for _, p in sorted(sharded_parameters.items()) if p.owner == owner)
            byte_count = 0
            for bucket in plan_buckets(
                tuple(Spec(p.spec.key, p.shape, p.dtype.name) for p in members)
            ):
                chunks[byte_count // _BROADCAST_CHUNK_BYTES][bucket] = owner
                byte_count += bucket.size * bucket.dtype.size
        broadcast_ops = None
        for _, owners in sorted(chunks.items()):
            with control_dependencies(broadcast_ops):
                broadcast_ops = self._broadcast_buckets(owners, sharded_parameters)
        return broadcast_ops

    def _broadcast_buckets(
        self, owners: Mapping[Bucket, int], sharded_parameters: Mapping[str, Parameter]
    ) -> OpNest:
        outgoing = [bucket for bucket, owner in owners.items() if owner == self._rank]
        incoming = [bucket for bucket, owner in owners.items() if owner != self._rank]
        through_host, process_set = self._options.through_host, self._options.process_set

        def transfer_buckets(
            engine: Engine, _: tf.Tensor, *packed: tf.Tensor
        ) -> list[tf.Tensor | float]:
            perform_handshake(engine, "the end of an update")
            transport, outgoing_tensors = (
                TensorTransport(engine, through_host),
                dict(zip(outgoing, packed)),
            )
            futures = {
                b: transport.start_broadcast(outgoing_tensors.get(b, b), root)
                for b, root in owners.items()
            }
            results = {bucket: future() for bucket, future in futures.items()}
            return [0.0, *map(results.get, incoming)]

        with tf.device(self._parameters.device):
            packed = [
                b.pack([sharded_parameters[s.key].storage.read_value() for s in b.specs])
                for b in outgoing
            ]
            inputs, dtypes = [tf.zeros(()), *packed], [tf.float32, *(b.dtype for b in incoming)]
            broadcast_ops, *received = run_collective(
                "gather", transfer_buckets, inputs, dtypes, process_set, through_host
            )
        return broadcast_ops, [
            assign_variable(sharded_parameters[spec.key].storage, value)
            for bucket, tensor in zip(incoming, received)
            for spec, value in zip(
                bucket.specs, bucket.unpack(set_static_shape(tensor, bucket.shape))
            )
        ]
