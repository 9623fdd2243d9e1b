"""The forward pass from a batch to its losses."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ignite_es.errors import UsageError
from ignite_es.training.data.batches import get_batched_tensors, is_graph, map_tensor_leaves
from ignite_es.training.data.graph_source import NodeBatch
from ignite_es.training.evaluation.loss_trace import (
    LossTracer,
    Number,
    count_loss_elements,
    is_torch_loss_name,
)
from ignite_es.training.task import Task
from ignite_es.weights.state_dict import unwrap_model

Losses = dict[str, Tensor]
TARGET_NAMES = ("labels", "label", "targets", "target", "y")
_LOSS_FUNCTION_NAMES = {
    "CrossEntropyLoss": "cross_entropy",
    "NLLLoss": "nll_loss",
    "BCELoss": "binary_cross_entropy",
    "BCEWithLogitsLoss": "binary_cross_entropy_with_logits",
    "KLDivLoss": "kl_div",
}
_LABEL_DTYPES = dict.fromkeys((torch.int32, torch.int16, torch.int8, torch.uint8), torch.int64)
_REGRESSION_LOSS = re.compile("mse|l1|smooth_?l1|huber")


class PreparedBatch(NamedTuple):
    """A batch split into inputs and target. For a graph, the loss and the target cover only `nodes`."""

    inputs: Any
    target: Any
    nodes: NodeBatch | None = None

    @property
    def labels(self) -> list[Tensor]:
        """The tensors that determine the batch size: the target, else the labels, else the inputs."""
        input_labels = (
            self.inputs.get("labels") if isinstance(self.inputs, Mapping) and self.target is None else None
        )
        return (
            get_batched_tensors(self.target)
            or get_batched_tensors(input_labels)
            or get_batched_tensors(self.inputs)
        )

    @property
    def batch_size(self) -> int:
        if isinstance(self.target, Tensor) and self.target.ndim:
            return self.target.shape[0]
        if self.nodes:
            return len(self.nodes.nodes)
        return len(labels[0]) if (labels := self.labels) else getattr(self.inputs, "num_graphs", 1)

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch size, and the labels' second dimension, which is the batch size in time-major data."""
        return (self.batch_size, *(labels[0].shape[1:2] if (labels := self.labels) else ()))


class TorchLoss(NamedTuple):
    """One of torch's losses, by the name of its function in `torch.nn.functional`."""

    name: str
    options: dict[str, Any]


class LossReduction(NamedTuple):
    """A batch's loss is the mean over `count_elements(batch)` elements, or their sum if `is_sum`."""

    count_elements: Callable[[PreparedBatch], Number]
    is_sum: bool = False
    #: Whether the batch size can stand for that count in a logged mean, if there is one target per sample.
    counts_samples: bool = False


class LossVerifier(Protocol):
    def verify_labels(self, output: Any, target: Any) -> None: ...

    def verify_losses(self, losses: Losses) -> None: ...


class ForwardPass:
    """Runs a task's model and loss on batches. The model must already be on `device`."""

    def __init__(self, task: Task, device: torch.device) -> None:
        self._task, self.device, self.loss = task, device, _move_loss_to_device(task.loss, device)
        self.torch_loss = identify_torch_loss(self.loss)
        #: `None` unless the task or one of torch's losses declares it.
        self.reduction = _get_declared_reduction(task.loss_weight, self.torch_loss)
        self.verifier: LossVerifier | None = None
        self._signature = _inspect_forward(unwrap_model(task.model))
        # Data from NumPy and pandas often has a dtype that PyTorch's layers and losses reject.
        float_dtypes = [
            parameter.dtype for parameter in task.model.parameters() if parameter.is_floating_point()
        ]
        self._float_dtype = torch.float64 if torch.float64 in float_dtypes else torch.float32
        self._input_dtypes = (
            {torch.float64: float_dtypes[0]} if float_dtypes and torch.float64 not in float_dtypes else {}
        )
        self._target_dtypes = self._input_dtypes | _LABEL_DTYPES
        loss_name = self.torch_loss.name if self.torch_loss else ""
        self._is_binary = loss_name.startswith("binary_cross_entropy")
        has_series_target = isinstance(task.train, tuple | list) and hasattr(task.train[-1], "iloc")
        #: Whether one output column is matched with a vector of targets.
        self._aligns_columns = self._is_binary or (
            has_series_target and bool(_REGRESSION_LOSS.match(loss_name))
        )

    @property
    def optional_inputs(self) -> list[str]:
        """The model's parameters that have a default, except those for targets."""
        return [
            name
            for name in self._signature.optional
            if name not in TARGET_NAMES and not name.endswith("_positions")
        ]

    def create_tracer(self, batch: PreparedBatch) -> LossTracer:
        return LossTracer(batch.batch_size, self._buffer_ids)

    @cached_property
    def _buffer_ids(self) -> set[int]:
        modules = [module for module in (self._task.model, self.loss) if isinstance(module, nn.Module)]
        self._buffers = [
            buffer for module in modules for buffer in module.buffers()
        ]  # Prevents reuse of the ids.
        return set(map(id, self._buffers))

    def prepare_batch(self, batch: Any) -> PreparedBatch:
        if isinstance(batch, NodeBatch):
            inputs, target, _ = self.prepare_batch(batch.graph)
            return PreparedBatch(inputs, batch.select_nodes(target), batch)
        inputs, target = (self._task.prepare_batch or self._split_batch)(batch)
        return PreparedBatch(
            _cast_dtypes(inputs, self._input_dtypes), _cast_dtypes(target, self._target_dtypes)
        )

    def prepare_unlabeled_batch(self, batch: Any) -> PreparedBatch:
        """Like `prepare_batch`, for a batch that may have no target."""
        if isinstance(batch, NodeBatch):
            return PreparedBatch(self.prepare_unlabeled_batch(batch.graph).inputs, None, batch)
        if not self._task.prepare_batch:
            inputs = batch[0] if isinstance(batch, tuple | list) and len(batch) == 1 else batch
            is_unlabeled = isinstance(inputs, Mapping) and not any(name in inputs for name in TARGET_NAMES)
            if is_unlabeled or (
                isinstance(inputs, Tensor) and self._signature.target_name not in self._signature.required
            ):
                return PreparedBatch(self.cast_batch(inputs), None)
        return self.prepare_batch(batch)

    def cast_batch(self, batch: Any) -> Any:
        return batch if isinstance(batch, NodeBatch) else _cast_dtypes(batch, self._input_dtypes)

    def compute_output(self, model: nn.Module, batch: PreparedBatch) -> Any:
        forward = self._task.forward
        output = forward(model, batch.inputs) if forward else self._call_model(model, batch)
        return batch.nodes.select_nodes(output) if batch.nodes else output

    def compute_losses(self, output: Any, target: Any) -> Losses:
        """Return the total under `"loss"`, and its components. May be empty with a custom `step`."""
        if self.verifier is None:
            return self._compute_losses(output, target)
        self.verifier.verify_labels(output, target)
        losses = self._compute_losses(output, target)
        self.verifier.verify_losses(losses)
        return losses

    def _align_output(self, output: Any, target: Any) -> Any:
        if self._aligns_columns and isinstance(output, Tensor) and isinstance(target, Tensor):
            is_column = output.shape == (*target.shape, 1) or target.shape == (*output.shape, 1)
            return output.reshape(target.shape) if is_column else output
        return output

    def _compute_losses(self, output: Any, target: Any) -> Losses:
        if self._aligns_columns and isinstance(target, Tensor):
            output = self._align_output(output, target)
            target = target if target.is_floating_point() else target.to(self._float_dtype)
        if (
            self.torch_loss
            and self.torch_loss.name == "binary_cross_entropy"
            and output.is_cuda
            and torch.is_autocast_enabled("cuda")
        ):
            with torch.autocast("cuda", enabled=False):  # CUDA's autocast rejects this loss.
                return to_loss_dict(self.loss(output.float(), target.float()))
        if self.loss is not None:
            return to_loss_dict(self.loss(output, target))
        if model_losses := _extract_model_losses(output):
            return model_losses
        if self._task.step is None:
            raise UsageError(
                "The task has no loss, and the model's output contains none. Pass Task(loss=...), or include "
                "the labels that the model needs to compute its own loss."
            )
        return {}

    def get_prediction(self, output: Any, target: Any) -> Any:
        """Return the output to pass to metrics, without the loss if the model returns one."""
        if self.loss is not None:
            return self._align_output(output, target)
        if isinstance(output, tuple) and len(output) > 1 and _extract_model_losses(output):
            output = output[1]
        elif isinstance(output, tuple) and len(output) == 1:  # Without labels, it has no loss.
            output = output[0]
        if isinstance(prediction := _extract_logits(output), Mapping):
            return {
                name: value for name, value in prediction.items() if isinstance(value, Tensor) and value.ndim
            }
        is_column = isinstance(prediction, Tensor) and prediction.shape == (
            *getattr(target, "shape", [None]),
            1,
        )
        return prediction.squeeze(-1) if is_column else prediction

    def _split_batch(self, batch: Any) -> Any:
        if isinstance(batch, tuple | list) and 0 < len(batch) <= 2:
            return batch[0], batch[-1]
        if isinstance(batch, Tensor):
            return batch, batch
        if is_graph(batch):
            return batch, batch.y
        target_name = (
            next((name for name in TARGET_NAMES if name in batch), None)
            if isinstance(batch, Mapping)
            else None
        )
        if isinstance(batch, Mapping) and self.loss is None:
            span_targets = {key: value for key, value in batch.items() if str(key).endswith("_positions")}
            return batch, batch[target_name] if target_name else span_targets or None
        if target_name:
            return {key: value for key, value in batch.items() if key != target_name}, batch[target_name]
        raise UsageError(
            f"A batch must be an (inputs, target) pair or a dict with 'labels', got {type(batch).__name__}. "
            "Pass a Task(prepare_batch=...) function that returns such a pair."
        )

    def _call_model(self, model: nn.Module, batch: PreparedBatch) -> Any:
        inputs, signature = batch.inputs, self._signature
        target_kwargs = {}
        if self.loss is None and batch.target is not None and signature.target_name:
            target_kwargs[signature.target_name] = batch.target
        if isinstance(inputs, Tensor):
            return model(inputs, **target_kwargs)
        if is_graph(inputs):
            return _call_on_graph(model, inputs, signature)
        if isinstance(inputs, Mapping) and not (self._task.prepare_batch and self.loss is not None):
            return self._call_with_keywords(model, inputs, target_kwargs)
        return model(inputs, **target_kwargs)

    def _call_with_keywords(
        self, model: nn.Module, inputs: Mapping[str, Any], target_kwargs: dict[str, Any]
    ) -> Any:
        required, optional, accepts_kwargs, _ = self._signature
        if required and not all(name in inputs or name in target_kwargs for name in required):
            return model(inputs, **target_kwargs)
        input_kwargs = {
            name: value for name, value in inputs.items() if accepts_kwargs or name in (*required, *optional)
        }
        output = model(**input_kwargs | target_kwargs)
        return output if self.loss is None else _extract_logits(output)


def identify_torch_loss(loss: Any) -> TorchLoss | None:
    if type(loss).__module__ == nn.CrossEntropyLoss.__module__ and not loss._forward_hooks:
        class_name = type(loss).__name__
        options = {
            name: getattr(loss, name)
            for name in ("reduction", "weight", "ignore_index")
            if hasattr(loss, name)
        }
        return TorchLoss(_LOSS_FUNCTION_NAMES.get(class_name, f"{class_name.lower()}_loss"), options)
    is_partial = isinstance(loss, partial) and not loss.args
    function, options = (loss.func, loss.keywords) if is_partial else (loss, {})
    name = getattr(function, "__name__", "")
    is_builtin = is_torch_loss_name(name) and getattr(nn.functional, name, None) is function
    return TorchLoss(name, options) if is_builtin else None


def _get_declared_reduction(loss_weight: Any, torch_loss: TorchLoss | None) -> LossReduction | None:
    if callable(loss_weight):
        return LossReduction(lambda batch: loss_weight(batch.inputs, batch.target))
    if loss_weight or (torch_loss and torch_loss.options.get("reduction") == "sum"):
        return LossReduction(lambda batch: batch.batch_size, loss_weight != "samples", counts_samples=True)
    if torch_loss is None or "size_average" in torch_loss.options:
        return None
    name, options = torch_loss
    return LossReduction(
        lambda batch: count_loss_elements(name, batch.target, batch.target, options),  # type: ignore[arg-type,return-value]
        counts_samples=options.get("weight") is None and options.get("ignore_index", -100) == -100,
    )


def to_loss_dict(result: Any) -> Losses:
    if isinstance(result, Tensor) or not isinstance(result, Mapping):
        return {"loss": _to_scalar(result)}
    if "loss" not in result:
        raise UsageError(f"A dict of losses needs the total under 'loss', got {', '.join(map(str, result))}.")
    return {"loss": _to_scalar(result["loss"])} | extract_scalars(result)


def extract_scalars(result: Mapping[str, Any]) -> Losses:
    """Return the entries that are floating-point scalars, as tensors."""
    floats = {name: torch.tensor(value) for name, value in result.items() if isinstance(value, float)}
    tensors = {name: value for name, value in result.items() if isinstance(value, Tensor) and value.ndim == 0}
    return floats | {name: value for name, value in tensors.items() if value.is_floating_point()}


def _to_scalar(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        actual = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UsageError(f"The loss must return one number as a tensor, got {actual}. Take its mean.")
    return loss.reshape(()) if loss.ndim else loss


def _extract_model_losses(output: Any) -> Losses | None:
    if isinstance(output, Mapping):
        return None if output.get("loss") is None else to_loss_dict(output)
    first = output[0] if isinstance(output, tuple) and not hasattr(output, "loss") else output
    loss = getattr(first, "loss", first)
    return {"loss": loss} if isinstance(loss, Tensor) and loss.ndim == 0 else None


def _extract_logits(output: Any) -> Any:
    return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)


def _cast_dtypes(value: Any, dtypes: Mapping[torch.dtype, torch.dtype]) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtypes[value.dtype]) if value.dtype in dtypes else value
    needs_cast = any(tensor.dtype in dtypes for tensor in get_batched_tensors(value))
    return map_tensor_leaves(lambda tensor: _cast_dtypes(tensor, dtypes), value) if needs_cast else value


def _move_loss_to_device(loss: Any, device: torch.device) -> Any:
    """Move the loss's own tensors, such as class weights, to `device`."""
    if isinstance(loss, partial):
        args = (value.to(device) if isinstance(value, Tensor) else value for value in loss.args)
        tensors = {
            name: value.to(device) for name, value in loss.keywords.items() if isinstance(value, Tensor)
        }
        return partial(_move_loss_to_device(loss.func, device), *args, **loss.keywords | tensors)
    return loss.to(device) if isinstance(loss, nn.Module) else loss


class _ForwardSignature(NamedTuple):
    required: list[str]
    optional: list[str]
    accepts_kwargs: bool
    #: The parameter through which a model that computes its own loss takes the target.
    target_name: str | None


def _inspect_forward(model: nn.Module) -> _ForwardSignature:
    try:
        _, *parameters = inspect.signature(type(model).forward).parameters.values()
    except (AttributeError, TypeError, ValueError):  # A TorchScript module has no signature.
        return _ForwardSignature([], [], True, None)
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return _ForwardSignature(
        required=[p.name for p in named if p.default is p.empty],
        optional=[p.name for p in named if p.default is not p.empty],
        accepts_kwargs=any(p.kind is p.VAR_KEYWORD for p in parameters),
        target_name=next((p.name for p in named[1:] if p.name in TARGET_NAMES), None),
    )


def _call_on_graph(model: nn.Module, graph: Any, signature: _ForwardSignature) -> Any:
    required = signature.required or ["x", "edge_index"]
    if len(required) == 1 and required != ["x"]:
        return model(graph)
    if all(name in graph for name in required):
        return model(
            *(graph[name] for name in required),
            **{name: graph[name] for name in signature.optional if name in graph},
        )
    if len(required) == 2:
        return model(graph.x, graph.edge_index)
    raise UsageError(
        f"Cannot map the graph's attributes to forward({', '.join(required)}). Pass Task(forward=...)."
    )
