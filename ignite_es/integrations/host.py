"""What the adapters for Lightning and the Hugging Face Trainer have in common."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from os import PathLike
from typing import Any, TypedDict

from torch import nn

from ignite_es.errors import UsageError
from ignite_es.handlers.early_stopping import EarlyStopping
from ignite_es.rules import Reason, Rule
from ignite_es.rules.monitor import Mode, Monitor, filter_scalars, select_evaluator_monitor
from ignite_es.stopping.controller import StoppingController
from ignite_es.stopping.lr_schedule import wrap_scheduler_step
from ignite_es.stopping.optimizers import to_optimizer_list
from ignite_es.stopping.plateau import Plateau
from ignite_es.stopping.protocols import Callback, HostAdapter, get_controller

LOST_STATE = (
    "so the stopper starts without the earlier checks. Its best weights and best_score cover only the "
    "resumed part of the run, and an earlier checkpoint may be better."
)
#: Set during a validation that one stopper runs, which the other stoppers of the trainer must ignore.
_is_extra_validation = ContextVar("is_extra_validation", default=False)


class AutoOptions(TypedDict, total=False):
    """The arguments of `EarlyStopping.auto`, declared so that LightningCLI accepts them."""

    min_gain: float
    monitor: Monitor
    mode: Mode
    rule: Rule
    warmup: int
    min_checks: int
    on_nonfinite: str
    average: bool | float
    plateau: Plateau | bool
    path: str | PathLike[str]
    overwrite: bool
    in_memory: bool
    keep: str
    distributed: bool
    verbose: bool
    trace_func: Callable[[str], object]


def resolve_stopper(stopper: EarlyStopping | None, options: Mapping[str, Any]) -> EarlyStopping:
    options = {name: value for name, value in options.items() if value is not None}  # As parsers pass them.
    if stopper is None:
        return EarlyStopping.auto(**options)
    if options:
        raise UsageError(f"Pass {min(options)} to the stopper, not to a StoppingCallback that has a stopper.")
    get_controller(stopper)
    return stopper


class TrainerAdapterBase(HostAdapter, Callback):
    """An adapter for one run of a trainer that validates and saves checkpoints by itself."""

    def __init__(self, stopper: EarlyStopping, trainer: Any, model: nn.Module) -> None:
        stopper.detach()
        self.controller: StoppingController = get_controller(stopper)
        self.trainer, self.model = trainer, model
        #: The validation metrics of the best weights, and their step.
        self.best_metrics: dict[str, float] = {}
        self.best_step: int | None = None
        #: Changes to the host, which are undone when the run ends.
        self.patches = ExitStack()
        self._scheduler_patches = ExitStack()
        self.patches.callback(self._scheduler_patches.close)
        self._metrics: Mapping[str, Any] = {}
        self._validation_step: int | None = None

    def get_step(self) -> int:
        raise NotImplementedError

    def validate(self) -> Mapping[str, Any] | None:
        """Run the host's validation, with its loggers and callbacks, and return the metrics."""
        raise NotImplementedError

    @property
    def is_active(self) -> bool:
        """Whether the host's validations are this stopper's to handle."""
        return self.is_training and not _is_extra_validation.get()

    @property
    def is_check_due(self) -> bool:
        controller = self.controller
        return self.get_step() > 0 and not controller.is_step_validated and not controller.stop_reason

    def holds_best_weights(self) -> bool:
        return self.get_step() == self.best_step and self.controller.holds_best_weights()

    def select_metrics(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Return the metrics that are scores, without those that the host adds."""
        raise NotImplementedError

    def set_optimizers(self, optimizers: Sequence[Any]) -> None:
        self.optimizers = to_optimizer_list(optimizers)

    def wrap_schedulers(self, schedulers: Sequence[Any]) -> None:
        """Make a plateau's reductions multiply what the schedulers set."""
        self._scheduler_patches.close()
        for scheduler in schedulers if self.controller.features.plateaus else ():
            unwrapped = getattr(scheduler, "scheduler", scheduler)
            self._scheduler_patches.enter_context(
                wrap_scheduler_step(unwrapped, self.controller.use_unreduced_lr)
            )

    def wrap_method(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Until the run ends, have `owner.name(...)` call `wrapper(original, ...)`."""
        self.patches.enter_context(replace_attribute(owner, name, partial(wrapper, getattr(owner, name))))

    def validation(self) -> AbstractContextManager[None]:
        self._validation_step = self.get_step()
        return self.controller.validation()

    def run_check(self, metrics: Mapping[str, Any]) -> None:
        self._metrics = metrics
        metrics = self.select_metrics(metrics)
        self.controller.set_default_monitor(select_evaluator_monitor(metrics))
        if self.get_step():
            self.controller.run_check(metrics)
        else:
            self.controller.run_initial_check(metrics)

    def use_checkpoint_weights(self) -> AbstractContextManager[None]:
        """The host files a checkpoint under the step's score, so it must hold the validated weights."""
        is_validated = self.is_active and self.get_step() == self._validation_step
        return self.controller.use_evaluation_weights() if is_validated else nullcontext()

    def run_final_validation(self) -> Mapping[str, Any] | None:
        with suspend_checks():
            self._metrics = self.validate() or {}
        return self.select_metrics(self._metrics) or None

    def on_improvement(self) -> None:
        self.best_metrics, self.best_step = filter_scalars(self._metrics), self.get_step()

    def get_best_score_metric(self) -> dict[str, float]:
        """Return the best score under its name. Unlike `best_metrics`, it is the mean over the ranks."""
        best, monitor = self.controller.best, self.controller.monitor
        return {monitor: best.score} if best and isinstance(monitor, str) else {}

    def get_extra_state(self) -> dict[str, Any]:
        """Return what the host's checkpoints have beside the stopper's state, under the key `host`."""
        best = self.controller.best
        return {"score": best and best.score, "metrics": self.best_metrics, "step": self.best_step}

    def load_extra_state(self, state: Mapping[str, Any]) -> bool:
        """Call after `start_run`, which may find a later best at `path`. Return whether it did not."""
        best = self.controller.best
        if is_same_best := best is not None and state.get("score") == best.score:
            self.best_metrics, self.best_step = dict(state["metrics"]), state["step"]
        else:
            self.best_metrics = filter_scalars(best.metrics if best else {}) | self.get_best_score_metric()
        return is_same_best


@contextmanager
def suspend_checks() -> Iterator[None]:
    token = _is_extra_validation.set(True)
    try:
        yield
    finally:
        _is_extra_validation.reset(token)


def finish_runs(adapters: Sequence[TrainerAdapterBase], reason: Reason, keep_last: bool = False) -> None:
    """Restore the best weights, those of the first stopper last, and undo the changes to the host."""
    with ExitStack() as stack:
        for adapter in adapters:
            stack.callback(adapter.controller.finish_run, reason, keep_last=keep_last)
        for adapter in adapters:
            stack.callback(adapter.patches.close)


@contextmanager
def replace_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    attributes = vars(owner)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(previous)
