"""Parser for JSON and JSON Lines logs: lists of records or of numbers, at any nesting depth."""

import json
import math
from collections import defaultdict
from typing import Any

import pandas as pd

from ignite_es.analysis.logs.columns import UNNAMED_COLUMN, Columns, build_columns, validate_column_count
from ignite_es.errors import UsageError


def read_json_log(text: str) -> Columns:
    try:
        return _extract_columns(_parse_json_or_json_lines(text), start_rows={})
    except json.JSONDecodeError as error:
        raise UsageError(f"Line {error.lineno} is not valid JSON ({error.msg}). Fix or remove it.") from None
    except UsageError:
        raise
    except ValueError:
        raise UsageError("The JSON contains a number with thousands of digits. Fix or remove it.") from None
    except RecursionError:
        raise UsageError("The JSON is nested too deeply. Use a list with one record per check.") from None


def _parse_json_or_json_lines(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
    *lines, last_line = text.split("\n")
    if last_line.count("{") == last_line.count("}"):  # Otherwise it is a partial write of an active run.
        lines.append(last_line)
    # One `json.loads` call is three times as fast as one call per line.
    return json.loads("[" + ",\n".join(line.strip() or "{}" for line in lines) + "]")


def _extract_columns(node: Any, start_rows: dict[int, int]) -> Columns:
    """`start_rows` maps a list length to its first row index: only lists of equal length share rows."""
    if isinstance(node, dict) and node and all(key.isdecimal() for key in node):
        node = [node[key] for key in sorted(node, key=int)]
    if isinstance(node, dict):
        children, column_count = {}, 0
        for key, value in node.items():
            if child_columns := _extract_columns(value, start_rows):
                children[key], column_count = child_columns, column_count + len(child_columns)
                validate_column_count(column_count)
        columns: Columns = {}
        for key, child in children.items():
            prefix = f"{key}/" if len(children) > 1 else ""
            columns |= {
                key if name == UNNAMED_COLUMN else prefix + name: cells for name, cells in child.items()
            }
        return columns
    if not (isinstance(node, list) and node):
        return {}
    start_row = start_rows.setdefault(len(node), 1 + sum(start_rows))
    rows = range(start_row, start_row + len(node))
    if all(isinstance(item, list) and len(item) == 3 for item in node):  # TensorBoard's export format.
        node = [dict(zip(("wall_time", "step", UNNAMED_COLUMN), item, strict=True)) for item in node]
    if not any(isinstance(item, dict) for item in node):
        return {
            UNNAMED_COLUMN: pd.Series([math.nan if item is None else item for item in node], rows, object)
        }
    cells: dict[str, dict[int, Any]] = defaultdict(dict)
    for row, record in zip(rows, node, strict=True):
        if isinstance(record, dict):
            _flatten_record(record, row, cells)
    return build_columns(cells)


def _flatten_record(
    record: dict[str, Any], row: int, cells: dict[str, dict[int, Any]], prefix: str = ""
) -> None:
    for key, value in record.items():
        if isinstance(value, dict):
            _flatten_record(value, row, cells, f"{prefix}{key}/")
        elif value is not None:
            cells[prefix + key][row] = value
