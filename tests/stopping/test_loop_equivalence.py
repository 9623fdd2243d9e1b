"""Every type of loop produces the same reports and the same weights."""

import dataclasses

import pytest
import torch

from ignite_es import EarlyStopping, Plateau
from ignite_es.rules import Patience, Rule, Target
from tests import zoo
from tests.helpers import NAN, assert_same
from tests.loops import LOOP_RUNNERS, Experiment, run_fit_with_async_validation


@dataclasses.dataclass(repr=False)
class Pruned(Rule):
    reason = "pruned"

    def is_met(self, progress):
        return progress.checks >= 3


def run_experiment(loop, options, scores=None):
    torch.manual_seed(0)
    model = zoo.create_mlp_with(torch.nn.BatchNorm1d(8))
    stopper = EarlyStopping(**options)
    experiment = Experiment(model, torch.optim.SGD(model.parameters(), 0.9), len(scores or range(12)))
    if scores:
        experiment.score = lambda _: scores[len(experiment.reports) % len(scores)]
    loop(stopper, experiment)
    # The time, the budget and the training metrics depend on the type of loop.
    reports = [vars(report) | {"budget": 0, "training": 0} for report in experiment.reports]
    best = [stopper.best_score, stopper.best_check, stopper.best_epoch, stopper.best_weights]
    return {"reports": reports, "best": best, "weights": model.state_dict()}


@pytest.mark.parametrize(
    ("scores", "options", "check_count", "reason"),
    [
        ([0.5, 0.3, 0.4, 0.6, 0.1], {"patience": 2}, 4, "patience"),
        ([1, 0.95, 0.96, 0], {"patience": 2, "min_delta": 0.1}, 3, "patience"),
        ([0.01, 0.9, 0.8, 0.7], {"patience": 2, "warmup": 1}, 4, None),
        ([0.5, 0.6, 0.7, 0.8, 0.9], {"patience": 1, "min_checks": 4}, 4, "patience"),
        ([1, 0.5, NAN, 0], {}, 3, "nonfinite"),
        ([1, NAN, 0.5], {"on_nonfinite": "miss"}, 3, None),
        ([3, 2, 1, 0], {"rule": Patience(2) | Target(1)}, 3, "target"),
        ([3, 2, 1, 0], {"rule": Patience(2) | Pruned()}, 3, "pruned"),
        ([1] * 9, {"patience": 2, "plateau": Plateau(2)}, 7, "patience"),
        ([3, 1, 2, 2, 2, 2, 2], {"patience": 2, "plateau": Plateau(1, rewind=True)}, 6, "patience"),
    ],
)
def test_loops_agree_on_scripted_scores(scores, options, check_count, reason):
    loops = [
        loop for loop in LOOP_RUNNERS if loop is not run_fit_with_async_validation or "plateau" not in options
    ]
    first, *others = (run_experiment(loop, options, scores) for loop in loops)
    assert [report["reason"] for report in first["reports"]] == [None] * (check_count - 1) + [reason]
    assert [report["step"] for report in first["reports"]] == list(range(5, 5 * check_count + 1, 5))
    assert_same(others, [first] * len(others))


@pytest.mark.parametrize("patience", [2, None])
def test_loops_agree_on_averaged_weights(patience):
    first, *others = (run_experiment(loop, {"patience": patience, "average": True}) for loop in LOOP_RUNNERS)
    assert {report["weights"] for report in first["reports"]} == {"averaged"}
    assert_same(others, [first] * len(others))


def test_report_is_immutable():
    stopper = EarlyStopping()
    stopper({"loss": 1})
    with pytest.raises(dataclasses.FrozenInstanceError):
        stopper.report.score = 0
    with pytest.raises(TypeError):
        stopper.report.metrics["loss"] = 0


def test_stopper_exposes_only_documented_names():
    state = "early_stop counter best_score best_check best_epoch best_path best_weights reason report why"
    state += " best_metrics history"
    methods = "auto attach detach watch restore_best reset state_dict load_state_dict plot"
    assert {name for name in dir(EarlyStopping()) if name[0] != "_"} == {*state.split(), *methods.split()}
