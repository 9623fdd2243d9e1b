"""One experiment in every type of loop. All take the same steps, so their results are comparable."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from torch.utils.data import DataLoader, TensorDataset

from ignite_es import StoppingEvents, Task
from tests.helpers import create_samples, quick_fit

TRAIN_LOADER, VAL_DATA = DataLoader(TensorDataset(*create_samples(60)), 12), create_samples(30, 1)


class LoopExit(Exception):
    """Simulates user code that exits the loop early."""


@torch.no_grad()
def compute_validation_loss(model):
    return F.cross_entropy(model.eval()(VAL_DATA[0]), VAL_DATA[1]).item()


@dataclass
class Experiment:
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    epochs: int = 6
    #: Maps the validation loss to the score that is passed to the stopper.
    score: Callable = lambda loss: loss
    #: Called with the step number after each step.
    after_step: Callable = lambda number: None
    reports: list = field(default_factory=list)
    steps: int = 0

    def step(self, batch):
        self.model.train()
        self.optimizer.zero_grad()
        F.cross_entropy(self.model(batch[0]), batch[1]).backward()
        self.optimizer.step()

    def record_step(self, trainer=None):
        self.steps += 1
        try:
            self.after_step(self.steps)
        except LoopExit:
            if trainer is None:
                raise
            trainer.terminate()

    def validate(self):
        return {"loss": self.score(compute_validation_loss(self.model))}

    def attach_handlers(self, trainer, stopper):
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self.record_step)
        trainer.add_event_handler(StoppingEvents.CHECKED, lambda: self.reports.append(stopper.report))


def run_plain_loop(stopper, experiment):
    stopper.watch(experiment.model, experiment.optimizer)
    try:
        with suppress(LoopExit):
            for _ in range(experiment.epochs):
                for batch in TRAIN_LOADER:
                    experiment.step(batch)
                    experiment.record_step()
                should_stop = stopper(experiment.validate)
                experiment.reports.append(stopper.report)
                if should_stop:
                    break
    finally:
        stopper.restore_best(experiment.model)


def run_ignite_engines(stopper, experiment):
    trainer = Engine(lambda _, batch: experiment.step(batch))
    evaluator = Engine(lambda engine, _: engine.state.metrics.update(experiment.validate()))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
    stopper.attach(trainer, evaluator, experiment.model, optimizer=experiment.optimizer)
    experiment.attach_handlers(trainer, stopper)
    trainer.run(TRAIN_LOADER, max_epochs=experiment.epochs)


def run_fit(stopper, experiment, **options):
    def attach(trainer, evaluator):
        experiment.attach_handlers(trainer, stopper)

        @evaluator.on(Events.COMPLETED)
        def replace_loss():
            evaluator.state.metrics["loss"] = experiment.score(evaluator.state.metrics["loss"])

    model, optimizer = experiment.model, experiment.optimizer
    task = Task(model=model, optimizer=optimizer, train=TRAIN_LOADER, val=VAL_DATA, loss=F.cross_entropy)
    quick_fit(task, stopping=stopper, max_epochs=experiment.epochs, handlers=[attach], seed=None, **options)


def run_fit_with_async_validation(stopper, experiment):
    run_fit(stopper, experiment, validate_on="cpu")


LOOP_RUNNERS = [run_plain_loop, run_ignite_engines, run_fit, run_fit_with_async_validation]
