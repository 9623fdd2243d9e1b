"""Replay of stopping rules on a logged run, to find where each would have stopped it."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from ignite_es.analysis.folds import average_folds, require_equal_lengths
from ignite_es.analysis.logs.columns import find_validation_counterparts
from ignite_es.analysis.logs.log import Log, prefix_errors_with_path, read_log
from ignite_es.analysis.logs.segments import SegmentSelector
from ignite_es.errors import UsageError
from ignite_es.rules import (
    Auto,
    Patience,
    ProgressQuotient,
    Reason,
    Rule,
    StoppingPolicy,
    TimeLimit,
    parse_rule,
)
from ignite_es.rules.auto import MIN_PERIOD_STEPS
from ignite_es.rules.monitor import IS_CUT_PENDING, IS_SCHEDULED, LEARNING_RATE, TRAIN_LOSS, Mode
from ignite_es.rules.parse import MAX_RULE_LENGTH
from ignite_es.rules.redaction import format_rule
from ignite_es.training.run.formats import replace_nonfinite

#: The seconds, the step and the epoch of a check.
type Position = tuple[float, float | None, float | None]
DEFAULT_PATIENCE_VALUES = (1, 3, 5, 10, 20)
#: Such as `lr`, `lr-Adam`, `lr/pg0` and `train/learning_rate`, but not `lr-Adam-momentum`.
_LR_COLUMN = re.compile(r"(\w+/)?(lr|learning.rate)(-[a-z]+)?(/\w+)?", re.IGNORECASE)
_NON_REPLAYABLE_NAME = re.compile(r"(?i)\w*(plateau|averag|refit)\w*|\b(ema|swa)\b")


class ReplayResult(NamedTuple):
    """The check at which a rule stopped, and the best check up to then."""

    stopped_check: int | None  # None if the log ended first.
    best_check: int | None  # None if no score was finite.
    best_score: float | None
    reason: Reason | None


def _replay_policy(
    policy: StoppingPolicy, results: Iterable[Any], positions: Iterable[Position]
) -> ReplayResult:
    """Update `policy` with scores or metric dicts until it stops."""
    for result, position in zip(results, positions, strict=False):
        if policy.get_stop_reason():
            break
        policy.update(result, *position)
    reason = policy.get_stop_reason()
    return ReplayResult(
        policy.progress.checks if reason else None, policy.best_check, policy.best_score, reason
    )


@dataclass(frozen=True)
class RuleResult:
    """One rule replayed on one log. The first four fields after `rule` are those of `ReplayResult`."""

    rule: str
    stopped_check: int | None
    best_check: int | None
    best_score: float | None
    reason: Reason | None
    worse_by: float  # Distance from the log's best score. Infinite if the rule has no best score.
    worse_share: float  # `worse_by` as a fraction of the absolute value of the log's best score.
    checks_saved: int
    epochs_saved: float | None  # None if the log has no epoch counter.
    saved_share: float  # Fraction of the log's epochs, or else of its checks.


@dataclass(frozen=True)
class Replay:
    """One result per rule, and the best check of the full log after the warm-up."""

    log: Log
    best_check: int
    best_score: float
    rules: list[RuleResult]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `--json` prints."""
        document = {
            "monitor": self.log.monitor,
            "checks": len(self.log.scores),
            "best_check": self.best_check,
            "best_score": self.best_score,
            "rules": [vars(row) for row in self.rules],
            "log": str(self.log.path),
            "mode": self.log.mode,
            "notes": self.notes,
        }
        return replace_nonfinite(document)


def replay(
    log: Log | str | os.PathLike[str] | list[str | os.PathLike[str]],
    patience: int | Iterable[int] = (),
    rules: Rule | str | Iterable[Rule | str] = (),
    *,
    monitor: str | None = None,
    mode: Mode | None = None,
    part: SegmentSelector = None,
    min_delta: float = 0.0,
    relative: bool = False,
    warmup: int | None = None,
    min_checks: int = 0,
    on_nonfinite: str = "stop",
    budget: int | None = None,
) -> Replay:
    """Replay each `patience` value and each rule on a log, or on the mean of a list of logs.

    With neither `patience` nor `rules`, the patience values are 1, 3, 5, 10 and 20. `monitor`, `mode` and
    `part` are passed to `read_log`. `budget` is the planned number of checks, by default the log's.
    The other options are those of `EarlyStopping`.
    """
    selected_rules = _build_rules(patience, rules, min_delta, relative)
    folds = [read_log(path, monitor, mode, part) for path in log] if isinstance(log, list) else []
    if isinstance(log, list):
        log = average_folds(folds)
    elif not isinstance(log, Log):
        log = read_log(log, monitor, mode, part)
    elif monitor or mode or part:
        raise UsageError("log is already a Log. Pass monitor, mode and part to read_log instead.")
    warmup = log.warmup if warmup is None else warmup
    policies = [
        StoppingPolicy(rule, log.monitor, log.mode, warmup, min_checks, on_nonfinite)
        for rule in selected_rules
    ]
    for policy in policies:
        policy.set_max_checks(budget or log.planned_checks or len(log.scores))
    with prefix_errors_with_path(log.path):
        metrics = _collect_metrics(log, selected_rules)
        best_check = _find_best_check(log, metrics, warmup)
        replay_results = _replay_policies(policies, metrics, _collect_positions(log, selected_rules))
    if not any(result.stopped_check for result in replay_results):
        require_equal_lengths(folds)
    best_score = float(log.scores[best_check - 1])
    rows = [
        _build_rule_result(log, best_score, *pair)
        for pair in zip(selected_rules, replay_results, strict=True)
    ]
    return Replay(log, best_check, best_score, rows, [*log.notes, *_generate_notes(log, best_check, rows)])


def create_not_replayable_error(feature_name: str) -> UsageError:
    return UsageError(
        f"{feature_name} would have changed the training itself, so it cannot be replayed from a log. "
        "Try it with `ignite-es train`."
    )


def _build_rules(patience: Any, rules: Any, min_delta: float, relative: bool) -> list[Rule]:
    patience_values, other_rules = _to_list(patience), [_to_rule(rule) for rule in _to_list(rules)]
    if other_rules and not patience_values and (min_delta or relative):
        raise UsageError("--min-delta and --relative require --patience. In a rule, write min_delta=.")
    patience_values = patience_values if patience_values or other_rules else list(DEFAULT_PATIENCE_VALUES)
    return [*(Patience(n, min_delta, relative) for n in patience_values), *other_rules]


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _to_rule(rule: object) -> Rule:
    if isinstance(rule, Rule):
        return rule
    text = rule if isinstance(rule, str) else type(rule).__name__
    if match := _NON_REPLAYABLE_NAME.search(re.sub(r"""(['"]).*?\1""", "", text[:MAX_RULE_LENGTH])):
        raise create_not_replayable_error(match[0])
    return parse_rule(text)


def _contains_rule_type(rules: Iterable[Rule], rule_type: type[Rule]) -> bool:
    return any(isinstance(leaf, rule_type) for rule in rules for leaf in rule.get_leaf_rules())


def _collect_metrics(log: Log, rules: list[Rule]) -> dict[str, list[float]]:
    """Return every metric that the stopper would have read, under the names that it would have used."""
    check_indices = range(len(log.scores))
    metrics = {log.monitor: log.scores.tolist()}
    if _contains_rule_type(rules, ProgressQuotient):
        metrics[TRAIN_LOSS] = log.get_train_losses().tolist()
    lr_column = next(filter(_LR_COLUMN.fullmatch, sorted(log.columns, key=len)), None)
    if lr_column and _contains_rule_type(rules, Auto) and len(logged := log.get_metric(lr_column, True)):
        learning_rates = logged.reindex(check_indices).ffill().bfill()
        is_logged_as_scheduled = IS_SCHEDULED in log.columns and log.get_metric(IS_SCHEDULED).iloc[0] > 0
        is_scheduled = is_logged_as_scheduled or (
            IS_SCHEDULED not in log.columns and learning_rates.nunique() > 1
        )
        metrics |= {
            LEARNING_RATE: learning_rates.tolist(),
            IS_SCHEDULED: [float(is_scheduled)] * len(check_indices),
            IS_CUT_PENDING: _flag_checks_before_reduction(learning_rates.to_numpy(float), is_scheduled),
        }
        if IS_CUT_PENDING in log.columns:
            metrics[IS_CUT_PENDING] = (
                log.get_metric(IS_CUT_PENDING).reindex(check_indices, fill_value=0).tolist()
            )
    for name in (monitor for rule in rules for monitor in rule.monitors):
        if callable(name):
            raise UsageError("In a replay, a rule's monitor must be a column name, got a function.")
        # Rules monitor validation metrics, even if a training column has the unprefixed name.
        values = log.get_metric(next(iter(find_validation_counterparts(log.columns, name)), name))
        if len(values) < len(check_indices):
            raise UsageError(
                f"{name!r} is logged at only {len(values)} of {len(check_indices)} checks. "
                "Monitor another metric."
            )
        metrics.setdefault(name, values.tolist())
    losses = find_validation_counterparts(log.columns, "loss")
    # A non-finite loss affects stopping regardless of the monitored metric.
    if len(losses) == 1 and losses != [log.monitor]:
        metrics.setdefault("loss", log.get_metric(losses[0]).reindex(check_indices, fill_value=0.0).tolist())
    return metrics


def _flag_checks_before_reduction(learning_rates: np.ndarray, is_scheduled: bool) -> list[float]:
    """Flag the checks before a reduction that ends a constant peak learning rate, also after a warm-up."""
    is_peak = learning_rates == learning_rates.max()
    count = int(is_peak.argmax() + is_peak[is_peak.argmax() :].argmin())
    has_reduction = is_scheduled and is_peak[:count].sum() > 1
    return [float(has_reduction and index < count) for index in range(len(learning_rates))]


def _collect_positions(log: Log, rules: list[Rule]) -> list[Position] | None:
    """Return `None` if no rule reads them."""
    seconds = _get_elapsed_seconds(log, rules)
    if not _contains_rule_type(rules, Auto):
        return seconds and [(elapsed, None, None) for elapsed in seconds]  # type: ignore[return-value]
    epochs, steps = None if log.epochs is None else log.epochs.tolist(), log.get_steps()
    if epochs and not steps:  # An epoch then counts as one period.
        steps = [epoch * MIN_PERIOD_STEPS for epoch in epochs]
    unknown = [None] * len(log.scores)
    return list(zip(seconds or repeat(0.0), steps or unknown, epochs or unknown, strict=False))


def _get_elapsed_seconds(log: Log, rules: list[Rule]) -> list[float] | None:
    if not _contains_rule_type(rules, TimeLimit):
        return None
    if (seconds := log.get_elapsed_seconds()) is None:
        raise UsageError("TimeLimit needs a running time, and the log has none. Replay a TensorBoard log.")
    return seconds.tolist()


def _find_best_check(log: Log, metrics: dict[str, list[float]], warmup: int) -> int:
    if warmup >= len(log.scores):
        raise UsageError(f"The warm-up of {warmup} covers all {len(log.scores)} checks. Lower --warmup.")
    costs = np.where(np.isfinite(metrics.get("loss", 0.0)), log.costs, np.inf)[warmup:]
    if np.isinf(costs).all():
        raise UsageError(f"No check has a finite {log.monitor!r} and loss. Replay a run that has one.")
    return warmup + int(costs.argmin()) + 1


def _replay_policies(
    policies: Sequence[StoppingPolicy], metrics: dict[str, list[float]], positions: list[Position] | None
) -> list[ReplayResult]:
    def get_patience(policy: StoppingPolicy) -> float:
        return policy.rule.n or math.inf if isinstance(policy.rule, Patience) else 0

    def iter_metrics(start: int) -> Iterator[dict[str, float]]:
        rows = zip(*(values[start:] for values in metrics.values()), strict=True)
        return map(dict, map(zip, repeat(metrics), rows))

    # A longer patience resumes from the state where a shorter one stopped, so all values cost one pass.
    latest_policies: dict[str, StoppingPolicy] = {}
    replay_results = {}
    for policy in sorted(policies, key=get_patience):
        if get_patience(policy):
            rule_key = policy.rule.describe(limits=False)
            if rule_key in latest_policies:
                policy.load_state_dict(latest_policies[rule_key].state_dict())
            latest_policies[rule_key] = policy
        start = policy.progress.checks
        replay_results[policy] = _replay_policy(
            policy, iter_metrics(start), positions[start:] if positions else repeat((0.0, None, None))
        )
    return [replay_results[policy] for policy in policies]


def _build_rule_result(log: Log, best_score: float, rule: Rule, result: ReplayResult) -> RuleResult:
    check_count = len(log.scores)
    last_check = result.stopped_check or check_count
    worse_by = math.inf if result.best_score is None else abs(result.best_score - best_score)
    worse_share = worse_by and (worse_by / abs(best_score) if best_score else math.inf)
    epochs_saved, saved_share = None, (check_count - last_check) / check_count
    if log.epochs is not None and log.epochs[-1] > log.epochs[0]:
        epochs_saved = float(log.epochs[-1] - log.epochs[last_check - 1])
        saved_share = epochs_saved / float(log.epochs[-1] or math.inf)
    return RuleResult(
        format_rule(rule),
        *result,
        worse_by,
        worse_share,
        check_count - last_check,
        epochs_saved,
        saved_share,
    )


def _generate_notes(log: Log, best_check: int, rows: list[RuleResult]) -> Iterator[str]:
    if unstopped_rules := [row.rule for row in rows if row.stopped_check is None]:
        yield f"The log ends too soon to tell where these would stop: {', '.join(unstopped_rules)}."
    if best_check > 0.95 * len(log.scores) and len(unstopped_rules) < len(rows):
        yield "The best check is near the end of the log, so stopping may lose more than this log can show."
    if nonfinite_check := next((row.stopped_check for row in rows if row.reason is Reason.NONFINITE), None):
        yield f"Check {nonfinite_check} is not finite, and stops the run. To continue: --on-nonfinite miss."
