"""`Task`: a model, its data, and how a batch is passed through the model."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from ignite.metrics import Metric
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ignite_es.errors import UsageError, format_value, validate_choice, validate_int
from ignite_es.weights.digests import compute_digest
from ignite_es.weights.module_state import list_parameters
from ignite_es.weights.state_dict import unwrap_model

_TASK_NUMBERS = itertools.count()


def _describe_rng_state() -> str | None:
    """Return the seed with the task's number in this process, and the RNG state.

    A script that is run again repeats the first, and a loop that seeds each task the second. Return `None`
    directly after seeding, since the model was then initialized from another state.
    """
    state, seed, number = torch.get_rng_state(), torch.initial_seed(), next(_TASK_NUMBERS)
    is_unused = torch.equal(state, torch.Generator().manual_seed(seed).get_state())
    return None if is_unused else f"{compute_digest(seed)}:{number} {compute_digest(state)}"


@dataclass(kw_only=True, repr=False, eq=False)
class Task:
    """A model with its data: tuples or dicts of arrays, datasets, loaders or graphs with masks.

    Args:
        val: Data, the fraction of `train` to hold out, or a scikit-learn splitter, whose first split is used.
            By default, the `val_mask` of a graph in `train`.
        groups: The group of each sample of `train`. A fraction or a fold never divides a group.
        test: Data that is evaluated once, with the best weights. By default, such a graph's `test_mask`.
        loss: A function of `(output, target)` that returns a scalar, or a dict with the total under `"loss"`
            and its components. By default, the loss that the model returns.
        loss_weight: What the loss averages over, if that cannot be observed: `"samples"`, or a function of
            `(inputs, target)` that returns the count. `"sum"` for a summed loss.
        optimizer: An optimizer or a sequence of optimizers.
        metrics: By name: Ignite metrics, torchmetrics objects, or functions of all `(outputs, targets)`.
        evaluate: A function of `(model, batches)` that returns further metrics for validation and test.
        batch_size: For tensors and datasets. In distributed training, each batch is split across the ranks.
        eval_batch_size: The batch size for validation and test. By default, four times `batch_size`.
        scheduler: A PyTorch learning-rate scheduler or a sequence of them.
        scheduler_every: `"epoch"` or `"step"`, or one of these per scheduler. Required if the interval cannot
            be inferred from the scheduler. `ReduceLROnPlateau` receives the score at each check.
        prepare_batch: Converts a batch, already on the device, to `(inputs, target)`.
        forward: A function of `(model, inputs)` that returns the output.
        step: A custom training step: a function of `(model, batch)` that steps the optimizers, and returns
            a loss or a dict of losses.
        cache: Whether to read datasets into memory once, and batch them as tensors afterwards.
        name: The subdirectory of `runs/`. By default, the model's class name.
    """

    model: nn.Module
    train: Any
    val: Any = None
    groups: Any = None
    test: Any = None
    loss: Callable[[Any, Any], Any] | None = None
    loss_weight: str | Callable[[Any, Any], Any] | None = None
    optimizer: Optimizer | Sequence[Optimizer]
    metrics: Mapping[str, Metric | Callable[..., Any]] = field(default_factory=dict)
    evaluate: Callable[[nn.Module, Any], Mapping[str, Any]] | None = None
    batch_size: int = 64
    eval_batch_size: int | None = None
    scheduler: LRScheduler | Sequence[LRScheduler] | None = None
    scheduler_every: str | Sequence[str | None] | None = None
    prepare_batch: Callable[[Any], tuple[Any, Any]] | None = None
    forward: Callable[[nn.Module, Any], Any] | None = None
    step: Callable[..., Any] | None = None
    cache: bool = False
    name: str | None = None
    #: Digests of the RNG at construction, by which a resume knows that the weights were seeded.
    rng_digest: str | None = field(default_factory=_describe_rng_state, init=False)

    def __post_init__(self) -> None:
        self.metrics = self.metrics or {}
        _require_instance("model", self.model, nn.Module, "a torch.nn.Module")
        _require_instance("metrics", self.metrics, Mapping, "a dict such as {'accuracy': Accuracy()}")
        for name, metric in self.metrics.items():
            if not isinstance(metric, Metric):
                _require_function(f"metrics[{name!r}]", metric, "a metric such as Accuracy(), or a function")
        if "loss" in self.metrics:
            raise UsageError("The metric name 'loss' is reserved for the task's loss. Rename the metric.")
        if self.loss is not None:
            _require_function("loss", self.loss, "a function or an instance of a loss module")
        if self.step is not None:
            _require_function("step", self.step, "a function of (model, batch)")
        if self.evaluate is not None:
            _require_function("evaluate", self.evaluate, "a function of (model, batches)")
        if not callable(self.loss_weight):
            validate_choice("loss_weight, if not a function,", self.loss_weight, ("samples", "sum", None))
        _require_instance("name", self.name, str | None, "a string")
        validate_int("batch_size", self.batch_size)
        if self.eval_batch_size is not None:
            validate_int("eval_batch_size", self.eval_batch_size)
        self._validate_optimizers()
        self._validate_schedulers()

    def __repr__(self) -> str:
        parts = {
            "model": type(unwrap_model(self.model)).__name__,
            **{split: _describe_data(getattr(self, split)) for split in ("train", "val", "test")},
            "optimizer": "+".join(type(optimizer).__name__ for optimizer in self.optimizers),
            "metrics": list(self.metrics),
        }
        return f"Task({', '.join(f'{name}={value}' for name, value in parts.items() if value)})"

    @property
    def optimizers(self) -> list[Optimizer]:
        return _to_list(self.optimizer)

    @property
    def schedulers(self) -> list[LRScheduler]:
        return _to_list(self.scheduler)

    @property
    def scheduler_intervals(self) -> list[str | None]:
        intervals = self.scheduler_every
        return list(intervals) if isinstance(intervals, list | tuple) else [intervals] * len(self.schedulers)  # type: ignore[list-item]

    def _validate_optimizers(self) -> None:
        model_parameters = set(self.model.parameters())
        for optimizer in self.optimizers or [None]:  # type: ignore[list-item]
            _require_instance("optimizer", optimizer, Optimizer, "a torch optimizer or a sequence of them")
            optimizer_parameters = set(list_parameters([optimizer]))
            if optimizer_parameters.isdisjoint(model_parameters):
                raise UsageError(
                    "The optimizer contains none of the model's parameters. Create it from this model."
                )
            if not optimizer_parameters <= model_parameters:
                raise UsageError(
                    "The optimizer contains parameters from outside the model, which would not be saved or "
                    "restored. Register their module in the model, as in model.criterion = loss."
                )

    def _validate_schedulers(self) -> None:
        for scheduler in self.schedulers:
            _require_instance("scheduler", scheduler, LRScheduler, "a torch scheduler or a sequence of them")
            if scheduler.optimizer not in self.optimizers:
                raise UsageError("The scheduler belongs to another optimizer. Create it with the task's.")
        for interval in _to_list(self.scheduler_every):
            validate_choice("scheduler_every", interval, ("epoch", "step", None))
        if len(self.scheduler_intervals) != len(self.schedulers):
            raise UsageError("scheduler_every must be a single value, or one value per scheduler.")


def build_task(task: Task | Callable[[], Task], seed: int | None = None) -> Task:
    """`seed` is that with which the caller has just seeded the RNGs."""
    instance = task() if callable(task) else task
    _require_instance("The task", instance, Task, "a Task, or a function that returns one")
    if seed is not None and instance is not task and instance.rng_digest:
        instance.rng_digest += f" seeded:{seed}:{torch.initial_seed()}"
    return instance


def _describe_data(data: Any) -> Any:
    if isinstance(data, tuple | list) and len(data) <= 4:
        return f"({', '.join(map(str, map(_describe_data, data)))})"
    if data is None or isinstance(data, float | int):
        return data
    return type(data).__name__ + (str(list(data.shape)) if hasattr(data, "shape") else "")


def _require_instance(name: str, value: object, expected_type: Any, description: str) -> None:
    if not isinstance(value, expected_type):
        raise UsageError(f"{name} must be {description}, got {type(value).__name__}.")


def _require_function(name: str, value: object, description: str) -> None:
    if not callable(value) or isinstance(value, type):
        raise UsageError(f"{name} must be {description}, got {format_value(value)}.")


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
