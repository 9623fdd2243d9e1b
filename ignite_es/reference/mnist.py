"""An MLP on MNIST (LeCun, Cortes and Burges)."""

from torch import Tensor, nn

from ignite_es.reference.classifier import create_classification_task, mlp
from ignite_es.reference.datasets import (
    DataDir,
    import_extra,
    load_dataset,
    normalize_pixels,
    resolve_data_dir,
)
from ignite_es.reference.recipe import Recipe, create_tuned_recipe
from ignite_es.training.task import Task

FILES = [f"{split}-{kind}-ubyte" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


def create_model() -> nn.Module:
    return mlp(784, 256, 128, 10)


def load_images(data_dir: DataDir, train: bool) -> tuple[Tensor, Tensor]:
    root, datasets = resolve_data_dir(data_dir), import_extra("torchvision.datasets")
    data = load_dataset(
        "MNIST", root / "MNIST/raw", FILES, lambda download: datasets.MNIST(root, train, download=download)
    )
    return normalize_pixels(data.data.unsqueeze(1), 0.1307, 0.3081), data.targets


def task(data_dir: DataDir = None) -> Task:
    train, test = load_images(data_dir, train=True), load_images(data_dir, train=False)
    return create_classification_task(
        "mnist", create_model(), lr=0.001, train=train, val=0.2, test=test, eval_batch_size=1000
    )


RECIPES = {
    "classic": Recipe(task, {"patience": 10}, {"max_epochs": 100}),
    "tuned": create_tuned_recipe(task, max_epochs=100, precision="auto"),
}
