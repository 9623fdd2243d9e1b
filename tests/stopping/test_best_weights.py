import errno
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from ignite.engine import Events
from ignite.handlers import Checkpoint, DiskSaver, ProgressBar
from ignite.handlers.checkpoint import CheckpointEvents
from torch import nn

from ignite_es import EarlyStopping, UsageError
from ignite_es.rules import Trend
from ignite_es.utils.async_writer import AsyncWriter
from ignite_es.weights import best
from tests.helpers import (
    CheckIndexModel,
    create_engines,
    get_check_index,
    load,
    raise_error,
    run_python,
    run_scripted_engines,
    run_scripted_loop,
)

parametrize_runners = pytest.mark.parametrize("run", [run_scripted_loop, run_scripted_engines])
SCORES = [0.5, 0.3, 0.4, 0.45, 0.46]


def create_attached_stopper(scores=SCORES, patience=5, **options):
    model = CheckIndexModel()
    trainer, evaluator = create_engines(scores, model)
    return model, trainer, EarlyStopping(patience).attach(trainer, evaluator, model, **options)


@pytest.mark.parametrize("skip_completed", [False, True])
def test_termination_by_another_handler_restores_best(skip_completed):
    model, trainer, stopper = create_attached_stopper()
    trainer.add_event_handler(Events.EPOCH_COMPLETED(once=3), lambda: trainer.terminate(skip_completed))
    trainer.run([0], max_epochs=5)
    assert (model.check_index, stopper.reason, stopper.early_stop) == (2, "terminated", False)


@pytest.mark.parametrize(("error", "reason"), [(RuntimeError, "error"), (KeyboardInterrupt, "interrupted")])
@pytest.mark.parametrize("user_handler", [None, "swallows", "raises"])
@pytest.mark.parametrize("event", [Events.ITERATION_COMPLETED, Events.EPOCH_STARTED])
def test_error_propagates_unchanged_and_restores_best(error, reason, user_handler, event):
    model, trainer, stopper = create_attached_stopper()
    caught_errors = []
    trainer.add_event_handler(event(once=4), lambda: raise_error(error))

    def handle_error(engine, caught):
        caught_errors.append(caught)
        if user_handler == "raises":
            raise caught
        engine.terminate()

    if user_handler:
        trainer.add_event_handler(Events.EXCEPTION_RAISED, handle_error)
    with nullcontext() if user_handler == "swallows" else pytest.raises(error, match="on purpose"):
        trainer.run([0], max_epochs=5)
    assert (model.check_index, stopper.reason, bool(caught_errors)) == (2, reason, bool(user_handler))


def test_engine_interrupt_keeps_training_weights():
    model, trainer, _ = create_attached_stopper()
    trainer.add_event_handler(Events.EPOCH_COMPLETED(once=3), lambda: trainer.interrupt())
    trainer.run([0], max_epochs=5)
    assert model.check_index == 3
    trainer.run([0], max_epochs=5)
    assert model.check_index == 2


def test_restore_best_can_be_disabled_and_detach_removes_handlers():
    model, trainer, stopper = create_attached_stopper(patience=1, restore_best=False)
    assert (trainer.run([0], max_epochs=5).epoch, model.check_index) == (3, 3)
    stopper.detach()
    trainer.state.max_epochs = None
    assert trainer.run([0], max_epochs=5).epoch == 5


def test_model_checkpoint_saves_each_best_under_one_name():
    _, trainer, stopper = create_attached_stopper(
        [0.5, 0.5, 0.49999999, 0.49999998, 0.6], checkpoint_dir="run"
    )
    ProgressBar(disable=True).attach(trainer)
    saved = []
    trainer.register_events(*CheckpointEvents)
    trainer.add_event_handler(
        CheckpointEvents.SAVED_CHECKPOINT, lambda: saved.append(get_check_index(stopper.best_path))
    )
    trainer.run([0], max_epochs=5)
    assert (saved, list(Path("run").iterdir())) == ([1, 3, 4], [Path("run/best.pt")])


@pytest.mark.parametrize(
    "wrap",
    [
        torch.compile,
        nn.DataParallel,
        lambda model: torch.compile(nn.DataParallel(model)),
        lambda model: nn.DataParallel(nn.Sequential(torch.compile(model[0]), model[1])),
    ],
)
def test_wrapped_model_is_saved_unwrapped(wrap):
    unwrapped = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model, stopper, weight = (
        wrap(unwrapped),
        EarlyStopping(path="best.pt"),
        unwrapped[0].weight.detach().clone(),
    )
    stopper(1, model)
    nn.init.zeros_(unwrapped[0].weight)
    stopper.restore_best(model)
    assert torch.equal(unwrapped[0].weight, weight)
    assert list(load("best.pt")) == list(unwrapped.state_dict())


def test_tied_weights_are_saved_once():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    EarlyStopping(path="best.pt")(1, model)
    weights = load("best.pt")
    assert weights["0.weight"].data_ptr() == weights["1.weight"].data_ptr()


@parametrize_runners
def test_failed_save_preserves_previous_file(run, monkeypatch):
    def save(weights, file, real_save=torch.save):
        if get_check_index(weights) == 1:
            return real_save(weights, file)
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", save)
    with pytest.raises(OSError, match="No space left"):
        run(EarlyStopping(path="best.pt"), SCORES, CheckIndexModel())
    assert (get_check_index("best.pt"), list(Path().iterdir())) == (1, [Path("best.pt")])


def test_sigkill_during_save_preserves_previous_file():
    code = """
import os, torch
from ignite_es import EarlyStopping
from tests.helpers import CheckIndexModel
stopper, model = EarlyStopping(path="best.pt"), CheckIndexModel()
model.set_check_index(1), stopper(2, model)
torch.save = lambda _, file: (file.write(b"half"), file.flush(), os.kill(os.getpid(), 9))
model.set_check_index(2), stopper(1, model)
"""
    assert (run_python("-c", code, check=False).returncode, get_check_index("best.pt")) == (-9, 1)


def test_keyboard_interrupt_during_copy_preserves_best(monkeypatch):
    calls = []

    def copy(weights, real_copy=best.copy_to_cpu, **options):
        if "buffers" in options:
            calls.append(get_check_index(weights))
        return raise_error(KeyboardInterrupt) if calls == [1, 2] else real_copy(weights, **options)

    monkeypatch.setattr(best, "copy_to_cpu", copy)
    model, trainer, stopper = create_attached_stopper()
    with pytest.raises(KeyboardInterrupt):
        trainer.run([0], max_epochs=5)
    model.set_check_index(9)
    assert (stopper.restore_best(model), model.check_index, stopper.best_epoch) == (True, 2, 2)


def test_directory_of_another_run_is_rejected_before_training():
    create_attached_stopper(checkpoint_dir="run")[1].run([0], max_epochs=5)
    model, trainer, _ = create_attached_stopper([0.1], checkpoint_dir="run")
    with pytest.raises(UsageError, match="another run"):
        trainer.run([0])
    assert (model.check_index, get_check_index("run/best.pt")) == (0, 2)


@parametrize_runners
def test_file_of_another_run_is_replaced_only_with_overwrite(run):
    run(EarlyStopping(path="best.pt"), SCORES, CheckIndexModel())
    with pytest.raises(UsageError, match="overwrite=True"):
        run(EarlyStopping(path="best.pt"), [0.1], CheckIndexModel())
    assert get_check_index("best.pt") == 2
    run(EarlyStopping(path="best.pt", overwrite=True), [0.1], CheckIndexModel())
    assert get_check_index("best.pt") == 1


@parametrize_runners
def test_in_memory_false_holds_no_copy(run):
    stopper, model = EarlyStopping(path="best.pt", in_memory=False), CheckIndexModel()
    run(stopper, SCORES, model)
    assert model.check_index == get_check_index(stopper.state_dict()["best"]["weights"]) == 2
    Path("best.pt").unlink()
    with pytest.raises(FileNotFoundError, match="only copy"):
        stopper.restore_best(model)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: EarlyStopping(in_memory=False)(1, CheckIndexModel()), "pass path"),
        (lambda: EarlyStopping(path="best.pt")(1), r"stopper\(score, model\)"),
        (lambda: EarlyStopping(path=".")(1, CheckIndexModel()), "is a directory"),
        (lambda: EarlyStopping(path="/dev/null/best.pt")(1, CheckIndexModel()), "Cannot write"),
        (lambda: [(s := EarlyStopping())(1), s.restore_best(CheckIndexModel())], "were not kept"),
        (lambda: EarlyStopping().load_state_dict({"counter": 1}), "not the state"),
        (lambda: EarlyStopping(rule=Trend()).load_state_dict(EarlyStopping().state_dict()), "Trend"),
    ],
)
def test_invalid_usage_raises_descriptive_error(action, message):
    with pytest.raises(UsageError, match=message):
        action()


def restart_loop(scores, patience):
    """Run one more check with a new stopper and model. Return its number (or None) and both objects."""
    stopper, model, check = EarlyStopping(patience, path="run/best.pt"), CheckIndexModel(), 1
    if Path("last.pt").exists():
        state = load("last.pt")
        stopper.load_state_dict(state["stopper"])
        check = state["check"] + 1
    if not (had_stopped := stopper.early_stop):
        model.set_check_index(check)
        stopper(scores[check - 1], model)
        torch.save({"stopper": stopper.state_dict(), "check": check}, "last.pt")
    stopper.restore_best(model)
    return None if had_stopped else check, stopper, model


def restart_engines(scores, patience):
    model, trainer, stopper = create_attached_stopper(scores, patience, checkpoint_dir="run")
    state, steps = {"model": model, "trainer": trainer, "stopper": stopper}, []
    saver = Checkpoint(state, DiskSaver(".", require_empty=False), filename_pattern="last.pt")
    trainer.add_event_handler(Events.EPOCH_COMPLETED, saver)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: trainer.terminate())
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: steps.append(model.check_index + 1))
    if Path("last.pt").exists():
        Checkpoint.load_objects(state, load("last.pt"))
    trainer.run([0], max_epochs=9)
    return steps[0] if steps else None, stopper, model


@pytest.mark.parametrize("restart", [restart_loop, restart_engines])
def test_restart_after_every_check(restart):
    scores = [0.5, 0.6, 0.7, 0.8, 0.9]
    for check in (1, 2, 3, 4):
        completed_check, stopper, model = restart(scores, 3)
        assert (completed_check, stopper.counter, stopper.early_stop, model.check_index) == (
            check,
            check - 1,
            check == 4,
            1,
        )
    completed_check, stopper, model = restart(scores, 3)
    assert (completed_check, stopper.reason, model.check_index) == (None, "patience", 1)
    completed_check, stopper, model = restart(scores, 9)
    assert (completed_check, stopper.early_stop, get_check_index(stopper.best_path)) == (5, False, 1)


@pytest.mark.parametrize("restart", [restart_loop, restart_engines])
def test_best_weights_survive_restart_without_best_file(restart):
    for _ in range(3):
        Path("run/best.pt").unlink(missing_ok=True)
        _, stopper, model = restart([0.1, 0.5, 0.4], 5)
    assert (stopper.best_check, model.check_index, get_check_index("run/best.pt")) == (1, 1, 1)


def test_async_writer_writes_latest_version_and_raises_failures():
    writer, written = AsyncWriter(), []
    for version in range(50):
        writer.submit(Path("a"), lambda version=version: written.append(version))
    writer.flush()
    assert (written[0], written[-1]) == (0, 49) and len(written) < 50
    writer.submit(Path("a"), lambda: raise_error(OSError))
    with pytest.raises(OSError, match="on purpose"):
        writer.flush()


def test_loaded_stopper_continues_counting_with_new_trainer():
    state = None
    for check, score in enumerate([0.5, 0.6, 0.7], 1):
        model, trainer, stopper = create_attached_stopper([score], patience=2)
        if state:
            stopper.load_state_dict(state)
        trainer.run([0])
        state = stopper.state_dict()
        assert (stopper.counter, stopper.early_stop, model.check_index) == (check - 1, check == 3, 1)


def test_trainer_runs_again_after_directory_was_rejected():
    EarlyStopping(path="run/best.pt")(1, model := CheckIndexModel())
    trainer, evaluator = create_engines([3, 2], model)
    EarlyStopping().attach(trainer, evaluator, model, checkpoint_dir="run")
    with pytest.raises(UsageError, match="overwrite"):
        trainer.run([0], 2)
    stopper = EarlyStopping(overwrite=True).attach(trainer, evaluator, model, checkpoint_dir="run")
    trainer.run([0], 2)
    assert stopper.best_epoch == 2
