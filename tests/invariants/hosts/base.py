"""What the runners of all hosts have in common, and the result that the oracles read."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ignite_es import EarlyStopping, Plateau, TensorBoardCurves
from tests.invariants.workload import Validation, Workload, copy_weights

BEST_PATH, CURVES_DIRECTORY = "weights/best.pt", "curves"


class ScoredWeights(NamedTuple):
    """Weights that a file, a host or a callback argument associates with a score."""

    source: str
    weights: dict[str, Any] | None  # `None` if the source has only a score.
    score: float | None
    is_best: bool = False  # Whether the source presents them as the run's best.


@dataclass
class RunResult:
    workload: Workload
    directory: Path
    step_states: dict[int, dict[str, Any]]
    validations: list[Validation]
    logs: list[tuple[int, str, float]]  # Step, name and value, as the host's logger received them.
    scored_weights: list[ScoredWeights]
    final_weights: dict[str, Any]
    final_score: float  # Of the live model and loss parameters.
    error: BaseException | None
    warnings: list[str]
    # The stopper's attributes at the end of the run.
    best_score: float | None = None
    best_epoch: int | None = None
    best_path: Path | None = None
    reason: str | None = None
    early_stop: bool = False
    check_count: int = 0

    @property
    def last_step(self):
        return max(self.step_states, default=0)


def create_stopper(scenario, directory):
    options = {
        "average": scenario.average,
        "plateau": scenario.plateau and Plateau(cuts=1, patience=1, rewind=scenario.plateau == "rewind"),
        "keep": scenario.keep,
        "path": directory / BEST_PATH if scenario.storage.startswith("path") else None,
        "in_memory": scenario.storage != "path only",
        "overwrite": scenario.overwrite,
    }
    return EarlyStopping.auto(**options) if scenario.rule == "auto" else EarlyStopping(2, **options)


class Runner:
    """Trains a workload in one host, with `stopper` or, if that is `None`, without one."""

    def __init__(self, workload, stopper, directory):
        self.workload, self.scenario, self.stopper = workload, workload.scenario, stopper
        self.directory, self.checkpoint_directory = directory, directory / f"checkpoints_{workload.fold}"
        self._logs, self._scored_weights = [], []

    def train(self, max_epochs, resume_epoch):
        """Train up to `max_epochs`, from the last checkpoint up to `resume_epoch` if that is not `None`."""
        raise NotImplementedError

    def read_checkpoints(self):
        """Return the `ScoredWeights` of the host's checkpoints, and of what the host calls best."""
        return []

    def run(self, max_epochs=None, resume_epoch=None):
        workload, stopper, error = self.workload, self.stopper, None
        self._scored_weights = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                self.train(max_epochs or self.scenario.max_epochs, resume_epoch)
            except (Exception, KeyboardInterrupt) as raised:
                error = raised
        with torch.random.fork_rng([]):
            final_weights = copy_weights(workload.model.state_dict())
            final_score = workload.compute_score(workload.network, workload.loss_bias)
        result = RunResult(
            workload=workload,
            directory=self.directory,
            step_states=dict(workload.step_states),
            validations=list(workload.validations),
            logs=list(self._logs),
            scored_weights=[*self._scored_weights, *(self.read_checkpoints() if stopper else ())],
            final_weights=final_weights,
            final_score=final_score,
            error=error,
            warnings=[str(item.message) for item in caught],
        )
        if stopper:
            for name in ("best_score", "best_epoch", "best_path", "reason", "early_stop"):
                setattr(result, name, getattr(stopper, name))
            result.check_count = stopper.report.check if stopper.report else 0
            if result.best_path:
                weights = torch.load(result.best_path, weights_only=True)
                result.scored_weights.append(ScoredWeights("best_path", weights, result.best_score, True))
        return result

    def attach_curves(self):
        if self.stopper and self.scenario.tensorboard:
            TensorBoardCurves(self.directory / CURVES_DIRECTORY).attach(self.stopper)

    def log_metric(self, name, value):
        self._logs.append((self.workload.step, name, float(value)))

    def save_scored_weights(self, source, score):
        """Act as a user's callback that saves the model with the score that it is given."""
        weights = copy_weights(self.workload.model.state_dict())
        self._scored_weights.append(ScoredWeights(source, weights, float(score)))

    def export_best_weights(self, source):
        """Act as a user's callback that exports the model when training ends."""
        if self.stopper:
            weights = copy_weights(self.workload.model.state_dict())
            self._scored_weights.append(ScoredWeights(source, weights, self.stopper.best_score, True))
