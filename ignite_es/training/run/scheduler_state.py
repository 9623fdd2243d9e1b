"""Scheduler state in which the strings that the scheduler was built with are replaced by digests.

A torch scheduler's `state_dict` has all of its attributes, and those of a callable `lr_lambda`, credentials
included. A resumed run builds the same scheduler, so it can look each digest up among its own strings.
"""

import argparse
import dataclasses
import inspect
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from ignite_es.errors import UsageError
from ignite_es.rules.redaction import is_digest, redact_text

type KeyPath = tuple[Any, ...]
#: The strings in the state of torch's own schedulers, which are saved unredacted.
_TORCH_OPTIONS = {
    *("cos", "linear", "min", "max", "rel", "abs", "triangular", "triangular2", "exp_range"),
    *("cycle", "iterations", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"),
}
_COPY_HOOKS = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__deepcopy__")
#: Keyed by the scheduler's `id`. It outlives a `fit`, so the next does not treat trained values as initial.
_INITIAL_STRINGS: dict[int, dict[KeyPath, str]] = {}


class SchedulerState:
    def __init__(self, scheduler: LRScheduler) -> None:
        self._scheduler = scheduler
        if id(scheduler) not in _INITIAL_STRINGS:
            _INITIAL_STRINGS[id(scheduler)] = _find_strings(scheduler)
            weakref.finalize(scheduler, _INITIAL_STRINGS.pop, id(scheduler))
        self._initial_strings = _INITIAL_STRINGS[id(scheduler)]

    def state_dict(self) -> dict[str, Any]:
        private_strings = set(self._initial_strings.values()) - _TORCH_OPTIONS
        state = self._scheduler.state_dict()
        return _map_strings(lambda _, text: redact_text(text) if text in private_strings else text, state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        strings_by_digest = {redact_text(text): text for text in self._initial_strings.values()}

        def resolve_digest(path: KeyPath, saved: str) -> str:
            if saved in strings_by_digest or not is_digest(saved):
                return strings_by_digest.get(saved, saved)
            # The run's fingerprint includes these strings, so only a resume with same_task=True gets here.
            name = f"{type(self._scheduler).__name__}'s {'.'.join(map(str, path))}"
            cause = f"{name} was another string, which the run saved only as a digest."
            if path not in self._initial_strings:
                raise UsageError(f"{cause} Build the scheduler with a string there.")
            warnings.warn(f"{cause} The string that the scheduler was built with is used.", stacklevel=2)
            return self._initial_strings[path]

        self._scheduler.load_state_dict(_map_strings(resolve_digest, state))


def find_private_strings(scheduler: LRScheduler) -> dict[KeyPath, str]:
    """Return the strings in the scheduler's state, except for torch's option names."""
    return {path: text for path, text in _find_strings(scheduler).items() if text not in _TORCH_OPTIONS}


def _find_strings(scheduler: LRScheduler) -> dict[KeyPath, str]:
    strings: dict[KeyPath, str] = {}
    _map_strings(strings.setdefault, scheduler.state_dict())
    return strings


def _map_strings(transform: Callable[[KeyPath, str], str], state: Mapping[str, Any]) -> Any:
    """Return a copy of `state` with each string replaced by `transform(path, text)`.

    Shared and cyclic references are preserved. It builds new containers and records, and only of plain
    types: copying a subclass or a singleton can give an object that shares its contents with the user's.
    """
    copies: dict[int, Any] = {}

    def visit(value: Any, path: KeyPath) -> Any:
        value_type: Any = type(value)
        result: Any
        if value_type is str:
            return transform(path, value)
        if value_type is tuple:
            return tuple(visit(item, (*path, index)) for index, item in enumerate(value))
        if id(value) in copies:
            return copies[id(value)]
        if value_type is list:
            result = copies[id(value)] = []
            result.extend(visit(item, (*path, index)) for index, item in enumerate(value))
        elif value_type in (dict, OrderedDict):
            result = copies[id(value)] = value_type()
            result.update((key, visit(item, (*path, key))) for key, item in value.items())
        elif _is_plain_record(value_type):
            result = copies[id(value)] = value_type.__new__(value_type)
            field_names = (
                [f.name for f in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            )
            for name in (*getattr(value, "__dict__", ()), *field_names):
                if hasattr(value, name):
                    object.__setattr__(result, name, visit(getattr(value, name), (*path, name)))
        return copies.get(id(value), value)

    return visit(state, ())


def _is_plain_record(value_type: type) -> bool:
    """Return whether copying or loading an instance runs none of the user's code, which would see digests."""
    if not dataclasses.is_dataclass(value_type):
        return value_type in (argparse.Namespace, SimpleNamespace)
    if value_type.__new__ is not object.__new__:
        return False
    hooks = (getattr(value_type, name, None) for name in _COPY_HOOKS)
    return not any(inspect.isfunction(hook) and hook.__module__ != "dataclasses" for hook in hooks)
