"""The launcher's error type, and the reader of the files that flags name."""

MAX_FILE_BYTES = 1 << 20


class LaunchError(Exception):
    """An error that is printed without a traceback. Its message names the cause and the fix."""


def read_settings_file(path: str, flag: str) -> str:
    """Return the text of the hostfile or config file at `path`. Errors name `flag`."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise LaunchError(f"{flag}: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise LaunchError(f"{flag}: {path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_FILE_BYTES:
        raise LaunchError(f"{flag}: {path} exceeds the limit of 1 MiB; check the path")
    return text
