"""Runs the training step as a CUDA graph for as long as that equals eager training."""

import os
import sys
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ignite_es.errors import UsageError
from ignite_es.stopping.optimizers import requires_closure
from ignite_es.training.context import TrainingContext
from ignite_es.training.data.batches import map_tensor_leaves
from ignite_es.training.data.graph_source import NodeBatch
from ignite_es.training.data.loader_source import LoaderSource
from ignite_es.training.graphs import capture
from ignite_es.training.graphs.batch_inputs import BatchSnapshot, clone_batch, describe_batch, list_tensors
from ignite_es.training.graphs.code_recorder import CodeRecorder
from ignite_es.training.graphs.host_state import CaptureError, HostState
from ignite_es.training.graphs.optimizer_graph import OptimizerGraph
from ignite_es.training.optimizer_kernels import has_stock_step
from ignite_es.training.rng import RNGState, count_running_fits
from ignite_es.training.steps import StepOutput, TrainStep
from ignite_es.utils import distributed
from ignite_es.weights.module_state import list_parameters

#: The first step initializes lazily, the second shows which code runs, and the third what that code changes.
WARM_UP_STEPS = 3
#: A batch shape gets a graph if it has this fraction of the recent steps.
MIN_STEP_FRACTION, RECENT_STEP_COUNT = 0.1, 50
MAX_GRAPHS = 4
#: A warm-up that is discarded before this many replays has cost more time than it saved.
MIN_REPLAYS, MAX_WASTED_WARM_UPS = 20, 4
MAX_CONSECUTIVE_EAGER_STEPS = 200
#: The limit on the references in a `HostState`: in all, and in addition for each module.
MAX_REFERENCES, MAX_REFERENCES_PER_MODULE = 40_000, 200
_RARE_SHAPES_REASON = (
    "too few batches had the same shapes, and the same values outside their tensors, to finish a warm-up"
)


@dataclass
class _StepGraph:
    """The forward and backward passes and the clipping, for one batch shape."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: StepOutput
    parameters: list[Tensor]
    gradients: list[Tensor | None]
    #: Those that the step writes in place. A replay does not increment their versions.
    modified_tensors: list[Tensor]
    optimizer_graph: OptimizerGraph


@dataclass
class _ShapeState:
    """The progress of one batch shape. `host_state` is set after the warm-up."""

    step_count: int = 0
    host_state: HostState | None = None
    graph: _StepGraph | None = None


class GraphRunner:
    """Is called like a `TrainStep`.

    A replay skips Python. A step is therefore captured only if it changes no Python state, and is replayed
    only while that state is the one of the capture. Warm-up steps are real steps, and a capture runs no
    kernel, so neither affects the result.
    """

    def __init__(self, step: TrainStep, context: TrainingContext) -> None:
        self._step, self._context, self._device = step, context, context.device
        self._optimizers = context.task.optimizers
        self._shapes: dict[Hashable, _ShapeState] = {}
        self._recent_keys = deque[Hashable](maxlen=RECENT_STEP_COUNT)
        self._recorder = CodeRecorder()
        self._step_count = self._replay_count = self._last_replayed_step = self._wasted_warm_up_count = 0
        self._fallback_reason: str | None = None
        self._has_capture_branch = False
        task = context.task
        self._has_code_between_steps = bool(
            context.options.handlers
            or task.schedulers
            or task.evaluate
            or isinstance(context.train, LoaderSource)
        )
        if reason := _find_unsupported_setting(context):
            self._fall_back(reason)

    def __call__(self, batches: Sequence[Any], replication_flags: Sequence[bool] = ()) -> StepOutput:
        self._step_count += 1
        if not self._fallback_reason:
            try:
                return self._run_step(batches)
            except CaptureError as error:  # The step has had no effect yet.
                reason = str(error)
            self._fall_back(reason)
        return self._step(batches, replication_flags)

    def format_usage(self) -> str:
        usage = f"replayed {self._replay_count} of {self._step_count} steps"
        if self._has_capture_branch:
            usage += " (a library selects other kernels during a capture, so rounding and dropout can differ)"
        if not self._replay_count:
            return f"not used, because {self._fallback_reason or _RARE_SHAPES_REASON}"
        return f"{usage}, then eager because {self._fallback_reason}" if self._fallback_reason else usage

    def close(self) -> None:
        self._shapes, self._recorder = {}, CodeRecorder()

    def _fall_back(self, reason: str) -> None:
        self._fallback_reason = reason
        self.close()
        if self._context.options.cuda_graph is True:
            raise UsageError(
                f"cuda_graph=True is not possible, because {reason}. "
                'Pass cuda_graph="auto" to run eagerly in this case.'
            )

    def _run_step(self, batches: Sequence[Any]) -> StepOutput:
        for optimizer in self._optimizers:
            if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
                raise CaptureError("the optimizer has its own zero_grad")
        tensors: list[Tensor] = []
        task, parameters = self._context.task, list_parameters(self._optimizers)
        key = describe_batch(batches, tensors), *map(id, (task.forward, task.prepare_batch, *parameters))
        self._recent_keys.append(key)
        shape = self._shapes.get(key)
        if shape and shape.host_state and (path := shape.host_state.find_change()):
            self._wasted_warm_up_count += shape.step_count < WARM_UP_STEPS + MIN_REPLAYS
            if self._wasted_warm_up_count >= MAX_WASTED_WARM_UPS:
                raise CaptureError(f"{path} changes too often between steps")
            shape = self._shapes[key] = _ShapeState()
        if shape and shape.graph:
            shape.step_count += 1
            return self._replay(shape.graph, tensors)
        if self._step_count - self._last_replayed_step > MAX_CONSECUTIVE_EAGER_STEPS:
            raise CaptureError(_RARE_SHAPES_REASON)
        if not (shape := shape or self._add_shape(key)):
            return self._step(batches)
        shape.step_count += 1
        if shape.step_count == 1:
            return self._step(batches)
        if sys.getprofile():
            raise CaptureError("a profiler is active")
        if shape.step_count < WARM_UP_STEPS:
            with self._recorder.record():
                output = self._step.compute_gradients(batches)
            return self._step.update_parameters(output)
        state = shape.host_state or self._take_snapshot(batches)
        function_count = len(self._recorder.functions)
        effects: list[str] = []
        if shape.step_count == WARM_UP_STEPS:
            output = self._run_verified_step(batches, state, effects)
        else:
            shape.graph = self._capture(batches, state, effects)
            # The step's Python code has run once, so one replay completes it whatever its effects.
            output = self._replay(shape.graph, tensors)
        try:
            has_new_code = len(self._recorder.functions) > function_count
            shape.host_state = self._take_snapshot(batches) if has_new_code else state
        except CaptureError as error:
            effects.append(str(error))
        if effects:
            self._fall_back(effects[0])
        return output

    def _add_shape(self, key: Hashable) -> _ShapeState | None:
        """Return `None` if the shape is rare, or there is no room for its graph."""
        recent_keys = self._recent_keys
        if recent_keys.count(key) < MIN_STEP_FRACTION * len(recent_keys):
            return None
        if len(self._shapes) == MAX_GRAPHS:
            self._shapes = {other: shape for other, shape in self._shapes.items() if other in recent_keys}
        return self._shapes.setdefault(key, _ShapeState()) if len(self._shapes) < MAX_GRAPHS else None

    def _run_verified_step(self, batches: Sequence[Any], state: HostState, effects: list[str]) -> StepOutput:
        """A capture that fails would stop the user's code halfway, so find the causes in an eager step."""
        batch_snapshot = BatchSnapshot(batches)
        capture.release_cached_memory()
        with capture.use_capture_stream(self._device), capture.record_synchronizations() as filenames:
            output = self._compute_gradients(batches, state, effects)
        if unaware_files := [name for name in filenames if not self._recorder.is_capture_aware(name)]:
            effects.append(
                f"the step reads from the device or copies to it, in {Path(unaware_files[0]).name}"
            )
        self._has_capture_branch |= bool(filenames) and not unaware_files
        if batch_snapshot.is_modified(is_visible=bool(self._context.options.handlers)):
            effects.append("the step modifies its batch in place")
        self._verify_losses(output)
        return self._step.update_parameters(output)

    def _capture(self, batches: Sequence[Any], state: HostState, effects: list[str]) -> _StepGraph:
        if self._context.task.prepare_batch and self._recorder.has_name("grad"):
            raise CaptureError("prepare_batch may read the gradients of the previous step")
        capture.require_free_memory(self._device)
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        capture.release_cached_memory()
        static_batches = clone_batch(batches)
        inputs = [tensor.detach() for tensor in list_tensors(static_batches)]
        pool = next((shape.graph.graph.pool() for shape in self._shapes.values() if shape.graph), None)
        exception_count, versions = self._recorder.exception_count, state.read_versions()
        try:
            graph, output = capture.capture_graph(
                partial(self._compute_gradients, static_batches, state, effects), self._device, pool
            )
            if self._recorder.exception_count > exception_count:
                raise CaptureError("the step catches an error that occurs only during a capture")
        except CaptureError as error:
            if path := state.find_change():
                raise UsageError(
                    f"A failed capture has left {path} changed, so training cannot continue: {error}. "
                    "Pass cuda_graph=False."
                ) from None
            raise
        parameters = list_parameters(self._optimizers)
        gradients = [parameter.grad for parameter in parameters]
        modified_tensors = [tensor for tensor, version in versions.items() if tensor._version != version]
        optimizer_graph = OptimizerGraph(self._context, graph.pool())
        return _StepGraph(graph, inputs, output, parameters, gradients, modified_tensors, optimizer_graph)

    def _replay(self, graph: _StepGraph, tensors: list[Tensor]) -> StepOutput:
        for static_input, tensor in zip(graph.inputs, tensors, strict=True):
            static_input.copy_(tensor)
        graph.graph.replay()
        torch.autograd.graph.increment_version(graph.modified_tensors)
        self._replay_count, self._last_replayed_step = self._replay_count + 1, self._step_count
        losses, weight, predictions, _ = graph.output
        output = StepOutput(
            {name: loss.clone() for name, loss in losses.items()},
            weight,  # Only the meter reads it, and makes a copy.
            predictions and map_tensor_leaves(Tensor.clone, predictions),
        )
        self._verify_losses(output)
        # Users' code may keep a gradient, which the next replay would overwrite.
        is_stock = all(map(has_stock_step, self._optimizers))
        _assign_gradients(graph, clone=not is_stock)
        if graph.optimizer_graph.step():
            torch.autograd.graph.increment_version(graph.parameters)
        if is_stock and self._has_code_between_steps:
            _assign_gradients(graph, clone=True)
        return output

    def _verify_losses(self, output: StepOutput) -> None:
        if verifier := self._context.forward.verifier:
            verifier.verify_losses(output.losses)

    def _take_snapshot(self, batches: Sequence[Any]) -> HostState:
        task, hook_tables = self._context.task, vars(nn.modules.module)
        modules = list(task.model.modules())
        if any(isinstance(m, nn.RNNBase) and m.dropout and m.training and m.num_layers > 1 for m in modules):
            raise CaptureError("cuDNN reallocates an RNN's dropout state whenever the RNG state is set")
        roots = {
            "model": task.model,
            "loss": self._context.forward.loss,
            **{name: getattr(task, name) for name in ("forward", "prepare_batch", "loss_weight")},
            "graph": [batch.graph for batch in batches if isinstance(batch, NodeBatch)],
            "os.environ": os.environ,
            "torch.nn.functional": nn.functional,
            **{name: table for name, table in hook_tables.items() if name.startswith("_global_")},
        }
        max_size = MAX_REFERENCES + MAX_REFERENCES_PER_MODULE * len(modules)
        return HostState(roots, self._recorder, list_parameters(self._optimizers), max_size)

    def _compute_gradients(self, batches: Sequence[Any], state: HostState, effects: list[str]) -> StepOutput:
        """Append to `effects` what a replay would not repeat."""
        rng_state = RNGState(torch.device("cpu"), state.generators)
        forward = self._context.forward
        verifier, forward.verifier = forward.verifier, None  # It reads the loss, so it must run afterward.
        try:
            with rng_state.track_draws() as draws, self._recorder.record():
                output = self._step.compute_gradients(batches)
        finally:
            forward.verifier = verifier
        # Seeding leaves the same state after each step, and the recorder does not see NumPy's calls.
        if self._recorder.has_name("seed") and not draws:
            effects.append("the step uses the name seed, and may seed a generator on the host")
        if draws:
            effects.append("the step draws random numbers on the host")
        if path := state.find_change():
            effects.append(f"the step changes {path}")
        if name := self._recorder.external_call:
            effects.append(f"the step calls {name}")
        return output


def _find_unsupported_setting(context: TrainingContext) -> str | None:
    task, options = context.task, context.options
    settings = {
        "training is distributed": distributed.get_world_size() > 1,
        "the model is not on a CUDA device": context.device.type != capture.DEVICE_TYPE,
        "the model is on several devices": any(p.device != context.device for p in task.model.parameters()),
        "the task has a custom step": task.step,
        "float16 needs a gradient scaler": options.precision == "float16",
        "the optimizer needs a closure": any(map(requires_closure, task.optimizers)),
        "another thread uses the device": options.validate_on is not None or count_running_fits() > 1,
    }
    return next((reason for reason, applies in settings.items() if applies), None)


def _assign_gradients(graph: _StepGraph, clone: bool) -> None:
    for parameter, gradient in zip(graph.parameters, graph.gradients, strict=True):
        if clone and gradient is not None:
            parameter.grad = gradient.clone()
        elif parameter.grad is not gradient:
            parameter.grad = gradient
