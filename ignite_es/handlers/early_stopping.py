"""`EarlyStopping`: the stopper, with its handlers for Ignite's engines."""

import warnings
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from types import FunctionType
from typing import Any, Self

from ignite.engine import Engine, Events
from torch import nn

from ignite_es.errors import UsageError, resolve_local_path
from ignite_es.handlers.engine_adapter import EngineAdapter
from ignite_es.handlers.engine_hooks import HandlerScope, get_handlers
from ignite_es.rules.monitor import Monitor, get_monitor_name
from ignite_es.stopping.optimizers import Optimizers, to_optimizer_list
from ignite_es.stopping.stopper import BaseEarlyStopping
from ignite_es.utils.atomic_io import require_writable
from ignite_es.utils.source_text import get_source
from ignite_es.weights.state_dict import validate_model


class EarlyStopping(BaseEarlyStopping):
    """Decides when to stop, and keeps the best weights. A check is one validation.

    Args:
        patience: Stop after this many consecutive checks without improvement, by default 5. A tie is no
            improvement. With `None`, the stopper only keeps the best weights.
        min_delta: The improvement that resets the count. It never decides which weights are kept.
        relative: Whether `min_delta` is a fraction of the score.
        monitor: A metric's name, or a function of the metrics. By default the validation loss.
        mode: `"min"` or `"max"`. Required unless the metric's name is well known.
        rule: A rule from `ignite_es.rules`, instead of `patience` and `min_delta`.
        warmup: The number of initial checks to ignore.
        min_checks: Lack of improvement cannot end the run before this check.
        on_nonfinite: Whether NaN or infinity is a `"stop"`, or a `"miss"` that counts as no improvement.
        average: Whether to validate and keep a moving average of the weights. A number is its horizon.
        plateau: `True` or a `Plateau`, to reduce the learning rate before stopping.
        path: Also save the best weights to this file, as a plain `state_dict`.
        overwrite: Whether another run's file may be replaced.
        in_memory: If false, the best weights are kept on disk only.
        keep: `"all"`, or `"trainable"` to exclude frozen parameters from every copy and file.
        distributed: In a process group, whether every rank has a stopper and they decide together.
        verbose: Whether to pass one line for each check to `trace_func`.

    Example:
        >>> stopper = EarlyStopping(patience=2)
        >>> [stopper(loss) for loss in (0.5, 0.3, 0.4, 0.6)], stopper.best_check
        ([False, False, False, True], 2)
    """

    _scope: HandlerScope | None = None

    def attach(
        self,
        trainer: Engine,
        evaluator: Engine,
        model: nn.Module | None,
        *,
        optimizer: Optimizers = None,
        checkpoint_dir: str | PathLike[str] | None = None,
        restore_best: bool = True,
        data: Any = None,
    ) -> Self:
        """Make each run of `evaluator` during training a check.

        The stopper leaves its previous loop, and replaces a stopper on `trainer` that it conflicts with.

        Args:
            model: The module whose best weights to keep, or `None` to only decide when to stop.
            optimizer: Required for a plateau. With it, averaging follows its steps and not the iterations.
            checkpoint_dir: Where Ignite's `ModelCheckpoint` saves the best weights, as `best.pt`.
            restore_best: Whether the model gets the best weights when the run ends, for any reason.
            data: Count only the runs on this loader.
        """
        controller, optimizers = self._controller, to_optimizer_list(optimizer)
        directory = resolve_local_path("checkpoint_dir", checkpoint_dir)
        destinations = {path for path in (directory, controller.store.files.path) if path}
        if not (isinstance(trainer, Engine) and isinstance(evaluator, Engine)) or trainer is evaluator:
            raise UsageError("attach takes two different Ignite engines: the trainer, then the evaluator.")
        if model is not None:
            validate_model(model)
        elif destinations:
            raise UsageError("There are no weights to save: pass a model, or no checkpoint_dir and no path.")
        if directory and controller.store.process_group.is_rank_zero:
            require_writable(directory)
        self.detach()
        adapter = EngineAdapter(
            controller, trainer, evaluator, model, optimizers, data=data, restore_best=restore_best
        )
        with HandlerScope() as scope:
            adapter.add_handlers(scope, directory)
            controller.attach(adapter, directory)
            registration = _Registration(
                self, adapter, controller.policy.requested_monitor or "loss", destinations
            )
            for other in get_handlers(trainer, Events.STARTED):
                if isinstance(other, _Registration):
                    registration.resolve_conflict(other)
            scope.on(trainer, Events.STARTED, registration)
            self._scope = scope.pop_all()
        return self

    def detach(self) -> None:
        if self._scope:
            self._scope.close()
        self._scope = None
        super().detach()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scope": None}


@dataclass(eq=False)
class _Registration:
    """A handler that does nothing, by which later stoppers find this one on the trainer.

    A notebook cell that is run again creates a new stopper, and the old one must not stay in control.
    """

    stopper: EarlyStopping
    adapter: EngineAdapter
    monitor: Monitor
    destinations: set[Path]

    def __call__(self) -> None:
        pass

    def resolve_conflict(self, other: "_Registration") -> None:
        """Detach an older stopper that this one supersedes, or keep it from restoring the same model."""
        new, old = self.adapter, other.adapter
        is_same_data = new.evaluator is old.evaluator and new.data is old.data
        is_same_score = is_same_data and _get_monitor_key(self.monitor) == _get_monitor_key(other.monitor)
        is_same_model = new.model is old.model
        if (is_same_model and (is_same_score or old.has_trained)) or self.destinations & other.destinations:
            other.stopper.detach()
        elif is_same_model and new.model is not None and new.restore_best and old.restore_best:
            old.restore_best = False
            warnings.warn(
                f"A stopper that monitors {get_monitor_name(other.monitor)!r} is still attached and can end "
                "the run, but the model gets the new stopper's best weights. Call detach() on the old one, "
                "or attach one of them with restore_best=False.",
                stacklevel=3,
            )


def _get_monitor_key(monitor: Any) -> Any:
    """Return a value that is equal for two functions from the same source text and captured values."""
    if not (isinstance(monitor, FunctionType) and (source := get_source(monitor))):
        return monitor
    return source.digest, repr(
        [monitor.__defaults__, *(cell.cell_contents for cell in monitor.__closure__ or ())]
    )
