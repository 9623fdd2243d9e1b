"""Every path argument rejects a URL without creating files."""

from pathlib import Path

import pytest

from ignite_es import EarlyStopping, TensorBoardCurves, UsageError
from ignite_es.analysis.compare import compare
from ignite_es.analysis.plot import plot
from ignite_es.analysis.replay import replay
from ignite_es.cli.main import main
from ignite_es.reference import cora
from tests.helpers import ROOT, CheckIndexModel, create_engines, quick_fit, small_task

RUN_DIR = ROOT / "tests/formats/run-2"
CALLS = {
    "run_dir": lambda url: quick_fit(run_dir=url),
    "path": lambda url: EarlyStopping(path=url),
    "checkpoint_dir": lambda url: EarlyStopping().attach(
        *create_engines([], None), CheckIndexModel(), checkpoint_dir=url
    ),
    "log_dir": TensorBoardCurves,
    "folder": lambda url: compare(small_task, [1], url),
    "figure's path": lambda url: plot([RUN_DIR], url),
    "run directory": lambda url: plot([url]),
    "log's path": replay,
    "data directory": cora.task,
}


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:secret@bucket/a.png",
        Path("gs://bucket/a.png"),
        "simplecache::s3://bucket/a.png",
        "FILE:///a.png",
        " 9p://bucket/a.png",
    ],
)
@pytest.mark.parametrize("parameter", CALLS)
def test_url_is_rejected(parameter, url):
    with pytest.raises(UsageError, match=f"{parameter} must be a local path") as exc_info:
        CALLS[parameter](url)
    assert "secret" not in str(exc_info.value) and list(Path().iterdir()) == []


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "--run-dir"],
        ["train", "mnist", "--data-dir"],
        ["compare", "digits", "--run-dir"],
        ["evaluate"],
        ["evaluate", str(RUN_DIR), "--task"],
        ["train"],
        ["plot", str(RUN_DIR), "-o"],
        ["replay"],
        ["replay", str(RUN_DIR), "--plot"],
    ],
)
def test_cli_rejects_url(arguments, capsys):
    assert main([*arguments, "memory://bucket/a.png"]) == 1
    assert "must be a local path" in capsys.readouterr().err and list(Path().iterdir()) == []


@pytest.mark.parametrize(
    "run_dir", ["2027-01-07T10:30:00/run", "lr:0.1/run", "a::b", "~logs", "./s3:/bucket", "c:/run"]
)
def test_local_path_may_contain_colons(run_dir):
    assert quick_fit(run_dir=run_dir, max_epochs=1).best_path == Path(run_dir, "best.pt").resolve()


def test_log_dir_expands_home_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    stopper = EarlyStopping().watch(CheckIndexModel())
    TensorBoardCurves("~/logs").attach(stopper)
    stopper(1.0)
    assert [path.parent for path in Path().rglob("events.*")] == [Path("home/logs")]
