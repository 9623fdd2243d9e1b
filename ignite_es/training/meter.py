"""The training loss and accuracy since the last validation check."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from ignite.metrics import Accuracy
from torch import Tensor

from ignite_es.training.evaluation.loss_reduction import LossAccumulator
from ignite_es.training.evaluation.metrics import get_output_transform
from ignite_es.training.forward import identify_torch_loss
from ignite_es.training.steps import StepOutput
from ignite_es.training.task import Task
from ignite_es.utils import distributed

#: Outputs are buffered, and processed together once their number or element count reaches these limits.
MAX_OUTPUTS = 1024
MAX_ELEMENTS = 1 << 20
#: The key of the accuracy sums, which cannot collide with a loss name.
_ACCURACY_KEY = ""


class TrainingMeter:
    """Means over the training samples. Ignite's running metrics would sync with the device at every step.

    Of the task's metrics it tracks only an `Accuracy`, and only while the targets are class indices.
    """

    def __init__(self, task: Task) -> None:
        accuracies = {
            name: metric
            for name, metric in task.metrics.items()
            if type(metric) is Accuracy and not metric._is_multilabel
        }
        self._accuracy_name = next(iter(accuracies), None)
        self._output_transform: Any = self._accuracy_name and get_output_transform(
            accuracies[self._accuracy_name], identify_torch_loss(task.loss)
        )
        self._pending_losses: dict[str, LossAccumulator] = defaultdict(LossAccumulator)
        self._pending_outputs: list[tuple[Tensor, Tensor]] = []
        self._pending_element_count = 0
        self.reset()

    def reset(self) -> None:
        #: For each loss or metric: the weighted sum, and the sum of the weights.
        self._sums: dict[str, list[Any]] = {}

    def add(self, step_output: StepOutput) -> None:
        """Copy what is read later: it may be a parameter, or a buffer that the loader fills again."""
        weight = step_output.weight.clone() if isinstance(step_output.weight, Tensor) else step_output.weight
        for name, loss in step_output.losses.items():
            self._pending_losses[name].add(loss.clone(), weight)
        for output, target in step_output.predictions if self._accuracy_name else ():
            if isinstance(target, Tensor):
                self._pending_outputs.append((output, target.clone()))
                self._pending_element_count += output.numel()
        if self._pending_element_count >= MAX_ELEMENTS or len(self._pending_outputs) >= MAX_OUTPUTS:
            self._count_correct()

    def compute_means(self) -> dict[str, float]:
        """Return the means over all ranks."""
        rank_states, means = distributed.all_gather_object(self.state_dict()), {}
        for name in sorted({name for state in rank_states for name in state}, key=lambda n: (n != "loss", n)):
            totals, weights = zip(*(state[name] for state in rank_states if name in state), strict=True)
            means[f"train_{name or self._accuracy_name}"] = sum(totals) / (sum(weights) or float("nan"))
        return means

    def state_dict(self) -> dict[str, Any]:
        self._count_correct()
        while self._pending_losses:
            name, accumulator = self._pending_losses.popitem()
            # Add sequentially, so that the rounding does not depend on the step at which a run was resumed.
            for loss, weight in accumulator.to_list():
                self._add_to_sums(name, loss * weight if weight else 0.0, weight)
        return {name: [float(total), weight] for name, (total, weight) in self._sums.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._sums = {name: list(sums) for name, sums in state.items()}

    def _add_to_sums(self, name: str, total: Any, weight: float) -> None:
        sums = self._sums.setdefault(name, [0, 0])
        sums[:] = sums[0] + total, sums[1] + weight

    def _count_correct(self) -> None:
        pending, self._pending_outputs, self._pending_element_count = self._pending_outputs, [], 0
        if (
            len({(output.shape[1:], target.shape[1:]) for output, target in pending}) == 1
            and pending[0][1].ndim
        ):
            pending = [
                (torch.cat([output for output, _ in pending]), torch.cat([target for _, target in pending]))
            ]
        for output_and_target in pending:
            transformed = self._output_transform(output_and_target)
            predicted, target = (
                (transformed["y_pred"], transformed["y"]) if isinstance(transformed, Mapping) else transformed
            )
            if predicted.ndim == target.ndim + 1:
                predicted = predicted.argmax(1) if predicted.shape[1] > 1 else predicted.squeeze(1)
            elif predicted.ndim > 1 and predicted.shape[1] > 1 and target.is_floating_point():
                continue  # Soft targets, as from mixup.
            if predicted.shape == target.shape:
                self._add_to_sums(_ACCURACY_KEY, (predicted == target).sum(), target.numel())
