"""Keys that identify the same variable on every rank, and in every run of a program."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from ..compat.keras_models import get_layer_class_names, is_seed_state, list_layers
from ..compat.tensorflow import get_creation_index, get_tf_variable
from ..compat.types import Model, Variable

_RANK_LOCAL_ATTRIBUTE = "_hvd_accum_rank_local"


def mark_rank_local(variables: Iterable[Variable]) -> None:
    """Exclude `variables` from broadcasts, because they hold different data on each rank."""
    for variable in variables:
        vars(get_tf_variable(variable))[_RANK_LOCAL_ATTRIBUTE] = True


def is_rank_local(variable: Variable) -> bool:
    return is_seed_state(variable) or _RANK_LOCAL_ATTRIBUTE in vars(get_tf_variable(variable))


def get_variable_name(variable: Variable) -> str:
    return (getattr(variable, "path", None) or variable.name).removesuffix(":0")


def _drop_automatic_names(names: Iterable[str], class_names: Iterable[str]) -> list[str]:
    """Remove the path components of `names` that Keras generated from one of `class_names`.

    A component such as `dense_3` depends only on how many layers were created earlier.
    """
    automatic_names = {name.lower() for name in class_names} - {"layer"} | {"variable"}
    return _filter_path_parts(
        names, lambda p: re.sub(r"_\d+$|_", "", p).lower() not in automatic_names
    )


def _filter_path_parts(names: Iterable[str], is_kept: Callable[[str], bool]) -> list[str]:
    return ["/".join(filter(is_kept, name.split("/"))) for name in names]


def _number_names(names: Iterable[str], used_keys: Iterable[str] = ()) -> list[str]:
    """Append `#0`, `#1`, ... to equal `names`, continuing after the numbers in `used_keys`."""
    counts, keys = collections.Counter[str](), []
    for name, _, number in (key.rpartition("#") for key in used_keys):
        counts[name] = max(counts[name], int(number) + 1)
    for name in names:
        keys.append(f"{name}#{counts[name]}")
        counts[name] += 1
    return keys


def compute_keys(variables: Iterable[Variable], used_keys: Iterable[str] = ()) -> list[str]:
    """Return a key per variable: its user-chosen name, and its index among duplicate names."""
    names = _drop_automatic_names(map(get_variable_name, variables), get_layer_class_names())
    return _number_names(names, used_keys)


def deduplicate_variables(variables: Iterable[Variable]) -> list[Variable]:
    return list({id(get_tf_variable(variable)): variable for variable in variables}.values())


def get_variables_by_key(variables: Iterable[Variable]) -> dict[str, tf.Variable]:
    """Return each distinct variable's `tf.Variable`, by key."""
    distinct = deduplicate_variables(variables)
    return dict(zip(compute_keys(distinct), map(get_tf_variable, distinct)))


def match_saved_keys(
    variables: Iterable[Variable], models: Iterable[Model], saved_keys: Sequence[str]
) -> dict[str, tf.Variable]:
    """Return each distinct variable's `tf.Variable` by key, using `saved_keys` if they match.

    Otherwise the keys depend only on the layer classes in `models`, whereas those of
    `get_variables_by_key` depend on every layer class that is defined.
    """
    distinct = deduplicate_variables(variables)
    class_names = {type(layer).__name__ for model in models for layer in list_layers(model)}
    names = _drop_automatic_names(map(get_variable_name, distinct), class_names)
    saved_names = [key.rpartition("#")[0] for key in saved_keys]
    saved_parts = {part for name in saved_names for part in name.split("/")}
    keys = _number_names(names)
    for normalize in (
        list,
        # Variables that were passed without their model keep their layers' automatic names.
        lambda names: _drop_automatic_names(names, get_layer_class_names()),
        # Format version 1 omitted the name of any layer class that its process had defined.
        lambda names: _filter_path_parts(names, saved_parts.__contains__),
    ):
        normalized_keys = _number_names(normalize(names))
        saved_by_normalized_key = dict(zip(_number_names(normalize(saved_names)), saved_keys))
        if set(normalized_keys) == set(saved_by_normalized_key):
            keys = [saved_by_normalized_key[key] for key in normalized_keys]
            break
    return dict(zip(keys, map(get_tf_variable, distinct)))


def get_duplicate_name_order(keys: Sequence[str], variables: Sequence[Variable]) -> list[str]:
    """Return, in creation order, the keys of variables that share both a name and a shape.

    Only their position distinguishes them. If the result differs between ranks, it is ambiguous
    whether to match them by position or by creation order.
    """
    groups = collections.defaultdict(list)
    for key, variable in zip(keys, variables):
        numbers = [int(number) for number in re.findall(r"_(\d+)", get_variable_name(variable))]
        creation_order = (numbers, get_creation_index(get_tf_variable(variable)))
        shape = tuple(get_tf_variable(variable).shape.as_list())
        groups[key.rpartition("#")[0], shape].append((creation_order, key))
    return [
        key for _, group in sorted(groups.items()) if len(group) > 1 for _, key in sorted(group)
    ]
