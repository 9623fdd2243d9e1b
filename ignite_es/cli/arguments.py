"""The flags that commands share: those of the stopper, and those that select a task."""

import argparse
import importlib.util
import multiprocessing
import sys
from collections.abc import Callable, Collection
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from ignite_es import reference
from ignite_es.errors import UsageError, get_signature, to_local_path
from ignite_es.reference.recipe import Recipe
from ignite_es.training.options import Options

MIN_DELTA_OPTIONS = ("min_delta", "relative")
_FLAGS: dict[str, dict[str, Any]] = {
    "min_delta": {"type": float, "metavar": "X", "help": "the minimum improvement that resets patience"},
    "relative": {
        "action": argparse.BooleanOptionalAction,
        "help": "interpret --min-delta as a fraction of the score",
    },
    "monitor": {"metavar": "NAME", "help": "the metric to monitor"},
    "mode": {"choices": ("min", "max"), "help": "the metric's direction, if not inferable from its name"},
    "warmup": {"type": int, "metavar": "N", "help": "ignore the first N checks"},
    "min_checks": {"type": int, "metavar": "N", "help": "do not stop for lack of improvement before check N"},
    "on_nonfinite": {
        "choices": ("stop", "miss"),
        "help": "on a NaN or infinite score, stop or count a non-improving check",
    },
}
TASK_HELP = f"{', '.join(reference.TASK_NAMES)}, or FILE.py:FUNCTION, a function that returns a Task"
_FIT_FLAGS = [field for field in fields(Options) if "parse" in field.metadata]
_METAVARS = {"run_dir": "DIR", "device": "DEVICE", "validate_on": "DEVICE", "precision": "TYPE"}


def add_stopper_arguments(parser: argparse._ActionsContainer) -> None:
    for name, settings in _FLAGS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", **settings)


def get_stopper_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the stopper options that were set on the command line."""
    return {name: getattr(args, name) for name in _FLAGS if getattr(args, name) is not None}


def drop_rule_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the stopper options without those that define the stopping rule."""
    return {
        name: value for name, value in options.items() if name not in ("rule", "patience", *MIN_DELTA_OPTIONS)
    }


def add_data_dir_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data-dir", metavar="DIR", help="the data directory (default: IGNITE_ES_DATA, else data)"
    )


def add_recipe_arguments(parser: argparse.ArgumentParser, exclude: Collection[str] = ()) -> None:
    parser.add_argument(
        "--preset", choices=reference.PRESETS, help="a reference model's options (default: tuned)"
    )
    add_data_dir_argument(parser)
    group = parser.add_argument_group("options of fit, which override the preset")
    for field in _FIT_FLAGS:
        parse = field.metadata["parse"]
        argument_options: dict[str, Any] = {"type": parse, "metavar": _METAVARS.get(field.name, "N")}
        if parse is bool:
            argument_options = {"action": argparse.BooleanOptionalAction}
        if field.name not in exclude:
            group.add_argument(
                f"--{field.name.replace('_', '-')}", help=field.metadata["help"], **argument_options
            )


def build_recipe(args: argparse.Namespace) -> Recipe:
    """Return the task's recipe, with the command-line flags overriding its preset."""
    recipe = load_recipe(args.task, args.preset, args.data_dir)
    overrides = {
        field.name: value for field in _FIT_FLAGS if (value := getattr(args, field.name, None)) is not None
    }
    eval_interval = {"eval_every": 1} if "eval_every_steps" in overrides else {}
    return Recipe(
        recipe.task, recipe.stopping | get_stopper_options(args), recipe.options | eval_interval | overrides
    )


def load_recipe(source: str, preset: str | None, data_dir: str | None) -> Recipe:
    """Return the recipe for `source`. Its options include the tags from which `evaluate` reloads it."""
    data_dir_tag = {"data_dir": str(to_local_path("--data-dir", data_dir).resolve())} if data_dir else {}
    if source.lower() in reference.TASK_NAMES:
        tags = {"source": source.lower(), "preset": preset or reference.PRESETS[0]} | data_dir_tag
        recipe = reference.get_recipe(tags["source"], tags["preset"])
        return Recipe(partial(recipe.task, data_dir), recipe.stopping, recipe.options | {"tags": tags})
    to_local_path("The task's file", source)
    file, _, name = source.rpartition(":")
    if not file.endswith(".py"):
        raise UsageError(f"Unknown task {source!r}. Expected {TASK_HELP}.")
    if preset:
        raise UsageError(
            "Only the reference models have presets. Remove --preset, and pass options as flags."
        )
    path = Path(file).expanduser().resolve()
    return Recipe(
        _load_task_factory(path, name, data_dir),
        options={"tags": {"source": f"{path}:{name}"} | data_dir_tag},
    )


def _load_task_factory(path: Path, name: str, data_dir: str | None) -> Callable[[], Any]:
    function = getattr(_import_file(path), name, None)
    if not callable(function):
        raise UsageError(f"{path} has no function {name!r}. Specify one that returns a Task.")
    signature = get_signature(name, function)
    if data_dir and "data_dir" not in signature.parameters:
        raise UsageError(f"{name}() has no data_dir parameter. Add it, or remove --data-dir.")
    arguments = {"data_dir": data_dir} if data_dir else {}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UsageError(f"Cannot call {name}(): {error}. Add a default for that parameter.") from None

    def create_named_task() -> Any:
        task = function(**arguments)
        if getattr(task, "name", "") is None:
            task.name = path.stem
        return task

    return create_named_task


def _import_file(path: Path) -> Any:
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Specify its path, as in FILE.py:FUNCTION.")
    # As for a script: sibling modules can be imported, and DataLoader workers can find its classes.
    sys.path.insert(0, str(path.parent))
    # Workers start from a fork server, which preloads only `__main__`, so each would import torch again.
    # The task's file is not preloaded: workers would share its open files and RNG states.
    multiprocessing.set_forkserver_preload(["__main__", "ignite_es.training.fit"])
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    return module
