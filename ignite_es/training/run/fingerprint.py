"""The fingerprint that, together with the options, identifies a run's experiment.

It maps names to text that is identical across processes and Python versions. Functions are represented by
their source text and by the values that they name.
"""

import inspect
import math
import re
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePath
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from ignite.metrics import Metric, MetricsLambda
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ignite_es.rules.redaction import is_numeric_literal, redact_text
from ignite_es.training.context import TrainingContext
from ignite_es.training.data.loader_source import LoaderSource
from ignite_es.training.data.source import SPLIT_NAMES, subsample_evenly
from ignite_es.training.devices import DEVICE_SETTINGS
from ignite_es.training.evaluation.metrics import is_stateful
from ignite_es.training.modes import find_frozen_eval_modules
from ignite_es.training.records import find_trained_parameters
from ignite_es.training.run.scheduler_state import find_private_strings
from ignite_es.training.schedulers import flatten_scheduler
from ignite_es.training.task import Task
from ignite_es.training.variables import (
    EXPORT_SUFFIXES,
    HOOKS_PATH,
    MODEL_PATH,
    create_task_finder,
    find_user_hooks,
    list_task_members,
)
from ignite_es.utils.references import MAX_ITEMS, Variable, VariableFinder, is_table, is_user_code
from ignite_es.utils.source_text import get_source
from ignite_es.weights.digests import compute_digest
from ignite_es.weights.state_dict import create_name_unwrapper, unwrap_model
from ignite_es.weights.tensors import get_local_tensor, is_plain, sample_elements

Fingerprint = dict[str, str]
#: Prefixes of the entries that are not the digest of a literal. Older runs have only such digests.
CONTENT_PREFIX, CHECKSUM_PREFIX = "content:", "checksum:"
#: Suffixes of the entries for the model's saved tensors.
CONSTANT_SUFFIX, TRAINABLE_SUFFIX = " (constant)", " (initial value)"
RNG_ENTRY = "the RNG state of the task's construction"
#: The suffix of the entry of a parameter that a `fit` in this process has trained.
TRAINED_MARK = " after training"
#: A change in these entries gives only a warning, since handlers often just log.
HANDLER_PATH = "fit's handler "
FROZEN_WEIGHTS_ENTRY = "the frozen weights"
_SAMPLES_ENTRY = "the training data's samples"
#: Longer text is truncated and suffixed with its digest.
MAX_TEXT_LENGTH = 60
MAX_CHECKSUM_ELEMENTS = 1 << 16
_LITERAL_TYPES = (bool, int, float, str, Enum, torch.dtype, type(None))
#: These attributes describe the machine or the installation.
_ENVIRONMENT_SUFFIXES = (
    "device",
    "local_rank",
    "global_rank",
    "transformers_version",
    "peft_version",
    "num_workers",
    "pin_memory",
    "prefetch_factor",
    "persistent_workers",
)
_PER_PROCESS_NAME = re.compile(r"seed|pid$|rank|_port$|_time$")
#: By an object's id: the directory of its last `fit`, and the entries that this changed, before and after.
_TRAINED_ENTRIES: dict[int, tuple[Path, dict[str, tuple[str | None, str | None]]]] = {}


class FingerprintTracker:
    """Lets the objects that a run has trained resume that run, although training has changed their values."""

    def __init__(self, context: TrainingContext) -> None:
        self._context, self._groups = context, _compute_entry_groups(context)
        self._data_entries = compute_data_fingerprint(context)
        source = context.splits.train
        # Training advances a dataset's own generators, on which the digest of its samples depends.
        self._random_dataset = (
            source.loader.dataset if isinstance(source, LoaderSource) and source.is_random else None
        )

    def get_fingerprint(self, run_dir: Path | None) -> Fingerprint:
        """Return the fingerprint to compare with that of the run in `run_dir`, and to save there."""
        groups = self._get_initial_entries(run_dir and run_dir.resolve())
        fingerprint = self._data_entries | {
            name: text for entries in groups for name, text in entries.items()
        }
        trained_run_dir, changes = _TRAINED_ENTRIES.get(id(self._random_dataset), (None, {}))
        if self._context.options.resume and run_dir and trained_run_dir == run_dir.resolve():
            fingerprint |= {
                name: before for name, (before, _) in changes.items() if before and name == _SAMPLES_ENTRY
            }
        return fingerprint

    def record_changes(self, run_dir: Path) -> None:
        """Call this after training. `run_dir` must be resolved."""
        initial_groups = list(self._get_initial_entries(run_dir))
        changes: dict[int, Any] = {
            id(self._random_dataset): {
                _SAMPLES_ENTRY: (self.get_fingerprint(run_dir).get(_SAMPLES_ENTRY), None)
            }
        }
        for (owner, after, _), before in zip(
            _compute_entry_groups(self._context), initial_groups, strict=False
        ):
            with suppress(TypeError):  # `None` and built-ins have no weak references, and no state.
                if id(owner) not in _TRAINED_ENTRIES:
                    weakref.finalize(owner, _TRAINED_ENTRIES.pop, id(owner))
                pairs = {name: (before.get(name), after.get(name)) for name in before | after}
                changes.setdefault(id(owner), {}).update({k: v for k, v in pairs.items() if v[0] != v[1]})
                _TRAINED_ENTRIES[id(owner)] = run_dir, changes[id(owner)]

    def _get_initial_entries(self, run_dir: Path | None) -> Iterator[Fingerprint]:
        for owner, current_entries, follows_changes in self._groups:
            entries, (trained_run_dir, changes) = (
                dict(current_entries),
                _TRAINED_ENTRIES.get(id(owner), (None, {})),
            )
            for name, (before, after) in (
                changes.items() if self._context.options.resume and trained_run_dir == run_dir else ()
            ):
                # A number that differs is a new setting, but inference may have changed a tensor or a cache.
                is_content = entries.get(name, "").startswith((CONTENT_PREFIX, CHECKSUM_PREFIX))
                if name in entries and (entries[name] == after or (is_content and not follows_changes)):
                    del entries[name]
                    entries.update({name: before} if before else {})
            yield entries


def compute_data_fingerprint(context: TrainingContext) -> Fingerprint:
    fingerprint: Fingerprint = {}
    for split in ("train", "val"):
        for name, value in context.sources[split].compute_fingerprint().items():  # type: ignore[union-attr]
            path = f"the {SPLIT_NAMES[split]} data's {name}"
            if callable(value):
                finder = VariableFinder({path: value})
                fingerprint |= _describe_variables(finder)[path]
            else:
                fingerprint[path] = redact_text(value) if isinstance(value, str) else _describe(value)
    return fingerprint


def compute_evaluation_fingerprint(context: TrainingContext) -> Fingerprint:
    """Fingerprint everything that a score depends on, other than the data and the weights."""
    return {k: v for _, entries, _ in _compute_evaluation_groups(context) for k, v in entries.items()}


def compute_checksum(tensor: Tensor) -> str:
    """Return text for `are_entries_equal`. Floating-point values may round differently on another machine."""
    values = get_local_tensor(tensor)
    values = values if is_plain(values) or values.is_meta else values.detach().cpu()
    if not (is_plain(values) and values.is_floating_point() and values.numel()) or values.is_meta:
        return CONTENT_PREFIX + compute_digest(values)
    sample = sample_elements(values, MAX_CHECKSUM_ELEMENTS).cpu().double().nan_to_num(2, 3, -3)
    projection = sample.dot(
        torch.arange(1, len(sample) + 1, dtype=torch.float64, device="cpu").square().sin()
    )
    return f"{CHECKSUM_PREFIX}{sample.norm():.8g},{projection:.8g}"


def are_entries_equal(left: str, right: str) -> bool:
    left, right = left.removesuffix(TRAINED_MARK), right.removesuffix(TRAINED_MARK)
    if not (left.startswith(CHECKSUM_PREFIX) and right.startswith(CHECKSUM_PREFIX)):
        return left == right
    first, second = (
        [float(part) for part in text.removeprefix(CHECKSUM_PREFIX).split(",")] for text in (left, right)
    )
    return left == right or math.dist(first, second) <= 1e-5 * first[0]


#: An object, its entries, and whether a value that the user has changed since the last `fit` counts.
type _EntryGroup = tuple[Any, Fingerprint, bool]


def _compute_entry_groups(context: TrainingContext) -> list[_EntryGroup]:
    task, optimizer = context.task, context.task.optimizers[0]
    roots: dict[str, Any] = {
        "the task's step": task.step,
        "the stopper's monitor": context.controller.policy.requested_monitor,
    }
    owners = dict(roots)
    roots[HOOKS_PATH], owners[HOOKS_PATH] = (
        find_user_hooks(task.model, *task.optimizers),
        unwrap_model(task.model),
    )
    for number, item in enumerate(task.optimizers, 1):
        roots[f"optimizer {number}"] = owners[f"optimizer {number}"] = item
    for number, scheduler in enumerate(task.schedulers, 1):
        leaves = flatten_scheduler(scheduler)
        functions = [
            leaf
            if is_user_code(type(leaf))
            else [*getattr(leaf, "lr_lambdas", ()), getattr(leaf, "_scale_fn_custom", None)]
            for leaf in leaves
        ]
        roots[f"the lr_lambdas of scheduler {number}"] = functions
        owners[f"the lr_lambdas of scheduler {number}"] = scheduler
    finder = VariableFinder(roots, list_task_members(task))
    handlers = {f"{HANDLER_PATH}{number}": item for number, item in enumerate(context.options.handlers, 1)}
    handler_entries = _describe_variables(VariableFinder(handlers, [task, *list_task_members(task)]))
    return [
        (optimizer, _describe_optimization(context), True),
        *_compute_evaluation_groups(context),
        *((owners[path], entries, False) for path, entries in _describe_variables(finder).items()),
        (unwrap_model(task.model), _describe_weights(context), True),
        *_compute_data_groups(context),
        *((handlers[path], entries, False) for path, entries in handler_entries.items()),
    ]


def _compute_evaluation_groups(context: TrainingContext) -> list[_EntryGroup]:
    task, model = context.task, unwrap_model(context.task.model)
    finder = create_task_finder(task, for_training=False)
    metrics = {f"the task's metric {name}": metric for name, metric in task.metrics.items()}
    finder.roots = {
        **finder.roots,
        **{path: _get_metric_settings(metric) for path, metric in metrics.items()},
    }
    layers = [
        (path.removeprefix(MODEL_PATH), type(module).__name__)
        for path, module in finder.roots.items()
        if path.startswith(MODEL_PATH)
    ]
    model_entries = {f"{MODEL_PATH}layers": redact_text(compute_digest(layers))}
    groups: list[_EntryGroup] = [(model, model_entries, False)]
    for path, entries in _describe_variables(finder).items():
        if path.startswith(MODEL_PATH):
            model_entries |= {name: text for name, text in entries.items() if name != path}
        else:
            groups.append((metrics.get(path, finder.roots[path]), entries, False))
    if context.controller.store.frozen_filter.is_partial:  # Checkpoints omit the frozen weights.
        model_entries[FROZEN_WEIGHTS_ENTRY] = compute_frozen_digest(task.model)
    return groups


def compute_unsaved_checksums(task: Task) -> Fingerprint:
    """Return the entries of the model's tensors that are in no `state_dict`, such as random features."""
    groups = _describe_variables(create_task_finder(task, for_training=False)).values()
    entries = (entry for group in groups for entry in group.items())
    return {
        name: text
        for name, text in entries
        if name.startswith(MODEL_PATH) and text.startswith(CHECKSUM_PREFIX)
    }


def compute_frozen_digest(model: nn.Module) -> str:
    return redact_text(compute_digest([item for item in model.parameters() if not item.requires_grad]))


def _compute_data_groups(context: TrainingContext) -> list[_EntryGroup]:
    """Describe the numbers that a dataset's code names. Its samples may not show a small change in them."""
    finder = VariableFinder(context.splits.train.get_stateful_objects())
    variables, groups = finder.find_variables(), list[_EntryGroup]()
    for path, root in finder.roots.items():
        numbers = (v for v in variables if v.path.startswith(f"{path}.") and isinstance(v.value, int | float))
        groups.append(
            (
                root,
                {
                    v.path: _describe(v.value)
                    for v in numbers
                    if _is_setting(v) and not _PER_PROCESS_NAME.search(str(v.name))
                },
                True,
            )
        )
    return groups


def _describe_weights(context: TrainingContext) -> Fingerprint:
    model, entries = context.task.model, {RNG_ENTRY: CONTENT_PREFIX + str(context.task.rng_digest)}
    unwrap_name = create_name_unwrapper(model)
    eval_modules = set(find_frozen_eval_modules(model))
    eval_paths = [unwrap_name(path) for path, module in model.named_modules() if module in eval_modules]
    entries["the set of frozen modules in eval mode"] = redact_text(compute_digest(sorted(set(eval_paths))))
    trained_ids = set(map(id, find_trained_parameters(model)))
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and not is_lazy(tensor):
            # A one-number buffer, such as a temperature, is a setting even if training changes it.
            is_setting = (
                tensor.ndim == 0 and tensor.is_floating_point() and not isinstance(tensor, nn.Parameter)
            )
            suffix = "" if is_setting else TRAINABLE_SUFFIX if tensor.requires_grad else CONSTANT_SUFFIX
            mark = TRAINED_MARK if id(tensor) in trained_ids else ""
            entries[f"{MODEL_PATH}{unwrap_name(name)}{suffix}"] = compute_checksum(tensor) + mark
    return entries


def _describe_optimization(context: TrainingContext) -> Fingerprint:
    task = context.task
    parameter_indices = {parameter: index for index, parameter in enumerate(task.model.parameters())}
    groups = [group for optimizer in task.optimizers for group in optimizer.param_groups]
    digests = {
        "the set of trainable parameters": [parameter.requires_grad for parameter in parameter_indices],
        "the grouping of parameters": [
            [parameter_indices.get(p) for p in group["params"]] for group in groups
        ],
    }
    fingerprint = {name: redact_text(compute_digest(value)) for name, value in digests.items()}
    fingerprint["the schedulers' pace"] = _describe(context.schedulers.intervals)
    for number, group in enumerate(groups, 1):
        names = [name for name in group if name not in ("params", "param_names", *DEVICE_SETTINGS)]
        fingerprint |= {
            f"the {name} of parameter group {number}": _describe(group[name], is_public=True)
            for name in names
        }
    for number, scheduler in enumerate(task.schedulers, 1):
        for name, value in _get_scheduler_settings(scheduler).items():
            fingerprint[f"the {name.lstrip('_')} of scheduler {number}"] = _describe(value, is_public=True)
        fingerprint[f"the strings of scheduler {number}"] = redact_text(
            compute_digest(find_private_strings(scheduler))
        )
    return fingerprint


def _describe_variables(finder: VariableFinder) -> dict[str, Fingerprint]:
    """Return the entries of each root, by its path."""
    variables, groups = finder.find_variables(), {}
    for path, root in finder.roots.items():
        groups[path] = {path: _describe(root, finder)}
    entries_by_parent = dict(groups)
    for variable in variables:
        entries = entries_by_parent[variable.parent_path]
        entries_by_parent.setdefault(variable.path, entries)
        if _is_setting(variable):
            value = variable.value
            is_model_tensor = (
                variable.path.startswith(MODEL_PATH) and isinstance(value, Tensor) and value.numel() > 1
            )
            is_checksum = is_model_tensor and id(value) not in finder.excluded_ids
            entries[variable.path] = compute_checksum(value) if is_checksum else _describe(value, finder)
    return groups


def _is_setting(variable: Variable) -> bool:
    name, value = str(variable.name), variable.value
    if name.lower().endswith(_ENVIRONMENT_SUFFIXES) or variable.path.endswith(EXPORT_SUFFIXES):
        return False
    is_literal = all(
        isinstance(item, _LITERAL_TYPES) for item in (value if isinstance(value, tuple) else [value])
    )
    return variable.is_used or (is_literal and not name.startswith("_"))


def _describe(value: Any, finder: VariableFinder | None = None, is_public: bool = False) -> str:
    """Return a digest, since the value may be a credential. If it `is_public`, a number stays readable."""
    text = _format_value(value, finder, 0)
    if "\0" in text:
        return CONTENT_PREFIX + compute_digest(text)
    if len(text) > MAX_TEXT_LENGTH:
        text = f"{text[: MAX_TEXT_LENGTH - 16]}... {compute_digest(text)}"
    return text if is_public and is_numeric_literal(text) else redact_text(text)


def _format_value(value: Any, finder: VariableFinder | None, depth: int) -> str:
    """A null character, which no `repr` contains, marks what is not a literal."""
    if isinstance(value, _LITERAL_TYPES) and not isinstance(value, np.generic):
        return repr(value)
    if depth > 6 or (finder and id(value) in finder.excluded_ids):
        return "\0"
    if isinstance(value, np.ndarray | np.generic) or (isinstance(value, Tensor) and not is_lazy(value)):
        return repr(value.item()) if value.ndim == 0 else "\0" + compute_digest(value)
    if is_table(value) and value.ndim == 2:
        step = value.shape[0] // MAX_ITEMS + 1
        return "\0" + compute_digest(
            value.iloc[::step] if hasattr(value, "iloc") else value.tocoo().data[::step]
        )
    if isinstance(value, LRScheduler) and not finder:
        return type(value).__name__ + _format_value(_get_scheduler_settings(value), None, depth + 1)
    if isinstance(value, Mapping):
        keys = (
            subsample_evenly(finder.select_keys(value) if finder else list(value), MAX_ITEMS) if value else ()
        )
        keys = [key for key in keys if not str(key).endswith(_ENVIRONMENT_SUFFIXES)]
        items = (
            f"{key if isinstance(key, _LITERAL_TYPES) else ''}={_format_value(value[key], finder, depth + 1)}"
            for key in keys
        )
        return f"({', '.join(items)})"
    if isinstance(value, set | frozenset):
        return f"({', '.join(sorted(_format_value(item, finder, depth + 1) for item in value))})"
    if isinstance(value, tuple | list | deque):
        sample = subsample_evenly(list(value), MAX_ITEMS) if value else ()
        text = f"({', '.join(_format_value(item, finder, depth + 1) for item in sample)})"
        return f"{len(value)} of {text}" if len(value) > MAX_ITEMS else text
    if isinstance(value, slice | range | PurePath | bytes):
        return "\0" + repr(value)
    if isinstance(value, Optimizer) and depth == 0:
        return (
            "\0"
            + type(value).__name__
            + _format_value(
                {k: v for k, v in value.defaults.items() if v and k not in DEVICE_SETTINGS}, None, depth + 1
            )
        )
    if isinstance(value, FunctionType) and is_user_code(value):
        source = get_source(value)
        return "\0" + (source.digest if source else value.__name__)
    has_name = isinstance(value, type | ModuleType | np.ufunc) or inspect.isroutine(value)
    return "\0" + getattr(value if has_name else type(value), "__name__", "")


def _get_scheduler_settings(scheduler: LRScheduler) -> dict[str, Any]:
    included_private = ("_schedulers", "_milestones", "_schedule_phases")
    names = (name for name in vars(scheduler) if name in included_private or not name.startswith("_"))
    return {name: vars(scheduler)[name] for name in names if name not in ("optimizer", "last_epoch")}


def _get_metric_settings(metric: Any) -> Any:
    """Return a function itself. Of a metric object, return its constructor's arguments, not its state."""
    if not (isinstance(metric, Metric) or is_stateful(metric)):
        return metric
    if isinstance(metric, MetricsLambda):
        return [metric.function, *map(_get_metric_settings, (*metric.args, *metric.kwargs.values()))]
    attributes, settings = vars(metric), [type(metric)]
    constructors = (vars(base)["__init__"] for base in type(metric).__mro__[:-1] if "__init__" in vars(base))
    for name in dict.fromkeys(name for init in constructors for name in inspect.signature(init).parameters):
        value = attributes.get(name, attributes.get(f"_{name}"))
        if value is not None and name not in ("device", "process_group", "distributed_available_fn"):
            settings.append((name, value))  # type: ignore[arg-type]
    return [*settings, *map(_get_metric_settings, attributes.get("_modules", {}).values())]
