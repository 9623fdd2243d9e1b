"""The kernel that `fit` chooses for Adam, against runs in which the user has chosen it."""

from functools import partial

import pytest
import torch
from ignite.engine import Events
from torch.optim import Adam, AdamW

from tests.helpers import assert_same, create_event_handler, load, network, quick_fit, small_task


def train(create_optimizer, edit=None, **options):
    """Return the saved task state and the optimizer. `edit(task)` runs before the second epoch."""
    torch.manual_seed(0)
    model = network()
    task = small_task(model, optimizer=create_optimizer(list(model.parameters())))
    handlers = [create_event_handler(Events.EPOCH_STARTED(once=2), lambda: edit(task))] if edit else []
    result = quick_fit(task, handlers=handlers, same_task="resume" in options, **options)
    return load(result.run_dir / "last.pt")["shared"]["task"], task.optimizer


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, kernel = [], torch._fused_adam_
    monkeypatch.setattr(
        torch, "_fused_adam_", lambda *args, **options: calls.append(kernel(*args, **options))
    )
    return calls


@pytest.mark.parametrize("optimizer_type", [Adam, AdamW])
@pytest.mark.parametrize("settings", [{}, {"amsgrad": True, "weight_decay": 0.1, "betas": (0.8, 0.9)}])
def test_fused_kernel_differs_only_in_rounding(optimizer_type, settings):
    def create_optimizer(parameters, **kernel):
        groups = [{"params": parameters[:1], "lr": 0.01}, {"params": parameters[2:]}]
        return optimizer_type(groups, **settings, **kernel)

    (actual, _), (expected, _) = train(create_optimizer), train(partial(create_optimizer, foreach=False))
    torch.testing.assert_close(actual["model"], expected["model"])
    assert [group["fused"] for group in actual["optimizers"][0]["param_groups"]] == [None, None]


@pytest.mark.parametrize(
    ("kernel", "call_count"),
    [({}, 27), ({"fused": False}, 0), ({"foreach": False}, 0), ({"foreach": True}, 0)],
)
def test_only_the_default_kernel_is_replaced(kernel, call_count, kernel_calls):
    train(partial(Adam, **kernel))
    assert len(kernel_calls) == call_count


@pytest.mark.parametrize("kernel", [{}, {"foreach": False}])
def test_resumed_run_keeps_its_kernel(kernel):
    train(partial(Adam, **kernel), run_dir="run", max_epochs=2)
    resumed, _ = train(Adam, run_dir="run", resume=True)
    assert_same(resumed["model"], train(partial(Adam, **kernel))[0]["model"])


@pytest.mark.parametrize("kernel", [{}, {"fused": False}, {"foreach": True}])
def test_new_group_keeps_its_kernel_on_resume(kernel):
    def add_group(task):
        task.optimizer.add_param_group({"params": list(task.model.parameters())[:1], **kernel})

    run = partial(train, lambda parameters: Adam(parameters[1:]), add_group)
    run(run_dir="run", max_epochs=2)
    (actual, _), (expected, _) = run(run_dir="run", resume=True), run()
    assert_same(actual["model"], expected["model"])
    assert actual["optimizers"][0]["param_groups"][1].items() >= kernel.items()


def transpose_storage(task):
    weight = next(task.model.parameters())
    weight.data = weight.data.T.contiguous().T


def transpose(weight):
    weight.grad = weight.grad.T.contiguous().T


def transpose_gradient(task):
    next(task.model.parameters()).register_post_accumulate_grad_hook(transpose)


def register_step_hook(task):
    task.optimizer.register_step_pre_hook(lambda *_: transpose(next(task.model.parameters())))


@pytest.mark.parametrize("edit", [transpose_storage, transpose_gradient, register_step_hook])
def test_unsupported_change_ends_the_fused_kernel(edit, kernel_calls):
    (actual, _), (expected, _) = train(Adam, edit), train(partial(Adam, foreach=False), edit)
    torch.testing.assert_close(actual["model"]["0.weight"], expected["model"]["0.weight"])
    assert len(kernel_calls) == 6


def test_patched_step_is_called(monkeypatch):
    calls, step = [], Adam.step
    monkeypatch.setattr(Adam, "step", lambda self: calls.append(step(self)))
    state, _ = train(Adam)
    assert len(calls) == state["optimizers"][0]["state"][0]["step"]


def test_step_increments_the_version_of_a_parameter():
    task, versions = small_task(), []
    weight = next(task.model.parameters())
    handler = create_event_handler(Events.ITERATION_COMPLETED, lambda: versions.append(weight._version))
    quick_fit(task, handlers=[handler], max_epochs=1)
    assert len(set(versions)) == len(versions) > 1
