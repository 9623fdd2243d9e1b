"""Record the suite's curves once, without early stopping, so that any rule can be replayed in seconds.

The averaged weights are validated eight times an epoch, and the raw weights once.
"""

import argparse
import itertools
import json
import math
from pathlib import Path

import torch
from suite_held_out import HELD_OUT_TASKS
from suite_tasks import TUNING_TASKS
from timing import Timer
from torch.optim import lr_scheduler

from ignite_es import WeightAveraging
from ignite_es.rules.auto import AUTO_HORIZON

TASKS = TUNING_TASKS | HELD_OUT_TASKS
CHECKS_PER_EPOCH = (1, 2, 4, 8)
#: Recording ends once no score has improved for this many epochs, and for half of the run.
PATIENCE_EPOCHS = 30


@torch.no_grad()
def evaluate_split(task, split):
    """A classifier's `metric` is its accuracy, or its average precision if the positive class is rare."""
    x, y = getattr(task, split)
    output = torch.cat([task.model.eval()(batch) for batch in x.split(1000)])
    task.model.train()
    scores = {"loss": task.loss(output, y).item()}
    if y.is_floating_point():
        return scores
    if output.shape[1] == 2 and task.train[1].float().mean() < 0.15:
        hits = y[(output[:, 0] - output[:, 1]).argsort()]
        return scores | {"metric": (hits.cumsum(0) / torch.arange(1, len(y) + 1))[hits > 0].mean().item()}
    return scores | {"metric": (output.argmax(1) == y).double().mean().item()}


def has_per_step_scheduler(task):
    return isinstance(task.scheduler, lr_scheduler.OneCycleLR)


class Recorder:
    """Evaluates the test data only where some check interval has a new best."""

    def __init__(self, task):
        self.task, self.rows, self.best_costs, self.best_step = task, [], {}, 0

    def record_check(self, step, intervals):
        val = evaluate_split(self.task, "val")
        row = {
            "step": step,
            "intervals": intervals,
            "lr": self.task.optimizer.param_groups[0]["lr"],
            "val": val,
        }
        for (name, score), interval in itertools.product(val.items(), intervals):
            if (cost := score if name == "loss" else -score) < self.best_costs.get(
                (name, interval), math.inf
            ):
                self.best_costs[name, interval], self.best_step = cost, step
                row["test"] = row.get("test") or evaluate_split(self.task, "test")
        self.rows.append(row)


def record_curves(name, seed, lr_factor):
    torch.manual_seed(seed)
    create_task, max_epochs = TASKS[name]
    task, average = create_task(), WeightAveraging(AUTO_HORIZON)
    scheduler, group = task.scheduler, task.optimizer.param_groups[0]
    group.update(
        {key: group[key] * lr_factor for key in ("lr", "initial_lr", "max_lr", "min_lr") if key in group}
    )
    if scheduler:
        scheduler.base_lrs = [lr * lr_factor for lr in scheduler.base_lrs]
    is_per_step = has_per_step_scheduler(task)
    average.bind(task.model)
    (x, y), raw, averaged, step = task.train, Recorder(task), Recorder(task), 0
    epoch_length = math.ceil(len(x) / task.batch_size)
    for epoch in range(1, max_epochs + 1):
        for index, indices in enumerate(torch.randperm(len(x)).split(task.batch_size), 1):
            task.optimizer.zero_grad()
            task.loss(task.model(x[indices]), y[indices]).backward()
            task.optimizer.step()
            if is_per_step:
                scheduler.step()
            average.on_step_end()
            average.on_step_begin()
            step += 1
            if intervals := [
                n for n in CHECKS_PER_EPOCH if index * n // epoch_length > (index - 1) * n // epoch_length
            ]:
                with average.swap_weights():
                    averaged.record_check(step, intervals)
        raw.record_check(step, [1])
        if scheduler and not is_per_step:
            scheduler.step()
        epochs_since_best = epoch - max(raw.best_step, averaged.best_step) / epoch_length
        if "flat" not in name and not scheduler and epochs_since_best > max(PATIENCE_EPOCHS, epoch / 2):
            break
    metadata = {"task": name, "seed": seed, "lr_factor": lr_factor, "is_scheduled": scheduler is not None}
    lengths = {"max_epochs": max_epochs, "epoch_length": epoch_length}
    return metadata | lengths | {"raw": raw.rows, "averaged": averaged.rows}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directory", type=Path, help="output directory, with one file per run; existing files are skipped"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--lr-factors", type=float, nargs="+", default=[1.0, 0.5, 2.0, 4.0])
    parser.add_argument("--tasks", nargs="+", default=list(TASKS))
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.directory.mkdir(parents=True, exist_ok=True)
    for seed, lr_factor, name in itertools.product(args.seeds, args.lr_factors, args.tasks):
        if not (path := args.directory / f"{name}-{seed}-{lr_factor}.json").exists():
            timer = Timer()
            path.write_text(json.dumps(record_curves(name, seed, lr_factor)))
            print(f"{name}, seed {seed}, lr x{lr_factor}: {timer.get_elapsed_seconds():.0f} s", flush=True)
