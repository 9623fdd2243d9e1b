"""The events that a stopper fires on its trainer, and the `ModelCheckpoint` that handles one of them."""

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ignite.engine import Engine, EventEnum
from ignite.handlers import DiskSaver, ModelCheckpoint

from ignite_es.handlers.engine_hooks import HandlerScope, fire_event, sync_ignite
from ignite_es.utils import distributed
from ignite_es.weights.best import CheckpointFunction
from ignite_es.weights.state_dict import Weights


class StoppingEvents(EventEnum):
    """The first four fire in this order, while the model holds the validated weights."""

    IMPROVED = "stopping_improved"  #: A new best.
    STALLED = "stopping_stalled"  #: No improvement by more than `min_delta`.
    CHECKED = "stopping_checked"  #: Any check, including those of the warm-up.
    STOPPED = "stopping_stopped"  #: The stopper ends the run.
    REWOUND = "stopping_rewound"  #: `Plateau` has restored the best weights.
    FINISHING = "stopping_finishing"  #: Training has ended without an error; the model has its last weights.


def register_events(trainer: Engine, events: type[EventEnum] = StoppingEvents) -> None:
    if not trainer.has_registered_events(next(iter(events))):
        # Ignite's filters, loggers and step transforms need a state attribute for each event.
        trainer.register_events(*events, event_to_attr=dict.fromkeys(events, "epoch"))


class _CheckpointEvents(EventEnum):
    SAVE_BEST = "stopping_save_best"  # Precedes `IMPROVED`, whose handlers may read the file.


class _AtomicDiskSaver(DiskSaver):
    """Ignite's `DiskSaver` deletes the old file before it writes the new one, and does not call fsync."""

    def __init__(self, directory: Path) -> None:
        self.dirname = directory
        #: Set while the event fires. It replaces the file atomically, and selects its name.
        self.write: Callable[[Mapping[str, Any]], None] | None = None

    def __call__(self, checkpoint: Mapping[str, Any], filename: str, metadata: Any = None) -> None:
        assert self.write is not None
        self.write(checkpoint)

    def remove(self, filename: str) -> None:
        """Do nothing: the new file has replaced the old one, and an earlier run's file is kept."""


def attach_model_checkpoint(trainer: Engine, directory: Path, scope: HandlerScope) -> CheckpointFunction:
    """Add a `ModelCheckpoint` as the handler of a trainer event, and return a function that fires that."""
    if distributed.get_world_size() == 1:
        sync_ignite()
    saver, counter = _AtomicDiskSaver(directory), itertools.count()
    checkpoint = ModelCheckpoint(
        directory,
        filename_pattern="{name}.{ext}",
        score_function=lambda _: next(counter),  # The controller has already compared the scores.
        require_empty=False,
    )
    checkpoint.save_handler = saver
    to_save: dict[str, Any] = {}
    register_events(trainer, _CheckpointEvents)
    # The filter ignores the events of other stoppers.
    event = _CheckpointEvents.SAVE_BEST(event_filter=lambda *_: saver.write is not None)
    scope.on(trainer, event, checkpoint, to_save)

    def save_checkpoint(weights: Weights, write: Callable[[Mapping[str, Any]], None]) -> None:
        to_save["best"], saver.write = SimpleNamespace(state_dict=lambda: weights), write
        try:
            fire_event(trainer, _CheckpointEvents.SAVE_BEST)
        finally:
            to_save.clear()  # A reference here would keep a second copy alive at the next improvement.
            saver.write = None

    return save_checkpoint
