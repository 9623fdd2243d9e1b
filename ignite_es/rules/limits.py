"""Rules that stop at a fixed score or time. Neither `min_checks` nor `Plateau` defers them."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from ignite_es.errors import validate_number
from ignite_es.rules.base import Check, Progress, Reason, Rule
from ignite_es.rules.monitor import to_cost


@dataclass(repr=False)
class _Threshold(Rule):
    value: float

    is_deferrable = False
    initial_state: ClassVar[dict[str, Any]] = {"crossed": False}

    def __post_init__(self) -> None:
        validate_number("value", self.value)
        super().__post_init__()

    def is_met(self, progress: Progress) -> bool:
        return self.state["crossed"]

    def _compute_relative_cost(self, check: Check) -> float:
        return to_cost(check.score - float(self.value), check.mode)


class Target(_Threshold):
    """Stop once any score has reached `value`."""

    reason = Reason.TARGET

    def observe(self, check: Check) -> None:
        self.state["crossed"] |= self._compute_relative_cost(check) <= 0


class Diverged(_Threshold):
    """Stop when the latest score is worse than `value`. Non-finite scores are ignored."""

    reason = Reason.DIVERGED

    def observe(self, check: Check) -> None:
        if math.isfinite(check.score):
            self.state["crossed"] = self._compute_relative_cost(check) > 0


@dataclass(repr=False)
class TimeLimit(Rule):
    """Stop at the first check after `seconds` of training, counted across resumes."""

    seconds: float

    reason = Reason.TIME_LIMIT
    is_deferrable = False
    limit = "seconds"

    def __post_init__(self) -> None:
        validate_number("seconds", self.seconds, minimum=0)
        super().__post_init__()

    def is_met(self, progress: Progress) -> bool:
        return progress.checks > 0 and progress.seconds >= self.seconds
