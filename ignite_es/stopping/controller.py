"""The sequence of a run, which every host drives through its adapter:

controller.attach(adapter)
controller.start_run()
controller.begin_validation()  # For each validation, with `cancel_validation` in a `finally` block.
controller.run_check(metrics)  # Or `run_initial_check`, before the first step.
controller.end_validation()
controller.apply_lr_reduction()
controller.run_final_validation()
controller.finish_run(reason)
"""

import copy
import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ignite_es.errors import UsageError
from ignite_es.rules import Check, Reason, StoppingPolicy
from ignite_es.rules.monitor import (
    LEARNING_RATE,
    TRAIN_LOSS,
    Mode,
    Monitor,
    add_val_aliases,
    filter_scalars,
    find_total_losses,
    get_monitor_name,
    to_cost,
)
from ignite_es.stopping import messages
from ignite_es.stopping.averaging import WeightAveraging, holds_average
from ignite_es.stopping.features import Features
from ignite_es.stopping.lr_schedule import get_lr_metric, get_schedule_metrics
from ignite_es.stopping.optimizers import ScheduleFreeOptimizers
from ignite_es.stopping.plateau import Plateau
from ignite_es.stopping.protocols import Callback, HostAdapter, Report, Row, Timer, TrainingProgress
from ignite_es.stopping.step_hooks import StepHooks, register_step_hook
from ignite_es.stopping.validation_inputs import FirstSampleRecord, require_no_validated_copy
from ignite_es.utils.async_writer import AsyncWriter
from ignite_es.weights.best import BestMetadata, BestWeightsStore
from ignite_es.weights.module_state import fork_model_rng, list_parameters
from ignite_es.weights.observer import WeightObserver
from ignite_es.weights.state_dict import Snapshot, get_replicated_buffers, has_nan, reshard, validate_model
from ignite_es.weights.tensors import copy_metrics

#: Rank 0 waits for the others for this long, or for twice the stopper's age if that is longer.
MIN_RANK_TIMEOUT_SECONDS = 20.0
_FAILURES = (Reason.ERROR, Reason.INTERRUPTED)


class Phase(Enum):
    NEW = auto()
    LOADED = auto()  # It has a saved run's state, and has not resumed that run yet.
    RUNNING = auto()
    FINISHED = auto()


class StoppingController:
    """Coordinates the policy, the best weights, averaging and plateaus. Its attributes are read-only.

    Args:
        averaging, plateau, callbacks: These are used with every host. Those that are added later are
            removed by `detach`.
    """

    def __init__(
        self,
        policy: StoppingPolicy,
        store: BestWeightsStore,
        averaging: WeightAveraging | None = None,
        plateau: Plateau | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.policy, self.store = policy, store
        self.features = Features(averaging, plateau)
        self._configured_callbacks = callbacks
        self._creation_time = time.monotonic()
        self._observer = WeightObserver(store.create_snapshot)
        self._clear_host()
        self.reset()

    def _clear_host(self) -> None:
        self.adapter, self._has_adapter = HostAdapter(), False
        self.features.clear()
        self.schedule_free = ScheduleFreeOptimizers()
        self._callbacks = list(self._configured_callbacks)
        self._optimizers: list[Optimizer] = []
        self._step_hooks: StepHooks | None = None
        self._unfreeze_hook: RemovableHandle | None = None
        self._validation: ExitStack | None = None
        self._is_average_loaded = False

    def _enter_phase(self, phase: Phase, seconds: float, step: int | None) -> None:
        self.phase, self.timer = phase, Timer(seconds)
        self.last_checked_step, self.step_count = step, step or 0
        self.report: Report | None = None
        self.end_reason: Reason | None = None
        self._validated_step: int | None = None
        self._step_count_at_check: int | None = None
        self._final_validation_step_count: int | None = None
        self._is_distributed = self._has_all_ranks = False
        self._is_first_check = True  # Since the run was started or loaded.
        self._observer.reset()

    # Configuration.

    def attach(
        self,
        adapter: HostAdapter,
        directory: Path | None = None,
        require_lock: Callable[[], None] | None = None,
    ) -> None:
        """Leave the previous host. For the other arguments, see `BestWeightsFiles.set_directory`."""
        if adapter.model is not None:
            validate_model(adapter.model)
        self.detach()
        self.adapter, self._has_adapter = adapter, True
        self.store.set_directory(directory, require_lock)
        self.update_optimizers()
        if self.features.configured_averaging:
            self.add_averaging(self.features.configured_averaging)
        if self.features.configured_plateau:
            self.add_plateau(self.features.configured_plateau)

    def detach(self) -> None:
        for handle in (self._step_hooks, self._unfreeze_hook):
            if handle:
                handle.remove()
        self.store.set_directory(self.store.files.directory)
        self._clear_host()

    def update_optimizers(self) -> None:
        """Follow the optimizers that the adapter has now."""
        previous, self._optimizers = self._optimizers, list(self.adapter.optimizers)
        self.schedule_free = ScheduleFreeOptimizers(self._optimizers)
        if self._step_hooks:
            self._step_hooks.remove()
        self._step_hooks = None if self.adapter.reports_steps else StepHooks(self._optimizers, self)
        for plateau in self.features.plateaus:
            if plateau.optimizers == previous:
                plateau.bind(self._optimizers)

    def add_averaging(self, averaging: WeightAveraging) -> None:
        adapter = self._require_adapter()
        if not self.schedule_free:  # Otherwise the optimizer's average is validated.
            self.features.add_averaging(averaging, adapter, is_new_run=self.phase is Phase.NEW)

    def add_plateau(self, plateau: Plateau, optimizers: Sequence[Optimizer] = ()) -> None:
        adapter, is_new_run = self._require_adapter(), self.phase is Phase.NEW
        self.features.add_plateau(
            plateau, optimizers or self._optimizers, adapter, self.policy.rule, is_new_run
        )

    def add_callback(self, callback: Callback) -> None:
        """Add a callback, or replace an equal one."""
        self._require_adapter()
        self._callbacks = [*(other for other in self._callbacks if other != callback), callback]

    def set_default_monitor(self, monitor: str | None, mode: Mode | None = None) -> None:
        if monitor:
            self.policy.set_default_monitor(monitor, mode)

    # Status.

    @property
    def monitor(self) -> Monitor | None:
        return self.policy.monitor

    @property
    def mode(self) -> Mode | None:
        return self.policy.mode

    @property
    def required_monitors(self) -> list[Monitor]:
        """What a check reads. It lacks the default monitor until the first check has selected that."""
        return [monitor for monitor in (self.policy.monitor, *self.policy.rule.monitors) if monitor]

    @property
    def check_count(self) -> int:
        return self.policy.progress.checks

    @property
    def best(self) -> BestMetadata | None:
        return self.store.best

    @property
    def stop_reason(self) -> Reason | None:
        reason = self.policy.get_stop_reason()
        if reason and (
            not self.adapter.can_stop() or any(p.has_reductions_left for p in self.features.plateaus)
        ):
            return self.policy.get_stop_reason(can_stop=False)
        return reason

    @property
    def is_step_validated(self) -> bool:
        """Whether the current weights were validated. A second check of them would count as a tie."""
        return self.adapter.get_progress().step == self._validated_step

    @property
    def is_check_overdue(self) -> bool:
        """Whether the steps since the last check are at least as many as between earlier checks."""
        step, last_step = self.adapter.get_progress().step, self.last_checked_step or 0
        return 0 < last_step <= (step - last_step) * self.check_count

    def beats_best(self, score: float, or_ties: bool = False) -> bool:
        mode, best = self.policy.mode or "min", self.store.best
        cost, best_cost = to_cost(score, mode), to_cost(best.score, mode) if best else math.inf
        return cost < best_cost or (or_ties and cost == best_cost)

    def read_score(self, result: Any) -> float:
        """Return the score of a validation that is no check, or NaN if it has none."""
        try:
            return self._read_result(result, self.adapter.get_progress(), None).score
        except (UsageError, KeyError):
            return math.nan

    def holds_best_weights(self) -> bool:
        """Return whether the model's state equals the best weights on rank 0. Call it on every rank."""
        model = self.adapter.model
        if model is None or not self.store.has_weights:
            return False
        reshard(model)
        return self.store.process_group.run_on_rank_zero(lambda: self.store.is_loaded_in(model))

    def reduce_any(self, flag: bool) -> bool:
        return self.store.process_group.reduce_any(flag) if self._is_distributed else flag

    def format_stop_message(self, reason: Reason | None) -> str:
        is_initial_best = bool(self.best and self.best.check == 0 < self.check_count)
        message = messages.format_stop_message(
            self.policy, self.weights_type, reason, not is_initial_best, self.adapter.limit_unit
        )
        return message + messages.INITIAL_BEST * is_initial_best

    # The run.

    def reset(self, keep_loaded: bool = False, keep_file: bool = False) -> None:
        """Discard the run.

        Args:
            keep_loaded: Keep the states that were loaded for the next run.
            keep_file: Refuse to replace the discarded run's file at `path`.
        """
        if keep_loaded and self.phase is Phase.LOADED:
            return
        if keep_file and self.store.best:
            self.store.files.release_path()
        self.policy.reset()
        self.store.reset()
        self.features.reset(keep_loaded)
        #: Which weights the checks validate: "raw" or "averaged".
        self.weights_type = "raw"
        self.event_files: list[str] = []
        self.history: list[Row] = []
        self.first_sample = FirstSampleRecord()
        self._enter_phase(Phase.NEW, seconds=0.0, step=None)

    def start_run(self, discard_idle_time: bool = True) -> None:
        """Start, resume or continue the run. Call it on every rank, after any checkpoint is loaded."""
        if self.phase is Phase.RUNNING:
            return
        model, was_finished = self.adapter.model, self.phase is Phase.FINISHED
        if discard_idle_time:
            self.timer.discard_interval()
        self._is_distributed = self.store.process_group.is_distributed
        if self.phase is Phase.LOADED or self.store.files.paths:
            self._require_all_ranks()
        if self.phase is Phase.LOADED:
            self.store.resume(model, self.beats_best, self.features.has_rollback)
        else:
            self.store.claim_files()
        self.phase, self.end_reason = Phase.RUNNING, None
        if model is not None:
            self.store.external.bind_loaded_values(model, self._optimizers)
            self.store.restore_last(model)
            self._track_frozen_parameters(model)
        progress, step = self.adapter.get_progress(), self.last_checked_step
        self._validated_step = step if step == progress.step else None
        self.policy.set_max_checks(_estimate_max_checks(self.check_count, step, progress.max_steps))
        self.features.start()
        self.weights_type = "averaged" if self.features.averaging else "raw"
        if self.features.averaging:
            self.features.averaging.set_check_count(self.check_count)
        for callback in self._get_callbacks():
            callback.on_train_start()
        self.apply_lr_reduction()  # The state may have been saved between a check and its reduction.
        if self.stop_reason:
            self.adapter.request_stop()
            if was_finished:
                warnings.warn(messages.ALREADY_STOPPED, stacklevel=2)

    def on_step_begin(self) -> None:
        if self.phase is not Phase.FINISHED and self.adapter.is_training:
            self.start_run(discard_idle_time=False)
            if self.features.averaging:
                self.features.averaging.on_step_begin()

    def on_step_end(self, optimizer: Optimizer | None = None, is_new_step: bool = True) -> None:
        """Call after each optimizer's step, or without arguments after those of all optimizers."""
        if self.phase is Phase.RUNNING and self.adapter.is_training:
            self.step_count += is_new_step
            if self.features.averaging:
                if is_new_step:
                    self.features.averaging.on_step_end()
                self.features.averaging.observe_optimizer(
                    optimizer, has_others=bool(optimizer and self._optimizers[1:])
                )

    def run_final_validation(self, progress: TrainingProgress | None = None) -> None:
        """Validate the weights that no check has seen, if a limit and not convergence ended the run.

        These are the weights after the last check and, since an average lags, the raw weights. They can
        become the best, but this is not a check.
        """
        is_repeated = self._final_validation_step_count == self.step_count
        self._final_validation_step_count = self.step_count
        model, progress = self.adapter.model, progress or self.adapter.get_progress()
        if is_repeated or self.phase is not Phase.RUNNING or model is None:
            return
        if not self.policy.allows_final_validation(self.stop_reason):
            return
        has_new_steps = progress.step != self._validated_step
        weights_types = ["averaged"] * bool(self.features.averaging and has_new_steps)
        weights_types += ["raw"] * bool(self.features.averaging or has_new_steps)
        if not weights_types or self.reduce_any(has_nan(model)):
            return
        with fork_model_rng(model):
            # If the user's code swaps weights in before it validates, its validation cannot be repeated.
            is_validated = not self.reduce_any(bool(self._observer.replaces_after_batches)) and all(
                self._validate_candidate(weights_type, progress) for weights_type in weights_types
            )
        if has_new_steps and not is_validated:
            warnings.warn(messages.UNVALIDATED_STEPS.format(step=self.last_checked_step), stacklevel=2)

    def finish_run(self, reason: Reason, restore_best: bool = True, keep_last: bool = False) -> None:
        """End the run, unless it has ended. The stopper's own reason takes precedence, except over errors.

        Args:
            keep_last: Keep a copy of the last weights, from which a continued run trains on.
        """
        if self.phase is not Phase.RUNNING:
            return
        has_failed = reason in _FAILURES
        self.cancel_validation()
        self.phase, self.end_reason = Phase.FINISHED, reason if has_failed else self.stop_reason or reason
        try:
            if restore_best and self.adapter.model is not None and self.store.has_weights:
                self._restore(self.adapter.model, keep_last)
        except UsageError as error:
            if not has_failed:
                raise
            warnings.warn(str(error), stacklevel=2)  # The run's own error is the one to raise.
        finally:
            if self._unfreeze_hook:
                self._unfreeze_hook.remove()
            self._unfreeze_hook = None
            self.timer.update()
            for callback in self._get_callbacks():
                callback.on_train_end(self.end_reason, self.best)
        if self.best is None and not has_failed and (restore_best or not self.check_count):
            warnings.warn(messages.format_no_best_message(self.policy), stacklevel=2)

    def restore_best(self, model: nn.Module, keep_last: bool = False) -> bool:
        """Load the best weights into `model`, or warn and return `False` if there are none."""
        if self.phase is Phase.LOADED:
            self.store.resume(model, self.beats_best, self.features.has_rollback)
        if self.best is None:
            warnings.warn(messages.format_no_best_message(self.policy), stacklevel=3)
            return False
        self._restore(model, keep_last)
        is_first_lowest = self.best.check == self.policy.warmup + 1 <= self.check_count - 2
        if self.policy.is_mode_assumed and is_first_lowest and self.policy.score > self.best.score:
            warnings.warn(messages.ASSUMED_MODE, stacklevel=3)
        return True

    def report_loop_end(self) -> None:
        for callback in self._get_callbacks() if self.phase is Phase.RUNNING else ():
            callback.on_loop_end(self.best)

    @contextmanager
    def write_in_background(self) -> Iterator[None]:
        files = self.store.files
        previous_writer, files.writer = files.writer, AsyncWriter()
        try:
            yield
        finally:
            writer, files.writer = files.writer, previous_writer
            writer.flush()

    def flush_files(self) -> None:
        """Wait on every rank until the best weights are on disk."""
        self.store.process_group.run_on_rank_zero(self.store.files.writer.flush)

    # A validation.

    def begin_validation(self, use_average: bool = True, observe_weights: bool = True) -> None:
        """Put the weights to validate into the model. Call it on every rank."""
        model = self.adapter.model
        if self._is_distributed:
            self._require_all_ranks()
        if model is None and not self.schedule_free:
            return
        with ExitStack() as stack:
            self._enter_evaluation_weights(stack, use_average)
            if model is not None:
                if self._is_distributed:
                    buffers = get_replicated_buffers(model)
                    stack.enter_context(self.store.process_group.use_rank_zero_values(buffers))
                if observe_weights:
                    self._observer.start(model)
                    stack.callback(self._observer.stop)
            self._validation = stack.pop_all()
            self._is_average_loaded = bool(use_average and self.features.averaging)

    @contextmanager
    def validation(self) -> Iterator[None]:
        self.begin_validation()
        try:
            yield
            self.end_validation()
        finally:
            self.cancel_validation()

    def on_validation_batch_end(self) -> None:
        self._observer.observe_batch_end()

    def run_check(
        self, result: Any, snapshot: Snapshot | None = None, progress: TrainingProgress | None = None
    ) -> Report:
        """Count the validation that is in progress, or an earlier one of `snapshot` at `progress`."""
        policy, progress = self.policy, progress or self.adapter.get_progress()
        evaluated, is_lost = (snapshot, False) if snapshot else self._get_evaluated_weights()
        if not snapshot:
            self._verify_validation_inputs()
        check = self._read_result(result, progress, evaluated)
        metrics = _select_reported_metrics(check, result)
        if self._optimizers:
            self._add_schedule_metrics(check, progress)
            if not snapshot:
                self._verify_optimizers()
            if self._step_hooks:
                self._step_hooks.end_step()  # As after a resume from this check.
        if progress.max_steps:
            policy.set_max_checks(
                _estimate_max_checks(self.check_count + 1, progress.step, progress.max_steps)
            )
        decision = policy.update(check, self.timer.seconds, *self.adapter.get_step_and_epoch(progress))
        self.last_checked_step = self._validated_step = progress.step
        # Another stopper of the same validation may have loaded its average.
        is_averaged = self.features.averaging or holds_average(self.adapter.model)
        self.weights_type = "averaged" if is_averaged else "raw"
        # The store may have a better one: from a final validation, or a file that is newer than the state.
        improved = decision.improved and not is_lost and self.beats_best(check.score, or_ties=True)
        improved &= not (self.best and self.best.check == 0 and self.best.score == check.score)
        if improved:
            self._update_best(check.score, progress.epoch, self.weights_type, evaluated, metrics)
        if decision.improved and not is_lost and self.features.plateaus:
            self._save_rollback_target(None if improved else evaluated)
        diagnostics = policy.rule.curves()
        if self.features.averaging:
            diagnostics |= self.features.averaging.get_diagnostics(progress.step)
            self.features.averaging.set_check_count(self.check_count)
        for plateau in self.features.plateaus:
            diagnostics["cuts"] = len(plateau.reduction_steps)
            plateau.verify_lrs()
        outcome = {"score": policy.score, "improved": improved, "missed": decision.missed}
        return self._report_check(progress, metrics, outcome | {"curves": diagnostics})

    def run_initial_check(self, result: Any) -> None:
        """Count a validation before the first step as check 0. It can be the best, but no rule sees it."""
        if self.history or self.check_count or self.policy.warmup:
            return
        progress = self.adapter.get_progress()._replace(epoch=0)
        evaluated, is_lost = self._get_evaluated_weights()
        try:
            check = self._read_result(result, progress, evaluated)
        except (UsageError, KeyError):  # The monitored metric may need training. Otherwise check 1 raises.
            return
        metrics = _select_reported_metrics(check, result)
        if improved := not is_lost and self.beats_best(check.score):
            self._update_best(check.score, 0, "raw", evaluated, metrics)
        outcome = {"score": check.reported, "improved": improved, "missed": False}
        self._report_check(progress, metrics, outcome | {"curves": {}, "weights": "raw"})

    def _report_check(
        self, progress: TrainingProgress, metrics: Mapping[str, Any], outcome: dict[str, Any]
    ) -> Report:
        policy, best = self.policy, self.store.best
        self.report = report = Report.from_dict(
            {
                "check": policy.progress.checks,
                "epoch": progress.epoch,
                "step": progress.step,
                "seconds": self.timer.seconds,
                "budget": policy.progress.budget,
                "monitor": get_monitor_name(policy.monitor) if policy.monitor else "score",
                "best_score": best.score if best else None,
                "counter": policy.counter,
                "weights": self.weights_type,
                "reason": self.stop_reason,
                "metrics": filter_scalars(metrics),
                "training": progress.train_metrics,
                **outcome,
            }
        )
        self.history.append(row := report.row())
        if self._optimizers and LEARNING_RATE not in row:
            row |= get_lr_metric(self._optimizers)
        if report.check == 1 and len(self.history) == 2:  # Check 0 has no training metrics.
            initial = self.history[0]
            initial |= {name: math.nan for name in row if name not in initial}
        if report.reason:
            self.adapter.request_stop()
        for callback in self._get_callbacks():
            if report.improved:
                callback.on_improvement()
            callback.on_check_end(report)
        return report

    def end_validation(self) -> None:
        """Put the training weights back into the model."""
        if self._validation:
            is_modified = self._is_average_loaded and self._observer.was_modified()
            self.cancel_validation()
            if is_modified:
                raise UsageError(messages.MODIFIED_AVERAGE)

    def cancel_validation(self) -> None:
        """Like `end_validation`, but raise no error of its own."""
        validation, self._validation = self._validation, None
        if validation:
            validation.close()

    def apply_lr_reduction(self) -> None:
        """Reduce the learning rate, and roll back, if the last check calls for it."""
        plateaus = self.features.plateaus and [
            p for p in self.features.plateaus if p.should_reduce_lr(self.policy)
        ]
        if not plateaus or self.stop_reason:
            return
        for plateau in plateaus:
            plateau.reduce_lr(self.last_checked_step or 0)
        self.policy.reset_wait_count()
        if self.best and self.adapter.model is not None and any(p.can_roll_back for p in plateaus):
            with self.schedule_free.eval_mode():
                self.store.roll_back(self.adapter.model)
                if self.features.averaging:
                    self.features.averaging.restart()
                for plateau in self.features.plateaus:
                    plateau.restore_optimizer_states()
                for callback in self._get_callbacks():
                    callback.on_rollback()

    @contextmanager
    def use_evaluation_weights(self) -> Iterator[None]:
        """Put the weights that a check validates into the model, unless a validation is in progress."""
        with ExitStack() as stack:
            if not self._validation:
                self._enter_evaluation_weights(stack)
            yield

    @contextmanager
    def use_unreduced_lr(self) -> Iterator[None]:
        with ExitStack() as stack:
            for plateau in self.features.plateaus:
                stack.enter_context(plateau.uncut())
            yield

    # Saved state.

    def resume_from(self, seconds: float, step: int | None, step_count: int | None) -> None:
        """Call when the policy, store and features have loaded a run whose last check was at `step`."""
        self._enter_phase(Phase.LOADED, seconds, step)
        self.step_count = step_count or self.step_count

    def __getstate__(self) -> dict[str, Any]:
        """A copy is detached, and a copy of a run in progress resumes like a loaded state."""
        detached = object.__new__(type(self))
        vars(detached).update(vars(self), _observer=None, features=copy.copy(self.features))
        detached._clear_host()
        if self.phase in (Phase.RUNNING, Phase.LOADED):
            detached.phase = Phase.LOADED
            detached.features.load_state_dict(self.features.state_dict())
        return vars(detached)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _observer=WeightObserver(state["store"].create_snapshot))

    # Implementation.

    def _require_adapter(self) -> HostAdapter:
        if not self._has_adapter:
            raise UsageError("Call stopper.watch(model, optimizer) or stopper.attach(...) first.")
        return self.adapter

    def _require_all_ranks(self) -> None:
        if self._is_distributed and not self._has_all_ranks:
            timeout_seconds = max(MIN_RANK_TIMEOUT_SECONDS, 2 * (time.monotonic() - self._creation_time))
            self.store.process_group.require_all_ranks(timeout_seconds)
            self._has_all_ranks = self.phase is Phase.RUNNING  # Every rank may train and only one validate.

    def _get_callbacks(self) -> list[Callback]:
        return [*self._callbacks, self.adapter] if isinstance(self.adapter, Callback) else self._callbacks

    def _track_frozen_parameters(self, model: nn.Module) -> None:
        if self.store.frozen_filter.is_partial and not self._unfreeze_hook:
            self.store.frozen_filter.track(model)
            # For all optimizers, because a loop need not pass its own.
            self._unfreeze_hook = register_step_hook(None, self._add_unfrozen_parameters)

    def _add_unfrozen_parameters(self, _: Optimizer) -> None:
        self.store.add_unfrozen_parameters()

    def _enter_evaluation_weights(self, stack: ExitStack, use_average: bool = True) -> None:
        if self.schedule_free:
            stack.enter_context(self.schedule_free.eval_mode())
        if self.features.averaging and use_average:
            stack.enter_context(self.features.averaging.swap_weights())

    def _get_evaluated_weights(self) -> tuple[nn.Module | Snapshot | None, bool]:
        """Return the weights that the validation in progress has evaluated, and whether they are lost."""
        if self.adapter.model is None:
            return None, False
        self.schedule_free.eval()  # The user's validation may have switched back.
        evaluated = self._observer.get_evaluated_weights(self.adapter.model)
        if is_lost := self.reduce_any(evaluated is None):
            warnings.warn(messages.LOST_WEIGHTS, stacklevel=2)
        return evaluated, is_lost

    def _read_result(self, result: Any, progress: TrainingProgress, evaluated: object) -> Check:
        """Convert a validation's result to a check that is the same on every rank."""
        if self.adapter.has_only_validation_metrics:
            result = add_val_aliases(result)
        if TRAIN_LOSS in progress.train_metrics and TRAIN_LOSS not in result:
            result = {**result, TRAIN_LOSS: progress.train_metrics[TRAIN_LOSS]}
        self.timer.update()
        if self._is_distributed:
            result, self.timer.seconds = self.store.process_group.average_result(result, self.timer.seconds)
        check = self.policy.create_check(result)
        # Weights with NaN can have a finite accuracy, so without a loss the weights are inspected.
        if evaluated is not None and check.is_better_than(self.policy.best_score):
            has_loss = bool(find_total_losses(tuple(check.metrics)))
            if not has_loss and self.reduce_any(isinstance(evaluated, nn.Module) and has_nan(evaluated)):
                check.score = math.nan
        return check

    def _add_schedule_metrics(self, check: Check, progress: TrainingProgress) -> None:
        metrics = get_schedule_metrics(self._optimizers, progress.step / (progress.max_steps or math.inf))
        if LEARNING_RATE in progress.train_metrics:  # With asynchronous validation, an earlier value.
            metrics[LEARNING_RATE] = progress.train_metrics[LEARNING_RATE]
        check.metrics = metrics | dict(check.metrics)

    def _verify_validation_inputs(self) -> None:
        model, function = self.adapter.model, self.adapter.validation_function
        if (arguments := self._observer.first_arguments) is not None:
            self.first_sample.update(
                arguments, self._is_first_check and self.store.process_group.is_rank_zero
            )
        elif self._is_first_check and model is not None and function is not None:
            require_no_validated_copy(model, function)
        self._is_first_check = False

    def _verify_optimizers(self) -> None:
        previous_count, self._step_count_at_check = self._step_count_at_check, self.step_count
        if previous_count == self.step_count and (self.features.averaging or self.features.plateaus):
            warnings.warn(messages.IDLE_OPTIMIZER, stacklevel=2)
        model = self.adapter.model
        if model is None or not self._observer.is_model_constant:
            return
        if set(model.parameters()).isdisjoint(list_parameters(self._optimizers)):
            warnings.warn(messages.FOREIGN_OPTIMIZER, stacklevel=2)

    def _validate_candidate(self, weights_type: str, progress: TrainingProgress) -> bool:
        """Return whether the host could validate."""
        self.begin_validation(use_average=weights_type == "averaged")
        try:
            if (result := self.adapter.run_final_validation()) is None:
                return False
            evaluated, is_lost = self._get_evaluated_weights()
            check = self._read_result(result, progress, evaluated)
            if not is_lost and self.beats_best(check.score):
                if self.features.has_rollback:
                    self.store.keep_best_for_rollback()
                metrics = _select_reported_metrics(check, result)
                self._update_best(check.score, progress.epoch, weights_type, evaluated, metrics)
                for callback in self._get_callbacks():
                    callback.on_improvement()
            return True
        finally:
            self.cancel_validation()

    def _update_best(
        self,
        score: float,
        epoch: int,
        kind: str,
        source: nn.Module | Snapshot | None,
        metrics: Mapping[str, Any],
    ) -> None:
        model, is_training = self.adapter.model, getattr(source, "training", False)
        best = BestMetadata(score, self.check_count, epoch, kind, is_training, metrics=copy_metrics(metrics))
        if model is not None:
            self._track_frozen_parameters(model)
            self.store.external.copy_values(model, self._optimizers)
        arguments = best, source, self._observer.backup
        try:
            self.store.update(*arguments)
        except KeyboardInterrupt:  # The previous best may be partly overwritten, so complete the copy.
            self.store.update(*arguments)
            self.store.save()
            raise
        self.store.save(self.adapter.save_checkpoint)

    def _save_rollback_target(self, weights: nn.Module | Snapshot | None) -> None:
        """A rollback returns to the best check, which needs a copy if the store has better weights."""
        if self.features.has_rollback:
            self.store.rollback = (
                self.store.create_snapshot(weights) if isinstance(weights, nn.Module) else weights
            )
        for plateau in self.features.plateaus:
            plateau.save_optimizer_states()

    def _restore(self, model: nn.Module, keep_last: bool = False) -> None:
        self.schedule_free.eval()
        self.store.external.bind_loaded_values(model, self._optimizers)
        self.store.restore(model, keep_last)


def _select_reported_metrics(check: Check, result: Any) -> dict[str, Any]:
    """Return the metrics that the validation has returned, without those that were added for the rules."""
    return {name: value for name, value in check.metrics.items() if name in result}


def _estimate_max_checks(check_count: int, step: int | None, max_steps: float | None) -> int | None:
    """Return the number of checks in `max_steps`, at the average interval so far."""
    return (
        int(-(-check_count * max_steps // step)) if step and max_steps and 0 < max_steps < math.inf else None
    )
