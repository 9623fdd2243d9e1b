"""The stopper's optimizers: unwrapping them, and switching those that are schedule-free."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from ignite_es.errors import UsageError

Optimizers = Optimizer | Sequence[Optimizer] | None


def to_optimizer_list(optimizers: Optimizers) -> list[Optimizer]:
    """Return the optimizers without the wrappers of Accelerate and Lightning."""
    items = optimizers if isinstance(optimizers, Sequence) else [] if optimizers is None else [optimizers]
    for item in items:
        if not isinstance(item, Optimizer):
            raise UsageError(
                f"optimizer must be a torch optimizer or a sequence of them, got {type(item).__name__}."
            )
    return [unwrap_optimizer(item) for item in items]


def requires_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class ScheduleFreeOptimizers:
    """The optimizers that put an average of their own into the model in `eval()`."""

    def __init__(self, optimizers: Sequence[Any] = ()) -> None:
        self._optimizers = [item for item in optimizers if hasattr(item, "eval") and hasattr(item, "train")]

    def __bool__(self) -> bool:
        return bool(self._optimizers)

    def train(self) -> None:
        for optimizer in self._optimizers:
            optimizer.train()

    def eval(self) -> None:
        """Switch to eval mode. This modifies the weights, so it must precede a restore."""
        for optimizer in self._optimizers:
            optimizer.eval()

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        training = [item for item in self._optimizers if item.param_groups[0].get("train_mode", True)]
        self.eval()
        try:
            yield
        finally:
            ScheduleFreeOptimizers(training).train()


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    return unwrap_optimizer(inner) if isinstance(inner, Optimizer) else optimizer
