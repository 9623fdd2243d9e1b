"""Saving and loading of `last.pt`, the full resumable state of a run."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from ignite.engine import Engine, Events
from torch import nn
from torch.optim import Optimizer

from ignite_es.errors import ResumeMismatchError
from ignite_es.stopping.controller import StoppingController
from ignite_es.stopping.stopper import get_local_state, load_state
from ignite_es.training.data.batches import move_to_device
from ignite_es.training.devices import load_optimizer_state
from ignite_es.training.evaluation.schedule import ValidationSchedule
from ignite_es.training.run.directory import RunDirectory
from ignite_es.training.run.formats import FORMAT_VERSION, migrate_rank_state
from ignite_es.training.run.scheduler_state import SchedulerState
from ignite_es.training.signals import Interrupted, SignalHandler
from ignite_es.training.steps import CustomTrainStep
from ignite_es.training.task import Task
from ignite_es.training.trainer import Trainer
from ignite_es.utils import distributed
from ignite_es.utils.async_writer import LARGE_STATE_BYTES
from ignite_es.weights.frozen_filter import FrozenParameterFilter
from ignite_es.weights.module_state import get_training_modes, set_training_modes
from ignite_es.weights.state_dict import create_name_unwrapper, load_model_state, unwrap_model
from ignite_es.weights.tensors import copy_to_cpu, count_bytes, is_sharded

#: The events at which a step and all of its handlers have completed.
CHECKPOINT_EVENTS = Events.EPOCH_STARTED | Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED


class TaskState:
    def __init__(self, task: Task, frozen_filter: FrozenParameterFilter) -> None:
        self._task, self._frozen_filter = task, frozen_filter
        self._scheduler_states = list(map(SchedulerState, task.schedulers))
        self._initial_modules = set(task.model.modules())

    def find_new_layers(self) -> list[str]:
        """Return the paths of the modules that training has added or replaced, which no checkpoint holds."""
        return [path for path, item in self._task.model.named_modules() if item not in self._initial_modules]

    def state_dict(self) -> dict[str, Any]:
        task = self._task
        parameter_indices = {parameter: index for index, parameter in enumerate(task.model.parameters())}
        return {
            "model": self._frozen_filter.get_state(task.model),
            # A handler may have unfrozen layers, added them to an optimizer, or toggled eval mode.
            "parameter_names": list(self._get_named_parameters()),  # Pruning changes their order.
            "new_layers": self.find_new_layers(),
            "trainable": [parameter.requires_grad for parameter in parameter_indices],
            "groups": [
                [[parameter_indices[p] for p in group["params"]] for group in optimizer.param_groups]
                for optimizer in task.optimizers
            ],
            "modes": [module.training for module in self._list_unwrapped_modules()],
            "optimizers": [optimizer.state_dict() for optimizer in task.optimizers],
            "unlisted_states": [_get_unlisted_state(o, parameter_indices) for o in task.optimizers],
            "schedulers": [state.state_dict() for state in self._scheduler_states],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        task, named_parameters = self._task, self._get_named_parameters()
        if names := named_parameters.keys() ^ state.get("parameter_names", named_parameters):
            raise ResumeMismatchError(
                f"Cannot resume: training has added or removed the parameter {min(names)}, as pruning does. "
                "Make that change before fit, or between two calls of fit."
            )
        load_model_state(task.model, state["model"], training=True, partial=self._frozen_filter.is_partial)
        set_training_modes(dict(zip(self._list_unwrapped_modules(), state["modes"] or (), strict=False)))
        parameters = [named_parameters[name] for name in state.get("parameter_names", named_parameters)]
        for parameter, is_trainable in zip(parameters, state["trainable"], strict=True):
            parameter.requires_grad_(is_trainable)
        for optimizer, groups, saved in zip(
            task.optimizers, state["groups"], state["optimizers"], strict=True
        ):
            load_optimizer_state(
                optimizer, saved, [[parameters[index] for index in group] for group in groups]
            )
        for optimizer, entries in zip(task.optimizers, state.get("unlisted_states", ()), strict=False):
            for index, entry in entries.items():
                optimizer.state[parameters[index]] = move_to_device(entry, parameters[index].device)
        for scheduler_state, saved in zip(self._scheduler_states, state["schedulers"], strict=True):
            scheduler_state.load_state_dict(saved)
        for scheduler in task.schedulers:
            # Otherwise resuming at the end of an epoch triggers torch's warning about the step order.
            vars(scheduler.optimizer)["_opt_called"] = True

    def _get_named_parameters(self) -> dict[str, nn.Parameter]:
        unwrap_name = create_name_unwrapper(self._task.model)
        return {unwrap_name(name): parameter for name, parameter in self._task.model.named_parameters()}

    def _list_unwrapped_modules(self) -> list[Any]:
        return [module for module in get_training_modes(self._task.model) if unwrap_model(module) is module]


def _get_unlisted_state(optimizer: Optimizer, indices: Mapping[Any, int]) -> dict[int, Any]:
    """Return a wrapper's own state, if its `state_dict` is that of the wrapped optimizer."""
    is_overridden = type(optimizer).state_dict is not Optimizer.state_dict
    inner_states = [value.state for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    if not (is_overridden and inner_states) or any(optimizer.state is state for state in inner_states):
        return {}
    return {indices[key]: entry for key, entry in optimizer.state.items() if key in indices}


class LastCheckpoint:
    """Saves after each check, on a signal, and when training ends.

    The last save precedes the final check and the evaluation of the raw weights. A resumed run repeats
    those when it ends, and so equals an uninterrupted run. The state includes the best weights, so it does
    not depend on another checkpoint.
    """

    def __init__(
        self,
        run_directory: RunDirectory,
        trainer: Trainer,
        validation: ValidationSchedule,
        controller: StoppingController,
        model: nn.Module,
        replicated_objects: dict[str, Any],
        per_rank_objects: dict[str, Any],
    ) -> None:
        self._run_directory = run_directory
        self._trainer = trainer
        self._validation = validation
        self._controller = controller
        #: Objects with a `state_dict` that is the same on all ranks.
        self._replicated_objects, replicated_objects["validation"] = replicated_objects, validation
        self._per_rank_objects: dict[str, Any] = {
            "epochs": trainer.epoch_iterator,
            "meter": trainer.meter,
            **per_rank_objects,
        }
        if isinstance(trainer.step, CustomTrainStep):
            self._per_rank_objects["gradients"] = trainer.step
        self._saved_check_step = 0
        self._saved_progress: tuple[int, int] | None = None
        self._is_closed = False
        self._model = model
        self._is_sharded = any(map(is_sharded, model.parameters()))
        self._is_large = (
            count_bytes(controller.store.frozen_filter.get_state(model).values()) > LARGE_STATE_BYTES
        )

    def load(self, state: dict[str, Any]) -> None:
        if "shards" in state:
            from ignite_es.training.run.shards import load_shards  # Imported lazily because it is slow.

            state = load_shards(state, self._model, self._run_directory)
        callback_states = {
            name: value for name, value in state["shared"].items() if name in ("averaging", "plateau")
        }
        load_state(
            self._controller, state["stopper"] | {"features": callback_states, "history": state["history"]}
        )
        for name, stateful in self._replicated_objects.items():
            if name in state["shared"]:  # An older run may have validated in the foreground.
                stateful.load_state_dict(state["shared"][name])
        rank_state = migrate_rank_state(state["ranks"][distributed.get_rank()])
        for name, stateful in self._per_rank_objects.items():
            stateful.load_state_dict(rank_state[name])
        self._saved_check_step = self._validation.step
        # With handlers, `HandlerState` warns once they have run again.
        if "handlers" not in self._per_rank_objects and (paths := state["shared"]["task"].get("new_layers")):
            warnings.warn(
                "The resumed run may differ from an uninterrupted one, because training has replaced or "
                f"added these layers, which are not restored: {', '.join(paths[:10])}.",
                stacklevel=2,
            )

    def _save(self) -> None:
        iterator, store = self._trainer.epoch_iterator, self._controller.store
        if self._is_closed or self._saved_progress == (iterator.steps, iterator.completed_epochs):
            return
        self._saved_check_step = self._validation.step
        self._saved_progress = (iterator.steps, iterator.completed_epochs)
        rank_states = distributed.all_gather_object(
            {"handlers": None} | {name: item.state_dict() for name, item in self._per_rank_objects.items()}
        )
        if distributed.run_on_rank_zero(lambda: self._run_directory.is_overwrite_pending):
            return
        if self._is_sharded:
            self._save_sharded(self._collect_state(rank_states, clone=False))
        elif distributed.get_rank() == 0:
            if self._is_large and store.files.writer.has_pending_write(
                self._run_directory.last_checkpoint_path
            ):
                store.files.writer.flush()
            job = partial(
                self._run_directory.save_last,
                self._collect_state(rank_states, clone=store.files.writer.is_deferred),
            )
            store.files.writer.submit(self._run_directory.last_checkpoint_path, store.retain_buffer(job))

    def _collect_state(self, rank_states: list[Any], clone: bool) -> dict[str, Any]:
        stopper_state = get_local_state(self._controller, is_borrowed=True)
        replicated_state = {
            name: stateful.state_dict() for name, stateful in self._replicated_objects.items()
        }
        return {
            "format_version": FORMAT_VERSION,
            "shared": copy_to_cpu(replicated_state, clone) | stopper_state.pop("features"),
            "stopper": stopper_state,
            "ranks": rank_states,
        }

    def _save_sharded(self, state: dict[str, Any]) -> None:
        from ignite_es.training.run.shards import save_shards

        def save_unsharded_state() -> None:
            self._controller.store.files.writer.flush()
            self._run_directory.save_last(unsharded_state)
            self._run_directory.remove_shards(retained_name=unsharded_state["shards"])

        unsharded_state = save_shards(state, self._model, self._run_directory)
        distributed.run_on_rank_zero(save_unsharded_state)

    def _save_after_check(self) -> None:
        if self._validation.step != self._saved_check_step:
            self._saved_progress = None
            self._save()

    def save_unless_write_pending(self) -> None:
        """Save after a check. A large state is deferred while a write is pending, to hold only one copy."""
        is_due, writer = self._validation.step != self._saved_check_step, self._controller.store.files.writer
        if (
            is_due
            and self._is_large
            and distributed.run_on_rank_zero(
                partial(writer.has_pending_write, self._run_directory.last_checkpoint_path)
            )
        ):
            self._saved_progress = None
        else:
            self._save_after_check()

    def close(self) -> None:
        self._save()
        self._is_closed = True
        if self._is_large:  # Otherwise a best from the final check would evict it from the write queue.
            distributed.run_on_rank_zero(self._controller.store.files.writer.flush)

    @contextmanager
    def save_on_failure(self, signals: SignalHandler, evaluator: Engine) -> Iterator[None]:
        try:
            yield
        except Interrupted:
            self._save()
            raise
        except BaseException as error:
            # Saving needs all ranks to take part, and would delay a forced exit.
            if distributed.get_world_size() > 1 or signals.is_forced:
                raise
            engine = self._trainer.engine
            was_loading = Events.GET_BATCH_STARTED in (engine.last_event_name, evaluator.last_event_name)
            if signals.received_signal and was_loading:
                self._save()  # The signal also killed the DataLoader workers.
                raise Interrupted from error
            # An error in a user's handler after a check does not undo the check.
            if self._validation.step == engine.state.iteration:
                self._save_after_check()
            raise
