"""The loss over a full dataset, computed from the outputs of its real batches."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ignite_es.training.data.batches import (
    concat_batches,
    get_leaves,
    has_batch_size,
    map_tensor_leaves,
    move_to_device,
)
from ignite_es.training.evaluation.loss_trace import LossTrace, LossTracer, Number
from ignite_es.training.evaluation.trace_combination import UnknownReductionError, combine_traces
from ignite_es.training.forward import ForwardPass, Losses, PreparedBatch
from ignite_es.training.variables import preserve_variables
from ignite_es.utils.distributed import DistributedContext
from ignite_es.utils.references import VariableFinder
from ignite_es.weights.tensors import count_bytes

#: Limits on the buffered outputs and targets: if the loss is a sum of sums and means, and otherwise.
MAX_BUFFER_BYTES, MAX_REQUIRED_BUFFER_BYTES = 32 << 20, 1 << 30
#: A larger batch is never copied.
MAX_BATCH_BYTES = 256 << 20
#: The memory of a loss that compares all pairs of samples is quadratic in the sample count.
MAX_COUPLED_SAMPLES = 8192
#: The number of scalars stacked into one tensor, since each tensor occupies a block of device memory.
BLOCK_SIZE = 1024
#: Relative tolerances for rounding.
_REPEAT_TOLERANCE, _TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-6, 1e-4, 3e-2
_SHAPE_ERRORS = (RuntimeError, ValueError, TypeError, IndexError, AssertionError)


class LossAccumulator:
    """Batch losses and their weights, which stay on the device until they are read."""

    def __init__(self) -> None:
        self._pending: list[tuple[Tensor, Number]] = []
        self._blocks: list[list[Tensor | Sequence[Number]]] = []

    def add(self, loss: Tensor, weight: Number) -> None:
        self._pending.append((loss, weight))
        if len(self._pending) == BLOCK_SIZE:
            self._flush_pending()

    def to_list(self) -> list[tuple[float, float]]:
        self._flush_pending()
        columns = (
            [c.tolist() if isinstance(c, Tensor) else map(float, c) for c in block] for block in self._blocks
        )
        return [entry for block in columns for entry in zip(*block, strict=True)]

    def _flush_pending(self) -> None:
        if self._pending:
            columns = zip(*self._pending, strict=True)
            self._blocks.append(
                [torch.stack(c) if all(isinstance(v, Tensor) for v in c) else c for c in columns]
            )
        self._pending = []


class DeclaredLoss:
    """The weighted mean or the sum of the batch losses, for `loss_weight` and for torch's own losses.

    Ignite's `Loss` weights them by batch size, which is wrong for sums, class weights and ignored targets.
    """

    def __init__(self, forward: ForwardPass, model: nn.Module, process_group: DistributedContext) -> None:
        self._forward, self._model, self._process_group = forward, model, process_group
        #: What a binary cross-entropy showed the outputs to be: "logits", "probabilities" or `None`.
        self.binary_output_type: str | None = None
        self.reset()

    def reset(self) -> None:
        self._batch_count = 0
        self._accumulators: dict[str, LossAccumulator] = defaultdict(LossAccumulator)

    def run_batch(self, batch: PreparedBatch) -> Any:
        """Run the model and the loss once, and return the output."""
        forward, reduction = self._forward, self._forward.reduction
        output = forward.compute_output(self._model, batch)
        tracer = None if self._batch_count else self._forward.create_tracer(batch)
        with tracer or nullcontext():
            losses = forward.compute_losses(output, batch.target)
        if tracer:
            self.binary_output_type = _get_binary_output_type(tracer, output)
        self._batch_count += 1
        assert reduction is not None
        weight = 1 if reduction.is_sum else reduction.count_elements(batch)
        for name, loss in losses.items():
            self._accumulators[name].add(loss.clone(), weight)  # The loss may update it in place.
        return output

    def compute(self) -> dict[str, float]:
        local_entries = {name: accumulator.to_list() for name, accumulator in self._accumulators.items()}
        results, reduction = {}, self._forward.reduction
        for name, entries in self._gather_entries(local_entries).items():
            total = sum(
                loss * weight for loss, weight in entries if weight
            )  # The mean over no targets is NaN.
            is_sum = reduction is not None and reduction.is_sum
            results[name] = total if is_sum else total / (sum(weight for _, weight in entries) or math.nan)
        return results

    def _gather_entries[T](self, local_entries: dict[str, list[T]]) -> dict[str, list[T]]:
        entries: dict[str, list[T]] = defaultdict(list)
        for rank_entries in self._process_group.all_gather_object(local_entries):
            for name, values in rank_entries.items():
                entries[name] += values
        return entries


class ObservedLoss(DeclaredLoss):
    """Any other loss. If it depends only on the rows of the outputs and targets, it is called on all of them.

    Otherwise, or if they cannot be concatenated, the traces of the batch losses are combined. The additional
    calls of the loss leave its state unchanged.

    Args:
        sample_count: The size of the dataset, if known.
        required_by: What needs the batch losses to be additive in training, if anything does.
        is_concurrent: Whether another thread is training, so that no global setting may change.
    """

    def __init__(
        self,
        forward: ForwardPass,
        model: nn.Module,
        process_group: DistributedContext,
        sample_count: int | None,
        required_by: str | None = None,
        is_concurrent: bool = False,
    ) -> None:
        self._sample_count, self._required_by, self._is_concurrent = sample_count, required_by, is_concurrent
        members = [*model.modules(), *model.parameters(), *model.buffers()]
        self._finder = VariableFinder({"loss": forward.loss}, members)
        self._encoders = [module for module in model.modules() if isinstance(module, nn.TransformerEncoder)]
        super().__init__(forward, model, process_group)

    def reset(self) -> None:
        self._traces: dict[str, list[LossTrace]] = defaultdict(list)
        self._buffer: list[Any] | None = None if self._forward.loss is None else []
        self._first_batch: tuple[Any, Losses] | None = None
        self._split_batch: Any = None
        self._is_pure: bool | None = None
        self._shapes: list[tuple[int, ...]] = []
        self._row_shapes: set[Any] = set()
        self._buffer_bytes, self._max_buffer_bytes, self._tolerance = 0, MAX_REQUIRED_BUFFER_BYTES, _TOLERANCE

    def run_batch(self, batch: PreparedBatch) -> Any:
        forward, tracer = self._forward, self._forward.create_tracer(batch)
        with nullcontext() if self._is_pure else self._trace_model(tracer):
            output = forward.compute_output(self._model, batch)
        rows = self._copy_rows(batch, output)  # Before the loss, which may work in place.
        with tracer.observe(not self._is_concurrent):
            losses = forward.compute_losses(output, batch.target)
        traces = tracer.create_traces(losses, batch.shape)
        for name, trace in traces.items():
            self._traces[name].append(trace)
        if not self._shapes:
            self.binary_output_type = _get_binary_output_type(
                tracer, forward.get_prediction(output, batch.target)
            )
            if losses and traces["loss"].is_linear:
                # Half precision can overflow in a sum over the whole set.
                self._max_buffer_bytes = MAX_BUFFER_BYTES if self._tolerance == _TOLERANCE else 0
            self._first_batch = rows and (rows, losses)
        elif self._first_batch and self._is_pure is None:
            # The model has run again, so a loss that reads what the model stores now gives another value.
            first_rows, first_losses = self._first_batch
            self._is_pure = _are_close(self._compute_losses(first_rows), first_losses, _REPEAT_TOLERANCE)
        self._shapes.append(batch.shape)
        if rows and self._split_batch is None and batch.batch_size > 1:
            self._split_batch = rows
        if (
            rows
            and self._buffer is not None
            and self._buffer_bytes <= self._max_buffer_bytes
            and self._is_pure is not False
        ):
            self._buffer.append(rows)
        else:
            self._buffer = None
        return output

    def compute(self) -> dict[str, float]:
        gather = self._process_group.all_gather_object
        shapes = [shape for rank_shapes in gather(self._shapes) for shape in rank_shapes]
        try:
            if self._required_by and any(gather(self._is_non_additive())):
                raise UnknownReductionError(self._required_by)
            if len(shapes) == 1:
                return {name: float(trace.loss) for name, (trace,) in self._traces.items()}
            flags, row_shapes = zip(*gather((self._can_concatenate(shapes), self._row_shapes)), strict=True)
            if all(flags) and len(set().union(*row_shapes)) == 1:
                results = gather(self._compute_from_all_outputs())
                # With one batch on each rank, their agreement shows that the loss reads nothing else.
                if all(_are_close(result, results[0], _REPEAT_TOLERANCE) for result in results):
                    return results[0]
            if any(gather(self._is_non_additive())):
                raise UnknownReductionError
            return self._combine_all_traces()
        finally:
            self.reset()

    @contextmanager
    def _trace_model(self, tracer: LossTracer) -> Iterator[None]:
        with ExitStack() as stack:
            # Under a tracer it skips its fast path, and so computes other values for padded positions.
            for encoder in self._encoders:
                stack.enter_context(encoder.register_forward_pre_hook(partial(_pause_tracer, tracer)))
                stack.enter_context(
                    encoder.register_forward_hook(partial(_resume_tracer, tracer), always_call=True)
                )
            stack.enter_context(tracer.observe(not self._is_concurrent))
            yield

    def _copy_rows(self, batch: PreparedBatch, output: Any) -> Any:
        """Return a copy of the output and the target if it is needed, since their memory may be reused."""
        rows = output, batch.target
        is_needed = self._buffer is not None or (self._split_batch is None and self._first_batch)
        if not (is_needed and (tensors := get_leaves(rows)) and has_batch_size(rows, batch.batch_size)):
            return None
        if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors):
            self._tolerance = _HALF_PRECISION_TOLERANCE
        self._row_shapes.add(tuple(tensor.shape[1:] for tensor in tensors))
        self._buffer_bytes += count_bytes(tensors)
        if len(self._row_shapes) > 1:
            self._buffer = None
        return map_tensor_leaves(Tensor.clone, rows) if count_bytes(tensors) <= MAX_BATCH_BYTES else None

    def _can_concatenate(self, shapes: list[tuple[int, ...]]) -> bool:
        totals = [sum(dimension) for dimension in zip(*shapes, strict=False)]
        is_time_major = totals[0] != self._sample_count and self._sample_count in totals[1:]
        if self._buffer is None or is_time_major or not self._is_permutation_invariant():
            return False
        if totals[0] <= MAX_COUPLED_SAMPLES:
            return True
        # Duplicating the rows leaves a mean unchanged and doubles a sum, unless the loss compares all pairs.
        rows = self._split_batch or self._buffer[0]
        single, double = (
            self._compute_losses(concat_batches([rows] * n)).get("loss", math.nan) for n in (1, 2)
        )
        return any(math.isclose(double, factor * single, rel_tol=0.02) for factor in (1, 2))

    def _compute_from_all_outputs(self) -> dict[str, float]:
        rows = concat_batches(self._buffer or [])
        if self._process_group.is_distributed:
            gathered = self._process_group.all_gather_object(map_tensor_leaves(Tensor.cpu, rows))
            rows = move_to_device(concat_batches(gathered), self._forward.device)
        return self._compute_losses(rows, lambda tensor: tensor)

    def _combine_all_traces(self) -> dict[str, float]:
        local_traces = {
            name: [trace.to_floats() for trace in traces] for name, traces in self._traces.items()
        }
        results, is_verified = {}, any(self._process_group.all_gather_object(self._is_pure))
        for name, traces in self._gather_entries(local_traces).items():
            try:
                results[name] = combine_traces(traces, is_verified)
            except UnknownReductionError:
                if name == "loss":
                    raise
                message = f"The loss component {name!r} is left out: its reduction cannot be determined."
                warnings.warn(f"{message} Set loss_weight to weight it like the loss.", stacklevel=2)
        return results

    def _is_permutation_invariant(self) -> bool:
        """If the order matters, the rows are not samples, or the targets are row indices."""
        if self._split_batch is None:
            return True
        swapped = self._compute_losses(self._split_batch, lambda t: torch.cat([t[1:2], t[:1], t[2:]]))
        return _are_close(swapped, self._compute_losses(self._split_batch), self._tolerance / 10)

    def _is_non_additive(self) -> bool:
        """Return whether the traces of the parts of a batch contradict the batch's loss."""
        if self._first_batch is None or self._is_pure is False:
            return False
        # Row indices would be out of range in a part, which is fatal on CUDA.
        if not self._is_permutation_invariant():
            shape = get_leaves(self._split_batch)[0].shape
            may_be_time_major = len(shape) > 2 and shape[0] == shape[1]
            return bool(self._is_pure) and not may_be_time_major
        if not (rows := self._split_batch):  # Each batch has one sample, so derive a second from the first.
            output, target = self._first_batch[0]
            other_output = map_tensor_leaves(lambda t: t / 2 if t.is_floating_point() else t, output)
            rows = concat_batches([(output, target), (other_output, target)])
        boundary = max(1, len(get_leaves(rows)[0]) // 3)
        try:
            traces = [self._trace_rows(rows, part) for part in (slice(boundary), slice(boundary, None))]
            combined = combine_traces(traces, is_verified=True)
        except UnknownReductionError:
            return True
        except _SHAPE_ERRORS:
            return bool(self._is_pure)
        return not _are_close({"loss": combined}, self._compute_losses(rows), self._tolerance)

    def _trace_rows(self, rows: Any, indices: slice) -> LossTrace:
        batch = PreparedBatch(*map_tensor_leaves(lambda tensor: tensor[indices].clone(), rows))
        with (
            preserve_variables(self._finder, self._forward.device),
            self._forward.create_tracer(batch) as tracer,
        ):
            losses = self._forward.compute_losses(batch.inputs, batch.target)
        return tracer.create_traces(losses, batch.shape)["loss"].to_floats()

    def _compute_losses(
        self, rows: Any, transform: Callable[[Tensor], Tensor] = Tensor.clone
    ) -> dict[str, float]:
        """Return no losses if the loss rejects the shapes."""
        with suppress(*_SHAPE_ERRORS), preserve_variables(self._finder, self._forward.device):
            losses = self._forward.compute_losses(*map_tensor_leaves(transform, rows))
            return {name: loss.item() for name, loss in losses.items()}
        return {}


def _are_close(left: Mapping[str, Any], right: Mapping[str, Any], tolerance: float) -> bool:
    if "loss" not in left or "loss" not in right:
        return False
    first, second = float(left["loss"]), float(right["loss"])
    is_close = math.isclose(first, second, rel_tol=tolerance, abs_tol=tolerance / 100)
    return is_close or (math.isnan(first) and math.isnan(second))


def _pause_tracer(tracer: LossTracer, *_: Any) -> None:
    tracer.__exit__(None, None, None)


def _resume_tracer(tracer: LossTracer, *_: Any) -> None:
    tracer.__enter__()


def _get_binary_output_type(tracer: LossTracer, output: Any) -> str | None:
    for name, loss_input in tracer.binary_loss_inputs if isinstance(output, Tensor) else ():
        if loss_input.numel() == output.numel():
            actual, values = loss_input.flatten().float(), output.flatten().float()
            if torch.allclose(actual, values, atol=1e-4):
                return "logits" if name.endswith("logits") else "probabilities"
            if not name.endswith("logits") and torch.allclose(actual, values.sigmoid(), atol=1e-4):
                return "logits"
    return None
