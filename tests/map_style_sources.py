"""A map-style source for tests. Workers import this module, so it does not import TensorFlow."""

import collections.abc

#: Stands for a setting that a script assigns at run time, which a worker's import does not repeat.
offset = 0


class MapStyleDataset(collections.abc.Sequence):
    def __init__(self, length, make_example):
        self.length, self.make_example, self.read_indices = length, make_example, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read_indices.append(index)
        return self.make_example(index)


def add_offset(index):
    return index + offset
