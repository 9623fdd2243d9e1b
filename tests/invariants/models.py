"""The zoo's models, and two whose weights also change outside the optimizer's step."""

import copy

import torch
from torch import nn

from tests import zoo


class MaxNormEmbedding(nn.Module):
    """Each forward pass renormalizes the whole table in place."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(6, 3, max_norm=1.0)

    def forward(self, x):
        return x @ self.table(torch.arange(6))


class MeanTeacher(nn.Module):
    """Trains the student, and validates its frozen moving average."""

    def __init__(self):
        super().__init__()
        self.student = zoo.create_mlp_with()
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, x):
        return self.student(x) if self.training else self.teacher(x)

    @torch.no_grad()
    def update_teacher(self):
        for mean, parameter in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            mean.lerp_(parameter, 0.5)


#: "ddp" is omitted because it needs a process group.
MODEL_FACTORIES = {name: factory for name, factory in zoo.MODEL_FACTORIES.items() if name != "ddp"} | {
    "max norm": MaxNormEmbedding,
    "mean teacher": MeanTeacher,
}


def create_network(name, seed):
    """Return the network without its wrapper, and leave the global RNG state unchanged."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return MODEL_FACTORIES[name]()


def wrap_network(name, network):
    return zoo.WRAPPERS[name](network) if name in zoo.WRAPPERS else network
