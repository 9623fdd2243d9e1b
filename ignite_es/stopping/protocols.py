"""The records and interfaces that the controller shares with the code around it."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, NotRequired, Self, TypedDict

from torch import nn
from torch.optim import Optimizer

from ignite_es.errors import UsageError, format_value
from ignite_es.rules import Reason
from ignite_es.rules.policy import PolicyState
from ignite_es.weights.best import BestMetadata, BestWeightsState, CheckpointFunction

FORMAT_VERSION = 1

Scalars = Mapping[str, float]
Row = dict[str, float]
_MAPPING_FIELDS = ("metrics", "training", "curves")


class StopperState(TypedDict):
    """The keys are a file format. It is a `TypedDict` because `weights_only=True` rejects other classes."""

    format_version: int
    decider: PolicyState
    best: BestWeightsState
    best_epoch: int | None
    checked_iteration: int | None  # The step of the last check.
    features: NotRequired[dict[str, Any]]  # "averaging", "plateau", "plateau_2" and so on.
    step_count: NotRequired[int]  # It includes the steps since the last check.
    history: NotRequired[list[Row]]
    first_sample: NotRequired[dict[str, Any]]  # The fields of `FirstSampleRecord`.
    event_files: NotRequired[list[str]]  # The names of the TensorBoard files that the run has written.


class TrainingProgress(NamedTuple):
    epoch: int
    step: int
    max_steps: float | None = None
    train_metrics: Scalars = MappingProxyType({})  # May have the learning rate, as `lr`.


class Timer:
    """Accumulates training time."""

    def __init__(self, seconds: float = 0.0) -> None:
        self.seconds, self._start = seconds, time.perf_counter()

    def update(self) -> float:
        """Add the time since the last call of either method, and return the total."""
        now = time.perf_counter()
        self.seconds, self._start = self.seconds + now - self._start, now
        return self.seconds

    def discard_interval(self) -> None:
        """Exclude the time since the last call of either method."""
        self._start = time.perf_counter()


@dataclass(frozen=True)
class Report:
    """The result of one check. The history, TensorBoard and the console are derived from it."""

    check: int
    epoch: int
    step: int
    seconds: float
    budget: int | None
    monitor: str
    score: float
    best_score: float | None
    improved: bool
    missed: bool
    counter: int
    weights: str  # "raw" or "averaged".
    reason: Reason | None  # The reason to stop at this check.
    metrics: Scalars
    training: Scalars
    curves: Scalars  # Diagnostics of the rule, averaging and plateau.

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """Take ownership of `fields`. The generated `__init__` would take a third of a check's time."""
        for name in _MAPPING_FIELDS:
            fields[name] = MappingProxyType(fields[name])
        report = object.__new__(cls)
        object.__setattr__(report, "__dict__", fields)
        return report

    def __reduce__(self) -> tuple[Any, ...]:
        return Report.from_dict, (vars(self) | {name: dict(getattr(self, name)) for name in _MAPPING_FIELDS},)

    def row(self) -> Row:
        """Return the check as a row of history.csv."""
        training, validation = dict(self.training), dict(self.metrics)
        for name in self.metrics:
            # In one dict for both splits, as in Keras, `loss` beside `val_loss` is the training loss.
            if name.startswith("train_") or (not self.training and f"val_{name}" in self.metrics):
                training[name] = validation.pop(name)
        learning_rate = {"lr": training.pop("lr")} if "lr" in training else {}
        return {
            "check": self.check,
            "epoch": self.epoch,
            "step": self.step,
            **_add_prefix("train_", training),
            **_add_prefix("val_", validation),
            **learning_rate,
            "score": self.score,
            "best_score": math.nan if self.best_score is None else self.best_score,
            "counter": self.counter,
            "improved": int(self.improved),
            **self.curves,
        }


def _add_prefix(prefix: str, metrics: Scalars) -> Row:
    """A name gets the prefix once, unless that would collide with another metric's column."""
    return {
        prefix + (name if name.removeprefix(prefix) in metrics else name.removeprefix(prefix)): value
        for name, value in metrics.items()
    }


class Callback:
    """Receives the events of a run. On an improvement or a check, the model holds the validated weights."""

    def on_train_start(self) -> None:
        """Called when the run starts, resumes or continues."""

    def on_improvement(self) -> None:
        """Called when new best weights have been stored."""

    def on_check_end(self, report: Report) -> None:
        """Called after every check."""

    def on_rollback(self) -> None:
        """Called when a plateau has restored the best weights."""

    def on_loop_end(self, best: BestMetadata | None) -> None:
        """Called when a plain loop that was not stopped has restored its best weights. It may continue."""

    def on_train_end(self, reason: Reason, best: BestMetadata | None) -> None:
        """Called when the run has ended, for any reason."""


class HostAdapter:
    """Connects a training loop to the controller. If it is also a `Callback`, it is called last."""

    model: nn.Module | None = None
    optimizers: Sequence[Optimizer] = ()
    #: Optimizer steps are ignored while this is false.
    is_training = True
    #: Whether the adapter calls `on_step_begin` and `on_step_end` itself, instead of optimizer hooks.
    reports_steps = False
    #: Whether its metrics include none from training, so that `val_loss` can only mean their `loss`.
    has_only_validation_metrics = False
    #: What the host's limit on the length of a run counts.
    limit_unit = "epoch"
    #: The user's function that is validating, if the host knows it.
    validation_function: Any = None
    save_checkpoint: CheckpointFunction | None = None

    def get_progress(self) -> TrainingProgress:
        return TrainingProgress(epoch=0, step=0)

    def get_step_and_epoch(self, progress: TrainingProgress) -> tuple[float | None, float | None]:
        """Return `None` for what `progress` has only as a count of checks."""
        return progress.step, progress.epoch

    def can_stop(self) -> bool:
        """Return `False` while the host would ignore a stop, as before its `min_epochs`."""
        return True

    def request_stop(self) -> None:
        """Make the host end training."""

    def run_final_validation(self) -> Any:
        """Validate the model as it is and return the result, or return `None` if that is not possible."""
        return None


def get_controller(stopper: object) -> Any:
    """Return the stopper's `StoppingController`, which is not a public attribute."""
    if not hasattr(stopper, "_controller"):
        raise UsageError(f"The stopper must be an ignite_es.EarlyStopping, got {format_value(stopper)}.")
    return stopper._controller


def get_failure_reason(error: BaseException) -> Reason:
    return Reason.INTERRUPTED if isinstance(error, KeyboardInterrupt | SystemExit) else Reason.ERROR
