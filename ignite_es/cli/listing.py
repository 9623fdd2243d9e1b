"""List the runs in a directory, with their results and the settings in which they differ."""

import argparse
import json
import math
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ignite_es.cli.table import format_table
from ignite_es.errors import UsageError, to_local_path
from ignite_es.rules.monitor import get_validation_metrics, infer_mode, to_cost
from ignite_es.training.run.formats import (
    HISTORY_FILENAME,
    LEADING_SETTINGS,
    RESULT_FILENAME,
    SETTINGS_FILENAME,
    get_hparams,
    read_history,
    read_record,
    replace_nonfinite,
)

_STATES = {"error": "failed", "interrupted": "interrupted"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", nargs="?", default="runs", help="the directory to search (default: runs)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run_command(args: argparse.Namespace) -> int:
    directory, runs = to_local_path("The directory", args.directory), []
    if not directory.is_dir():
        raise UsageError(f"{directory} is not a directory. Pass one that holds runs.")
    for parent, _, filenames in os.walk(directory):
        try:
            runs += [_read_run(Path(parent))] if {SETTINGS_FILENAME, HISTORY_FILENAME} <= {*filenames} else []
        except (UsageError, OSError, KeyError) as error:
            print(f"Skipping {parent!r}: {error!r}", file=sys.stderr)
    runs.sort(key=_get_sort_key)
    names = dict.fromkeys([*LEADING_SETTINGS, *(name for run in runs for name in run["settings"])])
    differing = [name for name in names if len({str(run["settings"].get(name)) for run in runs}) > 1]
    runs = [run | {"settings": {name: run["settings"].get(name) for name in differing}} for run in runs]
    print(json.dumps(replace_nonfinite(runs)) if args.json else _format_runs(runs, directory))
    return 0


def _read_run(run_dir: Path) -> dict[str, Any]:
    settings, is_running = read_record(run_dir, SETTINGS_FILENAME), _is_locked(run_dir)
    if (run_dir / RESULT_FILENAME).exists():
        result = read_record(run_dir, RESULT_FILENAME)
        state = _STATES.get(result["reason"], "failed" if result["best_score"] is None else "finished")
    else:
        result, state = {}, "interrupted"
    if not result.get("val") and (rows := [row for row in read_history(run_dir) if row["improved"]]):
        result = {"best_epoch": rows[-1]["epoch"], "best_score": rows[-1]["score"]} | result
        if result["best_score"] == rows[-1]["score"]:  # The weights of a final validation have no row.
            result["val"] = get_validation_metrics(rows[-1])
    monitor = settings["monitor"] or "loss"
    objective = {"monitor": monitor, "mode": settings["mode"] or infer_mode(monitor)}
    return {
        "path": str(run_dir),
        "state": "running" if is_running else state,
        "task": settings["task"],
        **objective,
        **{name: result.get(name) for name in ("best_epoch", "best_score")},
        **{split: result.get(split) or {} for split in ("val", "test")},
        "settings": get_hparams(settings) | objective,
    }


def _is_locked(run_dir: Path) -> bool:
    """Only a run that is writing, or that was killed, has left a token."""
    if not any(run_dir.glob(".lock.*")):
        return False
    from filelock import FileLock, Timeout  # It is slow to import.

    with suppress(PermissionError):
        try:
            with FileLock(run_dir / ".lock", blocking=False, fallback_to_soft=False):
                pass
        except Timeout:
            return True
    return False


def _get_sort_key(run: dict[str, Any]) -> tuple[Any, ...]:
    """Put the best first, among the runs whose scores are of the same task and metric."""
    score = run["best_score"]
    cost = math.inf if score is None else to_cost(score, run["mode"] or "min")
    return run["task"], run["monitor"], cost, run["path"]


def _format_runs(runs: list[dict[str, Any]], directory: Path) -> str:
    if not runs:
        return f"There are no runs in {str(directory)!r}."
    columns = {name: [run[name] for run in runs] for name in ("path", "state", "best_epoch", "best_score")}
    for split in ("val", "test"):
        scalars = (
            name for run in runs for name, value in run[split].items() if isinstance(value, int | float)
        )
        for name in dict.fromkeys(scalars):
            columns[f"{split}_{name}"] = [run[split].get(name) for run in runs]
    settings = [(name, [run["settings"][name] for run in runs]) for name in runs[0]["settings"]]
    header, values = zip(*columns.items(), *settings, strict=True)
    cells = ([f"{value:.5g}" if isinstance(value, float) else value for value in column] for column in values)
    return format_table(header, zip(*cells, strict=True))
