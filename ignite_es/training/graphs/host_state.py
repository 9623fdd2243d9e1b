"""The Python state that a step reads or writes. The replay of a CUDA graph does neither."""

import builtins
import gc
import io
import logging
import sys
import weakref
from collections import deque
from collections.abc import Buffer, Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from itertools import chain
from operator import attrgetter, is_, methodcaller
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ignite_es.training.graphs.code_recorder import CodeRecorder, is_constant_module
from ignite_es.training.rng import GENERATOR_TYPES
from ignite_es.utils.references import is_user_module

#: The values of a larger array on the host are not compared.
MAX_ARRAY_BYTES = 1 << 20
_SCALAR_TYPES = (int, float, complex, str, bytes, type(None), np.number, np.bool_, torch.dtype, torch.device)
#: The recorder sees the use of a file.
OPAQUE_TYPES = (io.IOBase, CodeType)
_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_TENSOR_READERS = (
    methodcaller("data_ptr"),
    methodcaller("stride"),
    attrgetter("shape", "dtype", "requires_grad", *_HOOK_TABLES),
)
#: Its item separates those of two containers, so that a move from one to the other is a change.
_SEPARATOR = (Ellipsis,)


class CaptureError(Exception):
    """The step must run eagerly. The message is the reason."""


class HostState:
    """A snapshot of all that `roots` and the recorded functions refer to, cheap to compare at every step.

    It lists the containers once. A comparison reads their items with one call, and tests them for identity.

    Args:
        reset_parameters: The tensors whose `grad` the step resets before it reads anything.
        max_size: The number of references above which a comparison could take longer than the step.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        recorder: CodeRecorder,
        reset_parameters: Collection[Tensor],
        max_size: int,
    ) -> None:
        self._names = {name for code, _ in recorder.functions for name in _list_names(code)}
        user_code = [
            code for code, namespace in recorder.functions if is_user_module(namespace.get("__name__", ""))
        ]
        self._reset_ids = set(map(id, reset_parameters))
        self._pending: deque[tuple[str, Any]] = deque(roots.items())
        self._paths: dict[int, str] = {}
        self._containers: list[Any] = []
        self._namespaces: list[dict[str, Any]] = []
        self._variable_names: list[str] = []
        self._tensors: list[Tensor] = []
        #: Functions that return a value to compare, each with the object that it reads.
        self._readers: list[tuple[Callable[[], Any], Any]] = []
        self._context_variables: list[ContextVar[Any]] = []
        #: By id. The order of their referents changes when Python stops sharing their keys.
        self._attribute_dicts: dict[int, dict[str, Any]] = {}
        #: The random generators that it has found.
        self.generators: list[Any] = []
        for code, namespace in recorder.functions:
            self._add_globals(namespace, list(namespace) if "globals" in code.co_names else code.co_names)
        for code in user_code:
            self._add_globals(vars(builtins), code.co_names)
        self._pending += _list_importable_modules(recorder, self._names)
        self._visited: list[Any] = []  # Prevents reuse of the ids.
        self._remaining_size = max_size
        self._visit_pending()
        # Torch keeps hooks, modes and custom operators where the walk does not reach them.
        self._pending += [(type(instance).__name__, instance) for instance in recorder.instances]
        self._visit_pending()
        reached_code = {id(value.__code__) for value in self._visited if type(value) is FunctionType}
        if closures := [code for code in user_code if code.co_freevars and id(code) not in reached_code]:
            referrers = gc.get_referrers(*closures)
            self._pending += [(item.__name__, item) for item in referrers if type(item) is FunctionType]
            self._visit_pending()
        self._accumulating_tensors = [
            t for t in self._tensors if t.requires_grad and t.is_leaf and id(t) not in self._reset_ids
        ]
        for tensor in self._accumulating_tensors:
            self._add_reader(_read_gradient_address, tensor)
        self._separated_containers = [item for value in self._containers for item in (value, _SEPARATOR)]
        self._references, self._values = self._read_references(), self._read_values()

    def find_change(self) -> str | None:
        """Return the path of a variable that differs from the snapshot, or `None`."""
        references = self._read_references()
        if len(references) != len(self._references) or not all(map(is_, references, self._references)):
            for index, (old, new) in enumerate(zip(self._references, references, strict=False)):
                if not _is_same_constant(old, new):
                    return self._get_reference_path(index, new)
            self._references = references
        if (values := self._read_values()) == self._values:
            return None
        owners = [*self._tensors * len(_TENSOR_READERS), *(owner for _, owner in self._readers)]
        changed = (owner for owner, old, new in zip(owners, self._values, values, strict=True) if old != new)
        return self._paths[id(next(changed))]

    def read_versions(self) -> dict[Tensor, int]:
        return {tensor: tensor._version for tensor in self._tensors if not tensor.is_inference()}

    def _visit_pending(self) -> None:
        while self._pending:
            path, value = self._pending.popleft()
            self._remaining_size -= 1
            if self._remaining_size < 0:
                raise CaptureError(f"the step refers to too many Python objects to compare, as in {path}")
            is_scalar = issubclass(type(value), _SCALAR_TYPES) and not type(value).__dictoffset__
            if not (is_scalar or id(value) in self._paths or issubclass(type(value), OPAQUE_TYPES)):
                self._paths[id(value)] = path
                self._visited.append(value)
                self._visit(path, value)

    def _read_references(self) -> list[Any]:
        return [
            *map(dict.get, self._namespaces, self._variable_names),
            *map(attrgetter("grad"), self._accumulating_tensors),
            *map(methodcaller("get", None), self._context_variables),
            *chain.from_iterable(map(dict.values, self._attribute_dicts.values())),
            *gc.get_referents(*self._separated_containers),
        ]

    def _read_values(self) -> list[Any]:
        return [
            *chain.from_iterable(map(reader, self._tensors) for reader in _TENSOR_READERS),
            *[read() for read, _ in self._readers],
        ]

    def _get_reference_path(self, index: int, value: Any) -> str:
        paths = [*self._variable_names, *(f"{self._paths[id(t)]}.grad" for t in self._accumulating_tensors)]
        paths += [variable.name for variable in self._context_variables]
        for key, attributes in self._attribute_dicts.items():
            paths += [_join_path(self._paths[key], name) for name in attributes]
        if index < len(paths):
            return paths[index]
        index -= len(paths)
        for container in self._containers:
            if (index := index - len(gc.get_referents(container)) - 1) < 0:
                break
        items = container.items() if isinstance(container, dict) else ()
        names = [name for name, item in items if item is value]
        return _join_path(self._paths[id(container)], names[0] if len(names) == 1 else None)

    def _add_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        for name in filter(namespace.__contains__, names):
            self._namespaces.append(namespace)
            self._variable_names.append(name)
            self._pending.append((name, namespace[name]))

    def _add_reader(self, read: Callable[[Any], Any], owner: Any) -> None:
        self._readers.append((partial(read, owner), owner))

    def _add_namespace(self, path: str, namespace: dict[str, Any], module_name: str) -> None:
        """Compare all members of a module or a class, and enter those that the step may read."""
        self._containers.append(namespace)
        self._paths.setdefault(id(namespace), path)
        if is_constant_module(module_name):
            return
        for name, item in namespace.items():
            # The step may compute the name of a setting. Functions and imports are not settings.
            is_code = issubclass(type(item), ModuleType | FunctionType) or (
                issubclass(type(item), type) and item.__module__ != module_name
            )
            if name in self._names or not (is_code or name.startswith("_")):
                self._pending.append((f"{path}.{name}", item))

    def _visit(self, path: str, value: Any) -> None:
        value_type, members = type(value), list[tuple[Any, Any]]()
        if issubclass(value_type, Tensor):
            self._add_tensor(value)
            members = [(None, vars(value)), *((name, getattr(value, name)) for name in _HOOK_TABLES)]
        elif issubclass(value_type, Buffer):
            if getattr(value, "nbytes", 0) <= MAX_ARRAY_BYTES:
                self._add_reader(_read_bytes, value)
                has_objects = isinstance(value, np.ndarray) and value.dtype == object
                members = [(None, item) for item in value.flat] if has_objects else []
            members += [(None, vars(value))] if value_type.__dictoffset__ else []
        elif issubclass(value_type, logging.Logger):
            self._add_reader(lambda logger: (logger.getEffectiveLevel(), logger.manager.disable), value)
        elif value_type is ContextVar:
            self._context_variables.append(value)
            members = [(None, value.get(None))]
        elif issubclass(value_type, GENERATOR_TYPES):
            self.generators.append(value)
        elif issubclass(value_type, Iterator | torch.jit.ScriptModule | torch.jit.ScriptFunction):
            raise CaptureError(f"the state of {path}, a {value_type.__name__}, cannot be compared")
        elif issubclass(value_type, ModuleType):
            if not is_constant_module(name := vars(value).get("__name__", "")) or value is nn.functional:
                self._add_namespace(path, vars(value), name)
        elif issubclass(value_type, type):
            if not is_constant_module(value.__module__) or issubclass(value, nn.Module):
                (namespace,) = gc.get_referents(vars(value))
                self._add_namespace(value.__name__, namespace, value.__module__)
                members = [(None, base) for base in value.__bases__]
        elif value_type is FunctionType and "get_compiler_config" in vars(value):
            raise CaptureError("torch.compile hides which variables the step reads")
        elif value_type is FunctionType:  # Its globals are known from the recorder, if it runs.
            members = [(None, item) for item in (vars(value), value.__defaults__, value.__kwdefaults__)]
            members += zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        elif value_type in weakref.ProxyTypes:
            members = [(None, getattr(value.__repr__, "__self__", None))]
        elif issubclass(value_type, weakref.ref):
            members = [(None, weakref.ref.__call__(value))]
        else:
            # The names come first, since an object is visited once, under the first path that leads to it.
            members = [*dict.items(value)] if issubclass(value_type, dict) else []
            if value_type.__dictoffset__ and type(attributes := vars(value)) is dict and attributes:
                self._attribute_dicts[id(attributes)] = attributes
                self._paths.setdefault(id(attributes), path)
                members += attributes.items()
            members += [(None, item) for item in gc.get_referents(value)]
            if (
                issubclass(value_type, dict) and members
            ):  # Its referents do not include keys that are strings.
                self._add_reader(lambda mapping: list(dict.keys(mapping)), value)
            self._containers += [] if value_type is tuple else [value]
        self._pending += [(_join_path(path, name), member) for name, member in members]

    def _add_tensor(self, tensor: Tensor) -> None:
        try:
            for reader in _TENSOR_READERS:
                reader(tensor)
        except (RuntimeError, ValueError):  # It is sparse, a wrapper or uninitialized, and has no address.
            self._add_reader(attrgetter("_version"), tensor)
            return
        self._tensors.append(tensor)
        if tensor.is_cpu and tensor.nbytes <= MAX_ARRAY_BYTES:
            self._add_reader(_read_bytes, tensor)
        elif "_version" in self._names and not (id(tensor) in self._reset_ids or tensor.is_inference()):
            self._add_reader(attrgetter("_version"), tensor)  # The step has a cache that depends on it.


def _list_importable_modules(recorder: CodeRecorder, names: set[str]) -> list[tuple[str, Any]]:
    """Return the modules that an import inside a recorded function may name, absolutely or relatively."""
    module_names = set(names)
    for code, namespace in recorder.functions:
        package = str(namespace.get("__package__") or "")
        while package and is_user_module(package):
            module_names.update(f"{package}.{name}" if name else package for name in code.co_names)
            package = package.rpartition(".")[0]
    return [(name, sys.modules[name]) for name in sorted(module_names) if name in sys.modules]


def _list_names(code: CodeType) -> list[str]:
    """Return the names by which `code` may look something up, or be looked up."""
    return [code.co_name, *code.co_names, *(value for value in code.co_consts if isinstance(value, str))]


def _join_path(path: str, name: Any) -> str:
    is_public = isinstance(name, str) and name not in ("_modules", "_parameters", "_buffers")
    return f"{path}.{name}" if is_public else path


def _is_same_constant(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) in (tuple, torch.Size):
        return len(old) == len(new) and all(map(_is_same_constant, old, new))
    return isinstance(old, _SCALAR_TYPES) and bool(old == new)


def _read_gradient_address(tensor: Tensor) -> int | None:
    return tensor.grad.data_ptr() if tensor.grad is not None and not tensor.grad.is_sparse else None


def _read_bytes(array: Any) -> bytes:
    if isinstance(array, Tensor):
        return array.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    return array.tobytes() if isinstance(array, np.ndarray) else bytes(array)
