"""A run's settings, and their comparison with those of a saved run."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import fields
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ignite_es.rules.redaction import format_rule, is_numeric_literal, redact_text
from ignite_es.training.context import TrainingContext
from ignite_es.training.data.source import count_optimizer_steps
from ignite_es.training.data.tensor_source import compute_columns_digest
from ignite_es.training.records import order_training_columns
from ignite_es.training.run.fingerprint import (
    CHECKSUM_PREFIX,
    CONSTANT_SUFFIX,
    CONTENT_PREFIX,
    HANDLER_PATH,
    RNG_ENTRY,
    TRAINABLE_SUFFIX,
    TRAINED_MARK,
    are_entries_equal,
    compute_checksum,
)
from ignite_es.training.run.formats import FORMAT_VERSION, migrate_settings
from ignite_es.training.run.inventory import LAST_FILENAME
from ignite_es.training.variables import MODEL_PATH
from ignite_es.utils import atomic_io, distributed
from ignite_es.utils.references import join_path
from ignite_es.weights.state_dict import get_model_state, is_placeholder

Settings = dict[str, Any]
#: Settings that may differ when a run is resumed. `rule` is the stopping rule without its limits.
MUTABLE_SETTINGS = (
    "max_epochs",
    "stopping",
    "min_checks",
    "on_nonfinite",
    "device",
    "cuda_graph",
    "format_version",
    "began_in",
    "event_files",
    "torch",
    "split_seed",
    "columns",
    "max_steps",
)
#: CLI tags that are paths. They may change, because the fingerprint compares the contents.
PATH_TAGS = ("data_dir",)
#: The fingerprint entries that are stored as text if they are numeric.
_HYPERPARAMETER = re.compile(r"the \w+ of (?:parameter group|scheduler) \d+")
SAME_TASK_HINT = "If it is the same experiment, resume its run_dir with same_task=True (--same-task)."
_LAZY_SHAPE = "uninitialized"


def collect_settings(context: TrainingContext, fingerprint: Mapping[str, str]) -> Settings:
    task, options, policy = context.task, context.options, context.controller.policy
    fixed_options = {
        field.name: getattr(options, field.name) for field in fields(options) if field.metadata.get("fixed")
    }
    epoch_length = count_optimizer_steps(context.train, options.accumulate)
    defaults = task.optimizers[0].defaults
    settings = {
        "format_version": FORMAT_VERSION,
        "task": context.name,
        "model": context.model_name,
        "train_data": context.splits.train.describe(),
        "val_data": context.val.describe(),
        "batch_size": task.batch_size,
        "optimizer": _format_type_names(task.optimizers),
        **{name: float(defaults[name]) for name in ("lr", "momentum", "weight_decay") if defaults.get(name)},
        "scheduler": _format_type_names(task.schedulers),
        "keep": context.controller.store.frozen_filter.keep,
        "processes": distributed.get_world_size(),
        **fixed_options,
        "horizon": context.averaging and context.averaging.horizon,
        "plateau": context.plateau or False,
        **policy.get_settings(),
        "stopping": format_rule(policy.rule),
        "min_checks": policy.min_checks,
        "on_nonfinite": policy.on_nonfinite,
        "max_epochs": options.max_epochs,
        "max_steps": epoch_length and epoch_length * context.schedulers.max_epochs,
        "device": context.device,
        "cuda_graph": options.cuda_graph,
        "torch": str(torch.__version__),
        "split_seed": context.split_seed,
        "columns": compute_columns_digest(order_training_columns(task)),
    }
    shapes = {
        name: _LAZY_SHAPE if is_placeholder(value) else str(list(getattr(value, "shape", [])))
        for name, value in get_model_state(task.model).items()
    }
    tags = {name: _to_json_scalar(value) for name, value in options.tags.items()}
    record = {name: _to_json_scalar(value) for name, value in settings.items()} | {
        "tags": tags,
        "shapes": shapes,
        "identity": dict(fingerprint),
    }
    return record | {name: value for name, value in tags.items() if name not in record}


def get_initial_format_version(saved: Settings) -> int:
    """Return the format version that the run started in."""
    return saved.get("began_in") or saved["format_version"]


def find_mismatch(saved: Settings, requested: Settings, run_dir: Path | None) -> str | None:
    """Describe the first difference that prevents resuming `saved` with `requested`, or return `None`.

    Args:
        run_dir: That of the saved run. `None` skips the comparison of the fingerprints.
    """
    saved = migrate_settings(saved, requested["tags"])
    previous, current = _get_immutable_settings(saved), _get_immutable_settings(requested)
    for name in current | previous:
        # Such a run recorded a buffer's shape after a forward pass, which may have resized it.
        if "torch" not in saved and name in previous and name + CONSTANT_SUFFIX in requested["identity"]:
            continue
        if previous.get(name) != current.get(name) and _LAZY_SHAPE not in (
            previous.get(name),
            current.get(name),
        ):
            return f"{name} was {previous.get(name)}, and is now {current.get(name)}"
    if run_dir is None:
        return None
    return find_fingerprint_mismatch(saved, requested["identity"], run_dir, has_lazy_modules(requested))


def has_lazy_modules(settings: Settings) -> bool:
    return _LAZY_SHAPE in settings.get("shapes", {}).values()


def find_fingerprint_mismatch(
    saved: Settings, fingerprint: Mapping[str, str], run_dir: Path, is_lazy: bool
) -> str | None:
    """Compare only the entries in both fingerprints: a later version of a library may add settings."""
    previous, state = saved.get("identity", {}), None
    if is_lazy != has_lazy_modules(saved):  # Initialization changes their classes and attributes.
        previous = {name: text for name, text in previous.items() if not name.startswith(MODEL_PATH)}
    if "torch" not in saved:
        previous = _migrate_fingerprint(previous, fingerprint)
    # Initial weights differ by chance, unless both tasks were built in the same way after seeding.
    first, second = (
        item.get(RNG_ENTRY, "").removeprefix(CONTENT_PREFIX).split() for item in (previous, fingerprint)
    )
    is_seeded = bool({*first} & {*second} - {"None"})
    for name, value in fingerprint.items():
        if (
            name == RNG_ENTRY
            or name.startswith(HANDLER_PATH)
            or are_entries_equal(previous.get(name, value), value)
        ):
            continue
        is_trained = any(text.endswith(TRAINED_MARK) for text in (previous[name], value))
        if name.endswith(TRAINABLE_SUFFIX) and not (is_seeded or is_trained):
            continue
        # A tensor that training has changed is state, and not a setting.
        if value.startswith((CONTENT_PREFIX, CHECKSUM_PREFIX)) and not is_seeded:
            state = state or _load_last_state(run_dir)
            weights = state["shared"]["task"]["model"] if name.endswith(CONSTANT_SUFFIX) else {}
            tensor = weights.get(name.removeprefix(MODEL_PATH).removesuffix(CONSTANT_SUFFIX))
            if isinstance(tensor, Tensor) and not are_entries_equal(previous[name], compute_checksum(tensor)):
                continue
            if name in _find_saved_tensor_paths(state["ranks"][0]):
                continue
        if is_numeric_literal(previous[name]) and is_numeric_literal(value):
            return f"{name} was {previous[name]}, and is now {value}"
        return f"there is a change in {name}"
    return None


def discard_cache_entries(saved: Settings, fingerprint: Mapping[str, str]) -> Settings:
    """Return `saved` without the model's attributes that may be caches, and warn about those that differ.

    A run without the key `torch` recorded them after a forward pass. A cache is now still empty.
    """
    if "torch" in saved:
        return saved
    previous, empty_values = saved.get("identity", {}), {redact_text(repr(v)) for v in (0, -1, False, None)}
    names = [
        name
        for name, value in fingerprint.items()
        if name.startswith(MODEL_PATH)
        and value in empty_values
        and redact_text(previous.get(name, value)) != value
    ]
    if names:
        warnings.warn(
            f"The saved run has other values for {', '.join(names[:10])}. They are assumed to be caches. If "
            "they are settings, this is another experiment and needs its own run_dir.",
            stacklevel=2,
        )
    return saved | {"identity": {name: text for name, text in previous.items() if name not in names}}


def _migrate_fingerprint(previous: Mapping[str, str], current: Mapping[str, str]) -> dict[str, str]:
    """Redact an older run's clear text, and drop its descriptions of functions, which rested on bytecode."""
    return {
        name: text if _HYPERPARAMETER.fullmatch(name) and is_numeric_literal(text) else redact_text(text)
        for name, text in previous.items()
        if not current.get(name, "").startswith((CONTENT_PREFIX, CHECKSUM_PREFIX))
    }


def _load_last_state(run_dir: Path) -> Mapping[str, Any]:
    if not (run_dir / LAST_FILENAME).exists():
        return {"shared": {"task": {"model": {}}}, "ranks": [{}]}
    return atomic_io.load_checkpoint(run_dir / LAST_FILENAME, mmap=True)


def _find_saved_tensor_paths(rank_state: Mapping[str, Any]) -> set[str]:
    groups = rank_state.get("variables", {}).get("values", {})
    return {
        join_path(path, name)
        for path, group in groups.items()
        for name, ((type_name, _), _) in group.items()
        if type_name.endswith("tensor")
    }


def _get_immutable_settings(settings: Settings) -> Settings:
    excluded = (*MUTABLE_SETTINGS, *PATH_TAGS, "tags", "shapes", "identity")
    flat = {name: value for name, value in settings.items() if name not in excluded}
    flat |= {f"the tag {name}": value for name, value in settings["tags"].items() if name not in PATH_TAGS}
    shapes = {f"the model's {name}": shape for name, shape in settings.get("shapes", {}).items()}
    return flat | shapes


def _format_type_names(objects: Sequence[object]) -> str | None:
    return ", ".join(type(item).__name__ for item in objects) or None


def _to_json_scalar(value: Any) -> Any:
    if value is None or isinstance(value, bool | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return int(value) if isinstance(value, Integral) else str(value)
