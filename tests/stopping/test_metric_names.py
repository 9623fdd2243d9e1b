"""Selection of the monitored metric and its mode from metric names."""

import pytest
import torch
from ignite.engine import Events
from ignite.metrics import Accuracy, Loss, MetricsLambda

from ignite_es import EarlyStopping, UsageError
from ignite_es.rules.monitor import infer_mode
from tests.helpers import (
    NAN,
    CheckIndexModel,
    create_engines,
    quick_fit,
    run_scripted_engines,
    run_scripted_loop,
    small_task,
)

parametrize_runners = pytest.mark.parametrize("run", [run_scripted_loop, run_scripted_engines])


@parametrize_runners
@pytest.mark.parametrize("name", ["val_loss", "eval_loss", "val/loss", "Validation Loss", "loss/valid"])
def test_default_monitor_is_validation_loss(run, name):
    stopper = EarlyStopping()
    run(
        stopper, [{"loss": -n, "train_loss": -n, name: v} for n, v in enumerate([2, 1, 3])], CheckIndexModel()
    )
    assert stopper.best_check == 2


@pytest.mark.parametrize(
    "names", ["train_loss", "train_accuracy", "loss val_accuracy", "loss test_loss", "val_loss eval_loss"]
)
def test_possible_training_loss_is_not_monitored_by_default(names):
    with pytest.raises(UsageError, match="monitor="):
        EarlyStopping()(dict.fromkeys(names.split(), 1))


def test_evaluator_loss_is_validation_loss_regardless_of_other_names():
    stopper = EarlyStopping()
    run_scripted_engines(stopper, [{"loss": loss, "val_dice": loss} for loss in (2, 1, 3)], CheckIndexModel())
    assert stopper.best_check == 2


@parametrize_runners
@pytest.mark.parametrize("name", ["loss", "Loss", "nll", "val_loss", "eval/cross_entropy"])
def test_nonfinite_loss_is_detected_under_any_name(run, name):
    stopper = EarlyStopping(monitor="accuracy")
    run(stopper, [{"accuracy": 0.5, name: 1}, {"accuracy": 0.9, name: NAN}], CheckIndexModel())
    assert (stopper.reason, stopper.best_check) == ("nonfinite", 1)


def test_nan_weights_are_never_best_without_loss_metric():
    model = CheckIndexModel()
    trainer, evaluator = create_engines([{"accuracy": 0.5}, {"accuracy": 0.9}], model)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: model.weight.data[1].fill_(NAN))
    stopper = EarlyStopping().attach(trainer, evaluator, model)
    trainer.run([0], max_epochs=2)
    assert (stopper.reason, model.check_index) == ("nonfinite", 1)


def test_infinite_weights_are_allowed():
    model, stopper = CheckIndexModel(), EarlyStopping()
    model.weight.data = torch.tensor([-torch.inf, 0, torch.inf])
    assert not stopper({"accuracy": 0.5}, model) and stopper.best_check == 1


@pytest.mark.parametrize(
    "metrics",
    [
        {"val_loss": Loss(lambda output, _: output.abs().mean() + 5)},
        {"parts": MetricsLambda(lambda accuracy: {"loss": 1 - accuracy}, Accuracy())},
    ],
)
def test_metric_does_not_shadow_task_loss(metrics):
    baseline, with_metrics = quick_fit(), quick_fit(lambda: small_task(metrics=metrics))
    assert (
        with_metrics.best_score
        == with_metrics.history[with_metrics.best_check - 1]["val_loss"]
        == baseline.best_score
    )


@pytest.mark.parametrize("tag", ["model", "seed", "max_epochs", "task"])
def test_tag_named_like_setting_distinguishes_runs(tag):
    small, large, repeated = (
        quick_fit(resume=True, tags={tag: size}) for size in ("small", "large", "small")
    )
    assert small.run_dir == repeated.run_dir != large.run_dir


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("min", "brier_score val_smape mase crps hd95 hausdorff_distance loss_pearson"),
        ("max", "aucpr hits@10 eval_sts-dev_spearman_cosine pearsonr matthews_correlation"),
        (None, "cosine accuracy_distance pearson_distance neg_brier_score"),
    ],
)
def test_mode_of_well_known_metrics(mode, names):
    modes = {name: infer_mode(name) for name in names.split()}
    assert modes == dict.fromkeys(modes, mode)


@pytest.mark.parametrize("name", ["loss", "val/loss", "eval_loss", "loss/valid"])
def test_stop_message_names_the_split_once(name):
    stopper = EarlyStopping(patience=1, monitor=name)
    assert [stopper({name: 1.0}) for _ in range(2)] == [False, True]
    assert stopper.why.startswith("the validation loss had")
