"""Pytree operations on batches and outputs of any structure."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Preserves container types. PyTorch's `tree_map` treats most mappings and dataclasses as leaves."""
    if isinstance(tree, Tensor | PackedSequence):
        return function(tree)
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Mapping):
        mapping = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for name, item in tree.items():
            mapping[name] = map_leaves(function, item)
        return mapping
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        instance = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(instance, field.name, map_leaves(function, getattr(tree, field.name)))
        return instance
    return function(tree)


def map_tensor_leaves(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def get_leaves(tree: Any) -> list[Any]:
    if isinstance(tree, Tensor):
        return [tree]
    leaves: list[Any] = []
    map_leaves(lambda leaf: leaves.append(leaf) or leaf, tree)  # type: ignore[func-returns-value]
    return [leaf for leaf in leaves if leaf is not None]


def get_batched_tensors(tree: Any) -> list[Tensor]:
    """Return the tensor leaves that have a batch dimension."""
    return [leaf for leaf in get_leaves(tree) if isinstance(leaf, Tensor) and leaf.ndim]


def has_batch_size(tree: Any, batch_size: int) -> bool:
    """Return whether every leaf is a tensor whose first dimension is `batch_size`."""
    return all(isinstance(leaf, Tensor) and leaf.shape[:1] == (batch_size,) for leaf in get_leaves(tree))


def concat_batches(trees: list[Any]) -> Any:
    """Concatenate batches of the same structure along the batch dimension."""
    leaf_groups = zip(*map(get_leaves, trees), strict=True)
    return map_tensor_leaves(lambda _: torch.cat(next(leaf_groups)), trees[0])


def move_to_device(batch: Any, device: torch.device, is_strict: bool = False, is_fresh: bool = False) -> Any:
    """Return the batch on `device`.

    Args:
        is_strict: Whether to traverse it for the CPU too, where it normally is already.
        is_fresh: Whether its pinned memory is never written again.
    """
    if device.type == "cpu" and not is_strict:
        return batch
    return map_leaves(partial(_move_leaf, device, is_fresh), batch)


def _move_leaf(device: torch.device, is_fresh: bool, leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and leaf.dtype == torch.float64 and device.type == "mps":
        leaf = leaf.float()  # MPS does not support float64.
    if isinstance(leaf, Tensor | PackedSequence):
        # An asynchronous copy reads its source later: any source on MPS, and a pinned one on CUDA.
        is_read_later = device.type == "mps" or (device.type == "cuda" and not is_fresh and leaf.is_pinned())
        return leaf.to(device, non_blocking=device.type != "cpu" and not is_read_later)  # type: ignore[arg-type]
    if hasattr(leaf, "to"):  # A PyG graph's `to` is in-place, so copy it first.
        return (leaf if isinstance(leaf, nn.Module) else copy.copy(leaf)).to(device)
    if any(isinstance(value, Tensor) for value in getattr(leaf, "__dict__", {}).values()):
        leaf = copy.copy(leaf)
        vars(leaf).update(move_to_device(vars(leaf), device, is_strict=True))
    return leaf


def is_graph(value: object) -> bool:
    """Does not import torch-geometric: if `value` is a graph, it is already imported."""
    module = sys.modules.get("torch_geometric.data.data")
    return module is not None and isinstance(value, module.BaseData)
