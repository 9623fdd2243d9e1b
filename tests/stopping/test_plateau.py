import copy

import pytest
import torch
from ignite.engine import Events
from torch.optim import lr_scheduler as schedulers

from ignite_es import EarlyStopping, Plateau, StoppingEvents, UsageError
from ignite_es.rules import Patience, Target, Trend
from tests.helpers import (
    NAN,
    CheckIndexModel,
    assert_same,
    create_engines,
    create_event_handler,
    override_validation_loss,
    quick_fit,
    small_task,
)


def run_with_plateau(scores, plateau, rule=None, setup=lambda *_: None):
    model, lrs = CheckIndexModel(), []
    optimizer = torch.optim.SGD(model.parameters(), 1)
    trainer, evaluator = create_engines(scores, model)
    stopper = EarlyStopping(rule=Patience(2) if rule is None else rule).attach(trainer, evaluator, model)
    plateau.attach(stopper, optimizer)
    setup(trainer, optimizer)
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: lrs.append(optimizer.param_groups[0]["lr"]))
    trainer.run([0], max_epochs=len(scores))
    return lrs, stopper.reason


@pytest.mark.parametrize(
    ("scores", "plateau", "rule", "expected"),
    [
        ([1] * 20, Plateau(2, 0.5), None, ([1, 1, 1, 0.5, 0.5, 0.25, 0.25], "patience")),
        ([1] * 20, Plateau(2, 0.5, patience=1), None, ([1, 1, 0.5, 0.25, 0.25], "patience")),
        ([1] * 20, Plateau(1, 0.5, patience=9), None, ([1, 1, 1, 0.5, 0.5], "patience")),
        ([1] * 20, Plateau(1, 0.5), Trend(30), ([1] * 4 + [0.5] * 3, "trend")),
        ([4, 3, 2, 1], Plateau(), None, ([1] * 4, "max_epochs")),
        ([1, NAN, 1], Plateau(patience=1), None, ([1, 1], "nonfinite")),
        ([1, 0, 0], Plateau(), Patience(2) | Target(0), ([1, 1], "target")),
    ],
)
def test_stops_only_after_last_lr_reduction(scores, plateau, rule, expected):
    assert run_with_plateau(scores, plateau, rule) == expected


def test_lr_change_outside_uncut_is_rejected():
    def attach_scheduler(trainer, optimizer):
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: optimizer.param_groups[0].update(lr=0.7))

    with pytest.raises(UsageError, match="uncut"):
        run_with_plateau([1] * 9, Plateau(), setup=attach_scheduler)


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda optimizer: schedulers.StepLR(optimizer, 2, 0.5),
        lambda optimizer: schedulers.LambdaLR(optimizer, lambda epoch: 1 / (1 + epoch)),
        lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 9, eta_min=0.001),
        lambda optimizer: schedulers.OneCycleLR(optimizer, 0.1, total_steps=70),
    ],
)
def test_reductions_multiply_scheduler_lr(scheduler):
    options = {
        "task": lambda: small_task(scheduler=scheduler),
        "handlers": [override_validation_loss([1] * 7)],
        "max_epochs": 7,
    }
    baseline, reduced = quick_fit(**options), quick_fit(patience=2, plateau=True, **options)
    ratios = [
        reduced_row["lr"] / row["lr"]
        for reduced_row, row in zip(reduced.history, baseline.history, strict=True)
    ]
    assert ratios == pytest.approx([1, 1, 1, 0.1, 0.1, 0.01, 0.01])
    assert [row["cuts"] for row in reduced.history] == [0, 0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("average", [False, True])
def test_rewind_restores_weights_and_optimizer_state_and_keeps_reduced_lr(average):
    task, best_states, epoch_start_states = small_task(), [], []

    def copy_state():
        return copy.deepcopy([task.model.state_dict(), task.optimizer.state_dict()["state"]])

    handlers = [
        override_validation_loss([3, 2, 1, 4, 4, 4, 4, 4, 4]),
        create_event_handler(StoppingEvents.IMPROVED, lambda: best_states.append(copy_state())),
        create_event_handler(Events.EPOCH_STARTED, lambda: epoch_start_states.append(copy_state())),
    ]
    result = quick_fit(
        task, 2, plateau=Plateau(rewind=True), average=average, handlers=handlers, max_epochs=9
    )
    assert_same([epoch_start_states[5], epoch_start_states[7]], [best_states[-1]] * 2)
    assert result.history[-1]["lr"] == pytest.approx(0.0003)


@pytest.mark.parametrize("options", [{"cuts": 0}, {"factor": 1}, {"factor": "x"}, {"patience": 0}])
def test_invalid_settings_are_rejected(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Plateau(**options)


def run_flat_scores(stopper, optimizers, check_count=9):
    """Run checks with a constant score, and return the learning rates of all groups at each one."""
    lrs = []
    for _ in range(check_count):
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        lrs.append([group["lr"] and float(group["lr"]) for group in groups])
        if stopper(1):
            break
    return lrs


def test_two_plateaus_reduce_lr_of_their_own_optimizers():
    model = CheckIndexModel()
    optimizers = [torch.optim.SGD(model.parameters(), 1) for _ in range(2)]
    stopper = EarlyStopping(1).watch(model)
    Plateau(1, 0.5).attach(stopper, optimizers[0])
    Plateau(2, 0.25).attach(stopper, optimizers[1])
    assert run_flat_scores(stopper, optimizers) == [[1, 1], [1, 1], [0.5, 0.25], [0.5, 0.0625]]


def test_float_tensor_and_none_lrs():
    model, shared_lr = torch.nn.ParameterList([*torch.ones(4, 1)]), torch.tensor(1.0)
    optimizers = [
        torch.optim.SGD([{"params": [p]} for p in model[:3]], shared_lr),
        torch.optim.SGD(model[3:], 1),
    ]
    optimizers[0].param_groups[2]["lr"] = None
    stopper = EarlyStopping(1, plateau=Plateau(1, 0.5)).watch(model, optimizers)
    assert run_flat_scores(stopper, optimizers)[-1] == [0.5, 0.5, None, 0.5]
    assert optimizers[0].param_groups[0]["lr"] is shared_lr


def test_optimizer_without_lr_is_rejected():
    model = CheckIndexModel()
    optimizer = torch.optim.SGD(model.parameters(), 1)
    optimizer.param_groups[0]["lr"] = None
    with pytest.raises(UsageError, match="no learning rate"):
        EarlyStopping(plateau=True).watch(model, optimizer)


@pytest.mark.parametrize(("user_lr", "expected_lr"), [(None, 1), (0.3, 0.3)])
def test_reset_undoes_lr_reductions(user_lr, expected_lr):
    model = CheckIndexModel()
    optimizer = torch.optim.SGD(model.parameters(), 1)
    stopper = EarlyStopping(1, plateau=Plateau(1, 0.5)).watch(model, optimizer)
    run_flat_scores(stopper, [optimizer])
    optimizer.param_groups[0]["lr"] = user_lr or 0.5
    stopper.reset()
    assert run_flat_scores(stopper, [optimizer]) == [[expected_lr], [expected_lr], [expected_lr / 2]]


def test_next_fit_starts_without_lr_reductions():
    task = small_task()
    options = {"patience": 1, "plateau": True, "handlers": [override_validation_loss([1] * 4)]}
    options["eval_on_start"] = False
    lrs = [[row["lr"] for row in quick_fit(task, **options).history] for _ in range(2)]
    assert lrs[0] == lrs[1] == pytest.approx([0.03, 0.03, 0.003, 0.0003])
