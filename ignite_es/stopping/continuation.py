"""Verifies that the scores of a continued run can be compared with its best score."""

import math
from collections.abc import Callable
from typing import Any

from ignite_es.errors import UsageError
from ignite_es.stopping.controller import StoppingController
from ignite_es.weights.module_state import fork_model_rng
from ignite_es.weights.observer import WeightObserver

#: A smaller relative difference is put down to rounding.
TOLERANCE = 1e-3


def verify_best_score(controller: StoppingController, validate: Callable[[], Any]) -> None:
    """Raise `UsageError` if `validate` gives the best weights another score. Call it on every rank.

    Nothing is verified if the validation is random, swaps in other weights, or lacks the monitored metric.
    """
    model, store, best = controller.adapter.model, controller.store, controller.best
    if model is None or best is None or not store.has_weights:
        return

    def compute_score() -> float:
        observer = WeightObserver(store.create_snapshot)
        observer.start(model)
        try:
            result = validate()
            controller.schedule_free.eval()  # The user's validation may have switched back.
            is_swapped = observer.get_evaluated_weights(model) is not model
        finally:
            observer.stop()
        return math.nan if controller.reduce_any(is_swapped) else controller.read_score(result)

    with (
        fork_model_rng(model),
        controller.schedule_free.eval_mode(),
        store.use_best_weights(model) as is_loaded,
    ):
        if not is_loaded or math.isclose(score := compute_score(), best.score, rel_tol=TOLERANCE):
            return
        if not math.isclose(score, compute_score(), rel_tol=1e-6):
            return
    raise UsageError(
        f"The run cannot continue: its best weights had the score {best.score:.6g}, and the current "
        f"validation gives them {score:.6g}. If the validation data or the metric has changed, call "
        "stopper.reset() before this stage, to start a new run."
    )
