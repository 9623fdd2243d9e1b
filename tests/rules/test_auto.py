import json
import math
import random
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

from ignite_es import EarlyStopping, UsageError
from ignite_es.analysis.compare import compare
from ignite_es.analysis.replay import replay
from ignite_es.rules import Auto, StoppingPolicy
from tests.helpers import CheckIndexModel, quick_fit, run_scripted_loop, small_task


def find_stop_epoch(
    score_fn, monitor="loss", lr_fn=None, rule=None, checks_per_epoch=1, max_epochs=None, knows_epochs=False
):
    """Return the epoch of the stop. An epoch has 64 steps, and `score_fn` takes a fractional epoch."""
    policy = StoppingPolicy(Auto() if rule is None else rule, monitor, on_nonfinite="miss")
    policy.set_max_checks(max_epochs and max_epochs * checks_per_epoch)
    for check in range(1, (max_epochs or 600) * checks_per_epoch + 1):
        epoch = check / checks_per_epoch
        metrics = {monitor: score_fn(epoch)} | ({"lr": lr_fn(epoch), "is_scheduled": True} if lr_fn else {})
        policy.update(metrics, 0.0, 64 * epoch, math.ceil(epoch) if knows_epochs else None)
        if policy.get_stop_reason():
            return epoch
    return None


def compute_decaying_loss(epoch, time_constant=10):
    return 1 + 2 * math.exp(-epoch / time_constant)


def compute_overfitting_loss(epoch):
    return compute_decaying_loss(epoch, 3) + epoch / 100


def compute_late_loss(epoch):
    """It drops, hardly moves until epoch 12, and then halves."""
    return 1 + 4 * math.exp(-8 * epoch) - min(epoch, 12) / 1e4 - (1 - math.exp(-max(0, epoch - 12) / 5)) / 2


def test_stop_scales_with_convergence_time():
    fast, slow = (find_stop_epoch(partial(compute_decaying_loss, time_constant=value)) for value in (10, 50))
    assert 4.5 < slow / fast < 5.5
    assert compute_decaying_loss(fast) < 1.02 and compute_decaying_loss(slow, 50) < 1.02


def test_lower_min_gain_trains_longer():
    stops = [find_stop_epoch(compute_decaying_loss, rule=Auto(min_gain)) for min_gain in (0.3, 0.1, 0.01)]
    assert stops[0] < stops[1] < stops[2]


@pytest.mark.parametrize("score_fn", [compute_decaying_loss, compute_overfitting_loss, compute_late_loss])
@pytest.mark.parametrize("knows_epochs", [False, True])
@pytest.mark.parametrize("checks_per_epoch", [2, 8, 64])
def test_stop_does_not_depend_on_check_frequency(score_fn, knows_epochs, checks_per_epoch):
    actual, expected = (
        find_stop_epoch(score_fn, checks_per_epoch=count, knows_epochs=knows_epochs)
        for count in (checks_per_epoch, 1)
    )
    assert actual == pytest.approx(expected, abs=1.5)


@pytest.mark.parametrize("score_fn", [compute_decaying_loss, compute_overfitting_loss, compute_late_loss])
def test_stop_does_not_depend_on_the_unit(score_fn):
    expected = find_stop_epoch(score_fn)
    for scale, offset in (1, -1000), (1, -1), (1, 1000), (1e-6, 0):
        assert find_stop_epoch(lambda epoch: scale * score_fn(epoch) + offset) == expected  # noqa: B023
    assert find_stop_epoch(lambda epoch: 100 - 2 * score_fn(epoch), "accuracy") == expected
    psnr_stop = find_stop_epoch(lambda epoch: -10 * math.log10(score_fn(epoch)), "psnr")
    assert psnr_stop == pytest.approx(expected, rel=0.1)


def test_early_pause_is_tolerated_and_constant_loss_stops():
    assert compute_late_loss(find_stop_epoch(compute_late_loss)) < 0.51
    assert find_stop_epoch(lambda _: 0.69) == find_stop_epoch(lambda _: math.nan) == 35


def test_overfitting_stops_after_the_window():
    assert find_stop_epoch(compute_overfitting_loss) == 17  # The best is at epoch 13.


@pytest.mark.parametrize("checks_per_epoch", [1, 8])
@pytest.mark.parametrize("knows_epochs", [False, True])
def test_noise_on_a_flat_start_is_not_overfitting(checks_per_epoch, knows_epochs):
    generator = random.Random(0)

    def compute_loss(epoch):
        return 0.3 + 2 * math.exp(-max(0, epoch - 14) / 4) + generator.gauss(0, 0.004)

    options = {"checks_per_epoch": checks_per_epoch, "knows_epochs": knows_epochs}
    stops = [find_stop_epoch(compute_loss, **options) for _ in range(20)]
    assert sum(stop < 15 for stop in stops) <= 1


def test_short_plan_shortens_the_minimum_duration():
    def compute_loss(epoch):
        return (epoch - 1.5) ** 2

    assert find_stop_epoch(compute_loss, checks_per_epoch=4, max_epochs=6, knows_epochs=True) == 2


def test_pause_must_be_twice_as_long_as_one_that_the_score_has_ended():
    def compute_loss(epoch):
        return {1: 5, 7: 1}.get(epoch, 6)

    assert find_stop_epoch(compute_loss) == 17


def test_small_gains_continue_until_scheduled_lr_decays():
    def compute_cosine_lr(epoch):
        return 1 + math.cos(math.pi * min(epoch, 100) / 100)

    assert (
        find_stop_epoch(compute_decaying_loss)
        < 70
        < find_stop_epoch(compute_decaying_loss, lr_fn=compute_cosine_lr)
        < 90
    )
    assert find_stop_epoch(compute_decaying_loss, lr_fn=lambda _: 0.1) < 150


@pytest.mark.parametrize(
    ("create_scheduler", "expected_stop"),
    [
        (lambda optimizer: None, 17),
        (partial(lr_scheduler.MultiStepLR, milestones=[40, 90]), 49),
        (partial(lr_scheduler.StepLR, step_size=40), 49),
    ],
)
def test_plain_loop_waits_for_the_first_cut(create_scheduler, expected_stop):
    optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters(), 0.1)
    scheduler, stopper = create_scheduler(optimizer), EarlyStopping(rule=Auto()).watch(model, optimizer)
    for epoch in range(1, 100):
        for _ in range(64):
            optimizer.step()
        if scheduler:
            scheduler.step()
        if stopper(compute_overfitting_loss(epoch)):
            break
    assert epoch == expected_stop


def test_cut_beyond_the_plan_is_not_awaited():
    def run_fit(step_size):
        task = partial(
            small_task, scheduler=partial(lr_scheduler.StepLR, step_size=step_size), scheduler_every="epoch"
        )
        return quick_fit(task, stopping=None, max_epochs=60).stopped_epoch

    assert run_fit(900) < 40 < run_fit(40) < 60


def test_epoch_length_lets_a_full_batch_loop_stop_sooner():
    def find_stop(**options):
        optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters(), 0.1)
        stopper = EarlyStopping(rule=Auto()).watch(model, optimizer, **options)
        return next(
            epoch for epoch in range(1, 2000) if optimizer.step() or stopper(compute_overfitting_loss(epoch))
        )

    assert (find_stop(epoch_length=1), find_stop()) == (17, 100)


def test_auto_accepts_stopper_options_except_patience():
    assert EarlyStopping.auto(monitor="accuracy", average=False)({"accuracy": 0.5}) is False
    with pytest.raises(UsageError, match="min_gain"):
        EarlyStopping.auto(patience=3)


def test_replay_and_compare_match_actual_run():
    def create_task():
        return small_task(scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 9))

    expected = quick_fit(create_task, stopping=None, max_epochs=25)
    long_run = quick_fit(create_task, stopping=EarlyStopping(None, average=0.1), max_epochs=25)
    (trial,) = (
        compare(create_task, [Auto()], "compared", seeds=1, max_epochs=25, average=0.1).settings[-1].trials
    )
    assert (
        replay(long_run.run_dir, rules="Auto()").rules[0].stopped_check
        == trial.stopped_epoch
        == expected.stopped_epoch
        < 25
    )
    assert (trial.best_score, trial.test) == (expected.best_score, expected.test)


def test_fit_result_explains_stop_reason():
    assert "still improving" in quick_fit(stopping=None, max_epochs=2).why
    assert "the validation loss of the averaged weights" in quick_fit(stopping=None, max_epochs=99).why
    assert "had no new best in the last 2 checks" in quick_fit(patience=2, max_epochs=99).why


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ([1.0] * 35, "no new best in the last 34 checks"),
        (
            [compute_decaying_loss(check, 4) for check in range(35)],
            "still improving, so try a lower min_gain",
        ),
        ([*range(40, 20, -1), 22], "your loop ended while the validation score was still improving"),
        ([3, 2, 2], "your loop ended before"),
    ],
)
def test_plain_loop_explains_stop_reason(scores, message):
    run_scripted_loop(stopper := EarlyStopping(rule=Auto()), scores, CheckIndexModel())
    assert message in stopper.why


def test_long_flat_start_with_frequent_checks_is_not_a_large_rise():
    def compute_loss(epoch):
        return 0.693 + abs(min(epoch, 20) - 0.2) / 4000 - max(0, min(epoch, 30) - 20) / 30

    assert find_stop_epoch(compute_loss, checks_per_epoch=64) >= 30


def test_watch_rejects_an_incomplete_plan():
    optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters(), 0.1)
    with pytest.raises(UsageError, match="epoch_length"):
        EarlyStopping.auto().watch(model, optimizer, max_epochs=3)
    with pytest.raises(UsageError, match="optimizer"):
        EarlyStopping().watch(model, epoch_length=3)


def test_early_best_with_short_epochs_stops_in_any_unit():
    def find_stop(monitor, transform):
        policy = StoppingPolicy(Auto(), monitor)
        for epoch in range(1, 200):
            policy.update({monitor: transform(0.6 + abs(math.log(epoch / 2.9)) / 5)}, 0.0, 4 * epoch, epoch)
            if policy.get_stop_reason():
                break
        return epoch

    stops = find_stop("loss", float), find_stop("loss", lambda loss: loss + 10)
    assert {*stops, find_stop("psnr", lambda loss: 20 - 10 * math.log10(loss))} == {12}


def test_plain_loop_with_epoch_length_reports_epochs():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    stopper = EarlyStopping().watch(model, optimizer, epoch_length=2)
    for score in (3, 2, 1, 2, 3):
        optimizer.step()
        stopper(score)
    assert (stopper.best_check, stopper.best_epoch, stopper.report.epoch) == (3, 2, 3)


def test_replay_knows_the_plan_and_the_pending_cut_of_a_run():
    def create_scheduler(optimizer):
        stages = [lr_scheduler.LinearLR(optimizer, total_iters=3), lr_scheduler.MultiStepLR(optimizer, [20])]
        return lr_scheduler.SequentialLR(optimizer, stages, [3])

    result = quick_fit(
        partial(small_task, scheduler=create_scheduler), stopping=EarlyStopping.auto(), max_epochs=90
    )
    (row,) = replay(result.run_dir, rules=[Auto()]).rules
    assert (row.stopped_check, row.best_check) == (result.stopped_epoch, result.best_check)
    assert result.stopped_epoch > 23


def test_plain_loop_resumed_between_checks_keeps_its_steps():
    optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters())
    stopper = EarlyStopping().watch(model, optimizer)
    for step in range(1, 21):
        optimizer.step()
        if step % 10 == 0:
            stopper(1 / step)
        if step == 17:
            state = stopper.state_dict()
            stopper.detach()
            (stopper := EarlyStopping().watch(model, optimizer)).load_state_dict(state)
    assert [row["step"] for row in stopper.history] == [10, 20]


def test_scheduler_that_replaces_a_warm_up_is_found():
    optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters())
    stopper, scheduler = EarlyStopping(rule=Auto()).watch(model, optimizer), lr_scheduler.LinearLR(optimizer)
    for epoch in range(1, 5):
        optimizer.step()
        scheduler.step()
        stopper(1 / epoch)
        scheduler = lr_scheduler.StepLR(optimizer, 30) if epoch == 2 else scheduler
    assert [row["is_cut_pending"] for row in stopper.history] == [0, 0, 1, 1]


@pytest.mark.parametrize("column", ["lr", "lr-Adam", "lr/pg0", "train/learning_rate"])
def test_replay_waits_for_a_logged_cut_after_a_warm_up(column, tmp_path):
    rows = [
        f"{epoch},{compute_overfitting_loss(epoch)},{min(epoch, 3) * (1 if epoch <= 40 else 0.1)}\n"
        for epoch in range(1, 80)
    ]
    (tmp_path / "log.csv").write_text(f"epoch,val_loss,{column}\n" + "".join(rows))
    assert replay("log.csv", rules=[Auto()]).rules[0].stopped_check == 50


def test_scale_of_a_maximized_score_does_not_change_the_stop():
    def find_stop(scale):
        policy = StoppingPolicy(Auto(), "accuracy")
        for epoch in range(1, 2000):
            policy.update({"accuracy": scale * (0.9 - abs(math.log(epoch / 2.9)) / 9)}, 0.0, 4 * epoch, epoch)
            if policy.get_stop_reason():
                break
        return epoch

    assert find_stop(1) == find_stop(100) < 1999


def test_replay_reads_the_plan_of_a_trainer(tmp_path):
    rows = [{"step": 10 * epoch, "epoch": epoch, "eval_loss": 1 / epoch} for epoch in range(1, 6)]
    rows.append(rows[-1])  # The final validation.
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": rows, "max_steps": 400}))
    assert replay("trainer_state.json").log.planned_checks == 40


@pytest.mark.parametrize("max_epochs", [12, 20, 30])
def test_plan_of_moderate_length_does_not_stop_on_an_early_rise(max_epochs):
    def compute_loss(epoch):
        return 1 + abs(min(epoch, 6) - 2) / 20 - max(0, epoch - 6) / 8

    assert find_stop_epoch(compute_loss, max_epochs=max_epochs, knows_epochs=True) is None


def test_cut_after_a_long_warm_up_is_awaited():
    def create_scheduler(optimizer):
        stages = [lr_scheduler.LinearLR(optimizer, total_iters=10), lr_scheduler.MultiStepLR(optimizer, [25])]
        return lr_scheduler.SequentialLR(optimizer, stages, [10])

    result = quick_fit(partial(small_task, scheduler=create_scheduler), stopping=None, max_epochs=45)
    assert [row["is_cut_pending"] for row in result.history[:36]] == [1] * 35 + [0]


@pytest.mark.parametrize(("max_epochs", "interval"), [(6, 3), (11, 5), (11, 9), (50, 4)])
def test_replay_matches_a_run_whose_checks_do_not_divide_the_epoch(max_epochs, interval):
    result = quick_fit(
        partial(small_task, lr=0.1), stopping=None, max_epochs=max_epochs, eval_every_steps=interval
    )
    report = replay(result.run_dir, rules=[Auto()])
    assert report.log.planned_checks == math.ceil(7 * max_epochs / interval)
    assert (report.rules[0].stopped_check or len(result.history)) == len(result.history)


def test_fractional_epochs_count_as_the_epoch_in_progress():
    def collect_states(round_epoch):
        policy = StoppingPolicy(Auto(), "loss")
        for check in range(1, 13):
            policy.update({"loss": abs(check - 2.2)}, 0.0, 5 * check, round_epoch(check / 8))
            yield policy.rule.state_dict()

    assert list(collect_states(float)) == list(collect_states(math.ceil))


@pytest.mark.parametrize(("rise", "expected_stop"), [(0.001, None), (0.1, 1)])
def test_first_checks_of_a_short_plan_stop_only_on_a_clear_rise(rise, expected_stop):
    def compute_loss(epoch):
        return 0.693 + rise * (epoch - 0.5) if epoch < 2 else 1 / epoch

    assert find_stop_epoch(compute_loss, checks_per_epoch=2, max_epochs=3, knows_epochs=True) == expected_stop


def test_cut_of_a_second_optimizer_is_awaited():
    model = torch.nn.Linear(1, 1)
    optimizers = [torch.optim.SGD([parameter]) for parameter in model.parameters()]
    stopper, scheduler = (
        EarlyStopping(rule=Auto()).watch(model, optimizers),
        lr_scheduler.StepLR(optimizers[1], 2),
    )
    for score in (3, 2, 1):
        for item in (*optimizers, scheduler):
            item.step()
        stopper(score)
    assert [row["is_cut_pending"] for row in stopper.history] == [1, 0, 0]
