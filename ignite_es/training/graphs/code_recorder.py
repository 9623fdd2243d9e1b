"""Records which Python code a step runs."""

import datetime
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FrameType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ignite_es.training.rng import GENERATOR_TYPES
from ignite_es.utils.references import is_user_module

#: These packages are taken as constant, except for torch's layers and `torch.nn.functional`.
_CONSTANT_PACKAGES = ("torch", "numpy", "ignite_es")


def is_constant_module(name: object) -> bool:
    package = str(name).partition(".")[0]
    return package in _CONSTANT_PACKAGES or (
        package in sys.stdlib_module_names and not is_user_module(package)
    )


class CodeRecorder:
    """Records the functions that run on this thread, and the first call that has an external effect."""

    def __init__(self) -> None:
        self._functions: dict[tuple[CodeType, int], dict[str, Any]] = {}
        self._instances = WeakValueDictionary[int, Any]()
        self.external_call: str | None = None
        #: The number of torch's built-in functions that raised during the latest recording.
        self.exception_count = 0

    @property
    def functions(self) -> list[tuple[CodeType, dict[str, Any]]]:
        """The code and the globals of each."""
        return [(code, namespace) for (code, _), namespace in self._functions.items()]

    @property
    def instances(self) -> list[Any]:
        """The objects whose methods have run, and that are still alive."""
        return list(self._instances.values())

    def has_name(self, name: str) -> bool:
        return any(name in code.co_names for code, _ in self._functions)

    def is_capture_aware(self, filename: str) -> bool:
        """Return whether the file's library has asked if a graph is being captured, as transformers does."""
        packages = {
            code: str(namespace.get("__name__")).partition(".")[0] for code, namespace in self.functions
        }
        aware_packages = {
            packages[code] for code in packages if "is_current_stream_capturing" in code.co_names
        }
        return any(code.co_filename == filename and packages[code] in aware_packages for code in packages)

    @contextmanager
    def record(self) -> Iterator[None]:
        self.external_call, self.exception_count = None, 0
        # Otherwise the hooks and custom functions of the backward pass run on another thread.
        with torch.autograd.set_multithreading_enabled(False):
            sys.setprofile(self._record_event)
            try:
                yield
            finally:
                sys.setprofile(None)

    def _record_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call" and not is_constant_module(frame.f_globals.get("__name__")):
            self._functions[frame.f_code, id(frame.f_globals)] = frame.f_globals
            argument = frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
            if not (is_constant_module(type(argument).__module__) or issubclass(type(argument), Tensor)):
                with suppress(TypeError):  # It does not support weak references.
                    self._instances[id(argument)] = argument
        elif event == "c_exception":
            is_method = issubclass(type(function.__self__), Tensor)
            self.exception_count += is_method or str(function.__module__).startswith("torch")
        elif event == "c_call" and not self.external_call:
            owner = function.__self__
            if (
                function is print
                or owner is datetime.datetime
                or function.__module__ in ("time", os.name)
                or issubclass(type(owner), (io.IOBase, *GENERATOR_TYPES))
            ):
                self.external_call = function.__qualname__
