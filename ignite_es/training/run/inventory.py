"""Recognition of the files that a run wrote.

A user can save a file under any of these names, so a file is recognized by its contents.
"""

import pickletools
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ignite_es.errors import UsageError
from ignite_es.training.run.formats import (
    HISTORY_FILENAME,
    RESULT_FILENAME,
    SETTINGS_FILENAME,
    read_history,
    read_record,
)
from ignite_es.utils import atomic_io
from ignite_es.utils.atomic_io import read_header
from ignite_es.weights.best import LABEL
from ignite_es.weights.best_files import BEST_FILENAME

LAST_FILENAME = "last.pt"
INITIAL_FILENAME = "initial.pt"
REFIT_FILENAME = "refit.pt"
CURVES_FILENAME = "curves.png"
SHARDS_PREFIX, SHARDS_ID_LENGTH = "shards-", 8
#: The value of the `LABEL` attribute of the refit weights.
REFIT_LABEL = {"kind": "refit"}
#: The PNG metadata of the figures that a later run may replace.
FIGURE_METADATA = {"Software": "ignite_es"}
#: An older run's figure has matplotlib's metadata, 150 dots per inch and zlib's fastest compression level.
_OLDER_FIGURE_MARKERS = (b"Software\0Matplotlib", b"pHYs" + (5906).to_bytes(4) * 2, b"IDAT\x78\x01")


def find_run_files(directory: Path, settings: Mapping[str, Any] | None) -> list[Path]:
    """Return the run's files, in an order in which they can be deleted.

    The settings name the event files, so they come after those. They come before the checkpoints, so that a
    directory that is partly deleted no longer counts as resumable.

    Args:
        settings: The contents of settings.json, or `None` if it is missing or unreadable.
    """
    history: list[dict[str, float]] = []
    result: dict[str, Any] = {}
    with suppress(UsageError, IsADirectoryError):
        history = read_history(directory)
    with suppress(UsageError, IsADirectoryError):
        result = read_record(directory, RESULT_FILENAME)

    event_paths = list(directory.glob("events.out.tfevents.*.ignite_es"))
    has_figure = is_generated_figure(directory / CURVES_FILENAME)
    has_refit = _read_checkpoint_keys(directory / REFIT_FILENAME) >= {LABEL, *REFIT_LABEL.values()}
    if settings is None or "event_files" in settings:
        event_paths = [path for path in event_paths if settings and path.name in settings["event_files"]]
    else:  # Older runs did not label these files. Only their event file has their settings as HParams.
        event_paths = [path for path in event_paths if b"train_data" in read_header(path)]
        has_figure = all(
            marker in read_header(directory / CURVES_FILENAME) for marker in _OLDER_FIGURE_MARKERS
        )
        has_refit = bool(result.get("refit"))

    best_label = _read_label(directory / BEST_FILENAME)
    scores = [(row.get("check"), row.get("score")) for row in history]
    scores += [(result.get("best_check"), result.get("best_score"))]  # Raw weights have no history row.
    is_run_file = {
        CURVES_FILENAME: has_figure,
        RESULT_FILENAME: "stopped_epoch" in result,
        SETTINGS_FILENAME: settings is not None,
        LAST_FILENAME: _read_checkpoint_keys(directory / LAST_FILENAME)
        >= {"format_version", "shared", "stopper", "ranks"},
        INITIAL_FILENAME: _read_checkpoint_keys(directory / INITIAL_FILENAME)
        >= {"model", "trainable", "groups"},
        REFIT_FILENAME: has_refit,
        HISTORY_FILENAME: bool(history)
        and history[0].keys() >= {"check", "epoch", "step", "score", "best_score"},
        BEST_FILENAME: "check" in best_label and (best_label["check"], best_label["score"]) in scores,
    }
    # A run with no check has an empty history, and a system crash can leave any record empty.
    return event_paths + [
        path
        for name in is_run_file
        if (path := directory / name).is_file()
        and (
            is_run_file[name]
            or (name in (SETTINGS_FILENAME, HISTORY_FILENAME, RESULT_FILENAME) and not path.stat().st_size)
        )
    ]


def is_generated_figure(path: Path) -> bool:
    return f"Software\0{FIGURE_METADATA['Software']}".encode() in read_header(path)


def find_shard_directories(directory: Path) -> list[Path]:
    """Return the subdirectories that have a generated name and contain only a distributed checkpoint."""
    candidates = directory.glob(SHARDS_PREFIX + "[0-9a-f]" * SHARDS_ID_LENGTH + "/")
    return [path for path in candidates if not path.is_symlink() and _is_distributed_checkpoint(path)]


def _is_distributed_checkpoint(directory: Path) -> bool:
    entries = list(directory.iterdir())
    return bool(entries) and all(path.match("__*.distcp") or path.match(".metadata*") for path in entries)


def _read_checkpoint_keys(path: Path) -> set[str]:
    """Return the strings in a checkpoint's pickle. It is not loaded, since that may need safe globals."""
    with suppress(OSError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        pickles = [archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")]
        return {
            value for data in pickles for _, value, _ in pickletools.genops(data) if isinstance(value, str)
        }
    return set()


def _read_label(path: Path) -> Mapping[str, Any]:
    with suppress(UsageError, FileNotFoundError):
        return getattr(atomic_io.load_checkpoint(path, mmap=True), LABEL, {})
    return {}
