"""A rule that stops when the recent trend makes a significant gain unlikely."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ignite_es.errors import validate_int
from ignite_es.rules.base import Check, Progress, Reason, Rule
from ignite_es.rules.monitor import to_cost

DEFAULT_MAX_CHECKS = 100


@dataclass(repr=False)
class Trend(Rule):
    """Stop when the gain over the last 8% of `budget` is small, even allowing for noise.

    The rule is met when the best score's gain over that window, plus the mean change between checks, is at
    most 6% of the score and at most half of the run's mean gain per window. A steady gain, however small,
    therefore continues the run. Two windows without a new best always stop it.

    Args:
        budget: The maximum number of checks in the run. Defaults to the engine's, or 100 in a plain loop.
    """

    budget: int | None = None

    reason = Reason.TREND
    limit = "budget"
    #: Per check: the best cost so far, and the cumulative absolute change of the cost.
    initial_state: ClassVar[dict[str, Any]] = {"bests": [], "path": [], "last": None, "forgiven_at": 1}

    # Tuned on real loss curves: see scripts/benchmarks/rules_on_curves.py.
    WINDOW_FRACTION: ClassVar[float] = 0.08
    GAIN_THRESHOLD: ClassVar[float] = 0.06
    MIN_WINDOW_CHECKS: ClassVar[int] = 3

    def __post_init__(self) -> None:
        if self.budget is not None:
            validate_int("budget", self.budget)
        super().__post_init__()

    def observe(self, check: Check) -> None:
        state, cost = self.state, to_cost(check.score, check.mode)
        best_cost, total_variation = (
            (state["bests"][-1], state["path"][-1]) if state["bests"] else (math.inf, 0.0)
        )
        if math.isfinite(cost):
            best_cost = min(best_cost, cost)
            total_variation = total_variation + (0 if state["last"] is None else abs(cost - state["last"]))
            state["last"] = cost
        state["bests"].append(best_cost)
        state["path"].append(total_variation)

    def is_met(self, progress: Progress) -> bool:
        best_costs = self.state["bests"]
        warmup = progress.checks - len(best_costs)
        max_checks = max(self.budget or progress.budget or DEFAULT_MAX_CHECKS, progress.checks) - warmup
        window_size = max(self.MIN_WINDOW_CHECKS, round(self.WINDOW_FRACTION * max_checks))
        checks_since_reset = len(best_costs) - self.state["forgiven_at"]
        if checks_since_reset < window_size:
            return False
        if checks_since_reset >= 2 * window_size and best_costs[-1 - 2 * window_size] == best_costs[-1]:
            return True
        possible_gain = sum(self._compute_gain_and_noise(window_size))
        mean_gain = (
            (next(filter(math.isfinite, best_costs), math.inf) - best_costs[-1])
            * window_size
            / (len(best_costs) - 1)
        )
        return possible_gain <= min(self.GAIN_THRESHOLD * abs(best_costs[-1]), mean_gain / 2)

    def forgive(self) -> None:
        self.state["forgiven_at"] = max(1, len(self.state["bests"]))

    def curves(self) -> dict[str, float]:
        """Return the gain and the noise over the most recent window, as fractions of the best score."""
        best_costs = self.state["bests"]
        window_size = min(
            len(best_costs) - 1, max(self.MIN_WINDOW_CHECKS, round(self.WINDOW_FRACTION * len(best_costs)))
        )
        fractions = (
            [value / abs(best_costs[-1]) for value in self._compute_gain_and_noise(window_size)]
            if window_size > 0 and best_costs[-1]
            else [0, 0]
        )
        gain, noise = (fraction if math.isfinite(fraction) else 0.0 for fraction in fractions)
        return {"trend_gain": gain, "trend_noise": noise}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state if "bests" in state else _migrate_legacy_state(state))

    def _compute_gain_and_noise(self, window_size: int) -> tuple[float, float]:
        best_costs, total_variation = self.state["bests"], self.state["path"]
        return best_costs[-1 - window_size] - best_costs[-1], (
            total_variation[-1] - total_variation[-1 - window_size]
        ) / window_size


def _migrate_legacy_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Build a linear curve with the mean relative changes that version 0.1 saved instead of a curve."""
    check_count, best_cost = state["checks"], math.inf if state["best"] is None else state["best"]
    scale = abs(state["best"] or 0)
    return {
        "bests": [
            best_cost + scale * state["overall_gain"] * max(0, check_count - state["misses"] - n)
            for n in range(1, check_count + 1)
        ],
        "path": [scale * state["noise"] * n for n in range(check_count)],
        "last": state["last"],
        "forgiven_at": max(1, state["forgiven_at"]),
    }
