"""The lock that gives one run at a time a directory."""

import secrets
import warnings
from pathlib import Path

from filelock import FileLock, Timeout

from ignite_es.errors import UsageError

_TOKEN_LENGTH = 16


class DirectoryLock:
    """A file lock, which the system releases when the process dies, and a token file with a random name.

    The lock follows a directory that is moved, so it does not prevent a second run from reusing the path.
    The token shows whether the path still refers to the locked directory.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        # A soft lock is a file that outlives a killed process, and would block a resume on another node.
        self._lock = FileLock(directory / ".lock", blocking=False, fallback_to_soft=False)
        self._token_path = directory / f".lock.{secrets.token_hex(_TOKEN_LENGTH // 2)}"

    def acquire(self) -> None:
        try:
            self._lock.acquire()
        except Timeout:
            raise UsageError(
                f"Another run is writing to {self._directory}. Wait until it ends, or choose another run_dir."
            ) from None
        except (OSError, NotImplementedError):
            warnings.warn(
                f"{self._directory} cannot be locked, so do not start a second run in it.", stacklevel=2
            )
        self._token_path.touch()

    def require_held(self) -> None:
        if not self._token_path.exists():
            raise UsageError(
                f"The run directory {self._directory} no longer has this run's {self._token_path.name}, so "
                "this run writes nothing more to that path. Either that file was deleted, or the directory "
                "was deleted, moved or taken over. If it was moved, resume with its new path as run_dir."
            )

    def remove_other_tokens(self) -> None:
        """Delete the tokens of killed runs."""
        for path in self._directory.glob(".lock." + "[0-9a-f]" * _TOKEN_LENGTH):
            if path != self._token_path:
                path.unlink(missing_ok=True)

    def release(self) -> None:
        try:
            if self._token_path.exists():
                self._token_path.unlink()
        finally:
            self._lock.release()
