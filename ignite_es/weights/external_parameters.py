"""Parameters that the model's optimizers train outside the model."""

import time
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.optim import Optimizer

from ignite_es.weights.module_state import list_parameters
from ignite_es.weights.state_dict import (
    reshard,
    unwrap_model,
)
from ignite_es.weights.tensors import (
    copy_to_cpu,
    get_local_tensor,
    shard_like,
)


class ExternalParameters:
    """The best values of parameters that the model's own optimizers train outside it, such as a loss's."""

    #: When a stopper last used each model. The parameters of a concurrent run's model are not restored.
    _use_times: ClassVar[weakref.WeakKeyDictionary[nn.Module, float]] = weakref.WeakKeyDictionary()

    def __init__(self) -> None:
        self.reset()

    def reset(self, loaded_values: Sequence[Tensor] = ()) -> None:
        self.values = list(loaded_values)
        self._parameters: list[Tensor] = []
        self._model: nn.Module | None = None
        self._start_time = time.perf_counter()

    def copy_values(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._use_times[unwrap_model(model)] = time.perf_counter()
        self._bind(model, optimizers)
        self.values = self.read_values(model)

    def bind_loaded_values(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """A saved state identifies the parameters by their order."""
        self._use_times[unwrap_model(model)] = time.perf_counter()
        if self.values and self._model is None:
            self._bind(model, optimizers)

    def read_values(self, model: nn.Module) -> list[Tensor]:
        return copy_to_cpu(self._parameters) if unwrap_model(model) is self._model else []

    def load_values(self, model: nn.Module, values: Sequence[Tensor]) -> None:
        if unwrap_model(model) is not self._model:
            return
        others = [other for other, used in self._use_times.items() if used >= self._start_time]
        own = set(model.parameters())
        # A module that contains this model, or is it, is not a separate model.
        excluded = {p for other in others if not own <= set(other.parameters()) for p in other.parameters()}
        for parameter, value in zip(self._parameters, values, strict=False):
            if parameter not in excluded and parameter.shape == value.shape:
                get_local_tensor(parameter).copy_(get_local_tensor(shard_like(value, parameter)))

    def __getstate__(self) -> dict[str, Any]:
        return {"values": self.values, "_parameters": [], "_model": None, "_start_time": 0.0}

    def _bind(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._parameters, self._model = [], None
        if not optimizers:
            return
        reshard(model)
        own = set(model.parameters())
        for optimizer in optimizers:
            parameters = list_parameters([optimizer])
            if not own.isdisjoint(parameters):  # Otherwise it trains another model, such as a discriminator.
                self._parameters += [p for p in parameters if p not in own and not nn.parameter.is_lazy(p)]
        self._model = unwrap_model(model) if self._parameters else None
