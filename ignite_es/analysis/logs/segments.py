"""Selection of one run's checks in a log that also has restarts or other runs."""

from typing import Literal

import numpy as np
import pandas as pd

from ignite_es.analysis.logs.columns import Columns, tokenize_name
from ignite_es.analysis.logs.counters import compute_counter_deltas
from ignite_es.errors import UsageError

type SegmentSelector = int | Literal["joined"] | None

_MAX_LISTED_SEGMENTS = 8
#: A change in one of these always begins another run.
_RUN_LABELS = ({"fold"}, {"trial"})
#: These can also change within a run, as after a resume.
_PROCESS_LABELS = ({"run"}, {"seed"}, {"rank"}, {"model"})


def select_segment(
    counters: pd.DataFrame, part: SegmentSelector, header_rows: pd.Index
) -> tuple[np.ndarray, list[str]]:
    """Return the indices of the checks that `part` selects, and notes that describe the selection.

    `counters` has one row per check, and one column per counter from the coarsest to the finest.
    `header_rows` are the rows that repeat the header. After one, a counter that is unchanged or absent
    starts a new segment.
    """
    deltas = compute_counter_deltas(counters)
    follows_header = np.diff(np.searchsorted(header_rows, counters.index)) > 0
    if counters.columns.size or not follows_header.all():  # Some writers repeat the header for each row.
        deltas[(deltas == 0) & follows_header] = -1
    segments = np.split(np.arange(len(counters)), np.flatnonzero(deltas < 0) + 1)
    counter_name = " or ".join(counters.columns)
    cause = f"The {counter_name} decreases" if counter_name else "The header is repeated"
    if len(segments) > max(3, len(counters) / 2):
        raise UsageError(
            f"{cause} at most checks. Save the rows of one run, in training order. "
            "If training and validation share the metric's name, give each its own."
        )
    if len(segments) > 1 and "epoch" in counters and (np.diff(np.sort(counters["epoch"])) == 1).all():
        raise UsageError("Each epoch has one row, but they are out of order. Sort the rows by epoch.")
    if part == "joined":
        indices = _join_segments(counters, segments)
        selection = "them joined, each replacing the checks that it repeats"
    elif part is None or part in range(1, len(segments) + 1):
        segment_number = int(part or len(segments))
        indices, selection = segments[segment_number - 1], f"part {segment_number}"
    else:
        raise UsageError(f"--part must be 'joined' or a number from 1 to {len(segments)}, got {part!r}.")
    notes = []
    if len(segments) > 1:
        sizes = ", ".join(str(len(segment)) for segment in segments[:_MAX_LISTED_SEGMENTS])
        notes.append(
            f"{cause}, as after a resume or a restart, so the log has {len(segments)} "
            f"parts ({sizes}{', ...' * (len(segments) > _MAX_LISTED_SEGMENTS)} checks). Using {selection}."
            + (" Choose with --part N, or --part joined for a resumed run." if part is None else "")
        )
    if counter_name and (
        repeat_count := np.count_nonzero(compute_counter_deltas(counters.iloc[indices]) == 0)
    ):
        notes.append(
            f"The {counter_name} is unchanged at {repeat_count} of {len(indices)} checks. Each counts as a "
            "separate check: remove any rows that repeat a check or come from another run."
        )
    return indices, notes


def require_single_run(columns: Columns, counters: pd.DataFrame) -> None:
    """Reject rows of several runs that no decreasing counter separates."""
    is_ambiguous = counters.columns.empty or counters.duplicated().any()
    labels = _RUN_LABELS + _PROCESS_LABELS if is_ambiguous else _RUN_LABELS
    for name, cells in columns.items():
        if (
            tokenize_name(name) - {"id", "name"} in labels
            and cells.sort_index().reindex(counters.index, method="ffill").nunique() > 1
        ):
            raise UsageError(f"The rows are from several runs. Save those of one {name!r} in each file.")


def _join_segments(counters: pd.DataFrame, segments: list[np.ndarray]) -> np.ndarray:
    if counters.columns.empty:
        return np.concatenate(segments)
    counter_values = counters.to_numpy().tolist()
    indices: list[int] = []
    for segment_number, segment in enumerate(segments, 1):
        while indices and counter_values[indices[-1]] >= counter_values[segment[0]]:
            indices.pop()
        if segment_number > 1 and not indices:
            raise UsageError(
                f"Part {segment_number} restarts from the beginning, so it is not a resume. "
                "Select one with --part N."
            )
        indices += segment.tolist()
    return np.array(indices)
