"""Buffer reuse, background writes, and the exclusion of frozen weights."""

import threading
from pathlib import Path

import pytest
import torch
from ignite.engine import Events
from torch import nn

from ignite_es import EarlyStopping, StoppingEvents, UsageError
from ignite_es.weights import best
from tests.helpers import (
    CheckIndexModel,
    assert_same,
    assert_same_run,
    create_engines,
    create_event_handler,
    get_check_index,
    load,
    override_validation_loss,
    quick_fit,
    small_task,
)


@pytest.fixture
def slow_disk(monkeypatch):
    """Return an event that writes block on, and a function that returns the addresses of all copies."""

    def save(value, file, original=torch.save):
        initial_index = get_check_index(value)
        assert write_event.wait(30) and get_check_index(value) == initial_index
        original(value, file)

    def copy(*args, original=best.copy_to_cpu, **kwargs):
        weights = original(*args, **kwargs)
        copies.extend([weights["weight"]] if "weight" in weights else [])
        return weights

    write_event, copies = threading.Event(), []
    monkeypatch.setattr(torch, "save", save)
    monkeypatch.setattr(best, "copy_to_cpu", copy)
    monkeypatch.setattr("ignite_es.weights.best.LARGE_STATE_BYTES", 0)
    return write_event, lambda: {tensor.data_ptr() for tensor in copies}


def test_new_best_reuses_buffer_unless_user_holds_it(slow_disk):
    stopper, model = EarlyStopping(), CheckIndexModel()
    for check in range(1, 7):
        model.set_check_index(check)
        stopper(-check, model)
        if check == 3:
            state = stopper.state_dict()
    assert len(slow_disk[1]()) == 2 and get_check_index(state["best"]["weights"]) == 3


def test_slow_disk_does_not_block_training_and_needs_two_buffers(slow_disk):
    (write_event, get_addresses), model, observed = slow_disk, CheckIndexModel(), []
    trainer, evaluator = create_engines(range(9, 0, -1), model)
    EarlyStopping().attach(trainer, evaluator, model, checkpoint_dir="run")
    trainer.add_event_handler(Events.EPOCH_COMPLETED(once=9), write_event.set)
    trainer.add_event_handler(Events.COMPLETED, lambda: observed.append(get_check_index("run/best.pt")))
    trainer.run([0], max_epochs=9)
    assert (len(get_addresses()), observed) == (2, [9])


@pytest.mark.parametrize("event", [StoppingEvents.IMPROVED, Events.EPOCH_COMPLETED])
def test_handlers_never_read_stale_best_file(event):
    model, observed = CheckIndexModel(), []
    trainer, evaluator = create_engines([4, 3, 2, 1], model)
    stopper = EarlyStopping(path="best.pt").attach(trainer, evaluator, model)
    trainer.add_event_handler(
        event,
        lambda: observed.append(
            get_check_index("best.pt" if event is StoppingEvents.IMPROVED else stopper.best_path)
        ),
    )
    trainer.run([0], max_epochs=4)
    assert observed == [1, 2, 3, 4]


def test_large_state_is_fully_saved_and_resumes(monkeypatch):
    for module in ("weights.best", "training.run.checkpoint"):
        monkeypatch.setattr(f"ignite_es.{module}.LARGE_STATE_BYTES", 0)
    quick_fit(run_dir="run", average=True, eval_every_steps=2, max_epochs=2)
    assert load("run/last.pt")["ranks"][0]["epochs"]["steps"] == 14
    options = {"average": True, "eval_every_steps": 2}
    assert_same_run(quick_fit(run_dir="run", resume=True, **options), quick_fit(**options))


def create_frozen_backbone_model(backbone_seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(backbone_seed)
        backbone = nn.Linear(6, 8).requires_grad_(False)
    return nn.Sequential(backbone, nn.BatchNorm1d(8, affine=False), nn.Linear(8, 3))


def create_trainable_only_stopper():
    return EarlyStopping(None, keep="trainable", average=True)


def test_frozen_weights_are_not_saved_and_resume_detects_changes():
    def run(seed=0, **options):
        return quick_fit(
            lambda: small_task(create_frozen_backbone_model(seed)),
            stopping=create_trainable_only_stopper(),
            refit=True,
            **options,
        )

    run(run_dir="run", max_epochs=2)
    with pytest.raises(UsageError, match="frozen weights"):
        run(1, run_dir="run", resume=True)
    assert_same_run(resumed := run(run_dir="run", resume=True), run())
    backbone = create_frozen_backbone_model()[0].weight.detach().numpy().tobytes()
    assert not any(backbone in path.read_bytes() for path in Path("run").glob("*.pt"))
    new_model = create_frozen_backbone_model()
    assert new_model.load_state_dict(load("run/best.pt"), strict=False).missing_keys == ["0.weight", "0.bias"]
    assert_same(new_model.state_dict(), resumed.model.state_dict())


def test_weights_unfrozen_after_best_check_are_restored():
    task = small_task(create_frozen_backbone_model())
    unfreeze = create_event_handler(Events.EPOCH_STARTED(once=2), task.model[0].requires_grad_)
    quick_fit(
        task,
        stopping=EarlyStopping(keep="trainable"),
        handlers=[unfreeze, override_validation_loss([1, 2, 3, 4])],
        run_dir="run",
    )
    assert_same(task.model[0].state_dict(), create_frozen_backbone_model()[0].state_dict())
    assert not torch.equal(
        load("run/last.pt")["shared"]["task"]["model"]["0.weight"], create_frozen_backbone_model()[0].weight
    )


def test_unfrozen_weights_are_restored_without_watched_optimizer():
    model, stopper = create_frozen_backbone_model(), EarlyStopping(keep="trainable")
    stopper(1, model)
    state = stopper.state_dict()
    model.requires_grad_()(torch.randn(4, 6)).square().sum().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    stopper.restore_best(model)
    assert_same(model[0].state_dict(), create_frozen_backbone_model()[0].state_dict())
    (loaded := EarlyStopping(keep="trainable")).load_state_dict(state)
    with pytest.raises(UsageError, match="other frozen weights"):
        loaded.restore_best(create_frozen_backbone_model(1))
