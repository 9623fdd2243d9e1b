"""The interface that training and evaluation require of any data."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from ignite_es.training.rng import GENERATOR_TYPES, RNGState
from ignite_es.utils import distributed

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test", "predict": "prediction"}


class DataSource(ABC):
    """A set of samples and its batching. In distributed training, each rank receives its shard."""

    @property
    @abstractmethod
    def sample_count(self) -> int | None:
        """The number of samples, or None if unknown."""

    @property
    @abstractmethod
    def batch_count(self) -> int | None:
        """The number of training batches per epoch, or None if unknown."""

    @property
    def generators(self) -> list[Any]:
        """The source's own random generators, whose state must be restored on resume."""
        return []

    @property
    def evaluation_generators(self) -> list[Any]:
        return self.generators

    @contextmanager
    def fork_generators(self, device: torch.device) -> Iterator[None]:
        """Give an evaluation the same random numbers each time, and leave those of training unchanged."""
        owners = [vars(item) for item in self.get_stateful_objects().values() if hasattr(item, "__dict__")]
        previous_attributes = list(map(dict, owners))
        try:
            with RNGState(device, self.evaluation_generators).fork_with_fixed_seed():
                yield
        finally:  # A generator that was created on first use must be created again.
            for attributes, previous in zip(owners, previous_attributes, strict=True):
                for name, value in list(attributes.items()):
                    if isinstance(value, GENERATOR_TYPES) and previous.get(name) is None:
                        del attributes[name]
                        attributes.update({name: None} if name in previous else {})

    @property
    def is_random(self) -> bool:
        """Whether reading a sample draws random numbers."""
        return False

    @property
    def is_replicated(self) -> bool:
        """Whether every rank evaluates all samples, because there are too few to shard."""
        return (self.sample_count or 1) < distributed.get_world_size()

    def is_batch_replicated(self, batch_index: int) -> bool:
        """Return whether this batch of the current epoch is replicated on all ranks, not sharded."""
        return self.is_replicated

    @abstractmethod
    def describe(self) -> str:
        """Return a description of the data's shape, which must match on resume."""

    @abstractmethod
    def compute_fingerprint(self) -> dict[str, Any]:
        """Return values that distinguish this data from other data of its shape, equal on all ranks."""

    def compute_sample_ids(self) -> Tensor:
        """Return an integer for each sample that is the same in any other source, or none if unknown."""
        return torch.empty(0, dtype=torch.long, device="cpu")

    @property
    def has_nonfinite_values(self) -> bool:
        """Whether the data is known to hold NaN or infinity."""
        return False

    def get_labels(self) -> Tensor | None:
        """Return the targets of all samples, if they are integers in memory."""
        return None

    def get_stateful_objects(self) -> dict[str, Any]:
        """Return, by name, the user's objects whose attributes may change while the data is read."""
        return {}

    @abstractmethod
    def iter_training_batches(self, epoch: int, skip: int) -> Iterator[Any]:
        """Iterate over an epoch's batches on the device, after the first `skip`.

        The random numbers for the order and the skipped batches are drawn in this call, not lazily.
        """

    @abstractmethod
    def get_evaluation_batches(self) -> Iterable[Any]:
        """Return batches that cover each sample once, and are the same in every evaluation."""

    @abstractmethod
    def get_ordered_batches(self) -> Iterable[Any]:
        """Return batches that cover all samples in their order, also in distributed training."""

    def close(self) -> None:  # noqa: B027
        """Shut down any persistent workers."""

    def as_validation_source(self) -> Self:
        """Return this subset of the training data as a validation source."""
        return self

    def drop_small_last_batch(self, min_size: int) -> Self:
        """Return a training source that drops each epoch's last batch if it is smaller than `min_size`."""
        return self

    @abstractmethod
    def select_samples(self, indices: Tensor) -> Self:
        """Return a source with the samples at `indices`."""

    @abstractmethod
    def concat(self, other: Self) -> Self:
        """Return a source with the samples of `self` and those of `other`."""


def get_local_shard[Samples: Sequence[Any] | Tensor](samples: Samples) -> Samples:
    """Return this rank's samples, without padding.

    With fewer samples than ranks, every rank takes all of them: every rank must run each step, Ignite's
    metrics fail on a rank without samples, and replication does not change a mean.
    """
    world_size = distributed.get_world_size()
    if world_size == 1 or len(samples) < world_size:
        return samples
    return samples[distributed.get_rank() :: world_size]  # type: ignore[return-value]


def subsample_evenly[Samples: Sequence[Any] | Tensor](samples: Samples, count: int) -> Samples:
    """Return at most `count` samples, evenly spaced over the full range."""
    return samples[:: -(-len(samples) // count)]  # type: ignore[return-value]


def count_optimizer_steps(source: DataSource, accumulate: int) -> int | None:
    """Return the number of optimizer steps per epoch. The last step may accumulate fewer batches."""
    return source.batch_count and -(-source.batch_count // accumulate)
