import json
import os
import random
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from ignite.metrics import MeanAbsoluteError
from torch import nn
from torch.optim import lr_scheduler as schedulers

from ignite_es import EarlyStopping, Plateau, UsageError, evaluate, fit
from ignite_es.rules import ProgressQuotient, Trend
from tests.helpers import (
    DEVICE,
    NAN,
    assert_same,
    assert_same_run,
    create_event_handler,
    create_samples,
    create_step_counter,
    load,
    network,
    override_validation_loss,
    quick_fit,
    small_task,
)


def test_full_run_with_default_options(capsys):
    task = small_task()
    result = fit(task)
    assert result.reason == "diminishing_returns"
    assert (
        min(row["val_loss"] for row in result.history) >= result.best_score == evaluate(task, "val")["loss"]
    )
    assert result.test == evaluate(task) and result.run_dir.parent == Path("runs/sequential")
    record = json.loads((result.run_dir / "result.json").read_text())
    assert record["format_version"] == 2 and record["train_seconds"] > 0
    assert all(record[key] == getattr(result, key) for key in ("reason", "best_epoch", "best_score", "test"))
    assert_same(load(result.run_dir / record["best_checkpoint"]), task.model.cpu().state_dict())
    assert (result.run_dir / "curves.png").read_bytes().startswith(b"\x89PNG")
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.startswith("epoch ") for line in lines) == result.stopped_epoch
    assert result.why in lines[-5] and "tensorboard --logdir" in lines[-1]


def test_tty_shows_progress_bar_instead_of_epoch_lines(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    quick_fit(verbose=True)
    out, err = capsys.readouterr()
    assert "epoch 4/4" in err and "val_loss" in err and out.startswith("Stopped at epoch 4")


def test_training_matches_manual_loop():
    def create_task():
        model = network()
        return small_task(model, optimizer=torch.optim.Adam(model.parameters(), 0.03, foreach=False))

    result = quick_fit(create_task, max_epochs=3)
    torch.manual_seed(0)
    task = create_task()
    x, y = task.train
    for row in result.history:
        total = correct = 0
        for batch in torch.randperm(100).split(16):
            task.optimizer.zero_grad()
            loss = F.cross_entropy(output := task.model(x[batch]), y[batch])
            loss.backward()
            task.optimizer.step()
            total, correct = total + loss.item() * len(batch), correct + (output.argmax(1) == y[batch]).sum()
        assert (row["train_loss"], row["train_accuracy"]) == (total / 100, correct.item() / 100)
    assert_same(load(result.run_dir / "last.pt")["shared"]["task"]["model"], task.model.state_dict())


def test_same_seed_reproduces_run():
    first, repeated, other = (quick_fit(lambda: small_task(val=0.3), seed=seed) for seed in (1, 1, 2))
    assert_same_run(first, repeated)
    assert first.run_dir != repeated.run_dir and first.best_score != other.best_score


def test_last_and_best_checkpoints_match_their_checks():
    result = quick_fit(patience=2, max_epochs=9, handlers=[override_validation_loss([0.5, 0.6, 0.7])])
    last = load(result.run_dir / "last.pt")["shared"]["task"]["model"]
    assert (last["1.num_batches_tracked"], load(result.best_path)["1.num_batches_tracked"]) == (21, 7)
    assert len((result.run_dir / "history.csv").read_text().splitlines()) == 1 + len(result.history) == 4


@pytest.mark.parametrize(
    ("options", "expected_steps"),
    [
        ({"eval_every": 2, "max_epochs": 5}, [14, 28, 35]),
        ({"eval_every": 2, "max_epochs": 4}, [14, 28]),
        ({"eval_every": 9, "max_epochs": 1}, [7]),
        ({"eval_every_steps": 5, "max_epochs": 2}, [5, 10, 14]),
        ({"eval_every_steps": 7, "max_epochs": 2}, [7, 14]),
        (
            {
                "handlers": [
                    lambda t, _: t.add_event_handler(
                        Events.ITERATION_COMPLETED(once=9), lambda: t.terminate()
                    )
                ]
            },
            [7, 9],
        ),
    ],
)
def test_validation_schedule(options, expected_steps):
    result = quick_fit(**options)
    assert [row["step"] for row in result.history] == expected_steps
    assert result.reason == ("terminated" if "handlers" in options else "max_epochs")


def test_regression_task_converges():
    def create_task():
        x, model = torch.randn(200, 3), nn.Linear(3, 1)
        data = {"train": (x, x.sum(1, keepdim=True)), "val": 0.2, "test": None}
        return small_task(model, 0.1, loss=nn.MSELoss(), metrics={"mae": MeanAbsoluteError()}, **data)

    result = quick_fit(create_task, stopping=EarlyStopping(monitor="mae"), max_epochs=15)
    assert result.best_score < 0.02 and result.test is None


@pytest.mark.parametrize(
    ("scheduler", "expected_lr_factors"),
    [
        (lambda o: schedulers.StepLR(o, 1, 0.5), [1, 0.5, 0.25, 0.125]),
        (lambda o: schedulers.ReduceLROnPlateau(o, factor=0.5, patience=0), [1, 1, 0.5, 0.25]),
        (lambda o: schedulers.CyclicLR(o, 0.03, 0.06, 14, cycle_momentum=False), [1.5, 2, 1.5, 1]),
    ],
)
def test_schedulers_step_at_inferred_interval(scheduler, expected_lr_factors):
    result = quick_fit(lambda: small_task(scheduler=scheduler), handlers=[override_validation_loss([1] * 4)])
    assert [row["lr"] / 0.03 for row in result.history] == pytest.approx(expected_lr_factors)


def test_rules_receive_train_loss_and_budget():
    stopper = EarlyStopping(rule=ProgressQuotient(0.01, strip=2) & Trend())
    result = quick_fit(stopping=stopper, max_epochs=99, eval_every=2)
    assert (result.reason, stopper.report.budget) == ("progress_quotient", 50)
    assert {"progress_quotient", "trend_gain"} <= result.history[-1].keys()


def test_run_without_finite_score_has_no_best():
    with pytest.warns(UserWarning, match="no best"):
        result = quick_fit(handlers=[override_validation_loss([NAN])], curves=True, verbose=True)
    assert (result.reason, result.best_path, result.test) == ("nonfinite", None, None)
    assert json.loads((result.run_dir / "result.json").read_text())["best_checkpoint"] is None


def test_frozen_module_stays_in_eval_mode():
    model = nn.Sequential(nn.BatchNorm1d(6).requires_grad_(False), network()).eval()
    quick_fit(small_task(model), max_epochs=1)
    assert (model[0].num_batches_tracked, model[1][1].num_batches_tracked, model.training) == (0, 7, False)


def test_global_state_is_unchanged():
    def get_global_state():
        handlers = [signal.getsignal(signal_number) for signal_number in (signal.SIGINT, signal.SIGTERM)]
        flags = (torch.is_grad_enabled(), torch.get_num_threads(), torch.initial_seed(), dict(os.environ))
        return handlers, flags, random.getstate(), np.random.get_state()[1].tolist(), threading.active_count()

    before = get_global_state()
    quick_fit(seed=None, average=True, validate_on="cpu", curves=True)
    assert get_global_state() == before


def test_training_steps_do_not_read_tensor_values(monkeypatch):
    reads, read_counts = [], []
    for name in ("item", "tolist", "__float__", "__int__", "__bool__"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda self, original=original: reads.append(1) or original(self)
        )
    model = network()
    task = small_task(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    quick_fit(
        task,
        max_epochs=1,
        handlers=[create_event_handler(Events.ITERATION_COMPLETED, lambda: read_counts.append(len(reads)))],
    )
    assert len(read_counts) == 7 and len(set(read_counts)) == 1


@pytest.mark.parametrize(
    "options", [{"channels_last": True}, {"precision": "bfloat16"}, {"precision": "auto"}]
)
def test_fast_paths_match_default_path(options):
    def create_task():
        layers = [nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 4, 3, padding=1), nn.Flatten(), nn.Linear(12, 3)]
        model = nn.Sequential(*layers)
        return small_task(model, optimizer=torch.optim.Adam(model.parameters(), 0.01, fused=True))

    baseline, fast = quick_fit(create_task), quick_fit(create_task, **options)
    assert fast.best_score == pytest.approx(baseline.best_score, rel=0.02 if "precision" in options else 1e-5)
    assert fast.best_score != baseline.best_score or options != {"precision": "bfloat16"}


def test_refit_trains_best_epoch_count_on_all_data():
    task = small_task()
    initial = {name: value.clone() for name, value in task.model.state_dict().items()}
    result = quick_fit(
        task, 2, refit=True, max_epochs=9, handlers=[override_validation_loss([3, 2, 1, 4, 4])]
    )
    assert (result.refit.epochs, result.refit.steps, result.refit.validated) == (3, 3 * 9, False)
    assert_same(task.model.state_dict(), load(result.best_path))
    assert_same(load(result.run_dir / "initial.pt")["model"], initial)
    task.model.load_state_dict(load(result.run_dir / result.refit.checkpoint))
    assert (task.model[1].num_batches_tracked, evaluate(task, device="cpu")) == (27, result.refit.test)


def test_refit_replays_lr_reductions_up_to_best_check():
    task, learning_rates = small_task(), []
    task.optimizer.register_step_pre_hook(
        lambda optimizer, *_: learning_rates.append(optimizer.param_groups[0]["lr"])
    )
    quick_fit(
        task, 1, refit=True, plateau=True, max_epochs=9, handlers=[override_validation_loss([3, 4, 1, 4, 4])]
    )
    assert learning_rates[5 * 7 :] == pytest.approx([0.03] * 18 + [0.003] * 9)
    assert task.optimizer.param_groups[0]["lr"] == 0.03


EMPTY_DATA = (torch.zeros(0, 6), torch.zeros(0))


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({"val": EMPTY_DATA}, {}, "validation set is empty"),
        ({"val": None}, {}, "needs validation data"),
        ({"val": 1.5}, {}, "between 0 and 1"),
        ({"val": 0.001}, {}, "empty"),
        ({"train": (torch.zeros(5, 6), torch.zeros(4))}, {}, "one row for each sample"),
        ({"train": iter([create_samples(4)])}, {}, "must be a tuple or dict of arrays"),
        ({"train": (*create_samples(9), torch.ones(9))}, {}, "prepare_batch"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, {}, "one number"),
        ({"loss": nn.CrossEntropyLoss}, {}, "an instance"),
        ({"metrics": {"f1": len}}, {}, "Ignite metric"),
        ({"optimizer": torch.optim.SGD(network().parameters(), 1)}, {}, "none of the model's"),
        ({}, {"stopping": EarlyStopping(monitor="acc")}, "The metrics are: loss, accuracy"),
        ({"model": nn.Linear(6, 1), "loss": lambda out, y: F.mse_loss(out, y.float())}, {}, "one shape"),
        ({}, {"stopping": 5}, "EarlyStopping"),
        ({}, {"epochs": 5}, "no option 'epochs'"),
        ({}, {"max_epochs": 0}, "max_epochs"),
        ({}, {"eval_every": 2, "eval_every_steps": 2}, "not both"),
        ({}, {"precision": "half"}, "precision"),
        ({}, {"device": "cuda:99"}, "cuda:99"),
        ({}, {"validate_on": "tpu"}, "tpu"),
        ({}, {"cuda_graph": True}, "CUDA device"),
        ({}, {"plateau": 3}, "Plateau"),
        ({}, {"plateau": True}, "does not detect a plateau"),
        ({}, {"plateau": True, "validate_on": "cpu"}, "validate_on"),
        ({}, {"plateau": Plateau(rewind=True), "refit": True}, "refit"),
        ({"scheduler": schedulers.ReduceLROnPlateau}, {"plateau": True}, "both reduce"),
        ({}, {"run_dir": "/dev/null/run"}, "Cannot write"),
    ],
)
def test_invalid_arguments_raise_before_first_step(overrides, options, message):
    steps, counter = create_step_counter()
    with pytest.raises(UsageError, match=message):
        quick_fit(
            lambda: small_task(**overrides), **options, handlers=[] if "stopping" in options else [counter]
        )
    assert not steps and not list(Path().rglob("*.pt"))


def test_occupied_run_directory_is_rejected_and_unchanged():
    def read_run_files():
        return {path: path.read_bytes() for path in Path("run").iterdir()}

    quick_fit(run_dir="run")
    before = read_run_files()
    with pytest.raises(UsageError, match="already holds another run"):
        quick_fit(run_dir="run")
    assert read_run_files() == before
    result = quick_fit(run_dir="run", seed=1, stopping=EarlyStopping(overwrite=True))
    assert_same_run(result, quick_fit(seed=1, patience=5))


def test_optimizer_parameters_must_belong_to_model():
    model = network()
    with pytest.raises(UsageError, match="outside the model"):
        small_task(model, optimizer=torch.optim.SGD([*model.parameters(), nn.Parameter(torch.ones(1))], 1))


def test_stopper_reused_in_plain_loop_does_not_modify_run():
    stopper = EarlyStopping(overwrite=True)
    best_bytes = quick_fit(stopping=stopper, run_dir="run").best_path.read_bytes()
    stopper.reset()
    stopper(0.1, network())
    assert (Path("run/best.pt").read_bytes(), stopper.best_path) == (best_bytes, None)


@pytest.mark.parametrize("resume", [False, True])
def test_run_directory_is_reusable_after_error_before_first_check(resume):
    with pytest.raises(UsageError, match="one number"):
        quick_fit(small_task(loss=nn.CrossEntropyLoss(reduction="none"), lr=1), run_dir="run")
    assert_same_run(quick_fit(run_dir="run", resume=resume), quick_fit())


@pytest.mark.skipif(DEVICE != "cpu", reason="A copy to another device does not share the buffer.")
def test_training_means_use_the_values_at_each_step():
    x, y = create_samples(64)
    model, step_count, label_buffer = nn.Linear(6, 3), torch.zeros(()), torch.zeros(16, dtype=torch.long)

    def collate(indices):
        return x[indices], label_buffer.copy_(y[indices])

    task = small_task(
        model,
        lr=0,
        train=torch.utils.data.DataLoader(range(64), 16, collate_fn=collate),
        loss=lambda output, target: {"loss": F.cross_entropy(output, target), "steps": step_count},
        loss_weight="samples",
    )
    handler = create_event_handler(Events.ITERATION_STARTED, lambda: step_count.add_(1))
    (row,) = quick_fit(task, max_epochs=1, handlers=[handler]).history
    assert (row["train_steps"], row["train_accuracy"]) == (
        2.5,
        (model(x).argmax(1).cpu() == y).sum().item() / 64,
    )


def test_replaced_loss_is_refused():
    task = small_task()
    handler = create_event_handler(Events.EPOCH_STARTED(once=2), lambda: setattr(task, "loss", F.nll_loss))
    with pytest.raises(UsageError, match=r"replaced task\.loss"):
        quick_fit(task, handlers=[handler])
