"""The state that is in no `state_dict`: the attributes and captured variables that training changes."""

import copy
import inspect
import os
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ignite_es.rules.redaction import redact_text
from ignite_es.training.devices import load_optimizer_state
from ignite_es.training.rng import (
    GENERATOR_TYPES,
    create_generator,
    create_generator_adapter,
    serialize_rng_states,
)
from ignite_es.training.task import Task
from ignite_es.utils.references import (
    MAX_ITEMS,
    Variable,
    VariableFinder,
    assign_variable,
    has_hidden_state,
    is_user_code,
)
from ignite_es.utils.source_text import get_source
from ignite_es.weights.digests import compute_digest
from ignite_es.weights.state_dict import create_name_unwrapper, unwrap_model
from ignite_es.weights.tensors import copy_to_cpu, is_plain, sample_elements

MODEL_PATH, HOOKS_PATH = "the model's ", "the task's hooks"
#: The initial value of a larger tensor, array or list is not copied, and a change is detected by sampling.
MAX_COPIED_BYTES = 1 << 20
_CONTAINER_TYPES = {container_type.__name__: container_type for container_type in (list, tuple, set, deque)}
_SAMPLE_COUNT, _MAX_NESTING = 64, 6
#: `save_pretrained` sets these.
EXPORT_SUFFIXES = ("config.architectures", "config.dtype")
#: transformers sets these again when it needs them.
_DERIVED_SUFFIXES = (".problem_type", ".deprecation_warnings", "_kernels_mode", *EXPORT_SUFFIXES)
_HOOK_TABLES = (
    *("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"),
    *("_post_accumulate_grad_hooks", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"),
)


class _UnsupportedValueError(Exception):
    pass


class _Alias(str):
    """The first path of an object with state, in place of a further variable that refers to it."""


class _InitialValue(NamedTuple):
    digest: str
    encoded: Any  # `None` if the value is large or of an unsupported type.
    object_id: int
    pinned_value: Any  # If it is encoded. This prevents the reuse of its id.


class VariableSnapshot(NamedTuple):
    """Holds no reference to the user's modules and functions."""

    values: dict[str, _InitialValue]
    strings: dict[str, str]  # By digest.


class VariableState:
    """Saves and restores the variables that differ from their values at construction.

    An object's variables are restored together or not at all, so that a cache stays consistent with its
    length. Strings can be credentials, so they are saved as digests, and looked up among the initial values
    and the literals in the source text.

    Args:
        device: Where a restored tensor goes, if it was not on the CPU.
        max_bytes: A larger value is not saved.
        snapshot: Earlier initial values of the same objects.
    """

    def __init__(
        self,
        finder: VariableFinder,
        device: torch.device,
        max_bytes: float = float("inf"),
        snapshot: VariableSnapshot | None = None,
    ) -> None:
        self._finder, self._device, self._max_bytes = finder, device, max_bytes
        self.snapshot = snapshot or VariableSnapshot({}, {})
        for variable in () if snapshot else self._find_variables():
            try:
                encoded = self._encode(variable.value, MAX_COPIED_BYTES, is_initial=True)
            except _UnsupportedValueError:
                encoded = None
            self.snapshot.values[variable.path] = _InitialValue(
                self._compute_digest(variable.value), encoded, id(variable.value), encoded and variable.value
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the changed values by their object's path, and the paths of those that cannot be saved."""
        values, unsaved_paths = {}, []
        for parent_path, variables in self._find_changes().items():
            try:
                values[parent_path] = {
                    str(variable.name): (
                        ("process id", None)
                        if _is_process_id(variable)
                        else self._encode(variable.value, self._max_bytes),
                        self._is_initial_object(variable),
                    )
                    for variable in variables
                }
            except _UnsupportedValueError:
                unsaved_paths += [variable.path for variable in variables]
        return {"values": values, "unsaved": unsaved_paths}

    def find_changed_paths(self) -> list[str]:
        return [variable.path for variables in self._find_changes().values() for variable in variables]

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        variables = self._finder.find_variables()
        siblings: dict[str, dict[str, Variable]] = defaultdict(dict)
        for variable in variables:
            siblings[variable.parent_path][str(variable.name)] = variable
        objects = {**self._finder.roots, **{variable.path: variable.value for variable in variables}}
        unrestored_paths = list(state["unsaved"])
        for parent_path, values in state["values"].items():
            parent = objects.get(parent_path)
            # Training may have added an attribute, or a global that a function names.
            parent = parent.__globals__ if isinstance(parent, FunctionType) else parent
            targets = [
                siblings[parent_path].get(name, Variable(parent_path, name, parent, None)) for name in values
            ]
            try:
                self._restore(
                    [
                        (target, saved[0], saved[1])
                        for target, saved in zip(targets, values.values(), strict=True)
                    ]
                )
            except _UnsupportedValueError:
                unrestored_paths += [target.path for target in targets]
        if unrestored_paths:
            warnings.warn(
                f"The resumed run may differ from an uninterrupted one, because this state is not restored: "
                f"{', '.join(unrestored_paths[:10])}. Keep state in numbers, tensors and containers of them, "
                "or return it from the model's get_extra_state.",
                stacklevel=2,
            )

    def reset(self) -> None:
        """Restore the initial values, for each object whose changed variables were all copied."""
        for variables in self._find_changes().values():
            initial_values = [self.snapshot.values.get(variable.path) for variable in variables]
            if all(initial is None or initial.encoded for initial in initial_values):
                pairs = list(zip(variables, initial_values, strict=True))
                for variable in (
                    item for item, initial in pairs if not initial and self._has_initial_owner(item)
                ):
                    getattr(variable.owner, "__dict__", {}).pop(variable.name, None)
                self._restore(
                    [
                        (variable._replace(value=initial.pinned_value), initial.encoded, True)
                        for variable, initial in pairs
                        if initial
                    ]
                )

    def _has_initial_owner(self, variable: Variable) -> bool:
        """An object that has replaced another keeps its attributes."""
        parent = self.snapshot.values.get(variable.parent_path)
        return (
            parent.object_id == id(variable.owner) if parent else variable.parent_path in self._finder.roots
        )

    def _find_variables(self) -> list[Variable]:
        variables = self._finder.find_variables()
        first_paths = {id(root): path for path, root in self._finder.roots.items()}
        for index, variable in enumerate(variables):
            value = variable.value
            has_state = hasattr(type(value), "load_state_dict") and not isinstance(
                value, nn.Module | Optimizer
            )
            if has_state and (path := first_paths.setdefault(id(value), variable.path)) != variable.path:
                variables[index] = variable._replace(value=_Alias(path))
        nested_paths = {variable.path for variable in variables if _is_container(variable.value)}
        # A container's variable includes its items, and the task's own state is saved elsewhere.
        return [
            variable
            for variable in variables
            if id(variable.value) not in self._finder.excluded_ids
            and not (variable.parent_path in nested_paths and _is_container(variable.value))
        ]

    def _find_changes(self) -> dict[str, list[Variable]]:
        changes = defaultdict(list)
        for variable in self._find_variables():
            initial = self.snapshot.values.get(variable.path)
            is_opaque_state = isinstance(variable.value, Optimizer) or has_hidden_state(variable)
            if variable.path.endswith(_DERIVED_SUFFIXES) or self._guards_new_hook(variable):
                continue
            if is_opaque_state or not initial or initial.digest != self._compute_digest(variable.value):
                changes[variable.parent_path].append(variable)
        return changes

    def _guards_new_hook(self, variable: Variable) -> bool:
        """Return true for a flag of a module that has added a hook, which it must add again on resume."""
        initial = self.snapshot.values.get(variable.path)
        if not (variable.value is True and isinstance(variable.owner, nn.Module)):
            return False
        if initial and initial.digest == repr(True):
            return False
        initial_ids = set(map(id, self._finder.roots.get(HOOKS_PATH, ())))
        return any(id(hook) not in initial_ids for hook in find_user_hooks(variable.owner))

    def _encode(
        self, value: Any, max_bytes: float, is_initial: bool = False, depth: int = 0
    ) -> tuple[str, Any]:
        """Return a type name and a copy that loads with `weights_only=True`."""

        def encode_item(item: Any) -> tuple[str, Any]:
            return self._encode(item, max_bytes / len(value), is_initial, depth + 1)

        if type(value) in (bool, int, float, type(None), torch.dtype):
            return "scalar", value
        if id(value) in self._finder.excluded_ids or depth > _MAX_NESTING:
            raise _UnsupportedValueError
        if type(value) is _Alias:
            return "alias", str(value)
        if type(value) is str:
            if is_initial or value in self._finder.member_names:
                self.snapshot.strings[redact_text(value)] = value
            if redact_text(value) in self.snapshot.strings:
                return "string", redact_text(value)
        elif isinstance(value, Tensor):
            if is_plain(value) and not value.is_meta and value.nbytes <= max_bytes:
                return "tensor" if value.is_cpu else "device tensor", copy_to_cpu(value)
        elif isinstance(value, np.ndarray | np.generic):
            if value.dtype.kind in "biufc" and value.nbytes <= max_bytes:
                return "array" if isinstance(value, np.ndarray) else "numpy scalar", np.array(value)
        elif isinstance(value, GENERATOR_TYPES):
            return "generator", serialize_rng_states([create_generator_adapter(value).get_state()])[0]
        elif isinstance(value, Optimizer) and not is_initial:
            return "optimizer", (type(value).__name__, copy_to_cpu(value.state_dict()))
        elif type(value) in (dict, OrderedDict, defaultdict, Counter) and len(value) <= MAX_ITEMS:
            return "dict", [(encode_item(key), encode_item(item)) for key, item in value.items()]
        elif type(value) in _CONTAINER_TYPES.values() and 8 * len(value) <= max_bytes:
            if {*map(type, value)} <= {int, float}:
                return f"{type(value).__name__} of numbers", list(value)
            if len(value) <= MAX_ITEMS:
                return type(value).__name__, list(map(encode_item, value))
        raise _UnsupportedValueError

    def _is_initial_object(self, variable: Variable) -> bool:
        initial = self.snapshot.values.get(variable.path)
        is_mutable = isinstance(variable.value, Tensor | np.ndarray | dict | list | set | deque)
        return is_mutable and initial is not None and initial.object_id == id(variable.value)

    def _restore(self, entries: list[tuple[Variable, Any, bool]]) -> None:
        """Take each variable, its encoded value, and whether to update its object, which may be shared."""
        if any(variable.owner is None for variable, *_ in entries):
            raise _UnsupportedValueError
        updates: list[Callable[[], object]] = []
        for variable, encoded, is_in_place in entries:
            value = self._decode(encoded, variable.value, updates)
            if is_in_place and _can_copy_into(variable.value, value):
                updates.append(partial(_copy_into, variable.value, value))
                value = variable.value
            updates.append(partial(assign_variable, variable.owner, variable.name, value))
        for update in updates:
            update()

    def _decode(self, encoded: Any, current: Any, updates: list[Callable[[], object]]) -> Any:
        """Return the value. A generator or an optimizer is `current`, which `updates` will load."""
        match encoded:
            case "scalar", value:
                return value
            case "alias", path:
                objects = {variable.path: variable.value for variable in self._finder.find_variables()}
                if (target := self._finder.roots.get(path, objects.get(path))) is not None:
                    return target
            case "process id", _:
                return os.getpid()
            case "string", digest:
                literals = (name for name in self._finder.member_names if redact_text(name) == digest)
                if (text := self.snapshot.strings.get(digest, next(literals, None))) is not None:
                    return text
            case "tensor" | "device tensor" as type_name, tensor:
                return tensor.to("cpu" if type_name == "tensor" else self._device, copy=True)
            case "array" | "numpy scalar" as type_name, array:
                return array.copy() if type_name == "array" else array[()]
            case "generator", state if isinstance(current, GENERATOR_TYPES):
                updates.append(partial(create_generator_adapter(current).load_state, state))
                return current
            case "generator", state if generator := create_generator(state):  # Training had created it.
                return generator
            case "optimizer", (class_name, state) if type(current).__name__ == class_name:
                updates.append(partial(load_optimizer_state, current, state))
                return current
            case "dict", items:
                previous = current if isinstance(current, dict) else {}
                pairs = ((self._decode(key, None, updates), item) for key, item in items)
                return _create_like(
                    current, {key: self._decode(item, previous.get(key), updates) for key, item in pairs}
                )
            case type_name, items if type_name.endswith(" of numbers"):
                return _create_like(current, _CONTAINER_TYPES[type_name.split()[0]](items))
            case type_name, items if type_name in _CONTAINER_TYPES:
                previous = dict(enumerate(current)) if isinstance(current, list | tuple) else {}
                decoded = (
                    self._decode(item, previous.get(index), updates) for index, item in enumerate(items)
                )
                return _create_like(current, _CONTAINER_TYPES[type_name](decoded))
        raise _UnsupportedValueError

    def _compute_digest(self, value: Any) -> str:
        return repr(value) if type(value) in (bool, int, float) else compute_digest(self._summarize(value))

    def _summarize(self, value: Any, depth: int = 0) -> Any:
        """Return a value of bounded size that changes when `value` does."""
        if isinstance(value, Tensor) and id(value) not in self._finder.excluded_ids:
            if is_plain(value) and not value.is_meta and value.nbytes <= MAX_COPIED_BYTES:
                return value
            if not is_plain(value) or value.is_meta:
                return id(value)
            return (
                id(value),
                0 if value.is_inference() else value._version,
                sample_elements(value, _SAMPLE_COUNT),
            )
        if isinstance(value, np.ndarray):
            is_small = value.nbytes <= MAX_COPIED_BYTES
            return value if is_small else (id(value), value.flat[:: (value.size // _SAMPLE_COUNT + 1) | 1])
        if isinstance(value, GENERATOR_TYPES):
            return create_generator_adapter(value).get_state()
        if _is_container(value) and depth < _MAX_NESTING:
            items = list(value.items() if isinstance(value, dict) else value)
            sample = items[:: len(items) // _SAMPLE_COUNT] if len(items) > MAX_ITEMS else items
            return [len(items), *(self._summarize(item, depth + 1) for item in sample)]
        if hasattr(type(value), "iloc"):
            return value.shape, value.iloc[:: len(value) // _SAMPLE_COUNT + 1]
        if isinstance(value, partial):
            return self._summarize([value.func, value.args, value.keywords], depth + 1)
        if inspect.isroutine(value) or isinstance(value, type | np.ufunc):
            source = get_source(value) if isinstance(value, FunctionType) and is_user_code(value) else None
            return source.digest if source else getattr(value, "__name__", "")
        return (
            value
            if isinstance(value, int | float | str | np.generic | None)
            else repr(value)
            if isinstance(value, Enum)
            else type(value).__name__
        )


@contextmanager
def preserve_variables(finder: VariableFinder, device: torch.device) -> Iterator[None]:
    """Undo the changes to the variables, for calls that a plain loop would not make."""
    state = VariableState(finder, device)
    try:
        yield
    finally:
        state.reset()


def _is_process_id(variable: Variable) -> bool:
    """Code that stores this resets its state when the id differs."""
    return "pid" in str(variable.name) and type(variable.value) is int and variable.value == os.getpid()


def _create_like(current: Any, container: Any) -> Any:
    """Return the items in a copy of `current`, to keep a deque's `maxlen` and a dict's class."""
    if isinstance(container, dict | deque) and isinstance(current, type(container)):
        _copy_into(duplicate := copy.copy(current), container)
        return duplicate
    return container


def _can_copy_into(target: Any, source: Any) -> bool:
    if isinstance(source, Tensor | np.ndarray):
        is_array = isinstance(target, Tensor if isinstance(source, Tensor) else np.ndarray)
        return is_array and (target.shape, target.dtype) == (source.shape, source.dtype)
    return isinstance(source, dict | list | set | deque) and isinstance(target, type(source))


def _copy_into(target: Any, source: Any) -> None:
    if isinstance(target, Tensor):
        target.data.copy_(source)
    elif isinstance(target, np.ndarray):
        target[...] = source
    else:
        target.clear()
        (target.update if isinstance(target, dict | set) else target.extend)(source)


def _is_container(value: Any) -> bool:
    return isinstance(value, (dict, *_CONTAINER_TYPES.values()))


def create_task_finder(task: Task, for_training: bool = True) -> VariableFinder:
    """Return a finder for the variables of the model and the task's functions, which no `state_dict` has."""
    model, unwrap_name = task.model, create_name_unwrapper(task.model)
    roots: dict[str, Any] = {
        MODEL_PATH + unwrap_name(path): module
        for path, module in model.named_modules()
        if unwrap_model(module) is module
    }
    for name in ("loss", "loss_weight", "prepare_batch", "forward", "evaluate", *["step"] * for_training):
        roots[f"the task's {name}"] = getattr(task, name)
    if for_training:
        roots[HOOKS_PATH] = find_user_hooks(model, *task.optimizers)
        roots |= {f"optimizer {number}": optimizer for number, optimizer in enumerate(task.optimizers, 1)}
    return VariableFinder(roots, list_task_members(task))


def list_task_members(task: Task) -> list[Any]:
    """Return the objects whose state a checkpoint has through their `state_dict`."""
    model = task.model
    buffers = [
        buffer
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in getattr(module, "_non_persistent_buffers_set", ())
    ]
    return [*model.modules(), *model.parameters(), *buffers, *task.optimizers, *task.schedulers]


def find_user_hooks(model: nn.Module, *optimizers: Optimizer) -> list[Any]:
    owners = [*model.modules(), *model.parameters(), *optimizers]
    tables = (getattr(owner, name, None) for owner in owners for name in _HOOK_TABLES)
    return [hook for table in tables if table for hook in table.values() if _is_user_hook(hook)]


def _is_user_hook(value: Any) -> bool:
    """Also true for the hooks through which `torch.nn.utils` applies the user's pruning or normalization."""
    function = value.func if isinstance(value, partial) else getattr(value, "__func__", value)
    return (
        is_user_code(function)
        or is_user_code(type(function))
        or type(value).__module__.startswith("torch.nn.utils.")
    )
