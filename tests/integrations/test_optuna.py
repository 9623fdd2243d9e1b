import threading
from pathlib import Path

import optuna
import pytest
from ignite.engine import Events

from ignite_es import EarlyStopping, UsageError
from ignite_es.integrations.optuna import Prune
from ignite_es.rules import Patience
from tests.helpers import (
    ROOT,
    CheckIndexModel,
    assert_same,
    create_event_handler,
    quick_fit,
    run_python,
    run_scripted_engines,
)
from tests.integrations import hosts

LOOPS = {
    "plain": hosts.run_plain_loop,
    "engines": lambda stopper: run_scripted_engines(stopper, [3, 2, 1, 0.5, 0.4], CheckIndexModel()),
    "fit": lambda stopper: quick_fit(stopping=stopper, run_dir=False),
    "lightning": hosts.run_lightning,
    "transformers": hosts.run_transformers,
}


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
@pytest.mark.parametrize("storage", [None, "sqlite:///study.db"])
def test_pruned_run_ends_cleanly_and_is_recorded_as_pruned(loop, storage):
    def objective(trial):
        loop(stopper := EarlyStopping(rule=Patience(2) | Prune(trial), min_checks=3))
        reasons.append(stopper.reason)
        return stopper.best_score

    study, reasons = optuna.create_study(storage=storage), []
    study.optimize(objective, 1)
    study.pruner = optuna.pruners.ThresholdPruner(upper=0, n_warmup_steps=2)
    study.optimize(objective, 1)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED"]
    assert reasons[1] == "pruned" != reasons[0] and list(study.trials[1].intermediate_values) == [1, 2]


def test_fit_without_run_dir_writes_nothing(capsys):
    result = quick_fit(run_dir=False, average=True, curves=True, verbose=True)
    assert (result.run_dir, result.best_path, list(Path().iterdir())) == (None, None, [])
    assert "Best: epoch" in capsys.readouterr().out
    assert_same(result.history, quick_fit(average=True).history)
    with pytest.raises(UsageError, match="nothing can be resumed"):
        quick_fit(run_dir=False, resume=True)


def test_concurrent_seeded_fits_warn():
    other = threading.Thread(target=quick_fit, kwargs={"run_dir": False})
    with pytest.warns(UserWarning, match="seed does not repeat"):
        quick_fit(
            run_dir=False,
            handlers=[
                create_event_handler(Events.STARTED, other.start),
                create_event_handler(Events.STARTED, other.join),
            ],
        )


def test_search_example_runs_with_two_processes():
    assert "of 20 trials" in run_python(ROOT / "scripts/examples/search.py").stdout
