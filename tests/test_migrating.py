"""Compare each row of docs/migrating.md marked "Same" with the actual library, on identical scores."""

import itertools
import random

import pytest
import torch
from ignite import handlers
from ignite.engine import Events
from torch import nn

from ignite_es import EarlyStopping
from ignite_es.rules import Diverged, Patience, Target
from tests.helpers import NAN, CheckIndexModel, create_engines, run_scripted_loop

EPOCH_COUNT = 14


def create_random_walk(seed):
    """Return multiples of 1/16, which are exact in float32, to produce ties and gains equal to min_delta."""
    increments = random.Random(seed).choices([-3, -2, -1, -1, 0, 1, 2, 3], k=EPOCH_COUNT)
    return [2 + offset / 16 for offset in itertools.accumulate(increments)]


CURVES = [create_random_walk(seed) for seed in range(12)]


def run_ignite(scores, **options):
    trainer, evaluator = create_engines(scores, CheckIndexModel())
    library_stopper = handlers.EarlyStopping(
        score_function=lambda e: e.state.metrics["loss"], trainer=trainer, **options
    )
    evaluator.add_event_handler(Events.COMPLETED, library_stopper)
    return trainer.run([0], EPOCH_COUNT).epoch


def run_lightning(scores, **options):
    library = pytest.importorskip("lightning")

    class ScriptedModule(library.LightningModule):
        def training_step(self, batch):
            pass

        def validation_step(self, batch):
            self.log("score", scores[self.current_epoch], batch_size=1)

        def configure_optimizers(self):
            pass

    disabled_options = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    library_stopper = library.pytorch.callbacks.EarlyStopping("score", **options)
    trainer = library.Trainer(
        max_epochs=EPOCH_COUNT,
        accelerator="cpu",
        callbacks=library_stopper,
        **dict.fromkeys(disabled_options, False),
    )
    trainer.fit(ScriptedModule(), [0], [0])
    return trainer.current_epoch


def run_transformers(scores, patience, **options):
    library, remaining = pytest.importorskip("transformers"), iter(scores)
    from tests.integrations.hosts import VAL, Net

    options |= {"eval_strategy": "epoch", "save_strategy": "no", "metric_for_best_model": "f1"}
    trainer = library.Trainer(
        Net(),
        library.TrainingArguments(
            "out", num_train_epochs=EPOCH_COUNT, use_cpu=True, disable_tqdm=True, **options
        ),
        train_dataset=VAL[:2],
        eval_dataset=VAL[:2],
        compute_metrics=lambda _: {"f1": next(remaining)},
        callbacks=[library.EarlyStoppingCallback(patience)],
    )
    return trainer.train().global_step


def run_keras(scores, **options):
    library = pytest.importorskip("keras")
    model = library.Sequential([library.Input([1]), library.layers.Dense(1)])
    model.compile("sgd", "mse")
    score_callback = library.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: logs.update(score=scores[epoch])
    )
    callbacks, data = [score_callback, library.callbacks.EarlyStopping("score", **options)], torch.ones(1, 1)
    return len(model.fit(data, data, epochs=EPOCH_COUNT, callbacks=callbacks, verbose=0).epoch)


def run_skorch(scores, **options):
    library = pytest.importorskip("skorch")

    class ScoreCallback(library.callbacks.Callback):
        def on_epoch_end(self, net, **_):
            net.history.record("score", scores[len(net.history) - 1])

    callbacks, data = [ScoreCallback(), library.callbacks.EarlyStopping("score", **options)], torch.ones(1, 1)
    net = library.NeuralNetRegressor(
        nn.Linear(1, 1), max_epochs=EPOCH_COUNT, train_split=None, callbacks=callbacks, verbose=0
    )
    return len(net.fit(data, data).history)


MAX_MODE, MIN_DELTA = {"mode": "max"}, {"min_delta": 0.125}
RELATIVE = {"min_delta": 0.07, "relative": True}
#: (runner, library options, EarlyStopping options). Both default to patience=3.
EQUIVALENT_OPTIONS = [
    (run_ignite, {"mode": "min"}, {}),
    (run_ignite, MAX_MODE, MAX_MODE),
    (run_ignite, {"mode": "min", "threshold": 0.125, "cumulative": True}, MIN_DELTA),
    (run_ignite, {"threshold": 0.07, "threshold_mode": "rel", "cumulative": True}, RELATIVE | MAX_MODE),
    (run_lightning, {}, {}),
    (run_lightning, MAX_MODE | MIN_DELTA, MAX_MODE | MIN_DELTA),
    (run_lightning, {"patience": 0}, {"patience": 1}),
    (run_lightning, {"stopping_threshold": 1.8}, {"rule": Patience(3) | Target(1.8)}),
    (run_lightning, {"divergence_threshold": 2.125}, {"rule": Patience(3) | Diverged(2.125)}),
    (run_transformers, {"greater_is_better": False}, {}),
    (run_transformers, {"greater_is_better": True}, MAX_MODE),
    (run_keras, {"mode": "min"}, {}),
    (run_keras, MAX_MODE | MIN_DELTA, MAX_MODE | MIN_DELTA),
    (run_keras, {"mode": "min", "patience": 0}, {"patience": 1}),
    (run_keras, {"mode": "min", "start_from_epoch": 3}, {"warmup": 3}),
    (run_skorch, {}, {"min_delta": 1e-4, "relative": True}),
    (run_skorch, {"threshold": 0.07, "lower_is_better": False}, RELATIVE | MAX_MODE),
    (run_skorch, {"threshold": 0.125, "threshold_mode": "abs"}, MIN_DELTA),
]


@pytest.fixture(autouse=True)
def keras_torch_backend(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))


def run_ignite_es(scores, **options):
    return run_scripted_loop(
        EarlyStopping(**({} if "rule" in options else {"patience": 3}) | options), scores, CheckIndexModel()
    )


@pytest.mark.parametrize(("run_library", "library_options", "stopper_options"), EQUIVALENT_OPTIONS)
def test_stop_check_matches_library(run_library, library_options, stopper_options):
    stop_checks = [run_ignite_es(scores, **stopper_options) for scores in CURVES]
    assert stop_checks == [run_library(scores, **{"patience": 3} | library_options) for scores in CURVES]
    assert len(set(stop_checks)) > 2


@pytest.mark.parametrize(
    ("check_finite", "on_nonfinite", "expected_stop"), [(True, "stop", 3), (False, "miss", 7)]
)
def test_nan_handling_matches_lightning(check_finite, on_nonfinite, expected_stop):
    scores = [3, 2, NAN, *[1.0] * EPOCH_COUNT]
    assert (
        run_lightning(scores, check_finite=check_finite)
        == run_ignite_es(scores, on_nonfinite=on_nonfinite)
        == expected_stop
    )


def test_small_gains_accumulate_unlike_ignite():
    scores = [2 - check / 16 for check in range(EPOCH_COUNT)]
    assert (
        run_ignite(scores, patience=3, mode="min", threshold=0.125),
        run_ignite_es(scores, **MIN_DELTA),
    ) == (4, EPOCH_COUNT)
