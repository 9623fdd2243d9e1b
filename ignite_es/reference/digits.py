"""An MLP on scikit-learn's bundled 8x8 digits (Alpaydin and Kaynak). It trains offline, in seconds."""

import torch

from ignite_es.reference.classifier import create_classification_task, mlp
from ignite_es.reference.datasets import DataDir
from ignite_es.reference.recipe import Recipe
from ignite_es.training.task import Task


def task(data_dir: DataDir = None) -> Task:
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(labels)
    is_test = torch.arange(len(x)) % 5 == 0
    data = {"train": (x[~is_test], y[~is_test]), "val": 0.2, "test": (x[is_test], y[is_test])}
    return create_classification_task("digits", mlp(64, 256, 128, 10), lr=0.003, **data)


RECIPES = {
    "classic": Recipe(task, {"patience": 10}),
    "tuned": Recipe(task).with_auto_stopping(),
}
