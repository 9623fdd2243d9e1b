"""Plain loops in which the validation function, the optimizer or the model changes between calls."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ignite_es import EarlyStopping, UsageError
from tests.helpers import create_samples
from tests.zoo import ScheduleFreeSGD

X, Y = create_samples(60)


def compute_loss(model):
    return F.cross_entropy(model(X), Y)


def train(model, optimizer, steps=10):
    for _ in range(steps):
        optimizer.zero_grad()
        compute_loss(model).backward()
        optimizer.step()


def test_validate_function_rebound_to_another_model_is_ignored():
    runs = []
    for lr in (0.01, 0.5):
        model = nn.Linear(6, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr)
        runs.append((model, stopper := EarlyStopping(average=True).watch(model, optimizer)))
        train(model, optimizer)
        stopper(lambda: compute_loss(model))  # noqa: B023
    with pytest.warns(UserWarning, match="another model"):
        for trained_model, stopper in runs:
            stopper.restore_best()
            assert compute_loss(trained_model).item() == stopper.best_score
    assert [stopper.best_weights for _, stopper in runs] == ["averaged", "raw"]


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("switches_mode", [False, True])
def test_schedule_free_optimizer_is_evaluated_and_saved_in_eval_mode(average, switches_mode):
    def validate():
        assert not optimizer.param_groups[0]["train_mode"]
        score = compute_loss(model)
        if switches_mode:
            optimizer.train()
        return score

    model = nn.Linear(6, 3)
    optimizer = ScheduleFreeSGD(model.parameters())
    stopper = EarlyStopping(average=average).watch(model, optimizer)
    optimizer.train()
    for _ in range(3):
        train(model, optimizer)
        stopper(validate)
    stopper.restore_best()
    optimizer.eval()
    assert (compute_loss(model).item(), stopper.best_weights) == (stopper.best_score, "raw")


def test_weights_swapped_in_during_validation_are_saved():
    def validate():
        raw = {name: value.clone() for name, value in model.state_dict().items()}
        model.load_state_dict(nn.Linear(6, 3).state_dict())
        score = compute_loss(model)
        model.load_state_dict(raw)
        return score

    model = nn.Linear(6, 3)
    (stopper := EarlyStopping())(validate, model)
    assert compute_loss(model).item() != stopper.best_score
    stopper.restore_best(model)
    assert compute_loss(model).item() == stopper.best_score


def test_replaced_optimizer_warns():
    model = nn.Linear(6, 3)
    first, second = (torch.optim.SGD(model.parameters(), 0.1) for _ in range(2))
    stopper = EarlyStopping(plateau=True).watch(model, first)
    train(model, first)
    stopper(compute_loss(model))
    train(model, second)
    with pytest.warns(UserWarning, match="has not stepped"):
        stopper(compute_loss(model))


def test_next_fold_requires_reset():
    stopper, first, second = EarlyStopping(), nn.Linear(6, 3), nn.Linear(6, 3)
    stopper(1, first)
    stopper.restore_best(first)
    with pytest.raises(UsageError, match=r"reset\(\)"):
        stopper(2, second)
    stopper.reset()
    stopper(2, second)
    assert stopper.best_score == 2


@pytest.mark.parametrize("rebinds_index", [True, False])
def test_final_validation_is_skipped_if_the_function_now_selects_other_data(rebinds_index):
    model, scores, fold = nn.Linear(6, 3), [[0.5], [0.1]], 0
    optimizer, selected = torch.optim.SGD(model.parameters(), 0.1), scores[0]
    stopper = EarlyStopping().watch(model, optimizer)
    train(model, optimizer)
    stopper(lambda: min(scores[fold] + selected))
    train(model, optimizer)
    fold, selected = (1, selected) if rebinds_index else (0, scores[1])
    with pytest.warns(UserWarning) as caught:
        stopper.restore_best()
    assert stopper.best_score == 0.5 and "another model or data" in str(caught[0].message)


def test_best_metrics_include_dicts():
    stopper = EarlyStopping()
    stopper({"loss": 0.5, "recall": {"cat": torch.tensor(0.25)}})
    assert stopper.best_metrics == {"loss": 0.5, "recall": {"cat": 0.25}}
