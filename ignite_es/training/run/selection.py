"""Selection of the directory for a run without `run_dir`: a run to resume, or a new one."""

import copy
import itertools
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ignite_es.errors import UsageError
from ignite_es.rules import StoppingPolicy
from ignite_es.training.run.formats import (
    RESULT_FILENAME,
    SETTINGS_FILENAME,
    read_history,
    read_record,
)
from ignite_es.training.run.inventory import (
    LAST_FILENAME,
)
from ignite_es.training.run.settings import (
    SAME_TASK_HINT,
    Settings,
    find_mismatch,
    get_initial_format_version,
)
from ignite_es.utils import atomic_io

#: Returns the current settings, as they are compared with the run in a directory.
type SettingsByRun = Callable[[Path | None], Settings]
RUNS_DIRECTORY = Path("runs")
#: The default of `fit`, followed by those of the `tuned` presets.
_LEGACY_DEFAULT_RULES = (
    "Patience(5)",
    "Patience(2, monitor='loss')",
    "Patience(1, monitor='loss')",
    "Patience(3, min_delta=0.01, relative=True)",
)
_STOPPING_SETTINGS = ("stopping", "min_checks", "on_nonfinite")


def choose_run_directory(get_settings: SettingsByRun, policy: StoppingPolicy, resume: bool) -> Path:
    """Return the latest matching run if `resume` is set and one exists. Otherwise create a directory."""
    task_directory = _get_task_directory(get_settings(None))
    if resume:
        if resumable := _find_resumable_run(get_settings, policy):
            return resumable
        _warn_about_new_run(get_settings)
    atomic_io.require_writable(task_directory)
    numbers = (re.match(r"(\d{3,5})-", path.name) for path in task_directory.iterdir())
    first_number = 1 + max((int(match[1]) for match in numbers if match), default=0)
    for number in itertools.count(first_number):
        with suppress(FileExistsError):
            path = task_directory / f"{number:03}-{_describe_run(get_settings(None))}"
            path.mkdir()
            return path
    raise AssertionError


def _describe_run(settings: Settings) -> str:
    """Return the settings that most often tell runs apart."""
    rule = re.sub(r"\((\d*).*", r"\1", settings["stopping"]).lower()
    numbers = [f"{name}{settings[name]}" for name in ("fold", "seed") if settings.get(name) is not None]
    numbers += [f"lr{settings['lr']:.3g}"] if isinstance(settings.get("lr"), float) else []
    return re.sub(r"[^\w.-]+", "_", "-".join([str(settings.get("preset") or rule)[:20], *numbers]))[:60]


def list_run_directories(settings: Settings) -> list[Path]:
    """Return the task's run directories that have a checkpoint, the most recent first."""
    checkpoints = sorted(
        _get_task_directory(settings).glob(f"*/{LAST_FILENAME}"), key=lambda path: -path.stat().st_mtime_ns
    )
    return [path.parent for path in checkpoints]


def _get_task_directory(settings: Settings) -> Path:
    return RUNS_DIRECTORY / (re.sub(r"[^\w-]+", "_", settings["task"]) or "task")


def _find_resumable_run(get_settings: SettingsByRun, policy: StoppingPolicy) -> Path | None:
    """Prefer a run with exactly the current stopping limits, which matters in a sweep over limits."""
    fallback = None
    for directory in list_run_directories(get_settings(None)):
        settings = get_settings(directory)
        with suppress(UsageError):
            saved = read_record(directory, SETTINGS_FILENAME)
            if find_mismatch(saved, settings, directory):
                continue
            has_same_rule = all(saved[name] == settings[name] for name in _STOPPING_SETTINGS)
            if has_same_rule and saved["max_epochs"] == settings["max_epochs"]:
                return directory
            if not fallback and _is_prefix_run(directory, settings, None if has_same_rule else policy):
                fallback = directory
    return fallback


def _warn_about_new_run(get_settings: SettingsByRun) -> None:
    """Explain why the most similar run of this task is not resumed, if there is any."""
    explanations = []
    for directory in list_run_directories(get_settings(None)):
        settings = get_settings(directory)
        try:
            saved = read_record(directory, SETTINGS_FILENAME)
            if saved.get("fold") != settings.get("fold"):
                continue
            if mismatch := find_mismatch(saved, settings, None):
                rank, cause = 2, f"{mismatch}."
            elif mismatch := find_mismatch(saved, settings, directory):
                rank, cause = 1, f"{mismatch}. {SAME_TASK_HINT}"
            else:
                rank = 0
                cause = (
                    f"it ran with max_epochs={saved['max_epochs']} and {saved['stopping']}, "
                    "and the current limits would have ended it earlier. Raise them, or pass that run_dir."
                )
        except UsageError as error:
            rank, cause = 1, str(error)
        explanations.append((rank, f"run_dir={str(directory)!r}: {cause}"))
    if explanations:
        explanation = min(explanations, key=lambda item: item[0])[1]
        warnings.warn(f"resume=True starts a new run, and does not resume {explanation}", stacklevel=6)


def _is_prefix_run(directory: Path, settings: Settings, policy: StoppingPolicy | None) -> bool:
    """Return whether a run with the current limits would have reached every check saved in `directory`."""
    history = [row for row in read_history(directory) if row["check"]]
    if history and history[-1]["epoch"] > settings["max_epochs"]:
        return False
    if policy is None:
        return True
    if settings["plateau"]:  # The learning rate would have been reduced at different checks.
        return False
    train_seconds = (
        read_record(directory, RESULT_FILENAME)["train_seconds"]
        if (directory / RESULT_FILENAME).exists()
        else 0
    )
    policy = copy.deepcopy(policy)
    policy.reset()
    policy.set_default_monitor("loss")
    for row in history[:-1]:
        policy.set_max_checks(round(row["check"] / row["epoch"] * settings["max_epochs"]))
        metrics = row | {name.removeprefix("val_"): value for name, value in row.items()}
        policy.update(metrics, train_seconds * row["check"] / len(history), row["step"], row["epoch"])
        if policy.get_stop_reason():
            return False
    return True


def find_legacy_default_settings(settings: Settings, run_dir: Path | None) -> Settings | None:
    """Return the settings of a format 1 run that differs from `settings` only in its default policy."""
    for directory in [run_dir] if run_dir else list_run_directories(settings):
        with suppress(UsageError):
            saved = read_record(directory, SETTINGS_FILENAME)
            legacy_settings = settings | {name: saved.get(name) for name in ("rule", "average")}
            legacy_settings["horizon"] = 0.25 if legacy_settings["average"] else None
            if (
                get_initial_format_version(saved) == 1
                and saved["stopping"] in _LEGACY_DEFAULT_RULES
                and not find_mismatch(saved, legacy_settings, None)
            ):
                return saved
    return None
