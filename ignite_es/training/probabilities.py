"""What a model's outputs mean, as its loss shows, and their conversion to calibrated probabilities."""

import math
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ignite_es.errors import UsageError
from ignite_es.training.forward import ForwardPass
from ignite_es.training.variables import preserve_variables
from ignite_es.utils.references import VariableFinder

MAX_TEMPERATURE = 100.0
#: Scores of exclusive classes, or independent binary logits or probabilities.
type OutputType = Literal["classes", "logits", "probabilities"]
#: By the function that a loss applies to the outputs, in the order of precedence.
OUTPUT_TYPES: dict[str, OutputType] = {
    **dict.fromkeys(("cross_entropy", "nll_loss", "log_softmax", "softmax"), "classes"),
    "binary_cross_entropy_with_logits": "logits",
    "binary_cross_entropy": "probabilities",
    "sigmoid": "logits",
}


class LabeledOutputs(NamedTuple):
    """The validation outputs, the targets as the loss has converted them, and which outputs it scores."""

    output_type: OutputType
    outputs: Tensor
    targets: Tensor
    is_scored: Tensor


class _CallRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[str, list[Any]]] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (name := getattr(function, "__name__", "")) in OUTPUT_TYPES:
            self.calls.append((name, [*args, *(kwargs or {}).values(), None]))
        return function(*args, **(kwargs or {}))


def interpret_outputs(
    forward: ForwardPass, outputs: Any, targets: Any, binary_output_type: Any
) -> LabeledOutputs:
    """`binary_output_type` is what the evaluator has observed, which is used for a model's own loss."""
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        raise create_unknown_outputs_error()
    if forward.loss is None:
        if outputs.ndim == 2 and outputs.shape[1] > 1 and targets.ndim == 1 and not binary_output_type:
            return LabeledOutputs("classes", outputs, targets, (targets >= 0)[:, None])
        if not binary_output_type:
            raise create_unknown_outputs_error()
        return LabeledOutputs(
            binary_output_type, outputs, targets, torch.ones_like(outputs, dtype=torch.bool)
        )

    # These values are distinct, valid as logits and as probabilities, and far from any target.
    probe = torch.linspace(0.3, 0.45, outputs.numel(), dtype=outputs.dtype, device=forward.device)
    with torch.enable_grad(), preserve_variables(VariableFinder({"loss": forward.loss}), forward.device):
        probe = probe.reshape(outputs.shape).requires_grad_()
        with _CallRecorder() as recorder:
            loss = forward.compute_losses(probe, targets.to(forward.device))["loss"]
        # An output has no gradient if the loss ignores its target, as it does with padding.
        is_scored = torch.autograd.grad(loss, probe)[0].cpu().abs() > 0
    for name, (inputs, second, *_) in sorted(recorder.calls, key=lambda c: list(OUTPUT_TYPES).index(c[0])):
        if not inputs.flatten().equal(probe.flatten()):
            continue
        if OUTPUT_TYPES[name] == "classes":
            has_class_dimension = "softmax" not in name or (second or 1) % inputs.ndim == 1
            if inputs.shape != probe.shape or not has_class_dimension:
                continue
        targets = second.detach().cpu() if isinstance(second, Tensor) else targets
        return LabeledOutputs(OUTPUT_TYPES[name], outputs, targets, is_scored)
    raise create_unknown_outputs_error()


def create_unknown_outputs_error() -> UsageError:
    return UsageError(
        "predict_proba needs outputs that are one tensor, to which the loss directly applies a "
        "cross-entropy, a softmax over dimension 1 or a sigmoid. Call predict, and convert its outputs."
    )


def fit_temperature(logits: Tensor, validation: LabeledOutputs) -> float:
    """Minimize the unweighted cross-entropy of `logits`, which are those of the validation outputs."""
    from scipy.optimize import minimize_scalar  # It is slow to import.

    output_type, _, targets, is_scored = validation
    compute_entropy: Any = nn.functional.cross_entropy
    if output_type == "classes":
        targets = targets.movedim(1, -1).double() if targets.is_floating_point() else targets
        logits, is_scored = logits.movedim(1, -1), is_scored.any(1)
    else:
        compute_entropy = nn.functional.binary_cross_entropy_with_logits
        targets = targets.double().reshape(logits.shape) if targets.numel() == logits.numel() else targets[:0]
    is_valid = targets.shape[: is_scored.ndim] == is_scored.shape
    if is_valid:
        logits, targets = logits[is_scored].double(), targets[is_scored]
        is_valid = bool(
            ((targets >= 0) & (targets <= (1 if targets.is_floating_point() else logits.shape[1] - 1))).all()
        )
    if not is_valid:
        raise UsageError("calibrate=True needs targets that are class indices from 0, or probabilities.")

    def compute_loss(log_temperature: float) -> float:
        return compute_entropy(logits / math.exp(log_temperature), targets).item()

    limit = math.log(MAX_TEMPERATURE)
    optimum = minimize_scalar(compute_loss, bounds=(-limit, limit), method="bounded")
    if compute_loss(-limit) <= optimum.fun:  # The loss then falls with the temperature without end.
        warnings.warn(
            "The validation data has no errors to calibrate on, so the temperature is 1.", stacklevel=6
        )
        return 1.0
    return math.exp(optimum.x)
