"""Validation of a weight snapshot on a background thread, concurrently with training."""

import copy
import warnings
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ignite.engine import Engine, Events
from torch import nn

from ignite_es.handlers.engine_adapter import EngineAdapter
from ignite_es.training.context import TrainingContext
from ignite_es.training.data.source import DataSource
from ignite_es.training.devices import move_model_to_device, resolve_device
from ignite_es.training.evaluation.evaluator import Evaluator
from ignite_es.training.rng import RNGState
from ignite_es.training.task import Task
from ignite_es.training.variables import MODEL_PATH, VariableState
from ignite_es.utils.references import VariableFinder, is_user_code
from ignite_es.weights.digests import compute_digest
from ignite_es.weights.state_dict import Snapshot, Weights, copy_model_state, load_model_state, unwrap_model


def _replicate_task(task: Task) -> Task:
    # Pruning stores a non-leaf tensor on its module, and `deepcopy` rejects tensors with a `grad_fn`.
    attributes = (value for module in task.model.modules() for value in vars(module).values())
    memo = {id(value): value.detach() for value in attributes if getattr(value, "grad_fn", None)}
    replica = copy.copy(task)
    for name in ("model", "loss", "metrics", "forward"):
        setattr(replica, name, copy.deepcopy(getattr(task, name), memo))
    # Use the uncompiled model: compilation restores the global RNG state, which races with training.
    replica.model = unwrap_model(replica.model)
    for module in list(replica.model.modules()):
        module._modules.update({name: unwrap_model(child) for name, child in module.named_children()})
    return replica


def _has_custom_functions(task: Task) -> bool:
    """User-defined code may refer to the model that is training, instead of the replica."""
    functions = [task.loss, task.loss_weight, task.prepare_batch, task.forward, *task.metrics.values()]
    functions += [
        value for metric in task.metrics.values() for value in getattr(metric, "__dict__", {}).values()
    ]
    values = [variable.value for variable in VariableFinder({"": functions}).find_variables()]
    members = {*map(id, task.model.modules()), *map(id, task.model.parameters())}
    return bool(task.evaluate) or any(is_user_code(value) or id(value) in members for value in values)


class AsyncValidator:
    """Evaluates each check's weights on a thread, and applies the result when the next check is due.

    Applying it at that fixed step, not when it is ready, makes the run independent of thread timing. Where a
    thread could change the results, it uses `evaluator` synchronously, and warns.
    """

    def __init__(
        self, context: TrainingContext, adapter: EngineAdapter, evaluator: Evaluator, variables: VariableState
    ) -> None:
        self._context, self._controller, self._model = context, context.controller, context.task.model
        self._adapter, self._evaluator, self._variables = adapter, evaluator, variables
        self._device = resolve_device(context.options.validate_on)
        self._replica: tuple[Task, Evaluator] | None = None
        self._executor = ThreadPoolExecutor(1, "ignite_es validation")
        self._is_closed = self._is_synchronous = False
        self._snapshot: dict[str, Any] | None = None
        self._future: Future[dict[str, Any]] | None = None
        self._last_raw_weights: Weights | None = None
        if context.options.handlers or _has_custom_functions(context.task):
            self._fall_back("has handlers or functions that may refer to the model that is training")
        elif context.val.is_random:
            self._fall_back("draws random numbers, as training does")

    def validate(self) -> None:
        self._apply_pending_result()
        if (
            not self._is_synchronous
            and self._replica
            and self._replicated_variables != self._digest_variables()
        ):
            self._fall_back("reads attributes of the model that training changes")
        if self._is_synchronous and self._controller.stop_reason:
            return
        if not self._is_synchronous:
            raw_weights = copy_model_state(self._model) if self._context.options.average else None
            with self._controller.use_evaluation_weights():
                weights = copy_model_state(self._model)
            progress = self._adapter.get_progress()
            position = {
                "epoch": progress.epoch,
                "iteration": progress.step,
                "metrics": progress.train_metrics,
            }
            self._snapshot = {"weights": weights, "raw": raw_weights, "position": position}
            self.submit_snapshot()
        if self._is_synchronous:  # The first evaluation may just have shown that it must be.
            self._snapshot = self._future = self._last_raw_weights = None
            self._evaluator.run()

    def submit_snapshot(self) -> None:
        """Start evaluating the pending snapshot. After a stop it stays pending, in case of a resume."""
        if not self._snapshot or self._controller.stop_reason:
            return
        if self._replica:
            self._future = self._executor.submit(self._evaluate_weights, self._snapshot["weights"])
            return
        self._future = Future()
        if self._is_synchronous:  # An older run had left it pending.
            weights = copy_model_state(self._model)
            try:
                load_model_state(self._model, self._snapshot["weights"], training=True)
                self._future.set_result(self._context.evaluate("val") or {})
            finally:
                load_model_state(self._model, weights, training=True)
            return
        # The first evaluation runs on this thread, to observe whether it draws random numbers.
        rng_state = RNGState(self._device, self._create_replica().generators)
        with rng_state.fork_with_fixed_seed(), rng_state.track_draws() as draws:
            self._future.set_result(self._evaluate_weights(self._snapshot["weights"]))
        if draws:
            self._fall_back("draws random numbers, as training does")

    def finish(self) -> None:
        self._apply_pending_result()
        if self._last_raw_weights is not None:  # Averaging must evaluate the stopping check's raw weights.
            load_model_state(self._model, self._last_raw_weights, training=True)

    def close(self) -> None:
        self._is_closed = True
        self._executor.shutdown()
        if self._replica:
            self._replica[1].close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "snapshot": self._snapshot,
            "last_raw": self._last_raw_weights,
            "is_synchronous": self._is_synchronous,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._snapshot, self._last_raw_weights = state["snapshot"], state["last_raw"]
        self._is_synchronous |= state.get("is_synchronous", False)

    def _fall_back(self, cause: str) -> None:
        self._is_synchronous = True
        warnings.warn(f"Validation {cause}, so it runs synchronously, not in the background.", stacklevel=2)

    def _digest_variables(self) -> str:
        values = self._variables.state_dict()["values"]
        return compute_digest({path: value for path, value in values.items() if path.startswith(MODEL_PATH)})

    def _create_replica(self) -> DataSource:
        """Return the data source that the replica reads."""
        self._replicated_variables = self._digest_variables()
        splits, task = self._context.splits, _replicate_task(self._context.task)
        move_model_to_device(task.model, self._device)
        for module in task.model.modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()
        source = splits.select_subset(
            splits.create_validation_source(self._device), self._context.options.val_subset
        )
        evaluator = Evaluator(
            task, self._device, "val", source, self._context.additive_loss_user, is_concurrent=True
        )
        evaluator.engine.add_event_handler(Events.ITERATION_COMPLETED, self._terminate_if_closed)
        self._replica = task, evaluator
        return source

    def _evaluate_weights(self, weights: Weights) -> dict[str, Any]:
        assert self._replica is not None
        load_model_state(self._replica[0].model, weights, training=True)
        return self._replica[1].run()

    def _terminate_if_closed(self, engine: Engine) -> None:
        if self._is_closed:
            engine.terminate()

    def _apply_pending_result(self) -> None:
        """Wait for the pending evaluation, and run its check."""
        if self._future is None or self._snapshot is None:
            return
        snapshot, position = self._snapshot, self._snapshot["position"]
        progress = self._adapter.get_progress()._replace(
            epoch=position["epoch"], step=position["iteration"], train_metrics=position["metrics"]
        )
        self._controller.run_check(
            self._future.result(), Snapshot(snapshot["weights"], training=True), progress
        )
        self._future, self._snapshot, self._last_raw_weights = None, None, snapshot["raw"]
