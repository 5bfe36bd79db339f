"""The handshake that precedes every collective, and checks that all ranks made the same call."""

import hashlib
import itertools
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..diagnostics.log import format_ranks
from .engine import Engine
from .errors import RankMismatchError

_DIGEST_BYTES = 16
#: The byte after the digest, which identifies the encoding of `data`.
_NONE, _BYTES, _PICKLE = b"n", b"b", b"p"


def _compute_digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=_DIGEST_BYTES).digest()


class CollectiveSignature:
    """Named values that must be equal on all ranks. While they are, only a digest is sent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = dict(values)
        self.digest = _compute_digest(self.values)


EMPTY_SIGNATURE = CollectiveSignature({})


class Handshake(NamedTuple):
    """The result of `perform_handshake`."""

    kind: str
    terms: Mapping[str, Any]
    #: The ranks that called `kind`. The others take part as joined ranks.
    callers: list[int]
    #: Each rank's `data`; None for a joined rank whose `terms` differ.
    data: list[Any]
    #: The distinct `details` of the ranks that sent data, in rank order.
    details: list[Mapping[str, Any]]


def perform_handshake(
    engine: Engine,
    kind: str,
    terms: CollectiveSignature = EMPTY_SIGNATURE,
    data: object = None,
    *,
    details: CollectiveSignature = EMPTY_SIGNATURE,
    among_callers: Mapping[str, Any] | None = None,
    joinable_kinds: tuple[str, ...] = (),
) -> Handshake:
    """Check that all ranks call the same collective, or raise `RankMismatchError` on all of them.

    Only a digest and `data` are sent, unless the digests differ. That takes one collective if
    `data` encodes to at most 256 bytes; `bytes` are not pickled.

    Args:
        kind: The name of the collective.
        terms: Values that must be equal on all ranks that call `kind`.
        data: This rank's payload, which all ranks receive.
        details: Values that may differ between ranks.
        among_callers: Further small `terms`, which joined ranks need not share.
        joinable_kinds: The other collectives that this rank can join. If the result has one of
            these kinds, the caller must take part in that collective, and then call again.
    """
    caller_terms = dict(among_callers or {})
    digest = _compute_digest((kind, terms.digest, details.digest, caller_terms))
    messages = engine.allgather_bytes(digest + _encode_data(data), kind)
    payloads = [
        data if rank == engine.rank else _decode_data(message[_DIGEST_BYTES:])
        for rank, message in enumerate(messages)
    ]
    if all(message.startswith(digest) for message in messages):
        all_ranks = list(range(engine.size))
        return Handshake(kind, terms.values, all_ranks, payloads, [details.values])

    declaration = (kind, joinable_kinds, terms, details, caller_terms)
    kinds, joinable_by_rank, all_terms, all_details, all_caller_terms = zip(
        *allgather_objects(engine, declaration, kind)
    )
    selected_kind = next(
        (
            k
            for k in kinds
            if all(
                k == rank_value or k in others
                for rank_value, others in zip(kinds, joinable_by_rank)
            )
        ),
        None,
    )
    if selected_kind is None:
        raise RankMismatchError(
            "The ranks disagree on the order of collectives: "
            f"{_format_values_by_rank(engine.job_ranks, kinds)}. "
            "Every rank must make the same calls in the same order."
        )
    callers = [rank for rank, rank_value in enumerate(kinds) if rank_value == selected_kind]
    require_equal(
        selected_kind,
        [engine.job_ranks[rank] for rank in callers],
        [{**all_caller_terms[rank], **all_terms[rank].values} for rank in callers],
    )
    selected_terms = all_terms[callers[0]]
    has_equal_terms = [rank_value.digest == selected_terms.digest for rank_value in all_terms]
    distinct = {
        rank_value.digest: rank_value.values
        for rank_value in itertools.compress(all_details, has_equal_terms)
    }
    data = [item if is_equal else None for item, is_equal in zip(payloads, has_equal_terms)]
    return Handshake(selected_kind, selected_terms.values, callers, data, list(distinct.values()))


def _encode_data(data: object) -> bytes:
    if data is None:
        return _NONE
    if type(data) is bytes:
        return _BYTES + data
    return _PICKLE + pickle.dumps(data, pickle.HIGHEST_PROTOCOL)


def _decode_data(encoded: bytes) -> Any:
    encoding, payload = encoded[:1], encoded[1:]
    if encoding == _NONE:
        return None
    return payload if encoding == _BYTES else pickle.loads(payload)


def run_and_propagate_errors(engine: Engine, action: Callable[[], Any], purpose: str) -> list[Any]:
    """Return every rank's result of `action`, or raise on all ranks if it fails on any."""
    try:
        report: tuple[Any, str | None] = action(), None
    except Exception as error:
        report = None, f"on rank {engine.job_ranks[engine.rank]}, {error!r}"
    results, errors = zip(*allgather_objects(engine, report, purpose))
    if error_message := next(filter(None, errors), None):
        raise RankMismatchError(error_message)
    return list(results)


def allgather_objects(engine: Engine, value: object, purpose: str) -> list[Any]:
    """Return every rank's `value`, through pickle and without a handshake."""
    messages = engine.allgather_bytes(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), purpose)
    return [value if r == engine.rank else pickle.loads(m) for r, m in enumerate(messages)]


def require_equal(kind: str, ranks: Sequence[int], terms: Sequence[Mapping[str, Any]]) -> None:
    """Raise `RankMismatchError` for the first value in `terms` that differs between `ranks`."""
    for name in dict.fromkeys(name for rank_value in terms for name in rank_value):
        values: list[Any] = [rank_value.get(name) for rank_value in terms]
        if len(set(map(repr, values))) == 1:
            continue
        subject = name
        if all(isinstance(value, list) for value in values):
            if len(set(map(len, values))) > 1:
                subject, values = f"the number of {name}s", list(map(len, values))
            else:
                position, values = next(
                    (position, list(items))
                    for position, items in enumerate(zip(*values))
                    if len(set(map(repr, items))) > 1
                )
                subject = f"the name, shape or dtype of {name} {position}"
        raise RankMismatchError(
            f"In {kind}, the ranks disagree on {subject}: {_format_values_by_rank(ranks, values)}."
        )


def _format_values_by_rank(ranks: Sequence[int], values: Sequence[object]) -> str:
    ranks_by_value: dict[str, list[int]] = {}
    for rank, value in zip(ranks, values):
        ranks_by_value.setdefault(str(value), []).append(rank)
    return "; ".join(
        f"{value} on {format_ranks(ranks_with_value)}"
        for value, ranks_with_value in ranks_by_value.items()
    )
