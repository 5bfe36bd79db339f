"""Detection of an uncaught `SystemExit` on Python 3.11, which has no `sys.monitoring`."""

import contextlib
import ctypes
import gc
import sys
from collections.abc import Callable, Iterator
from types import ModuleType

_CODE_DESCRIPTOR = vars(SystemExit)["code"]


@contextlib.contextmanager
def watch_system_exit(on_exit: Callable[[SystemExit], None]) -> Iterator[None]:
    """Call `on_exit` when the interpreter reads `SystemExit.code` in order to exit."""
    original_exit = sys.exit

    def read_code(error: SystemExit) -> object:
        if sys._getframe().f_back is None:  # no Python frame is left, so the interpreter reads it
            on_exit(error)
        return _CODE_DESCRIPTOR.__get__(error)

    def raise_system_exit(status: str | int | None = None, /) -> None:
        try:
            original_exit(status)
        except SystemExit:  # only a handler creates the exception object
            raise

    _set_code_descriptor(property(read_code, _CODE_DESCRIPTOR.__set__, _CODE_DESCRIPTOR.__delete__))
    _replace_in_modules(original_exit, raise_system_exit)
    try:
        yield
    finally:
        _replace_in_modules(raise_system_exit, original_exit)
        _set_code_descriptor(_CODE_DESCRIPTOR)


def _set_code_descriptor(descriptor: object) -> None:
    """Assign `SystemExit.code`, which is read-only on a built-in type."""
    gc.get_referents(vars(SystemExit))[0]["code"] = descriptor
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))


def _replace_in_modules(old_value: object, new_value: object) -> None:
    """Replace `old_value` in the globals of every module, which covers `from sys import exit`."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # does not load a lazy module
            names.update({name: new_value for name, old in list(names.items()) if old is old_value})
