"""A run resumes only if the task fingerprint matches."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from ignite.metrics import TopKCategoricalAccuracy
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils import data

from ignite_es import UsageError
from ignite_es.weights.digests import compute_digest
from tests.helpers import (
    assert_same_run,
    create_event_handler,
    create_samples,
    network,
    quick_fit,
    small_task,
)
from tests.training.test_data import IterablePairs, MapDataset
from tests.training.test_input import AugmentedDataset

X, Y = create_samples(100)


class FunctionalDropoutModel(nn.Linear):
    def __init__(self, dropout_rate):
        super().__init__(6, 3)
        self.options = SimpleNamespace(rate=dropout_rate)

    def forward(self, x):
        return super().forward(F.dropout(x, self.options.rate, self.training))


def create_task_with_optimizer(create_optimizer):
    model = network()
    return small_task(model, optimizer=create_optimizer(model))


def create_task_with_loss_config(variant):
    class Config:
        smoothing = variant / 9

    class Loss(nn.Module):
        def forward(self, output, y):
            return F.cross_entropy(output, y, label_smoothing=Config.smoothing)

    return small_task(loss=Loss())


def create_task_with_buffer(variant):
    model = network()
    model.register_buffer("temperature", torch.tensor(1.0 + variant))
    return small_task(model)


class ColumnSelector(nn.Linear):
    def __init__(self, columns=(0, 1), mask=(1.0, 1.0)):
        super().__init__(2, 3)
        self.columns = columns
        self.register_buffer("mask", torch.tensor(mask))

    def forward(self, x):
        return super().forward(x[:, self.columns] * self.mask)


def create_task_with_backbone(variant, is_frozen):
    backbone = nn.Linear(6, 6).requires_grad_(not is_frozen)
    backbone.load_state_dict({"weight": torch.eye(6).roll(variant, 0), "bias": torch.zeros(6)})
    return small_task(nn.Sequential(backbone, network()))


def create_task_with_loss_options(variant):
    options = {"label_smoothing": variant / 9}
    return small_task(loss=lambda output, y: F.cross_entropy(output, y, **options))


def replace_one_label(variant):
    return Y.index_fill(0, torch.tensor([41]), variant)


#: Each factory returns different tasks for 0 and 1. The key, up to "|", is the expected error text.
TASK_VARIANTS = {
    "training data's values": lambda n: small_task(train=(X, replace_one_label(n))),
    "validation data's values": lambda n: small_task(val=create_samples(37, n)),
    "training data's values|dataset": lambda n: small_task(train=MapDataset(X, replace_one_label(n))),
    "training data's values|subset": lambda n: small_task(
        train=data.Subset(MapDataset(X, Y), range(n, 90 + n))
    ),
    "training data's values|iterable dataset": lambda n: small_task(train=IterablePairs(X + n, Y)),
    "training data's samples": lambda n: small_task(
        train=data.DataLoader(list(zip(X + n, Y, strict=True)), 16)
    ),
    "training data's sampler": lambda n: small_task(
        train=data.DataLoader(MapDataset(X, Y), 16, shuffle=bool(n))
    ),
    "change in the model's 0.p": lambda n: small_task(nn.Sequential(nn.Dropout(n / 2), network())),
    "model's layers": lambda n: small_task(nn.Sequential([nn.Tanh, nn.Sigmoid][n](), network())),
    "model's options.rate": lambda n: small_task(FunctionalDropoutModel(n / 2)),
    "model's columns": lambda n: small_task(ColumnSelector(columns=[0, 1 + n])),
    "model's mask": lambda n: small_task(ColumnSelector(mask=[1.0, n])),
    "model's 0.weight|frozen": partial(create_task_with_backbone, is_frozen=True),
    "model's 0.weight|trainable": partial(create_task_with_backbone, is_frozen=False),
    "metric top": lambda n: small_task(metrics={"top": TopKCategoricalAccuracy(1 + n)}),
    "task's loss|dict": create_task_with_loss_options,
    "task's loss": lambda n: small_task(loss=nn.CrossEntropyLoss(label_smoothing=n / 9)),
    "task's loss|weights": lambda n: small_task(loss=partial(F.cross_entropy, weight=torch.ones(3) + n)),
    "task's loss|closure": lambda n: small_task(loss=lambda out, y: F.cross_entropy(out, y) + n * out.mean()),
    "task's loss|config class": create_task_with_loss_config,
    "change in the model's temperature": create_task_with_buffer,
    "task's prepare_batch": lambda n: small_task(prepare_batch=lambda batch: (batch[0] + n, batch[1])),
    "betas of parameter group 1": lambda n: create_task_with_optimizer(
        lambda m: torch.optim.Adam(m.parameters(), betas=(n / 2, 0.9))
    ),
    "lr of parameter group 2 was 0.1": lambda n: create_task_with_optimizer(
        lambda m: torch.optim.Adam(
            [{"params": m[0].parameters()}, {"params": m[1:].parameters(), "lr": 0.1 + n}]
        )
    ),
    "trainable": lambda n: small_task(nn.Sequential(nn.Linear(6, 6).requires_grad_(bool(n)), network())),
    "T_max of scheduler 1 was 3": lambda n: small_task(
        scheduler=lambda o: schedulers.CosineAnnealingLR(o, 3 + n)
    ),
    "lr_lambdas": lambda n: small_task(
        scheduler=lambda o: schedulers.LambdaLR(o, lambda epoch: 1 / (1 + n * epoch))
    ),
}


@pytest.mark.parametrize("name", TASK_VARIANTS)
def test_changed_task_starts_new_run_or_raises_naming_the_change(name):
    first, second = (partial(TASK_VARIANTS[name], n) for n in (0, 1))
    run_fit = partial(quick_fit, resume=True, max_epochs=1)
    run_dir = run_fit(first).run_dir
    assert run_fit(first).run_dir == run_dir
    with pytest.warns(UserWarning, match=f"starts a new run.*{run_dir.name}.*{name.partition('|')[0]}"):
        assert run_fit(second).run_dir != run_dir
    with pytest.raises(UsageError, match=name.partition("|")[0]):
        run_fit(second, run_dir=run_dir)


def test_same_task_skips_fingerprint_check():
    quick_fit(run_dir="run", max_epochs=2)
    rewritten = partial(small_task, loss=lambda out, y: F.cross_entropy(out, y))
    assert_same_run(quick_fit(rewritten, run_dir="run", resume=True, same_task=True), quick_fit())


def test_docstrings_names_and_annotations_do_not_block_resume():
    def original(output, y):
        return F.cross_entropy(output, y)

    def documented(output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """The cross-entropy."""
        return F.cross_entropy(output, y)  # A comment.

    quick_fit(partial(small_task, loss=original), run_dir="run", max_epochs=2)
    resumed = quick_fit(partial(small_task, loss=documented), run_dir="run", resume=True)
    assert_same_run(resumed, quick_fit(partial(small_task, loss=original)))


def test_change_in_a_file_that_the_loss_reads_is_detected_by_revalidation(tmp_path):
    path = tmp_path / "smoothing.txt"
    task = partial(
        small_task, loss=lambda output, y: F.cross_entropy(output, y, label_smoothing=float(path.read_text()))
    )
    path.write_text("0")
    quick_fit(task, run_dir="run", max_epochs=2)
    path.write_text("0.1")
    with pytest.raises(UsageError, match="had the validation loss"):
        quick_fit(task, run_dir="run", resume=True)


def test_new_run_due_to_lower_limit_is_explained():
    quick_fit(max_epochs=3)
    with pytest.warns(UserWarning, match="starts a new run.*max_epochs=3"):
        quick_fit(max_epochs=2, resume=True)


class UnseededDataset(MapDataset):
    def __getitem__(self, index):
        return self.x[index] + np.random.default_rng().random(), self.y[index]


def create_counting_loss():
    call_count, call_history = 0, []

    def loss(output, y):
        nonlocal call_count
        call_count += 1
        call_history.append(call_count)
        return F.cross_entropy(output, y)

    return loss


@pytest.mark.parametrize(
    "overrides",
    [{"train": AugmentedDataset(X, Y)}, {"train": UnseededDataset(X, Y)}, {"loss": create_counting_loss()}],
)
def test_fingerprint_ignores_nondeterministic_state(overrides):
    run_dirs = {
        quick_fit(small_task(**overrides), resume=True, seed=None, tags={"clip": torch.inf}).run_dir
        for _ in "ab"
    }
    assert len(run_dirs) == 1


def test_already_trained_task_object_resumes():
    def run_fit(*epoch_limits):
        torch.manual_seed(0)
        task = small_task(scheduler=lambda o: schedulers.StepLR(o, 1, 0.5))
        task.model[1].requires_grad_(False)
        unfreeze = create_event_handler(
            Events.EPOCH_STARTED(once=2), task.model[0].requires_grad_(False).requires_grad_
        )
        return [
            quick_fit(task, run_dir=f"{epoch_limits}", resume=True, max_epochs=n, handlers=[unfreeze])
            for n in epoch_limits
        ][-1]

    assert_same_run(run_fit(2, 3, 4), run_fit(4))


def test_resume_without_run_dir_selects_only_runs_within_current_limits():
    run_fit = partial(quick_fit, resume=True, max_epochs=40)
    short_run = run_fit(patience=2)
    assert run_fit(patience=5).run_dir == short_run.run_dir
    assert_same_run(run_fit(patience=2), quick_fit(patience=2, max_epochs=40))
    assert run_fit(patience=5, max_epochs=2).stopped_epoch == 2


def test_large_tensor_digest_depends_on_single_value_and_order():
    tensor = torch.randn(3000, 701)
    changed = tensor.clone()
    changed[1234, 567] += 1e-3
    digests = [
        compute_digest(variant)
        for variant in (tensor, changed, tensor.flip(0), tensor[:, torch.randperm(701)])
    ]
    assert len(set(digests)) == 4 and compute_digest(tensor.T.contiguous().T) == digests[0]


def test_digest_is_backward_compatible():
    assert (
        compute_digest([torch.arange(6.0).view(2, 3), torch.arange(2**20), {"a": np.arange(3, dtype="i4")}])
        == "478f425da564"
    )


def test_fingerprint_does_not_load_entire_on_disk_array():
    class OnDiskArray:
        ndim, __len__, __getitem__ = 2, X.__len__, X.__getitem__

        def __array__(self, *_, **__):
            pytest.fail("The entire array was loaded.")

    assert quick_fit(small_task(train=MapDataset(OnDiskArray(), Y)), max_epochs=1).best_check == 1
