"""The random generators and the values inside a loader's dataset, and wrappers that seed them."""

import inspect
from collections.abc import Iterator, Sequence, Sized
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import ConcatDataset, Dataset

from ignite_es.training.data.tensor_source import is_array
from ignite_es.training.rng import GENERATOR_TYPES, RNGState
from ignite_es.utils.references import MAX_ITEMS
from ignite_es.weights.digests import compute_digest
from ignite_es.weights.tensors import count_bytes

MAX_COLUMN_BYTES, MAX_RECORD_FIELDS = 1 << 30, 16
_CPU = torch.device("cpu")


class InspectedBatch(NamedTuple):
    """The digests of a batch's samples, and of the RNG state after loading them."""

    sample_digests: list[str]
    rng_digest: str


def compute_rng_digest() -> str:
    """Return a digest of the global RNG state, which changes whenever a random number is drawn."""
    return compute_digest(RNGState(_CPU).get_states())


def inspect_samples(collate: Any, is_batched: bool, samples: Any) -> InspectedBatch:
    """Replaces a `collate_fn`, which may be unable to combine samples from different batches.

    If `collate` is set, it is called on one sample, to observe whether it draws random numbers.
    """
    digests = list(map(compute_digest, samples if is_batched else [samples]))
    if collate:
        with suppress(Exception):  # It may need a full batch. A real error recurs in validation.
            collate(samples[:1] if is_batched else samples)
    return InspectedBatch(digests, compute_rng_digest())


class SeededDataset(Dataset):
    """Seeds the RNGs per index, so a sample is the same in every epoch, batch, worker and rank."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        vars(self).update(_dataset=dataset, _generator_owners=(dataset, collate))

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        self._set_seed(int(compute_digest(index if hasattr(index, "__len__") else str(index))[:8], 16))
        return self._dataset[index]

    def _set_seed(self, seed: int) -> None:
        if "_rng_state" not in vars(self):
            vars(self)["_rng_state"] = RNGState(_CPU, find_generators(self._generator_owners))
        self._rng_state.seed(seed)

    # Forward attribute access, because a `worker_init_fn` may configure the dataset.
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._generator_owners


def find_wrapped_objects(roots: Sequence[Any]) -> list[Any]:
    """Return `roots` and, recursively, the datasets, transforms and collate functions that they wrap."""
    objects = list(roots)
    for wrapper in objects:  # The list grows during iteration: a breadth-first traversal.
        attributes = getattr(wrapper, "__dict__", {})
        objects += [attributes[name] for name in ("dataset", "transform", "collate_fn") if name in attributes]
        objects += attributes["transforms"] if isinstance(attributes.get("transforms"), list | tuple) else []
        objects += wrapper.datasets if isinstance(wrapper, ConcatDataset) else []
    return objects


def find_components(roots: Sequence[Any]) -> list[Any]:
    """Extend `find_wrapped_objects` by the datasets and callable objects under any attribute name."""
    objects = find_wrapped_objects(roots)
    visited_ids = set(map(id, objects))
    for owner in objects:  # The list grows during iteration.
        for value in getattr(owner, "__dict__", {}).values():
            is_container = isinstance(value, list | tuple | dict) and len(value) <= MAX_ITEMS
            for item in (value.values() if isinstance(value, dict) else value) if is_container else [value]:
                is_transform = callable(item) and not (inspect.isroutine(item) or isinstance(item, type))
                if (is_transform or isinstance(item, Dataset)) and id(item) not in visited_ids:
                    visited_ids.add(id(item))
                    objects.append(item)
    return objects


def find_generators(roots: Sequence[Any]) -> list[Any]:
    values = (value for owner in find_components(roots) for value in getattr(owner, "__dict__", {}).values())
    return [value for value in values if isinstance(value, GENERATOR_TYPES)]


def find_labels(dataset: Any) -> list[Any]:
    """Return the numbers and the repeated strings in a dataset's lists and dicts, as in `(path, label)`.

    Strings that are mostly distinct may be paths, which change when the data is moved.
    """
    columns: list[Any] = []
    for owner in filter(lambda item: isinstance(item, Sized), find_wrapped_objects([dataset])):
        for name, value in getattr(owner, "__dict__", {}).items():
            if type(value) in (list, dict) and not name.startswith("_") and len(value) >= len(owner):
                items = value.values() if type(value) is dict else value
                records = (
                    i.values() if type(i) is dict else i if type(i) in (tuple, list) else [i] for i in items
                )
                columns += islice(zip(*records, strict=False), MAX_RECORD_FIELDS)
    return [
        column
        for column in columns
        if (types := {*map(type, column)}) <= {int, float}
        or (types == {str} and 2 * len({*column}) <= len(column))
    ]


def find_dataset_columns(dataset: Any) -> list[Any]:
    """Return the dataset's arrays and numeric lists that have one entry per sample, such as its labels."""
    columns = []
    for owner in find_wrapped_objects([dataset]):
        sample_count = (
            len(owner) if hasattr(type(owner), "__getitem__") and hasattr(type(owner), "__len__") else None
        )
        for name, value in getattr(owner, "__dict__", {}).items():
            is_numeric_list = isinstance(value, list | range) and value and isinstance(value[0], int | float)
            # Other array types, such as HDF5 datasets, would have to be read from disk in full.
            is_loaded_array = is_array(value) and value.ndim > 0
            is_column = (is_numeric_list or is_loaded_array) and sample_count in (None, len(value))
            if is_column and not name.startswith("_"):
                step = 1 + count_bytes([value]) // MAX_COLUMN_BYTES
                columns.append(value[::step] if step > 1 and value.layout == torch.strided else value)
    return columns


class SeededIndices(NamedTuple):
    seed: int
    indices: Sequence[Any]


class SeededBatchSampler:
    """A batch sampler whose `batches` are assigned at the start of each epoch."""

    def __init__(self) -> None:
        self.batches: list[SeededIndices] = []

    def __iter__(self) -> Iterator[SeededIndices]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)


class BatchSeededDataset(SeededDataset):
    def __getitems__(self, batch: SeededIndices) -> Any:
        self._set_seed(batch.seed)
        if get_items := getattr(self._dataset, "__getitems__", None):
            return get_items(batch.indices)
        return [self._dataset[index] for index in batch.indices]
