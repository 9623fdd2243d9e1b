"""Training step types, train and eval modes, and scheduler intervals."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from torch import nn
from torch.optim import lr_scheduler as schedulers

from ignite_es import EarlyStopping, UsageError, evaluate
from tests.helpers import (
    assert_same,
    assert_same_run,
    create_event_handler,
    create_samples,
    load,
    network,
    quick_fit,
    read_curves,
    small_task,
)
from tests.training.test_resume import create_interrupt_handler
from tests.zoo import LazyCacheLinear, ScheduleFreeSGD


def create_task_with_optimizer(create_optimizer, create_model=network, **overrides):
    model = create_model()
    return small_task(model, optimizer=create_optimizer(model.parameters()), **overrides)


def create_two_optimizer_task():
    model = network()
    first, second = (
        torch.optim.SGD(model[0].parameters(), 0.1, 0.9),
        torch.optim.AdamW(model[1:].parameters()),
    )
    task = small_task(model, optimizer=[first, second], scheduler_every=None)
    task.scheduler = [schedulers.StepLR(first, 1, 0.5), schedulers.OneCycleLR(second, 0.1, 99)]
    return task


def create_gan_task():
    model = nn.ModuleDict({"generator": nn.Linear(2, 6), "discriminator": nn.Linear(6, 1)})

    def step(model, batch, optimizers):
        real, losses = batch[0], {}
        for name, optimizer, sign in zip(model, optimizers, (-1, 1), strict=True):
            fake = model.generator(torch.randn(len(real), 2).to(real.device))
            losses[name] = (
                F.softplus(sign * model.discriminator(fake)).mean()
                + F.softplus(-model.discriminator(real)).mean()
            )
            optimizer.zero_grad()
            losses[name].backward()
            optimizer.step()
        return losses

    optimizers = [torch.optim.Adam(module.parameters(), 0.01) for module in model.values()]
    fields = {
        "forward": lambda model, x: model.generator(x[:, :2]),
        "loss": lambda out, _: out.abs().mean(),
        "metrics": {},
    }
    return small_task(model, optimizer=optimizers, step=step, **fields)


def compute_loss_components(output, y):
    fit_loss, size_penalty = F.cross_entropy(output, y), output.square().mean()
    return {"loss": fit_loss + 0.1 * size_penalty, "fit": fit_loss, "size": size_penalty}


def create_sparse_task():
    model = nn.EmbeddingBag(20, 3, sparse=True)
    model.table = nn.Parameter(torch.eye(3).to_sparse(), requires_grad=False)
    hooks = {"prepare_batch": lambda batch: ((3 * batch[0] + 10).long().clamp(0, 19), batch[1])}
    return create_task_with_optimizer(partial(torch.optim.SGD, lr=0.1, momentum=0.9), lambda: model, **hooks)


STEP_TYPES = {
    "accumulation": (small_task, {"accumulate": 3, "clip_norm": 0.2, "average": True}),
    "float16": (
        partial(small_task, loss=lambda o, y: 9 * F.cross_entropy(o, y)),
        {"precision": "float16", "average": True},
    ),
    "closure": (partial(create_task_with_optimizer, partial(torch.optim.LBFGS, lr=0.1, max_iter=2)), {}),
    "two optimizers": (create_two_optimizer_task, {"plateau": True, "patience": 1}),
    "custom step": (create_gan_task, {"average": True, "clip_norm": 1.0}),
    "loss components": (partial(small_task, loss=compute_loss_components), {}),
    "modes": (partial(create_task_with_optimizer, ScheduleFreeSGD), {"average": True, "refit": True}),
    "sparse": (create_sparse_task, {}),
}


@pytest.mark.parametrize(("create_task", "options"), STEP_TYPES.values(), ids=STEP_TYPES)
def test_each_step_type_saves_evaluated_weights_and_resumes_exactly(create_task, options, received_signals):
    for step in (2, 8):
        quick_fit(
            create_task, run_dir="run", resume=True, handlers=[create_interrupt_handler(step)], **options
        )
    assert_same_run(
        quick_fit(create_task, run_dir="run", resume=True, **options),
        result := quick_fit(create_task, **options),
    )
    new_task = create_task()
    new_task.model.load_state_dict(load(result.best_path))
    assert (evaluate(new_task, "val")["loss"], evaluate(new_task)) == (result.best_score, result.test)


def test_clip_norm_bounds_total_gradient_norm():
    task, norms = create_two_optimizer_task(), []
    handler = create_event_handler(
        Events.ITERATION_COMPLETED,
        lambda: norms.append(torch.cat([p.grad.flatten() for p in task.model.parameters()]).norm().item()),
    )
    quick_fit(task, clip_norm=0.01, max_epochs=1, handlers=[handler])
    assert norms == pytest.approx([0.01] * 7, rel=1e-4)


def test_overflow_skips_scheduler_and_averaging_updates():
    task = small_task(
        loss=lambda o, y: 99 * F.cross_entropy(o, y), scheduler=lambda o: schedulers.OneCycleLR(o, 0.1, 99)
    )
    result = quick_fit(task, precision="float16", average=True, clip_norm=1.0)
    steps = task.optimizer.state[task.model[0].weight]["step"]
    assert (
        14
        < steps
        == task.scheduler.last_epoch
        == load(result.run_dir / "last.pt")["shared"]["averaging"]["steps"]
        < 28
    )


def test_loss_components_are_logged_and_can_be_monitored():
    result = quick_fit(
        partial(small_task, loss=compute_loss_components),
        stopping=EarlyStopping(monitor="val_fit", mode="min"),
    )
    for row in result.history:
        for split in ("train", "val"):
            assert row[f"{split}_loss"] == pytest.approx(row[f"{split}_fit"] + 0.1 * row[f"{split}_size"])
    assert result.best_score == min(row["val_fit"] for row in result.history)
    assert {"fit/train", "size/validation"} <= read_curves(result.run_dir).keys()


def test_component_that_is_a_parameter_has_the_value_that_the_loss_used():
    model, values = nn.Linear(6, 3), []
    model.scale = nn.Parameter(torch.ones(()))

    def compute_loss(output, target):
        values.extend([model.scale.item()] * (len(target) if model.training else 0))
        return {"loss": F.cross_entropy(output * model.scale, target), "scale": model.scale}

    result = quick_fit(
        small_task(model, loss=compute_loss, loss_weight="samples"), max_epochs=1, run_dir=False
    )
    assert result.history[0]["train_scale"] == pytest.approx(sum(values) / len(values))


def test_autoencoder_needs_no_target():
    x = create_samples(99)[0]
    task = small_task(nn.Linear(6, 6), train=x, val=(x[:9],), test=None, loss=F.mse_loss, metrics={})
    assert quick_fit(task).best_score == F.mse_loss(task.model.cpu()(x[:9]), x[:9]).item() < 0.3


def test_modes_are_set_through_module_methods_and_end_in_eval():
    task, new_model = small_task(LazyCacheLinear(6, 3)), LazyCacheLinear(6, 3).eval()
    result = quick_fit(task)
    new_model.load_state_dict(load(result.best_path))
    assert (
        result.best_epoch > 1
        and result.best_score == F.cross_entropy(new_model(task.val[0]), task.val[1]).item()
    )
    assert result.model is task.model and not result.model.training


def record_learning_rates(scheduler, **options):
    task, learning_rates = small_task(scheduler=scheduler, lr=1.0, **options.pop("task", {})), []
    task.optimizer.register_step_pre_hook(
        lambda optimizer, *_: learning_rates.append(optimizer.param_groups[0]["lr"])
    )
    assert quick_fit(task, **options).reason == "max_epochs"
    return learning_rates


def test_transformers_warmup_scheduler_steps_per_batch_and_ends_run():
    transformers = pytest.importorskip("transformers")
    learning_rates = record_learning_rates(
        lambda o: transformers.get_linear_schedule_with_warmup(o, 4, 14), max_epochs=100
    )
    assert learning_rates == pytest.approx([0, 0.25, 0.5, 0.75, *(n / 10 for n in range(10, 0, -1))])


def test_one_cycle_in_sequential_lr_steps_per_batch_and_ends_run():
    def scheduler(o):
        cycle = schedulers.OneCycleLR(o, 0.1, 15, anneal_strategy="linear")
        return schedulers.SequentialLR(o, [schedulers.ConstantLR(o, 1, 3), cycle], [3])

    learning_rates = record_learning_rates(scheduler, max_epochs=100)
    assert len(learning_rates) == 21 and len(set(learning_rates)) >= 15 and min(learning_rates) > 0


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda o: schedulers.LambdaLR(o, lambda n: (n + 1) / 99),
        lambda o: schedulers.CosineAnnealingLR(o, 28),
        lambda o: schedulers.LinearLR(o, total_iters=200),
        lambda o: schedulers.ChainedScheduler([schedulers.LinearLR(o, total_iters=500)]),
    ],
)
def test_ambiguous_scheduler_requires_scheduler_every(scheduler):
    with pytest.raises(UsageError, match="scheduler_every"):
        record_learning_rates(scheduler)
    assert [
        len(set(record_learning_rates(scheduler, task={"scheduler_every": every})))
        for every in ("epoch", "step")
    ] == [
        4,
        28,
    ]


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda o: schedulers.OneCycleLR(o, 0.1, 14),
        lambda o: schedulers.CosineAnnealingLR(o, 4),
        lambda o: schedulers.CosineAnnealingLR(o, 3, eta_min=1e-4),
        lambda o: schedulers.LinearLR(o, 1, 0, 4),
    ],
)
def test_exhausted_scheduler_is_rejected(scheduler):
    quick_fit(task := small_task(scheduler=scheduler))
    with pytest.raises(UsageError, match="completed the schedule"):
        quick_fit(task)


def test_val_loss_monitor_selects_validation_loss():
    assert_same(quick_fit(stopping=EarlyStopping(monitor="val_loss")).history, quick_fit(patience=5).history)


def test_second_fit_keeps_the_validation_split():
    x, y = create_samples(100)
    sample_ids = {True: set(), False: set()}

    def record_samples(model, inputs):
        sample_ids[model.training].update(inputs[:, 0].tolist())
        return model(inputs)

    task = small_task(train=(x, y), val=0.2, test=None, forward=record_samples)
    for seed in (42, None, 7):
        quick_fit(task, seed=seed, run_dir=False)
    assert (len(sample_ids[True]), len(sample_ids[False])) == (80, 20)


@pytest.mark.parametrize("is_training", [False, True])
def test_second_fit_keeps_the_mode_of_a_frozen_module(is_training):
    model, modes = network(), set()
    model[1].requires_grad_(False).train(is_training)
    record_mode = create_event_handler(Events.ITERATION_COMPLETED, lambda: modes.add(model[1].training))
    for _ in range(2):
        quick_fit(small_task(model), handlers=[record_mode], run_dir=False)
    assert modes == {is_training}
