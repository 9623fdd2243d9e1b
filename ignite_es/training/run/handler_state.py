"""What a resume restores of the user's `handlers`, and what it reports that it cannot."""

import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine, Events, State
from ignite.handlers import Checkpoint, EMAHandler
from torch import Tensor

from ignite_es.handlers.engine_hooks import HandlerScope, get_all_handlers
from ignite_es.training.context import TrainingContext
from ignite_es.training.run.checkpoint import TaskState
from ignite_es.training.trainer import Trainer
from ignite_es.training.variables import VariableState, find_user_hooks, list_task_members
from ignite_es.utils.references import VariableFinder, find_references
from ignite_es.weights.digests import compute_digest
from ignite_es.weights.state_dict import unwrap_model
from ignite_es.weights.tensors import copy_to_cpu, is_sharded

#: These have a `state_dict`, but only observe training.
_OBSERVER_TYPES = (Checkpoint, Engine)
_NUMBER_TYPES = (int, float, Tensor, type(None))
_STANDARD_ATTRIBUTES = frozenset(vars(State()))


class HandlerState:
    """Saves the objects with a `state_dict` that the handlers name, such as schedulers and EMA models.

    A resume repeats `STARTED`, and within an epoch `EPOCH_STARTED`, although the saved state has their
    handlers' effects. The handlers run again for the state that is their own, and the rest is undone.
    """

    def __init__(
        self, context: TrainingContext, trainer: Trainer, task_state: TaskState, variables: VariableState
    ) -> None:
        self._context, self._trainer = context, trainer
        self._task_state, self._task_variables = task_state, variables
        self._initial_group_counts = self._count_groups()
        self._epoch_start: dict[str, Any] | None = None
        self._saved: Mapping[str, Any] | None = None
        self._undo_states: list[tuple[Any, Any]] = []
        self._initial_handler_count: int | None = None
        self._is_repeated_epoch = False

    def attach(
        self, scope: HandlerScope, evaluator: Engine, attach_user_handlers: Callable[[], None]
    ) -> None:
        engine = self._trainer.engine
        self._engines = engine, evaluator
        scope.on(engine, Events.STARTED, self._begin_start_handlers)
        scope.on(engine, Events.EPOCH_STARTED, self._begin_epoch_handlers)
        own_handlers = self._list_handlers()
        attach_user_handlers()
        own_ids = set(map(id, own_handlers))
        self._track_handlers([handler for handler in self._list_handlers() if id(handler) not in own_ids])
        self._initial_structure = self._describe_structure()
        scope.on(engine, Events.STARTED, self._end_start_handlers)
        scope.on(engine, Events.EPOCH_STARTED, self._end_epoch_handlers)

    def state_dict(self) -> dict[str, Any] | None:
        """Return `None` if the handlers have left nothing to restore or to report."""
        is_in_epoch = self._epoch_start and self._epoch_start["epoch"] > self._iterator.completed_epochs
        earlier_paths = self._saved["unsaved"] if self._saved else ()
        attributes = self._get_custom_attributes()
        numbers = {name: value for name, value in attributes.items() if isinstance(value, _NUMBER_TYPES)}
        unsaved_paths = {f"trainer.state.{name}" for name in attributes.keys() - numbers.keys()}
        state: dict[str, Any] = {
            "objects": self._objects.state_dict(),
            "attributes": copy_to_cpu(numbers),
            "unsaved": sorted({*unsaved_paths, *self._other_variables.find_changed_paths(), *earlier_paths}),
            "structure": self._describe_structure(),
            "epoch_start": self._epoch_start if is_in_epoch else None,
        }
        has_state = is_in_epoch or numbers or state["unsaved"] or any(state["objects"].values())
        return state if has_state or state["structure"] != self._initial_structure else None

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """`state` is also `None` if the run was saved without handlers, or by an older version."""
        self._saved = state or {"attributes": {}, "unsaved": [], "structure": {}, "epoch_start": None}
        self._epoch_start = self._saved["epoch_start"]
        if state:
            self._objects.load_state_dict(state["objects"])

    @property
    def _iterator(self) -> Any:
        return self._trainer.epoch_iterator

    def _list_handlers(self) -> list[Any]:
        return [handler for engine in self._engines for handler in get_all_handlers(engine)]

    def _get_custom_attributes(self) -> dict[str, Any]:
        attributes = vars(self._trainer.engine.state)
        return {name: attributes[name] for name in attributes.keys() - _STANDARD_ATTRIBUTES}

    def _count_groups(self) -> list[int]:
        return [len(optimizer.param_groups) for optimizer in self._context.task.optimizers]

    def _track_handlers(self, handlers: list[Any]) -> None:
        context = self._context
        members = [*list_task_members(context.task), *context.train.get_stateful_objects().values()]
        members += [context.task, context.task.loss, context.stopper]
        member_ids = set(map(id, members))
        values = [value for handler in handlers for value in find_references(handler)]
        self._ema_handlers = [value for value in values if isinstance(value, EMAHandler)]
        values += [handler.ema_model for handler in self._ema_handlers]
        stateful = {
            id(value): value
            for value in values
            if hasattr(type(value), "load_state_dict") and id(value) not in member_ids
        }.values()
        saved_objects = [value for value in stateful if not isinstance(value, _OBSERVER_TYPES)]
        # An optimizer's state is saved only if it is a variable, so each object is the item of a list.
        roots = {path: [item] for path, item in _name_objects("the handlers' ", saved_objects).items()}
        self._objects = VariableState(VariableFinder(roots, members), context.device)
        self._excluded = [*members, *stateful]
        excluded_ids = set(map(id, self._excluded))
        others = _name_objects("the handler ", [item for item in handlers if id(item) not in excluded_ids])
        self._other_variables = VariableState(VariableFinder(others, self._excluded), context.device)

    def _describe_structure(self) -> dict[str, Any]:
        """Describe what a handler can add during training, and no checkpoint can hold."""
        task, handler_count = self._context.task, len(self._list_handlers())
        modules = (module for module in task.model.modules() if unwrap_model(module) is module)
        return {
            "the layers that a handler has replaced": compute_digest(
                [*(type(m).__name__ for m in modules), *self._task_state.find_new_layers()]
            ),
            "the hooks that were added": len(find_user_hooks(task.model, *task.optimizers)),
            "the handlers that were attached": handler_count - (self._initial_handler_count or handler_count),
        }

    def _begin_start_handlers(self) -> None:
        if self._saved:
            # An older run saved no objects, so its handlers may load them.
            self._prepare_undo(
                [self._objects] if "objects" in self._saved else [], self._initial_group_counts
            )

    def _end_start_handlers(self) -> None:
        if self._saved:
            self._undo_repeated_handlers()
            self._iterator.restore_progress()
            for ema in self._ema_handlers if self._iterator.steps else ():
                if ema.handle_buffers == "copy":  # Each update makes the two models share their buffers.
                    for ema_buffer, buffer in zip(ema.ema_model.buffers(), ema.model.buffers(), strict=True):
                        ema_buffer.data = buffer.data if ema_buffer.equal(buffer) else ema_buffer.data

    def _begin_epoch_handlers(self) -> None:
        epoch = self._trainer.engine.state.epoch
        is_first_epoch = self._initial_handler_count is None
        if is_first_epoch:
            self._initial_handler_count = len(self._list_handlers())
        if self._epoch_start and self._epoch_start["epoch"] == epoch:
            variables = [self._task_variables, self._objects, self._iterator.variables]
            self._prepare_undo(variables, self._epoch_start["group_counts"])
            self._is_repeated_epoch = True
            return
        self._epoch_start, self._is_repeated_epoch = (
            {"epoch": epoch, "group_counts": self._count_groups()},
            False,
        )
        if is_first_epoch:
            self._warn_about_lost_state()

    def _end_epoch_handlers(self) -> None:
        if self._is_repeated_epoch:
            self._undo_repeated_handlers()
            self._warn_about_lost_state()

    def _prepare_undo(self, variables: list[VariableState], group_counts: list[int]) -> None:
        task = self._context.task
        if not any(map(is_sharded, task.model.parameters())):
            objects: list[Any] = [self._task_state, *variables]
            self._undo_states = [(item, copy_to_cpu(item.state_dict())) for item in objects]
            for optimizer, count in zip(task.optimizers, group_counts, strict=True):
                del optimizer.param_groups[count:]  # A handler may add them again.

    def _undo_repeated_handlers(self) -> None:
        while self._undo_states:
            stateful, state = self._undo_states.pop()
            if isinstance(stateful, VariableState):  # Its state has only the values that had changed.
                stateful.reset()
            stateful.load_state_dict(state)
        assert self._saved is not None
        vars(self._trainer.engine.state).update(self._saved["attributes"])

    def _warn_about_lost_state(self) -> None:
        if not self._saved:
            return
        structure = self._describe_structure()
        changes = [name for name, value in self._saved["structure"].items() if structure[name] != value]
        if names := [*changes, *self._saved["unsaved"]]:
            warnings.warn(
                "The resumed run may differ from an uninterrupted one, because this state of its handlers is "
                f"not restored: {', '.join(names[:10])}. Derive it from trainer.state, or keep it in an "
                "object with a state_dict.",
                stacklevel=2,
            )


def _name_objects(prefix: str, objects: list[Any]) -> dict[str, Any]:
    """Name the objects by their function or class, so that adding another does not change their paths."""
    counts, named = Counter[str](), {}
    for item in objects:
        name = item.__name__ if inspect.isroutine(item) else type(item).__name__
        counts[name] += 1
        named[prefix + (name if counts[name] == 1 else f"{name} {counts[name]}")] = item
    return named
