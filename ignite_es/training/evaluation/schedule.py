"""The steps at which `fit` validates."""

from collections.abc import Callable, Mapping
from typing import Any

from ignite_es.stopping.lr_schedule import get_lr_metric
from ignite_es.training.context import TrainingContext
from ignite_es.training.trainer import Trainer


class ValidationSchedule:
    """The handlers that call `validate`, at most once for each step."""

    def __init__(self, context: TrainingContext, trainer: Trainer, validate: Callable[[], object]) -> None:
        self._optimizers, self._trainer = context.task.optimizers, trainer
        self._stopper, self._validate = context.stopper, validate
        self._step_interval = context.options.eval_every_steps
        #: The step of the latest validation.
        self.step = 0

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step = state["step"]

    def validate_if_due(self) -> None:
        steps = self._trainer.epoch_iterator.steps
        if not self._step_interval or steps % self._step_interval == 0:
            self._run_validation()

    def validate_last_steps(self) -> None:
        """Handler for a run that ends between two checks."""
        state, epoch_iterator = self._trainer.engine.state, self._trainer.epoch_iterator
        state.epoch, state.iteration = epoch_iterator.current_epoch, epoch_iterator.steps
        if not self._stopper.early_stop:
            self._run_validation()

    def _run_validation(self) -> None:
        trainer = self._trainer
        if trainer.epoch_iterator.steps == self.step:
            return
        trainer.engine.state.metrics.update(trainer.meter.compute_means() | get_lr_metric(self._optimizers))
        self._validate()
        trainer.meter.reset()
        self.step = trainer.epoch_iterator.steps
