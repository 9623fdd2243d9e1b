"""Kill training runs at random times, and verify that no saved state is lost.

After each SIGKILL, `best.pt` and `last.pt` must load, and the saved step count must not decrease. Each run is
resumed until it ends, and must then be bitwise equal to an uninterrupted run.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ignite_es import EarlyStopping, Plateau, Task, fit


def create_task():
    x = torch.randn(400, 20)
    y = (x[:, :4] + torch.randn(400, 4) / 2).argmax(1)
    layers = [nn.Linear(20, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 4)]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), 3e-4)
    train = DataLoader(TensorDataset(x, y), 32, shuffle=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    return Task(
        model=model, train=train, val=0.2, loss=F.cross_entropy, optimizer=optimizer, scheduler=scheduler
    )


def run_training(run_dir, seed):
    # Odd seeds store the best weights only on disk, with synchronous writes. Even seeds write asynchronously.
    stopper = EarlyStopping(8, in_memory=seed % 2 == 0)
    options = {"average": True, "plateau": Plateau(rewind=True), "eval_every_steps": 7, "max_epochs": 80}
    fit(
        create_task,
        stopper,
        seed=seed,
        run_dir=run_dir,
        resume=True,
        device="cpu",
        curves=False,
        verbose=False,
        **options,
    )


def read_saved_steps(run_dir):
    """Return the step count in `last.pt`. Both `best.pt` and `last.pt` must load."""
    best, last = (
        torch.load(path, weights_only=True) if path.exists() else None
        for path in (run_dir / "best.pt", run_dir / "last.pt")
    )
    if last and last["stopper"]["best_epoch"] and best is None:
        raise SystemExit(f"{run_dir} has lost its best weights.")
    return last["ranks"][0]["epochs"]["steps"] if last else 0


def assert_runs_equal(run_dir, reference_dir):
    def load_tensors(directory):
        last = torch.load(directory / "last.pt", weights_only=True)["shared"]
        best = torch.load(directory / "best.pt", weights_only=True)
        return [best, last["task"]["model"], last["task"]["optimizers"][0]["state"], last["averaging"]]

    torch.testing.assert_close(load_tensors(run_dir), load_tensors(reference_dir), rtol=0, atol=0)
    if (run_dir / "history.csv").read_text() != (reference_dir / "history.csv").read_text():
        raise SystemExit(f"The history of {run_dir} differs from that of an uninterrupted run.")
    if temporary_files := list(run_dir.glob(".*.partial")):
        raise SystemExit(f"Temporary files are left: {temporary_files}")


def run_soak_test(root, target_kill_count):
    rng, kill_count, seed = random.Random(0), 0, 0
    while kill_count < target_kill_count:
        run_dir, reference_dir, steps = root / f"killed-{seed}", root / f"uninterrupted-{seed}", 0
        start = time.perf_counter()
        run_training(reference_dir, seed)
        duration = time.perf_counter() - start
        while True:
            process = multiprocessing.get_context("fork").Process(target=run_training, args=(run_dir, seed))
            process.start()
            process.join(rng.uniform(0, 0.7 * duration) if kill_count < target_kill_count else None)
            process.kill()
            process.join()
            if process.exitcode == 0:
                break
            if process.exitcode > 0:
                raise SystemExit(f"The run in {run_dir} failed to resume.")
            kill_count, previous_steps, steps = kill_count + 1, steps, read_saved_steps(run_dir)
            if steps < previous_steps:
                raise SystemExit(
                    f"The saved step count in {run_dir} decreased from {previous_steps} to {steps}."
                )
        assert_runs_equal(run_dir, reference_dir)
        seed += 1
    print(f"{kill_count} kills, nothing lost: all {seed} runs equal their uninterrupted counterparts.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_soak_test(Path(temporary_directory), parser.parse_args().kills)
