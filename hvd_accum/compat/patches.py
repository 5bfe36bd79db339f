"""Utilities that patch the classes and objects of TensorFlow and Keras, and undo the patches."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeAlias

#: An unbound method, or a wrapper that takes the original method as its first argument.
Method: TypeAlias = Callable[..., Any]

_MISSING = object()
_applied_patches: set[tuple[type, str, CodeType]] = set()
_undo_stack = contextlib.ExitStack()


@contextlib.contextmanager
def override_attributes(owner: object, **attributes: object) -> Iterator[None]:
    """Set `attributes` on `owner` until the context exits, bypassing Keras's attribute tracking."""
    set_attribute: Method = type.__setattr__ if isinstance(owner, type) else object.__setattr__
    delete_attribute: Method = type.__delattr__ if isinstance(owner, type) else object.__delattr__
    previous_values = {name: vars(owner).get(name, _MISSING) for name in attributes}
    for name, value in attributes.items():
        set_attribute(owner, name, value)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is _MISSING:
                delete_attribute(owner, name)
            else:
                set_attribute(owner, name, value)


def patch_method(cls: type, name: str, wrapper: Method, is_permanent: bool = False) -> None:
    """Redirect the method `name` of `cls` to `wrapper(original, self, ...)`.

    `hvd.shutdown` removes the patch, unless `is_permanent` is true.
    """
    # Patch the defining class, or Keras would treat the method as a user's override.
    cls = next((owner for owner in cls.__mro__[:-1] if name in vars(owner)), cls)
    if (key := (cls, name, wrapper.__code__)) in _applied_patches:
        return
    original = getattr(cls, name)

    @functools.wraps(original)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    _applied_patches.add(key)
    if is_permanent:
        type.__setattr__(cls, name, call_wrapper)
    else:
        _undo_stack.callback(_applied_patches.remove, key)
        _undo_stack.enter_context(override_attributes(cls, **{name: call_wrapper}))


def ensure_keras_patched() -> None:
    """Apply `training/patches.py`, which is in a higher layer, to each imported Keras package."""
    importlib.import_module("hvd_accum.training.patches").patch_loaded_keras()


def undo_patches() -> None:
    _undo_stack.close()
