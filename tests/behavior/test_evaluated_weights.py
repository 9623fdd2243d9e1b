"""The weights that are kept are those that were validated, and they satisfy what training enforces."""

import copy
import pickle
import warnings

import pytest
import torch
from ignite.engine import Events
from torch import nn
from torch.nn.functional import mse_loss, normalize

from ignite_es import EarlyStopping, UsageError
from tests.behavior.regression import (
    TRAIN_BATCHES,
    ExternalEMA,
    compute_loss,
    create_engines,
    create_model,
    train_epoch,
)
from tests.helpers import assert_same, load

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def train(stopper, model, validate=None, after_step=lambda: None, parameters=None, epochs=12):
    optimizer = torch.optim.Adam(parameters or model.parameters(), 0.02)
    stopper.watch(model, optimizer)
    for _ in range(epochs):
        train_epoch(model, optimizer, after_step)
        if stopper(validate or (lambda: compute_loss(model))):
            break
    stopper.restore_best()
    return stopper


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("call", [lambda model: model, lambda model: model.forward], ids=["call", "forward"])
def test_ema_swapped_inside_validate_is_kept(average, call):
    def validate():
        with ema.apply():
            return compute_loss(call(model))

    ema = ExternalEMA(model := create_model())
    stopper = train(EarlyStopping(3, average=average, path="best.pt"), model, validate, ema.update)
    assert compute_loss(model) == stopper.best_score
    assert_same(load("best.pt"), model.state_dict())


@pytest.mark.parametrize("swap_event", ["trainer", "evaluator"])
def test_ema_swapped_by_engine_handlers_is_kept(swap_event):
    model, _, trainer, evaluator = create_engines()
    ema = ExternalEMA(model)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, ema.update)
    if swap_event == "trainer":
        trainer.add_event_handler(Events.ITERATION_COMPLETED(every=len(TRAIN_BATCHES)), ema.swap_in)
    else:
        evaluator.add_event_handler(Events.STARTED, ema.swap_in)
    evaluator.add_event_handler(Events.COMPLETED, ema.swap_out)
    stopper = EarlyStopping(3).attach(trainer, evaluator, model)
    trainer.run(TRAIN_BATCHES, 20)
    assert compute_loss(model) == pytest.approx(stopper.best_score)


def test_validation_of_two_weight_sets_warns():
    def validate():
        raw_loss = compute_loss(model)
        with ema.apply():
            return {"val_loss": raw_loss, "ema": compute_loss(model)}

    ema = ExternalEMA(model := create_model())
    with pytest.warns(UserWarning, match="two sets of weights"):
        stopper = train(EarlyStopping(3), model, validate, ema.update)
    assert compute_loss(model) == stopper.best_score


def test_modifying_the_average_after_validation_is_rejected():
    model, optimizer, trainer, evaluator = create_engines()
    evaluator.add_event_handler(Events.COMPLETED, lambda: model[0].weight.data.mul_(0.5))
    EarlyStopping(average=True).attach(trainer, evaluator, model, optimizer=optimizer)
    with pytest.raises(UsageError, match="average=False"):
        trainer.run(TRAIN_BATCHES, 2)


def test_layer_that_renormalizes_in_forward_is_not_a_swap():
    model = nn.Embedding(30, 4, max_norm=0.5)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    stopper = EarlyStopping.auto().watch(model, optimizer)

    def validate():
        return sum((model(ids) - 1).square().mean().item() for ids in torch.arange(30).split(10))

    for _ in range(3):
        model(torch.arange(30)).sum().neg().backward()
        optimizer.step()
        stopper(validate)
    stopper.restore_best()
    assert validate() == pytest.approx(stopper.best_score)


def test_model_copied_during_validation_does_not_refer_to_the_stopper():
    def validate():
        score = compute_loss(model)
        copies.append(pickle.dumps(model))
        return score

    model, copies = create_model(), []
    (stopper := EarlyStopping())(validate, model)
    assert b"ignite_es" not in copies[0] and compute_loss(pickle.loads(copies[0])) == stopper.best_score
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_parameters_outside_the_model_are_restored_also_after_a_resume():
    model, scale = create_model(), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.Adam([*model.parameters(), scale], 0.05)
    stopper = EarlyStopping(3).watch(model, optimizer)

    def scaled_model(inputs):
        return scale * model(inputs)

    while not stopper.early_stop:
        train_epoch(scaled_model, optimizer)
        stopper(compute_loss(scaled_model))
    resumed = EarlyStopping(3).watch(model, optimizer)
    resumed.load_state_dict(stopper.state_dict())
    stopper.detach()
    resumed.restore_best()
    assert compute_loss(scaled_model) == stopper.best_score


def test_keep_trainable_saves_frozen_parameters_that_are_updated_in_place():
    student = create_model()
    ema = ExternalEMA(student)
    model = nn.ModuleList([student, ema.average, nn.Linear(2, 2).requires_grad_(False)])
    optimizer = torch.optim.Adam(student.parameters(), 0.02)
    stopper = EarlyStopping(3, keep="trainable", path="best.pt").watch(model, optimizer)
    while not stopper.early_stop:
        train_epoch(student, optimizer, ema.update)
        stopper(lambda: compute_loss(ema.average))
    stopper.restore_best()
    assert compute_loss(ema.average) == stopper.best_score
    assert {name.partition(".")[0] for name in load("best.pt")} == {"0", "1"}


def test_keep_trainable_warns_of_a_frozen_parameter_changed_after_the_best():
    model, stopper = create_model().requires_grad_(False), EarlyStopping(keep="trainable")
    stopper(1.0, model)
    model[0].weight.data[3, 1] += 1
    with pytest.warns(UserWarning, match=r"0\.weight has changed"):
        stopper.restore_best(model)


@pytest.mark.parametrize(
    "project",
    [
        lambda weight: weight * (torch.arange(10) % 3 == 0),
        lambda weight: weight.clamp(-0.2, 0.2),
        lambda weight: weight.clamp(min=0),
        normalize,
    ],
    ids=["mask", "clip", "non-negative", "unit norm"],
)
def test_average_satisfies_a_constraint_applied_after_each_step(project):
    def validate():
        validated.append(weight.detach().clone())
        return compute_loss(model)

    def apply_constraint():
        if validated:
            weight.copy_(project(weight))

    model, validated = create_model(), []
    weight = model[0].weight
    train(EarlyStopping(None, average=True), model, validate, apply_constraint)
    for value in validated[1:]:
        torch.testing.assert_close(project(value), value, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("is_second_stepped", [True, False])
def test_average_follows_toggled_and_idle_optimizers(is_second_stepped):
    def run(is_toggled):
        model = nn.ModuleList([create_model(), create_model(1)])
        optimizers = [torch.optim.Adam(network.parameters(), 0.02) for network in model]
        stopper = EarlyStopping(None, average=True).watch(model, optimizers if is_toggled else optimizers[0])
        for inputs, target in TRAIN_BATCHES * 6:
            for index, optimizer in enumerate(optimizers[: 1 + is_second_stepped]):
                model[1 - index].requires_grad_(not is_toggled)
                optimizer.zero_grad()
                mse_loss(model[index](inputs), target).backward()
                optimizer.step()
                model.requires_grad_()
        stopper(lambda: compute_loss(model[0]))
        return stopper.report.step, stopper.best_score, compute_loss(model[0])

    step_count, averaged_loss, raw_loss = run(is_toggled=True)
    assert (step_count, averaged_loss) == run(is_toggled=False)[:2] and averaged_loss != raw_loss


def test_optimizer_of_another_model_warns_but_a_separate_ema_does_not():
    model = create_model()
    with pytest.warns(UserWarning, match="none of its parameters"):
        train(EarlyStopping(), model, parameters=create_model().parameters())
    ema, optimizer = ExternalEMA(model), torch.optim.Adam(model.parameters(), 0.02)
    stopper = EarlyStopping().watch(ema.average, optimizer)
    for _ in range(3):
        train_epoch(model, optimizer, ema.update)
        stopper(lambda: compute_loss(ema.average))


class UnloadableLinear(nn.Linear):
    """Like a quantized layer, it saves an entry that it cannot load."""

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight.scale"] = torch.ones(1)

    def _load_from_state_dict(self, *_):
        raise RuntimeError("Loading is not supported.")


@pytest.mark.parametrize("keep", ["all", "trainable"])
def test_frozen_layer_that_cannot_load_its_state_is_left_untouched(keep):
    model = nn.Sequential(UnloadableLinear(10, 10).requires_grad_(False), create_model())
    stopper = train(EarlyStopping(2, keep=keep), model)
    assert compute_loss(model) == stopper.best_score


@pytest.mark.parametrize("attribute", ["ds_id", "_fsdp_flattened"])
def test_parameters_of_deepspeed_and_fsdp1_are_rejected(attribute):
    model = create_model()
    setattr(model[0].weight, attribute, True)
    with pytest.raises(UsageError, match="Use FSDP2"):
        EarlyStopping().watch(model)


def test_unnamed_score_that_only_rises_warns_of_the_mode():
    model = create_model()
    for mode in (None, "min"):
        stopper = EarlyStopping(3, mode=mode)
        any(stopper(score, model) for score in (0.5, 0.6, 0.7, 0.8))
        with warnings.catch_warnings(record=True, action="always") as caught:
            stopper.restore_best(copy.deepcopy(model))
        assert ["mode='max'" in str(item.message) for item in caught] == [True] * (mode is None)


def swap_by_assignment(model, weights):
    raw = dict(model.state_dict(keep_vars=True))
    model.load_state_dict({name: value.clone() for name, value in weights.items()}, assign=True)
    score = compute_loss(model)
    model.load_state_dict(raw, assign=True)
    return score


def swap_functionally(model, weights):
    return compute_loss(lambda inputs: torch.func.functional_call(model, weights, inputs))


def swap_last_layer(model, weights):
    raw, model[-1].bias.data = model[-1].bias.data, weights["2.bias"]
    score = compute_loss(model)
    model[-1].bias.data = raw
    return score


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("swap", [swap_by_assignment, swap_functionally, swap_last_layer])
def test_weights_swapped_in_other_ways_are_kept(swap, is_compiled):
    model, stopper = create_model(), EarlyStopping()
    if is_compiled:
        model.compile(backend="eager", fullgraph=True)
    stopper(lambda: swap(model, create_model(1).state_dict()), model)
    stopper.restore_best(model)
    assert compute_loss(model) == stopper.best_score != compute_loss(create_model())


def test_statistics_recomputed_for_swapped_weights_are_kept():
    def validate():
        with ema.apply():
            torch.optim.swa_utils.update_bn(TRAIN_BATCHES, model)
            return compute_loss(model.eval())

    model, stopper = nn.Sequential(nn.BatchNorm1d(10), create_model()), EarlyStopping()
    ema = ExternalEMA(model)
    ema.average[1].load_state_dict(create_model(1).state_dict())
    stopper(validate, model)
    stopper.restore_best(model)
    assert compute_loss(model.eval()) == stopper.best_score


def test_swap_that_outlasts_the_validation_of_an_average_is_rejected():
    ema = ExternalEMA(model := create_model())
    with pytest.raises(UsageError, match="average=False"):
        train(EarlyStopping(average=True), model, lambda: ema.swap_in() or compute_loss(model))


def test_other_models_of_the_same_optimizers_are_not_restored():
    model, second, critic = map(create_model, range(3))
    shared = torch.optim.SGD([*model.parameters(), *second.parameters()], 0.1)
    stopper = EarlyStopping().watch(model, [shared, torch.optim.SGD(critic.parameters(), 0.1)])
    for each_stopper, each_model in ((stopper, model), (EarlyStopping(), second)):
        each_stopper(1.0, each_model)
    for other in (second, critic):
        other[0].bias.data.fill_(7)
    stopper.restore_best()
    assert second[0].bias[0] == critic[0].bias[0] == 7


def test_module_of_an_earlier_run_is_restored_as_external_parameters():
    model = create_model()
    encoder, head = model[:2], model[2]
    EarlyStopping()(1.0, encoder)
    stopper = EarlyStopping(2).watch(head, optimizer := torch.optim.Adam(model.parameters(), 0.02))
    while not stopper(lambda: compute_loss(model)):
        train_epoch(model, optimizer)
    stopper.restore_best()
    assert compute_loss(model) == stopper.best_score


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this version of torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*jit")
def test_scripted_submodule_is_averaged_and_restored():
    model = nn.Sequential(torch.jit.script(create_model()))
    stopper = train(EarlyStopping(2, average=True), model)
    assert compute_loss(model) == stopper.best_score
