"""Synchronous and background file writers."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

Job = Callable[[], None]
#: Above this size, a queued write is dropped to free its memory before a newer one is submitted.
LARGE_STATE_BYTES = 64 << 20
#: The paths with a queued or running write, and the writer of each.
_pending_writers: dict[Path, "SyncWriter"] = {}


class _JobKey(NamedTuple):
    path: Path
    is_initial_write: bool


def is_path_in_use(path: Path) -> bool:
    return path in _pending_writers or path.exists()


class SyncWriter:
    """Runs each write immediately, on the calling thread."""

    is_deferred = False

    def submit(self, path: Path, job: Job) -> None:
        job()

    def has_pending_write(self, path: Path) -> bool:
        return _pending_writers.get(path) is self

    def discard_queued_writes(self) -> None:
        """Discard queued writes that have not started. The caller is about to submit newer ones."""

    def flush(self) -> None:
        """Block until all submitted writes are on disk."""


class AsyncWriter(SyncWriter):
    """Writes on a background thread: each file's first version immediately, then only the latest one.

    A job must own the data that it writes. A job's exception is raised by the next `submit` or `flush`.
    """

    is_deferred = True
    #: The delay between rounds of writes. Without it, very frequent checks would occupy a CPU core.
    WRITE_INTERVAL_SECONDS = 0.5

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._wake_event = threading.Event()
        self._is_flushing = False
        self._submitted_paths: set[Path] = set()
        self._jobs: dict[_JobKey, Job] = {}
        self._active_path: Path | None = None
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def submit(self, path: Path, job: Job) -> None:
        self._raise_pending_error()
        with self._lock:
            self._jobs[_JobKey(path, is_initial_write=path not in self._submitted_paths)] = job
            _pending_writers[path] = self
            if path not in self._submitted_paths:
                self._submitted_paths.add(path)
                self._wake_event.set()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run_worker, name="ignite_es writer")
                self._thread.start()

    def discard_queued_writes(self) -> None:
        with self._lock:
            self._jobs = {key: job for key, job in self._jobs.items() if key.is_initial_write}
            self._unregister_finished_paths()

    def flush(self) -> None:
        with self._lock:
            thread, self._is_flushing = self._thread, True
        self._wake_event.set()
        try:
            if thread:
                thread.join()
        finally:
            self._is_flushing = False
        self._raise_pending_error()

    def _run_worker(self) -> None:
        while True:
            self._wake_event.clear()
            for _ in range(len(self._jobs)):
                self._write_next()
            if not self._is_flushing:
                self._wake_event.wait(self.WRITE_INTERVAL_SECONDS)
            with self._lock:
                if not self._jobs:
                    self._thread = None
                    return

    def _write_next(self) -> None:
        with self._lock:
            if not self._jobs:
                return
            key = next(iter(self._jobs))
            self._active_path, job = key.path, self._jobs.pop(key)
        try:
            job()
        except Exception as error:
            self._error = self._error or error
        with self._lock:
            self._active_path = None
            self._unregister_finished_paths()

    def _unregister_finished_paths(self) -> None:
        for path in self._submitted_paths - {self._active_path, *(key.path for key in self._jobs)}:
            _pending_writers.pop(path, None)

    def _raise_pending_error(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error
