"""The check that the installed Keras version is supported."""

import contextlib
import importlib.metadata


def require_supported_keras() -> None:
    """Raise `ImportError` for Keras 3.0 to 3.6.

    Their loss reduction causes errors of up to 88% in the results of `fit`.
    """
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # engines need no Keras
        version = importlib.metadata.version("keras")
        if (3, 0) <= tuple(map(int, version.split(".")[:2])) < (3, 7):
            raise ImportError(
                f"hvd_accum requires Keras 2 or Keras >= 3.7; found {version}, under which "
                "fit would compute incorrect results. Run: pip install 'keras>=3.7'"
            )
