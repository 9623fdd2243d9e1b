"""A data source over the user's `DataLoader`, which is modified only where exact results require it."""

import copy
import itertools
import multiprocessing
import sys
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral
from pathlib import PurePath
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    default_collate,
)

from ignite_es.errors import UsageError
from ignite_es.training.data.batches import move_to_device
from ignite_es.training.data.inspection import (
    BatchSeededDataset,
    InspectedBatch,
    SeededBatchSampler,
    SeededDataset,
    SeededIndices,
    find_components,
    find_dataset_columns,
    find_generators,
    find_labels,
    find_wrapped_objects,
    inspect_samples,
)
from ignite_es.training.data.source import DataSource, get_local_shard, subsample_evenly
from ignite_es.training.rng import RNGState
from ignite_es.training.variables import preserve_variables
from ignite_es.utils import distributed
from ignite_es.utils.references import VariableFinder
from ignite_es.weights.digests import compute_digest

#: Twice this many samples are read for the fingerprint.
_INSPECTED_BATCH_SIZE = 16


@dataclass(eq=False)
class LoaderSource(DataSource):
    loader: DataLoader
    device: torch.device
    eval_batch_size: int | None = None
    is_evaluated: bool = True

    def __post_init__(self) -> None:
        self._is_iterable = isinstance(self.loader.dataset, IterableDataset)
        samplers = (self.loader.sampler, self.loader.batch_sampler)
        self._samplers: list[Any] = [*samplers, *(getattr(sampler, "sampler", None) for sampler in samplers)]
        self._has_distributed_sampler = any(
            isinstance(sampler, DistributedSampler) for sampler in self._samplers
        )
        # Without a dedicated generator, each evaluation would advance PyTorch's global RNG.
        self._evaluation_generator = torch.Generator()
        self._batch_sizes: list[int] = []
        self._seeded_sampler = SeededBatchSampler()
        self._persistent_loader: DataLoader | None = None
        self._loaders: list[DataLoader] = []  # Those with persistent workers.
        if self._is_iterable and distributed.get_world_size() > 1:
            raise UsageError("Distributed training cannot shard an IterableDataset. Use a map-style dataset.")

    @property
    def sample_count(self) -> int | None:
        return None if (indices := self._get_indices()) is None else len(indices)

    @property
    def batch_count(self) -> int | None:
        try:
            return None if self._is_iterable else len(self.loader)
        except TypeError:
            return None

    @property
    def generators(self) -> list[Any]:
        return find_generators([self.loader, *self._samplers])

    @property
    def evaluation_generators(self) -> list[Any]:
        return [*self.generators, self._evaluation_generator]

    @property
    def is_random(self) -> bool:
        has_generator = bool(find_generators([self.loader.dataset, self.loader.collate_fn]))
        if self._is_iterable or has_generator:
            return has_generator
        inspected = self._inspected_batches
        half = len(inspected) // 2
        is_repeatable = [item.sample_digests for item in inspected[:half]] == [
            item.sample_digests for item in inspected[half:]
        ]
        return not is_repeatable or len({item.rng_digest for item in inspected}) > 1

    @property
    def overrides_iter(self) -> bool:
        """Whether the loader's class overrides `__iter__`, and so may transform each batch."""
        return type(self.loader).__iter__ is not DataLoader.__iter__

    @property
    def is_replicated(self) -> bool:
        return (
            distributed.get_world_size() > 1
            and (self.sample_count or len(self._evaluation_index_batches)) < distributed.get_world_size()
        )

    def is_batch_replicated(self, batch_index: int) -> bool:
        return (
            not self._has_distributed_sampler
            and self._batch_sizes[batch_index] < distributed.get_world_size()
        )

    def compute_fingerprint(self) -> dict[str, Any]:
        sampler = self._samplers[-1] or self.loader.sampler
        is_builtin_sampler = type(sampler).__module__.startswith("torch.utils.data")
        attribute_names = (
            ("weights", "indices", "replacement", "shuffle", "seed") if is_builtin_sampler else ()
        )
        fingerprint = {
            "values": compute_digest(find_dataset_columns(self.loader.dataset)),
            "sampler": f"{type(sampler).__name__} "
            + compute_digest([getattr(sampler, name, None) for name in attribute_names]),
            "labels": compute_digest(find_labels(self.loader.dataset)),
            "transforms": compute_digest(
                [type(item).__name__ for item in find_components([self.loader.dataset]) if callable(item)]
            ),
            "drop_last": self.loader.drop_last,
            "collate_fn": self.loader.collate_fn,
        }
        generators = (getattr(owner, "generator", None) for owner in (self.loader, sampler))
        if not self.is_evaluated:
            seeds = [item.initial_seed() for item in generators if isinstance(item, torch.Generator)]
            fingerprint["generator's seed"] = compute_digest(seeds)
        if self._is_iterable:  # Reading an IterableDataset may change its state.
            attributes = vars(self.loader.dataset).values()
            return fingerprint | {
                "names": compute_digest([value for value in attributes if isinstance(value, str | PurePath)])
            }
        digests = [item.sample_digests for item in self._inspected_batches]
        # With randomness that no seed controls, the sample digests would differ in every process.
        if self.is_random and digests != [item.sample_digests for item in self._inspect_batches()]:
            return fingerprint
        return fingerprint | {
            "samples": compute_digest(
                sorted(digest for batch in digests[: len(digests) // 2] for digest in batch)
            )
        }

    def get_stateful_objects(self) -> dict[str, Any]:
        loader = self.loader
        objects = [loader.collate_fn, *self._samplers, *find_wrapped_objects([loader.dataset])]
        unique_objects = {id(item): item for item in objects if not isinstance(item, list | tuple | None)}
        return {
            f"the data's {type(item).__name__} {index}": item
            for index, item in enumerate(unique_objects.values())
        }

    def describe(self) -> str:
        sample_count = (
            len(self.loader.dataset) if self.sample_count is None and self.batch_count else self.sample_count  # type: ignore[arg-type]
        )
        return f"{sample_count or 'a stream of'} samples in batches of {self.loader.batch_size}"

    def iter_training_batches(self, epoch: int, skip: int) -> Iterator[Any]:
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch - 1)
        needs_sharding = distributed.get_world_size() > 1 and not self._has_distributed_sampler
        # The RNG state inside persistent workers cannot be saved.
        loader = self._copy_loader(persistent_workers=False)
        if needs_sharding:
            batches = distributed.run_on_rank_zero(lambda: list(self._require_batch_sampler()))
            self._batch_sizes = list(map(len, batches))
            loader = self._copy_loader(
                persistent_workers=False, batch_sampler=list(map(get_local_shard, batches))
            )
        if self.loader.persistent_workers and not self._is_iterable and loader.batch_sampler is not None:
            loader, skip = self._prepare_persistent_loader(list(loader.batch_sampler), skip), 0
        iterator = iter(loader)
        next(itertools.islice(iterator, skip, skip), None)
        is_fresh = loader.pin_memory and loader.num_workers > 0 and not self.overrides_iter
        return (move_to_device(batch, self.device, is_fresh=is_fresh) for batch in iterator)

    def close(self) -> None:
        self._persistent_loader = None
        while self._loaders:
            if (iterator := vars(self._loaders.pop()).get("_iterator")) is not None:
                iterator._shutdown_workers()

    def create_sequential_loader(self, collate: Any) -> DataLoader:
        """Return a loader over all samples in order, not sharded across ranks."""
        batch_sampler = BatchSampler(
            self._get_indices(), self.eval_batch_size or self.loader.batch_size or 1, False
        )
        return self._copy_loader(
            batch_sampler=batch_sampler,
            collate_fn=collate,
            generator=self._evaluation_generator,
            persistent_workers=False,
        )

    def get_evaluation_batches(self) -> Iterable[Any]:
        return self._create_evaluation_loader(is_sharded=distributed.get_world_size() > 1)

    def get_ordered_batches(self) -> Iterable[Any]:
        return self._create_evaluation_loader(is_sharded=False)

    @property
    def has_defined_order(self) -> bool:
        """Whether `get_ordered_batches` follows the dataset, or a list of indices."""
        sampler, batch_sampler = self.loader.sampler, self.loader.batch_sampler
        is_fixed = type(sampler) in (SequentialSampler, list, range) or self._shuffles_whole_batches
        has_plain_batches = batch_sampler is None or self.loader.batch_size is not None
        return self._is_iterable or self._get_indices() is not None or (is_fixed and has_plain_batches)

    @property
    def _shuffles_whole_batches(self) -> bool:
        sampler, loader = self.loader.sampler, self.loader
        is_shuffle = type(sampler) is RandomSampler and not sampler.replacement
        return loader.batch_sampler is None and is_shuffle and len(sampler) == len(loader.dataset)  # type: ignore[arg-type]

    def _create_evaluation_loader(self, is_sharded: bool) -> Iterable[Any]:
        overrides: dict[str, Any] = {"generator": self._evaluation_generator, "drop_last": False}
        # A collate_fn may draw random numbers, and persistent workers are seeded only once.
        has_unseeded_collate = (
            self.loader.persistent_workers and self.loader.collate_fn is not default_collate
        )
        if not self._is_iterable and (has_unseeded_collate or self.is_random):
            overrides["dataset"] = SeededDataset(self.loader.dataset, self.loader.collate_fn)
        if (indices := self._get_indices()) is not None:
            batch_size = self.eval_batch_size or self.loader.batch_size or 1
            overrides["batch_sampler"] = BatchSampler(
                get_local_shard(indices) if is_sharded else indices, batch_size, drop_last=False
            )
        elif is_sharded:
            overrides["batch_sampler"] = get_local_shard(self._evaluation_index_batches)
        elif self.loader.batch_sampler is not None:
            overrides["batch_sampler"] = self._get_complete_batch_sampler()
        elif self._shuffles_whole_batches:
            overrides["sampler"] = SequentialSampler(self.loader.dataset)  # type: ignore[arg-type]
        loader = self._copy_loader(**overrides)
        return _UnsizedBatches(loader) if self._is_iterable else loader

    def drop_small_last_batch(self, min_size: int) -> Self:
        sample_count, batch_size = self.sample_count or 0, self.loader.batch_size or 1
        if (
            self._has_distributed_sampler
            or sample_count < batch_size
            or not 0 < sample_count % batch_size < min_size
        ):
            return self
        batch_sampler = BatchSampler(self.loader.sampler, batch_size, drop_last=True)
        return replace(self, loader=self._copy_loader(batch_sampler=batch_sampler))

    def as_validation_source(self) -> Self:
        return replace(self, is_evaluated=True)

    def compute_sample_ids(self) -> Tensor:
        """Reading every sample would be slow, so an ID is an index plus a digest of the dataset's start."""
        if (indices := self._get_indices()) is None:
            return super().compute_sample_ids()
        dataset: Any = Subset(self.loader.dataset, indices)
        ids = torch.arange(len(dataset), device="cpu")
        while type(dataset) is Subset:
            if not isinstance(next(iter(dataset.indices), None), Integral | Tensor):
                return super().compute_sample_ids()
            ids, dataset = torch.as_tensor(dataset.indices, device="cpu")[ids], dataset.dataset
        if not isinstance(dataset, Sized):
            return super().compute_sample_ids()
        with self.fork_generators(self.device):
            first_samples = [dataset[index] for index in range(min(3, len(dataset)))]  # type: ignore[index]
        return ids.long() + int(compute_digest(first_samples), 16)

    def select_samples(self, indices: Tensor) -> Self:
        return self._with_dataset(Subset(self._as_dataset(), indices.tolist()))

    def concat(self, other: Self) -> Self:
        return self._with_dataset(ConcatDataset([self._as_dataset(), other._as_dataset()]))

    def _prepare_persistent_loader(self, batches: list[Any], skip: int) -> DataLoader:
        if self._persistent_loader is None:
            dataset = BatchSeededDataset(self.loader.dataset, self.loader.collate_fn)
            self._persistent_loader = self._copy_loader(
                dataset=dataset, batch_sampler=self._seeded_sampler, generator=torch.Generator()
            )
        seeds = (
            torch.randint(2**31, [len(batches)], generator=self.loader.generator, device="cpu")
            + distributed.get_rank()
        )
        self._seeded_sampler.batches = list(map(SeededIndices, seeds.tolist(), batches))[skip:]
        return self._persistent_loader

    @cached_property
    def _evaluation_index_batches(self) -> list[Any]:
        """A custom sampler's batches of indices, for distributed evaluation."""
        if self._has_distributed_sampler:
            raise UsageError(
                "DistributedSampler pads, so samples would count twice. Validate with a default sampler."
            )
        with RNGState(self.device, self.generators).fork_with_fixed_seed():
            return distributed.run_on_rank_zero(lambda: list(self._get_complete_batch_sampler()))

    def _get_complete_batch_sampler(self) -> Any:
        batches = self._require_batch_sampler()
        return (
            BatchSampler(batches.sampler, batches.batch_size, False)
            if type(batches) is BatchSampler
            else batches
        )

    @cached_property
    def _inspected_batches(self) -> list[InspectedBatch]:
        return self._inspect_batches()

    def _inspect_batches(self) -> list[InspectedBatch]:
        """Read evenly spaced samples twice. The second half of the result repeats the first."""
        loader, indices = self.loader, self._get_indices()
        is_batched = loader.batch_sampler is not None
        finder = VariableFinder(self.get_stateful_objects())
        with (
            preserve_variables(finder, self.device),
            RNGState(self.device, self.evaluation_generators).fork_with_fixed_seed(),
        ):
            if indices is None and not self.is_evaluated:  # Iterating a sampler may change its state.
                has_default_sampler = (
                    type(loader.batch_sampler) is BatchSampler or type(loader.sampler) is SequentialSampler
                )
                indices = range(len(loader.dataset)) if has_default_sampler else []  # type: ignore[arg-type]
            index_batches: list[Any]
            if indices is None:
                index_batches = list(itertools.islice(loader.batch_sampler or loader.sampler, 2))
            else:
                selected = list(subsample_evenly(indices, 2 * _INSPECTED_BATCH_SIZE)) if len(indices) else []
                batch_count = -(
                    -len(selected)
                    // min(_INSPECTED_BATCH_SIZE, self.eval_batch_size or loader.batch_size or 1)
                )
                index_batches = (
                    [selected[start::batch_count] for start in range(batch_count)] if is_batched else selected
                )
            overrides = {
                "batch_sampler" if is_batched else "sampler": index_batches * 2,
                # A dataset designed for workers may open files that cannot be forked or pickled.
                "num_workers": min(1, loader.num_workers),
                "generator": self._evaluation_generator,
                "persistent_workers": False,
                "pin_memory": False,
            }
            collate = partial(inspect_samples, loader.collate_fn if self.is_evaluated else None, is_batched)
            return list(DataLoader.__iter__(self._copy_loader(**overrides, collate_fn=collate)))

    def _get_indices(self) -> Any:
        """Return the sorted sample indices if the loader visits each exactly once, otherwise None."""
        sampler, dataset = self.loader.sampler, self.loader.dataset
        if self._is_iterable or self.loader.batch_size is None:
            return None
        if type(sampler) is SubsetRandomSampler:
            return sorted(map(int, sampler.indices))
        all_indices = range(len(dataset))  # type: ignore[arg-type]
        is_shuffle = type(sampler) is RandomSampler and not sampler.replacement
        visits_all = (is_shuffle or type(sampler) is SequentialSampler) and len(sampler) == len(all_indices)  # type: ignore[arg-type]
        return all_indices if visits_all or type(sampler) is DistributedSampler else None

    def _as_dataset(self) -> Dataset:
        if (indices := self._get_indices()) is None:
            raise UsageError(
                "A loader over an IterableDataset or with a custom sampler cannot be split or joined. "
                "Use a map-style dataset with a default sampler, or omit val=FRACTION, val_subset and refit."
            )
        return Subset(self.loader.dataset, indices)

    def _with_dataset(self, dataset: Any) -> Self:
        """Return a source with the same loader settings over `dataset`."""
        original_sampler = self.loader.sampler
        sampler: Any = RandomSampler(dataset, generator=self.loader.generator)
        if isinstance(original_sampler, SequentialSampler):
            sampler = SequentialSampler(dataset)
        elif isinstance(original_sampler, DistributedSampler):
            sampler = DistributedSampler(
                dataset,
                original_sampler.num_replicas,
                original_sampler.rank,
                original_sampler.shuffle,
                original_sampler.seed,
            )
        batch_sampler = BatchSampler(sampler, self.loader.batch_size or 1, self.loader.drop_last)
        return replace(
            self, loader=self._copy_loader(dataset=dataset, sampler=sampler, batch_sampler=batch_sampler)
        )

    def _require_batch_sampler(self) -> Any:
        if self.loader.batch_sampler is None:
            raise UsageError(
                "Distributed training cannot shard a loader with batch_size=None. Set its batch_size."
            )
        return self.loader.batch_sampler

    def _copy_loader(self, **overrides: Any) -> DataLoader:
        """Copying preserves the loader's class and all its attributes, which its constructor would not."""
        loader = copy.copy(self.loader)
        vars(loader).update(overrides, _iterator=None, in_order=True)
        if (
            loader.num_workers
            and loader.multiprocessing_context is None
            and _requires_fork(self.loader.dataset)
        ):
            loader.multiprocessing_context = "fork"
        self._loaders += [loader] if loader.persistent_workers else []
        return loader


@dataclass(eq=False)
class _UnsizedBatches:
    """An iterable dataset's length may be an estimate, to which Ignite would truncate or repeat it."""

    loader: DataLoader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)


def _requires_fork(dataset: Any) -> bool:
    """A fork server gets a file descriptor for each tensor in a list, and accepts only a few hundred."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    is_default_method = multiprocessing.get_start_method(allow_none=True) in (None, "forkserver")
    return isinstance(dataset, list | tuple) and sys.platform == "linux" and is_default_method
