"""Converts a task's `train`, `val` and `test` to data sources."""

import copy
from collections.abc import Mapping
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ignite_es.errors import UsageError
from ignite_es.training.data.batches import is_graph
from ignite_es.training.data.cache import cache_dataset
from ignite_es.training.data.graph_source import GraphSource
from ignite_es.training.data.loader_source import LoaderSource
from ignite_es.training.data.source import SPLIT_NAMES, DataSource
from ignite_es.training.data.splitting import Split, create_splits, is_splitter, split_randomly
from ignite_es.training.data.tensor_source import TensorSource, align_columns, convert_to_tensors
from ignite_es.training.records import find_trained_samples, order_training_columns
from ignite_es.training.task import Task
from ignite_es.utils import distributed

#: The training and validation tensors together may occupy this fraction of a GPU's free memory.
MAX_FREE_MEMORY_FRACTION = 0.4
#: A smaller overlap with an earlier training set is accepted, because unrelated data can share a few samples.
MAX_OVERLAP_FRACTION = 0.02


class SourceFactory:
    """Converts data in any form that a task takes to a data source."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._graphs: dict[tuple[int, torch.device], Any] = {}
        self._budgets: dict[torch.device, float] = {}

    def create_source(self, data: Any, split: str, device: torch.device) -> DataSource:
        source: DataSource
        if is_graph(data):
            if (key := (id(data), device)) not in self._graphs:
                self._graphs[key] = copy.copy(data).to(device)  # A PyG graph's `to` is in-place.
            graph = self._graphs[key]
            all_nodes = torch.arange(graph.num_nodes, device=device) if split == "predict" else None
            source = (
                GraphSource.from_mask(graph, split) if all_nodes is None else GraphSource(graph, all_nodes)
            )
        elif isinstance(data, DataLoader):
            source = LoaderSource(data, device, self._task.eval_batch_size, split != "train")
        elif converted := convert_to_tensors(
            align_columns(data, order_training_columns(self._task), SPLIT_NAMES[split]), SPLIT_NAMES[split]
        ):
            eval_batch_size = self._get_eval_batch_size(device, converted[0][-1].shape[1:].numel() == 1)
            source = TensorSource(
                *converted[:2], self._task.batch_size, eval_batch_size, device, template=converted[2]
            )
        else:
            source = LoaderSource(
                self._create_loader(data, split), device, self._get_eval_batch_size(device), split != "train"
            )
        if source.sample_count == 0:
            raise _create_empty_split_error(split)
        if self._task.cache and split != "predict" and isinstance(source, LoaderSource):
            source = cache_dataset(source, SPLIT_NAMES[split])
        if split == "train" and source.batch_count == 0:
            raise UsageError(
                "The training loader yields no batches. Reduce its batch_size, or set drop_last=False."
            )
        return self._load_within_budget(source, split) if isinstance(source, TensorSource) else source

    def _load_within_budget(self, source: TensorSource, split: str) -> TensorSource:
        if source.device.type == "cuda":
            free_bytes = torch.cuda.mem_get_info(source.device)[0]
            budget = self._budgets.setdefault(source.device, MAX_FREE_MEMORY_FRACTION * free_bytes)
            if split in ("test", "predict") or source.byte_count > budget:  # Those are read only once.
                return source
            self._budgets[source.device] -= source.byte_count
        return source.load_to_device()

    def _get_eval_batch_size(self, device: torch.device, has_scalar_targets: bool = False) -> int:
        """With a prediction for each token or pixel, a larger batch could exhaust a GPU's memory."""
        factor = 4 if has_scalar_targets or device.type != "cuda" else 1
        return self._task.eval_batch_size or factor * self._task.batch_size

    def _create_loader(self, data: Any, split: str) -> DataLoader:
        if isinstance(data, IterableDataset):
            return DataLoader(data, self._task.batch_size)
        is_list = isinstance(data, list | tuple)
        is_dataset = not is_list and hasattr(data, "__getitem__") and hasattr(data, "__len__")
        if (is_list or is_dataset) and len(data) == 0:
            raise _create_empty_split_error(split)
        if (is_list or isinstance(data, Dataset)) and is_graph(data[0]):
            from torch_geometric.loader import DataLoader as GraphLoader

            return GraphLoader(data, self._task.batch_size, shuffle=True)
        if not is_dataset or isinstance(data, dict | str):
            raise UsageError(
                f"{split} must be a tuple or dict of arrays, a Dataset, a DataLoader or a graph with masks, "
                f"got {type(data).__name__}."
            )
        return DataLoader(data, self._task.batch_size, shuffle=True)


class DataSplits(SourceFactory):
    """A task's data sources. Random splits depend only on the seed, so all ranks and resumes agree."""

    def __init__(self, task: Task, device: torch.device, seed: int | None) -> None:
        super().__init__(task)
        self._device, self._seed = device, seed or 0
        self._full_train = self.create_source(task.train, "train", device)
        self.train = self._full_train
        self._split = self._select_split()
        if self._split:
            self.train = self._full_train.select_samples(self._split.train)
        self.val = self.create_validation_source(device)
        has_test_mask = is_graph(task.train) and "test_mask" in task.train
        test = task.train if task.test is None and has_test_mask else task.test
        self.test = None if test is None else self.create_source(test, "test", device)

    def create_validation_source(self, device: torch.device) -> DataSource:
        task = self._task
        if self._split:
            full_train = (
                self._full_train
                if device == self._device
                else self.create_source(task.train, "train", device)
            )
            return full_train.select_samples(self._split.val).as_validation_source()
        if task.val is None and not is_graph(task.train):
            raise UsageError(
                "Early stopping needs validation data. Pass val=data, or val=0.2 to hold out part of train."
            )
        return self.create_source(task.train if task.val is None else task.val, "val", device)

    def require_unseen_validation(self) -> None:
        """Reject a split whose samples an earlier `fit` has trained on. Explicit data is not verified."""
        trained_ids = find_trained_samples(self._task.model) if self._split else []
        if not (self._split and trained_ids and len(self._sample_ids)):
            return
        val_ids = self._sample_ids[self._split.val]
        # Data with few distinct values repeats samples in any split, at about the rate of this one.
        is_duplicate = torch.isin(val_ids, self.get_train_sample_ids())
        overlap = int((torch.isin(val_ids, torch.cat(trained_ids)) & ~is_duplicate).sum())
        if overlap > MAX_OVERLAP_FRACTION * len(val_ids) + 2 * int(is_duplicate.sum()):
            raise UsageError(
                f"An earlier fit has trained this model on {overlap} of the {len(val_ids)} samples that val "
                "holds out now, so the validation score would be too good. Keep train and val as they were, "
                "or split the data yourself and pass every stage the same validation data."
            )

    def get_train_sample_ids(self) -> Tensor:
        ids = self._sample_ids
        return ids[self._split.train] if self._split and len(ids) else ids

    @cached_property
    def _sample_ids(self) -> Tensor:
        return self._full_train.compute_sample_ids()

    def select_subset(self, source: DataSource, size: int | float | None) -> DataSource:
        if size is None or (isinstance(size, int) and size >= (source.sample_count or size + 1)):
            return source
        return source.select_samples(split_randomly(source, size, "val_subset", self._seed).val)

    def concat_train_and_val(self) -> DataSource:
        if type(self.train) is not type(self.val):
            raise UsageError(
                "refit requires train and val of the same type: both tensors, or both datasets or loaders."
            )
        source = self.train.concat(self.val)
        is_copy = isinstance(source, TensorSource) and source.tensors[0] is not self.train.tensors[0]  # type: ignore[attr-defined]
        return self._load_within_budget(source, "train") if is_copy else source  # type: ignore[arg-type]

    def _select_split(self) -> Split | None:
        task, val = self._task, self._task.val
        if isinstance(val, Real) and task.groups is None:
            return split_randomly(self._full_train, float(val), "val", self._seed)
        if isinstance(val, Real) or is_splitter(val):
            return create_splits(task, self._full_train, val, self._seed, max_count=1)[0]
        return val if isinstance(val, Split) else None


def require_same_data_on_all_ranks(sources: Mapping[str, DataSource | None]) -> None:
    for split, source in sources.items() if distributed.get_world_size() > 1 else ():
        if source is None:
            continue
        fingerprint = source.compute_fingerprint()
        # Training samples are not compared, because augmentation may differ between ranks.
        local_summary = [
            source.describe(),
            fingerprint["values"],
            split != "train" and fingerprint.get("samples"),
        ]
        if any(summary != local_summary for summary in distributed.all_gather_object(local_summary)):
            raise UsageError(
                f"The processes have different {SPLIT_NAMES[split]} data. Pass the full data in the same "
                "order on every rank; it is sharded automatically."
            )


def _create_empty_split_error(split: str) -> UsageError:
    return UsageError(f"The {SPLIT_NAMES[split]} set is empty. {split} must contain at least one sample.")
