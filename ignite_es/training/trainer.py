"""The trainer engine of `fit`."""

from contextlib import closing, nullcontext
from typing import Any

import torch
from ignite.engine import Engine, Events

from ignite_es.errors import UsageError
from ignite_es.handlers.engine_hooks import Context, HandlerScope, create_quiet_engine, release_engine
from ignite_es.stopping.plateau import Plateau
from ignite_es.training.batch_guard import BatchGuard
from ignite_es.training.context import TrainingContext
from ignite_es.training.data.epoch_iterator import ResumableEpochIterator
from ignite_es.training.data.source import DataSource
from ignite_es.training.graphs.runner import GraphRunner
from ignite_es.training.meter import TrainingMeter
from ignite_es.training.modes import find_frozen_eval_modules, start_training_mode
from ignite_es.training.steps import CustomTrainStep, TrainStep

_FIXED_TASK_FIELDS = ("model", "loss", "loss_weight", "optimizer", "scheduler", "step", "train", "val")


class Trainer:
    """A trainer engine over one data source. Its output is the step's loss, still on the device.

    The caller attaches all handlers, including those that drive `epoch_iterator` and the schedulers.
    """

    def __init__(self, context: TrainingContext, source: DataSource) -> None:
        task, options = context.task, context.options
        self._context, self._schedulers = context, context.schedulers
        self._is_accumulating = options.accumulate > 1
        self.engine = create_quiet_engine(self._process_batch)
        self.epoch_iterator = ResumableEpochIterator(self.engine, source, context.device, options.accumulate)
        self.meter = TrainingMeter(task)
        self.step = CustomTrainStep(context, self.engine) if task.step else TrainStep(context)
        label_sources = {} if task.prepare_batch else {"train": source, "val": context.val}
        self._guard = BatchGuard(context.forward, "train", source, label_sources)
        self.graph_runner = GraphRunner(self.step, context) if options.cuda_graph else None
        self._run_step = self.graph_runner or self.step
        self._scheduler_context: Context = nullcontext
        self._has_stepped = False
        self._fixed_fields = {name: getattr(task, name) for name in _FIXED_TASK_FIELDS}
        self._eval_modules = find_frozen_eval_modules(task.model)

    def run(self, max_epochs: int, plateau: Plateau | None) -> None:
        """Train. The plateau's reductions apply on top of the schedule, and are undone at the end."""
        context, iterator = self._context, self.epoch_iterator
        self._scheduler_context = plateau.uncut if plateau else nullcontext
        HandlerScope().on(self.engine, Events.STARTED, iterator.restore_progress, first=True)
        context.schedule_free.train()
        try:
            with torch.enable_grad(), closing(iterator), self.step.register_hooks():
                self.engine.run(iterator, max_epochs, epoch_length=iterator.epoch_length)
        finally:
            if self.graph_runner:
                self.graph_runner.close()
            if plateau:
                plateau.undo_reductions()
            context.fused_kernels.close()

    def close(self) -> None:
        self.epoch_iterator.close()
        release_engine(self.engine)

    def step_schedulers(self) -> None:
        """Handler for the end of a step."""
        if self._has_stepped:
            with self._scheduler_context():
                self._schedulers.step("step")

    def end_epoch(self) -> None:
        """Handler for the end of an epoch, after its validation."""
        if "epoch" in self._schedulers.intervals:
            with self._scheduler_context():
                self._schedulers.step("epoch")
        self.epoch_iterator.record_epoch()

    def _require_same_task_fields(self) -> None:
        for name, value in self._fixed_fields.items():
            if getattr(self._context.task, name) is not value:
                raise UsageError(
                    f"A handler has replaced task.{name}, which fit reads only at its start. Change that "
                    "object in place, or call fit again."
                )

    def _process_batch(self, _: Engine, batch: Any) -> Any:
        if self._context.options.handlers:
            self._require_same_task_fields()
            if not (model := self._context.task.model).training:  # A handler's own evaluator leaves it so.
                start_training_mode(model, self._eval_modules)
        batches, iterator = batch if self._is_accumulating else [batch], self.epoch_iterator
        flags = iterator.get_replication_flags(len(batches)) if self._context.gradient_synchronizer else ()
        step_output = self._guard.run_step(self._run_step, batches, flags, number=iterator.steps_in_epoch + 1)
        self._has_stepped = step_output.has_stepped
        self.meter.add(step_output)
        iterator.record_step()
        return step_output.losses.get("loss", step_output.losses)
