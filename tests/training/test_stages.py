import copy
import gc

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, Subset

from ignite_es import EarlyStopping, Task, UsageError, cross_validate, evaluate, fit

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(200, 6, generator=GENERATOR), torch.randint(2, [200], generator=GENERATOR)
ORDER = torch.randperm(200, generator=GENERATOR)


class RowDataset(Dataset):
    def __init__(self, row_count=200):
        self.inputs, self.targets = X[:row_count], Y[:row_count]

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], self.targets[index]


def create_task(model, train, val=0.25):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return Task(model=model, train=train, val=val, loss=nn.functional.cross_entropy, optimizer=optimizer)


def fit_stage(model, train, val=0.25):
    return fit(create_task(model, train, val), max_epochs=1, run_dir=False, verbose=False)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (((X[:190], Y[:190]),), ((X, Y),)),
        (((X, Y),), ((X[ORDER], Y[ORDER]),)),
        (((X, Y),), ((X, Y), 0.4)),
        (((X, Y), (-X, Y)), ((X, Y),)),
        ((RowDataset(),), (Subset(RowDataset(), ORDER.tolist()),)),
        ((RowDataset(150),), (RowDataset(),)),
    ],
    ids=["appended", "reordered", "larger fraction", "explicit val first", "dataset", "longer dataset"],
)
def test_later_stage_that_would_validate_on_trained_samples_is_rejected(first, second):
    model = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 2))
    fit_stage(model, *first)
    model[1].reset_parameters()
    with pytest.raises(UsageError, match="An earlier fit has trained this model on"):
        fit_stage(nn.Sequential(model), *second)


def test_fold_model_is_not_evaluated_on_its_training_samples():
    options = {"max_epochs": 1, "run_dir": False, "verbose": False}
    folds = cross_validate(lambda: create_task(nn.Linear(6, 2), (X, Y)), 2, **options)
    with pytest.raises(UsageError, match="An earlier fit"):
        evaluate(create_task(folds.results[0].model, (X, Y)), "val")


def test_later_stage_accepts_the_same_split_other_data_and_a_reinitialized_model():
    model = nn.Linear(6, 2)
    results = [fit_stage(model, (X, Y)), fit_stage(model, (X, Y), 0.1), fit_stage(model, (X + 1, Y), 0.5)]
    model.reset_parameters()
    results.append(fit_stage(model, (X[ORDER], Y[ORDER])))
    assert all(result.best_score is not None for result in results)


def test_later_stage_accepts_new_draws_from_few_distinct_samples():
    model, inputs = nn.Linear(6, 2), (X > 0).float()
    fit_stage(model, (inputs[:100], Y[:100]))
    assert fit_stage(model, (inputs[100:], Y[100:])).best_score is not None


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_copy_of_a_trained_model_keeps_its_split(is_reloaded):
    first = fit_stage(model := nn.Linear(6, 2), (X, Y))
    copied_model, best_score = nn.Linear(6, 2) if is_reloaded else copy.deepcopy(model), first.best_score
    copied_model.load_state_dict(model.state_dict())
    del first, model
    gc.collect()
    with pytest.raises(UsageError, match="earlier fit"):
        fit_stage(copied_model, (X[ORDER], Y[ORDER]))
    options = {"max_epochs": 1, "run_dir": False, "verbose": False, "eval_on_start": True}
    stopper = EarlyStopping()
    fit(create_task(copied_model, (X, Y)), stopper, seed=5, **options)
    assert stopper.history[0]["score"] == pytest.approx(best_score)
