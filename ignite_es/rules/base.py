"""The `Rule` base class, its input types, and the `|` and `&` combinators."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, ClassVar

from ignite_es.errors import UsageError, format_value
from ignite_es.rules.monitor import Metrics, Mode, Monitor, get_monitor_name, to_cost


class Reason(StrEnum):
    """The reason that a run ended. A rule may define a custom one, as in `reason = "pruned"`."""

    PATIENCE = "patience"
    DIMINISHING_RETURNS = "diminishing_returns"
    TREND = "trend"
    GENERALIZATION_LOSS = "generalization_loss"
    PROGRESS_QUOTIENT = "progress_quotient"
    SUCCESSIVE_RISES = "successive_rises"
    TARGET = "target"
    DIVERGED = "diverged"
    TIME_LIMIT = "time_limit"
    NONFINITE = "nonfinite"
    MAX_EPOCHS = "max_epochs"
    TERMINATED = "terminated"
    INTERRUPTED = "interrupted"
    ERROR = "error"

    @classmethod
    def _missing_(cls, value: object) -> Reason:
        text = str(getattr(value, "value", value))
        reason = str.__new__(cls, text)
        reason._name_, reason._value_ = text.upper(), text
        return reason


@dataclass(slots=True)
class Check:
    """The result of one validation check after the warm-up, as passed to `Rule.observe`."""

    score: float  # NaN if the score or the loss was not finite.
    mode: Mode
    metrics: Metrics
    reported: float = math.nan  # The original score, without that replacement by NaN.
    step: float | None = None  # The number of optimizer steps so far, if the loop knows it.
    epoch: float | None = None  # Likewise. It may count the epoch that is in progress.
    monitor: Monitor | None = None  # The stopper's.

    def is_better_than(self, score: float | None) -> bool:
        return to_cost(self.score, self.mode) < (math.inf if score is None else to_cost(score, self.mode))


@dataclass(slots=True)
class Progress:
    """The progress of the run, as passed to `Rule.is_met`."""

    checks: int = 0  # Includes the warm-up checks.
    seconds: float = 0.0
    budget: int | None = None  # The maximum number of checks in the run, if known.


class Rule:
    """A stopping criterion. Subclasses are dataclasses with settings as fields. Only `state` is mutable.

    `observe` only updates `state`, and `is_met` only reads it. A state that is loaded into a rule with
    a higher limit is therefore evaluated against the new limit.
    """

    reason: ClassVar[str] = "rule"
    initial_state: ClassVar[dict[str, Any]] = {}
    #: The name of the field that may be increased when a run is resumed.
    limit: ClassVar[str | None] = None

    def __post_init__(self) -> None:
        self.reset()

    def observe(self, check: Check) -> None:
        """Record a check in `state`."""

    def is_met(self, progress: Progress) -> bool:
        raise NotImplementedError

    def forgive(self) -> None:
        """Reset the count of non-improving checks, for example after a learning-rate reduction."""

    def explain(self, subject: str) -> str | None:
        """Return why the rule is met, as a clause about `subject`, such as "the validation loss"."""
        return None

    def get_leaf_rules(self) -> list[Rule]:
        """Return the non-composite rules in this expression."""
        return [self]

    def get_stop_reason(self, progress: Progress, allow_deferrable: bool = True) -> Reason | None:
        """Return the reason to stop now, or `None`."""
        return (
            Reason(self.reason)
            if (allow_deferrable or not self.is_deferrable) and self.is_met(progress)
            else None
        )

    @property
    def is_deferrable(self) -> bool:
        """Whether the rule stops for lack of progress, so that `min_checks` and `Plateau` can defer it."""
        return True

    @property
    def wait_count(self) -> int | None:
        """Consecutive non-improving checks of the stopper's metric, if this rule counts them itself."""
        return None

    @property
    def monitors(self) -> list[Monitor]:
        """The metrics that this rule reads in addition to the stopper's."""
        return []

    def curves(self) -> dict[str, float]:
        """Return diagnostic values to plot, with the same keys at every check."""
        return {}

    def reset(self) -> None:
        self.state = copy.deepcopy(self.initial_state)

    def state_dict(self) -> dict[str, Any]:
        return {key: copy.copy(value) for key, value in self.state.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.state = copy.deepcopy(dict(state))

    def describe(self, limits: bool = True) -> str:
        """Return the rule in `--rule` syntax. `limits=False` omits the field that may change on resume."""
        arguments = []
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if value != field.default and (limits or field.name != self.limit):
                text = repr(get_monitor_name(value)) if callable(value) else repr(value)
                text = str(value) if isinstance(value, int | float) or hasattr(value, "item") else text
                arguments.append(text if field.default is dataclasses.MISSING else f"{field.name}={text}")
        return f"{type(self).__name__}({', '.join(arguments)})"

    def __repr__(self) -> str:
        return self.describe()

    def __or__(self, other: Rule) -> Rule:
        return AnyOf(self, other)

    def __and__(self, other: Rule) -> Rule:
        return AllOf(self, other)

    def __bool__(self) -> bool:
        raise UsageError("Combine rules with | and &, not with `or` and `and`.")


class _CompositeRule(Rule):
    symbol: ClassVar[str]

    def __init__(self, left: Rule, right: Rule) -> None:
        if not isinstance(right, Rule):
            raise UsageError(f"A rule can only be combined with another rule, got {format_value(right)}.")
        # Copy the operands, or a rule that occurs twice in an expression would observe each check twice.
        self.rules = (copy.copy(left), copy.copy(right))
        self.reset()

    def __copy__(self) -> Rule:
        return type(self)(*self.rules)

    def get_leaf_rules(self) -> list[Rule]:
        return [leaf for rule in self.rules for leaf in rule.get_leaf_rules()]

    def observe(self, check: Check) -> None:
        for rule in self.rules:
            rule.observe(check)

    def forgive(self) -> None:
        for rule in self.rules:
            rule.forgive()

    @property
    def is_deferrable(self) -> bool:
        return any(rule.is_deferrable for rule in self.rules)

    @property
    def wait_count(self) -> int | None:
        return next((count for rule in self.rules if (count := rule.wait_count) is not None), None)

    @property
    def monitors(self) -> list[Monitor]:
        return [monitor for rule in self.rules for monitor in rule.monitors]

    def curves(self) -> dict[str, float]:
        return self.rules[1].curves() | self.rules[0].curves()

    def reset(self) -> None:
        for rule in self.rules:
            rule.reset()

    def state_dict(self) -> dict[str, Any]:
        return {"rules": [rule.state_dict() for rule in self.rules]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for rule, rule_state in zip(self.rules, state["rules"], strict=True):
            rule.load_state_dict(rule_state)

    def describe(self, limits: bool = True) -> str:
        def format_operand(rule: Rule) -> str:
            needs_parentheses = isinstance(rule, _CompositeRule) and rule.symbol != self.symbol
            return f"({rule.describe(limits)})" if needs_parentheses else rule.describe(limits)

        return f" {self.symbol} ".join(map(format_operand, self.rules))


class AnyOf(_CompositeRule):
    """`a | b` stops when either rule is met."""

    symbol = "|"

    def get_stop_reason(self, progress: Progress, allow_deferrable: bool = True) -> Reason | None:
        left, right = self.rules
        return left.get_stop_reason(progress, allow_deferrable) or right.get_stop_reason(
            progress, allow_deferrable
        )


class AllOf(_CompositeRule):
    """`a & b` stops when both rules are met at the same check, with the reason of `a`."""

    symbol = "&"

    def get_stop_reason(self, progress: Progress, allow_deferrable: bool = True) -> Reason | None:
        left, right = self.rules
        return right.get_stop_reason(progress, allow_deferrable) and left.get_stop_reason(
            progress, allow_deferrable
        )
