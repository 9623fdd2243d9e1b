"""Selection of the rule that saves the most training while staying near the best score in every log."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ignite_es.analysis.replay import Replay, RuleResult
from ignite_es.errors import UsageError, validate_number


@dataclass(frozen=True)
class RuleSummary:
    """One rule's results over all logs. A log in which it did not stop counts as zero savings."""

    rule: str
    stopped_logs: int
    mean_worse_share: float
    max_worse_share: float
    saved_share: float


def summarize_replays(replays: Sequence[Replay]) -> list[RuleSummary]:
    if len({tuple(result.rule for result in replay.rules) for replay in replays}) != 1:
        raise UsageError("A summary needs replays of the same rules. Replay each log with the same options.")
    if len({replay.log.mode for replay in replays}) > 1:
        raise UsageError("Some logs are minimized and others maximized. Select one metric with --monitor.")
    return [_summarize_rule(results) for results in zip(*(replay.rules for replay in replays), strict=True)]


def recommend_rule(replays: Sequence[Replay], tolerance: float = 0.01) -> RuleSummary | None:
    """Return the rule that saves most among those within `tolerance` of the best score in every log.

    `tolerance` is a fraction of that best score. Return `None` if no rule that stopped is within it.
    """
    validate_number("tolerance", tolerance, minimum=0)
    threshold = tolerance * (1 + 1e-9)  # Otherwise rounding puts 1.01 more than 1% above 1.
    candidates = [
        rule for rule in summarize_replays(replays) if rule.stopped_logs and rule.max_worse_share <= threshold
    ]
    return max(candidates, key=lambda rule: (rule.saved_share, -rule.mean_worse_share), default=None)


def _summarize_rule(results: Sequence[RuleResult]) -> RuleSummary:
    relative_gaps = [result.worse_share for result in results]
    stopped_count = sum(result.stopped_check is not None for result in results)
    return RuleSummary(
        results[0].rule,
        stopped_count,
        fmean(relative_gaps),
        max(relative_gaps),
        fmean(result.saved_share for result in results),
    )
