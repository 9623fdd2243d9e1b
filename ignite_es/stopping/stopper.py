"""The stopper's public methods and properties, and its saved state."""

import warnings
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from torch import nn

from ignite_es.errors import UsageError, escape_controls, resolve_local_path, validate_int
from ignite_es.rules import Auto, Patience, Reason, Rule, StoppingPolicy
from ignite_es.rules.auto import AUTO_HORIZON
from ignite_es.rules.monitor import Mode, Monitor, get_monitor_name
from ignite_es.rules.redaction import format_rule
from ignite_es.stopping.averaging import create_averaging
from ignite_es.stopping.controller import Phase, StoppingController
from ignite_es.stopping.messages import VerboseLogger
from ignite_es.stopping.optimizers import Optimizers, to_optimizer_list
from ignite_es.stopping.plain_loop import PlainLoopAdapter
from ignite_es.stopping.plateau import Plateau, create_plateau
from ignite_es.stopping.protocols import FORMAT_VERSION, Report, Row, StopperState
from ignite_es.stopping.validation_inputs import FirstSampleRecord
from ignite_es.utils.distributed import DistributedContext
from ignite_es.weights.best import BestWeightsStore
from ignite_es.weights.state_dict import validate_model
from ignite_es.weights.tensors import gather_full_state

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_PATIENCE = 5


class BaseEarlyStopping:
    """The part of `ignite_es.EarlyStopping` that needs no Ignite. The arguments are described there."""

    def __init__(
        self,
        patience: int | Literal["default"] | None = "default",
        min_delta: float = 0.0,
        *,
        relative: bool = False,
        monitor: Monitor | None = None,
        mode: Mode | None = None,
        rule: Rule | None = None,
        warmup: int = 0,
        min_checks: int = 0,
        on_nonfinite: str = "stop",
        average: bool | float = False,
        plateau: Plateau | bool | None = False,
        path: str | PathLike[str] | None = None,
        overwrite: bool = False,
        in_memory: bool = True,
        keep: str = "all",
        distributed: bool = True,
        verbose: bool = False,
        trace_func: Callable[[str], object] = print,
    ) -> None:
        if rule is None:
            rule = Patience(DEFAULT_PATIENCE if patience == "default" else patience, min_delta, relative)
        elif patience != "default" or min_delta or relative:
            raise UsageError("Pass either rule, or patience and min_delta: Patience(n, min_delta) is a rule.")
        process_group = DistributedContext(is_enabled=distributed)
        self._controller = StoppingController(
            StoppingPolicy(rule, monitor, mode, warmup, min_checks, on_nonfinite),
            BestWeightsStore(resolve_local_path("path", path), overwrite, in_memory, process_group, keep),
            create_averaging(average),
            create_plateau(plateau),
            [VerboseLogger(trace_func, process_group)] if verbose else [],
        )

    @classmethod
    def auto(cls, min_gain: float = Auto.min_gain, **options: Any) -> Self:
        """The recommended policy: average the weights, and stop when more training is not worth its time.

        Args:
            min_gain: That of the rule `Auto`. A lower value trains longer for a better model.
            options: The stopper's other arguments, such as `monitor` and `path`. A `rule` is an additional
                condition for stopping.
        """
        if unsupported := options.keys() & {"patience", "min_delta", "relative"}:
            raise UsageError(f"auto needs no {min(unsupported)}. To train for longer, lower its min_gain.")
        rule, average = options.pop("rule", None), options.pop("average", True)
        rule = Auto(min_gain) if rule is None else Auto(min_gain) | rule
        return cls(rule=rule, average=AUTO_HORIZON if average is True else average, **options)

    @property
    def why(self) -> str | None:
        """`reason` as a sentence. After `restore_best`, also for a plain loop that ended by itself."""
        controller, adapter = self._controller, self._controller.adapter
        has_restored = isinstance(adapter, PlainLoopAdapter) and adapter.has_restored
        has_ended = self.reason or (has_restored and controller.phase is Phase.RUNNING)
        return controller.format_stop_message(self.reason) if has_ended else None

    @property
    def early_stop(self) -> bool:
        """Whether the stopper itself has requested the stop."""
        return self._controller.stop_reason is not None

    @property
    def reason(self) -> Reason | None:
        """Why the run ended, or `None` while it continues."""
        return self._controller.end_reason or self._controller.stop_reason

    @property
    def counter(self) -> int:
        """The number of consecutive checks without improvement."""
        return self._controller.policy.counter

    @property
    def report(self) -> Report | None:
        """The result of the latest check."""
        return self._controller.report

    @property
    def best_score(self) -> float | None:
        """The score of the best weights. Like the other `best_` values, it is `None` until there are any."""
        return best.score if (best := self._controller.best) else None

    @property
    def best_check(self) -> int | None:
        """The number of the best check, counted from 1."""
        return best.check if (best := self._controller.best) else None

    @property
    def best_epoch(self) -> int | None:
        """The epoch of the best check. In a plain loop without `epoch_length`, it equals `best_check`."""
        return best.epoch if (best := self._controller.best) else None

    @property
    def best_weights(self) -> str | None:
        """`"raw"` or `"averaged"`."""
        return best.kind if (best := self._controller.best) else None

    @property
    def best_path(self) -> Path | None:
        """The file with the best weights, once there is one."""
        return self._controller.store.saved_path

    @property
    def best_metrics(self) -> dict[str, Any] | None:
        """All validation metrics of the best weights. A score that has no name is under `"score"`."""
        if (best := self._controller.best) is None:
            return None
        return dict(best.metrics) or {get_monitor_name(self._controller.monitor or "score"): best.score}

    @property
    def history(self) -> list[Row]:
        """A dict for each check, with the keys of a row of history.csv."""
        return list(self._controller.history)

    def plot(self, path: str | PathLike[str] | None = None) -> "Figure":
        """Return the figure of the curves, and save it to `path` if that is set."""
        from ignite_es.utils.plotting import RunCurves, plot_run  # matplotlib is slow to import.

        history, summary = self.history, {}
        if history and self.why:
            names = ("best_check", "best_epoch", "best_score", "why")
            summary = {name: getattr(self, name) for name in names}
            summary |= {"reason": self.reason or "end of the loop", "stopped_epoch": history[-1]["epoch"]}
            summary |= {"val": self.best_metrics, "monitor": "score"}
        return plot_run(RunCurves("Run", history, summary), path)

    def __repr__(self) -> str:
        controller = self._controller
        parts = [format_rule(controller.policy.rule), f"checks={controller.check_count}"]
        if best := controller.best:
            name = get_monitor_name(controller.monitor or "score")
            parts += [f"best_epoch={best.epoch}", f"{name}={best.score:.5g}"]
        parts += [f"reason={self.reason}"] if self.reason else []
        return escape_controls(f"{type(self).__name__}({', '.join(parts)})")

    def watch(
        self,
        model: nn.Module,
        optimizer: Optimizers = None,
        *,
        epoch_length: int | None = None,
        max_epochs: int | None = None,
    ) -> Self:
        """Follow a plain loop: keep this model's best weights, and count the optimizer's steps.

        A new run starts after a stop, with another model, or if the model's weights were reinitialized.

        Args:
            epoch_length: The number of optimizer steps in an epoch. With it, `auto` can stop sooner.
            max_epochs: The planned number of epochs, to which `auto` adapts a short run.
        """
        if epoch_length is not None or max_epochs is not None:
            validate_int("epoch_length", epoch_length)
            validate_int("max_epochs", 1 if max_epochs is None else max_epochs)
            if optimizer is None:
                raise UsageError("epoch_length counts optimizer steps, so pass the optimizer too.")
        controller, previous = self._controller, self._controller.adapter
        model, optimizers = validate_model(model), to_optimizer_list(optimizer)
        discards_best = False
        if isinstance(previous, PlainLoopAdapter) and previous.is_watching(model):
            is_running, is_new_run = controller.phase is Phase.RUNNING, controller.phase is Phase.FINISHED
            if is_running and previous.is_model_reinitialized():
                is_new_run, discards_best = True, not previous.has_restored
            previous.is_new_stage = True
            if is_running and not is_new_run and optimizers:
                previous.optimizers, previous.has_restored = optimizers, False
                if epoch_length:
                    previous.epoch_length, previous.max_epochs = epoch_length, max_epochs
                controller.update_optimizers()
                return self
        else:
            is_new_run = True
        if is_new_run:
            if new_path := controller.store.rename_saved_file():
                message = f"watch starts a new run, and has moved the previous best weights to {new_path}."
                warnings.warn(f"{message} To replace them instead, pass overwrite=True.", stacklevel=2)
            elif discards_best:
                message = "The weights were reinitialized, so watch starts a new run."
                warnings.warn(f"{message} Call reset() before watch if you intend that.", stacklevel=2)
            controller.reset(keep_loaded=True)
        self.detach()
        adapter = PlainLoopAdapter(controller, model, optimizers, epoch_length, max_epochs)
        controller.attach(adapter)
        adapter.is_new_stage = controller.phase is Phase.RUNNING
        return self

    def __call__(self, score: Any, model: nn.Module | None = None) -> bool:
        """Count a check of a plain loop, and return whether to stop.

        Args:
            score: A number, a one-element tensor, a dict of metrics, or a function that returns one of
                these. The function is called while the model holds the weights to validate.
            model: The model whose weights to keep; by default the watched one.
        """
        controller, adapter = self._controller, self._controller.adapter
        if not isinstance(adapter, PlainLoopAdapter):
            if controller.features.configured_averaging or controller.features.configured_plateau:
                raise UsageError(
                    "With average or plateau, call stopper.watch(model, optimizer) before the loop."
                )
            self.detach()
            controller.attach(adapter := PlainLoopAdapter(controller))
        if model is None and adapter.model is None and controller.store.files.path:
            raise UsageError("This stopper saves weights to its path, so call it as stopper(score, model).")
        return adapter.run_check(score, model)

    def restore_best(self, model: nn.Module | None = None) -> bool:
        """Load the best weights into `model`, by default the watched one.

        If there are none, warn and return `False`.
        """
        adapter = self._controller.adapter
        model = validate_model(adapter.model if model is None else model)
        return (adapter if isinstance(adapter, PlainLoopAdapter) else self._controller).restore_best(model)

    def detach(self) -> None:
        """Remove the stopper, and what is attached to it, from its loop."""
        self._controller.detach()

    def reset(self) -> None:
        """Discard the run, to follow another."""
        self._controller.reset()

    def state_dict(self) -> dict[str, Any]:
        """Return the complete state, with the best weights, as values that load with `weights_only=True`."""
        return cast(dict[str, Any], gather_full_state(get_local_state(self._controller)))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a `state_dict`. Only limits, such as the patience, may differ from that stopper's."""
        load_state(self._controller, state)


def get_local_state(
    controller: StoppingController, is_borrowed: bool = False, omit_frozen: bool = False
) -> StopperState:
    """Return the state with this rank's shards. For the arguments, see `BestWeightsStore.state_dict`."""
    policy_state = controller.policy.state_dict()
    policy_state["seconds"] = (
        controller.timer.update() if controller.phase is Phase.RUNNING else controller.timer.seconds
    )
    state = StopperState(
        format_version=FORMAT_VERSION,
        decider=policy_state,
        best=controller.store.state_dict(is_borrowed, controller.adapter.model if omit_frozen else None),
        best_epoch=controller.best.epoch if controller.best else None,
        checked_iteration=controller.last_checked_step,
        features=controller.features.state_dict(),
        step_count=controller.step_count,
    )
    if not is_borrowed:  # `fit` has the history in a file, so that its checkpoint does not grow.
        state["history"] = [
            {str(name): value if type(value) is int else float(value) for name, value in row.items()}
            for row in controller.history
        ]
    if controller.first_sample.count > 0:
        state["first_sample"] = dict(vars(controller.first_sample))
    if controller.event_files:
        state["event_files"] = list(controller.event_files)
    return state


def load_state(controller: StoppingController, state: Any) -> None:
    if not isinstance(state, Mapping) or state.get("format_version") != FORMAT_VERSION:
        raise UsageError(f"This is not the state of an EarlyStopping, in format {FORMAT_VERSION}.")
    controller.policy.load_state_dict(state["decider"])
    controller.features.load_state_dict(feature_states := state.get("features", {}))
    controller.weights_type = (
        "averaged" if controller.features.averaging or "averaging" in feature_states else "raw"
    )
    best_state = dict(state["best"])
    if "label" not in best_state:  # Version 0.1 has the fields elsewhere.
        score, check = controller.policy.best_score, controller.policy.best_check
        label = {
            "score": score,
            "check": check,
            "epoch": state["best_epoch"],
            "kind": controller.weights_type,
        }
        best_state["label"] = label if check else None
    controller.store.load_state_dict(best_state)  # type: ignore[arg-type]
    controller.event_files = list(state.get("event_files", ()))
    controller.first_sample = FirstSampleRecord(**state.get("first_sample", {}))
    controller.history = list(map(dict, state.get("history", ())))
    controller.resume_from(state["decider"]["seconds"], state["checked_iteration"], state.get("step_count"))


def load_result(
    controller: StoppingController, state: StopperState, reason: Reason | None, report: Report | None
) -> None:
    """Take over a run that a copy of the controller has finished in another process."""
    load_state(controller, state)
    controller.store.adopt_saved_files()
    controller.phase, controller.end_reason, controller.report = Phase.FINISHED, reason, report
