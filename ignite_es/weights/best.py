"""The best weights of a run."""

import copy
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import torch
from torch import Tensor, nn

from ignite_es.errors import UsageError
from ignite_es.utils import atomic_io
from ignite_es.utils.async_writer import LARGE_STATE_BYTES, Job
from ignite_es.utils.atomic_io import find_free_path
from ignite_es.utils.distributed import DistributedContext
from ignite_es.weights.best_files import BestWeightsFiles
from ignite_es.weights.external_parameters import ExternalParameters
from ignite_es.weights.frozen_filter import FrozenParameterFilter
from ignite_es.weights.module_state import get_training_modes, set_training_modes
from ignite_es.weights.state_dict import (
    Snapshot,
    Weights,
    get_model_state,
    load_model_state,
)
from ignite_es.weights.tensors import (
    are_equal,
    copy_to_cpu,
    count_bytes,
    gather_full_state,
    get_local_tensor,
    is_sharded,
    shard_like,
)

#: The attribute of a saved `state_dict` that holds its `BestMetadata`, so that the keys remain the model's.
LABEL = "ignite_es"
#: Writes the weights to the checkpoint directory, by calling the second argument with them.
type CheckpointFunction = Callable[[Weights, Callable[[Mapping[str, Any]], None]], None]


@dataclass(frozen=True)
class BestMetadata:
    """Identifies the best weights. The field names are saved keys."""

    score: float
    check: int
    epoch: int
    kind: str = "raw"  # Or "averaged".
    training: bool = False  # The model's mode when the weights were copied.
    origin: str | None = None  # Identifies the run.
    metrics: Mapping[str, Any] = field(default_factory=dict, compare=False)


class LastWeights(TypedDict):
    """What the best weights replaced at the end of a run."""

    weights: Weights | None  # `None` with `in_memory=False`.
    training: bool
    external: list[Tensor]


class BestWeightsState(TypedDict):
    name: str
    weights: Weights | None
    label: dict[str, Any] | None  # The fields of `BestMetadata`.
    left_out: NotRequired[dict[str, str] | None]  # With `keep="trainable"`: digests of frozen parameters.
    omitted: NotRequired[list[str]]  # Entries of `weights` to take from the resumed model.
    external: NotRequired[list[Tensor]]  # Parameters that the optimizers train outside the model.
    last: NotRequired[LastWeights]
    rollback: NotRequired[tuple[Weights, bool]]  # The fields of a `Snapshot`.


class _StagingBuffer:
    """A copy of the weights. Reusing its memory matters: allocation takes ten times as long as copying."""

    def __init__(self, weights: Weights, is_reusable: bool) -> None:
        self.weights, self.is_reusable = weights, is_reusable
        self.pending_jobs: weakref.WeakSet[Job] = weakref.WeakSet()


class BestWeightsStore:
    """Every rank makes the same calls, and stores its own shard."""

    def __init__(
        self,
        path: Path | None = None,
        overwrite: bool = False,
        in_memory: bool = True,
        process_group: DistributedContext | None = None,
        keep: str = "all",
    ) -> None:
        self.in_memory, self.process_group = in_memory, process_group or DistributedContext()
        self.files = BestWeightsFiles(path, overwrite, self.process_group)
        self.frozen_filter, self.external = FrozenParameterFilter(keep), ExternalParameters()
        self.reset()

    def reset(self) -> None:
        self.best: BestMetadata | None = None
        self._buffer: _StagingBuffer | None = None
        #: The previous buffer, which lives for as long as a write needs it.
        self._spare_buffers: weakref.WeakSet[_StagingBuffer] = weakref.WeakSet()
        self.external.reset()
        self._omitted_names: list[str] = []
        self._last: LastWeights | None = None
        #: The weights of the best check, if a plateau needs them and the best weights are from elsewhere.
        self.rollback: Snapshot | None = None
        self._is_saved = False
        self.frozen_filter.reset()
        self.files.reset()

    @property
    def has_weights(self) -> bool:
        return self._buffer is not None or self._is_saved

    @property
    def saved_path(self) -> Path | None:
        return self.files.paths[0] if self.files.paths and self._is_saved and self.files.is_intact() else None

    def set_directory(self, directory: Path | None, require_lock: Callable[[], None] | None = None) -> None:
        if directory != self.files.directory and self._is_saved:
            with suppress(FileNotFoundError):
                self._set_weights(self._get_weights())
            self._is_saved = False
        self.files.set_directory(directory, require_lock)

    def claim_files(self) -> None:
        if self.best is None:
            self.files.select_filename()
        if not self.in_memory and not self.files.paths:
            raise UsageError("in_memory=False keeps the best weights on disk: pass path or checkpoint_dir.")
        self.files.require_available()
        if not self._is_saved:
            self.save()

    def resume(self, model: nn.Module | None, is_better: Callable[[float], bool], has_rollback: bool) -> None:
        """Reconcile a loaded state with the model, and with the files, which may hold a later best."""
        live_state = {} if model is None else get_model_state(model)
        if model is not None:
            find_changed = partial(self.frozen_filter.find_changed_parameter, model)
            if name := self.process_group.run_on_rank_zero(find_changed):
                raise UsageError(
                    f"The state was saved with other frozen weights: {name} has changed. "
                    "Build the model from the same pretrained weights."
                )
            if self._buffer and self._omitted_names:
                omitted = {name: live_state[name] for name in self._omitted_names if name in live_state}
                self._buffer.weights.update(omitted := copy_to_cpu(omitted))
                if self._last and self._last["weights"] is not None:
                    self._last["weights"].update(omitted)
            self._omitted_names = []
        for path in self.files.paths:
            if found := self.process_group.run_on_rank_zero(partial(self._inspect_file, path, is_better)):
                if has_rollback:
                    self.keep_best_for_rollback()
                self.best, self._is_saved = found[0], False
                self._set_weights(found[1])
            self.files.adopt(path)
        self.claim_files()
        if self._buffer and any(map(is_sharded, live_state.values())):
            for name, value in self._buffer.weights.items():
                self._buffer.weights[name] = copy_to_cpu(shard_like(value, live_state.get(name)))

    def rename_saved_file(self) -> Path | None:
        """Rename the file at `path`, so that the next run does not replace it. Return its new path."""
        path = self.files.path
        if path is None or self.files.overwrite or not self._is_saved:
            return None
        new_stem = f"{path.stem}_previous"
        return self.process_group.run_on_rank_zero(
            lambda: path.rename(find_free_path(path.with_stem(new_stem))) if self.saved_path else None
        )

    def adopt_saved_files(self) -> None:
        """Take over the files in which another process has saved the loaded state's best weights."""
        for path in self.files.paths:
            weights = atomic_io.load_checkpoint(path, mmap=True) if path.is_file() else None
            if self.best and (label := getattr(weights, LABEL, None)) and BestMetadata(**label) == self.best:
                self.files.adopt(path)
                self._is_saved = True

    def update(
        self,
        best: BestMetadata,
        source: nn.Module | Snapshot | None,
        unused_copy: Snapshot | None = None,
    ) -> None:
        """Copy new best weights into memory. `unused_copy` offers its memory for the first of them."""
        origin, self.best, self._is_saved = self.best and self.best.origin, best, False
        if isinstance(source, nn.Module):
            if unused_copy and not self._buffer:
                self._buffer = _StagingBuffer(unused_copy.weights, is_reusable=True)
            self._copy_weights(self._get_live_state(source))
        else:
            self._set_weights(source and source.weights)
        self.best = replace(best, origin=origin or self._compute_origin(best))

    def create_snapshot(self, model: nn.Module) -> Snapshot:
        with torch.inference_mode(False):  # Inference tensors could not be reused as buffers.
            return Snapshot(copy_to_cpu(self._get_live_state(model)), model.training)

    def add_unfrozen_parameters(self) -> None:
        """Call before an optimizer step, while newly trainable parameters have their values of the best."""
        if (unfrozen := self.frozen_filter.pop_unfrozen()) and self.has_weights:
            weights = copy.copy(self._get_weights())
            weights.update(copy_to_cpu({name: unfrozen[name] for name in unfrozen if name not in weights}))
            self._set_weights(weights)
            self.save()

    def save(self, save_checkpoint: CheckpointFunction | None = None) -> None:
        if not self.files.paths or self._buffer is None:
            return
        weights: Any = gather_full_state(self._buffer.weights)
        if hasattr(weights, "__dict__"):
            setattr(weights, LABEL, vars(self.best))
        for path in self.files.paths:
            if save_checkpoint and path != self.files.path:
                save_checkpoint(weights, partial(self._write_file, path))
            else:
                self._write_file(path, weights)
        if not self.in_memory and not any(map(is_sharded, self._buffer.weights.values())):
            self._buffer = None if self.files.can_load() else self._buffer

    def retain_buffer(self, job: Job) -> Job:
        """Wrap a job that reads the current weights later, so that they are not overwritten before."""
        wrapper: Any = partial(job)
        wrapper.buffers = [self._buffer, *self._spare_buffers]  # The spare stays allocated for the next best.
        if self._buffer:
            self._buffer.pending_jobs.add(wrapper)
        return wrapper

    def restore(self, model: nn.Module, keep_last: bool = False) -> None:
        """Load the best weights. With `keep_last`, `restore_last` can undo that."""
        if not (self.best and self.has_weights):
            raise UsageError("The best weights were not kept. Pass the model: stopper(score, model).")
        weights, last = self._get_weights(mmap=True), None
        if keep_last and not self._holds_weights(model, weights):
            last_weights = self.create_snapshot(model).weights if self.in_memory else None
            last = LastWeights(
                weights=last_weights, training=model.training, external=self.external.read_values(model)
            )
        load_model_state(model, weights, self.best.training, self.frozen_filter.is_partial)
        self.external.load_values(model, self.external.values)
        self._last = (self._last or last) if keep_last else None
        if name := self.frozen_filter.find_changed_parameter(model, saved_names=weights):
            warnings.warn(
                f"The frozen parameter {name} has changed since the best check, and keep='trainable' did not "
                "save it, so the model may not reproduce best_score. Use keep='all'.",
                stacklevel=2,
            )

    @contextmanager
    def use_best_weights(self, model: nn.Module) -> Iterator[bool]:
        """Load the best weights for the block. Yield `False` if they no longer fit the model."""
        assert self.best is not None
        current, external = self.create_snapshot(model), self.external.read_values(model)
        modes, is_partial = get_training_modes(model), self.frozen_filter.is_partial
        try:
            load_model_state(model, self._get_weights(mmap=True), self.best.training, is_partial)
        except UsageError:
            yield False
            return
        try:
            self.external.load_values(model, self.external.values)
            yield True
        finally:
            load_model_state(model, *current, partial=is_partial)
            self.external.load_values(model, external)
            set_training_modes(modes)

    def keep_best_for_rollback(self) -> None:
        """Call before the best is replaced by weights that are not from one of this run's checks."""
        if self.best and self.has_weights and not self.rollback:
            self.rollback = Snapshot(copy_to_cpu(self._get_weights()), self.best.training)

    def roll_back(self, model: nn.Module) -> None:
        if self.rollback:
            load_model_state(model, *self.rollback, partial=self.frozen_filter.is_partial)
        else:
            self.restore(model)

    def is_loaded_in(self, model: nn.Module) -> bool:
        state, weights = self._get_live_state(model), self._get_weights(mmap=True)
        return state.keys() == weights.keys() and all(are_equal(state[name], weights[name]) for name in state)

    def restore_last(self, model: nn.Module) -> None:
        """Undo the restore at the end of a run that now continues, unless the weights were changed since."""
        last, self._last = self._last, None
        if last is None:
            return
        if not self._holds_weights(model, self._get_weights(mmap=True)):
            warnings.warn(
                "The model has changed since its best weights were restored, so training continues from its "
                "current weights, not from the last ones. Call restore_best() before an intended change.",
                stacklevel=2,
            )
            return
        if last["weights"] is None:
            warnings.warn(
                "Training continues from the best weights: with in_memory=False, the last weights were "
                "discarded when the best were restored. To keep them, use in_memory=True.",
                stacklevel=2,
            )
            return
        load_model_state(model, last["weights"], last["training"], self.frozen_filter.is_partial)
        self.external.load_values(model, last["external"])

    def state_dict(self, is_borrowed: bool = False, saved_model: nn.Module | None = None) -> BestWeightsState:
        """Return this rank's shards without copying them.

        Args:
            is_borrowed: Whether the caller uses `retain_buffer`, so that the memory can still be reused.
            saved_model: A model that is saved in the same checkpoint. Its frozen parameters are omitted.
        """
        if self._buffer and not is_borrowed:
            self._buffer.is_reusable = False
        weights, omitted_names = self._get_weights() if self.has_weights else None, self._omitted_names
        last = self._last
        if weights and saved_model is not None:
            last_weights = last and last["weights"]
            omitted_names = _find_unchanged_frozen(saved_model, weights)
            if last and last_weights:
                omitted_names = [
                    name for name in omitted_names if are_equal(weights[name], last_weights.get(name))
                ]
                last = last | {"weights": _omit_entries(last_weights, omitted_names)}
            weights = _omit_entries(weights, omitted_names)
        optional: dict[str, Any] = {"omitted": omitted_names, "external": self.external.values, "last": last}
        optional["rollback"] = self.rollback and tuple(self.rollback)
        state: dict[str, Any] = {
            "name": self.files.filename,
            "weights": weights,
            "label": self.best and dict(vars(self.best)),
        }
        state |= self.frozen_filter.state_dict() | {key: value for key, value in optional.items() if value}
        return cast(BestWeightsState, state)

    def load_state_dict(self, state: BestWeightsState) -> None:
        self.frozen_filter.load_state_dict(state)
        self.files.set_filename(state["name"])
        self.best, self._is_saved = BestMetadata(**state["label"]) if state["label"] else None, False
        self._set_weights(copy_to_cpu(state["weights"], clone=False))
        self._omitted_names = state.get("omitted", [])
        self.external.reset(state.get("external", []))
        self._last = state.get("last")
        self.rollback = Snapshot(*state["rollback"]) if "rollback" in state else None

    def __getstate__(self) -> dict[str, Any]:
        weights = self._buffer and self._buffer.weights
        return vars(self) | {"_buffer": weights, "_spare_buffers": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _spare_buffers=weakref.WeakSet())
        self._set_weights(state["_buffer"])

    def _write_file(self, path: Path, weights: Mapping[str, Any]) -> None:
        self.files.write(weights, path, self.retain_buffer)
        self._is_saved = True

    def _get_live_state(self, model: nn.Module) -> Weights:
        return (
            self.frozen_filter.get_state(model) if self.frozen_filter.is_partial else get_model_state(model)
        )

    def _get_weights(self, mmap: bool = False) -> Weights:
        return self._buffer.weights if self._buffer else self.files.load(mmap)

    def _set_weights(self, weights: Weights | None) -> None:
        """Store weights that others may refer to."""
        self._buffer = None if weights is None else _StagingBuffer(weights, is_reusable=False)

    def _copy_weights(self, live_state: Weights) -> None:
        """Copy into a buffer that no write is reading. There are at most two, which alternate."""
        if self.files.writer.is_deferred and count_bytes(live_state.values()) > LARGE_STATE_BYTES:
            self.files.writer.discard_queued_writes()
        buffers = [buffer for buffer in (self._buffer, *self._spare_buffers) if buffer and buffer.is_reusable]
        free_weights = next((buffer.weights for buffer in buffers if not buffer.pending_jobs), None)
        self._spare_buffers = weakref.WeakSet([buffer for buffer in buffers if buffer.pending_jobs][:1])
        self._buffer = None
        del buffers  # Release non-reusable buffers before allocating, to limit peak memory.
        with torch.inference_mode(False):
            self._buffer = _StagingBuffer(copy_to_cpu(live_state, buffers=free_weights), is_reusable=True)

    def _holds_weights(self, model: nn.Module, weights: Weights) -> bool:
        parameters = (item for item in get_model_state(model).items() if isinstance(item[1], nn.Parameter))
        return all(are_equal(value, weights[name]) for name, value in parameters if name in weights)

    def _compute_origin(self, first_best: BestMetadata) -> str:
        """Return an identifier that differs between runs, but is reproducible from a seed."""
        values = self._buffer.weights.values() if self._buffer else ()
        tensors = [get_local_tensor(value) for value in values if isinstance(value, Tensor)]
        dense = [
            tensor for tensor in tensors if tensor.layout == torch.strided and tensor.is_floating_point()
        ]
        checksum = sum(tensor.flatten()[:16].double().sum().item() for tensor in dense)
        return f"{first_best.score!r} {checksum!r}"

    def _inspect_file(
        self, path: Path, is_better: Callable[[float], bool]
    ) -> tuple[BestMetadata, Weights] | None:
        """Return the file's contents if they are this run's and better. Displace another run's file."""
        if not path.is_file():
            return None
        try:
            weights = atomic_io.load_checkpoint(path, mmap=True)
        except UsageError:
            weights = None
        label, origin = getattr(weights, LABEL, {}), self.best and self.best.origin
        if origin and label.get("origin") == origin:
            is_later_best = is_better(label["score"]) and not self.files.is_locked
            is_later_best &= not self.external.values  # The file does not have the matching ones.
            return (BestMetadata(**label), copy_to_cpu(weights)) if is_later_best else None
        is_same = _are_states_equal(weights, self._buffer and self._buffer.weights)
        del weights  # Windows cannot rename a mapped file.
        if not is_same:
            self.files.displace_foreign_file(path, has_best=bool(origin))
        return None


def _omit_entries(weights: Weights, names: Sequence[str]) -> Weights:
    weights = copy.copy(weights)  # This keeps the `_metadata` attribute.
    for name in names:
        del weights[name]
    return weights


def _find_unchanged_frozen(model: nn.Module, weights: Weights) -> list[str]:
    """Return the names of frozen parameters, and of their quantization state, that equal `weights`."""
    parameters = model.named_parameters(remove_duplicate=False)
    frozen_names = {name for name, value in parameters if not (value.requires_grad or is_sharded(value))}
    return [
        name
        for name, value in get_model_state(model).items()
        if not frozen_names.isdisjoint((name, name.rpartition(".")[0]))
        and are_equal(value, weights.get(name))
    ]


def _are_states_equal(left: Any, right: Any) -> bool:
    try:
        torch.testing.assert_close(left, right, rtol=0, atol=0, equal_nan=True)
    except (AssertionError, TypeError):
        return False
    return True
