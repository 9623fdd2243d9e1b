"""Input handling: DataFrames, augmented samples, slow loaders and invalid data."""

import multiprocessing
import random
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from torch import nn
from torch.utils import data

from ignite_es import UsageError, evaluate
from tests.helpers import (
    assert_same,
    assert_same_run,
    create_event_handler,
    create_samples,
    create_step_counter,
    load,
    quick_fit,
    small_task,
)
from tests.training.test_data import IterablePairs, MapDataset


def create_dataframe(x):
    return pd.DataFrame(x.double().numpy(), columns=list("abcdef"))


ARRAY_FORMATS = {
    "float64": lambda x, y: (x.double().numpy(), y.numpy()),
    "int32": lambda x, y: (x, y.int()),
    "dataframe": lambda x, y: (create_dataframe(x), pd.Series(y.numpy())),
    "nullable dataframe": lambda x, y: (
        create_dataframe(x).convert_dtypes(),
        pd.Series(y.numpy(), dtype="Int64"),
    ),
    "reversed view": lambda x, y: (x.flip(0).numpy()[::-1], y.flip(0).numpy()[::-1]),
    "list of labels": lambda x, y: (x, y.tolist()),
}


@pytest.mark.parametrize("convert", ARRAY_FORMATS.values(), ids=ARRAY_FORMATS)
def test_array_like_data_matches_tensor_training(convert):
    def create_task():
        return small_task(
            train=convert(*create_samples(100)),
            val=convert(*create_samples(37, 1)),
            test=convert(*create_samples(23, 2)),
        )

    assert_same_run(quick_fit(create_task), quick_fit())


def test_float64_dataset_trains():
    x, y = create_samples(100)
    assert quick_fit(small_task(train=MapDataset(x.double().numpy(), y.int().numpy()))).best_score < 1


def fill_row(tensor, value):
    return tensor.index_fill(0, torch.tensor([777]), value)


X, Y = create_samples(1000)


@pytest.mark.parametrize("split", ["train", "val", "test"])
@pytest.mark.parametrize(
    ("invalid_data", "message"),
    [
        ((X[:, :5], Y), "does not fit.*shapes"),
        ((X, fill_row(Y, 3)), "does not fit.*Target 3"),
        ((X, fill_row(Y, -1)), "does not fit.*Target -1"),
        ((fill_row(X, torch.nan), Y), "inputs or targets hold NaN"),
        ((X, np.array(list("abc"))[Y]), "no number"),
        ((create_dataframe(X).assign(c="text"), Y), "column 'c' is not numeric"),
        (create_dataframe(X), "one table"),
        (MapDataset(X[:, :5], Y), "does not fit.*shapes"),
    ],
)
def test_invalid_data_is_explained_and_test_data_never_costs_the_model(split, invalid_data, message):
    steps, counter = create_step_counter()
    needs_model = message.startswith(("does not fit", "inputs"))
    if split == "test" and needs_model:
        with pytest.warns(UserWarning, match=f"no test metrics.*test.*{message}"):
            result = quick_fit(lambda: small_task(test=invalid_data))
        expected = quick_fit()
        assert (result.test, result.reason, result.best_score) == (None, "max_epochs", expected.best_score)
        assert_same(result.model.state_dict(), load(expected.best_path))
        return
    with pytest.raises(UsageError, match=message) as exc_info:
        quick_fit(small_task(**{split: invalid_data}), handlers=[counter])
    assert split in str(exc_info.value)
    assert not steps or message.endswith(("shapes", "NaN"))


def test_broadcasting_validation_targets_are_rejected():
    task = small_task(
        nn.Linear(6, 1), loss=F.mse_loss, metrics={}, train=(X, X[:, :1]), val=(X, X[:, 0]), test=None
    )
    with pytest.raises(UsageError, match="on the validation data"):
        quick_fit(task)


class AugmentedDataset(MapDataset):
    def __getitem__(self, index):
        return self.x[index] + torch.randn(6) + np.random.rand() + random.random(), self.y[index]


def test_augmented_validation_is_independent_of_batch_size_and_workers():
    task = small_task(train=AugmentedDataset(*create_samples(100)), val=0.3)
    assert quick_fit(task).best_score == evaluate(task, "val")["loss"]
    scores = []
    for batch_size, worker_count in ((1, 0), (7, 0), (16, 2)):
        task.test = data.DataLoader(
            AugmentedDataset(*create_samples(40)),
            batch_size,
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
        )
        scores.append(evaluate(task)["loss"])
    assert scores == pytest.approx(scores[:1] * 3)


class SlowFirstSample(MapDataset):
    def __getitem__(self, index):
        time.sleep(0.1 * (index == 0))
        return super().__getitem__(index)


def test_out_of_order_loader_is_forced_in_order():
    def create_task(in_order):
        dataset = SlowFirstSample(*create_samples(100))
        return small_task(train=data.DataLoader(dataset, 16, num_workers=2, in_order=in_order))

    assert_same_run(*(quick_fit(partial(create_task, in_order), max_epochs=1) for in_order in (True, False)))


def test_single_sample_last_batch_is_dropped_for_lazy_batch_norm():
    model = nn.Sequential(nn.LazyBatchNorm1d(), nn.Linear(6, 3))
    assert quick_fit(small_task(model, train=create_samples(97))).history[0]["step"] == 6


def test_collator_generator_is_fixed_for_validation_and_checkpointed():
    class MaskingCollator:
        def __init__(self):
            self.generator = torch.Generator().manual_seed(3)

        def __call__(self, samples):
            x, y = data.default_collate(samples)
            return x * torch.rand(x.shape, generator=self.generator), y

    def create_task():
        return small_task(
            train=data.DataLoader(MapDataset(*create_samples(100)), 16, collate_fn=MaskingCollator()), val=0.3
        )

    quick_fit(create_task, run_dir="run", max_epochs=2)
    assert_same_run(quick_fit(create_task, run_dir="run", resume=True), quick_fit(create_task))
    assert quick_fit(task := create_task()).best_score == evaluate(task, "val")["loss"]


@pytest.mark.parametrize("as_dicts", [False, True])
def test_cached_dataset_is_read_once_and_matches_tensor_training(as_dicts):
    class CountingDataset(MapDataset):
        def __getitem__(self, index):
            reads.append(index)
            x, y = super().__getitem__(index)
            return {"input": x, "label": y} if as_dicts else (x, y)

    reads = []
    result = quick_fit(lambda: small_task(train=CountingDataset(*create_samples(1000)), val=0.2, cache=True))
    assert_same_run(result, quick_fit(lambda: small_task(train=create_samples(1000), val=0.2)))
    assert 1000 <= len(reads) < 1100


def test_uncacheable_data_is_rejected(monkeypatch):
    ragged = data.DataLoader([(torch.zeros(n + 1), 0) for n in range(9)], 1)
    for train, message in (
        (AugmentedDataset(X, Y), "augmentation"),
        (IterablePairs(X, Y), "IterableDataset"),
        (ragged, "stacked"),
    ):
        with pytest.raises(UsageError, match=message):
            quick_fit(small_task(train=train, cache=True))
    monkeypatch.setattr("ignite_es.training.data.cache.MAX_FREE_MEMORY_FRACTION", 0)
    with pytest.raises(UsageError, match="free memory"):
        quick_fit(small_task(train=MapDataset(X, Y), cache=True))


def test_persistent_workers_are_reused_and_stopped_after_run():
    workers = set()
    handler = create_event_handler(
        Events.ITERATION_COMPLETED, lambda: workers.update(multiprocessing.active_children())
    )
    loader = data.DataLoader(
        AugmentedDataset(*create_samples(100)), 16, num_workers=2, persistent_workers=True
    )
    quick_fit(small_task(train=loader), handlers=[handler])
    assert len(workers) == 2 and not any(worker.is_alive() for worker in workers)


def test_summary_reports_slow_data_loading(capsys):
    class SlowDataset(MapDataset):
        def __getitem__(self, index):
            time.sleep(0.01)
            return super().__getitem__(index)

    quick_fit(small_task(train=SlowDataset(*create_samples(100))), max_epochs=1, verbose=True)
    assert "Try Task(cache=True)" in capsys.readouterr().out


def test_dataframe_columns_are_matched_by_name():
    x, y = create_samples(50)
    table = create_dataframe(x)

    def evaluate_table(test_table):
        torch.manual_seed(0)
        return evaluate(small_task(train=(table, y), test=(test_table, y)), device="cpu")

    assert evaluate_table(table[list("fedcba")]) == evaluate_table(table)
    with pytest.raises(UsageError, match="column 'a'"):
        evaluate_table(table.rename(columns={"a": "z"}))


@pytest.mark.parametrize("tags", [{1: "a"}, ["a"]])
def test_tags_need_string_keys(tags):
    with pytest.raises(UsageError, match="tags must be"):
        quick_fit(tags=tags)


@pytest.mark.parametrize(("node_count", "has_masks"), [(8, False), (8, True), (5, True)])
def test_link_prediction_error_names_a_task_that_works(node_count, has_masks):
    geometric = pytest.importorskip("torch_geometric")
    edges, loss = torch.randint(node_count, (2, 5)), torch.nn.BCEWithLogitsLoss()
    graph = geometric.data.Data(torch.randn(node_count, 3), edges, y=torch.ones(node_count))
    graph.edge_label_index, graph.edge_label = edges, torch.tensor([0.0, 1, 0, 1, 1])
    if has_masks:
        graph.train_mask = graph.val_mask = torch.arange(node_count) < 2

    def forward(model, graph):
        return model(graph.x)[graph.edge_label_index].prod(0).sum(1)

    fields = {"model": torch.nn.Linear(3, 4), "forward": forward, "loss": loss, "test": None, "metrics": {}}
    with pytest.raises(UsageError, match=r"link prediction.*edge_label"):
        quick_fit(small_task(train=graph, val=graph, **fields))
    task = small_task(train=[graph], val=[graph], prepare_batch=lambda g: (g, g.edge_label), **fields)
    result = quick_fit(task)
    assert result.best_score == pytest.approx(loss(forward(task.model, graph), graph.edge_label).item())
