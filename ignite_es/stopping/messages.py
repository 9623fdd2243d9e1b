"""The text that describes checks and the end of a run."""

from collections.abc import Callable

from ignite_es.errors import escape_controls
from ignite_es.rules import Reason, StoppingPolicy
from ignite_es.rules.monitor import describe_monitor
from ignite_es.stopping.protocols import Callback, Report
from ignite_es.utils.distributed import DistributedContext

ALREADY_STOPPED = "This stopper has already stopped. Call reset() before another run."
ASSUMED_MODE = (
    "The first score was the lowest, and unnamed scores are minimized. If higher is better, as for an "
    "accuracy, pass mode='max'. Pass mode='min' to disable this warning."
)
UNVALIDATED_STEPS = (
    "The training steps after step {step} were not validated, so their weights cannot be the best. "
    "Validate once more before training ends."
)
MODIFIED_AVERAGE = (
    "Other code changed the model's weights while it held the stopper's average, and did not change them "
    "back, so training could not continue from the raw weights. Pass average=False, or change the weights "
    "outside the hooks that validate or log the monitored metric."
)
LOST_WEIGHTS = (
    "The model's weights were replaced after the last validation batch, so this check's weights are not "
    "saved. Those of later checks will be."
)
IDLE_OPTIMIZER = "The stopper's optimizer has not stepped since the last check. Pass it the one in use."
FOREIGN_OPTIMIZER = (
    "The model has not changed since the last check, and the stopper's optimizer holds none of its "
    "parameters. Create the optimizer from this model's parameters."
)
INITIAL_BEST = "; no check beat the initial weights, so they are kept"

_STOP_MESSAGES: dict[Reason | None, str] = {
    Reason.GENERALIZATION_LOSS: "{} rose too far above its minimum",
    Reason.PROGRESS_QUOTIENT: "{} rose by more than training gained",
    Reason.SUCCESSIVE_RISES: "{} got worse in consecutive strips",
    Reason.TREND: "the recent gains and noise of {} predicted too little improvement",
    Reason.TARGET: "{} reached its target",
    Reason.DIVERGED: "{} diverged",
    Reason.TIME_LIMIT: "the time limit was reached",
    Reason.NONFINITE: "a score was NaN or infinite; try a lower learning rate",
    Reason.MAX_EPOCHS: "the {unit} limit was reached",
    Reason.TERMINATED: "another handler ended the run",
    Reason.INTERRUPTED: "it was interrupted; resume it from its last checkpoint",
    Reason.ERROR: "there was an error",
    None: "your loop ended before the stopper would have ended it",
}


def format_stop_message(
    policy: StoppingPolicy,
    weights_type: str,
    reason: Reason | None,
    suggests_longer_run: bool = True,
    unit: str = "epoch",
) -> str:
    """Return why a run ended. `reason` is `None` for a plain loop that ended by itself."""
    rules = (
        rule
        for rule in policy.rule.get_leaf_rules()
        if rule.reason == reason and rule.is_met(policy.progress)
    )
    rule = next(rules, None)
    monitor = getattr(rule, "monitor", None) or policy.monitor or "score"
    subject = f"the {describe_monitor(monitor)}"
    subject += "" if weights_type == "raw" else f" of the {weights_type} weights"
    is_improving = (policy.best_check or 0) > max(policy.warmup + 1, 0.9 * policy.progress.checks)
    if reason in (Reason.MAX_EPOCHS, None) and is_improving and policy.counter < 2 and suggests_longer_run:
        ending = f"the {unit} limit was reached" if reason else "your loop ended"
        return f"{ending} while {subject} was still improving; more {unit}s may improve it further"
    explanation = None if rule is None else rule.explain(subject)
    return explanation or _STOP_MESSAGES.get(reason, "the rule was met").format(subject, unit=unit)


def format_no_best_message(policy: StoppingPolicy) -> str:
    if policy.progress.checks:
        return "There is no best to restore: no check after the warm-up had a finite score."
    return "There is no best to restore: no validation ran during training."


class VerboseLogger(Callback):
    """Writes one line for each check."""

    def __init__(self, write_line: Callable[[str], object], process_group: DistributedContext) -> None:
        self._write_line, self._process_group = write_line, process_group

    def on_check_end(self, report: Report) -> None:
        notes = ["best so far"] if report.improved else []
        notes += [f"wait count {report.counter}"] if report.missed else []
        notes += [f"stopping ({report.reason})"] if report.reason else []
        if self._process_group.is_rank_zero:
            self._write_line(
                ", ".join(
                    [f"check {report.check}: {escape_controls(report.monitor)} {report.score:.6g}", *notes]
                )
            )
