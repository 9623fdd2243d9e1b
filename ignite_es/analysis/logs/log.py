"""Conversion of a training log, from `fit` or another tool, to one score per check."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ignite_es.analysis.logs.columns import (
    UNNAMED_COLUMN,
    Columns,
    find_column,
    find_default_column,
    find_metric_columns,
    find_time_column,
    find_validation_counterparts,
    is_truncated_number,
    parse_numbers,
)
from ignite_es.analysis.logs.console import ConsoleColumns
from ignite_es.analysis.logs.console_checks import select_console_checks
from ignite_es.analysis.logs.counters import find_counter_column, get_epochs, parse_counter, parse_counters
from ignite_es.analysis.logs.plausibility import (
    require_all_checks,
    require_measured_scores,
    require_validation_score,
)
from ignite_es.analysis.logs.readers import read_columns, read_history_columns
from ignite_es.analysis.logs.segments import SegmentSelector, require_single_run, select_segment
from ignite_es.analysis.logs.summaries import count_summary_rows
from ignite_es.errors import UsageError, to_local_path, validate_choice
from ignite_es.rules.monitor import TRAIN_LOSS, Mode, infer_mode
from ignite_es.training.run.formats import HISTORY_FILENAME, SETTINGS_FILENAME

_MIN_UNIX_TIMESTAMP = 1e9  # Seconds: longer than any run, and earlier than any date since 2001.


@dataclass(eq=False)
class Log:
    """The checks of one run. Each array has one value per check."""

    path: Path
    monitor: str  # The column that the scores come from.
    mode: Mode
    scores: np.ndarray
    epochs: np.ndarray | None  # 1-based.
    warmup: int  # The run's setting if `fit` wrote the log, else 0.
    notes: list[str]
    columns: Columns = field(repr=False)
    rows: pd.Index = field(repr=False)
    planned_checks: int | None = None  # Known if `fit` or the Hugging Face Trainer wrote the log.

    @property
    def costs(self) -> np.ndarray:
        """The scores, signed so that lower is better. A non-finite score is infinite."""
        return np.where(np.isfinite(self.scores), self.scores if self.mode == "min" else -self.scores, np.inf)

    def get_metric(self, name: str, forward_fill: bool = False) -> pd.Series:
        """Return the values of column `name` by 0-based check index, omitting checks without a value.

        A value belongs to a check if it has the same row or, failing that, the same step or epoch. With
        `forward_fill`, a check with neither takes the latest preceding value.
        """
        column = find_column(self.columns, name)
        values = parse_numbers(column, self.columns[column])
        source_rows = pd.Series(self.rows.where(self.rows.isin(values.index)), self.rows, float)
        counter = find_counter_column(self.columns, "step", self.rows) or find_counter_column(
            self.columns, "epoch", self.rows
        )
        if counter and source_rows.hasnans:
            source_rows = source_rows.fillna(self._find_nearest_rows(values.index, counter))
        if forward_fill and source_rows.hasnans:
            source_rows = source_rows.fillna(self._find_nearest_rows(values.index, None))
        source_rows = source_rows.reset_index(drop=True).dropna()
        return pd.Series(values.loc[source_rows.astype(int)].to_numpy(), source_rows.index)

    def get_steps(self) -> list[float] | None:
        """Return the optimizer steps at each check, or `None` unless the log has increasing ones."""
        if (name := find_counter_column(self.columns, "step", self.rows)) is None:
            return None
        steps = parse_counter(name, self.columns[name]).reindex(self.rows).to_numpy(float)[: len(self.scores)]
        increments = np.diff(steps)  # The last two may be final validations, which repeat a step.
        is_increasing = (increments[:-2] > 0).all() and (increments >= 0).all() and increments[:1].all()
        is_usable = len(steps) == len(self.scores) and steps[0] >= 0 and is_increasing
        return np.maximum(steps, 1).tolist() if is_usable else None

    def get_train_losses(self) -> np.ndarray:
        """Return the latest training loss at each check, or NaN before the first one is logged."""
        # A column with one value is a summary of the run, not a curve.
        curves = [name for name, cells in self.columns.items() if len(cells) > 1]
        losses = self.get_metric(find_column(curves, TRAIN_LOSS), forward_fill=True)
        return losses.reindex(range(len(self.rows))).to_numpy()

    def get_elapsed_seconds(self) -> np.ndarray | None:
        """Return the training time up to each check, or `None` without a monotonic time column."""
        if (time_column := find_time_column(self.columns)) is None:
            return None
        times = parse_numbers(time_column, self.columns[time_column]).reindex(self.rows).to_numpy()
        intervals = np.diff(times)
        if not (len(intervals) and (intervals >= 0).all() and intervals.any()):
            return None
        # Timestamps do not record the start of training, so assume the median duration for the first check.
        return times - times[0] + np.median(intervals) if times[0] > _MIN_UNIX_TIMESTAMP else times

    def _find_nearest_rows(self, rows: pd.Index, counter: str | None) -> pd.Series:
        """Map each check to the nearest of `rows` at the same `counter`; with `None`, the preceding one."""
        merge_keys = {"count": parse_numbers(counter, self.columns[counter])} if counter else {}
        if "wall_time" in self.columns:  # Rows from several event files are not in chronological order.
            merge_keys["when"] = parse_numbers("wall_time", self.columns["wall_time"])

        def build_key_frame(rows: pd.Index) -> pd.DataFrame:
            frame = pd.DataFrame({"row": rows, "when": rows, **merge_keys}, index=rows)
            return frame.dropna().sort_values("when", kind="stable")

        by, direction = ("count", "nearest") if counter else (None, "backward")
        matches = pd.merge_asof(
            build_key_frame(self.rows), build_key_frame(rows), on="when", by=by, direction=direction
        )
        return matches.set_index("row_x")["row_y"]


def read_log(
    path: str | os.PathLike[str],
    monitor: str | None = None,
    mode: Mode | None = None,
    part: SegmentSelector = None,
) -> Log:
    """Read a run directory, a TensorBoard or MLflow directory, a table, JSON, or console output.

    Args:
        monitor: The column or tag. Defaults to the metric that `fit` monitored, or the validation loss.
        mode: `"min"` or `"max"`. Required if it cannot be inferred from the name.
        part: The segment to read if the log's counter decreases: a 1-based number, or `"joined"` for a
            resumed run. Defaults to the last segment.
    """
    validate_choice("mode", mode, ("min", "max", None))
    local_path = to_local_path("The log's path", path)
    with prefix_errors_with_path(path):
        return _read_log(local_path, monitor, mode, part)


@contextmanager
def prefix_errors_with_path(path: str | os.PathLike[str]) -> Iterator[None]:
    """Prefix the message of any `UsageError` with `path`."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _read_log(path: Path, monitor: str | None, mode: Mode | None, part: SegmentSelector) -> Log:
    history_path = path / HISTORY_FILENAME if path.is_dir() else path
    is_fit_run = (
        history_path.name == HISTORY_FILENAME
        and history_path.exists()
        and history_path.with_name(SETTINGS_FILENAME).exists()
    )
    settings = _read_settings(history_path.with_name(SETTINGS_FILENAME)) if is_fit_run else {}
    columns, trailing_number = (
        (read_history_columns(history_path), None) if is_fit_run else read_columns(path)
    )
    monitored_column = _find_monitored_column(columns, settings)
    name = find_column(columns, monitor) if monitor else monitored_column or find_default_column(columns)
    cells, notes = _drop_truncated_value(columns[name], columns, trailing_number)
    scores = parse_numbers(name, cells)
    if isinstance(columns, ConsoleColumns):
        if not monitor:
            require_validation_score(columns, name)
        scores, console_notes = select_console_checks(scores, columns, name)
        notes += console_notes
        require_all_checks(scores, columns, name)
    if scores.empty:
        raise UsageError(f"Column {name!r} has no numbers. Select another with --monitor.")
    counters = parse_counters(columns, scores.index)
    if part is None and (summary_count := count_summary_rows(scores, columns, counters, name)):
        row = scores.index[-summary_count]
        notes.append(
            f"Ignoring the last {summary_count} score(s), from row {row}: no training precedes them."
        )
        scores, counters = scores.iloc[:-summary_count], counters.iloc[:-summary_count]
    indices, segment_notes = select_segment(
        counters, part, header_rows=cells.index[cells.astype(object) == name]
    )
    rows, notes = scores.index[indices], notes + segment_notes
    require_single_run(columns, counters.iloc[indices])
    if not is_fit_run:
        require_measured_scores(scores.iloc[indices], name)
    mode = mode or (settings.get("mode") if name == monitored_column else None) or infer_mode(name)
    if mode is None and name.lower() == UNNAMED_COLUMN:
        mode = infer_mode(path.stem) or "min"
        notes.append(f"The scores have no name, and are read with --mode {mode}.")
    if mode is None:
        raise UsageError(f"Cannot infer the mode of {name!r}. Pass --mode min or --mode max.")
    epochs = get_epochs(columns, counters.iloc[indices])
    log = Log(path, name, mode, scores.to_numpy()[indices], epochs, 0, notes, columns, rows)
    log.warmup = settings.get("warmup") or 0
    log.planned_checks = _count_planned_checks(
        log, _read_settings(path) if path.name == "trainer_state.json" else settings
    )
    notes.extend(_generate_notes(log, len(scores)))
    return log


def _count_planned_checks(log: Log, settings: dict[str, Any]) -> int | None:
    """An older run of `fit`, or one on a stream, has only `max_epochs`."""
    if settings.get("max_steps") and (steps := log.get_steps()):
        interval = float(np.median(np.diff([0, *steps])))
        return math.ceil(settings["max_steps"] / interval) if interval else None
    if settings.get("max_epochs") and log.epochs is not None and len(log.epochs) > 1:
        # The last epoch may be incomplete.
        check_count = int((log.epochs < log.epochs[-1]).sum()) or len(log.epochs)
        return math.ceil(settings["max_epochs"] * check_count / log.epochs[check_count - 1])
    return None


def _drop_truncated_value(
    cells: pd.Series, columns: Columns, trailing_number: str | None
) -> tuple[pd.Series, list[str]]:
    """Drop the last cell if it looks like a partial write of an active run. Also return a note on it."""
    is_last_row = (
        trailing_number
        and len(cells) > 1
        and cells.index[-1] == max(column.index[-1] for column in columns.values())
    )
    if not (
        is_last_row
        and str(cells.iloc[-1]).strip() == trailing_number
        and is_truncated_number(trailing_number, cells.iloc[-20:-1])
    ):
        return cells, []
    note = f"Ignoring the last value, {trailing_number!r}: it has no line break and looks cut short."
    return cells.iloc[:-1], [note]


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise UsageError(f"{path.name} is damaged. Copy history.csv elsewhere and replay the copy.") from None


def _find_monitored_column(columns: Columns, settings: dict[str, Any]) -> str | None:
    """Return the column that the run's stopper monitored. A callable monitor has only the `score` column."""
    candidates = (f"val_{settings.get('monitor') or 'loss'}", "score") if "monitor" in settings else ()
    return next((name for name in candidates if name in columns), None)


def _generate_notes(log: Log, score_count: int) -> Iterator[str]:
    counterparts = find_validation_counterparts(log.columns, log.monitor)
    if counterparts and log.monitor not in counterparts:
        yield f"{log.monitor!r} looks like a training metric. For validation: --monitor {counterparts[0]}."
    lengths = [len(log.columns[name]) for name in find_metric_columns(log.columns)]
    unscored_count = max(lengths, default=0) - len(log.columns[log.monitor])
    if 0 < unscored_count < score_count / 4:  # A larger count means that the log has training rows too.
        yield f"{unscored_count} of the rows have no {log.monitor!r}, and are not counted as checks."
    if "cuts" in log.columns and len(
        reduced_indices := (reduction_counts := log.get_metric("cuts")).index[reduction_counts > 0]
    ):
        yield (
            f"The stopper reduced this run's learning rate at check {reduced_indices[0] + 1}. Later scores "
            "differ from a run with only a stopping rule: for those checks, replay a run without --plateau."
        )
