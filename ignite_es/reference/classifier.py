"""Task and model constructors shared by the reference tasks."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from ignite.metrics import Accuracy
from torch import nn

from ignite_es.training.task import Task


def create_classification_task(name: str, model: nn.Module, lr: float, **data: Any) -> Task:
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    metrics = {"accuracy": Accuracy()}
    return Task(name=name, model=model, loss=F.cross_entropy, optimizer=optimizer, metrics=metrics, **data)


def mlp(*widths: int) -> nn.Sequential:
    """Return a flatten layer followed by linear layers with ReLU between them."""
    layers: list[nn.Module] = [nn.Flatten()]
    for in_features, out_features in itertools.pairwise(widths):
        layers += [nn.Linear(in_features, out_features), nn.ReLU()]
    return nn.Sequential(*layers[:-1])
