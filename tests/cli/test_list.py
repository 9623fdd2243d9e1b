"""`ignite-es list`."""

import json
from pathlib import Path

import pytest
from ignite.engine import Events

from ignite_es.cli.main import main
from tests.helpers import create_event_handler, quick_fit, raise_error, run_python

LIST_WITHOUT_TORCH = """
import sys
from ignite_es.cli.main import main
main(["list", "--json"])
assert "torch" not in sys.modules
"""


def list_runs():
    return json.loads(run_python("-c", LIST_WITHOUT_TORCH).stdout)


def test_runs_are_sorted_by_score_with_the_settings_that_differ(capsys):
    results = sorted(
        (quick_fit(seed=seed, tags={"note": f"\x1b{seed}"}) for seed in range(3)), key=lambda r: r.best_score
    )
    for run, result in zip(list_runs(), results, strict=True):
        assert (run["path"], run["state"]) == (str(result.run_dir), "finished")
        assert (run["best_epoch"], run["val"], run["test"]) == (result.best_epoch, result.val, result.test)
        assert list(run["settings"]) == ["seed", "note"]
    assert main(["list"]) == 0
    header, *rows = capsys.readouterr().out.splitlines()
    assert "test_accuracy" in header and len(rows) == 3 and all(map(str.isprintable, rows))


def test_states():
    states = []

    def fail():
        states.append(list_runs()[0]["state"])
        raise_error()

    with pytest.raises(RuntimeError):
        quick_fit(run_dir="runs/a", handlers=[create_event_handler(Events.EPOCH_STARTED(once=2), fail)])
    states.append(list_runs()[0]["state"])
    Path("runs/a/result.json").rename("runs/a/.lock.0123")  # A killed run leaves a token and no result.
    (killed,) = list_runs()
    assert [*states, killed["state"]] == ["running", "failed", "interrupted"] and killed["best_epoch"] == 1
