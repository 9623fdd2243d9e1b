"""The epoch and step counters of a log."""

import numpy as np
import pandas as pd

from ignite_es.analysis.logs.columns import COUNTER_KINDS, Columns, find_counter_columns, parse_numbers


def find_counter_column(columns: Columns, kind: str, rows: pd.Index) -> str | None:
    return next(
        (name for name in find_counter_columns(columns, kind) if rows.isin(columns[name].index).any()),
        None,
    )


def parse_counters(columns: Columns, rows: pd.Index) -> pd.DataFrame:
    column_by_kind = {
        kind: name for kind in COUNTER_KINDS if (name := find_counter_column(columns, kind, rows))
    }
    counters = {
        kind: parse_counter(name, columns[name]).reindex(rows) for kind, name in column_by_kind.items()
    }
    # With an iterable dataset, a resume may decrease the epoch within one run. W&B's `_step` is no evidence
    # of a single run: it keeps increasing across runs.
    is_step_increasing = (
        column_by_kind.get("step", "_step") != "_step" and (counters["step"].diff().iloc[1:] > 0).all()
    )
    if is_step_increasing and "epoch" in counters and (counters["epoch"].diff() < 0).any():
        del counters["epoch"]
    return pd.DataFrame(counters, index=rows).dropna(axis="columns", how="all").ffill().bfill()


def parse_counter(name: str, cells: pd.Series) -> pd.Series:
    if "/" in str(cells.iloc[0]):  # As in "3/50".
        cells = cells.map(lambda cell: str(cell).partition("/")[0])
    counts = parse_numbers(name, cells)
    return counts[np.isfinite(counts)]


def get_epochs(columns: Columns, counters: pd.DataFrame) -> np.ndarray | None:
    if "epoch" not in counters or not (name := find_counter_column(columns, "epoch", counters.index)):
        return None
    all_epochs = parse_counter(name, columns[name])
    # Fractional epochs measure completed work, so only integer epochs can be 0-based.
    is_zero_based = all_epochs.min() == 0 and (all_epochs % 1 == 0).all()
    if is_zero_based and "step" in counters and len(counters) > 1:
        first, second = counters.iloc[0], counters.iloc[1]
        # Epoch 0 can also be a validation before training. With one step per epoch, both start at 0.
        is_zero_based = not (first["epoch"] == first["step"] == 0 and second["step"] > second["epoch"] > 0)
    return counters["epoch"].to_numpy() + is_zero_based


def compute_counter_deltas(counters: pd.DataFrame) -> np.ndarray:
    """Return the counter change between consecutive checks.

    The coarsest counter that changes is used, because steps may restart in each epoch.
    """
    deltas = np.zeros(len(counters) - 1)
    for _, counter in counters.items():
        deltas = np.where(deltas == 0, np.nan_to_num(np.diff(counter)), deltas)
    return deltas
