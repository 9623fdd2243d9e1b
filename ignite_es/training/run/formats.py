"""The formats of a run's files: readers, and migrations from older formats. Does not import torch."""

import csv
import json
import math
from pathlib import Path
from typing import Any

from ignite_es.errors import UsageError
from ignite_es.rules.redaction import redact_rule

FORMAT_VERSION = 2
SETTINGS_FILENAME, HISTORY_FILENAME, RESULT_FILENAME = "settings.json", "history.csv", "result.json"
#: The settings that a comparison of runs shows first.
LEADING_SETTINGS = ("preset", "seed", "stopping", "lr", "model", "task")
#: Too verbose for the HParams table.
_NON_HPARAM_SETTINGS = (
    "format_version",
    "began_in",
    "rule",
    "tags",
    "shapes",
    "identity",
    "torch",
    "split_seed",
    "columns",
    "max_steps",
    "event_files",
)


def read_record(run_dir: Path, name: str) -> dict[str, Any]:
    """Read the run's settings or result file."""
    path = run_dir / name
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(f"{run_dir} has no {name}. Pass a run directory, such as runs/TASK/NAME.") from None
    except ValueError:
        raise UsageError(f"{path} is damaged. Restore it from a backup.") from None
    require_supported_format(record, path)
    if name != SETTINGS_FILENAME:
        return record
    if not record.keys() >= {"task", "rule", "stopping"}:
        raise UsageError(f"{path} was not written by ignite_es. Choose another directory.")
    # Older runs stored a custom rule's arguments as text.
    return record | {key: redact_rule(record[key]) for key in ("rule", "stopping")}


def require_supported_format(record: Any, path: Path) -> None:
    version = record.get("format_version") if isinstance(record, dict) else None
    if version is None:
        raise UsageError(f"{path} was not written by ignite_es. Choose another directory.")
    if version not in range(1, FORMAT_VERSION + 1):
        raise UsageError(
            f"{path} has format {version}, but this ignite_es supports formats up to {FORMAT_VERSION}. "
            "Upgrade ignite_es."
        )


def read_history(run_dir: Path, checks: int | None = None) -> list[dict[str, float]]:
    """Return the rows up to check number `checks`, or all rows if `checks` is `None`."""
    path = run_dir / HISTORY_FILENAME
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            lines = (line for line in file if line.endswith("\n"))  # A kill can truncate the last line.
            rows: list[dict[str, float]] = []
            for cells in csv.DictReader(lines):
                if checks is not None and count_checks(rows) >= checks and cells.get("check") != "0":
                    break
                rows.append({name: _parse_number(cell) for name, cell in cells.items() if cell})
    except FileNotFoundError:
        raise UsageError(
            f"{run_dir} has no {HISTORY_FILENAME}. Pass a run directory, such as runs/TASK/NAME."
        ) from None
    except (ValueError, AttributeError, csv.Error):
        raise UsageError(f"{path} was changed since the run wrote it. Restore it from a backup.") from None
    if checks is not None and count_checks(rows) < checks:
        raise UsageError(
            f"{path} has {count_checks(rows)} of the run's {checks} checks. Restore it from a backup."
        )
    return rows


def count_checks(history: list[dict[str, float]]) -> int:
    """Check 0, which validates the initial weights, is not counted."""
    return len(history) - (bool(history) and history[0].get("check") == 0)


def get_hparams(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the HParams table's columns. A tag that a setting shadows gets a `tag_` prefix."""
    shadowed_tags = {
        f"tag_{name}": value for name, value in settings.get("tags", {}).items() if settings[name] != value
    }
    return {
        name: value for name, value in settings.items() if name not in _NON_HPARAM_SETTINGS
    } | shadowed_tags


def replace_nonfinite(value: Any) -> Any:
    """Recursively convert tensors to lists, and NaN and infinity, which JSON does not support, to `None`."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {name: replace_nonfinite(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(replace_nonfinite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _parse_number(cell: str) -> float:
    return int(cell) if cell.isdigit() else float(cell)


def migrate_settings(settings: dict[str, Any], tags: Any) -> dict[str, Any]:
    """Format 1 stores tags only as top-level settings, and has no fingerprint."""
    if settings["format_version"] > 1:
        return settings
    return {
        "accumulate": 1,
        "clip_norm": None,
        "keep": "all",
        "horizon": 0.25 if settings["average"] else None,
        "identity": {},
        "tags": tags,
    } | settings


def migrate_task_state(task: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has one optimizer and at most one scheduler."""
    if "optimizers" in task:
        return task
    return task | {
        "groups": [task["groups"]],
        "optimizers": [task["optimizer"]],
        "schedulers": [task["scheduler"]] if task["scheduler"] else [],
        "modes": None,
    }


def migrate_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    """Migrate the contents of last.pt."""
    if state["format_version"] == 1:
        state["shared"]["task"] = migrate_task_state(state["shared"]["task"])
        for rank_state in state["ranks"]:
            sums = rank_state["meter"]
            sums_and_counts = {
                "loss": [sums["loss"], sums["samples"]],
                "": [sums["correct"], sums["targets"]],
            }
            rank_state["meter"] = {name: pair for name, pair in sums_and_counts.items() if pair[1]}
    shared = state["shared"]
    shared.setdefault("kernels", {"fused": [False] * len(shared["task"]["optimizers"])})
    return state


def mark_stopped_rules(rule_state: dict[str, Any]) -> None:
    """An older `Auto` counted checks, and its state does not show that it has stopped the run."""
    if rule_state.keys() >= {"bests", "forgiven_at"}:
        rule_state["has_stopped"] = True
    for state in rule_state.get("rules", ()):
        mark_stopped_rules(state)


def migrate_rank_state(state: dict[str, Any]) -> dict[str, Any]:
    """Older runs saved no variables, gradients or state of handlers."""
    no_variables: dict[str, Any] = {"variables": {"values": {}, "unsaved": []}}
    return (
        no_variables
        | {"gradients": {}, "handlers": None}
        | state
        | {"epochs": no_variables | state["epochs"]}
    )
