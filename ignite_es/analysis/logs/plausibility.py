"""Rejects scores that were parsed without an error, but are not one validation result for each check."""

import re

import numpy as np
import pandas as pd

from ignite_es.analysis.logs.columns import (
    MAX_LINE_LENGTH,
    SPLITS,
    find_changes,
    find_metric_columns,
    format_column_names,
    tokenize_name,
)
from ignite_es.analysis.logs.console import ConsoleColumns, compute_line_template
from ignite_es.errors import UsageError
from ignite_es.rules.monitor import VALIDATION_WORDS

_SAMPLE_ROW_COUNT = 3
_FIRST_BATCH = re.compile(r"(?i)epoch\W{0,3}\d+\W{0,3}\[ *[01]/\d\d")
_DECIMAL = re.compile(r"\d\.\d")
_VALIDATION_WORD = re.compile("|".join(VALIDATION_WORDS))


def require_measured_scores(scores: pd.Series, name: str) -> None:
    """Reject the placeholders that a script logs when it has not validated."""
    is_changed = find_changes(scores)
    if is_changed.sum() > 2 and not (is_changed[:-1] & is_changed[1:]).any():
        raise UsageError(f"Each value of {name!r} is logged several times. Keep one for each validation.")
    if (is_placeholder := _find_placeholders(scores, name)).sum() > 1:
        row = is_placeholder.idxmax()
        raise UsageError(
            f"{name!r} is {scores[row]:g} in row {row} and others, which looks like a placeholder. Leave "
            "those cells empty."
        )


def _find_placeholders(scores: pd.Series, name: str) -> pd.Series:
    """These are NaN between evenly spaced scores, or 0 or -1 in a loss that is otherwise far above that."""
    intervals = np.diff(np.flatnonzero(np.isfinite(scores)))
    if len(intervals) > 1 and intervals.min() == intervals.max() > 1:
        return ~np.isfinite(scores)
    is_constant = scores.isin((0, -1))
    others = scores[~is_constant]
    return is_constant & ("loss" in tokenize_name(name) and others.min() > others.median() / 4 > 0)


def require_validation_score(columns: ConsoleColumns, name: str) -> None:
    """Reject a default column that may be the training score, or that of one validation batch."""
    lines = [columns.lines[row - 1][:MAX_LINE_LENGTH] for row in columns[name].index[:_SAMPLE_ROW_COUNT]]
    if not tokenize_name(name) & SPLITS and all(tokenize_name(line) & SPLITS for line in lines):
        raise UsageError(
            f"The lines with {name!r} mention a split, but it is unclear which number that refers to. Print "
            f"the score as in 'val_loss: 0.41', or pass --monitor {name!r} if that is the validation score."
        )
    if columns[name].index.isin(columns.validation_bar_rows).all() or all(map(_FIRST_BATCH.search, lines)):
        raise UsageError(
            f"{name!r} is on a progress line, so it may be the score of one batch. Select a "
            f"column with --monitor: {format_column_names(find_metric_columns(columns))}."
        )


def require_all_checks(scores: pd.Series, columns: ConsoleColumns, name: str) -> None:
    """Reject a score that the script prints only if it improves, or only if it does not."""
    if len(scores) < 3 or "epoch" not in columns:
        return
    epochs = columns["epoch"].astype(float)
    scored_epochs = epochs.reindex(scores.index)
    last_epoch = epochs[epochs.index >= scores.index[-1]].max()
    is_monotonic = scores.is_monotonic_decreasing or scores.is_monotonic_increasing
    if is_monotonic and last_epoch - scored_epochs.iloc[-1] > scored_epochs.diff().max() + 1:
        raise UsageError(
            f"{name!r} improves each time and ends at epoch {scored_epochs.iloc[-1]:g} of {last_epoch:g}, so "
            "it seems to be printed only for a new best. A replay needs the score of every validation."
        )
    if row := _find_other_statement(scores, columns, name):
        raise UsageError(
            f"Some epochs lack {name!r}, and mention it in other words, as in row {row}. Print it in the "
            "same way at every validation."
        )


def _find_other_statement(scores: pd.Series, columns: ConsoleColumns, name: str) -> int | None:
    """Return the first row of a statement that has the name and a number, in unscored epochs only."""
    tokens, epochs = tokenize_name(name), pd.Series(columns.epoch_by_row, dtype=float)
    scored_epochs = columns["epoch"].reindex(scores.index).astype(float)
    if "val" not in tokens or (~epochs.drop_duplicates().isin(scored_epochs)).sum() < 2:
        return None
    templates = {
        row: compute_line_template(line, number[0])
        for row, line in enumerate(columns.lines, 1)
        if row not in columns[name].index
        and _VALIDATION_WORD.search(line.lower())
        and (number := _DECIMAL.search(line))
        and tokens <= tokenize_name(line[:MAX_LINE_LENGTH])
    }
    if not templates:
        return None
    line_epochs = epochs.reindex(list(templates), method="ffill")
    for _, group in line_epochs.groupby(pd.Series(templates, dtype=object)):
        if group.nunique() > 1 and not group[group < epochs.iloc[-1]].isin(scored_epochs).any():
            return int(group.index[0])
    return None
