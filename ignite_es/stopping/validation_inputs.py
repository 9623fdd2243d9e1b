"""Detects a validation of other data than before a resume, or of another model than the stopper's."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ignite_es.errors import UsageError
from ignite_es.utils.references import find_references
from ignite_es.weights.state_dict import unwrap_model
from ignite_es.weights.tensors import is_plain, sample_tensor

MAX_SUMMED_ELEMENTS = 2**16


@dataclass
class FirstSampleRecord:
    """A checksum of the first validation sample. It identifies the data only if it repeats at each check."""

    checksum: float = math.nan
    #: The number of checks that had it, or -1 once a check has had another.
    count: int = 0

    def update(self, arguments: Any, should_warn: bool) -> None:
        """`arguments` are those of the model's first call in a check."""
        if self.count < 0:
            return
        checksum = _compute_checksum(arguments)
        if not self.count or math.isclose(checksum, self.checksum, rel_tol=1e-5):
            self.checksum, self.count = checksum, self.count + 1
            return
        if should_warn and self.count > 1 and not math.isnan(checksum):
            warnings.warn(
                "The first validation sample differs from that of every check before the resume. If the "
                "validation data has changed, as an unseeded random split does, best_score is not comparable "
                "with the new scores. Restore that data, or start a new run.",
                stacklevel=2,
            )
        self.count = -1


def _compute_checksum(arguments: Any) -> float:
    """It does not depend on the batch size, or on padding with zeros at the end. NaN means unknown."""
    pending = [arguments]
    for value in pending:  # The list grows during iteration.
        if isinstance(value, Tensor) and is_plain(value) and value.ndim and value.numel():
            values = value.detach()[0].flatten()[:MAX_SUMMED_ELEMENTS].cpu().double().abs().nan_to_num()
            return float((values * torch.arange(1, len(values) + 1, device="cpu")).sum())
        if isinstance(value, Mapping | list | tuple):
            pending += value.values() if isinstance(value, Mapping) else value[:8]
    return math.nan


def require_no_validated_copy(model: nn.Module, validate: Any) -> None:
    """Call if `validate` has called no module of `model`. Raise if it refers to a copy with other weights."""
    modules = [value for value in find_references(validate) if isinstance(value, nn.Module)]
    if any(unwrap_model(module) is not module for module in modules):  # Compiled calls are not observed.
        return
    model = unwrap_model(model)
    own_values, own_modules = _sample_parameters(model), set(model.modules())
    for other in (submodule for module in modules for submodule in module.modules()):
        if type(other) is type(model) and other not in own_modules:
            values = _sample_parameters(other)
            if values.keys() == own_values.keys() and values != own_values:
                raise UsageError(
                    f"The validation evaluates another {type(model).__name__} than the one whose weights the "
                    "stopper saves. Pass the stopper the evaluated model, such as the EMA copy."
                )


def _sample_parameters(model: nn.Module) -> dict[str, bytes]:
    return {name: sample_tensor(value) for name, value in model.named_parameters()}
