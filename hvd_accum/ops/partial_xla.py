"""XLA for parts of a step that requests XLA, but cannot be one executable."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass

from ..compat.tensorflow import is_under_xla
from .step_trace import request_fallback


@dataclass
class PartialXla:
    """The state of one trace of such a step."""

    #: Whether the step has compiled its model calls separately, so that it loses no speed.
    has_compiled_layers: bool = False


_active_scope = contextvars.ContextVar[PartialXla | None]("partial_xla", default=None)


@contextlib.contextmanager
def use_partial_xla() -> Iterator[PartialXla]:
    """Make `should_compile_part` return True inside the context."""
    token = _active_scope.set(scope := PartialXla())
    try:
        yield scope
    finally:
        _active_scope.reset(token)


def should_compile_part(caller_name: str, is_layer: bool) -> bool:
    """Return whether to compile the body of a loop that must itself run outside XLA."""
    if is_under_xla():
        if not request_fallback(f"it calls {caller_name}"):
            raise ValueError(
                f"{caller_name} cannot run under jit_compile=True, because it compiles each "
                "micro-batch separately. Decorate the function with hvd.compiled_step instead, or "
                "pass jit_compile=False."
            )
        return True
    if scope := _active_scope.get():
        scope.has_compiled_layers |= is_layer
    return scope is not None
