"""Compare stopping policies with patience 10 on the suite's curves, as geometric means over the runs.

The constants of `Auto` are selected on the validation scores of the tasks that are not held out.
"""

import argparse
import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from suite_held_out import HELD_OUT_TASKS
from timing import print_header, print_row

from ignite_es.rules import Auto, Patience, Rule, StoppingPolicy, Trend


class Setting(NamedTuple):
    rule: Rule
    weights: str = "raw"
    checks_per_epoch: int = 1
    knows_max_epochs: bool = True  # In a plain loop, the stopper has only the step count.


BASELINE = Setting(Patience(10))
SETTINGS = {
    "Patience 3": Setting(Patience(3)),
    "Patience 5": Setting(Patience(5)),
    "`Trend()`": Setting(Trend()),
    "Patience 3, averaged": Setting(Patience(3), "averaged"),
    "**`auto()`**": Setting(Auto(), "averaged"),
    "`auto()`, eight checks an epoch": Setting(Auto(), "averaged", 8),
    "`auto()` in a plain loop": Setting(Auto(), "averaged", knows_max_epochs=False),
    "`auto()` in a plain loop, eight checks an epoch": Setting(Auto(), "averaged", 8, knows_max_epochs=False),
    "`auto(min_gain=0.03)`": Setting(Auto(0.03), "averaged"),
    "`auto(min_gain=0.2)`": Setting(Auto(0.2), "averaged"),
    "Averaged, to the end of the record": Setting(Patience(None), "averaged"),
}


def replay_run(run, setting, monitor, split):
    """Return the step count and the best weights' loss, or their error rate if `monitor` is the metric."""
    rows = [row for row in run[setting.weights] if setting.checks_per_epoch in row["intervals"]]
    policy = StoppingPolicy(setting.rule, monitor, "min" if monitor == "loss" else "max", on_nonfinite="miss")
    checks_per_epoch = min(setting.checks_per_epoch, run["epoch_length"])
    policy.set_max_checks(run["max_epochs"] * checks_per_epoch if setting.knows_max_epochs else None)
    best_row = None
    for row in rows:
        is_lr_reduction_pending = "step_schedule" in run["task"] and row["lr"] == rows[0]["lr"]
        schedule = {"lr": row["lr"], "is_scheduled": run["is_scheduled"]}
        schedule["is_cut_pending"] = is_lr_reduction_pending
        epoch = math.ceil(row["step"] / run["epoch_length"]) if setting.knows_max_epochs else None
        if policy.update({monitor: row["val"][monitor]} | schedule, 0.0, row["step"], epoch).improved:
            best_row = row
        if policy.get_stop_reason():
            break
    last_row = run["raw"][-1]
    if setting.weights != "raw" and not policy.get_stop_reason() and split in last_row:
        is_better = policy.create_check({monitor: last_row["val"][monitor]}).is_better_than(policy.best_score)
        best_row = last_row if is_better else best_row
    score = best_row[split][monitor] if best_row else math.nan
    return row["step"], score if monitor == "loss" else 1 - score


def truncate_run(run, max_epochs):
    max_steps = max_epochs * run["epoch_length"]
    curves = {name: [row for row in run[name] if row["step"] <= max_steps] for name in ("raw", "averaged")}
    return run | curves | {"max_epochs": max_epochs}


def print_table(title, runs, monitor, split):
    runs = [run for run in runs if monitor in run["raw"][0]["val"]]
    baselines = np.array([replay_run(run, BASELINE, monitor, split) for run in runs])
    is_valid = baselines[:, 1] > 0  # Excludes runs that diverge before the first check.
    print(f"\n{title}, {is_valid.sum()} runs, {monitor} on {split}\n")
    print_header("Policy", "Fewer steps", "Change", "Over 10% worse", "Worst run")
    for name, setting in SETTINGS.items():
        ratios = (np.array([replay_run(run, setting, monitor, split) for run in runs]) / baselines)[is_valid]
        steps, loss = np.exp(np.log(ratios).mean(axis=0))
        worse_count, worst_change = (ratios[:, 1] > 1.1).sum(), ratios[:, 1].max() - 1
        print_row(name, f"{1 / steps:.2f}x", f"{loss - 1:+.1%}", worse_count, f"{worst_change:+.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the output directory of suite_record.py")
    parser.add_argument("--final", action="store_true", help="report the test scores of the held-out tasks")
    parser.add_argument("--max-epochs", type=int, help="truncate the runs that have no scheduler")
    args = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in sorted(args.directory.glob("*.json"))]
    runs = [run for run in runs if (run["task"] in HELD_OUT_TASKS) == args.final]
    if args.max_epochs:
        runs = [truncate_run(run, args.max_epochs) for run in runs if not run["is_scheduled"]]
    for monitor in ("loss", "metric"):
        title, split = ("Held-out tasks", "test") if args.final else ("Tuning tasks", "val")
        print_table(title, runs, monitor, split)
