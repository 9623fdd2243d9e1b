"""Parser for tables inside other text: Markdown tables, and columns aligned with spaces or tabs."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from ignite_es.analysis.logs.columns import (
    MISSING_VALUES,
    Columns,
    build_columns,
    is_counter_name,
    is_metric_name,
    is_number,
    name_columns,
    validate_column_count,
)
from ignite_es.errors import UsageError

#: A horizontal border, or a Markdown fence.
DECORATION = re.compile(
    r"^[ \t]*(?:[-=+|:_*~\u2500-\u257f][-=+|:_*~\u2500-\u257f \t]{2,}|```.*)$", re.MULTILINE
)
VERTICAL_BORDERS = str.maketrans("│┃║", "|||")
_WORD = re.compile(r"\S+")
#: Words that are joined by single spaces.
_PHRASE = re.compile(r"\S+(?: \S+)*")
_NAMED_VALUE = re.compile(r"[:=] ?-?\d+\.\d")
_MAX_HEADER_CANDIDATES = 10
#: The cells in the Hugging Face Trainer's tables that have no value.
_EMPTY_CELLS = {"", "no log"}


@dataclass
class _Line:
    row: int
    text: str

    @cached_property
    def separator(self) -> str | None:
        return next((character for character in "|\t" if character in self.text.strip(" ")), None)

    @cached_property
    def cells(self) -> list[str]:
        if self.separator is None:
            return _PHRASE.findall(self.text)
        # Markdown has optional outer borders, and marks the best value in bold.
        text = self.text.strip().removeprefix("|").removesuffix("|") if self.separator == "|" else self.text
        return [cell.strip().strip('*`"') for cell in text.split(self.separator)]

    @cached_property
    def words(self) -> list[str]:
        if self.separator == "|":
            return self.cells
        return [cell for cell in self.cells if cell] if self.separator else self.text.replace('"', "").split()

    @cached_property
    def number_count(self) -> int:
        return sum(map(is_number, self.words))

    @property
    def is_numeric(self) -> bool:
        """Words such as `3/50`, `00:05` and `-` are neither numbers nor labels."""
        if self.number_count == len(self.words) or not self.number_count:
            return len(self.words) > 1 and bool(self.number_count or self.is_ellipsis)
        labels = [word for word in self.words if word[:1].isalpha() and word.lower() not in MISSING_VALUES]
        return self.number_count > max(1, len(labels) - sum(map(is_number, labels)))

    @property
    def is_ellipsis(self) -> bool:
        """Pandas prints such a line in place of the rows that it omits."""
        return all(word in ("..", "...") for word in self.words)


def read_printed_tables(text: str) -> Columns:
    """Return the columns of all tables, indexed by line number. Tables with the same names share columns.

    A header is stored as a cell, like a repeated header in a CSV file.
    """
    cells: dict[str, dict[int, str]] = defaultdict(dict)
    tables: list[list[str]] = []
    for (header_row, header_names), rows in groupby(_iter_rows(text), key=lambda row: row[0]):
        names = name_columns(header_names)
        if tables[-1:] != [names] and any(map(is_metric_name, names)):
            if names in tables:
                raise UsageError(
                    f"Tables with different columns alternate (row {header_row}), so their rows cannot be "
                    "matched to checks. Replay the run's CSV or TensorBoard log."
                )
            tables.append(names)
        for name in filter(cells.__contains__, names):
            cells[name][header_row] = name
        for _, row, values in rows:
            for name, value in zip(names, values, strict=True):
                if value.lower() not in _EMPTY_CELLS:
                    cells[name][row] = value
        validate_column_count(len(cells))
    return build_columns(cells)


def _iter_rows(text: str) -> Iterator[tuple[tuple[int, list[str]], int, list[str]]]:
    """Yield the header's line number and names, and the line number and values, of each row."""
    header: _Line | None = None
    names: list[str] = []
    candidates: list[_Line] = []
    for row, line_text in enumerate(text.split("\n"), 1):
        line = _Line(row, line_text)
        if len(line.words) < 2:
            continue
        validate_column_count(len(line.words))
        if not (line.number_count or line.is_ellipsis):
            if not _NAMED_VALUE.search(line_text):
                candidates = [*candidates[1 - _MAX_HEADER_CANDIDATES :], line]
            continue
        matches = [
            (candidate, *match)
            for candidate in ([header, *candidates] if header else candidates)
            if (match := _match_cells(candidate, line))
        ]
        if matches:
            header, names, values = max(reversed(matches), key=lambda match: _rank_header(*match[:2]))
            candidates = []
            yield (header.row, names), row, values
        elif header and line.is_numeric:
            # The text is not a number, so selecting a column of this table raises an error.
            yield (header.row, names), row, [line_text.strip()] * len(names)


def _rank_header(header: _Line, names: list[str]) -> tuple[bool, int]:
    """A sentence can have as many words as a row has cells, but has no separators and few metric names."""
    is_separated = len(header.cells) >= len(names) - 1 and len(header.cells) > 1
    return is_separated, 0 if is_separated else sum(map(_is_known_name, names))


def _is_known_name(name: str) -> bool:
    return is_metric_name(name) or is_counter_name(name)


def _match_cells(header: _Line, line: _Line) -> tuple[list[str], list[str]] | None:
    """Return the column names and their values, or `None` if `line` is not a row of `header`."""
    if header.separator != line.separator:
        return None
    if not (line.separator or line.is_numeric or line.words[0][:1].isdigit()):
        return None
    for values in (line.cells, line.words):
        if len(values) == len(header.cells) > 1:
            return header.cells, values
    if line.separator is None and (match := _match_positions(header, line)):
        return match
    has_remark = len(header.cells) > 1 and line.words[-1].isalpha()
    if len(header.words) == len(line.words) and any(map(_is_known_name, header.words)) and not has_remark:
        return header.words, line.words
    for names in (header.cells, header.words):
        values, remark = line.words[: len(names)], line.words[len(names) :]
        if len(names) > 1 and remark and is_number(values[-1]) and not any(map(is_number, remark)):
            return (names, values) if sum(map(_is_known_name, names)) > 1 else None
    return None


def _match_positions(header: _Line, line: _Line) -> tuple[list[str], list[str]] | None:
    """Assign each word to the name above it. A row may have empty cells, or an index left of the header."""
    spans = [match.span() for match in _PHRASE.finditer(header.text)]
    if len(spans) < 2 or not line.is_numeric:
        return None
    values: dict[int, str] = {}
    for word in _WORD.finditer(line.text):
        indices = [
            index for index, (start, end) in enumerate(spans) if start < word.end() and word.start() < end
        ]
        indices = indices or [-1] * (word.end() <= spans[0][0])
        if len(indices) != 1 or indices[0] in values:
            return None
        values[indices[0]] = word[0]
    first_index = -1 if -1 in values else 0
    return [""] * -first_index + header.cells, [
        values.get(index, "") for index in range(first_index, len(spans))
    ]
