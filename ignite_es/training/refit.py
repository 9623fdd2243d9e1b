"""Retraining on training and validation data (Goodfellow, Bengio and Courville, algorithm 7.2)."""

from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from ignite.engine import Engine, Events

from ignite_es.rules import Patience, StoppingPolicy
from ignite_es.stopping.controller import StoppingController
from ignite_es.stopping.protocols import HostAdapter
from ignite_es.training.context import TrainingContext
from ignite_es.training.data.source import count_optimizer_steps
from ignite_es.training.result import RefitResult, Result
from ignite_es.training.run.checkpoint import TaskState
from ignite_es.training.run.directory import RunDirectory
from ignite_es.training.run.formats import count_checks, migrate_task_state
from ignite_es.training.run.inventory import INITIAL_FILENAME, REFIT_FILENAME, REFIT_LABEL
from ignite_es.training.signals import SignalHandler
from ignite_es.training.trainer import Trainer
from ignite_es.training.variables import VariableState
from ignite_es.utils import atomic_io, distributed
from ignite_es.weights.best import LABEL, BestWeightsStore
from ignite_es.weights.frozen_filter import FrozenParameterFilter
from ignite_es.weights.module_state import eval_mode
from ignite_es.weights.state_dict import load_model_state
from ignite_es.weights.tensors import copy_to_cpu


def save_initial_state(context: TrainingContext, run_directory: RunDirectory) -> None:
    # A handler may later unfreeze parameters that are frozen now.
    frozen_filter = (
        FrozenParameterFilter("all") if context.options.handlers else context.controller.store.frozen_filter
    )
    if distributed.get_rank() == 0:
        run_directory.defer_save(
            INITIAL_FILENAME, copy_to_cpu(TaskState(context.task, frozen_filter).state_dict())
        )


def run_refit(
    context: TrainingContext,
    run_directory: RunDirectory,
    result: Result,
    signals: SignalHandler,
    variables: VariableState,
) -> RefitResult:
    """Retrain up to the best check, then give the model its validated weights and its variables back."""
    trained_variables: dict[str, Any] = variables.state_dict() | {"unsaved": []}
    try:
        return _refit_model(context, run_directory, result, signals, variables)
    finally:
        variables.load_state_dict(trained_variables)
        context.schedule_free.eval()
        context.stopper.restore_best(context.task.model)


def _refit_model(
    context: TrainingContext,
    run_directory: RunDirectory,
    result: Result,
    signals: SignalHandler,
    variables: VariableState,
) -> RefitResult:
    """Use the same epochs, learning-rate reductions and averaging."""
    assert context.refit_source is not None and result.best_check is not None
    task, source, frozen_filter = context.task, context.refit_source, context.controller.store.frozen_filter
    epoch_length, original_epoch_length = (
        count_optimizer_steps(data_source, context.options.accumulate) or 1
        for data_source in (source, context.train)
    )

    def rescale_step(step: float) -> int:
        return max(1, round(step * epoch_length / original_epoch_length))

    steps = result.best_check and rescale_step(
        result.history[result.best_check - count_checks(result.history) - 1]["step"]
    )

    def save_weights() -> None:
        weights = copy_to_cpu(frozen_filter.get_state(task.model))
        setattr(weights, LABEL, REFIT_LABEL)
        run_directory.save(REFIT_FILENAME, weights)

    distributed.run_on_rank_zero(run_directory.lock.require_held)
    previous = distributed.run_on_rank_zero(
        lambda: run_directory.previous_result if (run_directory / REFIT_FILENAME).exists() else {}
    )
    if previous.get("refit") and (previous["refit"]["steps"], previous["best_weights"]) == (
        steps,
        result.best_weights,
    ):
        load_model_state(
            task.model,
            distributed.run_on_rank_zero(lambda: atomic_io.load_checkpoint(run_directory / REFIT_FILENAME)),
            partial=frozen_filter.is_partial,
        )
        distributed.run_on_rank_zero(save_weights)  # The file of an older run has no label.
        return RefitResult(
            steps / epoch_length, steps, context.evaluate("test") if result.test else None, REFIT_FILENAME
        )

    initial_state = migrate_task_state(
        distributed.run_on_rank_zero(lambda: atomic_io.load_checkpoint(run_directory / INITIAL_FILENAME))
    )
    TaskState(task, frozen_filter).load_state_dict(initial_state)
    variables.reset()
    reduction_steps = (
        [rescale_step(step) for step in context.plateau.reduction_steps] if context.plateau else []
    )
    with closing(Trainer(context, source)) as trainer:
        controller = _train_without_validation(
            context, trainer, steps, reduction_steps, result.best_weights, signals
        )
    with ExitStack() as stack:
        stack.callback(controller.detach)
        stack.enter_context(controller.validation())
        stack.enter_context(eval_mode(task.model))
        distributed.run_on_rank_zero(save_weights)
        return RefitResult(
            steps / epoch_length, steps, context.evaluate("test") if result.test else None, REFIT_FILENAME
        )


def _train_without_validation(
    context: TrainingContext,
    trainer: Trainer,
    steps: int,
    reduction_steps: list[int],
    weights_type: str,
    signals: SignalHandler,
) -> StoppingController:
    """Train for `steps` optimizer steps without validation checks."""
    plateau = context.plateau and replace(context.plateau, patience=1)
    averaging = context.averaging if weights_type == "averaged" else None
    controller = StoppingController(StoppingPolicy(Patience(None)), BestWeightsStore(), averaging, plateau)
    adapter = HostAdapter()
    adapter.model = context.task.model
    adapter.optimizers = context.task.optimizers
    adapter.reports_steps = True
    controller.attach(adapter)

    def on_iteration_completed(engine: Engine) -> None:
        controller.on_step_end()
        for _ in range(reduction_steps.count(controller.step_count)):
            assert plateau is not None
            plateau.reduce_lr(controller.step_count)
        if controller.step_count == steps:
            engine.terminate()
        signals.poll(engine)

    for event, handler in (
        (Events.EPOCH_STARTED, trainer.epoch_iterator.start_epoch),
        (Events.ITERATION_STARTED, controller.on_step_begin),
        (Events.ITERATION_COMPLETED, on_iteration_completed),
        (Events.EPOCH_COMPLETED, trainer.epoch_iterator.exhaust_epoch),
        (Events.EPOCH_COMPLETED, trainer.end_epoch),
    ):
        trainer.engine.add_event_handler(event, handler)
    if steps:  # Otherwise the initial weights are the best.
        trainer.run(steps, plateau)  # `steps` is reached before that many epochs.
    return controller
