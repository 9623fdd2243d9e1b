import signal

import pytest
from ignite.engine import Events

from ignite_es import EarlyStopping, UsageError, evaluate
from ignite_es.analysis.compare import Comparison, SettingResult, Trial, compare
from ignite_es.rules import Patience, ProgressQuotient, Trend
from tests.helpers import create_event_handler, create_step_counter, load, quick_fit, small_task

RULES = [Patience(1), Patience(4, 0.01), Trend(), ProgressQuotient(0.05, strip=2)]


def get_trials_without_timing(comparison):
    return [[{**vars(trial), "seconds": 0} for trial in setting.trials] for setting in comparison.settings]


@pytest.mark.parametrize(
    ("stopping", "options"),
    [
        ({}, {}),
        ({"monitor": "accuracy", "warmup": 1}, {"average": True}),
        ({}, {"eval_every_steps": 10, "average": True}),
    ],
)
def test_trials_match_actual_runs(stopping, options):
    options = options | {"max_epochs": 14, "device": "cpu"}
    rules = RULES[:-1] if stopping else RULES  # ProgressQuotient requires a loss as the monitor.
    last, *settings = compare(small_task, rules, "out", seeds=2, stopping=stopping, **options).settings
    for setting, rule in zip(settings, [Patience(None), *rules], strict=True):
        for trial in setting.trials:
            expected = quick_fit(stopping=EarlyStopping(rule=rule, **stopping), seed=trial.seed, **options)
            assert trial == Trial(
                trial.seed,
                expected.stopped_epoch,
                expected.best_epoch,
                expected.best_score,
                trial.seconds,
                expected.test,
            )
    task = small_task()
    task.model.load_state_dict(load("out/seed-1/last.pt")["shared"]["task"]["model"])
    assert last.trials[1].test == evaluate(task, device="cpu")
    assert 0 < settings[1].compute_mean("seconds") < last.compute_mean("seconds")


def test_interrupted_comparison_resumes():
    options = {"seeds": 2, "max_epochs": 6, "average": True, "device": "cpu"}
    steps, counter = create_step_counter()
    interrupt = create_event_handler(
        Events.ITERATION_COMPLETED, lambda: len(steps) == 60 and signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        compare(small_task, [1], "out", handlers=[counter, interrupt], **options)
    resumed = compare(small_task, [1, 2], "out", handlers=[counter], **options)
    assert len(steps) == 2 * 6 * 7
    assert get_trials_without_timing(resumed) == get_trials_without_timing(
        compare(small_task, [1, 2], "uninterrupted", **options)
    )


def test_recommendation_ignores_test_scores():
    rows = [("last", 50, 2, 0), ("best", 50, 1, 0), ("a", 5, 1.1, 0), ("b", 9, 1.005, 99), ("c", 20, 1, 0)]
    settings = [
        SettingResult(name, [Trial(0, epochs, 1, val, 0, {"loss": test})]) for name, epochs, val, test in rows
    ]
    comparison = Comparison("loss", "min", settings)
    assert [comparison.recommend(tolerance).name for tolerance in (0, 0.01, 0.2)] == ["c", "b", "a"]


@pytest.mark.parametrize("option", ["plateau", "refit"])
def test_plateau_and_refit_are_rejected(option):
    with pytest.raises(UsageError, match=option):
        compare(small_task, [1], "out", **{option: True})
