"""A data source over tensors, arrays or pandas tables, which are converted once and batched by index."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from ignite_es.errors import UsageError
from ignite_es.training.data.batches import get_leaves, map_tensor_leaves, move_to_device
from ignite_es.training.data.source import DataSource, get_local_shard, subsample_evenly
from ignite_es.utils import distributed
from ignite_es.weights.digests import compute_digest

#: Batches are gathered in chunks of this size: few indexing calls, yet within the CPU cache.
CHUNK_BYTES = 4 << 20
MAX_VERIFIED_LABEL_BYTES = 64 << 20
#: A sample's ID is a hash of at most this many values of each tensor.
MAX_HASHED_COLUMNS = 256


@dataclass(eq=False)
class TensorSource(DataSource):
    """The rows of `tensors` at `indices`. Splitting it copies no data."""

    tensors: Sequence[Tensor]
    indices: Tensor
    batch_size: int
    eval_batch_size: int
    device: torch.device
    drop_last: bool = False
    is_shuffled: bool = True
    #: A batch whose container structure all batches take, or None for flat tuples.
    template: Any = None

    def __post_init__(self) -> None:
        self.byte_count = sum(tensor.nbytes for tensor in self.tensors)
        self._row_bytes = max(1, self.byte_count // max(1, len(self.tensors[0])))

    def load_to_device(self) -> Self:
        """Return a source that is resident on the device. Otherwise it is copied there chunk by chunk."""
        return replace(self, tensors=move_to_device(list(self.tensors), self.device, is_strict=True))

    @property
    def sample_count(self) -> int:
        return len(self.indices)

    @property
    def batch_count(self) -> int:
        return (
            self.sample_count // self.batch_size
            if self.drop_last
            else -(-self.sample_count // self.batch_size)
        )

    def describe(self) -> str:
        return ", ".join(str([self.sample_count, *tensor.shape[1:]]) for tensor in self.tensors)

    def is_batch_replicated(self, batch_index: int) -> bool:
        return (
            min(self.batch_size, self.sample_count - batch_index * self.batch_size)
            < distributed.get_world_size()
        )

    def compute_fingerprint(self) -> dict[str, Any]:
        return {"values": compute_digest((self.tensors, self.indices))}

    def compute_sample_ids(self) -> Tensor:
        if not all(tensor.layout == torch.strided and tensor.numel() for tensor in self.tensors):
            return super().compute_sample_ids()
        generator = torch.Generator().manual_seed(0)
        ids = torch.zeros(len(self.tensors[0]), dtype=torch.long, device="cpu")
        chunk_size = max(1, CHUNK_BYTES // self._row_bytes)
        for tensor in self.tensors:
            factors = torch.randint(2**62, [MAX_HASHED_COLUMNS], generator=generator, device="cpu")
            for rows, chunk_ids in zip(tensor.split(chunk_size), ids.split(chunk_size), strict=True):
                values = subsample_evenly(rows.reshape(len(rows), -1).T, MAX_HASHED_COLUMNS).T.cpu()
                words = (values.abs() if values.is_complex() else values).float().view(torch.int32)
                chunk_ids.add_((words * factors[: words.shape[1]]).sum(1))
        return ids[self.indices]

    @property
    def has_nonfinite_values(self) -> bool:
        dense = [t for t in self.tensors if t.is_floating_point() and t.layout == torch.strided and t.numel()]
        return not all(extreme.isfinite() for tensor in dense for extreme in (tensor.amin(), tensor.amax()))

    def get_labels(self) -> Tensor | None:
        labels = self.tensors[-1]
        has_labels = self.template is None and len(self.tensors) == 2 and not labels.is_floating_point()
        return (
            labels.cpu()[self.indices] if has_labels and labels.nbytes <= MAX_VERIFIED_LABEL_BYTES else None
        )

    def iter_training_batches(self, epoch: int, skip: int) -> Iterator[Any]:
        order = self.indices
        if self.is_shuffled:
            order = distributed.run_on_rank_zero(
                lambda: self.indices[torch.randperm(self.sample_count, device="cpu")]
            )
        order = order[skip * self.batch_size : self.batch_count * self.batch_size]
        if distributed.get_world_size() == 1 or len(order) == 0:
            return self.iter_batches(order, self.batch_size)
        return (
            self._unflatten_batch(self._gather(get_local_shard(indices)))
            for indices in order.split(self.batch_size)
        )

    def get_evaluation_batches(self) -> "_EvaluationBatches":
        return _EvaluationBatches(self, get_local_shard(self.indices))

    def get_ordered_batches(self) -> "_EvaluationBatches":
        return _EvaluationBatches(self, self.indices)

    def drop_small_last_batch(self, min_size: int) -> Self:
        has_small_last_batch = (
            self.sample_count > self.batch_size and 0 < self.sample_count % self.batch_size < min_size
        )
        return replace(self, drop_last=self.drop_last or has_small_last_batch)

    def select_samples(self, indices: Tensor) -> Self:
        return replace(self, indices=self.indices[indices])

    def concat(self, other: Self) -> Self:
        if all(left is right for left, right in zip(self.tensors, other.tensors, strict=True)):
            return replace(self, indices=torch.cat([self.indices, other.indices]))
        pairs = zip(self.tensors, other.tensors, strict=True)
        tensors = [torch.cat([left.cpu(), right.cpu()]) for left, right in pairs]
        return replace(
            self, tensors=tensors, indices=torch.cat([self.indices, other.indices + len(self.tensors[0])])
        )

    def iter_batches(self, indices: Tensor, batch_size: int) -> Iterator[Any]:
        chunk_size = batch_size * max(1, CHUNK_BYTES // (batch_size * self._row_bytes))
        for start in range(0, len(indices), chunk_size):
            chunk = self._gather(indices[start : start + chunk_size])
            batches = zip(*(tensor.split(batch_size) for tensor in chunk), strict=True)
            yield from batches if self.template is None else map(self._unflatten_batch, batches)

    def _unflatten_batch(self, tensors: tuple[Tensor, ...]) -> Any:
        leaves = iter(tensors)
        return tensors if self.template is None else map_tensor_leaves(lambda _: next(leaves), self.template)

    def _gather(self, indices: Tensor) -> tuple[Tensor, ...]:
        """Return copies, so that in-place operations in the model cannot modify the data."""
        selected = (tensor.index_select(0, move_to_device(indices, tensor.device)) for tensor in self.tensors)
        return move_to_device(tuple(selected), self.device, is_strict=True)


@dataclass(eq=False)
class _EvaluationBatches:
    source: TensorSource
    indices: Tensor

    def __iter__(self) -> Iterator[Any]:
        return self.source.iter_batches(self.indices, self.source.eval_batch_size)

    def __len__(self) -> int:
        return -(-len(self.indices) // self.source.eval_batch_size)


def is_array(value: object) -> bool:
    """Does not import pandas: if `value` is a pandas object, pandas is already imported."""
    pandas = sys.modules.get("pandas")
    return isinstance(value, (Tensor, np.ndarray, *((pandas.DataFrame, pandas.Series) if pandas else ())))


def convert_to_tensors(data: Any, split_name: str) -> tuple[list[Tensor], Tensor, Any] | None:
    """Return the tensors, the row indices that `data` selects and a batch template, or else None."""
    if type(data) is Subset and (parent := convert_to_tensors(data.dataset, split_name)):
        return parent[0], parent[1][torch.as_tensor(data.indices, dtype=torch.long, device="cpu")], None
    if hasattr(data, "iloc"):
        raise UsageError(
            f"The {split_name} data is one table. Pass (features, targets), as in "
            "(df.drop(columns='y'), df['y']), or (df,) if it has no targets."
        )
    arrays = data.tensors if type(data) is TensorDataset else (data,) if is_array(data) else data
    if not _is_array_tree(arrays):
        return None
    tree = _convert_arrays(arrays, split_name)
    tensors = get_leaves(tree)
    if len({tensor.shape[:1] for tensor in tensors}) > 1 or tensors[0].ndim == 0:
        shapes = " and ".join(str(list(tensor.shape)) for tensor in tensors)
        raise UsageError(f"The {split_name} tensors must have one row for each sample, got {shapes}.")
    is_flat = isinstance(tree, tuple) and all(isinstance(item, Tensor) for item in tree)
    template = None if is_flat else map_tensor_leaves(lambda _: torch.empty(0), tree)
    return tensors, torch.arange(len(tensors[0]), device="cpu"), template


def _is_array_tree(data: Any) -> bool:
    """Recognize a dict of arrays, and a tuple of arrays whose inputs may be a dict or a tuple of them."""
    if isinstance(data, Mapping):
        has_names = bool(data) and all(isinstance(name, str) for name in data)
        return has_names and all(is_array(item) or isinstance(item, list) for item in data.values())
    if not (isinstance(data, tuple | list) and data):
        return False
    is_nested = isinstance(data, tuple) and isinstance(data[0], Mapping | tuple) and _is_array_tree(data[0])
    has_inputs = is_array(data[0]) or is_nested
    return has_inputs and all(is_array(item) or isinstance(item, list) for item in data[1:])


def _convert_arrays(data: Any, split_name: str) -> Any:
    if isinstance(data, Mapping):
        return {name: _to_tensor(item, split_name) for name, item in data.items()}
    return tuple(
        (_convert_arrays if isinstance(item, Mapping | tuple) else _to_tensor)(item, split_name)
        for item in data
    )


def align_columns(data: Any, reference: Any, split_name: str) -> Any:
    """Return `data` with its keys and the columns of its tables in the order of those in `reference`."""
    if not (_is_array_tree(data) and _is_array_tree(reference)):
        return data
    if isinstance(data, Mapping) and isinstance(reference, Mapping):
        shared = {
            name: _align_table(data[name], reference[name], split_name) for name in reference if name in data
        }
        return shared | {name: item for name, item in data.items() if name not in shared}
    if isinstance(data, Mapping) or isinstance(reference, Mapping):
        return data
    aligned = [
        (align_columns if isinstance(item, Mapping | tuple) else _align_table)(item, other, split_name)
        for item, other in zip(data, reference, strict=False)
    ]
    return (*aligned, *data[len(aligned) :])


def compute_columns_digest(data: Any) -> str | None:
    """Return a digest of the names and the order of the input table's columns, if there is a table."""
    inputs = data[0] if isinstance(data, tuple | list) and _is_array_tree(data) else data
    tables = inputs.values() if isinstance(inputs, Mapping) else inputs if type(inputs) is tuple else [inputs]
    names = [
        str(name) for table in tables if hasattr(table, "iloc") for name in getattr(table, "columns", ())
    ]
    return compute_digest(names) if names else None


def _align_table(table: Any, reference: Any, split_name: str) -> Any:
    names, expected_names = (list(getattr(item, "columns", ())) for item in (table, reference))
    if names and expected_names and "f" not in {dtype.kind for dtype in table.dtypes}:
        is_numeric = all(dtype.kind in "biu" for dtype in table.dtypes)
        # A table of a few rows can have only integers by chance.
        has_floats = any(dtype.kind == "f" for dtype in reference.dtypes)
        table = table.astype(float) if is_numeric and has_floats else table
    # A table that was created from an array has no names, only positions.
    is_unnamed = any(item == list(range(len(item))) for item in (names, expected_names))
    if names == expected_names or (is_unnamed and set(names) != set(expected_names)):
        return table
    for name in (*expected_names, *names):
        if names.count(name) != 1 or expected_names.count(name) != 1:
            raise UsageError(
                f"The column {name!r} must occur once in both the training data and the {split_name} "
                "data. Use the same columns in both, or pass arrays to match them by position."
            )
    return table[expected_names]


def _to_tensor(value: Any, split_name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    if hasattr(value, "columns"):
        if non_numeric := [column for column, dtype in value.dtypes.items() if dtype.kind not in "biuf"]:
            raise UsageError(f"The {split_name} column {non_numeric[0]!r} is not numeric. Encode or drop it.")
        value = value.to_numpy(float, na_value=np.nan) if np.asarray(value[:1]).dtype.hasobject else value
    try:
        array = np.asarray(value)
    except ValueError:
        raise UsageError(
            f"The rows of the {split_name} data differ in length. Pad them to one length."
        ) from None
    if array.dtype.kind not in "biufc":
        raise UsageError(
            f"The {split_name} data contains {array.flat[0] if array.size else array.dtype!r}, which is "
            "no number. Encode the classes as integers, as with np.unique(labels, return_inverse=True)."
        )
    # Do not require a memory-mapped array to be writable, which could copy it into RAM.
    requirements: Any = ["C"] if isinstance(value, np.memmap) else ["C", "W"]
    return torch.as_tensor(np.require(array, array.dtype.newbyteorder("="), requirements))
