"""A CNN on CIFAR-10 (Krizhevsky, Nair and Hinton)."""

import torch
from torch import Tensor, nn

from ignite_es.reference.classifier import create_classification_task
from ignite_es.reference.datasets import (
    DataDir,
    import_extra,
    load_dataset,
    normalize_pixels,
    resolve_data_dir,
)
from ignite_es.reference.recipe import Recipe, create_tuned_recipe
from ignite_es.training.task import Task

FILES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch", "batches.meta"]


def create_model() -> nn.Module:
    # Max pooling commutes with ReLU, and pooling first leaves ReLU a quarter of the elements.
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(4096, 512), nn.ReLU(), nn.Dropout(0.25), nn.Linear(512, 10)),
    )


def load_images(data_dir: DataDir, train: bool) -> tuple[Tensor, Tensor]:
    root, datasets = resolve_data_dir(data_dir), import_extra("torchvision.datasets")
    directory = root / "cifar-10-batches-py"
    data = load_dataset(
        "CIFAR-10", directory, FILES, lambda download: datasets.CIFAR10(root, train, download=download)
    )
    return normalize_pixels(torch.from_numpy(data.data).permute(0, 3, 1, 2), 0.5, 0.5), torch.tensor(
        data.targets
    )


def task(data_dir: DataDir = None) -> Task:
    train, test = load_images(data_dir, train=True), load_images(data_dir, train=False)
    return create_classification_task(
        "cifar10", create_model(), lr=0.001, train=train, val=0.2, test=test, eval_batch_size=128
    )


_CLASSIC = {"max_epochs": 50, "channels_last": True}
RECIPES = {
    "classic": Recipe(task, {"patience": 7, "monitor": "accuracy"}, _CLASSIC),
    "tuned": create_tuned_recipe(task, **_CLASSIC, precision="auto"),
}
