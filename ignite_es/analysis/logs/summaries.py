"""Detection of the scores that follow training: a test, a last validation, or a line on the best check."""

import numpy as np
import pandas as pd

from ignite_es.analysis.logs.columns import Columns, find_metric_columns, is_training_metric
from ignite_es.analysis.logs.console import ConsoleColumns
from ignite_es.analysis.logs.counters import compute_counter_deltas, find_counter_column, parse_counter


def count_summary_rows(scores: pd.Series, columns: Columns, counters: pd.DataFrame, name: str) -> int:
    """Return the number of last `scores`, which are those of column `name`, that are no checks."""
    if len(scores) < 3:
        return 0
    if counters.columns.empty:
        if not isinstance(columns, ConsoleColumns):
            return 0
        training_rows = _find_training_rows(columns, name)
        return _count_trailing(np.diff(training_rows.searchsorted(scores.index, "right")) == 0)
    counter_names = (find_counter_column(columns, kind, scores.index) for kind in counters.columns)
    has_counter = np.any([scores.index.isin(columns[key].index) for key in counter_names if key], axis=0)
    if has_counter[:-1].all() and not has_counter[-1]:
        return 1
    if compute_counter_deltas(counters)[-1] < 0:
        return int(counters.assign(score=scores).duplicated().iloc[-1] or isinstance(columns, ConsoleColumns))
    if len(counters.columns) > 1:  # A row number increases without training.
        counters = counters.drop(columns="index", errors="ignore")
    repeat_count = _count_trailing(compute_counter_deltas(counters) == 0)
    end = len(scores) - repeat_count
    return repeat_count + _is_untrained_epoch(scores.iloc[:end], columns, counters.iloc[:end], name)


def _find_training_rows(columns: Columns, scored_name: str) -> pd.Index:
    names = [
        name for name in find_metric_columns(columns) if name != scored_name and is_training_metric(name)
    ]
    return pd.Index(np.unique(np.concatenate([[], *(columns[name].index for name in names)])).astype(int))


def _count_trailing(flags: np.ndarray) -> int:
    """Return the number of true flags if they are a minority at the end, and otherwise 0."""
    count = int(flags.sum())
    return count if 0 < count < len(flags) / 2 and flags[-count:].all() else 0


def _is_untrained_epoch(
    scores: pd.Series, columns: Columns, counters: pd.DataFrame, scored_name: str
) -> bool:
    """Counters that start at 0 point to the next epoch and step once training has ended."""
    if len(scores) < 3 or "epoch" not in counters or counters["epoch"].diff().iloc[-1] != 1:
        return False
    name = find_counter_column(columns, "epoch", scores.index) or ""
    trained_epochs = parse_counter(name, columns[name]).reindex(_find_training_rows(columns, scored_name))
    is_trained = counters["epoch"].isin(trained_epochs)
    if is_trained.iloc[-1] or trained_epochs.hasnans:
        return False
    step_name = find_counter_column(columns, "step", scores.index)
    if step_name and "step" in counters and np.diff(counters["step"])[-2] > 1:
        steps, last_step = parse_counter(step_name, columns[step_name]), counters["step"].iloc[-1]
        return bool(steps[steps < last_step].max() == last_step - 1)
    # A killed run may lack its last training metrics too, but does not repeat an earlier score.
    return bool(is_trained.iloc[:-1].all() and scores.duplicated().iloc[-1])
