"""Device placement, precision and process group setup for a model and its optimizers."""

import atexit
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ignite_es.errors import UsageError
from ignite_es.handlers.engine_hooks import sync_ignite
from ignite_es.utils import distributed
from ignite_es.weights.tensors import is_sharded

#: Optimizer options that select the implementation and do not change the update rule.
DEVICE_SETTINGS = ("capturable", "foreach", "fused")


def init_distributed(device: str | torch.device | None) -> None:
    """Initialize the process group under torchrun, once. It lives until exit: reinitializing can hang."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ and not dist.is_initialized():
        uses_cuda = torch.cuda.is_available() and str(device or "cuda").startswith("cuda")
        if uses_cuda:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        dist.init_process_group("nccl" if uses_cuda and dist.is_nccl_available() else "gloo")
        atexit.register(_destroy_process_group)
    sync_ignite()


def resolve_device(name: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0].split(". ")[0]
        raise UsageError(f"Cannot use the device {str(name)!r} ({cause}). Use 'cpu' or a GPU.") from None


def move_model_to_device(model: nn.Module, requested: str | torch.device | None) -> torch.device:
    """Move the model to `requested`. If None, keep it on its accelerator, or use a GPU if available."""
    devices = list(dict.fromkeys(parameter.device for parameter in model.parameters()))
    if requested is None and len(devices) > 1:  # The user has split the model across devices.
        return next(device for device in devices if device.type != "cpu")
    device = resolve_device(requested or _get_default_device(model))
    if any(tensor.device != device for tensor in (*model.parameters(), *model.buffers())):
        model.to(device)
    return device


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # Emulated bfloat16 is many times slower than float32.
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def load_optimizer_state(
    optimizer: Optimizer, state: Mapping[str, Any], parameters: Sequence[list[Tensor]] | None = None
) -> None:
    """Load `state`, except for the `DEVICE_SETTINGS`, which depend on the current device.

    The group and state containers keep their identity, since a wrapped optimizer may share them.

    Args:
        parameters: Those of each group, if they may differ from the optimizer's.
    """
    optimizers = [optimizer, *(value for value in vars(optimizer).values() if isinstance(value, Optimizer))]
    containers = [(item, item.param_groups, list(item.param_groups), item.state) for item in optimizers]
    groups, saved_groups = optimizer.param_groups, []
    for index, saved_group in enumerate(state["param_groups"]):
        group = groups[index] if index < len(groups) else {}
        saved_groups.append(saved_group | {name: group[name] for name in DEVICE_SETTINGS if name in group})
    if parameters is not None:
        optimizer.param_groups = [{"params": group_parameters} for group_parameters in parameters]
    optimizer.load_state_dict({**state, "param_groups": saved_groups})
    loaded = [([dict(group) for group in item.param_groups], dict(item.state)) for item in optimizers]
    # The outer optimizer comes last, so that its values win in shared containers.
    for (item, old_list, old_groups, old_state), (new_groups, new_state) in reversed(
        list(zip(containers, loaded, strict=True))
    ):
        for old_group, new_group in zip(old_groups, new_groups, strict=False):
            old_group.update(new_group)
        old_list[:] = [*old_groups[: len(new_groups)], *new_groups[len(old_groups) :]]
        old_state.clear()
        old_state.update(new_state)
        if item.param_groups is not old_list:
            item.param_groups = old_list
        if item.state is not old_state:
            item.state = old_state
    _align_state_tensors(optimizer)


def align_optimizer_state(optimizer: Optimizer) -> None:
    """Move the optimizer's state to the device of its parameters."""
    if optimizer.state:
        load_optimizer_state(optimizer, optimizer.state_dict())


def _align_state_tensors(optimizer: Optimizer) -> None:
    """Fused kernels assume the parameters' strides, and the other implementations read `step` on the host."""
    is_step_on_host = type(optimizer).__module__.startswith("torch.optim") and not any(
        group.get("capturable") or group.get("fused") for group in optimizer.param_groups
    )
    for parameter, state in optimizer.state.items():
        if is_step_on_host and isinstance(state.get("step"), Tensor):
            state["step"] = state["step"].cpu()
        for name, value in state.items() if isinstance(state, dict) else ():
            is_dense = isinstance(value, Tensor) and value.layout == parameter.layout == torch.strided
            if is_dense and value.shape == parameter.shape and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _get_default_device(model: nn.Module) -> torch.device | str:
    parameters = list(model.parameters())
    if is_sharded(parameters[0]) or isinstance(model, nn.parallel.DistributedDataParallel):
        return parameters[0].device
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) if distributed.get_world_size() > 1 else 0
    if parameters[0].device == torch.device("cuda", 0) and local_rank < torch.cuda.device_count():
        return torch.device("cuda", local_rank)  # `model.cuda()` selects GPU 0 on every rank.
    if parameters[0].device.type != "cpu":
        return parameters[0].device
    if torch.cuda.is_available():
        return "cuda"
    # MPS supports neither float64 nor distributed communication.
    is_mps_compatible = distributed.get_world_size() == 1 and all(
        parameter.dtype != torch.float64 for parameter in parameters
    )
    return "mps" if torch.backends.mps.is_available() and is_mps_compatible else "cpu"
