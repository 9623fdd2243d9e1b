import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import (
    DEVICE,
    add_step_hook,
    assert_same,
    create_samples,
    load,
    network,
    quick_fit,
    raise_error,
    small_task,
)


@pytest.mark.parametrize(
    "options", [{}, {"average": True}, {"eval_every_steps": 5}, {"max_epochs": 3, "eval_every": 2}]
)
def test_background_validation_matches_synchronous_validation(options):
    options = {"patience": 2, "max_epochs": 50} | options
    steps = []
    synchronous = quick_fit(**options)
    background = quick_fit(lambda: add_step_hook(small_task(), steps.append), validate_on="cpu", **options)
    assert_same(synchronous.to_dict(), background.to_dict())
    assert_same(synchronous.history, background.history)
    assert_same(load(synchronous.best_path), load(background.best_path))
    assert len(steps) <= synchronous.history[-1]["step"] + options.get("eval_every_steps", 7)


def create_task_with_hook(on_background_forward):
    class Hook(nn.Module):
        def forward(self, x):
            if threading.current_thread() is not threading.main_thread():
                on_background_forward()
            return x

    return small_task(nn.Sequential(Hook(), network()))


def test_training_continues_during_background_validation():
    step_reached, wait_results = threading.Event(), []
    task = create_task_with_hook(lambda: wait_results.append(step_reached.wait(30)))
    quick_fit(add_step_hook(task, lambda step: step == 17 and step_reached.set()), validate_on="cpu")
    assert wait_results == [True] * 3  # The first validation runs in the foreground.


def test_background_validation_error_propagates():
    with pytest.raises(ZeroDivisionError, match="on purpose"):
        quick_fit(create_task_with_hook(lambda: raise_error(ZeroDivisionError)), validate_on="cpu")


def test_compiled_model_matches_synchronous_validation():
    def create_task():
        torch.compiler.reset()
        return small_task(nn.Sequential(torch.compile(network(), backend="eager")))

    assert_same(quick_fit(create_task).history, quick_fit(create_task, validate_on="cpu").history)


def create_task_with_model_closure():
    model = network()
    return small_task(model, loss=lambda out, y: F.cross_entropy(out, y) + model[0].weight.square().mean())


def create_task_with_random_forward():
    return small_task(forward=lambda model, x: model(x + torch.randn(x.shape).to(x.device)))


class NoisyLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn(x.shape).to(x.device))


class AnnealedLinear(nn.Linear):
    step_count = 0

    def forward(self, x):
        self.step_count += self.training
        return super().forward(x) * (1 + self.step_count / 10)


def create_task_with_model_metric():
    model = network()
    return small_task(model, metrics={"norm": lambda *_: model[0].weight.norm().item()})


@pytest.mark.parametrize(
    "create_task",
    [
        create_task_with_model_closure,
        create_task_with_random_forward,
        create_task_with_model_metric,
        lambda: small_task(NoisyLinear(6, 3)),
        lambda: small_task(AnnealedLinear(6, 3)),
    ],
)
def test_unsafe_validation_falls_back_to_synchronous(create_task):
    with pytest.warns(UserWarning, match="synchronously"):
        assert_same(quick_fit(create_task, validate_on=DEVICE).history, quick_fit(create_task).history)


@pytest.mark.filterwarnings("error:Validation draws")
def test_plain_loader_is_validated_in_the_background():
    def create_task():
        return small_task(val=DataLoader(TensorDataset(*create_samples(37, 1)), 8))

    assert quick_fit(create_task, validate_on="cpu").history == quick_fit(create_task).history
