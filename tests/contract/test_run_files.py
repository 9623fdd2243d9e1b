"""The documented names in a run's files, which other programs read."""

import csv
import json
from pathlib import Path

import pytest
import torch

from ignite_es import EarlyStopping
from tests.helpers import quick_fit, read_curves


@pytest.fixture
def result():
    return quick_fit(
        run_dir="run", stopping=EarlyStopping(average=True, plateau=True), refit=True, curves=True
    )


def test_result_json_has_the_documented_keys_with_the_values_of_the_result(result):
    record = json.loads(Path("run/result.json").read_text())
    names = (
        "reason why stopped_epoch best_epoch best_check best_score monitor best_weights test train_seconds"
    )
    assert {name: record[name] for name in names.split()} == {
        name: getattr(result, name) for name in names.split()
    }
    expected_refit = {name: getattr(result.refit, name) for name in ("epochs", "steps", "test")}
    assert record["refit"] == expected_refit | {"checkpoint": "refit.pt", "validated": False}
    assert record["best_checkpoint"] == "best.pt"


def test_history_csv_has_the_documented_columns_with_the_values_of_the_result(result):
    with Path("run/history.csv").open(newline="") as file:
        rows = [{name: float(cell) for name, cell in row.items()} for row in csv.DictReader(file)]
    columns = "check epoch step train_loss train_accuracy val_loss val_accuracy lr score best_score counter"
    assert rows[0].keys() == {*columns.split(), "improved", "average_horizon", "cuts"}
    assert rows == result.history


def test_weight_files_are_plain_state_dicts(result):
    for name in ("best.pt", "refit.pt"):
        assert list(torch.load(Path("run", name), weights_only=True)) == list(result.model.state_dict())


def test_tensorboard_has_the_documented_tags(result):
    tags = {f"{metric}/{split}" for metric in ("loss", "accuracy") for split in ("train", "validation")}
    tags |= {
        "learning_rate",
        "stopping/counter",
        "stopping/best_score",
        "final/best_score",
        "final/test_loss",
    }
    assert tags <= read_curves(result.run_dir).keys()
