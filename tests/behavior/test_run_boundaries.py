"""The end of a run, its continuation, and the start of the next one."""

import copy
import os
import pickle
from pathlib import Path

import pytest
import torch
from ignite.engine import Events
from ignite.handlers import Checkpoint, CosineAnnealingScheduler
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_accumulator import (
    EventAccumulator as PluginAccumulator,
)

from ignite_es import EarlyStopping, Plateau, TensorBoardCurves, UsageError
from ignite_es.rules import Patience, TimeLimit
from tests.behavior.regression import TRAIN_BATCHES, compute_loss, create_engines, create_model, train_epoch
from tests.helpers import assert_same, load

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def create_run(lr=0.02, interval=1, **options):
    model, optimizer, trainer, evaluator = create_engines(lr, interval)
    stopper = EarlyStopping(**{"patience": None} | options).attach(
        trainer, evaluator, model, optimizer=optimizer
    )
    return {"model": model, "optimizer": optimizer, "trainer": trainer, "stopper": stopper}


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("uses_checkpoint", [False, True])
def test_finished_run_continues_from_its_last_weights(average, uses_checkpoint):
    expected, run = create_run(average=average), create_run(average=average)
    expected["trainer"].run(TRAIN_BATCHES, 20)
    run["trainer"].add_event_handler(Events.COMPLETED, checkpoint := Checkpoint(run, "last"))
    run["trainer"].run(TRAIN_BATCHES, 15)
    assert run["stopper"].best_epoch < 15
    if uses_checkpoint:
        Checkpoint.load_objects(run := create_run(average=average), load(checkpoint.last_checkpoint))
    run["trainer"].state.max_epochs = 20
    run["trainer"].run(TRAIN_BATCHES)
    assert run["stopper"].report.score == expected["stopper"].report.score
    assert_same(run["optimizer"].state_dict(), expected["optimizer"].state_dict())


def test_weights_loaded_between_two_runs_are_not_replaced():
    run, seen = create_run(), []
    run["trainer"].run(TRAIN_BATCHES, 15)
    run["model"].load_state_dict(create_model(5).state_dict())
    run["trainer"].add_event_handler(Events.EPOCH_STARTED, lambda: seen.append(compute_loss(run["model"])))
    with pytest.warns(UserWarning, match="continues from its current weights"):
        run["trainer"].run(TRAIN_BATCHES, 16)
    assert seen == [compute_loss(create_model(5))]


def test_continuing_without_a_memory_copy_warns():
    run = create_run(in_memory=False, path="best.pt")
    run["trainer"].run(TRAIN_BATCHES, 15)
    with pytest.warns(UserWarning, match="continues from the best"):
        run["trainer"].run(TRAIN_BATCHES, 16)


@pytest.mark.parametrize("average", [False, True])
def test_epochs_after_the_last_check_are_validated(average):
    run = create_run(lr=1e-3, interval=5, average=average)
    model, _, trainer, _ = create_engines(lr=1e-3)
    for engine in (run["trainer"], trainer):
        engine.run(TRAIN_BATCHES, 9)
    assert (run["stopper"].best_epoch, run["stopper"].best_check) == (9, 1)
    assert_same(run["model"].state_dict(), model.state_dict())


@pytest.mark.parametrize("passes_function", [True, False])
def test_steps_after_the_last_check_of_a_plain_loop(passes_function):
    model = create_model()
    stopper = EarlyStopping().watch(model, optimizer := torch.optim.Adam(model.parameters(), 1e-3))
    stopper((lambda: compute_loss(model)) if passes_function else compute_loss(model))
    train_epoch(model, optimizer)
    last_loss = compute_loss(model)
    if passes_function:
        stopper.restore_best()
        assert stopper.best_score == compute_loss(model) == last_loss
    else:
        with pytest.warns(UserWarning, match="after step 0 were not validated"):
            stopper.restore_best()


def test_time_limit_validates_the_raw_weights():
    model, optimizer, trainer, evaluator = create_engines(1e-3, interval=5)
    stopper = EarlyStopping(rule=TimeLimit(0), average=True).attach(
        trainer, evaluator, model, optimizer=optimizer
    )
    trainer.run(TRAIN_BATCHES, 9)
    assert (stopper.reason, stopper.best_weights) == ("time_limit", "raw")


@pytest.mark.parametrize("restores", [True, False])
def test_watch_starts_a_new_run_for_reinitialized_weights(restores, recwarn):
    model, stopper = create_model(), EarlyStopping()
    for score in (0.1, 0.9):
        model.load_state_dict(create_model(int(10 * score)).state_dict())
        stopper.watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
        train_epoch(model, optimizer)
        stopper(score)
        if restores:
            stopper.restore_best()
    assert (stopper.best_score, stopper.best_check, len(recwarn)) == (0.9, 1, int(not restores))


def test_watch_on_another_model_keeps_the_previous_best_file():
    stopper, models = EarlyStopping(path="best.pt"), [create_model(1), create_model(2)]
    stopper.watch(models[0])(0.1)
    with pytest.warns(UserWarning, match="best_previous.pt"):
        stopper.watch(models[1])(0.9)
    assert_same(load("best_previous.pt"), models[0].state_dict())
    assert_same(load("best.pt"), models[1].state_dict())


def test_watch_continues_the_run_from_restored_weights():
    model, stopper = create_model(), EarlyStopping()
    for score in (0.1, 0.9):
        stopper.watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
        train_epoch(model, optimizer)
        stopper(score)
        stopper.restore_best()
    assert (stopper.best_score, stopper.report.check) == (0.1, 2)


def test_stopped_stopper_rejects_another_model():
    stopper, model = EarlyStopping(1), create_model()
    assert [stopper(score, model) for score in (1, 2)] == [False, True]
    with pytest.raises(UsageError, match=r"reset\(\)"):
        stopper(0.1, create_model(1))


@pytest.mark.parametrize("has_trained", [True, False])
def test_newer_stopper_with_another_monitor_restores_the_model(has_trained, recwarn):
    model, _, trainer, evaluator = create_engines()
    EarlyStopping(None).attach(trainer, evaluator, model)
    if has_trained:
        trainer.run(TRAIN_BATCHES, 2)
    stopper = EarlyStopping(None, monitor=lambda m: m["loss"], mode="max").attach(trainer, evaluator, model)
    trainer.run(TRAIN_BATCHES, 12)
    assert (compute_loss(model), len(recwarn)) == (pytest.approx(stopper.best_score), int(not has_trained))


def test_second_engine_run_does_not_replace_the_file_at_path():
    run = create_run(path="best.pt")
    run["trainer"].run(TRAIN_BATCHES, 3)
    contents = Path("best.pt").read_bytes()
    model, _, trainer, evaluator = create_engines()
    run["stopper"].attach(trainer, evaluator, model)
    with pytest.raises(UsageError, match="overwrite=True"):
        trainer.run(TRAIN_BATCHES, 3)
    assert Path("best.pt").read_bytes() == contents


def test_tensorboard_separates_runs_and_discards_points_after_a_resumed_checkpoint():
    def train(epochs, state=None):
        run = create_run()
        TensorBoardCurves("curves").attach(run["stopper"])
        states = []
        checkpoint = Checkpoint(run, lambda value, _: states.append(copy.deepcopy(value)))
        run["trainer"].add_event_handler(Events.EPOCH_COMPLETED(once=2), checkpoint)
        if state:
            Checkpoint.load_objects(run, state)
        run["trainer"].run(TRAIN_BATCHES, epochs)
        return states

    train(3)
    train(6, train(4)[0])
    for directory, count in (("curves", 3), ("curves/run_2", 6)):
        points = EventAccumulator(directory).Reload().Scalars("stopping/score")
        tensors = PluginAccumulator(directory).Reload().Tensors("stopping/score")
        assert [point.step for point in points] == [item.step for item in tensors] == [*range(1, count + 1)]


def test_plateau_reductions_multiply_an_ignite_schedule():
    def record_lrs(**options):
        run, lrs = create_run(**options), []
        scheduler = CosineAnnealingScheduler(run["optimizer"], "lr", 0.1, 0.05, cycle_size=1000)
        run["trainer"].add_event_handler(Events.ITERATION_STARTED, scheduler)
        group = run["optimizer"].param_groups[0]
        run["trainer"].add_event_handler(Events.ITERATION_COMPLETED, lambda: lrs.append(group["lr"]))
        run["trainer"].run(TRAIN_BATCHES, 30)
        return lrs

    pairs = zip(record_lrs(patience=1, plateau=Plateau(2, 0.5)), record_lrs(), strict=False)
    assert {round(reduced / scheduled, 9) for reduced, scheduled in pairs} == {1, 0.5, 0.25}


def test_check_reads_each_combined_rule_a_constant_number_of_times():
    class CountingPatience(Patience):
        def __getattribute__(self, name):
            reads.append(name)
            return super().__getattribute__(name)

    reads = []
    rule = CountingPatience(50)
    for _ in range(15):
        rule = rule | Patience(50)
    stopper = EarlyStopping(rule=rule)
    reads.clear()
    stopper(1.0)
    assert len(reads) < 50


def test_locked_file_is_replaced_once_it_is_released(monkeypatch):
    def replace(source, target, real_replace=os.replace):
        attempts.append(target)
        if len(attempts) < 3:
            raise PermissionError(13, "Access is denied")
        real_replace(source, target)

    attempts, model = [], create_model()
    monkeypatch.setattr(os, "replace", replace)
    EarlyStopping(path="best.pt")(1.0, model)
    assert_same(load("best.pt"), model.state_dict())


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_state_dict_does_not_keep_the_file_mapped():
    stopper = EarlyStopping(path="best.pt", in_memory=False).watch(create_model())
    stopper(1.0)
    state = stopper.state_dict()
    assert state["best"]["weights"] and str(stopper.best_path) not in Path("/proc/self/maps").read_text()


def test_pickled_stopper_resumes_like_a_loaded_state():
    def train(pickled_epoch):
        model, stopper = create_model(), EarlyStopping(2, average=True, plateau=Plateau(1, rewind=True))
        stopper.watch(model, optimizer := torch.optim.Adam(model.parameters(), 0.02))
        while not stopper(lambda: compute_loss(model)):
            if stopper.report.check == pickled_epoch:
                data = pickle.dumps(stopper)
                stopper.detach()
                stopper = pickle.loads(data).watch(model, optimizer)
            train_epoch(model, optimizer)
        return stopper.state_dict()

    assert_same(train(pickled_epoch=4), train(pickled_epoch=None))


def test_second_watch_keeps_the_run_and_its_attachments_after_pruning():
    model, stopper = create_model(), EarlyStopping()
    for score in (0.1, 0.9):
        stopper.watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
        if stopper.report is None:
            TensorBoardCurves("curves").attach(stopper)
        train_epoch(model, optimizer)
        stopper(score)
        model[0].weight.data[:, 0] = 0
    assert (stopper.best_score, len(EventAccumulator("curves").Reload().Scalars("stopping/score"))) == (
        0.1,
        2,
    )


def test_final_validation_is_skipped_if_the_function_now_reads_another_split():
    model, split, scores = create_model(), "val", {"val": 1.0, "test": 0.0}
    stopper = EarlyStopping().watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
    stopper(lambda: scores[split])
    train_epoch(model, optimizer)
    split = "test"
    with pytest.warns(UserWarning, match="not validated"):
        stopper.restore_best()
    assert stopper.best_score == 1


def test_resume_from_a_checkpoint_before_a_validation_warns():
    run, resumed = create_run(), create_run()
    run["trainer"].add_event_handler(
        Events.ITERATION_COMPLETED(once=8), checkpoint := Checkpoint(run, "last")
    )
    run["trainer"].run(TRAIN_BATCHES, 3)
    Checkpoint.load_objects(resumed, load(checkpoint.last_checkpoint))
    with pytest.warns(UserWarning, match="precedes a validation"):
        resumed["trainer"].run(TRAIN_BATCHES, 3)


def test_final_validation_runs_if_only_a_step_counter_has_changed():
    model, step = create_model(), 0
    stopper = EarlyStopping().watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
    stopper(lambda: -step)
    train_epoch(model, optimizer)
    step = 4
    stopper.restore_best()
    assert stopper.best_score == -4


def test_watch_starts_a_new_run_if_only_the_linear_layers_are_reinitialized():
    torch.manual_seed(0)
    model, stopper = torch.nn.Sequential(torch.nn.BatchNorm1d(10), *create_model()), EarlyStopping()
    for score in (0.1, 0.9):
        model[1].reset_parameters()
        stopper.watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
        train_epoch(model, optimizer)
        stopper(score)
        stopper.restore_best()
    assert stopper.best_score == 0.9


@pytest.mark.parametrize("is_best_loaded", [True, False])
def test_second_watch_never_loses_the_file_of_an_unfinished_run(is_best_loaded, recwarn):
    model, stopper = create_model(), EarlyStopping(None, path="best.pt")
    stopper.watch(model)(0.1)
    model[0].weight.data.neg_()
    stopper(0.5)
    model.load_state_dict(load("best.pt") if is_best_loaded else create_model(1).state_dict())
    stopper.watch(model)(0.9)
    assert (stopper.best_score, len(recwarn)) == ((0.1, 0) if is_best_loaded else (0.9, 1))
    assert_same(load("best.pt" if is_best_loaded else "best_previous.pt"), create_model().state_dict())
