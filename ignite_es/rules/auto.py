"""The default rule, which stops on overfitting or on diminishing returns."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from statistics import median
from typing import Any, ClassVar

from ignite_es.errors import validate_choice, validate_number
from ignite_es.rules.base import Check, Progress, Reason, Rule
from ignite_es.rules.monitor import (
    IS_CUT_PENDING,
    IS_SCHEDULED,
    LEARNING_RATE,
    Mode,
    Monitor,
    read_score,
    resolve_mode,
    to_cost,
)

#: The fraction of the optimizer steps that `EarlyStopping.auto` averages over.
AUTO_HORIZON = 0.1

# Selected on validation scores: see scripts/benchmarks/suite.py.
WINDOW, DECAY_WINDOW = 0.2, 0.3  # Fractions of the steps so far. The second applies before an lr decay.
DECAYED_LR_FRACTION = 0.15  # The decay is complete at this fraction of the peak learning rate.
MIN_RISE = 0.005  # As a fraction of the gain over the last seven eighths of the run.
# A score can pause before it improves further, so each stop has a minimum duration, in periods.
MIN_PERIOD_STEPS, MIN_PERIODS_IN_PLAN = 50, 40
SHORT_PLAN_EPOCHS = 12  # Only a shorter plan, as of a fine-tune, has periods of less than an epoch.
OVERFITTING_PERIODS, DESCENT_PERIODS, FLAT_PERIODS = 8, 2, 35
DESCENT_EPOCHS = 6  # After a descent of this length, overfitting needs no minimum duration.
# Nor does a rise by this fraction of the whole gain, after this many epochs.
LARGE_RISE, LARGE_RISE_EPOCHS = 0.25, 12
# Without epochs, the checks may be close together, so the rise must also be this fraction of the score.
LARGE_RELATIVE_RISE, LARGE_RISE_CHECKS, LARGE_RISE_STEPS = 0.05, 32, 100
MIN_SIGNAL_TO_NOISE, NOISE_CHECKS = 8, 16
MIN_RELATIVE_CHANGE = 0.01  # It applies while there are too few checks to measure the noise.


@dataclass(repr=False)
class Auto(Rule):
    """Stop when the score has turned for the worse, or when training as long again would gain little.

    It measures time in optimizer steps, and compares gains only with each other. So it depends neither on
    the frequency of the checks, nor on the scale or the offset of the score.

    Args:
        min_gain: The gain that doubling the run must promise at the recent rate, as a fraction of the gain
            over the last three quarters of the run. A lower value trains longer for a better model.
        monitor: The metric for this rule. Defaults to the stopper's metric.
        mode: The direction of `monitor`.
    """

    min_gain: float = 0.1
    monitor: Monitor | None = None
    mode: Mode | None = None

    reason = Reason.DIMINISHING_RETURNS
    limit = "min_gain"
    initial_state: ClassVar[dict[str, Any]] = {
        "steps": [],  # At each check.
        "costs": [],
        "bests": [],  # The best cost so far, at each check.
        "longest_pause": 0,  # The most steps without a new best that a new best has ended.
        "forgiven_step": 0,
        "epoch": 0,
        "epoch_length": 0.0,
        "has_real_steps": True,
        "is_rate": False,  # Such as accuracy, which often falls before the model has learned anything.
        "rate": None,
        "highest_rate": 0.0,
        "is_scheduled": False,
        "may_fall": False,
        "is_cut_pending": False,
        "stopped_min_gain": math.inf,  # The limit at which an older rule has stopped the run.
    }

    def __post_init__(self) -> None:
        validate_number("min_gain", self.min_gain, minimum=0)
        validate_choice("mode", self.mode, ("min", "max", None))
        self._mode = None if self.monitor is None else resolve_mode(self.monitor, self.mode)
        super().__post_init__()

    def observe(self, check: Check) -> None:
        state, mode = self.state, self._mode or check.mode
        cost = to_cost(check.score if self.monitor is None else read_score(check.metrics, self.monitor), mode)
        state["is_rate"] = mode == "max" and "snr" not in str(self.monitor or check.monitor).lower()
        step = self._observe_step(check)
        self._append(step, cost if math.isfinite(cost) and math.isfinite(check.score) else math.inf)
        state["stopped_min_gain"] = math.inf
        state["is_cut_pending"] = bool(check.metrics.get(IS_CUT_PENDING))
        if state["is_cut_pending"]:
            state["forgiven_step"] = step
        if (lr := check.metrics.get(LEARNING_RATE)) is not None:
            previous_lr, peak_lr = state["rate"], max(state["highest_rate"], lr := float(lr))
            state["is_scheduled"] |= bool(check.metrics.get(IS_SCHEDULED)) or previous_lr not in (None, lr)
            may_fall = state["is_scheduled"] and lr > DECAYED_LR_FRACTION * peak_lr
            state.update(rate=lr, highest_rate=peak_lr, may_fall=may_fall)

    def is_met(self, progress: Progress) -> bool:
        steps = self.state["steps"]
        if self.min_gain >= self.state["stopped_min_gain"]:
            return True
        if len(steps) < 2 or self._get_window_start() < max(steps[0], self.state["forgiven_step"]):
            return False
        step, best_step, period = steps[-1], self._get_best_step(), self._compute_period(progress)
        if step >= FLAT_PERIODS * period:
            return self._is_overfitting() or self._compute_promised_gain() <= self._get_gain_threshold()
        is_long_descent = 0 < DESCENT_EPOCHS * self.state["epoch_length"] <= best_step
        is_long_run = step >= OVERFITTING_PERIODS * period and best_step >= DESCENT_PERIODS * period
        may_stop = is_long_descent or is_long_run or self._has_large_rise()
        return may_stop and self._is_overfitting() and self._exceeds_noise()

    def forgive(self) -> None:
        self.state["forgiven_step"] = self.state["steps"][-1] if self.state["steps"] else 0

    def explain(self, subject: str) -> str:
        bests = self.state["bests"]
        if self.state["stopped_min_gain"] < math.inf:
            return f"{subject} promised little further gain"
        if self._is_overfitting() or not (promised_gain := self._compute_promised_gain()):
            check_count = bests.count(bests[-1]) - 1
            return f"{subject} had no new best in the last {check_count} check{'s' * (check_count != 1)}"
        hint = "; it was still improving, so try a lower min_gain" if bests[-1] < bests[-2] else ""
        return (
            f"{subject} improved so slowly that training as long again promised "
            f"{math.floor(1000 * promised_gain) / 10:g}% of its gain over the last three quarters of the "
            f"run, under the required {100 * self._get_gain_threshold():g}%{hint}"
        )

    @property
    def monitors(self) -> list[Monitor]:
        return [] if self.monitor is None else [self.monitor]

    def curves(self) -> dict[str, float]:
        promised_gain = min(self._compute_promised_gain(), 1.0) if len(self.state["steps"]) > 1 else 1.0
        flags = {IS_SCHEDULED: self.state["is_scheduled"], IS_CUT_PENDING: self.state["is_cut_pending"]}
        return {"promised_gain": promised_gain} | {name: int(flag) for name, flag in flags.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "steps" in state:
            super().load_state_dict(state)
            return
        # Format 2 counted checks.
        self.reset()
        for number, cost in enumerate(state["bests"], 1):
            self._append(number * MIN_PERIOD_STEPS, cost)
        self.state |= {name: state[name] for name in state.keys() & self.state.keys() - {"bests"}}
        self.state |= {"has_real_steps": False, "forgiven_step": state["forgiven_at"] * MIN_PERIOD_STEPS}
        self.state["stopped_min_gain"] = self.min_gain if state.get("has_stopped") else math.inf

    def _observe_step(self, check: Check) -> float:
        """Where the loop does not know its steps, each check counts as one period."""
        state, steps = self.state, self.state["steps"]
        if check.step is None:
            state["has_real_steps"] = False
            return (len(steps) + 1) * MIN_PERIOD_STEPS
        if not state["has_real_steps"]:  # The earlier checks are taken as evenly spaced.
            scale = check.step / ((len(steps) + 1) * MIN_PERIOD_STEPS)
            state |= {name: state[name] * scale for name in ("longest_pause", "forgiven_step")}
            state |= {"steps": [step * scale for step in steps], "has_real_steps": True}
        if epoch := math.ceil(check.epoch or 0):  # Most loops know only which epoch is in progress.
            state.update(epoch=epoch, epoch_length=max(state["epoch_length"], check.step / epoch))
        return max([check.step, *state["steps"][-1:]])

    def _append(self, step: float, cost: float) -> None:
        state, steps, bests = self.state, self.state["steps"], self.state["bests"]
        if bests and cost < bests[-1]:
            state["longest_pause"] = max(state["longest_pause"], steps[-1] - self._get_best_step())
        steps.append(step)
        bests.append(min([cost, *bests[-1:]]))
        state["costs"].append(cost)

    def _compute_period(self, progress: Progress) -> float:
        """Return an epoch, or else the check interval, within the bounds."""
        state, interval = self.state, self.state["steps"][-1] / max(progress.checks, 1)
        plan = interval * (progress.budget or math.inf)
        # A first epoch in a run without a limit may never end.
        has_epochs = state["epoch"] and (state["epoch"] != 1 or progress.budget)
        period = max(MIN_PERIOD_STEPS, state["epoch_length"] if has_epochs else interval)
        epoch_length = state["epoch_length"]
        min_period = epoch_length and epoch_length * min(1, plan / epoch_length / SHORT_PLAN_EPOCHS) ** 2
        return min(period, max(plan / MIN_PERIODS_IN_PLAN, min_period))

    def _has_large_rise(self) -> bool:
        """This ends a run whose best came within its first periods."""
        state, steps = self.state, self.state["steps"]
        min_step = LARGE_RISE_EPOCHS * state["epoch_length"] * (2 if state["may_fall"] else 1)
        is_long = steps[-1] >= (min_step or LARGE_RISE_STEPS) and (
            min_step or len(steps) >= LARGE_RISE_CHECKS
        )
        if not is_long or (state["may_fall"] and not min_step):
            return False
        gain, best = self._compute_gain_since(0), abs(state["bests"][-1])
        threshold = LARGE_RISE * gain if min_step else LARGE_RELATIVE_RISE * max(gain, best)
        return not state["is_rate"] and self._compute_rise() > threshold

    def _is_overfitting(self) -> bool:
        """The pause must also be twice as long as any that the score has recovered from."""
        state, step, best_step = self.state, self.state["steps"][-1], self._get_best_step()
        is_long_pause = (
            best_step <= self._get_window_start() and step - best_step >= 2 * state["longest_pause"]
        )
        return is_long_pause and self._compute_rise() > MIN_RISE * self._compute_gain_since(step / 8)

    def _compute_rise(self) -> float:
        cost, best = self.state["costs"][-1], self.state["bests"][-1]
        return cost - best if cost > best else 0.0

    def _exceeds_noise(self) -> bool:
        """On a flat start, an outlier looks like a best that overfitting follows."""
        check_count = len(costs := self.state["costs"])
        costs = costs[: check_count // 4 : -math.ceil(check_count / NOISE_CHECKS)]  # Close checks correlate.
        triples = zip(costs, costs[1:], costs[2:], strict=False)
        second_differences = [abs(a - 2 * b + c) for a, b, c in triples if math.isfinite(a + b + c)]
        change = self._compute_gain_since(self.state["steps"][-1] / 8) + self._compute_rise()
        if len(second_differences) < 3:
            return change > MIN_RELATIVE_CHANGE * abs(self.state["bests"][-1])
        return change > MIN_SIGNAL_TO_NOISE * median(second_differences)

    def _compute_promised_gain(self) -> float:
        step, start = self.state["steps"][-1], self._get_window_start()
        if not (recent_gain := self._compute_gain_since(start)):
            return 0.0 if step - self._get_best_step() >= 2 * self.state["longest_pause"] else math.inf
        promised_gain = recent_gain * step / (step - start) / self._compute_gain_since(min(start, step / 4))
        return math.inf if math.isnan(promised_gain) else promised_gain

    def _compute_gain_since(self, step: float) -> float:
        """Interpolate between checks. Before the first finite score, take that score."""
        steps, bests = self.state["steps"], self.state["bests"]
        if (index := bisect_left(steps, step)) == 0 or math.isinf(bests[index - 1]):
            earlier = next(filter(math.isfinite, islice(bests, index, None)), bests[-1])
        else:
            weight = (steps[index] - step) / (steps[index] - steps[index - 1])
            earlier = bests[index] + weight * (bests[index - 1] - bests[index])
        return earlier - bests[-1] if earlier > bests[-1] else 0.0

    def _get_window_start(self) -> float:
        """The window covers at least the latest check."""
        steps = self.state["steps"]
        return min(steps[-2], steps[-1] * (1 - (DECAY_WINDOW if self.state["may_fall"] else WINDOW)))

    def _get_best_step(self) -> float:
        bests = self.state["bests"]
        return self.state["steps"][bisect_left(bests, -bests[-1], key=lambda cost: -cost)]

    def _get_gain_threshold(self) -> float:
        return self.min_gain / 10 if self.state["may_fall"] else self.min_gain
