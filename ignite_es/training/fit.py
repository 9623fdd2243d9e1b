"""`fit`. `run_task` has its sequence, and `TrainingRun.attach_handlers` the order of its handlers."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ignite.engine import Events

from ignite_es.errors import UsageError
from ignite_es.handlers.early_stopping import EarlyStopping
from ignite_es.handlers.engine_adapter import EngineAdapter
from ignite_es.handlers.engine_hooks import HandlerScope
from ignite_es.handlers.events import StoppingEvents, register_events
from ignite_es.rules import Reason, parse_rule
from ignite_es.rules.monitor import get_monitor_name, get_validation_metrics
from ignite_es.training.context import TrainingContext
from ignite_es.training.data.loader_source import LoaderSource
from ignite_es.training.devices import init_distributed
from ignite_es.training.evaluation.async_validation import AsyncValidator
from ignite_es.training.evaluation.evaluator import Evaluator
from ignite_es.training.evaluation.schedule import ValidationSchedule
from ignite_es.training.modes import use_training_modes
from ignite_es.training.options import Options
from ignite_es.training.prediction import Predictor
from ignite_es.training.records import get_model_record, record_training
from ignite_es.training.refit import run_refit, save_initial_state
from ignite_es.training.result import Result
from ignite_es.training.rng import register_thread_seed, seed_everything
from ignite_es.training.run.checkpoint import CHECKPOINT_EVENTS, LastCheckpoint, TaskState
from ignite_es.training.run.directory import RunDirectory
from ignite_es.training.run.fingerprint import FingerprintTracker
from ignite_es.training.run.handler_state import HandlerState
from ignite_es.training.run.loggers import RunLogger, RunReporter
from ignite_es.training.run.selection import choose_run_directory, find_legacy_default_settings
from ignite_es.training.run.settings import Settings, collect_settings
from ignite_es.training.run.verification import verify_resumed_run
from ignite_es.training.signals import Interrupted, SignalHandler
from ignite_es.training.task import Task, build_task
from ignite_es.training.trainer import Trainer
from ignite_es.training.variables import VariableState, create_task_finder
from ignite_es.utils import distributed
from ignite_es.weights.best_files import BEST_FILENAME

_STOPPER_SHORTCUTS = ("monitor", "mode", "patience")


def fit(task: Task | Callable[[], Task], stopping: EarlyStopping | None = None, **options: Any) -> Result:
    """Train with early stopping, and leave the model in eval mode with its best weights.

    Ctrl-C and SIGTERM save a resumable state and restore the best weights. The signal is then raised
    again, so the program exits as it would without `fit`.

    Args:
        task: A `Task`, or a function that returns one. It is called after seeding.
        stopping: An `EarlyStopping`; by default `EarlyStopping.auto()`.
        options: The fields of `ignite_es.training.options.Options`, such as `max_epochs`, `run_dir`,
            `seed`, `average` and `resume`. `monitor`, `mode` and `patience` go to the stopper, in place of
            `stopping`. With `patience`, that is `EarlyStopping(patience)`.

    Example:
        >>> import torch
        >>> x, model = torch.randn(500, 4), torch.nn.Linear(4, 1)
        >>> data, optimizer = (x, x.sum(1, keepdim=True)), torch.optim.SGD(model.parameters(), 0.1)
        >>> task = Task(model=model, train=data, val=0.2, loss=torch.nn.MSELoss(), optimizer=optimizer)
        >>> fit(task, max_epochs=20, run_dir=False, verbose=False).best_score < 0.01
        True
    """
    shortcuts = {name: options.pop(name) for name in _STOPPER_SHORTCUTS if name in options}
    if shortcuts and stopping is not None:
        raise UsageError(f"Pass {min(shortcuts)} to the stopper in stopping=, or leave out stopping=.")
    if "patience" in shortcuts:
        stopping = EarlyStopping(**shortcuts)
    elif shortcuts:
        average = options.get("average")
        stopping = EarlyStopping.auto(average=True if average is None else average, **shortcuts)
    names = [*(field.name for field in fields(Options)), *_STOPPER_SHORTCUTS]
    if unknown_names := options.keys() - names:
        raise UsageError(f"fit has no option {min(unknown_names)!r}. Its options are: {', '.join(names)}.")
    fit_options = Options(stopping=stopping, **options)
    with register_thread_seed(fit_options.seed):
        return run_task(task, fit_options, uses_default_stopper=stopping is None)


def run_task(task: Task | Callable[[], Task], options: Options, uses_default_stopper: bool) -> Result:
    """Run `fit`. `uses_default_stopper` is true if the user did not configure the stopping rule."""
    init_distributed(options.device)
    if options.seed is not None:
        seed_everything(options.seed)
    context = TrainingContext(build_task(task, options.seed), options)
    if uses_default_stopper and options.resume:
        context = _create_legacy_default_context(context) or context
    model = context.task.model
    with ExitStack() as stack:
        signals = stack.enter_context(SignalHandler())
        stack.callback(context.close)
        context.splits.require_unseen_validation()

        # Select and lock the run directory, and read the state to resume from.
        run_directory = run_logger = state = None
        if options.run_dir is not False:
            run_directory, settings, state = _open_run_directory(context, stack)
            run_logger = RunLogger(run_directory, settings, options)
        variables = _track_variables(context, run_directory)
        if state and variables:
            verify_resumed_run(context, state, settings, variables)
        if not state:
            context.schedulers.require_not_exhausted()
        stack.enter_context(
            record_training(context.task, context.split_seed, context.splits.get_train_sample_ids)
        )
        reporter = RunReporter(state["history"] if state else None, options.verbose, run_logger)
        scope = stack.enter_context(HandlerScope())
        run = TrainingRun(context, scope, run_directory, reporter, signals, variables)
        try:
            with use_training_modes(model):
                # Train. When the scope closes, the model has its best weights.
                with scope:
                    run.attach_handlers()
                    if state and run.checkpoint:
                        run.checkpoint.load(state)
                        state.clear()  # Otherwise a second copy of the weights stays in memory.
                    elif options.refit and run_directory:
                        save_initial_state(context, run_directory)
                    run.trainer.run(context.schedulers.max_epochs, context.plateau)

                # Test and refit.
                result = run.create_result(context.stopper.reason or Reason.TERMINATED)
                if result.best_check is not None and result.reason not in (Reason.INTERRUPTED, Reason.ERROR):
                    result = add_test_metrics(context, result)
                    if options.refit and run_directory and variables:
                        result = replace(
                            result, refit=run_refit(context, run_directory, result, signals, variables)
                        )
        except BaseException as error:
            result = run.create_result(Reason.ERROR if isinstance(error, Exception) else Reason.INTERRUPTED)
            if not isinstance(error, Interrupted):
                with suppress(OSError, UsageError):  # A full disk must not mask the original error.
                    reporter.finish(result)
                raise

        # Report. Leaving the stack releases the lock and raises a deferred signal.
        if result.predictor:
            result.predictor.record_weights()
        reporter.finish(result)
        loading_fraction = run.trainer.epoch_iterator.data_loading_seconds / (result.train_seconds or 1)
        reporter.report_slow_data_loading(loading_fraction, context.train)
        if result.reason is Reason.INTERRUPTED:
            distributed.all_gather_object(None)  # Barrier: a launcher kills all ranks once one exits.
        return result


def _track_variables(context: TrainingContext, run_directory: RunDirectory | None) -> VariableState | None:
    """Return `None` if nothing saves or reads them."""
    if run_directory is None and context.options.validate_on is None:
        return None
    record = get_model_record(context.task.model)
    run_dir = run_directory.path.resolve() if run_directory else None
    snapshot = record.initial_variables if context.options.resume and record.run_dir == run_dir else None
    finder = create_task_finder(context.task)
    # The epoch iterator saves the variables of the data.
    finder.excluded_ids |= set(map(id, context.train.get_stateful_objects().values()))
    variables = VariableState(finder, context.device, snapshot=snapshot)
    record.run_dir, record.initial_variables = run_dir, variables.snapshot
    return variables


def _open_run_directory(
    context: TrainingContext, stack: ExitStack
) -> tuple[RunDirectory, Settings, dict[str, Any] | None]:
    options, controller, tracker = context.options, context.controller, FingerprintTracker(context)
    common_settings = collect_settings(context, {})

    def get_settings(run_dir: Path | None) -> Settings:
        return common_settings | {"identity": tracker.get_fingerprint(run_dir)}

    path = distributed.run_on_rank_zero(
        lambda: options.run_path or choose_run_directory(get_settings, controller.policy, options.resume)
    )
    run_directory, settings = stack.enter_context(closing(RunDirectory(path))), get_settings(path)
    overwrite = controller.store.files.overwrite
    state = distributed.run_on_rank_zero(lambda: run_directory.open(settings, options, overwrite))
    stack.callback(tracker.record_changes, path.resolve())
    return run_directory, settings, state


def _create_legacy_default_context(context: TrainingContext) -> TrainingContext | None:
    options, store, policy = context.options, context.controller.store, context.controller.policy
    if not (
        saved_settings := distributed.run_on_rank_zero(
            lambda: find_legacy_default_settings(collect_settings(context, {}), options.run_path)
        )
    ):
        return None
    saved_options = {name: saved_settings[name] for name in ("monitor", "mode", "warmup")}
    limits: dict[str, Any] = {"min_checks": policy.min_checks, "on_nonfinite": policy.on_nonfinite}
    stopper = EarlyStopping(
        rule=parse_rule(saved_settings["stopping"]), in_memory=store.in_memory, **saved_options, **limits
    )
    return TrainingContext(
        context.task, replace(options, stopping=stopper, average=saved_settings["average"])
    )


class TrainingRun:
    """Creates the engines. Closing `scope` detaches the stopper, and releases the engines and the workers."""

    def __init__(
        self,
        context: TrainingContext,
        scope: HandlerScope,
        run_directory: RunDirectory | None,
        reporter: RunReporter,
        signals: SignalHandler,
        variables: VariableState | None,
    ) -> None:
        task, controller = context.task, context.controller
        self._context, self._scope, self._controller = context, scope, controller
        self._run_directory, self._reporter, self._signals = run_directory, reporter, signals
        self.trainer = trainer = scope.enter_context(closing(Trainer(context, context.train)))
        evaluator = Evaluator(task, context.device, "val", context.val, context.additive_loss_user)
        self._evaluator = scope.enter_context(closing(evaluator))
        self._adapter = EngineAdapter(
            controller,
            trainer.engine,
            evaluator.engine,
            task.model,
            list(task.optimizers),
            data=evaluator.batches,
            is_managed=True,
            # Only a gradient scaler skips steps. Hooks would keep the optimizer out of a CUDA graph.
            reports_steps=trainer.step.scaler is None,
        )
        states: dict[str, Any] = {"task": TaskState(task, controller.store.frozen_filter)}
        states["kernels"] = context.fused_kernels
        states |= {"scaler": trainer.step.scaler} if trainer.step.scaler else {}
        self._background = None
        if context.options.validate_on is not None and variables:
            validator = AsyncValidator(context, self._adapter, evaluator, variables)
            self._background = states["background"] = scope.enter_context(closing(validator))
        validate = self._background.validate if self._background else evaluator.run
        self._validation = ValidationSchedule(context, trainer, validate)
        self.checkpoint = self._handler_state = None
        if run_directory and variables:
            rank_states: dict[str, Any] = {"variables": variables}
            if context.options.handlers:
                handler_state = HandlerState(context, trainer, states["task"], variables)
                self._handler_state = rank_states["handlers"] = handler_state
            self.checkpoint = LastCheckpoint(
                run_directory, trainer, self._validation, controller, task.model, states, rank_states
            )

    def attach_handlers(self) -> None:
        """Attach all handlers. Those of one event run in the order of this list."""
        context, scope, trainer, validation = self._context, self._scope, self.trainer, self._validation
        engine = trainer.engine
        evaluator = self._evaluator.engine
        options = context.options
        iterator = trainer.epoch_iterator
        checkpoint, background, policy = self.checkpoint, self._background, self._controller.policy
        register_events(engine)
        validation_event: Any = Events.EPOCH_COMPLETED(every=options.eval_every)
        if options.eval_every_steps:  # Also at an epoch's start, to repeat a validation that was interrupted.
            validation_event = Events.ITERATION_COMPLETED | Events.EPOCH_STARTED

        scope.on(engine, Events.EPOCH_STARTED, iterator.start_epoch)
        scope.on(engine, Events.EPOCH_COMPLETED, iterator.exhaust_epoch)
        if "step" in context.schedulers.intervals:
            scope.on(engine, Events.ITERATION_COMPLETED, trainer.step_schedulers)
        scope.on(engine, validation_event, validation.validate_if_due)
        scope.on(engine, StoppingEvents.FINISHING, validation.validate_last_steps)
        scope.on(engine, Events.EPOCH_COMPLETED, trainer.end_epoch)
        if not context.schedule_free:  # An extra switch of their mode would change the rounding.
            scope.on(evaluator, Events.ITERATION_COMPLETED, self._signals.poll_local)
        if self._handler_state:
            self._handler_state.attach(scope, evaluator, self._attach_user_handlers)
        else:
            self._attach_user_handlers()
        if checkpoint:
            scope.on(engine, CHECKPOINT_EVENTS, checkpoint.save_unless_write_pending)
            scope.on(engine, StoppingEvents.FINISHING, checkpoint.close, first=True)
            scope.around_run(engine, lambda: checkpoint.save_on_failure(self._signals, evaluator))
        scope.on(engine, CHECKPOINT_EVENTS, self._signals.poll)
        self._attach_stopper()
        scope.on(engine, Events.STARTED, lambda: policy.set_default_monitor("loss"))
        self._reporter.attach(engine, self._controller, scope, options.resume)
        if background or context.eval_on_start:
            scope.on(engine, Events.STARTED, self._adapter.start_run)  # It sets `stop_reason`.
        if context.eval_on_start:
            scope.on(engine, Events.STARTED, self._run_initial_validation)
        if background:
            scope.on(engine, Events.STARTED, background.submit_snapshot)
            scope.on(engine, StoppingEvents.FINISHING, background.finish)
        if "check" in context.schedulers.intervals:
            scope.on(engine, StoppingEvents.CHECKED, lambda: context.schedulers.step_on_check(policy))
        scope.on(engine, StoppingEvents.FINISHING, self._run_final_validation)
        if isinstance(context.train, LoaderSource):
            scope.on(engine, Events.ITERATION_COMPLETED, iterator.extend_epoch)

    def _attach_user_handlers(self) -> None:
        for attach in self._context.options.handlers:
            attach(self.trainer.engine, self._evaluator.engine)

    def _attach_stopper(self) -> None:
        context = self._context
        controller = self._controller
        scope = self._scope
        directory = self._run_directory
        context.stopper.detach()
        controller.reset(keep_file=True)
        scope.callback(controller.detach)
        path = directory / "" if directory else None
        self._adapter.add_handlers(scope, path)
        controller.attach(self._adapter, path, directory.lock.require_held if directory else None)
        if context.averaging:
            controller.add_averaging(context.averaging)
        if context.plateau:
            controller.add_plateau(context.plateau)
        if directory and directory.files.is_owned(directory / BEST_FILENAME):
            controller.store.files.adopt(directory / BEST_FILENAME)
        scope.callback(lambda: controller.timer.update())

    def _run_initial_validation(self) -> None:
        controller = self._controller
        if controller.history or self.trainer.engine.state.iteration:  # The run is resumed.
            return
        self._adapter.record_validation_inputs(self._evaluator.batches)
        with controller.validation():
            controller.run_initial_check(self._adapter.run_final_validation())

    def _run_final_validation(self) -> None:
        # This process may have run no check, and with `validate_on`, training is past the last check.
        self._adapter.record_validation_inputs(self._evaluator.batches)
        step = self._controller.last_checked_step or 0
        self._controller.run_final_validation(
            self._adapter.get_progress()._replace(epoch=self._get_stopped_epoch(), step=step)
        )

    def _get_stopped_epoch(self) -> int:
        """Return the stop epoch. With `validate_on`, training has continued past the stopping check."""
        history = self._reporter.history
        return (
            int(history[-1]["epoch"])
            if self._controller.stop_reason and history
            else self.trainer.epoch_iterator.current_epoch
        )

    def _get_best_metrics(self) -> dict[str, Any] | None:
        """An older run has them only in its history."""
        if (best := self._controller.best) and not best.metrics:
            for row in self._reporter.history:
                if (row["check"], row["score"]) == (best.check, best.score):
                    return get_validation_metrics(row)
        return self._context.stopper.best_metrics

    def create_result(self, reason: Reason) -> Result:
        stopper, controller = self._context.stopper, self._controller
        return Result(
            reason=reason,
            why=controller.format_stop_message(reason),
            stopped_epoch=self._get_stopped_epoch(),
            best_epoch=stopper.best_epoch,
            best_check=stopper.best_check,
            best_score=stopper.best_score,
            monitor=get_monitor_name(controller.policy.monitor or "loss"),
            best_weights=stopper.best_weights or controller.weights_type,
            val=self._get_best_metrics(),
            test=None,
            train_seconds=controller.timer.seconds,
            run_dir=self._run_directory.path if self._run_directory else None,
            best_path=stopper.best_path,
            history=self._reporter.history,
            model=self._context.task.model,
            cuda_graph=runner.format_usage() if (runner := self.trainer.graph_runner) else None,
            predictor=Predictor.from_finished_run(self._context),
        )


def add_test_metrics(context: TrainingContext, result: Result) -> Result:
    """Evaluate the test data. A failure is only reported, so that the caller still gets the trained model."""
    try:
        return replace(result, test=context.evaluate("test"))
    except Exception as error:
        if distributed.get_world_size() > 1:  # The other ranks may be waiting in a collective.
            raise
        message = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
    warnings.warn(
        f"The model is trained, but has no test metrics. {message} Correct the test data, then call "
        "ignite_es.evaluate(task).",
        stacklevel=4,
    )
    return replace(result, test_error=message)
