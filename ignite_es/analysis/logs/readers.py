"""Detection of a log's format, and dispatch to its parser."""

import io
import re
from pathlib import Path

import pandas as pd

from ignite_es.analysis.logs.columns import Columns
from ignite_es.analysis.logs.console import is_console_log, parse_console_log
from ignite_es.analysis.logs.json_files import read_json_log
from ignite_es.analysis.logs.printed_tables import DECORATION, VERTICAL_BORDERS, read_printed_tables
from ignite_es.analysis.logs.tables import detect_separator, pivot_long_table, read_mlflow_metrics, read_table
from ignite_es.errors import UsageError

MAX_TEXT_MB = 250
_LOG_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".log", ".txt", ".out"}
_MLFLOW_LINE = re.compile(r"\d{13} \S+ \d+")
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*([\["\]]|\{\s*["}]|[-\d.e]+\s*,|null|NaN))')
#: Color and cursor sequences, window titles and hyperlinks, and backspaces.
_TERMINAL_CONTROL = re.compile(r"\x1b\[[0-?]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x08+")
_TRAILING_NUMBER = re.compile(r"(?<![\w.])[-+]?[\d.]+(?:e[-+]?\d*)?\Z")


def read_columns(path: Path) -> tuple[Columns, str | None]:
    """Return the columns, and the text's last number if no line break confirms that it is complete."""
    if not path.exists():
        raise UsageError("No such file or directory. Check the path.")
    event_files = [file for file in path.rglob("*tfevents*") if file.is_file()] if path.is_dir() else []
    if (path / "metrics").is_dir() and not event_files:
        metric_files = sorted(file for file in (path / "metrics").rglob("*") if file.is_file())
        return read_mlflow_metrics(metric_files, path / "metrics"), None
    if event_files or (path.is_file() and "tfevents" in path.name):
        # Imported lazily, so that other formats do not pay for importing TensorBoard.
        from ignite_es.analysis.logs.event_files import read_event_files

        return read_event_files(event_files or [path], path if event_files else path.parent), None
    text = _read_text(path := _find_single_log(path) if path.is_dir() else path)
    if not path.suffix and _MLFLOW_LINE.match(text):
        return read_mlflow_metrics([path], path.parent), None
    if "json" in path.suffix.lower() or _JSON_START.match(text):
        return pivot_long_table(read_json_log(text)), None
    text = _TERMINAL_CONTROL.sub("", text)
    trailing_match = _TRAILING_NUMBER.search(text[-80:])
    columns = _parse_text(text, is_delimited=path.suffix.lower() in (".csv", ".tsv"))
    return columns, trailing_match and trailing_match[0]


def _parse_text(text: str, is_delimited: bool) -> Columns:
    text = text if text.isascii() else text.translate(VERTICAL_BORDERS)
    if not is_delimited and is_console_log(text):
        return parse_console_log(text)
    text = DECORATION.sub("", text)
    separator = detect_separator(text)
    is_printed = separator == " " or (separator in "|\t" and not is_delimited)
    return pivot_long_table((is_printed and read_printed_tables(text)) or read_table(text, separator))


def read_history_columns(path: Path) -> Columns:
    """Read the `history.csv` of a run. Its column names may contain anything, including line breaks."""
    complete_lines, _, _ = _read_text(path).rpartition("\n")
    try:
        frame = pd.read_csv(io.StringIO(complete_lines), dtype=object, na_filter=False)
    except (pd.errors.ParserError, pd.errors.EmptyDataError):
        raise UsageError("The run has no checks yet, or its history is damaged.") from None
    frame = frame[frame["check"] != "0"] if "check" in frame else frame  # No rule sees the initial weights.
    return {str(name): cells[cells != ""] for name, cells in frame.items() if (cells != "").any()}


def _find_single_log(directory: Path) -> Path:
    files = sorted(file for file in directory.iterdir() if file.suffix.lower() in _LOG_SUFFIXES)
    if len(files) != 1:
        candidates = ", ".join(file.name for file in files[:12]) or "a CSV, JSON or TensorBoard log"
        raise UsageError(f"The directory must contain exactly one log. Specify the file: {candidates}.")
    return files[0]


def _read_text(path: Path) -> str:
    if path.stat().st_size > MAX_TEXT_MB * 1e6:
        raise UsageError(f"The file is larger than {MAX_TEXT_MB} MB. Keep only the validation rows.")
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if text.endswith("\0"):  # A crash leaves NUL padding, which can begin within a line.
        text = text[: text.rstrip("\0").rfind("\n") + 1] or text
    if (index := text.find("\0")) >= 0:
        row = text.count("\n", 0, index) + 1
        raise UsageError(
            f"Row {row} has a NUL byte. If the file is UTF-16, save it as UTF-8. If a crash damaged it, "
            "remove that row."
        )
    return text
