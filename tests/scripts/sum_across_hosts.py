"""Check sums across two hosts, and the bytes sent between them."""

import hashlib
import sys

import numpy as np
import psutil

from hvd_accum.engines.mpi import MpiEngine

engine = MpiEngine.start()
assert len(engine.ranks_by_host) == 2


def make_terms(rank):
    return [np.random.default_rng(rank).uniform(-1, 1, n).astype("f") for n in (1_001_000, 7)]


def get_sent_bytes():
    engine.allgather_bytes(b"", "a barrier")
    return psutil.net_io_counters(pernic=True)[sys.argv[1]].bytes_sent


before = get_sent_bytes()
for in_place in (False, True):
    sources = make_terms(engine.rank)
    totals = sources if in_place else list(map(np.empty_like, sources))
    for wait_for_sum in [engine.start_sum(*pair, 0.5) for pair in zip(sources, totals)]:
        wait_for_sum()
    for total, *parts in zip(totals, *map(make_terms, range(engine.size))):
        np.testing.assert_allclose(total, sum(parts) / 2, atol=1e-6)
assert 1 < (get_sent_bytes() - before) / (2 * 1_001_000 * 4) < 1.1
assert len(set(map(bytes, engine.allgather_bytes(hashlib.sha256(totals[0]).digest(), "bits")))) == 1
assert "tensorflow" not in sys.modules
print(f"passed on the {engine.name} engine")
