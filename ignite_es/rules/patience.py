"""The classic patience rule."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from ignite_es.errors import UsageError, validate_choice, validate_int, validate_number
from ignite_es.rules.base import Check, Progress, Reason, Rule
from ignite_es.rules.monitor import Mode, Monitor, get_monitor_name, read_score, resolve_mode, to_cost
from ignite_es.rules.redaction import format_rule


@dataclass(repr=False)
class Patience(Rule):
    """Stop after `n` consecutive non-improving checks. A tie is not an improvement.

    Args:
        n: The number of non-improving checks. `None` counts them and never stops.
        min_delta: The gain that resets the count, measured from the score that last reset it.
        relative: Whether `min_delta` is a fraction of that score's absolute value.
        monitor: The metric for this rule. Defaults to the stopper's metric.
        mode: The direction of `monitor`.
        smoothing: The decay, in [0, 1), of an exponential moving average of the scores, as in
            TensorBoard's smoothing. If set, the average must improve instead of the score.
    """

    n: int | None
    min_delta: float = 0.0
    relative: bool = False
    monitor: Monitor | None = None
    mode: Mode | None = None
    smoothing: float | None = None

    reason = Reason.PATIENCE
    limit = "n"
    initial_state: ClassVar[dict[str, Any]] = {"misses": 0, "anchor": None, "average": math.nan, "weight": 0}

    def __post_init__(self) -> None:
        if self.n is not None:
            validate_int("patience", self.n)
        validate_number("min_delta", self.min_delta, minimum=0)
        validate_choice("mode", self.mode, ("min", "max", None))
        if self.smoothing is not None:
            validate_number("smoothing", self.smoothing, minimum=0)
            if self.smoothing >= 1:
                raise UsageError(f"smoothing must be at least 0 and below 1, got {self.smoothing!r}.")
        self._mode = self.mode if self.monitor is None else resolve_mode(self.monitor, self.mode)
        super().__post_init__()

    def observe(self, check: Check) -> None:
        if self.monitor is not None:
            score = read_score(check.metrics, self.monitor)
        elif self.mode in (None, check.mode):
            score = check.score
        else:
            raise UsageError(
                f"{format_rule(self)} monitors the stopper's metric, whose mode is {check.mode!r}. "
                "Pass mode= to the stopper, or monitor= to the rule."
            )
        if math.isfinite(score) and math.isfinite(check.score):
            cost = to_cost(self._update_average(score) if self.smoothing else score, self._mode or check.mode)
            if self._is_improvement(cost):
                self.state.update(misses=0, anchor=cost)
                return
        self.state["misses"] += 1

    def is_met(self, progress: Progress) -> bool:
        return self.n is not None and self.state["misses"] >= self.n

    def forgive(self) -> None:
        self.state["misses"] = 0

    def explain(self, subject: str) -> str:
        threshold = f"{self.min_delta:.1%}" if self.relative else f"{self.min_delta:g}"
        description = f"gained no more than {threshold}" if self.min_delta else "had no new best"
        period = "check" if self.state["misses"] == 1 else f"{self.state['misses']} checks"
        return f"{subject} {description} in the last {period}"

    @property
    def is_deferrable(self) -> bool:
        return self.n is not None

    @property
    def wait_count(self) -> int | None:
        return self.state["misses"] if self.monitor is None else None

    @property
    def monitors(self) -> list[Monitor]:
        return [] if self.monitor is None else [self.monitor]

    def curves(self) -> dict[str, float]:
        name = "score" if self.monitor is None else get_monitor_name(self.monitor)
        diagnostics = {} if self.monitor is None else {f"misses_{name}": self.state["misses"]}
        return diagnostics | ({f"smoothed_{name}": self.state["average"]} if self.smoothing else {})

    def _is_improvement(self, cost: float) -> bool:
        reference_cost = self.state["anchor"]
        if reference_cost is None:
            return True
        return cost < reference_cost - self.min_delta * (abs(reference_cost) if self.relative else 1)

    def _update_average(self, score: float) -> float:
        # Update incrementally, so that equal scores give an exactly equal average.
        weight = self.state["weight"] * float(self.smoothing or 0) + 1
        previous_average = self.state["average"] if self.state["weight"] else score
        self.state.update(average=previous_average + (score - previous_average) / weight, weight=weight)
        return self.state["average"]
