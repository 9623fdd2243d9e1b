"""The adapter for a loop that calls the stopper itself."""

import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from numbers import Number
from pathlib import PurePath
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from ignite_es.errors import UsageError
from ignite_es.stopping.continuation import verify_best_score
from ignite_es.stopping.controller import Phase, StoppingController
from ignite_es.stopping.messages import ALREADY_STOPPED
from ignite_es.stopping.protocols import HostAdapter, TrainingProgress
from ignite_es.utils.distributed import get_world_size
from ignite_es.utils.references import find_bindings
from ignite_es.weights.module_state import EvaluationSettings
from ignite_es.weights.observer import ModelSample, is_reinitialized
from ignite_es.weights.state_dict import unwrap_model, validate_model


class _Validation(NamedTuple):
    """A validation function, what it referred to, and the settings that it ran with."""

    function: Callable[[], Any]
    bindings: dict[str, Any]
    settings: EvaluationSettings


class PlainLoopAdapter(HostAdapter):
    """Without `epoch_length` an epoch is a check, and so is a step if there is no optimizer.

    Args:
        model: The model that was passed to `watch`, if any.
    """

    def __init__(
        self,
        controller: StoppingController,
        model: nn.Module | None = None,
        optimizers: Sequence[Optimizer] = (),
        epoch_length: int | None = None,
        max_epochs: int | None = None,
    ) -> None:
        self.epoch_length, self.max_epochs = epoch_length, max_epochs
        self._controller, self.optimizers = controller, optimizers
        self.model = self.watched_model = model
        #: Whether the best weights have been restored since the last check.
        self.has_restored = False
        #: Whether `watch` or `restore_best` has ended a stage of the run since the last check.
        self.is_new_stage = False
        self._checked_model: Callable[[], nn.Module | None] | None = None
        self._last_validation: _Validation | None = None
        self._first_sample = None if model is None else ModelSample(model)
        self._last_sample: ModelSample | None = None
        self._sample_step = 0

    def get_progress(self, is_checking: bool = False) -> TrainingProgress:
        check = self._controller.check_count + is_checking
        if not self.optimizers:
            return TrainingProgress(check, check)
        step, epoch_length = self._controller.step_count, self.epoch_length or 0
        epoch = -(-step // epoch_length) if epoch_length else check
        return TrainingProgress(epoch, step, epoch_length * (self.max_epochs or 0) or None)

    def get_step_and_epoch(self, progress: TrainingProgress) -> tuple[float | None, float | None]:
        if not (self.optimizers and progress.step):
            return None, None
        return progress.step, self.epoch_length and progress.step / self.epoch_length

    def run_check(self, score: Any, model: nn.Module | None) -> bool:
        controller, is_function = self._controller, callable(score)
        model = self.watched_model if model is None else model
        previous_validation = self._last_validation
        if model is not None:
            self._verify_model(model, is_function)
        self.model, self.validation_function = model, score if is_function else None
        try:
            if controller.phase in (Phase.NEW, Phase.LOADED):
                controller.start_run(discard_idle_time=False)
            if controller.stop_reason:
                warnings.warn(ALREADY_STOPPED, stacklevel=3)
                return True
            controller.start_run()
            if self.is_new_stage and is_function and not _is_same_function(previous_validation, score):
                verify_best_score(controller, score)
            self.is_new_stage = False
            controller.begin_validation(observe_weights=is_function or bool(self.optimizers))
            try:
                result = self._call_function(score) if is_function else score
                reason = controller.run_check(result, progress=self.get_progress(is_checking=True)).reason
                controller.end_validation()
            finally:
                controller.cancel_validation()
            controller.apply_lr_reduction()
            if reason:
                controller.run_final_validation()
                controller.finish_run(reason, restore_best=False)
        finally:
            self.model, self.validation_function = self.watched_model, None
        if model is not None:
            self._record_weights()
        return reason is not None

    def restore_best(self, model: nn.Module) -> bool:
        try:
            # After an error the other ranks may not take part, and after Ctrl-C the user should not wait.
            if self.optimizers and sys.exception() is None:
                self._controller.run_final_validation()
        finally:
            has_best = self._controller.restore_best(model)
        if not self.has_restored:
            self._controller.report_loop_end()
        self.has_restored = self.is_new_stage = True
        self._record_weights()
        return has_best

    def run_final_validation(self) -> Any:
        if self._last_validation is None:
            return None
        validate, bindings, settings = self._last_validation
        # A loop over seeds or folds may have assigned the function's variables for the next run.
        if not _are_same_bindings(bindings, find_bindings(validate)):
            message = "The final weights are not validated: the function now refers to another model or data."
            warnings.warn(message, stacklevel=2)
            return None
        try:
            with settings.apply():
                return validate()
        except Exception as error:
            if get_world_size() > 1:  # The other ranks would wait for this one.
                raise
            # The user did not ask for this call, and may have closed what the function needs.
            warnings.warn(f"The final weights are not validated: {error!r}", stacklevel=2)
            return None

    def is_watching(self, model: nn.Module) -> bool:
        return self.watched_model is not None and unwrap_model(self.watched_model) is unwrap_model(model)

    def is_model_reinitialized(self) -> bool:
        if self._first_sample is None or self._last_sample is None:
            return False
        has_stepped = self._sample_step != self._controller.step_count
        has_trained = has_stepped if self.optimizers else not self.has_restored
        is_changed = is_reinitialized(self._first_sample, self._last_sample, has_trained)
        # The ranks sample different shards, and must agree.
        return self._controller.reduce_any(is_changed) and not self._controller.holds_best_weights()

    def _record_weights(self) -> None:
        if self.watched_model is not None:
            self._last_sample = ModelSample(self.watched_model)
            self._sample_step = self._controller.step_count

    def _call_function(self, validate: Callable[[], Any]) -> Any:
        if not self.optimizers or self.model is not self.watched_model or self.model is None:
            return validate()
        settings, result = EvaluationSettings(self.model), validate()
        self._last_validation = _Validation(validate, find_bindings(validate), settings)
        return result

    def _verify_model(self, model: nn.Module, is_function: bool) -> None:
        controller = self._controller
        if self._checked_model is None or not isinstance(model, nn.Module):
            validate_model(model)
        elif self._checked_model() is not unwrap_model(model):
            if controller.check_count and (self.has_restored or controller.phase is Phase.FINISHED):
                raise UsageError(
                    "This stopper has finished with one model, and now gets another. "
                    "Call watch(model) or reset() before the next run; "
                    "reset() lets that run replace the file at path."
                )
            validate_model(model)
        if controller.features.averaging and not is_function:
            raise UsageError(
                "The model holds the average only while the stopper validates. "
                "Pass the function, as in stopper(validate), and not its result."
            )
        if (controller.features.averaging or controller.features.plateaus) and not self.is_watching(model):
            raise UsageError("The stopper watches another model. Call watch with this one.")
        self._checked_model, self.has_restored = weakref.ref(unwrap_model(model)), False
        self._last_validation = None


def _is_same_function(previous: _Validation | None, function: Callable[[], Any]) -> bool:
    """A lambda in a loop is a new object each time, so its code and variables are compared."""
    if previous is None:
        return False
    old_code, new_code = (getattr(item, "__code__", item) for item in (previous.function, function))
    return old_code == new_code and _are_same_bindings(previous.bindings, find_bindings(function))


def _are_same_bindings(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Objects must be identical, and strings and numbers equal."""

    def get_key(value: Any) -> Any:
        return value if isinstance(value, str | PurePath | Number) else id(value)

    return all(path in new and get_key(value) == get_key(new[path]) for path, value in old.items())
