"""`predict`, `predict_proba` and calibration, against calls of the model itself."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from ignite.metrics import Accuracy, Fbeta
from sklearn.metrics import f1_score
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, StackDataset, TensorDataset, WeightedRandomSampler

from ignite_es import EarlyStopping, UsageError, predict
from tests.helpers import create_samples, network, quick_fit, small_task

pytestmark = pytest.mark.usefixtures("seeded_weights")
X, Y = create_samples(150, 5)
COLUMNS = list("abcdef")
FORMS = {
    "tensor": X,
    "array": X.double().numpy(),
    "labeled": (X, Y),
    "table": pd.DataFrame(X.numpy()),
    "dataset": TensorDataset(X),
    "stack": StackDataset(X, Y),
    "shuffling loader": DataLoader(TensorDataset(X, Y), 7, shuffle=True, drop_last=True),
    "loader of tensors": DataLoader(X, 7),
}


def create_binary_task(loss=None, final_layer=None):
    x, y = create_samples(200)
    model = nn.Sequential(nn.Linear(6, 1), final_layer or nn.Identity())
    data = pd.DataFrame(x.numpy(), columns=COLUMNS), pd.Series(y.numpy() == 0).astype(int)
    return small_task(model, train=data, val=0.3, test=None, metrics={}, loss=loss or nn.BCEWithLogitsLoss())


@pytest.mark.parametrize("form", FORMS)
def test_outputs_are_in_input_order(form):
    result = quick_fit()
    state = torch.get_rng_state()
    torch.testing.assert_close(result.predict(FORMS[form]), result.model(X).detach())
    assert torch.equal(torch.get_rng_state(), state)


def test_random_sampler_is_refused():
    loader = DataLoader(TensorDataset(X, Y), 7, sampler=WeightedRandomSampler([1.0] * 150, 150))
    with pytest.raises(UsageError, match="sampler determines the order"):
        quick_fit().predict(loader)


def test_time_major_outputs_are_refused():
    task = small_task(forward=lambda model, inputs: model(inputs).T)
    with pytest.raises(UsageError, match="first dimension"):
        predict(task, X)


def test_outputs_keep_their_structure():
    task = small_task(
        forward=lambda model, x: {"logits": model(x), "penalty": x.sum(), "rows": x[:, : len(x) // 20]}
    )
    outputs = predict(task, X)
    assert outputs["logits"].shape == (150, 3) and outputs["penalty"] is None and task.model.training
    assert [len(row) for row in outputs["rows"]] == [3] * 128 + [1] * 22


def test_run_dir_gives_the_best_weights_and_leaves_the_model_unchanged():
    result, task = quick_fit(), small_task()
    own_outputs = predict(task, X)
    for source in (task, small_task):
        assert torch.equal(predict(source, X, result.run_dir), result.predict(X))
    assert torch.equal(predict(task, X), own_outputs) and task.model.training


def test_run_dir_without_frozen_weights_requires_the_same_ones():
    def create_task():
        model = network()
        model[0].requires_grad_(False)
        return small_task(model)

    result = quick_fit(create_task, stopping=EarlyStopping(keep="trainable"), seed=3)
    assert torch.equal(predict(create_task, X, result.run_dir), result.predict(X))
    with pytest.raises(UsageError, match="frozen weights differ"):
        predict(create_task(), X, result.run_dir)


def test_result_keeps_its_weights_after_a_later_fit():
    task = small_task()
    first = quick_fit(task, max_epochs=1)
    expected = first.predict(X)
    second = quick_fit(task, run_dir=False, eval_on_start=False)
    assert torch.equal(first.predict(X), expected) and not torch.equal(second.predict(X), expected)
    quick_fit(task, eval_on_start=False)
    with pytest.raises(UsageError, match="weights have changed"):
        second.predict(X)


def test_result_is_picklable_without_its_task():
    result = quick_fit(small_task(loss=lambda output, target: F.cross_entropy(output, target)))
    assert pickle.loads(pickle.dumps(result)).val == result.val


def test_columns_are_matched_by_name():
    result, table = quick_fit(create_binary_task), pd.DataFrame(X.round().numpy(), columns=COLUMNS)
    expected = result.model(X.round()).detach()
    torch.testing.assert_close(result.predict(table[COLUMNS[::-1]].astype(int)), expected)
    with pytest.raises(UsageError, match="column 'f'"):
        result.predict(table[COLUMNS[:-1]])
    task = create_binary_task()
    task.train = task.train[0][COLUMNS[::-1]], task.train[1]
    with pytest.raises(UsageError, match="differ in name or order"):
        predict(task, table, result.run_dir)


def test_dict_of_arrays_trains_and_predicts():
    class Model(nn.Linear):
        def forward(self, left, right):
            return super().forward(torch.cat([left, right], 1))

    inputs = {"left": X[:, :2].double().numpy(), "right": X[:, 2:].numpy()}
    for train in (inputs | {"y": Y.numpy()}, (inputs, Y)):
        result = quick_fit(small_task(Model(6, 3), train=train, val=0.2, test=train))
        outputs = result.predict(dict(reversed(inputs.items())))
        torch.testing.assert_close(outputs, F.linear(X, result.model.weight, result.model.bias).detach())
        assert result.test["loss"] == pytest.approx(F.cross_entropy(outputs, Y).item())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": nn.BCELoss(), "final_layer": nn.Sigmoid()},
        {"loss": lambda output, target: F.binary_cross_entropy_with_logits(output[:, 0], target.float())},
    ],
)
def test_one_output_gives_two_probabilities(options):
    result = quick_fit(lambda: create_binary_task(**options))
    expected = result.model[0](X).sigmoid().detach()
    torch.testing.assert_close(result.predict_proba(X), torch.cat([1 - expected, expected], 1))


@pytest.mark.parametrize(
    ("layer", "loss"), [(nn.Identity(), F.cross_entropy), (nn.LogSoftmax(1), F.nll_loss)]
)
def test_temperature_minimizes_the_validation_loss(layer, loss):
    result = quick_fit(lambda: small_task(nn.Sequential(network(), layer), loss=loss))
    x_val, y_val = create_samples(37, 1)
    with torch.no_grad():
        logits, val_logits = result.model[0](X), result.model[0](x_val)
    temperature = min(np.arange(0.2, 5, 0.002), key=lambda value: F.cross_entropy(val_logits / value, y_val))
    torch.testing.assert_close(result.predict_proba(X), logits.softmax(1))
    torch.testing.assert_close(
        result.predict_proba(X, True), (logits / temperature).softmax(1), atol=1e-3, rtol=0
    )


def test_regression_has_no_probabilities():
    data = X, pd.Series(X.sum(1).numpy())
    result = quick_fit(
        small_task(nn.Linear(6, 1), train=data, val=data, test=None, loss=nn.MSELoss(), metrics={})
    )
    assert result.best_score == pytest.approx(F.mse_loss(result.predict(X)[:, 0], X.sum(1)).item())
    with pytest.raises(UsageError, match="cross-entropy"):
        result.predict_proba(X)


def test_graph_gives_all_nodes():
    geometric = pytest.importorskip("torch_geometric")
    mask = torch.arange(150) < 100
    edges = torch.stack([torch.arange(149), torch.arange(1, 150)])
    graph = geometric.data.Data(X, edges, y=Y, train_mask=mask, val_mask=~mask)
    result = quick_fit(small_task(geometric.nn.GCNConv(6, 3), train=graph, val=None, test=None))
    torch.testing.assert_close(result.predict(geometric.data.Data(X, edges)), result.model(X, edges).detach())


def test_result_keeps_its_weights_after_another_model_has_trained_a_shared_layer():
    first = quick_fit()
    expected = first.predict(X)
    assert quick_fit(small_task(nn.Sequential(first.model, nn.Linear(3, 3)))).history[0]["epoch"] == 0
    assert torch.equal(first.predict(X), expected) and not torch.equal(first.model(X), expected)


def compute_masked_loss(output, target):
    losses = F.binary_cross_entropy_with_logits(output, target.nan_to_num(), reduction="none")
    return losses[target >= 0].mean()


@pytest.mark.parametrize("missing", [None, -1.0, torch.nan])
def test_calibration_leaves_out_ignored_targets(missing):
    if missing is None:
        targets, loss = Y, lambda output, target: F.cross_entropy(output, target, ignore_index=0)
    else:
        targets, loss = F.one_hot(Y).float().where(X[:, 3:] < 0.5, missing), compute_masked_loss
    result = quick_fit(small_task(train=(X, targets), val=(X, targets), test=None, loss=loss, metrics={}))
    logits = result.predict(X)
    scaled = logits / min(np.arange(0.2, 3, 0.002), key=lambda value: loss(logits / value, targets))
    expected = scaled.softmax(1) if missing is None else scaled.sigmoid()
    torch.testing.assert_close(result.predict_proba(X, True), expected, atol=2e-3, rtol=0)


def test_auxiliary_binary_loss_leaves_the_classes_exclusive():
    def compute_loss(output, target):
        binary_loss = F.binary_cross_entropy_with_logits(output, F.one_hot(target, 3).float())
        return F.cross_entropy(output, target) + binary_loss

    result = quick_fit(small_task(loss=compute_loss))
    torch.testing.assert_close(result.predict_proba(X), result.predict(X).softmax(1))


def test_columns_are_never_matched_by_position():
    result, table = quick_fit(create_binary_task), pd.DataFrame(X.numpy(), columns=COLUMNS[::-1])
    with pytest.raises(UsageError, match="not a Series"):
        result.predict(table.iloc[0])
    with pytest.raises(UsageError, match="differ in name or order"):
        predict(small_task(nn.Sequential(nn.Linear(6, 1))), table, result.run_dir)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}]
)
def test_stream_is_complete_despite_drop_last(options):
    result = quick_fit(small_task(val=(loader := DataLoader(Stream(), 16, drop_last=True, **options))))
    assert result.best_score == pytest.approx(F.cross_entropy(result.predict(loader), Y).item())


def test_ignite_metrics_take_one_logit():
    task = create_binary_task()
    task.val, task.metrics = task.train, {"accuracy": Accuracy(), "f1": Fbeta(1.0)}
    result = quick_fit(task)
    classes = (result.predict(task.val)[:, 0] > 0).numpy()
    assert result.val["accuracy"] == (classes == task.val[1]).mean()
    assert result.val["f1"] == pytest.approx(f1_score(task.val[1], classes))
    assert result.history[-1]["train_accuracy"] == pytest.approx(result.history[-1]["val_accuracy"], abs=0.1)


def test_change_of_one_weight_is_noticed():
    result = quick_fit(small_task(nn.Sequential(nn.Linear(6, 500), nn.Linear(500, 3))))
    expected = result.predict(X)
    result.model[0].weight.data[7, 1] += 1
    assert torch.equal(result.predict(X), expected)


def test_wrapper_keeps_the_validation_split():
    first = quick_fit(small_task(val=0.3), seed=1)
    assert quick_fit(small_task(nn.Sequential(first.model), val=0.3)).history[0]["score"] == first.best_score


def test_missing_optional_input_is_refused():
    class Model(nn.Linear):
        def forward(self, x, offset=0):
            return super().forward(x + offset)

    task = small_task(Model(6, 3), train={"x": X, "offset": X, "y": Y})
    with pytest.raises(UsageError, match="no 'offset'"):
        predict(task, {"x": X, "ofset": X})


def test_tuple_of_inputs():
    task = small_task(
        train=((X[:, :2], X[:, 2:]), Y), val=0.2, test=None, forward=lambda m, x: m(torch.cat(x, 1))
    )
    result = quick_fit(task)
    torch.testing.assert_close(result.predict(task.train), result.model(X).detach())


def test_run_dir_requires_the_same_unsaved_tensors():
    class Model(nn.Linear):
        def __init__(self):
            super().__init__(6, 3)
            self.register_buffer("projection", torch.randn(6, 6), persistent=False)

        def forward(self, x):
            return super().forward(x @ self.projection)

    result = quick_fit(lambda: small_task(Model()), seed=3)
    assert torch.equal(predict(lambda: small_task(Model()), X, result.run_dir), result.predict(X))
    with pytest.raises(UsageError, match="did not save the model's projection"):
        predict(small_task(Model()), X, result.run_dir)


@pytest.mark.parametrize("scale", [-1, 10])
def test_loss_that_transforms_the_outputs_has_no_probabilities(scale):
    result = quick_fit(small_task(loss=lambda output, target: F.cross_entropy(scale * output, target)))
    with pytest.raises(UsageError, match="directly applies"):
        result.predict_proba(X)


@pytest.mark.parametrize(
    ("width", "convert_labels", "compute_loss"),
    [
        (
            1,
            lambda y: 2 * (y > 0) - 1,
            lambda o, y: F.binary_cross_entropy_with_logits(o[:, 0], (y > 0).float()),
        ),
        (
            2,
            lambda y: y,
            lambda o, y: F.binary_cross_entropy_with_logits(o, (y[:, None] > torch.arange(2)).float()),
        ),
        (3, lambda y: y + 1, lambda o, y: F.cross_entropy(o, y - 1)),
        (3, lambda y: y, lambda o, y: -o.log_softmax(-1).gather(1, y[:, None]).mean()),
    ],
)
def test_calibration_uses_the_targets_as_the_loss_converts_them(width, convert_labels, compute_loss):
    data = X, convert_labels(Y)
    result = quick_fit(
        small_task(nn.Linear(6, width), train=data, val=data, test=None, loss=compute_loss, metrics={})
    )
    logits = result.predict(X)
    scaled = logits / min(np.arange(0.2, 3, 0.002), key=lambda value: compute_loss(logits / value, data[1]))
    expected = scaled.softmax(1) if width == 3 else scaled.sigmoid()
    torch.testing.assert_close(result.predict_proba(X, True)[:, -width:], expected, atol=2e-3, rtol=0)


def test_second_stage_matches_columns_by_name():
    first, task = quick_fit(create_binary_task), create_binary_task()
    data = task.train[0][COLUMNS[::-1]], task.train[1]
    task = small_task(first.model, train=data, val=0.3, test=None, metrics={}, loss=task.loss)
    assert torch.equal(predict(task, data), first.predict(data))
    assert quick_fit(task).history[0]["score"] == first.best_score


def test_shuffling_loader_of_whole_batches_is_read_in_order():
    result = quick_fit()
    loader = DataLoader(list(X.split(7)), batch_size=None, shuffle=True)
    torch.testing.assert_close(result.predict(loader), result.predict(X))
