"""The order of events on engines and in `fit`, and the weights that the model has during each event."""

import pytest
import torch
from ignite.engine import Engine, Events

from ignite_es import EarlyStopping, Plateau, StoppingEvents, Task, fit


class Experiment:
    """Each epoch has one optimizer step, which adds 1 to the only weight. The scores are scripted."""

    def __init__(self, scores, failing_epoch=None):
        self.scores, self.failing_epoch, self.events = scores, failing_epoch, []
        self.model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.model.weight)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1.0)

    def train_step(self):
        self.optimizer.zero_grad()
        (-self.model.weight.sum()).backward()
        self.optimizer.step()
        return self.model.weight.sum().detach()

    def record_event(self, name):
        self.events.append(f"{name}={self.model.weight.item():g}")

    def attach_score(self, trainer, evaluator):
        @evaluator.on(Events.COMPLETED)
        def set_score():
            if trainer.state.epoch == self.failing_epoch:
                raise RuntimeError("The validation failed.")
            evaluator.state.metrics["loss"] = self.scores[trainer.state.epoch - 1]

    def attach_recorders(self, trainer, _):
        for event in (*StoppingEvents, Events.EPOCH_COMPLETED, Events.COMPLETED):
            trainer.add_event_handler(event, self.record_event, event.name)


def run_on_engines(experiment, stopper):
    trainer, evaluator = Engine(lambda *_: experiment.train_step()), Engine(lambda *_: None)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
    experiment.attach_score(trainer, evaluator)
    stopper.attach(trainer, evaluator, experiment.model, optimizer=experiment.optimizer)
    experiment.attach_recorders(trainer, evaluator)
    trainer.run([0], max_epochs=len(experiment.scores))


def run_in_fit(experiment, stopper):
    data = (torch.ones(2, 1), torch.ones(2, 1))
    task = Task(
        model=experiment.model,
        train=data,
        val=data,
        loss=torch.nn.MSELoss(),
        optimizer=experiment.optimizer,
        step=lambda model, batch: experiment.train_step(),
    )
    handlers = [experiment.attach_score, experiment.attach_recorders]
    fit(
        task,
        stopper,
        max_epochs=len(experiment.scores),
        handlers=handlers,
        device="cpu",
        curves=False,
        verbose=False,
    )


FIRST_CHECK = "IMPROVED=1 CHECKED=1 EPOCH_COMPLETED=1"
#: Per case: the stopper's options, the scores, and the expected events, each with the model's weight.
CASES = {
    "stop": (
        {"patience": 1},
        [2, 3, 0],
        f"{FIRST_CHECK} STALLED=2 CHECKED=2 STOPPED=2 EPOCH_COMPLETED=2 FINISHING=2 COMPLETED=1",
    ),
    "epoch limit": (
        {},
        [2, 3],
        f"{FIRST_CHECK} STALLED=2 CHECKED=2 EPOCH_COMPLETED=2 FINISHING=2 COMPLETED=1",
    ),
    "best within min_delta": (
        {"min_delta": 0.5},
        [2, 1.9],
        f"{FIRST_CHECK} IMPROVED=2 STALLED=2 CHECKED=2 EPOCH_COMPLETED=2 FINISHING=2 COMPLETED=2",
    ),
    "warmup": (
        {"warmup": 1},
        [2, 3],
        "CHECKED=1 EPOCH_COMPLETED=1 IMPROVED=2 CHECKED=2 EPOCH_COMPLETED=2 FINISHING=2 COMPLETED=2",
    ),
    "rollback": (
        {"patience": 1, "plateau": Plateau(cuts=1, factor=0.5, rewind=True)},
        [2, 3, 3, 0],
        f"{FIRST_CHECK} STALLED=2 CHECKED=2 REWOUND=1 EPOCH_COMPLETED=1 "
        "STALLED=1.5 CHECKED=1.5 STOPPED=1.5 EPOCH_COMPLETED=1.5 FINISHING=1.5 COMPLETED=1",
    ),
}


@pytest.mark.parametrize("run", [run_on_engines, run_in_fit])
@pytest.mark.parametrize("name", CASES)
def test_events_fire_in_order_with_the_documented_weights(name, run):
    options, scores, expected_events = CASES[name]
    experiment = Experiment(scores)
    run(experiment, EarlyStopping(**options))
    assert experiment.events == expected_events.split()


@pytest.mark.parametrize("run", [run_on_engines, run_in_fit])
def test_error_fires_no_further_event_and_restores_best_weights(run):
    experiment, stopper = Experiment([2, 1, 0], failing_epoch=2), EarlyStopping()
    with pytest.raises(RuntimeError, match="The validation failed"):
        run(experiment, stopper)
    assert (experiment.events, experiment.model.weight.item(), stopper.reason) == (
        FIRST_CHECK.split(),
        1,
        "error",
    )


@pytest.mark.parametrize("run", [run_on_engines, run_in_fit])
def test_check_events_see_the_average_and_later_events_see_the_raw_weights(run):
    experiment = Experiment([4, 3, 2, 1])
    run(experiment, EarlyStopping(average=0.5))
    # The average moves by 1 / max(1, step / 2) of its distance to the weight: 1, 2, 8/3, 10/3.
    expected_events = "IMPROVED=3.33333 CHECKED=3.33333 EPOCH_COMPLETED=4 FINISHING=4 COMPLETED=3.33333"
    assert experiment.events[-5:] == expected_events.split()
