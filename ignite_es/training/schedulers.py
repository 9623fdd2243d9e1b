"""Steps each of a task's learning-rate schedulers at its interval: per epoch, step or check."""

import warnings
from dataclasses import dataclass
from typing import Any

from torch.optim import lr_scheduler

from ignite_es.errors import UsageError, get_signature
from ignite_es.rules import StoppingPolicy
from ignite_es.training.task import Task

#: A schedule of at least this length that also exceeds `max_epochs` is probably measured in steps.
_AMBIGUOUS_LENGTH = 500
_MAX_WARM_UP_EPOCHS = 10
_PER_EPOCH_SCHEDULERS = (
    lr_scheduler.StepLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.CosineAnnealingLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
    lr_scheduler.LinearLR,
    lr_scheduler.ConstantLR,
    lr_scheduler.PolynomialLR,
)
_PER_STEP_LIBRARIES = ("transformers", "diffusers")


@dataclass
class _Schedule:
    scheduler: Any
    interval: str  # "epoch", "step" or "check".
    length: int | None  # The number of scheduler steps after which the schedule is exhausted.

    @property
    def is_exhausted(self) -> bool:
        return self.length is not None and _get_step_count(self.scheduler) >= self.length


class SchedulerGroup:
    """A task's schedulers. `steps_per_epoch` counts optimizer steps, and is None if unknown."""

    def __init__(self, task: Task, steps_per_epoch: int | None, max_epochs: int) -> None:
        self._schedules = [
            _Schedule(
                scheduler,
                _resolve_interval(scheduler, requested, steps_per_epoch, max_epochs),
                _get_length(scheduler),
            )
            for scheduler, requested in zip(task.schedulers, task.scheduler_intervals, strict=True)
        ]
        self.intervals = [schedule.interval for schedule in self._schedules]
        #: The run ends with the epoch in which its longest schedule ends.
        self.max_epochs = max_epochs
        end_epochs = [
            schedule.length
            and steps_per_epoch
            and -(-schedule.length // (steps_per_epoch if schedule.interval == "step" else 1))
            for schedule in self._schedules
        ]
        if end_epochs and all(end_epochs):
            self.max_epochs = min(max_epochs, max(filter(None, end_epochs)))

    def require_not_exhausted(self) -> None:
        if any(schedule.is_exhausted or _has_decayed(schedule.scheduler) for schedule in self._schedules):
            raise UsageError(
                "An earlier run has completed the schedule. Create a new optimizer and scheduler, or "
                "pass resume=True to continue that run."
            )

    def step(self, interval: str) -> None:
        for schedule in self._schedules:
            if schedule.interval == interval and not schedule.is_exhausted:
                schedule.scheduler.step()
                if schedule.is_exhausted:
                    for group in schedule.scheduler.optimizer.param_groups:
                        group["lr"] = abs(group["lr"])  # Linear decay overshoots 0 on its last step.

    def step_on_check(self, policy: StoppingPolicy) -> None:
        """Pass the score of the latest check to each `ReduceLROnPlateau`."""
        for scheduler in (schedule.scheduler for schedule in self._schedules if schedule.interval == "check"):
            if scheduler.mode != policy.mode:
                raise UsageError(
                    f"ReduceLROnPlateau receives the stopper's score, so create it with mode={policy.mode!r}."
                )
            if policy.progress.checks:  # Check 0 precedes training.
                scheduler.step(policy.score)


def _resolve_interval(
    scheduler: Any, requested: str | None, steps_per_epoch: int | None, max_epochs: int
) -> str:
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        return "check"
    intervals = {_infer_interval(leaf) for leaf in flatten_scheduler(scheduler)}
    if requested or "step" in intervals:
        return requested or "step"
    last_milestone = _get_last_milestone(scheduler)
    is_ambiguous = last_milestone > max_epochs and (
        last_milestone >= _AMBIGUOUS_LENGTH or last_milestone == (steps_per_epoch or 0) * max_epochs
    )
    is_ambiguous |= any(  # A warm-up that never ends.
        isinstance(leaf, lr_scheduler.LinearLR | lr_scheduler.ConstantLR)
        and leaf.total_iters > max(max_epochs, _MAX_WARM_UP_EPOCHS)
        for leaf in flatten_scheduler(scheduler)
    )
    if steps_per_epoch != 1 and (None in intervals or is_ambiguous):
        raise UsageError(
            f"Cannot infer whether to step this {type(scheduler).__name__} per epoch or per optimizer step. "
            "Pass scheduler_every='epoch' or scheduler_every='step' to Task."
        )
    if steps_per_epoch != 1 and last_milestone > max_epochs:
        warnings.warn(
            f"This {type(scheduler).__name__} is stepped per epoch, so it does not reach {last_milestone} "
            f"within max_epochs={max_epochs}. If it counts optimizer steps, pass scheduler_every='step' to "
            "Task. Otherwise pass scheduler_every='epoch'.",
            stacklevel=2,
        )
    return "epoch"


def _has_decayed(scheduler: Any) -> bool:
    """Return whether earlier steps have taken the schedule to its minimum."""
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) or _get_step_count(scheduler) <= 0:
        return False
    is_finished = any(
        (isinstance(leaf, lr_scheduler.CosineAnnealingLR) and leaf.last_epoch >= leaf.T_max)
        or (isinstance(leaf, lr_scheduler.PolynomialLR) and leaf.last_epoch >= leaf.total_iters)
        for leaf in flatten_scheduler(scheduler)[-1:]
    )
    return is_finished or all(group["lr"] <= 0 for group in scheduler.optimizer.param_groups)


def _infer_interval(scheduler: Any) -> str | None:
    if isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR):
        return "step"
    functions = getattr(scheduler, "lr_lambdas", [])
    module_names = (
        getattr(getattr(function, "func", function), "__module__", None) or "" for function in functions
    )
    if any(module_name.partition(".")[0] in _PER_STEP_LIBRARIES for module_name in module_names):
        return "step"
    parameter_names = [
        next(iter(get_signature("lr_lambda", function).parameters), "") for function in functions
    ]
    return (
        "epoch"
        if type(scheduler) in _PER_EPOCH_SCHEDULERS
        or (parameter_names and all("epoch" in name for name in parameter_names))
        else None
    )


def flatten_scheduler(scheduler: Any) -> list[Any]:
    children = getattr(scheduler, "_schedulers", None)
    return [leaf for child in children for leaf in flatten_scheduler(child)] if children else [scheduler]


def _get_last_milestone(scheduler: Any) -> int:
    """Return the largest epoch or step index that the scheduler's arguments refer to."""
    if children := getattr(scheduler, "_schedulers", None):
        starts = [0, *getattr(scheduler, "_milestones", [0] * len(children))]
        return max(start + _get_last_milestone(child) for start, child in zip(starts, children, strict=False))
    milestones = [getattr(scheduler, name, 0) for name in ("T_max", "T_0", "total_iters", "step_size")]
    return max(*milestones, *getattr(scheduler, "milestones", ()))


def _get_length(scheduler: Any) -> int | None:
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        last_length = _get_length(scheduler._schedulers[-1])
        return last_length and last_length + sum(scheduler._milestones[-1:])
    if isinstance(scheduler, lr_scheduler.ChainedScheduler):
        return min(filter(None, map(_get_length, scheduler._schedulers)), default=None)
    function = getattr(scheduler, "lr_lambdas", [None])[0]
    return getattr(scheduler, "total_steps", None) or getattr(function, "keywords", {}).get(
        "num_training_steps"
    )


def _get_step_count(scheduler: Any) -> int:
    is_chain = isinstance(scheduler, lr_scheduler.ChainedScheduler)
    return _get_step_count(scheduler._schedulers[0]) if is_chain else scheduler.last_epoch
