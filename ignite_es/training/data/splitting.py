"""Selects the training and validation samples of one data source: at random, or by a splitter."""

import copy
import itertools
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ignite_es.errors import UsageError
from ignite_es.training.data.batches import move_to_device
from ignite_es.training.data.source import DataSource
from ignite_es.training.forward import ForwardPass
from ignite_es.training.rng import RNGState
from ignite_es.training.task import Task

_CPU = torch.device("cpu")


class Split(NamedTuple):
    """The indices of the samples, in ascending order."""

    train: Tensor
    val: Tensor


def is_splitter(value: object) -> bool:
    return hasattr(value, "split") and hasattr(value, "get_n_splits")


def split_randomly(source: DataSource, size: int | float, option_name: str, seed: int) -> Split:
    total = _require_sample_count(source)
    count = size if isinstance(size, int) else round(size * total) if 0 < size < 1 else 0
    if not 0 < count < total:
        raise UsageError(
            f"{option_name}={size!r} of {total} samples leaves one split empty. "
            "Pass a fraction between 0 and 1."
        )
    permutation = torch.randperm(total, generator=torch.Generator().manual_seed(int(seed)), device="cpu")
    return Split(permutation[count:].sort().values, permutation[:count].sort().values)


def create_splits(
    task: Task, source: DataSource, splitter: Any, seed: int, max_count: int | None = None
) -> list[Split]:
    """`splitter` may also be a number of folds, or the fraction of the task's groups to hold out."""
    sample_count, groups = _require_sample_count(source), task.groups
    if groups is not None:
        groups = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
        if groups.shape != (sample_count,):
            raise UsageError(f"groups must have {sample_count} values, one per sample, got {groups.shape}.")
    features = task.train[0] if isinstance(task.train, tuple) else None
    features = features if hasattr(features, "iloc") else np.zeros((sample_count, 1))
    targets = _read_targets(task, source)
    # A splitter may shuffle with the global RNG or its own, and must repeat on a resume.
    with RNGState(_CPU).fork_with_fixed_seed():
        np.random.seed(seed % 2**32)
        splitter = (
            _create_default_splitter(splitter, targets, groups) if isinstance(splitter, Real) else splitter
        )
        try:
            pairs = list(
                itertools.islice(copy.deepcopy(splitter).split(features, targets, groups), max_count)
            )
        except (ValueError, TypeError) as error:
            raise UsageError(f"{type(splitter).__name__} cannot split the training data: {error}") from error
    splits = [
        Split(*(torch.from_numpy(np.sort(np.arange(sample_count)[part])) for part in pair)) for pair in pairs
    ]
    if not splits or not all(
        len(train) and len(val) and not torch.isin(val, train).any() for train, val in splits
    ):
        raise UsageError(
            f"{type(splitter).__name__} must give disjoint, non-empty training and validation sets."
        )
    return splits


def _create_default_splitter(size: Any, targets: np.ndarray | None, groups: np.ndarray | None) -> Any:
    from sklearn import model_selection  # It is slow to import.

    if not isinstance(size, Integral):
        return model_selection.GroupShuffleSplit(1, test_size=size)
    is_stratified = False
    if targets is not None and (targets % 1 == 0).all():
        is_stratified = bool(np.unique(targets, return_counts=True)[1].min() >= size)
    name = "Stratified" * is_stratified + "Group" * (groups is not None) + "KFold"
    return getattr(model_selection, name)(size, shuffle=True)


def _read_targets(task: Task, source: DataSource) -> np.ndarray | None:
    """Return the targets if each sample has one number, as stratification needs."""
    forward, targets = ForwardPass(task, next(task.model.parameters()).device), []
    with source.fork_generators(_CPU):
        for batch in source.get_ordered_batches():
            target = forward.prepare_batch(batch).target
            if not (isinstance(target, Tensor) and target.ndim and target.numel() == len(target)):
                break
            targets.append(move_to_device(target.flatten(), _CPU, is_strict=True).double())
    source.close()
    return torch.cat(targets).numpy() if sum(map(len, targets)) == source.sample_count else None


def _require_sample_count(source: DataSource) -> int:
    if source.sample_count is None:  # select_samples then raises an error that gives the reason.
        source.select_samples(torch.arange(0))
    return source.sample_count or 0
