"""Copies, samples and comparisons of nested tensors, full or sharded."""

import copy
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ignite_es.rules.monitor import is_scalar, to_float

#: The number of elements that `sample_tensor` reads.
SAMPLE_SIZE = 64


def copy_to_cpu[T](value: T, clone: bool = True, buffers: Any = None) -> T:
    """Return a deep copy on the CPU. Of a sharded tensor, it holds this rank's shard.

    Args:
        clone: If false, tensors that are already on the CPU are not copied.
        buffers: An earlier result, whose memory is reused.
    """
    pool: dict[Any, list[Tensor]] = defaultdict(list)
    for buffer in {id(item): item for item in (buffers or {}).values() if isinstance(item, Tensor)}.values():
        if is_plain(buffer) and not (buffer.is_inference() or buffer.is_quantized):
            pool[buffer.shape, buffer.stride(), buffer.dtype].append(buffer)

    def copy_tensor(tensor: Tensor) -> Tensor:
        matches = pool and is_plain(tensor) and pool.get((tensor.shape, tensor.stride(), tensor.dtype))
        return matches.pop().copy_(tensor.detach()) if matches else tensor.detach().to("cpu", copy=clone)

    return map_tensors(copy_tensor, value)


def copy_metrics(metrics: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the metrics as floats, CPU tensors, strings, lists and dicts, which load with `weights_only`.

    Other objects are left out, and so is a mapping whose entries Ignite has listed beside it.
    """
    copies = {
        str(name): _copy_metric(value)
        for name, value in metrics.items()
        if not (isinstance(value, Mapping) and value.keys() <= metrics.keys())
    }
    return {name: value for name, value in copies.items() if value is not None}


def _copy_metric(value: Any) -> Any:
    if is_scalar(value):
        return to_float(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(value.copy())
    if isinstance(value, Mapping):
        return copy_metrics(value)
    if isinstance(value, list | tuple):
        return list(map(_copy_metric, value))
    return copy_to_cpu(value) if isinstance(value, Tensor) or type(value) is str else None


def count_bytes(tensors: Iterable[Any]) -> int:
    """Return the total size, counting sparse tensors as dense."""
    initialized = (tensor for tensor in tensors if isinstance(tensor, Tensor) and not is_lazy(tensor))
    return sum(tensor.numel() * tensor.element_size() for tensor in initialized)


def sample_tensor(tensor: Tensor) -> bytes:
    """Return up to `SAMPLE_SIZE` evenly spaced elements, to detect a modification in constant time.

    Version counters cannot serve: they miss writes through `.data`, which EMA libraries use.
    """
    values = get_local_tensor(tensor)
    if not (is_plain(values) and values.is_floating_point()) or values.is_meta or not values.numel():
        return b""
    if not values.is_contiguous():
        values = values.permute(values.dim_order())
        values = values if values.is_contiguous() else values[(0,) * (values.ndim - 1)].contiguous()
    return array("d", sample_elements(values, SAMPLE_SIZE).tolist()).tobytes()


def sum_bits(tensor: Tensor) -> int:
    """Return a checksum of all local elements, which is the same on every device and in every layout."""
    values = get_local_tensor(tensor).detach()
    if not (is_plain(values) and values.is_floating_point()) or values.is_meta:
        return 0
    dtype = getattr(torch, f"int{8 * values.element_size()}")
    return int(values.view(dtype).sum(dtype=dtype))


def sample_elements(tensor: Tensor, count: int) -> Tensor:
    """Return up to `count` evenly spaced elements of a dense tensor that is not empty."""
    stride = -(-tensor.numel() // count)
    while math.gcd(stride, tensor.numel()) > 1:  # Otherwise the sample would lie in a few columns.
        stride += 1
    return tensor.detach().flatten()[::stride]


def are_equal(left: Any, right: Any) -> bool:
    """Return whether both are dense tensors with the same local values."""
    if not all(isinstance(item, Tensor) and not is_lazy(item) for item in (left, right)):
        return False
    left, right = get_local_tensor(left), get_local_tensor(right)
    is_comparable = is_plain(left) and is_plain(right) and left.dtype == right.dtype
    return is_comparable and torch.equal(left.cpu(), right.cpu())


def is_plain(tensor: Tensor) -> bool:
    """Return whether the tensor is dense and not of a subclass."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided


def is_sharded(tensor: Any) -> bool:
    """Return whether it is a `DTensor`, whose module is slow to import."""
    return hasattr(tensor, "device_mesh")


def gather_full_state[T](value: T) -> T:
    """Return `value` with its sharded tensors gathered on the CPU. With any, every rank must call this."""

    def gather(tensor: Any) -> Tensor:
        return tensor.to(tensor.device_mesh.device_type).full_tensor().cpu() if is_sharded(tensor) else tensor

    return map_tensors(gather, value)


def get_local_tensor(tensor: Any) -> Tensor:
    """Return this rank's shard, which shares the tensor's memory but not its autograd graph."""
    return tensor.data.to_local() if is_sharded(tensor) else tensor.data


def shard_like(value: Any, reference: Any) -> Any:
    """Return this rank's shard of the full `value` if `reference` is sharded. No collective is needed."""
    if not is_sharded(reference) or is_sharded(value) or getattr(value, "shape", None) != reference.shape:
        return value
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(value, reference.device_mesh).redistribute(placements=reference.placements)


def map_tensors[T](function: Callable[[Tensor], Tensor], value: T) -> T:
    """Return a deep copy in which `function` has replaced each tensor. Tied tensors stay tied."""
    return _map_item(function, value, {})


def _map_item(function: Callable[[Tensor], Tensor], item: Any, memo: dict[Any, Tensor]) -> Any:
    if isinstance(item, Tensor):
        if (key := _get_storage_key(item)) not in memo:
            memo[key] = function(item)
        return memo[key]
    if isinstance(item, dict):
        result = copy.copy(item)
        for name, entry in item.items():
            result[name] = _map_item(function, entry, memo)
        return result
    if type(item) in (list, tuple):
        return type(item)(_map_item(function, entry, memo) for entry in item)
    # NumPy scalars, such as a learning rate from np.cos, do not load with `weights_only=True`.
    return item.item() if isinstance(item, np.generic) else copy.deepcopy(item)


def _get_storage_key(tensor: Tensor) -> Any:
    """Return a key that is equal for identical views. Sparse tensors and subclasses have no address."""
    if is_plain(tensor) and (address := tensor.data_ptr()):
        return tensor.device, address, tensor.dtype, tensor.shape, tensor.stride()
    return id(tensor)
