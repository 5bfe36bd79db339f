"""Reading examples by index, validating them, and stacking them into columns.

Worker processes run this module, so it does not import TensorFlow.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias, TypeVar

import numpy as np

Leaf = TypeVar("Leaf")
Nest: TypeAlias = "Leaf | tuple[Nest[Leaf], ...] | dict[str, Nest[Leaf]]"


class Indexable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


@dataclass(frozen=True)
class PartSpec:
    """The dtype and shape of one part of an example. A size that varies is None."""

    dtype: np.dtype
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class Column:
    """One part of several examples."""

    #: The stacked parts or, if their spec has a size that varies, their concatenated elements.
    values: np.ndarray
    #: The shape of each part, if their spec has a size that varies.
    shapes: np.ndarray | None = None


def convert_array(array: np.ndarray) -> np.ndarray:
    """Return the values in a dtype that TensorFlow reads: strings as objects, native byte order."""
    is_text = array.dtype.kind in "SU"
    return array.astype(object if is_text else array.dtype.newbyteorder("="), copy=False)


def read_spec(source: Nest[Indexable]) -> Nest[PartSpec]:
    """Return the structure, dtypes and numbers of dimensions of example 0, with unknown sizes."""
    (example,) = _select_examples(source, [0])
    try:
        return _infer_spec(example)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Example 0 of the source of hvd.shard is invalid: {error}. Return several parts as a "
            "tuple or a dict, because a list is read as one array."
        ) from None


def read_columns(source: Nest[Indexable], spec: Nest[PartSpec], indices: list[int]) -> Nest[Column]:
    """Return the examples at `indices`. Raise `ValueError` with the index of an invalid one."""
    examples = _select_examples(source, indices)
    try:
        return _stack_examples(spec, examples)
    except Exception:
        for index, example in zip(indices, examples):
            try:
                _stack_examples(spec, [example])
            except Exception as error:  # a lazily decoded image can raise any type
                raise ValueError(
                    f"Example {index} of the source of hvd.shard is {_describe_value(example)}; "
                    f"expected {_describe_value(spec)}, as in the sampled examples. Return the "
                    "same structure and dtypes for every index, and pad the examples to one shape."
                ) from error
        raise


def _select_examples(source: Nest[Indexable], indices: list[int]) -> list[object]:
    """Return a copy of the nest `source` for each index, with each leaf replaced by its item."""
    if isinstance(source, dict):
        rows = zip(*(_select_examples(part, indices) for part in source.values()))
        return [dict(zip(source, row)) for row in rows]
    if isinstance(source, tuple):
        return list(zip(*(_select_examples(part, indices) for part in source)))
    if not _has_batched_read(source):
        return _select_items(source, indices)
    try:
        examples = source.__getitems__(indices)  # type: ignore[attr-defined]
        if not isinstance(examples, list) or len(examples) != len(indices):
            raise TypeError(f"expected a list of {len(indices)} examples; got {examples!r:.80}")
    except Exception as error:
        _select_items(source, indices)  # names the index, if one example is the cause
        raise ValueError(
            f"Reading examples {indices} of the source of hvd.shard with __getitems__ raised "
            f"{error!r}."
        ) from error
    return examples


def _has_batched_read(source: Indexable) -> bool:
    """Return whether `source` has a `__getitems__` that does not bypass its own `__getitem__`."""
    for base in type(source).__mro__:
        if "__getitems__" in vars(base) or "__getitem__" in vars(base):
            return callable(vars(base).get("__getitems__"))
    return False


def _select_items(source: Indexable, indices: list[int]) -> list[object]:
    items = []
    try:
        for index in indices:
            items.append(source[index])
    except Exception as error:  # TensorFlow would take a StopIteration for the end of the data
        raise ValueError(
            f"Reading example {index} of the source of hvd.shard raised {error!r}."
        ) from error
    return items


def _infer_spec(example: object) -> Nest[PartSpec]:
    if isinstance(example, Mapping):
        return {name: _infer_spec(part) for name, part in example.items()}
    if isinstance(example, tuple):
        return tuple(map(_infer_spec, example))
    array = _convert_part(example)
    return PartSpec(array.dtype, (None,) * array.ndim)


def _stack_examples(spec: Nest[PartSpec], examples: Sequence) -> Nest[Column]:
    """Return one column for each leaf of `spec`. Raise `TypeError` or `ValueError` if they differ.

    The loops over `examples` run in C where possible, as they can cost more than `__getitem__`.
    """
    if isinstance(spec, PartSpec):
        return _stack_parts(spec, examples)
    container = Mapping if isinstance(spec, dict) else tuple
    if not all(issubclass(example_type, container) for example_type in set(map(type, examples))):
        raise TypeError(f"expected a {container.__name__}")
    if set(map(len, examples)) != {len(spec)}:
        raise ValueError(f"expected {len(spec)} parts")
    if isinstance(spec, tuple):
        return tuple(map(_stack_examples, spec, zip(*examples)))
    return {
        name: _stack_examples(part_spec, [example.get(name) for example in examples])
        for name, part_spec in spec.items()
    }


def _stack_parts(spec: PartSpec, parts: Sequence[object]) -> Column:
    if None not in spec.shape:
        if (torch := sys.modules.get("torch")) and set(map(type, parts)) == {torch.Tensor}:
            values = torch.stack(parts).numpy()  # NumPy would convert each tensor in Python
        else:
            values = np.array(parts, object if spec.dtype.hasobject else None)
        values = _cast_array(values, spec.dtype)
        if values.shape[1:] != spec.shape:
            raise ValueError(f"expected the shape {spec.shape}")
        return Column(values)
    arrays = [_cast_array(_convert_part(part), spec.dtype) for part in parts]
    shapes = np.array([array.shape for array in arrays], np.int64)
    for sizes, expected_size in zip(shapes.T, spec.shape, strict=True):
        if expected_size is not None and (sizes != expected_size).any():
            raise ValueError(f"expected the shape {spec.shape}")
    return Column(np.concatenate(arrays, axis=None), shapes)


def _convert_part(value: object) -> np.ndarray:
    """Return `value` as an array. Python floats become float32, as in Keras."""
    if isinstance(value, str | bytes) or (array := np.asarray(value)).dtype.kind in "SU":
        array = np.array(value, object)  # NumPy's string dtypes drop trailing NUL characters
    if array.dtype.hasobject and not _has_only_strings(array):
        raise TypeError(f"expected numbers, strings or arrays; got {value!r:.80}")
    is_python_float = array.dtype == np.float64 and not hasattr(value, "dtype")
    return array.astype(np.float32) if is_python_float else convert_array(array)


def _cast_array(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast `array` within its kind or from integers to floats. An empty list has any dtype."""
    if dtype.hasobject and not _has_only_strings(array):
        raise TypeError("expected strings")
    return array.astype(dtype, casting="same_kind" if array.size else "unsafe", copy=False)


def _has_only_strings(array: np.ndarray) -> bool:
    return all(issubclass(item_type, str | bytes) for item_type in set(map(type, array.flat)))


def _describe_value(value: object) -> str:
    """Return the structure, dtypes and shapes of an example or a spec, for an error message."""
    if isinstance(value, Mapping):
        items = (f"{name!r}: {_describe_value(part)}" for name, part in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, tuple):
        return f"({', '.join(map(_describe_value, value))})"
    try:
        part = value if isinstance(value, PartSpec) else _convert_part(value)
    except Exception:
        return f"{value!r:.80}"
    return f"{'string' if part.dtype.hasobject else part.dtype}{list(part.shape)}"
