"""Benchmark averaging, plateau and refit on three tasks that were not used for tuning."""

import argparse
import tempfile
from statistics import fmean, stdev

import torch
import torch.nn.functional as F
from sklearn.datasets import make_friedman1
from timing import print_header, print_row
from torch import nn

from ignite_es import EarlyStopping, Plateau, Task, fit
from ignite_es.reference import cifar10, cora
from ignite_es.reference.classifier import create_classification_task, mlp


def create_friedman_task():
    """A regression task whose noise alone causes a squared error of 1."""
    x, y = (torch.tensor(array).float() for array in make_friedman1(7000, noise=1, random_state=0))
    x, y, model = 2 * x - 1, y.unsqueeze(1) - 14, mlp(10, 128, 128, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    data = {"train": (x[:2000], y[:2000]), "val": 0.2, "test": (x[2000:], y[2000:])}
    return Task(model=model, loss=F.mse_loss, optimizer=optimizer, **data)


def create_batchnorm_task():
    """A small CNN with BatchNorm on 5,000 of CIFAR-10's training images."""
    (x, y), test = cifar10.load_images(None, train=True), cifar10.load_images(None, train=False)
    layers = []
    for in_channels, out_channels in ((3, 16), (16, 32), (32, 64)):
        layers += [
            nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
        ]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10))
    return create_classification_task(
        "batchnorm", model, 0.003, train=(x[:5000], y[:5000]), val=0.2, test=test
    )


def create_citeseer_task():
    graph = cora.planetoid("CiteSeer")
    return create_classification_task(
        "citeseer", cora.SparseGCN(graph.num_features, 32, 6), 0.01, train=graph, test=graph
    )


#: Maps a task's name to its factory and its test metric.
TASKS = {
    "friedman": (create_friedman_task, "loss"),
    "batchnorm": (create_batchnorm_task, "accuracy"),
    "citeseer": (create_citeseer_task, "accuracy"),
}
SETTINGS = {
    "patience 5": ({}, {}),
    "average": ({}, {"average": True}),
    "average, patience 2": ({"patience": 2}, {"average": True}),
    "plateau": ({}, {"plateau": True}),
    "plateau with rewind": ({}, {"plateau": Plateau(rewind=True)}),
    "refit": ({}, {"refit": True}),
    "average and refit": ({}, {"average": True, "refit": True}),
}


def measure_setting(create_task, metric, stopping, options, seed_count):
    scores, epochs = [], []
    for seed in range(seed_count):
        with tempfile.TemporaryDirectory() as run_dir:
            quiet_options = {"run_dir": run_dir, "verbose": False, "curves": False}
            result = fit(
                create_task, EarlyStopping(**stopping), seed=seed, max_epochs=300, **quiet_options, **options
            )
        scores.append((result.refit or result).test[metric] * (100 if metric == "accuracy" else 1))
        epochs.append(result.stopped_epoch + (result.refit.epochs if result.refit else 0))
    return f"{fmean(scores):.3g} ± {stdev(scores):.2g} in {fmean(epochs):.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seed_count = parser.parse_args().seeds
    print_header("Setting", *(f"{name}: test {metric} in epochs" for name, (_, metric) in TASKS.items()))
    for name, setting in SETTINGS.items():
        print_row(name, *(measure_setting(*task, *setting, seed_count) for task in TASKS.values()))
