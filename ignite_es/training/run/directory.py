"""The run directory: opening it, resuming or replacing its run, and writing to it."""

import csv
import io
import json
import os
import shutil
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ignite_es.errors import ResumeMismatchError, UsageError
from ignite_es.rules import Auto
from ignite_es.stopping.protocols import Row
from ignite_es.training.options import Options
from ignite_es.training.run.formats import (
    HISTORY_FILENAME,
    RESULT_FILENAME,
    SETTINGS_FILENAME,
    count_checks,
    mark_stopped_rules,
    migrate_checkpoint,
    read_history,
    read_record,
    replace_nonfinite,
    require_supported_format,
)
from ignite_es.training.run.inventory import (
    CURVES_FILENAME,
    INITIAL_FILENAME,
    LAST_FILENAME,
    REFIT_FILENAME,
    find_run_files,
    find_shard_directories,
)
from ignite_es.training.run.lock import DirectoryLock
from ignite_es.training.run.settings import (
    SAME_TASK_HINT,
    Settings,
    discard_cache_entries,
    find_mismatch,
    get_initial_format_version,
)
from ignite_es.utils import atomic_io
from ignite_es.utils.atomic_io import OwnedFiles, displace_file
from ignite_es.weights.best_files import BEST_FILENAME


class HistoryWriter:
    """Appends rows incrementally, so that the cost per check does not grow with the length of the run."""

    def __init__(self, path: Path, rows: list[Row], files: OwnedFiles) -> None:
        """Overwrite the file with `rows`."""
        self.path, self._files = path, files
        self._rewrite(rows)

    def append(self, rows: list[Row]) -> None:
        """Write the last of `rows`."""
        if not (rows[-1].keys() <= self._columns.keys() and self.path.exists()):
            self._rewrite(rows)
            return
        buffer = io.StringIO()
        csv.DictWriter(buffer, list(self._columns)).writerow(rows[-1])
        self._files.append(self.path, buffer.getvalue().encode())

    def _rewrite(self, rows: list[Row]) -> None:
        self._columns = dict.fromkeys(name for row in rows for name in row)
        buffer = io.StringIO()
        writer = csv.DictWriter(buffer, list(self._columns))
        if rows:
            writer.writeheader()
        writer.writerows(rows)
        self._files.write(self.path, lambda file: file.write(buffer.getvalue().encode()))


class RunDirectory:
    """Only rank zero opens it and writes to it. Existing run files are unchanged until `initialize_files`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._absolute_path = path.resolve()
        self.last_checkpoint_path = self / LAST_FILENAME
        #: The result that the run had before it was resumed.
        self.previous_result: dict[str, Any] = {}
        self.lock = DirectoryLock(self._absolute_path)
        self.files = OwnedFiles(self.lock.require_held)
        #: Whether the directory has best weights that this run will overwrite instead of resuming from.
        self.is_overwrite_pending = False
        self._stale_files: list[Path] = []
        self._deferred_saves: dict[str, Any] = {}
        self._has_saved = self._is_resumed = False

    def __truediv__(self, name: str) -> Path:
        return self._absolute_path / name

    def open(self, settings: Settings, options: Options, overwrite: bool) -> dict[str, Any] | None:
        """Lock the directory. Return the state to resume from, with its history and settings, or `None`."""
        atomic_io.require_writable(self.path)
        self.lock.acquire()
        saved, state = self._read_settings(options.resume), None
        run_files = find_run_files(self._absolute_path, saved)
        for path in run_files:
            self.files.adopt(path)
        contains_run = any(path.stat().st_size for path in run_files)
        if contains_run and not (saved and self._has_no_progress()):
            if saved and options.resume:
                state = self._read_state(saved, settings, options.same_task)
                if get_initial_format_version(saved) < settings["format_version"]:
                    settings = settings | {"began_in": get_initial_format_version(saved)}
            elif not overwrite:
                resume_hint = "resume it (resume=True, --resume), " if saved else ""
                raise UsageError(
                    f"{self.path} already holds another run. Choose another run_dir, {resume_hint}"
                    "or replace it (the stopper's overwrite=True, --overwrite)."
                )
        names = [
            LAST_FILENAME,
            HISTORY_FILENAME,
            SETTINGS_FILENAME,
            RESULT_FILENAME,
            *([INITIAL_FILENAME, REFIT_FILENAME] if options.refit else []),
        ]
        names += [] if state or overwrite else [BEST_FILENAME]  # Otherwise the weight store decides.
        self._resolve_name_conflicts(names, may_rename=contains_run and (overwrite or options.resume))
        # Deleted event files stay listed, because restoring a backup can bring them back.
        self._earlier_event_files = (saved or {}).get(
            "event_files", [path.name for path in run_files if path.match("events.*")]
        )
        self._settings, self._is_resumed = settings, bool(state)
        self.is_overwrite_pending = not state and (self / BEST_FILENAME).exists()
        retained_names = [
            BEST_FILENAME,
            HISTORY_FILENAME,
            *([LAST_FILENAME, INITIAL_FILENAME, REFIT_FILENAME] if state else []),
        ]
        # Only the settings of a replaced checkpoint are deleted. Others are rewritten, so a kill loses none.
        retained_names += [SETTINGS_FILENAME] if state or self.last_checkpoint_path not in run_files else []
        self._stale_files = [path for path in run_files if path.name not in retained_names]
        return state

    def initialize_files(self, history: list[Row], event_file: str) -> HistoryWriter:
        """Remove stale files and write new ones, ordered so that a kill leaves no resumable mix of two runs.

        Args:
            event_file: The name of the TensorBoard file that the caller writes next.
        """
        self.lock.require_held()
        self.lock.remove_other_tokens()
        for path in self._stale_files:
            self.files.remove(path)
        if self._stale_files and not self._is_resumed:
            self.remove_shards()
        for name in (
            LAST_FILENAME,
            INITIAL_FILENAME,
            REFIT_FILENAME,
            HISTORY_FILENAME,
            SETTINGS_FILENAME,
            RESULT_FILENAME,
            CURVES_FILENAME,
        ):
            atomic_io.remove_temporary_files(self / name)
        history_writer = HistoryWriter(self / HISTORY_FILENAME, history, self.files)
        self.write_json(
            SETTINGS_FILENAME, self._settings | {"event_files": [*self._earlier_event_files, event_file]}
        )
        while self._deferred_saves:
            self.save(*self._deferred_saves.popitem())
        self.is_overwrite_pending = False
        return history_writer

    def defer_save(self, name: str, value: Any) -> None:
        self._deferred_saves[name] = value

    def close(self) -> None:
        self.lock.release()

    def write_json(self, name: str, record: dict[str, Any]) -> None:
        text = json.dumps(replace_nonfinite(record), indent=2) + "\n"
        self.files.write(self / name, lambda file: file.write(text.encode()))

    def save(self, name: str, value: Any) -> None:
        self.files.write(self / name, partial(torch.save, value))

    def save_last(self, state: dict[str, Any]) -> None:
        self.lock.require_held()
        atomic_io.sync_to_disk(self / HISTORY_FILENAME)  # Resuming needs a history row for each check.
        self.save(LAST_FILENAME, state)
        if not self._has_saved and (
            unsafe_globals := atomic_io.find_unloadable_globals(self.last_checkpoint_path)
        ):
            warnings.warn(
                f"To resume this run, allow {', '.join(unsafe_globals)} with "
                "torch.serialization.add_safe_globals.",
                stacklevel=2,
            )
        self._has_saved = True

    def remove_shards(self, retained_name: str | None = None) -> None:
        for path in find_shard_directories(self._absolute_path):
            if path.name != retained_name:
                shutil.rmtree(path)

    def _resolve_name_conflicts(self, names: list[str], may_rename: bool) -> None:
        """For each of `names` that exists but is not from the saved run, rename the file or raise."""
        for name in names:
            if self.files.is_replaceable(self / name):
                continue
            if not may_rename:
                raise UsageError(
                    f"{self.path} already holds another run's or program's {name}, and this run writes a "
                    "file of that name. Move it, or choose another run_dir."
                )
            displace_file(self / name)

    def _read_settings(self, resume: bool) -> Settings | None:
        """Return the saved settings, or `None` if the directory holds no run."""
        try:
            return read_record(self.path, SETTINGS_FILENAME)
        except UsageError:
            if resume and os.path.lexists(self / SETTINGS_FILENAME):
                raise
            return None

    def _has_no_progress(self) -> bool:
        """Return whether the saved run ended before its first check, so that there is nothing to lose."""
        has_rows = (self / HISTORY_FILENAME).exists() and (self / HISTORY_FILENAME).stat().st_size > 0
        has_weights = (
            self.last_checkpoint_path.exists()
            or (self / BEST_FILENAME).exists()
            or self.files.is_owned(self / REFIT_FILENAME)
        )
        return not (has_rows or has_weights)

    def _read_state(self, saved: Settings, settings: Settings, same_task: bool) -> dict[str, Any] | None:
        saved = discard_cache_entries(saved, settings["identity"])
        if mismatch := find_mismatch(saved, settings, None if same_task else self.path):
            hint = "" if find_mismatch(saved, settings, None) else f" {SAME_TASK_HINT}"
            raise ResumeMismatchError(
                f"Cannot resume {self.path}: {mismatch}. Revert that change, or use another run_dir.{hint}"
            )
        if not self.last_checkpoint_path.exists():
            # The process may have been killed between the first check and its checkpoint.
            if not (self / HISTORY_FILENAME).exists() or count_checks(read_history(self.path)) > 1:
                raise UsageError(
                    f"Cannot resume {self.path}: its {LAST_FILENAME} is gone. Choose another run_dir."
                )
            return None
        state = atomic_io.load_checkpoint(self.last_checkpoint_path)
        require_supported_format(state, self.last_checkpoint_path)
        if not state.keys() >= {"shared", "stopper", "ranks"}:
            raise UsageError(
                f"{self.last_checkpoint_path} is not the state of a run. "
                "Restore it, or choose another run_dir."
            )
        with suppress(UsageError):
            self.previous_result = read_record(self.path, RESULT_FILENAME)
        if self.previous_result.get("reason") == Auto.reason and saved["stopping"] == settings["stopping"]:
            mark_stopped_rules(state["stopper"]["decider"]["rule"])
        history = read_history(self.path, state["stopper"]["decider"]["checks"])
        if history and not self.files.is_owned(self / HISTORY_FILENAME):
            raise UsageError(
                f"{self / HISTORY_FILENAME} was changed since the run wrote it. Restore it from a backup."
            )
        return migrate_checkpoint(state) | {"history": history, "settings": saved, "path": self.path}
