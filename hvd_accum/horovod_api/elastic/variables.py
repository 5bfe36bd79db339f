"""The elastic states that hold TensorFlow variables."""

from __future__ import annotations

from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

from ...checkpoint.state import TrainingState
from ...compat.optimizers import create_adapter
from ...compat.tensorflow import get_tf_variable, is_session_program, to_array
from ...compat.types import Model, Optimizer, Variable
from ...ops.transfers import broadcast_variables
from ...optimizers.mixins import is_distributed
from .state import ObjectState


class TensorFlowState(ObjectState):
    """An elastic state of TensorFlow variables and picklable Python values.

    Outside a `Session` program, it includes the pending micro-steps of each `DistributedOptimizer`
    that trains only these variables.

    Args:
        variables: The variables to save. In a `Session` program, by default the global variables.
        session: The session of a `Session` program. By default, the default session.
        **kwargs: Picklable values. Each becomes an attribute and part of the state.

    Example:
        ```python
        state = hvd.elastic.TensorFlowState(model.weights, step=0)
        state.commit()
        ```
    """

    def __init__(
        self,
        variables: Iterable[Variable] | None = None,
        session: tf.compat.v1.Session | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if variables is None and not is_session_program():
            raise ValueError(
                "variables is required outside a Session program; got None. Pass the variables to "
                "save, such as model.weights."
            )
        self.variables = list(tf.compat.v1.global_variables() if variables is None else variables)
        self._store.variables = self.variables
        self.session = session or tf.compat.v1.get_default_session()
        if is_session_program():
            if self.session is None:
                raise ValueError(
                    "session is None, and there is no default session. Pass session, or create the "
                    "state inside `with Session():`."
                )
            # Create the op now, as the graph may be finalized before `sync`.
            self._broadcast_op = broadcast_variables(self.variables, 0)
        self.save()

    def save(self) -> None:
        super().save()
        if is_session_program():
            self._values = self.session.run(self.variables)
        else:  # TensorFlow copies a variable only when it next changes
            self._values = [to_array(get_tf_variable(v).read_value()) for v in self.variables]

    def restore(self) -> None:
        super().restore()
        shapes = [tuple(map(int, variable.shape)) for variable in self.variables]
        if shapes != (saved_shapes := list(map(np.shape, self._values))):
            raise ValueError(
                f"variables have the shapes {shapes}, but the saved elastic state has "
                f"{saved_shapes}. Pass the same variables, or delete the state's directory."
            )
        for variable, value in zip(self.variables, self._values):
            if is_session_program():
                variable.load(value, self.session)
            else:
                variable.assign(value)

    def sync(self) -> None:
        super().sync()
        if not self._is_resuming:  # on resuming, each rank has loaded its values
            self._broadcast_variables()
        self.save()

    def _broadcast_variables(self) -> None:
        if is_session_program():
            self.session.run(self._broadcast_op)
        else:
            broadcast_variables(self.variables, 0)


class TensorFlowKerasState(TensorFlowState):
    """An elastic state of a Keras model, its optimizer, and picklable Python values.

    With a `DistributedOptimizer`, it includes the pending micro-steps and the position in the
    dataset from `hvd.shard`. `KerasState` is another name for this class.

    Args:
        model: A built model.
        optimizer: The optimizer to save. By default, `model.optimizer`.
        backend: The Keras backend module that provides the session in a `Session` program.
        **kwargs: Picklable values. Each becomes an attribute and part of the state.

    Example:
        ```python
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
        state = hvd.elastic.TensorFlowKerasState(model, epoch=0, batch=0)
        state.commit()
        ```
    """

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer | None = None,
        backend: ModuleType | None = None,
        **kwargs: Any,
    ) -> None:
        if not getattr(model, "built", True):
            raise ValueError(
                f"model must be built; got the unbuilt {model!r}. Add an Input layer, or call it "
                "on a batch."
            )
        self.model = model
        self.optimizer: Optimizer = optimizer or getattr(model, "optimizer", None)
        if self.optimizer is None:
            raise ValueError(
                "optimizer is None, and model is not compiled. Pass optimizer, or call "
                "model.compile first."
            )
        self._training_state: TrainingState | None = None
        if is_session_program():
            super().__init__(None, (backend or tf.compat.v1.keras.backend).get_session(), **kwargs)
        elif is_distributed(self.optimizer):
            self._checkpointed_objects = [model], [self.optimizer]
            self._training_state = TrainingState([model], [self.optimizer._hvd_controller])
            super().__init__([], **kwargs)
        else:
            adapter = create_adapter(self.optimizer)
            adapter.build(model.trainable_variables)
            weights = getattr(model, "weights", model.variables)
            weights = [weight for weight in weights if hasattr(weight, "assign")]
            super().__init__([*weights, *adapter.get_state_variables()], **kwargs)

    def save(self) -> None:
        super().save()
        if self._training_state:
            self._arrays = self._training_state.create_snapshot()

    def restore(self) -> None:
        super().restore()
        if self._training_state:
            self._training_state.load_arrays(self._arrays)

    def _export_values(self) -> dict[str, Any]:
        return {
            name: value for name, value in super()._export_values().items() if name != "_arrays"
        }

    def _load_values(self, values: dict[str, Any]) -> None:
        if self._training_state:  # the checkpoint has already restored its variables
            self._arrays = self._training_state.create_snapshot()
        super()._load_values(values)

    def _broadcast_variables(self) -> None:
        if not self._training_state:
            return super()._broadcast_variables()
        controller, group = self.optimizer._hvd_controller, self._group
        local_ids = {id(p.storage) for p in controller.parameters if p.is_local}
        weights = [
            w for w in self._training_state.weights if id(get_tf_variable(w)) not in local_ids
        ]
        variables = [*weights, *controller.updater.get_keyed_variables().values()]
        broadcast_variables(variables, group.ranks[0], process_set=group.process_set)


KerasState = TensorFlowKerasState
