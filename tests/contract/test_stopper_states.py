"""Stopper states that a release saved from a plain loop. Each must continue like an uninterrupted run.

The files in `tests/formats/stopper-2` hold `Loop.state_dict()` after `SAVED_CHECK_COUNT` checks. They are
never written again.
"""

import copy
from pathlib import Path

import pytest
import torch

from ignite_es import EarlyStopping, Plateau
from ignite_es.rules import (
    Auto,
    GeneralizationLoss,
    Patience,
    ProgressQuotient,
    SuccessiveRises,
    Target,
    TimeLimit,
    Trend,
)

STATE_DIRECTORY = Path(__file__).parents[1] / "formats/stopper-2"
SAVED_CHECK_COUNT = 6
SCORES = [9.0, 6.0, 4.0, 3.0, 3.5, 3.25, 3.5, 2.5, *(3 + index / 8 for index in range(40))]
OPTIONS = {
    "auto": {"rule": Auto(), "average": 0.1, "min_checks": 8},
    "patience": {"patience": 4, "min_delta": 0.25, "warmup": 1},
    "smoothing": {"rule": Patience(3, smoothing=0.5) | Target(0) | TimeLimit(1e6)},
    "prechelt": {"rule": GeneralizationLoss(30) & (ProgressQuotient(0.1, 4) | SuccessiveRises(2, 4))},
    "trend": {"rule": Trend(40)},
    "average-plateau": {"patience": 2, "average": 0.5, "plateau": Plateau(2, 0.5, rewind=True)},
    "trainable": {"patience": 4, "keep": "trainable"},
}


class Loop:
    """It draws no random numbers, so that every machine computes the same weights."""

    def __init__(self, name):
        self.model = torch.nn.Linear(2, 1)
        self.model.weight.data.zero_()
        self.model.bias.requires_grad_(False).fill_(1)
        self.optimizer = torch.optim.SGD([self.model.weight], 0.25, momentum=0.5)
        self.stopper = EarlyStopping(**copy.deepcopy(OPTIONS[name])).watch(self.model, self.optimizer)

    def train(self, check_indices):
        """Return each check's number, counter, best score and stop reason."""
        decisions = []
        for index in check_indices:
            for _ in range(3):
                self.model.weight.grad = torch.tensor([[1.0, -index]])
                self.optimizer.step()
            metrics = {"val_loss": SCORES[index], "train_loss": 1 + 1 / (1 + index)}
            should_stop = self.stopper(metrics.copy)
            report = self.stopper.report
            decisions.append((report.check, report.counter, report.best_score, report.reason))
            if should_stop:
                break
        return decisions

    def state_dict(self):
        return {name: value.state_dict() for name, value in vars(self).items()}

    def load_state_dict(self, state):
        for name, value in vars(self).items():
            value.load_state_dict(state[name])


@pytest.mark.parametrize("name", OPTIONS)
def test_released_state_resumes_like_uninterrupted_run(name):
    uninterrupted, resumed = Loop(name), Loop(name)
    expected_decisions = uninterrupted.train(range(len(SCORES)))[SAVED_CHECK_COUNT:]
    resumed.load_state_dict(torch.load(STATE_DIRECTORY / f"{name}.pt", weights_only=True))
    assert resumed.stopper.best_check == 4
    assert resumed.train(range(SAVED_CHECK_COUNT, len(SCORES))) == expected_decisions
    assert (
        resumed.stopper.early_stop
        and resumed.optimizer.param_groups[0]["lr"] == uninterrupted.optimizer.param_groups[0]["lr"]
    )
    for loop in (uninterrupted, resumed):
        loop.stopper.restore_best()
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict())
