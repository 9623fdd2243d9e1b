"""What a live model has besides its `state_dict`: training modes, autocast settings and tensor addresses."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ignite_es.weights.tensors import is_plain

Modes = dict[nn.Module, bool]


def get_training_modes(model: nn.Module) -> Modes:
    """Return each module's `training` flag, parents before children."""
    return {module: module.training for module in model.modules()}


def set_training_modes(modes: Modes) -> None:
    for module, is_training in modes.items():
        if module.training != is_training:
            module.train(is_training)


def set_training(model: nn.Module, training: bool) -> None:
    with suppress(NotImplementedError):  # An exported module has no modes.
        model.train(training)


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    previous_modes = get_training_modes(model)
    try:
        set_training(model, False)
        yield
    finally:
        set_training_modes(previous_modes)


@contextmanager
def replacing_weights(model: nn.Module, training: bool) -> Iterator[None]:
    """Put the model into the mode that the new weights were copied in, and restore its modes afterwards.

    A module may derive a cache or merge an adapter in eval mode, and undo that in `train()`. The model
    therefore passes through training mode before its modes are restored.
    """
    modes = get_training_modes(model)
    try:
        set_training(model, training)
        yield
    finally:
        set_training(model, True)
        set_training_modes(modes)
        torch.clear_autocast_cache()


class EvaluationSettings:
    """The current training modes, gradient mode and autocast settings."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._modes = model, get_training_modes(model)
        self._is_inference, self._is_grad_enabled = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        device_types = {"cpu", *(parameter.device.type for parameter in model.parameters())}
        self._autocast_settings = [
            (device_type, torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type))
            for device_type in filter(torch.amp.is_autocast_available, device_types)
        ]

    @contextmanager
    def apply(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(set_training_modes, get_training_modes(self._model))
            set_training_modes(self._modes)
            stack.enter_context(torch.inference_mode(self._is_inference))
            stack.enter_context(torch.set_grad_enabled(self._is_grad_enabled))
            for settings in self._autocast_settings:
                stack.enter_context(torch.autocast(*settings))
            yield


class TensorGuard:
    """Detects that a model's tensors were replaced, much faster than `named_parameters` lists them."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._signature = self._compute_signature()

    def is_valid(self) -> bool:
        return self._signature is not None and self._signature == self._compute_signature()

    def _compute_signature(self) -> list[Any] | None:
        """Return `None` for sharded, lazy or sparse tensors, which have no single address."""
        signature: list[Any] = [id(child) for module in self._modules for child in module._modules.values()]
        tables = (
            table.values() for module in self._modules for table in (module._parameters, module._buffers)
        )
        for tensor in (tensor for table in tables for tensor in table if tensor is not None):
            if not is_plain(tensor):
                return None
            signature += tensor.data_ptr(), tensor.shape, tensor.requires_grad
        return signature


def list_parameters(optimizers: Sequence[Optimizer]) -> list[torch.Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))


def fork_model_rng(model: nn.Module) -> AbstractContextManager[None]:
    """Restore torch's RNG states afterwards, so that training does not depend on an extra validation."""
    return torch.random.fork_rng({p.device.index for p in model.parameters() if p.is_cuda})
