"""The signature of `DistributedOptimizer` stays consistent with the options that it forwards."""

import inspect

import pytest
from oracle import make_adam

import hvd_accum as hvd
from hvd_accum.core.options import parse_options
from hvd_accum.optimizers import factory


def get_defaults(function):
    parameters = inspect.signature(function).parameters
    return {name: (p.kind, p.default) for name, p in parameters.items() if name != "optimizer"}


def test_signature_matches_parse_options():
    assert get_defaults(hvd.DistributedOptimizer) == get_defaults(parse_options)


def test_each_option_is_forwarded(monkeypatch):
    options, received = {name: object() for name in get_defaults(parse_options)}, {}

    def record_options(**kwargs):
        received.update(kwargs)
        return parse_options()

    monkeypatch.setattr(factory, "parse_options", record_options)
    hvd.DistributedOptimizer(make_adam(), **options)
    assert received == options


def test_misspelled_option_raises_type_error():
    with pytest.raises(TypeError, match=r"DistributedOptimizer.*'shard_updates'"):
        hvd.DistributedOptimizer(make_adam(), 2, shard_updates=True)
