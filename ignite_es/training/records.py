"""What earlier `fit` calls in this process have trained: which models and layers, and on which samples."""

from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary, finalize

from torch import Tensor, nn

from ignite_es.training.task import Task
from ignite_es.weights.state_dict import unwrap_model
from ignite_es.weights.tensors import sample_tensor

#: A copy is recognized while the trained layer is unchanged, and for this many `fit` calls in any case.
RETAINED_FIT_COUNT = 4


@dataclass
class ModelRecord:
    """What later calls need to know about a model's earlier `fit` calls. It does not refer to the model."""

    split_seed: int | None = None
    #: The names of the input table's columns, in the order that the model has been trained on.
    columns: list[Any] = field(default_factory=list)
    #: The frozen modules that are in eval mode only because `fit` left them so.
    training_modules: WeakSet[nn.Module] = field(default_factory=WeakSet)
    #: The directory of the last `fit`, and the variables before that run began.
    run_dir: Path | None = None
    initial_variables: Any = None


@dataclass(frozen=True)
class _LayerRecord:
    split_seed: int
    #: One tensor for each `fit` that has led to `weights`.
    sample_ids: tuple[Tensor, ...] = ()
    #: A sample of the weights after the last `fit`. A copy has them too, and a reinitialized layer does not.
    weights: bytes = b""


_MODEL_RECORDS: dict[int, ModelRecord] = {}
#: A weak reference to a parameter itself would make `torch.utils.swap_tensors` fail.
_RECORDS_BY_LAYER = WeakKeyDictionary[nn.Module, _LayerRecord]()
_RECORDS_BY_WEIGHTS = WeakValueDictionary[bytes, _LayerRecord]()
_RETAINED_RECORDS = deque[list[_LayerRecord]](maxlen=RETAINED_FIT_COUNT)


def get_model_record(model: nn.Module) -> ModelRecord:
    if id(model := unwrap_model(model)) not in _MODEL_RECORDS:
        _MODEL_RECORDS[id(model)] = ModelRecord()
        finalize(model, _MODEL_RECORDS.pop, id(model))
    return _MODEL_RECORDS[id(model)]


def find_fit_record(model: nn.Module) -> ModelRecord:
    """Return that of the model's earlier `fit`, or of one that it wraps, as an adapter does."""
    records = filter(None, (_MODEL_RECORDS.get(id(module)) for module in model.modules()))
    return next((record for record in records if record.split_seed is not None), ModelRecord())


def order_training_columns(task: "Task") -> Any:
    """Return `task.train`, with the input columns in the order of the model's earlier `fit`."""
    names, expected_names = _get_input_columns(task.train), find_fit_record(task.model).columns
    if names != expected_names and Counter(names) == Counter(set(expected_names)):
        return task.train[0][expected_names], *task.train[1:]
    return task.train


def _get_input_columns(data: Any) -> list[Any]:
    return list(getattr(data[0], "columns", ())) if isinstance(data, tuple | list) and data else []


@contextmanager
def record_training(task: Task, split_seed: int, get_sample_ids: Callable[[], Tensor]) -> Iterator[None]:
    """Record the split for each trainable layer, and the samples for those that the block changes."""
    model_record, columns = get_model_record(task.model), _get_input_columns(order_training_columns(task))
    model_record.split_seed, model_record.columns = split_seed, columns or model_record.columns
    layers = [m for m in task.model.modules() if any(p.requires_grad for p in m.parameters(recurse=False))]
    for layer in layers:
        weights = _sample_weights(layer)
        earlier = _find_weights_record(layer, weights)
        _RECORDS_BY_LAYER[layer] = _LayerRecord(split_seed, earlier.sample_ids if earlier else (), weights)
    yield
    sample_ids, new_records = get_sample_ids(), []
    for layer in layers:
        if (weights := _sample_weights(layer)) != (earlier := _RECORDS_BY_LAYER[layer]).weights:
            record = _LayerRecord(split_seed, (*earlier.sample_ids, sample_ids), weights)
            _RECORDS_BY_LAYER[layer] = record
            if len(set(array("d", weights))) > 2:  # Any layer can have constant or binary weights.
                _RECORDS_BY_WEIGHTS[weights] = record
                new_records.append(record)
    _RETAINED_RECORDS.append(new_records)


def select_split_seed(model: nn.Module, seed: int | None) -> int:
    """Reuse the split that any layer has been trained on, so that it is not validated on training samples."""
    if (split_seed := find_fit_record(model).split_seed) is not None:
        return split_seed
    records = (_RECORDS_BY_LAYER.get(layer) or _find_weights_record(layer) for layer in model.modules())
    return next((record.split_seed for record in records if record), seed or 0)


def find_trained_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return those that a `fit` has trained, also as part of another model."""
    return [p for m in model.modules() if m in _RECORDS_BY_LAYER for p in m.parameters(recurse=False)]


def find_trained_samples(model: nn.Module) -> list[Tensor]:
    """Return the sample IDs of the `fit` calls whose weights any layer still has."""
    records = filter(None, map(_find_weights_record, model.modules()))
    return list({id(ids): ids for record in records for ids in record.sample_ids}.values())


def _find_weights_record(layer: nn.Module, weights: bytes | None = None) -> _LayerRecord | None:
    weights, record = weights or _sample_weights(layer), _RECORDS_BY_LAYER.get(layer)
    return record if record and record.weights == weights else _RECORDS_BY_WEIGHTS.get(weights)


def _sample_weights(layer: nn.Module) -> bytes:
    parameter = next(layer.parameters(recurse=False), None)
    return b"" if parameter is None or nn.parameter.is_lazy(parameter) else sample_tensor(parameter)
