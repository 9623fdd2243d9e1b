"""The stopping decision, shared by plain loops, handlers, replay and compare."""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict

from ignite_es.errors import UsageError, format_value, validate_choice, validate_int
from ignite_es.rules.base import Check, Progress, Reason, Rule
from ignite_es.rules.monitor import (
    Mode,
    Monitor,
    find_total_losses,
    get_monitor_name,
    is_scalar,
    read_score,
    resolve_mode,
    select_default_monitor,
    to_float,
)
from ignite_es.rules.redaction import redact_rule

_MAPPING_TYPES = (dict, Mapping)  # dict is first because the isinstance check of an ABC is slow.


class Decision(NamedTuple):
    """The outcome of one check. A new best within `min_delta` is both `improved` and `missed`."""

    improved: bool
    missed: bool


class PolicyState(TypedDict):
    settings: dict[str, Any]
    monitor: str | None
    mode: Mode | None
    checks: int
    seconds: float
    budget: int | None
    score: float
    best_score: float | None
    best_check: int | None
    since_best: int
    nonfinite: bool
    forgiven_at: NotRequired[int | None]
    rule: dict[str, Any]


class StoppingPolicy:
    """Tracks a run's scores and the best one, and decides whether to stop.

    The arguments are those of `EarlyStopping`. `rule` is copied, so several policies can share one
    rule. Treat the attributes as read-only.

    Example:
        >>> from ignite_es.rules import Patience
        >>> policy = StoppingPolicy(Patience(1))
        >>> decisions = [policy.update(score) for score in (0.5, 0.4, 0.4)]
        >>> policy.best_check, policy.get_stop_reason()
        (2, <Reason.PATIENCE: 'patience'>)
    """

    def __init__(
        self,
        rule: Rule,
        monitor: Monitor | None = None,
        mode: Mode | None = None,
        warmup: int = 0,
        min_checks: int = 0,
        on_nonfinite: str = "stop",
    ) -> None:
        if not isinstance(rule, Rule):
            raise UsageError(
                f"rule must be a rule from ignite_es.rules, such as Patience(5), got {format_value(rule)}."
            )
        validate_choice("mode", mode, ("min", "max", None))
        validate_int("warmup", warmup, minimum=0)
        validate_int("min_checks", min_checks, minimum=0)
        validate_choice("on_nonfinite", on_nonfinite, ("stop", "miss"))
        self.rule = copy.copy(rule)
        self.warmup = warmup
        self.min_checks = min_checks
        self.on_nonfinite = on_nonfinite
        self.requested_monitor = monitor
        self._configured_mode = mode if monitor is None else resolve_mode(monitor, mode)
        self.reset()

    def reset(self) -> None:
        self.monitor, self.mode = self.requested_monitor, self._configured_mode
        self.rule.reset()
        self.progress = Progress()
        self.score = math.nan
        self.best_score: float | None = None
        self.best_check: int | None = None
        self._checks_since_best = 0
        self._is_nonfinite = False
        self._wait_reset_check: int | None = None

    @property
    def counter(self) -> int:
        """The number of consecutive non-improving checks."""
        wait_count = self.rule.wait_count
        return self._checks_since_best if wait_count is None else wait_count

    @property
    def is_mode_assumed(self) -> bool:
        """Whether scores are minimized only because they are unnamed numbers."""
        return self.monitor is None and self._configured_mode is None

    def get_stop_reason(self, can_stop: bool = True) -> Reason | None:
        """Return the reason to stop under the current limits. `can_stop=False` defers it if possible."""
        if self._is_nonfinite:
            return Reason.NONFINITE
        check_count = self.progress.checks
        return self.rule.get_stop_reason(
            self.progress, can_stop and self.min_checks <= check_count != self._wait_reset_check
        )

    def allows_final_validation(self, stop_reason: Reason | None) -> bool:
        """Return whether a limit ended the run after the warm-up, so its last weights may be the best."""
        return self.progress.checks > self.warmup and stop_reason in (None, Reason.TIME_LIMIT)

    def set_default_monitor(self, monitor: str, mode: Mode | None = None) -> None:
        """Monitor this metric, unless one is already selected."""
        if self.monitor is None:
            self.monitor, self.mode = monitor, resolve_mode(monitor, self.mode or mode)

    def create_check(self, result: Any) -> Check:
        """Convert a number, a one-element tensor or a mapping of metrics to a `Check`."""
        if not isinstance(result, _MAPPING_TYPES):
            if callable(self.monitor) or self.rule.monitors:
                raise UsageError(
                    f"This stopper reads several metrics, so pass it a dict, not {format_value(result)}."
                )
            self.mode, score = self.mode or "min", to_float(result)
            return Check(score if math.isfinite(score) else math.nan, self.mode, {}, score)
        if self.monitor is None:
            self.set_default_monitor(select_default_monitor(result))
        assert self.monitor is not None and self.mode is not None
        score = read_score(result, self.monitor)
        is_finite = math.isfinite(score)
        for name in find_total_losses(tuple(result)):
            if name != self.monitor and is_scalar(result[name]):
                is_finite &= math.isfinite(to_float(result[name]))
        return Check(score if is_finite else math.nan, self.mode, result, score)

    def set_max_checks(self, max_checks: int | None) -> None:
        """Set the maximum number of checks in the run. `None` keeps the previous value."""
        self.progress.budget = max_checks or self.progress.budget

    def update(
        self, result: Any, seconds: float = 0.0, step: float | None = None, epoch: float | None = None
    ) -> Decision:
        """Record a check made after `seconds` of training. `result` may already be a `Check`."""
        check = result if isinstance(result, Check) else self.create_check(result)
        check.step, check.epoch, check.monitor = step, epoch, self.monitor
        is_past_warmup = self.progress.checks >= self.warmup
        if is_past_warmup:
            self.rule.observe(check)
        self.score, self.progress.seconds = check.reported, seconds
        self.progress.checks += 1
        if not is_past_warmup:
            return Decision(improved=False, missed=False)
        if improved := check.is_better_than(self.best_score):
            self.best_score, self.best_check = check.score, self.progress.checks
        self._checks_since_best = 0 if improved else self._checks_since_best + 1
        self._is_nonfinite |= math.isnan(check.score) and self.on_nonfinite == "stop"
        return Decision(improved, self.counter > 0)

    def reset_wait_count(self) -> None:
        """Reset the count of non-improving checks."""
        self.rule.forgive()
        self._checks_since_best, self._wait_reset_check = 0, self.progress.checks

    def get_settings(self) -> dict[str, Any]:
        """Return the settings that must not change when a run is resumed."""
        return {
            "rule": redact_rule(self.rule.describe(limits=False)),
            "monitor": None if self.requested_monitor is None else get_monitor_name(self.requested_monitor),
            "mode": self._configured_mode,
            "warmup": int(self.warmup),
        }

    def state_dict(self) -> PolicyState:
        return {
            "settings": self.get_settings(),
            "monitor": self.monitor if isinstance(self.monitor, str) else None,
            "mode": self.mode,
            "checks": self.progress.checks,
            "seconds": self.progress.seconds,
            "budget": self.progress.budget,
            "score": self.score,
            "best_score": self.best_score,
            "best_check": self.best_check,
            "since_best": self._checks_since_best,
            "nonfinite": self._is_nonfinite,
            "forgiven_at": self._wait_reset_check,
            "rule": self.rule.state_dict(),
        }

    def load_state_dict(self, state: PolicyState) -> None:
        saved_settings = state["settings"] | {"rule": redact_rule(state["settings"]["rule"])}
        for name, value in self.get_settings().items():
            if (saved := saved_settings[name]) != value:
                raise UsageError(
                    f"The state was saved with {name}={saved!r}, and this stopper has {name}={value!r}. "
                    "Only limits such as the patience may change."
                )
        self.monitor, self.mode = self.requested_monitor or state["monitor"], state["mode"]
        self.progress = Progress(state["checks"], state["seconds"], state["budget"])
        self.score, self.best_score = state["score"], state["best_score"]
        self.best_check, self._checks_since_best = state["best_check"], state["since_best"]
        self._is_nonfinite, self._wait_reset_check = state["nonfinite"], state.get("forgiven_at")
        self.rule.load_state_dict(state["rule"])
