"""The stopper as a Lightning callback."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, Unpack

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from ignite_es.errors import UsageError
from ignite_es.handlers.early_stopping import EarlyStopping
from ignite_es.integrations.host import AutoOptions, finish_runs, replace_attribute, resolve_stopper
from ignite_es.integrations.lightning_adapter import (
    LightningAdapter,
    get_package,
    has_full_sanity_check,
    is_validation_step,
    publish_best_checkpoints,
    run_sanity_check,
    run_validation,
    select_validation_metrics,
    unpublish_best_checkpoints,
)
from ignite_es.integrations.lightning_spawn import register_receiver, send_to_parent
from ignite_es.rules import Reason
from ignite_es.stopping.controller import Phase
from ignite_es.stopping.protocols import get_controller, get_failure_reason
from ignite_es.stopping.stopper import load_result
from ignite_es.weights.observer import ModelSample
from ignite_es.weights.state_dict import create_unsupported_error

_AVERAGING_CALLBACKS = ("StochasticWeightAveraging", "WeightAveraging")


class StoppingCallback(Callback):
    """Each validation during `fit` is a check, and the module ends with its best weights.

    Args:
        stopper: By default `EarlyStopping.auto(**options)`.
    """

    def __init__(self, stopper: EarlyStopping | None = None, **options: Unpack[AutoOptions]) -> None:
        self.stopper = resolve_stopper(stopper, options)
        self._adapter: LightningAdapter | None = None
        self._extra_state: Mapping[str, Any] = {}
        self._state_key: str | None = None
        self._is_fitting = True
        self._has_validated = False  # Whether `trainer.validate` has run since the last `fit`.
        self._original_id = register_receiver(self)

    @property
    def state_key(self) -> str:
        """Lightning requires unique keys before `setup` can number the callbacks."""
        return self._state_key or f"{type(self).__qualname__}@{id(self)}"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_fitting = stage == "fit" and not trainer.fast_dev_run  # type: ignore[attr-defined]
        self._has_validated |= stage == "validate"
        own_callbacks = _find_stopping_callbacks(trainer)
        if self is not own_callbacks[0]:
            return
        for number, callback in enumerate(own_callbacks, 1):
            callback._state_key = type(callback).__qualname__ + ("" if number == 1 else f"_{number}")
        if self._is_fitting:
            _require_supported_trainer(trainer)
            _TrainingRun(trainer, own_callbacks).install()

    def state_dict(self) -> dict[str, Any]:
        extra_state = self._adapter.get_extra_state() if self._adapter else self._extra_state
        return self.stopper.state_dict() | {"host": dict(extra_state)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._is_fitting:  # A checkpoint that is only tested must not replace the stopper's result.
            return
        self.stopper.load_state_dict(state_dict)
        self._extra_state = state_dict.get("host", {})
        if self._adapter and self._adapter.is_running:  # A tuner has restored its checkpoint during `fit`.
            self._adapter.controller.start_run()

    def receive_result(self, state: Any, *result: Any) -> None:
        """Take over the result of the copy that has trained in a spawned or forked process."""
        load_result(get_controller(self.stopper), state, *result)
        self._adapter, self._extra_state = None, state["host"]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_adapter": None, "_original_id": register_receiver(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        register_receiver(self)


class _TrainingRun:
    """Calls the adapters before all callbacks, after the user's, and after Lightning's checkpoints."""

    def __init__(self, trainer: Any, own_callbacks: list[StoppingCallback]) -> None:
        self._trainer, self._callbacks = trainer, own_callbacks
        self._adapters: list[LightningAdapter] = []
        self._restored_weights: ModelSample | None = None
        self._is_first_epoch = True
        self._patches = ExitStack()

    def install(self) -> None:
        first = _HookCallback(
            on_train_start=self._start_runs,
            on_train_epoch_start=self._call_all(LightningAdapter.on_epoch_start),
            on_train_batch_start=self._call_all(LightningAdapter.on_batch_start),
            on_validation_batch_end=self._call_all(lambda item: item.controller.on_validation_batch_end()),
            on_train_epoch_end=self._call_all(LightningAdapter.begin_epoch_end),
            on_train_end=self._complete_runs,
            on_exception=self._call_all(lambda item: item.controller.cancel_validation(), reverse=True),
        )
        monitor = _create_monitoring_callback(
            self._trainer,
            on_validation_end=self._call_all(LightningAdapter.on_validation_end),
            on_train_epoch_end=self._call_all(LightningAdapter.finish_epoch_end, reverse=True),
            on_train_end=self._restore_if_replaced,
        )
        last = _HookCallback(on_exception=self._fail_runs, on_fit_end=self._end_fit, teardown=self._uninstall)
        self._uninstall()
        others = [item for item in self._trainer.callbacks if item not in self._trainer.checkpoint_callbacks]
        self._trainer.callbacks = [first, *others, monitor, *self._trainer.checkpoint_callbacks, last]
        self._patches.enter_context(replace_attribute(self._trainer, "_run_stage", self._run_stage))

    def _run_stage(self) -> None:
        self._patches.close()
        self._trainer._run_stage()
        is_loaded = get_controller(self._callbacks[0].stopper).phase is Phase.LOADED
        if not self._adapters and is_loaded and self._trainer.ckpt_path:  # It had no epochs left to resume.
            self._start_runs()
            self._complete_runs()

    def _uninstall(self, *_: Any, **__: Any) -> None:
        self._patches.close()
        self._trainer.callbacks = [
            item for item in self._trainer.callbacks if not isinstance(item, _HookCallback)
        ]

    def _call_all(
        self, method: Callable[[LightningAdapter], None], reverse: bool = False
    ) -> Callable[..., None]:
        def hook(*_: Any, **__: Any) -> None:
            for adapter in reversed(self._adapters) if reverse else self._adapters:
                method(adapter)

        return hook

    def _start_runs(self, *_: Any) -> None:
        trainer = self._trainer
        unpublish_best_checkpoints(trainer)
        for callback in self._callbacks:
            previous, callback._adapter = callback._adapter, LightningAdapter(callback, trainer)
            self._adapters.append(callback._adapter)
            callback._adapter.start_run(previous, callback._extra_state)
        self._adapters[0].wrap_method(trainer.fit_loop, "advance", self._run_epoch)
        for adapter in self._adapters:
            adapter.verify_continued_run()
        has_validated = any(callback._has_validated for callback in self._callbacks)
        for callback in self._callbacks:
            callback._has_validated = False
        # The weights or the data may have changed since the host's own validation, so it is repeated.
        if (has_validated or has_full_sanity_check(trainer)) and not self._adapters[0].get_step():
            run_sanity_check(trainer)

    def _run_epoch(self, run_epoch: Callable[[], None]) -> None:
        """A resume skips or shortens the validation that follows a checkpoint's step, so run that now."""
        is_first, self._is_first_epoch = self._is_first_epoch, False
        is_due = is_first and any(adapter.is_training and adapter.is_check_due for adapter in self._adapters)
        fit_loop = self._trainer.fit_loop
        is_completed = fit_loop.epoch_loop.restarted_on_train_batch_end and self._trainer.is_last_batch
        if is_due and fit_loop.restarted_mid_epoch and is_validation_step(self._trainer, is_completed):
            self._set_epoch_completed(is_completed)
            run_validation(self._trainer)
            fit_loop.epoch_loop.val_loop._has_run = False  # The epoch loop must still process its restart.
            self._set_epoch_completed(False)
        run_epoch()

    def _set_epoch_completed(self, is_completed: bool) -> None:
        for adapter in self._adapters:
            adapter.is_epoch_completed = is_completed

    def _complete_runs(self, *_: Any) -> None:
        self._set_epoch_completed(True)
        for adapter in self._adapters:
            adapter.controller.run_final_validation()
        self._finish_runs(Reason.TERMINATED if self._trainer.should_stop else Reason.MAX_EPOCHS)

    def _fail_runs(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        self._uninstall()
        # The other ranks may not take part in saving, and the run's own error is the one to raise.
        self._finish_runs(get_failure_reason(error), can_save=False)
        if trainer.world_size == 1 and self._adapters and self._restored_weights:
            with suppress(Exception):
                publish_best_checkpoints(trainer, self._adapters[0])

    def _finish_runs(self, reason: Reason, can_save: bool = True) -> None:
        was_running = bool(self._adapters) and self._adapters[0].is_running
        finish_runs(self._adapters, reason, keep_last=True)
        if was_running and (first := self._adapters[0]).controller.best:
            self._restored_weights = ModelSample(self._trainer.lightning_module)
            # A validation metric that was not computed for the best weights must not describe others.
            unknown = dict.fromkeys(select_validation_metrics(self._trainer.callback_metrics), math.nan)
            values = unknown | first.best_metrics | first.get_best_score_metric()
            metrics = {name: torch.tensor(value) for name, value in values.items()}
            self._trainer.callback_metrics.update(metrics)
            if can_save:
                publish_best_checkpoints(self._trainer, first)

    def _restore_if_replaced(self, *_: Any) -> None:
        """EMA callbacks copy their last average into the module when training ends."""
        if self._restored_weights and self._restored_weights.has_changed():
            self._adapters[0].controller.restore_best(self._trainer.lightning_module, keep_last=True)

    def _end_fit(self, *_: Any) -> None:
        for callback in self._callbacks if self._adapters else ():
            controller = get_controller(callback.stopper)
            result = controller.end_reason, controller.report
            send_to_parent(self._trainer, callback, callback._original_id, callback.state_dict, result)


class _HookCallback(Callback):
    def __init__(self, **hooks: Callable[..., Any]) -> None:
        vars(self).update(hooks)


def _create_monitoring_callback(trainer: Any, **hooks: Callable[..., Any]) -> _HookCallback:
    """Only early-stopping and checkpoint callbacks get `on_train_epoch_end` after the module."""
    base = get_package(trainer).callbacks.EarlyStopping
    callback = type("StoppingMonitor", (_HookCallback, base), {})(state_dict=dict, **hooks)
    base.__init__(callback, monitor="")
    return callback


def _find_stopping_callbacks(trainer: Any) -> list[StoppingCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, StoppingCallback)]


def _require_supported_trainer(trainer: Any) -> None:
    strategies = get_package(trainer).strategies
    if isinstance(trainer.strategy, strategies.DeepSpeedStrategy):
        raise create_unsupported_error("DeepSpeed")
    if isinstance(trainer.strategy, strategies.FSDPStrategy):
        raise create_unsupported_error("FullyShardedDataParallel (FSDP1), which strategy='fsdp' uses,")
    classes = (base for callback in trainer.callbacks for base in type(callback).__mro__)
    if any(base.__name__ in _AVERAGING_CALLBACKS for base in classes):
        raise UsageError(
            "Lightning's weight averaging writes its last average into the module and its checkpoints, in "
            "place of the best weights. Use the stopper's average=True instead."
        )
