"""The data, networks and optimizers from which the suite's tasks are built."""

import itertools
import re
from functools import cache, partial
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from workloads import NodeClassifier

from ignite_es import Task
from ignite_es.reference import cifar10, cora, mnist


def create_task(model, create_optimizer, data, sizes, loss=F.cross_entropy, create_scheduler=None, **fields):
    """Split `data` randomly into `sizes`, so the seed also selects the samples."""
    split_indices = torch.randperm(len(data[0]))[: sum(sizes)].split(sizes)
    splits = {
        name: tuple(tensor[indices] for tensor in data)
        for name, indices in zip(("train", "val", "test"), split_indices, strict=True)
    }
    optimizer = create_optimizer(model.parameters())
    return Task(
        model=model,
        optimizer=optimizer,
        scheduler=create_scheduler and create_scheduler(optimizer),
        loss=loss,
        **splits | fields,
    )


def configure_adam(lr, **options):
    return partial(Adam, lr=lr, fused=True, **options)


def configure_sgd(lr, **options):
    return partial(SGD, lr=lr, momentum=0.9, fused=True, **options)


@cache
def load_small_mnist():
    x, y = mnist.load_images(None, train=True)
    return F.avg_pool2d(x, 2), y


@cache
def load_small_cifar10():
    x, y = cifar10.load_images(None, train=True)
    return F.avg_pool2d(x, 2), y


def standardize_table(x, y):
    x, y = torch.tensor(x).float(), torch.tensor(y)
    y = ((y - y.mean()) / y.std()).float()[:, None] if y.is_floating_point() else y.long()
    return (x - x.mean(0)) / x.std(0).clamp(min=1e-3), y


def add_label_noise(y, fraction, class_count):
    return torch.where(torch.rand(len(y)) < fraction, torch.randint(class_count, y.shape), y)


def create_cnn(in_channels, class_count):
    blocks = [
        (nn.Conv2d(block_in, block_out, 3, stride, 1), nn.BatchNorm2d(block_out), nn.ReLU())
        for block_in, block_out, stride in ((in_channels, 16, 2), (16, 32, 2), (32, 32, 1))
    ]
    return nn.Sequential(*itertools.chain(*blocks), nn.Flatten(), nn.Linear(512, class_count))


class RandomFlipAndShift(nn.Module):
    def forward(self, x):
        if not self.training:
            return x
        x = torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(3), x)
        return x.roll(torch.randint(-2, 3, [2]).tolist(), (2, 3))


@cache
def load_character_windows(context_length=8):
    text = " ".join(" ".join(sorted(set(topics.values()))).lower().split())
    codes = torch.tensor(list(re.sub("[^a-z ]", "`", text).replace(" ", "{").encode())) - ord("`")
    windows = codes.unfold(0, context_length + 1, context_length + 1)
    return windows[:, :-1], windows[:, -1]


class CharacterGRU(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(28, 16)
        self.gru = nn.GRU(16, 64, batch_first=True)
        self.head = nn.Linear(64, 28)

    def forward(self, x):
        return self.head(self.gru(self.embed(x))[1][0])


class SequenceRegressor(nn.Module):
    def __init__(self, recurrent_type):
        super().__init__()
        self.recurrent, self.head = recurrent_type(2, 16, batch_first=True), nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.recurrent(x)[0][:, -1])


class MatrixFactorization(nn.Module):
    """Its small initial factors make the loss fall in stages, one for each singular value."""

    def __init__(self, size, rank):
        super().__init__()
        self.factors = nn.Parameter(0.01 * torch.randn(2, size, rank))

    def forward(self, indices):
        return (self.factors[0, indices[:, 0]] * self.factors[1, indices[:, 1]]).sum(1, keepdim=True)


def create_citation_task(name, create_optimizer):
    graph = cora.planetoid(name)
    nodes = {split: graph[f"{split}_mask"].nonzero().flatten() for split in ("train", "val", "test")}
    model = NodeClassifier(cora.SparseGCN(graph.num_features, 32, int(graph.y.max()) + 1), graph)
    splits = {split: (indices, graph.y[indices]) for split, indices in nodes.items()}
    return Task(
        model=model,
        optimizer=create_optimizer(model.parameters()),
        loss=F.cross_entropy,
        batch_size=1000,
        **splits,
    )


def configure_cosine_decay(epochs):
    return partial(lr_scheduler.CosineAnnealingLR, T_max=epochs)


def configure_warmup(epochs):
    return partial(lr_scheduler.LinearLR, start_factor=0.02, total_iters=epochs)
