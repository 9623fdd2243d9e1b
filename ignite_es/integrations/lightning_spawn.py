"""Returns a callback's result from a process of `ddp_spawn` or `ddp_fork` to its parent."""

import os
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from ignite_es.utils import atomic_io

_receivers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def register_receiver(callback: Any) -> int:
    _receivers[id(callback)] = callback
    return id(callback)


def send_to_parent(
    trainer: Any, callback: Any, original_id: int, get_state: Callable[[], Any], result: tuple[Any, ...]
) -> None:
    """Have the parent call `receive_result(state, *result)` on the callback that this one is a copy of."""
    start_method = getattr(trainer.strategy.launcher, "_start_method", None)
    if start_method is None:
        return
    state = get_state()  # On every rank, since shards are gathered.
    if trainer.local_rank == 0:
        # The launcher's queue is read only after this process has exited, so it cannot carry the weights.
        descriptor, path = tempfile.mkstemp(suffix=".pt")
        os.close(descriptor)
        atomic_io.save_checkpoint(state, Path(path))
        receiver_id = id(callback) if start_method == "fork" else original_id
        setattr(trainer.state, f"ignite_es_{receiver_id}", _Message(receiver_id, path, result))


class _Message:
    """Delivers a result from a process of `ddp_spawn` or `ddp_fork` when it is unpickled.

    Lightning calls no hook in the parent and returns no callback state, but it does pickle `trainer.state`
    back, of which this becomes an attribute.
    """

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._arguments


def _deliver(receiver_id: int, path: str, result: tuple[Any, ...]) -> None:
    try:
        if receiver := _receivers.get(receiver_id):
            receiver.receive_result(atomic_io.load_checkpoint(Path(path)), *result)
    finally:
        Path(path).unlink()
