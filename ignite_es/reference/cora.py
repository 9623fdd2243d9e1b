"""A GCN on Cora, in the Planetoid split (Sen et al.; Yang, Cohen and Salakhutdinov)."""

import itertools
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ignite_es.reference.classifier import create_classification_task
from ignite_es.reference.datasets import DataDir, import_extra, load_dataset, resolve_data_dir
from ignite_es.reference.recipe import Recipe, create_tuned_recipe
from ignite_es.reference.sparse_gcn import SparseGCN
from ignite_es.training.task import Task

FILE_SUFFIXES = ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index")


class GCN(nn.Module):
    """Standard `GCNConv` layers with ReLU and dropout between them. Returns logits."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        layer_class = import_extra("torch_geometric.nn").GCNConv
        self.layers = nn.ModuleList(layer_class(*pair) for pair in itertools.pairwise(widths))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            x = F.dropout(layer(x, edge_index).relu(), 0.5, self.training)
        return last(x, edge_index)


def planetoid(name: str, data_dir: DataDir = None) -> Any:
    """Return the graph of `"Cora"`, `"CiteSeer"` or `"PubMed"`."""
    root, datasets = resolve_data_dir(data_dir), import_extra("torch_geometric.datasets")
    files = [f"ind.{name.lower()}.{suffix}" for suffix in FILE_SUFFIXES]
    return load_dataset(
        name,
        root / name / "raw",
        files,
        lambda _: datasets.Planetoid(str(root), name)[0],
        root / name / "processed",
    )


def task(data_dir: DataDir = None, network: type[GCN | SparseGCN] = SparseGCN) -> Task:
    graph = planetoid("Cora", data_dir)
    model = network(graph.num_features, 128, 64, int(graph.y.max()) + 1)
    return create_classification_task("cora", model, lr=0.005, train=graph, val=graph, test=graph)


RECIPES = {
    "classic": Recipe(partial(task, network=GCN), {"patience": 3}, {"max_epochs": 300, "eval_every": 5}),
    "tuned": create_tuned_recipe(task, max_epochs=300),
}
