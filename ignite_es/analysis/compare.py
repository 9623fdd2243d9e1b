"""Compares stopping rules with each other and with no stopping, from one recorded run per seed."""

import csv
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from ignite_es.analysis.recording import CheckRecord, record_run
from ignite_es.errors import UsageError, escape_controls, to_local_path, validate_int, validate_number
from ignite_es.rules import Patience, Rule, StoppingPolicy
from ignite_es.rules.monitor import Mode, add_val_aliases, get_monitor_name, read_score, to_cost
from ignite_es.rules.redaction import format_rule
from ignite_es.training.run.inventory import FIGURE_METADATA, is_generated_figure
from ignite_es.training.task import Task
from ignite_es.utils.atomic_io import displace_file, read_header
from ignite_es.utils.plotting import COLORS, MAX_PANELS, save_figure

NO_STOPPING, KEEP_BEST = "no stopping", "no stopping, best kept"


@dataclass(frozen=True)
class Trial:
    """The result that a real run with one setting and one seed would have."""

    seed: int
    stopped_epoch: int
    best_epoch: int | None
    best_score: float
    seconds: float
    test: dict[str, float]


@dataclass(frozen=True)
class SettingResult:
    name: str
    trials: list[Trial]

    def get_values(self, column: str) -> list[float]:
        """Return one value per seed. `column` is a field of `Trial`, or a metric prefixed with `test_`."""
        if column.startswith("test_"):
            return [trial.test.get(column.removeprefix("test_"), math.nan) for trial in self.trials]
        return [math.nan if (value := getattr(trial, column)) is None else value for trial in self.trials]

    def compute_mean(self, column: str) -> float:
        return fmean(self.get_values(column))

    def compute_std(self, column: str) -> float:
        """Return the sample standard deviation, or NaN for one seed."""
        squared_deviations = [(value - self.compute_mean(column)) ** 2 for value in self.get_values(column)]
        return (
            math.sqrt(sum(squared_deviations) / (len(squared_deviations) - 1))
            if len(squared_deviations) > 1
            else math.nan
        )


@dataclass(frozen=True)
class Comparison:
    """The first two settings are baselines without stopping: the last weights, and the best weights."""

    monitor: str
    mode: Mode
    settings: list[SettingResult]

    @property
    def test_metrics(self) -> list[str]:
        return list(dict.fromkeys(f"test_{name}" for trial in self.settings[0].trials for name in trial.test))

    def recommend(self, tolerance: float = 0.01) -> SettingResult:
        """Return the setting with the fewest epochs whose mean validation score is close to the best.

        `tolerance` is the allowed difference, as a fraction of the best score.
        """
        validate_number("tolerance", tolerance, minimum=0)
        baseline, *rule_settings = self.settings[1:]
        best_cost = to_cost(baseline.compute_mean("best_score"), self.mode)
        candidates = [
            setting
            for setting in rule_settings
            if to_cost(setting.compute_mean("best_score"), self.mode)
            <= best_cost + tolerance * abs(best_cost)
        ]
        return min([baseline, *candidates], key=lambda setting: setting.compute_mean("stopped_epoch"))


def compare(
    task: Callable[[], Task],
    rules: Sequence[Rule | int],
    folder: str | PathLike[str],
    *,
    seeds: int = 3,
    stopping: Mapping[str, Any] | None = None,
    report: Callable[[str], object] = lambda _: None,
    **options: Any,
) -> Comparison:
    """Train once per seed without stopping, and compute the result that each rule would have had.

    Args:
        task: A function that returns a `Task`.
        rules: Rules, or integers as shorthand for `Patience(n)`.
        folder: The output directory, with one run per seed. Another call resumes them, with any rules.
        stopping: Options of `EarlyStopping` that all settings share, such as `monitor`.
        report: Called with a progress message at the start of each seed.
        options: Options of `fit`. `seed` is the first seed.
    """
    validate_int("seeds", seeds)
    directory = to_local_path("folder", folder)
    stopping_options = dict(stopping or {})
    options |= {
        name: value for name in ("average", "plateau") if (value := stopping_options.pop(name, False))
    }
    _validate_comparable(task, options)
    all_rules = [Patience(None), *(rule if isinstance(rule, Rule) else Patience(rule) for rule in rules)]
    policies = [StoppingPolicy(rule, **stopping_options) for rule in all_rules]
    settings = [
        SettingResult(name, []) for name in (NO_STOPPING, KEEP_BEST, *map(format_rule, all_rules[1:]))
    ]
    first_seed = options.get("seed") or 0
    for seed in range(first_seed, first_seed + seeds):
        report(f"Seed {seed}, {seed - first_seed + 1} of {seeds}")
        records = record_run(task, directory / f"seed-{seed}", stopping_options, options | {"seed": seed})
        for setting, policy in zip(settings[1:], policies, strict=True):
            setting.trials.append(_replay_trial(seed, records, policy, options.get("average", False)))
        last_record, monitor = records[-1], policies[0].monitor or "loss"
        score = read_score(add_val_aliases(last_record["raw"]["val"]), monitor)
        test = last_record["raw"]["test"] or {}
        settings[0].trials.append(
            Trial(seed, last_record["epoch"], last_record["epoch"], score, last_record["seconds"], test)
        )
    return Comparison(get_monitor_name(monitor), policies[0].mode or "min", settings)


def _replay_trial(seed: int, records: list[CheckRecord], policy: StoppingPolicy, average: bool) -> Trial:
    policy.reset()
    policy.set_default_monitor("loss")
    best_record: CheckRecord = {"epoch": None, "test": None}
    for record in records:
        policy.set_max_checks(record["budget"])
        step = record.get("step")  # Older records have none.
        if policy.update(add_val_aliases(record["val"]), record["seconds"], step, record["epoch"]).improved:
            best_record = record
        if policy.get_stop_reason():
            break
    score = math.nan if policy.best_score is None else policy.best_score
    if average and policy.allows_final_validation(policy.get_stop_reason()):
        raw_check = policy.create_check(add_val_aliases(record["raw"]["val"]))
        best_record, score = (
            (record | record["raw"], raw_check.score)
            if raw_check.is_better_than(policy.best_score)
            else (best_record, score)
        )
    return Trial(
        seed, record["epoch"], best_record["epoch"], score, record["seconds"], best_record["test"] or {}
    )


def _validate_comparable(task: object, options: Mapping[str, Any]) -> None:
    if not callable(task):
        raise UsageError("compare trains a new model for each seed. Pass a function that returns the Task.")
    for name in ("plateau", "refit", "validate_on"):
        if options.get(name):
            raise UsageError(f"With {name}, rules cannot be replayed on one run. Compare without it.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError("compare supports only one process. Run it without torchrun.")


def build_table(comparison: Comparison) -> list[list[str]]:
    """Return a header and one row per setting: means over the seeds, with the std for test metrics."""
    metrics = comparison.test_metrics
    header = ["setting", "epochs", "best epoch", "seconds", f"val {comparison.monitor}"]
    rows = [
        [
            setting.name,
            *(
                f"{setting.compute_mean(quantity):.1f}"
                for quantity in ("stopped_epoch", "best_epoch", "seconds")
            ),
            f"{setting.compute_mean('best_score'):.4g}",
            *(_format_mean_and_std(setting, metric) for metric in metrics),
        ]
        for setting in comparison.settings
    ]
    return [header + [metric.replace("_", " ", 1) for metric in metrics], *rows]


def write_csv(comparison: Comparison, path: Path) -> None:
    columns = ["stopped_epoch", "best_epoch", "seconds", "best_score", *comparison.test_metrics]
    if os.path.lexists(path) and not read_header(path).startswith(b"setting,stopped_epoch,"):
        displace_file(path)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(
            ["setting", *(name for quantity in columns for name in (quantity, f"{quantity}_deviation"))]
        )
        for setting in comparison.settings:
            numbers = (
                number
                for quantity in columns
                for number in (setting.compute_mean(quantity), setting.compute_std(quantity))
            )
            writer.writerow([setting.name, *("" if math.isnan(number) else number for number in numbers)])


def write_figure(comparison: Comparison, recommended: SettingResult, path: Path) -> None:
    settings, metrics = comparison.settings, comparison.test_metrics[: MAX_PANELS - 1] or ["best_score"]
    labels = {quantity: quantity.replace("_", " ", 1) for quantity in metrics} | {
        "stopped_epoch": "epochs trained"
    }
    figure = Figure(figsize=(2.2 + 2.6 * len(labels), 1.2 + 0.38 * len(settings)), layout="constrained")
    panels = figure.subplots(1, len(labels), sharey=True)
    for panel, (quantity, label) in zip(panels, labels.items(), strict=True):
        for row, setting in enumerate(settings):
            color = COLORS[1] if setting is recommended else "0.35" if row < 2 else COLORS[0]
            values = setting.get_values(quantity)
            panel.plot(values, [row + 0.22] * len(values), "|", color=color, alpha=0.45, markersize=5)
            panel.errorbar(
                setting.compute_mean(quantity), row, xerr=setting.compute_std(quantity), fmt="o", color=color
            )
        panel.set_xlabel(escape_controls(label), parse_math=False)
        panel.locator_params(axis="x", nbins=4)
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="x", color="0.92")
    panels[-1].set_xlim(left=0)
    panels[0].set_yticks(range(len(settings)), [setting.name for setting in settings], parse_math=False)
    panels[0].invert_yaxis()
    seed_count = len(recommended.trials)
    title = f"Mean, standard deviation and each of {seed_count} seeds. Orange: recommended on validation."
    figure.suptitle(title, size=10)
    if os.path.lexists(path) and not is_generated_figure(path):
        displace_file(path)
    save_figure(figure, path, FIGURE_METADATA)


def _format_mean_and_std(setting: SettingResult, quantity: str) -> str:
    std = setting.compute_std(quantity)
    return f"{setting.compute_mean(quantity):.4g}" + ("" if math.isnan(std) else f" ± {std:.2g}")
