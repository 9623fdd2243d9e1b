"""The three criteria of Lutz Prechelt's "Early stopping - but when?" (1998)."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from ignite_es.errors import UsageError, validate_int, validate_number
from ignite_es.rules.base import Check, Progress, Reason, Rule
from ignite_es.rules.monitor import TRAIN_LOSS, read_score, to_cost
from ignite_es.rules.redaction import format_rule


def _update_generalization_loss(rule: Rule, check: Check) -> float:
    """Return the generalization loss (GL) in percent, and update the lowest loss in `rule.state`."""
    if check.mode != "min" or check.score <= 0:
        raise UsageError(
            f"{format_rule(rule)} needs a positive score that is minimized, got {check.score:g} with mode "
            f"{check.mode!r}. Monitor a positive loss, or use Patience or Trend."
        )
    rule.state["lowest"] = min(rule.state["lowest"], check.score)
    return 100 * (check.score / rule.state["lowest"] - 1)


@dataclass(repr=False)
class GeneralizationLoss(Rule):
    """Stop when GL = 100 (loss / lowest loss so far - 1) exceeds `alpha`. Needs a positive loss."""

    alpha: float

    reason = Reason.GENERALIZATION_LOSS
    limit = "alpha"
    initial_state: ClassVar[dict[str, Any]] = {"lowest": math.inf, "gl": 0.0}

    def __post_init__(self) -> None:
        validate_number("alpha", self.alpha, minimum=0)
        super().__post_init__()

    def observe(self, check: Check) -> None:
        if math.isfinite(check.score):
            self.state["gl"] = _update_generalization_loss(self, check)

    def is_met(self, progress: Progress) -> bool:
        return self.state["gl"] > self.alpha

    def forgive(self) -> None:
        self.state["gl"] = 0.0

    def curves(self) -> dict[str, float]:
        return {"generalization_loss": self.state["gl"]}


@dataclass(repr=False)
class ProgressQuotient(Rule):
    """Stop when, at the end of a strip of checks, GL / P exceeds `alpha`.

    P = 1000 (mean / lowest training loss in the strip - 1). Needs a positive validation loss, and a
    positive training loss as the metric `train_loss`.
    """

    alpha: float
    strip: int = 5

    reason = Reason.PROGRESS_QUOTIENT
    limit = "alpha"
    initial_state: ClassVar[dict[str, Any]] = {"lowest": math.inf, "train_losses": [], "quotient": 0.0}

    def __post_init__(self) -> None:
        validate_number("alpha", self.alpha, minimum=0)
        validate_int("strip", self.strip, minimum=2)
        super().__post_init__()

    def observe(self, check: Check) -> None:
        gl = _update_generalization_loss(self, check) if math.isfinite(check.score) else 0.0
        losses = self.state["train_losses"]
        if len(losses) == self.strip:
            losses.clear()
        losses.append(self._read_train_loss(check))
        if len(losses) == self.strip:
            is_defined = gl > 0 and all(map(math.isfinite, losses))
            self.state["quotient"] = self._compute_quotient(gl, losses) if is_defined else 0.0

    def is_met(self, progress: Progress) -> bool:
        return len(self.state["train_losses"]) == self.strip and self.state["quotient"] > self.alpha

    def forgive(self) -> None:
        self.state["quotient"] = 0.0

    def curves(self) -> dict[str, float]:
        return {"progress_quotient": self.state["quotient"]}

    @staticmethod
    def _compute_quotient(gl: float, losses: list[float]) -> float:
        min_loss = min(losses)
        mean_excess = sum(loss - min_loss for loss in losses) / len(losses)
        return gl * min_loss / (1000 * mean_excess) if mean_excess else math.inf

    def _read_train_loss(self, check: Check) -> float:
        if TRAIN_LOSS not in check.metrics:
            raise UsageError(
                f"{format_rule(self)} needs the training loss. "
                f"Pass it as the metric {TRAIN_LOSS!r}: in the dict of a "
                "plain loop, or in trainer.state.metrics."
            )
        loss = read_score(check.metrics, TRAIN_LOSS)
        if loss < 0:
            raise UsageError(
                f"{format_rule(self)} needs a positive training loss, got {loss:g}. Use Patience or Trend."
            )
        return loss


@dataclass(repr=False)
class SuccessiveRises(Rule):
    """Stop when the score worsens from one strip's end to the next `n` consecutive times (UP)."""

    n: int
    strip: int = 5

    reason = Reason.SUCCESSIVE_RISES
    limit = "n"
    initial_state: ClassVar[dict[str, Any]] = {"checks": 0, "previous": None, "rises": 0}

    def __post_init__(self) -> None:
        validate_int("n", self.n)
        validate_int("strip", self.strip)
        super().__post_init__()

    def observe(self, check: Check) -> None:
        self.state["checks"] += 1
        if self.state["checks"] % self.strip:
            return
        cost, previous_cost = to_cost(check.score, check.mode), self.state["previous"]
        has_risen = previous_cost is not None and not cost <= previous_cost  # NaN counts as a rise.
        self.state["rises"] = self.state["rises"] + 1 if has_risen else 0
        if math.isfinite(cost):
            self.state["previous"] = cost

    def is_met(self, progress: Progress) -> bool:
        return self.state["rises"] >= self.n

    def forgive(self) -> None:
        self.state["rises"] = 0

    def curves(self) -> dict[str, float]:
        return {"successive_rises": self.state["rises"]}
