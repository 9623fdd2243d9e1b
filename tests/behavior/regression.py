"""A small regression problem that overfits, with fixed batches."""

import copy
from contextlib import contextmanager

import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Loss
from torch import nn
from torch.nn.functional import mse_loss

_generator = torch.Generator().manual_seed(0)
X = torch.randn(96, 10, generator=_generator)
Y = X[:, :1].sin() + 0.5 * torch.randn(96, 1, generator=_generator)
TRAIN_BATCHES, VAL_BATCHES = list(zip(X[:32].split(8), Y[:32].split(8), strict=True)), [(X[32:], Y[32:])]


def create_model(seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1))


@torch.no_grad()
def compute_loss(model):
    return mse_loss(model(X[32:]), Y[32:]).item()


def train_epoch(model, optimizer, after_step=lambda: None):
    for inputs, target in TRAIN_BATCHES:
        optimizer.zero_grad()
        mse_loss(model(inputs), target).backward()
        optimizer.step()
        with torch.no_grad():
            after_step()


def create_engines(lr=0.02, interval=1):
    model = create_model()
    optimizer = torch.optim.Adam(model.parameters(), lr)
    trainer = create_supervised_trainer(model, optimizer, mse_loss)
    evaluator = create_supervised_evaluator(model, {"loss": Loss(mse_loss)})
    trainer.add_event_handler(Events.EPOCH_COMPLETED(every=interval), lambda: evaluator.run(VAL_BATCHES))
    return model, optimizer, trainer, evaluator


class ExternalEMA:
    """An average that is swapped in through `.data`, as the common EMA libraries do."""

    def __init__(self, model):
        self.model, self.average, self.backup = model, copy.deepcopy(model).requires_grad_(False), None

    def update(self):
        for mean, parameter in zip(self.average.parameters(), self.model.parameters(), strict=True):
            mean.lerp_(parameter.detach(), 0.2)

    def swap_in(self):
        self.backup = copy.deepcopy(self.model.state_dict())
        self._load(self.average.state_dict())

    def swap_out(self):
        self._load(self.backup)

    @contextmanager
    def apply(self):
        self.swap_in()
        yield
        self.swap_out()

    def _load(self, state):
        for name, parameter in self.model.named_parameters():
            parameter.data.copy_(state[name])
