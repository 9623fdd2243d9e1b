"""Adam's fused kernel, which differs from the default one only in rounding."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from ignite_es.weights.tensors import is_plain

_TORCH_GLOBALS = vars(import_module(Optimizer.__module__))
_GLOBAL_HOOKS = [_TORCH_GLOBALS[f"_global_optimizer_{kind}_hooks"] for kind in ("pre", "post")]
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def has_stock_step(optimizer: Optimizer) -> bool:
    """Return whether `optimizer.step()` runs only torch's code."""
    return not (_is_customized(optimizer) or _has_hooks(optimizer))


class FusedKernels:
    """Steps Adam and AdamW with the fused kernel where the user has left `fused` and `foreach` unset.

    It calls the kernel itself. Setting `fused` would reach the user's checkpoints, and for a small model the
    wrappers around `optimizer.step` take twice as long as the kernel.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._is_enabled = {
            optimizer: type(optimizer) in (Adam, AdamW)
            and all(map(_is_default_group, optimizer.param_groups))
            for optimizer in optimizers
        }
        #: Those whose latest step was fused. Their step counts are on the device.
        self.active_optimizers: set[Optimizer] = set()

    def state_dict(self) -> dict[str, Any]:
        return {"fused": list(self._is_enabled.values())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for optimizer, is_enabled in zip(self._is_enabled, state["fused"], strict=True):
            self._is_enabled[optimizer] &= is_enabled

    def step(self, optimizer: Optimizer) -> None:
        if not self._is_enabled[optimizer] or _is_customized(optimizer):
            self._deactivate(optimizer)
            optimizer.step()
            return
        vars(optimizer)["_opt_called"] = True  # Otherwise a scheduler warns about the order of the steps.
        (Optimizer.profile_hook_step(self._update) if _has_hooks(optimizer) else self._update)(optimizer)

    def close(self) -> None:
        for optimizer in list(self.active_optimizers):
            self._deactivate(optimizer)

    def _update(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """The part of a step between its hooks, which may have replaced gradients or added a closure."""
        if not (args or kwargs) and all(
            _can_fuse_group(optimizer, group) for group in optimizer.param_groups
        ):
            self.active_optimizers.add(optimizer)
            _run_fused_step(optimizer)
        else:
            self._deactivate(optimizer)
            type(optimizer).step.__wrapped__(optimizer, *args, **kwargs)

    def _deactivate(self, optimizer: Optimizer) -> None:
        """The default kernels read the step counts on the host."""
        if optimizer in self.active_optimizers:
            for state in optimizer.state.values():
                state.update({"step": state["step"].cpu()} if "step" in state else {})
            self.active_optimizers.remove(optimizer)


def _run_fused_step(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        if not (parameters := _list_updated_parameters(group)):
            continue
        device, states = parameters[0].device, [optimizer.state[parameter] for parameter in parameters]
        for state in states:
            if state["step"].device != device or state["step"].dtype is not torch.float32:
                state["step"] = state["step"].to(device, torch.float32, non_blocking=device.type != "cpu")
        is_decoupled = group.get("decoupled_weight_decay", type(optimizer) is AdamW)
        steps, (beta1, beta2) = [state["step"] for state in states], group["betas"]
        with torch.no_grad():
            if device.type == "cpu":  # There, a Python scalar would be converted once for each tensor.
                torch._foreach_add_(steps, _ONE, alpha=1.0)
            else:
                torch._foreach_add_(steps, 1)
            (torch._fused_adamw_ if is_decoupled else torch._fused_adam_)(
                parameters,
                [parameter.grad for parameter in parameters],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
                steps,
                beta1=beta1,
                beta2=beta2,
                **{name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")},
            )
        # The kernel does not, and a module's cache may depend on it.
        torch.autograd.graph.increment_version(parameters)


def _list_updated_parameters(group: dict[str, Any]) -> list[Any]:
    return [parameter for parameter in group["params"] if parameter.grad is not None]


def _can_fuse_group(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """A parameter's first step is not fused, since it creates the state."""
    parameters = _list_updated_parameters(group)
    return (
        _is_default_group(group)
        and len({(parameter.device, parameter.dtype) for parameter in parameters}) <= 1
        and len(set(map(id, parameters))) == len(parameters)
        and all(_has_one_layout(parameter, optimizer.state.get(parameter)) for parameter in parameters)
        and all(map(_is_supported, parameters))
    )


def _is_default_group(group: dict[str, Any]) -> bool:
    return (
        group["fused"] is None
        and group["foreach"] is None
        and not (group["capturable"] or group["differentiable"])
        and not any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"]))
    )


def _is_supported(parameter: Tensor) -> bool:
    """In half precision, the kernels differ by more than the rounding of float32."""
    is_precise = parameter.dtype in (torch.float32, torch.float64)
    return is_precise and is_plain(parameter) and (parameter.is_cpu or parameter.is_cuda)


def _has_one_layout(parameter: Any, state: dict[str, Tensor] | None) -> bool:
    """The fused kernel on the CPU reads its tensors as flat arrays, and verifies nothing."""
    if not state or "exp_avg" not in state or parameter.grad.layout != torch.strided:
        return False
    tensors = [parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"]]
    tensors += [state["max_exp_avg_sq"]] if "max_exp_avg_sq" in state else []
    shape, dtype = parameter.shape, parameter.dtype
    memory_format = torch.contiguous_format if parameter.is_contiguous() else torch.channels_last
    return all(
        tensor.shape == shape and tensor.dtype is dtype and tensor.is_contiguous(memory_format=memory_format)
        for tensor in tensors
    )


def _has_hooks(optimizer: Optimizer) -> bool:
    return any((optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks, *_GLOBAL_HOOKS))


def _is_customized(optimizer: Optimizer) -> bool:
    is_torch_class = type(optimizer).__module__.startswith("torch.optim.")
    return not (is_torch_class and _is_torch_function(optimizer.step))


def _is_torch_function(function: Any) -> bool:
    """A patch may be inside or outside the wrappers of torch's optimizers and schedulers."""
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith("torch."):
        return False
    return not hasattr(function, "__wrapped__") or _is_torch_function(function.__wrapped__)
