"""Seeding the random generators that a map-style source may draw from.

Without it, workers and ranks that start from equal states would apply equal augmentations.
Worker processes run this module, so it does not import TensorFlow.
"""

from __future__ import annotations

import gc
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np


class RandomGenerator(NamedTuple):
    """The common interface of the generators of Python, NumPy and PyTorch."""

    get_state: Callable[[], object]
    set_seed: Callable[[int], object]

    def hash_state(self) -> int:
        return zlib.crc32(pickle.dumps(self.get_state()))


#: Pairs of a generator and the hash of an earlier state, which carries the user's seed.
SeededGenerators = Sequence[tuple[RandomGenerator, int]]


def hash_global_states() -> dict[str, int]:
    """Return the hash of the state of each library's global generator."""
    return {name: _wrap_generator(g).hash_state() for name, g in _get_global_generators().items()}


def find_generators(global_hashes: Mapping[str, int]) -> SeededGenerators:
    """Return all generators in this process. `global_hashes` replaces the global ones' hashes."""
    global_generators = _get_global_generators()
    types = {np.random.Generator, *map(type, global_generators.values())}
    objects = [*global_generators.values(), *(o for o in _iterate_objects() if type(o) in types)]
    hashes = {id(g): global_hashes.get(name) for name, g in global_generators.items()}
    generators = {id(value): _wrap_generator(value) for value in objects}
    return [(g, hashes.get(key) or g.hash_state()) for key, g in generators.items()]


def seed_generators(generators: SeededGenerators, key: tuple[int, ...]) -> None:
    """Seed each of `generators` from its hash and `key`."""
    for generator, state_hash in generators:
        generator.set_seed(hash((state_hash, *key)) % 2**32)


def _iterate_objects() -> Iterator[object]:
    """Yield the objects that containers refer to, which `gc` may not track themselves."""
    containers = gc.get_objects()
    while containers:
        referents = gc.get_referents(*containers)
        yield from referents
        containers = [o for o in referents if type(o) in (dict, tuple) and not gc.is_tracked(o)]


def _get_global_generators() -> dict[str, object]:
    generators = {"random": random.seed.__self__, "numpy": np.random.get_state.__self__}  # type: ignore[attr-defined]
    if torch := sys.modules.get("torch"):
        generators["torch"] = torch.default_generator
    return generators


def _wrap_generator(generator: object) -> RandomGenerator:
    if isinstance(generator, random.Random):
        return RandomGenerator(generator.getstate, generator.seed)
    if isinstance(generator, np.random.RandomState):
        if isinstance(generator._bit_generator, np.random.MT19937):  # `seed` accepts no other
            return RandomGenerator(generator.get_state, generator.seed)
        generator = np.random.Generator(generator._bit_generator)
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return RandomGenerator(
            lambda: bits.state, lambda seed: setattr(bits, "state", type(bits)(seed).state)
        )
    return RandomGenerator(lambda: generator.get_state().tolist(), generator.manual_seed)  # type: ignore[attr-defined]
