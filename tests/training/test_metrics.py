import functools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch import nn

from ignite_es import UsageError, evaluate
from tests.helpers import create_samples, small_task

X, Y = create_samples(90)


def evaluate_metrics(output_size, target, loss, **task_metrics):
    torch.manual_seed(0)
    task = small_task(
        nn.Linear(6, output_size), test=(X, target), loss=loss, metrics=task_metrics, eval_batch_size=7
    )
    return evaluate(task), task.model(X).detach()


def test_all_metric_types_are_computed_on_full_dataset():
    torchmetrics = pytest.importorskip("torchmetrics")
    actual, output = evaluate_metrics(
        3,
        Y,
        F.cross_entropy,
        stateful=torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
        collection=torchmetrics.MetricCollection({"top": torchmetrics.Accuracy("multiclass", num_classes=3)}),
        custom=lambda outputs, targets: metrics.f1_score(targets, outputs.argmax(1), average="macro"),
        f1=partial(metrics.f1_score, average="macro"),
        log_loss=metrics.log_loss,
    )
    f1 = metrics.f1_score(Y, output.argmax(1), average="macro")
    expected = dict.fromkeys(("stateful", "custom", "f1"), f1) | {
        "top": metrics.accuracy_score(Y, output.argmax(1))
    }
    assert actual == pytest.approx(
        expected | dict.fromkeys(("loss", "log_loss"), F.cross_entropy(output, Y).item())
    )


def test_sklearn_metrics_receive_classes_scores_or_values():
    target = (Y == 1).float()[:, None]
    actual, output = evaluate_metrics(
        1, target, F.binary_cross_entropy_with_logits, auc=metrics.roc_auc_score, f1=metrics.f1_score
    )
    assert (actual["auc"], actual["f1"]) == (
        metrics.roc_auc_score(target, output),
        metrics.f1_score(target, output > 0),
    )
    actual, output = evaluate_metrics(2, X[:, :2], F.mse_loss, r2=metrics.r2_score)
    assert actual["r2"] == pytest.approx(metrics.r2_score(X[:, :2], output))


@pytest.mark.parametrize("metric", [metrics.average_precision_score, metrics.brier_score_loss])
def test_sklearn_metric_receives_the_score_of_its_pos_label(metric):
    target, metric = (Y == 1).long(), functools.partial(metric, pos_label=0)
    actual, output = evaluate_metrics(2, target, F.cross_entropy, score=metric)
    assert actual["score"] == pytest.approx(metric(target, output.softmax(1)[:, 0]))
    loss = F.binary_cross_entropy_with_logits
    actual, output = evaluate_metrics(1, target.float()[:, None], loss, score=metric)
    assert actual["score"] == pytest.approx(metric(target, 1 - output.sigmoid()[:, 0]))


def test_metrics_support_one_hot_and_ignored_targets():
    for target, mask in ((F.one_hot(Y).float(), Y >= 0), (Y.where(X[:, 5] > 0, -100), X[:, 5] > 0)):
        actual, output = evaluate_metrics(3, target, F.cross_entropy, accuracy=metrics.accuracy_score)
        assert actual["accuracy"] == metrics.accuracy_score(Y[mask], output.argmax(1)[mask])


@pytest.mark.parametrize(
    ("target", "loss", "metric"),
    [
        (Y.float(), F.mse_loss, metrics.cohen_kappa_score),
        ((Y == 1).float(), F.mse_loss, metrics.accuracy_score),
        ((Y == 1) * 2.0 - 1, F.soft_margin_loss, metrics.accuracy_score),
        ((Y == 1).float(), F.binary_cross_entropy_with_logits, metrics.hinge_loss),
    ],
)
def test_ambiguous_outputs_are_rejected(target, loss, metric):
    with pytest.raises(UsageError, match="Wrap it"):
        evaluate_metrics(1, target[:, None], loss, custom=metric)


@pytest.mark.parametrize(
    "loss",
    [nn.BCEWithLogitsLoss(), lambda output, target: F.binary_cross_entropy(output.sigmoid(), target)],
)
def test_sklearn_threshold_follows_the_observed_loss_input(loss):
    target = (Y == 1).float()[:, None]
    actual, output = evaluate_metrics(1, target, loss, accuracy=metrics.accuracy_score)
    assert actual["accuracy"] == metrics.accuracy_score(target, output > 0)


def test_non_scalar_metric_is_returned():
    actual, output = evaluate_metrics(3, Y, F.cross_entropy, errors=lambda outputs, y: outputs.argmax(1) != y)
    assert torch.equal(actual["errors"], output.argmax(1) != Y)


def test_torchmetrics_does_not_take_small_logits_for_probabilities():
    torchmetrics = pytest.importorskip("torchmetrics")
    target, model = (Y == 1).float()[:, None], nn.Linear(6, 1)
    fields = {"loss": nn.BCEWithLogitsLoss(), "metrics": {"accuracy": torchmetrics.Accuracy("binary")}}
    actual = evaluate(small_task(model, test=(X, target), eval_batch_size=1, **fields))
    assert actual["accuracy"] == pytest.approx(metrics.accuracy_score(target, model(X) > 0))
