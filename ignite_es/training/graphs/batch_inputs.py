"""A batch as the input of a graph: its tensors are copied at each replay, and all else is constant."""

from collections import UserDict
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ignite_es.training.data.batches import get_leaves, map_tensor_leaves
from ignite_es.training.data.graph_source import NodeBatch
from ignite_es.training.graphs import host_state
from ignite_es.training.graphs.host_state import CaptureError


def describe_batch(value: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """Return all that a graph takes as constant. Append the distinct tensors, as `list_tensors` has them."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.requires_grad or value.is_cpu or value.is_inference():
            raise CaptureError("a batch holds a tensor that is sparse, on the host or requires a gradient")
        if names := [
            name for name, item in vars(value).items() if not isinstance(item, host_state.OPAQUE_TYPES)
        ]:
            raise CaptureError(f"a batch holds a tensor with the attribute {min(names)}")
        for index, tensor in enumerate(tensors):
            if tensor is value:
                return (index,)
        tensors.append(value)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, NodeBatch):  # Its graph is the same object at every step.
        return id(value.graph), describe_batch(value.nodes, tensors)
    if isinstance(value, int | float | str | None):
        return type(value), value
    items: dict[Any, Any]
    if isinstance(value, tuple | list) and not isinstance(value, PackedSequence):
        items = dict(enumerate(value))
    elif isinstance(value, Mapping):
        items = dict(value.items())
    elif is_dataclass(value):
        items = {field.name: getattr(value, field.name) for field in fields(value)}
    else:
        raise CaptureError(f"a batch holds a {type(value).__name__}")
    description = type(value), *[(name, describe_batch(item, tensors)) for name, item in items.items()]
    attributes = getattr(value, "__dict__", None)
    if not attributes or attributes is value:
        return description
    # These are not mapped like the items, so a tensor among them would not be copied.
    other_tensors: list[Tensor] = []
    others = {
        name: item
        for name, item in attributes.items()
        if not (name == "data" and isinstance(value, UserDict))
        and not (is_dataclass(value) and name in items)
    }
    description += describe_batch(others, other_tensors)
    if other_tensors:
        raise CaptureError(f"a batch holds a tensor in an undeclared attribute of a {type(value).__name__}")
    return description


def list_tensors(batch: Any) -> list[Tensor]:
    return list({id(leaf): leaf for leaf in get_leaves(batch) if isinstance(leaf, Tensor)}.values())


def clone_batch(batch: Any) -> Any:
    """A tensor that occurs twice is cloned once."""
    clones = {id(tensor): tensor.clone() for tensor in list_tensors(batch)}
    return map_tensor_leaves(lambda tensor: clones[id(tensor)], batch)


class BatchSnapshot:
    """Detects a step's changes to its batch, which a replay would make only to the graph's copy."""

    def __init__(self, batch: Any) -> None:
        self._batch, self._tensors = batch, list[Tensor]()
        self._description = describe_batch(batch, self._tensors)
        self._versions = [tensor._version for tensor in self._tensors]
        self._values = [tensor.clone() for tensor in self._tensors]  # A write through `data` has no version.

    def is_modified(self, is_visible: bool) -> bool:
        """`is_visible` is whether handlers can see the batch's containers and gradients afterward."""
        tensors = self._tensors
        if is_visible and self._is_restructured():
            return True
        return self._versions != [tensor._version for tensor in tensors] or not all(
            (old.eq(new) | (old.isnan() & new.isnan())).all()
            for old, new in zip(self._values, tensors, strict=True)
        )

    def _is_restructured(self) -> bool:
        tensors: list[Tensor] = []
        try:
            description = describe_batch(self._batch, tensors)
        except CaptureError:  # A tensor now requires a gradient, for example.
            return True
        return description != self._description or not all(map(is_, tensors, self._tensors))
