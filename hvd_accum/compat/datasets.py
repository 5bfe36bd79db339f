"""Dataset inspection and transformations that use private `tf.data` APIs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops.dataset_ops import _RestructuredDataset
from tensorflow.python.data.util import structure

from .tensorflow import Nest, skip_autograph, to_array

UNSEEDED = [0, 0]
_IGNORE_EXTERNAL_STATE = 1
_ELEMENTWISE_STAGES = {"_MapDataset", "_ParallelMapDataset", "_ZipDataset"}


class WrappedDataset(tf.data.Dataset):
    """A dataset with the elements of `wrapped`, to which a subclass can add methods."""

    def __init__(self, wrapped: tf.data.Dataset) -> None:
        self.wrapped = wrapped
        super().__init__(wrapped._variant_tensor)

    @property
    def element_spec(self) -> Nest:
        return self.wrapped.element_spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self.wrapped]


def get_sliced_tensors(dataset: tf.data.Dataset) -> Nest:
    """Return the nest of arrays if `dataset` is `from_tensor_slices` of dense tensors, or None."""
    spec = dataset.element_spec
    is_dense = all(type(leaf) is tf.TensorSpec for leaf in tf.nest.flatten(spec))
    if is_dense and type(dataset).__name__ == "_TensorSliceDataset":
        return tf.nest.pack_sequence_as(spec, list(map(to_array, dataset._tensors)))
    return None


def split_elementwise_pipeline(
    dataset: tf.data.Dataset, omitted_stages: Collection[str] = ()
) -> tuple[tuple[np.ndarray, ...], Callable[..., Nest]] | None:
    """Split `dataset` into its source arrays and a function from one row of each to an element.

    Return None unless `dataset` only maps and zips slices of arrays of equal length, apart from
    the stages whose class names are in `omitted_stages`.
    """
    arrays: list[np.ndarray] = []

    def make_decoder(stage: tf.data.Dataset) -> Callable[[Nest], Nest]:
        class_name, spec = type(stage).__name__, stage.element_spec
        if (nest := get_sliced_tensors(stage)) is not None:
            columns = slice(len(arrays), len(arrays) + len(tf.nest.flatten(nest)))
            arrays.extend(tf.nest.flatten(nest))
            return lambda row: tf.nest.pack_sequence_as(spec, list(row[columns]))
        if class_name == "_PrefetchDataset" or class_name in omitted_stages:
            return make_decoder(*stage._inputs())
        if class_name not in _ELEMENTWISE_STAGES:
            raise LookupError(class_name)
        inputs = [(make_decoder(source), source.element_spec) for source in stage._inputs()]

        def decode_row(row: Nest) -> Nest:
            tensors = [
                tensor
                for decoder, input_spec in inputs
                for tensor in structure.to_tensor_list(input_spec, decoder(row))
            ]
            if "Map" in class_name:
                tensors = stage._map_func.function(*tensors)
            return structure.from_compatible_tensor_list(spec, tf.nest.flatten(tensors))

        return decode_row

    try:
        decode_row = make_decoder(dataset)
    except LookupError:
        return None
    if len(set(map(len, arrays))) > 1:
        return None
    return tuple(arrays), skip_autograph(lambda *row: decode_row(row))


def scan_elements(
    dataset: tf.data.Dataset, initial_state: Nest, update_state: Callable[[Nest, Nest], Nest]
) -> tf.data.Dataset:
    """Return a dataset that emits each element after `state = update_state(state, element)`.

    `Dataset.scan` would turn the rows of a ragged tensor into dense ones, which cannot be batched.
    """
    spec = dataset.element_spec

    @skip_autograph
    def scan_element(state: Nest, tensors: Nest) -> tuple[Nest, Nest]:
        return update_state(state, structure.from_compatible_tensor_list(spec, tensors)), tensors

    flat_dataset = _RestructuredDataset(dataset, tuple(structure.get_flat_tensor_specs(spec)))
    return _RestructuredDataset(flat_dataset.scan(initial_state, scan_element), spec)


def shuffle_with_seeds(
    dataset: tf.data.Dataset, buffer_size: int, seed: int, second_seed: tf.Tensor
) -> tf.data.Dataset:
    """Shuffle `dataset` in an order that depends only on `seed` and `second_seed`.

    `Dataset.shuffle` would mix in the global seed, which differs between ranks.
    """
    variant = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        buffer_size=buffer_size,
        seed=seed,
        seed2=second_seed,
        reshuffle_each_iteration=False,
        **dataset._flat_structure,
    )
    return tf.data.experimental.from_variant(variant, dataset.element_spec)


def iterate_stages(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """Yield `dataset`, then its input datasets, depth first."""
    yield dataset
    for source in dataset._inputs():
        yield from iterate_stages(source)


def list_constants(dataset: tf.data.Dataset) -> list[np.ndarray]:
    """Return the arrays, file names and counts that define `dataset`, without iterating it."""
    constants: list[np.ndarray] = []
    for stage in iterate_stages(dataset):
        tensors = [*getattr(stage, "_tensors", ()), getattr(stage, "_count", None)]
        is_dense = (isinstance(t, tf.Tensor) and t.dtype.is_numpy_compatible for t in tensors)
        constants += map(to_array, itertools.compress(tensors, is_dense))
    return constants


def is_batched(dataset: tf.data.Dataset) -> bool:
    """Return whether `dataset` emits batches whose size is not static.

    Elements with a static first dimension may be single examples, so they do not count.
    """
    stages = iterate_stages(dataset)
    batch_stage = next((s for s in stages if "batch" in type(s).__name__.lower()), None)
    specs = tf.nest.flatten(dataset.element_spec)
    has_dynamic_size = all(spec.shape.rank and spec.shape[0] is None for spec in specs)
    is_batch_stage = type(batch_stage).__name__ in ("_BatchDataset", "_PaddedBatchDataset")
    return has_dynamic_size and is_batch_stage


def has_changing_order(dataset: tf.data.Dataset) -> bool:
    """Return whether a stage of `dataset` shuffles differently in each process or iteration."""
    return any(map(_has_unstable_shuffle, iterate_stages(dataset)))


def _has_unstable_shuffle(stage: tf.data.Dataset) -> bool:
    is_fixed = getattr(stage, "_reshuffle_each_iteration", None) is False
    is_fixed |= not getattr(stage, "_rerandomize", True)  # set by `sample_from_datasets`
    if hasattr(stage, "_seed2") and not (is_fixed and (stage._seed or stage._seed2)):
        return True
    return any(op.type.startswith("ShuffleDataset") for op in _list_function_ops(stage))


def is_nondeterministic(dataset: tf.data.Dataset) -> bool:
    """Return whether a parallel stage of `dataset` has `deterministic=False`."""
    stages = list(iterate_stages(dataset))
    if any(getattr(stage, "_deterministic", None) == "false" for stage in stages):
        return True
    for stage in (s for s in stages if type(s).__name__ == "_ParallelInterleaveDataset"):
        with contextlib.suppress(tf.errors.OpError):  # only the graph has this stage's setting
            graph = tf.compat.v1.GraphDef.FromString(
                stage._as_serialized_graph(
                    external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE
                ).numpy()
            )
            if any(node.attr["deterministic"].s == b"false" for node in graph.node):
                return True
    return False


def _list_function_ops(stage: tf.data.Dataset) -> list[tf.Operation]:
    return [op for wrapper in stage._functions() for op in wrapper.function.graph.get_operations()]


def get_shuffle_seeds(dataset: tf.data.Dataset) -> list[list[int]]:
    """Return `[seed, seed2]` for each stage of `dataset` that has a random order."""
    seeds = [seed for source in dataset._inputs() for seed in get_shuffle_seeds(source)]
    if hasattr(dataset, "_seed2"):
        seeds.append([int(dataset._seed), int(dataset._seed2)])
    for op in _list_function_ops(dataset):
        if op.type == "RandomShuffle":
            seeds.append([op.get_attr("seed"), op.get_attr("seed2")])
        elif op.type.startswith("ShuffleDataset"):  # its seeds are known only at run time
            seeds.append(UNSEEDED)
    return seeds


def get_iterator_state(iterator: tf.data.Iterator) -> np.ndarray | None:
    """Serialize `iterator`. Return None if its pipeline cannot be, as with a Python generator."""
    with contextlib.suppress(tf.errors.OpError), tf.device("/CPU:0"):
        state = tf.raw_ops.SerializeIterator(
            resource_handle=iterator._iterator_resource,
            external_state_policy=_IGNORE_EXTERNAL_STATE,
        )
        return np.frombuffer(tf.io.serialize_tensor(state).numpy(), np.uint8)
    return None


def load_iterator_state(iterator: tf.data.Iterator, state: np.ndarray) -> bool:
    """Restore `iterator` from `state`. Return False if `state` is from another pipeline."""
    with contextlib.suppress(tf.errors.OpError), tf.device("/CPU:0"):
        serialized = tf.io.parse_tensor(state.tobytes(), tf.variant)
        tf.raw_ops.DeserializeIterator(
            resource_handle=iterator._iterator_resource, serialized=serialized
        )
        return True
    return False
