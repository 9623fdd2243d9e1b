"""Verifies the first batch of a split, and explains the error of a batch that fails."""

import threading
import traceback
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ignite_es.errors import UsageError
from ignite_es.training.data.batches import get_batched_tensors
from ignite_es.training.data.graph_source import format_link_prediction_hint
from ignite_es.training.data.source import SPLIT_NAMES, DataSource
from ignite_es.training.evaluation.loss_trace import (
    CLASS_LOSSES,
    DEFAULT_IGNORE_INDEX,
)
from ignite_es.training.forward import ForwardPass, Losses

_BROADCAST_WARNING = "Using a target size"
_TORCH_LIBRARIES = ("torch", "ignite", "torchmetrics")
#: The warning filters are global to the process.
_WARNINGS_LOCK = threading.RLock()


class BatchGuard:
    """Runs the steps on one split. Only the first is verified in full, since that waits for the device.

    Args:
        label_sources: By split, the sources whose labels the first output is compared with.
        may_synchronize: Whether every loss is read, if the data holds NaN.
    """

    def __init__(
        self,
        forward: ForwardPass,
        split: str,
        source: DataSource,
        label_sources: Mapping[str, DataSource],
        may_synchronize: bool = True,
    ) -> None:
        self._forward, self._split_name, self._label_sources = forward, SPLIT_NAMES[split], label_sources
        self._verifies_every_loss = may_synchronize and source.has_nonfinite_values
        self._is_first_batch, self._batch = True, None

    def run_step[T](self, step: Callable[..., T], batch: Any, *arguments: Any, number: int) -> T:
        """Call `step(batch, *arguments)`. `number` counts the batches of this pass over the data."""
        try:
            if not (self._is_first_batch or self._verifies_every_loss):
                return step(batch, *arguments)
            self._forward.verifier, self._batch = self, batch
            if not self._is_first_batch:
                return step(batch, *arguments)
            with _WARNINGS_LOCK, warnings.catch_warnings():
                warnings.filterwarnings("error", _BROADCAST_WARNING)
                result = step(batch, *arguments)
            self._is_first_batch = False
            return result
        except Exception as error:
            self.explain_error(error, number, self._is_first_batch, format_link_prediction_hint(batch))
            raise
        finally:
            self._forward.verifier = self._batch = None

    def explain_error(self, error: Exception, number: int, is_first_batch: bool, hint: str = "") -> None:
        """Raise `UsageError` if torch rejects the first batch. Otherwise add a note to `error`."""
        if isinstance(error, UserWarning) and str(error).startswith(_BROADCAST_WARNING):
            raise UsageError(
                f"{str(error).partition('. ')[0]} gives a wrong loss on the {self._split_name} data. "
                f"The output and the target must have one shape.{hint}"
            ) from None
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_from_torch = frame.f_globals.get("__name__", "").partition(".")[0] in _TORCH_LIBRARIES
        is_data_error = type(error) in (RuntimeError, ValueError, TypeError, IndexError)
        if is_first_batch and is_from_torch and is_data_error:
            raise UsageError(
                f"The {self._split_name} data does not fit the model, the loss or a metric: "
                f"{str(error).rstrip('.')}.{hint}"
            ) from error
        error.add_note(f"This occurred at batch {number} of the {self._split_name} data.{hint}")

    def verify_labels(self, output: Any, target: Any) -> None:
        """On CUDA, a class index that is out of range would make the device unusable."""
        loss = self._forward.torch_loss
        if not (self._is_first_batch and loss and loss.name in CLASS_LOSSES):
            return
        if not (isinstance(output, Tensor) and isinstance(target, Tensor)) or target.is_floating_point():
            return
        class_count = output.shape[min(1, output.ndim - 1)] if output.ndim else 0
        ignore_index = loss.options.get("ignore_index", DEFAULT_IGNORE_INDEX)
        labels_by_split = [
            (SPLIT_NAMES[split], source.get_labels()) for split, source in self._label_sources.items()
        ]
        for split_name, labels in [(self._split_name, target), *labels_by_split]:
            for label in () if labels is None else labels.cpu().unique().tolist():
                if not 0 <= label < class_count and label != ignore_index:
                    raise UsageError(
                        f"The {split_name} data does not fit the model: Target {label} is out of bounds "
                        f"for an output with {class_count} classes."
                    )

    def verify_losses(self, losses: Losses) -> None:
        if "loss" not in losses or losses["loss"].isfinite():
            return
        tensors = [tensor for tensor in get_batched_tensors(self._batch) if tensor.layout == torch.strided]
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise UsageError(
                f"The {self._split_name} inputs or targets hold NaN or infinity, and the loss is not "
                "finite. Impute or remove those samples."
            )
