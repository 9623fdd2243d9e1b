"""Stateful models, losses, data and optimizers for a token classification task with padded sequences."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

WIDTH, CLASS_COUNT, IGNORE_INDEX = 4, 3, -100


class Network(nn.Module):
    """Maps (batch, WIDTH, length) to logits. In eval mode, they do not depend on batch size or padding."""

    def __init__(self, *layers):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 1), *layers, nn.Tanh())
        self.head = nn.Conv1d(WIDTH, CLASS_COUNT, 1)

    def forward(self, x):
        return self.head(self.body(x))


class MaskedLossNetwork(Network):
    def forward(self, x, labels):
        token_losses = F.cross_entropy(super().forward(x), labels, reduction="none")
        return {"loss": token_losses[labels != IGNORE_INDEX].mean()}


class VariationalNetwork(Network):
    """Stores `kl`, a mean over the tokens that are not padding, for the loss to read."""

    def forward(self, x):
        mean = self.body(x)
        self.kl = mean.square().sum(1)[x.any(1)].mean() / 2
        return self.head(mean + torch.randn_like(mean) if self.training else mean)


class PositionCache(nn.Module):
    """Rebuilds a non-persistent buffer for a longer sequence, or for every new length if `is_exact`."""

    def __init__(self, is_exact):
        super().__init__()
        self.is_exact, self.cached_length = is_exact, 0
        self.register_buffer("table", torch.empty(0), persistent=False)

    def forward(self, x):
        length = x.shape[2]
        if length > self.cached_length or (self.is_exact and length != self.cached_length):
            self.cached_length, self.table = length, torch.arange(length).cos()
        return x * self.table[:length]


class AnnealedNoise(nn.Module):
    """Training updates an int, a float, a list and a NumPy array, and the noise depends on all four."""

    def __init__(self):
        super().__init__()
        self.step_count, self.scale, self.means, self.totals = 0, 1.0, [], np.zeros(WIDTH)

    def forward(self, x):
        if not self.training:
            return x
        self.step_count, self.scale = self.step_count + 1, self.scale * 0.9
        self.means.append(x.mean().item())
        self.totals += x.detach().mean((0, 2)).numpy()
        offset = sum(self.means) + float(self.totals.max())
        return x + torch.randn_like(x) * self.scale / self.step_count + 0.01 * offset


class ActNorm(nn.Module):
    """Initializes `bias` from the first batch, in either mode."""

    def __init__(self, is_initialized):
        super().__init__()
        self.bias, self.is_initialized = nn.Parameter(torch.zeros(WIDTH, 1)), is_initialized

    def forward(self, x):
        if not self.is_initialized:
            self.bias.data.copy_(-x.detach().mean((0, 2))[:, None])
            self.is_initialized |= True
        return x + self.bias


MODEL_FACTORIES = {
    "stateless": Network,
    "dropout and batch norm": lambda: Network(nn.BatchNorm1d(WIDTH), nn.Dropout(0.3)),
    "rotary cache": lambda: Network(PositionCache(is_exact=False)),
    "table per length": lambda: Network(PositionCache(is_exact=True)),
    "annealed noise": lambda: Network(AnnealedNoise()),
    "actnorm plain flag": lambda: Network(ActNorm(False)),
    "actnorm buffer flag": lambda: Network(ActNorm(nn.Buffer(torch.tensor(False)))),
    "lazy": lambda: Network(nn.LazyConv1d(WIDTH, 1), nn.LazyBatchNorm1d()),
    "masked loss": MaskedLossNetwork,
    "variational": VariationalNetwork,
}


class RunningScaleLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, output, target):
        loss = F.cross_entropy(output, target)
        if self.training:
            self.scale = self.scale.lerp(loss.detach(), 0.2)
        return loss / self.scale


def create_closure_loss():
    weight = torch.tensor([3.0, 1.0, 0.2])
    return lambda output, target: F.cross_entropy(output, target, weight)


def create_counting_loss(counts_evaluation):
    """Return a loss whose warmup factor, applied only in training, depends on a nonlocal counter."""
    call_count = 0

    def compute_loss(output, target):
        nonlocal call_count
        call_count += counts_evaluation or torch.is_grad_enabled()
        loss = F.cross_entropy(output, target)
        return loss * call_count / (call_count + 3) if torch.is_grad_enabled() else loss

    return compute_loss


LOSS_FACTORIES = {
    "stock": nn.CrossEntropyLoss,
    "class weights": lambda: nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 3.0])),
    "closure": create_closure_loss,
    "running scale": RunningScaleLoss,
    "training call counter": lambda: create_counting_loss(counts_evaluation=False),
    "call counter": lambda: create_counting_loss(counts_evaluation=True),
}


def create_loss(name, model):
    """Ignore `name` if `model` determines the loss."""
    if isinstance(model, VariationalNetwork):
        return lambda output, target: F.cross_entropy(output, target) + model.kl
    return None if isinstance(model, MaskedLossNetwork) else LOSS_FACTORIES[name]()


def create_samples(sample_count, max_length, seed):
    """Return (inputs, labels), sorted by sequence length and padded to `max_length`."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(sample_count, WIDTH, max_length, generator=generator)
    is_padding = torch.arange(max_length) >= torch.linspace(2, max_length, sample_count)[:, None]
    labels = inputs[:, :CLASS_COUNT].argmax(1)
    return inputs.masked_fill(is_padding[:, None], 0), labels.masked_fill(is_padding, IGNORE_INDEX)


def collate_to_longest(samples):
    inputs, labels = map(torch.stack, zip(*samples, strict=True))
    length = (labels != IGNORE_INDEX).sum(1).max()
    return inputs[..., :length].contiguous(), labels[:, :length].contiguous()


class EpochCounterSampler:
    def __init__(self, sample_count):
        self.indices, self.epoch = list(range(sample_count)), 0

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(self.indices, len(self)))


class InPlaceShuffleSampler(EpochCounterSampler):
    def __iter__(self):
        self.indices[:] = [self.indices[index] for index in torch.randperm(len(self))]
        return iter(self.indices)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        yield from self.samples


def create_data(name, tensors, batch_size, is_training=False):
    if name == "tensors":
        return tensors
    dataset, options = TensorDataset(*tensors), {}
    if name in ("stream", "one-pass stream"):
        dataset = Stream(list(dataset) if name == "stream" else iter(dataset))
    elif name == "length-sorted":
        options = {"collate_fn": collate_to_longest}
    elif name in ("workers", "persistent workers"):
        options = {"num_workers": 1, "persistent_workers": name != "workers"}
        options["multiprocessing_context"] = "fork"  # A fork server takes seconds to import torch.
    elif is_training:
        options = {
            "shuffling loader": {"shuffle": True},
            "epoch counter sampler": {"sampler": EpochCounterSampler(len(dataset))},
            "in-place sampler": {"sampler": InPlaceShuffleSampler(len(dataset))},
        }[name]
    return DataLoader(dataset, batch_size, **options)


class Lookahead(torch.optim.Optimizer):
    """As in common wrappers, `state_dict` omits `step_count` and the state of `base_optimizer`."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.base_optimizer, self.step_count = torch.optim.Adam(self.param_groups), 0

    @torch.no_grad()
    def step(self, closure=None):
        self.base_optimizer.step()
        self.step_count += 1
        for parameter in self.param_groups[0]["params"] if self.step_count % 2 == 0 else ():
            slow_weights = self.state[parameter].setdefault("slow_weights", parameter.clone())
            parameter.copy_(slow_weights.lerp_(parameter, 0.5))

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.base_optimizer.param_groups = self.param_groups


OPTIMIZER_FACTORIES = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.2, momentum=0.9),
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.05, foreach=False),
    "wrapper": Lookahead,
}
