"""The exceptions for invalid usage, and the argument validators that raise them."""

import inspect
import math
import os
import re
from collections.abc import Collection
from numbers import Integral, Number, Real
from os import PathLike
from pathlib import Path
from typing import Any

# `Path` collapses "s3://" to "s3:/". A scheme has at least two characters, unlike a Windows drive, and
# fsspec chains schemes with "::".
_URL = re.compile(r"\s*(?:[\w+.-]+::)*(?P<scheme>\w[\w+.-]+):[/\\]")


class UsageError(ValueError):
    """An invalid option or input. The message states the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(escape_lines(message))


class ResumeMismatchError(UsageError):
    """The run directory contains a run of a different task or with different settings."""


def escape_controls(text: str) -> str:
    """Return `text` with control characters written as in `repr`, which a terminal shows as text."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def escape_lines(text: str) -> str:
    """Like `escape_controls`, but keep the line breaks."""
    return "\n".join(map(escape_controls, text.split("\n")))


def format_value(value: object) -> str:
    """Return a rejected argument as text for an error message.

    Containers, functions and other objects show only their type, because their repr can hold credentials.
    """
    if isinstance(value, str | Number | type | None):
        return f"{value!r:.80}"
    shape = getattr(value, "shape", None)
    return type(value).__name__ + (f" of shape {list(shape)}" if isinstance(shape, tuple) else "")


def validate_int(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise UsageError(f"{name} must be a whole number of at least {minimum}, got {format_value(value)}.")


def validate_number(name: str, value: float, minimum: float = -math.inf) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and value >= minimum):
        bound = "" if minimum == -math.inf else f" of at least {minimum:g}"
        raise UsageError(f"{name} must be a finite number{bound}, got {format_value(value)}.")


def validate_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        expected = ", ".join(map(repr, choices))
        raise UsageError(f"{name} must be one of {expected}, got {format_value(value)}.")


def get_signature(parameter: str, function: Any) -> inspect.Signature:
    """Return the signature. The error of `inspect.signature` would print a partial's arguments."""
    try:
        return inspect.signature(function)
    except ValueError:
        raise UsageError(
            f"The signature of {parameter} cannot be read. If it is a functools.partial, its arguments do "
            "not fit its function. If it is a built-in, wrap it in a lambda."
        ) from None


def to_local_path(parameter: str, value: str | PathLike[str]) -> Path:
    """Return `value` as a path with `~` expanded. Raise `UsageError`, naming `parameter`, if it is a URL."""
    # `str` comes first, because `os.fspath` of a cloud path downloads the file to a local cache.
    # The message has only the scheme: the rest of a URL can contain credentials.
    if match := _URL.match(str(value)) or _URL.match(os.fspath(value)):
        raise UsageError(
            f"{parameter} must be a local path, got a URL ({match['scheme']}://...). "
            "Mount the remote storage, or use a local path and copy the files."
        )
    return Path(os.path.expanduser(value))  # noqa: PTH111 - Path.expanduser raises for a name like "~logs".


def resolve_local_path(parameter: str, value: str | PathLike[str] | None) -> Path | None:
    """Return the absolute path, which stays valid if the working directory changes."""
    return None if value is None else to_local_path(parameter, value).resolve()
