"""The checks of a resumed run that go beyond its settings, above all a repeated validation."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from ignite_es.errors import ResumeMismatchError
from ignite_es.training.context import TrainingContext
from ignite_es.training.run.fingerprint import (
    HANDLER_PATH,
    RNG_ENTRY,
)
from ignite_es.training.run.settings import SAME_TASK_HINT, Settings
from ignite_es.training.variables import VariableState
from ignite_es.weights.state_dict import get_model_state, load_model_state
from ignite_es.weights.tensors import copy_to_cpu

#: Relative differences that are put down to rounding: on the same installation, and on any.
TOLERANCE, PORTABLE_TOLERANCE = 1e-4, 5e-2


def verify_resumed_run(
    context: TrainingContext, state: Mapping[str, Any], settings: Settings, variables: VariableState
) -> None:
    """This detects changes that the fingerprint cannot see, such as those in files and in libraries."""
    options, model, saved = context.options, context.task.model, state["settings"]
    if context.device.type == "cuda" and any(
        isinstance(m, nn.RNNBase) and m.dropout for m in model.modules()
    ):
        message = "cuDNN's RNN dropout state cannot be saved, so the resumed run draws other dropout masks."
        warnings.warn(message, stacklevel=2)
    _warn_about_changed_handlers(saved.get("identity", {}), settings["identity"])
    best, history = state["stopper"]["best"], state["history"]
    label = best.get("label")
    # Handlers may have changed the metrics, and the best check's variables are not saved.
    owners = (owner for rank in state["ranks"] for owner in (rank, rank["epochs"]))
    has_variables = any(any(owner.get("variables", {}).values()) for owner in owners)
    if (
        options.same_task
        or options.handlers
        or has_variables
        or "shards" in state
        or not (label and best["weights"])
    ):
        return
    row: Mapping[str, float] = next((row for row in history if row["check"] == label["check"]), {})
    if row.get("score") != label["score"] or not math.isfinite(expected := row.get("val_loss", math.nan)):
        return

    def compute_loss() -> float:
        try:
            return (context.evaluate("val") or {}).get("loss", math.nan)
        finally:
            variables.reset()

    is_partial, live_state = context.controller.store.frozen_filter.is_partial, get_model_state(model)
    weights = copy_to_cpu(
        {name: value for name, value in live_state.items() if name in best["weights"] or not is_partial}
    )
    try:
        load_model_state(model, best["weights"], label["training"], partial=is_partial)
        actual = compute_loss()
        if math.isclose(actual, expected, rel_tol=TOLERANCE, abs_tol=1e-7):
            return
        if not math.isclose(actual, compute_loss(), rel_tol=TOLERANCE / 100) and math.isfinite(actual):
            return  # Validation has randomness that no seed controls.
    finally:
        load_model_state(model, weights, model.training, partial=is_partial)
    cause = f"its best weights had the validation loss {expected:.6g}, and now have {actual:.6g}"
    is_same_installation = (
        all(saved.get(name) == settings[name] for name in ("torch", "device")) and not options.validate_on
    )
    if is_same_installation or not math.isclose(actual, expected, rel_tol=PORTABLE_TOLERANCE):
        raise ResumeMismatchError(
            f"Cannot resume {state['path']}: {cause}, so the model, the loss or the data has changed. "
            f"Revert that change, or use another run_dir. {SAME_TASK_HINT}"
        )
    warnings.warn(f"{state['path']} is resumed on another device or torch version: {cause}.", stacklevel=2)


def _warn_about_changed_handlers(previous: Mapping[str, str], current: Mapping[str, str]) -> None:
    if RNG_ENTRY not in previous:  # An older run did not record them.
        return
    for name in (name for name in {**current, **previous} if name.startswith(HANDLER_PATH)):
        is_root = "." not in name
        if (is_root or (name in previous and name in current)) and previous.get(name) != current.get(name):
            warnings.warn(
                f"The run is resumed, although there is a change in {name}. If that affects training, this "
                "is another experiment and needs its own run_dir.",
                stacklevel=3,
            )
            return
