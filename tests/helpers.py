"""Scripted runs, small tasks, and comparisons of runs."""

import itertools
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from unittest.mock import Mock

import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from ignite.metrics import Accuracy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from ignite_es import EarlyStopping, Task, fit

ROOT = Path(__file__).parents[1]
#: The device of `quick_fit`. test_device.py reruns tests with another one.
DEVICE = os.environ.get("IGNITE_ES_TEST_DEVICE", "cpu")
NAN, INF = float("nan"), float("inf")


class CheckIndexModel(nn.Module):
    """A model whose parameter and buffer both store the index of the check that they belong to."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(3))
        self.register_buffer("count", torch.tensor(0))

    def set_check_index(self, index):
        self.weight.data.fill_(index)
        self.count.fill_(index)

    @property
    def check_index(self):
        return get_check_index(self.state_dict())


def get_check_index(weights):
    weights = load(weights) if isinstance(weights, str | Path) else weights
    assert set(weights) == {"weight", "count"}
    assert weights["weight"].tolist() == [weights["count"].item()] * 3
    return weights["count"].item()


def load(path):
    return torch.load(path, weights_only=True)


def create_engines(scores, model, every=1):
    """Return a trainer that sets the model's check index to the epoch, and an evaluator of `scores`."""
    trainer = Engine(lambda engine, _: model.set_check_index(engine.state.epoch))

    def report_score(engine, _):
        value = scores[trainer.state.epoch // every - 1]
        engine.state.metrics = dict(value) if isinstance(value, dict) else {"loss": value}

    evaluator = Engine(report_score)
    trainer.add_event_handler(Events.EPOCH_COMPLETED(every=every), lambda: evaluator.run([0]))
    return trainer, evaluator


def run_scripted_loop(stopper, scores, model):
    for check, score in enumerate(scores, 1):
        model.set_check_index(check)
        if stopper(score, model):
            break
    stopper.restore_best(model)
    return check


def run_scripted_engines(stopper, scores, model):
    trainer, evaluator = create_engines(scores, model)
    stopper.attach(trainer, evaluator, model)
    return trainer.run([0], max_epochs=len(scores)).epoch


def create_samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 6, generator=generator)
    return x, (x[:, :3] + torch.randn(count, 3, generator=generator)).argmax(1)


def network():
    return nn.Sequential(nn.Linear(6, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Dropout(0.2), nn.Linear(24, 3))


def small_task(model=None, lr=0.03, scheduler=None, **overrides):
    """Return a task that overfits, with dropout, BatchNorm and 7 steps per epoch, the last one partial."""
    model = model or network()
    optimizer = torch.optim.Adam(model.parameters(), lr)
    fields = {
        "train": create_samples(100),
        "val": create_samples(37, 1),
        "test": create_samples(23, 2),
        "batch_size": 16,
    }
    fields |= {"loss": F.cross_entropy, "metrics": {"accuracy": Accuracy()}, "optimizer": optimizer}
    return Task(model=model, scheduler=scheduler and scheduler(optimizer), **fields | overrides)


def quick_fit(task=small_task, patience=None, **options):
    defaults = {"stopping": EarlyStopping(patience), "seed": 0, "max_epochs": 4, "device": DEVICE}
    return fit(task, **defaults | {"curves": False, "verbose": False} | options)


def override_validation_loss(scores):
    """Return a handler for `fit` that replaces each epoch's validation loss with an entry of `scores`."""

    def attach(trainer, evaluator):
        @evaluator.on(Events.COMPLETED)
        def replace_loss():
            evaluator.state.metrics["loss"] = scores[trainer.state.epoch - 1]

    return attach


def create_event_handler(event, action):
    return lambda trainer, _: trainer.add_event_handler(event, lambda: action())


def add_step_hook(task, callback):
    """Call `callback(step)` after each optimizer step. Unlike a handler, this works with `validate_on`."""
    steps = itertools.count(1)
    # A library's callable is not part of the task's fingerprint.
    task.optimizer.register_step_post_hook(Mock(side_effect=lambda *_: callback(next(steps))))
    return task


def raise_error(error=RuntimeError):
    raise error("on purpose")


def create_step_counter():
    steps, counter = [], itertools.count()
    return steps, create_event_handler(Events.ITERATION_COMPLETED, lambda: steps.append(next(counter)))


def read_curves(log_dir):
    events = EventAccumulator(str(log_dir), size_guidance={"scalars": 0}, purge_orphaned_data=False).Reload()
    return {
        tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def assert_same(left, right, location=""):
    """Assert bitwise equality of nested values, ignoring durations."""
    if isinstance(left, Mapping):
        assert left.keys() == right.keys(), location
        for key in left:
            if "seconds" not in str(key):
                assert_same(left[key], right[key], f"{location}/{key}")
    elif isinstance(left, list | tuple):
        for index, pair in enumerate(zip(left, right, strict=True)):
            assert_same(*pair, f"{location}/{index}")
    elif isinstance(left, torch.Tensor):
        assert torch.equal(left.cpu().to_dense(), right.cpu().to_dense()), location
    else:
        assert left == right or (left != left and right != right), location


def assert_same_run(left, right):
    assert_same(left.to_dict(), right.to_dict(), "result")
    assert_same(left.history, right.history, "history")
    assert_same(read_curves(left.run_dir), read_curves(right.run_dir), "curves")
    assert (left.run_dir / "history.csv").read_text() == (right.run_dir / "history.csv").read_text()
    for path in left.run_dir.glob("*.pt"):
        assert_same(load(path), load(right.run_dir / path.name), path.name)


def run_python(*arguments, check=True, **options):
    process = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )
    assert not check or process.returncode == 0, process.stdout + process.stderr
    return process
