import json
import math
from pathlib import Path

import pytest
from tensorboard.summary import Writer
from torch.utils.tensorboard import SummaryWriter

from ignite_es import UsageError
from ignite_es.analysis.logs.log import read_log
from ignite_es.analysis.replay import replay

LOSSES = [0.5, 0.25, 0.75]
RECORDS = [{"epoch": epoch, "loss": 9, "val_loss": loss} for epoch, loss in enumerate(LOSSES, 1)]


def write_and_read_log(text, name="log.csv", **options):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_log(name, **options)


@pytest.mark.parametrize(
    "text",
    [
        "epoch,loss,val_loss\n0,9,0.5\n1,8,0.25\n2,7,0.75\n",
        "\ufeffEpoch\tTrain Loss\tValidation Loss\r\r\n1\t9\t0.5\r\r\n2\t8\t0.25\r\r\n3\t7\t0.75",
        "My run of 2020\n\nepoch;VAL_LOSS\n1;0,5\n;\n2;0,25\n\n3;0,75\n",
        "  epoch,  val/loss\n  1,  0.5\n  2,  0.25\n  epoch,  val/loss\n  3,  0.75\n",
        "step,train_loss,val_loss_step,val_loss_epoch\n1,9,,\n1,,3,\n1,,,0.5\n2,8,,\n2,,,0.25\n3,,,0.75\n",
        ",val_loss,note\n0,tensor(0.5),a\n1,[0.25],b\n2,0.75,c\n",
        "Wall time,Step,Value\n1.7e9,1,0.5\n1.8e9,2,0.25\n1.9e9,3,0.75\n",
        "0.5\n0.25\n0.75\n",
        "epoch,val_loss,lr\n1,0.5,1\n2,0.25,1\n3,0.75,1\n4,0.",
        json.dumps(RECORDS),
        "\n".join(map(json.dumps, RECORDS)) + '\n{"epoch": 4, "val_',
        json.dumps({"loss": [9, 8, 7], "val_loss": LOSSES}),
        json.dumps({"best": 1, "log_history": [{"loss": 9}, *({"eval_loss": loss} for loss in LOSSES)]}),
    ],
)
def test_all_log_formats_yield_same_scores(text):
    log = write_and_read_log(text)
    assert (log.scores.tolist(), log.mode) == (LOSSES, "min")


def test_nan_counts_as_check_and_empty_cell_does_not():
    scores = write_and_read_log("step,val_loss\n1,0.5\n2,\n3,nan\n4,0.25\n").scores
    assert len(scores) == 3 and math.isnan(scores[1])


def write_scalars(log_dir="tb"):
    with SummaryWriter(log_dir) as writer:
        for step, loss in enumerate(LOSSES):
            writer.add_scalar("loss/train", 9, step)
            writer.add_scalar("loss/validation", loss, step)


def test_reads_tensorboard_scalars_and_tensor_summaries():
    write_scalars()
    for split, losses in (("train", [9, 8, 7]), ("validation", LOSSES)):
        writer = Writer(f"keras/{split}")
        for step, loss in enumerate(losses):
            writer.add_scalar("epoch_loss", loss, step)
        writer.close()
    assert read_log("tb").scores.tolist() == read_log("keras").scores.tolist() == LOSSES


def test_corrupt_event_file_raises():
    write_scalars()
    (file,) = Path("tb").iterdir()
    file.write_bytes(file.read_bytes().replace(b"\x00\x00\x80>", b"\x00\x00\x80="))  # 0.25 as a float32.
    with pytest.raises(UsageError, match="damaged"):
        read_log("tb")


RESUMED_LOG = "epoch,val_loss\n1,9\n2,8\n3,7\n4,6\n3,5\n4,4\n5,3\n"


@pytest.mark.parametrize(
    ("part", "scores"), [(None, [5, 4, 3]), (1, [9, 8, 7, 6]), ("joined", [9, 8, 5, 4, 3])]
)
def test_counter_reset_splits_log_and_adds_note(part, scores):
    log = write_and_read_log(RESUMED_LOG, part=part)
    assert log.scores.tolist() == scores and "2 parts (4, 3 checks). Using" in log.notes[0]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("val/box_loss,val/cls_loss\n1,2\n", {}, "'val/box_loss', 'val/cls_loss'"),
        ("loss,accuracy\n1,2\n", {}, "no clear validation loss"),
        ("val_loss\n1\n", {"monitor": "val_los"}, "no column 'val_los'.*'val_loss'"),
        ("quality\n1\n", {}, "--mode"),
        ("epoch,val_loss\n1,2\n2,oops\n", {}, "'oops' in row 3"),
        ("epoch;val_loss\n1;1,234\n2;1,100\n", {}, "decimals or thousands"),
        ("epoch,val_loss\n1,2\n2,1\n1,2\n", {"part": "joined"}, "not a resume"),
        (RESUMED_LOG, {"part": 3}, "from 1 to 2"),
        ("", {}, "no rows"),
        ("val_loss\n1\n".encode("utf-16"), {}, "UTF-8"),
        ("// note\n[1, 2]", {"name": "log.json"}, "Line 1 is not valid JSON"),
    ],
)
def test_ambiguous_or_invalid_log_raises(text, options, message):
    with pytest.raises(UsageError, match=message):
        write_and_read_log(text, **options)


def test_log_exceeding_size_limit_raises(monkeypatch):
    monkeypatch.setattr("ignite_es.analysis.logs.readers.MAX_TEXT_MB", 1e-5)
    with pytest.raises(UsageError, match="larger than"):
        write_and_read_log(RESUMED_LOG)


def test_real_logs_match_index(real_data):
    if not (real_data / "logs").exists():
        pytest.skip("IGNITE_ES_DATA has no logs directory")
    for name, expected in json.loads((real_data / "logs/index.json").read_text()).items():
        log_dir, columns = real_data / "logs" / name, (expected["metric"] or "").split("+")
        if len(columns) > 1:  # index.json sums a detector's losses, but the user must select one.
            with pytest.raises(UsageError, match=columns[0]):
                read_log(log_dir)
        if name == "lightning-validate-after-fit":  # index.json counts an epoch that was never trained.
            expected["checks"] -= 1
        parts = [None]
        if "restart" in name:  # index.json concatenates the log segments.
            notes = read_log(log_dir, columns[0]).notes
            parts = range(1, 1 + int(notes[0].split(" parts")[0].split()[-1]))
        monitors = columns if len(columns) > 1 else [None]
        scores = [s for part in parts for s in sum(read_log(log_dir, m, part=part).scores for m in monitors)]
        best = min(filter(math.isfinite, scores))
        assert (len(scores), scores.index(best) + 1) == (expected["checks"], expected["best_check"]), name
        assert best == pytest.approx(expected["best_value"]), name
        if parts == monitors:
            assert replay(log_dir).best_check == expected["best_check"], name
