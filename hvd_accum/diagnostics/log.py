"""The package's logger, set up from the launcher's logging flags."""

import logging
import os
from collections.abc import Iterable

_HOROVOD_LEVELS = {"TRACE": "DEBUG", "FATAL": "CRITICAL"}

#: Shown by default, unlike INFO, but not with --log-level WARNING.
_STATUS_LEVEL = logging.INFO + 5

logger = logging.getLogger("hvd_accum")


def configure_logging() -> None:
    if logging.getLevelName(_STATUS_LEVEL).startswith("Level "):  # no other library has named it
        logging.addLevelName(_STATUS_LEVEL, "NOTICE")
    level = os.environ.get("HOROVOD_LOG_LEVEL", "").upper()
    if level:
        logger.setLevel(_HOROVOD_LEVELS.get(level, level))
    elif not logger.level:
        logger.setLevel(min(logger.getEffectiveLevel(), _STATUS_LEVEL))
    if not logger.hasHandlers():
        prefix = "%(asctime)s " if os.environ.get("HOROVOD_LOG_HIDE_TIME") == "0" else ""
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(prefix + "%(name)s: %(message)s"))
        logger.addHandler(handler)
        logger.propagate = False


def log_status(message: str) -> None:
    logger.log(_STATUS_LEVEL, message)


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def format_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    return f"{'ranks' if len(ordered) > 1 else 'rank'} {', '.join(map(str, ordered))}"
