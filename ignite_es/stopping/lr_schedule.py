"""The learning rate of optimizers, and the schedulers that set it."""

import gc
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, MultiStepLR, SequentialLR, StepLR

from ignite_es.rules.monitor import IS_CUT_PENDING, IS_SCHEDULED
from ignite_es.stopping.optimizers import unwrap_optimizer

_SCHEDULERS: weakref.WeakKeyDictionary[Optimizer, tuple[set[int], list[weakref.ref[Any]]]] = (
    weakref.WeakKeyDictionary()
)


def get_lr_metric(optimizers: Sequence[Optimizer]) -> dict[str, float]:
    """Return the first group's learning rate as `lr`, if it has one."""
    lr = optimizers[0].param_groups[0].get("lr") if optimizers else None
    return {} if lr is None else {"lr": float(lr)}


def get_schedule_metrics(optimizers: Sequence[Optimizer], completed_fraction: float) -> dict[str, float]:
    """Return the learning rate, whether a scheduler has set `initial_lr`, and if a reduction is pending.

    Args:
        completed_fraction: Of the planned steps, or 0 if they are unknown.
    """
    if not (metrics := get_lr_metric(optimizers)):
        return metrics
    scheduled = [item for item in optimizers if any("initial_lr" in group for group in item.param_groups)]
    schedulers = [scheduler for item in scheduled for scheduler in _find_schedulers(unwrap_optimizer(item))]
    sequences = [item for item in schedulers if isinstance(item, SequentialLR)]
    # A stage of a sequence counts from its own start.
    positions = {
        stage: (start, sequence.last_epoch)
        for sequence in sequences
        for stage, start in zip(sequence._schedulers, [0, *sequence._milestones], strict=True)
    }
    is_cut_pending = any(
        _is_first_reduction_pending(item, *positions.get(item, (0, item.last_epoch)), completed_fraction)
        for item in schedulers
        if isinstance(item, StepLR | MultiStepLR)
    )
    return metrics | {IS_SCHEDULED: int(bool(scheduled))} | ({IS_CUT_PENDING: 1} if is_cut_pending else {})


def _find_schedulers(optimizer: Optimizer) -> list[Any]:
    """A plain loop never passes its scheduler, and an optimizer has no reference to it.

    The search is slow. It is repeated if the optimizer's reference count changes or a scheduler is freed.
    """
    known_counts, references = _SCHEDULERS.get(optimizer, (set(), []))  # The count depends on the caller.
    if (count := sys.getrefcount(optimizer)) not in known_counts or not all(item() for item in references):
        referrers = gc.get_referrers(optimizer)
        # Depending on the Python version, an object's attributes may be in a separate dict.
        dicts = [item for item in referrers if type(item) is dict and "last_epoch" in item]
        owners = gc.get_referrers(*dicts) if dicts else []
        found = (item for item in (*referrers, *owners) if issubclass(type(item), LRScheduler))
        references = list(map(weakref.ref, found))
        _SCHEDULERS[optimizer] = known_counts | {count}, references
    return [item for reference in references if (item := reference()) is not None]


def _is_first_reduction_pending(scheduler: Any, start: int, count: int, completed_fraction: float) -> bool:
    milestones = [scheduler.step_size] if isinstance(scheduler, StepLR) else scheduler.milestones
    first_reduction, count = start + min(milestones, default=0), max(0, count)
    is_within_plan = completed_fraction * first_reduction < 0.95 * (count + 1)  # A later one changes little.
    return scheduler.gamma < 1 and count < first_reduction and is_within_plan


@contextmanager
def wrap_scheduler_step(
    scheduler: Any, context: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """Run `scheduler.step` inside `context()`, through a subclass: instance attributes are saved as state."""
    original_class = type(scheduler)

    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        with context():
            return original_class.step(self, *args, **kwargs)

    def reduce(self: Any, _: int) -> tuple[Any, ...]:
        return object.__new__, (original_class,), vars(self)

    members = {"step": step, "__reduce_ex__": reduce}
    scheduler.__class__ = type(original_class.__name__, (original_class,), members)
    try:
        yield
    finally:
        scheduler.__class__ = original_class
