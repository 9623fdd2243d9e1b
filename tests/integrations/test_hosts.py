import json
from pathlib import Path

import pytest
import torch
import transformers
from lightning.pytorch import callbacks
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from ignite_es import EarlyStopping, Plateau, UsageError
from tests.helpers import load, raise_error
from tests.integrations import hosts
from tests.integrations.hosts import compute_validation_loss, run_lightning, run_transformers
from tests.training.test_distributed import torchrun

POLICIES = {
    "patience": lambda: EarlyStopping(3),
    "auto": EarlyStopping.auto,
    "plateau": lambda: EarlyStopping(2, average=True, plateau=Plateau(2, 0.5, rewind=True)),
}
parametrize_policies = pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)


def verify_and_summarize(stopper, model):
    assert compute_validation_loss(model) == pytest.approx(stopper.best_score, rel=1e-5)
    exact_values = (
        stopper.report.check,
        stopper.best_check,
        stopper.best_epoch,
        stopper.best_weights,
        stopper.report.step,
    )
    return exact_values, torch.tensor(stopper.report.score), model.state_dict()


def assert_summaries_close(left, right):
    assert left[0] == right[0]
    torch.testing.assert_close(left[1:], right[1:], rtol=1e-3, atol=1e-4)


@parametrize_policies
@pytest.mark.parametrize("epochs", [1, hosts.EPOCHS])
@pytest.mark.parametrize("host", [run_lightning, run_transformers, hosts.run_accelerate])
def test_each_host_matches_plain_loop(host, policy, epochs):
    plain_stopper, host_stopper = policy(), policy()
    assert_summaries_close(
        verify_and_summarize(host_stopper, host(host_stopper, epochs)),
        verify_and_summarize(plain_stopper, hosts.run_plain_loop(plain_stopper, epochs)),
    )
    assert host_stopper.early_stop == (epochs > 1)


@parametrize_policies
@pytest.mark.parametrize("save_weights_only", [False, True])
def test_lightning_checkpoints_match_their_scores_and_resume(policy, save_weights_only):
    saver = callbacks.ModelCheckpoint(
        "all", "{epoch}-{val_loss:.6f}", "val_loss", save_top_k=-1, save_weights_only=save_weights_only
    )
    uninterrupted = verify_and_summarize(stopper := policy(), run_lightning(stopper, callbacks=[saver]))
    paths = sorted(Path("all").iterdir())
    assert len(paths) == stopper.report.check
    for path in paths:
        assert compute_validation_loss(load(path)["state_dict"]) == pytest.approx(
            float(path.stem.rpartition("=")[2]), abs=1e-5
        )
        if not save_weights_only and path != max(paths, key=lambda other_path: load(other_path)["epoch"]):
            assert_summaries_close(
                verify_and_summarize(resumed := policy(), run_lightning(resumed, resume=path)), uninterrupted
            )


@parametrize_policies
def test_transformers_checkpoints_match_their_scores_and_resume(policy):
    uninterrupted = verify_and_summarize(
        stopper := policy(), run_transformers(stopper, save_strategy="epoch")
    )
    paths = list(Path("hf").glob("checkpoint-*"))
    assert len(paths) == stopper.report.check
    for path in paths:
        logged_loss = json.loads((path / "trainer_state.json").read_text())["log_history"][-1]["eval_loss"]
        assert compute_validation_loss(load_file(path / "model.safetensors")) == pytest.approx(
            logged_loss, rel=1e-5
        )
        model = run_transformers(resumed := policy(), resume=str(path))
        assert (resumed.best_check, compute_validation_loss(model)) == (
            stopper.best_check,
            pytest.approx(stopper.best_score, rel=1e-4),
        )
        assert resumed.report is None or resumed.report.check == uninterrupted[0][0]


def test_lightning_min_epochs_defers_stop():
    deferred, reference = EarlyStopping.auto(), EarlyStopping.auto(min_checks=20)
    assert_summaries_close(
        verify_and_summarize(deferred, run_lightning(deferred, min_epochs=20)),
        verify_and_summarize(reference, run_lightning(reference)),
    )


def test_validation_within_an_epoch():
    lightning_stopper, hf_stopper = EarlyStopping.auto(), EarlyStopping.auto()
    assert_summaries_close(
        verify_and_summarize(lightning_stopper, run_lightning(lightning_stopper, val_check_interval=4)),
        verify_and_summarize(
            hf_stopper, run_transformers(hf_stopper, eval_strategy="steps", eval_steps=2, eval_on_start=True)
        ),
    )
    assert lightning_stopper.report.step == 2 * lightning_stopper.report.check


def get_validation_loss(metrics):
    return next(value for name, value in metrics.items() if name.endswith("val_loss"))


@pytest.mark.parametrize("host", ["trainer", "sanity check", "validate"])
def test_full_validation_before_training_can_be_the_best(host):
    stopper, model = EarlyStopping(2, monitor=get_validation_loss, mode="max"), hosts.Net()
    if host == "trainer":
        model = run_transformers(stopper, 3, eval_on_start=True, save_strategy="epoch")
    elif host == "sanity check":
        model = run_lightning(stopper, 3, num_sanity_val_steps=-1)
    else:
        trainer, loader = (
            hosts.create_lightning_trainer(stopper, 3),
            torch.utils.data.DataLoader(hosts.VAL, 8),
        )
        trainer.validate(model, loader)
        trainer.fit(model, torch.utils.data.DataLoader(hosts.TRAIN, 8), loader)
        assert "best-initial" in trainer.checkpoint_callback.best_model_path
    assert (stopper.best_epoch, [row["check"] for row in stopper.history]) == (0, [0, 1, 2, 3])
    assert stopper.best_score == pytest.approx(hosts.compute_validation_loss(hosts.Net()))
    assert torch.equal(model.layers[0].weight, hosts.Net().layers[0].weight)


def test_multiple_validation_sets_require_monitor():
    loaders, datasets = (
        [DataLoader(dataset, 8) for dataset in (hosts.TRAIN, hosts.VAL)],
        {"a": hosts.TRAIN, "b": hosts.VAL},
    )
    for host, val, name in (
        (run_lightning, loaders, "val_loss/dataloader_idx_1"),
        (run_transformers, datasets, "eval_b_loss"),
    ):
        with pytest.raises(UsageError, match=name):
            host(EarlyStopping.auto(), val=val)
        verify_and_summarize(stopper := EarlyStopping.auto(monitor=name, mode="min"), host(stopper, val=val))


def test_validation_after_training_uses_best_weights_and_is_not_a_check():
    trainer = hosts.create_lightning_trainer(stopper := EarlyStopping.auto())
    trainer.fit(model := hosts.Net(), DataLoader(hosts.TRAIN, 8), val := DataLoader(hosts.VAL, 8))
    report = stopper.report
    assert trainer.validate(model, val, verbose=False)[0]["val_loss"] == pytest.approx(stopper.best_score)
    assert stopper.report is report
    (trainer := hosts.create_hf_trainer(stopper)).train()
    assert sum("eval_loss" in row for row in trainer.state.log_history) == stopper.report.check
    assert trainer.evaluate()["eval_loss"] == pytest.approx(stopper.best_score)


def test_best_weights_are_available_after_error():
    class FailingCallback(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            return (state.global_step == 20 and raise_error()) or None

    failing = callbacks.LambdaCallback(
        on_validation_batch_end=lambda t, *_: t.current_epoch == 3 and raise_error()
    )
    trainer = hosts.create_lightning_trainer(
        stopper := EarlyStopping(None, average=True), callbacks=[failing]
    )
    with pytest.raises(RuntimeError, match="on purpose"):
        trainer.fit(model := hosts.Net(), DataLoader(hosts.TRAIN, 8), DataLoader(hosts.VAL, 8))
    assert (stopper.reason, compute_validation_loss(model)) == ("error", pytest.approx(stopper.best_score))
    with pytest.raises(RuntimeError, match="on purpose"):
        (trainer := hosts.create_hf_trainer(stopper, callbacks=[FailingCallback()])).train()
    stopper.restore_best()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(stopper.best_score)


def test_lightning_weight_averaging_is_rejected():
    with pytest.raises(UsageError, match="average=True"):
        run_lightning(EarlyStopping(), callbacks=[callbacks.WeightAveraging()])


def test_two_ranks():
    Path("script.py").write_text("""
import optuna, os, pytest, torch.distributed as dist
from ignite_es import EarlyStopping
from ignite_es.integrations.optuna import Prune
from ignite_es.utils import distributed
from tests.helpers import assert_same, load
from tests.integrations import hosts

for host, options in (
    (hosts.run_lightning, {"devices": 2, "strategy": "ddp"}),
    (hosts.run_transformers, {"save_strategy": "epoch", "ddp_backend": "gloo"}),
):
    model = host(stopper := EarlyStopping.auto(path=f"{host.__name__}.pt"), **options)
    assert stopper.early_stop
    assert hosts.compute_validation_loss(model) == pytest.approx(stopper.best_score, rel=1e-5)
    assert_same(*distributed.all_gather_object(model.state_dict()))
    assert_same(load(stopper.best_path), model.state_dict())

study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0, n_warmup_steps=2))
hosts.run_plain_loop(stopper := EarlyStopping(rule=Prune(None if dist.get_rank() else study.ask())))
assert (stopper.reason, stopper.report.check) == ("pruned", 2)
""")
    assert torchrun("script.py").returncode == 0


def test_validating_checkpoint_does_not_affect_stopper_or_next_fold():
    stopper, loaders = (
        EarlyStopping.auto(min_checks=5),
        (DataLoader(hosts.TRAIN, 8), DataLoader(hosts.VAL, 8)),
    )
    (trainer := hosts.create_lightning_trainer(stopper, 4)).fit(model := hosts.Net(), *loaders)
    first = stopper.best_score, compute_validation_loss(model)
    trainer.validate(hosts.Net(), loaders[1], ckpt_path="best")
    assert stopper.best_score == first[0] and stopper.reason == "max_epochs"
    stopper.load_state_dict(
        load(trainer.checkpoint_callback.best_model_path)["callbacks"]["StoppingCallback"]
    )
    assert compute_validation_loss(run_lightning(stopper, 4)) == first[1]


def test_fast_dev_run_writes_no_best_file():
    run_lightning(EarlyStopping(path="best.pt"), fast_dev_run=True)
    assert not Path("best.pt").exists()
