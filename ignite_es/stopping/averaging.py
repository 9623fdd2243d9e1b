"""A moving average of the weights, which is validated and saved instead of the raw weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NotRequired, Self, TypedDict

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.optim import Optimizer

from ignite_es.errors import UsageError, validate_choice, validate_number
from ignite_es.stopping.protocols import Row, get_controller
from ignite_es.weights.module_state import TensorGuard, list_parameters, replacing_weights
from ignite_es.weights.state_dict import get_named_tensors, is_running_statistic, reshard, unwrap_model
from ignite_es.weights.tensors import (
    copy_to_cpu,
    gather_full_state,
    get_local_tensor,
    is_sharded,
    sample_tensor,
    shard_like,
)

#: The most steps between two updates. They are more frequent while the window is short.
MAX_UPDATE_INTERVAL = 8
#: Until the first validation, this many steps are inspected for constraints.
INITIAL_PROBE_STEPS = 32
#: Torch uses 15 for a new layer, from random vectors. These start from the vectors of similar weights.
POWER_ITERATIONS = 15

#: The models that hold an average now, once for each `swap_weights` block.
_averaged_models: list[nn.Module] = []

type TensorPairs = list[tuple[Tensor, Tensor]]


class AveragingState(TypedDict):
    average: dict[str, Tensor]
    steps: int
    pending: int  # The steps since the last update.
    raw: NotRequired[dict[str, Tensor]]  # Present if the model was saved while it held the average.
    constrained: NotRequired[list[str]]


class WeightAveraging:
    """Validates and saves a moving average of the weights. Training continues from the raw weights.

    Trainable parameters and the running statistics of normalization layers are averaged. Torch's
    `AveragedModel` is a second module that validation would have to use, and it averages frozen parameters
    and every buffer.

    Args:
        horizon: The length of the averaging window, as a fraction of the steps so far.

    Example:
        >>> import torch
        >>> from ignite_es import EarlyStopping
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), 1.0)
        >>> stopper = EarlyStopping().watch(model, optimizer)
        >>> averaging = WeightAveraging().attach(stopper)
        >>> optimizer.step()
        >>> stopper(lambda: model(torch.ones(4)).square()), stopper.best_weights
        (False, 'averaged')
    """

    def __init__(self, horizon: float = 0.25) -> None:
        validate_number("horizon", horizon)
        if not 0 < horizon <= 0.5:
            raise UsageError(
                f"The average's horizon must be in (0, 0.5], got {horizon!r}. "
                "It is a fraction of the optimizer steps, not an EMA decay."
            )
        self.horizon = horizon
        #: Whether a state was loaded for the run that starts next.
        self.is_loaded = False
        #: The raw tensors, while the model holds the average.
        self._raw: dict[str, Tensor] | None = None
        self.reset()

    def attach(self, stopper: object) -> Self:
        """Average the model that `stopper` watches or is attached to."""
        get_controller(stopper).add_averaging(self)
        return self

    def bind(self, model: nn.Module) -> None:
        self._model = unwrap_model(model)
        self._guard: TensorGuard | None = None

    def reset(self) -> None:
        self._average: dict[str, Tensor] = {}
        self._step_count = self._pending_steps = 0
        self._loaded_raw: dict[str, Tensor] = {}
        self._guard = None
        self._parameter_pairs: TensorPairs = []
        self._statistic_pairs: TensorPairs = []
        #: Parameters that were trainable at their optimizer's step. GANs freeze them during the other's.
        self._trained_parameters: set[Tensor] = set()
        #: Parameters that users' code modifies after a step, as for a unit norm. They are validated raw.
        self._constrained_names: set[str] = set()
        self._post_step_samples: dict[Tensor, bytes] = {}
        #: The step of the latest validation, and the mean number of steps between validations.
        self._validated_step = self._validation_interval = 0

    def unbind(self) -> None:
        """Drop the references to the model, and keep the average."""
        self.bind(nn.Module())
        self._parameter_pairs, self._statistic_pairs = [], []
        self._trained_parameters, self._post_step_samples = set(), {}

    def set_check_count(self, check_count: int) -> None:
        self._validation_interval = round(self._step_count / check_count) if check_count else 0

    def start(self) -> None:
        if self._loaded_raw:
            self._load_raw(self._loaded_raw)
        self._loaded_raw = {}

    def on_step_begin(self) -> None:
        """Update the parameters' average now, after any clipping or pruning that followed the last step."""
        self._detect_constraints()
        if self._is_update_due():
            self._refresh_pairs()
            self._update(self._parameter_pairs)
            self._pending_steps = 0

    def on_step_end(self) -> None:
        """Update the running statistics' average now, before the next forward pass changes them."""
        self._step_count += 1
        self._pending_steps += 1
        if self._is_update_due() and (self._statistic_pairs or self._guard is None):
            self._refresh_pairs()
            self._update(self._statistic_pairs)

    def observe_optimizer(self, optimizer: Optimizer | None, has_others: bool = False) -> None:
        """Call after each optimizer's step, or with `None` after all of them."""
        should_probe = self._should_probe()
        if not (has_others or should_probe):
            return
        parameters: Sequence[Tensor] = (
            list_parameters([optimizer]) if optimizer else [*self._model.parameters()]
        )
        trainable = [p for p in parameters if p.requires_grad and not nn.parameter.is_lazy(p)]
        if has_others and not self._trained_parameters.issuperset(trainable):
            self._trained_parameters.update(trainable)
            self._guard = None
        if should_probe:
            self._post_step_samples.update((parameter, sample_tensor(parameter)) for parameter in trainable)

    @contextmanager
    def swap_weights(self) -> Iterator[None]:
        """Put the average up to the latest step into the model."""
        if self._raw is not None:
            yield
            return
        _averaged_models.append(model := self._model)
        try:
            self._load_average()
            yield
        finally:
            _averaged_models.remove(model)
            if self._raw is not None:
                self._load_raw(self._raw)
            self._raw = None

    def get_diagnostics(self, step: int) -> Row:
        return {"average_horizon": self._get_window(step)}

    def restart(self) -> None:
        """Set the average to the model's current weights."""
        self._pending_steps = 0
        tensors = self._get_tensors()
        for tensor, mean in self._get_pairs(tensors).values():
            mean.copy_(tensor)

    def get_local_state(self) -> AveragingState:
        """Return a copy of the state, with this rank's shards."""
        state = AveragingState(average=self._average, steps=self._step_count, pending=self._pending_steps)
        if raw := self._raw or self._loaded_raw:
            state["raw"] = raw
        if self._constrained_names:
            state["constrained"] = sorted(self._constrained_names)
        return copy_to_cpu(state)

    def state_dict(self) -> AveragingState:
        return gather_full_state(self.get_local_state())

    def load_state_dict(self, state: AveragingState) -> None:
        self.reset()
        self._average, self._loaded_raw = copy_to_cpu(state["average"]), state.get("raw", {})
        self._step_count, self._pending_steps = state["steps"], state["pending"]
        self._validated_step = self._step_count
        self._constrained_names, self.is_loaded = set(state.get("constrained", ())), True

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has only the settings. The stopper's copy carries the state."""
        return type(self), (self.horizon,)

    def _get_window(self, step: int) -> float:
        return max(1.0, self.horizon * step)

    def _is_update_due(self) -> bool:
        interval = min(MAX_UPDATE_INTERVAL, self._get_window(self._step_count) // 4)
        return self._pending_steps >= max(1, interval)

    def _update(self, pairs: TensorPairs) -> None:
        if pairs:
            ends = [tensor if tensor.dtype is mean.dtype else tensor.to(mean.dtype) for tensor, mean in pairs]
            weight = self._pending_steps / self._get_window(self._step_count)
            torch._foreach_lerp_([mean for _, mean in pairs], ends, weight)

    def _should_probe(self) -> bool:
        """Return whether this step follows a validation, is expected to precede one, or is an early one."""
        distance = self._step_count - self._validated_step
        return distance in (1, self._validation_interval) or (
            not self._validated_step and distance <= INITIAL_PROBE_STEPS
        )

    def _detect_constraints(self) -> None:
        """Compare the parameters with their values right after the step."""
        samples = self._post_step_samples
        if not samples:
            return
        self._post_step_samples = {}
        if self._step_count == self._validated_step + 1:
            self._constrained_names = set()
        self._constrained_names |= {
            name
            for name, parameter in self._model.named_parameters()
            if parameter in samples and sample_tensor(parameter) != samples[parameter]
        }

    def _refresh_pairs(self) -> None:
        """Add the tensors that were unfrozen or created since the last update, and drop removed ones."""
        if self._guard and self._guard.is_valid():
            return
        tensors, previous, saved_names = self._get_tensors(), self._average, None
        self._average = {}
        for name, tensor in tensors.items():
            is_parameter = isinstance(tensor, nn.Parameter)
            if not (is_parameter or is_running_statistic(name)) or tensor.layout != torch.strided:
                continue
            if name in previous and previous[name].shape == tensor.shape:
                self._average[name] = previous[name]
                continue
            if is_parameter:
                is_averaged = tensor.requires_grad or tensor in self._trained_parameters
            else:  # The score of a buffer that is not saved could not be reproduced from the file.
                is_averaged = name in (saved_names := saved_names or self._model.state_dict().keys())
            if is_averaged:
                dtype = torch.promote_types(tensor.dtype, torch.float32)  # 16 bits would lose small updates.
                self._average[name] = tensor.detach().to(dtype, copy=True)
        pairs = self._get_pairs(tensors)
        self._parameter_pairs = [pairs[name] for name in pairs if isinstance(tensors[name], nn.Parameter)]
        self._statistic_pairs = [pairs[name] for name in pairs if not isinstance(tensors[name], nn.Parameter)]
        self._guard = TensorGuard(self._model)

    def _get_tensors(self) -> dict[str, Tensor]:
        reshard(self._model)
        return get_named_tensors(self._model)

    def _get_pairs(self, tensors: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
        """Return this rank's shard of each averaged tensor and of its average."""
        pairs = {}
        for name, mean in self._average.items():
            if (tensor := tensors.get(name)) is not None and tensor.shape == mean.shape:
                if mean.device != tensor.device or is_sharded(mean) != is_sharded(tensor):
                    with torch.inference_mode(False):
                        mean = self._average[name] = shard_like(mean, tensor).to(tensor.device)
                    self._guard = None
                pairs[name] = get_local_tensor(tensor), get_local_tensor(mean)
        return pairs

    def _load_average(self) -> None:
        with replacing_weights(self._model, training=True), torch.no_grad():
            tensors, layers = self._get_tensors(), list(_find_spectral_norms(self._model))
            self._detect_constraints()
            self._validated_step = self._step_count
            pairs = self._get_pairs(tensors)
            names = [name for name in pairs if name not in self._constrained_names]
            vectors = {vector for layer_vectors, _ in layers for vector in layer_vectors}
            modified_names = names + [name for name, tensor in tensors.items() if tensor in vectors]
            self._raw = {name: tensors[name].detach().clone() for name in modified_names}
            weight = self._pending_steps / self._get_window(self._step_count)
            # The average is not modified, so that it does not depend on the validation interval.
            for name in names:
                tensor, mean = pairs[name]
                is_parameter = isinstance(tensors[name], nn.Parameter)
                is_current = self._is_update_due() and not is_parameter
                latest = mean if is_current else mean.lerp(tensor.to(mean.dtype), weight)
                # Masks use infinities. Zeros are kept in case the sample has missed sparse pruning.
                is_usable = latest.isfinite() & (tensor != 0) if is_parameter else latest.isfinite()
                tensor.copy_(latest.where(is_usable, tensor))
            for _, run_power_iteration in layers:
                for _ in range(POWER_ITERATIONS):
                    run_power_iteration()

    def _load_raw(self, raw: dict[str, Tensor]) -> None:
        with replacing_weights(self._model, training=True):
            for name, tensor in self._get_tensors().items():
                if name in raw:
                    get_local_tensor(tensor).copy_(get_local_tensor(shard_like(raw[name], tensor)))


def holds_average(model: nn.Module | None) -> bool:
    return bool(_averaged_models) and model is not None and unwrap_model(model) in _averaged_models


def create_averaging(option: bool | float | None) -> WeightAveraging | None:
    """Convert the `average` argument, in which a number is the horizon."""
    if isinstance(option, float):
        return WeightAveraging(option)
    validate_choice("average, unless it is a horizon,", option, (True, False, None))
    return WeightAveraging() if option else None


def _find_spectral_norms(model: nn.Module) -> Iterator[tuple[list[Tensor], Callable[[], object]]]:
    """Yield each layer's singular vectors, and a function that fits them to its current weight."""
    for module in model.modules():
        buffers = module.named_buffers() if isinstance(module, ParametrizationList) else ()
        if vectors := [buffer for name, buffer in buffers if name.endswith(("._u", "._v"))]:
            yield vectors, module
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                vectors = [getattr(module, f"{hook.name}_{side}") for side in "uv"]
                yield vectors, partial(hook.compute_weight, module, do_power_iteration=True)
