"""Averaging of several folds' logs into one curve, so that a rule selects one epoch for all folds."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from ignite_es.analysis.logs.columns import tokenize_name
from ignite_es.analysis.logs.log import Log
from ignite_es.errors import UsageError
from ignite_es.rules.monitor import infer_mode


def average_folds(logs: Sequence[Log]) -> Log:
    """Return a log with the mean at each check, truncated to the shortest log."""
    if not logs:
        raise UsageError("The list of logs is empty.")
    first_log, check_count = logs[0], min(len(log.scores) for log in logs)
    if len({(tokenize_name(log.monitor), log.mode) for log in logs}) > 1:
        raise UsageError("Cannot average logs with different metrics. Select one with --monitor.")
    if len({tuple(log.epochs[:check_count]) for log in logs if log.epochs is not None}) > 1:
        raise UsageError("Cannot average logs whose checks are at different epochs.")
    if any(_find_best_check(log) > check_count for log in logs):
        require_equal_lengths(logs)
    common_metrics = [
        name for name in first_log.columns if infer_mode(name) and all(name in log.columns for log in logs)
    ]
    columns = {
        name: _average_curves([log.get_metric(name) for log in logs], check_count) for name in common_metrics
    }
    notes = [f"{log.path}: {note}" for log in logs for note in log.notes]
    if any(len(log.scores) > check_count for log in logs):
        notes.append(f"The mean is truncated to the shortest log, at check {check_count}.")
    return replace(
        first_log,
        path=Path(f"the mean of {len(logs)} logs"),
        scores=np.mean([log.scores[:check_count] for log in logs], axis=0),
        epochs=None if first_log.epochs is None else first_log.epochs[:check_count],
        notes=notes,
        columns=columns,
        rows=pd.RangeIndex(check_count),
    )


def require_equal_lengths(logs: Sequence[Log]) -> None:
    """Call it where the checks that the truncation removes could change the answer."""
    lengths = [len(log.scores) for log in logs]
    if len(set(lengths)) > 1:
        raise UsageError(
            f"The logs have {min(lengths)} to {max(lengths)} checks, so their mean ends at check "
            f"{min(lengths)}, which is too early to select the best check. Their own best checks are "
            f"{[_find_best_check(log) for log in logs]}. "
            "Replay them without --mean, or train every fold for the same number of epochs."
        )


def _find_best_check(log: Log) -> int:
    return int(log.costs.argmin()) + 1


def _average_curves(curves: list[pd.Series], check_count: int) -> pd.Series:
    frame = pd.concat(curves, axis=1, join="inner")
    return frame[frame.index < check_count].mean(axis=1, skipna=False)
