import json
import math
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ignite_es import EarlyStopping
from ignite_es.analysis.replay import replay
from ignite_es.cli.main import main
from ignite_es.rules import Patience, ProgressQuotient, Trend, parse_rule
from tests.helpers import override_validation_loss, quick_fit, run_python


def write_log(losses, name="log.csv", every=1):
    rows = (f"{every * check},{loss}\n" for check, loss in enumerate(losses, 1))
    Path(name).write_text("epoch,val_loss\n" + "".join(rows))
    return name


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.integers(1, 9) | st.just(math.nan), max_size=20),
    st.sampled_from([0, 1.5]),
    st.fixed_dictionaries(
        {
            "warmup": st.integers(0, 1),
            "min_checks": st.integers(0, 6),
            "on_nonfinite": st.sampled_from(["stop", "miss"]),
        }
    ),
)
def test_replay_matches_stopper_decisions(losses, min_delta, options):
    losses = [5, 4, *losses]
    result = replay(
        write_log(losses),
        [3, 1, 2, 2],
        [Trend(len(losses)), "GeneralizationLoss(50)"],
        min_delta=min_delta,
        **options,
    )
    for row in result.rules:
        stopper = EarlyStopping(rule=parse_rule(row.rule), **options)
        stopped = next((check for check, loss in enumerate(losses, 1) if stopper(loss)), None)
        assert (row.stopped_check, row.best_check, row.reason) == (
            stopped,
            stopper.best_check,
            stopper.reason,
        )


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (ProgressQuotient(0.05, strip=2), {}),
        (Patience(2, monitor="loss") & Patience(3), {"monitor": "accuracy", "warmup": 2}),
        (Patience(2), {"monitor": lambda metrics: metrics["accuracy"] - metrics["loss"], "mode": "max"}),
    ],
)
def test_replay_of_long_run_matches_actual_run(rule, options):
    long_run = quick_fit(stopping=EarlyStopping(None, **options), max_epochs=30)
    expected = quick_fit(stopping=EarlyStopping(rule=rule, **options), max_epochs=30)
    (row,) = replay(long_run.run_dir, rules=rule).rules
    assert (row.stopped_check, row.best_check, row.best_score) == (
        expected.stopped_epoch,
        expected.best_check,
        expected.best_score,
    )


def test_run_with_lr_reductions_adds_note():
    run = quick_fit(patience=1, plateau=True, handlers=[override_validation_loss([1, 2, 2, 2])])
    assert any("reduced this run's learning rate" in note for note in replay(run.run_dir).notes)


def test_time_limit_uses_log_timestamps():
    Path("log.csv").write_text("time,val_loss\n10,3\n20,2\n30,1\n")
    assert replay("log.csv", rules="TimeLimit(15)").rules[0].stopped_check == 2


def test_cli_writes_table_json_and_plot(capsys):
    command = ["replay", write_log([4, 2, 3, 1, 3, 3], every=5), "--patience", "1", "9"]
    assert main([*command, "--plot", "out/plot.svg"]) == 0
    out, err = capsys.readouterr()
    assert " ".join(out.splitlines()[3].split()) == "Patience(1) 3 2 2 1 (100.0%) 15 (50%)"
    assert "too soon to tell where these would stop: Patience(9)" in err
    assert "no stop in this log" in Path("out/plot.svg").read_text()
    main([*command, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert [report[key] for key in ("monitor", "checks", "best_check", "best_score")] == ["val_loss", 6, 4, 1]
    keys = ("rule", "stopped_check", "best_check", "best_score")
    assert [[row[key] for key in keys] for row in report["rules"]] == [
        ["Patience(1)", 3, 2, 2],
        ["Patience(9)", None, 4, 1],
    ]


@pytest.mark.parametrize(("tolerance", "expected_rule"), [("0.01", "Patience(2)"), ("0.2", "Patience(1)")])
def test_multiple_logs_recommend_cheapest_setting_within_tolerance(tolerance, expected_rule, capsys):
    logs = [write_log([2, 1, 3, 3, 3, 3, 3], "a.csv"), write_log([1.1, 2, 1, 3, 3, 3, 3], "b.csv")]
    main(
        [
            "replay",
            *logs,
            "--patience",
            "1",
            "2",
            "3",
            "--tolerance",
            tolerance,
            "--json",
            "--plot",
            "both.png",
        ]
    )
    assert json.loads(capsys.readouterr().out)["recommended"] == expected_rule


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--plateau", "changed the training"),
        ("--rule Plateau(2)", "changed the training"),
        ("--average", "changed the training"),
        ("--rule TimeLimit(5)", "running time"),
        ("--rule ProgressQuotient(1)", "train_loss"),
        ("--patience 0", "at least 1"),
        ("--warmup 9", "covers all"),
        ("--plot x.gif", "svg"),
    ],
)
def test_invalid_flags_report_error(flags, message, capsys):
    assert main(["replay", write_log([3, 2, 1]), *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_replay_does_not_import_torch():
    run_dir = quick_fit().run_dir
    (events,) = run_dir.glob("events*")
    process = run_python("-X", "importtime", "-m", "ignite_es", "replay", run_dir, events, "--plot", "x.png")
    assert "loss/validation" in process.stdout and "torch" not in process.stderr.split()
