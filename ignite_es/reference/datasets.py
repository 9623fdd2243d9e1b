"""Locating, downloading and loading the reference datasets."""

import os
import socket
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from importlib import import_module
from os import PathLike
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock
from torch import Tensor

from ignite_es.errors import UsageError, to_local_path

COMPATIBLE_VERSIONS = "torch 2.15, torch-geometric 2.8 and torchvision 0.29"
#: A download fails after this long without data.
DOWNLOAD_TIMEOUT_SECONDS = 30.0
DataDir = str | PathLike[str] | None


def resolve_data_dir(data_dir: DataDir) -> Path:
    return to_local_path("The data directory", data_dir or os.environ.get("IGNITE_ES_DATA") or "data")


def import_extra(name: str) -> ModuleType:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch-geometric uses deprecated torch APIs.
            return import_module(name)
    except ModuleNotFoundError as error:
        raise UsageError(
            f'This model needs {error.name}. In the checkout, run: pip install ".[reference]"'
        ) from None
    except (AttributeError, ImportError, OSError, RuntimeError) as error:
        # A package that was written or compiled for another torch version raises these.
        package = name.partition(".")[0]
        cause = _summarize_error(error)
        raise UsageError(
            f"{package} cannot be imported with torch {torch.__version__} ({cause}). "
            f'{COMPATIBLE_VERSIONS} work together. In the checkout, run: pip install ".[reference]"'
        ) from error


def load_dataset[T](
    name: str,
    directory: Path,
    files: Sequence[str],
    read: Callable[[bool], T],
    cache_directory: Path | None = None,
) -> T:
    """Call `read(download)`, which expects `files` in `directory`, and turn a failure into a `UsageError`.

    `cache_directory` is where the loader stores the data that it derives from those files.
    """
    missing_files = [file for file in files if not (directory / file).exists()]
    try:
        # Another rank may still be downloading, or deriving the cache, although the files exist.
        with _lock_directory(directory):
            missing_files = [file for file in files if not (directory / file).exists()]
            with _use_socket_timeout() if missing_files else nullcontext():
                return read(bool(missing_files))
    except ModuleNotFoundError as error:
        import_extra(str(error.name))
        raise
    except Exception as error:  # The loaders raise many exception types for a corrupt file.
        cause = _summarize_error(error)
        if missing_files:
            raise UsageError(
                f"{name} was not found, and downloading it failed ({cause}).\n"
                f"Put {', '.join(missing_files)} in {directory}, "
                "or set --data-dir or IGNITE_ES_DATA to the data directory."
            ) from error
        if cache_directory and any(cache_directory.glob("*")):
            raise UsageError(
                f"{name} in {cache_directory} is damaged ({cause}).\nDelete that directory to regenerate it."
            ) from error
        raise UsageError(
            f"{name} in {directory} is damaged ({cause}).\nDelete that directory to download it again."
        ) from error


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):  # A read-only directory cannot be locked, and has no writer.
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(directory / ".lock", fallback_to_soft=False))
        yield


@contextmanager
def _use_socket_timeout() -> Iterator[None]:
    """torchvision's downloads use the default timeout, which is infinite."""
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(previous_timeout or DOWNLOAD_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(previous_timeout)


def _summarize_error(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:120]


def normalize_pixels(pixels: Tensor, mean: float, std: float) -> Tensor:
    return pixels.to(torch.float32, memory_format=torch.contiguous_format).div_(255).sub_(mean).div_(std)
