"""Train the held-out tasks until early stopping: `fit` with its defaults, and Lightning with patience 10.

Both get the same model, optimizer, scheduler and data objects. Lightning restores its best checkpoint, and
has no logger and no progress bar.
"""

import argparse
import tempfile
from statistics import geometric_mean

import torch
from lightning_peer import create_callbacks, create_task_module, create_trainer
from suite_held_out import HELD_OUT_TASKS
from suite_record import TASKS, evaluate_split, has_per_step_scheduler
from timing import silence_warnings, time_call
from torch.utils.data import DataLoader, TensorDataset
from workloads import create_batches

from ignite_es import fit


def create_loaders(task):
    train, val = TensorDataset(*task.train), TensorDataset(*task.val)
    return DataLoader(train, task.batch_size, shuffle=True), DataLoader(val, 4 * task.batch_size)


def train_with_fit(task, epochs, output_directory, use_loaders):
    tensors = task.train, task.val
    task.train, task.val = create_loaders(task) if use_loaders else tensors
    fit(task, max_epochs=epochs, run_dir=output_directory, device="cpu", verbose=False)
    task.train, task.val = tensors


def train_with_lightning(task, epochs, output_directory, use_loaders):
    """Tensors are batched by indexing, which is the fastest option for Lightning."""
    stopper, checkpoint = create_callbacks(10, output_directory)
    data = create_loaders(task) if use_loaders else create_batches(task)
    interval = "step" if has_per_step_scheduler(task) else "epoch"
    module = create_task_module(task, scheduler=task.scheduler, scheduler_interval=interval)
    create_trainer(epochs, callbacks=[stopper, checkpoint]).fit(module, *data)
    module.restore_best_weights(checkpoint)


def measure_time_and_loss(train, name, seed, use_loaders):
    create_task, epochs = TASKS[name]
    torch.manual_seed(seed)
    task = create_task()
    with tempfile.TemporaryDirectory() as output_directory:
        seconds = time_call(train, task, epochs, output_directory, use_loaders)
        return seconds, evaluate_split(task, "test")["loss"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[3, 4])
    seeds = parser.parse_args().seeds
    silence_warnings()
    for train in (train_with_fit, train_with_lightning):  # Warm up imports and caches.
        measure_time_and_loss(train, "diabetes", 0, False)
    for use_loaders in (False, True):
        speedups, loss_ratios = [], []
        for name in sorted(HELD_OUT_TASKS):
            for seed in seeds:
                fit_result, lightning_result = (
                    measure_time_and_loss(train, name, seed, use_loaders)
                    for train in (train_with_fit, train_with_lightning)
                )
                speedups.append(lightning_result[0] / fit_result[0])
                loss_ratios.append(fit_result[1] / lightning_result[1])
                print(
                    f"{name}: {fit_result[0]:.2f} s against {lightning_result[0]:.2f}, "
                    f"test loss {loss_ratios[-1] - 1:+.1%}",
                    flush=True,
                )
        speedup, loss = geometric_mean(speedups), geometric_mean(loss_ratios) - 1
        print(f"On {'loaders' if use_loaders else 'tensors'}: {speedup:.2f}x as fast, test loss {loss:+.1%}")
