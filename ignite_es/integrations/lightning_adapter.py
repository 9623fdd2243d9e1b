"""Translates the validations and checkpoints of one Lightning `fit` into controller calls."""

import importlib
import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ignite_es.errors import UsageError
from ignite_es.integrations.host import LOST_STATE, TrainerAdapterBase, replace_attribute, suspend_checks
from ignite_es.rules.monitor import filter_scalars
from ignite_es.stopping.continuation import verify_best_score
from ignite_es.stopping.controller import Phase
from ignite_es.stopping.lr_schedule import get_lr_metric
from ignite_es.stopping.optimizers import to_optimizer_list
from ignite_es.stopping.protocols import TrainingProgress

#: For each callback with no `monitor`, the `best_model_path` that it had set itself.
_latest_paths: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class LightningAdapter(TrainerAdapterBase):
    def __init__(self, callback: Any, trainer: Any) -> None:
        super().__init__(callback.stopper, trainer, trainer.lightning_module)
        self._callback = weakref.ref(callback)
        self.is_running = False
        #: Whether `current_epoch` has already advanced past the epoch of the latest step.
        self.is_epoch_completed = False
        #: For each checkpoint that this run has saved, whether it holds the best weights.
        self.checkpoint_paths: dict[str, bool] = {}
        #: Whether the monitored metric is logged at the end of the training epoch, not during validation.
        self._is_check_deferred = self._has_deferred = False
        self._deferred_validation = ExitStack()
        self.patches.callback(self._deferred_validation.close)
        self._is_validating = False
        self._metrics_before_validation: dict[str, Any] = {}
        self._validation_metrics: dict[str, Any] = {}
        self._stale_metrics: dict[str, Any] = {}
        #: The validation datasets that the best score is known to hold for.
        self._datasets = _get_validation_datasets(trainer)

    @property
    def is_training(self) -> bool:  # type: ignore[override]
        """The tuners remove the callbacks while they train."""
        return self.is_running and self._callback() in self.trainer.callbacks

    def start_run(self, previous: "LightningAdapter | None", extra_state: Mapping[str, Any]) -> None:
        trainer, controller = self.trainer, self.controller
        is_continued = previous and (previous.trainer, previous.model) == (trainer, self.model)
        if previous and is_continued and self.get_step() and trainer.ckpt_path is None:
            extra_state = previous.get_extra_state()
            self._datasets, self._has_deferred = previous._datasets, previous._has_deferred
        else:
            if trainer.ckpt_path and self.get_step() and controller.phase is not Phase.LOADED:
                warnings.warn(f"{trainer.ckpt_path} has no stopper state, {LOST_STATE}", stacklevel=2)
            controller.reset(keep_loaded=self.get_step() > 0, keep_file=True)
        if not trainer.enable_validation and controller.monitor is None:
            raise UsageError(
                "The stopper needs validation: define validation_step and pass a validation loader. To stop "
                "on a metric that the training epoch logs, pass its name as monitor."
            )
        self._max_steps = trainer.estimated_stepping_batches
        self._update_can_stop(trainer.current_epoch)
        self.set_optimizers(trainer.optimizers)
        controller.attach(self)
        self.is_running = True
        self.patches.callback(setattr, self, "is_running", False)
        controller.start_run()
        self.load_extra_state(extra_state)
        self._wrap_schedulers()
        validation_loop = trainer.fit_loop.epoch_loop.val_loop
        self.wrap_method(validation_loop, "run", self._run_validation_loop)
        self.wrap_method(trainer, "save_checkpoint", self._save_checkpoint)

    def verify_continued_run(self) -> None:
        datasets = _get_validation_datasets(self.trainer)
        if datasets and not self._has_deferred and list(map(id, datasets)) != list(map(id, self._datasets)):
            with suspend_checks():
                verify_best_score(self.controller, partial(self._collect_validation, run_sanity_check))
        self._datasets, self._has_deferred = datasets, False

    @property
    def limit_unit(self) -> str:  # type: ignore[override]
        return "step" if 0 <= self.trainer.max_steps <= self.trainer.global_step else "epoch"

    def get_step(self) -> int:
        """`global_step` stays 0 with `optimizers(use_pl_optimizer=False)`, so batches are counted then."""
        if self.trainer.global_step or self.trainer.lightning_module.automatic_optimization:
            return self.trainer.global_step
        return self.trainer.fit_loop.epoch_loop.batch_progress.total.processed

    def get_progress(self) -> TrainingProgress:
        trainer, logged = self.trainer, filter_scalars(self._metrics_before_validation)
        metrics = {name: logged[name] for name in logged if name.startswith("train")}
        max_steps = self._max_steps * (max(1, len(self.optimizers)) if trainer.global_step else 1)
        epoch = trainer.current_epoch + (not self.is_epoch_completed)
        return TrainingProgress(epoch, self.get_step(), max_steps, metrics | get_lr_metric(self.optimizers))

    def can_stop(self) -> bool:
        return self._can_stop

    def request_stop(self) -> None:
        self.trainer.should_stop = True

    def validate(self) -> Mapping[str, Any] | None:
        if self._has_deferred or not self.trainer.enable_validation:
            return None
        return self._collect_validation(run_validation)

    def _collect_validation(self, run: Callable[[Any], None]) -> dict[str, Any]:
        self._metrics_before_validation = dict(self.trainer.callback_metrics)
        self._is_validating = True
        try:
            run(self.trainer)
        finally:
            self._is_validating = False
        return self._collect_metrics()

    def on_improvement(self) -> None:
        super().on_improvement()
        self.checkpoint_paths = dict.fromkeys(self.checkpoint_paths, False)

    def select_metrics(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """`on_step=True` with `on_epoch=True` logs a metric under three names."""
        monitors = self.controller.required_monitors
        return {
            name: value
            for name, value in metrics.items()
            if name in monitors
            or any(map(callable, monitors))
            or not any(
                name.replace(suffix, "") in metrics for suffix in ("_step", "_epoch") if suffix in name
            )
        }

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"checkpoints": dict(self.checkpoint_paths)}

    def load_extra_state(self, state: Mapping[str, Any]) -> bool:
        is_same_best, paths = super().load_extra_state(state), state.get("checkpoints", {})
        if self.controller.best:
            self.checkpoint_paths = {path: is_best and is_same_best for path, is_best in paths.items()}
        return is_same_best

    def on_epoch_start(self) -> None:
        self._stale_metrics = dict(self.trainer.callback_metrics)

    def on_batch_start(self) -> None:
        """Reduce the learning rate only now, so that the host's checkpoint has the validated state."""
        if to_optimizer_list(self.trainer.optimizers) != self.optimizers:
            self.set_optimizers(self.trainer.optimizers)
            self.controller.update_optimizers()
            self._wrap_schedulers()
        self.controller.apply_lr_reduction()

    def on_validation_end(self) -> None:
        if not self._is_validating:
            return
        self._validation_metrics = self._get_metrics_since(self._metrics_before_validation)
        if self.is_active and self.trainer.sanity_checking and self._validation_metrics:
            self.run_check(self._validation_metrics)
        elif self.is_active and self.is_check_due:
            self._is_check_deferred = not self._has_fresh_monitors()
            if not self._is_check_deferred:
                self._check(self.get_progress().epoch - (not self.trainer.is_last_batch))

    def begin_epoch_end(self) -> None:
        """The hooks that log a deferred metric may compute it, so they get the weights to validate."""
        is_deferred = self._is_check_deferred or not self.trainer.enable_validation
        self._is_check_deferred = is_deferred and self.is_check_due
        if self._is_check_deferred:
            self._has_deferred = True
            self._deferred_validation.enter_context(self.validation())
            self.controller.on_validation_batch_end()

    def finish_epoch_end(self) -> None:
        is_deferred, self._is_check_deferred = self._is_check_deferred, False
        with self._deferred_validation:
            if not is_deferred:
                self._record_late_metrics()
                return
            self._validation_metrics = self._get_metrics_since(self._stale_metrics)
            # A metric that is missing is an error, and one that is left from an earlier epoch is no check.
            if self._has_fresh_monitors() or self.controller.check_count == 0:
                self._check(self.trainer.current_epoch + 1)

    def _record_late_metrics(self) -> None:
        """Add the validation metrics that are logged only when the training epoch ends."""
        if self.best_step == self.get_step():
            fresh = self._get_metrics_since(self._stale_metrics)
            self.best_metrics = filter_scalars(select_validation_metrics(fresh)) | self.best_metrics

    def _check(self, completed_epochs: int) -> None:
        self._update_can_stop(completed_epochs)
        metrics = self._collect_metrics()
        self.run_check(metrics)
        self._stale_metrics = dict(self.trainer.callback_metrics)

    def _get_metrics_since(self, previous: Mapping[str, Any]) -> dict[str, Any]:
        """Return the metrics that were logged after `previous` was copied from `callback_metrics`."""
        logged = self.trainer.callback_metrics
        return {name: value for name, value in logged.items() if value is not previous.get(name)}

    def _has_fresh_monitors(self) -> bool:
        fresh, monitors = self._get_metrics_since(self._stale_metrics), self.controller.required_monitors
        is_fresh = all(monitor in fresh for monitor in monitors if isinstance(monitor, str))
        return is_fresh and bool(monitors or self._validation_metrics)

    def _collect_metrics(self) -> dict[str, Any]:
        """Return the metrics of this validation, and any others that are monitored."""
        logged, monitors = self.trainer.callback_metrics, self.controller.required_monitors
        needs_all = any(map(callable, monitors))
        return self._validation_metrics | {
            name: logged[name] for name in logged if needs_all or name in monitors
        }

    def _update_can_stop(self, completed_epochs: int) -> None:
        min_epochs, min_steps = self.trainer.min_epochs or 0, self.trainer.min_steps or 0
        self._can_stop = completed_epochs >= min_epochs and self.trainer.global_step >= min_steps

    def _wrap_schedulers(self) -> None:
        self.wrap_schedulers([config.scheduler for config in self.trainer.lr_scheduler_configs])

    def _run_validation_loop(self, run: Callable[[], Any]) -> Any:
        """Enclose the hooks of the module and of all callbacks, which may swap weights themselves."""
        if not self.is_active:
            return run()
        self._metrics_before_validation, self._is_validating = dict(self.trainer.callback_metrics), True
        try:
            with self.validation():
                return run()
        finally:
            self._is_validating = False

    def _save_checkpoint(self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        with self.use_checkpoint_weights():
            if self.is_training and isinstance(filepath, str):
                self.checkpoint_paths[filepath] = self.holds_best_weights()
            save(filepath, *args, **kwargs)


def select_validation_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if name.startswith(("val_", "val/"))}


def _get_validation_datasets(trainer: Any) -> list[Any]:
    combined_loader = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return [getattr(loader, "dataset", loader) for loader in getattr(combined_loader, "flattened", ())]


def get_package(trainer: Any) -> Any:
    """Return the trainer's package: `pytorch_lightning` has its own copy of every class."""
    is_standalone = any(base.__module__.startswith("pytorch_lightning.") for base in type(trainer).__mro__)
    return importlib.import_module("pytorch_lightning" if is_standalone else "lightning.pytorch")


def is_validation_step(trainer: Any, is_epoch_completed: bool) -> bool:
    progress, epoch_interval = trainer.fit_loop.epoch_loop.batch_progress, trainer.check_val_every_n_epoch
    epoch = trainer.current_epoch + (not is_epoch_completed)
    if not (trainer.enable_validation and trainer.val_check_batch) or epoch % (epoch_interval or 1):
        return False
    if trainer.val_check_batch == math.inf:
        return progress.is_last_batch
    return (progress.current if epoch_interval else progress.total).processed % trainer.val_check_batch == 0


def run_validation(trainer: Any) -> None:
    trainer.validating, trainer.fit_loop.epoch_loop.val_loop.restarting = True, False
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True


def has_full_sanity_check(trainer: Any) -> bool:
    return trainer.enable_validation and trainer.num_sanity_val_steps == math.inf


def run_sanity_check(trainer: Any) -> None:
    """Validate all batches as a sanity check, which loggers and checkpoint callbacks ignore."""
    isolate_rng = importlib.import_module(f"{get_package(trainer).__name__}.utilities.seed").isolate_rng
    with replace_attribute(trainer, "num_sanity_val_steps", math.inf), isolate_rng():
        trainer._run_sanity_check()


def publish_best_checkpoints(trainer: Any, adapter: LightningAdapter) -> None:
    """Call on every rank, while the module holds the best weights. No checkpoint is deleted."""
    best, paths = adapter.controller.best, adapter.checkpoint_paths
    assert best is not None
    for callback in trainer.checkpoint_callbacks:
        if (
            not isinstance(callback, get_package(trainer).callbacks.ModelCheckpoint)
            or not callback.save_top_k
        ):
            continue
        # Without `sync_dist`, the ranks have different metrics and file names.
        is_selected = trainer.is_global_zero and _should_publish(callback, adapter, best.score)
        selection = _select_path(callback, paths, best.epoch) if is_selected else None
        if (selection := trainer.strategy.broadcast(selection)) is None:
            continue
        path, is_saved = selection
        if callback.monitor is None:
            _latest_paths[callback] = callback.best_model_path
        callback.best_model_path = path
        callback.best_model_score = torch.tensor(best.score)
        paths[path] = True
        if not is_saved:
            previous_path = callback._last_checkpoint_saved
            callback._save_checkpoint(trainer, path)  # This also notifies the loggers.
            callback._last_checkpoint_saved = previous_path  # If it is empty, `on_train_end` saves last.ckpt.


def unpublish_best_checkpoints(trainer: Any) -> None:
    """With no `monitor`, a callback deletes the file at `best_model_path` when it saves the next one."""
    for callback in trainer.checkpoint_callbacks:
        if (path := _latest_paths.pop(callback, None)) is not None and trainer.ckpt_path is None:
            callback.best_model_path = path


def _should_publish(callback: Any, adapter: LightningAdapter, score: float) -> bool:
    if callback.monitor is None:
        return True
    controller, metrics = adapter.controller, adapter.best_metrics
    # The names may differ, as with a function or `val_loss_epoch`.
    value = metrics.get(controller.monitor, score) if isinstance(controller.monitor, str) else score
    if not _is_close(metrics.get(callback.monitor), value) or callback.mode != controller.mode:
        return False
    if callback.best_model_path in adapter.checkpoint_paths or callback.best_model_score is None:
        return True
    # An earlier run that shared the callback keeps its better result, as without the stopper.
    earlier_score = float(callback.best_model_score)
    return not (_is_close(earlier_score, score) or controller.beats_best(earlier_score))


def _select_path(callback: Any, paths: dict[str, bool], epoch: int) -> tuple[str, bool]:
    """Return a path for the best weights, and whether it has them already."""
    if paths.get(path := callback.best_model_path) and callback._fs.exists(path):
        return path, True
    versions = itertools.chain([None], itertools.count(1))
    stem = f"best-epoch={epoch - 1}" if epoch else "best-initial"
    names = (callback.format_checkpoint_name({}, stem, version) for version in versions)
    return next(name for name in names if not callback._fs.exists(name)), False


def _is_close(value: float | None, score: float) -> bool:
    return value is not None and math.isclose(value, score, rel_tol=1e-6)
