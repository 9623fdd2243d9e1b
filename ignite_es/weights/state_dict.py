"""Copying and loading a model's state under the names of the unwrapped module.

`torch.distributed.checkpoint.state_dict` keeps `DataParallel`'s prefix, does not copy CPU tensors, and
may load a state partially, so this module builds on `Module.state_dict`.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ignite_es.errors import UsageError
from ignite_es.weights.module_state import replacing_weights
from ignite_es.weights.tensors import (
    are_equal,
    copy_to_cpu,
    get_local_tensor,
    is_sharded,
    map_tensors,
    shard_like,
)

Weights = dict[str, Any]


class Snapshot(NamedTuple):
    """A copy of a model's weights, and the model's mode when it was made."""

    weights: Weights
    training: bool


def validate_model(model: object) -> nn.Module:
    """Return `model`. Raise `UsageError` unless it is a module whose weights can be copied and restored."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    parameters = list(model.parameters())
    if type(model).__module__.startswith("deepspeed.") or any(hasattr(p, "ds_id") for p in parameters):
        raise create_unsupported_error("DeepSpeed")
    if any(getattr(p, "_fsdp_flattened", False) or type(p).__name__ == "FlatParameter" for p in parameters):
        raise create_unsupported_error("FullyShardedDataParallel (FSDP1)")
    return model


def create_unsupported_error(library: str) -> UsageError:
    return UsageError(
        f"{library} is not supported: it keeps the weights outside the model's parameters, where the stopper "
        "cannot copy or restore them. Use FSDP2 (torch.distributed.fsdp.fully_shard) or DDP."
    )


def get_model_state(model: nn.Module) -> Weights:
    """Return the live tensors, as a state that loads strictly into the unwrapped module."""
    state, unwrap_name = model.state_dict(keep_vars=True), create_name_unwrapper(model)
    weights: Any = OrderedDict(
        (unwrap_name(name), _create_placeholder(model, name) if is_lazy(value) else value)
        for name, value in state.items()
    )
    # The layers' format versions. A wrapped module's entry follows its wrapper's, and overwrites it.
    weights._metadata = {unwrap_name(name): entry for name, entry in getattr(state, "_metadata", {}).items()}
    return weights


def copy_model_state(model: nn.Module) -> Weights:
    return copy_to_cpu(get_model_state(model))


def load_model_state(
    model: nn.Module, weights: Mapping[str, Any], training: bool = False, partial: bool = False
) -> None:
    """Copy `weights` into the model, completely or not at all.

    Args:
        training: The model's mode when the weights were copied.
        partial: Whether `weights` may omit parameters.
    """
    with replacing_weights(model, training), torch.no_grad():
        live_state, unwrap_name = model.state_dict(keep_vars=True), create_name_unwrapper(model)
        names = {unwrap_name(name): name for name in live_state}
        weights = _convert_pruned_tensors(weights, names)
        if partial:
            # Quantized layers can save a parameter as a plain tensor.
            parameter_names = dict(model.named_parameters(remove_duplicate=False))
            weights = {
                unwrap_name(name): value
                for name, value in live_state.items()
                if name in parameter_names or isinstance(value, nn.Parameter)
            } | weights
        if unmatched := [name for name in (*weights, *names) if (name in weights) != (name in names)]:
            raise _create_mismatch_error(f"only one of them has {unmatched[0]}")
        state: Any = OrderedDict()
        for unwrapped_name, name in names.items():
            value, target = weights[unwrapped_name], live_state[name]
            state[name] = (
                target if is_placeholder(value) and target.dtype != torch.bool else shard_like(value, target)
            )
        state._metadata = getattr(live_state, "_metadata", None)
        _load_state(model, state, live_state)


def get_named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the initialized parameters and buffers. Tied tensors are listed once."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: tensor for name, tensor in tensors.items() if not is_lazy(tensor)}


def has_nan(model: nn.Module) -> bool:
    """Return whether a trainable parameter holds NaN. Infinities are allowed, since masks use them."""
    trainable = [get_local_tensor(p) for p in model.parameters() if p.requires_grad and not is_lazy(p)]
    dense = [p for p in trainable if p.layout == torch.strided and p.is_floating_point() and p.numel()]
    return any(tensor.amax().isnan() for tensor in dense)


def is_running_statistic(name: str) -> bool:
    return name.endswith(("running_mean", "running_var"))


def get_replicated_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the saved buffers that every rank should validate with.

    With DDP's `broadcast_buffers=False`, buffers belong to each rank, except for running statistics.
    """
    is_rank_local = any(not getattr(module, "broadcast_buffers", True) for module in model.modules())
    saved_ids = {*map(id, model.state_dict(keep_vars=True).values())}
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        if id(buffer) in saved_ids
        and buffer.layout == torch.strided
        and not (is_lazy(buffer) or is_sharded(buffer))
        and (is_running_statistic(name) or not is_rank_local)
    }


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the module inside `torch.compile`, DDP and `DataParallel`."""
    while name := _get_wrapped_attribute(model):
        model = getattr(model, name)
    return model


def is_compiled(model: nn.Module) -> bool:
    return any("_orig_mod" in m._modules or getattr(m, "_compiled_call_impl", None) for m in model.modules())


def reshard(model: nn.Module) -> None:
    """Restore the sharded parameters, which FSDP2 leaves gathered in some modules after a forward pass."""
    for module in model.modules():
        if hasattr(type(module), "reshard") and hasattr(type(module), "unshard"):
            module.reshard()  # type: ignore[operator]


def create_name_unwrapper(model: nn.Module) -> Callable[[str], str]:
    """Return a function that removes the wrappers' prefixes, at any depth, from a dotted name."""
    wrapped_paths = {
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules(remove_duplicate=False)
        if (name := _get_wrapped_attribute(module))
    }

    def unwrap_name(name: str) -> str:
        segments = name.split(".")
        return ".".join(
            segment
            for end, segment in enumerate(segments, 1)
            if ".".join(segments[:end]) not in wrapped_paths
        )

    return unwrap_name if wrapped_paths else str


def _get_wrapped_attribute(module: nn.Module) -> str | None:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def _load_state(model: nn.Module, state: Weights, live_state: Weights) -> None:
    """Copy directly where possible, and leave unchanged modules with custom loading untouched.

    `load_state_dict` takes quadratic time in a long list of modules, and a quantized layer may be unable
    to load its own state.
    """
    custom_prefixes = tuple(
        f"{path}.".lstrip(".")
        for path, module in model.named_modules(remove_duplicate=False)
        if not _has_default_loading(module)
    )
    changed_names = [
        name
        for name, value in state.items()
        if value is not live_state[name]
        and not (name.startswith(custom_prefixes) and are_equal(value, live_state[name]))
    ]
    is_compatible = all(_has_same_shape(state[name], live_state[name]) for name in changed_names)
    if is_compatible and not any(name.startswith(custom_prefixes) for name in changed_names):
        for name in changed_names:
            live_state[name].copy_(state[name])
        return
    # A module rejects an incompatible tensor only after the earlier modules have loaded theirs.
    backup = None if is_compatible else map_tensors(lambda t: t if is_lazy(t) else copy_to_cpu(t), live_state)
    # Modules keep a reference to extra state, and must not modify the stored copy.
    state.update({name: copy_to_cpu(value) for name, value in state.items() if name.endswith("_extra_state")})
    try:
        model.load_state_dict(state, strict=False)  # The caller has compared the names.
    except Exception as error:
        if backup is not None:
            model.load_state_dict(backup, strict=False)
        raise _create_mismatch_error(" ".join(str(error).split())[:300]) from error


def _has_same_shape(value: Any, target: Any) -> bool:
    is_dense = all(isinstance(t, Tensor) and t.layout == torch.strided for t in (value, target))
    return is_dense and not is_lazy(target) and not is_lazy(value) and value.shape == target.shape


def _has_default_loading(module: nn.Module) -> bool:
    """Return whether `load_state_dict` only copies into the module's tensors."""
    methods = "state_dict load_state_dict _save_to_state_dict _load_from_state_dict set_extra_state"
    hooks = "_state_dict_hooks _load_state_dict_pre_hooks _load_state_dict_post_hooks"
    sources = (getattr(getattr(type(module), name), "__module__", "") for name in methods.split())
    is_builtin = all(source.startswith("torch.nn.modules.") for source in sources)
    return is_builtin and not any(getattr(module, name, True) for name in hooks.split())


def _create_placeholder(model: nn.Module, name: str) -> Tensor:
    """Return an empty tensor for an uninitialized one, which `weights_only=True` would reject."""
    layer = model.get_submodule(name.rpartition(".")[0])
    # torch-geometric's layers verify the number of outputs.
    return torch.empty(getattr(layer, "out_channels", 0), 0, dtype=torch.bool, device="cpu")


def is_placeholder(value: Any) -> bool:
    is_empty = isinstance(value, Tensor) and not is_lazy(value) and value.shape[1:] == (0,)
    return is_empty and value.dtype == torch.bool


def _convert_pruned_tensors(weights: Mapping[str, Any], names: Mapping[str, str]) -> Weights:
    """Match the model's use of `torch.nn.utils.prune`, which may have been applied or removed since."""
    weights = dict(weights)
    for name in [name.removesuffix("_mask") for name in (*names, *weights) if name.endswith("_mask")]:
        original, mask = f"{name}_orig", f"{name}_mask"
        if name in weights and original in names:
            weights[original], weights[mask] = weights[name], torch.ones_like(weights.pop(name))
        elif original in weights and name in names:
            weights[name] = weights.pop(original) * weights.pop(mask)
    return weights


def _create_mismatch_error(cause: str) -> UsageError:
    return UsageError(
        f"The weights do not fit the model ({cause}), so it is unchanged. "
        "Load them into a model with the architecture that they were saved from."
    )
