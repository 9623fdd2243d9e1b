"""Translates the events of a trainer and an evaluator into controller calls, and back."""

import warnings
from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, FastaiLRFinder
from ignite.handlers.param_scheduler import BaseParamScheduler, ParamGroupScheduler
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ignite_es.errors import UsageError
from ignite_es.handlers.engine_hooks import (
    HandlerScope,
    fire_event,
    get_handlers,
    get_process_function,
    move_handler_last,
    reset_failed_run,
)
from ignite_es.handlers.events import StoppingEvents, attach_model_checkpoint, register_events
from ignite_es.rules import Reason
from ignite_es.rules.monitor import filter_scalars, select_evaluator_monitor
from ignite_es.stopping.continuation import verify_best_score
from ignite_es.stopping.controller import Phase, StoppingController
from ignite_es.stopping.protocols import Callback, HostAdapter, Report, TrainingProgress, get_failure_reason
from ignite_es.weights.module_state import EvaluationSettings

#: The fields of the evaluator's state that determine which batches a run reads.
_RUN_FIELDS = ("epoch", "iteration", "max_epochs", "max_iters", "epoch_length")
#: The data, the run's fields and the settings with which the evaluator can be run again.
type _ValidationInputs = tuple[Any, dict[str, Any], EvaluationSettings]


class EngineAdapter(HostAdapter, Callback):
    """Each run of the evaluator during training is a check.

    Args:
        data: Count only the runs on this loader.
        restore_best: Whether the model gets its best weights when a run ends.
        is_managed: Whether `fit` runs the engines. It saves the last weights, and resumes exactly.
        reports_steps: Whether a step is an iteration, even if there are optimizers.
    """

    def __init__(
        self,
        controller: StoppingController,
        trainer: Engine,
        evaluator: Engine,
        model: nn.Module | None,
        optimizers: list[Optimizer],
        *,
        data: Any = None,
        restore_best: bool = True,
        is_managed: bool = False,
        reports_steps: bool = False,
    ) -> None:
        self._controller, self.trainer, self.evaluator = controller, trainer, evaluator
        self.model, self.optimizers, self.reports_steps = model, optimizers, reports_steps or not optimizers
        self.data = self._previous_data = data
        self.restore_best, self._is_managed = restore_best, is_managed
        self.has_only_validation_metrics = is_managed
        self.validation_function = None if is_managed else get_process_function(evaluator)
        self.is_training = self.has_trained = self._is_check_pending = self._is_extra_validation = False
        self._is_continued = False  # Whether a finished run continues, and has had no check since.
        self._failure: Reason | None = None
        self._rollback_iteration: int | None = None
        self._last_metrics: dict[str, Any] = {}
        self._best_metrics: dict[str, Any] = {}
        self._last_validation: _ValidationInputs | None = None

    def add_handlers(self, scope: HandlerScope, checkpoint_directory: Path | None) -> None:
        trainer, evaluator = self.trainer, self.evaluator
        register_events(trainer)
        if checkpoint_directory:
            self.save_checkpoint = attach_model_checkpoint(trainer, checkpoint_directory, scope)
        scope.around_run(trainer, self._training)
        # First, so that the user's handlers see a reset stopper at the start and the best weights at the end.
        scope.on(trainer, Events.STARTED, self._prepare_run, first=True)
        scope.on(trainer, Events.COMPLETED, self._complete_run, first=True)
        scope.around_run(evaluator, self._evaluation)
        scope.on(evaluator, Events.EPOCH_COMPLETED, self._controller.on_validation_batch_end, first=True)
        scope.on(evaluator, Events.COMPLETED, self._run_check)

    @property
    def limit_unit(self) -> str:  # type: ignore[override]
        return "step" if self.trainer.state.iteration == self.trainer.state.max_iters else "epoch"

    def get_progress(self) -> TrainingProgress:
        state = self.trainer.state
        max_steps = state.max_iters or (state.max_epochs or 0) * (state.epoch_length or 0)
        return TrainingProgress(state.epoch, state.iteration, max_steps, filter_scalars(state.metrics))

    def request_stop(self) -> None:
        self.trainer.terminate()

    def record_validation_inputs(self, data: Any) -> None:
        """Let `run_final_validation` evaluate `data` in the way that the evaluator would now."""
        self._last_validation = self._get_validation_inputs(data)

    def _get_validation_inputs(self, data: Any) -> _ValidationInputs | None:
        if self.model is None or isinstance(data, Iterator):
            return None
        fields = {name: getattr(self.evaluator.state, name) for name in _RUN_FIELDS}
        return data, fields, EvaluationSettings(self.model)

    def run_final_validation(self) -> dict[str, Any] | None:
        if self._last_validation is None:
            return None
        self._last_metrics = self._run_evaluator(*self._last_validation)
        return self._last_metrics

    def _run_evaluator(
        self, data: Any, fields: dict[str, Any], settings: EvaluationSettings
    ) -> dict[str, Any]:
        """Run a validation that no stopper counts as a check."""
        vars(self.evaluator.state).update(fields)
        self._is_extra_validation = True
        try:
            with settings.apply(), HandlerScope() as scope:
                # A run that is continued must not get an extra scheduler step.
                scope.wrap_handlers(self.evaluator, _is_scheduler, partial(nullcontext, False))
                # A subclass's `run` may take other arguments, as MONAI's does.
                return dict(Engine.run(self.evaluator, data).metrics)
        finally:
            self._is_extra_validation = False

    def on_improvement(self) -> None:
        self._best_metrics = self._last_metrics
        if get_handlers(self.trainer, StoppingEvents.IMPROVED):  # They may read the file.
            self._controller.flush_files()
        fire_event(self.trainer, StoppingEvents.IMPROVED)

    def on_check_end(self, report: Report) -> None:
        if report.missed:
            fire_event(self.trainer, StoppingEvents.STALLED)
        fire_event(self.trainer, StoppingEvents.CHECKED)
        if report.reason:
            fire_event(self.trainer, StoppingEvents.STOPPED)

    def on_rollback(self) -> None:
        self._rollback_iteration = self.trainer.state.iteration
        fire_event(self.trainer, StoppingEvents.REWOUND)

    # The trainer.

    def start_run(self) -> None:
        """Called after the `STARTED` handlers, which may load a state, or by a validation among them."""
        if not self.is_training:
            return
        is_resumed = self._controller.phase is Phase.LOADED
        self._controller.start_run()
        if is_resumed and not self._is_managed and self._controller.is_check_overdue:
            warnings.warn(
                f"The checkpoint of iteration {self.trainer.state.iteration} precedes a validation, so this "
                "run lacks that check. Save checkpoints after the evaluator has run.",
                stacklevel=2,
            )

    def _prepare_run(self) -> None:
        self.is_training = not _find_handler_owners(self.trainer, Events.STARTED, FastaiLRFinder)
        self._failure = self._rollback_iteration = None
        if self.is_training and self.trainer.state.iteration == 0:
            self._controller.reset(keep_loaded=True, keep_file=True)
            self._last_validation = None
        self._is_continued = self._controller.phase is Phase.FINISHED

    @contextmanager
    def _training(self) -> Iterator[None]:
        trainer, exit_events = self.trainer, []
        with self._controller.write_in_background(), HandlerScope() as scope:
            scope.on(trainer, Events.STARTED, self.start_run)
            scope.on(trainer, Events.TERMINATE, lambda: exit_events.append(Events.TERMINATE))
            scope.on(trainer, Events.INTERRUPT, lambda: exit_events.append(Events.INTERRUPT))
            scope.on_handled_error(trainer, self._record_failure)
            self._add_step_handlers(scope)
            try:
                yield
                if Events.TERMINATE in exit_events:  # With `skip_completed`, the run is still open.
                    self._complete_run()
                elif Events.INTERRUPT not in exit_events:  # An interrupt only pauses the engine.
                    self._finish_all(has_failed=True)
            except BaseException as error:
                reset_failed_run(trainer)
                self._record_failure(error)
                self._finish_all(has_failed=True)
                raise

    def _add_step_handlers(self, scope: HandlerScope) -> None:
        trainer, controller = self.trainer, self._controller
        if self.reports_steps:
            scope.on(trainer, Events.ITERATION_STARTED, controller.on_step_begin, first=True)
            scope.on(trainer, Events.ITERATION_COMPLETED, lambda: controller.on_step_end(), first=True)
        scope.wrap_handlers(trainer, _is_scored_checkpoint, self._use_scored_weights)
        for engine in (trainer, self.evaluator) if controller.features.plateaus else ():
            scope.wrap_handlers(engine, _is_scheduler, controller.use_unreduced_lr)

    @contextmanager
    def _use_scored_weights(self) -> Iterator[bool]:
        """A file that is named after a score must hold the weights that had that score."""
        state = self.evaluator.state
        with ExitStack() as stack:
            if self.is_training and self._controller.is_step_validated:
                stack.enter_context(self._controller.use_evaluation_weights())
            elif not self.is_training and self.restore_best and self._has_last_metrics():
                stack.callback(setattr, state, "metrics", state.metrics)
                state.metrics = self._best_metrics or state.metrics
            # After a rollback, the weights that had the latest score no longer exist.
            yield not (self.is_training and self._rollback_iteration == self.trainer.state.iteration)

    def _has_last_metrics(self) -> bool:
        """Return whether the evaluator has not run since the last validation."""
        metrics = self.evaluator.state.metrics
        return all(metrics.get(name) is value for name, value in self._last_metrics.items())

    def _find_running_adapters(self) -> list["EngineAdapter"]:
        """Return those of all stoppers on this trainer, the last attached first."""
        adapters = _find_handler_owners(self.trainer, Events.COMPLETED, EngineAdapter)
        return [adapter for adapter in adapters if adapter.is_training]

    def _record_failure(self, error: BaseException) -> None:
        for adapter in self._find_running_adapters():
            adapter._failure = get_failure_reason(error)

    def _complete_run(self) -> None:
        """Complete the run of all stoppers, so that none validates the weights that another has restored."""
        if adapters := self._find_running_adapters():
            fire_event(self.trainer, StoppingEvents.FINISHING)
            for adapter in adapters:
                adapter._controller.run_final_validation()
            self._finish_all(has_failed=False)
        for adapter in adapters:
            adapter._controller.flush_files()

    def _finish_all(self, has_failed: bool) -> None:
        """Finish every stopper's run, even if one of them raises."""
        with ExitStack() as stack:
            for adapter in reversed(self._find_running_adapters()):
                stack.callback(adapter._finish_run, has_failed)

    def _finish_run(self, has_failed: bool) -> None:
        self.is_training, self.has_trained, state = False, True, self.trainer.state
        is_terminated = has_failed or (self.trainer.should_terminate and state.iteration != state.max_iters)
        reason = (self._failure or Reason.TERMINATED) if is_terminated else Reason.MAX_EPOCHS
        self._controller.finish_run(reason, self.restore_best, keep_last=not self._is_managed)

    # The evaluator.

    @contextmanager
    def _evaluation(self) -> Iterator[None]:
        controller, data = self._controller, self.evaluator.state.dataloader
        if not self.is_training or any(item._is_extra_validation for item in self._find_running_adapters()):
            yield
            return
        controller.start_run()
        if not self._is_check(data):
            with controller.use_evaluation_weights():
                yield
            return
        if self._is_continued:
            self._verify_continued_run(data)
            self._is_continued = False
        self.record_validation_inputs(data)
        move_handler_last(self.evaluator, Events.COMPLETED, self._run_check)  # Any handler may add a metric.
        try:
            self._is_check_pending = True
            with controller.validation():
                yield
        finally:
            self._is_check_pending = False
        controller.apply_lr_reduction()

    def _verify_continued_run(self, data: Any) -> None:
        is_same_data = self._last_validation is not None and self._last_validation[0] is data
        # An enclosing stopper has verified its own score, and observes the weights now.
        is_enclosed = any(adapter._is_check_pending for adapter in self._find_running_adapters())
        if not (is_same_data or is_enclosed) and (inputs := self._get_validation_inputs(data)):
            try:
                verify_best_score(self._controller, partial(self._run_evaluator, *inputs))
            finally:
                vars(self.evaluator.state).update(inputs[1])

    def _is_check(self, data: Any) -> bool:
        if self.data is not None and data is not self.data:
            return False
        is_repeated = self._controller.is_step_validated
        self._require_same_data(data, is_repeated)
        return not is_repeated and not self._controller.stop_reason

    def _require_same_data(self, data: Any, is_repeated: bool) -> None:
        previous, self._previous_data = self._previous_data, data
        if previous is None or previous is data:
            return
        # A loader that is created again for each validation is accepted.
        is_training_data = any(item is self.trainer.state.dataloader for item in (previous, data))
        lengths = {len(item) for item in (previous, data) if isinstance(item, Sized)}
        if is_repeated or is_training_data or len(lengths) > 1:
            raise UsageError(
                "The evaluator ran on two different data sets during training. "
                "Specify the one for validation: attach(..., data=val_loader)."
            )

    def _run_check(self) -> None:
        if self._is_check_pending:
            self._is_check_pending, self._last_metrics = False, dict(self.evaluator.state.metrics)
            self._controller.set_default_monitor(select_evaluator_monitor(self._last_metrics))
            self._controller.run_check(self._last_metrics)


def _find_handler_owners[T](engine: Engine, event: Any, owner_type: type[T]) -> list[T]:
    owners = (getattr(handler, "__self__", None) for handler in get_handlers(engine, event))
    return [owner for owner in owners if isinstance(owner, owner_type)]


def _is_scored_checkpoint(handler: object) -> bool:
    return isinstance(handler, Checkpoint) and handler.score_function is not None


def _is_scheduler(handler: object) -> bool:
    """Recognize Ignite's schedulers, a torch scheduler's `step`, and MONAI's `LrScheduleHandler`."""
    scheduler = getattr(handler, "__self__", None) or getattr(handler, "lr_scheduler", None)
    return isinstance(handler, BaseParamScheduler | ParamGroupScheduler) or isinstance(scheduler, LRScheduler)
