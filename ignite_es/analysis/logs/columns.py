"""A log's columns: their classification by name, and the conversion of their cells to numbers."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from ignite_es.errors import UsageError
from ignite_es.rules.monitor import VALIDATION_WORDS, infer_mode

_SYNONYMS = {
    **dict.fromkeys(VALIDATION_WORDS, "val"),
    **dict.fromkeys(("steps", "iter", "iteration", "iterations"), "step"),
    "training": "train",
    "epochs": "epoch",
    "losses": "loss",
    "acc": "accuracy",
}
_IGNORED_TOKENS = {"metrics", "history", "log", "avg", "average", "mean", "global", "trainer", "current"}
#: A name with one of these is a message about the best score, which lacks or repeats the other checks.
MESSAGE_TOKENS = frozenset({"best", "improved", "lowest", "from"})
_TIME_COLUMN_NAMES = (
    "wall time",
    "walltime",
    "timestamp",
    "time",
    "seconds",
    "elapsed",
    "elapsed time",
    "runtime",
)
#: Ordered from the coarsest to the finest.
COUNTER_KINDS = ("epoch", "step", "check", "index")
SPLITS = frozenset({"train", "val", "test"})
MAX_COLUMNS = 10_000
#: The format is detected from this many lines. Console output is read up to this many characters in a line.
SAMPLE_LINE_COUNT, MAX_LINE_LENGTH = 5000, 4000
_MAX_LISTED_COLUMNS = 12
#: Each column is indexed by row and omits the rows where it has no value, so a NaN is a logged NaN.
type Columns = dict[str, pd.Series]

#: The name assigned to a column without a header.
UNNAMED_COLUMN = "value"
MISSING_VALUES = frozenset({"", "-", "na", "n/a", "#n/a", "#na#", "none", "null"})

_WRAPPED_NUMBER = re.compile(r"tensor\((?P<a>[^,)]+).*\)|\[(?P<b>[^,]+)\]|(?P<c>.+?)\s*%")
_THOUSANDS_GROUPED_NUMBER = re.compile(r"-?[1-9]\d{0,2},\d{3}")


def validate_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise UsageError(
            f"The log has more than {MAX_COLUMNS:,} columns or metrics. Save it with one row per check, "
            "and only the columns that you need."
        )


def build_columns(cells: Mapping[str, Mapping[int, Any]], dtype: type = object) -> Columns:
    """Convert the values by name and row to columns."""
    validate_column_count(len(cells))
    return {name: pd.Series(list(values.values()), list(values), dtype) for name, values in cells.items()}


def name_columns(header: list[str]) -> list[str]:
    """Return a unique name for each cell of `header`."""
    names = [
        name.lstrip("# ") or (f"column {index + 1}" if index else "index")
        for index, name in enumerate(header)
    ]
    counts = Counter(names)
    return [f"{name} (column {index + 1})" if counts[name] > 1 else name for index, name in enumerate(names)]


@lru_cache(maxsize=4096)
def is_metric_name(name: str) -> bool:
    return infer_mode(name) is not None or "loss" in name.lower()


def is_training_metric(name: str) -> bool:
    return "train" in tokenize_name(name) or tokenize_name(name) == {"loss"}


def is_counter_name(name: str) -> bool:
    return any(find_counter_columns([name], kind) for kind in COUNTER_KINDS)


@lru_cache(maxsize=2 * MAX_COLUMNS)
def tokenize_name(name: str) -> frozenset[str]:
    """Return the normalized tokens of `name`.

    They are equal for `val_loss`, `Validation Loss`, `valLoss`, `loss/valid` and `validation/epoch_loss`.
    """
    spaced_name = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower()
    tokens = {_SYNONYMS.get(token, token) for token in re.findall(r"[^\W_]+", spaced_name)} - _IGNORED_TOKENS
    return frozenset(tokens - {"epoch"} if tokens - {"epoch", "train", "val"} else tokens)


def find_counter_columns(names: Collection[str], kind: str) -> list[str]:
    return [name for name in names if tokenize_name(name) - {"train", "val"} == {kind}]


def find_time_column(names: Collection[str]) -> str | None:
    return next(
        (name for text in _TIME_COLUMN_NAMES for name in _find_by_tokens(names, set(text.split()))), None
    )


def find_metric_columns(names: Collection[str]) -> list[str]:
    """Return the names that are neither counters nor the time column."""
    time_column = find_time_column(names)
    return [name for name in names if name != time_column and not is_counter_name(name)]


def find_validation_counterparts(names: Collection[str], name: str) -> list[str]:
    return [] if "train" in tokenize_name(name) else _find_by_tokens(names, tokenize_name(name) | {"val"})


def _find_loss_columns(names: Collection[str]) -> list[str]:
    """Return the plain validation loss, else its components, else other minimized validation metrics."""
    validation_names = [
        name for name in names if "val" in tokenize_name(name) and "step" not in tokenize_name(name)
    ]
    return (
        _find_by_tokens(names, {"val", "loss"})
        or _find_by_tokens(names, {"val", "total"})
        or [name for name in validation_names if any(token.endswith("loss") for token in tokenize_name(name))]
        or [name for name in validation_names if infer_mode(name) == "min"]
    )


def find_default_column(names: Collection[str]) -> str:
    """Return the validation loss, or the only metric in the log."""
    metric_names = find_metric_columns(names)
    if not metric_names:
        raise UsageError(
            "The log has no metric columns that can be read. It needs a row, a list item or a `name: number` "
            "pair for each validation."
        )
    curve_names = [
        name for name in metric_names if not tokenize_name(name) & (MESSAGE_TOKENS | {"min", "max"})
    ]
    losses = _find_loss_columns(curve_names)
    if len(losses) > 1:
        raise UsageError(
            "The log has several validation losses. "
            f"Select one with --monitor: {format_column_names(losses)}."
        )
    if losses or (
        len(metric_names) == len(curve_names) == 1 and "train" not in tokenize_name(metric_names[0])
    ):
        return (losses or metric_names)[0]
    if all(re.fullmatch(r"(column )?\d+", name) for name in metric_names):
        raise UsageError(
            "The log has no clear validation loss, because its columns have no names. If the metrics are in "
            "rows, transpose the table, and if it is a printed dict, save it as JSON. Otherwise select a "
            f"column with --monitor: {format_column_names(metric_names)}."
        )
    if all("train" in tokenize_name(name) for name in metric_names):
        raise UsageError(
            f"The log has no clear validation loss: only {format_column_names(metric_names)} could be read. "
            "Log it under a name of its own, as in 'val_loss: 0.41', or select one of these with --monitor."
        )
    raise UsageError(
        "The log has no clear validation loss. "
        f"Select a column with --monitor: {format_column_names(metric_names)}."
    )


def find_column(names: Collection[str], requested_name: str) -> str:
    """Return the exact match, else its validation counterpart, else a column with another spelling."""
    if requested_name in names:
        return requested_name
    matches = find_validation_counterparts(names, requested_name) or _find_by_tokens(
        names, tokenize_name(requested_name)
    )
    matches = matches or [name for name in names if name.endswith(f"/{requested_name}")]
    if not matches and tokenize_name(requested_name) == {"train", "loss"}:
        matches = _find_by_tokens(names, {"loss"}) or _find_by_tokens(names, {"train", "loss", "step"})
    if len(matches) == 1:
        return matches[0]
    problem = "several columns like" if matches else "no column"
    raise UsageError(
        f"The log has {problem} {requested_name!r}. Specify one of: "
        f"{format_column_names(matches or find_metric_columns(names)) or 'none, as no metric was found'}."
    )


def _find_by_tokens(names: Collection[str], tokens: Collection[str]) -> list[str]:
    return [name for name in names if tokenize_name(name) == tokens]


def format_column_names(names: list[str]) -> str:
    listed_names = sorted(names, key=_get_sort_key)[:_MAX_LISTED_COLUMNS]
    omitted_count = len(names) - len(listed_names)
    return ", ".join(f"{name!r:.80}" for name in listed_names) + (
        f" and {omitted_count} more" if omitted_count else ""
    )


def _get_sort_key(name: str) -> tuple[bool, ...]:
    """Sort the most likely monitored metrics first."""
    tokens = tokenize_name(name)
    return (
        "val" not in tokens,
        "test" not in tokens,
        infer_mode(name) is None,
        "train" in tokens,
        "loss" not in tokens,
    )


def find_changes(values: pd.Series) -> np.ndarray:
    """The first value counts as a change, and NaN equals NaN."""
    return np.diff(pd.factorize(values, use_na_sentinel=False)[0], prepend=-1) != 0


def is_number(cell: str) -> bool:
    try:
        _parse_number(cell.strip())
    except ValueError:
        return False
    return True


def is_table_row(line: str) -> bool:
    """Return `True` if most cells of `line` are numbers, with any separator."""
    cells = re.findall(r"[^,;\t| ]+", line[:MAX_LINE_LENGTH])
    return 2 * sum(map(is_number, cells)) > len(cells) and not any(cell.endswith(":") for cell in cells)


def is_truncated_number(text: str, previous_cells: pd.Series) -> bool:
    """Return `True` if `text` ends mid-number or has fewer decimals than all of `previous_cells`.

    Decimals count only if the precision is regular, since a dropped zero or manual entry also shortens them.
    """
    decimal_count, *previous_counts = (
        len(str(cell).strip().partition(".")[2]) for cell in (text, *previous_cells)
    )
    has_regular_precision = min(previous_counts) >= 3 or (
        len(previous_counts) >= 3 and len(set(previous_counts)) == 1
    )
    return text[-1] in ".e-+" or (decimal_count < min(previous_counts) and has_regular_precision)


def parse_numbers(name: str, cells: pd.Series) -> pd.Series:
    """Return the column as floats. Only the columns in use are parsed, so the others may hold anything."""
    try:
        return cells.astype(float)
    except (ValueError, TypeError, OverflowError):
        texts = {row: str(cell).strip() for row, cell in zip(cells.index, cells.tolist(), strict=True)}
    numbers = {}
    for row, text in texts.items():
        if text.lower() in MISSING_VALUES or text == name:  # A resumed run may write the header again.
            continue
        try:
            numbers[row] = _parse_number(text)
        except ValueError:
            raise UsageError(
                f"Column {name!r} has {text!r:.40} in row {row}, which is not a number. {_suggest_fix(text)}"
            ) from None
    _validate_notation(name, {row: texts[row] for row in numbers})
    return pd.Series(list(numbers.values()), index=list(numbers), dtype=float)


def _suggest_fix(text: str) -> str:
    if len(re.findall(r"\d\.\d", text)) > 1:
        return "Log one number under this name, and another name for each batch's or running value."
    has_separators = re.fullmatch(r"-?[\d,.]+", text) and "," in text
    return "Remove its thousands separators." if has_separators else "Fix or remove that row."


def _parse_number(text: str) -> float:
    if text.endswith((")", "]", "%")) and (match := _WRAPPED_NUMBER.fullmatch(text)):
        text = match["a"] or match["b"] or match["c"]
    return float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def _validate_notation(name: str, texts: dict[int, str]) -> None:
    texts_with_comma = {row: text for row, text in texts.items() if "," in text and not text.endswith(")")}
    if texts_with_comma and (
        all(map(_THOUSANDS_GROUPED_NUMBER.fullmatch, texts_with_comma.values()))
        or "." in "".join(texts.values())
    ):
        row, text = next(iter(texts_with_comma.items()))
        raise UsageError(
            f"Column {name!r} has {text!r} in row {row}, where the comma may mark decimals or thousands. "
            "Save the log with decimal points and no thousands separators."
        )
    is_percentage = [text.endswith("%") for text in texts.values()]
    if any(is_percentage) and not all(is_percentage):
        raise UsageError(f"Column {name!r} mixes percentages with plain numbers. Use one notation.")
