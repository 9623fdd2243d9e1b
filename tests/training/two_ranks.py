"""Scenarios that test_distributed.py runs in two processes, in a user-created process group."""

import os
import pickle
import signal
import sys
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ignite.engine import Events
from ignite.metrics import Accuracy, ConfusionMatrix, Fbeta, MetricsLambda
from sklearn.metrics import accuracy_score
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

from ignite_es import Plateau, UsageError, evaluate
from ignite_es.utils import distributed
from ignite_es.weights.state_dict import unwrap_model
from ignite_es.weights.tensors import gather_full_state
from tests import helpers
from tests.helpers import assert_same, create_event_handler, create_samples, load, quick_fit, small_task
from tests.stopping.two_ranks import SCENARIOS as STOPPER_SCENARIOS

CAN_SHARD = torch.__version__ >= "2.7"  # In 2.6, FSDP2 does not run on the CPU.


def assert_ranks_agree(value):
    assert_same(*distributed.all_gather_object(value))


def create_data_variants(tensors):
    dataset = data.TensorDataset(*tensors)
    return [
        tensors,
        data.DataLoader(dataset, 16, shuffle=True),
        data.DataLoader(dataset, 8, sampler=data.DistributedSampler(dataset)),
    ]


def verify_each_sample_counts_once():
    for sample_count in (5, 1):
        x, y = create_samples(sample_count, 1)
        for train, val in zip(
            create_data_variants(create_samples(100)), create_data_variants((x, y)), strict=True
        ):
            task = small_task(train=train, val=val, metrics={"accuracy": Accuracy(), "f1": Fbeta(1)})
            result = quick_fit(task, average=True, max_epochs=2)
            assert_ranks_agree([task.model.state_dict(), result.history])
            output = task.model.eval()(x)
            assert result.best_score == pytest.approx(nn.functional.cross_entropy(output, y).item(), rel=1e-5)
            assert evaluate(task, "val")["accuracy"] == (output.argmax(1) == y).sum().item() / sample_count
            if dist.get_rank() == 0:
                assert_same(load(result.best_path), task.model.state_dict())


def train_single_process(task, batch_size, epochs=1, before_epoch=lambda _: None):
    """Return the weights after single-process training, with the sample order of `fit` on rank zero."""
    torch.manual_seed(0)
    x, y = task.train
    for epoch in range(epochs):
        before_epoch(epoch)
        for batch in torch.randperm(len(x)).split(batch_size):

            def closure(batch=batch):
                task.optimizer.zero_grad()
                (loss := task.loss(task.model(x[batch]), y[batch])).backward()
                return loss

            task.optimizer.step(closure)
    return dict(task.model.state_dict())


def fit_and_gather_weights(task, epochs=1, **options):
    quick_fit(task, max_epochs=epochs, eval_every=epochs, **options)
    return {name: gather_full_state(value) for name, value in unwrap_model(task.model).state_dict().items()}


class ModelWithUnusedLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last, self.unused = nn.Linear(6, 8), nn.Linear(8, 3), nn.Linear(2, 2)

    def forward(self, x):
        return self.last(self.first(x).tanh())


def create_sgd_task(wrap=None, optimizer=None, train_unused_layer=True, **changes):
    torch.manual_seed(0)
    model = ModelWithUnusedLayer()
    model.unused.requires_grad_(train_unused_layer)
    model = wrap(model) if wrap else model
    optimizer_instance = (optimizer or partial(torch.optim.SGD, lr=0.02, weight_decay=0.1))(
        model.parameters()
    )
    return small_task(model, optimizer=optimizer_instance, **{"train": create_samples(97)} | changes)


def shard_model(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (model.first, model):
        fully_shard(module, mesh=mesh)
    return model


def verify_step_matches_single_process():
    weights = torch.tensor([0.1, 1, 5])
    for loss in (
        F.cross_entropy,
        nn.CrossEntropyLoss(reduction="sum"),
        lambda o, y: F.cross_entropy(o, y, weights),
    ):
        for accumulate, wrap in (
            (1, None),
            (4, None),
            (4, DistributedDataParallel),
            *[(4, shard_model)] * CAN_SHARD,
        ):
            expected = train_single_process(
                create_sgd_task(loss=loss, train_unused_layer=not wrap), 16 * accumulate
            )
            task = create_sgd_task(wrap, loss=loss, train_unused_layer=not wrap)
            torch.testing.assert_close(fit_and_gather_weights(task, accumulate=accumulate), expected)
    lbfgs = partial(
        create_sgd_task, optimizer=partial(torch.optim.LBFGS, lr=0.1, max_iter=3), train=create_samples(32)
    )
    torch.testing.assert_close(
        fit_and_gather_weights(lbfgs()), train_single_process(lbfgs(), 16), rtol=1e-3, atol=1e-3
    )


def verify_accumulation_syncs_once_per_step():
    def count_syncs(_, bucket):
        syncs.append(1)
        return allreduce_hook(None, bucket)

    task, syncs = create_sgd_task(DistributedDataParallel, train_unused_layer=False), []
    task.model.register_comm_hook(None, count_syncs)
    fit_and_gather_weights(task, accumulate=3)
    assert len(syncs) == 3


def verify_unfrozen_layers_are_synchronized():
    def freeze_first_layer(model):
        model.first.requires_grad_(False)
        return model

    reference_task = create_sgd_task(freeze_first_layer, train_unused_layer=False)
    expected = train_single_process(
        reference_task, 16, 2, lambda epoch: reference_task.model.first.requires_grad_(epoch > 0)
    )
    for wrap in (freeze_first_layer, lambda model: DistributedDataParallel(freeze_first_layer(model))):
        task = create_sgd_task(wrap, train_unused_layer=False)
        unfreeze = create_event_handler(
            Events.EPOCH_STARTED(once=2), unwrap_model(task.model).first.requires_grad_
        )
        torch.testing.assert_close(fit_and_gather_weights(task, 2, handlers=[unfreeze]), expected)


def verify_custom_step_matches_single_process():
    def step(model, batch, optimizer):
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    expected = train_single_process(create_sgd_task(train=create_samples(96)), 16)
    torch.testing.assert_close(
        fit_and_gather_weights(create_sgd_task(train=create_samples(96), step=step)), expected
    )


def verify_losses_and_metrics_cover_full_dataset():
    def rmse(output, y):
        return (output[:, 0] - y).square().mean().sqrt()

    for sample_count in (37, 1):
        metrics = {"count": MetricsLambda(torch.sum, ConfusionMatrix(3)), "all": lambda _, y: len(y)}
        if sample_count == 1:
            with pytest.raises(UsageError, match="once per process"):
                evaluate(create_sgd_task(metrics=metrics, test=create_samples(1)))
            del metrics["count"]
        if find_spec("torchmetrics"):
            from torchmetrics.classification import MulticlassStatScores

            metrics["stateful"] = MulticlassStatScores(3, average="micro")[-1]
        expected_counts = dict.fromkeys(metrics, sample_count)
        metrics["sklearn"] = accuracy_score
        for loss in (rmse, nn.CrossEntropyLoss(reduction="sum")):
            task = create_sgd_task(
                loss=loss, metrics=metrics, test=create_samples(sample_count), eval_batch_size=4
            )
            output, y = task.model(task.test[0]), task.test[1]
            expected = {
                "loss": loss(output, y).item(),
                "sklearn": (output.argmax(1) == y).double().mean().item(),
            }
            assert evaluate(task) == pytest.approx(expected | expected_counts)


def verify_mismatched_data_is_rejected():
    for split in ("train", "val"):
        with pytest.raises(UsageError, match="processes have different"):
            quick_fit(small_task(**{split: create_samples(40, dist.get_rank())}))


def verify_sharded_run_matches_unsharded_and_resumes():
    def run_fit(wrap, **options):
        task = create_sgd_task(
            wrap, partial(torch.optim.Adam, lr=0.1), val=create_samples(9, 1), eval_batch_size=4
        )
        features = {"average": True, "plateau": Plateau(1, rewind=True), "clip_norm": 0.5}
        return quick_fit(task, 1, **{"max_epochs": 8} | features | options)

    run_dir = Path("../shared").resolve()
    run_fit(shard_model, run_dir=run_dir, max_epochs=3)
    resumed, uninterrupted = (
        run_fit(shard_model, run_dir=run_dir, resume=True),
        run_fit(shard_model, run_dir=f"{run_dir}2"),
    )
    assert_same([resumed.history, resumed.to_dict()], [uninterrupted.history, uninterrupted.to_dict()])
    unsharded = run_fit(None)
    assert [row["score"] for row in resumed.history] == pytest.approx(
        [row["score"] for row in unsharded.history], 1e-4
    )
    assert resumed.history[-1]["cuts"] == 1 and resumed.test == pytest.approx(unsharded.test, 1e-4)
    ModelWithUnusedLayer().load_state_dict(load(run_dir / "best.pt"))
    (metadata_path,) = run_dir.glob("shards-*/.metadata")
    distributed.run_on_rank_zero(lambda: metadata_path.write_bytes(pickle.dumps(os.getcwd)))
    # torch 2.11 hides the reader's error.
    with pytest.raises(UsageError, match=r"was not run|metadata is None"):
        run_fit(shard_model, run_dir=run_dir, resume=True)


def verify_exact_resume_after_signal_on_one_rank():
    options = {"patience": 1, "max_epochs": 6, "average": True, "plateau": Plateau(1), "refit": True}
    send = create_event_handler(
        Events.ITERATION_COMPLETED(once=10), lambda: dist.get_rank() and signal.raise_signal(signal.SIGTERM)
    )
    received = []
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    assert quick_fit(run_dir="run", handlers=[send], **options).reason == "interrupted"
    assert received == [signal.SIGTERM]
    resumed, uninterrupted = quick_fit(run_dir="run", resume=True, **options), quick_fit(**options)
    assert_same(resumed.to_dict(), uninterrupted.to_dict())
    if dist.get_rank() == 0:
        helpers.assert_same_run(resumed, uninterrupted)
    else:
        assert not Path("run").exists()


def verify_terminate_on_one_rank():
    def attach(trainer, _):
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED(once=9), lambda: dist.get_rank() and trainer.terminate()
        )

    result = quick_fit(handlers=[attach])
    assert (result.reason, result.history[-1]["step"]) == ("terminated", 9)


def verify_usage_errors_reach_every_rank():
    quick_fit(run_dir="taken", max_epochs=1)
    for options in ({"run_dir": "taken"}, {"validate_on": "cpu"}, {"cuda_graph": True}):
        with pytest.raises(UsageError, match=r"another run|one process only|is distributed"):
            quick_fit(**options)


SCENARIOS = [
    *STOPPER_SCENARIOS,
    verify_each_sample_counts_once,
    verify_step_matches_single_process,
    verify_accumulation_syncs_once_per_step,
    verify_unfrozen_layers_are_synchronized,
    verify_custom_step_matches_single_process,
    verify_losses_and_metrics_cover_full_dataset,
    verify_mismatched_data_is_rejected,
    verify_sharded_run_matches_unsharded_and_resumes,
    verify_exact_resume_after_signal_on_one_rank,
    verify_terminate_on_one_rank,
    verify_usage_errors_reach_every_rank,
]
if not CAN_SHARD:
    SCENARIOS = [scenario for scenario in SCENARIOS if "sharded" not in scenario.__name__]

if __name__ == "__main__":
    rank, store = int(sys.argv[1]), Path("store").resolve().as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=90), world_size=2, rank=rank)
    os.environ["LOCAL_RANK"] = str(rank)
    Path(f"disk{rank}").mkdir()  # Simulate ranks without a shared file system.
    os.chdir(f"disk{rank}")
    for scenario in SCENARIOS:
        scenario()
        print("passed", scenario.__name__, flush=True)
    dist.destroy_process_group()
