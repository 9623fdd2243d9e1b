"""Evaluation of a model on a task's data."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from operator import length_hint
from typing import Any

import torch
from ignite.engine import Engine, Events
from torch import nn

from ignite_es.errors import UsageError, validate_choice
from ignite_es.handlers.engine_hooks import HandlerScope, create_quiet_engine, release_engine
from ignite_es.training.batch_guard import BatchGuard
from ignite_es.training.data.batches import move_to_device
from ignite_es.training.data.source import SPLIT_NAMES, DataSource
from ignite_es.training.data.splits import DataSplits, require_same_data_on_all_ranks
from ignite_es.training.data.splitting import is_splitter
from ignite_es.training.devices import init_distributed, move_model_to_device
from ignite_es.training.evaluation.loss_reduction import DeclaredLoss, ObservedLoss
from ignite_es.training.evaluation.metrics import (
    create_metrics,
    disable_metric_sync,
    use_binary_thresholds,
    validate_metrics,
)
from ignite_es.training.forward import ForwardPass
from ignite_es.training.records import get_model_record
from ignite_es.training.task import Task, build_task
from ignite_es.utils import distributed
from ignite_es.weights.module_state import eval_mode
from ignite_es.weights.state_dict import reshard
from ignite_es.weights.tensors import copy_metrics, is_sharded


@dataclass
class _DeviceBatches:
    batches: Iterable[Any]
    forward: ForwardPass
    create_empty_data_error: Callable[[], Exception]

    def __iter__(self) -> Iterator[Any]:
        batch = None
        for batch in self.batches:
            yield self.forward.cast_batch(move_to_device(batch, self.forward.device))
        if batch is None:
            raise self.create_empty_data_error()

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]


class Evaluator:
    """An engine for the loss and the metrics on one split. It is deterministic, and does not affect training.

    Mixed precision is never used, so that reloading the best weights reproduces the best score.

    Args:
        device: Where the model is.
        required_by: What needs the batch losses to be additive in training, if anything does.
        is_concurrent: Whether it runs beside training, and so must leave the global RNGs alone.
    """

    def __init__(
        self,
        task: Task,
        device: torch.device,
        split: str,
        source: DataSource,
        required_by: str | None = None,
        is_concurrent: bool = False,
    ) -> None:
        self._task, self._split, self._source, self._is_concurrent = task, split, source, is_concurrent
        self._forward = forward = ForwardPass(task, device)
        # Unwrap DDP: its forward synchronizes with the other ranks, which may have fewer batches.
        is_ddp = isinstance(task.model, nn.parallel.DistributedDataParallel)
        self._model = model = task.model.get_submodule("module") if is_ddp else task.model
        self._process_group = group = distributed.DistributedContext(not source.is_replicated)
        self._loss = (
            DeclaredLoss(forward, model, group)
            if forward.reduction
            else ObservedLoss(forward, model, group, source.sample_count, required_by, is_concurrent)
        )
        self._guard = BatchGuard(forward, split, source, {} if task.prepare_batch else {split: source})
        self._is_sharded = any(map(is_sharded, model.parameters()))
        self._losses: dict[str, float] = {}
        self._last_batch = None
        self._has_run = False
        self.batches = source.get_evaluation_batches()
        if self._is_sharded:
            self._max_batch_count = max(distributed.all_gather_object(length_hint(self.batches)))

        validate_metrics(task.metrics, source.is_replicated)
        self.engine = engine = create_quiet_engine(self._process_batch)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._compute_losses)
        for name, metric in create_metrics(task, self._loss, device, group).items():
            metric.attach(engine, name)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._publish_results)
        HandlerScope().around_run(engine, self._evaluation)

    def run(self) -> dict[str, Any]:
        return dict(self.engine.run(self.batches).metrics)

    def close(self) -> None:
        release_engine(self.engine)
        self._source.close()

    @contextmanager
    def _evaluation(self) -> Iterator[None]:
        engine, loss = self.engine, self._forward.loss
        engine.state.epoch_length = None  # Otherwise Ignite truncates a stream to its previous length.
        self._loss.reset()
        with ExitStack() as stack:
            stack.enter_context(eval_mode(self._task.model))
            if isinstance(loss, nn.Module):
                stack.enter_context(eval_mode(loss))
            if not self._is_concurrent:
                stack.enter_context(self._source.fork_generators(self._forward.device))
            stack.enter_context(use_binary_thresholds(self._task.metrics, self._forward.torch_loss))
            if self._source.is_replicated:
                stack.enter_context(disable_metric_sync(self._task.metrics))
            try:
                yield
            except Exception as error:
                if engine.last_event_name == Events.ITERATION_COMPLETED:  # A metric has rejected the batch.
                    number = engine.state.iteration
                    self._guard.explain_error(error, number, number == 1 and not self._has_run)
                raise
        if engine.state.iteration == 0:
            raise self._create_empty_data_error()

    @torch.no_grad()
    def _process_batch(self, engine: Engine, batch: Any) -> tuple[Any, Any]:
        self._last_batch = batch = move_to_device(batch, self._forward.device, self._is_concurrent)
        return self._guard.run_step(self._run_step, batch, number=engine.state.iteration)

    def _run_step(self, batch: Any) -> tuple[Any, Any]:
        """The evaluation step, which has only device work."""
        prepared = self._forward.prepare_batch(batch)
        return self._forward.get_prediction(self._loss.run_batch(prepared), prepared.target), prepared.target

    @torch.no_grad()
    def _compute_losses(self, engine: Engine) -> None:
        last_batch, self._last_batch = self._last_batch, None
        if last_batch is None:
            raise self._create_empty_data_error()
        if self._is_sharded:  # A sharded forward is a collective call, so every rank must make as many.
            for _ in range(self._max_batch_count - engine.state.iteration):
                self._forward.compute_output(self._model, self._forward.prepare_batch(last_batch))
            reshard(self._model)
        self._losses = self._loss.compute()
        engine.state.metrics.update(self._losses)

    def _publish_results(self, engine: Engine) -> None:
        engine.state.metrics.update(self._losses)  # A metric may have returned a mapping with a "loss" key.
        if self._task.evaluate:
            engine.state.metrics.update(self._call_evaluate(self._task.evaluate))
        self._has_run = True

    @torch.no_grad()
    def _call_evaluate(self, function: Callable[..., Any]) -> Mapping[str, Any]:
        """Every rank gets all batches, since the metrics cannot be combined."""
        batches = _DeviceBatches(
            self._source.get_ordered_batches(), self._forward, self._create_empty_data_error
        )
        metrics = function(self._model, batches)
        if self._is_sharded:
            reshard(self._model)
        if not isinstance(metrics, Mapping):
            raise UsageError(f"evaluate must return a dict of metrics, got {type(metrics).__name__}.")
        if duplicates := metrics.keys() & {*self._losses, *self._task.metrics}:
            raise UsageError(f"evaluate returned {min(duplicates)!r}, which the task already has. Rename it.")
        return metrics

    @property
    def binary_output_type(self) -> str | None:
        return self._loss.binary_output_type

    def _create_empty_data_error(self) -> UsageError:
        return UsageError(f"The {SPLIT_NAMES[self._split]} data yielded no batches. It must be re-iterable.")


def evaluate_source(
    task: Task, device: torch.device, split: str, source: DataSource | None
) -> dict[str, Any] | None:
    """Return the loss and the metrics of the model, which is on `device`."""
    if source is None:
        return None
    with closing(Evaluator(task, device, split, source)) as evaluator:
        return copy_metrics(evaluator.run())


def evaluate(
    task: Task | Callable[[], Task],
    split: str = "test",
    *,
    seed: int | None = None,
    device: str | torch.device | None = None,
) -> dict[str, Any] | None:
    """Return the loss and metrics of the model's current weights, or `None` if the task has no such split.

    Args:
        split: `"val"` or `"test"`.
        seed: The run's seed, which determines the split if `val` is a fraction. Defaults to the split of
            the model's first `fit`.
    """
    validate_choice("split", split, ("val", "test"))
    init_distributed(device)
    task = build_task(task)
    seed = get_model_record(task.model).split_seed if seed is None else seed
    if seed is None and split == "val" and (isinstance(task.val, float) or is_splitter(task.val)):
        raise UsageError(
            "seed is required, because it selects this task's validation samples. "
            "Pass the run's seed, or 0 if it had none."
        )
    device = move_model_to_device(task.model, device)
    splits = DataSplits(task, device, seed)
    if split == "val":
        splits.require_unseen_validation()
    if (source := getattr(splits, split)) is None:
        return None
    require_same_data_on_all_ranks({split: source})
    return evaluate_source(task, device, split, source)
