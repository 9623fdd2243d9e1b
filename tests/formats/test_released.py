"""Folders that a release wrote. They must open in every later one, so they are never written again."""

import shutil
from pathlib import Path

import pytest

from ignite_es import EarlyStopping, Plateau, UsageError
from ignite_es.analysis.plot import plot
from ignite_es.analysis.replay import replay
from ignite_es.rules import Patience, Trend
from ignite_es.training.run.formats import read_history, read_record
from tests.formats import functions
from tests.helpers import assert_same, load, quick_fit


def stopper():
    return EarlyStopping(rule=Patience(1) | Trend())


OPTIONS = {"average": True, "plateau": Plateau(9, rewind=True), "eval_every_steps": 5, "run_dir": "run"}


@pytest.mark.parametrize("name", ["run-1", "run-2"])
def test_a_stored_run_is_read_and_resumed(name):
    run = Path(shutil.copytree(Path(__file__).with_name(name), "run"))
    history, saved, best = read_history(run), read_record(run, "result.json"), load(run / "best.pt")
    assert replay(run).best_check == saved["best_check"] and len(plot([run]).axes) == 2

    loaded = stopper()
    loaded.load_state_dict(load(run / "last.pt")["stopper"])
    assert loaded.best_check == saved["best_check"]
    assert_same(loaded.state_dict()["best"]["weights"], best)

    # The samples come from torch's generator, which may round differently on another machine.
    result = quick_fit(stopping=stopper(), resume=True, max_epochs=5, same_task=True, **OPTIONS)
    assert result.history[: len(history)] == history and result.history[-1]["step"] == 35


@pytest.mark.parametrize("run_dir", ["runs/sequential/old", None])
def test_a_run_with_the_default_of_format_1_goes_on_with_it(run_dir):
    run = Path(shutil.copytree(Path(__file__).with_name("run-1-default"), "runs/sequential/old"))
    for max_epochs in (3, 99):
        result = quick_fit(stopping=None, run_dir=run_dir, resume=True, max_epochs=max_epochs)
    assert (result.run_dir, result.reason, result.stopped_epoch) == (run, "patience", result.best_epoch + 5)


@pytest.mark.parametrize("run_dir", ["runs/scaledlinear/old", None])
def test_run_with_user_functions_resumes_under_newer_python_and_torch(run_dir):
    run = Path(shutil.copytree(Path(__file__).with_name("run-2-functions"), "runs/scaledlinear/old"))
    with pytest.raises(UsageError, match=r"task's loss|validation loss"):
        functions.train(run, 6, delta=2.0, resume=True)
    history = read_history(run)
    result, expected = functions.train(run_dir, 6, resume=True), functions.train(False, 6)
    assert result.run_dir == run and result.history[: len(history)] == history
    assert result.best_score == pytest.approx(expected.best_score, rel=1e-5)


def test_cache_that_a_stored_run_recorded_as_filled_does_not_block_resume():
    run = Path(shutil.copytree(Path(__file__).with_name("run-2-functions"), "run"))
    with pytest.warns(UserWarning, match="cached_width.*assumed to be caches"):
        assert functions.train(run, 6, initial_width=0, resume=True).stopped_epoch == 6


def test_run_that_the_older_auto_has_stopped_stays_stopped():
    run = Path(shutil.copytree(Path(__file__).with_name("run-2-auto"), "run"))
    saved = read_record(run, "result.json")
    for min_gain in (0.1, 0.1, 0.05):
        options = {"stopping": EarlyStopping.auto(min_gain), "max_epochs": 100, "same_task": True}
        result = quick_fit(run_dir=run, resume=True, **options)
        assert (result.stopped_epoch == saved["stopped_epoch"]) == (min_gain == 0.1)
        assert result.best_score <= saved["best_score"]
