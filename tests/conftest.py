import multiprocessing
import os
import signal
import socket
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

# A shell starts background jobs with SIGINT ignored, but the SIGINT tests need Python's default handler.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Preload torch in the fork server, so that DataLoader workers do not each import it.
multiprocessing.set_forkserver_preload(["torch", "ignite_es.training.fit"])

# Use one thread per process: tests run in parallel, and their models are small.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
if "IGNITE_ES_DATA" in os.environ:
    os.environ["IGNITE_ES_DATA"] = str(Path(os.environ["IGNITE_ES_DATA"]).resolve())


# These modules import an optional library at module level. Other tests use importorskip.
collect_ignore = [] if all(map(find_spec, ["lightning", "optuna", "transformers"])) else ["integrations"]


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def seeded_weights():
    """For tests that create a model outside `fit`, whose seed does not cover it."""
    torch.manual_seed(0)


@pytest.fixture
def received_signals():
    """Install SIGINT and SIGTERM handlers so that an interrupted `fit` returns. Yield the signal list."""
    received = []
    signal_numbers = (signal.SIGINT, signal.SIGTERM)
    previous_handlers = {
        signal_number: signal.signal(
            signal_number, lambda received_number, _: received.append(received_number)
        )
        for signal_number in signal_numbers
    }
    yield received
    for signal_number, handler in previous_handlers.items():
        signal.signal(signal_number, handler)


@pytest.fixture
def loopback(monkeypatch):
    """Restrict process groups to the loopback interface and the CPU."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def real_data():
    if not (Path(os.environ.get("IGNITE_ES_DATA", "")) / "Cora").exists():
        pytest.skip("IGNITE_ES_DATA does not point at the reference data")
    return Path(os.environ["IGNITE_ES_DATA"])
