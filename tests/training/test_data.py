from argparse import Namespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data

from ignite_es import UsageError, evaluate
from ignite_es.training.data import tensor_source
from ignite_es.training.data.splits import DataSplits
from tests.helpers import assert_same_run, create_samples, quick_fit, small_task

CPU = torch.device("cpu")


class MapDataset(data.Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class IterablePairs(data.IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


DATA_FORMATS = {
    "tensors": lambda x, y: (x, y),
    "arrays": lambda x, y: [x.numpy(), y.numpy()],
    "tensor dataset": data.TensorDataset,
    "subset": lambda x, y: data.Subset(data.TensorDataset(x.repeat(2, 1), y.repeat(2)), range(len(x))),
    "dataset": MapDataset,
    "loader": lambda x, y: data.DataLoader(MapDataset(x, y), 16, shuffle=True, drop_last=True),
    "sampler": lambda x, y: data.DataLoader(
        MapDataset(x, y), 16, sampler=data.SubsetRandomSampler(range(len(x)))
    ),
    "batches": lambda x, y: data.DataLoader(
        list(zip(x.split(16), y.split(16), strict=True)), batch_size=None
    ),
    "iterable dataset": IterablePairs,
}


@pytest.mark.parametrize("create_data", DATA_FORMATS.values(), ids=DATA_FORMATS)
def test_each_data_format_trains_and_evaluates_every_sample_once(create_data):
    task = small_task(
        train=create_data(*create_samples(100)),
        val=create_data(*create_samples(37, 1)),
        test=create_data(*create_samples(90, 2)),
    )
    result = quick_fit(task)
    x, y = create_samples(90, 2)
    output = task.model.eval()(x)
    assert result.test["loss"] == pytest.approx(F.cross_entropy(output, y).item())
    assert result.test["accuracy"] == (output.argmax(1) == y).sum().item() / 90 > 0.4


@pytest.mark.parametrize("name", DATA_FORMATS)
def test_validation_fraction_is_split_and_concatenated_or_rejected(name):
    def get_sample_ids(source):
        return sorted(int(i) for x, _ in source.get_evaluation_batches() for i in x[:, 0])

    task = small_task(train=DATA_FORMATS[name](torch.arange(100.0).unsqueeze(1), torch.zeros(100)), val=0.2)
    if name in ("batches", "iterable dataset"):
        with pytest.raises(UsageError, match="cannot be split"):
            DataSplits(task, CPU, 0)
        return
    splits = DataSplits(task, CPU, 0)
    assert (
        sorted(get_sample_ids(splits.train) + get_sample_ids(splits.val))
        == get_sample_ids(splits.concat_train_and_val())
        == list(range(100))
    )
    assert len(get_sample_ids(splits.val)) == 20 and get_sample_ids(splits.val) != get_sample_ids(
        DataSplits(task, CPU, 1).val
    )
    assert get_sample_ids(splits.select_subset(splits.val, 5)) == get_sample_ids(
        splits.select_subset(splits.val, 0.25)
    )
    assert (
        set(get_sample_ids(splits.select_subset(splits.val, 5)))
        < set(get_sample_ids(splits.val))
        == set(get_sample_ids(splits.select_subset(splits.val, 99)))
    )


def test_chunk_size_does_not_affect_results(monkeypatch):
    expected = quick_fit()
    monkeypatch.setattr(tensor_source, "CHUNK_BYTES", 1100)
    assert_same_run(expected, quick_fit())


def test_variable_length_epochs_are_each_read_once():
    class VariableLengthDataset(IterablePairs):
        epoch_sizes = iter([96, 48, 32, 80])

        def __iter__(self):
            return iter(IterablePairs(*create_samples(next(self.epoch_sizes))))

    result = quick_fit(lambda: small_task(train=VariableLengthDataset(None, None)))
    assert [row["step"] for row in result.history] == [6, 9, 11, 16]


def test_exhausted_iterable_dataset_raises():
    class SinglePassDataset(IterablePairs):
        def __iter__(self):
            return self.x

    for split in ("train", "val"):
        with pytest.raises(UsageError, match="no batches"):
            quick_fit(
                small_task(**{split: SinglePassDataset(iter(IterablePairs(*create_samples(32))), None)})
            )


def test_inplace_model_does_not_mutate_data():
    task = small_task(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 3)))
    quick_fit(task)
    assert torch.equal(task.train[0], create_samples(100)[0]) and torch.equal(
        task.val[0], create_samples(37, 1)[0]
    )


def test_dict_batches_with_custom_forward():
    def create_task():
        train, val = ([{"x": x, "y": y} for x, y in zip(*create_samples(n), strict=True)] for n in (200, 90))
        hooks = {"prepare_batch": lambda b: (b, b["y"]), "forward": lambda model, batch: model(batch["x"])}
        return small_task(train=data.DataLoader(train, 16), val=data.DataLoader(val, 16), test=None, **hooks)

    assert quick_fit(create_task).best_score < 0.9


def create_graph_task(**overrides):
    geometric = pytest.importorskip("torch_geometric")
    x, y = create_samples(60)
    masks = {f"{split}_mask": torch.arange(60) % 3 == i for i, split in enumerate(("train", "val", "test"))}
    graph = geometric.data.Data(x=x, y=y, edge_index=torch.randint(60, (2, 50)), **masks)
    model = geometric.nn.GCN(-1, 8, 2, 3)
    return small_task(model, **{"train": graph, "val": None, "test": graph} | overrides)


def test_graph_data_uses_split_masks():
    task = create_graph_task()
    result = quick_fit(task, refit=True, average=True)
    graph = task.train
    output = task.model.eval()(graph.x, graph.edge_index)
    for mask, loss in ((graph.val_mask, result.best_score), (graph.test_mask, result.test["loss"])):
        assert F.cross_entropy(output[mask], graph.y[mask]).item() == pytest.approx(loss)


def test_graph_model_accepts_data_object():
    class DataObjectModel(nn.Linear):
        def forward(self, batch):
            return super().forward(batch.x)

    graph = create_graph_task().train
    graph.batch = torch.zeros(60, dtype=torch.long)
    history = quick_fit(small_task(DataObjectModel(6, 3), train=graph, val=graph, test=None)).history
    assert history[-1]["train_loss"] < history[0]["train_loss"]


def test_graph_without_val_mask_raises():
    task = create_graph_task()
    del task.train.val_mask
    with pytest.raises(UsageError, match="val_mask"):
        quick_fit(task)


@pytest.mark.parametrize("data_format", ["tensors", "dataset"])
@pytest.mark.parametrize(("model", "expected_steps"), [(None, 6), (nn.Linear(6, 3), 7)])
def test_single_sample_last_batch_is_dropped_only_for_batch_norm(data_format, model, expected_steps):
    assert (
        quick_fit(small_task(model, train=DATA_FORMATS[data_format](*create_samples(97)))).history[-4]["step"]
        == expected_steps
    )


def test_node_model_supports_tuple_output():
    def forward(model, graph):
        return model(graph.x, graph.edge_index), graph.x, torch.tensor(1.0)

    def loss(output, target):
        assert len(output[1]) == len(target) == 20
        return F.cross_entropy(output[0], target)

    assert quick_fit(create_graph_task(forward=forward, loss=loss, metrics={}, test=None)).test.keys() == {
        "loss"
    }


def test_evaluate_requires_seed_for_unknown_split():
    task = small_task(val=0.3)
    with pytest.raises(UsageError, match="seed"):
        evaluate(task, "val")
    assert quick_fit(task, seed=3).best_score == evaluate(task, "val", device="cpu")["loss"]


class HalvingLoader(data.DataLoader):
    def __iter__(self):
        return ((x / 2, y) for x, y in super().__iter__())


def test_dataloader_subclass_iter_is_preserved():
    x, y = create_samples(40)
    task = small_task(train=HalvingLoader(MapDataset(x, y), 8), val=HalvingLoader(MapDataset(x, y), 8))
    assert quick_fit(task).best_score == pytest.approx(F.cross_entropy(task.model.cpu()(x / 2), y).item())


class AugmentedDataset(MapDataset):
    def __init__(self, noisy_indices=(), **attributes):
        super().__init__(*create_samples(1000))
        vars(self).update(attributes, noisy_indices=noisy_indices)

    def __getitem__(self, index):
        return self.x[index] + (torch.randn(6) if index in self.noisy_indices else 0), self.y[index]


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (AugmentedDataset([501]), "is random"),
        (data.DataLoader(AugmentedDataset([501]), 50, num_workers=1), "is random"),
        (AugmentedDataset(set_epoch=print), "set_epoch"),
        (
            AugmentedDataset(transform=Namespace(transforms=[Namespace(rng=torch.Generator())])),
            "random generator",
        ),
        (HalvingLoader(AugmentedDataset(), 8), "__iter__"),
        (data.DataLoader(AugmentedDataset(), 8, sampler=[1, 2]), "sampler"),
    ],
)
def test_cache_rejects_augmented_data(train, message):
    with pytest.raises(UsageError, match=message):
        quick_fit(small_task(train=train, cache=True))
