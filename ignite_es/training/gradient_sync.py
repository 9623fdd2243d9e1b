"""Keeps the model replicas on all ranks in sync."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ignite_es.utils import distributed
from ignite_es.weights.tensors import is_sharded

_UNUSED, _DENSE, _SPARSE = range(3)


class GradientSynchronizer:
    """Averages across ranks the gradients that the user's DDP or FSDP wrapper does not.

    DDP registers its parameters at construction, so it misses those that are unfrozen later. It also fails on
    unused parameters, and only tracks calls to `forward`, which a custom step may bypass.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._ddp_modules = [
            module for module in model.modules() if isinstance(module, DistributedDataParallel)
        ]
        self._fsdp_modules = [
            module for module in model.modules() if hasattr(module, "set_requires_gradient_sync")
        ]
        self._ddp_parameters = {p for ddp in self._ddp_modules for p in ddp.parameters() if p.requires_grad}
        distributed.broadcast_tensors([*model.parameters(), *model.buffers()])

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        unsynced = [p for p in parameters if p not in self._ddp_parameters and not is_sharded(p)]
        layouts = [_UNUSED if p.grad is None else _SPARSE if p.grad.is_sparse else _DENSE for p in unsynced]
        used = [
            (p, layout)
            for p, layout in zip(unsynced, distributed.reduce_max(layouts) if unsynced else (), strict=True)
            if layout
        ]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p, _ in used]
        distributed.apply_in_buckets(gradients, _all_reduce_mean_in_place)
        for (parameter, layout), gradient in zip(used, gradients, strict=True):
            parameter.grad = gradient.to_sparse(1) if layout == _SPARSE else gradient

    def broadcast_buffers(self) -> None:
        if not self._ddp_modules:
            distributed.broadcast_tensors(self._model.buffers())

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Disable gradient synchronization in the user's DDP and FSDP wrappers."""
        self._set_gradient_sync(False)
        try:
            yield
        finally:
            self._set_gradient_sync(True)

    def _set_gradient_sync(self, is_enabled: bool) -> None:
        for ddp in self._ddp_modules:
            ddp.require_backward_grad_sync = is_enabled
        for module in self._fsdp_modules:
            module.set_requires_gradient_sync(is_enabled, recurse=False)  # type: ignore[operator]


def all_reduce_mean(tensor: Tensor) -> Tensor:
    return tensor if distributed.get_world_size() == 1 else _all_reduce_mean_in_place(tensor.clone())


def _all_reduce_mean_in_place(tensor: Tensor) -> Tensor:
    dist.all_reduce(tensor.div_(distributed.get_world_size()))
    return tensor
