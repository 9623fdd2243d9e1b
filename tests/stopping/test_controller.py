"""The controller is independent of handler order, and never loses or mislabels a best-weights file."""

import copy
import itertools
from functools import partial
from pathlib import Path

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import FastaiLRFinder, global_step_from_engine

from ignite_es import EarlyStopping, Plateau, StoppingEvents, UsageError
from tests.helpers import (
    CheckIndexModel,
    create_engines,
    get_check_index,
    load,
    raise_error,
    run_scripted_loop,
)


def run_resumable(epochs, saved=None, event=Events.STARTED, is_loader_first=True, **options):
    model = CheckIndexModel()
    trainer, evaluator = create_engines([1] * 50, model)
    optimizer, stopper = torch.optim.SGD(model.parameters(), 1), EarlyStopping(2, **options)
    stateful_objects = {"trainer": trainer, "stopper": stopper, "optimizer": optimizer}

    def load_states():
        for name, state in (saved or {}).items():
            stateful_objects[name].load_state_dict(
                state | {"max_epochs": epochs} if name == "trainer" else state
            )

    steps = [
        lambda: trainer.add_event_handler(event, load_states),
        lambda: stopper.attach(trainer, evaluator, model, optimizer=optimizer, checkpoint_dir="run"),
    ]
    for step in steps if is_loader_first else steps[::-1]:
        step()
    trainer.run([0], max_epochs=epochs)
    return {name: stateful.state_dict() for name, stateful in stateful_objects.items()}


@pytest.mark.parametrize("is_loader_first", [True, False])
@pytest.mark.parametrize(
    ("options", "first_epochs", "last_epoch", "expected_lr"),
    [({}, 2, 3, 1), ({}, 50, 3, 1), ({"plateau": Plateau(1, 0.5)}, 4, 5, 0.5)],
)
def test_state_loaded_in_started_handler_resumes(
    is_loader_first, options, first_epochs, last_epoch, expected_lr
):
    state = run_resumable(
        50, run_resumable(first_epochs, **options), is_loader_first=is_loader_first, **options
    )
    assert (state["trainer"]["iteration"], state["optimizer"]["param_groups"][0]["lr"]) == (
        last_epoch,
        expected_lr,
    )
    assert [get_check_index(path) for path in Path("run").iterdir()] == [1]


def test_metric_from_handler_added_after_stopper_is_monitored():
    model = CheckIndexModel()
    trainer, evaluator = create_engines([3, 2, 1], model)
    EarlyStopping(monitor="f1").attach(trainer, evaluator, model)
    evaluator.add_event_handler(Events.COMPLETED, lambda e: e.state.metrics.update(f1=model.check_index == 2))
    trainer.run([0], max_epochs=3)
    assert model.check_index == 2


def test_run_method_bound_before_attach_restores_best_on_error():
    model = CheckIndexModel()
    trainer, evaluator = create_engines([1, 2], model)
    run = partial(trainer.run, [0], max_epochs=3)
    stopper = EarlyStopping().attach(trainer, evaluator, model)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=3), lambda: raise_error())
    with pytest.raises(RuntimeError, match="on purpose"):
        run()
    assert (model.check_index, stopper.reason) == (1, "error")


def test_detach_restores_engines_and_optimizer():
    model = CheckIndexModel()
    trainer, evaluator = create_engines([1], model)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    before = [set(vars(engine)) for engine in (trainer, evaluator)]
    stopper = EarlyStopping(average=True).attach(trainer, evaluator, model, optimizer=optimizer)
    trainer.run([0])
    stopper.detach()
    assert [set(vars(engine)) for engine in (trainer, evaluator)] == before
    assert not optimizer._optimizer_step_post_hooks


def test_check_does_not_change_global_step_of_later_handlers():
    model, steps = CheckIndexModel(), []
    trainer = Engine(lambda *_: None)
    evaluator = Engine(lambda e, _: e.state.metrics.update(loss=-trainer.state.iteration))
    EarlyStopping().attach(trainer, evaluator, model, checkpoint_dir="run")
    trainer.add_event_handler(StoppingEvents.CHECKED, lambda: None)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=3), lambda: evaluator.run([0]))
    get_global_step = global_step_from_engine(trainer)
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED, lambda e: steps.append(get_global_step(e, e.last_event_name))
    )
    trainer.run(range(3), max_epochs=2)
    assert steps == [1, 2, 3, 4, 5, 6]


def create_monitor(name):
    return lambda metrics: metrics[name]


@pytest.mark.parametrize(
    ("old_monitor", "new_monitor", "last_epoch"),
    [
        (lambda m: m["a"], lambda m: m["b"], 2),
        (create_monitor("a"), create_monitor("b"), 2),
        (lambda m: m["a"], lambda m: m["a"], 4),
        (create_monitor("a"), create_monitor("a"), 4),
    ],
)
def test_only_same_monitor_function_replaces_stopper(old_monitor, new_monitor, last_epoch):
    model = CheckIndexModel()
    trainer, evaluator = create_engines([{"a": 1, "b": 1}] * 9, model)
    EarlyStopping(1, monitor=old_monitor, mode="min").attach(trainer, evaluator, model)
    EarlyStopping(3, monitor=new_monitor, mode="min").attach(trainer, evaluator, model)
    assert trainer.run([0], max_epochs=9).epoch == last_epoch


def test_two_models_with_one_metric_each_save_their_best():
    models, finishing = {"encoder": CheckIndexModel(), "decoder": CheckIndexModel()}, []
    trainer, evaluator = create_engines([2, 1, 3, 4], models["encoder"])
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED, lambda e: models["decoder"].set_check_index(10 * e.state.epoch)
    )
    for name, model in models.items():
        EarlyStopping(2).attach(trainer, evaluator, model, checkpoint_dir=name)
    trainer.add_event_handler(
        StoppingEvents.FINISHING, lambda: finishing.extend(m.check_index for m in models.values())
    )
    trainer.run([0], max_epochs=9)
    assert [(model.check_index, get_check_index(f"{name}/best.pt")) for name, model in models.items()] == [
        (2, 2),
        (20, 20),
    ]
    assert finishing == [4, 40]


def test_second_run_after_stop_warns_to_reset():
    model = CheckIndexModel()
    trainer, evaluator = create_engines([1] * 9, model)
    stopper = EarlyStopping(2).attach(trainer, evaluator, model)
    trainer.run([0], max_epochs=9)
    with pytest.warns(UserWarning, match=r"reset\(\)"):
        assert trainer.run([0], max_epochs=9).epoch == 3
    stopper.reset()
    assert (trainer.run([0], max_epochs=9).epoch, model.check_index) == (6, 4)


def test_reaching_max_iters_reports_max_epochs():
    trainer = Engine(lambda *_: None)
    evaluator = Engine(lambda e, _: e.state.metrics.update(loss=-trainer.state.iteration))
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=10), lambda: evaluator.run([0]))
    stopper = EarlyStopping().attach(trainer, evaluator, None)
    trainer.run(itertools.repeat(0), max_iters=45)
    assert stopper.reason == "max_epochs"


def test_lr_finder_is_not_treated_as_run():
    model = CheckIndexModel()
    trainer, evaluator = create_engines([3, 2, 1, *[4] * 9], model)
    stopper = EarlyStopping(2).attach(trainer, evaluator, model, checkpoint_dir="run")
    stateful_objects = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    finder = FastaiLRFinder()
    with (
        finder.attach(trainer, stateful_objects, lambda _: 1.0, num_iter=9),
        pytest.warns(UserWarning, match="diverg"),
    ):
        assert trainer.run([0]).iteration >= 9
    trainer.run([0], max_epochs=9)
    assert (list(Path("run").iterdir()), get_check_index("run/best.pt"), stopper.best_check) == (
        [Path("run/best.pt")],
        3,
        3,
    )


def simulate_crash_after_new_best(scores=(0.9, 0.8, 0.1), **options):
    """Return the state saved at check 2, and leave the best file of check 3 on disk."""
    stopper, model = EarlyStopping(3, path="best.pt", **options), CheckIndexModel()
    run_scripted_loop(stopper, scores[:2], model)
    state = copy.deepcopy(stopper.state_dict())
    model.set_check_index(3)
    stopper(scores[2], model)
    return state


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize(
    ("scores", "best_score", "check_index"),
    [([], 0.1, 3), ([0.7, 0.6], 0.1, 3), ([0.1], 0.1, 13), ([0.7, 0.05], 0.05, 14)],
)
def test_best_file_newer_than_state_is_kept_until_score_is_matched(
    scores, best_score, check_index, in_memory
):
    stopper, model = EarlyStopping(3, path="best.pt", in_memory=in_memory), CheckIndexModel()
    stopper.load_state_dict(simulate_crash_after_new_best())
    for index, score in enumerate(scores, 13):
        model.set_check_index(index)
        assert not stopper(score, model)
    stopper.restore_best(model)
    assert (stopper.best_score, stopper.best_check) == (best_score, check_index % 10)
    assert (model.check_index, [get_check_index(path) for path in Path().iterdir()]) == (
        check_index,
        [check_index],
    )


@pytest.mark.parametrize("is_labeled", [True, False])
def test_resume_neither_loads_nor_overwrites_weights_of_another_run(is_labeled):
    state = simulate_crash_after_new_best()
    simulate_crash_after_new_best((0.5, 0.4, 0.01), overwrite=True)
    if not is_labeled:
        torch.save(dict(load("best.pt")), "best.pt")
    stopper, model = EarlyStopping(3, path="best.pt"), CheckIndexModel()
    stopper.load_state_dict(state)
    with pytest.warns(UserWarning, match="best_displaced.pt"):
        stopper(0.85, model)
    assert (stopper.best_score, get_check_index("best.pt"), get_check_index("best_displaced.pt")) == (
        0.8,
        2,
        3,
    )


def test_new_model_starts_new_run_and_new_optimizer_does_not():
    model, stopper = CheckIndexModel(), EarlyStopping()
    stopper.watch(model, torch.optim.SGD(model.parameters(), 1))(0.1)
    stopper.watch(model, torch.optim.Adam(model.parameters()))(0.2)
    assert stopper.best_score == 0.1
    stopper.watch(CheckIndexModel())(0.9)
    assert stopper.best_score == 0.9


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda m, o: EarlyStopping(average=True).watch(m, o)(0.5), r"stopper\(validate\)"),
        (lambda m, o: EarlyStopping(average=True)(lambda: 0.5, m), "watch"),
        (lambda m, o: EarlyStopping(plateau=True)(0.5, m), "watch"),
        (lambda m, o: EarlyStopping(average=True).watch(m), "optimi"),
        (
            lambda m, o: EarlyStopping(average=True).watch(m, o)(lambda: 0.5, CheckIndexModel()),
            "another model",
        ),
        (lambda m, o: EarlyStopping().watch(o, m), "torch.nn.Module"),
        (lambda m, o: EarlyStopping().watch(m, m), "torch optimizer"),
        (lambda m, o: EarlyStopping(plateau=True).attach(*create_engines([], m), m), "optimizer="),
        (lambda m, o: Plateau().attach(EarlyStopping(), o), "first"),
        (lambda m, o: EarlyStopping(average=0.99), "average"),
        (lambda m, o: EarlyStopping(plateau=3), "Plateau"),
    ],
)
def test_invalid_usage_raises_descriptive_error(action, message):
    model = CheckIndexModel()
    with pytest.raises(UsageError, match=message):
        action(model, torch.optim.SGD(model.parameters(), 1))
