"""The variables that user-defined code can reach, found through the names in its source text."""

import argparse
import dataclasses
import inspect
import io
import os
import re
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from numbers import Number
from pathlib import Path
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from ignite_es.utils.source_text import get_source

#: A longer container is treated as data, and its items are not visited.
MAX_ITEMS = 1000
MAX_DEPTH = 12
_LIBRARY_PATHS = (
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]) + os.sep,
    "<frozen",
)
#: The methods that PyTorch, Ignite and this package call.
_ENTRY_METHODS = frozenset(
    {"forward", "backward", "train", "step", "get_lr", "update", "compute", "set_epoch"}
    | {"__call__", "__iter__", "__next__", "__getitem__", "__getitems__"}
)
#: The attributes of these packages' objects are settings and state, as those of a distribution or a sampler.
_TRANSPARENT_PACKAGES = (
    "torch.distributions.",
    "torch.quasirandom",
    "torch.utils.data.",
    "scipy.stats.",
    "sklearn.",
)
#: The objects of these packages hold no state that affects training, or only state that is examined.
_INERT_PACKAGES = frozenset(
    {"torch", "numpy", "pandas", "scipy", "PIL", "ignite", "ignite_es", "transformers", "torch_geometric"}
    | {"tqdm", "rich", "loguru", "tensorboardX", "wandb", "mlflow", "comet_ml", "neptune", "aim", "clearml"}
    | {"optuna", "matplotlib", "absl", "h5py", *sys.stdlib_module_names}
)
#: A launcher sets these to other values in each job.
_JOB_VARIABLE_PATTERN = re.compile(r"RANK|SLURM|PBS|MASTER|JOB|CUDA|HOST|DIR|PATH|HOME|TOKEN|KEY")
_MODULE_INTERNALS = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
_OPTIMIZER_INTERNALS = ("state", "param_groups", "defaults", "step", "_zero_grad_profile_name")
_CONTAINER_TYPES = (list, tuple, deque)
_CACHED_FUNCTION_TYPE: Any = type(cache(id))


class Variable(NamedTuple):
    """An attribute, a container's item, or a function's global, closure variable or default argument."""

    parent_path: str
    name: Any
    owner: Any
    value: Any
    #: False for a module's attribute that no user-defined code names.
    is_used: bool = True

    @property
    def path(self) -> str:
        return join_path(self.parent_path, self.name)


def join_path(parent_path: str, name: Any) -> str:
    return f"{parent_path}{'' if parent_path.endswith(' ') else '.'}{name}"


def assign_variable(owner: Any, name: Any, value: Any) -> None:
    if isinstance(owner, CellType):
        owner.cell_contents = value
    elif isinstance(owner, MutableMapping | list | deque):
        owner[name] = value
    elif isinstance(owner, type):
        setattr(owner, name, value)
    elif not isinstance(owner, tuple):
        object.__setattr__(owner, name, value)


def is_user_code(value: object) -> bool:
    """Return whether `value` is a function, class or module that is not part of an installed library."""
    if isinstance(value, FunctionType):
        return not inspect.getfile(value).startswith(_LIBRARY_PATHS)
    if isinstance(value, type):
        return is_user_module(value.__module__)
    return isinstance(value, ModuleType) and is_user_module(value.__name__)


def has_hidden_state(variable: Variable) -> bool:
    """Return true for an iterator, and for an unknown library's object that a function names."""
    value = variable.value
    if isinstance(value, io.IOBase):
        return "r" in str(getattr(value, "mode", ""))
    is_captured = isinstance(variable.owner, CellType) or (
        type(variable.owner) is dict and "__name__" in variable.owner
    )
    is_unknown = is_captured and type(value).__module__.partition(".")[0] not in _INERT_PACKAGES
    is_examined = isinstance(value, (Mapping, Enum, *_CONTAINER_TYPES)) or _is_inspectable(value)
    return isinstance(value, Iterator) or (is_unknown and not is_examined)


def is_table(value: object) -> bool:
    """Return true for a DataFrame or a SciPy sparse matrix, which may be a dict that iterates over rows."""
    return hasattr(type(value), "iloc") or hasattr(type(value), "tocoo")


def find_references(function: Any) -> list[Any]:
    """Return the values that `function` names outside its arguments. Modules are not entered."""
    finder = VariableFinder({"": function}, enter_modules=False)
    return [function, *(variable.value for variable in finder.find_variables())]


def find_bindings(function: Any) -> dict[str, Any]:
    """Like `find_references`, but by path, and without the numbers that are no index, such as a counter."""
    finder = VariableFinder({"": function}, enter_modules=False)
    return {
        variable.path: variable.value
        for variable in finder.find_variables()
        if not isinstance(variable.value, Number) or variable.name in finder.index_names
    }


class VariableFinder:
    """Walks from `roots`, by path, through attributes, containers, closures and the globals that code names.

    Of a user-defined object or a configuration, it visits the members that user-defined code names, so a
    script's unrelated arguments are left out. A library's modules and callables are visited in full.

    Args:
        excluded: Objects that are not entered, unless they are roots. They must outlive the finder.
    """

    def __init__(
        self, roots: Mapping[str, Any], excluded: Iterable[Any] = (), enter_modules: bool = True
    ) -> None:
        self.roots, self._enter_modules = roots, enter_modules
        self.excluded_ids = set(map(id, excluded))
        self.member_names = set(_ENTRY_METHODS)
        self.index_names = set[str]()
        self._container_names = set[str]()
        self._fully_used_ids = set[int]()
        #: The classes that a function names, and so may instantiate on each call.
        self._instantiated_ids = set[int]()

    def find_variables(self) -> list[Variable]:
        while True:  # Code that is found late may name a member of an object that was visited earlier.
            name_count, variables = self._count_names(), list[Variable]()
            self._visited_ids = self.excluded_ids | set(map(id, self.roots.values()))
            for path, root in self.roots.items():
                self._visit(path, root, False, 0, variables)
            if self._count_names() == name_count:
                return variables

    def select_keys(self, container: Mapping[Any, Any]) -> list[Any]:
        """Return the keys that the code names. If it names none, it uses the container as a whole."""
        # A dict that was built from a set of strings has another order in each process.
        keys = sorted(container) if all(type(key) is str for key in container) else list(container)
        named_keys = [key for key in keys if key in self.member_names]
        return named_keys if named_keys and id(container) not in self._fully_used_ids else keys

    def _count_names(self) -> int:
        return len(self.member_names) + len(self._container_names) + len(self._fully_used_ids)

    def _visit(self, path: str, value: Any, in_library: bool, depth: int, variables: list[Variable]) -> None:
        if isinstance(value, nn.Module):
            in_library = not is_user_code(type(value))
        for owner, name, member, is_used in list(self._iter_members(value, in_library)):
            variables.append(Variable(path, name, owner, member, is_used))
            if name in self._container_names and (isinstance(member, dict) or _is_record(member)):
                self._fully_used_ids.add(id(member))
            if (
                isinstance(value, FunctionType)
                and isinstance(member, type)
                and id(member) not in self._visited_ids
            ):
                self._instantiated_ids.add(id(member))
            if is_used and depth < MAX_DEPTH and id(member) not in self._visited_ids:
                if isinstance(member, int | float | str | None):
                    continue
                self._visited_ids.add(id(member))
                self._visit(join_path(path, name), member, in_library, depth + 1, variables)

    def _iter_members(self, value: Any, in_library: bool) -> Iterator[tuple[Any, Any, Any, bool]]:
        if isinstance(value, FunctionType):
            yield from ((*member, True) for member in self._iter_captured_values(value))
        elif isinstance(value, MethodType):
            yield from (((), "function", value.__func__, True), ((), "self", value.__self__, True))
        elif isinstance(value, partial):
            arguments: dict[Any, Any] = {
                "function": value.func,
                **dict(enumerate(value.args)),
                **value.keywords,
            }
            yield from (((), name, item, True) for name, item in arguments.items())
        elif isinstance(value, property | staticmethod | classmethod):
            yield (), "function", value.fget if isinstance(value, property) else value.__func__, True
        elif isinstance(value, (Mapping, *_CONTAINER_TYPES)):
            if len(value) <= MAX_ITEMS and not is_table(value):
                yield from self._iter_items(value)
        elif isinstance(value, type | ModuleType):
            if is_user_code(value):
                yield from self._iter_definitions(value)
        elif isinstance(value, _CACHED_FUNCTION_TYPE):
            yield (), "function", value.__wrapped__, True
        elif _has_dynamic_attributes(value):
            names = sorted(name for name in self.member_names if name.isidentifier() and name in value)
            yield from (((), name, getattr(value, name, None), True) for name in names)
        elif _is_inspectable(value) and (self._enter_modules or not isinstance(value, nn.Module)):
            yield from self._iter_attributes(value, in_library)

    def _iter_captured_values(self, function: FunctionType) -> Iterator[tuple[Any, Any, Any]]:
        is_user_function = is_user_code(function)
        if not is_user_function and hasattr(function, "__wrapped__"):
            yield (), "function", function.__wrapped__
            return
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        names: Iterable[str] = cells
        if is_user_function:
            if source := get_source(function):
                names = source.free_names
                self.member_names |= source.member_names
                self.index_names |= source.index_names
                self._container_names |= source.container_names
                if not {"environ", "getenv"}.isdisjoint((*source.member_names, *names)):
                    keys = (key for key in sorted(source.member_names) if key.isupper())
                    yield from (
                        ((), key, os.getenv(key)) for key in keys if not _JOB_VARIABLE_PATTERN.search(key)
                    )
            else:
                with suppress(ValueError):  # A closure variable is still unassigned.
                    variables = inspect.getclosurevars(function)
                    names = sorted({*cells, *variables.globals})
                    self.member_names |= variables.unbound
            if function.__name__ in names:  # It may keep state in its own attributes.
                yield (), "attributes", vars(function)
            defaults = dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})
            yield from (((), f"default {name}", value) for name, value in defaults.items())
        for name in names:
            if name in cells:
                with suppress(ValueError):
                    yield cells[name], name, cells[name].cell_contents
            elif name in function.__globals__:
                yield function.__globals__, name, function.__globals__[name]

    def _iter_items(self, container: Any) -> Iterator[tuple[Any, Any, Any, bool]]:
        """Yield the items that lead to further variables. A container of plain values is one variable."""
        is_mapping = isinstance(container, Mapping)
        for index, key in enumerate(self.select_keys(container) if is_mapping else range(len(container))):
            item = container[key]
            if callable(item) or _is_inspectable(item) or isinstance(item, (Mapping, *_CONTAINER_TYPES)):
                # A key that is not in the source text may be a credential, and paths are stored.
                yield (), key if key in self.member_names else index, item, True

    def _iter_definitions(self, namespace: type | ModuleType) -> Iterator[tuple[Any, Any, Any, bool]]:
        owners: Any = filter(is_user_code, namespace.__mro__) if isinstance(namespace, type) else [namespace]
        for index, owner in enumerate(owners):
            for name, value in vars(owner).items():
                is_called = name == "__init__" and id(namespace) in self._instantiated_ids
                if (is_called or name in self.member_names) and not inspect.ismemberdescriptor(value):
                    is_inherited_method = index > 0 and isinstance(value, FunctionType)
                    yield owner, f"{owner.__name__}.{name}" if is_inherited_method else name, value, True

    def _iter_attributes(self, instance: Any, in_library: bool) -> Iterator[tuple[Any, Any, Any, bool]]:
        is_user_object = is_user_code(type(instance))
        if is_user_object:
            yield (), "class", type(instance), True
        attributes = dict(getattr(instance, "__dict__", {}))
        for name in getattr(type(instance), "__slots__", ()):
            attributes |= {name: getattr(instance, name)} if hasattr(instance, name) else {}
        if isinstance(instance, nn.Module | Optimizer):
            internals = _MODULE_INTERNALS if isinstance(instance, nn.Module) else _OPTIMIZER_INTERNALS
            is_torch_object = type(instance).__module__.startswith("torch.")
            for name, value in attributes.items():
                is_private, is_named = name.startswith("_"), name in self.member_names
                if (
                    name not in internals
                    and not name.startswith("_optimizer_")
                    and (is_named or not (is_private and is_torch_object))
                ):
                    yield instance, name, value, is_named or not (is_user_object or is_private)
        else:
            names = [name for name in attributes if name in self.member_names]
            if id(instance) in self._fully_used_ids or (_is_stateful(instance) and not is_user_object):
                names = list(attributes)
            elif (in_library and not is_user_object) or (callable(instance) and not is_user_object):
                names = [name for name in attributes if name in names or not name.startswith("_")]
                # A library's private numbers are not settings, but may be state that goes with the others.
                private_names = (name for name in attributes if name not in names)
                yield from (
                    (instance, name, attributes[name], False)
                    for name in private_names
                    if isinstance(attributes[name], int | float | None)
                )
            elif not names and _is_record(instance):
                names = list(attributes)
            yield from ((instance, name, attributes[name], True) for name in names)
        if isinstance(instance, nn.Module):
            is_excluded = id(instance) in self.excluded_ids  # Then its saved state is excluded too.
            for table in (
                [instance._buffers]
                if is_excluded
                else [instance._parameters, instance._buffers, instance._modules]
            ):
                for name, member in table.items():  # type: ignore[attr-defined]
                    if not is_excluded or name in getattr(instance, "_non_persistent_buffers_set", ()):
                        yield table, name, member, True


def _is_inspectable(value: Any) -> bool:
    """Return false for a library's other objects, such as loggers, locks and engines."""
    value_type = type(value)
    if value_type.__module__.startswith(("ignite_es.", "ignite.engine.")) or hasattr(value_type, "__array__"):
        return False
    return callable(value) or _is_stateful(value) or is_user_code(value_type) or _is_record(value)


def _is_stateful(value: Any) -> bool:
    """Return true for an object such as a scheduler, a gradient scaler or a sampler."""
    is_transparent = type(value).__module__.startswith(_TRANSPARENT_PACKAGES) and not isinstance(
        value, Iterator
    )
    return is_transparent or hasattr(type(value), "load_state_dict")


def _has_dynamic_attributes(value: Any) -> bool:
    """Return true for a pandas `Series` and for absl's flags, whose items are attributes outside `vars`."""
    return type(value).__name__ in ("Series", "FlagValues") and hasattr(type(value), "__getattr__")


def _is_record(value: Any) -> bool:
    is_namespace = isinstance(value, argparse.Namespace | SimpleNamespace)
    return is_namespace or dataclasses.is_dataclass(value) or hasattr(type(value), "to_dict")


@cache
def is_user_module(name: str) -> bool:
    if name == "__main__" or name not in sys.modules:
        return True
    file = vars(sys.modules[name]).get("__file__")
    return bool(file) and not str(file).startswith(_LIBRARY_PATHS)
