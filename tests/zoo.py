"""Models that are hard to copy, average or restore. Each maps 6 features to 3 classes."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations, prune


def create_mlp_with(*layers):
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), *layers, nn.Linear(8, 3))


def create_tied_model():
    model = create_mlp_with(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model[4].weight = model[2].weight
    return model


class LazyModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.LazyLinear(3), nn.LazyLinear(3)

    def forward(self, x):
        return self.used(x)


class SparseModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.EmbeddingBag(12, 3, sparse=True)
        self.register_buffer("mix", torch.rand(3, 3).to_sparse())

    def forward(self, x):
        return torch.sparse.mm(self.mix, self.table((x > 0) * 6 + torch.arange(6, device=x.device)).T).T


class HalfPrecisionLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(self.weight.dtype)).float()


class ExtraStateLinear(nn.Linear):
    """Its output depends on a list that training changes in place."""

    def __init__(self):
        super().__init__(6, 3)
        self.scale = [1.0]

    def forward(self, x):
        self.scale[0] *= 1.02 if self.training else 1
        return super().forward(x) * self.scale[0]

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state


class LazyCacheLinear(nn.Linear):
    """Caches a derived weight at its first call in eval mode, and clears it in `train()`."""

    cache = None

    def train(self, mode=True):
        self.cache = None if mode else self.cache
        return super().train(mode)

    def forward(self, x):
        if self.training:
            return super().forward(x)
        self.cache = self.weight.detach().clone() if self.cache is None else self.cache
        return F.linear(x, self.cache, self.bias)


class EagerCacheLinear(LazyCacheLinear):
    """Computes the cache in `eval()` itself."""

    def train(self, mode=True):
        super().train(mode)
        self.cache = None if mode else self.weight.detach().clone()
        return self


MODEL_FACTORIES = {
    "batch norm": lambda: create_mlp_with(nn.BatchNorm1d(8), nn.Dropout(0.2)),
    "spectral norm": lambda: create_mlp_with(parametrizations.spectral_norm(nn.Linear(8, 8))),
    "spectral norm by hook": lambda: create_mlp_with(nn.utils.spectral_norm(nn.Linear(8, 8))),
    "weight norm": lambda: create_mlp_with(parametrizations.weight_norm(nn.Linear(8, 8))),
    "pruned": lambda: create_mlp_with(prune.random_unstructured(nn.Linear(8, 8), "weight", 0.5)),
    "tied": create_tied_model,
    "frozen": lambda: create_mlp_with(nn.Linear(8, 8).requires_grad_(False)),
    "lazy": LazyModel,
    "sparse": SparseModel,
    "bfloat16": lambda: HalfPrecisionLinear(6, 3, dtype=torch.bfloat16),
    "float16": lambda: HalfPrecisionLinear(6, 3, dtype=torch.float16),
    "extra state": ExtraStateLinear,
    "cached": lambda: LazyCacheLinear(6, 3),
    "cached at once": lambda: EagerCacheLinear(6, 3),
    "compiled": lambda: create_mlp_with(nn.BatchNorm1d(8)),
    "ddp": lambda: create_mlp_with(nn.BatchNorm1d(8)),
}
WRAPPERS = {"compiled": lambda model: torch.compile(model, backend="eager"), "ddp": DistributedDataParallel}


def create_wrapped_model(name):
    return WRAPPERS.get(name, lambda model: model)(MODEL_FACTORIES[name]())


class ScheduleFreeSGD(torch.optim.SGD):
    """Mimics schedule-free optimizers: the parameters have different values in train and eval mode."""

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, lr)
        self.param_groups[0]["train_mode"] = False
        self.register_step_pre_hook(lambda *_: None if self.param_groups[0]["train_mode"] else 1 / 0)

    def train(self):
        self._set_mode(True, 2)

    def eval(self):
        self._set_mode(False, 0.5)

    @torch.no_grad()
    def _set_mode(self, mode, factor):
        (group,) = self.param_groups
        for parameter in group["params"] if group["train_mode"] != mode else ():
            parameter.mul_(factor)
        group["train_mode"] = mode
