"""Time `fit` on typical user workloads against a hand-written loop on the same data objects."""

import copy
import os
import tempfile
from functools import partial

import torch
import torch.nn.functional as F
from ignite.engine import Events
from overheads import create_mlp_task
from timing import (
    Timer,
    compute_median_ratio,
    measure_median_seconds,
    run_alternately,
    run_measurements,
    time_call,
)
from torch.utils.data import DataLoader, TensorDataset, random_split

from ignite_es import EarlyStopping, Task, cross_validate, fit
from ignite_es.reference.classifier import mlp

fit_quietly = partial(fit, device="cpu", verbose=False, curves=False)


def train_plain_loop(task, train, val, epochs):
    """`train()` and `val()` return the batches of one epoch."""
    best_loss = float("inf")
    for _ in range(epochs):
        task.model.train()
        for x, y in train():
            task.optimizer.zero_grad()
            F.cross_entropy(task.model(x), y).backward()
            task.optimizer.step()
        task.model.eval()
        with torch.no_grad():
            loss = sum(F.cross_entropy(task.model(x), y, reduction="sum").item() for x, y in val())
        if loss < best_loss:
            best_loss, _ = loss, copy.deepcopy(task.model.state_dict())


def create_loader_task(widths, train, val, **fields):
    model = mlp(*widths)
    return Task(
        model=model,
        train=train,
        val=val,
        loss=F.cross_entropy,
        optimizer=torch.optim.Adam(model.parameters()),
        **fields,
    )


def measure_cached_dataset():
    from torchvision import datasets, transforms

    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.1307, 0.3081)])
    splits = random_split(datasets.MNIST(os.environ["IGNITE_ES_DATA"], transform=transform), [0.8, 0.2])
    train, val = DataLoader(splits[0], 64, shuffle=True), DataLoader(splits[1], 256)
    create_task = partial(create_loader_task, (784, 256, 128, 10), train, val)
    baseline_seconds = time_call(train_plain_loop, create_task(), train.__iter__, val.__iter__, 10)
    with tempfile.TemporaryDirectory() as run_dir:
        fit_seconds = time_call(
            lambda: fit_quietly(create_task(cache=True), EarlyStopping(None), max_epochs=10, run_dir=run_dir)
        )
    print(
        f"MNIST's Dataset with cache=True: {fit_seconds:.1f} s against {baseline_seconds:.1f} s, "
        f"{baseline_seconds / fit_seconds:.1f}x"
    )


def train_on_tensors(task, epochs):
    (x, y), val_batches = task.train, list(zip(*(tensor.split(256) for tensor in task.val), strict=True))
    train_plain_loop(
        task,
        lambda: ((x[indices], y[indices]) for indices in torch.randperm(len(x)).split(64)),
        lambda: val_batches,
        epochs,
    )


def measure_mlp():
    """`fit` has its defaults, with averaging and `curves.png`."""

    def time_fit(create_task):
        with tempfile.TemporaryDirectory() as run_dir:
            options = {"max_epochs": 8, "average": True, "curves": True, "run_dir": run_dir}
            return time_call(partial(fit_quietly, create_task(), EarlyStopping(None), **options))

    def time_plain_loop(create_task):
        return time_call(train_on_tensors, create_task(), 8)

    for widths, train_size in (((784, 256, 128, 10), 24_000), ((54, 128, 128, 7), 40_000)):
        create_task = partial(create_mlp_task, widths, train_size, train_size // 4)
        functions = partial(time_fit, create_task), partial(time_plain_loop, create_task)
        fit_seconds, baseline_seconds = run_alternately(functions, 5)
        speedup = compute_median_ratio(baseline_seconds, fit_seconds)
        print(f"An MLP of {widths} with default Adam: {speedup:.2f}x a plain loop")


def measure_against_skorch():
    """Both have the same batches, epochs and folds, and write no files."""
    from sklearn.model_selection import cross_val_predict
    from skorch import NeuralNetClassifier

    widths, options = (30, 64, 3), {"device": "cpu", "verbose": False, "run_dir": False}
    create_task = partial(create_mlp_task, widths, 4000, 1000)
    x, y = (tensor.numpy() for tensor in create_task().train)
    net_options = {"criterion": torch.nn.CrossEntropyLoss, "optimizer": torch.optim.Adam, "lr": 0.001}
    net_options |= {"batch_size": 64, "iterator_valid__batch_size": 256, "iterator_train__shuffle": True}
    net = NeuralNetClassifier(lambda: mlp(*widths), max_epochs=10, verbose=0, train_split=None, **net_options)

    def create_fold_task():
        return create_loader_task(widths, (x, y), 0.2, batch_size=64)

    def run_folds():
        cross_validate(create_fold_task, 5, stopping=EarlyStopping(None), max_epochs=10, **options)

    result, _ = fit(create_fold_task, max_epochs=1, **options), net.fit(x, y)
    comparisons = {
        f"predict_proba of {len(inputs)} rows": (
            partial(result.predict_proba, inputs),
            partial(net.predict_proba, inputs),
        )
        for inputs in (x[:10], x.repeat(50, 0))
    }
    comparisons["Five folds"] = run_folds, partial(cross_val_predict, net, x, y, cv=5, method="predict_proba")
    for label, functions in comparisons.items():
        seconds, skorch_seconds = (measure_median_seconds(function, repeats=5) for function in functions)
        speedup = skorch_seconds / seconds
        print(f"{label}: {seconds:.3g} s against skorch's {skorch_seconds:.3g} s, {speedup:.2f}x")


def measure_tiny_fit():
    def run_baseline():
        train_on_tensors(create_task(), 10)

    def time_fit(get_run_dir, curves):
        options = {"max_epochs": 10, "curves": curves, "run_dir": get_run_dir()}
        return time_call(partial(fit_quietly, create_task, EarlyStopping(10), **options))

    create_task = partial(create_mlp_task, (20, 64, 2), 800, 200)
    with tempfile.TemporaryDirectory() as root:
        create_directory = partial(tempfile.mkdtemp, dir=root)
        for label, get_run_dir, curves in (
            ("run_dir=False", lambda: False, False),
            ("a run directory but no curves.png", create_directory, False),
            ("a full run directory", create_directory, True),
        ):
            functions = partial(time_fit, get_run_dir, curves), partial(time_call, run_baseline)
            ratio = compute_median_ratio(*run_alternately(functions, 41))
            print(f"A tiny fit with {label}: {ratio:.2f} times a plain loop")


def measure_spawned_workers():
    data = TensorDataset(torch.randn(12_000, 20), torch.randint(2, [12_000]))
    loader = DataLoader(
        data, 64, shuffle=True, num_workers=1, persistent_workers=True, multiprocessing_context="spawn"
    )
    create_task, timer = partial(create_loader_task, (20, 64, 2), loader, data[:64]), Timer()

    def attach_timer(trainer, _):
        trainer.add_event_handler(Events.EPOCH_COMPLETED, timer.record_timestamp)

    fit_quietly(create_task, EarlyStopping(None), max_epochs=11, run_dir=False, handlers=[attach_timer])
    startup_seconds, baseline_seconds = (
        time_call(train_plain_loop, create_task(), loader.__iter__, lambda: [data[:64]], epochs)
        for epochs in (1, 10)
    )
    fit_seconds = (timer.timestamps[-1] - timer.timestamps[0]) / 10
    print(
        f"Spawned workers: {fit_seconds:.2f} s per epoch against {baseline_seconds / 10:.2f} s; "
        f"startup takes {startup_seconds:.1f} s"
    )


if __name__ == "__main__":
    benchmarks = {
        "mlp": measure_mlp,
        "skorch": measure_against_skorch,
        "tiny_fit": measure_tiny_fit,
        "spawned_workers": measure_spawned_workers,
        "cached_dataset": measure_cached_dataset,
    }
    run_measurements(benchmarks, __doc__)
