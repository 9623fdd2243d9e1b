"""Show where stopping rules would have ended a logged run, without training."""

from __future__ import annotations

import argparse
import json
import math
import sys
from typing import TYPE_CHECKING, Any

from ignite_es.cli.arguments import add_stopper_arguments, get_stopper_options
from ignite_es.cli.table import format_table
from ignite_es.errors import escape_controls, validate_int, validate_number
from ignite_es.training.run.formats import replace_nonfinite

if TYPE_CHECKING:
    from ignite_es.analysis.replay import Replay, RuleResult

# Flags of `train` that are accepted only to explain why they cannot be replayed.
_NON_REPLAYABLE_FLAGS = ("plateau", "average", "refit")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "logs",
        nargs="+",
        metavar="LOG",
        help="a run, TensorBoard or MLflow directory, or a table, JSON or console log",
    )
    add_argument("--mean", action="store_true", help="replay the mean curve of the logs, such as of folds")
    add_argument(
        "--part", type=_parse_part, metavar="N|joined", help="the segment of a restarted log (default: last)"
    )

    rule_group = parser.add_argument_group("rules to try")
    add_argument = rule_group.add_argument
    add_argument("--patience", type=int, nargs="+", action="extend", metavar="N", help="default: 1 3 5 10 20")
    add_argument(
        "--rule", action="append", metavar="TEXT", help='such as "GeneralizationLoss(5)"; may be repeated'
    )
    add_argument(
        "--budget",
        type=int,
        metavar="N",
        help="planned number of checks (default: the run's, or the log's length)",
    )
    add_stopper_arguments(rule_group)
    for name in _NON_REPLAYABLE_FLAGS:
        add_argument(f"--{name}", nargs="*", help=argparse.SUPPRESS)

    add_argument = parser.add_argument_group("output").add_argument
    add_argument(
        "--tolerance",
        type=float,
        metavar="FRACTION",
        help="recommend the cheapest rule within this fraction of the best (default with several logs: 0.01)",
    )
    add_argument("--plot", metavar="FILE", help="plot the curve and the stops as PNG, SVG or PDF")
    add_argument("--json", action="store_true", help="print JSON instead of the table")


def run_command(args: argparse.Namespace) -> int:
    from ignite_es.analysis.replay import create_not_replayable_error, replay

    for name in _NON_REPLAYABLE_FLAGS:
        if getattr(args, name) is not None:
            raise create_not_replayable_error(f"--{name}")
    if args.budget is not None:
        validate_int("--budget", args.budget)
    tolerance = 0.01 if args.tolerance is None and len(args.logs) > 1 and not args.mean else args.tolerance
    validate_number("--tolerance", tolerance or 0, minimum=0)
    options = get_stopper_options(args) | {"part": args.part, "budget": args.budget}
    replays = [
        replay(log, args.patience or (), args.rule or (), **options)
        for log in ([args.logs] if args.mean else args.logs)
    ]
    report = (
        json.dumps(_build_json_report(replays, tolerance), indent=2)
        if args.json
        else _format_text_report(replays, tolerance)
    )
    if args.plot:
        from ignite_es.analysis.replay_plot import plot_replays

        plot_replays(replays, args.plot)
    print(report, flush=True)
    for result in replays:
        prefix = f"{result.log.path}: " if len(replays) > 1 else ""
        for note in result.notes:
            print(escape_controls(f"note: {prefix}{note}"), file=sys.stderr)
    return 0


def _parse_part(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _build_json_report(replays: list[Replay], tolerance: float | None) -> dict[str, Any]:
    from ignite_es.analysis.recommend import recommend_rule, summarize_replays

    logs = [result.to_dict() for result in replays]
    document = logs[0] if len(logs) == 1 else {"logs": logs}
    if tolerance is not None:
        recommended = recommend_rule(replays, tolerance)
        summary = [replace_nonfinite(vars(rule)) for rule in summarize_replays(replays)]
        document |= {
            "summary": summary,
            "tolerance": tolerance,
            "recommended": recommended and recommended.rule,
        }
    return document


def _format_text_report(replays: list[Replay], tolerance: float | None) -> str:
    blocks = [_format_log_table(result) for result in replays]
    if len(replays) > 1:
        blocks.append(_format_summary_table(replays))
    if tolerance is not None:
        blocks.append(_format_recommendation(replays, tolerance))
    return "\n\n".join(blocks)


def _format_log_table(result: Replay) -> str:
    log = result.log
    unit = "checks" if result.rules[0].epochs_saved is None else "epochs"
    header = ("rule", "stops at", "best at", "score", "worse by", f"{unit} saved")
    epoch_suffix = (
        ""
        if log.epochs is None or log.epochs[result.best_check - 1] == result.best_check
        else f" (epoch {log.epochs[result.best_check - 1]:g})"
    )
    return (
        f"{escape_controls(f'{log.path}: {log.monitor}')} ({log.mode}), {len(log.scores)} checks, "
        f"best {result.best_score:.6g} at check {result.best_check}{epoch_suffix}\n\n"
    ) + format_table(header, map(_format_cells, result.rules))


def _format_cells(row: RuleResult) -> tuple[object, ...]:
    saved = row.checks_saved if row.epochs_saved is None else round(row.epochs_saved, 2)
    return (
        row.rule,
        row.stopped_check or "no stop",
        row.best_check,
        None if row.best_score is None else f"{row.best_score:.6g}",
        None if row.best_score is None else f"{row.worse_by:.3g} ({_format_percent(row.worse_share)})",
        f"{saved:.10g} ({row.saved_share:.0%})" if row.stopped_check else None,
    )


def _format_summary_table(replays: list[Replay]) -> str:
    from ignite_es.analysis.recommend import summarize_replays

    rows = [
        (
            rule.rule,
            f"{rule.stopped_logs} of {len(replays)}",
            _format_percent(rule.mean_worse_share),
            _format_percent(rule.max_worse_share),
            f"{rule.saved_share:.0%}",
        )
        for rule in summarize_replays(replays)
    ]
    return format_table(("all logs", "stops in", "mean worse by", "at most", "mean saved"), rows)


def _format_recommendation(replays: list[Replay], tolerance: float) -> str:
    from ignite_es.analysis.recommend import recommend_rule

    tolerance_text = f"within {100 * tolerance:g}% of the best{' in every log' * (len(replays) > 1)}"
    if (recommended := recommend_rule(replays, tolerance)) is None:
        return (
            f"No recommendation: no rule both stops and stays {tolerance_text}. "
            "Try a higher patience, longer logs or a higher --tolerance."
        )
    message = (
        f"Recommended: {recommended.rule}, the cheapest {tolerance_text}. "
        f"It saves {recommended.saved_share:.0%}."
    )
    if unstopped_count := len(replays) - recommended.stopped_logs:
        message += f" {unstopped_count} of {len(replays)} logs end before it would stop."
    return message


def _format_percent(fraction: float) -> str:
    return f"{fraction:.1%}" if math.isfinite(fraction) else "unbounded"
