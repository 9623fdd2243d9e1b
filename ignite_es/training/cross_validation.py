"""One `fit` for each fold of a task's training data."""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from statistics import fmean, pstdev
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ignite_es.errors import UsageError, format_value, to_local_path, validate_int
from ignite_es.rules import Reason
from ignite_es.training.data.batches import get_leaves, map_tensor_leaves
from ignite_es.training.data.splits import SourceFactory
from ignite_es.training.data.splitting import Split, create_splits, is_splitter
from ignite_es.training.fit import fit
from ignite_es.training.records import find_trained_parameters
from ignite_es.training.result import Result
from ignite_es.training.task import Task, build_task
from ignite_es.weights.tensors import are_equal, copy_to_cpu


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidationResult:
    """The folds of `cross_validate`.

    Fields:
        results: The `Result` of each fold.
        splits: For each fold, the indices of its `train` and `val` samples.
    """

    results: list[Result]
    splits: list[Split]
    sample_count: int

    @property
    def scores(self) -> list[float]:
        """The best validation score of each fold."""
        return [math.nan if result.best_score is None else result.best_score for result in self.results]

    @cached_property
    def oof_predictions(self) -> Any:
        """The output for each sample of `train`, by the folds that validated on it, or NaN if none did."""
        indices = torch.cat([split.val for split in self.splits])
        counts = indices.bincount(minlength=self.sample_count)

        def scatter_mean(leaves: list[Tensor]) -> Tensor:
            values = torch.cat(leaves)
            if len(values) != len(indices):
                raise UsageError("oof_predictions needs outputs that have one row for each sample.")
            sums = values.new_zeros(self.sample_count, *values.shape[1:]).index_add_(0, indices, values)
            return sums / counts.reshape(-1, *[1] * (values.ndim - 1))

        outputs = [result._require_predictor().predict_validation_data() for result in self.results]
        return _combine_outputs(scatter_mean, outputs)

    def predict(self, data: Any) -> Any:
        """Return the mean of the folds' outputs."""
        outputs = [result.predict(data) for result in self.results]
        return _combine_outputs(lambda leaves: sum(leaves) / len(leaves), outputs)

    def predict_proba(self, data: Any, calibrate: bool = False) -> Tensor:
        """Return the mean of the folds' class probabilities."""
        return torch.stack([result.predict_proba(data, calibrate) for result in self.results]).mean(0)

    def __repr__(self) -> str:
        mean = fmean(self.scores)
        score = f"{mean:.4g} ± {pstdev(self.scores) if math.isfinite(mean) else mean:.2g}"
        return f"CrossValidationResult(folds={len(self.results)}, {self.results[0].monitor}={score})"


def cross_validate(make_task: Callable[[], Task], cv: Any = 5, **options: Any) -> CrossValidationResult:
    """Run `fit` on each fold of the task's `train`, with a new model each time. The task's `val` is not used.

    Args:
        make_task: A function that returns a new `Task` with the same data at each call.
        cv: A scikit-learn splitter, or the number of folds. Those are shuffled, stratified if the targets are
            classes, and keep each of the task's `groups` together.
        options: Those of `fit`. Each fold has a subdirectory of `run_dir`, such as `fold_1`.
    """
    if not callable(make_task):
        raise UsageError(
            "make_task must be a function that returns a Task, since each fold needs a new model."
        )
    if isinstance(cv, Integral):
        validate_int("cv", cv, minimum=2)
    elif not is_splitter(cv):
        raise UsageError(f"cv must be a number of folds or a scikit-learn splitter, got {format_value(cv)}.")
    folds, results = _Folds(make_task, cv, options.get("seed") or 0), list[Result]()
    for number in itertools.count(1):
        fold_options: dict[str, Any] = options | {"tags": {**options.get("tags", {}), "fold": number}}
        if run_dir := options.get("run_dir"):
            fold_options["run_dir"] = to_local_path("run_dir", run_dir) / f"fold_{number}"
        results.append(result := fit(folds.create_next_task, **fold_options))
        if result.reason is Reason.INTERRUPTED:  # A signal handler of the user's has taken the signal.
            raise KeyboardInterrupt
        if number == len(folds.splits):
            break
    return CrossValidationResult(results, folds.splits, folds.sample_count)


@dataclass
class _Folds:
    make_task: Callable[[], Task]
    cv: Any
    seed: int
    splits: list[Split] = field(default_factory=list)
    sample_count: int = 0
    _fingerprint: Any = None
    _parameters: set[Tensor] = field(default_factory=set)
    _statistics: dict[Tensor, Tensor] = field(default_factory=dict)
    _fold_count: int = 0

    def create_next_task(self) -> Task:
        task = copy.copy(build_task(self.make_task))
        statistics = [
            item
            for name, item in task.model.named_buffers()
            if name.endswith("running_mean") and not is_lazy(item)
        ]
        initial_statistics = [self._statistics.setdefault(item, copy_to_cpu(item)) for item in statistics]
        is_shared = any(
            p.requires_grad and p in self._parameters for p in find_trained_parameters(task.model)
        )
        if is_shared or not all(map(are_equal, statistics, initial_statistics)):
            raise UsageError(
                "make_task returned layers that an earlier fold has trained, which would leak its "
                "validation data. Create or copy the model inside the function."
            )
        self._parameters |= set(task.model.parameters())
        uncached_task = copy.copy(task)
        uncached_task.cache = False
        source = SourceFactory(uncached_task).create_source(task.train, "train", torch.device("cpu"))
        fingerprint = [source.describe(), *map(source.compute_fingerprint().get, ("values", "samples"))]
        if not self.splits:
            self.splits = create_splits(task, source, self.cv, self.seed)
            self._fingerprint, self.sample_count = fingerprint, source.sample_count or 0
        elif fingerprint != self._fingerprint:
            raise UsageError(
                "make_task returned other training data than for the first fold. Load and shuffle the data "
                "outside the function."
            )
        task.val, self._fold_count = self.splits[self._fold_count], self._fold_count + 1
        return task


def _combine_outputs(function: Callable[[list[Tensor]], Any], outputs: list[Any]) -> Any:
    leaves = get_leaves(outputs)
    if not all(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in leaves):
        raise UsageError("The folds' outputs must be floating-point tensors. Use the result of each fold.")
    if isinstance(outputs[0], list) and len({len(output) for output in outputs}) > 1:
        raise UsageError("The outputs differ in shape between batches. Use the result of each fold.")
    leaf_groups = zip(*map(get_leaves, outputs), strict=True)
    return map_tensor_leaves(lambda _: function(list(next(leaf_groups))), outputs[0])
