"""Parsers for the values of flags. Each error states the expected and the received value."""

import math
import os
import re
import shlex
from argparse import ArgumentTypeError
from collections.abc import Callable

LOG_LEVELS = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")


def make_integer_parser(minimum: int, maximum: int) -> Callable[[str], int]:
    """Return a parser for the integers from `minimum` to `maximum`, inclusive."""

    def parse_integer(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,12}", text) or not minimum <= int(text) <= maximum:
            raise ArgumentTypeError(
                f"expected an integer from {minimum} to {maximum}, got {text!r}"
            )
        return int(text)

    return parse_integer


def parse_number(text: str) -> int | float:
    """Parse a finite, non-negative number. An integral value is returned as an `int`."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ArgumentTypeError(f"expected a non-negative number, got {text!r}")
    return int(value) if value.is_integer() else value


def parse_timeout(text: str) -> int | float:
    if seconds := parse_number(text):
        return seconds
    raise ArgumentTypeError(f"expected a positive number of seconds, got {text!r}")


def parse_log_level(text: str) -> str:
    if text.upper() not in LOG_LEVELS:
        raise ArgumentTypeError(f"expected one of {', '.join(LOG_LEVELS)}, got {text!r}")
    return text.upper()


def parse_interfaces(text: str) -> str:
    names = [name.strip() for name in text.split(",")]
    if not all(re.fullmatch(r"\w[\w.:-]*", name, re.ASCII) for name in names):
        raise ArgumentTypeError(f"expected interface names, as in eth0,eth1, got {text!r}")
    return ",".join(names)


def split_arguments(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ArgumentTypeError(f"cannot split {text!r} into arguments: {error}") from None


def parse_command(text: str) -> list[str]:
    """Parse the path of a file, which may contain spaces, or a program with its arguments."""
    if not text.strip():
        raise ArgumentTypeError(f"expected a script or a command, got {text!r}")
    return [text] if os.path.isfile(text) else split_arguments(text)


def parse_path(text: str) -> str:
    """Return `text` as an absolute path, with `~` expanded."""
    if not text:
        raise ArgumentTypeError("expected a path, got an empty string")
    # Control characters, and the surrogates that encode no byte of a file name.
    if re.search(r"[\x00-\x1f\ud800-\udc7f\udd00-\udfff]", text):
        raise ArgumentTypeError(
            f"{text!r} contains a control character; in YAML, put backslashes in single quotes"
        )
    expanded_path = os.path.expanduser(text)
    if expanded_path.startswith("~"):
        raise ArgumentTypeError(
            f"{text.partition('/')[0]} is not a home directory; pass an absolute path"
        )
    return os.path.abspath(expanded_path)


def parse_existing_file(text: str) -> str:
    path = parse_path(text)
    if not os.path.isfile(path):
        raise ArgumentTypeError(f"expected an existing file, got {text!r}")
    return path
