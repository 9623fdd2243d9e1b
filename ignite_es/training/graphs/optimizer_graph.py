"""A CUDA graph of the optimizers' step."""

from contextlib import suppress
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW

from ignite_es.training.context import TrainingContext
from ignite_es.training.graphs import capture
from ignite_es.training.graphs.host_state import CaptureError
from ignite_es.training.optimizer_kernels import has_stock_step

#: The hyperparameters must stay constant for this many steps, so a per-step schedule is never captured.
MIN_CONSTANT_STEPS = 4


class OptimizerGraph:
    """Steps fused Adam or SGD on gradients at fixed addresses.

    The hyperparameters are constants of the graph, and a change causes a new capture. A learning rate in a
    tensor would round differently from eager training.
    """

    def __init__(self, context: TrainingContext, pool: Any) -> None:
        self._optimizers, self._kernels = context.task.optimizers, context.fused_kernels
        self._device, self._pool = context.device, pool
        self._graph: torch.cuda.CUDAGraph | None = None
        self._signature: list[Any] | None = None
        self._constant_steps = 0

    def step(self) -> bool:
        """Step the optimizers. Return whether that was a replay."""
        signature = self._compute_signature()
        if signature is None or signature != self._signature:
            self._signature, self._graph, self._constant_steps = signature, None, 0
        if self._constant_steps == MIN_CONSTANT_STEPS:
            with suppress(CaptureError):
                self._graph, _ = capture.capture_graph(self._run_capturable_steps, self._device, self._pool)
        self._constant_steps += 1
        if self._graph:
            self._graph.replay()
            return True
        for optimizer in self._optimizers:
            self._kernels.step(optimizer)
        if self._constant_steps == MIN_CONSTANT_STEPS and self._compute_signature() != signature:
            self._signature = None  # The step has created state, which a replay would not do.
        return False

    def _compute_signature(self) -> list[Any] | None:
        signature: list[Any] = []
        for optimizer in self._optimizers:
            if type(optimizer) not in (Adam, AdamW, SGD) or not has_stock_step(optimizer):
                return None
            is_capturable = type(optimizer) is SGD or optimizer in self._kernels.active_optimizers
            for group in optimizer.param_groups:
                if not (is_capturable or group["fused"]):  # The others count steps on the host.
                    return None
                signature += [value for name, value in group.items() if name not in ("params", "betas")]
                signature += len(group["params"]), *group.get("betas", ())
        if Tensor in map(type, signature):
            return None
        states = [state for optimizer in self._optimizers for state in optimizer.state.values()]
        tensors = [value for state in states for value in state.values() if isinstance(value, Tensor)]
        return [*signature, *map(methodcaller("data_ptr"), tensors)]

    def _run_capturable_steps(self) -> None:
        for optimizer in self._optimizers:
            # Torch requires this flag during a capture, although the fused kernel ignores it.
            groups = [
                group
                for group in optimizer.param_groups
                if group["fused"] and group.get("capturable") is False
            ]
            try:
                for group in groups:
                    group["capturable"] = True
                self._kernels.step(optimizer)
            finally:
                for group in groups:
                    group["capturable"] = False
