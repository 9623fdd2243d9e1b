"""The stopper's scenarios for two processes. tests/training/two_ranks.py runs them."""

import gc
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ignite_es import EarlyStopping, Plateau
from ignite_es.rules import TimeLimit
from tests import helpers, zoo
from tests.helpers import NAN, CheckIndexModel, assert_same, load
from tests.loops import Experiment, compute_validation_loss, run_plain_loop

RUNNERS = (helpers.run_scripted_loop, helpers.run_scripted_engines)


def verify_scores_are_averaged_across_ranks():
    for run in RUNNERS:
        scores = [[1, 2, 5, 9, 9], [9, 6, 5, 4, 3]][dist.get_rank()]
        stopper, model = EarlyStopping(2, path=f"{run.__name__}.pt"), CheckIndexModel()
        assert (run(stopper, scores, model), model.check_index, stopper.best_score) == (4, 2, 4)
        assert Path(f"{run.__name__}.pt").exists() == (dist.get_rank() == 0)


def verify_nan_on_one_rank_stops_all():
    for run in RUNNERS:
        stopper = EarlyStopping()
        assert run(stopper, [1, NAN if dist.get_rank() else 0.5, 0.1], CheckIndexModel()) == 2
        assert (stopper.reason, stopper.best_check) == ("nonfinite", 1)


def verify_time_limit_on_one_rank_stops_all():
    stopper = EarlyStopping(rule=TimeLimit(100))
    state = stopper.state_dict()
    state["decider"]["seconds"] = 200 * dist.get_rank()
    stopper.load_state_dict(state)
    assert stopper(1)


def verify_ddp_model_is_saved_unwrapped():
    for wrap in (DistributedDataParallel, lambda model: torch.compile(DistributedDataParallel(model))):
        stopper = EarlyStopping()
        stopper(1, wrap(CheckIndexModel()))
        assert set(stopper.state_dict()["best"]["weights"]) == {"weight", "count"}


def train_in_plain_loop(shard, stopper, epochs, state=None):
    """Both ranks use the same batches, so sharding must not change the results."""
    torch.manual_seed(0)
    model = zoo.create_mlp_with(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    if shard:
        mesh = init_device_mesh("cpu", (2,))
        for module in (model[2], model):
            fully_shard(module, mesh=mesh)
    experiment = Experiment(model, torch.optim.SGD(model.parameters(), 0.5, momentum=0.9), epochs)
    if state:
        stopper.load_state_dict(state)
    run_plain_loop(stopper, experiment)
    assert compute_validation_loss(model) == pytest.approx(stopper.best_score)
    return [report.score for report in experiment.reports]


def find_referenced_tensors(root):
    visited, stack = {}, [root]
    while stack:
        if id(item := stack.pop()) not in visited and not isinstance(item, type | nn.Module | Optimizer):
            visited[id(item)] = item
            is_leaf = isinstance(item, torch.Tensor) or (callable(item) and item is not root)
            stack += [] if is_leaf else gc.get_referents(item)
    return [
        item
        for item in visited.values()
        if isinstance(item, torch.Tensor) and not isinstance(item, nn.Parameter)
    ]


def verify_sharded_model_matches_unsharded():
    for in_memory in (True, False):
        options = {"patience": 1, "average": True, "in_memory": in_memory, "overwrite": True}
        unsharded, sharded, loaded = (
            EarlyStopping(path=path, plateau=Plateau(1, rewind=True), **options)
            for path in ("unsharded.pt", "sharded.pt", "loaded.pt")
        )
        assert train_in_plain_loop(True, sharded, 30) == pytest.approx(
            train_in_plain_loop(False, unsharded, 30), rel=1e-4
        )
        assert (sharded.reason, sharded.report.curves["cuts"]) == ("patience", 1)
        state = sharded.state_dict()
        train_in_plain_loop(True, loaded, 0, state)
        # The plain tensors are views of the local shards.
        dtensors = [tensor for tensor in find_referenced_tensors(sharded) if type(tensor) is not torch.Tensor]
        assert len(dtensors) == 3 * 8 and all(len(tensor.to_local()) < len(tensor) for tensor in dtensors)
        if dist.get_rank() == 0:
            new_model = zoo.create_mlp_with(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
            new_model.load_state_dict(load("sharded.pt"))
            assert compute_validation_loss(new_model) == pytest.approx(sharded.best_score)
            assert_same(load("loaded.pt"), state["best"]["weights"])


SCENARIOS = [
    verify_sharded_model_matches_unsharded,
    verify_scores_are_averaged_across_ranks,
    verify_nan_on_one_rank_stops_all,
    verify_time_limit_on_one_rank_stops_all,
    verify_ddp_model_is_saved_unwrapped,
]
