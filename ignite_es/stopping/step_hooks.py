"""Hooks that report the steps of optimizers."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle


def register_step_hook(
    optimizer: Optimizer | None, method: Callable[[Optimizer], None], before: bool = False
) -> RemovableHandle:
    """Call `method` after or before each step that is not skipped, without keeping its object alive.

    Args:
        optimizer: `None` calls it before the steps of every optimizer.
    """
    reference = weakref.WeakMethod(method)

    @torch.compiler.disable
    def hook(optimizer: Optimizer, *_: Any) -> None:
        # With a fused optimizer, a gradient scaler calls `step` and passes it `found_inf`.
        # Reading that from an accelerator would synchronize at every step, so there the step counts.
        found_inf = getattr(optimizer, "found_inf", None)
        if (method := reference()) and not (found_inf is not None and found_inf.is_cpu and found_inf):
            method(optimizer)

    if optimizer is None:
        handle = register_optimizer_step_pre_hook(hook)
    else:
        handle = (optimizer.register_step_pre_hook if before else optimizer.register_step_post_hook)(hook)
    weakref.finalize(method.__self__, handle.remove)  # type: ignore[attr-defined]
    return handle


class StepListener(Protocol):
    def on_step_begin(self) -> None: ...

    def on_step_end(self, optimizer: Optimizer, is_new_step: bool) -> None: ...


class StepHooks:
    """Reports training steps. With several optimizers, a step lasts until one of them steps again."""

    def __init__(self, optimizers: Sequence[Optimizer], listener: StepListener) -> None:
        self._listener = listener
        self._stepped_optimizers: set[Optimizer] = set()
        self._handles = [register_step_hook(item, self._before_step, before=True) for item in optimizers]
        self._handles += [register_step_hook(item, self._after_step) for item in optimizers]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def end_step(self) -> None:
        self._stepped_optimizers.clear()

    def _before_step(self, optimizer: Optimizer) -> None:
        if optimizer in self._stepped_optimizers or not self._stepped_optimizers:
            self._stepped_optimizers.clear()
            self._listener.on_step_begin()

    def _after_step(self, optimizer: Optimizer) -> None:
        self._listener.on_step_end(optimizer, is_new_step=not self._stepped_optimizers)
        self._stepped_optimizers.add(optimizer)
