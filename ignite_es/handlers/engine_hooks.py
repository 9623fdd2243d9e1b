"""What Ignite's `Engine` lacks: handlers that are removed together, run first, or enclose other code.

This is the only module that uses `Engine`'s private names: its handler table, and the methods behind `run`.
Wrapping `run` itself would miss `super().run()`, and references that were taken earlier.
"""

import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import ignite.distributed as idist
from ignite.engine import Engine, Events

Context = Callable[[], AbstractContextManager[Any]]
Handler = Callable[..., Any]
_RUN_METHODS = ("_internal_run", "_internal_run_legacy")


class HandlerScope(ExitStack):
    """Adds handlers to engines. `close()` removes all of them."""

    def on(self, engine: Engine, event: Any, handler: Handler, *args: Any, first: bool = False) -> None:
        """Add a handler after the existing ones, or before them with `first`."""
        self.callback(engine.add_event_handler(event, handler, *args).remove)
        if first:
            *others, added = engine._event_handlers[event]
            engine._event_handlers[event] = [added, *others]

    def on_handled_error(self, engine: Engine, handler: Callable[[BaseException], None]) -> None:
        """Observe the errors that the user's handlers get. Without those, ours would suppress the error."""
        if engine._event_handlers.get(Events.EXCEPTION_RAISED):
            self.on(engine, Events.EXCEPTION_RAISED, lambda _, error: handler(error), first=True)

    def wrap_handlers(self, engine: Engine, predicate: Callable[[Any], bool], context: Context) -> None:
        """Run the handlers that match `predicate` inside `context()`, unless that yields `False`."""
        for event, entries in engine._event_handlers.items():
            for index, (handler, args, kwargs) in enumerate(entries):
                if predicate(unwrap_handler(handler)):
                    entries[index] = (_WrappedHandler(context, handler), args, kwargs)
                    self.callback(_remove_wrappers, engine, event, context)

    def around_run(self, engine: Engine, context: Context) -> None:
        """Run the engine inside `context()`, the latest outermost. No event covers every way a run ends."""
        if _RUN_METHODS[0] not in vars(engine):
            shared: list[Context] = []
            for name in _RUN_METHODS:
                setattr(engine, name, partial(_run_in_contexts, shared, getattr(engine, name)))
        contexts = vars(engine)[_RUN_METHODS[0]].args[0]
        contexts.insert(0, context)

        @self.callback
        def remove_context() -> None:
            contexts.remove(context)
            for name in () if contexts else _RUN_METHODS:
                delattr(engine, name)


def reset_failed_run(engine: Engine) -> None:
    """Discard the failed run's generator, with which the next `run` would return immediately."""
    engine._internal_run_generator = None


def get_process_function(engine: Engine) -> Any:
    return engine._process_function


def move_handler_last(engine: Engine, event: Any, handler: Handler) -> None:
    engine._event_handlers[event].sort(key=lambda entry: entry[0] == handler)


def get_handlers(engine: Engine, event: Any) -> list[Any]:
    return [unwrap_handler(handler) for handler, *_ in engine._event_handlers.get(event, ())]


def get_all_handlers(engine: Engine) -> list[Any]:
    return [handler for event in engine._event_handlers for handler in get_handlers(engine, event)]


def unwrap_handler(handler: Any) -> Any:
    """Return the handler as the user passed it, without the wrapper of a filter or of `wrap_handlers`."""
    return handler._parent() if hasattr(handler, "_parent") else handler


def fire_event(engine: Engine, event: Any) -> None:
    """Fire without changing `last_event_name`, from which loggers that have yet to run take their step."""
    if engine._event_handlers.get(event):
        last_event = engine.last_event_name
        try:
            engine.fire_event(event)
        finally:
            engine.last_event_name = last_event


def create_quiet_engine(process: Callable[[Engine, Any], Any]) -> Engine:
    """Return an engine that raises errors without logging them first."""
    engine = Engine(process)
    engine.logger = logging.Logger(__name__, logging.CRITICAL)
    return engine


def release_engine(engine: Engine) -> None:
    """Drop the engine's references to the model and the data, which its reference cycles would keep alive."""
    for handlers in engine._event_handlers.values():
        handlers.clear()
    for name in (*_RUN_METHODS, "_process_function", "_dataloader_iter", "_internal_run_generator"):
        setattr(engine, name, None)
    engine.state.dataloader = engine.state.batch = None


@dataclass
class _WrappedHandler:
    context: Context
    handler: Handler

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        with self.context() as should_run:
            if should_run is not False:
                self.handler(*args, **kwargs)

    def _parent(self) -> Any:
        """Ignite calls this to find a wrapped handler that is to be removed."""
        return unwrap_handler(self.handler)


def _remove_wrappers(engine: Engine, event: Any, context: Context) -> None:
    entries = engine._event_handlers[event]
    for index, (handler, args, kwargs) in enumerate(entries):
        if isinstance(handler, _WrappedHandler) and handler.context is context:
            entries[index] = (handler.handler, args, kwargs)


def _run_in_contexts(contexts: list[Context], run: Callable[[], Any]) -> Any:
    if not contexts:
        return run()
    with contexts[0]():
        return _run_in_contexts(contexts[1:], run)


def sync_ignite() -> None:
    """Refresh Ignite's cached process group, which may have been destroyed. Every rank must call this."""
    # Under SLURM, Ignite would use SLURM's local rank instead of torchrun's.
    removed_variables = {
        name: os.environ.pop(name) for name in ["SLURM_JOB_ID"] if {name, "LOCAL_RANK"} <= {*os.environ}
    }
    try:
        idist.sync(temporary=True)
    finally:
        os.environ.update(removed_variables)
