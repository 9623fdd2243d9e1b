import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ignite_es.cli.main import COMMANDS, main
from tests.helpers import create_samples, quick_fit, run_python, small_task

TASK_SOURCE = (
    "from tests.helpers import small_task\ndef task(): return small_task(val=0.3)\ndef other(): return 3\n"
)


@pytest.fixture(autouse=True)
def user_task_file(empty_working_directory, monkeypatch):
    Path("mine.py").write_text(TASK_SOURCE)
    monkeypatch.setattr(sys, "path", list(sys.path))


def read_run_json(name="result"):
    return json.loads(Path(f"run/{name}.json").read_text())


def test_train_defaults_to_digits_and_stops_early(capsys):
    assert main(["train"]) == 0
    (run_dir,) = Path("runs/digits").iterdir()
    result, out = json.loads((run_dir / "result.json").read_text()), capsys.readouterr().out
    assert result["reason"] == "diminishing_returns" and result["test"]["accuracy"] > 0.94
    assert f"Best weights: {run_dir}/best.pt" in out and f"tensorboard --logdir {run_dir}" in out


def test_help_does_not_import_heavy_libraries():
    process = run_python("-X", "importtime", "-m", "ignite_es", "--help")
    assert all(name in process.stdout for name in COMMANDS)
    assert not {"torch", "numpy", "ignite", "pandas"} & set(process.stderr.split())


def test_training_imports_optional_libraries_lazily():
    code = "import sys; from tests.helpers import quick_fit; quick_fit(); print(*sys.modules)"
    assert not {"torchvision", "torch_geometric", "matplotlib", "sklearn"} & set(
        run_python("-c", code).stdout.split()
    )


def test_flags_override_preset():
    flags = (
        "--run-dir run --no-average --max-epochs 2 --monitor accuracy --plateau-cuts 1 --on-disk --no-curves"
    )
    assert main(["train", *flags.split(), "--rule", "Trend() | Target(2)"]) == 0
    settings = read_run_json("settings")
    assert (settings["preset"], settings["average"], settings["stopping"]) == (
        "tuned",
        False,
        "Trend() | Target(2)",
    )
    assert settings["plateau"].startswith("Plateau(cuts=1") and read_run_json()["monitor"] == "accuracy"


def test_user_task_is_trained_evaluated_and_plotted(capsys):
    main(
        [
            "train",
            "mine.py:task",
            "--run-dir",
            "run",
            "--seed",
            "3",
            "--average",
            "--refit",
            "--val-subset",
            "20",
        ]
    )
    capsys.readouterr()
    main(["evaluate", "run", "--json"])
    scores = json.loads(capsys.readouterr().out)
    assert (scores["validation"]["loss"], scores["test"]) == (
        read_run_json()["best_score"],
        read_run_json()["test"],
    )
    main(["evaluate", "run", "--refit", "--json"])
    assert json.loads(capsys.readouterr().out) == {"test": read_run_json()["refit"]["test"]}
    assert main(["plot", "run", "-o", "run.svg"]) == 0 and "<svg" in Path("run.svg").read_text()


def test_evaluate_requires_task_flag_for_python_api_run(capsys):
    result = quick_fit(small_task(val=0.3), run_dir="run")
    assert main(["evaluate", "run"]) == 1 and "--task" in capsys.readouterr().err
    assert main(["evaluate", "run", "--task", "digits"]) == 1 and "does not fit" in capsys.readouterr().err
    main(["evaluate", "run", "--task", "mine.py:task"])
    assert f"test: loss {result.test['loss']:.6g}" in capsys.readouterr().out


def test_compare_writes_table_and_figure_and_reuses_runs(capsys):
    command = ["compare", "mine.py:task", "--patience", "1", "3", "--seeds", "2", "--max-epochs", "8"]
    assert main(command) == 0 and "Recommended: " in capsys.readouterr().out
    assert main([*command, "--rule", "Trend()", "--json"]) == 0
    assert [setting["name"] for setting in json.loads(capsys.readouterr().out)["settings"]][-1] == "Trend()"
    (run_dir,) = Path("runs/mine").iterdir()
    assert len((run_dir / "compare.csv").read_text().splitlines()) == 6 and (run_dir / "compare.png").exists()


def test_replay_matches_original_stop(capsys):
    main(
        [
            "train",
            "mine.py:task",
            "--run-dir",
            "run",
            "--patience",
            "3",
            "--monitor",
            "accuracy",
            "--no-curves",
        ]
    )
    capsys.readouterr()
    main(["replay", "run", "--patience", "3", "--json"])
    (rule,) = json.loads(capsys.readouterr().out)["rules"]
    assert (rule["stopped_check"], rule["best_score"]) == (
        read_run_json()["stopped_epoch"],
        read_run_json()["best_score"],
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train mnst", "digits, mnist"),
        ("train --patience 0", "at least 1"),
        ("train --patience many", "invalid number"),
        ("train --patience 2 --rule Trend()", "not allowed"),
        ("train --rule Trnd()", "no rule 'Trnd'"),
        ("train --monitor f1", "loss, accuracy"),
        ("train --run-dir mine.py", "Cannot write"),
        ("train --epochs 3", "unrecognized"),
        ("train nothing.py:task", "no file"),
        ("train mine.py", "FILE.py:FUNCTION"),
        ("train mine.py:tusk", "no function 'tusk'"),
        ("train mine.py:other", "must be a Task"),
        ("train mine.py:task --preset classic", "Only the reference"),
        ("evaluate nowhere", "no settings.json"),
        ("plot nowhere", "no history.csv"),
        ("compare digits --plateau", "plateau"),
    ],
)
def test_usage_error_prints_at_most_two_lines(command, message, capsys):
    with pytest.raises(SystemExit) as exc_info:
        sys.exit(main(command.split()))
    error = capsys.readouterr().err
    assert exc_info.value.code and message in error and len(error.splitlines()) <= 2


def test_usage_error_during_training_prints_one_line():
    process = run_python(
        "-m", "ignite_es", "train", "--rule", "GeneralizationLoss(5)", "--monitor", "accuracy", check=False
    )
    assert process.returncode == 1 and len(process.stderr.splitlines()) == 1


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_to_process_group_leaves_resumable_run(signal_number):
    loader = "DataLoader(TensorDataset(*create_samples(4000)), 8, shuffle=True, num_workers=1)"
    imports = "from tests.helpers import *\nfrom torch.utils.data import *\n"
    Path("slow.py").write_text(f"{imports}def task(): return small_task(train={loader})\n")
    flags = [
        "train",
        "slow.py:task",
        "--run-dir",
        "run",
        "--resume",
        "--patience",
        "none",
        "--eval-every-steps",
        "50",
        "--no-curves",
    ]
    command = [sys.executable, "-m", "ignite_es", *flags]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
    ) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal_number)
        _, error = process.communicate(timeout=60)
    assert (process.returncode, read_run_json()["reason"]) == (
        130 if signal_number == signal.SIGINT else -signal_number,
        "interrupted",
    ), error.decode()
    assert main([*flags, "--max-epochs", "1"]) == 0 and read_run_json()["reason"] == "max_epochs"


STATEFUL_TASK_SOURCE = """
import os
from torch.utils.data import DataLoader, TensorDataset
from tests.helpers import create_samples, small_task
IMPORTING_PROCESS = os.getpid()
class Samples(TensorDataset):
    def __getitem__(self, index):
        assert os.getpid() == IMPORTING_PROCESS
        return super().__getitem__(index)
def task():
    loader = DataLoader(Samples(*create_samples(32)), 16, num_workers=1, multiprocessing_context="forkserver")
    return small_task(train=loader)
"""


def test_workers_do_not_share_task_file_module_state():
    Path("stateful.py").write_text(STATEFUL_TASK_SOURCE)
    output = run_python(
        "-m", "ignite_es", "train", "stateful.py:task", "--max-epochs", 1, "--no-curves"
    ).stdout
    assert "Stopped at epoch 1" in output


DATA_DIR_TASK_SOURCE = """
from tests.helpers import load, small_task
def task(data_dir): return small_task(train=load(f"{data_dir}/data.pt"), val=0.3)
"""


def test_runs_on_different_data_are_not_reused(capsys):
    def run_command(command):
        exit_code, (out, error) = main(command.split()), capsys.readouterr()
        return error if exit_code else out

    Path("mine.py").write_text(DATA_DIR_TASK_SOURCE)
    Path("data").mkdir()
    compare_command = "compare mine.py:task --data-dir data --seeds 1 --max-epochs 2 --patience 1"
    outputs = []
    for seed in (0, 1):
        torch.save(create_samples(100, seed), "data/data.pt")
        outputs.append(run_command(compare_command))
        assert "Resuming" not in run_command(
            "train mine.py:task --data-dir data --resume --max-epochs 2 --no-curves"
        )
        if seed == 0:
            run_command("train mine.py:task --data-dir data --run-dir run --max-epochs 2 --no-curves")
            assert f"validation: loss {read_run_json()['best_score']:.6g}" in run_command("evaluate run")
    assert "-2/compare.csv" in outputs[1] and run_command(compare_command).endswith("-2/compare.png\n")
    assert "a change in the training data's values" in run_command("evaluate run")
    assert "validation: loss" in run_command("evaluate run --same-task")


def test_compare_matches_default_train(capsys):
    Path("mine.py").write_text("from tests.helpers import small_task\ndef task(): return small_task()")
    main(["train", "mine.py:task", "--run-dir", "real", "--max-epochs", "25", "--no-verbose"])
    main(["compare", "mine.py:task", "--min-gain", "0.1", "--seeds", "1", "--max-epochs", "25", "--json"])
    (trial,) = json.loads(capsys.readouterr().out)["settings"][-1]["trials"]
    expected = json.loads(Path("real/result.json").read_text())
    assert all(trial[name] == expected[name] for name in ("stopped_epoch", "best_score", "test"))
