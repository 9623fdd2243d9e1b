"""Console output, long-format tables, MLflow runs, truncated logs and cross-validation folds."""

import json
from pathlib import Path

import pytest
from ignite.metrics import Accuracy

from ignite_es import UsageError
from ignite_es.analysis.logs.log import read_log
from ignite_es.analysis.replay import replay
from ignite_es.cli.main import main
from tests.helpers import quick_fit, small_task

LOSSES = [0.91, 0.52, 0.43, 0.64]


def write_log(text, name="train.log"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


@pytest.mark.parametrize(
    "line",
    [
        "Epoch [{n}/4] - Train Loss: 1.5, Valid Loss: {loss}, LR: [0.001]",
        "Epoch {n}/4\n\x1b[1m9/9\x1b[0m [====] - 2s 15us/step - loss: 1.5 - val_loss: {loss} - val_acc: 0.5",
        "2020-01-01 10:00:0{n},123 INFO step {n}00: train loss 1.5000, val loss {loss}",
        "Epoch {n}\n----------\ntrain Loss: 1.5 Acc: 0.7\nval Loss: {loss} Acc: 0.8",
        "| Train | Epoch {n} | Loss=1.5 |\n| Valid | Epoch {n} | Loss={loss} | Best=0.1 |",
        "{{'loss': 1.5, 'epoch': {n}.0}}\n{{'eval_loss': '{loss}', 'eval_runtime': 3.2, 'epoch': {n}.0}}",
        '[12:00:0{n}][valid][INFO] - {{"epoch": {n}, "valid_loss": "{loss}"}}',
        "Epoch {n} | Val acc: 0.8 | Loss: 1.5 | Val Loss: {loss}",
        "Epoch {n} loss: {loss} (val), loss: 1.5 (train)",
        "epoch={n} TrainLoss=1.5 ValLoss=tensor({loss})\nValLoss improved from 0.99 to 0.1, saving",
    ],
)
def test_reads_console_output(line):
    lines = [line.format(n=n, loss=loss) for n, loss in enumerate(LOSSES, 1)]
    log = read_log(
        write_log("\n".join(["Using device: cuda:0", "batch size: 64", *lines, "Test loss: 0.1\n"]))
    )
    assert (log.scores.tolist(), log.mode) == (LOSSES, "min")


def test_per_batch_score_is_rejected():
    text = "".join(f"Epoch {n} | Valid | batch {b}/3 | Loss 0.{b}\n" for n in range(1, 5) for b in (1, 2, 3))
    with pytest.raises(UsageError, match="several times in an epoch"):
        read_log(write_log(text))


@pytest.mark.parametrize(
    "line",
    [
        "Val: Loss 0.1 ({})",
        "Train / Val loss: 0.1 / {}",
        "val_loss: 0.1 -> {}",
        "validation_0-logloss:0.1 validation_1-logloss:{}",
    ],
)
def test_line_with_two_candidate_scores_is_rejected(line):
    with pytest.raises(UsageError, match=r"not a number|several|no clear"):
        read_log(write_log("".join(f"Epoch {n} {line.format(loss)}\n" for n, loss in enumerate(LOSSES))))


def test_reads_long_format_tables():
    melted = "".join(
        f"{n},{name},{v + k}\n" for k, name in enumerate(("val_loss", "loss")) for n, v in enumerate(LOSSES)
    )
    phases = "".join(f"{n},train,1.5\n{n},val,{loss}\n" for n, loss in enumerate(LOSSES))
    for text in ("step,metric,value\n" + melted, "epoch,phase,loss\n" + phases):
        assert read_log(write_log(text, "log.csv")).scores.tolist() == LOSSES


def test_reads_mlflow_run():
    write_log("".join(f"1642780925419 {loss} {n}\n" for n, loss in enumerate(LOSSES)), "run/metrics/val/loss")
    write_log("1642780925419 1.5 0\n", "run/metrics/train_loss")
    assert read_log("run").scores.tolist() == read_log("run/metrics/val/loss").scores.tolist() == LOSSES


@pytest.mark.parametrize(
    ("last_value", "check_count"), [("0.", 3), ("0.6", 3), ("0", 3), ("0.64", 4), ("0.6\n", 4)]
)
@pytest.mark.parametrize("line", ["{},{}", "epoch {} val_loss: {}"])
def test_truncated_last_number_is_ignored(line, last_value, check_count):
    lines = [line.format(n, loss) for n, loss in enumerate([*LOSSES[:3], last_value])]
    log = read_log(write_log("\n".join(["epoch,val_loss", *lines])))
    assert (len(log.scores), any("cut short" in note for note in log.notes)) == (
        check_count,
        check_count == 3,
    )


def test_epoch_reset_with_increasing_step_is_one_run():
    rows = [{"eval_loss": loss, "step": n, "epoch": n % 3 / 2} for n, loss in enumerate(LOSSES, 1)]
    assert read_log(write_log(json.dumps(rows), "state.json")).scores.tolist() == LOSSES


def test_replays_history_with_newline_in_metric_name():
    result = quick_fit(small_task(metrics={"a\nb": Accuracy()}))
    assert replay(result.run_dir).best_check == result.best_check


def test_replay_averages_folds(capsys):
    curves = {"a.csv": [4, 1, 2, 5, 6], "b.csv": [4, 5, 2, 1]}
    for name, losses in curves.items():
        write_log("epoch,val_loss\n" + "".join(f"{n},{loss}\n" for n, loss in enumerate(losses, 1)), name)
    assert main(["replay", *curves, "--mean", "--patience", "1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["checks"], report["best_check"], report["best_score"]) == (4, 3, 2)


def test_public_logs_are_parsed_correctly_or_rejected(real_data):
    if not (log_dir := real_data / "more-logs").exists():
        pytest.skip("IGNITE_ES_DATA has no more-logs")
    rejected = []
    for name, entry in json.loads((log_dir / "index.json").read_text()).items():
        try:
            report = replay(log_dir / name / entry["file"], monitor=entry["metric"], mode=entry["mode"])
        except UsageError:
            rejected.append(name)
        else:
            assert (len(report.log.scores), report.best_check) == (entry["checks"], entry["best_check"]), name
    assert rejected == ["keras3-console-utf16"]


def test_empty_validation_column_is_not_replaced_by_the_training_loss():
    path = write_log("epoch,loss,val_loss\n1,0.5,\n2,0.4,\n3,0.3,\n", "log.csv")
    with pytest.raises(UsageError, match="'val_loss' has no numbers"):
        read_log(path)
    assert read_log(path, "loss").scores.tolist() == [0.5, 0.4, 0.3]
