"""An analysis of how a traced function reads and writes variables."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from ..compat.tensorflow import get_tf_variable
from ..compat.types import Variable

Node: TypeAlias = "tf.compat.v1.NodeDef"

_READ_OPS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd"}
_INCREMENT_OPS = {
    "AssignAddVariableOp",
    "AssignSubVariableOp",
    "ResourceScatterAdd",
    "ResourceScatterSub",
    "ResourceScatterNdAdd",
    "ResourceScatterNdSub",
}
#: For each op, the indices of the inputs that it adds to its output unscaled.
_ADDEND_INDICES = {
    "Add": (0, 1),
    "AddV2": (0, 1),
    "BiasAdd": (0, 1),
    "Sub": (0,),
    "TensorScatterAdd": (0,),
    "TensorScatterSub": (0,),
}
_PASS_THROUGH_OPS = {"Identity", "Cast", "Squeeze"}
_SHAPE_OPS = {"Shape", "Size", "Rank", "VariableShape", "ZerosLike", "OnesLike"}


class _Use(NamedTuple):
    """One input of one op."""

    #: The op's name, prefixed with those of the calls that enclose it.
    path: str
    op_type: str
    input_index: int


class DataflowGraph:
    """The dataflow of a traced function, with its branches, loops and nested functions inlined."""

    def __init__(self, graph: tf.Graph) -> None:
        self._handle_paths = {id(outer): inner.op.name for outer, inner in graph.captures}
        graph_def = graph.as_graph_def()
        self._functions = {each.signature.name: each for each in graph_def.library.function}
        #: The uses of each op's outputs, by the op's path.
        self._uses: dict[str, list[_Use]] = collections.defaultdict(list)
        self._add_nodes("", graph_def.node)

    def _add_nodes(self, prefix: str, nodes: Iterable[Node]) -> None:
        for node in nodes:
            path = prefix + node.name
            inputs = [prefix + name.partition(":")[0] for name in node.input if name[0] != "^"]
            callees = [
                callee.name
                for value in node.attr.values()
                for callee in (value.func, *value.list.func)
                if callee.name
            ]
            for name in callees:
                self._add_call(path, inputs, name)
            for index, input_path in enumerate(inputs):
                if not callees or (index == 0 and node.op.endswith(("If", "Case"))):
                    self._uses[input_path].append(_Use(path, node.op, index))

    def _add_call(self, path: str, inputs: list[str], function_name: str) -> None:
        """Inline the function that the op at `path` calls, as if Identity ops connected it."""
        function, prefix = self._functions[function_name], f"{path}/{function_name}/"
        # The arguments are the op's last inputs: a conditional's first input is its predicate.
        for argument, input_path in zip(reversed(function.signature.input_arg), reversed(inputs)):
            self._uses[input_path].append(_Use(prefix + argument.name, "Identity", 0))
        self._add_nodes(prefix, function.node_def)
        for output in function.signature.output_arg:
            if output.type != tf.resource.as_datatype_enum:  # a loop returns its handles unchanged
                producer = prefix + function.ret[output.name].partition(":")[0]
                self._uses[producer].append(_Use(path, "Identity", 0))

    def _find_uses(self, path: str) -> set[_Use]:
        """Return the ops that depend on the value of the op at `path`, and not only its shape."""
        uses = set()
        for use in self._uses[path]:
            if use.op_type in _PASS_THROUGH_OPS:
                uses |= self._find_uses(use.path)
            elif use.op_type not in _SHAPE_OPS:
                uses.add(use)
        return uses

    def _find_accesses(self, variable: Variable) -> set[_Use]:
        path = self._handle_paths.get(id(get_tf_variable(variable).handle))
        return self._find_uses(path) if path else set()

    def has_write(self, variable: Variable) -> bool:
        return any(use.op_type not in _READ_OPS for use in self._find_accesses(variable))

    def has_only_increments(self, variable: Variable) -> bool:
        """Return whether `variable` is used only as in `v.assign_add(x)` or `v.assign(v + x)`."""
        accesses = self._find_accesses(variable)
        reads = [use for use in accesses if use.op_type in _READ_OPS]
        assignments = [use for use in accesses if use.op_type not in _READ_OPS | _INCREMENT_OPS]
        if any(use.op_type != "AssignVariableOp" for use in assignments):
            return False
        # Each value that is read must be added into exactly one assignment, and vice versa.
        targets = [
            self._find_sum_consumer(use) for read in reads for use in self._find_uses(read.path)
        ]
        return sorted(targets) == sorted(use.path for use in assignments)

    def _find_sum_consumer(self, use: _Use) -> str:
        """Return the path of the first op after the chain of additions that starts at `use`."""
        while use.input_index in _ADDEND_INDICES.get(use.op_type, ()):
            if len(next_uses := self._find_uses(use.path)) != 1:
                break
            (use,) = next_uses
        return use.path
