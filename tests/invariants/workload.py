"""The user's training code, which is the same in every host, and a record of what it computes."""

import copy
from contextlib import contextmanager
from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parameter import is_lazy

from tests.invariants.models import MeanTeacher, create_network, wrap_network
from tests.invariants.scenario import CHECKPOINT_RESUMES, STEPS_PER_EPOCH

BATCH_SIZE, VALIDATION_BATCH_COUNT = 16, 2
FIRST_PRUNED_STEP, CLAMP_LIMIT = 3, 0.25


class InjectedError(RuntimeError):
    pass


class Validation(NamedTuple):
    step: int
    score: float
    loss_bias: torch.Tensor


def copy_weights(state):
    """Return a copy of a `state_dict`, without uninitialized tensors and the prefix of `torch.compile`."""
    return {
        name.replace("_orig_mod.", ""): value.detach().clone() if torch.is_tensor(value) else copy.copy(value)
        for name, value in state.items()
        if not is_lazy(value)
    }


def create_batches(count, generator):
    inputs = torch.randn(count, BATCH_SIZE, 6, generator=generator)
    return [(x, (x[:, :3] + x[:, 3:]).argmax(1)) for x in inputs]


class Workload:
    """Has its own data and step count, so that a host only determines when each method is called.

    Args:
        model: An earlier run's model, to initialize again and reuse.
    """

    def __init__(self, scenario, fold=0, model=None):
        self.scenario, self.fold, self._seed = scenario, fold, scenario.seed + 100 * fold
        self.network = create_network(scenario.model, self._seed)
        if model is not None:
            reused = getattr(model["network"], "_orig_mod", model["network"])
            reused.load_state_dict(self.network.state_dict())
            self.network = reused
        #: Every host's module has the network under this name, so all state dicts have the same keys.
        self.model = model or nn.ModuleDict({"network": wrap_network(scenario.model, self.network)})
        self.loss_bias = nn.Parameter(torch.zeros(3), requires_grad=scenario.loss_parameters)
        self._trainable = {n: p for n, p in self.network.named_parameters() if p.requires_grad}
        parameters = [*self._trainable.values(), *[self.loss_bias] * scenario.loss_parameters]
        groups = [parameters] if scenario.optimizers == "single" else [parameters[::2], parameters[1::2]]
        self.optimizers = [torch.optim.SGD(group, lr=0.2, momentum=0.5) for group in groups]
        generator = torch.Generator().manual_seed(self._seed)
        self._training_batches = create_batches(STEPS_PER_EPOCH, generator)
        self._validation_batches = create_batches(VALIDATION_BATCH_COUNT, generator)
        self.step, self._ema, self._ema_backup, self._batch_losses = 0, {}, {}, []
        #: The state after each step, and each completed validation.
        self.step_states, self.validations = {}, []
        self.interrupt_step = None
        torch.default_generator.manual_seed(self._seed)

    @property
    def constrained_name(self):
        return next(name for name in self._trainable if "bias" not in name)

    @property
    def should_terminate(self):
        return self.scenario.fault == "terminate" and self.step >= self.scenario.fault_step

    def compute_training_loss(self):
        scenario, (x, y) = self.scenario, self._training_batches[self.step % STEPS_PER_EPOCH]
        if scenario.follow_up in CHECKPOINT_RESUMES:  # Few hosts save the RNG state.
            torch.default_generator.manual_seed(self._seed + self.step)
        if self.step + 1 == self.interrupt_step:
            raise KeyboardInterrupt
        if self.step + 1 == scenario.fault_step:
            self._raise_fault("")
        if scenario.divergence_epoch and self.step >= scenario.divergence_epoch * STEPS_PER_EPOCH:
            y = (y + 1) % 3
        loss = F.cross_entropy(self.model.train()["network"](x) + self.loss_bias, y)
        return loss * torch.nan if scenario.fault == "nan" and self.step + 1 >= scenario.fault_step else loss

    def run_step(self):
        for optimizer in self.optimizers:
            with self._toggle_optimizer(optimizer):
                optimizer.zero_grad()
                (loss := self.compute_training_loss()).backward()
                optimizer.step()
        self.finish_step()
        return loss.item()

    @torch.no_grad()
    def finish_step(self):
        self.step += 1
        self.apply_constraint(self._trainable[self.constrained_name], self.step)
        if isinstance(self.network, MeanTeacher):
            self.network.update_teacher()
        for name, parameter in self._trainable.items() if self.scenario.user_ema else ():
            if not is_lazy(parameter):
                self._ema[name] = self._ema.get(name, parameter).lerp(parameter, 0.5)
        self.step_states[self.step] = {
            "weights": copy_weights(self.model.state_dict()),
            "optimizer state": [copy.deepcopy(item.state_dict()["state"]) for item in self.optimizers],
            "lr": [item.param_groups[0]["lr"] for item in self.optimizers],
            "user state": self.state_dict(),
        }

    def apply_constraint(self, weight, step):
        if self.scenario.constraint == "prune" and step >= FIRST_PRUNED_STEP:
            weight[::2] = 0
        elif self.scenario.constraint == "clamp":
            weight.clamp_(-CLAMP_LIMIT, CLAMP_LIMIT)
        return weight

    def swap_in_ema(self):
        self._ema_backup = {name: self._trainable[name].detach().clone() for name in self._ema}
        self._assign_data(self._ema)

    def swap_out_ema(self):
        self._assign_data(self._ema_backup)

    @contextmanager
    def use_ema(self):
        self.swap_in_ema()
        try:
            yield
        finally:
            self.swap_out_ema()

    @torch.no_grad()
    def validate_batch(self, index):
        torch.rand(1)  # A DataLoader also advances the global RNG.
        if index and self.step >= self.scenario.fault_step:
            self._raise_fault(" in validation")
        x, y = self._validation_batches[index]
        loss = F.cross_entropy(self.model["network"](x) + self.loss_bias, y)
        self._batch_losses[index:] = [loss.item()]
        if index == VALIDATION_BATCH_COUNT - 1:
            self.validations.append(Validation(self.step, fmean(self._batch_losses), self.loss_bias.clone()))
        return loss

    @torch.no_grad()
    def compute_score(self, network, loss_bias):
        """Validate `network` without recording it."""
        network.eval()
        return fmean(F.cross_entropy(network(x) + loss_bias, y).item() for x, y in self._validation_batches)

    def load_fresh_network(self, weights):
        """Raise `KeyError` if `weights` lack an entry, except for those that `keep="trainable"` omits."""
        network = create_network(self.scenario.model, self._seed)
        state = {name.removeprefix("network."): value for name, value in copy_weights(weights).items()}
        optional_names = {
            name
            for name, parameter in network.named_parameters()
            if name.startswith("unused.")
            or (self.scenario.keep == "trainable" and not parameter.requires_grad)
        }
        if unmatched := (network.state_dict().keys() ^ state.keys()) - optional_names:
            raise KeyError(f"Missing or unexpected keys: {sorted(unmatched)}")
        network.load_state_dict(state, strict=False)
        return network

    def state_dict(self):
        """Return what the user must add to a checkpoint."""
        return {"step": self.step, "ema": dict(self._ema), "loss_bias": self.loss_bias.detach().clone()}

    def load_state_dict(self, state):
        self.step, self._ema = state["step"], dict(state["ema"])
        self.loss_bias.data.copy_(state["loss_bias"])

    def _assign_data(self, values):
        """Write through `.data`, which leaves the version counters unchanged, as torch-ema does."""
        for name, value in values.items():
            self._trainable[name].data.copy_(value)
        if values:  # Clear caches of the previous weights.
            is_training = self.network.training
            self.network.train().train(is_training)

    def _raise_fault(self, suffix):
        if self.scenario.fault == f"error{suffix}":
            raise InjectedError
        if self.scenario.fault == f"interrupt{suffix}":
            raise KeyboardInterrupt

    @contextmanager
    def _toggle_optimizer(self, optimizer):
        others = [item for item in self.optimizers if item is not optimizer]
        is_toggled = self.scenario.optimizers == "toggled"
        parameters = [p for item in others for p in item.param_groups[0]["params"]] if is_toggled else []
        for parameter in parameters:
            parameter.requires_grad = False
        try:
            yield
        finally:
            for parameter in parameters:
                parameter.requires_grad = True
