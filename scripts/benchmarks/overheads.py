"""Measure the time overhead of ignite_es. Pass measurement names, or none for all."""

import copy
import subprocess
import sys
import tempfile
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from timing import compute_median_ratio, measure_median_seconds, run_alternately, run_measurements, time_call

from ignite_es import EarlyStopping, Task, fit
from ignite_es.reference.classifier import mlp


def fit_quietly(task, **options):
    with tempfile.TemporaryDirectory() as directory:
        return fit(
            task, EarlyStopping(None), run_dir=directory, device="cpu", verbose=False, curves=False, **options
        )


def create_mlp_task(widths, train_size, val_size, batch_size=64):
    model = mlp(*widths)
    x = torch.randn(train_size + val_size, widths[0])
    y = torch.randint(widths[-1], (train_size + val_size,))
    data = {
        "train": (x[:train_size], y[:train_size]),
        "val": (x[train_size:], y[train_size:]),
        "batch_size": batch_size,
    }
    return Task(model=model, loss=F.cross_entropy, optimizer=torch.optim.Adam(model.parameters()), **data)


def measure_check():
    stopper = EarlyStopping(10**9)
    blocks = [time_call(lambda: [stopper(1.0) for _ in range(10**5)]) * 10 for _ in range(10)]
    print(f"A check in a plain loop: {blocks[0]:.1f} µs at first, {blocks[-1]:.1f} µs after 900,000")

    def time_engine_run(with_stopper):
        trainer = Engine(lambda *_: None)
        evaluator = Engine(lambda engine, _: engine.state.metrics.update(loss=1.0))
        data = [0]
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(data))
        if with_stopper:
            EarlyStopping(10**9).attach(trainer, evaluator, None)
        return time_call(lambda: trainer.run([0], 20_000)) * 50

    results = run_alternately([partial(time_engine_run, True), partial(time_engine_run, False)], 5)
    microseconds = median(total - baseline for total, baseline in zip(*results, strict=True))
    print(f"A check on engines: {microseconds:.1f} µs")


def measure_help():
    command = [sys.executable, "-m", "ignite_es", "--help"]
    print(f"--help: {measure_median_seconds(subprocess.check_output, command, repeats=11):.3f} s")


def measure_outside_training():
    code = """
import sys, time, torch
torch.optim.Adam([torch.zeros(1)])  # Imports the rest of torch.
start = time.perf_counter()
from ignite_es import reference
recipe = reference.get_recipe("digits")
before = time.perf_counter()
task = recipe.task()
loading = time.perf_counter() - before
from ignite_es import EarlyStopping, fit
result = fit(task, EarlyStopping(**recipe.stopping), run_dir=sys.argv[1], verbose=False, **recipe.options)
print(time.perf_counter() - start - loading - result.train_seconds)
"""
    with tempfile.TemporaryDirectory() as directory:
        times = [
            float(subprocess.check_output([sys.executable, "-c", code, f"{directory}/{n}"])) for n in range(5)
        ]
    print(f"Outside training, importing torch and loading data: {median(times):.2f} s")


def time_fit(create_task, **options):
    return fit_quietly(create_task(), **options).train_seconds


def measure_against_plain_loop():
    def train_plain_loop(task, epochs):
        (x, y), best_loss = task.train, float("inf")
        for _ in range(epochs):
            task.model.train()
            for indices in torch.randperm(len(x)).split(task.batch_size):
                task.optimizer.zero_grad()
                F.cross_entropy(task.model(x[indices]), y[indices]).backward()
                task.optimizer.step()
            with torch.no_grad():
                loss = F.cross_entropy(task.model.eval()(task.val[0]), task.val[1]).item()
            if loss < best_loss:
                best_loss, _ = loss, copy.deepcopy(task.model.state_dict())

    def time_plain_loop(create_task, epochs):
        return time_call(train_plain_loop, create_task(), epochs)

    for widths, train_size, epochs in (
        ((784, 256, 128, 10), 48_000, 2),
        ((100, 128, 64, 10), 20_000, 8),
        ((20, 32, 2), 2000, 100),
    ):
        create_task = partial(create_mlp_task, widths, train_size, train_size // 4)
        functions = (
            partial(time_fit, create_task, max_epochs=epochs),
            partial(time_plain_loop, create_task, epochs),
        )
        overhead = compute_median_ratio(*run_alternately(functions, 9)) - 1
        print(f"fit against a plain loop, MLP {widths} on {train_size} samples: {overhead:+.1%}")


def measure_background_validation():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # One core each for training and validation.
    create_task = partial(create_mlp_task, (512, 1024, 1024, 10), 4096, batch_size=256)
    functions = [
        partial(time_fit, partial(create_task, 14_336), max_epochs=15, validate_on=device)
        for device in (None, "cpu")
    ]
    sequential_seconds, concurrent_seconds = map(median, run_alternately(functions, 3))
    training_only_seconds = time_fit(partial(create_task, 1), max_epochs=15)
    torch.set_num_threads(thread_count)
    print(
        f"Validation ({1 - training_only_seconds / sequential_seconds:.0%} of the time) in the background: "
        f"{sequential_seconds / concurrent_seconds:.2f}x"
    )


MEASUREMENTS = {
    "check": measure_check,
    "help_text": measure_help,
    "outside_training": measure_outside_training,
    "against_bare_loop": measure_against_plain_loop,
    "background": measure_background_validation,
}

if __name__ == "__main__":
    run_measurements(MEASUREMENTS, __doc__)
