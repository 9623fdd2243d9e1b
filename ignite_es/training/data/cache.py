"""Reads a dataset into memory once, so that it can be batched as tensors."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, SequentialSampler, default_collate

from ignite_es.errors import UsageError
from ignite_es.training.data.batches import get_leaves, has_batch_size
from ignite_es.training.data.inspection import compute_rng_digest, find_generators, find_wrapped_objects
from ignite_es.training.data.loader_source import LoaderSource
from ignite_es.training.data.tensor_source import TensorSource
from ignite_es.weights.tensors import count_bytes

MAX_FREE_MEMORY_FRACTION = 0.5


_RANDOM_DATA_REASON = "is random, as with data augmentation"


def find_uncacheable_reason(source: LoaderSource) -> str | None:
    """Return a reason not to cache `source`, if one is detectable without reading the full dataset."""
    loader = source.loader
    if isinstance(loader.dataset, IterableDataset):
        return "is an IterableDataset"
    if source.sample_count is None:
        return "has a custom sampler"
    if loader.collate_fn is not default_collate:
        return "has a custom collate_fn"
    if source.overrides_iter:
        return "has a loader that overrides __iter__"
    if any(hasattr(wrapped, "set_epoch") for wrapped in find_wrapped_objects([loader.dataset])):
        return "has a set_epoch method and may change between epochs"
    if find_generators([loader.dataset]):
        return "has a random generator, which suggests data augmentation"
    return _RANDOM_DATA_REASON if source.is_random else None


def cache_dataset(source: LoaderSource, split_name: str) -> TensorSource:
    if reason := find_uncacheable_reason(source):
        raise _create_cache_error(split_name, reason)
    loader, sample_count, batch_size = source.loader, source.sample_count or 0, source.loader.batch_size or 1
    # One digest per reading process, unless loading a sample consumes random numbers.
    rng_digests = set() if loader.num_workers else {compute_rng_digest()}
    tensors: list[Tensor] = []
    start, template = 0, None
    try:
        for batch, rng_digest in source.create_sequential_loader(_collate_with_rng_digest):
            rng_digests.add(rng_digest)
            if len(rng_digests) > max(1, loader.num_workers):
                raise _create_cache_error(split_name, _RANDOM_DATA_REASON)
            leaves = get_leaves(batch)
            if not has_batch_size(batch, row_count := len(leaves[0])):
                raise _create_cache_error(split_name, "contains values other than tensors and numbers")
            if template is None:
                template, tensors = batch, _allocate_cache(leaves, sample_count, split_name)
            for tensor, leaf in zip(tensors, leaves, strict=True):
                tensor[start : start + row_count] = leaf.view(row_count, *tensor.shape[1:])
            start += row_count
    except RuntimeError as error:
        raise _create_cache_error(
            split_name, f"cannot be stacked ({str(error).strip().splitlines()[-1]})"
        ) from error
    batch_sizes = batch_size, source.eval_batch_size or batch_size
    is_shuffled = not isinstance(loader.sampler, SequentialSampler)
    is_flat = isinstance(template, tuple | list) and all(isinstance(leaf, Tensor) for leaf in template)
    indices = torch.arange(sample_count, device="cpu")
    return TensorSource(
        tensors,
        indices,
        *batch_sizes,
        source.device,
        loader.drop_last,
        is_shuffled,
        None if is_flat else template,
    )


def _collate_with_rng_digest(samples: list[Any]) -> tuple[Any, str]:
    return default_collate(samples), compute_rng_digest()


def _allocate_cache(leaves: list[Any], sample_count: int, split_name: str) -> list[Tensor]:
    required_bytes = count_bytes(leaves) // len(leaves[0]) * sample_count
    if required_bytes > MAX_FREE_MEMORY_FRACTION * _get_available_memory():
        raise _create_cache_error(
            split_name,
            f"would need {required_bytes / 1e9:.1f} GB, which is more than half of the free memory",
        )
    return [leaf.new_empty(sample_count, *leaf.shape[1:]) for leaf in leaves]


def _get_available_memory() -> float:
    """Return the available bytes: on Linux, including reclaimable memory and capped by the cgroup limit."""
    if not (meminfo_path := Path("/proc/meminfo")).exists():
        return (
            os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            if hasattr(os, "sysconf")
            else float("inf")
        )
    limit_path = Path("/sys/fs/cgroup/memory.max")
    cgroup_limit = limit_path.read_text().strip().replace("max", "inf") if limit_path.exists() else "inf"
    return min(
        1024 * int(meminfo_path.read_text().partition("MemAvailable:")[2].split()[0]), float(cgroup_limit)
    )


def _create_cache_error(split_name: str, reason: str) -> UsageError:
    return UsageError(f"The {split_name} data {reason}, so it cannot be cached. Remove cache=True.")
