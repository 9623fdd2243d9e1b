import gc
import weakref

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events

from ignite_es import EarlyStopping, StoppingEvents, UsageError
from ignite_es.rules import Patience, Trend
from tests.helpers import (
    INF,
    NAN,
    CheckIndexModel,
    create_engines,
    get_check_index,
    run_scripted_engines,
    run_scripted_loop,
)

parametrize_runners = pytest.mark.parametrize("run", [run_scripted_loop, run_scripted_engines])
NAN_LOSS = [{"accuracy": 0.5, "loss": 1}, {"accuracy": 0.6, "loss": NAN}, {"accuracy": 0.7, "loss": 1}]
MIN_DELTA = {"patience": 2, "min_delta": 0.1}
RELATIVE = {"patience": 2, "min_delta": 0.01, "relative": True}


@parametrize_runners
@pytest.mark.parametrize(
    ("scores", "options", "last_check", "best_check", "reason"),
    [
        ([0.5, 0.4, 0.4, 0.1], {"patience": 1}, 3, 2, "patience"),
        *[
            ([1, 0.5, nonfinite, nonfinite, 0.1], {"patience": 2}, 3, 2, "nonfinite")
            for nonfinite in (NAN, INF, -INF)
        ],
        *[
            ([1, 0.5, nonfinite, nonfinite, 0], {"patience": 2, "on_nonfinite": "miss"}, 4, 2, "patience")
            for nonfinite in (NAN, INF, -INF)
        ],
        ([NAN, 0.5, 0.4], {"on_nonfinite": "miss"}, 3, 3, None),
        (NAN_LOSS, {"monitor": "accuracy"}, 2, 1, "nonfinite"),
        *[([-1] * 5, RELATIVE | {"mode": mode}, 3, 1, "patience") for mode in ("min", "max")],
        ([1 - 0.06 * check for check in range(30)], {"patience": 3, "min_delta": 0.1}, 30, 30, None),
        ([1, 0.95, 0.96, 0], MIN_DELTA, 3, 2, "patience"),
        ([1, 1.05, 1.08, 0], MIN_DELTA, 3, 1, "patience"),
        ([0.5, 0.6, 0.7, 0.4, 0.3, 0.2, 0.1], {"patience": 2, "min_checks": 5}, 7, 7, None),
        ([0.5, 0.6, 0.7, 0.8, 0.9, 1], {"patience": 2, "min_checks": 5}, 5, 1, "patience"),
        ([0.01, 0.9, 0.8, 0.7, 0.6], {"patience": 2, "warmup": 1}, 5, 5, None),
        ([{"f1": f1} for f1 in (0.5, 0.7, 0.6, 0.9)], {"patience": 1, "monitor": "f1"}, 3, 2, "patience"),
        ([{"auc": auc} for auc in (0.5, 0.7, 0.6, 0.9)], {"patience": 1}, 3, 2, "patience"),
        ([{"a": a} for a in (1, 3, 2)], {"monitor": lambda m: m["a"], "mode": "max"}, 3, 2, None),
        ([0.5, 0.3, 0.4, 0.6, 0], {"patience": 2}, 4, 2, "patience"),
        ([0.5, 0.3, *[0.4] * 20], {"patience": None}, 22, 2, None),
        ([np.float32(0.5), torch.tensor([0.25]), np.array([0.3])], {"patience": 1}, 3, 2, "patience"),
    ],
)
def test_stop_check_and_best_check(run, scores, options, last_check, best_check, reason):
    stopper, model = EarlyStopping(**options), CheckIndexModel()
    assert run(stopper, scores, model) == last_check
    assert (stopper.best_check, stopper.best_epoch, model.check_index) == (best_check, best_check, best_check)
    assert stopper.early_stop == (reason is not None)
    assert stopper.reason == (reason or ("max_epochs" if run is run_scripted_engines else None))


@parametrize_runners
def test_only_nan_scores_warn_and_restore_nothing(run):
    stopper, model = EarlyStopping(2, on_nonfinite="miss", path="best.pt"), CheckIndexModel()
    with pytest.warns(UserWarning, match="no best"):
        assert run(stopper, [NAN] * 5, model) == 2
    assert (model.check_index, stopper.best_score, stopper.best_path) == (2, None, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 0}, "at least 1, got 0"),
        ({"patience": 2.5}, "whole number"),
        ({"min_delta": -1}, "at least 0"),
        ({"monitor": "quality"}, "mode="),
        ({"monitor": len}, "mode="),
        ({"mode": "auto"}, "'min', 'max'"),
        ({"patience": 5, "rule": Trend()}, "either rule"),
        ({"min_delta": 0.1, "rule": Trend()}, "either rule"),
        ({"rule": Patience}, "must be a rule"),
        ({"on_nonfinite": "skip"}, "'stop', 'miss'"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(UsageError, match=message):
        EarlyStopping(**options)


@parametrize_runners
@pytest.mark.parametrize(
    ("score", "monitor", "message"),
    [
        ({"loss": 1, "f1": 1}, "accuracy", "The metrics are: loss, f1"),
        ({"mae": 1, "f1": 1}, None, "The metrics are: mae, f1"),
        ({"quality": 1}, None, "mode="),
        (torch.ones(2), None, "one-element"),
        ("0.5", None, "must be a number"),
    ],
)
def test_invalid_scores_are_rejected(run, score, monitor, message):
    with pytest.raises(UsageError, match=message):
        run(EarlyStopping(monitor=monitor), [score], CheckIndexModel())


def test_tensor_score_is_read_at_check_and_not_retained():
    stopper, score = EarlyStopping(), torch.ones(1, requires_grad=True) * 0.5
    stopper(score)
    score.detach().zero_()
    reference = weakref.ref(score)
    del score
    gc.collect()
    assert (stopper.best_score, reference()) == (0.5, None)


def test_patience_counts_checks_not_epochs():
    model = CheckIndexModel()
    trainer, evaluator = create_engines([1] * 10, model, every=10)
    stopper = EarlyStopping(3).attach(trainer, evaluator, model)
    assert trainer.run([0], max_epochs=100).epoch == 40
    assert (stopper.best_check, stopper.best_epoch, stopper.report.budget) == (1, 10, 10)


def test_run_without_validation_warns():
    trainer = Engine(lambda *_: None)
    EarlyStopping().attach(trainer, Engine(lambda *_: None), None)
    with pytest.warns(UserWarning, match="no validation ran"):
        trainer.run([0])


def create_multi_split_engines():
    model, train, val = CheckIndexModel(), ["train"], ["val"]
    trainer = Engine(lambda engine, _: model.set_check_index(engine.state.epoch))
    scores = {"train": [4, 3, 2, 1, 0], "val": [5, 4, 6, 7, 8], "test": [0] * 5}
    evaluator = Engine(lambda e, name: e.state.metrics.update(loss=scores[name][trainer.state.epoch - 1]))
    return model, trainer, evaluator, train, val


@pytest.mark.parametrize("order", [1, -1])
def test_evaluator_shared_with_training_set_requires_data_argument(order):
    model, trainer, evaluator, train, val = create_multi_split_engines()
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED, lambda: [evaluator.run(d) for d in (train, val)[::order]]
    )
    stopper = EarlyStopping(2).attach(trainer, evaluator, model, data=val)
    assert (trainer.run(train, max_epochs=5).epoch, model.check_index) == (4, 2)

    trainer.state.max_epochs = None
    stopper.attach(trainer, evaluator, model)
    with pytest.raises(UsageError, match="data="):
        trainer.run(train, max_epochs=5)


def test_evaluating_same_weights_twice_is_one_check():
    model, trainer, evaluator, train, val = create_multi_split_engines()
    trainer.add_event_handler(Events.EPOCH_COMPLETED | Events.ITERATION_COMPLETED, lambda: evaluator.run(val))
    EarlyStopping(1).attach(trainer, evaluator, model)
    assert (trainer.run(train, max_epochs=5).epoch, model.check_index) == (3, 2)


def test_test_set_evaluation_after_training_uses_best_weights_and_is_not_a_check():
    model, trainer, evaluator, train, val = create_multi_split_engines()
    observed = []
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(val))
    trainer.add_event_handler(
        Events.COMPLETED, lambda: observed.append((model.check_index, evaluator.run(["test"])))
    )
    stopper = EarlyStopping(9).attach(trainer, evaluator, model, checkpoint_dir="run")
    trainer.run(train, max_epochs=5)
    evaluator.run(["test"])
    assert (observed[0][0], model.check_index, get_check_index(stopper.best_path), stopper.best_score) == (
        2,
        2,
        2,
        4,
    )


def test_stopper_reused_across_folds_saves_best_of_each():
    stopper, paths = EarlyStopping(2), []
    for scores in ([0.1], [0.9, 0.8, 0.7, 0.6]):
        model = CheckIndexModel()
        trainer, evaluator = create_engines(scores, model)
        stopper.attach(trainer, evaluator, model, checkpoint_dir="folds")
        assert trainer.run([0], max_epochs=len(scores)).epoch == len(scores)
        paths.append(stopper.best_path)
    assert (stopper.best_score, list(map(get_check_index, paths))) == (0.6, [1, 4])


def test_calling_stopped_stopper_warns_to_reset():
    stopper, model = EarlyStopping(1, path="best.pt"), CheckIndexModel()
    run_scripted_loop(stopper, [0.1, 0.2], model)
    with pytest.warns(UserWarning, match=r"reset\(\)"):
        assert stopper(0.05, model)
    stopper.reset()
    assert (run_scripted_loop(stopper, [0.9, 0.8, 0.7, 0.6], model), get_check_index("best.pt")) == (4, 4)


def test_event_order():
    model, fired_events = CheckIndexModel(), []
    trainer, evaluator = create_engines([1, 0.95, 0.96], model)
    stopper = EarlyStopping(2, 0.1)
    for _ in range(2):  # Simulate running a notebook cell twice.
        stopper.attach(trainer, evaluator, model)
    for event in (StoppingEvents.IMPROVED, StoppingEvents.STALLED, StoppingEvents.STOPPED):
        trainer.add_event_handler(
            event, lambda e: fired_events.append((e.state.epoch, e.last_event_name.name))
        )
    trainer.run([0], max_epochs=9)
    assert fired_events == [(1, "IMPROVED"), (2, "IMPROVED"), (2, "STALLED"), (3, "STALLED"), (3, "STOPPED")]


def test_verbose_prints_one_line_per_check():
    lines = []
    run_scripted_loop(EarlyStopping(1, verbose=True, trace_func=lines.append), [0.5, 0.6], CheckIndexModel())
    assert lines == [
        "check 1: score 0.5, best so far",
        "check 2: score 0.6, wait count 1, stopping (patience)",
    ]


@pytest.mark.parametrize(("monitor", "last_check"), [("loss", 4), ("f1", 2)])
def test_new_stopper_replaces_one_with_same_monitor(monitor, last_check):
    model = CheckIndexModel()
    trainer, evaluator = create_engines([{"loss": 1, "f1": 1}] * 9, model)
    EarlyStopping(1).attach(trainer, evaluator, model)
    EarlyStopping(3, monitor=monitor).attach(trainer, evaluator, model)
    assert trainer.run([0], max_epochs=9).epoch == last_check
