"""The directories of elastic states. They hold pickles, so only the owner may have write access."""

import contextlib
import hashlib
import os
import stat
import sys
import tempfile
from pathlib import Path

from hvd_accum_launch.function import CALL_VARIABLE

from ...checkpoint import files
from ...checkpoint.directory import Directory, LocalDirectory
from ...checkpoint.errors import CheckpointError

#: The file in a state's directory that identifies the job that wrote the state.
_JOB_FILE = "job"


class StateLocation:
    """The directory of this program's state number `serial_number`, and its two ancestors."""

    def __init__(self, serial_number: int) -> None:
        root = os.environ.get("HVD_ACCUM_ELASTIC_DIR") or "elastic-state"
        self._root, self._name = files.resolve_directory(root), f"state-{serial_number}"
        self._program_directory = self._root / _get_program_name()
        self.directory = self._program_directory / self._name

    def prepare_directory(self) -> None:
        """Create the directory, or raise if another user could have written it."""
        _make_private_directory(self._program_directory)
        if not self.directory.list_names():
            self._move_previous_attempt_state()
        keys = _get_job_keys("HVD_ACCUM_LAUNCH_ID", "SLURM_JOB_ID")
        self.directory.require_write_access()
        self.directory.write_file(_JOB_FILE, f"{' '.join(keys)}\n".encode())

    def _move_previous_attempt_state(self) -> None:
        """Move the state of a previous attempt of this job to the directory, if there is one.

        A restart within one job thus resumes its state even if the script was edited in between.
        """
        is_requeued = int(os.environ.get("SLURM_RESTART_COUNT") or 0) > 0
        keys = set(_get_job_keys("HVD_ACCUM_LAUNCH_ID"))
        if is_requeued:
            keys.update(_get_job_keys("SLURM_JOB_ID"))
        for program_name in self._root.list_names():
            program_directory = self._root / program_name
            if keys & _read_job_keys(program_directory / self._name):
                _make_private_directory(program_directory)
                (program_directory / self._name).move_to(self.directory)
                program_directory.delete_if_empty()
                return

    def delete_directory(self) -> None:
        files.delete_checkpoint(self.directory)
        self.directory.delete_file(_JOB_FILE)
        for directory in self.directory, self._program_directory, self._root:
            directory.delete_if_empty()


def _hash_bytes(*parts: bytes) -> str:
    return hashlib.blake2b(b"".join(parts), digest_size=6).hexdigest()


def _get_program_name() -> str:
    """Return a name that is the same for each run of one command, until its script is edited."""
    script, arguments = Path(sys.argv[0]), repr(sys.argv[1:]).encode()
    source = script.read_bytes() if script.is_file() else repr(sys.orig_argv).encode()
    return os.environ.get(CALL_VARIABLE) or f"{script.stem}-{_hash_bytes(arguments, source)}"


def _get_job_keys(*variable_names: str) -> list[str]:
    command = repr(sys.argv).encode()
    job_ids = map(os.environ.get, variable_names)
    return [_hash_bytes(os.fsencode(job_id), command) for job_id in job_ids if job_id]


def _read_job_keys(directory: Directory) -> set[str]:
    try:
        return set(directory.read_file(_JOB_FILE).decode(errors="replace").split())
    except OSError:  # it holds no state, or another user's
        return set()


def _make_private_directory(directory: Directory) -> None:
    """Restrict `directory` to its owner. In a bucket, the bucket's policy controls the access."""
    if isinstance(directory, LocalDirectory):
        directory.path.parent.mkdir(parents=True, exist_ok=True)
        directory.path.mkdir(0o700, exist_ok=True)
        _require_trusted_files(directory.path)
        with contextlib.suppress(PermissionError):  # some mounts have fixed modes
            directory.path.chmod(0o700)


def _require_trusted_files(directory: Path) -> None:
    """Raise `CheckpointError` if another user owns or can write anything in `directory`."""
    with tempfile.TemporaryFile(dir=directory.parent) as probe:  # a mount may map user ids
        user_id = os.fstat(probe.fileno()).st_uid
    is_private = not directory.lstat().st_mode & 0o077
    for path in (directory, *directory.rglob("*")):
        with contextlib.suppress(FileNotFoundError):  # another process set is saving
            status = path.lstat()
            if status.st_uid != user_id or (status.st_mode & stat.S_IWOTH and not is_private):
                raise CheckpointError(
                    f"{path} belongs to another user, or any user can write it. An elastic state "
                    "is unpickled, which can run any code, so it is not loaded. Delete "
                    f"{directory}, or set HVD_ACCUM_ELASTIC_DIR to a directory that you own."
                )
