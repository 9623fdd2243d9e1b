"""What a result and a stopper report of the kept weights, which may be the initial ones."""

import json

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from ignite.metrics import ConfusionMatrix, Precision
from sklearn.metrics import confusion_matrix
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ignite_es import EarlyStopping, Plateau, UsageError, evaluate, fit
from ignite_es.analysis.plot import plot
from ignite_es.analysis.replay import replay
from ignite_es.training.run.formats import read_history
from tests.helpers import (
    assert_same,
    create_event_handler,
    create_samples,
    load,
    quick_fit,
    raise_error,
    read_curves,
    small_task,
)

pytestmark = pytest.mark.usefixtures("seeded_weights")
X_VAL, Y_VAL = create_samples(37, 1)


def create_matrix_task():
    metrics = {"matrix": ConfusionMatrix(3), "precision": Precision(), "sklearn": confusion_matrix}
    return small_task(lr=0.003, metrics=metrics)


@pytest.mark.parametrize(("max_epochs", "average", "weights"), [(3, 0.5, "raw"), (60, 0.1, "averaged")])
def test_val_has_all_metrics_of_the_kept_weights(max_epochs, average, weights):
    options = {"max_epochs": max_epochs, "run_dir": "run", "resume": True}
    for _ in range(2):
        stopper = EarlyStopping(3, average=average)
        result = quick_fit(create_matrix_task, stopping=stopper, **options)
        outputs = result.model(X_VAL)
        matrix = confusion_matrix(Y_VAL, outputs.argmax(1)).tolist()
        assert result.best_weights == weights and result.test["precision"].shape == (3,)
        assert result.val["loss"] == pytest.approx(F.cross_entropy(outputs, Y_VAL).item())
        assert result.val["matrix"].tolist() == result.val["sklearn"].tolist() == matrix
        assert json.loads((result.run_dir / "result.json").read_text())["val"]["matrix"] == matrix
        assert_same(stopper.best_metrics, result.val)
        assert stopper.history == result.history == read_history(result.run_dir)


def test_plain_loop_history_is_part_of_the_state(tmp_path):
    stopper, resumed = EarlyStopping(), EarlyStopping()
    for loss in (0.5, 0.25, 0.75):
        stopper({"loss": loss, "counts": torch.tensor([loss, 1]), "note": object()})
    torch.save(stopper.state_dict(), "state.pt")
    resumed.load_state_dict(load("state.pt"))
    assert [row["val_loss"] for row in resumed.history] == [0.5, 0.25, 0.75]
    assert_same(resumed.best_metrics, {"loss": 0.25, "counts": torch.tensor([0.25, 1])})
    assert repr(resumed) == "EarlyStopping(Patience(5), checks=3, best_epoch=2, loss=0.25)"
    assert list(resumed.plot("curves.svg").axes[0].lines[1].get_ydata()) == [0.5, 0.25, 0.75]


def test_unnamed_scores_are_plotted():
    stopper = EarlyStopping(1)
    assert [stopper(score) for score in (0.5, 0.25, 0.75)] == [False, False, True]
    assert list(stopper.plot().axes[0].lines[2].get_ydata()) == [0.25] and stopper.best_metrics == {
        "score": 0.25
    }


def compute_margin(model, batches):
    assert not model.training
    return {"margin": torch.cat([model(x).gather(1, y[:, None]) for x, y in batches]).mean()}


def test_evaluate_function_is_monitored_and_tested():
    options = {"monitor": "margin", "mode": "max", "max_epochs": 5, "verbose": False}
    result = fit(task := small_task(evaluate=compute_margin), **options)
    assert result.best_score == pytest.approx(compute_margin(result.model, [task.val])["margin"].item())
    assert result.test["margin"] == pytest.approx(compute_margin(result.model, [task.test])["margin"].item())
    with pytest.raises(UsageError, match="already has"):
        evaluate(small_task(evaluate=lambda model, batches: {"loss": 0.0}))


def test_stopper_shortcuts():
    assert fit(small_task, patience=1, seed=0, verbose=False, run_dir=False).reason == "patience"
    with pytest.raises(UsageError, match="Pass patience to the stopper"):
        fit(small_task, EarlyStopping(), patience=1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"average": True},
        {"refit": True},
        {"validate_on": "cpu"},
        {"plateau": Plateau(rewind=True), "patience": 1},
    ],
)
def test_second_fit_keeps_initial_weights_that_are_better(options):
    first = quick_fit(lambda: small_task(lr=0.01))
    expected = first.model(X_VAL)
    second = quick_fit(small_task(first.model, lr=30.0), curves=True, **options)
    assert (second.best_epoch, second.best_check, second.history[0]["epoch"]) == (0, 0, 0)
    assert (second.val, second.test) == (first.val, first.test) and "initial weights" in second.why
    assert torch.equal(second.model(X_VAL), expected)
    assert_same(load(second.best_path), load(first.best_path))
    assert len(replay(second.run_dir, 1).log.scores) == len(second.history) - 1
    assert list(plot([second.run_dir]).axes[0].lines[2].get_ydata()) == [first.best_score]


@pytest.mark.parametrize("scheduler", [None, lambda optimizer: ReduceLROnPlateau(optimizer, patience=0)])
def test_initial_validation_does_not_change_training(scheduler):
    without, with_it = (
        quick_fit(lambda: small_task(scheduler=scheduler), stopping=EarlyStopping.auto(), eval_on_start=flag)
        for flag in (False, True)
    )
    assert with_it.history[1:] == without.history and with_it.history[0].keys() == without.history[0].keys()


@pytest.mark.filterwarnings("ignore:.*handler")
@pytest.mark.parametrize("iteration", [2, 17])
def test_run_with_initial_validation_resumes(iteration):
    options = {"eval_on_start": True, "run_dir": "run", "resume": True}
    handler = create_event_handler(Events.ITERATION_STARTED(once=iteration), raise_error)
    with pytest.raises(RuntimeError):
        quick_fit(handlers=[handler], **options)
    resumed, expected = quick_fit(**options), quick_fit(eval_on_start=True)
    assert_same(resumed.history, expected.history)
    assert_same(read_curves(resumed.run_dir), read_curves(expected.run_dir))


def test_dashboard_has_the_kept_metrics_and_no_single_points():
    result = quick_fit(stopping=EarlyStopping(2, monitor="accuracy"), max_epochs=30)
    curves, value = read_curves(result.run_dir), pytest.approx(result.val["accuracy"])
    assert curves["Best/val_accuracy"] == [(result.best_epoch, value), (result.stopped_epoch, value)]
    assert min(map(len, curves.values())) > 1 and "stopping/score" not in curves
    assert [tag.split("/")[0] for tag in sorted(curves)[:5]] == ["Best"] * 5
    assert result.run_dir.name == "001-patience2-seed0-lr0.03"


def test_notebook_shows_progress_figure_and_reprs():
    manager = pytest.importorskip("jupyter_client.manager").KernelManager(transport="ipc", ip="kernel")
    manager.start_kernel()
    client, messages = manager.client(), []
    client.start_channels()
    cells = [
        "from tests.helpers import *; task = small_task(); task",
        "result = fit(task, max_epochs=2, patience=5); result",
    ]
    try:
        client.wait_for_ready(120)
        for cell in (*cells, "result.plot()"):
            client.execute_interactive(cell, timeout=120, output_hook=messages.append)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    contents = [message["content"] for message in messages]
    task, result, figure = (content["data"] for content in contents if "data" in content)
    assert task["text/plain"].startswith("Task(model=Sequential, train=(Tensor[100, 6], Tensor[100]), ")
    assert result["text/plain"].startswith("Result(reason=max_epochs") and len(result["text/plain"]) < 200
    assert len(figure["image/png"]) > 10_000
    assert "\repoch 2/2" in "".join(
        content["text"] for content in contents if content.get("name") == "stdout"
    )
