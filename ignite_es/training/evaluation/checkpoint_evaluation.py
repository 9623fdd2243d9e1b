"""Evaluation of the weights in a run directory, and prediction with them."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ignite_es.errors import UsageError, to_local_path
from ignite_es.handlers.early_stopping import EarlyStopping
from ignite_es.rules.redaction import redact_text
from ignite_es.training.context import TrainingContext
from ignite_es.training.data.tensor_source import compute_columns_digest
from ignite_es.training.devices import move_model_to_device, resolve_device
from ignite_es.training.options import Options
from ignite_es.training.prediction import Predictor, use_saved_weights
from ignite_es.training.records import find_fit_record, get_model_record, order_training_columns
from ignite_es.training.rng import RNGState, seed_everything
from ignite_es.training.run.fingerprint import (
    FROZEN_WEIGHTS_ENTRY,
    are_entries_equal,
    compute_data_fingerprint,
    compute_evaluation_fingerprint,
    compute_frozen_digest,
    compute_unsaved_checksums,
)
from ignite_es.training.run.formats import SETTINGS_FILENAME, read_record
from ignite_es.training.run.inventory import REFIT_FILENAME
from ignite_es.training.run.settings import discard_cache_entries, find_fingerprint_mismatch
from ignite_es.training.task import Task, build_task
from ignite_es.utils import atomic_io
from ignite_es.weights.best_files import BEST_FILENAME
from ignite_es.weights.state_dict import load_model_state


def evaluate_checkpoint(
    run_dir: Path,
    task: Callable[[], Task],
    device: str | None = None,
    refit: bool = False,
    same_task: bool = False,
) -> dict[str, dict[str, Any]]:
    """Return the validation and test metrics, computed on the run's data split.

    With `refit`, validation is skipped, because the refit weights were trained on the validation data.
    """
    settings = read_record(run_dir, SETTINGS_FILENAME)
    path = run_dir / (REFIT_FILENAME if refit else BEST_FILENAME)
    if refit and not settings["refit"]:
        raise UsageError(
            f"{run_dir} has no {REFIT_FILENAME} written by this run, which had refit=False. Remove --refit."
        )
    if not path.exists():
        raise UsageError(f"{run_dir} has no {path.name}. Pass a run that saved those weights.")
    weights = atomic_io.load_checkpoint(path)
    keep = settings.get("keep", "all")
    saved_options = {name: settings[name] for name in ("seed", "val_subset", "channels_last")}
    options = Options(stopping=EarlyStopping(keep=keep), device=device, **saved_options)
    if options.seed is not None:
        seed_everything(options.seed)
    built_task = build_task(task)
    built_task.scheduler = built_task.scheduler_every = None  # Evaluation does not use a scheduler.
    get_model_record(built_task.model).split_seed = settings.get("split_seed")
    context = TrainingContext(built_task, options)
    is_lazy = any(map(nn.parameter.is_lazy, context.task.model.parameters()))
    fingerprint = compute_data_fingerprint(context) | compute_evaluation_fingerprint(context)
    try:
        load_model_state(context.task.model, weights, partial=keep == "trainable")
    except UsageError as error:
        raise UsageError(f"{path} does not fit the task's model. Check --task. {error}") from error
    settings = discard_cache_entries(settings, fingerprint)
    if not same_task and (mismatch := find_fingerprint_mismatch(settings, fingerprint, run_dir, is_lazy)):
        raise UsageError(
            f"The task differs from that of {run_dir}: {mismatch}. Pass that run's --task and --data-dir, or "
            "--same-task to evaluate the weights on this task anyway."
        )
    metrics_by_split = {
        "validation": None if refit else context.evaluate("val"),
        "test": context.evaluate("test"),
    }
    return {split: metrics for split, metrics in metrics_by_split.items() if metrics is not None}


def predict(
    task: Task | Callable[[], Task],
    data: Any,
    run_dir: str | PathLike[str] | None = None,
    *,
    device: str | torch.device | None = None,
) -> Any:
    """Return the model's outputs for labeled or unlabeled data, in order and on the CPU.

    Args:
        data: In any form that a `Task` takes, or the inputs alone.
        run_dir: Use this run's best weights. The model has its own weights again afterwards.
        device: By default a GPU if there is one.
    """
    if run_dir is None:
        task = build_task(task)
        return Predictor(task, move_model_to_device(task.model, device)).predict(data)
    run_dir = to_local_path("run_dir", run_dir)
    settings = read_record(run_dir, SETTINGS_FILENAME)
    if not (run_dir / BEST_FILENAME).exists():
        raise UsageError(f"{run_dir} has no {BEST_FILENAME}. Pass a run that saved its best weights.")
    with RNGState(resolve_device(device)).fork_with_fixed_seed():
        seed_everything(settings["seed"] or 0)  # Random tensors that are not saved must be those of the run.
        task = build_task(task)
    digests = (
        settings.get("columns"),
        compute_columns_digest(order_training_columns(task)) or compute_columns_digest(data),
    )
    if all(digests) and digests[0] != digests[1]:
        raise UsageError(f"The columns of the tables differ in name or order from those of {run_dir}.")
    is_partial = settings.get("keep") == "trainable"
    saved_digest = settings.get("identity", {}).get(FROZEN_WEIGHTS_ENTRY)
    if is_partial and saved_digest and redact_text(saved_digest) != compute_frozen_digest(task.model):
        raise UsageError(
            f"The model's frozen weights differ from those of {run_dir}, which did not save them."
        )
    is_new_model = (
        find_fit_record(task.model).split_seed is None
    )  # Otherwise training may have filled its caches.
    for name, checksum in compute_unsaved_checksums(task).items() if is_new_model else ():
        if not are_entries_equal(settings.get("identity", {}).get(name, checksum), checksum):
            raise UsageError(
                f"{run_dir} did not save {name}, which now differs. Seed it, or make it a persistent buffer."
            )
    predictor = Predictor(task, move_model_to_device(task.model, device))
    with use_saved_weights(task.model, run_dir / BEST_FILENAME, is_partial):
        return predictor.predict(data)
