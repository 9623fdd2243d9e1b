"""The validation loss equals the loss computed on the full dataset."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from ignite_es import Task, UsageError, evaluate
from tests.helpers import create_samples, quick_fit, small_task

CLASS_WEIGHTS = torch.tensor([0.1, 1, 10])
CRITERION = nn.CrossEntropyLoss(ignore_index=2)
#: Losses that can be accumulated across batches.
ADDITIVE_LOSSES = {
    "mean": F.cross_entropy,
    "class weights": nn.CrossEntropyLoss(CLASS_WEIGHTS),
    "ignored": nn.CrossEntropyLoss(ignore_index=1),
    "combined options": nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1, ignore_index=0),
    "sum": partial(F.cross_entropy, reduction="sum"),
    "weights in a closure": lambda out, y: F.nll_loss(out.log_softmax(1), y, CLASS_WEIGHTS),
    "ignored in a closure": lambda out, y: 2 * CRITERION(out, y),
    "scaled sum": lambda out, y: 0.5 * F.cross_entropy(out, y, reduction="sum"),
    "sum plus sum": lambda out, y: F.cross_entropy(out, y, reduction="sum") + out.square().sum(),
    "sum of means": lambda out, y: torch.stack([F.cross_entropy(out, y), out.square().mean()]).sum(),
    "mean, then sum": lambda out, y: (out - F.one_hot(y, 3)).square().mean(0).sum(),
    "dict": lambda out, y: {"loss": F.cross_entropy(out, y), "size": out.abs().sum()},
}
NON_ADDITIVE_LOSSES = {
    "rmse": lambda out, y: (out[:, 0] - y).square().mean().sqrt(),
    "sum plus mean": lambda out, y: F.cross_entropy(out, y, reduction="sum") + out.square().mean(),
    "weighted plus unweighted": lambda out, y: F.cross_entropy(out, y, CLASS_WEIGHTS) + out.square().mean(),
    "dice": lambda out, y: 1 - out.softmax(1)[y == 1, 1].sum() / (out.softmax(1)[:, 1].sum() + 1),
    "contrastive": lambda out, _: F.cross_entropy(out @ out.T, torch.arange(len(out))),
}


def compute_full_dataset_losses(task):
    losses = task.loss(task.model.eval()(task.val[0]), task.val[1])
    return {
        name: loss.item() for name, loss in (losses if isinstance(losses, dict) else {"loss": losses}).items()
    }


@settings(max_examples=250, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([*ADDITIVE_LOSSES, *NON_ADDITIVE_LOSSES]),
    st.integers(20, 70),
    st.integers(1, 80),
    st.booleans(),
    st.booleans(),
)
def test_validation_loss_is_independent_of_batching(
    name, sample_count, batch_size, is_sorted, exceeds_buffer
):
    torch.manual_seed(sample_count)
    x, y = create_samples(sample_count, sample_count)
    order = y.argsort() if is_sorted else torch.arange(sample_count)
    task = small_task(
        loss=(ADDITIVE_LOSSES | NON_ADDITIVE_LOSSES)[name],
        val=(x[order], y[order]),
        eval_batch_size=batch_size,
        metrics={},
    )
    with patch(
        "ignite_es.training.evaluation.loss_reduction.MAX_BUFFER_BYTES", 0 if exceeds_buffer else 2**20
    ):
        assert evaluate(task, "val") == pytest.approx(compute_full_dataset_losses(task), rel=1e-5)


def test_non_additive_loss_exceeding_buffer_limit_raises(monkeypatch):
    monkeypatch.setattr("ignite_es.training.evaluation.loss_reduction.MAX_REQUIRED_BUFFER_BYTES", 500)
    fields = {"loss": NON_ADDITIVE_LOSSES["rmse"], "val": create_samples(99), "eval_batch_size": 8}
    with pytest.raises(UsageError, match="loss_weight"):
        quick_fit(small_task(**fields))
    assert quick_fit(small_task(loss_weight="samples", **fields)).test


def test_contrastive_loss_exceeding_sample_limit_raises(monkeypatch):
    monkeypatch.setattr("ignite_es.training.evaluation.loss_reduction.MAX_COUPLED_SAMPLES", 30)
    with pytest.raises(UsageError, match="loss_weight"):
        evaluate(small_task(loss=NON_ADDITIVE_LOSSES["contrastive"], eval_batch_size=8), "val")


class LanguageModel(nn.Module):
    def __init__(self, shift=1, returns_logits=True):
        super().__init__()
        self.embedding, self.shift, self.returns_logits = nn.Embedding(11, 11), shift, returns_logits

    def forward(self, input_ids, labels):
        logits = self.embedding(input_ids)
        loss = F.cross_entropy(logits[:, : labels.shape[1] - self.shift].mT, labels[:, self.shift :])
        return {"loss": loss, "logits": logits} if self.returns_logits else loss


def collate_padded(sequences):
    return {"input_ids": pad_sequence(sequences, True), "labels": pad_sequence(sequences, True, -100)}


def create_language_task(model, lengths, batch_size, collate=collate_padded, **fields):
    sequences = [
        torch.randint(1, 11, [length], generator=torch.Generator().manual_seed(length)) for length in lengths
    ]
    loader = DataLoader(sequences, batch_size, collate_fn=collate)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    return Task(model=model, train=loader, val=loader, optimizer=optimizer, **fields), sequences


@pytest.mark.parametrize("lengths", [(40, 2), (40, 2, 7, 7, 19), (9, 9, 9, 9, 30, 3)])
@pytest.mark.parametrize("batch_size", [1, 2, 3])
@pytest.mark.parametrize("shift", [0, 1])
def test_model_computed_loss_is_weighted_by_token_count(lengths, batch_size, shift):
    task, sequences = create_language_task(LanguageModel(shift), lengths, batch_size)
    assert evaluate(task, "val")["loss"] == pytest.approx(
        task.model(**collate_padded(sequences))["loss"].item()
    )


@pytest.mark.parametrize("loss_weight", [None, lambda _, labels: labels.numel() - 1])
def test_model_that_returns_only_its_loss_is_weighted_by_token_count(loss_weight):
    task, sequences = create_language_task(LanguageModel(returns_logits=False), (40, 2), 1)
    task.loss_weight = loss_weight
    assert evaluate(task, "val")["loss"] == pytest.approx(task.model(**collate_padded(sequences)).item())


@pytest.mark.parametrize("batch_size", [1, 2, 4])
@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: F.cross_entropy(out.flatten(0, 1), y.flatten(), ignore_index=0),
        lambda out, y: F.cross_entropy(out.mT, y, ignore_index=0, reduction="none").sum(1).mean(),
        lambda out, y: F.cross_entropy(out[:, :-1].mT, y[:, 1:], ignore_index=0),
    ],
)
def test_per_batch_padding_matches_full_dataset_loss(loss, batch_size):
    def collate(sequences):
        return (pad_sequence(sequences, True),) * 2

    task, sequences = create_language_task(
        nn.Embedding(11, 11), (40, 2, 7, 7, 19), batch_size, collate, loss=loss
    )
    x, y = collate(sequences)
    assert evaluate(task, "val")["loss"] == pytest.approx(loss(task.model(x), y).item())


class PenalizedLinear(nn.Linear):
    """Stores a loss term in `penalty`, and adds input noise scaled by `noise`."""

    noise = 0.0

    def forward(self, x):
        self.penalty = x.square().sum()
        return super().forward(x + self.noise * torch.randn_like(x))


@pytest.mark.parametrize("noise", [0, 1e-3])
def test_loss_reading_forward_state_matches_full_dataset_loss(noise):
    model = PenalizedLinear(6, 3)
    model.noise = noise
    task = small_task(
        model, loss=lambda out, y: F.cross_entropy(out, y, reduction="sum") + model.penalty, eval_batch_size=5
    )
    assert evaluate(task, "val")["loss"] == pytest.approx(
        compute_full_dataset_losses(task)["loss"], rel=1e-5 + noise
    )


@pytest.mark.parametrize("name", [*ADDITIVE_LOSSES, "tokens"])
def test_gradient_accumulation_matches_large_batch(name):
    def run_fit(batch_size, accumulate):
        torch.manual_seed(0)
        model = nn.Linear(6, 3)
        task = small_task(model, loss=ADDITIVE_LOSSES.get(name, F.mse_loss), batch_size=batch_size)
        task.optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
        if name == "tokens":
            task, _ = create_language_task(
                LanguageModel(), (40, 2, 7, 7, 19, 3, 30, 5, 5, 11, 2, 8, 9), batch_size
            )
        result = quick_fit(task, accumulate=accumulate, max_epochs=2)
        return result.model.state_dict(), [(row["step"], row["val_loss"]) for row in result.history]

    torch.testing.assert_close(run_fit(3, 3), run_fit(9, 1), rtol=1e-5, atol=1e-5)


def test_gradient_accumulation_rejects_non_additive_loss():
    with pytest.raises(UsageError, match=r"accumulate needs.*loss_weight"):
        quick_fit(small_task(loss=NON_ADDITIVE_LOSSES["rmse"]), accumulate=2)


@pytest.mark.parametrize("batch_size", [1, 7])
def test_model_computed_class_weighted_loss_on_sorted_data(batch_size):
    class ClassWeightedModel(nn.Linear):
        def forward(self, x, y):
            return F.cross_entropy(logits := super().forward(x), y, CLASS_WEIGHTS), logits

    x, y = create_samples(60)
    loader = DataLoader(TensorDataset(x[y.argsort()], y.sort().values), batch_size)
    task = small_task(ClassWeightedModel(6, 3), loss=None, val=loader)
    assert evaluate(task, "val")["loss"] == pytest.approx(task.model(x, y)[0].item())


@pytest.mark.parametrize("batch_size", [1, 3])
def test_time_major_batches_are_exact_or_rejected(batch_size):
    def compute_losses(loss):
        task, sequences = create_language_task(
            model,
            (9, 9, 9, 9, 9, 5, 9),
            batch_size,
            lambda sequences: (pad_sequence(sequences),) * 2,
            loss=loss,
        )
        return evaluate(task, "val")["loss"], loss(
            model(pad_sequence(sequences)), pad_sequence(sequences)
        ).item()

    def compute_token_loss(out, y, **options):
        return F.cross_entropy(out.flatten(0, 1), y.flatten(), ignore_index=0, **options)

    model = nn.Embedding(11, 11)
    actual, expected = compute_losses(compute_token_loss)
    assert actual == pytest.approx(expected)
    for loss in (
        lambda out, y: compute_token_loss(out[:-1], y[1:]),
        lambda out, y: compute_token_loss(out, y, reduction="sum") / y.shape[1],
    ):
        with pytest.raises(UsageError, match="loss_weight"):
            compute_losses(loss)


def test_padding_absent_from_first_batches_is_handled():
    def loss(out, y):
        return (F.cross_entropy(out.mT, y, reduction="none") * (y > 0)).sum() / (y > 0).sum()

    lengths = [3 if n == 51 else 9 + n // 96 for n in range(100)]
    task, sequences = create_language_task(
        nn.Embedding(11, 11), lengths, 8, lambda sequences: (pad_sequence(sequences, True),) * 2, loss=loss
    )
    full_batch = pad_sequence(sequences, True)
    assert evaluate(task, "val")["loss"] == pytest.approx(loss(task.model(full_batch), full_batch).item())
