import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

from ignite_es.training.data import splits
from tests.helpers import load, quick_fit, small_task

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("received_signals"),
]


def create_task(optimizer=torch.optim.Adam):
    model = nn.Sequential(nn.Linear(6, 24), nn.LayerNorm(24), nn.ReLU(), nn.Linear(24, 3))
    task = small_task(model, optimizer=optimizer(model.parameters(), 0.01))
    task.scheduler = ExponentialLR(task.optimizer, 0.9)
    return task


def load_last_weights(result):
    return load(result.run_dir / "last.pt")["shared"]["task"]["model"]


def assert_close(left, right):
    torch.testing.assert_close(load_last_weights(left), load_last_weights(right), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(load(left.best_path), load(right.best_path), rtol=1e-3, atol=1e-4)


def test_cuda_matches_cpu_and_saves_cpu_weights():
    assert_close(quick_fit(create_task, device="cuda"), quick_fit(create_task))


def test_data_exceeding_device_memory_is_streamed(monkeypatch):
    resident = quick_fit(create_task, device="cuda")
    monkeypatch.setattr(splits, "MAX_FREE_MEMORY_FRACTION", 0)
    assert_close(quick_fit(create_task, device="cuda"), resident)


def test_cpu_validation_matches_cuda_validation():
    assert_close(
        quick_fit(create_task, device="cuda", validate_on="cpu"), quick_fit(create_task, device="cuda")
    )
