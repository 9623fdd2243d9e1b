"""Defers SIGINT (Ctrl-C) and SIGTERM until the training state is saved."""

import os
import signal
import sys
import threading
import traceback
from types import FrameType
from typing import Any, Self

from ignite.engine import Engine

from ignite_es.utils import distributed


class Interrupted(KeyboardInterrupt):
    """Raised between two steps after the first signal."""


class SignalHandler:
    """Records a signal, and on exit re-raises it for the previously installed handler.

    A second Ctrl-C raises `KeyboardInterrupt` immediately.
    """

    def __init__(self) -> None:
        #: The signal number, or 0. SIGTERM has the higher number and takes precedence.
        self.received_signal = 0
        self.is_forced = False
        self._previous_handlers: dict[int, Any] = {}
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                # A handler installed outside Python cannot be restored.
                if signal.getsignal(signal_number) not in (None, signal.SIG_IGN):
                    self._previous_handlers[signal_number] = signal.signal(signal_number, self._record_signal)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)
        if not self.received_signal or (self.is_forced and self.received_signal == signal.SIGINT):
            return
        is_fatal = signal.getsignal(self.received_signal) == signal.SIG_DFL
        if is_fatal:
            if error:
                traceback.print_exception(error)
            sys.stdout.flush()
            sys.stderr.flush()
        signal.raise_signal(self.received_signal)
        if is_fatal:  # PID 1 in a container ignores signals that have the default action.
            raise SystemExit(128 + self.received_signal)

    def poll(self, trainer: Engine) -> None:
        """Handler for events where a run may stop. A signal or `terminate()` on one rank applies to all."""
        received_signal, should_terminate = distributed.reduce_max(
            [self.received_signal, bool(trainer.should_terminate)]
        )
        if received_signal:
            self.received_signal = max(self.received_signal, received_signal)
            raise Interrupted
        if should_terminate:
            trainer.should_terminate = trainer.should_terminate or True

    def poll_local(self) -> None:
        """Handler for validation batches. Uses no collective: the batch count differs between ranks."""
        if self.received_signal and distributed.get_world_size() == 1:
            raise Interrupted

    def _record_signal(self, signal_number: int, _: FrameType | None) -> None:
        # Forked DataLoader workers inherit this handler, and must stay alive until the state is saved.
        if self.received_signal and signal_number == signal.SIGINT and os.getpid() == self._pid:
            self.is_forced = True
            raise KeyboardInterrupt
        self.received_signal = max(self.received_signal, signal_number)
        if (
            signal_number == signal.SIGTERM
            and hasattr(signal, "SIGCHLD")
            and signal.SIGCHLD not in self._previous_handlers
        ):
            # A job scheduler also kills DataLoader workers. PyTorch's SIGCHLD handler would then raise
            # at an arbitrary line in this process.
            self._previous_handlers[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
