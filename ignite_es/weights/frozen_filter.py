"""The selection of the weights that `keep="trainable"` saves."""

import copy
from collections.abc import Container, Mapping
from typing import Any

from torch import Tensor, nn

from ignite_es.errors import UsageError, validate_choice
from ignite_es.weights.digests import compute_digest
from ignite_es.weights.state_dict import Weights, create_name_unwrapper, get_model_state, reshard
from ignite_es.weights.tensors import (
    sample_tensor,
)


class FrozenParameterFilter:
    """Excludes the parameters that have never been trainable and have not been modified."""

    def __init__(self, keep: str) -> None:
        validate_choice("keep", keep, ("all", "trainable"))
        self.keep, self.is_partial = keep, keep == "trainable"
        self.reset()

    def reset(self) -> None:
        #: The digests of the excluded parameters. `None` until a model is tracked.
        self._digests: dict[str, str] | None = None
        self._parameters: dict[str, Tensor] = {}
        self._samples: dict[str, bytes] = {}
        #: Frozen parameters that are updated in place, such as an EMA teacher's. They are not excluded.
        self._modified_names: set[str] = set()

    def track(self, model: nn.Module) -> None:
        reshard(model)
        unwrap_name = create_name_unwrapper(model)
        parameters = {unwrap_name(n): p for n, p in model.named_parameters(remove_duplicate=False)}
        if self._digests is None:
            state = get_model_state(model)
            frozen_names = (
                name for name in state if name in parameters and not parameters[name].requires_grad
            )
            self._digests = {name: compute_digest(state[name]) for name in frozen_names}
        self._parameters = {name: parameters[name] for name in self._digests if name in parameters}
        for name, parameter in self._parameters.items():
            sample = b"" if nn.parameter.is_lazy(parameter) else sample_tensor(parameter)
            if self._samples.setdefault(name, sample) != sample:
                self._modified_names.add(name)

    def unbind(self) -> None:
        """Drop the references to the model's parameters, until the next `track`."""
        self._parameters = {}

    def get_state(self, model: nn.Module) -> Weights:
        """Return the model's live tensors, without the excluded ones."""
        state = get_model_state(model)
        if self.is_partial:
            self.track(model)
            for name, parameter in self._parameters.items():
                if not (parameter.requires_grad or name in self._modified_names):
                    state.pop(name, None)
        return state

    def pop_unfrozen(self) -> Weights:
        """Return the parameters that have become trainable since the last call, and stop excluding them."""
        unfrozen = {
            name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad
        }
        for name in unfrozen:
            del self._parameters[name], (self._digests or {})[name]
        return unfrozen

    def find_changed_parameter(self, model: nn.Module, saved_names: Container[str] = ()) -> str | None:
        """Return the name of an excluded parameter whose value in `model` differs from the tracked one."""
        digests = {name: digest for name, digest in (self._digests or {}).items() if name not in saved_names}
        state = get_model_state(model) if digests else {}
        return next((name for name in digests if compute_digest(state.get(name)) != digests[name]), None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_parameters": {}}

    def state_dict(self) -> dict[str, Any]:
        digests = self._digests and {n: d for n, d in self._digests.items() if n not in self._modified_names}
        return {"left_out": copy.copy(digests)} if self.is_partial else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if ("left_out" in state) != self.is_partial:
            raise UsageError(f"The state was not saved with keep={self.keep!r}. Pass the same keep as then.")
        self.reset()
        self._digests = copy.copy(state.get("left_out"))
