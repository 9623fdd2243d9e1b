"""Tests that need the strict device. test_device.py runs them in a subprocess."""

from collections import UserDict
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from torch.nn.utils.rnn import pack_sequence
from torch.optim import lr_scheduler as schedulers
from torch.utils import data

from tests import strict_device
from tests.helpers import (
    create_event_handler,
    create_samples,
    load,
    quick_fit,
    small_task,
)


def load_last_weights(result):
    return load(result.run_dir / "last.pt")["shared"]["task"]["model"]


def test_strict_device_matches_cpu():
    actual, expected = (quick_fit(device=device, average=True) for device in ("strict", "cpu"))
    torch.testing.assert_close(load(actual.best_path), load(expected.best_path))
    assert (
        actual.test == pytest.approx(expected.test)
        and next(actual.model.parameters()).device.type == "strict"
    )


def create_loader():
    return data.DataLoader(data.TensorDataset(*create_samples(100)), 16, shuffle=True)


WEIGHTED_LOSS = partial(F.cross_entropy, weight=torch.tensor([1.0, 2, 3]))


@pytest.mark.parametrize("overrides", [{}, {"train": create_loader()}, {"loss": WEIGHTED_LOSS}])
@pytest.mark.parametrize("options", [{}, {"average": True, "accumulate": 2, "clip_norm": 0.1}])
def test_training_step_causes_no_host_sync(overrides, options, monkeypatch):
    monkeypatch.setattr("ignite_es.training.evaluation.loss_reduction.BLOCK_SIZE", 2)
    monkeypatch.setattr("ignite_es.training.meter.MAX_OUTPUTS", 2)
    monkeypatch.setattr("ignite_es.training.data.tensor_source.CHUNK_BYTES", 600)
    syncs_per_step = []
    handlers = [
        create_event_handler(Events.EPOCH_STARTED, strict_device.host_syncs.clear),
        create_event_handler(
            Events.ITERATION_COMPLETED(once=1), strict_device.host_syncs.clear
        ),  # The first batch is verified.
        create_event_handler(
            Events.ITERATION_COMPLETED, lambda: syncs_per_step.append(list(strict_device.host_syncs))
        ),
    ]
    task = small_task(scheduler=lambda o: schedulers.OneCycleLR(o, 0.1, 99), **overrides)
    quick_fit(task, handlers=handlers, max_epochs=2, **options)
    assert len(syncs_per_step) >= 8 and not any(syncs_per_step) and strict_device.host_syncs


@dataclass(frozen=True)
class DataclassBatch:
    x: torch.Tensor


class DictBatch(dict):
    pass


class ObjectBatch:
    def __init__(self, x):
        self.x = x


WRAPPERS = {
    "dataclass": (DataclassBatch, lambda batch: batch.x),
    "object": (ObjectBatch, lambda batch: batch.x),
    "UserDict": (lambda x: UserDict(x=x), lambda batch: batch["x"]),
    "dict subclass": (lambda x: DictBatch(x=x), lambda batch: batch["x"]),
    "packed": (
        lambda x: pack_sequence(list(x[:, None])),
        lambda batch: batch.batch_sizes.numpy().all() * batch.data,
    ),
}


@pytest.mark.parametrize(("wrap", "unwrap"), WRAPPERS.values(), ids=WRAPPERS)
def test_custom_batch_types_are_moved_to_device(wrap, unwrap):
    def collate(samples):
        x, y = data.default_collate(samples)
        return wrap(x), y

    def create_task():
        loaders = {
            split: data.DataLoader(data.TensorDataset(*create_samples(40)), 16, collate_fn=collate)
            for split in ("train", "val")
        }
        return small_task(forward=lambda model, batch: model(unwrap(batch)), test=None, **loaders)

    assert quick_fit(create_task).best_score == pytest.approx(quick_fit(create_task, device="cpu").best_score)
