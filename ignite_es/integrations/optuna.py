"""Optuna's pruners as a stopping rule."""

import weakref
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from optuna.trial import Trial, TrialState

from ignite_es.errors import UsageError
from ignite_es.rules import Check, Progress, Rule
from ignite_es.utils.distributed import DistributedContext

#: For each trial, the last reported step and whether it was pruned.
_last_reports: weakref.WeakKeyDictionary[Any, tuple[int, bool]] = weakref.WeakKeyDictionary()


@dataclass(repr=False)
class Prune(Rule):
    """Report each check to a trial, and stop when the study's pruner says so.

    The run ends as at any stop. The trial is then recorded as pruned, whatever the objective returns.

    Args:
        trial: With several processes only rank 0 needs one, and the others may pass `None`.
        distributed: Whether the processes train one model, and stop together.
    """

    trial: Any = field(compare=False)
    distributed: bool = True

    reason = "pruned"
    initial_state: ClassVar[dict[str, Any]] = {"checks": 0, "is_pruned": False}

    def __post_init__(self) -> None:
        if len(getattr(getattr(self.trial, "study", None), "directions", ())) > 1:
            raise UsageError(
                "Optuna cannot prune a study with several objectives. Remove Prune from the rule."
            )
        super().__post_init__()

    def observe(self, check: Check) -> None:
        process_group, should_prune = DistributedContext(self.distributed), False
        self.state["checks"] += 1
        is_collective = hasattr(self.trial, "_delegate")  # Every rank must call `TorchDistributedTrial`.
        if self.trial is not None and (process_group.is_rank_zero or is_collective):
            direction = getattr(getattr(self.trial, "study", None), "direction", None)
            is_opposite = direction is not None and not direction.name.lower().startswith(check.mode)
            # Optuna ignores a step that was already reported, so the steps continue over a trial's folds.
            is_live = isinstance(self.trial, Trial) or is_collective  # A `FrozenTrial` is not hashable.
            last_step, was_pruned = _last_reports.get(self.trial, (0, False)) if is_live else (0, False)
            step = max(self.state["checks"], last_step + 1)
            self.trial.report(-check.score if is_opposite else check.score, step)
            should_prune = was_pruned or self.trial.should_prune()
            if is_live:
                _last_reports[self.trial] = step, should_prune
        if process_group.reduce_any(should_prune) and not self.state["is_pruned"]:
            self.state["is_pruned"] = True
            if isinstance(trial := getattr(self.trial, "_delegate", self.trial), Trial):
                _TrialStateSetter.install(trial.storage).pruned_ids.add(trial._trial_id)

    def is_met(self, progress: Progress) -> bool:
        return self.state["is_pruned"]

    @property
    def is_deferrable(self) -> bool:
        return False

    def explain(self, subject: str) -> str:
        return f"the study's pruner found {subject} too far behind"

    def describe(self, limits: bool = True) -> str:
        return "Prune()"

    def __deepcopy__(self, _: object) -> Self:
        """A copy is used to replay a history, and must not report to the trial."""
        return replace(self, trial=None, distributed=False)


class _TrialStateSetter:
    """Replaces a storage's `set_trial_state_values`, to record a trial that returns normally as pruned.

    Optuna prunes only through an exception from the objective, which would skip the rest of the user's
    code, and it rejects a trial that was finished before the objective returned.
    """

    def __init__(self, storage: Any) -> None:
        self.pruned_ids: set[int] = set()
        self._storage = storage

    @classmethod
    def install(cls, storage: Any) -> "_TrialStateSetter":
        return vars(storage).setdefault("set_trial_state_values", cls(storage))

    def __call__(self, trial_id: int, state: TrialState, values: Any = None) -> bool:
        if trial_id in self.pruned_ids and state is TrialState.COMPLETE:
            state = TrialState.PRUNED
        return type(self._storage).set_trial_state_values(self._storage, trial_id, state, values)
