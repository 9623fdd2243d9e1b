from pathlib import Path

import pytest
from torch import nn

from ignite_es import Plateau, UsageError
from ignite_es.analysis.plot import plot
from tests.helpers import NAN, override_validation_loss, quick_fit, small_task


def get_marker_positions(axes, marker):
    return [x for line in axes.lines if line.get_marker() == marker for x in line.get_xdata()]


def test_plot_marks_best_stop_patience_window_and_lr_reductions():
    plateau_run = quick_fit(
        patience=2,
        plateau=Plateau(1),
        max_epochs=9,
        handlers=[override_validation_loss([3, 2, 4, 4, 1, 4, 4])],
    )
    nan_run = quick_fit(handlers=[override_validation_loss([3, 2, NAN])])
    loss, accuracy = plot(
        [plateau_run.run_dir, nan_run.run_dir], "out/both.svg", labels=["_a $x^$", "<b>"]
    ).axes
    assert (
        get_marker_positions(loss, "*"),
        get_marker_positions(accuracy, "|"),
        get_marker_positions(loss, "v"),
    ) == ([5, 2], [7, 3], [4])
    patience_windows = [
        window.get_path().get_extents(window.get_patch_transform()) for window in loss.patches
    ]
    assert [(window.x0, window.width) for window in patience_windows] == [(5, 2), (2, 1)]
    assert "_a $x^$: best at epoch 5, stopped at 7 (patience)" in Path("out/both.svg").read_text()


def test_best_raw_weights_are_marked_at_raw_score():
    result = quick_fit(lambda: small_task(nn.Linear(6, 3)), average=True, max_epochs=2)
    (best_marker,) = (line for line in plot([result.run_dir]).axes[0].lines if line.get_marker() == "*")
    assert (
        list(best_marker.get_ydata()) == [result.best_score]
        and result.best_score < result.history[-1]["val_loss"]
    )


def test_unfinished_run_has_no_stop_marker_and_uses_step_axis():
    run_dir = quick_fit(eval_every_steps=3).run_dir
    (run_dir / "result.json").unlink()
    (axes,) = plot([run_dir], metrics=["accuracy"]).axes
    assert (axes.get_xlabel(), len(get_marker_positions(axes, "*")), get_marker_positions(axes, "|")) == (
        "step",
        1,
        [],
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [({"path": "x.gif"}, "svg"), ({"metrics": ["f1"]}, "loss, accuracy"), ({"labels": "ab"}, "one label")],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(UsageError, match=message):
        plot([quick_fit().run_dir], **options)
