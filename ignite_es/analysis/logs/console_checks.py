"""Selection of the checks among the values in console output, which can print a score several times."""

import re
from collections import Counter, defaultdict
from typing import Literal

import numpy as np
import pandas as pd

from ignite_es.analysis.logs.columns import (
    SPLITS,
    find_changes,
    find_metric_columns,
    format_column_names,
    is_training_metric,
    tokenize_name,
)
from ignite_es.analysis.logs.console import ConsoleColumns, compute_line_template
from ignite_es.analysis.logs.counters import parse_counters
from ignite_es.errors import UsageError

_MAX_REPEAT_FRACTION = 1 / 3
#: Of the scores that differ from another one of their epoch, as after an interruption.
_MAX_CONFLICT_FRACTION = 0.05
_MAX_EPOCH_STATEMENTS = 10
_ROUNDING_TOLERANCE = 0.01
_MAX_COUNTER_CANDIDATES, _MAX_PREFIX_LENGTH = 3, 200
#: It is not part of a decimal, a time or a date.
_INTEGER = re.compile(r"(?<![\d.-])(?<!\d[:,/])\d{1,9}(?!\d|[.:,-]\d)")


def select_console_checks(
    scores: pd.Series, columns: ConsoleColumns, name: str
) -> tuple[pd.Series, list[str]]:
    """Return one score per check, and notes on the values that are left out."""
    notes: list[str] = []
    if scores.empty:
        return scores, notes
    scores = _drop_unfinished_validation(_drop_references(scores, columns, name), columns, notes)
    stated_epochs = _select_epoch_statement(scores, columns)
    _assign_epochs(columns, stated_epochs, "ffill")
    if (bar_scores := _drop_redrawn_scores(scores, columns, notes)) is not scores:
        scores, validation_counts = bar_scores, np.searchsorted(columns.validation_bar_rows, bar_scores.index)
        if (
            np.diff(validation_counts, prepend=0).all()
            and not scores.index.isin(columns.validation_bar_rows).any()
        ):
            return scores, notes  # A validation precedes each, so an epoch may have several.
    _add_unnamed_counter(scores, columns)
    scores = _drop_duplicate_lines(scores, columns)
    scores = _drop_scores_before_first_epoch(scores, columns, stated_epochs, notes)
    scores = _drop_other_statements(scores, columns, name, notes)
    return _drop_repeated_scores(scores, columns, name, notes), notes


def _compute_templates(scores: pd.Series, columns: ConsoleColumns, name: str) -> tuple[pd.Series, pd.Series]:
    """Return the template of each score's line, and whether that is the most frequent one."""
    values = columns[name].reindex(scores.index).items()
    templates = pd.Series(
        [compute_line_template(columns.lines[row - 1], text) for row, text in values], scores.index
    )
    return templates, templates.map(Counter(templates).most_common(1)[0][0].__eq__).astype(bool)


def _drop_references(scores: pd.Series, columns: ConsoleColumns, name: str) -> pd.Series:
    """Drop the lines of another form that quote an earlier epoch with its score, as a resume does."""
    stated_epochs = pd.Series(columns.epoch_by_row, dtype=float)
    epochs, latest_epochs = stated_epochs.reindex(scores.index), stated_epochs.cummax().reindex(scores.index)
    if not (is_earlier := epochs < latest_epochs).any():
        return scores
    is_main = _compute_templates(scores, columns, name)[1]
    main_scores = scores.where(is_main).groupby(epochs).ffill().reindex(scores.index)
    is_quoted = scores.isin(scores[is_main]) | np.isclose(scores, main_scores, rtol=_ROUNDING_TOLERANCE)
    rows = scores.index[is_earlier & ~is_main & is_quoted]
    for row in rows:
        del columns.epoch_by_row[row]
    return scores.drop(rows)


def _drop_unfinished_validation(scores: pd.Series, columns: ConsoleColumns, notes: list[str]) -> pd.Series:
    percentages = scores.index.map(columns.bar_percentages).to_numpy(float)
    if not (len(scores) > 1 and percentages[-1] < 100 and (percentages[:-1] == 100).all()):
        return scores
    notes.append(f"Ignoring the score in row {scores.index[-1]}: its progress bar is unfinished.")
    return scores.iloc[:-1]


def _select_epoch_statement(scores: pd.Series, columns: ConsoleColumns) -> pd.Series:
    """Return, by row, the epochs of the one statement that numbers the scores most regularly.

    Other lines mention epochs too, as in "reducing the learning rate at epoch 8" or "time per epoch: 31".
    """
    if len(own_rows := scores.index.intersection(list(columns.epoch_by_row))) > len(scores) / 2:
        return pd.Series(columns.epoch_by_row, dtype=object)[own_rows]
    statements: dict[tuple[str, ...], dict[int, str]] = defaultdict(dict)
    for row, epoch in columns.epoch_by_row.items():
        statements[compute_line_template(columns.lines[row - 1])][row] = epoch

    def rank_statement(epochs: pd.Series) -> tuple[int, float]:
        increments = epochs.astype(float).reindex(scores.index, method="ffill").diff().round(2)
        regular_counts = increments[increments > 0].value_counts()
        return max(regular_counts, default=0), -float(epochs.iloc[0])

    frequent = sorted(statements.values(), key=len, reverse=True)[:_MAX_EPOCH_STATEMENTS]
    candidates = [pd.Series(epochs, dtype=object) for epochs in frequent if len(epochs) > 1]
    return max(candidates, key=rank_statement, default=pd.Series(dtype=object))


def _assign_epochs(
    columns: ConsoleColumns, stated_epochs: pd.Series, method: Literal["ffill", "bfill"]
) -> None:
    """Give each row the epoch on its own line, or else the stated one above or below it."""
    if len(stated_epochs):
        rows = pd.Index(np.unique(np.concatenate([cells.index for cells in columns.values()])))
        own_epochs = pd.Series(columns.epoch_by_row, dtype=object).reindex(rows)
        columns["epoch"] = own_epochs.combine_first(stated_epochs.reindex(rows, method=method)).dropna()


def _add_unnamed_counter(scores: pd.Series, columns: ConsoleColumns) -> None:
    """Without an epoch or a step, an integer that counts the lines, as in "Round 3", numbers the checks."""
    if len(scores) < 4 or not parse_counters(columns, scores.index).columns.empty:
        return
    # A progress bar counts batches, and an integer after a score may be a wait count.
    lines = (
        re.split(r"\d+(?:\.\d|%\|)", columns.lines[row - 1][:_MAX_PREFIX_LENGTH], maxsplit=1)[0]
        for row in scores.index
    )
    integers = pd.DataFrame(
        [_INTEGER.findall(line)[:_MAX_COUNTER_CANDIDATES] for line in lines], scores.index
    )
    for _, cells in integers.dropna(axis="columns").items():
        if (cells.astype(int).diff() == 1).mean() > 0.5:
            columns["check"] = cells
            return


def _drop_duplicate_lines(scores: pd.Series, columns: ConsoleColumns) -> pd.Series:
    """Each process of a distributed run may print the same line, with its epoch and all its values."""
    rows = scores.index.intersection(list(columns.epoch_by_row)).difference(list(columns.bar_percentages))
    lines = pd.DataFrame({name: cells.reindex(rows) for name, cells in columns.items()}, rows).fillna("")
    return scores.drop(rows[(lines == lines.shift()).all(axis="columns")])


def _drop_other_statements(
    scores: pd.Series, columns: ConsoleColumns, name: str, notes: list[str]
) -> pd.Series:
    """Drop the scores that another statement prints within an epoch or at the end, as for a test."""
    templates, is_main = _compute_templates(scores, columns, name)
    splits = Counter(tokenize_name(" ".join(template)) & SPLITS for template in templates)
    if splits[frozenset({"train"})] > 1 and max(splits[frozenset({split})] for split in ("val", "test")) > 1:
        raise UsageError(f"{name!r} is printed for training and for validation. Give each its own name.")
    counters = parse_counters(columns, scores.index)
    is_other = pd.Series(False, scores.index)
    if not counters.columns.empty:
        groups = (counters.diff() != 0).any(axis="columns").cumsum()
        is_other = ~is_main & groups.isin(groups[is_main])
    # At the end, a statement that has printed no earlier check needs a higher counter on its own line.
    is_final = ~is_main[::-1].cummax()[::-1]
    is_new = ~templates.isin(set(templates[~is_final & ~is_other]))
    is_numbered = scores.index.isin(list(columns.epoch_by_row)) | ("step" in counters)
    is_other |= is_final & is_new & ~is_numbered
    rows = scores.index[is_other & ~scores.isin(scores[~is_other])]
    if len(rows) > max(1, _MAX_REPEAT_FRACTION * len(scores)):  # Either could be the intended one.
        return scores
    if len(rows):
        notes.append(f"Ignoring {len(rows)} score(s) on lines of another form, from row {rows[0]}.")
    return scores[~is_other]


def _drop_redrawn_scores(scores: pd.Series, columns: ConsoleColumns, notes: list[str]) -> pd.Series:
    """If a progress bar carries the last score through training, a check is a redraw that changes it."""
    bar_scores = scores[scores.index.isin(list(columns.bar_percentages))]
    is_changed = find_changes(bar_scores)
    is_unfinished = bar_scores.index.map(columns.bar_percentages) < 100
    if not ((is_unfinished | np.roll(is_unfinished, 1)) & ~is_changed).any():
        return scores
    rows = bar_scores.index
    if "epoch" in columns and rows[0] not in columns["epoch"]:  # The bar's label lags behind its score.
        del columns["epoch"]
    if "epoch" not in columns:
        notes.append("A progress bar repeats the score, so a check that equals the previous one is not seen.")
        return bar_scores[is_changed]
    # A tie is seen by another validation metric that changes, or by the progress bar of the validation.
    is_validated = np.diff(np.searchsorted(columns.validation_bar_rows, rows), prepend=0) > 0
    for name, cells in columns.items():
        if "val" in tokenize_name(name):
            is_validated |= find_changes(cells.reindex(rows).ffill())
    epochs = columns["epoch"].reindex(rows).fillna("")
    epoch_indices = pd.Series(find_changes(epochs).cumsum(), rows)
    if epoch_indices[is_changed].duplicated().any():  # Within an epoch, only a finished bar shows a tie.
        finished_rows = [row for row in columns.validation_bar_rows if columns.bar_percentages[row] == 100]
        validations = pd.Series(np.searchsorted(finished_rows, rows), rows)
        ties = validations[(validations > 0) & ~validations.isin(validations[is_changed])]
        return bar_scores[is_changed | rows.isin(ties.drop_duplicates().index)]
    tie_epochs = epoch_indices[is_validated & ~is_unfinished & ~epoch_indices.isin(epoch_indices[is_changed])]
    return bar_scores[is_changed | rows.isin(tie_epochs.drop_duplicates().index)]


def _drop_scores_before_first_epoch(
    scores: pd.Series, columns: ConsoleColumns, stated_epochs: pd.Series, notes: list[str]
) -> pd.Series:
    """Such a score is of the initial weights or of another run, unless the epoch follows its score."""
    has_epoch = (
        scores.index.isin(columns["epoch"].index) if "epoch" in columns else np.zeros(len(scores), bool)
    )
    if has_epoch.all() or has_epoch.sum() < max(2, len(scores) / 2):
        return scores
    row = scores.index[0]
    if max(stated_epochs.index, default=0) > scores.index[-1] and has_epoch[1]:
        notes.append(f"Each score is assigned to the epoch number below it, from row {row}.")
        _assign_epochs(columns, stated_epochs, "bfill")
        return scores
    notes.append(f"Ignoring {(~has_epoch).sum()} score(s) before the first epoch number, from row {row}.")
    return scores[has_epoch]


def _drop_repeated_scores(
    scores: pd.Series, columns: ConsoleColumns, name: str, notes: list[str]
) -> pd.Series:
    """Drop scores that are printed again at the same epoch and step, as in a summary.

    Raise `UsageError` if that is frequent, which indicates a score for each batch.
    """
    counters = parse_counters(columns, scores.index)
    percentages = scores.index.map(columns.bar_percentages).to_numpy(float)
    if counters.columns.empty:  # Each progress bar then stands for an epoch.
        is_finished = percentages == 100
        is_repeat = (percentages < 100) & (is_finished.sum() > 1)
    else:
        is_repeat = (counters.diff() == 0).all(axis="columns").to_numpy()
    conflict_count = (is_repeat & find_changes(scores) & np.isnan(percentages)).sum()
    if is_repeat.size and (
        is_repeat.mean() > _MAX_REPEAT_FRACTION
        or conflict_count > max(2, _MAX_CONFLICT_FRACTION * len(scores))
    ):
        other_metrics = format_column_names(
            [
                other
                for other in find_metric_columns(columns)
                if other != name and not is_training_metric(other)
            ]
        )
        suggestion = (
            f"Select another with --monitor: {other_metrics}"
            if other_metrics
            else "Print it once, under a unique name"
        )
        raise UsageError(f"{name!r} is printed several times in an epoch. {suggestion}.")
    if not counters.columns.empty:
        # A later score replaces a sanity check or an interrupted epoch. At the end, it is a summary.
        is_trailing = np.logical_and.accumulate(is_repeat[::-1])[::-1] & np.isnan(percentages)
        is_repeat = is_trailing | np.roll(is_repeat & ~is_trailing, -1)
    if len(rows := scores.index[is_repeat & ~scores.isin(scores[~is_repeat])]):
        notes.append(f"Ignoring {len(rows)} score(s) of an epoch that has another, from row {rows[0]}.")
    return scores[~is_repeat]
