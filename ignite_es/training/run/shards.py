"""A checkpoint's sharded tensors, which each rank saves and loads with `torch.distributed.checkpoint`."""

import pickle
import uuid
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException

from ignite_es.errors import UsageError
from ignite_es.training.data.batches import map_leaves
from ignite_es.training.run.directory import RunDirectory
from ignite_es.training.run.inventory import SHARDS_ID_LENGTH, SHARDS_PREFIX
from ignite_es.utils import distributed
from ignite_es.weights.tensors import gather_full_state, is_sharded, map_tensors

#: A sharded tensor is replaced in the state by this prefix followed by the tensor's key.
_PLACEHOLDER_PREFIX = "ignite_es shard "


def save_shards(state: dict[str, Any], model: nn.Module, run_directory: RunDirectory) -> dict[str, Any]:
    """Call on every rank. Return the remaining state, which includes the name of the shard directory."""
    indices_by_layout = {
        _get_layout(parameter): index
        for index, parameter in enumerate(model.parameters())
        if is_sharded(parameter)
    }
    shards: dict[str, Tensor] = {}

    def extract_shard(tensor: Any) -> Any:
        if not is_sharded(tensor) or _get_layout(tensor) not in indices_by_layout:
            return gather_full_state(tensor)
        index = indices_by_layout[_get_layout(tensor)]
        key = f"{len(shards)} {index} {str(tensor.dtype).removeprefix('torch.')}"
        shards[key] = tensor
        return _PLACEHOLDER_PREFIX + key

    def choose_directory() -> Path:
        run_directory.lock.require_held()
        return run_directory / (SHARDS_PREFIX + uuid.uuid4().hex[:SHARDS_ID_LENGTH])

    unsharded_state = map_tensors(extract_shard, state)
    path = distributed.run_on_rank_zero(choose_directory)
    try:
        dcp.save(shards, checkpoint_id=path)
    except CheckpointException as error:
        raise OSError(f"Cannot write {path}: {_get_first_failure(error)}.") from error
    return unsharded_state | {"shards": path.name}


def load_shards(
    unsharded_state: dict[str, Any], model: nn.Module, run_directory: RunDirectory
) -> dict[str, Any]:
    parameters, shards = list(model.parameters()), dict[str, Tensor]()

    def allocate_shard(leaf: Any) -> Any:
        if not (isinstance(leaf, str) and leaf.startswith(_PLACEHOLDER_PREFIX)):
            return leaf
        _, index, dtype = (key := leaf.removeprefix(_PLACEHOLDER_PREFIX)).split()
        if not is_sharded(parameter := parameters[int(index)]):
            raise UsageError(
                f"The run in {run_directory.path} has a sharded model. Shard the model identically."
            )
        return shards.setdefault(key, torch.empty_like(parameter.detach(), dtype=getattr(torch, dtype)))

    state = map_leaves(allocate_shard, unsharded_state)
    path = distributed.run_on_rank_zero(lambda: run_directory / Path(unsharded_state["shards"]).name)
    try:
        dcp.load(shards, storage_reader=_SafeReader(path))
    except CheckpointException as error:
        raise UsageError(
            f"Cannot read {path}: {_get_first_failure(error)}. All ranks need access to that directory."
        ) from error
    return state


def _get_layout(tensor: Any) -> Any:
    return tensor.shape, tensor.placements, tensor.device_mesh


def _get_first_failure(error: CheckpointException) -> BaseException:
    return next(iter(error.failures.values()))[0]


class _SafeReader(dcp.FileSystemReader):
    """Torch's reader would execute arbitrary code from the pickled metadata."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with Path(self.path, ".metadata").open("rb") as file:
            return _MetadataUnpickler(file).load()


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_metadata_class = module == "torch.distributed.checkpoint.metadata" or name == "_StorageInfo"
        if "." not in name and (module == "torch" or module.startswith(("torch.", "pathlib"))):
            value = super().find_class(module, name)
            is_defined_in_module = isinstance(value, type) and value.__module__ == module
            is_allowlisted = isinstance(value, torch.dtype) or name in (
                "Size",
                "_get_layout",
                "PosixPath",
                "WindowsPath",
            )
            if is_allowlisted or (is_metadata_class and is_defined_in_module):
                return value
        raise pickle.UnpicklingError(f"its metadata references {module}.{name}, which was not run")
