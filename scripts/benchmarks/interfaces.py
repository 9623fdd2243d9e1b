"""Time the same epochs in each framework, with its built-in early stopping and with ignite_es instead.

Each saves its best weights to a file, and no run stops early. Pass measurement names, or none for all.
"""

import math
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
import transformers
from ignite import handlers
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Loss
from lightning_peer import create_callbacks, create_task_module, create_trainer
from overheads import create_mlp_task
from timing import (
    Timer,
    compute_median_ratio,
    print_header,
    print_row,
    run_alternately,
    run_measurements,
    silence_warnings,
    time_call,
)
from torch.utils.data import StackDataset
from workloads import create_batches

from ignite_es import EarlyStopping, fit
from ignite_es.integrations import lightning as lightning_integration
from ignite_es.integrations import transformers as transformers_integration

#: The layer widths, the number of training samples and the number of epochs.
SIZES = {"small": ((30, 64, 3), 2000, 20), "large": ((784, 256, 128, 10), 24_000, 4)}


class LossModel(torch.nn.Module):
    """Returns the task's loss in the format that the Hugging Face Trainer expects."""

    def __init__(self, task):
        super().__init__()
        self.model, self.task = task.model, task

    def forward(self, x, labels):
        return {"loss": self.task.loss(self.model(x), labels)}


def train_plain_loop(task, epochs, output_directory, stopper):
    (train, val), best_loss = create_batches(task), math.inf

    @torch.no_grad()
    def compute_val_loss():
        return sum(F.cross_entropy(task.model.eval()(x), y, reduction="sum") for x, y in val).item()

    if stopper:
        stopper.watch(task.model, task.optimizer)
    for _ in range(epochs):
        task.model.train()
        for x, y in train:
            task.optimizer.zero_grad()
            F.cross_entropy(task.model(x), y).backward()
            task.optimizer.step()
        if stopper:
            stopper(compute_val_loss)
        elif (loss := compute_val_loss()) < best_loss:
            best_loss, _ = loss, torch.save(task.model.state_dict(), output_directory / "best.pt")
    if stopper:
        stopper.restore_best()


def train_with_ignite(task, epochs, output_directory, stopper):
    train, val = create_batches(task)
    trainer = create_supervised_trainer(task.model, task.optimizer, task.loss)
    evaluator = create_supervised_evaluator(task.model, {"loss": Loss(task.loss)})
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(val))
    if stopper:
        stopper.attach(trainer, evaluator, task.model, optimizer=task.optimizer)
    else:
        score_function = handlers.Checkpoint.get_default_score_fn("loss", -1)
        checkpoint = handlers.Checkpoint(
            {"model": task.model}, output_directory, score_function=score_function
        )
        evaluator.add_event_handler(Events.COMPLETED, handlers.EarlyStopping(epochs, score_function, trainer))
        evaluator.add_event_handler(Events.COMPLETED, checkpoint)
    trainer.run(train, epochs)


def train_with_fit(task, epochs, output_directory, stopper):
    """`fit` also writes the history, TensorBoard events and a checkpoint. Its baseline is the plain loop."""
    if stopper:
        fit(task, stopper, max_epochs=epochs, run_dir=output_directory / "run", verbose=False, curves=False)
    else:
        train_plain_loop(task, epochs, output_directory, None)


def train_with_lightning(task, epochs, output_directory, stopper):
    callbacks = (
        [lightning_integration.StoppingCallback(stopper)]
        if stopper
        else create_callbacks(epochs, output_directory)
    )
    trainer = create_trainer(epochs, callbacks=callbacks, enable_checkpointing=not stopper)
    trainer.fit(create_task_module(task), *create_batches(task))


def train_with_transformers(task, epochs, output_directory, stopper):
    options = {"use_cpu": True, "disable_tqdm": True, "eval_strategy": "epoch", "save_strategy": "no"}
    options |= {"per_device_train_batch_size": 64, "per_device_eval_batch_size": 256}
    if stopper:
        callback = transformers_integration.StoppingCallback(stopper)
    else:
        callback = transformers.EarlyStoppingCallback(epochs)
        options |= {"save_strategy": "best", "save_only_model": True, "load_best_model_at_end": True}
        options |= {"metric_for_best_model": "loss"}
    train, val = (StackDataset(x=x, labels=y) for x, y in (task.train, task.val))
    arguments = transformers.TrainingArguments(output_directory, num_train_epochs=epochs, **options)
    trainer = transformers.Trainer(
        LossModel(task), arguments, None, train, val, callbacks=[callback], optimizers=(task.optimizer, None)
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


FRAMEWORKS = {
    "A plain loop": train_plain_loop,
    "Ignite's engines": train_with_ignite,
    "Lightning": train_with_lightning,
    "The Hugging Face Trainer": train_with_transformers,
    "`fit`, against the plain loop": train_with_fit,
}


def time_training(train_function, size, create_stopper):
    torch.manual_seed(0)
    widths, sample_count, epochs = size
    task = create_mlp_task(widths, sample_count, sample_count // 4)
    with tempfile.TemporaryDirectory() as directory:
        path = None if train_function is train_with_fit else f"{directory}/best.pt"
        return time_call(
            train_function,
            task,
            epochs,
            Path(directory),
            create_stopper and create_stopper(min_checks=epochs + 1, path=path),
        )


def measure_full_runs(repeats=5):
    print_header("Time relative to built-in", "Small: patience", "`auto`", "Large: patience", "`auto`")
    for name, train_function in FRAMEWORKS.items():
        ratios = []
        for size in SIZES.values():
            functions = [
                partial(time_training, train_function, size, create_stopper)
                for create_stopper in (None, EarlyStopping, EarlyStopping.auto)
            ]
            baseline_seconds, *stopper_seconds = run_alternately(functions, repeats)
            ratios += [compute_median_ratio(seconds, baseline_seconds) for seconds in stopper_seconds]
        print_row(name, *(f"{ratio:.2f}" for ratio in ratios))


def measure_auto_step_overhead():
    """Measure the time between two optimizer hooks that run before and after the stopper's hook."""
    for name, train_function in list(FRAMEWORKS.items())[:4]:
        task, timer = create_mlp_task(SIZES["large"][0], 48_000, 64), Timer()

        def add_last_hook(optimizer, *_, timer=timer):
            if not timer.timestamps:  # The stopper registers its hook before the first step.
                optimizer.register_step_post_hook(timer.record_timestamp)

        task.optimizer.register_step_post_hook(timer.record_timestamp)
        task.optimizer.register_step_pre_hook(add_last_hook)
        train_function(task, 6, Path(tempfile.gettempdir()), EarlyStopping.auto(min_checks=7))
        before, after = timer.timestamps[::2], timer.timestamps[1::2]
        overhead = sum(end - start for start, end in zip(before, after, strict=True))
        print(f"{name}: auto adds {overhead / (after[-1] - before[0] - overhead):.1%} to a step", flush=True)


def measure_command():
    commands = (
        [sys.executable, "-m", "ignite_es", "train", "digits", "--patience", "none", "--max-epochs", "20"],
        [sys.executable, "-c", BASELINE_SCRIPT],
    )
    with tempfile.TemporaryDirectory() as directory:
        run_command = partial(subprocess.check_output, cwd=directory)
        functions = [partial(time_call, run_command, command) for command in commands]
        command_seconds, baseline_seconds = map(median, run_alternately(functions, 5))
    print(f"`ignite-es train digits`: {command_seconds:.1f} s, against {baseline_seconds:.1f} s for a script")


BASELINE_SCRIPT = """
import torch
from sklearn.datasets import load_digits
from torch import nn
x, y = map(torch.tensor, load_digits(return_X_y=True))
x, loss = x.float() / 16, nn.CrossEntropyLoss()
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), 0.003, fused=True)
for epoch in range(20):
    for indices in torch.randperm(1150).split(64):
        optimizer.zero_grad()
        loss(model(x[indices]), y[indices]).backward()
        optimizer.step()
    loss(model(x[1150:1437]), y[1150:1437]).item()
"""


if __name__ == "__main__":
    silence_warnings()
    measurements = {
        "whole_runs": measure_full_runs,
        "auto_in_a_step": measure_auto_step_overhead,
        "command": measure_command,
    }
    run_measurements(measurements, __doc__)
