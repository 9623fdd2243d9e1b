import http.server
import shutil
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ignite_es import EarlyStopping, UsageError, reference
from ignite_es.reference import cifar10, cora, datasets, mnist, sparse_gcn
from tests.helpers import load, quick_fit

pytest.importorskip("torchvision")
pytest.importorskip("torch_geometric")


@pytest.fixture
def mirror(monkeypatch):
    """Serve a directory on a loopback HTTP server, and redirect every download URL to it."""
    Path("mirror").mkdir()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=Path("mirror").resolve())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("torchvision.datasets.MNIST.mirrors", [f"{url}/"])
        monkeypatch.setattr("torchvision.datasets.CIFAR10.url", f"{url}/cifar.tar.gz")
        monkeypatch.setattr("torch_geometric.datasets.Planetoid.url", url)
        yield Path("mirror")
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mnist", "train-images-idx3-ubyte.* in data/MNIST/raw"),
        ("cifar10", "data_batch_1.* in data/cifar-10-batches-py"),
        ("cora", "ind.cora.x.* in data/Cora/raw"),
    ],
)
def test_failed_download_error_names_files_and_directory(name, message, mirror):
    with pytest.raises(UsageError, match=message):
        reference.get_recipe(name).task("data")


def test_stalled_download_times_out(monkeypatch):
    monkeypatch.setattr(datasets, "DOWNLOAD_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as server:  # It accepts connections and never responds.
        url = f"http://127.0.0.1:{server.getsockname()[1]}/cifar.tar.gz"
        monkeypatch.setattr("torchvision.datasets.CIFAR10.url", url)
        with pytest.raises(UsageError, match="timed out"):
            cifar10.task("data")
    assert socket.getdefaulttimeout() is None


def test_partly_downloaded_file_is_not_read_by_another_rank(tmp_path):
    path, has_started, has_read = tmp_path / "file", threading.Event(), threading.Event()

    def read_file(download):
        if download:
            path.write_text("partial")
            has_started.set()
            has_read.wait(0.3)
            path.write_text("complete")
        text = path.read_text()
        has_read.set()
        return text

    load_file = partial(datasets.load_dataset, "data", tmp_path, ["file"], read_file)
    with ThreadPoolExecutor() as executor:
        first = executor.submit(load_file)
        has_started.wait()
        assert load_file() == first.result() == "complete"


def test_missing_data_is_downloaded(real_data, mirror):
    shutil.copytree(real_data / "Cora/raw", mirror, dirs_exist_ok=True)
    assert cora.task("data").train.num_nodes == 2708


@pytest.mark.parametrize(
    ("name", "directory", "files"),
    [
        ("mnist", "MNIST/raw", mnist.FILES),
        ("cifar10", "cifar-10-batches-py", cifar10.FILES),
        ("cora", "Cora/raw", [f"ind.cora.{suffix}" for suffix in cora.FILE_SUFFIXES]),
    ],
)
def test_corrupt_data_error_names_directory(name, directory, files, mirror):
    Path("data", directory).mkdir(parents=True)
    for file in files:
        Path("data", directory, file).write_bytes(b"not the data")
    with pytest.raises(UsageError, match=f"{directory} is damaged"):
        reference.get_recipe(name).task("data")


def test_missing_extra_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision.datasets", None)
    with pytest.raises(UsageError, match=r"\[reference\]"):
        mnist.task()


def test_incompatible_torch_geometric_error_lists_compatible_versions(monkeypatch, tmp_path):
    Path("torch_geometric.py").write_text("import torch\ntorch.jit.removed_function")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("torch_geometric", "torch_geometric.datasets"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(UsageError, match=r"^torch_geometric cannot be imported .* torch 2\.15, .*$"):
        cora.task()


@pytest.mark.parametrize(
    ("module", "name", "mean", "std"),
    [(mnist, "MNIST", 0.1307, 0.3081), (cifar10, "CIFAR10", 0.5, 0.5)],
)
def test_images_match_torchvision_transforms(module, name, mean, std, real_data):
    vision = datasets.import_extra("torchvision")
    image, label = getattr(vision.datasets, name)(real_data, False, vision.transforms.ToTensor())[7]
    x, y = module.load_images(None, train=False)
    torch.testing.assert_close(x[7], (image - mean) / std)
    assert (y[7], len(y)) == (label, 10_000)


def test_pooling_before_relu_is_equivalent():
    pool_first, x = cifar10.create_model().eval(), torch.randn(4, 3, 32, 32)
    relu_first = nn.Sequential(*(pool_first[index] for index in (0, 2, 1, 3, 5, 4)), *pool_first[6:])
    gradients = [
        torch.autograd.grad(model(x).square().sum(), pool_first.parameters())
        for model in (pool_first, relu_first)
    ]
    torch.testing.assert_close(*gradients)
    assert torch.equal(pool_first(x), relu_first(x))


def assert_matches_standard_layers(x, edge_index):
    sparse, standard = (network(x.shape[1], 16, 8, 6).eval() for network in (sparse_gcn.SparseGCN, cora.GCN))
    for parameter in sparse.parameters():
        nn.init.normal_(parameter, std=0.3)
    standard.load_state_dict(sparse.state_dict())
    results = []
    for model in (sparse, standard):
        output = model(x, edge_index)
        F.cross_entropy(output, torch.arange(len(x)) % 6).backward()
        results.append({"output": output, **{name: p.grad for name, p in model.named_parameters()}})
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["Cora", "CiteSeer"])
def test_sparse_gcn_matches_standard_layers(name, real_data):
    graph = cora.planetoid(name)
    assert_matches_standard_layers(graph.x, graph.edge_index)


def test_sparse_gcn_matches_with_directed_duplicate_self_edges_and_isolated_nodes():
    torch.manual_seed(0)
    assert_matches_standard_layers(torch.randn(12, 5).relu(), torch.randint(9, (2, 60)))


def test_sparse_gcn_cache_is_invalidated_by_new_graph():
    model, x, edges = sparse_gcn.SparseGCN(3, 4, 2).eval(), torch.rand(5, 3), torch.tensor([[0, 1], [1, 2]])
    assert not torch.equal(model(x, edges), model(x, edges.flip(0)))
    assert not torch.equal(model(x, edges), model(x.mul_(2), edges))


def test_sparse_gcn_dropout_is_unbiased_and_independent():
    torch.manual_seed(0)
    mask = sparse_gcn._create_dropout_mask(torch.empty(20_001, 9))
    assert mask.unique().tolist() == [0, 2]
    torch.testing.assert_close(mask.mean(0), torch.ones(9), atol=0.03, rtol=0)
    torch.testing.assert_close(mask.T.corrcoef(), torch.eye(9), atol=0.03, rtol=0)


@pytest.mark.parametrize("preset", reference.PRESETS)
@pytest.mark.parametrize(
    ("name", "options", "min_accuracy"), [("cora", {}, 0.78), ("mnist", {"max_epochs": 1}, 0.94)]
)
def test_presets_reach_minimum_accuracy_on_real_data(name, options, min_accuracy, preset, real_data):
    recipe = reference.get_recipe(name, preset)
    result = quick_fit(recipe.task, stopping=EarlyStopping(**recipe.stopping), **recipe.options | options)
    assert result.test["accuracy"] > min_accuracy
    reference.get_recipe(name, "classic").task().model.load_state_dict(load(result.best_path))
