"""Attaches a task's metrics to an evaluator: Ignite metrics, torchmetrics metrics and plain functions."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from ignite import metrics as ignite_metrics
from ignite.metrics import Metric, MetricsLambda
from torch import Tensor, nn

from ignite_es.errors import UsageError, get_signature
from ignite_es.training.data.batches import concat_batches, map_tensor_leaves
from ignite_es.training.evaluation.loss_reduction import DeclaredLoss
from ignite_es.training.forward import TorchLoss
from ignite_es.training.task import Task
from ignite_es.utils.distributed import DistributedContext

#: Ignite's metrics that are a mean over the samples, or a ratio of counts.
RATIO_METRICS = tuple(
    getattr(ignite_metrics, name)
    for name in (
        *("Accuracy", "TopKCategoricalAccuracy", "Precision", "Recall", "Loss"),
        *("MeanAbsoluteError", "MeanSquaredError", "RootMeanSquaredError"),
    )
)
_SCORE_PARAMETERS = ("y_score", "y_proba", "y_prob")
_CLASS_PARAMETERS = ("y_pred", "y2", "labels_pred")
_PROBABILITY_METRICS = ("log_loss", "d2_log_loss_score")


def create_metrics(
    task: Task, loss: DeclaredLoss, device: torch.device, process_group: DistributedContext
) -> dict[str, Metric]:
    metrics: dict[str, Any] = dict(task.metrics)
    for name, metric in metrics.items():
        if is_stateful(metric):
            metrics[name] = _TorchMetricsAdapter(metric.to(device), loss)
        elif not isinstance(metric, Metric):
            metrics[name] = _FunctionMetric(metric, name, task.loss, loss, device, process_group)
    return metrics


def validate_metrics(metrics: Mapping[str, Any], is_replicated: bool) -> None:
    """`is_replicated` is whether every rank evaluates all samples of a split."""
    for name, metric in metrics.items():
        if isinstance(metric, Metric):
            if is_replicated and not _is_ratio_metric(metric):
                raise UsageError(
                    f"metrics[{name!r}] would count each sample once per process, because a split has fewer "
                    "samples than there are processes. Use more samples, or a function as the metric."
                )
        elif not is_stateful(metric):
            try:
                get_signature(f"metrics[{name!r}]", metric).bind(None, None)
            except TypeError:
                raise UsageError(
                    f"metrics[{name!r}] must be an Ignite metric, a torchmetrics metric, or a function of "
                    "(outputs, targets)."
                ) from None


def is_stateful(metric: object) -> bool:
    """Return whether `metric` has the torchmetrics interface."""
    return isinstance(metric, nn.Module) and all(
        hasattr(metric, name) for name in ("update", "compute", "reset")
    )


@contextmanager
def disable_metric_sync(metrics: Mapping[str, Any]) -> Iterator[None]:
    """Turn off the cross-rank reduction of torchmetrics, for data that every rank has in full."""
    with ExitStack() as stack:
        for module in (
            module for metric in filter(is_stateful, metrics.values()) for module in metric.modules()
        ):
            if hasattr(module, "distributed_available_fn"):
                stack.callback(setattr, module, "distributed_available_fn", module.distributed_available_fn)
                module.distributed_available_fn = bool
        yield


def get_output_transform(metric: Metric, loss: TorchLoss | None) -> Callable[[Any], Any]:
    """Return the metric's own transform, or else one that turns binary outputs into 0 and 1."""
    # The default is an identity lambda, which each of Ignite's classes defines anew.
    is_default = getattr(metric._output_transform, "__module__", "").startswith("ignite.metrics.")
    if not (is_default and loss and loss.name.startswith("binary_")):
        return metric._output_transform
    threshold = 0.0 if loss.name.endswith("with_logits") else 0.5
    return lambda output: ((output[0] > threshold).long().reshape(output[1].shape), output[1].long())


@contextmanager
def use_binary_thresholds(metrics: Mapping[str, Any], loss: TorchLoss | None) -> Iterator[None]:
    with ExitStack() as stack:
        pending = list(metrics.values()) if loss and loss.name.startswith("binary_") else []
        for metric in pending:  # The list grows during iteration.
            if isinstance(metric, MetricsLambda):
                pending += [*metric.args, *metric.kwargs.values()]
            elif type(metric) in (ignite_metrics.Accuracy, ignite_metrics.Precision, ignite_metrics.Recall):
                stack.callback(setattr, metric, "_output_transform", metric._output_transform)
                metric._output_transform = get_output_transform(metric, loss)
        yield


def _is_ratio_metric(metric: Any) -> bool:
    if isinstance(metric, MetricsLambda):
        arguments = (*metric.args, *metric.kwargs.values())
        return all(_is_ratio_metric(argument) for argument in arguments if isinstance(argument, Metric))
    return type(metric) in RATIO_METRICS


class _TorchMetricsAdapter(Metric):
    """The wrapped metric synchronizes across ranks itself."""

    def __init__(self, metric: Any, loss: DeclaredLoss) -> None:
        self._metric, self._loss = metric, loss
        # These take a batch for probabilities if all of its values happen to be in [0, 1].
        self._takes_probabilities = all(
            type(module).__module__.startswith("torchmetrics.")
            and type(module).__name__.startswith(("Binary", "Multilabel", "MetricCollection"))
            for module in metric.modules()
        )
        super().__init__()

    def reset(self) -> None:
        self._metric.reset()

    def update(self, output: Any) -> None:
        prediction, target = output
        if self._takes_probabilities and self._loss.binary_output_type == "logits":
            prediction = prediction.sigmoid()
        self._metric.update(prediction, target)

    def compute(self) -> Any:
        return self._metric.compute()


class _FunctionMetric(Metric):
    """Calls a function once on all outputs and targets.

    Ignite's `EpochMetric` rejects outputs with more than two dimensions, and also calls the function early.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        loss_function: Any,
        loss: DeclaredLoss,
        device: torch.device,
        process_group: DistributedContext,
    ) -> None:
        self._function, self._name, self._process_group = function, name, process_group
        self._loss_function, self._loss, self._model_device = loss_function, loss, device
        super().__init__()

    def reset(self) -> None:
        self._outputs: list[Any] = []

    def update(self, output: Any) -> None:
        self._outputs.append(map_tensor_leaves(lambda tensor: tensor.to("cpu", copy=True), tuple(output)))

    def compute(self) -> Any:
        gathered = [
            output
            for rank_outputs in self._process_group.all_gather_object(self._outputs)
            for output in rank_outputs
        ]
        self._outputs = []
        try:
            outputs, targets = concat_batches(gathered)
        except (RuntimeError, TypeError) as error:
            raise UsageError(
                f"{self._name!r} needs all outputs in one tensor, but the batch shapes differ. Pad them to "
                "one length. A metric can instead be one that is updated batch by batch."
            ) from error
        if _has_sklearn_signature(self._function):
            return self._function(
                *_build_sklearn_arguments(self._function, self._loss.binary_output_type, outputs, targets)
            )
        with ExitStack() as stack:
            # The function gets CPU tensors, and may call the task's loss, whose class weights were moved.
            if isinstance(self._loss_function, nn.modules.loss._Loss) and not list(
                self._loss_function.parameters()
            ):
                stack.callback(self._loss_function.cpu().to, self._model_device)
            return self._function(outputs, targets)


def _has_sklearn_signature(function: Callable[..., Any]) -> bool:
    return next(iter(inspect.signature(function).parameters)) in ("y_true", "labels_true", "y1")


def _build_sklearn_arguments(
    function: Callable[..., Any], binary_output_type: str | None, outputs: Any, targets: Any
) -> tuple[Any, Any]:
    """Return `(targets, predictions)` for a scikit-learn metric, unless that is ambiguous."""
    unwrapped = getattr(function, "func", function)
    parameters = inspect.signature(function).parameters
    second_parameter = list(parameters)[1]
    positive_class = 0 if "pos_label" in parameters and parameters["pos_label"].default == 0 else 1
    name = getattr(unwrapped, "__name__", "the metric")
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor) and outputs.ndim <= 2):
        raise _create_ambiguity_error(name, "they are not one row for each sample")
    outputs = outputs.double()
    if "regression" in getattr(unwrapped, "__module__", ""):
        return targets.double().numpy(), outputs.numpy()
    if second_parameter not in _SCORE_PARAMETERS + _CLASS_PARAMETERS:
        raise _create_ambiguity_error(name, f"its second parameter is {second_parameter}")
    expects_scores = second_parameter in _SCORE_PARAMETERS or name in _PROBABILITY_METRICS
    has_class_columns = outputs.ndim == 2 and outputs.shape[1] > 1
    if has_class_columns and targets.shape == outputs.shape and not binary_output_type:
        targets = targets.argmax(1) if (targets.sum(1) - 1).abs().max() < 1e-4 else targets
    if has_class_columns and targets.ndim == 1:
        mask = (targets >= 0) & (targets < outputs.shape[1])  # Drop ignored targets.
        scores = _to_probabilities(outputs[mask])
        class_scores = scores[:, positive_class] if scores.shape[1] == 2 else scores
        return targets[mask].numpy(), (class_scores if expects_scores else scores.argmax(1)).numpy()
    if outputs.numel() != targets.numel() or not ((targets == 0) | (targets == 1)).all():
        raise _create_ambiguity_error(
            name, "the targets are neither class indices for the output columns, nor 0 and 1"
        )
    if second_parameter != "y_score" and not binary_output_type:  # Ranking is scale-invariant.
        raise _create_ambiguity_error(name, "the loss does not indicate whether they are logits")
    scores = outputs.reshape(targets.shape)
    scores = scores.sigmoid() if second_parameter != "y_score" and binary_output_type == "logits" else scores
    class_scores = scores if positive_class else 1 - scores
    return targets.numpy(), (class_scores if expects_scores else (scores > 0.5).long()).numpy()


def are_probabilities(outputs: Tensor) -> bool:
    return bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-3).all())


def _to_probabilities(outputs: Tensor) -> Tensor:
    return outputs / outputs.sum(1, keepdim=True) if are_probabilities(outputs) else outputs.softmax(1)


def _create_ambiguity_error(name: str, reason: str) -> UsageError:
    return UsageError(
        f"Cannot infer how to pass these outputs to {name}: {reason}. Wrap it in a function of (outputs, "
        f"targets) that converts the outputs to what {name} takes: classes, probabilities or values."
    )
