"""The training step: forward pass, backward pass and optimizer update."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from ignite.metrics import Accuracy
from torch import Tensor
from torch.optim import Optimizer

from ignite_es.errors import UsageError, format_value, get_signature
from ignite_es.stopping.optimizers import requires_closure
from ignite_es.stopping.step_hooks import register_step_hook
from ignite_es.training.context import TrainingContext
from ignite_es.training.devices import uses_bfloat16
from ignite_es.training.evaluation.loss_trace import LossTrace, Number
from ignite_es.training.evaluation.trace_combination import UnknownReductionError, compute_gradient_factor
from ignite_es.training.forward import Losses, PreparedBatch, extract_scalars
from ignite_es.training.gradient_sync import all_reduce_mean
from ignite_es.utils import distributed
from ignite_es.weights.module_state import list_parameters
from ignite_es.weights.state_dict import is_compiled
from ignite_es.weights.tensors import copy_to_cpu, is_plain


class StepOutput(NamedTuple):
    """The output of a training step, still on the device."""

    losses: Losses
    weight: Number  # The weight of these losses in a mean over steps.
    predictions: Sequence[tuple[Any, Any]] = ()  # (prediction, target) pairs for the training accuracy.
    has_stepped: bool = True  # False if the gradient scaler skipped the step on overflow.


class TrainStep:
    """One optimizer step, with the gradient of all accumulated batches of all ranks as one batch."""

    def __init__(self, context: TrainingContext) -> None:
        task, options, device = context.task, context.options, context.device
        self._model = task.model
        self._optimizers = task.optimizers
        self._kernels = context.fused_kernels
        self._gradient_synchronizer = context.gradient_synchronizer
        self._forward = context.forward
        self._device = device
        self._clip_norm = options.clip_norm
        self._additive_loss_user = context.additive_loss_user
        self._traces_model = task.loss is None or not is_compiled(task.model)
        if (
            self._additive_loss_user
            and is_compiled(task.model)
            and not (task.loss or self._forward.reduction)
        ):
            warnings.warn(
                f"The compiled model runs eagerly, because {self._additive_loss_user} must observe how it "
                "reduces its loss. Set loss_weight to keep it compiled.",
                stacklevel=2,
            )
        self._needs_skip_flag = "step" in context.schedulers.intervals
        self._has_accuracy = any(type(metric) is Accuracy for metric in task.metrics.values())
        self._needs_closure = any(map(requires_closure, self._optimizers))
        self._autocast: AbstractContextManager[Any] = nullcontext()
        self.scaler = torch.amp.GradScaler(device.type) if options.precision == "float16" else None
        if self.scaler or uses_bfloat16(options.precision, device):
            dtype = torch.float16 if self.scaler else torch.bfloat16
            self._autocast = torch.autocast(device.type, dtype, cache_enabled=False)

    def __call__(self, batches: Sequence[Any], replication_flags: Sequence[bool] = ()) -> StepOutput:
        """Run one step. `replication_flags` marks the batches that every rank has in full."""
        if self._needs_closure:
            return self._step_with_closure(*self._prepare_batches(batches, replication_flags))
        return self.update_parameters(self.compute_gradients(batches, replication_flags))

    def compute_gradients(self, batches: Sequence[Any], replication_flags: Sequence[bool] = ()) -> StepOutput:
        return self._run_forward_backward(*self._prepare_batches(batches, replication_flags))

    def update_parameters(self, step_output: StepOutput) -> StepOutput:
        if self.scaler:
            return step_output._replace(has_stepped=self._step_with_scaler(self.scaler))
        for optimizer in self._optimizers:
            self._kernels.step(optimizer)
        return step_output

    def _prepare_batches(
        self, batches: Sequence[Any], replication_flags: Sequence[bool]
    ) -> tuple[list[PreparedBatch], list[int]]:
        """Also return the number of ranks that have each batch."""
        with self._autocast:
            prepared_batches = list(map(self._forward.prepare_batch, batches))
        replica_counts = [distributed.get_world_size() if flag else 1 for flag in replication_flags]
        return prepared_batches, replica_counts or [1] * len(batches)

    @contextmanager
    def register_hooks(self) -> Iterator[None]:
        """Register the optimizer hooks. Steps must run inside this context."""
        with register_step_hook(self._optimizers[-1], self._record_step) if self.scaler else nullcontext():
            yield

    def _compute_loss_scales(
        self, batches: list[PreparedBatch], replica_counts: list[int]
    ) -> tuple[Sequence[Number | None] | None, Number]:
        """Return each batch's loss scale, given gradient averaging across ranks, and the step's weight.

        There are no scales if they depend on a reduction that has yet to be observed.
        """
        reduction, world_size, first = self._forward.reduction, distributed.get_world_size(), batches[0]
        if len(batches) == 1 and world_size == 1:
            if (
                reduction is None
                or reduction.is_sum
                or (reduction.counts_samples and getattr(first.target, "ndim", 1) == 1)
            ):
                return [None], first.batch_size
            return [None], reduction.count_elements(first)
        if reduction and reduction.is_sum:
            return [world_size / count for count in replica_counts], 1
        dtype = torch.promote_types(next(self._model.parameters()).dtype, torch.float32)
        zero = torch.zeros((), dtype=dtype, device=self._device)
        counts = [reduction.count_elements(batch) if reduction else batch.batch_size for batch in batches]
        weights = torch.stack(
            [(zero + count) / replicas for count, replicas in zip(counts, replica_counts, strict=True)]
        )
        total_weight = all_reduce_mean(weights.sum())
        return (weights / total_weight).nan_to_num().unbind() if reduction else None, total_weight

    def _run_forward_backward(self, batches: list[PreparedBatch], replica_counts: list[int]) -> StepOutput:
        loss_scales, weight = self._compute_loss_scales(batches, replica_counts)
        observer = _ReductionObserver(self._device) if loss_scales is None else None
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        total_losses: Losses = {}
        predictions, synchronizer = [], self._gradient_synchronizer
        for index, batch in enumerate(batches):
            with synchronizer.no_sync() if synchronizer and batch is not batches[-1] else nullcontext():
                tracer = observer and self._forward.create_tracer(batch)
                with self._autocast:
                    with tracer.observe() if tracer and self._traces_model else nullcontext():
                        output = self._forward.compute_output(self._model, batch)
                    with tracer.observe() if tracer else nullcontext():
                        losses = self._forward.compute_losses(output, batch.target)
                scale = loss_scales[index] if loss_scales else None
                if observer and tracer:
                    scale = observer.add(
                        tracer.create_traces(losses, batch.shape)["loss"], replica_counts[index]
                    )
                if scale is not None:
                    losses = {name: _scale_loss(loss, scale) for name, loss in losses.items()}
                (self.scaler.scale(losses["loss"]) if self.scaler else losses["loss"]).backward()
            for name, loss in losses.items():
                # A component may be a parameter, which the optimizer is about to change.
                value = loss.detach() if name == "loss" else loss.detach().clone()
                total_losses[name] = total_losses[name] + value if name in total_losses else value
            if self._has_accuracy and isinstance(
                prediction := self._forward.get_prediction(output, batch.target), Tensor
            ):
                predictions.append((prediction.detach(), batch.target))
            del output, tracer
        if observer:
            try:
                factor = observer.compute_factor(is_verified=self._forward.loss is not None)
            except UnknownReductionError:
                raise UnknownReductionError(self._additive_loss_user or "") from None
            total_losses = {name: loss * factor for name, loss in total_losses.items()}
            for parameter in list_parameters(self._optimizers):
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)
        if synchronizer:
            synchronizer.broadcast_buffers()
        self._sync_and_clip_gradients(self._optimizers)
        return StepOutput(total_losses, weight, predictions)

    def _sync_and_clip_gradients(self, optimizers: Sequence[Optimizer]) -> None:
        if not (self._gradient_synchronizer or self._clip_norm):
            return
        parameters = list_parameters(optimizers)
        if self._gradient_synchronizer:
            self._gradient_synchronizer.average_gradients(parameters)
        if self._clip_norm:
            for optimizer in optimizers if self.scaler else ():
                self.scaler.unscale_(optimizer)  # type: ignore[union-attr]
            torch.nn.utils.clip_grad_norm_(parameters, self._clip_norm)

    def _step_with_scaler(self, scaler: torch.amp.GradScaler) -> bool:
        self._has_stepped = False
        for optimizer in self._optimizers:
            scaler.step(optimizer)
        scaler.update()
        return self._has_stepped

    def _record_step(self, optimizer: Optimizer) -> None:
        # A fused optimizer skips on the device. Only a per-step scheduler is worth waiting for that.
        self._has_stepped = not (self._needs_skip_flag and getattr(optimizer, "found_inf", False))

    def _step_with_closure(
        self, prepared_batches: list[PreparedBatch], replica_counts: list[int]
    ) -> StepOutput:
        step_outputs: list[StepOutput] = []

        def closure() -> Any:
            step_outputs[1:] = [self._run_forward_backward(prepared_batches, replica_counts)]
            return all_reduce_mean(step_outputs[-1].losses["loss"])

        for optimizer in self._optimizers:
            optimizer.step(closure)
        return step_outputs[0]


class CustomTrainStep(TrainStep):
    """Calls `Task.step`. Gradients are averaged across ranks and clipped before each optimizer step."""

    def __init__(self, context: TrainingContext, trainer: object) -> None:
        super().__init__(context)
        task = context.task
        assert task.step is not None
        self._stepped_optimizers = list(self._optimizers)
        available_arguments = {"model": task.model, "task": task, "engine": trainer, "trainer": trainer}
        self._step_function = _bind_step_arguments(
            task.step, available_arguments | dict.fromkeys(("optimizer", "optimizers"), task.optimizer)
        )

    def __call__(self, batches: Sequence[Any], replication_flags: Sequence[bool] = ()) -> StepOutput:
        (batch,) = batches
        self._stepped_optimizers.clear()
        with self._autocast:
            result = self._step_function(batch)
        if self._gradient_synchronizer:
            self._gradient_synchronizer.broadcast_buffers()
        named_losses = result if isinstance(result, Mapping) else {"loss": result}
        losses = {name: loss.detach() for name, loss in extract_scalars(named_losses).items()}
        if result is not None and not losses:
            raise UsageError(
                f"step must return a loss, a dict of losses or None, got {format_value(result)}."
            )
        return StepOutput(losses, PreparedBatch(batch, None).batch_size)

    @contextmanager
    def register_hooks(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in self._optimizers:
                stack.enter_context(optimizer.register_step_pre_hook(self._prepare_update))
            yield

    def state_dict(self) -> dict[int, Tensor]:
        """Return, by parameter index, the gradients that the last call has left for a later update."""
        pending = set(list_parameters([o for o in self._optimizers if o not in self._stepped_optimizers]))
        return {
            index: copy_to_cpu(parameter.grad)
            for index, parameter in enumerate(self._model.parameters())
            if parameter in pending and parameter.grad is not None and is_plain(parameter.grad)
        }

    def load_state_dict(self, state: Mapping[int, Tensor]) -> None:
        for index, parameter in enumerate(self._model.parameters()):
            if index in state:
                parameter.grad = state[index].to(parameter.device, copy=True)
                self._stepped_optimizers.clear()

    def _prepare_update(self, optimizer: Optimizer, *_: Any) -> None:
        self._stepped_optimizers.append(optimizer)
        self._sync_and_clip_gradients([optimizer])


class _ReductionObserver:
    """Weights the batches of one step by their traces, before their total weight is known.

    Each loss is scaled by its weight, and the accumulated gradients are normalized afterward.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._unit: Tensor | None = None
        self._entries: list[tuple[LossTrace, Tensor]] = []

    def add(self, trace: LossTrace, replica_count: int) -> Tensor:
        """Return the scale of the batch's loss, given gradient averaging across ranks."""
        dtype = torch.promote_types(getattr(trace.loss, "dtype", torch.float32), torch.float32)
        weight = torch.zeros((), dtype=dtype, device=self._device)
        weight = (weight + trace.main_weight).nan_to_num(posinf=1)
        if self._unit is None:  # This keeps the gradients in the range of half precision.
            self._unit = all_reduce_mean(weight).clamp(min=1)
        if replica_count == 1 or distributed.get_rank() == 0:
            self._entries.append((trace, weight / self._unit))
        return weight / self._unit * (distributed.get_world_size() / replica_count)

    def compute_factor(self, is_verified: bool) -> float:
        """`is_verified` is whether validation compares the traces with calls of the loss."""
        local_entries = [(trace.to_floats(), float(scale)) for trace, scale in self._entries]
        entries = [
            entry for rank_entries in distributed.all_gather_object(local_entries) for entry in rank_entries
        ]
        traces, scales = zip(*entries, strict=True)
        return compute_gradient_factor(traces, scales, is_verified)


def _scale_loss(loss: Tensor, scale: Number) -> Tensor:
    """Return `loss * scale`, or 0 if `scale` is 0, since a mean over no targets is NaN."""
    return torch.where(scale > 0, loss * scale, 0) if isinstance(scale, Tensor) else loss * scale


def _bind_step_arguments(
    step: Callable[..., Any], available_arguments: Mapping[str, Any]
) -> Callable[[Any], Any]:
    """Bind the parameters of `step` by name from `available_arguments`.

    Of the remaining parameters, the last receives the batch, and one before it receives the model.
    """
    parameters = get_signature("step", step).parameters.values()
    names = [p.name for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    unbound_names = [name for name in names if name not in available_arguments]
    if not 1 <= len(unbound_names) <= 2 - ("model" in names):
        raise UsageError(f"step must be a function of (model, batch), got ({', '.join(names)}).")
    arguments = {**dict.fromkeys(unbound_names, available_arguments["model"]), **available_arguments}
    return lambda batch: step(*(batch if name == unbound_names[-1] else arguments[name] for name in names))
