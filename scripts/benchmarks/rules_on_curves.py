"""Replay the stopping rules over real validation curves, and print cost, regret and gain.

Cost is the fraction of a curve's checks that were used. Regret is the relative gap between the best score up
to the stop and that of the full curve. Gain is the cost of plain patience at the same regret, divided by the
rule's cost.
"""

import argparse
import itertools
import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from timing import print_header, print_row

from ignite_es.rules import (
    GeneralizationLoss,
    Patience,
    ProgressQuotient,
    StoppingPolicy,
    SuccessiveRises,
    Trend,
)

#: Candidate window formulas for `Trend`. The window is a fraction of the value for `max_checks` and `checks`.
WINDOWS = {
    "max_checks": lambda max_checks, checks: max_checks + 0 * checks,
    "max_checks plus checks": lambda max_checks, checks: (max_checks + checks) / 1.4,
    "geometric mean": lambda max_checks, checks: 1.8 * np.sqrt(max_checks * checks),
    "square root of max_checks": lambda max_checks, checks: 10 * math.sqrt(max_checks) + 0 * checks,
}
GRID = {
    "window": WINDOWS,
    "adds_noise": (False, True),
    "requires_no_improvement": (False, True),
    "window_fraction": (0.08, 0.1, 0.12, 0.15, 0.2),
    "margin": (0.01, 0.02, 0.04, 0.06, 0.08),
}
FOLD_COUNT, SHUFFLE_COUNT, RESAMPLE_COUNT = 5, 20, 1000
REGRET_MARGIN = 0.9  # A selected setting must stay below this fraction of patience 10's regret on losses.


class Curve(NamedTuple):
    source: str
    costs: np.ndarray  # A loss, or a negated higher-is-better score.
    train_losses: np.ndarray

    @property
    def best_costs(self):
        return np.minimum.accumulate(np.where(np.isfinite(self.costs), self.costs, np.inf))


def read_curves(path):
    def parse_curve(row):
        costs = np.array(row["val_loss"], float) if "val_loss" in row else -np.array(row["score"], float)
        return Curve(row["source"], costs, np.array(row.get("train_loss") or [], float))

    return [parse_curve(json.loads(line)) for line in path.read_text().splitlines()]


def compute_cost_and_regret(curve, stop_check):
    """Return the cost and regret of stopping at `stop_check`."""
    low, high = sorted(abs(curve.best_costs[[stop_check - 1, -1]]))
    return stop_check / len(curve.costs), 1 - low / high


def find_first_stop(should_stop):
    return int(should_stop.argmax()) + 1 if should_stop.any() else len(should_stop)


def replay_rule(rule, curves, knows_max_checks=True):
    """Return one row of cost and regret per curve."""
    rows = []
    for curve in curves:
        policy = StoppingPolicy(rule, on_nonfinite="miss")
        policy.set_max_checks(len(curve.costs) if knows_max_checks else None)
        for loss, train_loss in itertools.zip_longest(curve.costs, curve.train_losses[: len(curve.costs)]):
            policy.update(loss if train_loss is None else {"loss": loss, "train_loss": train_loss})
            if policy.get_stop_reason():
                break
        rows.append(compute_cost_and_regret(curve, policy.progress.checks))
    return np.array(rows)


def replay_patience_values(curves):
    """Return the cost and regret of patience 1 to 100 on each curve."""

    def find_stop_check(best_costs, n):
        return find_first_stop(
            np.concatenate([np.zeros(n, bool), best_costs[n:] == best_costs[:-n]])[: len(best_costs)]
        )

    return np.array(
        [
            [compute_cost_and_regret(curve, find_stop_check(curve.best_costs, n)) for curve in curves]
            for n in range(1, 101)
        ]
    )


@np.errstate(all="ignore")
def replay_formula(curve, window, adds_noise, requires_no_improvement, window_fraction, margin):
    best_costs, indices = curve.best_costs, np.arange(len(curve.costs))
    width = np.maximum(3, np.round(window_fraction * WINDOWS[window](len(best_costs), indices + 1))).astype(
        int
    )
    window_start, double_window_start = np.maximum(indices - width, 0), np.maximum(indices - 2 * width, 0)
    total_variation = np.concatenate([[0], np.cumsum(np.nan_to_num(np.abs(np.diff(curve.costs)), posinf=0))])
    gain = best_costs[window_start] - best_costs
    noise = adds_noise * (total_variation - total_variation[window_start]) / width
    has_slowed = (gain + noise) * indices <= (best_costs[np.isfinite(best_costs)][0] - best_costs) * width / 2
    should_stop = (indices >= width) & has_slowed & (gain + noise <= margin * abs(best_costs))
    should_stop |= (indices >= 2 * width) & (best_costs[double_window_start] == best_costs)
    return compute_cost_and_regret(
        curve,
        find_first_stop(
            should_stop & ((best_costs == np.roll(best_costs, 1)) | (not requires_no_improvement))
        ),
    )


def summarize_results(results, baseline):
    """Return the mean cost, the mean regret and the gain."""
    cost, regret = results.mean(axis=0)
    costs, regrets = baseline.mean(axis=1)[::-1].T
    return cost, regret, np.interp(regret, regrets, costs) / cost


def print_summary(name, results, baseline, curves):
    """Include the gain's 90% bootstrap interval over repositories. `results` may hold several repeats."""
    repeats, sources = results.reshape(-1, len(curves), 2), np.array([curve.source for curve in curves])
    source_groups = [np.flatnonzero(sources == name) for name in np.unique(sources)]
    rng = np.random.default_rng(0)
    samples = (
        np.concatenate(
            [source_groups[index] for index in rng.integers(len(source_groups), size=len(source_groups))]
        )
        for _ in range(RESAMPLE_COUNT)
    )
    gains = [
        summarize_results(repeats[n % len(repeats), indices], baseline[:, indices])[2]
        for n, indices in enumerate(samples)
    ]
    cost, regret, gain = np.mean([summarize_results(repeat, baseline) for repeat in repeats], axis=0)
    low, high = np.percentile(gains, [5, 95])
    print_row(name, f"{cost:.2f}", f"{regret:.1%}", f"{gain:.2f} ({low:.2f} to {high:.2f})")


def print_table(curves, baseline):
    print_header("Rule", "Cost", "Regret", "Gain")
    are_losses = all(curve.best_costs[-1] > 0 for curve in curves)
    rules = [Patience(5), Patience(10), Patience(20), Patience(20, 0.03, relative=True), SuccessiveRises(2)]
    for rule in [*rules, *[GeneralizationLoss(5)] * are_losses, Trend()]:
        print_summary(f"`{rule}`", replay_rule(rule, curves), baseline, curves)
    print_summary(
        "`Trend()` with no known budget",
        replay_rule(Trend(), curves, knows_max_checks=False),
        baseline,
        curves,
    )
    if subset_indices := [
        index for index, curve in enumerate(curves) if are_losses and len(curve.train_losses)
    ]:
        subset = [curves[index] for index in subset_indices]
        name = f"`ProgressQuotient(1)`, on {len(subset_indices)} curves"
        print_summary(name, replay_rule(ProgressQuotient(1), subset), baseline[:, subset_indices], subset)
    oracle = [
        compute_cost_and_regret(
            curve,
            find_first_stop(abs(curve.best_costs - curve.best_costs[-1]) <= 0.02 * abs(curve.best_costs)),
        )
        for curve in curves
    ]
    print_summary("An oracle that stops within 2% of the best", np.array(oracle), baseline, curves)


def cross_validate(losses, metrics):
    """Evaluate each curve with a formula and constants selected on the losses of other repositories."""
    settings = [dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]
    curves = losses + metrics
    results = np.array([[replay_formula(curve, **setting) for curve in curves] for setting in settings])
    sources = np.unique([curve.source for curve in curves], return_inverse=True)[1]
    baseline = replay_patience_values(curves)
    is_loss = np.arange(len(curves)) < len(losses)

    def select_setting(is_training):
        reference = baseline[:, is_training]
        _, regrets, gains = np.array([summarize_results(rows[is_training], reference) for rows in results]).T
        return int(np.where(regrets <= REGRET_MARGIN * reference[9, :, 1].mean(), gains, -regrets).argmax())

    repeats = []
    for seed in range(SHUFFLE_COUNT):
        folds = np.random.default_rng(seed).permutation(sources.max() + 1)[sources] % FOLD_COUNT
        choices = np.array([select_setting(is_loss & (folds != fold)) for fold in range(FOLD_COUNT)])
        repeats.append(results[choices[folds], np.arange(len(curves))])
    for name, mask, subset_curves in (("losses", is_loss, losses), ("metrics", ~is_loss, metrics)):
        print_summary(
            f"Chosen out of fold, on {name}", np.array(repeats)[:, mask], baseline[:, mask], subset_curves
        )
    print(f"Chosen on all losses: {settings[select_setting(is_loss)]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("losses", type=Path, help="JSON lines with source, val_loss and optional train_loss")
    parser.add_argument("metrics", type=Path, help="JSON lines with source and a higher-is-better score")
    parser.add_argument("--cross-validate", action="store_true", help="choose Trend's formula out of fold")
    args = parser.parse_args()
    curve_sets = read_curves(args.losses), read_curves(args.metrics)
    if args.cross_validate:
        cross_validate(*curve_sets)
    else:
        for curves in curve_sets:
            print_table(curves, replay_patience_values(curves))
