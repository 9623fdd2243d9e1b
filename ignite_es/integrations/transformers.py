"""The stopper as a callback of the Hugging Face Trainer."""

import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sized
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Unpack

from transformers import IntervalStrategy, Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint, rotate_checkpoints

from ignite_es.errors import UsageError
from ignite_es.handlers.early_stopping import EarlyStopping
from ignite_es.integrations.host import (
    LOST_STATE,
    AutoOptions,
    TrainerAdapterBase,
    finish_runs,
    replace_attribute,
    resolve_stopper,
)
from ignite_es.rules import Reason
from ignite_es.rules.monitor import TRAIN_LOSS
from ignite_es.stopping.lr_schedule import get_lr_metric
from ignite_es.stopping.protocols import TrainingProgress, get_failure_reason
from ignite_es.stopping.stopper import get_local_state, load_state
from ignite_es.utils import atomic_io, distributed
from ignite_es.weights.state_dict import create_unsupported_error
from ignite_es.weights.tensors import gather_full_state

_EVALUATION_COUNT = 24
_TIMING_SUFFIXES = ("epoch", "_runtime", "_per_second", "_preparation_time")


class StoppingCallback(TrainerCallback):
    """Each evaluation during `train` is a check, and the model ends with its best weights.

    If `eval_strategy` is not set, it selects the interval of the evaluations.

    Args:
        stopper: By default `EarlyStopping.auto(**options)`.
    """

    def __init__(self, stopper: EarlyStopping | None = None, **options: Unpack[AutoOptions]) -> None:
        self.stopper = resolve_stopper(stopper, options)
        self._adapter: TrainerAdapter | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        arguments = _find_train_arguments()
        trainer = arguments["self"]
        callbacks = [
            item for item in trainer.callback_handler.callbacks if isinstance(item, StoppingCallback)
        ]
        if self is not callbacks[0]:  # The first callback starts the runs of all.
            return
        if trainer.eval_dataset is None and args.eval_strategy == "no":
            raise UsageError("The stopper needs evaluations. Pass the Trainer an eval_dataset.")
        if trainer.is_deepspeed_enabled:
            raise create_unsupported_error("DeepSpeed")
        finish_runs([item._adapter for item in callbacks if item._adapter], Reason.ERROR)  # A failed start's.
        adapters = []
        for number, callback in enumerate(callbacks, 1):
            filename = "ignite_es.pt" if number == 1 else f"ignite_es_{number}.pt"
            callback._adapter = TrainerAdapter(callback.stopper, trainer, filename, arguments)
            adapters.append(callback._adapter)
        _TrainingRun(trainer, adapters).start()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._adapter and self._adapter.is_training:
            self._adapter.controller.apply_lr_reduction()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._adapter:
            self._adapter.controller.on_validation_batch_end()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_adapter": None}


class TrainerAdapter(TrainerAdapterBase):
    """No callback event precedes an evaluation or a save, so this wraps those methods of the Trainer."""

    def __init__(
        self, stopper: EarlyStopping, trainer: Any, filename: str, arguments: Mapping[str, Any]
    ) -> None:
        super().__init__(stopper, trainer, trainer.model)
        self._filename, self._resume_path = filename, arguments["resume_from_checkpoint"]
        self.trial, self._ignore_keys = arguments["trial"], arguments["ignore_keys_for_eval"]
        self.limit_unit = "step" if trainer.args.max_steps > 0 else "epoch"
        self.is_training = self._is_evaluating = self._has_begun = False
        #: Whether it resumes from a checkpoint that has no stopper state.
        self.has_lost_state = False
        #: The checkpoint that holds the best weights, if one does.
        self.best_checkpoint: str | None = None

    def start_run(self) -> None:
        trainer, controller = self.trainer, self.controller
        extra_state = self._load_state()
        if metric := get_best_metric_name(trainer.args):
            controller.set_default_monitor(metric, "max" if trainer.args.greater_is_better else "min")
        if isinstance(trainer.eval_dataset, dict) and controller.monitor in (None, "eval_loss"):
            choices = ", ".join(f"eval_{name}_loss" for name in trainer.eval_dataset)
            raise UsageError(
                f"There are several validation sets. Pass the stopper a monitor, such as {choices}."
            )
        self.set_optimizers([trainer.optimizer])
        controller.attach(self)
        self.is_training = True
        self.patches.callback(setattr, self, "is_training", False)
        controller.start_run()
        if self.load_extra_state(extra_state):
            score = extra_state["score"]
            self.best_checkpoint = distributed.run_on_rank_zero(lambda: self._find_best_checkpoint(score))
        self.wrap_schedulers([trainer.lr_scheduler])
        self.wrap_method(trainer, "evaluate", self._evaluate)
        self.wrap_method(trainer, "save_model", self._save_model)
        self.wrap_method(trainer, "_save_checkpoint", self._save_checkpoint)

    def get_step(self) -> int:
        return self.trainer.state.global_step

    def get_progress(self) -> TrainingProgress:
        state = self.trainer.state
        losses = ({TRAIN_LOSS: float(row["loss"])} for row in reversed(state.log_history) if "loss" in row)
        metrics = next(losses, {}) | get_lr_metric(self.optimizers)
        return TrainingProgress(math.ceil(state.epoch or 0), state.global_step, state.max_steps, metrics)

    def request_stop(self) -> None:
        self.trainer.control.should_training_stop = True

    def validate(self) -> Mapping[str, Any]:
        return self.trainer.evaluate(ignore_keys=self._ignore_keys)

    def select_metrics(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in metrics.items() if not name.endswith(_TIMING_SUFFIXES)}

    def on_improvement(self) -> None:
        super().on_improvement()
        self.best_checkpoint = None

    def begin_training(self) -> None:
        """A checkpoint at an epoch's last step precedes that epoch's evaluation, which a resume skips."""
        trainer, epoch = self.trainer, self.trainer.state.epoch or 0
        is_resumed, self._has_begun = bool(self._resume_path) and not self._has_begun, True
        is_due = trainer.args.eval_strategy == "epoch" and epoch % 1 == 0 and epoch >= trainer.args.eval_delay
        if is_resumed and is_due and self.is_check_due:
            trainer._load_rng_state(self._resume_path)  # The evaluation draws from it, before the next epoch.
            self.wrap_method(trainer, "_load_rng_state", lambda *_: None)
            trainer._evaluate(self.trial, self._ignore_keys)

    def _load_state(self) -> Mapping[str, Any]:
        """Load the checkpoint's state or start a new run, and return the adapter's own state."""
        path = self._resume_path and Path(self._resume_path, self._filename)
        if path and distributed.run_on_rank_zero(path.exists):
            state = distributed.run_on_rank_zero(lambda: atomic_io.load_checkpoint(path))
            load_state(self.controller, state)
            return state.get("host", {})
        if path:
            warnings.warn(f"{path} does not exist, {LOST_STATE}", stacklevel=2)
            self.has_lost_state = True
        is_retry = self.trainer.args.auto_find_batch_size and self.controller.end_reason is Reason.ERROR
        self.controller.reset(keep_file=not is_retry)
        return {}

    def select_best_checkpoint_path(self) -> str:
        """An earlier run in the same directory may have had other best weights at the same step."""
        directory, best = self.trainer._get_output_dir(self.trial), self.controller.best
        step = self.get_step() if self.best_step is None else self.best_step
        versions = itertools.chain([""], (f"-v{number}" for number in itertools.count(1)))
        # The prefix excludes it from `push_to_hub`, and includes it in a later rotation.
        paths = (Path(directory, f"checkpoint-{step}{version}-best") for version in versions)
        return str(next(p for p in paths if not p.exists() or (best and self._has_best_score(p, best.score))))

    def _find_best_checkpoint(self, score: float) -> str | None:
        resume_path, name = Path(self._resume_path), f"checkpoint-{self.best_step}"
        paths = (resume_path, resume_path.with_name(name), *resume_path.parent.glob(f"{name}-*best"))
        return next((str(path) for path in paths if self._has_best_score(path, score)), None)

    def _has_best_score(self, directory: Path, score: float) -> bool:
        """Another run may have overwritten the directory, so its own record is read."""
        with suppress(OSError, UsageError):
            record = atomic_io.load_checkpoint(directory / self._filename, mmap=True).get("host", {})
            return bool(record.get("holds_best")) and record["score"] == score
        return False

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.is_active or self._is_evaluating:
            return evaluate(*args, **kwargs)
        dataset = args[0] if args else kwargs.get("eval_dataset")
        is_other_data = dataset is not None and dataset is not self.trainer.eval_dataset
        if is_other_data or kwargs.get("metric_key_prefix", "eval") != "eval":
            with self.controller.use_evaluation_weights():
                return evaluate(*args, **kwargs)
        with replace_attribute(self, "_is_evaluating", True), self.validation():
            metrics = evaluate(*args, **kwargs)
            # On a resume, `eval_on_start` is no check.
            if self.is_check_due if self._has_begun else not self.get_step():
                self.run_check(metrics)
        return metrics

    def _save_model(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self.use_checkpoint_weights():
            save(*args, **kwargs)

    def _save_checkpoint(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        directory = Path(self.trainer._get_output_dir(self.trial), f"checkpoint-{self.get_step()}")
        with self.use_checkpoint_weights():
            holds_best = self.holds_best_weights()
            if holds_best or self.best_checkpoint == str(directory):
                self.best_checkpoint = str(directory) if holds_best else None
            self.save_state(directory, holds_best)
            save(*args, **kwargs)

    def save_state(self, directory: Path, holds_best: bool) -> None:
        if not self.trainer.args.save_only_model:
            state: Any = gather_full_state(get_local_state(self.controller, omit_frozen=True))
            state["host"] = self.get_extra_state() | {"holds_best": holds_best}
            distributed.run_on_rank_zero(lambda: directory.mkdir(parents=True, exist_ok=True))
            distributed.run_on_rank_zero(lambda: atomic_io.save_checkpoint(state, directory / self._filename))


class _TrainingRun:
    """Ends the runs of a Trainer's stoppers on every path, and makes the first one's best the Trainer's."""

    def __init__(self, trainer: Any, adapters: list[TrainerAdapter]) -> None:
        self._trainer, self._adapters, self._first = trainer, adapters, adapters[0]
        self._call_depth = 0

    def start(self) -> None:
        trainer, first = self._trainer, self._first
        if trainer.args.eval_strategy == "no":
            interval = _choose_eval_steps(trainer)
            first.patches.enter_context(
                replace_attribute(trainer.args, "eval_strategy", IntervalStrategy.STEPS)
            )
            first.patches.enter_context(replace_attribute(trainer.args, "eval_steps", interval))
            trainer.state.eval_steps = interval
        # These are innermost, and so run after each adapter has prepared a checkpoint.
        first.wrap_method(trainer, "_save_checkpoint", self._save_checkpoint)
        first.wrap_method(trainer, "_determine_best_metric", self._determine_best_metric)
        first.wrap_method(trainer, "_run_epoch", self._run_epoch)
        first.wrap_method(trainer, "_evaluate", self._call_guarded)
        first.wrap_method(trainer, "_finalize_training", self._finalize_training)
        first.wrap_method(trainer.callback_handler, "call_event", self._call_event)
        for adapter in self._adapters:
            self._call_guarded(adapter.start_run)

    def _call_guarded(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The Trainer does not report errors to callbacks. Only the outermost call sees an unhandled one."""
        self._call_depth += 1
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            if self._call_depth == 1 and (self._first.is_training or function == self._first.start_run):
                finish_runs(self._adapters, get_failure_reason(error))
                self._publish_best()
            raise
        finally:
            self._call_depth -= 1

    def _call_event(self, call_event: Callable[..., Any], event: str, *args: Any, **kwargs: Any) -> Any:
        if event == "on_train_end":  # A hyperparameter search has pruned the trial.
            finish_runs(self._adapters, Reason.TERMINATED)
            self._publish_best()
        with ExitStack() as stack:
            for adapter in self._adapters if event == "on_save" else ():  # Callbacks add files there.
                stack.enter_context(adapter.use_checkpoint_weights())
            return self._call_guarded(call_event, event, *args, **kwargs)

    def _run_epoch(self, run_epoch: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        for adapter in self._adapters:
            self._call_guarded(adapter.begin_training)
        # The Trainer takes a step before it reads `should_training_stop`.
        if any(adapter.controller.stop_reason for adapter in self._adapters):
            self._first.request_stop()
        else:
            self._call_guarded(run_epoch, *args, **kwargs)

    def _determine_best_metric(self, _: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        self._publish_best()
        return self._first.best_step == self._first.get_step() and not self._has_better_inherited_best()

    def _save_checkpoint(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._publish_best()
        save(*args, **kwargs)

    def _has_better_inherited_best(self) -> bool:
        """Return whether the Trainer's best, from a checkpoint that had no stopper state, still stands."""
        first, state = self._first, self._trainer.state
        is_same_metric = get_best_metric_name(self._trainer.args) in (None, first.controller.monitor)
        is_inherited = first.has_lost_state and is_same_metric and state.best_model_checkpoint is not None
        return (
            is_inherited and state.best_metric is not None and first.controller.beats_best(state.best_metric)
        )

    def _publish_best(self) -> None:
        first, trainer = self._first, self._trainer
        if (best := first.controller.best) is None or self._has_better_inherited_best():
            return
        trainer.state.best_metric = first.best_metrics.get(
            get_best_metric_name(trainer.args) or "", best.score
        )
        trainer.state.best_model_checkpoint = first.best_checkpoint
        # During training, the Trainer names the checkpoint of this step in `output_dir` as the best.
        directory = Path(trainer._get_output_dir(first.trial)).resolve()
        expected_path = directory / f"checkpoint-{first.best_step}"
        is_in_output = (
            first.best_checkpoint is not None and Path(first.best_checkpoint).resolve() == expected_path
        )
        trainer.state.best_global_step = first.best_step if is_in_output or not first.is_training else None

    def _finalize_training(self, finalize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, first = self._trainer, self._first
        for adapter in self._adapters:
            self._call_guarded(adapter.begin_training)
            self._call_guarded(adapter.controller.run_final_validation)
        is_complete = trainer.state.global_step >= trainer.state.max_steps
        keep_last = self._needs_best_checkpoint() and not trainer.args.save_only_model
        finish_runs(self._adapters, Reason.MAX_EPOCHS if is_complete else Reason.TERMINATED, keep_last)
        self._publish_best()
        if trainer.hp_search_backend and first.trial is not None and first.best_metrics:
            trainer.objective = trainer.compute_objective(dict(first.best_metrics))

        def call_event(
            event: str, *args: Any, call: Any = trainer.callback_handler.call_event, **kwargs: Any
        ) -> Any:
            if event == "on_train_end":
                trainer.state.best_model_checkpoint = best_checkpoint
                if self._needs_best_checkpoint():
                    self._save_best_checkpoint()
            return call(event, *args, **kwargs)

        best_checkpoint, is_inherited = trainer.state.best_model_checkpoint, self._has_better_inherited_best()
        if not trainer.args.metric_for_best_model or str(best_checkpoint).endswith("-best"):
            # With a best and `save_total_limit=1`, the Trainer would delete the checkpoint to resume from.
            trainer.state.best_model_checkpoint = None
        with ExitStack() as stack:
            stack.enter_context(replace_attribute(trainer.callback_handler, "call_event", call_event))
            if not is_inherited:
                stack.enter_context(replace_attribute(trainer, "_load_best_model", lambda: None))
            return finalize(*args, **kwargs)

    def _needs_best_checkpoint(self) -> bool:
        is_saved = self._first.best_checkpoint is not None or self._has_better_inherited_best()
        return bool(self._first.controller.best) and not is_saved and self._trainer.args.save_strategy != "no"

    def _save_best_checkpoint(self) -> None:
        """Save the best weights with the last state, under a name that `train(True)` does not select."""
        trainer, first = self._trainer, self._first
        directory = trainer._get_output_dir(first.trial)
        if trainer.args.should_save:  # A superseded best no longer counts as an exception to the limit.
            latest = get_last_checkpoint(directory) if Path(directory).is_dir() else None
            rotate_checkpoints(directory, trainer.args.save_total_limit, latest, use_mtime=True)
        first.best_checkpoint = path = distributed.run_on_rank_zero(first.select_best_checkpoint_path)
        self._publish_best()
        trainer.save_model(path, _internal_call=True)
        for adapter in self._adapters:
            adapter.save_state(Path(path), holds_best=adapter is first)
        if not trainer.args.save_only_model:
            trainer._save_optimizer_and_scheduler(path)
            trainer._save_scaler(path)
            trainer._save_rng_state(path)
        if trainer.args.should_save:
            trainer.state.save_to_json(Path(path, "trainer_state.json"))
        trainer.accelerator.wait_for_everyone()


def _choose_eval_steps(trainer: Any) -> int:
    """Return the steps of an epoch or of a 24th of the run, or more to keep validation under a fifth."""
    max_steps = trainer.state.max_steps
    if eval_steps := trainer.args.eval_steps:
        return math.ceil(eval_steps * max_steps if eval_steps < 1 else eval_steps)
    datasets = (
        trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
    )
    if not all(isinstance(dataset, Sized) for dataset in datasets):
        raise UsageError("The size of eval_dataset is unknown. Set eval_strategy to 'epoch' or 'steps'.")
    samples_per_step = trainer.get_total_train_batch_size(trainer.args)
    # A forward pass costs a third of a training step, or half of one whose weights are mostly frozen.
    min_interval = 2 * sum(map(len, datasets)) / samples_per_step
    epoch_count = trainer.state.num_train_epochs if isinstance(trainer.train_dataset, Sized) else 0
    affordable_count = max(1, int(max_steps / min_interval) - 1)  # One is for the final validation.
    if 2 * affordable_count <= epoch_count:
        warnings.warn(
            f"eval_dataset is so large that the evaluations are limited to {affordable_count} in "
            f"{epoch_count} epochs, which may miss the best weights. Reduce it, or set eval_strategy.",
            stacklevel=2,
        )
    epoch_length = math.ceil(max_steps / max(1, epoch_count))
    return max(math.ceil(max_steps / affordable_count), min(max_steps // _EVALUATION_COUNT, epoch_length))


def get_best_metric_name(args: Any) -> str | None:
    name = args.metric_for_best_model
    return name and "eval_" + name.removeprefix("eval_")


def _find_train_arguments() -> dict[str, Any]:
    """Return the variables of the running `Trainer.train`. Callbacks are not given the Trainer."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not inspect.unwrap(Trainer.train).__code__:
        frame = frame.f_back
    if frame is None:
        raise UsageError("StoppingCallback works only inside transformers.Trainer.train.")
    return dict(frame.f_locals)
