import pytest

from ignite_es import UsageError
from ignite_es.rules import (
    Diverged,
    GeneralizationLoss,
    Patience,
    ProgressQuotient,
    StoppingPolicy,
    SuccessiveRises,
    Target,
    TimeLimit,
)
from ignite_es.rules.monitor import infer_mode


def run_until_stop(rule, scores, **options):
    policy = StoppingPolicy(rule, **options)
    for check, score in enumerate(scores, 1):
        policy.update(score, seconds=10 * check)
        if policy.get_stop_reason():
            return check, policy.get_stop_reason()
    return None


def create_rows(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


TWO_METRICS = create_rows(loss=[5, 6, 7, 8, 9, 9], accuracy=[1, 2, 3, 3, 3, 3])
# At check 4, GL is 10 and P is 1000 (1.005 / 1 - 1) = 5.
STRIPS = create_rows(loss=[1, 1.05, 1.5, 1.1], train_loss=[4, 2, 1.01, 1])


@pytest.mark.parametrize(
    ("rule", "scores", "options", "expected"),
    [
        (GeneralizationLoss(5), [2, 1, 1.04, 1.06], {}, (4, "generalization_loss")),
        (GeneralizationLoss(7), [2, 1, 1.04, 1.06], {}, None),
        (ProgressQuotient(1.9, strip=2), STRIPS, {}, (4, "progress_quotient")),
        (ProgressQuotient(2.1, strip=2), STRIPS, {}, None),
        (SuccessiveRises(2, strip=2), [9, 1, 0, 2, 0, 3], {}, (6, "successive_rises")),
        (SuccessiveRises(2, strip=2), [9, 1, 9, 2, 9, 2, 9, 3], {}, None),
        (SuccessiveRises(1, strip=1), [1, 2, 1], {"mode": "max"}, (3, "successive_rises")),
        (Target(0.5), [1, 0.5], {"min_checks": 9}, (2, "target")),
        (Target(0.9), [0.5, 0.8], {"mode": "max"}, None),
        (Diverged(10), [1, 10, 11], {}, (3, "diverged")),
        (Diverged(0.1), [0.5, 0.05], {"mode": "max"}, (2, "diverged")),
        (TimeLimit(25), [3, 2, 1, 0], {"warmup": 9}, (3, "time_limit")),
        (TimeLimit(99), [3, 2, 1, 0], {}, None),
        (Patience(2) | Patience(2, monitor="accuracy"), TWO_METRICS, {}, (3, "patience")),
        (Patience(2) & Patience(2, monitor="accuracy"), TWO_METRICS, {}, (5, "patience")),
        (Patience(1) & Target(1), [3, 4, 1, 2], {}, (4, "patience")),
        (Patience(1), [10, 8, 8.1, 6, 6.1], {}, (3, "patience")),
        (Patience(1, smoothing=0.6), [10, 8, 8.1, 6, 6.1], {}, None),
        (Patience(3, smoothing=0.9), [0.1] * 9, {}, (4, "patience")),
    ],
)
def test_rule_stops_at_expected_check(rule, scores, options, expected):
    assert run_until_stop(rule, scores, **options) == expected


def test_rule_instance_is_reusable_within_and_across_policies():
    rule = Patience(2)
    first, second = StoppingPolicy(rule | rule), StoppingPolicy(rule)
    for score in (1, 2):
        first.update(score)
    assert (first.counter, first.get_stop_reason(), second.counter) == (1, None, 0)


@pytest.mark.parametrize(
    ("rule", "scores", "options", "message"),
    [
        (GeneralizationLoss(5), [-1], {}, "positive score"),
        (GeneralizationLoss(5), [0.5], {"mode": "max"}, "minimized"),
        (ProgressQuotient(1), [1], {}, "needs the training loss"),
        (Patience(1, monitor="accuracy"), [1], {}, "pass it a dict"),
        (Patience(1, mode="max"), [1], {}, "Pass mode= to the stopper"),
    ],
)
def test_unmet_rule_requirement_raises(rule, scores, options, message):
    with pytest.raises(UsageError, match=message):
        run_until_stop(rule, scores, **options)


def test_combining_rules_with_or_keyword_raises():
    with pytest.raises(UsageError, match="Combine"):
        _ = Patience(1) or Target(1)


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("min", "loss val_loss loss/val dice_loss RMSE top1_error error_rate val_cross_entropy"),
        ("max", "f1 macro_f1 val_acc Accuracy roc_auc r2 eval_top1 mAP50 f1_score"),
        ("min", "loss_dice val_loss_dice val/loss_iou loss/ssim error_top1 acc_error fold_1/loss"),
        ("max", "val_mean_dice top-1-accuracy f1-score fold_1/accuracy gloss_accuracy"),
        (None, "quality neg_loss accuracy_drop score r lr"),
        (None, "1-accuracy val/1-dice 100-acc -loss 1/loss one_minus_iou accuracy_at_best_loss"),
        (None, "error_detection_f1 loss_prediction_accuracy cost_dice gap_accuracy std_acc loss_scale"),
    ],
)
def test_infer_mode_from_metric_name(mode, names):
    assert {name: infer_mode(name) for name in names.split()} == dict.fromkeys(names.split(), mode)
