"""Tables inside text, progress bars, stray scores, damaged files and the limits on a log."""

import json
from pathlib import Path

import pandas as pd
import pytest
from torch.utils.tensorboard import SummaryWriter

from ignite_es import UsageError
from ignite_es.analysis.logs.log import read_log
from ignite_es.analysis.replay import replay
from ignite_es.rules import parse_rule

LOSSES = [0.91, 0.52, 0.43, 0.64]


def read_text_log(text, name="train.log", **options):
    Path(name).write_text(text)
    return read_log(name, **options)


def format_rows(template, losses=LOSSES):
    return "".join(template.format(n=n, loss=loss) + "\n" for n, loss in enumerate(losses, 1))


@pytest.mark.parametrize(
    ("header", "row", "footer"),
    [
        ("| Train Loss | Epoch | Val Loss |\n|:--:|--|--|", "| No log | {n} | **{loss}** |", "- torch 2.4"),
        ("┃ epoch ┃ val loss ┃\n┡━━━╇━━━┩", "│ {n} │ {loss} │", "└───┴───┘"),
        ("```csv\nepoch,val_loss", "{n},{loss}", "```\nIs this overfitting?"),
        ("epoch  cp  valid loss  dur\n-----  --  ----------  ---", "    {n}            {loss}  0.1", ""),
        ("train loss   val loss", "  1.500000   {loss}\nSaving model", "Finished in 3 minutes"),
        ("epoch loss val_loss", "{n} 1.5 {loss}\nValidation loss improved", ""),
        ("epoch  loss  val_loss", "{n}  1.5  {loss}  new best model saved", ""),
        ("Epoch  Train Loss  Val Loss", "{n}  1.5  {loss}  <-- best", ""),
        ("Epoch\t\tLoss\t\tVal loss\t\tA\t\tB", "{n}\t1.5\t{loss}\t7\t8", ""),
        ("epoch     val_loss  time", "{n}/4       {loss}      00:05", ""),
    ],
)
@pytest.mark.parametrize("preamble_line_count", [0, 40])
def test_reads_table_inside_text(header, row, footer, preamble_line_count):
    preamble = "A run with seed 3\n\n" * preamble_line_count
    assert read_text_log(f"{preamble}{header}\n{format_rows(row)}{footer}\n").scores.tolist() == LOSSES


def test_reads_printed_dataframe_unless_it_omits_rows():
    frame = pd.DataFrame({"train loss": 1.5, "val_loss": LOSSES})
    assert read_text_log(frame.to_string() + "\n").scores.tolist() == LOSSES
    with pytest.raises(UsageError, match=r"'\.\..*not a number"):
        read_text_log(pd.concat([frame] * 5, ignore_index=True).to_string(max_rows=6) + "\n")


def test_row_that_does_not_fit_its_header_is_rejected():
    with pytest.raises(UsageError, match="row 3, which is not a number"):
        read_text_log("epoch loss val_loss\n1 1.5 0.9\n2 0.5\n3 1.5 0.4\n")


def test_repeated_header_without_counter_starts_a_part():
    text = "loss  val_loss\n1.5  7.0\n1.5  8.0\n\nloss  val_loss\n" + format_rows("1.5  {loss}")
    assert read_text_log(text).scores.tolist() == LOSSES
    assert read_text_log(text, part="joined").scores.tolist() == [7, 8, *LOSSES]


def test_alternating_tables_are_rejected():
    with pytest.raises(UsageError, match="alternate"):
        read_text_log(format_rows("Epoch  box_loss  Size\n{n}  1.5  640\nImages  mAP50  R\n107  {loss}  0.1"))


def format_progress_bars(scores_by_epoch, is_killed=False):
    """`None` is an epoch without validation."""
    lines, postfix = [], ""
    for epoch, score in enumerate([*scores_by_epoch, *[9] * is_killed]):
        lines += [f"Epoch {epoch}: {percent}%|#| 1/2 [00:01{postfix}]" for percent in (0, 50, 100)]
        if score is not None:
            lines.append("Validation DataLoader 0:  50%|#| 1/2 [00:01]")
        if score not in (None, 9):
            postfix = f", val_loss={score}"
            lines += [f"Epoch {epoch}: {percent}%|#| 2/2 [00:01{postfix}]" for percent in (100, 100, 0)]
    return "\r".join(lines) + "\n"


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("scores", [LOSSES, [0.9, 0.5, 0.5, 0.6], [None, 0.9, None, 0.5, None, 0.6, None]])
def test_score_that_a_progress_bar_repeats_counts_once(scores, is_killed):
    log = read_text_log(format_progress_bars(scores, is_killed))
    assert log.scores.tolist() == [score for score in scores if score]


def test_progress_bar_over_the_epochs():
    text = format_rows("{n}0%|#| {n}/10 [00:01, val_loss={loss}]\r" * 2)
    assert read_text_log(text).scores.tolist() == LOSSES


@pytest.mark.parametrize("prefix", ["", "Epoch {n} "])
def test_running_score_on_a_progress_bar_is_rejected(prefix):
    text = format_rows("".join(f"{prefix}{p}%|#| [val_loss={{loss}}{p}]\r" for p in (33, 66, 100)))
    with pytest.raises(UsageError, match="several times"):
        read_text_log(text)


def test_scores_outside_the_epochs_are_left_out_with_notes():
    log = read_text_log("val_loss: 6.0\n" + format_rows("Epoch {n}/4\nval_loss: {loss}") + "val_loss: 0.1\n")
    assert (log.scores.tolist(), len(log.notes)) == (LOSSES, 2)


def test_epoch_may_follow_its_score():
    log = read_text_log(format_rows("val_loss: {loss}\nEpoch {n} done"))
    assert (log.scores.tolist(), log.epochs.tolist()) == (LOSSES, [1, 2, 3, 4])


def test_summary_of_the_best_epoch_is_no_check():
    text = format_rows("Epoch {n} Vali Loss: {loss} Test Loss: 1.5") + "Best epoch: 3, Vali Loss: 0.43\n"
    assert read_text_log(text).scores.tolist() == LOSSES


@pytest.mark.parametrize(
    "line",
    [
        "[{n}/4] val_loss: {loss}\nSaving ckpt/epoch={n}-val_loss=0.1.ckpt",
        "Ep {n} val_loss: {loss}",
        "Epoch {n}: 100%|#| 4/4 [00:00<00:00, 9.1it/s, loss_step=1.470, val_loss_epoch={loss}]",
        "Epoch {n} val_loss={loss}: 100%|#| 4/4 [00:00<00:00, 9.1it/s]",
        "100%|#| 4/4 [00:00<00:00, 9.1it/s]{{'eval_loss': '{loss}', 'epoch': '{n}'}}",
    ],
)
def test_reads_the_epoch_of_each_score(line):
    log = read_text_log(format_rows(line))
    assert (log.scores.tolist(), log.epochs.tolist()) == (LOSSES, [1, 2, 3, 4])


@pytest.mark.parametrize(
    "line",
    [
        "Epoch {n}/4\nTime per epoch: 3{n} s\nval_loss: {loss}",
        "Epoch {n}/4\nEpoch 0000{n}: reducing the learning rate\nval_loss     : {loss}..",
        "Resuming from epoch 0\nNew best of val_loss: 0.{n}\nEpoch[{n}] Metrics -- val_loss: {loss}",
    ],
)
def test_other_mentions_of_an_epoch_are_ignored(line):
    log = read_text_log(format_rows(line), monitor="val_loss")
    assert (log.scores.tolist(), log.epochs.tolist()) == (LOSSES, [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("header", "line", "summary"),
    [
        ("", "Epoch {n}0, val_loss: {loss}", "Stopping at epoch 44\nLoaded the best model, val_loss: 0.1"),
        ("", "[{n}00] val_loss: {loss}", "Best iteration:\n[312] val_loss: 0.1"),
        ("No.,val_loss\n", "{n},{loss}", "Average,0.625"),
        ("epoch,val_loss\n", "{n},{loss}", ",0.625"),
    ],
)
def test_summary_is_no_check(header, line, summary):
    assert read_text_log(f"{header}{format_rows(line)}{summary}\n").scores.tolist() == LOSSES


@pytest.mark.parametrize(
    "line",
    [
        "Fold {n}: val_loss {loss}",
        "Fold {n} Epoch {n} val_loss: {loss}",
        "Trial {n} complete\nval_loss: {loss}",
    ],
)
def test_scores_of_several_runs_are_no_curve(line):
    with pytest.raises(UsageError, match="several runs"):
        read_text_log(format_rows(line))


def test_progress_bar_with_several_validations_per_epoch():
    bar = "Validation: 100%|#| 2/2 [00:01]\rEpoch {epoch}: {percent}%|#| 1/2 [00:01, val_loss={loss}]\r"
    scores = [0.9, 0.5, 0.4, 0.4, 0.6, 0.7]
    lines = [bar.format(epoch=n // 2, percent=50, loss=loss) for n, loss in enumerate(scores)]
    assert read_text_log("".join(lines)).scores.tolist() == scores


def test_percentage_is_no_epoch():
    assert read_text_log(format_rows("Epoch:  {n}0%|#| {n}/10 [00:01]\nval_loss: {loss}")).epochs is None


def test_validation_before_training_is_at_epoch_0():
    rows = "".join(f"{n},{4 * n},{loss}\n" for n, loss in enumerate(LOSSES))
    assert read_text_log("epoch,step,val_loss\n" + rows).epochs.tolist() == [0, 1, 2, 3]


def test_sanity_check_and_repeated_best_row_are_no_checks():
    text = "[1] val_loss: 0.1\n" + format_rows("[{n}] val_loss: {loss}") + "[3] val_loss: 0.43\n"
    assert read_text_log(text).scores.tolist() == LOSSES


def test_interleaved_runs_are_rejected():
    with pytest.raises(UsageError, match=r"several runs.*'fold'"):
        read_text_log("epoch,fold,val_loss\n" + format_rows("{n},1,{loss}\n{n},2,1.5"))


@pytest.mark.parametrize("prefix", ["10:00:00 - dev - INFO - ", "INFO:eval:", "[INFO] [app.val] "])
def test_name_of_the_only_logger_is_no_split(prefix):
    training = prefix + "Epoch {n} loss: 1.5 acc: 0.5"
    with pytest.raises(UsageError, match="no clear validation loss"):
        read_text_log(format_rows(training))
    log = read_text_log(format_rows(training + "\n" + prefix + "val_loss: {loss}"))
    assert log.scores.tolist() == LOSSES


def test_loggers_that_are_named_after_their_splits():
    text = format_rows("| INFO | train | epoch {n} | loss 1.5\n| INFO | valid | epoch {n} | loss {loss}")
    assert read_text_log(text).scores.tolist() == LOSSES


@pytest.mark.parametrize(
    ("header", "row", "ending"),
    [
        ("step,eval_loss\n", "{n},{loss}", "4,0.01\n4,0.02\n"),
        (",step,eval_loss\n", "{n},{n},{loss}", "5,4,0.01\n"),
        ("epoch,step,val_loss\n", "{n},{n}9,{loss}", "5,50,0.01\n"),
        ("epoch,step,loss,val_loss\n", "{n},{n}8,,{loss}\n{n},{n}9,1.5,", "5,50,,0.01\n"),
        ("epoch,step,train_loss,val_loss\n", "{n},{n},,{loss}\n{n},{n},1.5,", f"5,5,,{min(LOSSES)}\n"),
        ("", "Train loss: 1.5\nValidation loss: {loss}", "Testing\nValidation loss: 0.01\n"),
    ],
    ids=[
        "same step",
        "row numbers",
        "next step",
        "step after a training row",
        "one step per epoch",
        "no counter",
    ],
)
def test_evaluations_after_training_are_no_checks(header, row, ending):
    log = read_text_log(header + format_rows(row) + ending)
    assert log.scores.tolist() == LOSSES
    assert "no training precedes" in log.notes[0]


def test_last_check_of_a_killed_run_needs_no_training_metric():
    rows = format_rows("{n},{n},,{loss}\n{n},{n},1.5,")
    log = read_text_log(f"epoch,step,train_loss,val_loss\n{rows}5,5,,0.01\n")
    assert log.scores.tolist() == [*LOSSES, 0.01]


@pytest.mark.parametrize(
    "line",
    [
        "EPOCH {n}:\nLOSS train 1.5 valid {loss}",
        "Epoch {n} | Loss: train=1.5, val={loss} | Acc: train=0.1, val=0.2",
        "Epoch {n} train_loss 1.5 val_loss {loss}\nEpoch {n} train_loss 1.5 val_loss {loss}",
    ],
)
def test_shared_metric_names_and_duplicate_lines(line):
    assert read_text_log(format_rows(line)).scores.tolist() == LOSSES


def test_improvement_messages_replace_the_plain_line():
    names = ["New best val loss", "New best val loss", "val loss", "Improved val loss"]
    text = "".join(
        f"Epoch {n}: {name}: {loss}\n" for n, (name, loss) in enumerate(zip(names, LOSSES, strict=True), 1)
    )
    assert read_text_log(text).scores.tolist() == LOSSES


def test_messages_about_the_best_score_are_no_curve():
    text = format_rows("Epoch {n} val_mae: {loss}\nVal loss decrease from 9.5 to 1.5\nBest val_mae: 0.1")
    assert read_text_log(text).scores.tolist() == LOSSES
    with pytest.raises(UsageError, match="no clear validation loss"):
        read_text_log(format_rows("Epoch {n}: new best val loss: {loss}"))


def test_line_that_quotes_an_earlier_check_is_no_restart():
    lines = format_rows("Epoch {n} val_loss: {loss}").splitlines(keepends=True)
    lines.insert(3, f"No improvement for 2 epochs (see epoch 1, val_loss {LOSSES[0]})\n")
    assert read_text_log("".join(lines)).scores.tolist() == LOSSES


def test_validation_bar_needs_an_explicit_monitor_and_must_be_finished():
    bar = "Epoch {n}\nValid: 100%|##| 9/9 [00:02<00:00, 4.2it/s, loss={loss}]"
    text = format_rows(bar) + bar.replace("100%", " 33%").format(n=5, loss=0.01) + "\n"
    with pytest.raises(UsageError, match="score of one batch"):
        read_text_log(text)
    assert read_text_log(text, monitor="val_loss").scores.tolist() == LOSSES


@pytest.mark.parametrize(
    "line",
    [
        '{{"train/loss": 1.5, "_step": {n}0}}\n{{"val/loss": {loss}, "epoch": {n}, "_step": {n}1}}',
        '{{"mode": "train", "epoch": {n}, "loss": 1.5}}\n{{"mode": "val", "epoch": {n}, "loss": {loss}}}',
        "Epoch {n}/4\nval_loss: {loss} (best: 0.91 at epoch 1)",
        "[ Valid | 00{n}/004 ] loss = {loss}\n[ Valid | 00{n}/004 ] loss = {loss} -> best",
        '{{"a - val_loss": {loss}, "a - val_loss__MIN": 0.1, "a - val_loss__MAX": 9.5}}',
    ],
    ids=["epoch on validation rows", "split in JSON", "best epoch on the line", "labeled fraction", "range"],
)
def test_every_check_is_read(line):
    assert read_text_log(format_rows(line)).scores.tolist() == LOSSES


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("epoch,loss\n3,0.1\n4,0.2\n5,0.3\n6,0.4\n2,0.5\n1,0.6\n", "out of order"),
        (format_rows("Train net output #0: loss = 1.5\nTest net output #1: loss = {loss}"), "its own name"),
        (format_rows("loss: {loss}\nloss: {loss}"), "several times"),
        (
            "".join(
                f"Epoch {n} train_loss: 1.5\n" + f"Saving, loss: 0.{9 - n}\n" * (n < 4) for n in range(1, 9)
            ),
            "only for a new best",
        ),
    ],
    ids=["sorted by score", "two splits", "printed twice", "improvements only"],
)
def test_scores_that_are_no_curve_are_rejected(text, cause):
    with pytest.raises(UsageError, match=cause):
        read_text_log(text, monitor="loss")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Epoch {n}: loss 1.5 (val {loss})", "unclear which number"),
        ("Epoch {n}, Train Loss: 1.5, Val: 0.81, Test: 0.80", "no clear validation loss"),
    ],
)
def test_unnamed_validation_number_needs_a_monitor(line, cause):
    with pytest.raises(UsageError, match=cause):
        read_text_log(format_rows(line))


def test_message_about_the_best_model_is_no_epoch_heading():
    lines = format_rows("train_loss: 1.5, val_loss: {loss}").splitlines(keepends=True)
    for epoch in (2, 1):
        lines.insert(epoch, f"Saved best model at epoch {epoch}\n")
    assert read_text_log("".join(lines)).scores.tolist() == LOSSES


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("step,val_loss\n" + format_rows("{n}0,{loss}\n{n}5,{loss}"), "several times"),
        ("step,val_loss\n" + format_rows("{n}0,0.0\n{n}5,{loss}"), "placeholder"),
        ("step,val_loss\n" + format_rows("{n}0,-1\n{n}5,{loss}"), "placeholder"),
        ("step,val_loss\n" + format_rows("{n}0,nan\n{n}5,{loss}"), "placeholder"),
        (format_rows("Val Epoch: {n} [0/79] Loss: {loss}"), "one batch"),
        ("epoch,val_total,val_cls_loss\n" + format_rows("{n},{loss},0.1"), "mode of 'val_total'"),
        (
            "".join(
                f"Epoch {n}\nVal loss" + (f" improved to 0.{9 - n}\n" if n in (1, 2, 4) else f": 0.9{n}\n")
                for n in range(1, 8)
            ),
            "in other words",
        ),
        (
            "".join(f"Epoch {n}\neval_loss = 0.{n}\n" + "eval_loss = 1.5\n" * (n < 5) for n in range(1, 14)),
            "several times",
        ),
    ],
    ids=[
        "carried forward",
        "zeros",
        "minus one",
        "nan",
        "first batch",
        "component",
        "other wording",
        "test after an improvement",
    ],
)
def test_implausible_scores_are_rejected(text, cause):
    with pytest.raises(UsageError, match=cause):
        read_text_log(text)


def test_loss_can_converge_to_zero():
    losses = [0.9, 0.5, 0.2, 0.01, 0.0, 0.0]
    assert read_text_log("epoch,val_loss\n" + format_rows("{n},{loss}", losses)).scores.tolist() == losses


@pytest.mark.parametrize("header", ["# epoch lr val_loss val_acc", "# lr val_loss val_acc"])
def test_number_sign_is_a_comment_or_a_column(header):
    assert read_text_log(f"{header}\n" + format_rows("{n} 0.001 {loss} 0.5")).scores.tolist() == LOSSES


def test_header_with_more_words_than_cells_is_rejected():
    with pytest.raises(UsageError, match="5 words"):
        read_text_log("epoch learning rate val_loss val_acc\n" + format_rows("{n} 0.001 {loss} 0.5"))


@pytest.mark.parametrize("counter", ["Round {n}:", "Época {n}/4,", "10:0{n}:00 E0{n}", "第{n}轮"])
def test_restart_of_an_unnamed_counter(counter):
    line = counter + " train_loss=1.5 val_loss={loss}"
    log = read_text_log(format_rows(line, [0.8, 0.7, 0.6]) + format_rows(line))
    assert log.scores.tolist() == LOSSES
    assert "2 parts" in log.notes[0]


def test_wait_count_is_no_counter():
    lines = (f"val_loss: 0.{9 - n} (wait {count})\n" for n, count in enumerate([0, 1, 2, 0, 1, 2, 3]))
    assert len(read_text_log("".join(lines)).scores) == 7


def test_loss_in_a_run_name_does_not_set_the_mode():
    with pytest.raises(UsageError, match="Cannot infer the mode"):
        read_text_log("Step,dice_loss - val_acc\n" + format_rows("{n},{loss}"))


def test_nul_padding_ends_the_log():
    text = format_rows("Epoch {n} val_loss: {loss}")
    assert read_text_log(text + "Epoch 5 val_loss: 0" + "\0" * 99).scores.tolist() == LOSSES
    with pytest.raises(UsageError, match="Row 5 has a NUL byte"):
        read_text_log(text + "\0" * 99 + text)


def test_large_event_file_is_verified_and_may_end_in_nul_padding():
    with SummaryWriter("tb") as writer:
        writer.add_text("notes", "x" * 2_000_000)
        for step, loss in enumerate([0.5, 0.25]):
            writer.add_scalar("val_loss", loss, step)
    (file,) = Path("tb").iterdir()
    contents = file.read_bytes()
    for cut_byte_count, expected in ((0, [0.5, 0.25]), (7, [0.5])):
        file.write_bytes(contents[: len(contents) - cut_byte_count] + b"\0" * 99)
        assert read_log("tb").scores.tolist() == expected
    file.write_bytes(contents.replace(b"\x00\x00\x80>", b"\x00\x00\x80="))  # 0.25 as a float32.
    with pytest.raises(UsageError, match="damaged"):
        read_log("tb")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("val_loss" + ",a" * 2000 + "\n" + "1\n1,2\n" * 2000, "shorter than the header"),
        ("val_loss" + ",a" * 10_001 + "\n1,2\n", "10,000 columns"),
        (json.dumps([{f"m{index}": 1} for index in range(10_001)]), "10,000 columns"),
        (json.dumps({f"m{index}": [1] for index in range(10_001)}), "10,000 columns"),
    ],
    ids=["short rows", "table", "records", "lists"],
)
def test_log_past_a_limit_is_rejected(text, message):
    with pytest.raises(UsageError, match=message):
        read_text_log(text)


def test_rule_length_is_limited():
    longest_rule = "Auto|" * 199 + "Auto"
    assert replay(read_text_log(format_rows("{loss}")), rules=longest_rule).best_check == 3
    with pytest.raises(UsageError, match="at most 1,000 characters"):
        parse_rule(longest_rule + "|Auto")


@pytest.mark.parametrize("curves", [([4, 3, 2], [4, 3, 2, 1, 5]), ([4, 1, 2], [4, 1, 2, 3, 4])])
def test_mean_of_folds_that_is_too_short_is_rejected(curves):
    for name, losses in zip("ab", curves, strict=True):
        Path(name).write_text("epoch,val_loss\n" + format_rows("{n},{loss}", losses))
    with pytest.raises(UsageError, match="3 to 5 checks"):
        replay(["a", "b"], patience=2)


def test_hard_public_logs(real_data):
    if not (log_directory := real_data / "hard-logs").exists():
        pytest.skip("IGNITE_ES_DATA has no hard-logs")
    for name, entry in json.loads((log_directory / "index.json").read_text()).items():
        path = log_directory / name / entry["file"]
        if name == "yolo-console":
            with pytest.raises(UsageError, match="alternate"):
                read_log(path, entry["metric"])
            continue
        report = replay(path, monitor=entry["metric"])
        actual = len(report.log.scores), report.best_check, report.best_score
        assert actual == (entry["checks"], entry["best_check"], entry["best_value"]), name


def test_transposed_table_is_named_as_the_cause():
    with pytest.raises(UsageError, match="transpose"):
        read_text_log(",0,1,2\nloss,0.9,0.8,0.7\nval_loss,0.9,0.8,0.85\n", name="log.csv")
