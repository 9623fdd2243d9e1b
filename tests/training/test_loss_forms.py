"""Each way to write a loss gives the value and the gradient of one large batch, or is rejected.

The batches are padded to different lengths, so their outputs cannot be concatenated.
"""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from ignite_es import Task, UsageError, evaluate
from tests.helpers import quick_fit, small_task

CLASS_WEIGHTS = torch.tensor([0, 0.6, 1.3, 0.9, 1.1, 0.7, 1.4])


class Terms:
    """The values from which the losses below are built. Target 0 is padding."""

    def __init__(self, output, target, model):
        self.output, self.target, self.model, self.mask = output, target, model, target != 0
        self.losses = F.cross_entropy(output.transpose(1, 2), target, reduction="none", ignore_index=0)

    def compute_mean(self, **options):
        return F.cross_entropy(self.output.flatten(0, 1), self.target.flatten(), ignore_index=0, **options)

    def list_sample_means(self):
        return [F.cross_entropy(*pair, ignore_index=0) for pair in zip(self.output, self.target, strict=True)]

    def compute_penalty(self):
        return sum(parameter.square().sum() for parameter in self.model.parameters())


def compute_view_loss(views):
    return F.cross_entropy(views @ views.T, torch.arange(len(views)) ^ 1)


ADDITIVE_LOSSES = {
    "torch's": lambda t: t.compute_mean(),
    "class weights": lambda t: t.compute_mean(weight=CLASS_WEIGHTS, label_smoothing=0.1),
    "masked mean": lambda t: (t.losses * t.mask).sum() / t.mask.sum(),
    "epsilon": lambda t: t.losses.sum() / (t.mask.sum() + 1e-8),
    "empty selection": lambda t: t.losses[t.target == 6].mean(),
    "clamped count": lambda t: t.losses.sum() / t.mask.float().sum().clamp(min=1),
    "Python count": lambda t: t.losses.sum() / max(t.mask.sum().item(), 1),
    "equal Python counts": lambda t: t.losses[:, :2].sum() / max((t.target[:, :2] > 0).sum().item(), 1),
    "in place": lambda t: t.losses.sum().div_(t.mask.sum()),
    "weighted mean": lambda t: (t.losses * CLASS_WEIGHTS[t.target]).sum() / CLASS_WEIGHTS[t.target].sum(),
    "selection": lambda t: t.losses[t.mask].mean() / 0.693,
    "mean of sample means": lambda t: (t.losses.sum(1) / t.mask.sum(1)).mean(),
    "mean of sample sums": lambda t: t.losses.mean(0).sum(),
    "sum": lambda t: t.compute_mean(reduction="sum") + t.output[:, 0].square().sum(),
    "clamped rare count": lambda t: t.losses.sum() / (t.target[:, :1] * t.mask == 6).sum().clamp(min=1),
    "empty batch": lambda t: t.losses[t.target == 6].mean() if 6 in t.target else t.output.sum() * 0,
    "mask from lengths": lambda t: t.losses[t.mask & (t.mask.cumsum(1) <= t.mask.sum(1).max())].mean(),
    "ensemble": lambda t: torch.stack([t.losses, t.losses.square()]).mean(0)[t.mask].mean(),
    "mask over channels": lambda t: (t.output.square() * t.mask[..., None]).sum() / (t.mask.sum() + 1e-5),
    "normalized class vectors": lambda t: (
        (t.output[:, 0] @ F.normalize(t.model[1].weight[:, :4])).square().mean()
    ),
    "squared norm": lambda t: (
        t.output[:, 0].norm(2).pow(2) / len(t.target) + t.output[:, 1].norm() ** 2 / float(len(t.target))
    ),
    "evidence bound": lambda t: (t.losses.sum() + t.output[:, 0].square().sum()) / len(t.target),
    "weight decay": lambda t: t.compute_mean() + 0.01 * t.compute_penalty(),
    "learned scale": lambda t: t.compute_mean() * t.model.log_scale.exp() - t.model.log_scale,
}
OTHER_LOSSES = {
    "normalized mask": lambda t: (t.losses * (t.mask / t.mask.sum())).sum(),
    "smoothed count": lambda t: t.losses.sum() / (t.mask.sum() + 1),
    "smoothed Python count": lambda t: t.losses.sum() / (t.mask.sum().item() + 1),
    "hand-written sum": lambda t: t.losses.sum(),
    "normalized by a number": lambda t: (t.losses / t.mask.sum().item()).sum(),
    "normalized per column": lambda t: (t.losses[:, :2] / t.mask[:, :2].sum(0)).sum(),
    "normalized terms": lambda t: (t.losses / len(t.target) + t.losses / len(t.target)).sum(),
    "normalized, then masked": lambda t: torch.where(t.mask, t.losses / t.mask.float().mean(), 0).mean(),
    "weighted means": lambda t: (torch.stack([t.compute_mean()] * 4) * torch.arange(4)).sum(),
    "weighted columns": lambda t: (t.output[:, 0, :4].square().mean(0) * torch.arange(4)).sum(),
    "standardized": lambda t: (t.output[:, 0] / t.output[:, 0].std()).abs().mean(),
    "top-k": lambda t: t.losses.flatten().topk(2 * len(t.target)).values.mean(),
    "sigmoid pairs": lambda t: F.softplus(t.output[:, 0] @ t.output[:, 1].T).sum(-1).mean(),
    "rare Python count": lambda t: t.losses.sum() / max((t.target == 6).sum().item(), 1),
    "two views": lambda t: compute_view_loss(t.output[:, :2].flatten(0, 1)),
    "risk sets": lambda t: t.output[:, 0, 0].logcumsumexp(0).mean(),
    "rescaled by a number": lambda t: (t.losses * (t.mask.numel() / t.mask.sum().item())).mean(),
    "loop": lambda t: sum(t.list_sample_means()) / len(t.target),
    "stack": lambda t: torch.stack(t.list_sample_means()).mean(),
    "two denominators": lambda t: t.compute_mean() + 0.5 * t.output[:, 0].square().mean(),
    "ratio of means": lambda t: (t.losses * (t.mask / t.mask.float().mean())).mean(),
    "scaled sum": lambda t: t.losses.sum() / 100,
    "penalty per sample": lambda t: (t.losses.sum() + t.compute_penalty()) / len(t.target),
    "relative": lambda t: t.losses.sum() / (t.output[..., 0].square() * t.mask).sum(),
    "root": lambda t: t.compute_mean().sqrt(),
    "maximum": lambda t: t.losses.max(),
    "conditional": lambda t: t.compute_mean() + (t.losses[t.target == 6].mean() if 6 in t.target else 0),
    "contrastive": lambda t: F.cross_entropy(t.output[:, 0] @ t.output[:, 1].T, torch.arange(len(t.target))),
}


class Tagger(nn.Sequential):
    def __init__(self, compute_loss):
        super().__init__(nn.Embedding(7, 5), nn.Linear(5, 7))
        self.compute_loss, self.log_scale = compute_loss, nn.Parameter(torch.tensor(0.3))

    def forward(self, x, labels=None):
        output = super().forward(x)
        return output if labels is None else {"loss": self.compute_loss(Terms(output, labels, self))}


def pad_samples(samples):
    return tuple(pad_sequence(column, batch_first=True) for column in zip(*samples, strict=True))


def verify_loss(compute_loss, is_in_model, sample_count, batch_size, is_training):
    torch.manual_seed(1)
    samples = [tuple(torch.randint(1, 7, (2, length))) for length in torch.randint(2, 15, (sample_count,))]
    loader, model = DataLoader(samples, batch_size, collate_fn=pad_samples), Tagger(compute_loss)
    expected_loss = (reference := copy.deepcopy(model))(*pad_samples(samples))["loss"]
    loss = None if is_in_model else lambda output, target: compute_loss(Terms(output, target, model))
    optimizer = torch.optim.SGD(model.parameters(), 1)
    task = Task(model=model, train=loader, val=loader, loss=loss, optimizer=optimizer)
    if is_training:
        quick_fit(task, max_epochs=1, accumulate=sample_count, run_dir=False, device="cpu")
        expected_loss.backward()
        torch.testing.assert_close(model[1].weight, reference[1].weight - reference[1].weight.grad)
    else:
        assert evaluate(task, "val", device="cpu")["loss"] == pytest.approx(expected_loss.item(), rel=1e-5)


CONFIGURATIONS = [
    (is_in_model, *sizes, is_training)
    for is_in_model in (False, True)
    for sizes in ((12, 4), (11, 4), (6, 1))
    for is_training in (False, True)
]


@pytest.mark.parametrize("name", ADDITIVE_LOSSES)
def test_additive_loss_is_exact(name):
    for configuration in CONFIGURATIONS:
        verify_loss(ADDITIVE_LOSSES[name], *configuration)


@pytest.mark.parametrize("name", OTHER_LOSSES)
def test_other_loss_is_exact_or_rejected(name):
    for configuration in CONFIGURATIONS:
        try:
            verify_loss(OTHER_LOSSES[name], *configuration)
        except UsageError as error:
            assert "loss_weight" in str(error)


@pytest.mark.parametrize("counts", [(5, 5), (4, 4, 4, 4), (5, 6)])
def test_python_count_is_not_a_constant_when_batches_have_equal_counts(counts):
    def compute_loss(output, mask):
        return (output.square() * mask).sum() / max(mask.sum().item(), 1)

    x, model = torch.randn(8 * len(counts), 2), nn.Linear(2, 1)
    mask = torch.cat([torch.arange(8) < count for count in counts]).float()[:, None]
    (gradient,) = torch.autograd.grad(compute_loss(model(x), mask), model.weight)
    expected, loader = model.weight - gradient, DataLoader(list(zip(x, mask, strict=True)), 8)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    task = Task(model=model, train=loader, val=loader, loss=compute_loss, optimizer=optimizer)
    quick_fit(task, max_epochs=1, accumulate=len(counts), run_dir=False, device="cpu")
    torch.testing.assert_close(model.weight, expected)


def compute_balanced_loss(logits, labels):
    fraction = int((labels == 0).sum()) / len(labels)
    weight = torch.where(labels == 0, 1 - fraction, fraction)
    return F.binary_cross_entropy_with_logits(logits[:, 0], (labels == 0).float(), weight)


@pytest.mark.parametrize(
    "compute_loss",
    [
        lambda logits, y: F.cross_entropy(logits, y, 1 / (y.bincount(minlength=3) + 1.0)),
        lambda logits, y: F.cross_entropy(logits, y, torch.tensor([1.0, 1.0, 1.0 + y.tolist().count(0)])),
        lambda logits, y: F.huber_loss(logits[:, 0], y.float(), delta=logits.abs().median().item()),
        compute_balanced_loss,
    ],
)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_own_loss_with_options_from_the_batch_needs_loss_weight(compute_loss, accumulate, seeded_weights):
    class Model(nn.Linear):
        def forward(self, x, labels):
            return compute_loss(super().forward(x), labels)

    task = small_task(Model(6, 3), loss=None, metrics={}, eval_batch_size=16 if accumulate == 1 else 64)
    with pytest.raises(UsageError, match="loss_weight"):
        quick_fit(task, accumulate=accumulate)
