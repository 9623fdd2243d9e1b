"""A training data iterator that resumes exactly, also in the middle of an epoch."""

import itertools
import math
import time
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import torch
from ignite.engine import Engine

from ignite_es.errors import UsageError
from ignite_es.training.data.loader_source import LoaderSource
from ignite_es.training.data.source import DataSource, count_optimizer_steps
from ignite_es.training.rng import RNGState, serialize_rng_states
from ignite_es.training.variables import VariableState
from ignite_es.utils.references import VariableFinder

#: A larger attribute of a dataset or a sampler is taken for a cache, and is not saved.
MAX_STATE_BYTES = 16 << 20


class ResumableEpochIterator:
    """The trainer's data, its progress and the RNG state. One engine iteration is one optimizer step.

    Ignite alone resumes an epoch from its first batch. This class recreates the sample order from the RNG
    state at the start of the epoch, skips the consumed batches, and then restores the checkpoint's RNG state.
    """

    def __init__(self, trainer: Engine, source: DataSource, device: torch.device, accumulate: int) -> None:
        self._trainer, self._source, self._accumulate = trainer, source, accumulate
        self._rng_state = RNGState(device, source.generators)
        self.variables = VariableState(VariableFinder(source.get_stateful_objects()), device, MAX_STATE_BYTES)
        self._epoch_start_variables: dict[str, Any] = {}
        self._iterator = iter(self)
        self._remaining: Iterator[Any] = iter(())
        self._extra_batches: list[Any] = []
        self.completed_epochs = 0
        self.steps_in_epoch = 0  # Steps completed in the current epoch.
        self.steps = 0
        self.data_loading_seconds = 0.0
        self._epoch_start_rng_states: list[Any] = []
        self._loaded_rng_states: list[Any] = []
        self._loaded_variables: dict[str, Any] = {}

    @property
    def epoch_length(self) -> int | None:
        return count_optimizer_steps(self._source, self._accumulate)

    @property
    def current_epoch(self) -> int:
        """The epoch of the latest step."""
        return self.completed_epochs + (self.steps_in_epoch > 0)

    def get_replication_flags(self, batch_count: int) -> list[bool]:
        """Return, for each batch of the next step, whether it is replicated on all ranks, not sharded."""
        start = self.steps_in_epoch * self._accumulate
        return [self._source.is_batch_replicated(index) for index in range(start, start + batch_count)]

    def record_step(self) -> None:
        if not self.steps_in_epoch:
            self._require_own_data()
        self.steps += 1
        self.steps_in_epoch += 1

    def record_epoch(self) -> None:
        self.completed_epochs, self.steps_in_epoch = self._trainer.state.epoch, 0

    def close(self) -> None:
        """Close the current epoch's iterator, which shuts down the DataLoader workers."""
        self._iterator.close()
        self._source.close()

    def __iter__(self) -> Generator[Any, None, None]:
        self._update_epoch_length()  # A handler of `EPOCH_STARTED` may have resized the dataset.
        if self.steps_in_epoch:
            self._rng_state.set_states(self._epoch_start_rng_states)
        self._epoch_start_rng_states = self._rng_state.get_states()
        self._epoch_start_variables = self.variables.state_dict()
        start_time = time.perf_counter()
        batches = self._source.iter_training_batches(
            self._trainer.state.epoch, skip=self.steps_in_epoch * self._accumulate
        )
        if self.steps_in_epoch:
            self._rng_state.set_states(self._loaded_rng_states)
            # A step may have changed the sampler or the dataset since the epoch began.
            self.variables.load_state_dict({"values": self._loaded_variables, "unsaved": []})
        if isinstance(self._source, LoaderSource):
            batches = self._measure_loading_time(batches, start_time)
        self._update_epoch_length()  # So may the sampler's `set_epoch`.
        self._remaining = (
            map(list, itertools.batched(batches, self._accumulate)) if self._accumulate > 1 else batches
        )
        try:
            for batch in self._remaining:
                yield batch
                while self._extra_batches:
                    yield self._extra_batches.pop()
        finally:
            self._remaining, self._extra_batches = iter(()), []
        if self.steps_in_epoch == 0:
            raise UsageError("The training data yielded no batches. It must be iterable once per epoch.")
        self._trainer.state.epoch_length = None  # Otherwise Ignite restarts the data to fill a short epoch.

    def state_dict(self) -> dict[str, Any]:
        return {
            "completed": self.completed_epochs,
            "batches_done": self.steps_in_epoch,
            "steps": self.steps,
            "streams_at_start": serialize_rng_states(self._epoch_start_rng_states)
            if self.steps_in_epoch
            else [],
            "variables": self._epoch_start_variables if self.steps_in_epoch else self.variables.state_dict(),
            "current_variables": self.variables.state_dict()["values"] if self.steps_in_epoch else {},
            "streams": serialize_rng_states(self._rng_state.get_states()),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.completed_epochs = state["completed"]
        self.steps_in_epoch = state["batches_done"]
        self.steps = state["steps"]
        self._epoch_start_rng_states, self._loaded_rng_states = state["streams_at_start"], state["streams"]
        self._epoch_start_variables = state["variables"]
        self._loaded_variables = state.get("current_variables", {})
        self.variables.load_state_dict(self._epoch_start_variables)

    def restore_progress(self) -> None:
        """Handler for `STARTED`. If set before `run`, the progress of a finished run would be reset to 0."""
        state = self._trainer.state
        state.epoch, state.iteration = self.completed_epochs, self.steps
        if state.epoch_length and state.max_epochs and self.completed_epochs < state.max_epochs:
            # Ignite also ends a run by its steps, although earlier epochs may have been longer.
            state.epoch_length = max(state.epoch_length, self.steps // state.max_epochs + 1)
        self._rng_state.set_states(self._loaded_rng_states)

    def _measure_loading_time(self, batches: Iterator[Any], start_time: float) -> Iterator[Any]:
        for batch in batches:
            self.data_loading_seconds += time.perf_counter() - start_time
            yield batch
            start_time = time.perf_counter()

    def _update_epoch_length(self) -> None:
        self._trainer.state.epoch_length = self.epoch_length

    def _require_own_data(self) -> None:
        if not any(self._trainer.state.dataloader is data for data in (self, self._iterator)):
            raise UsageError(
                "A handler called trainer.set_data, which fit does not support. Change the dataset or the "
                "sampler of the task's DataLoader instead, or call fit again with the new data."
            )

    def start_epoch(self) -> None:
        self._require_own_data()
        if (previous_epoch := self._trainer.state.epoch - 1) > self.completed_epochs:
            self.completed_epochs, self.steps_in_epoch = previous_epoch, 0  # After `terminate_epoch`.
        self._update_epoch_length()
        self._iterator = iter(self)
        self._trainer.set_data(self._iterator)

    def extend_epoch(self) -> None:
        """The last handler of a step. Ignite ends an epoch at its length, which may be an estimate."""
        trainer = self._trainer
        is_ending = trainer.should_terminate or trainer.should_terminate_single_epoch
        if self.steps_in_epoch >= (trainer.state.epoch_length or math.inf) and not is_ending:
            self._extra_batches = list(itertools.islice(self._remaining, 1))
            if self._extra_batches:
                trainer.state.epoch_length = self.steps_in_epoch + 1

    def exhaust_epoch(self) -> None:
        # Exhaust the iterator: Ignite stops at the last batch, and a sampler may use the RNG after it.
        next(self._iterator, None)
        # Use the mean epoch length: Ignite has just measured this epoch only, and uses it to end the run.
        self._trainer.state.epoch_length = -(-self.steps // self._trainer.state.epoch)
