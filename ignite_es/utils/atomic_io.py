"""Atomic, durable writes that never replace another run's or the user's file, and safe loading."""

import errno
import glob
import hashlib
import itertools
import os
import pickle
import secrets
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from ignite_es.errors import UsageError

TEMPORARY_SUFFIX = ".partial"
_TEMPORARY_ID_LENGTH = 8
_RETRY_DELAYS = (0.01, 0.1, 0.5, 1.0, 2.0)
#: The errors with which network and FUSE file systems reject fsync on a directory.
_FSYNC_UNSUPPORTED_ERRNOS = (
    errno.EINVAL,
    errno.ENOTSUP,
    errno.ENOSYS,
    errno.EBADF,
    errno.EACCES,
    errno.EPERM,
)
#: What unpickling a numeric NumPy array needs, by name. A file cannot call `ndarray`, which would accept
#: pointers: that name is a placeholder, and no file can refer to a name with a line break.
_NUMPY_GLOBALS: dict[str, Any] = {
    "numpy.ndarray": frozenset,
    "\nndarray": np.ndarray,
    f"{np.empty(0).__reduce__()[0].__module__}._reconstruct": lambda *_: np.empty(0),
    "numpy.dtype": np.dtype,
    **{f"\n{code}": type(np.dtype(code)) for code in "?bhilqBHILQefdFD"},
}
_LOAD_LOCK = threading.Lock()
#: Checkpoints and PNG files end with checksums of their contents, so the tail identifies them.
SIGNATURE_BYTES = 4096
HEADER_BYTES = 1 << 20


def write_atomically(
    path: Path, write: Callable[[IO[bytes]], object], before_replace: Callable[[Path], None] | None = None
) -> None:
    """Replace `path` only after the new contents are on disk.

    The temporary file has a unique name, so the rename fails if the directory is replaced during the write.

    Args:
        before_replace: Called with the complete temporary file. If it raises, `path` is left unchanged.
    """
    temporary_id = secrets.token_hex(_TEMPORARY_ID_LENGTH // 2)
    temporary_path = path.with_name(f".{path.name}.{temporary_id}{TEMPORARY_SUFFIX}")
    try:
        with temporary_path.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        if before_replace:
            before_replace(temporary_path)
        _replace_file(temporary_path, path)
    except (OSError, RuntimeError) as error:
        # torch.save reports a full disk as a RuntimeError about its zip archive.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        message = f"Cannot write {path}: {cause.strerror or cause}."
        if cause.errno == errno.ENOENT:
            message += " Its directory was deleted or moved."
        elif os.path.isfile(path):  # noqa: PTH113 - Before Python 3.14, Path.is_file can raise.
            message += " The previous version of the file is intact."
        raise OSError(cause.errno, message) from error
    finally:
        temporary_path.unlink(missing_ok=True)
    if os.name == "posix":
        sync_to_disk(path.parent)


def _replace_file(source: Path, target: Path) -> None:
    """Retry with backoff, since Windows cannot replace a file that a reader or a virus scanner has open."""
    for delay_seconds in _RETRY_DELAYS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay_seconds)
    source.replace(target)


def remove_temporary_files(path: Path) -> None:
    """Delete the temporary files that killed processes left while writing `path`."""
    for temporary_id in ("", "." + "[0-9a-f]" * _TEMPORARY_ID_LENGTH):  # Older versions used no ID.
        for temporary_path in path.parent.glob(f".{glob.escape(path.name)}{temporary_id}{TEMPORARY_SUFFIX}"):
            temporary_path.unlink(missing_ok=True)


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in _FSYNC_UNSUPPORTED_ERRNOS):
            raise
    finally:
        os.close(descriptor)


def save_checkpoint(value: Any, path: Path) -> None:
    write_atomically(path, lambda file: torch.save(value, file))


def load_checkpoint(path: Path, mmap: bool = False) -> Any:
    try:
        is_allowed = np.ndarray in torch.serialization.get_safe_globals()  # By the user.
        values = _NUMPY_GLOBALS | ({"numpy.ndarray": np.ndarray} if is_allowed else {})
        numpy_globals: list[Any] = [(value, name) for name, value in values.items()]
        with _LOAD_LOCK, torch.serialization.safe_globals(numpy_globals):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except (FileNotFoundError, PermissionError):
        raise
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise UsageError(
            f"{path} is damaged, or is not a checkpoint of plain tensors; nothing in it was run. "
            "If its run warned about add_safe_globals, allow those classes. Otherwise restore it from a "
            "backup, or start a new run in another directory."
        ) from error


def find_unloadable_globals(path: Path) -> list[str]:
    """Return the names of the classes and functions in a checkpoint that `load_checkpoint` rejects."""
    return sorted(set(torch.serialization.get_unsafe_globals_in_checkpoint(path)) - _NUMPY_GLOBALS.keys())


def require_writable(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise UsageError(
            f"Cannot write to {directory} ({error.strerror}). Choose another directory."
        ) from error


class OwnedFiles:
    """Writes files, and verifies that each still has the contents it wrote before changing it again.

    Files are compared by content, because inode numbers and timestamps are unstable on network file systems.

    Args:
        require_directory: Called before every change. It raises if the directory must not be written to.
    """

    def __init__(self, require_directory: Callable[[], None] | None = None) -> None:
        self.require_directory = require_directory
        self._signatures: dict[Path, set[bytes | None]] = {}
        self._written_paths: set[Path] = set()

    def adopt(self, path: Path) -> None:
        """Treat the current contents of `path` as written by this object."""
        self._signatures[path] = {_compute_signature(path)}

    def is_owned(self, path: Path) -> bool:
        signature = _compute_signature(path)
        return signature is not None and signature in self._signatures.get(path, ())

    def is_replaceable(self, path: Path) -> bool:
        return not os.path.lexists(path) or self.is_owned(path)

    def write(self, path: Path, write: Callable[[IO[bytes]], object]) -> None:
        """Create or replace `path` atomically."""

        def prepare_replacement(temporary_path: Path) -> None:
            self._require_replaceable(path)
            # Both versions count as owned, since KeyboardInterrupt can arrive on either side of the rename.
            self._signatures[path] = {_compute_signature(path), _compute_signature(temporary_path)}

        self._require_replaceable(path)
        if path not in self._written_paths:
            self._written_paths.add(path)
            remove_temporary_files(path)
        write_atomically(path, write, prepare_replacement)

    def append(self, path: Path, data: bytes) -> None:
        self._require_replaceable(path)
        with path.open("ab") as file:
            file.write(data)
        self.adopt(path)

    def remove(self, path: Path) -> None:
        """Delete `path` if it is owned."""
        if self.is_owned(path):
            path.unlink()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"require_directory": None}  # A copy does not hold the directory's lock.

    def _require_replaceable(self, path: Path) -> None:
        if self.require_directory:
            self.require_directory()
        if not self.is_replaceable(path):
            raise UsageError(
                f"{path} was written by another run or program while this run was using that path. "
                "It was left unchanged. Use a separate path for each writer."
            )


def find_free_path(path: Path) -> Path:
    """Return `path`, or the first numbered variant of it that does not exist."""
    paths = itertools.chain([path], (path.with_stem(f"{path.stem}_{n}") for n in itertools.count(2)))
    return next(path for path in paths if not os.path.lexists(path))


def displace_file(path: Path) -> None:
    """Rename a file that is not owned, so that its name can be used, and warn."""
    new_path = path.rename(find_free_path(path.with_stem(f"{path.stem}_displaced")))
    warnings.warn(f"{path} was not recognized as this run's file. It is now {new_path.name}.", stacklevel=3)


def read_header(path: Path) -> bytes:
    """Return the first `HEADER_BYTES` of the file, or no bytes if there is no such file."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(HEADER_BYTES)


def _compute_signature(path: Path) -> bytes | None:
    """Return a hash of the file's size and tail, or `None` if there is no such file."""
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - SIGNATURE_BYTES))
            return hashlib.sha256(b"%d %b" % (size, file.read())).digest()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None
