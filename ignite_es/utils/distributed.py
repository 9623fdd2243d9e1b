"""Collective operations. With a single process, each one reduces to its local equivalent.

`ignite.distributed` rounds Python numbers to float32 and can lose a NaN in a reduction, so scores are
sent as pickled objects.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy

from ignite_es.errors import UsageError
from ignite_es.rules.monitor import filter_scalars, to_float

BUCKET_BYTES = 64 << 20


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


def all_gather_object[T](value: T) -> list[T]:
    """Return every rank's value, in rank order."""
    if get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * get_world_size()
    dist.all_gather_object(values, value, group=_get_cpu_group(dist.group.WORLD))
    return values


def run_on_rank_zero[T](compute: Callable[[], T]) -> T:
    """Run `compute` on rank 0 only. Every rank returns its result or raises its exception."""
    if get_world_size() == 1:
        return compute()
    result_and_error: list[Any] = [None, None]
    if get_rank() == 0:
        try:
            result_and_error[0] = compute()
        except Exception as error:
            result_and_error[1] = error
    dist.broadcast_object_list(result_and_error, src=0, group=_get_cpu_group(dist.group.WORLD))
    if result_and_error[1] is not None:
        raise result_and_error[1]
    return result_and_error[0]


def reduce_any(flag: bool) -> bool:
    """Return whether `flag` is set on any rank."""
    return bool(reduce_max([flag])[0])


def reduce_max(values: Sequence[int]) -> list[int]:
    """Return the element-wise maximum across ranks."""
    if get_world_size() == 1:
        return list(values)
    numbers = torch.tensor(values, dtype=torch.int64, device="cpu")
    dist.all_reduce(numbers, dist.ReduceOp.MAX, group=_get_cpu_group(dist.group.WORLD))
    return numbers.tolist()


def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Overwrite the dense, unsharded tensors with rank 0's values."""
    dense_tensors = [t.data for t in tensors if t.layout == torch.strided and not is_lazy(t)]
    apply_in_buckets(
        [t for t in dense_tensors if not hasattr(t, "device_mesh")], partial(dist.broadcast, src=0)
    )


def apply_in_buckets(tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Apply an in-place collective to many tensors in few calls."""
    buckets: dict[Any, list[Tensor]] = defaultdict(list)
    total_bytes = 0
    for tensor in tensors:
        total_bytes += tensor.nbytes
        buckets[tensor.device, tensor.dtype, total_bytes // BUCKET_BYTES].append(tensor)
    for bucket in buckets.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        for tensor, chunk in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(chunk.view_as(tensor))


@dataclass(frozen=True)
class DistributedContext:
    """The ranks that take part in collectives: all of them, or only this one if `is_enabled` is false."""

    is_enabled: bool = True

    @property
    def is_distributed(self) -> bool:
        return self.is_enabled and get_world_size() > 1

    @property
    def is_rank_zero(self) -> bool:
        return not self.is_enabled or get_rank() == 0

    def run_on_rank_zero[T](self, compute: Callable[[], T]) -> T:
        return run_on_rank_zero(compute) if self.is_enabled else compute()

    def all_gather_object[T](self, value: T) -> list[T]:
        return all_gather_object(value) if self.is_enabled else [value]

    def reduce_any(self, flag: bool) -> bool:
        return reduce_any(flag) if self.is_enabled else flag

    def average_result(self, result: Any, seconds: float) -> tuple[Any, float]:
        """Return the mean of the ranks' validation results, and the maximum of their times."""
        is_mapping = isinstance(result, Mapping)
        scalars = filter_scalars(result) if is_mapping else {"": to_float(result)}
        results, times = zip(*self.all_gather_object((scalars, seconds)), strict=True)
        means = {name: _compute_mean([item[name] for item in results if name in item]) for name in results[0]}
        return {**result, **means} if is_mapping else means[""], max(times)

    @contextmanager
    def use_rank_zero_values(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """Temporarily give every rank the values of rank 0, for tensors with the same shape on all ranks."""
        signatures = self.all_gather_object({name: (t.shape, t.dtype) for name, t in tensors.items()})
        names = [
            name for name, value in signatures[0].items() if all(s.get(name) == value for s in signatures)
        ]
        local_values = {} if self.is_rank_zero else {name: tensors[name].clone() for name in names}
        broadcast_tensors(tensors[name] for name in names)
        try:
            yield
        finally:
            for name, value in local_values.items():
                tensors[name].data.copy_(value)

    def require_all_ranks(self, timeout_seconds: float) -> None:
        """Raise on rank 0 if another rank does not make this call, where a collective would block.

        Only rank 0 has a timeout. The others may have to wait for it, while it logs or saves.
        """
        store, deadline = dist.distributed_c10d._get_default_store(), time.monotonic() + timeout_seconds
        call_count = store.add(f"ignite_es/{get_rank()}", 1)
        for rank in range(1, get_world_size()) if get_rank() == 0 else ():
            while store.add(f"ignite_es/{rank}", 0) < call_count:
                if time.monotonic() > deadline:
                    store.add("ignite_es/0", -1)
                    raise UsageError(
                        f"Rank {rank} did not call the stopper within {timeout_seconds:.0f} s of rank 0. "
                        "Call it on every rank, or pass distributed=False if only one rank uses it."
                    )
                time.sleep(0.005)


def _compute_mean(values: list[float]) -> float:
    # Ignite's metrics are already equal on all ranks, and must not be rounded.
    return values[0] if len(set(values)) == 1 else sum(values) / len(values)


@cache
def _get_cpu_group(world_group: Any) -> Any:
    """Return a CPU (gloo) process group, so that these collectives never synchronize with a GPU."""
    if "gloo" in dist.get_backend(world_group):
        return world_group
    timeout = None
    with suppress(AttributeError, RuntimeError):  # PyTorch has no public getter for the user's timeout.
        timeout = world_group._get_backend(world_group._device_types[0]).options._timeout
    return dist.new_group(backend="gloo", timeout=timeout)
