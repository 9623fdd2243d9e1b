"""Digests of nested tensors, arrays and plain values."""

import hashlib
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ignite_es.weights.tensors import get_local_tensor

#: Larger tensors are summed per block, at memory bandwidth, and only the sums are hashed.
MAX_FULLY_HASHED_BYTES = 4 << 20
BLOCK_BYTES = 4096
CHUNK_BYTES = 64 << 20


def compute_digest(value: Any) -> str:
    """Hash nested tensors, arrays, images, graphs, numbers and text. Other objects are hashed by type."""
    hasher = hashlib.sha1(usedforsecurity=False)
    _hash_value(hasher, value)
    return hasher.hexdigest()[:12]


def _hash_value(hasher: Any, value: Any) -> None:
    if isinstance(value, Tensor):
        _hash_tensor(hasher, get_local_tensor(value))
    elif isinstance(value, str | bytes | int | float | np.generic | range | PurePath | None):
        hasher.update(repr(value).encode(errors="backslashreplace"))
    elif isinstance(value, Mapping):
        _hash_value(hasher, sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, tuple | list) and {*map(type, value)} <= {int, float}:
        hasher.update(repr(list(value)).encode())
    elif isinstance(value, tuple | list):
        hasher.update(b"%d" % len(value))
        for item in value:
            _hash_value(hasher, item)
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        _hash_array(hasher, np.asarray(value))
    elif hasattr(value, "to_dict") or hasattr(value, "__dataclass_fields__"):
        _hash_value(
            hasher, value.to_dict() if hasattr(value, "to_dict") else getattr(value, "__dict__", None)
        )
    else:
        hasher.update(type(value).__name__.encode())


def _hash_array(hasher: Any, array: np.ndarray) -> None:
    # The array may be memory-mapped, so a large one is only sampled.
    array = array[:: 1 + array.nbytes // CHUNK_BYTES] if array.ndim else array
    if array.dtype.hasobject:
        _hash_value(hasher, array.tolist())
    else:
        hasher.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())


def _hash_tensor(hasher: Any, tensor: Tensor) -> None:
    hasher.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
    if tensor.layout != torch.strided:
        entries = tensor.cpu().to_sparse_coo().coalesce()
        _hash_value(hasher, (entries.indices(), entries.values()))
    elif tensor.is_quantized:
        _hash_tensor(hasher, tensor.dequantize())
    elif tensor.nbytes <= MAX_FULLY_HASHED_BYTES:
        # Copy it, because `numpy` makes a storage permanently non-resizable.
        hasher.update(_view_as_bytes(tensor.detach().to("cpu", copy=True)).numpy())
    else:
        for chunk in map(_view_as_bytes, tensor.split(max(1, CHUNK_BYTES * len(tensor) // tensor.nbytes))):
            blocks = chunk[: len(chunk) // BLOCK_BYTES * BLOCK_BYTES].view(-1, BLOCK_BYTES)
            words = (blocks.clone() if blocks.storage_offset() % 8 else blocks).view(torch.int64)
            # A sum ignores the order within a block, so every 256th block is also hashed in full.
            for values in (words.sum(1), blocks[::256], chunk[blocks.numel() :]):
                hasher.update(values.cpu().clone(memory_format=torch.contiguous_format).numpy())


def _view_as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    return (flat if flat.stride() == (1,) else flat.new_empty(len(flat)).copy_(flat)).view(torch.uint8)
