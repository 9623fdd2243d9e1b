import copy
from functools import partial

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint
from torch import nn
from torch.nn.utils import parametrizations

from ignite_es import EarlyStopping, StoppingEvents, WeightAveraging, evaluate
from tests.helpers import CheckIndexModel, assert_same, load, quick_fit, small_task


def run_with_averaging(model, step, loss, epochs=20):
    trainer = Engine(lambda engine, _: step(engine.state.iteration))
    evaluator = Engine(lambda engine, _: engine.state.metrics.update(loss=loss()))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
    stopper = EarlyStopping(None).attach(trainer, evaluator, model, checkpoint_dir="run")
    averaging = WeightAveraging().attach(stopper)
    trainer.run(range(21), max_epochs=epochs)
    return stopper, averaging


def test_average_of_noisy_weights_is_saved_as_best():
    model, generator = nn.Linear(50, 1, bias=False), torch.Generator().manual_seed(0)
    stopper, _ = run_with_averaging(
        model, lambda _: model.weight.data.normal_(generator=generator), lambda: model.weight.square().mean()
    )
    assert stopper.best_weights == "averaged"
    assert load(stopper.best_path)["weight"].square().mean() == stopper.best_score < 0.3


def test_raw_weights_are_best_when_average_lags():
    model = CheckIndexModel()
    stopper, _ = run_with_averaging(model, model.set_check_index, lambda: -model.weight[0])
    assert (stopper.best_weights, stopper.best_score, model.check_index) == ("raw", -420, 420)
    assert (stopper.best_check, stopper.report.check, stopper.reason) == (20, 20, "max_epochs")


def test_averaging_of_each_tensor_type():
    model, observed = nn.Module(), []
    for name in ("trained", "frozen", "late"):
        model.register_parameter(name, nn.Parameter(torch.zeros(1), requires_grad=name == "trained"))
    model.tied = model.trained
    model.small = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    model.norm = nn.BatchNorm1d(1, affine=False)
    model.register_buffer("codebook", torch.zeros(1))
    model.mask = nn.Parameter(torch.tensor([-torch.inf]))

    def step(step_number):
        model.late.requires_grad_(step_number > 100)
        for name, tensor in model.state_dict().items():
            tensor.fill_(-torch.inf if name == "mask" else step_number)

    run_with_averaging(
        model, step, lambda: observed.append({k: v.item() for k, v in model.state_dict().items()}) or 1
    )
    evaluated = observed[-2]
    assert 300 < evaluated["trained"] == evaluated["tied"] == evaluated["norm.running_mean"] < 400
    assert (
        evaluated["small"] == pytest.approx(evaluated["trained"], rel=0.01) and 300 < evaluated["late"] < 400
    )
    assert (evaluated["frozen"], evaluated["norm.num_batches_tracked"], evaluated["mask"]) == (
        420,
        420,
        -torch.inf,
    )
    assert evaluated["codebook"] == 420


def test_training_continues_from_raw_weights_and_best_reproduces_score():
    plain, averaged = quick_fit(max_epochs=12), quick_fit(max_epochs=12, average=True)
    assert_same(*(load(result.run_dir / "last.pt")["shared"]["task"] for result in (plain, averaged)))
    task = small_task()
    task.model.load_state_dict(load(averaged.best_path))
    assert evaluate(task, "val", device="cpu")["loss"] == averaged.best_score != plain.best_score


def test_validation_interval_does_not_change_average():
    results = [quick_fit(max_epochs=30, average=True, eval_every=every) for every in (1, 3)]
    assert_same(*(load(result.run_dir / "last.pt")["shared"]["averaging"] for result in results))


def compute_expected_average(values):
    """Return the documented average of a scalar that had one of `values` at each step."""
    average, updated_at = values[0], 1
    for step, value in enumerate(values[1:], 2):
        horizon = max(1, step / 4)
        if step - updated_at >= min(8, horizon // 4) or step == len(values):
            average, updated_at = average + (value - average) * (step - updated_at) / horizon, step
    return average


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("on_engines", [False, True])
def test_average_matches_formula_and_ignores_skipped_steps(on_engines, is_fused):
    """Each step accumulates three batches, and the gradient scaler skips every fifth step."""
    torch.manual_seed(0)
    model, scaler = nn.Linear(1, 1, bias=False), torch.amp.GradScaler("cpu", 1.0, backoff_factor=0.99)
    optimizer, values, actual_and_expected = torch.optim.SGD(model.parameters(), 1, fused=is_fused), [], []
    stopper = EarlyStopping(None, average=True)

    def train(batch):
        overflows = batch % 15 == 0
        scaler.scale(model.weight.sum() * (torch.inf if overflows else torch.randn(()))).backward()
        if batch % 3 == 0:
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            values.extend([] if overflows else [model.weight.item()])

    def validate():
        actual_and_expected.append((model.weight.item(), compute_expected_average(values)))
        return {"loss": 1}

    if on_engines:
        trainer = Engine(lambda engine, _: train(engine.state.iteration))
        evaluator = Engine(lambda engine, _: engine.state.metrics.update(validate()))
        bound_run = partial(evaluator.run, [0])
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: bound_run())
        stopper.attach(trainer, evaluator, model, optimizer=optimizer)
        trainer.run(range(70), max_epochs=12)
    else:
        stopper.watch(model, optimizer)
        for batch in range(1, 841):
            train(batch)
            if batch % 70 == 0:
                stopper(validate)
    evaluated, expected = zip(*actual_and_expected[:12], strict=True)
    assert len(values) == 224 and evaluated == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("normalize", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_averaged_spectral_norm_layer_stays_normalized(normalize):
    def train(average):
        torch.manual_seed(0)
        model, norms = normalize(nn.Linear(8, 8, bias=False)), []
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        stopper = EarlyStopping(None, average=average).watch(model, optimizer)

        def validate():
            norms.append(torch.linalg.matrix_norm(model.eval()(torch.eye(8)), 2).item())
            return 1

        for step in range(1, 201):
            optimizer.zero_grad()
            (model.train()(torch.eye(8)) * torch.randn(8, 8)).sum().backward()
            optimizer.step()
            if step % 20 == 0:
                stopper(validate)
        return norms, model.state_dict()

    (norms, state), (_, plain_state) = train(True), train(False)
    assert norms == pytest.approx([1] * 10, abs=0.03)
    assert_same(state, plain_state)


def create_improving_engines(model):
    """Return engines whose score improves at every step, so that the final raw weights are the best."""
    trainer = Engine(lambda engine, _: model.set_check_index(engine.state.iteration))
    return trainer, Engine(lambda engine, _: engine.state.metrics.update(loss=-model.weight[0].item()))


def test_final_validation_uses_same_modes_as_user_validation():
    model, observed = CheckIndexModel(), []
    trainer, evaluator = create_improving_engines(model)

    @evaluator.on(Events.ITERATION_COMPLETED)
    def record_modes():
        observed.append((model.training, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))

    @trainer.on(Events.EPOCH_COMPLETED)
    def validate():
        model.eval()
        with torch.no_grad(), torch.autocast("cpu"):
            evaluator.run(range(9), epoch_length=2)
        model.train()

    stopper = EarlyStopping(average=True).attach(trainer, evaluator, model)
    trainer.run(range(20), max_epochs=3)
    assert (observed, stopper.best_weights, model.training) == ([(False, False, True)] * 8, "raw", True)


@pytest.mark.parametrize("end_condition", ["stop", "epochs"])
def test_final_validation_in_plain_loop_uses_same_modes(end_condition):
    model, observed = CheckIndexModel(), []
    optimizer = torch.optim.SGD(model.parameters(), 1)
    stopper = EarlyStopping(1, 100 if end_condition == "stop" else 0, average=True).watch(model, optimizer)

    def validate():
        observed.append((model.training, torch.is_grad_enabled()))
        return -model.weight[0]

    for step in range(1, 41):
        model.train().set_check_index(step)
        optimizer.step()
        if step % 20 == 0:
            with torch.no_grad():
                stopper(validate, model.eval())
    stopper.restore_best(model.train())
    stopper.restore_best(model)
    if end_condition == "stop":  # After an early stop, the raw weights are not validated.
        assert (stopper.early_stop, stopper.best_weights, len(observed)) == (True, "averaged", 2)
        return
    assert (observed, stopper.best_score, model.check_index, model.training) == (
        [(False, False)] * 3,
        -40,
        40,
        True,
    )


@pytest.mark.parametrize("event", [Events.EPOCH_COMPLETED, Events.COMPLETED])
def test_evaluator_handlers_see_the_final_validation(event):
    model, logged_values = CheckIndexModel(), []
    trainer, evaluator = create_improving_engines(model)
    evaluator.add_event_handler(event, lambda e: e.state.metrics.update(twice=2 * e.state.metrics["loss"]))
    evaluator.add_event_handler(event, lambda: logged_values.append(evaluator.state.metrics["twice"]))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
    stopper = EarlyStopping(monitor="twice", mode="min", average=True).attach(trainer, evaluator, model)
    trainer.run(range(20), max_epochs=3)
    assert (len(logged_values), stopper.best_score, evaluator.state.metrics["twice"]) == (4, -120, -120)


def test_exhausted_validation_iterator_is_not_reused():
    model = CheckIndexModel()
    trainer, evaluator = create_improving_engines(model)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(iter([0])))
    stopper = EarlyStopping(average=True).attach(trainer, evaluator, model)
    trainer.run(range(20), max_epochs=3)
    assert (stopper.best_weights, stopper.best_score) == ("averaged", -model.weight[0].item())


def test_user_checkpoint_with_score_function_saves_evaluated_weights():
    model = CheckIndexModel()
    trainer, evaluator = create_improving_engines(model)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
    best = Checkpoint({"model": model}, "best", score_function=lambda _: -evaluator.state.metrics["loss"])
    last = Checkpoint({"model": model}, "last")
    trainer.add_event_handler(Events.EPOCH_COMPLETED, best)
    trainer.add_event_handler(Events.EPOCH_COMPLETED(every=3), last)
    stopper = EarlyStopping(average=True).attach(trainer, evaluator, model)
    trainer.run(range(20), max_epochs=3)
    assert load(best.last_checkpoint)["weight"][0] == -stopper.report.score < 60
    assert load(last.last_checkpoint)["weight"][0] == 60


@pytest.mark.parametrize("event", [StoppingEvents.CHECKED, Events.EPOCH_COMPLETED])
def test_checkpoint_saved_during_check_resumes_from_raw_weights(event):
    def train(state=None):
        model, states = CheckIndexModel(), []
        _, evaluator = create_improving_engines(model)
        trainer = Engine(lambda *_: model.weight.data.add_(1))
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
        stopper = EarlyStopping(average=True).attach(trainer, evaluator, model)
        to_save = {"stopper": stopper, "model": model, "trainer": trainer}
        trainer.add_event_handler(event, Checkpoint(to_save, lambda s, _: states.append(copy.deepcopy(s))))
        if state:
            Checkpoint.load_objects(to_save, state)
        trainer.run(range(20), max_epochs=3)
        return states

    uninterrupted = train()
    assert_same(train(uninterrupted[0])[-1], uninterrupted[-1])


def test_optimizer_that_never_steps_warns():
    model = CheckIndexModel()
    stopper = EarlyStopping(average=True).watch(model, torch.optim.SGD(model.parameters(), 1))
    stopper(lambda: 1)
    with pytest.warns(UserWarning, match="has not stepped"):
        stopper(lambda: 1)
