"""The rule that selects the index arrays of a PyDataset or Sequence for a backup."""

from types import SimpleNamespace

import numpy as np
import pytest

from hvd_accum.callbacks.data_position import get_index_arrays

pytestmark = pytest.mark.ranks(1)


def test_index_arrays_are_selected_by_name_and_type():
    indices = np.array([2, 0, 1])
    expected = [
        "indexes",
        "index_array",
        "_idx",
        "shuffledIndices",
        "trainindex",
        "sample_order",
        "perm2",
    ]
    sequence = SimpleNamespace(
        **dict.fromkeys([*expected, "labels", "sizes"], indices),
        order=indices.tolist(),
        batch_index=1,
        empty_indices=[],
        index_table=indices[None],
        order_weights=indices / 2,
    )
    assert list(get_index_arrays(sequence)) == [*expected, "order"]
    assert get_index_arrays(None) == {}
