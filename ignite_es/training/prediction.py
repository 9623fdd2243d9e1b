"""A model's outputs and class probabilities for new data."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from ignite_es.errors import UsageError
from ignite_es.training.batch_guard import BatchGuard
from ignite_es.training.data.batches import (
    get_leaves,
    is_graph,
    map_leaves,
    map_tensor_leaves,
    move_to_device,
)
from ignite_es.training.data.loader_source import LoaderSource
from ignite_es.training.data.source import DataSource
from ignite_es.training.data.splits import DataSplits, SourceFactory
from ignite_es.training.data.tensor_source import compute_columns_digest, is_array
from ignite_es.training.evaluation.evaluator import Evaluator
from ignite_es.training.evaluation.metrics import are_probabilities
from ignite_es.training.forward import ForwardPass
from ignite_es.training.probabilities import (
    OUTPUT_TYPES,
    LabeledOutputs,
    OutputType,
    create_unknown_outputs_error,
    fit_temperature,
    interpret_outputs,
)
from ignite_es.training.records import get_model_record
from ignite_es.training.task import Task
from ignite_es.utils import atomic_io
from ignite_es.weights.best import LABEL, BestMetadata
from ignite_es.weights.digests import compute_digest
from ignite_es.weights.module_state import eval_mode, get_training_modes, set_training_modes
from ignite_es.weights.state_dict import (
    get_model_state,
    get_named_tensors,
    is_placeholder,
    load_model_state,
    reshard,
)
from ignite_es.weights.tensors import copy_to_cpu, sum_bits

if TYPE_CHECKING:
    from ignite_es.training.context import TrainingContext


class Predictor:
    """Runs the task's model in eval mode. Only one batch and its output are on the device at a time."""

    def __init__(self, task: Task, device: torch.device | None = None) -> None:
        self._task, self._device = task, device
        self._weights_digest: str | None = None
        self._best: tuple[Path | None, BestMetadata | None, bool] = None, None, False

    @classmethod
    def from_finished_run(cls, context: "TrainingContext") -> Self:
        """It keeps neither the optimizer's state nor the test data in memory."""
        task, store = copy.copy(context.task), context.controller.store
        task.optimizer, task.scheduler, task.step, task.test = [], None, None, None
        predictor = cls(task)
        predictor._best = store.saved_path, store.best, store.frozen_filter.is_partial
        return predictor

    def record_weights(self) -> None:
        """Call while the model has the best weights, so that a later change is noticed."""
        self._weights_digest = self._compute_weights_digest()

    def _compute_weights_digest(self) -> str:
        tensors = get_named_tensors(self._task.model).items()
        weights = (item for name, item in tensors if isinstance(item, nn.Parameter) or "running_" in name)
        return compute_digest(list(map(sum_bits, weights)))

    @property
    def device(self) -> torch.device:
        """The user may move the model after `fit`."""
        return self._device or next(self._task.model.parameters()).device

    def predict(self, data: Any) -> Any:
        if hasattr(data, "iloc") and data.ndim == 1 and compute_columns_digest(self._task.train):
            raise UsageError("Pass a DataFrame and not a Series. For one row, that is df.iloc[[index]].")
        data = (data,) if is_array(data) else data
        if isinstance(data, Mapping) and isinstance(self._task.train, tuple):
            data = (data,)
        inputs, expected = (
            item[0] if isinstance(item, tuple) and item else item for item in (data, self._task.train)
        )
        if isinstance(inputs, Mapping) and isinstance(expected, Mapping):
            for name in ForwardPass(self._task, self.device).optional_inputs:
                if name in expected and name not in inputs:
                    raise UsageError(f"The data has no {name!r}, which the model got in training. Add it.")
        return self.predict_source(SourceFactory(self._task).create_source(data, "predict", self.device))

    def predict_validation_data(self) -> Any:
        return self.predict_source(self._create_validation_source())

    def predict_source(self, source: DataSource) -> Any:
        if isinstance(source, LoaderSource) and not source.has_defined_order:
            raise UsageError(
                "The loader's sampler determines the order. Pass its dataset, or use no sampler."
            )
        model, forward = self._task.model, ForwardPass(self._task, self.device)
        module = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        guard, outputs, has_graphs = BatchGuard(forward, "predict", source, {}, False), [], False

        def run_step(batch: Any) -> Any:
            try:
                prepared = forward.prepare_unlabeled_batch(batch)
            except (LookupError, ValueError) as error:
                error.add_note("If the task's prepare_batch reads the targets, pass placeholders for them.")
                raise
            output = forward.compute_output(module, prepared)
            return map_tensor_leaves(lambda t: t.to("cpu", copy=True), forward.get_prediction(output, None))

        with self._use_best_weights(), eval_mode(model), torch.no_grad(), closing(source):
            with source.fork_generators(self.device):
                for number, batch in enumerate(source.get_ordered_batches(), 1):
                    has_graphs = is_graph(batch)
                    outputs.append(
                        guard.run_step(run_step, move_to_device(batch, self.device), number=number)
                    )
            reshard(model)
        if not outputs:
            raise UsageError("The prediction data yielded no batches.")
        return _concat_outputs(outputs, None if has_graphs else source.sample_count)

    def predict_proba(self, data: Any, calibrate: bool) -> Tensor:
        logits = self._to_logits(self.predict(data)) / (self._temperature if calibrate else 1.0)
        if self._output_type == "classes":
            return logits.softmax(1)
        logits = logits.reshape(-1, 1) if logits.numel() == len(logits) and logits.ndim <= 2 else logits
        return (torch.cat([-logits, logits], 1) if logits.shape[1:] == (1,) else logits).sigmoid()

    @cached_property
    def _output_type(self) -> OutputType:
        loss = ForwardPass(self._task, self.device).torch_loss
        return OUTPUT_TYPES[loss.name] if loss and loss.name in OUTPUT_TYPES else self._validation.output_type

    def _to_logits(self, outputs: Any) -> Tensor:
        output_type = self._output_type
        if not isinstance(outputs, Tensor):
            raise create_unknown_outputs_error()
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        if (
            output_type == "classes"
            and are_probabilities(outputs)
            and are_probabilities(self._validation.outputs)
        ):
            return outputs.clamp(min=torch.finfo(outputs.dtype).tiny).log()
        return outputs.logit(1e-7) if output_type == "probabilities" else outputs

    @cached_property
    def _validation(self) -> LabeledOutputs:
        pairs = []

        def record(outputs: Any, targets: Any) -> float:
            pairs.append((outputs, targets))
            return 0.0

        task, source = copy.copy(self._task), self._create_validation_source()
        task.evaluate, task.metrics = None, {"predict_proba": record}
        with self._use_best_weights(), closing(Evaluator(task, self.device, "val", source)) as evaluator:
            evaluator.run()
        outputs, targets = pairs[0]
        return interpret_outputs(
            ForwardPass(task, self.device), outputs, targets, evaluator.binary_output_type
        )

    @cached_property
    def _temperature(self) -> float:
        return fit_temperature(self._to_logits(self._validation.outputs), self._validation)

    def _create_validation_source(self) -> DataSource:
        return DataSplits(self._task, self.device, get_model_record(self._task.model).split_seed).val

    @contextmanager
    def _use_best_weights(self) -> Iterator[None]:
        """Once the model's weights have changed, this run's weights are only in its file."""
        model, (path, best, is_partial) = self._task.model, self._best
        with ExitStack() as stack:
            if self._weights_digest not in (None, self._compute_weights_digest()):
                label = (
                    path
                    and path.exists()
                    and getattr(atomic_io.load_checkpoint(path, mmap=True), LABEL, None)
                )
                if not (path and label and BestMetadata(**label) == best) or is_partial:
                    raise UsageError(
                        "The model's weights have changed since this fit, and no file has all of its best "
                        "ones. Pass each fit a separate run_dir and keep='all', or predict before the change."
                    )
                stack.enter_context(use_saved_weights(model, path, is_partial=False))
            elif self._weights_digest:  # A forward pass can change them, as with `max_norm`.
                stack.callback(self.record_weights)
            yield


@contextmanager
def use_saved_weights(model: nn.Module, path: Path, is_partial: bool) -> Iterator[None]:
    weights, modes = atomic_io.load_checkpoint(path, mmap=True), get_training_modes(model)
    state = get_model_state(model)
    names = [
        name for name in state if (name in weights or not is_partial) and not is_placeholder(state[name])
    ]
    previous = copy_to_cpu({name: state[name] for name in names})
    try:
        load_model_state(model, weights, partial=is_partial)
    except UsageError as error:
        raise UsageError(f"{path} does not fit the task's model. {error}") from error
    try:
        yield
    finally:
        load_model_state(model, previous, partial=True)
        set_training_modes(modes)


def _concat_outputs(outputs: list[Any], sample_count: int | None) -> Any:
    """Tensors whose shape differs between batches become a list with one for each sample."""
    first = outputs[0]
    if isinstance(first, list) and not any(isinstance(item, Tensor) for item in first):  # Such as text.
        return [item for output in outputs for item in output]
    if not any(getattr(leaf, "ndim", 0) for leaf in get_leaves(first)) and sample_count != len(outputs):
        raise UsageError("The model returns no output for each sample. Pass a Task(forward=...) that does.")
    leaf_groups = zip(*map(get_leaves, outputs), strict=True)

    def concat_leaves(leaf: Any) -> Any:
        leaves: Any = () if leaf is None else next(leaf_groups)
        if not isinstance(leaf, Tensor) or (leaf.ndim == 0 and leaf is not first):
            return None
        leaves = [torch.atleast_1d(item) for item in leaves]  # `squeeze()` removes a batch dimension of 1.
        if len(leaves) > 1 and sample_count not in (None, sum(map(len, leaves))):
            raise UsageError(
                f"An output of shape {list(leaf.shape)} does not have the samples as its first dimension. "
                "Pass a Task(forward=...) that returns them so."
            )
        if len({item.shape[1:] for item in leaves}) > 1:
            return [sample for item in leaves for sample in item]
        return torch.cat(leaves)

    return map_leaves(concat_leaves, first)
