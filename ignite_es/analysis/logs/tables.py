"""Parser for delimited text, in wide format or with one row per value."""

import csv
import io
from itertools import islice
from pathlib import Path

import pandas as pd

from ignite_es.analysis.logs.columns import (
    MAX_LINE_LENGTH,
    MISSING_VALUES,
    SAMPLE_LINE_COUNT,
    SPLITS,
    UNNAMED_COLUMN,
    Columns,
    find_metric_columns,
    is_number,
    is_table_row,
    name_columns,
    tokenize_name,
    validate_column_count,
)
from ignite_es.errors import UsageError

#: The header must be among this many lines.
_HEADER_LINE_COUNT = 100
#: Rows that are shorter than the header are padded, up to this many cells or two per character.
_MAX_PADDED_CELLS = 5_000_000
_METRIC_NAME_TOKENS = ({"variable"}, {"metric"}, {"metric", "name"}, {"key"}, {"name"}, {"tag"})
_MAX_METRIC_NAMES = 1000


def detect_separator(text: str) -> str:
    """Return the separator that yields the most numbers. `csv.Sniffer` fails on titles and decimal commas."""
    lines = [line[:MAX_LINE_LENGTH] for line in text.split("\n", SAMPLE_LINE_COUNT)[:SAMPLE_LINE_COUNT]]
    table_rows = islice(filter(is_table_row, lines[_HEADER_LINE_COUNT:]), _HEADER_LINE_COUNT)
    sample = [*lines[:_HEADER_LINE_COUNT], *table_rows]

    def count_numbers(separator: str) -> tuple[int, int]:
        """Count in numeric rows first, because a sentence contains numbers between spaces."""
        rows = [_split_line(line, separator) for line in sample]
        counts = list(map(_count_numbers, rows))
        numeric_rows = (count for count, row in zip(counts, rows, strict=True) if count >= _count_labels(row))
        return sum(numeric_rows), sum(counts)

    return max(",;\t| ", key=count_numbers)


def read_table(text: str, separator: str) -> Columns:
    """Return the table's columns, indexed by line number."""
    *lines, _ = (text + "\n").split("\n", _HEADER_LINE_COUNT)
    validate_column_count(max(line.count(separator) for line in lines))
    try:
        rows = [_split_line(line, separator) for line in lines]
        header_index = _find_header(rows)
        start_index = header_index or 0
        column_count = max(map(len, rows[start_index:]))
        _validate_shape(text, column_count)
        table_text = _drop_footer(text.split("\n", start_index)[-1], separator, len(rows[start_index]))
        frame = pd.read_csv(
            io.StringIO(table_text),
            sep=separator,
            names=range(column_count),
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
        )
    except (csv.Error, pd.errors.ParserError) as error:
        cause = str(error).rpartition("error: ")[2].strip()
        raise UsageError(f"Cannot parse the table ({cause}). All rows must have the same columns.") from None
    frame.index += start_index + 1
    body = frame if header_index is None else frame.iloc[1:]
    cells = {index: column[column.to_numpy() != ""] for index, column in body.items()}
    cells = {index: column for index, column in cells.items() if len(column)}
    if header_index is None:
        return {
            UNNAMED_COLUMN if len(cells) == 1 else f"column {index + 1}": column
            for index, column in cells.items()
        }
    header = rows[header_index]
    return _apply_header(
        cells, _match_words(header, max(cells) + 1) if separator == " " and cells else header
    )


def _match_words(header: list[str], cell_count: int) -> list[str]:
    """Spaces cannot mark an empty cell, so each word must name a cell. NumPy begins the header with `#`."""
    words = list(filter(None, header))
    words = words[1:] if words[0] == "#" and len(words) > cell_count else words
    if len(words) > cell_count:
        raise UsageError(
            f"The header has {len(words)} words, but the rows have {cell_count} cells. Separate the columns "
            "with commas or tabs. Console output needs a `name: number` pair at every validation."
        )
    return words


def _split_line(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _count_numbers(row: list[str]) -> int:
    return sum(map(is_number, row))


def _count_labels(row: list[str]) -> int:
    return sum(cell.lower() not in MISSING_VALUES for cell in row) - _count_numbers(row)


def _find_header(rows: list[list[str]]) -> int | None:
    """Return the index of the row above the data with the most labels. Title rows have fewer."""
    if not any(map(_count_numbers, rows)):
        raise UsageError(
            f"The file has no named metrics, and no rows of numbers in its first {_HEADER_LINE_COUNT} lines. "
            "Pass a table, a JSON or TensorBoard log, or console output in which each name has one plain "
            "number, as in `val_loss: 0.41` but not `train/val loss: 0.35/0.41`."
        )
    if rows[0] == ["", "0"]:  # The header that pandas writes for an unnamed column.
        rows[0] = ["", UNNAMED_COLUMN]
    first_data_index = next(
        (index for index, row in enumerate(rows) if _count_numbers(row) > _count_labels(row)), len(rows)
    )
    candidates = [row for row in rows[:first_data_index] if _count_labels(row) > _count_numbers(row)]
    return rows.index(max(reversed(candidates), key=_count_labels)) if candidates else None


def _validate_shape(text: str, column_count: int) -> None:
    if (row_count := text.count("\n")) * column_count > max(_MAX_PADDED_CELLS, 2 * len(text)):
        raise UsageError(
            f"The table has {row_count:,} rows and {column_count:,} columns, but most rows are much shorter "
            "than the header. Remove the unused columns."
        )


def _drop_footer(text: str, separator: str, column_count: int) -> str:
    """Drop the lines of text below the table, and a last row that a partial write has left too short."""
    complete_lines, _, last_line = text.rpartition("\n")
    if complete_lines and len(_split_line(last_line, separator)) < column_count:
        text = complete_lines
    head, *lines = text.rsplit("\n", _HEADER_LINE_COUNT)

    def get_first_cell(line: str) -> str:
        return line.partition(separator)[0].strip()

    has_numeric_index = 2 * sum(is_number(get_first_cell(line)) for line in lines) > len(lines)
    while lines and column_count > 1 and not is_number(first_cell := get_first_cell(lines[-1])):
        if separator in lines[-1] and not (has_numeric_index and first_cell[:1].isalpha()):
            break
        lines.pop()  # It is text, or a row such as "Average".
    return "\n".join([head, *lines])


def _apply_header(cells: dict[int, pd.Series], header: list[str]) -> Columns:
    if extra_columns := [column for index, column in cells.items() if index >= len(header)]:
        raise UsageError(
            f"Row {extra_columns[0].index[0]} has more cells than the header. Name every column, "
            "and use decimal points in a comma-separated table. Console output needs `name: number` pairs."
        )
    names = name_columns(header)
    columns = {names[index]: column for index, column in cells.items()}
    validation_names = [name for name in names if "val" in tokenize_name(name)]
    if cells and validation_names and columns.keys().isdisjoint(validation_names):
        # Without the empty column, the training loss would be taken for the only loss.
        columns[validation_names[0]] = pd.Series("", next(iter(cells.values())).index[:1], object)
    return columns


def pivot_long_table(columns: Columns) -> Columns:
    """Return one column per metric, with the row indices unchanged."""
    text_columns = {
        name: cells.map(str) for name, cells in columns.items() if not is_number(str(cells.iloc[0]))
    }
    value_column = next(
        (name for name in columns if tokenize_name(name) - {"metric"} in ({"value"}, {"score"})),
        None,
    )
    name_column = next(
        (name for name in text_columns if (tokenize_name(name) or {"metric"}) in _METRIC_NAME_TOKENS),
        None,
    )
    if value_column and name_column and text_columns[name_column].nunique() <= _MAX_METRIC_NAMES:
        other_columns = {
            name: cells for name, cells in columns.items() if name not in (value_column, name_column)
        }
        columns = other_columns | _group_by_label(columns[value_column], text_columns.pop(name_column), "")
    for name, cells in text_columns.items():
        if cells.nunique() in (2, 3) and all(
            tokenize_name(str(label)) <= SPLITS and tokenize_name(str(label)) for label in cells.unique()
        ):
            metrics = [metric for metric in find_metric_columns(columns) if metric not in text_columns]
            other_columns = {
                other_name: column
                for other_name, column in columns.items()
                if other_name not in (name, *metrics)
            }
            return other_columns | {
                split_metric: split_values
                for metric in metrics
                for split_metric, split_values in _group_by_label(
                    columns[metric], cells, f" {metric}"
                ).items()
            }
    return columns


def read_mlflow_metrics(files: list[Path], root: Path) -> Columns:
    """Read MLflow's file store: one file per metric, with a timestamp, a value and a step on each line."""
    validate_column_count(len(files))
    columns: Columns = {}
    steps: list[str] = []
    for file in files:
        *lines, _ = file.read_text(encoding="utf-8", errors="replace").split("\n")
        rows = [line.split() for line in lines if line.strip()]
        if not all(len(row) >= 3 for row in rows):
            raise UsageError(
                f"{file.name} is not an MLflow metric file: each line needs a timestamp, a value and a step."
            )
        if rows:
            row_indices = range(len(steps), len(steps) + len(rows))
            columns[file.relative_to(root).as_posix()] = pd.Series(
                [row[1] for row in rows], row_indices, object
            )
            steps += [row[2] for row in rows]
    return columns | {"step": pd.Series(steps, dtype=object)}


def _group_by_label(values: pd.Series, labels: pd.Series, suffix: str) -> Columns:
    return {
        f"{label}{suffix}": group for label, group in values.groupby(labels.reindex(values.index), sort=False)
    }
