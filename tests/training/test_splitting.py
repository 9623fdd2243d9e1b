"""Validation by a splitter, and `cross_validate`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from sklearn.model_selection import GroupKFold, KFold, StratifiedShuffleSplit, TimeSeriesSplit
from torch.utils.data import DataLoader, TensorDataset

from ignite_es import UsageError, cross_validate
from tests.helpers import create_event_handler, create_samples, network, quick_fit, raise_error, small_task

pytestmark = pytest.mark.usefixtures("seeded_weights")
X, Y = create_samples(100)
GROUPS = np.arange(100) // 5
OPTIONS = {"seed": 0, "max_epochs": 3, "patience": None, "verbose": False, "curves": False}


def record_indices(wrap=lambda data: data, **fields):
    """Return the indices of the samples that the model saw in training, and those in validation."""
    indices = {True: set(), False: set()}

    def forward(model, inputs):
        indices[model.training].update(inputs[:, 0].long().tolist())
        return model(inputs[:, 1:])

    data = wrap((torch.cat([torch.arange(100)[:, None], X], 1), Y))
    quick_fit(small_task(train=data, test=None, forward=forward, **fields), run_dir=False)
    return sorted(indices[True]), sorted(indices[False])


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: DataLoader(TensorDataset(*data), 16, True)])
@pytest.mark.parametrize(
    ("splitter", "groups"),
    [(StratifiedShuffleSplit(random_state=1), None), (GroupKFold(4), GROUPS), (TimeSeriesSplit(2), None)],
)
def test_first_split_is_used(splitter, groups, wrap):
    expected = tuple(sorted(part) for part in next(splitter.split(X, Y, groups)))
    assert record_indices(wrap, val=splitter, groups=groups) == expected


def test_fraction_keeps_groups_together():
    train, val = record_indices(val=0.2, groups=GROUPS)
    assert len(val) == 20 and set(GROUPS[train]).isdisjoint(GROUPS[val])


def test_unseeded_splitter_follows_the_run_seed():
    assert record_indices(val=KFold(shuffle=True)) == record_indices(val=KFold(shuffle=True))


def test_out_of_fold_predictions_reproduce_each_score():
    folds = cross_validate(small_task, KFold(4), run_dir="cv", **OPTIONS)
    for result, score, (_, val) in zip(folds.results, folds.scores, KFold(4).split(X), strict=True):
        torch.testing.assert_close(folds.oof_predictions[val], result.model(X[val]).detach())
        assert F.cross_entropy(folds.oof_predictions[val], Y[val]).item() == pytest.approx(score)
    expected = torch.stack([result.model(X) for result in folds.results]).mean(0).detach()
    torch.testing.assert_close(folds.predict(X), expected)
    assert [result.run_dir.name for result in folds.results] == [f"fold_{number}" for number in range(1, 5)]


def test_number_of_folds_is_stratified_and_grouped():
    for split in cross_validate(small_task, 4, **OPTIONS).splits:
        assert (Y[split.val].bincount() - Y.bincount() / 4).abs().max() < 1
    for split in cross_validate(lambda: small_task(groups=GROUPS), 4, **OPTIONS).splits:
        assert set(GROUPS[split.train]).isdisjoint(GROUPS[split.val])


def test_samples_that_no_fold_validates_are_nan():
    predictions = cross_validate(small_task, TimeSeriesSplit(3), **OPTIONS).oof_predictions
    assert predictions.isnan().any(1).tolist() == [True] * 25 + [False] * 75


@pytest.mark.filterwarnings("ignore:.*(handler|starts a new run)")
@pytest.mark.parametrize("run_dir", ["cv", None])
def test_resume_trains_only_the_rest(run_dir):
    epochs = []

    def count_epoch():
        epochs.append(0)
        if len(epochs) == 5:
            raise_error()

    options = OPTIONS | {
        "run_dir": run_dir,
        "handlers": [create_event_handler(Events.EPOCH_STARTED, count_epoch)],
    }
    with pytest.raises(RuntimeError):
        cross_validate(small_task, 3, **options)
    resumed = cross_validate(small_task, 3, resume=True, **options)
    assert resumed.scores == cross_validate(small_task, 3, run_dir=False, **OPTIONS).scores
    assert len(epochs) == 10


def test_leaks_between_folds_are_refused():
    model = network()
    with pytest.raises(UsageError, match="earlier fold has trained"):
        cross_validate(lambda: small_task(model), **OPTIONS)
    norm = torch.nn.BatchNorm1d(6).requires_grad_(False)
    with pytest.raises(UsageError, match="earlier fold has trained"):
        cross_validate(lambda: small_task(torch.nn.Sequential(norm, network())), **OPTIONS)
    with pytest.raises(UsageError, match="other training data"):
        cross_validate(lambda: small_task(train=(X[torch.randperm(100)], Y)), **OPTIONS | {"seed": None})


def test_new_model_around_trained_layers_keeps_their_split():
    backbone = torch.nn.Linear(6, 6)

    def record_validation_inputs(seed):
        model, inputs = torch.nn.Sequential(backbone, torch.nn.Linear(6, 3)), []
        model.register_forward_pre_hook(lambda _, args: None if model.training else inputs.append(args[0]))
        task = small_task(model=model, train=(X, Y), val=0.2, test=None)
        quick_fit(task, seed=seed, run_dir=False)
        return inputs[0]

    assert torch.equal(record_validation_inputs(1), record_validation_inputs(2))
